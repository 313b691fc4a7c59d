"""Coarsening through the public API, on a district of four blocks. `tests/disclosure` audits random releases."""

import json
import shutil
from unittest import mock

import duckdb
import polars as pl
import pytest

import pipeline
from pipeline.release import runner
from pipeline.release.reader import ReleaseReader
from tests.samples import get_metrics_by_name, read_all_tables, rewrite_parquet

AGES = ["a", "b", "c", "d"]
COUNTS = {"B1": [9, 8, 7, 6], "B2": [5, 1, 4, 4], "B3": [3, 3, 5, 5], "B4": [1, 0, 0, 0]}
INPUTS = {
    "data": pl.DataFrame(
        [(block, age, n) for block, counts in COUNTS.items() for age, n in zip(AGES, counts, strict=True) if n],
        ["block", "age", "n"],
        orient="row",
    ),
    "geography": pl.DataFrame({"block": list(COUNTS), "town": ["T1", "T1", "T1", "T2"]}),
}
OVERFLOWING_FEATURE = {"properties": {"id": "B1"}, "geometry": {"type": "Polygon", "coordinates": [[[10**400, 0]]]}}


def create_config(table=None, **step):
    return {
        "data": {"count": "n"},
        "geography": {"levels": ["block"], "off_spine": ["town"]},
        "attributes": {"age": {"values": AGES, "groupings": {"half": {"low": ["a", "b"], "high": ["c", "d"]}}}},
        "tables": {"t": {"query": "age", "margins": True, "levels": ["nation", "block"], **(table or {})}},
        "protect": [{"method": "coarsen", "decoy_rate": 0, **step}],
    }


def list_block_rows(release):
    return release.table("t").filter(pl.col("age") != "Total", level="block").drop("level").rows()


def write_squares(path, blocks):
    """Write `blocks` as a row of unit squares."""
    rings = [[[x, 0], [x + 1, 0], [x + 1, 1], [x, 1], [x, 0]] for x in range(len(blocks))]
    features = [
        {"properties": {"id": f"1000000US{block}"}, "geometry": {"type": "Polygon", "coordinates": [ring]}}
        for block, ring in zip(blocks, rings, strict=True)
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return {"block": {"path": path, "code": "id"}}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    config = create_config() | {"output": {"csv": True}}
    return pipeline.run(config, tmp_path_factory.mktemp("coarsen") / "out", seed=0, workers=1, **INPUTS)


def test_small_areas_and_categories_are_merged_and_listed(release):
    # B3 and B4 could show a and b, but the count of b in B2 would then follow by subtraction.
    assert list_block_rows(release) == [
        *[("B1", age, count) for age, count in zip(AGES, COUNTS["B1"], strict=True)],
        *[("B2", "a + b", 6), ("B2", "c", 4), ("B2", "d", 4)],
        *[("B3 +1", "a + b", 7), ("B3 +1", "c", 5), ("B3 +1", "d", 5)],
    ]
    assert pl.read_csv(release.public / "units/areas.csv").rows() == [
        ("block", "B3 +1", "B3"),
        ("block", "B3 +1", "B4"),
    ]
    assert pl.read_csv(release.public / "units/categories.csv").rows() == [("t", "age", "a + b", age) for age in "ab"]


def test_manifest_omits_the_decoy_rate(release):
    assert "decoy_rate" not in (release.public / "manifest.json").read_text()


def test_report_scores_the_original_cells(release):
    report = pipeline.report(release.public.parent, **INPUTS)
    metrics = get_metrics_by_name(report.rows, "block", "t")
    assert [metrics[name] for name in ("cells", "units", "nonempty_cells", "unmerged_cells")] == [16, 3, 10, 6]
    # The remainder has 9 of a and 4 of b, so B2 is estimated as 4 and 2. B3 and B4 get half of their unit each.
    assert metrics["mae"] == (2 + 6 + 6) / 16
    assert get_metrics_by_name(report.rows, "nation", "t")["mae"] == 0
    assert "Coarsening perturbs no count" in report.summary[0]


def test_exports_have_the_rows_and_their_members(release, tmp_path):
    paths = pipeline.export(release.public, tmp_path / "csv", "csv", tables="t")
    assert {"t.csv", "merged_areas.csv", "merged_categories.csv"} <= {path.name for path in paths}
    assert pl.read_csv(tmp_path / "csv/t.csv").rows() == release.table("t").rows()
    pipeline.export(release.public, tmp_path, "duckdb")
    with duckdb.connect(tmp_path / "tables.duckdb") as database:
        assert database.sql("SELECT member FROM merged_areas").fetchall() == [("B3",), ("B4",)]
    reader = ReleaseReader.from_directory(release.public)  # as the Census Bureau's layouts and linked releases do
    with pytest.raises(pipeline.InputError, match="publishes merged areas and categories"):
        reader.get_level_counts(reader.design.schema.detailed, reader.design.hierarchy.finest)


def replace_rows(block, old_label, *new_rows):
    def transform(frame):
        added = pl.DataFrame([("block", block, *row) for row in new_rows], frame.schema, orient="row")
        return frame.remove(geocode=block, age=old_label).vstack(added)

    return transform


@pytest.mark.parametrize(
    ("file", "transform", "message"),
    [
        ("tables/t", replace_rows("B2", "a + b", ("a", 5), ("b", 1)), "a count is below the threshold"),
        ("tables/t", replace_rows("B3 +1", "a + b", ("a", 4), ("b", 3)), "differ by a count below the threshold"),
        ("tables/t", replace_rows("B2", "a + b", ("a + b", 3), ("a", 3)), "two rows of one unit overlap"),
        ("tables/t", replace_rows("B2", "c", ("c", 5)), "the margins do not add up"),
        ("tables/t", replace_rows("B2", "a + b", ("b", 6)), "by nation and by block do not add up"),
        ("tables/t", replace_rows("B2", "c", ("c", None)), "a count is null"),
        ("units/areas", lambda frame: frame.head(1), "a geocode does not match its members"),
        ("units/categories", lambda frame: frame.clear(), r"age 'a \+ b' is not declared"),
    ],
)
def test_verify_detects_an_edit(release, tmp_path, file, transform, message):
    public = shutil.copytree(release.public, tmp_path / "copy", ignore=shutil.ignore_patterns("*.csv"))
    manifest = release.manifest | {"output": release.manifest["output"] | {"csv": False}}
    (public / "manifest.json").write_text(json.dumps(manifest))
    rewrite_parquet(public, f"{file}.parquet", transform)
    with pytest.raises(pipeline.VerificationError, match=message):
        pipeline.verify(public)


def test_ordered_categories_merge_with_a_neighbour(tmp_path):
    config = create_config({"levels": ["nation"]}, ordered=["age"])
    config["attributes"]["age"].pop("groupings")
    data = pl.DataFrame({"block": "B1", "age": AGES, "n": [1, 9, 9, 2]})
    release = pipeline.run(config, tmp_path, seed=0, data=data, geography=INPUTS["geography"])
    assert release.table("t").select("age", "count").rows() == [("a + b", 10), ("c + d", 11), ("Total", 21)]


def test_count_that_straddles_a_filter_is_null(tmp_path):
    release = pipeline.run(create_config({"where": {"age": ["b", "c"]}}), tmp_path, seed=0, **INPUTS)
    assert list_block_rows(release)[:4] == [("B1", "b", 8), ("B1", "c", 7), ("B2", "b + c", 5), ("B3 +1", "b + c", 8)]
    data = INPUTS["data"].filter(pl.col("block").is_in(["B1", "B2"]), pl.col("age").is_in(["a", "b"]))
    config = create_config({"where": {"age": ["b", "c"]}})
    release = pipeline.run(config, tmp_path.with_suffix(".2"), seed=0, data=data, geography=INPUTS["geography"])
    assert {count for _, _, count in list_block_rows(release)} == {None}


def test_area_merges_with_an_adjacent_one_although_its_off_spine_area_is_disconnected(tmp_path):
    boundaries = write_squares(tmp_path / "b.json", ["B2", "B1", "B3", "B4"])
    config = create_config({"levels": ["county", "block", "town"]}, boundaries=boundaries)
    config["geography"]["levels"] = ["county", "block"]
    columns = {"block": list(COUNTS), "county": ["C1", "C2", "C1", "C1"], "town": ["T1", "T1", "T2", "T1"]}
    release = pipeline.run(config, tmp_path / "out", seed=0, data=INPUTS["data"], geography=pl.DataFrame(columns))
    units = pl.read_parquet(release.public / "units/areas.parquet")
    assert units.filter(level="block")["member"].to_list() == ["B3", "B4"]


def test_resumed_and_repeated_runs_merge_adjacent_areas_in_one_way(tmp_path):
    config = create_config(decoy_rate="0.01", boundaries=write_squares(tmp_path / "b.json", ["B4", "B1", "B2", "B3"]))
    interruption = mock.patch.object(runner, "publish_release", side_effect=OSError)
    with mock.patch("os.urandom", bytes), interruption, pytest.raises(OSError):
        pipeline.run(config, tmp_path / "first", **INPUTS)
    first = pipeline.run(config, tmp_path / "first", **INPUTS)
    assert pl.read_parquet(first.public / "units/areas.parquet")["member"].to_list() == ["B1", "B4"]
    assert read_all_tables(pipeline.run(config, tmp_path / "second", **INPUTS)) == read_all_tables(first)
    write_squares(tmp_path / "b.json", list(COUNTS))
    with pytest.raises(pipeline.InputError, match="by coarsen with other tables and settings"):
        pipeline.run(config, tmp_path / "third", **INPUTS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[1", "line 1: is not JSON"),
        ("[1]", "is not a GeoJSON FeatureCollection"),
        ('{"features": [{"properties": [1]}]}', "is not a GeoJSON FeatureCollection"),
        pytest.param("[" * 1_000_000, "is not a GeoJSON FeatureCollection", id="nesting"),
        pytest.param(json.dumps({"features": [OVERFLOWING_FEATURE]}), "is not a GeoJSON", id="overflow"),
        ('{"features": [{"properties": {"ID": "B1"}}]}', "feature 1 has no property 'id'. Did you mean 'ID'"),
        ('{"features": [{"properties": {"id": "X"}}]}', "no value of 'id' is a code of block"),
    ],
)
def test_invalid_boundaries_are_refused(tmp_path, content, message):
    (tmp_path / "b.json").write_text(content)
    config = create_config(boundaries={"block": {"path": tmp_path / "b.json", "code": "id"}})
    with pytest.raises(pipeline.InputError, match=f"boundaries.block: .*{message}"):
        pipeline.plan(config, geography=INPUTS["geography"])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (create_config(), "each merge would show that a count is below the threshold"),
        (create_config({"zeros": True}), "lists no zeros"),
        (
            create_config() | {"invariants": {"exact": [{"level": "block", "query": "age"}]}},
            "cannot keep the invariant: age exact",
        ),
        (
            create_config(decoy_rate="0.1") | {"invariants": {"exact": [{"level": "town", "query": "total"}]}},
            "town T2 is below threshold = 3",
        ),
        (create_config(decoy_rate="0.1", threshold=100), "fewer persons than threshold = 100"),
    ],
)
def test_unsafe_release_is_refused_before_anything_is_written(tmp_path, config, message):
    with pytest.raises(pipeline.InputError, match=message):
        pipeline.run(config, tmp_path / "out", **INPUTS)
    assert not (tmp_path / "out").exists()
