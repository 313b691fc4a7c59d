"""Converts pandas frames and Arrow tables to polars. Neither library is imported, or needed for the other."""

import sys
from typing import Any

import numpy as np
import polars as pl

from pipeline.errors import InputError
from pipeline.tabular.source import READ_ERRORS, ForeignFrame

_MAX_EXACT_FLOAT = 2**53


def convert_frame(frame: ForeignFrame, label: str) -> pl.DataFrame:
    """Return `frame` as a polars frame. `label` names it in errors, which never quote its values."""
    if (pandas := sys.modules.get("pandas")) and isinstance(frame, pandas.DataFrame):
        return _convert_pandas_frame(frame, label)
    try:
        return pl.DataFrame(frame)
    except (*READ_ERRORS, ValueError):
        cause = "two columns have one name, or a column has a type that polars cannot read"
        raise InputError(f"{label}: {cause}. Select the columns that the config names") from None


def _convert_pandas_frame(frame: Any, label: str) -> pl.DataFrame:
    """Convert the columns, and each named level of the index that is not also a column."""
    if frame.columns.nlevels > 1:
        raise InputError(f"{label}: has {frame.columns.nlevels} levels of column names. Give each column one name")
    levels = [(name, index) for index, name in enumerate(frame.index.names) if name not in (None, *frame.columns)]
    columns: dict[str, pl.Series] = {}
    for name, values in [*((name, frame.index.get_level_values(index)) for name, index in levels), *frame.items()]:
        if str(name) in columns:
            raise InputError(f"{label}: two columns are called {str(name)!r}. Rename or drop one")
        columns[str(name)] = _convert_pandas_column(values)
    return pl.DataFrame(columns)


def _convert_pandas_column(values: Any) -> pl.Series:
    """Return numbers as numbers and all else as text, with null for each of pandas' missing values."""
    is_numeric = values.dtype.kind in "biuf"
    if is_numeric and isinstance(values.dtype, np.dtype):
        column = pl.Series(values.to_numpy(), nan_to_null=True)
    else:
        try:
            indices, distinct = values.factorize()
        except TypeError, NotImplementedError:  # lists or dicts, which `Source` refuses if the config names the column
            return pl.Series(values.tolist(), dtype=pl.Object)
        labels = pl.Series(distinct.to_numpy()) if is_numeric else pl.Series(list(map(str, distinct)), dtype=pl.String)
        positions = pl.Series(indices)
        column = labels.gather(positions.set(positions < 0, None))
    if column.dtype == pl.Float64 and column.has_nulls():  # one missing value turns pandas' integers into floats
        is_integer = (column == column.floor()) & (column.abs() < _MAX_EXACT_FLOAT)
        return column.cast(pl.Int64) if is_integer.all() else column
    return column
