"""Counts and amounts that record steps leave exact are checked, both from the settings and from the output."""

import math
from itertools import count, product

import numpy as np
import polars as pl
import pytest

import pipeline

AREAS = pl.DataFrame({"region": list("AABB"), "town": ["t0", "t1", "t2", "t3"], "city": ["x", "y", "y", "y"]})
AREAS_WITH_SLIVER = AREAS.with_columns(city=pl.Series(["x", "-", "y", "y"]))
CATEGORIES = {"sex": ["f", "m"], "age": ["0", "1", "2"], "faith": ["a", "b"]}
PRAM = {"method": "pram", "change": {"faith": {"keep": "0.7"}}}
NOISE = {"method": "amount_noise", "amounts": {"income": {"multiply": 0.2}}}
SAMPLE = {"method": "sample", "rate": "0.5", "weights": False}
SUMS = {"method": "tabulate", "magnitude": "income"}


def create_persons(count_per_cell=6, **single_cell):
    """Every cell has `count_per_cell` persons, except that those that match `single_cell` have one in all."""
    cells = pl.DataFrame(product(AREAS["town"], *CATEGORIES.values()), ["town", *CATEGORIES], orient="row")
    persons = pl.concat([cells] * count_per_cell)
    if single_cell:
        is_rare = pl.all_horizontal(pl.col(name) == value for name, value in single_cell.items())
        persons = pl.concat([persons.filter(~is_rare), persons.filter(is_rare).head(1)])
    return persons.with_columns(income=1000 + pl.int_range(pl.len()), factor=100 + pl.int_range(pl.len()))


def create_config(steps, tables, **sections):
    attributes = {name: {"values": values, "other": "?"} for name, values in CATEGORIES.items()}
    attributes["age"]["groupings"] = {
        "infant": {"yes": ["0"], "no": ["1", "2"]},
        "child": {"yes": ["0", "1"], "no": ["2"]},
    }
    return {
        "geography": {"levels": ["region", "town"], "off_spine": ["city"], "no_area": {"city": "-"}},
        "attributes": attributes,
        "amounts": {"income": {}},
        "tables": tables,
        "protect": steps,
    } | sections


@pytest.fixture
def publish_release(tmp_path):
    indices = count()

    def run_unseeded(steps, tables, persons=None, areas=AREAS, **sections):
        directory = tmp_path / str(next(indices))
        persons = create_persons() if persons is None else persons
        config = create_config(steps, tables, **sections)
        return pipeline.run(config, directory / "out", data=persons, geography=areas, ledger=directory / "ledger.json")

    return run_unseeded


@pytest.mark.parametrize(
    "step",
    [
        PRAM,
        NOISE,
        {"method": "k_anonymity", "k": 3, "keys": ["town", "faith"]},
        {"method": "recode", "min_area": 2},
        {"method": "recode", "generalise": {"age": "child"}},
        {"method": "sample", "rate": "0.95"},
        {"method": "pram", "change": {"sex": {"keep": "0.999"}}},
        {"method": "pram", "change": {"sex": {"matrix": [[0, 1], [1, 0]]}}},
    ],
)
def test_plan_and_run_reject_a_table_that_no_step_covers(publish_release, step):
    with pytest.raises(pipeline.InputError, match=r"no step (protects sex|randomises)"):
        pipeline.plan(create_config([step], {"t": "sex"}), geography=AREAS)
    with pytest.raises(pipeline.InputError, match=r"no step (protects sex|randomises)"):
        publish_release([step], {"t": "sex"})


@pytest.mark.parametrize(
    ("tables", "single_cell", "marginal"),
    [
        ({"t": "sex * faith"}, {"town": "t1", "sex": "f"}, "sex by town"),
        ({"t": "faith", "u": "total"}, {"town": "t1"}, "total by town"),
        ({"t": "infant * faith", "u": "child * faith"}, {"town": "t1", "age": "1"}, "age by town"),
        ({"t": {"query": "faith", "where": {"sex": "m"}}, "u": "faith"}, {"town": "t1", "sex": "f"}, "sex by town"),
        (
            {"t": {"query": "sex * faith", "levels": ["region", "city"]}},
            {"town": "t1", "sex": "f"},
            "sex by region and city",
        ),
        (
            {"t": "sex * faith", "u": "age * faith", "v": {"query": "sex * age * faith", "levels": "nation"}},
            {"town": "t1", "sex": "f", "age": "0"},
            r"sex \* age by town",
        ),
    ],
)
def test_a_small_count_that_stays_exact_is_rejected_and_large_ones_pass(publish_release, tables, single_cell, marginal):
    assert publish_release([PRAM], tables, areas=AREAS_WITH_SLIVER).publishable
    with pytest.raises(pipeline.InputError, match=f"counts of {marginal}.* exact, and 1 of them"):
        publish_release([PRAM], tables, create_persons(**single_cell), AREAS_WITH_SLIVER)


def test_a_small_count_that_no_table_determines_passes(publish_release):
    persons = create_persons(town="t1", sex="f", age="0")
    assert publish_release([PRAM], {"t": "sex * faith", "u": "age * faith"}, persons).publishable


def test_a_small_count_that_follows_from_structural_zeros_is_rejected(publish_release):
    """No child is male, so the adult women are all women less the children."""
    zeros = {"zero": [{"where": {"age": age, "sex": "m"}} for age in ("0", "1")]}
    tables, is_possible = {"t": "sex * faith", "u": "age * faith"}, (pl.col("age") == "2") | (pl.col("sex") == "f")
    assert publish_release([PRAM], tables, create_persons().filter(is_possible), invariants=zeros).publishable
    persons = create_persons(town="t1", sex="f", age="2").filter(is_possible)
    with pytest.raises(pipeline.InputError, match=r"counts of sex \* age by town.* exact, and 1 of them"):
        publish_release([PRAM], tables, persons, invariants=zeros)
    persons = create_persons(town="t1", sex="f", age="2").filter((pl.col("age") != "0") | (pl.col("sex") == "f"))
    assert publish_release([PRAM], tables, persons, invariants={"zero": zeros["zero"][:1]}).publishable


def test_categories_that_a_matrix_never_mixes_stay_exact(publish_release):
    step = {"method": "pram", "change": {"age": {"matrix": [["0.7", "0.3", 0], ["0.3", "0.7", 0], [0, 0, 1]]}}}
    assert publish_release([step], {"t": "age"}, create_persons(town="t1", age="0")).publishable
    with pytest.raises(pipeline.InputError, match="counts of age by town"):
        publish_release([step], {"t": "age"}, create_persons(town="t1", age="2"))


def test_k_anonymity_covers_its_keys_only_at_its_level(publish_release):
    step, persons = {"method": "k_anonymity", "k": 3, "keys": ["region", "sex"]}, create_persons(town="t1", sex="f")
    assert publish_release([step], {"t": {"query": "sex", "levels": "region"}}, persons).publishable
    with pytest.raises(pipeline.InputError, match="counts of sex by town"):
        publish_release([step], {"t": "sex"}, persons)


def test_a_declared_invariant_is_published_unchanged(publish_release):
    invariants = {"exact": [{"level": "town", "query": "sex"}]}
    release = publish_release(
        [PRAM], {"t": "sex * faith", "u": "sex"}, create_persons(town="t1", sex="f"), invariants=invariants
    )
    assert release.table("u").filter(geocode="t1", sex="f")["count"].item() == 1


@pytest.mark.parametrize("incomes", [[90_000], [0] * 6, [50_000, 40_000]])
def test_sums_of_an_exact_amount_must_pass_the_dominance_rule(publish_release, incomes):
    persons, tables = create_persons(), {"t": "sex * age"}
    assert publish_release([PRAM | {"change": {"sex": {"keep": "0.9"}}}, SUMS], tables, create_persons(20)).publishable
    rows = persons.with_row_index().filter(town="t1")["index"]
    persons = persons.with_columns(persons["income"].scatter(rows, [*incomes, *[0] * (len(rows) - len(incomes))]))
    with pytest.raises(pipeline.InputError, match="no step randomises income"):
        publish_release([PRAM, SUMS], {"t": "faith"}, persons)
    assert publish_release([PRAM, NOISE, SUMS], {"t": "faith"}, persons).publishable


def test_negligible_noise_on_an_amount_is_rejected(publish_release):
    with pytest.raises(pipeline.InputError, match="would protect nothing"):
        publish_release([PRAM, NOISE | {"amounts": {"income": {"add": 1}}}, SUMS], {"t": "faith"})


def test_a_public_use_column_is_randomised_shared_or_declared(publish_release):
    output, tables = {"public_use": ["town", "sex", "faith", "income"]}, {"t": "faith"}
    with pytest.raises(pipeline.InputError, match="288 records agree with fewer than 2 others"):
        publish_release([PRAM], tables, output=output)
    assert len(publish_release([PRAM, NOISE], tables, output=output).public_use()) == 288
    declared = publish_release([PRAM], tables, output=output | {"unprotected_columns": ["income"]})
    assert "public-use column: income" in declared.manifest["unprotected"]


def test_k_anonymity_assigns_each_class_its_mean_weight(publish_release):
    persons, step = create_persons(), {"method": "k_anonymity", "k": 3, "keys": ["town", "sex"]}
    sections = {"data": {"weight": "factor"}, "output": {"public_use": ["town", "sex", "weight"]}}
    rows = publish_release([step], {"t": "sex"}, persons, **sections).public_use().unique()
    means = rows.join(persons.group_by("town", "sex").agg(pl.col("factor").mean()), ["town", "sex"])
    assert (len(means), (means["weight"] - means["factor"]).abs().max() <= 0.5) == (8, True)


def test_no_record_of_the_public_use_preset_is_rare_on_its_exact_columns(tmp_path):
    rows = pipeline.run(pipeline.init(tmp_path, "public_use"), tmp_path / "out").public_use()
    assert rows.group_by(pl.exclude("income")).len()["len"].min() >= 3
    assert len(rows) > 3500


@pytest.mark.parametrize(
    ("steps", "persons"),
    [
        ([{"method": "k_anonymity", "k": 500, "keys": ["sex"]}], create_persons()),
        ([{"method": "random_round", "base": 5}], create_persons().clear()),
        ([{"method": "noise", "rho": 1}], create_persons().clear()),
        ([{"method": "suppress", "threshold": 1000}], create_persons()),
    ],
)
def test_an_empty_release_is_rejected(publish_release, steps, persons):
    with pytest.raises(pipeline.InputError, match="the release would be empty"):
        publish_release(steps, {"t": "sex"}, persons)


def test_pram_preserves_structural_zeros_and_its_estimates_stay_unbiased(tmp_path):
    persons = create_persons(150).filter((pl.col("age") != "0") | (pl.col("faith") != "b"))
    step = {"method": "pram", "change": {"age": {"epsilon": 1}, "faith": {"epsilon": 1}, "sex": {"epsilon": 1}}}
    zeros = {"zero": [{"where": {"age": "0", "faith": "b"}}]}
    config, z_scores = create_config([step], {"t": "sex * age * faith"}, invariants=zeros), []
    for seed in range(10):
        release = pipeline.run(config, tmp_path / str(seed), data=persons, geography=AREAS, seed=seed)
        assert release.table("t").filter(age="0", faith="b").is_empty()
        rows = pipeline.query(release.public, "age", level="town").join(
            persons.group_by("age", geocode="town").len(), ["geocode", "age"]
        )
        z_scores.append((rows["estimate"] - rows["len"]) / rows["standard_error"])
    assert np.abs(np.mean(z_scores, axis=0)).max() < 3.5 / math.sqrt(10)
    assert np.std(z_scores) == pytest.approx(1, abs=0.2)
    assert release.manifest["steps"][0]["guarantee"].endswith("epsilon = 2 for age, 2 for faith, 1 for sex")


def test_a_matrix_row_that_does_not_sum_to_one_is_named():
    step = {"method": "pram", "change": {"sex": {"matrix": [["0.5", "0.5"], ["0.333", "0.666"]]}}}
    with pytest.raises(pipeline.InputError, match=r"matrix\[2\] adds up to 0\.999"):
        pipeline.plan(create_config([step], {"t": "sex"}), geography=AREAS)


def test_a_level_whose_borders_no_swap_crossed_is_exact(publish_release):
    persons = pl.concat([create_persons(), create_persons(1).head(1).with_columns(age=pl.lit("?"))])
    persons = pl.concat([persons, persons.filter(town="t3").head(3).with_columns(age=pl.lit("?"))])
    step, geography = {"method": "swap", "risk": ["sex"], "rate": "0.3"}, {"levels": ["region", "town"]}
    with pytest.raises(pipeline.InputError, match="counts of age by region exact"):
        publish_release([step], {"t": "age"}, persons, geography=geography)
    assert publish_release([step | {"risk": ["age"]}], {"t": "age"}, persons, geography=geography).publishable


def test_a_category_that_structural_zeros_isolate_is_not_randomised(publish_release):
    persons = create_persons(town="t1", age="2").filter((pl.col("age") == "2") == (pl.col("sex") == "f"))
    zeros = [{"where": {"age": "2", "sex": ["m", "?"]}}, {"where": {"age": ["0", "1", "?"], "sex": "f"}}]
    with pytest.raises(pipeline.InputError, match="counts of age by town"):
        publish_release(
            [PRAM | {"change": {"age": {"keep": "0.5"}}}], {"t": "age"}, persons, invariants={"zero": zeros}
        )


def test_additive_noise_must_hide_an_outlier(publish_release):
    persons, noise = create_persons(), NOISE | {"amounts": {"income": {"add": 500}}}
    persons = persons.with_columns(persons["income"].scatter(0, 25_000_000))
    with pytest.raises(pipeline.InputError, match="1 extreme values of income"):
        publish_release([PRAM, noise, SUMS], {"t": "faith"}, persons)
    top_code = {"method": "recode", "amounts": {"income": {"top": 1200}}}
    assert publish_release([PRAM, top_code, noise, SUMS], {"t": "faith"}, persons).publishable
