"""The compiled lookups of `CodeList`, against a dictionary."""

import numpy as np
import polars as pl
import pytest

from pipeline.tabular import parsing
from pipeline.tabular.parsing import CodeList

SHORT_CODES = ["", "0", "00", "0\0", "é", "abcdefghijkl", "abcdefghijkm", *map(str, range(1, 3000))]
UNLISTED = [None, " 0", "\0", "abcdefghijk", "abcdefghijklm", "3000"]


def check_lookup(codes, values):
    index_of = {code: index for index, code in enumerate(codes)}
    assert CodeList(pl.Series(codes)).find_exact_indices(values).tolist() == [index_of.get(v, -1) for v in values]


@pytest.mark.parametrize("codes", [SHORT_CODES, [*SHORT_CODES, "abcdefghijklm"]])
def test_short_codes_match_exactly_in_sliced_and_chunked_series(monkeypatch, codes):
    monkeypatch.setattr(parsing, "_MIN_INDEXED_VALUES", 0)
    values = pl.Series([*SHORT_CODES, *UNLISTED]).shuffle(0)
    derived = pl.Series(["abcdefghijklmnop", "0123", "12"]).str.slice(0, 2)
    for series in (values, values[5:], values[:0], pl.concat([values[7:], derived, values], rechunk=False)):
        check_lookup(codes, series)


def test_a_long_list_matches_values_in_any_order(monkeypatch):
    monkeypatch.setattr(parsing, "_HASHED_CODES", 0)
    generator = np.random.default_rng(0)
    codes = [f"{code:015}" for code in generator.permutation(np.arange(10, 1000, 2))]
    listed = pl.Series(generator.choice(codes, 300).tolist())
    mixed = pl.concat([listed, pl.Series([None, "0", f"{11:015}", "z"])])
    for values in (listed.sort(), listed, listed[:0], mixed.sort(), mixed.sort(descending=True), mixed[-1:]):
        check_lookup(codes, values)
