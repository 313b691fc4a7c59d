"""Synthesis hides outliers and rare categories, and preserves structural zeros."""

import numpy as np
import polars as pl
import pytest

import pipeline

PERSON_COUNT = 400
AREAS = pl.DataFrame({"area": range(4)})
INDEX = pl.int_range(pl.len())
FULL_AND_PARTIAL = pytest.mark.parametrize("columns", [None, ["income"]])


def make_persons():
    random = np.random.default_rng(0)
    categories = {name: random.integers(3, size=PERSON_COUNT) for name in "abc"}
    incomes = random.integers(20_000, 80_000, PERSON_COUNT)
    return pl.DataFrame({"area": np.arange(PERSON_COUNT) // 100, **categories, "income": incomes})


PERSONS = make_persons()


@pytest.fixture
def synthesise(tmp_path):
    """Run a synthesis, and return its public-use file."""

    def run_synthesis(persons, columns=None, copies=20, zeros=()):
        weight = ["weight"] if "weight" in persons else []
        config = {
            "data": {"weight": "weight"} if weight else {},
            "geography": {"levels": "area"},
            "attributes": {name: {"values": [0, 1, 2, 3]} for name in "abc"},
            "amounts": {"income": {"missing": ["N"]}},
            "tables": {"t": "a * b * c"},
            "invariants": {"zero": [{"where": where} for where in zeros]},
            "output": {"public_use": ["area", "a", "b", "c", "income", *weight]},
            "protect": [{"method": "synthesise", "copies": copies, "columns": columns}],
        }
        return pipeline.run(config, tmp_path, data=persons, geography=AREAS, seed=0).public_use()

    return run_synthesis


def set_income(condition, value, persons=PERSONS):
    return persons.with_columns(income=pl.when(condition).then(value).otherwise("income"))


@FULL_AND_PARTIAL
@pytest.mark.parametrize(("value", "count"), [(9_000_000, 1), (-9_000_000, 1), (9_000_000, 19), (200_000, 3)])
def test_extreme_amounts_leave_no_value_outside_the_range_of_the_others(synthesise, columns, value, count):
    persons = set_income(INDEX.lt(count), value + INDEX)
    incomes = synthesise(persons, columns)["income"]
    assert incomes.is_between(20_000, 80_000).all()
    assert incomes.mean() == pytest.approx(persons["income"].clip(20_000, 80_000).mean(), rel=0.02)


@FULL_AND_PARTIAL
@pytest.mark.parametrize("value", [9_000_000, 54_321])
def test_the_only_amount_among_missing_ones_is_not_copied(synthesise, columns, value):
    persons = set_income(INDEX == 0, value).with_columns(pl.col("income").cast(pl.String))
    rows = synthesise(set_income(INDEX.is_between(1, 99), pl.lit("N"), persons), columns)
    assert rows["income"].max() <= 80_000
    assert (rows.filter(area="0")["income"] == value).sum() == 0
    assert rows["income"].null_count() / len(rows) == pytest.approx(0.25, abs=0.03)


def test_an_amount_with_too_few_values_is_rejected(synthesise):
    persons = set_income(INDEX >= 3, pl.lit("N"), PERSONS.with_columns(pl.col("income").cast(pl.String)))
    with pytest.raises(pipeline.InputError, match="income has 3 values that are not missing, and needs 40"):
        synthesise(persons)


@FULL_AND_PARTIAL
def test_an_amount_that_is_extreme_only_in_its_area_is_hidden(synthesise, columns):
    persons = set_income((pl.col("area") == 3) | (INDEX == 0), pl.col("income") + 5_000_000)
    assert synthesise(persons, columns).filter(area="0")["income"].max() < 500_000


def test_the_mean_of_a_skewed_amount_with_many_zeros_is_preserved(synthesise):
    random = np.random.default_rng(0)
    incomes = random.lognormal(10, 0.8, 8000).astype(int) * (random.random(8000) < 0.2)
    persons = pl.concat([PERSONS] * 20).with_columns(income=incomes)
    assert synthesise(persons, ["income"], copies=10)["income"].mean() == pytest.approx(incomes.mean(), rel=0.04)


def test_an_extreme_weight_is_hidden_and_weights_stay_integers(synthesise):
    weights = synthesise(PERSONS.with_columns(weight=pl.when(INDEX == 0).then(90_000).otherwise(10 + INDEX % 20)))
    assert set(weights["weight"]) == set(range(10, 30))


@pytest.mark.parametrize("columns", [None, ["a"]])
def test_a_rare_category_does_not_reveal_its_area(synthesise, columns):
    persons = PERSONS.with_columns(a=pl.when(INDEX < 2).then(3).otherwise(pl.col("area") % 3))
    rare = synthesise(persons, columns, copies=60).filter(a="3")
    assert len(rare) == pytest.approx(120, rel=0.35)
    assert (rare["area"] == "0").mean() == pytest.approx(0.25, abs=0.15)


@pytest.mark.parametrize("columns", [None, ["a"], ["c", "a"], ["b", "c"]])
def test_structural_zeros_are_preserved(synthesise, columns):
    """Together, the first two zeros also exclude a = 0 with b = 0, which neither names."""
    zeros = [{"a": [0], "c": [0, 3]}, {"b": [0], "c": [1, 2]}, {"a": [2], "b": [2], "c": [2]}]

    def is_in_zero():
        conditions = (
            pl.all_horizontal(pl.col(name).cast(pl.Int64).is_in(codes) for name, codes in zero.items())
            for zero in zeros
        )
        return pl.any_horizontal(conditions)

    persons = PERSONS.filter(~is_in_zero()).head(60)
    rows = synthesise(persons, columns, zeros=zeros)
    assert rows.filter(is_in_zero()).is_empty()
    assert rows.select("a", "b", "c").n_unique() >= persons.select("a", "b", "c").n_unique()
