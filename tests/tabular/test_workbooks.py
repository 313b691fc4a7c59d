"""Error values and stored numbers in workbooks."""

import polars as pl
import pytest
import xlsxwriter

import pipeline
from tests.readers.helpers import load_hierarchy, read_records


def write_workbook(directory, rows):
    """The table starts at C3. Text that begins with # becomes the error value of a formula."""
    with xlsxwriter.Workbook(path := directory / "book.xlsx") as book:
        book.add_worksheet("Empty")
        sheet = book.add_worksheet("Data")
        for row_index, row in enumerate(rows, 2):
            for column_index, cell in enumerate(row, 2):
                if str(cell).startswith("#"):
                    sheet.write_formula(row_index, column_index, "=NA()", None, cell)
                else:
                    sheet.write(row_index, column_index, cell)
    return path


SECTIONS = {
    "data": {"count": "n", "household": "id"},
    "attributes": {"sex": {"values": ["f", ""]}, "age": {"bins": [0], "values": ["any", ""]}},
    "amounts": {"pay": {"missing": [""]}},
}
HEADER, RECORD = ["area", "n", "id", "sex", "age", "pay"], ["a", 2, 1, "f", 30, 100]


@pytest.mark.parametrize(
    ("index", "error"), list(enumerate(["#N/A", "#REF!", "#DIV/0!", "#VALUE!", "#NAME?", "#NUM!"]))
)
def test_error_value_is_rejected_in_every_column_that_is_read(tmp_path, index, error):
    path = write_workbook(tmp_path, [HEADER, RECORD, [*RECORD[:index], error, *RECORD[index + 1 :]]])
    with pytest.raises(pipeline.InputError, match=f"row 5, column {HEADER[index]}: '{error[:4]}.* the error value"):
        read_records(path, **SECTIONS)


def test_last_row_of_error_values_is_not_blank(tmp_path):
    with pytest.raises(pipeline.InputError, match=r"row 5.*error value"):
        read_records(write_workbook(tmp_path, [HEADER, RECORD, ["#REF!"] * 6]), **SECTIONS)


def test_error_value_is_accepted_where_it_is_unused_or_declared(tmp_path):
    path = write_workbook(tmp_path, [["area", "pay", "note"], ["a", "#N/A", "#REF!"], ["b", 5, None]])
    assert read_records(path, amounts={"pay": {"missing": ["#N/A"]}})["pay"] == [None, 5]


@pytest.mark.parametrize("row", [["#N/A", "b", "x"], ["r", "#N/A", "x"], ["r", "b", "#N/A"]])
def test_error_value_is_not_an_area(tmp_path, row):
    path = write_workbook(tmp_path, [["region", "area", "city"], ["r", "a", None], row])
    with pytest.raises(pipeline.InputError, match=r"row 5.*error value"):
        load_hierarchy(path, levels=["region", "area"], off_spine=["city"], no_area={"city": ""})


@pytest.mark.parametrize(
    ("decimal", "text", "expected"), [(",", "1.125", 1125), (".", "1.125", 1.125), (None, "2,5", 2.5)]
)
def test_decimal_mark_applies_only_to_text_cells(tmp_path, decimal, text, expected):
    path = write_workbook(tmp_path, [["area", "pay"], ["a", 1.125], [], ["a", text], ["b", 2.5]])
    records = read_records(path, data={"decimal": decimal}, amounts={"pay": {"decimals": 3}})
    assert records["pay"] == [1.125, expected, 2.5]


def test_ambiguous_text_cell_is_rejected(tmp_path):
    path = write_workbook(tmp_path, [["area", "pay"], ["a", 2.5], ["a", "1.125"]])
    with pytest.raises(pipeline.InputError, match=r"row 5.*thousands separator"):
        read_records(path, amounts={"pay": {"decimals": 3}})


def test_numbers_keep_15_significant_digits(tmp_path):
    path = write_workbook(tmp_path, [["area", "x", "n"], ["a", 0.9999999996, 110.0000000000001 - 6e-14], ["a", 1, 1]])
    records = read_records(path, data={"count": "n"}, attributes={"x": {"bins": [0, 1]}})
    assert (records["x"], records["count"]) == (["0", "1+"], [110, 1])


def test_id_that_lost_digits_is_rejected(tmp_path):
    path = write_workbook(tmp_path, [["area", "id"], ["a", 12345678901234567]])
    with pytest.raises(pipeline.InputError, match="spreadsheet rounded"):
        read_records(path, data={"household": "id"})


def test_anonymity_rejects_an_error_value(tmp_path):
    with pytest.raises(pipeline.InputError, match="error value"):
        pipeline.anonymity(write_workbook(tmp_path, [["key", "x"], ["a", "flu"], ["a", "#N/A"]]), ["key"], ["x"])


def test_file_that_is_not_a_workbook_is_rejected(tmp_path):
    pl.DataFrame({"area": ["a"]}).write_csv(path := tmp_path / "book.xlsx")
    with pytest.raises(pipeline.InputError, match="not a workbook"):
        read_records(path)
