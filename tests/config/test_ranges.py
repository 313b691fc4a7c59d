"""Ranges of codes in `values`, groupings and `where`."""

import re

import polars as pl
import pytest

import pipeline
from pipeline.config.loader import Config
from pipeline.config.sections import AttributeSection
from pipeline.model.schema import Schema

AGE = {"values": "0..20", "groupings": {"band": ["0..4", 5, "6..17", "18..20"]}}


def parse_attribute(**settings):
    return AttributeSection.from_mapping(settings, "attributes", "a")


def select_labels(attribute, name, entries):
    (axis,) = Schema({"a": parse_attribute(**attribute)}).parse_query(name, {name: entries}).axes
    return list(axis.labels)


def write_config(directory, **sections):
    pl.DataFrame({"area": ["x", "y"]}).write_csv(directory / "areas.csv")
    pl.DataFrame({"area": list("xxyy"), "a": [0, 5, 9, 12]}).write_csv(directory / "persons.csv")
    return {
        "data": {"path": directory / "persons.csv"},
        "geography": {"path": directory / "areas.csv", "levels": ["area"]},
        "tables": {"all": "a"},
        "protect": [{"method": "topdown", "rho": "1"}],
        **sections,
    }


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ("8..11", ["8", "9", "10", "11"]),
        ("08..11", ["08", "09", "10", "11"]),
        ("098..101", ["098", "099", "100", "101"]),
        ("-1 .. 1", ["-1", "0", "1"]),
        ("7..7", ["7"]),
        (["N", {"range": "0..2"}, 9], ["N", "0", "1", "2", "9"]),
        (["0..17", "18..64"], ["0..17", "18..64"]),
    ],
)
def test_values_expand_only_explicit_ranges(values, expected):
    assert parse_attribute(values=values).values == expected


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("9..1", 'is reversed. Write "1..9"'),
        ("a..z", "is not a range of integers"),
        ("0..", "is not a range of integers"),
        ("0...9", "is not a range of integers"),
        ("1..063", "different zero padding"),
        ("001..63", "different zero padding"),
        ("0..999999999999", "has 1,000,000,000,000 codes; the limit is 100,000"),
        ("0.." + "9" * 5000, "is not a range of integers"),
        ([{"from": 0}], "only the key range"),
        ("male", "must be a list"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_value_ranges_are_rejected(values, message):
    with pytest.raises(pipeline.InputError, match=rf"^attributes\.a\.values: .*{re.escape(message)}"):
        parse_attribute(values=values)


@pytest.mark.parametrize(
    ("values", "entries", "expected"),
    [
        ("01..12", ["01", "09..11"], ["01", "09", "10", "11"]),
        ([1, 5, 10, 99], ["1..10"], ["1", "5", "10"]),
        ([3, 2, 1], ["3..2"], ["3", "2"]),
        (["low", "middle", "high"], ["middle..high"], ["middle", "high"]),
        (["0", "1", "2", "0..2", ".."], ["0..2", ".."], ["0..2", ".."]),
    ],
)
def test_groupings_and_conditions_select_the_same_declared_codes(values, entries, expected):
    assert parse_attribute(values=values, groupings={"g": {"x": entries}}).groupings == {"g": {"x": expected}}
    assert select_labels({"values": values}, "a", entries) == expected


@pytest.mark.parametrize(
    ("values", "entry", "message"),
    [
        ("01..12", "1..09", "the end '1' of the range '1..09' is not a declared code. Did you mean '01'?"),
        ("0..9", "5..999999999999", "the end '999999999999' of the range"),
        ("0..9", "7..2", 'Write "2..7"'),
        (["", "1", "2"], "..2", "lacks an end"),
        (["1", "10", "2"], "1..2", "disagree on '10'"),
        (["1", "3", "2"], "1..3", "disagree on '2'"),
        (["1", "N", "2"], "1..2", "disagree on 'N'"),
    ],
)
def test_invalid_selections_are_rejected_with_their_location(values, entry, message):
    with pytest.raises(pipeline.InputError, match=rf"^attributes\.a: groupings\.g\.x: .*{re.escape(message)}"):
        parse_attribute(values=values, groupings={"g": {"x": entry}})
    with pytest.raises(pipeline.InputError, match=rf"^where: a: .*{re.escape(message)}"):
        select_labels({"values": values}, "a", [entry])


def test_a_grouping_list_labels_each_group_by_its_entry():
    groups = parse_attribute(**AGE).groupings["band"]
    assert {label: len(members) for label, members in groups.items()} == {"0..4": 5, "5": 1, "6..17": 12, "18..20": 3}
    assert select_labels(AGE, "band", ["6..17"]) == ["6..17"]


@pytest.mark.parametrize(
    ("groups", "message"),
    [([1, "1"], "listed twice"), (["0..5", "5..9"], "'5' is listed twice"), ([[1, 2]], "one code")],
)
def test_invalid_grouping_lists_are_rejected(groups, message):
    with pytest.raises(pipeline.InputError, match=message):
        Schema({"a": parse_attribute(values="0..9", groupings={"g": groups})})


def test_a_grouping_of_ranges_that_covers_all_values_gains_the_other_category():
    section = parse_attribute(values="1..4", other="X", groupings={"g": ["1..2", "3..4"]})
    assert section.groupings["g"]["X"] == ["X"]


def test_ranges_select_the_leaves_of_a_hierarchy_file(tmp_path):
    (tmp_path / "a.hrc").write_text("young\n@0\n@5\nold\n@9\n@12\n")
    attribute = {"hierarchy": tmp_path / "a.hrc", "groupings": {"g": {"inner": "5..9"}}}
    sections = Config.from_source(write_config(tmp_path, attributes={"a": attribute})).sections
    assert sections.attributes["a"].groupings["g"] == {"inner": ["5", "9"]}


def test_a_release_with_ranges_equals_one_with_lists_and_verifies(tmp_path):
    tables = []
    for name, values, zero, selected in (
        ("ranges", "0..20", "13..20", "5..9"),
        ("lists", list(range(21)), list(range(13, 21)), list(range(5, 10))),
    ):
        config = write_config(
            tmp_path,
            attributes={"a": AGE | {"values": values}},
            tables={"all": "a", "some": {"query": "band", "where": {"a": selected}}},
            invariants={"zero": [{"where": {"a": zero}}]},
        )
        release = pipeline.run(config, tmp_path / name, seed=0)
        assert pipeline.verify(tmp_path / name)
        tables.append([release.table(table).rows() for table in config["tables"]])
    assert tables[0] == tables[1]


def test_a_range_listed_as_one_value_is_explained(tmp_path):
    with pytest.raises(pipeline.InputError, match=re.escape('For a range, write { range = "0..20" }')):
        pipeline.run(write_config(tmp_path, attributes={"a": {"values": ["0..20"]}}), tmp_path / "out", seed=0)
