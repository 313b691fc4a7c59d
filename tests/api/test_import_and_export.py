"""Import of hierarchies, bins, labels and draft configs; export to wide CSV, workbooks and databases."""

from contextlib import nullcontext

import duckdb
import fastexcel
import polars as pl
import pytest

import pipeline
from pipeline.config.loader import read_toml
from tests.samples import read_all_tables

EXACT_STEPS = [{"method": "topdown", "rho": 10**8}]  # the noise is negligible at this budget


def compute_exact_tables(tmp_path, attributes, tables, data, **geography):
    config = {
        "geography": {"levels": ["area"], **geography},
        "attributes": attributes,
        "tables": tables,
        "protect": EXACT_STEPS,
    }
    areas = None if geography else pl.DataFrame({"area": ["a"]})
    return read_all_tables(pipeline.run(config, tmp_path / "out", data=pl.DataFrame(data), geography=areas, seed=0))


def test_hierarchies_of_areas_and_of_categories(tmp_path):
    (tmp_path / "areas.hrc").write_bytes(b"\xef\xbb\xbfNorth\r\n@  n1\r\n@  n2\r\n\r\nIsle\r\n")
    (tmp_path / "trade.hrc").write_text("A\n@A1\n@@A11\n@@A12\n@A2\nB\n")
    tables = compute_exact_tables(
        tmp_path,
        {"trade": {"hierarchy": tmp_path / "trade.hrc"}},
        {"top": {"query": "trade_1", "levels": "region"}, "middle": {"query": "trade_2", "levels": "nation"}},
        {"area": ["n1", "n2", "n2", "Isle"], "trade": ["A11", "A12", "B", "A2"]},
        path=tmp_path / "areas.hrc",
        levels=["region", "area"],
    )
    assert [row[1:] for row in tables["top"]] == [("Isle", "A", 1), ("North", "A", 2), ("North", "B", 1)]
    assert [row[2:] for row in tables["middle"]] == [("A1", 2), ("A2", 1), ("B", 1)]


@pytest.mark.parametrize(
    ("text", "message"), [("A\n@@B", "line 2: needs"), ("A\n@B\nB", "on line 2 too"), ("", "no code")]
)
def test_invalid_hierarchy_is_rejected(tmp_path, text, message):
    (tmp_path / "x.hrc").write_text(text)
    with pytest.raises(pipeline.InputError, match=message):
        compute_exact_tables(
            tmp_path, {"x": {"hierarchy": tmp_path / "x.hrc"}}, {"t": "x"}, {"area": ["a"], "x": ["A"]}
        )


@pytest.mark.parametrize(
    ("attribute", "cells", "expected"),
    [
        ({"bins": [0, 1, 18]}, [0, 17, 17.9, 18, 104], [("0", 1), ("1 to 17", 2), ("18+", 2)]),
        ({"bins": [-1.5, 0.1]}, ["-1,5", " 0.09", "0,1", "1e3"], [("-1.5 to under 0.1", 2), ("0.1+", 2)]),
        (
            {"bins": [0, 18], "values": ["child", "adult", "-9", "N"]},
            ["-9", "n", "3"],
            [("child", 1), ("-9", 1), ("N", 1)],
        ),
    ],
)
def test_numbers_are_assigned_to_bins(tmp_path, attribute, cells, expected):
    data = {"area": "a", "years": pl.Series(cells, strict=False)}
    tables = compute_exact_tables(
        tmp_path, {"age": attribute | {"column": "years"}}, {"t": {"query": "age", "levels": "area"}}, data
    )
    assert [row[2:] for row in tables["t"]] == expected


@pytest.mark.parametrize(
    ("cell", "message"), [("-1", "below 0"), ("nan", "not a number"), ("", "empty"), ("1,000", "thousands")]
)
def test_value_outside_all_bins_is_rejected(tmp_path, cell, message):
    with pytest.raises(pipeline.InputError, match=f"row 2, column age: .*{message}"):
        compute_exact_tables(tmp_path, {"age": {"bins": [0, 18]}}, {"t": "age"}, {"area": "a", "age": ["5", cell]})


def test_draft_runs_only_after_every_list_is_checked(tmp_path, cli):
    rows = [f'R{i % 2};Town {i % 6};{i % 90};{"fm"[i % 2]};"a""b";{i};{2 + i % 3}' for i in range(300)]
    (tmp_path / "input.csv").write_text("\n".join(["My census", "Region;Town name;Age;Sex;Level;Id;N", *rows]))
    assert cli("init", tmp_path / "draft", "--from", tmp_path / "input.csv")[0] == 0
    path = tmp_path / "draft/config.toml"
    config = read_toml(path)
    assert (config["geography"]["levels"], list(config["attributes"])) == (
        ["Region", "Town name"],
        ["Age", "Sex", "Level_code"],
    )
    assert {file.stat().st_mode & 0o777 for file in path.parent.iterdir()} == {0o600}
    for _ in range(3):
        for command in (["plan", path], ["run", path, "--out", tmp_path / "out"]):
            exit_status, output = cli(*command)
            assert (exit_status, "taken from the confidential file" in output) == (2, True)
        path.write_text(path.read_text().replace("\nchecked = false", "\nchecked = true", 1))
    assert pipeline.run(path, tmp_path / "out", seed=0).table("population")["count"][0] == pytest.approx(900, abs=15)


@pytest.fixture
def labelled_release(town):
    town.replace_text(
        "config.toml", 'values = ["f", "m"]', """values = ["f", "m"]\nlabels = { f = "=women", m = "men's" }"""
    )
    town.replace_text("config.toml", "adults =", '"it\'s [odd]" = "sex"\nadults =')
    return town.run()


def pivot_adults_table(release):
    """Return the table `adults` in wide format, computed independently of `export`."""
    names = pl.format("sex: {} | adult: {}", pl.col("sex").replace({"f": "=women", "m": "men's"}), "adult")
    rows = release.table("adults").with_columns(cell=names).pivot("cell", index=["level", "geocode"], values="count")
    return rows.fill_null(0)


def test_csv_export_has_wide_tables(labelled_release, tmp_path):
    pipeline.export(labelled_release.public, tmp_path / "x", "csv")
    exported = pl.read_csv(tmp_path / "x/adults.csv", schema_overrides={"geocode": pl.String})
    assert len(exported) == 1 + 2 + 3 + 6 + 2
    assert exported.filter(pl.col("sex: Total | adult: Total") > 0).equals(pivot_adults_table(labelled_release))
    with pytest.raises(pipeline.InputError, match="already exists"):
        pipeline.export(labelled_release.public, tmp_path / "x", "csv")


def test_xlsx_export_keeps_codes_as_text(labelled_release, tmp_path):
    pipeline.export(labelled_release.public, tmp_path / "x", "xlsx")
    workbook = fastexcel.read_excel(tmp_path / "x/tables.xlsx")
    assert workbook.sheet_names == ["About", "total", "full", "it_s _odd_", "adults", "students"]
    assert "Do not publish" in workbook.load_sheet("About", header_row=None).to_polars().item(0, 1)
    exported = workbook.load_sheet("adults").to_polars().cast({pl.Float64: pl.Int64})
    assert exported.filter(pl.col("sex: Total | adult: Total") > 0).equals(pivot_adults_table(labelled_release))


def test_duckdb_export_has_tables_labels_and_geography(labelled_release, tmp_path):
    pipeline.export(labelled_release.public, tmp_path / "x", "duckdb")
    with duckdb.connect(tmp_path / "x/tables.duckdb", read_only=True) as database:
        rows = database.sql('FROM "it\'s [odd]"').fetchall()
        assert database.sql("SELECT count(*) FROM info.geography").fetchall() == [(6,)]
    assert rows == [
        (*row, {"f": "=women", "m": "men's"}[row[2]]) for row in labelled_release.table("it's [odd]").rows()
    ]


def test_export_preserves_nulls_and_sums(tmp_path):
    release = pipeline.run(pipeline.init(tmp_path, "suppress"), tmp_path / "out")
    pipeline.export(release.public, tmp_path / "x", "csv")
    for name in release.table_names:
        long_table = release.table(name)
        exported = pl.read_csv(tmp_path / f"x/{name}.csv", infer_schema_length=None)[:, 2:]
        assert sum(exported.null_count().row(0)) == 2 * long_table["count"].null_count()
        assert sum(exported.sum().row(0)) == long_table["count"].sum() + long_table["sum"].sum()


@pytest.mark.parametrize(
    ("separator", "cells", "decimal", "expected"),
    [
        (";", ["45.000", "12.500", "950,50"], None, "is a fraction or has a thousands separator"),
        (";", ["45.000", "12.500"], None, 'write decimal = "."'),
        (";", ["45.000", "12.500,5", "950,50"], ",", [1, 1, 1]),
        (";", ["45,000", "12,500.5", "950.50"], ".", [1, 1, 1]),
        (";", ["45,000", "950,50"], None, [2]),
        (";", ["45.000", "950.50"], None, [2]),
        (",", ["45.000"], None, [1]),
    ],
)
def test_decimal_mark_is_inferred_unless_ambiguous(tmp_path, separator, cells, decimal, expected):
    (tmp_path / "pay.csv").write_text("\n".join([f"area{separator}pay", *(f"a{separator}{cell}" for cell in cells)]))
    config = {
        "data": {"path": tmp_path / "pay.csv", "decimal": decimal},
        "geography": {"levels": "area"},
        "attributes": {"pay": {"bins": [0, 1000, 20_000]}},
        "tables": {"t": {"query": "pay", "levels": "area"}},
        "protect": EXACT_STEPS,
    }
    with pytest.raises(pipeline.InputError, match=expected) if isinstance(expected, str) else nullcontext():
        release = pipeline.run(config, tmp_path / "out", geography=pl.DataFrame({"area": ["a"]}), seed=0)
        assert release.table("t")["count"].to_list() == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("region;name;street\nN;Meier, Hans;High St. 1, 2nd floor, Bonn\nS;Roth;Low St.\n", ["name", "street"]),
        ("A title\nregion;sex;;;;\nN;f;;;;\nS;m;;;;\n", ["sex"]),
        (",region,sex,^x$,age,age \n0,N,f,1,2,3\n1,S,m,1,2,3\n", ["sex"]),
        ("Gemeinde;लिंग;Anzahl\nN;f;4\nS;m;5\n", ["लिंग"]),
        ("region;sex;count\nN;f;10\nS;m;10\nInsgesamt;;20\n", "line 4: looks like a row of totals"),
        ("Old Town;HIV positive\nOld Town;well\n", "has no header"),
    ],
)
def test_draft_of_irregular_file(tmp_path, text, expected):
    (tmp_path / "input.csv").write_text(text)
    with pytest.raises(pipeline.InputError, match=expected) if isinstance(expected, str) else nullcontext():
        path = pipeline.draft(tmp_path / "input.csv", tmp_path / "draft")
        assert list(read_toml(path)["attributes"]) == expected
        path.write_text(path.read_text().replace("\nchecked = false", ""))
        assert not pipeline.check(path, tmp_path / "out").faults


def test_draft_keeps_age_999_as_a_separate_category(tmp_path):
    pl.DataFrame({"region": "N", "age": [*range(100), 999]}).write_csv(tmp_path / "input.csv")
    age = read_toml(pipeline.draft(tmp_path / "input.csv", tmp_path / "draft"))["attributes"]["age"]
    assert (age["checked"], age["values"][-2:]) == (False, ["85+", "999"])


def test_group_does_not_inherit_the_label_of_a_category_with_the_same_code(tmp_path):
    attribute = {
        "values": [1, 2, 3],
        "labels": {"1": "Baker", "rest": "Others"},
        "groupings": {"g": {"1": [2, 3], "rest": [1]}},
    }
    compute_exact_tables(tmp_path, {"job": attribute}, {"t": "g"}, {"area": ["a"], "job": [1]})
    pipeline.export(tmp_path / "out", tmp_path / "x", "csv")
    assert pl.read_csv(tmp_path / "x/t.csv").columns[2:] == ["g: 1", "g: Others"]
