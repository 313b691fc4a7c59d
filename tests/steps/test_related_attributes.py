"""Attributes whose definitions relate their counts, under the methods that publish exact or additive tables."""

from contextlib import nullcontext
from itertools import combinations_with_replacement

import numpy as np
import polars as pl
import pytest

import pipeline
from pipeline.release.inputs import ReleaseInputs
from pipeline.steps.household_definitions import find_possible_cells

AGES = ["infant", "teen", "adult"]
TOWNS = pl.DataFrame({"town": ["A", "B"]})
ATTRIBUTES = {
    "age": {"values": AGES},
    "role": {"values": ["head", "other"]},
    "has_child": {"derive": "any_member", "where": {"age": ["infant", "teen"]}},
    "has_infant": {"derive": "any_member", "where": {"age": "infant"}},
    "head_age": {"derive": "householder", "source": "age"},
    "size": {"derive": "household_size", "bins": [1, 2]},
}
BANDS = {
    "minor": {"column": "years", "bins": [0, 18]},
    "pupil": {"column": "Years", "bins": [0, 19]},
    "home": {"column": "town", "values": ["A", "B"]},
}
SUPPRESS = {"method": "suppress"}
PRAM = {"method": "pram", "change": {"faith": {"keep": "0.6"}}}
CELL_KEY = {"method": "cellkey", "record_key": "key", "max_noise": 7, "variance": "4"}


def create_config(queries, step, unit="persons", attributes=ATTRIBUTES):
    return {
        "data": {"household": "id", "householder": {"role": "head"}},
        "geography": {"levels": ["town"]},
        "attributes": attributes,
        "tables": {f"t{index}": {"query": query, "unit": unit, "margins": True} for index, query in enumerate(queries)},
        "invariants": {"zero": [{"where": {"age": "infant", "role": "head"}}]},
        "protect": [step],
    }


def create_persons(households):
    """Each household is its town, then the ages of its members, the householder first."""
    rows = [
        (index, town, age, "other" if position else "head")
        for index, (town, *ages) in enumerate(households)
        for position, age in enumerate(ages)
    ]
    return pl.DataFrame(rows, ["id", "town", "age", "role"], orient="row")


@pytest.mark.parametrize("query", [" * ".join(ATTRIBUTES), "has_child * has_infant * head_age * size"])
def test_possible_cells_are_those_of_all_households(query):
    others = [ages for size in range(4) for ages in combinations_with_replacement(AGES, size)]
    persons = create_persons([("A", head, *ages) for head in AGES[1:] for ages in others])
    inputs = ReleaseInputs.from_config(create_config([query], SUPPRESS), TOWNS)
    design, records = inputs.design, inputs.read_dataset(persons).persons
    possible = find_possible_cells(design, [design.tables[0].query])
    assert np.flatnonzero(possible.mask).tolist() == np.unique(records.get_cells(possible.query)).tolist()


def test_suppression_hides_the_difference_of_nested_definitions(tmp_path):
    """One household of A has a child and no infant."""
    households = [("A", "adult", "teen"), *[("A", "adult", "infant")] * 6, *[("A", "adult")] * 9]
    households += [("B", "adult", age) for age in AGES] * 9
    config = create_config(["has_child", "has_infant"], SUPPRESS, "households")
    release = pipeline.run(config, tmp_path, data=create_persons(households), geography=TOWNS, seed=0)
    counts = [release.table(name).filter(geocode="A")["count"].to_list() for name in ("t0", "t1")]
    assert [None, None, 16] in counts


@pytest.mark.parametrize(("teen_count", "is_rejected"), [(1, True), (3, False)])
def test_record_steps_may_not_leave_the_difference_of_nested_definitions_exact(tmp_path, teen_count, is_rejected):
    households = [*[("A", "adult", "teen")] * teen_count, *[("A", "adult", "infant")] * 6, *[("A", "adult")] * 9]
    persons = create_persons(households + [("B", "adult", age) for age in AGES] * 9)
    attributes = ATTRIBUTES | {"faith": {"values": ["a", "b"]}}
    config = create_config(["has_child * faith", "has_infant * faith"], PRAM, attributes=attributes)
    with pytest.raises(pipeline.InputError, match=r"has_child \* has_infant by town") if is_rejected else nullcontext():
        assert pipeline.run(config, tmp_path, data=persons.with_columns(faith=pl.lit("a")), geography=TOWNS).publishable


def test_the_joint_fit_puts_no_count_in_an_excluded_cell(tmp_path):
    persons = create_persons([("A", "adult", "infant"), ("B", "teen"), ("B", "adult")])
    step = {"method": "cellkey", "max_noise": 7, "variance": "4", "additive": True}
    config = create_config(["head_age * has_child", "has_infant * has_child"], step)
    config["invariants"]["exact"] = [{"level": "town", "query": "total"}]
    release = pipeline.run(config, tmp_path, data=persons, geography=TOWNS, seed=0)
    assert release.table("t0").filter(head_age="infant").is_empty()
    assert release.table("t1").filter(has_child="no", has_infant="yes").is_empty()


@pytest.mark.parametrize(
    ("queries", "step", "message"),
    [
        (["minor", "pupil"], SUPPRESS, "pupil and the attribute minor both read the column"),
        (["minor", "pupil"], {"method": "coarsen"}, "pupil and the attribute minor both read the column"),
        (["minor"], CELL_KEY | {"on_demand": {}}, "pupil and the attribute minor both read the column"),
        (["minor", "pupil"], CELL_KEY, "pupil and the attribute minor both read the column"),
        (["minor", "pupil"], {"method": "random_round", "base": 3}, "pupil and the attribute minor both read"),
        (["home"], SUPPRESS, "home and the level town both read the column"),
        (["minor"], SUPPRESS | {"magnitude": "years"}, "minor and the amount years both read the column"),
        (["has_child", "age"], SUPPRESS, "t0 counts persons by has_child"),
        (["size"], {"method": "small_count_round"}, "t0 counts persons by size"),
        (["size"], {"method": "random_round", "base": 5}, "t0 counts persons by size"),
        (["size"], {"method": "controlled_round", "base": 5}, "t0 counts persons by size"),
    ],
)
def test_related_attributes_are_refused(queries, step, message):
    with pytest.raises(pipeline.InputError, match=message):
        pipeline.plan(create_config(queries, step, attributes=ATTRIBUTES | BANDS), geography=TOWNS)


@pytest.mark.parametrize("step", [SUPPRESS, {"method": "coarsen"}])
def test_an_unpublished_attribute_may_share_a_column(step):
    plan = pipeline.plan(create_config(["minor"], step, attributes=ATTRIBUTES | BANDS), geography=TOWNS)
    assert len(plan.frame("tables")) == 1


def test_a_margin_that_a_definition_excludes_withholds_no_table_on_demand(tmp_path):
    households = [("A", head, *ages) for head in AGES[1:] for ages in combinations_with_replacement(AGES, 2)]
    step = {"method": "cellkey", "max_noise": 7, "variance": "4", "on_demand": {"sensitive": []}}
    pipeline.run(create_config(["age"], step), tmp_path, data=create_persons(households * 30), geography=TOWNS, seed=0)
    assert not pipeline.request_table(tmp_path, "has_child * has_infant * role", level="nation").withheld


@pytest.mark.parametrize(("column", "other"), [("years", "the amount years"), ("pupil", "the attribute minor")])
def test_record_steps_may_not_publish_the_true_column_of_randomised_bands(column, other):
    config = create_config(["minor"], {"method": "pram", "change": {"minor": {"keep": "0.7"}}}, attributes=BANDS)
    config |= {"data": {}, "invariants": {}, "amounts": {"years": {}}}
    assert len(pipeline.plan(config | {"output": {"public_use": ["minor"]}}, geography=TOWNS).frame("tables")) == 1
    with pytest.raises(pipeline.InputError, match=f"{other} both read the column"):
        pipeline.plan(config | {"output": {"public_use": ["minor", column]}}, geography=TOWNS)


@pytest.mark.parametrize(("bins", "is_rejected"), [([1, 2, 3, 4, 5], True), ([1, 3, 5], True), ([1, 2], False)])
def test_the_residual_variance_covers_the_households_that_persons_by_size_imply(bins, is_rejected):
    attributes = ATTRIBUTES | {"size": {"derive": "household_size", "bins": bins}}
    config = create_config(["size"], CELL_KEY, attributes=attributes)
    with pytest.raises(pipeline.InputError, match="divided by their household size") if is_rejected else nullcontext():
        assert len(pipeline.plan(config, geography=TOWNS).frame("tables")) == 1


@pytest.mark.parametrize(
    ("first_table", "second_table", "omitted_name", "message"),
    [
        ({"query": "has_child"}, {"query": "has_infant"}, "", "prove a count below 3"),
        ({"query": "has_child"}, {"query": "has_infant"}, "has_child", "any_member.* was published exactly"),
        ({"query": "head_age", "unit": "households"}, {"query": "age"}, "", "prove a count below 3"),
    ],
)
def test_the_ledger_relates_the_exact_tables_of_two_releases(
    tmp_path, first_table, second_table, omitted_name, message
):
    """One teenager is not a householder, and only that household has a child and no infant."""
    households = [("A", "adult", "teen"), *[("A", "adult", "infant")] * 6, *[("B", "adult", "adult")] * 9]
    persons = create_persons(households + [("B", "teen", "infant")] * 4)

    def publish_table(table, omitted_name, output_directory):
        attributes = {name: section for name, section in ATTRIBUTES.items() if name != omitted_name}
        config = create_config([], {"method": "swap", "risk": ["role"], "rate": "1"}, attributes=attributes)
        return pipeline.run(config | {"tables": {"t": table}}, output_directory, data=persons, geography=TOWNS)

    assert publish_table(first_table, "", tmp_path / "first").publishable
    with pytest.raises(pipeline.InputError, match=f"earlier releases.*{message}"):
        publish_table(second_table, omitted_name, tmp_path / "second")


def test_tables_on_demand_withhold_the_persons_of_few_households(tmp_path):
    """A has two households of 12, so its 24 persons give that count despite the noise."""
    households = [(town, "adult", *["teen"] * 11) for town in "A" * 2 + "B" * 60]
    households += [(town, "adult", *["teen"] * count) for town in "AB" * 150 for count in (0, 12)]
    attributes = ATTRIBUTES | {"size": {"derive": "household_size", "bins": [1, 12, 13]}}
    step = {"method": "cellkey", "max_noise": 7, "variance": "4", "on_demand": {"sensitive": []}}
    config = create_config(["role"], step, attributes=attributes)
    pipeline.run(config, tmp_path, data=create_persons(households), geography=TOWNS, seed=0)
    assert pipeline.request_table(tmp_path, "size", level="town").withheld == ["A"]
