"""The counts that partners match on stay true in every area, so unperturbed tables may show no small one."""

from contextlib import nullcontext

import polars as pl
import pytest

import pipeline

AREAS = pl.DataFrame({"region": ["R", "R", "R"], "town": ["A", "B", "C"]})
AGE_GROUPINGS = {"young": {"yes": ["0"], "no": ["1", "2", "unused"]}, "old": {"yes": ["2"], "no": ["0", "1", "unused"]}}
ATTRIBUTES = {
    "sex": {"values": ["f", "m"]},
    "age": {"column": "years", "values": ["0", "1", "2", "unused"], "groupings": AGE_GROUPINGS},
    "tenure": {"unit": "households", "values": ["own", "rent"]},
    "size": {"derive": "household_size", "bins": [1, 2, 3]},
    "has_middle": {"derive": "any_member", "where": {"age": "1"}},
}
COMMON = [
    (town, tenure, ages)
    for town in "AB"
    for tenure in ("own", "rent")
    for ages in ["0", "1", "2", "02", "12"]
    for _ in range(3)
]
# Town C has one household of one person, one that rents, and one person of age 1.
RARE = [("C", "rent", "1"), *[("C", "own", "02")] * 6]


def create_persons(households):
    """Each household is its town, its tenure and the ages of its members. All of town A, and only they, are female."""
    rows = [(index, *values, age) for index, (*values, ages) in enumerate(households) for age in ages]
    persons = pl.DataFrame(rows, ["id", "town", "tenure", "years"], orient="row")
    return persons.with_columns(sex=pl.when(town="A").then(pl.lit("f")).otherwise(pl.lit("m")))


def publish_swap(directory, tables, households=(*COMMON, *RARE), sections=None, **settings):
    config = {
        "data": {"household": "id"},
        "geography": {"levels": ["region", "town"]},
        "attributes": ATTRIBUTES,
        "tables": {"sex": "sex"} | {f"t{index}": table for index, table in enumerate(tables)},
        "protect": [{"method": "swap", "risk": ["sex"], "rate": "0.4"} | settings],
    }
    return pipeline.run(config | (sections or {}), directory, data=create_persons(households), geography=AREAS)


def expect_refusal(name):
    return pytest.raises(pipeline.InputError, match=f"counts of {name} by town exact") if name else nullcontext()


@pytest.mark.parametrize(
    ("tables", "settings", "refused_name"),
    [
        (["tenure * sex", "age * sex"], {}, None),
        (["size * sex"], {}, "size"),
        ([{"query": "size * sex", "levels": "region"}], {}, None),
        ([{"query": "size * tenure", "unit": "households"}], {"same_size": "preferred"}, "size"),
        (["size * sex"], {"same_size": False}, None),
        (["tenure * sex"], {"similar": [["tenure"]]}, "tenure"),
        (["tenure * sex"], {"carry_along": ["tenure"]}, "tenure"),
        (["tenure"], {"same_size": False, "similar": [["tenure"]]}, "tenure"),
        (["tenure"], {"same_size": False, "carry_along": ["tenure"]}, "tenure"),
        ([{"query": "tenure", "levels": "region"}], {"same_size": False, "similar": [["tenure"]]}, None),
        (["age * sex"], {"similar": [["years"]]}, "age"),
        (["has_middle * sex"], {"similar": [["age"]]}, "has_middle"),
        (["age * sex"], {"similar": [["young"]]}, None),
        (["young * sex", "old * sex"], {"adults": {"age": "1"}}, "age"),
    ],
)
def test_a_small_count_that_partners_match_on_is_refused(tmp_path, tables, settings, refused_name):
    with expect_refusal(refused_name):
        assert publish_swap(tmp_path, tables, **settings).publishable


@pytest.mark.parametrize(("level", "refused_name"), [("town", "age"), ("region", None)])
def test_one_person_who_meets_a_matched_condition_proves_one_household(tmp_path, level, refused_name):
    """Some households have two such members, so the counts of these persons are not true themselves."""
    households = [*COMMON, *RARE, *[(town, "own", "11") for town in "AB"] * 3]
    with expect_refusal(refused_name):
        tables = [{"query": "age", "levels": level}]
        assert publish_swap(tmp_path, tables, households, similar=[["has_middle"]]).publishable


def test_a_profile_stays_exact_if_some_pairs_fall_back_to_the_next(tmp_path):
    """The two households of three are at risk, and have no other donor than each other."""
    households = [*COMMON, *RARE, ("A", "own", "000"), ("B", "rent", "000")]
    settings = {"risk": ["size"], "similar": [["tenure"], []], "k_anonymity": 4}
    with expect_refusal("tenure"):
        publish_swap(tmp_path, ["tenure * sex"], households, **settings)


@pytest.mark.parametrize(("exact_levels", "refused_name"), [([], "total"), (["town"], None)])
def test_a_small_population_must_be_a_declared_invariant(tmp_path, exact_levels, refused_name):
    invariants = {"exact": [{"level": level, "query": "total"} for level in exact_levels]}
    with expect_refusal(refused_name):
        assert publish_swap(
            tmp_path, ["age * sex"], [*COMMON, RARE[0]], sections={"invariants": invariants}
        ).publishable


def test_an_area_keeps_its_households_whatever_their_sizes(tmp_path):
    with expect_refusal("total"):
        publish_swap(tmp_path, [{"query": "total", "unit": "households"}], [*COMMON, RARE[1]], same_size=False)


def test_matching_on_bands_of_size_keeps_the_persons_in_a_band_of_one_size(tmp_path):
    """Town C has 3 persons in households of three, so one such household. Only the last band has several sizes."""
    households = [*COMMON, *RARE[1:], ("C", "own", "000")]
    households += [(town, "own", ages) for town in "AB" for ages in ("000", "0000", "00000")] * 3
    attributes = {"sex": ATTRIBUTES["sex"], "size": {"derive": "household_size", "bins": [1, 2, 3, 4]}}
    with pytest.raises(pipeline.InputError, match=r"margins of size by town exact.*prove a count below 3"):
        publish_swap(tmp_path, ["size"], households, {"attributes": attributes}, same_size=False, similar=[["size"]])


def test_the_household_ids_of_a_public_use_file_show_the_true_sizes_in_each_area(tmp_path):
    with pytest.raises(pipeline.InputError, match=r"output\.public_use: 1 households agree with fewer than 2"):
        publish_swap(tmp_path, [], sections={"output": {"public_use": ["town", "household"]}})


def test_a_public_use_file_shows_the_true_area_of_an_amount_that_partners_match_on(tmp_path):
    sections = {"attributes": {"sex": ATTRIBUTES["sex"]}, "amounts": {"age": {"column": "years"}}}
    sections["output"] = {"public_use": ["town", "age"]}
    with pytest.raises(pipeline.InputError, match=r"output\.public_use: 1 records agree with fewer than 2"):
        publish_swap(tmp_path, [], sections=sections, similar=[["years"]])
