"""Each accuracy metric against a worked example and a dense reference implementation."""

import math
import re
from itertools import product

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import pipeline
from pipeline.metrics import alignment
from pipeline.metrics.scoring import score_release
from pipeline.runtime.progress import Progress
from tests.samples import ScoringCase, get_metrics_by_name

TRUE_COUNTS, PUBLISHED_COUNTS = [9, 17, 13, 3, 25, 21, 8, 4], [10, 15, 11, 2, 27, 18, 7, 6]


def score_counts(true_counts, published_counts, **options):
    bench = ScoringCase(true_counts, published_counts, **options)
    return score_release(bench.specification, bench.ground_truth, bench.published, Progress())


def test_error_metrics_of_a_worked_example():
    metrics = get_metrics_by_name(score_counts(TRUE_COUNTS, PUBLISHED_COUNTS).rows, "block", "t")
    percent_errors = [100 / 9, -200 / 17, -200 / 13, -100 / 3, 8, -100 / 7, -12.5, 50]
    expected = {
        "cells": 8,
        "me": -0.5,
        "mae": 1.75,
        "rmse": math.sqrt(28 / 8),
        "cv": 100 * math.sqrt(3.5) / 12.5,
        "mape": sum(map(abs, percent_errors)) / 8,
        "malpe": sum(percent_errors) / 8,
        "ae_median": 2,
        "ae_p90": 2.3,
        "ae_max": 3,
        "ape_2_to_5": 0,
        "ape_over_5": 8,
        "ape_over_10": 7,
        "taes": sum(abs(p / 96 - t / 100) for t, p in zip(TRUE_COUNTS, PUBLISHED_COUNTS, strict=True)),
        # The first four blocks are one county, with 42 persons published as 38; the other has 58, published as 58.
        "taes_within": sum(abs(p / 38 - t / 42) for t, p in zip(TRUE_COUNTS[:4], PUBLISHED_COUNTS, strict=False))
        + 8 / 58,
        "d1_mean": 1.75,
        "d2_max": 0.5,
        "d3_max": math.sqrt(6) - 2,
        "d1_up_to_1": 37.5,
        "changed_up_2": 2,
        "changed_down_1": 2,
        "unchanged": 0,
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


def test_zero_denominators_follow_the_census_bureau_convention():
    metrics = get_metrics_by_name(score_counts([0, 0, 4, 0], [0, 3, 0, 0]).rows, "block", "t")
    assert (metrics["mape"], metrics["malpe"], metrics["false_zeros"], metrics["false_nonzeros"]) == (75, 25, 1, 1)
    empty_metrics = get_metrics_by_name(score_counts([0, 0], [1, -1]).rows, "block", "t")
    assert "cv" not in empty_metrics
    assert (empty_metrics["mape"], empty_metrics["malpe"]) == (200, 0)


def test_a_suppressed_cell_is_counted_and_not_scored():
    metrics = get_metrics_by_name(score_counts([2, 10, 1, 7], [None, 13, None, 7]).rows, "block", "t")
    assert (metrics["cells"], metrics["suppressed"], metrics["suppressed_true"]) == (2, 2, 3)
    assert (metrics["mae"], metrics["mae_nulls_as_zero"]) == (1.5, 1.5 * 2 / 4 + 3 / 4)
    assert "taes" not in metrics
    assert "mae" not in get_metrics_by_name(score_counts([2, 1], [None, None]).rows, "block", "t")


def test_bias_by_size_and_by_homogeneity():
    rows = score_counts([[8, 0], [3, 3], [0, 0], [19, 1]], [[9, 2], [2, 1], [1, 0], [19, 0]]).rows
    by_size = {
        name: get_metrics_by_name(rows, "block", "t", size_class=name)["me_by_size"] for name in ("0", "1", "2 to 4")
    }
    assert by_size == {"0": 1, "1": -1, "2 to 4": -1.5}
    bands = ("100%", "50% to 75%", "empty area", "90% to 100%")
    by_homogeneity = [get_metrics_by_name(rows, "block", "t", size_class=band)["me_by_homogeneity"] for band in bands]
    assert by_homogeneity == [1.5, -1.5, 0.5, -0.5]


def test_pmse_of_a_worked_example():
    metrics = get_metrics_by_name(score_counts([3, 1], [1, 3]).rows, "block", "t")
    # Each of the 8 records has a propensity of 1/4 or 3/4; the null expectation for one degree of freedom is 1/8 / 8.
    assert (metrics["pmse"], metrics["pmse_ratio"]) == (1 / 16, 4)


def test_the_redistricting_target():
    true_counts = [[300, 200], [300, 200], [250, 249], [400, 600]]
    published_counts = [[325, 175], [326, 174], [499, 0], [440, 560]]
    metrics = get_metrics_by_name(score_counts(true_counts, published_counts, groups="kind").rows, "block")
    assert (metrics["target_areas"], metrics["target_met"]) == (3, pytest.approx(200 / 3))


def test_a_fund_and_a_threshold():
    rows = score_counts([10, 30, 50, 10], [20, 30, 41, 9], fund=1000, threshold=10).rows
    metrics = get_metrics_by_name(rows, "block")
    assert [
        metrics[f"fund_{name}"] for name in ("misallocated", "misallocated_percent", "largest_loss")
    ] == pytest.approx([100, 10, 90])
    assert [metrics[f"threshold_{name}"] for name in ("areas", "pushed_below", "pushed_above")] == [4, 1, 0]
    rows = score_counts([10, 30, 50, 10], [20, 30, 50, 9], fund={"amount": 1000, "minimum": 10}).rows
    assert get_metrics_by_name(rows, "block")["fund_largest_loss"] == pytest.approx(100)


def test_district_deviation_and_majority_flips():
    true_counts, published_counts = [[30, 20], [21, 29], [40, 10], [40, 10]], [[30, 20], [20, 40], [40, 10], [30, 10]]
    metrics = get_metrics_by_name(
        score_counts(true_counts, published_counts, groups="kind", districts="county").rows, "county"
    )
    assert (metrics["deviation_true"], metrics["deviation_published"], metrics["district_mae"]) == (0, 20, 10)
    assert metrics["majority_flips"] == 1


def test_a_use_case_without_its_keys_is_listed_as_skipped():
    assert score_counts(TRUE_COUNTS, PUBLISHED_COUNTS, fund=5).skipped == {
        "Redistricting target": "set groups to measure it",
        "Threshold": "set threshold to measure it",
        "Population of districts": "set districts to measure it",
        "Majorities in districts": "set districts and groups to measure it",
        "Means, correlations and regression": "the release has no records",
    }


def compute_reference_metrics(true_counts, published_counts):
    """Return the error metrics of two flat arrays. NaN in `published_counts` is a suppressed cell."""
    metrics = {"suppressed": np.isnan(published_counts).sum(), "cells": (~np.isnan(published_counts)).sum()}
    is_published = ~np.isnan(published_counts)
    true_counts, published_counts = true_counts[is_published], published_counts[is_published]
    errors = published_counts - true_counts
    percent_errors = np.array(
        [
            100 * error / true_count if true_count else 200 * np.sign(error)
            for true_count, error in zip(true_counts, errors, strict=True)
        ]
    )
    metrics |= {
        "ape_2_to_5": sum(2 <= abs(percent) <= 5 for percent in percent_errors),
        "ape_over_5": sum(abs(percent) > 5 for percent in percent_errors),
        "ape_over_10": sum(abs(percent) > 10 for percent in percent_errors),
        "ae_over_200": sum(abs(error) > 200 for error in errors),
        "false_zeros": ((true_counts > 0) & (published_counts == 0)).sum(),
        "false_nonzeros": ((true_counts == 0) & (published_counts != 0)).sum(),
    }
    if len(errors):
        metrics |= {"me": errors.mean(), "mae": abs(errors).mean(), "rmse": math.sqrt((errors**2).mean())}
        metrics |= {"mape": abs(percent_errors).mean(), "malpe": percent_errors.mean()}
        for (name, values), (label, quantile) in product(
            {"ae": errors, "ape": percent_errors}.items(), {"median": 0.5, "p90": 0.9, "p95": 0.95, "max": 1}.items()
        ):
            metrics[f"{name}_{label}"] = np.quantile(abs(values), quantile)
    return metrics | ({"cv": 100 * metrics["rmse"] / true_counts.mean()} if true_counts.any() else {})


def compute_reference_taes(true_counts, published_counts, by_county):
    def compute_shares(counts):
        return counts / counts.sum() if counts.sum() else 0 * counts

    halves = np.array_split(np.arange(len(true_counts)), 2 if by_county else 1)
    return sum(abs(compute_shares(published_counts[half]) - compute_shares(true_counts[half])).sum() for half in halves)


@st.composite
def draw_count_pairs(draw, allow_nulls=True, min_published=-3):
    shape = draw(st.integers(2, 6)), draw(st.integers(2, 3))
    counts = st.sampled_from([0, 0, 0, 1, 1, 2, 9, 10, 50, 100, 105, 400, 700])
    published_counts = st.one_of(
        counts, st.integers(min_published, 12), *[st.none()] * (allow_nulls and draw(st.booleans()))
    )
    lists = (
        st.lists(st.lists(cell, min_size=shape[1], max_size=shape[1]), min_size=shape[0], max_size=shape[0])
        for cell in (counts, published_counts)
    )
    return tuple(map(draw, lists))


def assert_metrics_match(actual, expected):
    assert {name: actual.get(name) for name in expected} == pytest.approx(expected, abs=1e-9)


@settings(max_examples=60)
@given(draw_count_pairs())
def test_error_metrics_match_a_dense_reference(case):
    rows, (true_counts, published_counts) = score_counts(*case).rows, (np.array(counts, float) for counts in case)
    size_classes = {"all": (0, math.inf), "0 to 9": (0, 10), "10 to 99": (10, 100), "100+": (100, math.inf)}
    categories = {"all": slice(None), **{f"kind = {index}": [index] for index in range(true_counts.shape[1])}}
    for (category, columns), (name, (low, high)) in product(categories.items(), size_classes.items()):
        true_cells, published_cells = true_counts[:, columns], published_counts[:, columns]
        metrics, mask = (
            get_metrics_by_name(rows, "block", "t", category, name),
            (low <= true_cells) & (true_cells < high),
        )
        assert_metrics_match(
            metrics,
            compute_reference_metrics(true_cells[mask], published_cells[mask]) if mask.any() else {"cells": None},
        )
        if name == "all":
            is_complete = not np.isnan(published_cells).any()
            assert_metrics_match(
                metrics,
                {
                    metric: compute_reference_taes(true_cells, published_cells, metric != "taes")
                    if is_complete
                    else None
                    for metric in ("taes", "taes_within")
                },
            )

    is_published = ~np.isnan(published_counts)
    for name, (low, high) in {
        "0": (0, 0),
        "1": (1, 1),
        "2 to 4": (2, 4),
        "5 to 9": (5, 9),
        "100 to 999": (100, 999),
    }.items():
        reference = compute_reference_metrics(
            *(counts[(low <= true_counts) & (true_counts <= high)] for counts in (true_counts, published_counts))
        )
        assert_metrics_match(
            get_metrics_by_name(rows, "block", "t", size_class=name),
            {f"{metric}_by_size": reference.get(metric) for metric in ("me", "malpe")},
        )
    modal_share = np.array([100 * max(row) / sum(row) if sum(row) else -1 for row in true_counts])
    for name, (low, high) in {
        "empty area": (-1, 0),
        "under 50%": (0, 50),
        "50% to 75%": (50, 75),
        "100%": (100, 101),
    }.items():
        reference = compute_reference_metrics(
            *(counts[(low <= modal_share) & (modal_share < high)].ravel() for counts in (true_counts, published_counts))
        )
        assert_metrics_match(
            get_metrics_by_name(rows, "block", "t", size_class=name), {"me_by_homogeneity": reference.get("me")}
        )

    true_cells, published_cells = true_counts[is_published], published_counts[is_published]
    is_nonzero = (true_cells != 0) | (published_cells != 0)
    distances = {
        "d1": abs(published_cells - true_cells)[is_nonzero],
        "d2": abs(published_cells - true_cells)[true_cells > 0] / true_cells[true_cells > 0],
        "d3": abs(np.maximum(published_cells, 0) ** 0.5 - true_cells**0.5)[is_nonzero],
    }
    for name, values in ((name, values) for name, values in distances.items() if len(values)):
        threshold = 2 if name == "d1" else 0.1
        expected = {
            "mean": values.mean(),
            "p30": np.quantile(values, 0.3),
            "min": values.min(),
            f"up_to_{threshold}": 100 * (values <= threshold).mean(),
        }
        assert_metrics_match(
            get_metrics_by_name(rows, "block", "t"), {f"{name}_{key}": value for key, value in expected.items()}
        )
    assert_metrics_match(
        get_metrics_by_name(rows),
        {
            "unchanged": (published_cells == true_cells).sum(),
            "changed_down_more": (published_cells < true_cells - 5).sum(),
        },
    )


@settings(max_examples=30)
@given(draw_count_pairs(allow_nulls=False, min_published=0))
def test_pmse_matches_a_record_level_propensity_model(case):
    cells = [
        (cell, is_published)
        for is_published in (0, 1)
        for cell, count in enumerate(np.ravel(case[is_published]))
        for _ in range(count)
    ]
    records = pl.DataFrame(cells, schema={"cell": pl.Int64, "is_published": pl.Int64}, orient="row")
    deviations = pl.col("is_published").mean().over("cell") - pl.col("is_published").mean()
    assert_metrics_match(
        get_metrics_by_name(score_counts(*case).rows, "block", "t"),
        {"pmse": records.select((deviations**2).mean()).item()},
    )


@settings(max_examples=60)
@given(draw_count_pairs(allow_nulls=False, min_published=0))
def test_use_case_metrics_match_a_dense_reference(case):
    rows = score_counts(*case, groups="kind", districts="county", fund={"amount": 90, "minimum": 2}, threshold=10).rows
    true_counts, published_counts = (np.array(area_counts) for area_counts in case)
    true_totals, published_totals = true_counts.sum(axis=1), published_counts.sum(axis=1)
    meets_target = [
        bool(published_totals[a])
        and round(abs(published_counts[a, group] / published_totals[a] - true_counts[a, group] / true_totals[a]), 12)
        <= 0.05
        for a, group in enumerate(published_counts.argmax(axis=1))
        if true_totals[a] >= 500
    ]
    true_allocation, published_allocation = (
        90 * (totals * (totals >= 2)) / max((totals * (totals >= 2)).sum(), 1)
        for totals in (true_totals, published_totals)
    )
    expected = {
        "target_met": 100 * np.mean(meets_target) if meets_target else None,
        "fund_misallocated": abs(true_allocation - published_allocation).sum()
        / (2 if true_allocation.any() and published_allocation.any() else 1),
        "threshold_pushed_below": ((true_totals >= 10) & (published_totals < 10)).sum(),
        "threshold_pushed_above": ((true_totals < 10) & (published_totals >= 10)).sum(),
    }
    assert_metrics_match(get_metrics_by_name(rows, "block"), expected)
    counties = [
        [half.sum(axis=0) for half in np.array_split(area_counts, 2)] for area_counts in (true_counts, published_counts)
    ]
    majorities = [[tuple(2 * counts > counts.sum()) for counts in area_counts] for area_counts in counties]
    sizes = np.sum(counties[1], axis=1)
    expected = {
        "majority_flips": sum(a != b for a, b in zip(*majorities, strict=True)),
        "deviation_published": 100 * abs(sizes[0] - sizes[1]) / sizes.mean() if sizes.any() else None,
    }
    assert_metrics_match(get_metrics_by_name(rows, "county"), expected)


def compute_violation_metrics(true_counts, published_counts):
    """Return the violation count and maximum violation of exact block totals, then of 1 to 9 persons per block."""
    invariants = {"exact": [{"level": "block", "query": "total"}], "bound": [{"units": "homes", "per_unit": [1, 9]}]}
    rows = score_counts(true_counts, published_counts, invariants=invariants).rows
    return rows.filter(pl.col("metric").is_in(["invariant_missed", "invariant_largest_miss"]))["value"].to_list()


def test_invariant_violations_of_a_worked_example():
    true_counts, published_counts = [[1, 2], [4, 4], [2, 0], [3, 3]], [[2, 1], [9, 4], [0, 0], [None, 50]]
    assert compute_violation_metrics(true_counts, published_counts) == [2, 5, 2, 4]


@settings(max_examples=30)
@given(draw_count_pairs())
def test_invariant_violations_match_a_dense_reference(case):
    true_counts, published_counts = (np.array(counts, float).sum(axis=1) for counts in case)
    violations = (
        np.nan_to_num(abs(published_counts - nearest)) for nearest in (true_counts, np.clip(published_counts, 1, 9))
    )
    assert compute_violation_metrics(*case) == [
        value for violation in violations for value in (np.count_nonzero(violation), violation.max())
    ]


def test_distances_match_the_cellkey_r_package(shared, tmp_path):
    """The R package omits cells that were perturbed to 0, so its metrics match once those cells are excluded."""
    pipeline.run(shared / "cases/cellkey.toml", tmp_path)
    metrics = get_metrics_by_name(pipeline.report(tmp_path).rows)
    for noise, count, _ in pl.read_csv(shared / "golden/cellkey/noise_overview_D3_V1p5.csv").rows():
        assert metrics[f"changed_{'down' if noise > 0 else 'up'}_{abs(noise)}" if noise else "unchanged"] == count
    cells = pl.read_csv(shared / "golden/cellkey/table_D3_V1p5.csv", infer_schema_length=None)
    nonzero_cells = cells.filter(pl.col("perturbed") > 0)
    true_column = next(name for name in cells.columns if re.match("orig|true|count|uwc", name))
    metrics = get_metrics_by_name(
        score_counts(nonzero_cells[true_column].to_list(), nonzero_cells["perturbed"].to_list()).rows
    )
    for statistic, *values in pl.read_csv(shared / "golden/cellkey/measures_D3_V1p5.csv").rows():
        name = "p50" if statistic == "Median" else statistic.lower().replace("q", "p")
        assert [metrics[f"d{n}_{name}"] for n in (1, 2, 3)] == pytest.approx(values, abs=0.00051)


def test_batches_of_areas_give_the_same_metrics_as_a_whole_level(monkeypatch):
    true_counts, published_counts = np.random.default_rng(0).integers(0, 4, (2, 12, 3))
    expected = score_counts(true_counts, published_counts).rows
    monkeypatch.setattr(alignment, "_BATCH_SIZE", 10)
    assert_frame_equal(score_counts(true_counts, published_counts).rows, expected)
