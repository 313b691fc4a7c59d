"""Ragged records, decimal marks, and columns that the config does not declare."""

import csv
import gzip
import io
import random

import polars as pl
import pytest

import pipeline
from pipeline.readers.records import RecordReader
from pipeline.tabular import text
from pipeline.tabular.fields import scan_fields
from tests.readers.helpers import AREAS, create_config, read_records, write_text

COUNTED = {"data": {"count": "n"}}


@pytest.mark.parametrize("seed", range(20))
def test_field_counts_equal_those_of_the_csv_module(seed):
    generator, output = random.Random(seed), io.StringIO()
    cells = ["", "x", "1,2", 'a"b', "two\nlines", '"', "y" * 70, ",\n" * 40]
    records = [generator.choices(cells[: 2 + seed % 7], k=generator.randint(1, 5)) for _ in range(60)]
    csv.writer(output, lineterminator="\n").writerows(records)
    lines = output.getvalue().encode().splitlines(keepends=True)
    chunks = [b"".join(lines[start : start + seed + 1]) for start in range(0, len(lines), seed + 1)]
    scan = scan_fields(chunks, separator=",", terminator="\n", expected_count=3)
    expected = [(index, len(record)) for index, record in enumerate(records) if len(record) != 3]
    assert list(zip(scan.ragged_indices, scan.ragged_field_counts, strict=True)) == expected
    assert scan.has_multiline_field == any("\n" in cell for record in records for cell in record)


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ("a,950,\nb,1,200,\na,3,x\n", "line 3: has more cells than the header's 3"),
        ("b,1,200,\na,950,\n", "line 2: has more cells"),
        ("b,1,200,\na,2,300,\n", "line 2: has more cells"),
        ('a,950,\nb, "1,200",\n', "line 3: has more cells"),
        ("a,950,\n,,,,,,,,,,,,,,b,3\n", "line 3: has more cells"),
        ('a,1,"x\ny"\n\nb,2\na,3,\n', "line 5: has fewer cells than the header: 2, where 3"),
        ("a,950,x\nb,12", "line 3: has fewer cells"),
        ("a,1\nb,2\n", "line 2: has fewer cells"),
    ],
)
@pytest.mark.parametrize("terminator", ["\n", "\r\n", "\r"])
def test_ragged_record_is_rejected(tmp_path, monkeypatch, records, message, terminator):
    monkeypatch.setattr(text, "_SCAN_CHUNK_BYTES", 5)
    with pytest.raises(pipeline.InputError, match=message):
        read_records(write_text(tmp_path, f"area,n,note\n{records}".replace("\n", terminator)), **COUNTED)


def test_ragged_record_is_rejected_in_a_compressed_file(tmp_path):
    (path := tmp_path / "persons.csv.gz").write_bytes(gzip.compress(b"area,n,note\na,950,\nb,1,200,\n"))
    with pytest.raises(pipeline.InputError, match="line 3: has more cells"):
        read_records(path, **COUNTED)


@pytest.mark.parametrize(
    "content",
    [
        "area,n\na,1,\nb,2,\n",
        "area,n,\na,1\nb,2\n",
        "area;n;note\na;1;;\nb;2;x;\n",
        'Title\n\narea,n,note\na,1,"x,\ny"\n,\n,,,,,\nb,2,',
    ],
)
def test_trailing_separators_and_blank_lines_are_accepted(tmp_path, content):
    assert read_records(write_text(tmp_path, content), **COUNTED) == {"geocode": ["a", "b"], "count": [1, 2]}


@pytest.mark.parametrize(
    ("cells", "decimal", "message"),
    [
        (["1.125", "2.5"], ",", "line 3, column pay: '2.5' has the decimal mark"),
        (["1,125", "2,5"], ".", "line 3, column pay: '2,5' has the decimal mark"),
        (["1.125,50"], None, 'write decimal = "."'),
        (["+1.125"], None, 'write decimal = "."'),
        (["1,2345"], None, "times = 100"),
    ],
)
def test_contradictory_decimal_marks_are_rejected(tmp_path, cells, decimal, message):
    path = write_text(tmp_path, "area;pay\n" + "".join(f"a;{cell}\n" for cell in cells))
    with pytest.raises(pipeline.InputError, match=message):
        read_records(path, data={"decimal": decimal}, amounts={"pay": {"decimals": 3}})


def test_typographic_minus_and_grouping_spaces(tmp_path):
    path = write_text(tmp_path, "area;pay\na;\u22121\xa0200,5\nb;\u22123\n")
    assert read_records(path, data={"decimal": ","}, amounts={"pay": {"decimals": 1}})["pay"] == [-1200.5, -3]


def test_32_bit_float_on_a_bin_edge_is_in_that_bin():
    data = pl.DataFrame({"area": ["a"], "share": pl.Series([0.7], dtype=pl.Float32)})
    assert read_records(data, attributes={"share": {"bins": [0, 0.7]}})["share"] == ["0.7+"]


@pytest.mark.parametrize(
    ("name", "key"), [("weight", "weight"), ("WGT", "weight"), ("Person weight", "weight"), ("_freq", "count")]
)
def test_undeclared_weight_or_count_column_is_rejected(name, key):
    data = pl.DataFrame({"area": ["a", "b"], name: [100, 200]})
    with pytest.raises(pipeline.InputError, match=f'{key} = "{name}".*{key} = false'):
        read_records(data)
    assert read_records(data, data={key: False})["count"] == [1, 1]
    assert read_records(data, amounts={"kg": {"column": name}})["kg"] == [100, 200]


def test_other_column_with_weight_in_its_name_is_ignored():
    assert read_records(pl.DataFrame({"area": ["a"], "birth_weight": [3400], "weight_kg": [70]}))["count"] == [1]


def test_report_reads_a_released_input_with_an_undeclared_weight(tmp_path, monkeypatch):
    data = pl.DataFrame({"area": ["a", "b", "b"], "weight": 100})
    with monkeypatch.context() as patch:
        patch.setattr(RecordReader, "_validate_undeclared_columns", lambda *_: None)
        pipeline.run(create_config(), tmp_path / "out", data=data, geography=AREAS, seed=0)
    assert pipeline.report(tmp_path / "out", data=data, geography=AREAS).page.is_file()
