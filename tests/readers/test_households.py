"""Household attributes that are declared or derived, persons in no household, and invalid households."""

import copy
import re

import polars as pl
import pytest

import pipeline
from pipeline.errors import InputError
from pipeline.model.counts import Aggregator
from pipeline.model.projection import (
    create_household_design,
    create_person_design,
    extract_household_records,
    extract_person_records,
)
from pipeline.release.inputs import ReleaseInputs

AREAS = pl.DataFrame({"town": ["a", "b"]})
PERSONS = """\
town,hid,role,sex,age,tenure
a,1,head,f,40,own
a,1,other,m,7,own
a,,dorm,m,20,
b,2,other,f,70,rent
b,2,head,m,71,rent
b,2,other,m,30,rent
b,NA,dorm,f,15,none
b,3,head,f,30,own
"""
CONFIG = {
    "data": {
        "household": "hid",
        "householder": {"role": "head"},
        "household_population": {"role": ["head", "other"]},
    },
    "geography": {"levels": ["town"]},
    "attributes": {
        "size": {"derive": "household_size", "bins": [1, 2, 3]},
        "role": {"values": ["head", "other", "dorm"]},
        "head_sex": {"derive": "householder", "source": "sex"},
        "sex": {"values": ["f", "m"], "groupings": {"all": {"any": ["f", "m"]}}},
        "age": {"values": [{"range": "0..99"}], "groupings": {"adult_age": {"young": ["15..64"], "old": ["65..99"]}}},
        "tenure": {"unit": "households", "values": ["own", "rent"]},
        "head_age": {"derive": "householder", "source": "adult_age", "groupings": {"senior": {"yes": "old"}}},
        "has_child": {"derive": "any_member", "where": {"age": "0..17"}},
    },
    "tables": {
        "households": {"query": "total", "unit": "households"},
        "types": {"query": "size * head_sex * head_age * has_child * tenure", "unit": "households"},
    },
    "protect": [{"method": "noise", "rho": 10**6}],
}
EXPECTED_TYPES = [
    ("a", "2", "f", "young", "yes", "own", 1),
    ("b", "1", "f", "young", "no", "own", 1),
    ("b", "3+", "m", "old", "no", "rent", 1),
]


def run_release(directory, config=CONFIG, text=PERSONS):
    directory.mkdir(exist_ok=True)
    (directory / "persons.csv").write_text(text)
    return pipeline.run(config, directory / "out", data=directory / "persons.csv", geography=AREAS, seed=0)


def list_town_rows(release, name):
    return sorted(release.table(name).filter(pl.col("count") != 0, level="town").drop("level").rows())


def change_config(path, value):
    config = section = copy.deepcopy(CONFIG)
    *parents, key = path.split(".")
    for parent in parents:
        section = section.setdefault(parent, {})
    section[key] = value
    return config


def test_attributes_are_derived_and_group_quarters_are_in_no_household(tmp_path):
    release = run_release(tmp_path)
    assert list_town_rows(release, "types") == EXPECTED_TYPES
    assert list_town_rows(release, "households") == [("a", 1), ("b", 2)]
    assert release.manifest["data"]["householder"] == {"role": ["head"]}


@pytest.mark.parametrize(
    "steps",
    [
        [{"method": "random_round", "base": 3}],
        [{"method": "controlled_round", "base": 3}],
        [{"method": "suppress", "threshold": 3, "group_disclosure": False}],
        [{"method": "sample", "rate": "0.9", "unit": "households", "weights": False}],
        [{"method": "swap", "risk": ["size"], "rate": "0.5"}],
    ],
    ids=lambda steps: steps[0]["method"],
)
def test_other_methods_take_derived_attributes_in_any_row_order(tmp_path, steps):
    header, *lines = PERSONS.splitlines()
    lines = [re.sub(r"^(\w),(\d)", rf"\1,{index}\2", line) for index in range(1, 8) for line in lines]
    first, second = (
        run_release(tmp_path / name, change_config("protect", steps), "\n".join([header, *rows])).table("types")
        for name, rows in {"first": lines, "second": lines[::-1]}.items()
    )
    assert first.equals(second)
    observed = first.filter(pl.col("count") > 0).drop("level", "geocode", "count").rows()
    assert set(observed) == {row[1:-1] for row in EXPECTED_TYPES}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("a,1,other", "b,1,other", "line 3, column town: differs from line 2, .* A household lives in one area"),
        ("m,7,own", "m,7,rent", "line 3, column tenure: differs from line 2, .* all members must agree"),
        ("b,2,head", "b,2,other", "line 5, column role: no member of this household matches data.householder"),
        ("b,2,other,m", "b,2,head,m", "line 7, column role: is a second householder of the household of line 6"),
        ("head,f,30", "head,f,9", "line 9, column age: the householder is in no group of adult_age"),
        ("b,3,", "b,,", "line 9, column hid: the cell is empty"),
        ("f,30,own", "f,30,", "line 9, column tenure: the cell is empty"),
    ],
)
def test_an_invalid_household_is_located_before_any_output(tmp_path, old, new, message):
    with pytest.raises(InputError, match=f"persons.csv, {message}"):
        run_release(tmp_path, text=PERSONS.replace(old, new))
    assert not (tmp_path / "out").exists()


def test_a_counted_row_adds_to_the_size_and_cannot_be_a_householder(tmp_path):
    config, header = change_config("data.count", "n"), "town,hid,role,sex,age,tenure,n\n"
    release = run_release(tmp_path, config, f"{header}a,1,head,f,40,own,1\na,1,other,m,7,own,2\na,,dorm,m,20,,9")
    assert list_town_rows(release, "types") == [("a", "3+", "f", "young", "yes", "own", 1)]
    with pytest.raises(InputError, match=r"line 2, column role: .* count above 1"):
        run_release(tmp_path / "invalid", config, f"{header}a,1,head,f,40,own,2")


def test_a_structural_zero_on_derived_attributes_ignores_group_quarters(tmp_path):
    (path := tmp_path / "persons.csv").write_text(PERSONS)

    def read_with_zero(where):
        config = change_config("invariants.zero", [{"where": where}])
        config["protect"] = [{"method": "random_round", "base": 3}]
        return ReleaseInputs.from_config(config, AREAS).read_dataset(path)

    assert len(read_with_zero({"size": "1", "head_sex": "f", "tenure": "rent"}).persons) == 8
    with pytest.raises(InputError, match=r"line 9: breaks the structural zero[^(]*$"):
        read_with_zero({"size": "1", "head_sex": "f"})


@pytest.mark.parametrize(("age", "line"), [(7, 3), (71, 6)])
def test_one_of_many_structural_zeros_is_located(tmp_path, age, line):
    (path := tmp_path / "persons.csv").write_text(PERSONS)
    ages = sorted({*range(100)} - {40, 7, 20, 70, 71, 30, 15} | {age})
    config = change_config("invariants.zero", [{"where": {"age": str(value)}} for value in ages])
    config["protect"] = [{"method": "random_round", "base": 3}]
    with pytest.raises(InputError, match=rf"line {line}: breaks the structural zero.*{age}"):
        ReleaseInputs.from_config(config, AREAS).read_dataset(path)


def test_two_spellings_of_an_id_are_located_after_rows_without_one(tmp_path):
    rows = ["a,,dorm,m,20,,2", "a,x9,head,f,40,own,0", "a,,dorm,m,21,,0", "a,x1,head,f,40,own,1", "b,X1,head,m,9,own,1"]
    (path := tmp_path / "persons.csv").write_text("\n".join(["town,hid,role,sex,age,tenure,count", *rows]))
    with pytest.raises(InputError, match=r"line [56], column hid: .*'X1'"):
        ReleaseInputs.from_config(change_config("data.count", "count"), AREAS).read_dataset(path)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("data.household", None, "Name data.household"),
        ("data.householder", {}, "needs data.householder"),
        ("data.householder", {"tenure": "own"}, "data.householder: tenure describes households"),
        ("data.household_population", {"role": "hed"}, "data.household_population: where: role has no category"),
        ("attributes.head_sex.source", "tenure", "'tenure' is not an attribute or a grouping of persons"),
        ("attributes.head_sex.values", ["m", "f"], "values differ from the categories of the source"),
        ("attributes.has_child.where", {}, "need each other"),
        ("attributes.has_child.where", {"size": "1"}, "size describes households"),
        ("attributes.size.bins", [2, 3], "integer bins that start at 1"),
        ("attributes.size.column", "n", "takes no column"),
        ("invariants.exact", [{"level": "town", "query": "size"}], "size describes households"),
        ("invariants.zero", [{"where": {"size": "1", "sex": "f"}}], "mixes attributes"),
        ("protect", [{"method": "recode", "generalise": {"sex": "all"}}], "recode changes the members"),
    ],
)
def test_an_invalid_definition_is_rejected_by_plan(path, value, message):
    with pytest.raises(InputError, match=message):
        pipeline.plan(change_config(path, value), geography=AREAS)


def test_each_projection_has_the_cells_of_its_universe(tmp_path):
    (path := tmp_path / "persons.csv").write_text(PERSONS)
    inputs = ReleaseInputs.from_config(CONFIG, AREAS)
    design, records = inputs.design, inputs.read_dataset(path).persons
    for create_design, extract_records, query, universe, total in [
        (create_person_design, extract_person_records, design.schema.detailed, "persons", 8),
        (create_household_design, extract_household_records, design.households.detailed, "households", 3),
    ]:
        part = create_design(design)
        actual = Aggregator(part, extract_records(design, records)).get_leaf_counts(part.schema.detailed).to_dense()
        expected = Aggregator(design, records, records.get_unit_counts(universe)).get_leaf_counts(query).to_dense()
        assert (actual == expected).all()
        assert actual.sum() == total
