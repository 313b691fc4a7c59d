"""Separate tables with sums, where most unpublished base cells hold one person."""

import numpy as np
import polars as pl
import pytest

import pipeline
from pipeline.methods.suppress import empty_cells, pattern, problem, rules, search

NAMES = list("xyz")


def run_sparse_release(output_directory):
    """Release 90 persons in 216 combinations."""
    random = np.random.default_rng(0)
    persons = pl.DataFrame(random.integers(6, size=(90, 3)), NAMES)
    persons = persons.with_columns(town=pl.lit("a"), amount=random.lognormal(7, 0.5, 90).astype(int))
    config = {
        "geography": {"levels": ["town"]},
        "attributes": {name: {"values": list(range(6))} for name in NAMES},
        "tables": {name: name for name in NAMES},
        "protect": [{"method": "suppress", "magnitude": "amount"}],
    }
    return pipeline.run(config, output_directory, data=persons, geography=pl.DataFrame({"town": ["a"]}), seed=0)


@pytest.fixture(scope="module")
def sparse_release(tmp_path_factory):
    """The release, and the arguments of each `restrict_counts_to_sums`."""
    calls = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            problem, "restrict_counts_to_sums", lambda *args: calls.append(args) or rules.restrict_counts_to_sums(*args)
        )
        return run_sparse_release(tmp_path_factory.mktemp("sparse")), calls


def test_empty_base_cells_do_not_split_a_partition(tmp_path, monkeypatch):
    subproblems = []
    monkeypatch.setattr(pattern, "PARTITION_SIZE", 110)
    monkeypatch.setattr(
        pattern, "solve_subproblem", lambda item: subproblems.append(item) or search.solve_subproblem(item)
    )
    run_sparse_release(tmp_path)
    assert len(subproblems) == 1


def test_large_cells_are_published(sparse_release):
    release, _ = sparse_release
    assert [release.table(name)["sum"].null_count() for name in NAMES] == [0, 0, 0]


def test_each_contributor_stays_an_insider_of_some_measure_whose_sums_they_cannot_refute(sparse_release):
    _, calls = sparse_release
    system, counts, sums, _ = calls[0]
    remaining = set(np.flatnonzero(system.base_counts).tolist())
    for *_, base_sums in calls:
        owners = rules.restrict_counts_to_sums(system, counts, sums, base_sums).insiders.owners
        insiders = owners[owners >= 0]
        assert (base_sums[insiders] == sums.base_values[insiders]).all()
        assert base_sums.min() == 0 == base_sums[system.base_counts == 0].max()
        for categories in system.representatives.categories:
            assert (np.bincount(categories, base_sums) == np.bincount(categories, sums.base_values)).all()
        remaining -= set(insiders.tolist())
    assert not remaining


def test_alternative_sums_that_change_a_published_sum_are_rejected(sparse_release):
    system, counts, sums, base_sums = sparse_release[1][0]
    with pytest.raises(ArithmeticError, match="disagree with the published sums"):
        rules.restrict_counts_to_sums(system, counts, sums, base_sums + (base_sums == base_sums.max()))


def test_too_many_exchanges_are_refused_before_they_are_listed(tmp_path, monkeypatch):
    monkeypatch.setattr(empty_cells, "MAX_MEMBERSHIPS", 1000)
    monkeypatch.setattr(problem, "MAX_MEMBERSHIPS", 1000)
    monkeypatch.setattr(problem, "list_exchanges", lambda *_: pytest.fail("the exchanges were listed"))
    with pytest.raises(pipeline.InputError, match="intersections of cells are sensitive"):
        run_sparse_release(tmp_path)
