"""No table may be finer than the generalisation of an earlier record step."""

import pytest

import pipeline
from tests.methods.adaptive.cases import AREAS, create_config, run_release

COARSE_LEVELS = ["nation", "county"]
HOUSEHOLD_TABLE = {"unit": "households", "details": ["size"], "thresholds": [1]}


def create_recoded_config(**table):
    config = create_config(
        **{"details": ["adult"], "thresholds": [1], "levels": COARSE_LEVELS, "share": "1/20"} | table
    )
    config["tables"]["population"] = {"query": "total", "levels": COARSE_LEVELS}
    config["protect"].insert(0, {"method": "recode", "generalise": {"age": "adult"}, "level": "county"})
    return config


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"details": ["adult", "age"], "thresholds": [1, 2]}, "has categories that recode may merge"),
        ({"levels": ["nation", "tract"]}, "has the level tract"),
        ({"levels": ["nation", "place"]}, "has the level place"),
        (HOUSEHOLD_TABLE | {"levels": ["nation", "tract"]}, "has the level tract"),
    ],
)
def test_plan_refuses_a_finer_adaptive_table(table, message):
    with pytest.raises(pipeline.InputError, match=f"the table groups {message}"):
        pipeline.plan(create_recoded_config(**table), geography=AREAS)


def test_an_adaptive_table_at_the_recoded_granularity_is_published(tmp_path):
    rows = run_release(create_recoded_config(), tmp_path).table("groups")
    assert (set(rows["level"]), set(rows["age"])) == ({*COARSE_LEVELS}, {"Total", "no", "yes"})


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"join": {"query": "size * age", "levels": COARSE_LEVELS}}, "join has categories that recode may merge"),
        ({"join": {"query": "size", "where": {"age": "1"}, "levels": COARSE_LEVELS}}, "join has categories"),
        ({"join": {"query": "size"}}, "join has the level tract"),
        ({"homes": {"query": "size", "unit": "households"}}, "homes has the level tract"),
        (
            {
                "mean": {"query": "size", "unit": "households", "mean_of": "join", "levels": COARSE_LEVELS},
                "join": {"query": "size", "where": {"age": "1"}, "levels": COARSE_LEVELS},
            },
            "join has categories",
        ),
    ],
)
def test_plan_refuses_a_finer_join_average_or_household_table(tables, message):
    config = create_recoded_config(**HOUSEHOLD_TABLE)
    config["tables"] |= tables
    with pytest.raises(pipeline.InputError, match=message):
        pipeline.plan(config, geography=AREAS)


@pytest.mark.parametrize(
    "attribute", [{"derive": "householder", "source": "age"}, {"derive": "any_member", "where": {"age": "3"}}]
)
def test_plan_refuses_an_attribute_derived_from_merged_categories(attribute):
    config = create_recoded_config(**HOUSEHOLD_TABLE)
    config["attributes"]["derived"] = attribute
    with pytest.raises(pipeline.InputError, match="household attributes would disclose the original ones"):
        pipeline.plan(config, geography=AREAS)


def test_a_recoded_attribute_cannot_be_a_code_column(tmp_path):
    codes = {"age": {"columns": ["age"], "values": "0..3"}}
    config = create_recoded_config(adaptive={"codes": codes, "groups": {"list": {"sets": {"oldest": ["3"]}}}})
    with pytest.raises(pipeline.InputError, match="the column age is used as two"):
        run_release(config, tmp_path)
