"""Invalid settings, group files and code columns."""

import polars as pl
import pytest

import pipeline
from tests.methods.adaptive.cases import AREAS, PERSONS, create_config, run_release

GROUP_FILE = "group,code,match\nA,a,\nAB,a,\nC,c,\nAB,B,\nrare,d..e,any\n"


def create_file_config(directory, text):
    (directory / "groups.csv").write_text(text)
    return create_config(adaptive={"groups": {"list": {"path": directory / "groups.csv"}}})


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"share": "1/4"}, "need rho = 20 of the 20 that is available"),
        ({"share": None}, "levels.nation has no budget"),
        ({"margin": 3}, "only one of share, rho and margin"),
        ({"thresholds": [3, 2, 5]}, "thresholds must not decrease"),
        ({"thresholds": [3]}, "has 1 thresholds for 3 details"),
        ({"details": ["sex", "age", "sex * age"]}, "'age' does not subdivide the cells of 'sex'"),
        ({"levels": ["tract"]}, "pooling starts from the level nation"),
        ({"levels": ["nation", "trct"]}, "Did you mean 'tract'"),
        ({"groups": "lists"}, "there is no list 'lists'"),
        ({"unit": "households"}, "the table counts households, and sex is not one of their attributes"),
    ],
)
def test_plan_refuses_an_invalid_table(table, message):
    with pytest.raises(pipeline.InputError, match=message):
        pipeline.plan(create_config(**table), geography=AREAS)


@pytest.mark.parametrize(
    ("adaptive", "message"),
    [
        ({"groups": {"list": {"sets": {"A": ["z"]}}}}, "adaptive.groups.list: sets.A: 'z' is not among the values"),
        ({"groups": {"list": {}}}, "give either path"),
        ({"codes": {"race": {"columns": ["x", "X"], "values": ["a"]}}}, "a column is listed twice"),
        ({"codes": {"race": {"columns": "x", "values": ["a", "A"]}}}, "differ only in letter case"),
        ({"tables": {"population": {"groups": "list", "levels": ["nation"], "rho": 1}}}, "is taken"),
    ],
)
def test_plan_refuses_invalid_lists(adaptive, message):
    with pytest.raises(pipeline.InputError, match=message):
        pipeline.plan(create_config(adaptive=adaptive), geography=AREAS)


def test_households_need_a_householder():
    config = create_config(unit="households", details=["size"], thresholds=[1])
    del config["data"]["householder"]
    with pytest.raises(pipeline.InputError, match=r"data\.householder is needed"):
        pipeline.plan(config, geography=AREAS)


def test_a_group_file_equals_the_same_sets_in_the_config(tmp_path):
    from_file = run_release(create_file_config(tmp_path, GROUP_FILE), tmp_path / "file")
    assert from_file.manifest == run_release(create_config(), tmp_path / "sets").manifest


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("D,z,", "line 7, column code: 'z' is not among the values of codes.race"),
        ("D,,", "line 7, column code: the cell is empty"),
        ("A\x1b,b,", "line 7, column group: .* has a control character"),
        ("D,a,only", "line 7, column match: 'only' is not a match"),
        ("rare,a,alone", "line 7: the group 'rare' has another code_list or match"),
        ("ab,c,", "line 7, column group: 'ab' and 'AB' differ only in letter case"),
    ],
)
def test_an_invalid_group_file_is_refused_by_line(tmp_path, line, message):
    with pytest.raises(pipeline.InputError, match=message):
        pipeline.plan(create_file_config(tmp_path, f"{GROUP_FILE}{line}\n"), geography=AREAS)


def test_an_unlisted_code_stops_the_run_before_any_noise(tmp_path):
    persons = PERSONS.with_columns(code2=pl.when(pl.int_range(pl.len()) == 4).then(pl.lit("z")))
    with pytest.raises(pipeline.InputError, match="row 5, column code2: 'z' is not a code of race"):
        run_release(create_config(), tmp_path / "out", persons)
    assert not (tmp_path / "out").exists()
