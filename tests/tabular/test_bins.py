"""`read_bins` gives one result for a cell, whether its batch is looked up as small integers or parsed."""

import polars as pl
import pytest

from pipeline.errors import InputError
from pipeline.tabular import parsing
from pipeline.tabular.files import open_source

EDGES, VALUES = [1, 5.5, 10], ["low", "middle", "high", "0", "99"]


def read_last_bin(text):
    batch = open_source(pl.DataFrame({"age": ["1", "999", text]}), "persons", {"age": ["age"]}, {}).read_all()
    try:
        return VALUES[parsing.read_bins(EDGES, VALUES, batch, "age")[-1]]
    except InputError as error:
        return str(error)


@pytest.mark.parametrize("min_indexed_values", [0, 100])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((text, "low") for text in ("5", "+5", " 5", "5.0")),
        *((text, "middle") for text in ("6", "007")),
        *((text, "high") for text in ("10", "1e1", "1000", "9" * 30)),
        ("0", "0"),
        ("99", "99"),
        ("", "the cell is empty"),
        (None, "the cell is empty"),
        ("-5", "is below 1"),
        ("1e999", "is not a number"),
    ],
)
def test_the_lookup_equals_parsing(monkeypatch, text, expected, min_indexed_values):
    monkeypatch.setattr(parsing, "_MIN_INDEXED_VALUES", min_indexed_values)
    result = read_last_bin(text)
    assert result == expected if expected in VALUES else expected in result
    monkeypatch.setattr(parsing, "_look_up_small_integers", lambda _: None)
    assert read_last_bin(text) == result
