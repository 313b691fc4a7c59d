"""The searches that improve on the default pattern: other costs, extra passes and combinations of witnesses."""

import numpy as np
import pytest

from pipeline.methods.suppress import search
from tests.methods.suppress.test_pattern import disable_random_walk, draw_counts, run_suppression


def get_counts(directory, counts, **step):
    return run_suppression(directory, counts, step).table("t")["count"]


@pytest.mark.parametrize("seed", range(3))
def test_a_cost_is_no_worse_than_the_default_at_its_own_objective(tmp_path, seed):
    counts = draw_counts(seed, (8, 3, 4))
    default = get_counts(tmp_path / "default", counts)
    assert get_counts(tmp_path / "value", counts, cost="value").sum() >= default.sum()
    assert get_counts(tmp_path / "cells", counts, cost="cells").null_count() <= default.null_count()


def test_extra_passes_find_a_cheaper_pattern(tmp_path):
    counts = draw_counts(1, (8, 4, 5))
    before, after = (get_counts(tmp_path / str(n), counts, cost="cells", extra_passes=n) for n in (0, 3))
    assert after.null_count() < before.null_count()


def test_combinations_of_witnesses_save_nulls(tmp_path, monkeypatch):
    disable_random_walk(monkeypatch)  # it finds the same cycles, while its budget lasts
    counts = np.random.default_rng(0).lognormal(1, 1.3, (4, 3, 4, 4)).astype(np.int64)
    combined = get_counts(tmp_path / "combined", counts)
    monkeypatch.setattr(search, "_EFFORT", search._EFFORT._replace(seed_count=0))
    assert combined.null_count() < get_counts(tmp_path / "cycles", counts).null_count()
