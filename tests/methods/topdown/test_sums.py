"""Sums of an amount under TopDown."""

import math
from fractions import Fraction

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pipeline
from pipeline.estimation.amounts import NoisySums
from tests.samples import get_metrics_by_name, rewrite_parquet

RANDOM = np.random.default_rng(0)
AREAS = pl.DataFrame({"area": [f"a{n:04}" for n in range(1200)]}).with_columns(
    region=pl.col("area").str.slice(0, 3), zone=pl.col("area").str.slice(4)
)
AREA_INDICES = RANDOM.integers(0, 1000, 8000)
PERSONS = pl.DataFrame(
    {
        "area": AREAS["area"].gather(AREA_INDICES),
        "category": RANDOM.choice(["x", "y", "z"], 8000, p=[0.7, 0.29, 0.01]),
        "side": RANDOM.choice(["l", "r"], 8000),
        "pay": (RANDOM.normal(300, 200, 8000) + AREA_INDICES // 100 * 40).astype(int),
    }
)
CONFIG = {
    "geography": {"levels": ["region", "area"], "off_spine": ["zone"]},
    "attributes": {"category": {"values": ["x", "y", "z"]}, "side": {"values": ["l", "r"]}},
    "tables": {"category": {"query": "category", "margins": True}, "left": {"query": "total", "where": {"side": "l"}}},
}


def run_topdown(directory, data=PERSONS, overrides=None, **step):
    protect = [{"method": "topdown", "rho": 1, "magnitude": "pay", "clamp": [-100, 900]} | step]
    return pipeline.run(
        CONFIG | {"protect": protect} | (overrides or {}), directory, data=data, geography=AREAS, seed=0
    )


@pytest.mark.parametrize("clamp", [[-100, 900], [200, 500], [-5000, -1], [1508, 25_000], [-16_860, 186]])
def test_sums_are_additive_and_every_mean_is_within_the_clamp(tmp_path, clamp):
    table = run_topdown(tmp_path, clamp=clamp).table("category")
    assert clamp[0] <= table["mean"].min() <= table["mean"].max() <= clamp[1]
    assert table.filter(category="Total").group_by("level").agg(pl.col("sum").sum())["sum"].n_unique() == 1


def test_very_large_budget_returns_the_clamped_sums(tmp_path):
    table = run_topdown(tmp_path, rho=10**10).table("left").filter(level="area")
    expected = PERSONS.filter(side="l").group_by("area").agg(pl.col("pay").clip(-100, 900).sum()).sort("area")
    assert table.select("geocode", "sum").rows() == expected.rows()
    metrics = get_metrics_by_name(pipeline.report(tmp_path, data=PERSONS, geography=AREAS).rows, "nation", "left")
    assert (
        metrics["clamping_bias"] == metrics["sum_me"] == expected["pay"].sum() - PERSONS.filter(side="l")["pay"].sum()
    )


def test_counts_and_sums_together_spend_the_declared_budget(tmp_path, monkeypatch):
    measurements = []

    class RecordingNoisySums(NoisySums):
        def allocate_totals(self, totals, parent):
            measurements.append(self.measurements)
            return super().allocate_totals(totals, parent)

    monkeypatch.setattr("pipeline.methods.topdown.sums.NoisySums", RecordingNoisySums)
    release = run_topdown(tmp_path, PERSONS.with_columns(pay=0), rho=4, sums_share="3/4")
    assert sum(Fraction(level["weight"]) for level in release.manifest["steps"][0]["levels"].values()) == 1
    # A rho of 1 at each of three levels, and a change within a cell of up to twice the larger bound.
    assert measurements[-1].std() == pytest.approx(math.sqrt((2 * 900) ** 2 / 2), rel=0.04)
    assert not np.array_equal(measurements[0], measurements[1][: len(measurements[0])])


def test_sums_in_small_areas_are_more_accurate_than_with_independent_noise(tmp_path):
    errors = {}
    for method in ("topdown", "noise"):
        run_topdown(tmp_path / method, method=method)
        rows = pipeline.report(tmp_path / method, data=PERSONS, geography=AREAS).rows
        errors[method] = get_metrics_by_name(rows, "area", "category")["sum_mae"]
    assert errors["topdown"] < errors["noise"] / 3


def test_unpublished_levels_use_no_budget(tmp_path):
    tables = {"tables": {"category": {"query": "category", "levels": "region"}}}
    table = run_topdown(tmp_path, overrides=tables, rho=10**10).table("category")
    assert table["sum"].sum() == PERSONS["pay"].clip(-100, 900).sum()
    config = CONFIG | tables | {"protect": [{"method": "topdown", "rho": 1, "magnitude": "pay", "clamp": [0, 9]}]}
    (section,) = (section for section in pipeline.plan(config, geography=AREAS).parts if section.name == "sums")
    assert [(row["level"], row["cells"], row["sigma"]) for row in section.rows] == [
        ("nation", 3, 18),
        ("region", 3, 18),
    ]


def test_missing_amounts_allow_a_sum_below_the_clamp(tmp_path):
    data = PERSONS.with_columns(pay=pl.when(pl.col("category") == "x").then(-1).otherwise(300))
    overrides = {"amounts": {"pay": {"missing": ["-1"]}}}
    table = run_topdown(tmp_path, data, overrides, rho=10**10, clamp=[200, 500]).table("category")
    assert set(table.filter(category="x")["sum"]) == {0}


def test_clamp_narrower_than_the_rounding_unit_is_rejected(tmp_path):
    with pytest.raises(pipeline.InputError, match="rounded to 1,000, so clamp must hold two multiples"):
        run_topdown(tmp_path, clamp=[100_001, 100_002])


def test_verify_detects_a_mean_outside_the_clamp(tmp_path):
    public = run_topdown(tmp_path).public
    scaled_sum = pl.col("sum") * 10
    rewrite_parquet(
        public, "tables/left.parquet", lambda rows: rows.with_columns(scaled_sum, mean=scaled_sum / pl.col("count"))
    )
    with pytest.raises(pipeline.VerificationError, match="a mean is outside the bounds"):
        pipeline.verify(tmp_path)


def test_release_with_sums_and_housing_units_is_reported_and_exported(tmp_path):
    config = pipeline.synth(2000, tmp_path).with_name("with_housing.toml")
    sums = 'method = "topdown"\nmagnitude = "income"\nclamp = [0, 100_000]'
    config.write_text(config.read_text().replace('method = "topdown"', sums))
    pipeline.run(config, tmp_path / "release", seed=0)
    assert {"sum_mae", "mae"} <= set(pipeline.report(tmp_path / "release").rows["metric"])
    pipeline.export(tmp_path / "release", tmp_path / "wide", "csv")
    assert pl.read_csv(tmp_path / "wide/total.csv", infer_schema=False).columns[2:] == ["count", "sum"]
    assert pl.read_csv(tmp_path / "wide/h1.csv", infer_schema=False).width == 4


def test_empty_dataset_has_no_sums(tmp_path):
    exact = {"invariants": {"exact": [{"level": "nation", "query": "total"}]}}
    assert run_topdown(tmp_path, PERSONS.clear(), exact).table("category").is_empty()


def test_release_with_sums_can_be_queried_but_not_reestimated(tmp_path):
    run_topdown(tmp_path / "a", publish_measurements=True)
    assert pipeline.query(tmp_path / "a", "total")["estimate"][0] == pytest.approx(len(PERSONS), abs=100)
    with pytest.raises(pipeline.InputError, match="has sums"):
        pipeline.estimate(tmp_path / "a", tmp_path / "b")


@given(
    st.lists(st.tuples(st.integers(1, 10**6), st.integers(-(10**9), 10**9), st.integers(0, 2)), min_size=1),
    st.tuples(st.integers(-1000, 1000), st.integers(0, 1000)),
    st.floats(0, 1),
    st.floats(1e-6, 1e10),
)
def test_totals_are_allocated_within_the_bounds_for_any_measurements(cells, bounds, fraction, variance):
    counts, measurements, parent = np.array(cells).T
    parent, lower, upper = np.unique(parent, return_inverse=True)[1], bounds[0], sum(bounds)
    totals = np.rint(np.bincount(parent, counts) * (lower + fraction * (upper - lower))).astype(int)
    sums = NoisySums(counts, measurements, variance, lower, upper).allocate_totals(totals, parent)
    assert np.array_equal(np.bincount(parent, sums), totals)
    assert ((lower * counts <= sums) & (sums <= upper * counts)).all()
