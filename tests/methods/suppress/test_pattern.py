"""The quality of the pattern, its costs, and its search in partitions."""

from itertools import product

import numpy as np
import polars as pl
import pytest

import pipeline
from pipeline.config.loader import read_toml
from pipeline.methods.suppress import empty_cells, pattern, search
from pipeline.steps.audit import violations


def run_suppression(directory, counts, step=None, weights=None, workers=1):
    """Release `counts`, of shape [town, attribute, ...], with all margins. Each region has four towns."""
    counts = np.array(counts)
    names = [f"axis_{axis}" for axis in range(1, counts.ndim)]
    areas = pl.DataFrame({"town": np.arange(len(counts))}).with_columns(region=pl.col("town") // 4).cast(pl.String)
    data = pl.DataFrame(np.argwhere(counts), ["town", *names], orient="row").cast(pl.String)
    config = {
        "data": {"count": "count"},
        "geography": {"levels": ["region", "town"]},
        "attributes": {name: {"values": list(range(size))} for name, size in zip(names, counts.shape[1:], strict=True)},
        "tables": {"t": {"query": " * ".join(names), "margins": True}},
        "protect": [{"method": "suppress", "group_disclosure": False} | (step or {})],
    }
    if weights is not None:
        config["amounts"] = {"importance": {}}
        data = data.with_columns(importance=np.array(weights)[counts > 0])
    data = data.with_columns(count=counts[counts > 0])
    return pipeline.run(config, directory, data=data, geography=areas, seed=0, workers=workers)


def list_nulls(release):
    nulls = release.table("t").filter(pl.col("count").is_null())
    return {(int(town), int(category)) for town, category in nulls.select("geocode", "axis_1").rows()}


def draw_counts(seed, shape):
    return np.random.default_rng(seed).lognormal(1.5, 1.3, shape).astype(np.int64)


def disable_random_walk(monkeypatch):
    monkeypatch.setattr(search, "_INITIAL_WALK_BUDGET", 0)
    monkeypatch.setattr(search, "_EFFORT", search._EFFORT._replace(walk_allowance=0))


@pytest.fixture
def forbid_integer_programs(monkeypatch):
    """Fail if the audit has to find a witness that the search did not give it."""
    monkeypatch.setattr(violations._Audit, "can_change", lambda *_: pytest.fail("a witness is missing"))


# The cycle through the 5s has two cells more than any rectangle, and each rectangle has a large cell.
CYCLE_COUNTS = [[1, 5, 90], [80, 5, 5], [5, 70, 5]]


@pytest.mark.parametrize(
    ("cost", "expected"),
    [("cells", {(0, 0), (0, 1), (2, 0), (2, 1)}), ("value", {(0, 0), (0, 1), (1, 1), (1, 2), (2, 2), (2, 0)})],
)
def test_the_cost_decides_between_few_cells_and_small_cells(tmp_path, cost, expected):
    assert list_nulls(run_suppression(tmp_path, CYCLE_COUNTS, {"cost": cost})) == expected


def test_an_amount_can_be_the_cost(tmp_path):
    weights = [[1, 900, 1], [1, 900, 1], [900, 900, 900]]
    release = run_suppression(tmp_path, CYCLE_COUNTS, {"cost": "importance"}, weights)
    assert list_nulls(release) == {(0, 0), (0, 2), (1, 0), (1, 2)}


@pytest.mark.parametrize(
    ("cost", "weight", "message"),
    [("cell", 1, r"cost: 'cell' is not .*cells"), ("importance", -1, "row 1, column importance: is negative")],
)
def test_an_invalid_cost_is_rejected(tmp_path, cost, weight, message):
    with pytest.raises(pipeline.InputError, match=message):
        run_suppression(tmp_path, CYCLE_COUNTS, {"cost": cost}, np.full((3, 3), weight))


def test_two_small_cells_can_supply_the_increase_together(tmp_path):
    release = run_suppression(tmp_path, [[1, 2, 2, 90], [50, 40, 30, 90]], {"cost": "value"})
    assert list_nulls(release) == set(product(range(2), range(3)))


def test_replacement_publishes_cells_that_the_first_pass_suppressed(tmp_path, monkeypatch):
    counts = draw_counts(0, (24, 3, 5))
    improved = run_suppression(tmp_path / "improved", counts).table("t")["count"]
    monkeypatch.setattr(search, "_MAX_PASSES", 0)
    initial = run_suppression(tmp_path / "initial", counts).table("t")["count"]
    assert improved.null_count() < initial.null_count()
    assert improved.sum() > initial.sum()


@pytest.mark.usefixtures("forbid_integer_programs")
@pytest.mark.parametrize("shape", [(12, 6), (12, 2, 4), (8, 2, 2, 3), (4, 2, 2, 2, 2)])
@pytest.mark.parametrize("threshold", [3, 10])
def test_the_search_certifies_every_requirement(tmp_path, shape, threshold):
    release = run_suppression(tmp_path, draw_counts(threshold, shape), {"threshold": threshold})
    assert release.table("t")["count"].min() >= threshold
    assert not any("no witness" in note for note in release.notes)


@pytest.mark.usefixtures("forbid_integer_programs")
def test_the_random_walk_saves_nulls_in_a_sparse_table(tmp_path, monkeypatch):
    counts = np.random.default_rng(0).lognormal(0.3, 1.3, (4, 10, 10)).astype(np.int64)
    null_count = run_suppression(tmp_path / "walk", counts).table("t")["count"].null_count()
    disable_random_walk(monkeypatch)
    assert null_count < run_suppression(tmp_path / "beam", counts).table("t")["count"].null_count()


def test_totals_are_suppressed_with_a_note_where_the_search_fails(tmp_path, monkeypatch):
    disable_random_walk(monkeypatch)
    monkeypatch.setattr(search, "_MIN_DEPTH", -8)  # too short for any cycle
    release = run_suppression(tmp_path, CYCLE_COUNTS)
    assert any("no witness for 1 cells" in note for note in release.notes)
    assert release.table("t").filter(level="nation", axis_1="Total")["count"].has_nulls()


@pytest.fixture
def partitioned_counts(monkeypatch):
    """Counts that make several partitions. One category is so rare that its witnesses must cross them."""
    monkeypatch.setattr(pattern, "PARTITION_SIZE", 40)
    counts = draw_counts(1, (24, 5))
    counts[:, 4] = 0
    counts[[0, 23], 4] = 1, 7
    return counts


@pytest.mark.usefixtures("forbid_integer_programs")
def test_partitions_give_the_same_pattern_on_any_number_of_workers(tmp_path, partitioned_counts):
    serial, parallel = (run_suppression(tmp_path / str(n), partitioned_counts, workers=n).table("t") for n in (1, 2))
    assert serial.equals(parallel)
    assert serial.filter(level="town", geocode="23", axis_1="4")["count"].has_nulls()
    assert not serial.filter(level="nation")["count"].has_nulls()


def test_a_resumed_run_solves_only_the_remaining_partitions(tmp_path, monkeypatch, partitioned_counts):
    calls, interrupted_call = [], None

    def solve_subproblem(subproblem):
        calls.append(len(subproblem.variables))
        if len(calls) == interrupted_call:
            raise KeyboardInterrupt
        return search.solve_subproblem(subproblem)

    monkeypatch.setattr(pattern, "solve_subproblem", solve_subproblem)
    expected = run_suppression(tmp_path / "whole", partitioned_counts).table("t")
    expected_calls, interrupted_call = calls[:3] + calls[2:], 3
    calls.clear()
    with pytest.raises(KeyboardInterrupt):
        run_suppression(tmp_path / "resumed", partitioned_counts)
    assert run_suppression(tmp_path / "resumed", partitioned_counts).table("t").equals(expected)
    assert calls == expected_calls


@pytest.mark.usefixtures("forbid_integer_programs")
def test_exchanges_protect_intersections_that_are_too_many_to_list(tmp_path, monkeypatch):
    monkeypatch.setattr(empty_cells, "_MIN_CANDIDATE_LIMIT", 0)
    names = list("wxyz")
    persons = pl.DataFrame(np.random.default_rng(0).integers(8, size=(150, 4)), names).with_columns(town=pl.lit("a"))
    config = {
        "geography": {"levels": ["town"]},
        "attributes": {name: {"values": list(range(8))} for name in names},
        "tables": {name: name for name in names},
        "protect": [{"method": "suppress"}],
    }
    release = pipeline.run(config, tmp_path, data=persons, geography=pl.DataFrame({"town": ["a"]}), seed=0)
    assert [release.table(name)["count"].null_count() for name in names] == [0, 0, 0, 0]


@pytest.mark.usefixtures("forbid_integer_programs")
def test_the_reference_table_of_incomes_needs_few_secondaries(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(shared / "cases")
    config = read_toml(shared / "cases/suppress_amounts.toml")
    config["protect"][-1]["group_disclosure"] = False
    assert pipeline.run(config, tmp_path, seed=0).table("income")["sum"].null_count() <= 1133 + 400
