"""Sibling groups that are fitted in stacks, and the leaves' measurements that the entropic estimator does not read."""

import numpy as np
import polars as pl
import pytest

import pipeline
from geography import Histogram
from pipeline.estimation.sparse import batch, stacks, tree
from pipeline.methods.topdown import measure

REGION_COUNT, CELL_COUNT = 30, 12
REGION_OF_TOWN = np.arange(REGION_COUNT).repeat(2 + np.arange(REGION_COUNT) % 3)
AREAS = pl.DataFrame({"region": REGION_OF_TOWN + 100}).with_row_index("town", 1000).cast(pl.String)
TRUE_COUNTS = np.random.default_rng(0).poisson(1.5, (len(AREAS), CELL_COUNT))
PERSONS = pl.DataFrame(
    [
        (*AREAS.row(town), str(cell // 6), str(cell % 6), int(count))
        for (town, cell), count in np.ndenumerate(TRUE_COUNTS)
    ],
    ["town", "region", "sex", "age", "count"],
    orient="row",
)


def estimate_towns(directory, detailed_weight):
    """Return the published counts, [town, cell], with `detailed_weight` for the towns' detailed query."""
    levels = {
        "nation": {"weight": 1},
        "region": {"weight": 10},
        "town": {"weight": 10, "queries": {"sex": 1, "sex * age": detailed_weight}},
    }
    config = {
        "data": {"count": "count"},
        "geography": {"levels": ["region", "town"]},
        "attributes": {"sex": {"values": "0..1"}, "age": {"values": "0..5"}},
        "tables": {"persons": "sex * age"},
        "protect": [{"method": "topdown", "rho": 4, "estimator": "entropic", "levels": levels}],
    }
    rows = pipeline.run(config, directory, data=PERSONS, geography=AREAS, seed=0).table("persons").filter(level="town")
    towns, sexes, ages, counts = rows.select(pl.col("geocode", "sex", "age", "count").cast(pl.String).cast(int))
    result = np.zeros_like(TRUE_COUNTS)
    result[towns - 1000, sexes * 6 + ages] = counts
    return result


def test_stacks_give_the_accuracy_of_single_groups(tmp_path, monkeypatch):
    estimate_stack, stack_sizes = batch.BatchEstimator._estimate_stack, []

    def record_stack(self, stack, sizes):
        counts = estimate_stack(self, stack, sizes)
        stack_sizes.append(0 if counts is None else len(stack.groups))
        return counts

    monkeypatch.setattr(batch.BatchEstimator, "_estimate_stack", record_stack)
    stacked = estimate_towns(tmp_path / "stacked", 1)
    assert stack_sizes == [1, 10, 10, 10]
    monkeypatch.setattr(stacks, "MAX_STACK_VARIABLES", 0)
    single = estimate_towns(tmp_path / "single", 1)
    assert np.abs(stacked - TRUE_COUNTS).mean() == pytest.approx(np.abs(single - TRUE_COUNTS).mean(), rel=0.05)


@pytest.mark.parametrize(("detailed_weight", "is_read"), [("0.001", False), ("0.1", True)])
def test_a_query_of_the_leaves_is_read_unless_noise_hides_it(tmp_path, monkeypatch, detailed_weight, is_read):
    measure_queries, town_rows = measure._AreaRange.measure_whole_queries, []

    def record_rows(self, *arguments, **keywords):
        rows = measure_queries(self, *arguments, **keywords)
        town_rows.extend([rows] if len(rows) == len(AREAS) else [])
        return rows

    monkeypatch.setattr(measure._AreaRange, "measure_whole_queries", record_rows)
    counts = estimate_towns(tmp_path / "default", detailed_weight)
    # Pooling reads every column. One that the fit does not read has neither noise nor its true count.
    assert [rows.any(axis=0).sum() for rows in town_rows] == [2 + CELL_COUNT, 2 + CELL_COUNT * is_read]
    monkeypatch.setattr(tree, "_MAX_HIDDEN_SHARE", 0.0)
    expected = estimate_towns(tmp_path / "all", detailed_weight)
    assert np.abs(counts - TRUE_COUNTS).mean() == pytest.approx(np.abs(expected - TRUE_COUNTS).mean(), rel=0.05)


def create_stack(parent_totals, upper):
    upper, groups = np.array(upper, float), np.arange(len(parent_totals))
    parents, areas = Histogram.from_dense(np.array(parent_totals)[:, None]), np.arange(upper.size).reshape(upper.shape)
    return stacks.Stack(groups, parents, np.array(parent_totals, float), areas, np.zeros(upper.shape), upper)


def test_totals_round_up_the_largest_remainders_within_the_limits():
    fit = np.array([[1.2, 2.7, 0.1], [1.2, 2.7, 0.1]])
    assert create_stack([4, 4], [[9, 9, 9], [9, 2, 9]]).round_totals(fit).tolist() == [[1, 3, 0], [2, 2, 0]]
    assert create_stack([4, 4], [[9, 9, 9], [1, 2, 0]]).round_totals(fit) is None


def test_ties_between_totals_favour_no_position():
    totals = create_stack([1] * 300, np.ones((300, 3))).round_totals(np.full((300, 3), 1 / 3))
    assert totals.sum(axis=0).min() > 70
