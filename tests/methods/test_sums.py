"""Sums and means of an amount, from each table step that can protect them."""

import math

import numpy as np
import polars as pl
import pytest

import pipeline
from tests.samples import get_metrics_by_name, rewrite_parquet

AREAS = pl.DataFrame({"area": [f"a{n:04}" for n in range(3000)]})
PERSONS = pl.DataFrame(
    {"area": AREAS["area"].gather(np.arange(6000) // 2), "category": ["x", "y"] * 3000, "pay": [5000, -400] * 3000}
)
CELL_KEY = {"method": "cellkey", "max_noise": 1, "variance": "0.5", "magnitude": "pay"}


def run_release(directory, *steps, data=PERSONS, query="total", **overrides):
    config = {
        "geography": {"levels": "area"},
        "attributes": {"category": {"values": ["x", "y"]}},
        "tables": {"t": {"query": query, "levels": "area", "margins": query != "total"}},
        "protect": list(steps),
    }
    return pipeline.run(config | overrides, directory, data=data, geography=AREAS, seed=0)


@pytest.mark.parametrize(
    ("budget", "clamp", "clamped_sum", "standard_deviation"),
    [
        ({"rho": 8}, [0, 2000], 2000, 2000 / 2),  # one sign: 2 M^2 / (2 rho), with half of rho
        ({"rho": 8}, [-1000, 2000], 1600, 2000 / 2 * math.sqrt(2)),  # both signs: 4 M^2 / (2 rho)
        ({"rho": 8, "sums_share": "1/8"}, [-300, -1], -301, 300),
        ({"epsilon": 8, "distribution": "laplace"}, [-1000, 2000], 1600, 2 * 2000 / 4 * math.sqrt(2)),
    ],
)
def test_noise_on_private_sums_is_calibrated_to_the_clamp(tmp_path, budget, clamp, clamped_sum, standard_deviation):
    release = run_release(tmp_path, {"method": "noise", "magnitude": "pay", "clamp": clamp, **budget})
    table = release.table("t")
    assert len(table) == len(AREAS)
    assert table["sum"].mean() == pytest.approx(clamped_sum, abs=4 * standard_deviation / math.sqrt(len(AREAS)))
    assert table["sum"].std() == pytest.approx(standard_deviation, rel=0.07)
    assert abs(np.corrcoef(table["sum"], table["count"])[0, 1]) < 0.07
    assert table["count"].var() == pytest.approx(
        {"1/8": 1 / 17.3, None: 0.215}[budget.get("sums_share")] if "rho" in budget else 0.362, rel=0.25
    )
    metrics = get_metrics_by_name(pipeline.report(tmp_path, data=PERSONS, geography=AREAS).rows, "area", "t")
    assert (metrics["clamping_bias"], metrics["clamping_bias_percent"]) == pytest.approx(
        (clamped_sum - 4600, (clamped_sum - 4600) / 46)
    )
    assert metrics["sum_me"] == pytest.approx(table["sum"].mean() - 4600)


def test_private_sums_require_a_clamp(tmp_path):
    with pytest.raises(pipeline.InputError, match="magnitude and clamp go together"):
        run_release(tmp_path, {"method": "noise", "rho": 1, "magnitude": "pay"})


def test_cell_key_perturbs_a_single_contribution_and_is_consistent_across_tables(tmp_path):
    table = run_release(tmp_path / "a", CELL_KEY, query="category").table("t")
    errors = table.filter(category="x")["mean"] / 5000 - 1
    assert (errors.abs().min(), errors.abs().max(), errors.mean()) == pytest.approx((0.15, 0.3, 0), abs=0.015)
    assert table.filter(category="Total").drop("category").equals(run_release(tmp_path / "b", CELL_KEY).table("t"))
    suppressed = run_release(tmp_path / "c", CELL_KEY | {"threshold": 2}).table("t")
    assert 0 < suppressed["count"].null_count() == suppressed["sum"].null_count() == suppressed["mean"].null_count()


def test_sums_of_protected_records_are_additive_and_verified(tmp_path):
    data = PERSONS.with_columns(pl.col("pay").cast(pl.String).replace("-400", "n/a"))
    steps = {"method": "sample", "rate": "0.5"}, {"method": "tabulate", "magnitude": "pay"}
    release = run_release(tmp_path, *steps, data=data, query="category", amounts={"pay": {"zero": ["N/A"]}})
    assert set(release.table("t").filter(pl.col("category") != "Total")[:, 2:].rows()) == {
        ("x", 2, 10_000, 5000),
        ("y", 2, 0, 0),
    }
    rewrite_parquet(release.public, "tables/t.parquet", lambda rows: rows.with_columns(pl.col("sum") + 1))
    with pytest.raises(pipeline.VerificationError, match="a mean is not its sum over its count"):
        pipeline.verify(tmp_path)
    rewrite_parquet(
        release.public, "tables/t.parquet", lambda rows: rows.with_columns(mean=pl.col("sum") / pl.col("count"))
    )
    with pytest.raises(pipeline.VerificationError, match="a margin is not the sum"):
        pipeline.verify(tmp_path)


@pytest.mark.parametrize(
    ("raw_value", "message"), [("12.5", "more than 0 decimals"), ("", "empty"), ("n/a", "not a number")]
)
def test_invalid_amount_is_rejected(tmp_path, raw_value, message):
    with pytest.raises(pipeline.InputError, match=f"row 1, column pay: .*{message}"):
        run_release(tmp_path, CELL_KEY, data=PERSONS.with_columns(pay=pl.lit(raw_value)))


def test_amount_with_decimals_is_summed_in_smaller_units(tmp_path):
    data = pl.concat([PERSONS] * 2).with_columns(pay=pl.lit("1234,56"))
    step = {"method": "suppress", "magnitude": "pay", "group_disclosure": False}
    with pytest.raises(pipeline.InputError, match="write times = 100"):
        run_release(tmp_path, step, data=data, amounts={"pay": {"decimals": 2}})
    release = run_release(tmp_path, step, data=data, amounts={"pay": {"times": 100}})
    assert set(release.table("t")["sum"]) == {493_824}
    assert release.manifest["amounts"]["pay"]["times"] == 100


def test_mean_is_omitted_if_an_amount_can_be_missing(tmp_path):
    assert run_release(tmp_path, CELL_KEY, amounts={"pay": {"missing": ["-400"]}}).table("t").columns[-2:] == [
        "count",
        "sum",
    ]


def test_enumerable_record_keys_are_rejected_for_sums(tmp_path):
    data = PERSONS.with_columns(key=pl.int_range(pl.len()) % 1000 / 1000)
    with pytest.raises(pipeline.InputError, match="6 decimals or more"):
        run_release(tmp_path, CELL_KEY | {"record_key": "key"}, data=data)
