"""Ranges and subtotals under coarsening. `tests/disclosure/test_ranges.py` audits random releases."""

import shutil

import numpy as np
import polars as pl
import pytest

import pipeline
from pipeline.methods.coarsen.ranges import draw_step_counts
from pipeline.methods.coarsen.split_rule import SplitRule
from pipeline.privacy.keys import Key
from tests import hypercubes
from tests.methods.coarsen.test_step import AGES, INPUTS, create_config
from tests.samples import get_metrics_by_name, rewrite_parquet

COUNTS = {"B1": [9, 8, 7, 6], "B2": [40, 1, 0, 0], "B3": [3, 3, 5, 25], "B4": [1, 0, 0, 0]}
DATA = pl.DataFrame(
    [(block, *pair) for block, row in COUNTS.items() for pair in zip(AGES, row, strict=True)],
    ["block", "age", "n"],
    orient="row",
)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    config, inputs = create_config({"subtotals": ["half"]}, ranges=True), INPUTS | {"data": DATA}
    return pipeline.run(config, tmp_path_factory.mktemp("ranges") / "out", seed=0, workers=1, **inputs)


def list_ranges(release, block):
    return {age: (lower, upper) for *_, age, lower, upper in release.read_ranges("t").filter(geocode=block).rows()}


def test_a_range_shows_most_of_a_large_count_that_is_merged(release):
    assert release.table("t").filter(geocode="B2").drop("level", "geocode").rows() == [
        ("a..d", 41),
        ("low + high", 41),
        ("Total", 41),
    ]
    # 40 would leave one person, so 35 are located, and the other 6 can be anywhere.
    assert list_ranges(release, "B2") == dict.fromkeys(["b", "c", "d", "high"], (0, 6)) | {
        "a": (35, 41),
        "low": (35, 41),
        "Total": (41, 41),
    }


def test_only_one_area_of_a_merged_unit_has_a_lower_bound(release):
    assert list_ranges(release, "B3")["d"][0] >= 20
    assert {lower for lower, _ in list_ranges(release, "B4").values()} == {0}


def test_a_lower_bound_does_not_bound_its_count_from_above():
    step_counts = draw_step_counts(np.full(4000, 17), 5, SplitRule(3, 0.25, True, Key.from_seed(0)))
    assert np.bincount(step_counts) / 4000 == pytest.approx([1 / 64, 3 / 64, 3 / 16, 3 / 4], abs=0.02)


def test_report_scores_the_ranges_and_export_writes_them(release, tmp_path):
    plain = pipeline.run(create_config({"subtotals": ["half"]}), tmp_path / "plain", seed=0, **INPUTS | {"data": DATA})
    with_ranges, without = (
        get_metrics_by_name(pipeline.report(item.public.parent, **INPUTS | {"data": DATA}).rows, "block", "t")
        for item in (release, plain)
    )
    assert with_ranges["mae"] < without["mae"] / 2
    inner = release.read_ranges("t").filter(pl.col("age").is_in(AGES), level="block")
    assert with_ranges["mean_range_width"] == (inner["upper"] - inner["lower"]).mean()
    pipeline.export(release.public, tmp_path / "csv", "csv")
    assert pl.read_csv(tmp_path / "csv/merged_ranges_t.csv").rows() == release.read_ranges("t").rows()
    with pytest.raises(pipeline.InputError, match="has no ranges"):
        plain.read_ranges("t")


def set_value(age, column, value):
    is_selected = (pl.col("geocode") == "B2") & (pl.col("age") == age)
    return lambda frame: frame.with_columns(pl.when(is_selected).then(value).otherwise(column).alias(column))


@pytest.mark.parametrize(
    ("file", "transform", "message"),
    [
        ("ranges/t", set_value("b", "upper", 2), "the bounds of a cell differ by a count below"),
        ("ranges/t", set_value("b", "lower", 1), "a lower bound and 0 differ by a count below"),
        ("ranges/t", lambda frame: set_value("a", "upper", 50)(set_value("a", "lower", 40)(frame)), "a count and its"),
        ("ranges/t", set_value("high", "lower", 7), "contradict each other"),
        ("ranges/t", lambda frame: frame.remove(geocode="B1"), "a count exceeds the upper bounds"),
        ("tables/t", set_value("low + high", "count", 44), "the margins do not add up"),
    ],
)
def test_verify_detects_an_edit(release, tmp_path, file, transform, message):
    rewrite_parquet(public := shutil.copytree(release.public, tmp_path / "copy"), f"{file}.parquet", transform)
    with pytest.raises(pipeline.VerificationError, match=message):
        pipeline.verify(public)


def test_subtotals_that_repeat_omit_or_overlap_groups_are_true_counts(tmp_path):
    tables = {"cube": {"query": "sex * age", "subtotals": True, "levels": ["nation", "town"]}}
    config = hypercubes.create_config(tmp_path, tables, [{"method": "coarsen", "ranges": True}])
    release, persons = pipeline.run(config, tmp_path / "out", seed=0), hypercubes.generate_persons()
    national = release.table("cube").filter(level="nation", sex="Total")
    expected = {label: persons["age"].is_in(ages).sum() for label, ages in hypercubes.AGE_MEMBERS.items()}
    assert sorted(national.select("age", "count").rows()) == sorted(expected.items())
    for _, town, _, age, lower, upper in release.read_ranges("cube").filter(level="town", sex="f").rows():
        assert lower <= persons.filter(town=town, sex="f")["age"].is_in(hypercubes.AGE_MEMBERS[age]).sum() <= upper


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"range_step": 5}, "requires ranges = true"), ({"ranges": True, "range_step": 3}, "must be above threshold")],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(pipeline.InputError, match=message):
        pipeline.plan(create_config(**settings), geography=INPUTS["geography"])
