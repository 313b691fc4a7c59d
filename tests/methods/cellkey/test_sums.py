"""The error on a dominant contribution is the same in every sum, and sums do not undo the noise on counts."""

import numpy as np
import polars as pl
import pytest

import pipeline

AREA_COUNT, AREA_SIZE, DOMINANT = 200, 12, 10**7
AREAS = pl.DataFrame({"area": range(AREA_COUNT)})
FLAGS = list("abcd")


def make_persons():
    """The first person of each area is dominant, has every flag 0, and shares a household with the second."""
    random, index = np.random.default_rng(0), np.arange(AREA_COUNT * AREA_SIZE)
    is_dominant = index % AREA_SIZE == 0
    return pl.DataFrame(
        {
            "area": index // AREA_SIZE,
            "household": index // 2,
            "key": random.integers(10**8, size=len(index)) / 10**8,
            "pay": np.where(is_dominant, DOMINANT, random.integers(500, 1500, len(index))),
            **{flag: random.integers(2, size=len(index)) * ~is_dominant for flag in FLAGS},
        }
    )


PERSONS = make_persons()


@pytest.fixture
def run_sums(tmp_path_factory):
    def run_release(tables, persons=PERSONS, name="pay", times=1, record_key="key"):
        step = {"method": "cellkey", "record_key": record_key, "max_noise": 2, "variance": "1", "magnitude": name}
        config = {
            "data": {"household": "household"},
            "geography": {"levels": "area"},
            "attributes": {flag: {"values": [0, 1]} for flag in FLAGS},
            "amounts": {name: {"column": "pay", "times": times}},
            "tables": {table: settings | {"levels": "area", "zeros": True} for table, settings in tables.items()},
            "protect": [step],
        }
        return pipeline.run(config, tmp_path_factory.mktemp("sums"), data=persons, geography=AREAS, seed=0)

    return run_release


def test_averaging_over_cells_and_units_leaves_the_error_on_a_dominant_contribution(run_sums):
    tables = {flag: {"query": flag} for flag in FLAGS} | {"households": {"query": "total", "unit": "households"}}
    release = run_sums(tables)
    cells = [release.table(flag).filter(pl.col(flag) == "0") for flag in FLAGS] + [release.table("households")]
    cells = pl.concat(frame.select("geocode", "count", error=pl.col("sum") / DOMINANT - 1) for frame in cells)
    errors = cells.filter(pl.col("count") > 0).group_by("geocode").agg(pl.col("error").mean())["error"]
    assert errors.abs().mean() == pytest.approx(0.225, abs=0.01)
    assert errors.abs().quantile(0.02) > 0.13
    assert errors.mean() == pytest.approx(0, abs=0.05)


def test_the_name_scale_and_sign_of_the_amount_do_not_change_the_factors(run_sums):
    tables = {"t": {"query": "total"}}
    expected = run_sums(tables).table("t")["sum"].to_numpy()
    assert (run_sums(tables, name="earnings").table("t")["sum"].to_numpy() == expected).all()
    assert run_sums(tables, times=100).table("t")["sum"].to_numpy() / 100 == pytest.approx(expected, abs=1)
    negated = run_sums(tables, PERSONS.with_columns(-pl.col("pay"))).table("t")["sum"].to_numpy()
    assert -negated == pytest.approx(expected, abs=1)


def test_floating_point_error_in_the_keys_does_not_change_the_factors(run_sums):
    tables, persons = {"t": {"query": "total"}}, PERSONS.with_columns(inexact=pl.col("key") + 1e-13)
    assert run_sums(tables, persons, record_key="inexact").table("t").equals(run_sums(tables).table("t"))


@pytest.mark.parametrize("amount", [0, 50_000])
def test_the_difference_of_two_cells_is_not_the_contribution(run_sums, amount):
    is_target = pl.int_range(pl.len()) % AREA_SIZE == 0
    persons = PERSONS.with_columns(a=is_target.cast(pl.Int64), pay=pl.when(is_target).then(amount).otherwise(40_000))
    release = run_sums({"all": {"query": "total"}, "others": {"query": "total", "where": {"a": 0}}}, persons)
    totals, others = release.table("all"), release.table("others")
    errors = (totals["sum"] - others["sum"] - amount).filter(totals["count"] - others["count"] == 1)
    assert len(errors) > 30
    assert errors.abs().median() > 10_000


def test_sums_are_unbiased_and_non_negative_and_do_not_reveal_unperturbed_counts(run_sums):
    amounts = np.random.default_rng(1).lognormal(10, 1, len(PERSONS)).astype(int) * PERSONS["b"].to_numpy()
    table = run_sums({"t": {"query": "a", "margins": True}}, PERSONS.with_columns(pay=amounts)).table("t")
    cells, margins = table.filter(pl.col("a") != "Total"), table.filter(a="Total")
    assert table["sum"].min() >= 0
    assert cells["sum"].sum() == pytest.approx(amounts.sum(), rel=0.03)
    discrepancies = cells["sum"].to_numpy().reshape(-1, 2).sum(axis=1) - margins["sum"].to_numpy()
    assert (np.abs(discrepancies) <= 2).mean() < 0.02
