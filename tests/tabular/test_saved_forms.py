"""Common variants of an input file give the same tables as the canonical file."""

import gzip
import re

import numpy as np
import polars as pl
import pytest
import xlsxwriter

import pipeline
from pipeline.model import records
from pipeline.tabular import parsing, source
from tests.samples import read_all_tables

TEXT_VARIANTS = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "pipes": lambda text: text.replace(",", "|"),
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "old mac": lambda text: text.replace("\n", "\r"),
    "upper case": str.upper,
    "spaces": lambda text: text.replace(",", " , "),
    "quoted": lambda text: re.sub(r"([^,\n]+)", r'"\1"', text),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n,,,\n  \n", 3) + "\n",
    "title": lambda text: 'Census, by geoid and age\n"a ""quoted"" note",,\n\n' + text,
    "trailing separators": lambda text: text.replace("\n", ",,\n"),
    "no final newline": str.rstrip,
}


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
@pytest.mark.parametrize("name", ["persons.csv", "areas.csv"])
def test_text_variant_gives_the_same_tables(town, name, variant):
    expected, path = read_all_tables(town.run("clean")), town.directory / name
    path.write_bytes(TEXT_VARIANTS[variant](path.read_text()).encode())
    assert read_all_tables(town.run()) == expected


@pytest.mark.parametrize("dtype", [pl.Int64, pl.Float64])
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_codes_stored_as_numbers(town, dtype, suffix):
    expected = read_all_tables(town.run("clean"))
    town.replace_text("config.toml", "off_spine", "length = 5\noff_spine")
    areas = pl.read_csv(town.directory / "areas.csv", infer_schema=False).cast({"geoid": dtype, "dorms": dtype})
    persons = town.persons.cast(dict.fromkeys(["geoid", "age", "n"], dtype))
    for name, frame in (("persons.csv", persons), ("areas.csv", areas)):
        path = (town.directory / name).with_suffix(f".{suffix}")
        getattr(frame, f"write_{suffix}")(path)
        town.replace_text("config.toml", name, path.name)
    assert read_all_tables(town.run()) == expected


def test_gzip_file_gives_the_same_tables(town):
    expected = read_all_tables(town.run("clean"))
    (town.directory / "persons.csv.gz").write_bytes(gzip.compress((town.directory / "persons.csv").read_bytes()))
    town.replace_text("config.toml", "persons.csv", "persons.csv.gz")
    assert read_all_tables(town.run()) == expected


@pytest.mark.parametrize("max_hashed_codes", [0, 100])
def test_ambiguous_spelling_matches_no_code(max_hashed_codes, monkeypatch):
    monkeypatch.setattr(parsing, "_HASHED_CODES", max_hashed_codes)
    codes = parsing.CodeList(pl.Series(["1", "01", "b", "07"]))
    indices = codes.find_indices(pl.Series(["01", "1", "001", " B", "7.0", "z", None]))
    assert indices.tolist() == [1, 0, -1, 2, 3, -1, -1]


@pytest.mark.parametrize("tract", ["TABTRACT", "TABTRACTCE"])
def test_ppmf_records_padded_or_not(tmp_path, tract):
    (tmp_path / "ppmf.csv").write_text(
        f"TABBLKST,TABBLKCOU,{tract},TABBLKGRP,TABBLK,CENRACE\n01,005,000100,1,1000,02\n1,5,100,1,1000,2\n1,5,100,2,2001,1\n"
    )
    config = {
        "data": {"path": tmp_path / "ppmf.csv", "format": "ppmf"},
        "geography": {"code": "geoid", "levels": {"block": 15}},
        "attributes": {"cenrace": {"values": ["01", "02"]}},
        "tables": {"race": {"query": "cenrace", "levels": ["block"]}},
        "protect": [{"method": "topdown", "rho": 10**9}],
    }
    areas = pl.DataFrame({"geoid": np.array(["010050001001000", "010050001002001"])})
    table = pipeline.run(config, tmp_path / "out", geography=areas, seed=0).table("race").drop("level")
    assert table.rows() == [("010050001001000", "02", 2), ("010050001002001", "01", 1)]


@pytest.mark.parametrize("dtype", [pl.UInt8, pl.Int16, pl.Float32, pl.Decimal(10, 3), pl.String])
def test_counts_of_any_type(town, dtype):
    assert read_all_tables(town.run(data=town.persons.cast({"n": dtype}))) == read_all_tables(town.run("clean"))


def test_counts_with_an_exponent_and_a_header_of_two_lines(town):
    expected = read_all_tables(town.run("clean"))
    path = town.directory / "persons.csv"
    path.write_text(path.read_text().replace("\n", ",\n"))
    town.replace_text("persons.csv", ",n,\n01101,house,01,f,10,\n", ',n,"a\nnote"\n01101,house,01,f,1e+01,\n')
    assert read_all_tables(town.run()) == expected


def test_each_partition_of_a_directory_is_read_once(town):
    directory = town.directory / "partitions"
    house, dorm = (town.persons.filter(home=home).drop("home") for home in ("house", "dorm"))
    files = {"home=house/a.PQ": house.cast({"sex": pl.Categorical}), "home=dorm/b.parquet": dorm.with_columns(note=1)}
    for name, frame in (files | {".copies/a.parquet": town.persons}).items():
        frame.write_parquet(directory / name, mkdir=True)
    assert read_all_tables(town.run(data=directory)) == read_all_tables(town.run("clean"))
    house.with_columns(n=-1).write_parquet(directory / "home=house/a.PQ")
    with pytest.raises(pipeline.InputError, match=r"part home=house/a\.PQ, row 1, column n"):
        town.run("bad", data=directory)


def write_workbook(path, sheets):
    with xlsxwriter.Workbook(path) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for row_index, row in enumerate(rows):
                sheet.write_row(row_index, 0, row)


def read_spreadsheet_rows(path):
    """Return the rows of the CSV file at `path` below a title, with digit strings converted to numbers."""
    lines = (line.split(",") for line in path.read_text().splitlines())
    return [[], ["Census"], [], *([int(cell) if cell.isdigit() else cell for cell in line] for line in lines)]


def test_workbook_sheet_selection(town):
    expected = read_all_tables(town.run("clean"))
    town.replace_text("config.toml", "off_spine", "length = 5\noff_spine")
    rows = read_spreadsheet_rows(town.directory / "persons.csv")
    write_workbook(town.directory / "persons.xlsx", {"Notes": [["Ask the office"]], "Data": rows})
    town.replace_text("config.toml", "persons.csv", "persons.xlsx")
    assert read_all_tables(town.run()) == expected
    write_workbook(town.directory / "persons.xlsx", {"Data": [[""] * 8 + ["2021"], *rows[:9]], "More": rows[9:]})
    with pytest.raises(pipeline.InputError, match="any of the sheets"):
        town.run("split")
    write_workbook(town.directory / "persons.xlsx", {"Old": rows, "New": [*rows[:5], [1101, "house", 1, "x", 1]]})
    town.replace_text("config.toml", "[data]", '[data]\nsheet = "New"')
    with pytest.raises(pipeline.InputError, match="sheet New, row 6, column sex"):
        town.run("bad")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_non_utf8_encoding_must_be_declared(town, encoding):
    for name in ("config.toml", "persons.csv"):
        (town.directory / name).write_text((town.directory / name).read_text().replace("house", "cabaña"))
    expected, path = read_all_tables(town.run("clean")), town.directory / "persons.csv"
    path.write_text(path.read_text(), encoding)
    with pytest.raises(pipeline.InputError, match="name its encoding"):
        town.run()
    town.replace_text("config.toml", "[data]", f'[data]\nencoding = "{encoding}"')
    assert read_all_tables(town.run()) == expected


def test_merging_by_area_ranges_preserves_all_records(town, monkeypatch):
    expected = read_all_tables(town.run("clean"))
    for module, name, size in ((source, "BATCH_ROWS", 7), (records, "_SLICE", 2), (records, "_MERGED_SLICES", 3)):
        monkeypatch.setattr(module, name, size)
    persons = town.persons.select(pl.exclude("n").repeat_by("n").explode(), n=1).sample(
        fraction=1, shuffle=True, seed=0
    )
    assert read_all_tables(town.run(data=persons)) == expected
