"""Stata, SPSS and SAS files."""

import polars as pl
import pyreadstat
import pytest

import pipeline
from pipeline.tabular import statistical
from tests.readers.helpers import read_records

WRITERS = {
    "dta": pyreadstat.write_dta,
    "sav": pyreadstat.write_sav,
    "por": pyreadstat.write_por,
    "xpt": pyreadstat.write_xport,
}


def write_file(directory, suffix, columns, **options):
    WRITERS[suffix](pl.DataFrame(columns), path := directory / f"persons.{suffix}", **options)
    return path


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("chunk_rows", [2, 3])
def test_numeric_codes_and_amounts(tmp_path, monkeypatch, suffix, chunk_rows):
    monkeypatch.setattr(statistical, "_CHUNK_ROWS", chunk_rows)
    columns = {
        "area": [10010001001000.0, 440010301001000.0] * 2,
        "sex": [1.0, 2, None, 1],
        "pay": [1.125, 2.5, None, -3],
    }
    areas = ["010010001001000", "440010301001000"]
    records = read_records(
        write_file(tmp_path, suffix, columns | {"n": [1, 2, 3, 4000]}),
        pl.DataFrame({"area": areas}),
        data={"count": "n", "decimal": ","},
        attributes={"sex": {"values": ["01", "02", ""]}},
        amounts={"pay": {"decimals": 3, "missing": [""]}},
    )
    assert records == {
        "geocode": areas * 2,
        "count": [1, 2, 3, 4000],
        "sex": ["01", "02", "", "01"],
        "pay": columns["pay"],
    }


@pytest.mark.parametrize("suffix", ["dta", "sav"])
@pytest.mark.parametrize("values", [["1", "2", "9"], ["Male", "Female", "9"], ["male", "2", "9"]])
def test_categories_are_codes_or_value_labels(tmp_path, suffix, values):
    labels = {"sex": {1: "Male", 2: "Female"}}
    path = write_file(tmp_path, suffix, {"area": "a", "sex": [1, 2, 9]}, variable_value_labels=labels)
    assert read_records(path, attributes={"sex": {"values": values}})["sex"] == values


def test_labels_that_equal_other_codes_require_value_labels(tmp_path):
    labels = {"rooms": {1: "0", 2: "1", 3: "2"}}
    path = write_file(tmp_path, "dta", {"area": "a", "rooms": [1, 2]}, variable_value_labels=labels)
    attributes = {"rooms": {"values": [0, 1, 2]}}
    with pytest.raises(pipeline.InputError, match=r"value_labels = \{ rooms = true \}"):
        read_records(path, attributes=attributes)
    for uses_labels, expected in ((True, ["0", "1"]), (False, ["1", "2"])):
        records = read_records(path, attributes=attributes, data={"value_labels": {"rooms": uses_labels}})
        assert records["rooms"] == expected


@pytest.fixture(params=["sav", "dta"])
def user_missing_file(request, tmp_path):
    """The path of a file whose second `x` is user-missing, and the code of that value."""
    if request.param == "sav":
        ranges = {"x": [{"lo": 990, "hi": 999}]}
        return write_file(tmp_path, "sav", {"area": ["a", "b"], "x": [5.0, 999]}, missing_ranges=ranges), "999"
    columns = {"area": ["a", "b"], "x": pl.Series([5.0, "a"], dtype=pl.Object)}
    return write_file(tmp_path, "dta", columns, missing_user_values={"x": ["a"]}), ".a"


@pytest.mark.parametrize(
    "sections",
    [
        {"amounts": {"x": {}}},
        {"attributes": {"x": {"bins": [0, 65]}}},
        {"data": {"count": "x"}},
        {"data": {"weight": "x"}},
        {"data": {"household": "x"}},
    ],
)
def test_user_missing_value_is_never_a_number(user_missing_file, sections):
    with pytest.raises(pipeline.InputError, match=r"row 2, column x: .* is a user-missing value"):
        read_records(user_missing_file[0], **sections)


def test_user_missing_value_is_a_code(user_missing_file):
    path, code = user_missing_file
    for missing in (code, ""):
        assert read_records(path, amounts={"x": {"missing": [missing]}})["x"] == [5, None]
    assert read_records(path, attributes={"x": {"bins": [0], "values": ["any", code]}})["x"] == ["any", code]
    assert read_records(path, attributes={"x": {"values": [5, code]}})["x"] == ["5", code]


@pytest.mark.parametrize("suffix", ["dta", "sav", "sas7bdat"])
def test_truncated_file_is_rejected(tmp_path, suffix):
    content = write_file(tmp_path, "dta" if suffix == "dta" else "sav", {"area": ["a", "b"] * 200}).read_bytes()
    (path := tmp_path / f"truncated.{suffix}").write_bytes(content[:-150])
    with pytest.raises(pipeline.InputError, match="is damaged"):
        read_records(path)
