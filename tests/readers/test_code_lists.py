"""Spellings, totals, empty categories, and codes that restart in each parent."""

import polars as pl
import pytest

import pipeline
from pipeline.config.loader import read_toml
from tests.readers.helpers import AREAS, create_config, load_hierarchy, read_records, write_text

SPELLINGS = [("01", "1"), ("North", "NORTH"), ("Z\u00fcrich", "Zu\u0308rich"), ("7", "7.0"), ("N", "N.")]
LEVELS = {"levels": ["region", "area"]}


@pytest.mark.parametrize("spellings", SPELLINGS)
@pytest.mark.parametrize("column", ["region", "area", "city"])
def test_two_spellings_of_an_area_are_rejected(column, spellings):
    areas = pl.DataFrame({"region": "r", "area": ["a", "b"], "city": "c", column: spellings})
    with pytest.raises(pipeline.InputError, match=f"row 2, column {column}: .* differ only in"):
        load_hierarchy(areas, **LEVELS, off_spine=["city"])
    hierarchy = load_hierarchy(areas, **LEVELS, off_spine=["city"], distinct_spellings=True)
    assert set(hierarchy[column].codes) == set(spellings)


@pytest.mark.parametrize("spellings", SPELLINGS)
def test_two_spellings_are_rejected_in_the_other_lists(tmp_path, spellings):
    path = write_text(tmp_path, "grid\n" + "\n".join(spellings), "grid.csv")
    with pytest.raises(pipeline.InputError, match=r"grid\.csv, line 3.*differ only in"):
        load_hierarchy(AREAS, levels=["area"], second={"grid": {"path": path}})
    data = pl.DataFrame({"area": "a", "x": spellings})
    with pytest.raises(pipeline.InputError, match=r"attributes\.x: .*differ only in"):
        read_records(data, attributes={"x": {"values": spellings}})
    assert read_records(data, attributes={"x": {"values": spellings, "distinct_spellings": True}})["x"] == [*spellings]


@pytest.mark.parametrize("ids", [("007", "7"), ("h1", "H1")])
def test_two_spellings_of_a_household_id_are_rejected(ids):
    with pytest.raises(pipeline.InputError, match=r"column id: .*differ only in"):
        read_records(pl.DataFrame({"area": "a", "id": ids}), data={"household": "id"})


def test_two_spellings_of_a_prefix_are_rejected():
    with pytest.raises(pipeline.InputError, match="'de' and 'DE' differ only in"):
        load_hierarchy(pl.DataFrame({"code": ["DE1", "de2"]}), code="code", levels={"state": 2, "area": 3})


def test_quotes_in_a_name_are_kept(tmp_path):
    path = write_text(tmp_path, 'region,area\nr,"Ward ""A"""\nr,"""B"" Ward"\nr, "C"\n')
    assert load_hierarchy(path, **LEVELS).finest.codes.to_list() == ['"B" Ward', "C", 'Ward "A"']


@pytest.mark.parametrize(
    "row",
    [("Total", "z"), ("North", "Subtotal"), ("North", "North total"), ("Total North", "z"), ("x", "All districts")],
)
def test_total_row_is_rejected_at_any_level(row):
    areas = pl.DataFrame([("North", "a"), ("North", "b"), row], ["region", "area"], orient="row")
    with pytest.raises(pipeline.InputError, match=r"row 3.*row of totals"):
        load_hierarchy(areas, **LEVELS)


@pytest.mark.parametrize("code", ["Total", "Grand total", "_T"])
def test_total_row_is_rejected_in_one_column(tmp_path, code):
    areas = pl.DataFrame({"area": ["44001", "44003", code]})
    areas.write_csv(path := tmp_path / "grid.csv")
    for area_list, geography in (
        (areas, {"code": "area", "levels": {"state": 2, "county": 5}}),
        (areas, {"levels": ["area"]}),
        (AREAS, {"levels": ["area"], "second": {"grid": {"path": path, "column": "area"}}}),
    ):
        with pytest.raises(pipeline.InputError, match="row of totals"):
            load_hierarchy(area_list, **geography)


def test_names_that_resemble_totals_are_areas():
    areas = pl.DataFrame({"top": "Total", "region": "North total", "area": ["All Saints", "SUM", "Totalan"]})
    assert len(load_hierarchy(areas, levels=areas.columns).finest) == 3


def test_empty_cell_is_a_category_only_if_listed(tmp_path):
    path = write_text(tmp_path, 'area,tenure\na,owner\na,\nb,""\nb, \n')
    with pytest.raises(pipeline.InputError, match=r'line 3, column tenure: the cell is empty.*list ""'):
        read_records(path, attributes={"tenure": {"values": ["owner"]}})
    config = create_config(
        attributes={"tenure": {"values": ["owner", ""], "labels": {"": "Not stated"}}},
        tables={"t": {"query": "tenure", "levels": "nation", "margins": True}},
        protect=[{"method": "topdown", "rho": 10**8}],
        output={"csv": True},
    )
    release = pipeline.run(config, tmp_path / "out", data=path, geography=AREAS, seed=0)
    assert release.table("t").select("tenure", "count").rows() == [("owner", 1), ("", 3), ("Total", 4)]
    pipeline.verify(release.public)
    pipeline.report(tmp_path / "out", data=path, geography=AREAS)
    pipeline.export(release.public, tmp_path / "export", "csv")
    assert pl.read_csv(tmp_path / "export/t.csv")["tenure: Not stated"].to_list() == [3]


LOCAL_AREAS = pl.DataFrame({"region": ["1", "1", "2", "10"], "area": ["01", "02", "01", "01"], "seat": list("xxyy")})
LOCAL_GEOGRAPHY = LEVELS | {"unique_within_parent": True}


def test_codes_that_restart_in_each_parent():
    with pytest.raises(pipeline.InputError, match="unique_within_parent = true"):
        load_hierarchy(LOCAL_AREAS, **LEVELS)
    data = pl.DataFrame({"region": [10, 2, 1, 1], "area": [1, 1, 2, 1]})
    assert read_records(data, LOCAL_AREAS, geography=LOCAL_GEOGRAPHY)["geocode"] == ["10_01", "2_01", "1_02", "1_01"]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"region": [2], "area": [2]}, "no such area under these parents"),
        ({"region": [3], "area": [1]}, "column region: '3' is not an area"),
        ({"region": [2], "area": [9]}, "column area: '9' is not an area"),
        ({"area": [1]}, "no column 'region'"),
    ],
)
def test_local_code_requires_its_parent(columns, message):
    with pytest.raises(pipeline.InputError, match=message):
        read_records(pl.DataFrame(columns), LOCAL_AREAS, geography=LOCAL_GEOGRAPHY)


def test_swapping_moves_a_local_code_with_its_parent(tmp_path):
    data = pl.concat([LOCAL_AREAS.drop("seat")] * 50).with_row_index("id").with_columns(sex=pl.col("id") % 7 // 4)
    config = create_config(
        data={"household": "id"},
        geography=LOCAL_GEOGRAPHY,
        attributes={"sex": {"values": [0, 1]}},
        tables={"t": {"query": "sex", "levels": "area"}},
        protect=[{"method": "swap", "rate": "0.5", "risk": ["sex"]}],
        report={"districts": {"column": "seat"}},
    )
    release = pipeline.run(config, tmp_path / "out", data=data, geography=LOCAL_AREAS, seed=0)
    pipeline.verify(release.public)
    pipeline.report(tmp_path / "out", data=data, geography=LOCAL_AREAS)
    swapped = pl.read_parquet(tmp_path / "out/confidential/records.parquet").sort("id")
    assert (swapped["region"] != data["region"]).any()
    counts = swapped.group_by(pl.format("{}_{}", "region", "area"), pl.col("sex").cast(pl.String)).len()
    assert sorted(release.table("t").drop("level").rows()) == sorted(counts.rows())


def test_draft_declares_local_codes_and_empty_categories(tmp_path):
    path = write_text(tmp_path, "region,district,tenure,weight\n1,01,owner,3\n2,01,,4\n")
    config_path = pipeline.draft(path, tmp_path / "draft", levels=["region", "district"])
    config = read_toml(config_path)
    assert config["geography"]["unique_within_parent"]
    assert {name: set(section["values"]) for name, section in config["attributes"].items()} == {"tenure": {"owner", ""}}
    assert 'weight = "weight"' in config_path.read_text()


def test_draft_rejects_a_first_line_of_numbers(tmp_path):
    with pytest.raises(pipeline.InputError, match="has no header"):
        pipeline.draft(write_text(tmp_path, "101;1;1;34\n102;2;2;51\n"), tmp_path / "draft")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["flu", "", None, "NA"], (1, 1, 3)),
        (["flu", "FLU", "gout", "gout", None], (2, 2, 1)),
        ([1.0, float("nan"), None], (1, 1, 2)),
        (["", None], (0, 0, 2)),
    ],
)
def test_missing_values_and_spellings_add_no_diversity(cells, expected):
    rows = pipeline.anonymity(pl.DataFrame({"key": "a", "x": cells}), ["key"], ["x"])
    metrics = dict(rows.drop("column").rows())
    assert (metrics["l"], metrics["entropy_l"], metrics["missing"]) == pytest.approx(expected)
