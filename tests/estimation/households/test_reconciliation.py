"""The division of windows into batches."""

import numpy as np
import pytest

from pipeline.estimation.households import reconciliation


@pytest.mark.parametrize(
    ("window_sizes", "expected"),
    [
        ([0], [(0, 1)]),
        ([5, 5], [(0, 2)]),
        ([1] * 12, [(0, 6), (6, 12)]),
        ([2] * 12, [(0, 3), (3, 6), (6, 9), (9, 12)]),
        ([0, 50, 0], [(0, 2), (2, 3)]),
    ],
)
def test_batches_cover_all_windows_in_equal_pairs(monkeypatch, window_sizes, expected):
    monkeypatch.setattr(reconciliation, "MAX_BATCH_PERSONS", 10)
    assert reconciliation._split_windows(np.cumsum([0, *window_sizes])) == expected
