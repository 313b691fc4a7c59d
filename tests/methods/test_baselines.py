"""Deterministic rounding and the 1980 rules, which only seeded runs and studies may use."""

import polars as pl
import pytest

import pipeline

PERSONS = [("A", "x", "adult", 20), ("A", "x", "child", 3), ("B", "x", "adult", 30), ("B", "y", "child", 2)]
INPUTS = {
    "data": pl.DataFrame(PERSONS, ["block", "race", "age", "n"], orient="row"),
    "geography": pl.DataFrame({"block": ["A", "B"]}),
}
CONFIG = {
    "data": {"count": "n"},
    "geography": {"levels": ["block"]},
    "attributes": {"race": {"values": ["x", "y"]}, "age": {"values": ["adult", "child"]}},
    "tables": {
        query.replace(" * ", "_"): {"query": query, "levels": ["block"]} for query in ("race", "age", "race * age")
    },
}


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ({"method": "nearest_round", "base": 4}, [[24, 32, 4], [20, 4, 32, 4], [20, 4, 32, 4]]),
        (
            {"method": "suppress_1980", "exempt": ["race"], "zero_below": 3},
            [[23, 30], [20, 3, 30, 2], [20, 3, None, None, None, None]],
        ),
    ],
)
def test_baseline_follows_its_rule_and_is_not_publishable(tmp_path, step, expected):
    config = CONFIG | {"protect": [step]}
    with pytest.raises(pipeline.InputError, match=f"{step['method']} is not publishable"):
        pipeline.run(config, tmp_path, **INPUTS)
    release = pipeline.run(config, tmp_path, seed=0, **INPUTS)
    assert [release.table(name)["count"].to_list() for name in release.table_names] == expected
