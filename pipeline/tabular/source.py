"""Reads named columns of a Parquet file or a frame in batches, and reports errors by row.

A run stops at the first row error; a preflight check drops those rows and lists the errors.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import chain
from pathlib import Path
from typing import Any, Protocol, override, runtime_checkable
from urllib.parse import unquote

import numpy as np
import polars as pl

from geography.arrays import Ints
from pipeline.errors import InputError
from pipeline.runtime.paths import StrPath


@runtime_checkable
class ForeignFrame(Protocol):
    """A pandas frame or an Arrow table. A stream has no `columns`, and is excluded since it can be read only once."""

    @property
    def columns(self) -> Any:
        """The columns or their names."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


Frame = pl.DataFrame | pl.LazyFrame
InputSource = Frame | ForeignFrame | StrPath
Spellings = Mapping[str, Sequence[str]]  # the key of each column, and the headings that it can have in the input

BATCH_ROWS = 1_000_000
# polars panics on some corrupt Parquet pages.
READ_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError)
ROW = "\0row"
PARQUET_SUFFIXES = (".parquet", ".pq")
_MAX_RETRIES = 200  # per batch and reader; an error that reports one row at a time would need one retry per row


class RowError(InputError):
    """Errors of one type in several rows. The message describes the first.

    Attributes:
        row_indices: The positions of the rows in the input.
        error_type: The column and the cause without its values, by which errors are grouped.
    """

    def __init__(self, message: str, row_indices: Ints | None = None, cause: str = "", column: str = "") -> None:
        super().__init__(message)
        self.row_indices = np.zeros(0, np.int64) if row_indices is None else row_indices
        self.error_type = column + re.sub(r"'[^']*'|\"[^\"]*\"|-?\d[\d.,]*", "", cause)


class RowErrorCollector:
    """Collects the first message and the row count of each type of `RowError`."""

    def __init__(self) -> None:
        self._messages: dict[str, str] = {}
        self._counts = Counter[str]()

    def add_error(self, error: RowError) -> None:
        """Count the rows of `error`, and keep its message if it is the first of its type."""
        self._messages.setdefault(error.error_type, str(error))
        self._counts[error.error_type] += len(error.row_indices)

    def pop_summaries(self) -> list[str]:
        """Return one line for each type of error that was added since the previous call."""
        messages, counts = self._messages, self._counts
        self._messages, self._counts = {}, Counter()
        return [f"{count:,} {'rows' if count > 1 else 'row'}: {messages[key]}" for key, count in counts.items()]


_collector: ContextVar[RowErrorCollector | None] = ContextVar("collector", default=None)


@contextmanager
def collect_row_errors() -> Iterator[RowErrorCollector]:
    """Yield a collector that receives the row errors of the body, in the current thread only."""
    with _collector.set(collector := RowErrorCollector()):
        yield collector


def collect_or_raise(error: InputError) -> None:
    """Add `error` to the active collector if it is a `RowError`, so that validation continues. Otherwise raise it."""
    if (collector := _collector.get()) is None or not isinstance(error, RowError):
        raise error
    collector.add_error(error)


def filter_valid_rows[Result](rows: RowBatch, *readers: Callable[[RowBatch], Result]) -> list[Result]:
    """Apply each of `readers` to `rows`. While errors are collected, drop the rows that any of them rejects."""
    if (collector := _collector.get()) is None:
        return [read(rows) for read in readers]
    results, invalid_indices = [], []
    for read in readers:  # each starts from all rows, so that a second error in a row is reported too
        remaining_rows = rows
        for _ in range(_MAX_RETRIES):
            try:
                results.append(read(remaining_rows))
                break
            except RowError as error:
                collector.add_error(error)
                invalid_indices.append(error.row_indices)
                remaining_rows = remaining_rows.drop_rows(error.row_indices)
        else:
            raise InputError("there are too many errors to list. Correct those above, and check again")
    if invalid_indices and len(readers) > 1:
        return filter_valid_rows(rows.drop_rows(np.concatenate(invalid_indices)), *readers)
    return results


@dataclass(frozen=True, eq=False)
class RowBatch:
    """Rows of `source`, subscripted by column key. The column `ROW` of `frame` has their positions in the input."""

    source: Source
    frame: pl.DataFrame

    def __len__(self) -> int:
        return len(self.frame)

    def __contains__(self, column: str) -> bool:
        return column in self.source.columns

    def __getitem__(self, column: str) -> pl.Series:
        return self.frame.to_series(self.frame.get_column_index(self.source.columns[column]))

    def get_record_numbers(self) -> pl.Series:
        """Return the position of each row in the input, counted from 1 and without the header."""
        return self.frame.get_column(ROW) + 1

    def select_row_indices(self) -> pl.DataFrame:
        """Return only the column `ROW`, which suffices to locate errors."""
        return self.frame.get_column(ROW).to_frame()  # `select` would wait for the threads that decode the input

    def to_input_frame(self) -> pl.DataFrame:
        """Return all columns under their headings in the input."""
        return pl.DataFrame({heading: self.frame.get_column(name) for name, heading in self.source.header.items()})

    def with_columns(self, columns: Mapping[str, pl.Series]) -> RowBatch:
        """Return a copy in which `columns`, by key, are replaced."""
        replacements = {self.source.columns[column]: values for column, values in columns.items()}
        return RowBatch(self.source, self.frame.with_columns(**replacements))

    def get_location(self, index: int) -> str:
        """Return the location in the input, such as "line 7", of the row at `index` in this batch."""
        return self.source.get_location(self.frame[ROW][int(index)])

    def drop_rows(self, row_indices: Ints) -> RowBatch:
        """Return a copy without the rows whose positions in the input are `row_indices`."""
        return RowBatch(self.source, self.frame.filter(~np.isin(self.frame.get_column(ROW).to_numpy(), row_indices)))

    def create_error(self, indices: int | Ints | pl.Series, column: str | None, message: str) -> InputError:
        """Return an error for the rows at `indices` in this batch. `message` describes the first of them."""
        positions, label = np.atleast_1d(np.asarray(indices)), self.source.label
        column_text = f", column {self.source.headings[column]}" if column in self.source.headings else ""
        text = f"{label}, {self.get_location(positions[0])}{column_text}: {message}"
        if len(positions) > 1 and _collector.get() is None:
            text += f" (and {len(positions) - 1:,} more rows like it)"
        row_indices = self.frame.get_column(ROW).gather(positions).to_numpy()
        return RowError(text, row_indices, f"{label} {message}", column_text)


class Source:
    """A Parquet file or a frame, and the base class of the other input formats.

    Attributes:
        label: The name of the input in error messages.
        header: The unique heading of every input column, by its name in a batch's frame.
        columns: The name in a batch's frame of each requested column that exists, by key.
        headings: The heading of each requested column that exists, by key.
        files: The Parquet files that are scanned, if any.
        keeps_all_columns: Whether batches include the columns that were not requested.
        decimal: The decimal mark in the config, if any.
        has_decimal_points: Whether "." is the decimal mark if neither the config nor the cells determine it.
    """

    files: Sequence[Path] = ()
    keeps_all_columns = False
    decimal: str | None = None
    has_decimal_points = True
    _header_location = ""

    def __init__(self, label: str, frame: pl.LazyFrame, required: Spellings, optional: Spellings) -> None:
        self.label = label
        self._frame = frame
        try:
            schema = frame.collect_schema()
        except READ_ERRORS:
            raise self._create_read_error() from None
        self._select_columns(schema.names(), schema.names(), required, optional)
        for column, heading in self.headings.items():
            if (dtype := schema[self.columns[column]]).is_nested() or dtype in (pl.Binary, pl.Object, pl.Duration):
                raise InputError(f"{label}, column {heading}: holds {dtype}, not codes or numbers. Store it as text")

    def iterate_batches(self) -> Iterator[RowBatch]:
        """Yield the rows in batches. An input without rows yields one empty batch."""
        try:
            frames = iter(self._scan_rows().collect_batches(chunk_size=BATCH_ROWS))
            first = next(frames, None)
            for frame in chain([self._scan_rows().clear().collect() if first is None else first], frames):
                yield from filter_valid_rows(RowBatch(self, frame), self._validate_batch)
        except READ_ERRORS:
            # The message from polars may quote a confidential record.
            raise self._create_read_error() from None

    def read_all(self, max_rows: int | None = None) -> RowBatch:
        """Return all rows as one batch. Reading stops after the first batch that exceeds `max_rows` in total."""
        frames = []
        for batch in self.iterate_batches():
            frames.append(batch.frame)
            if max_rows is not None and sum(map(len, frames)) > max_rows:
                break
        return RowBatch(self, pl.concat(frames, rechunk=True))

    def count_rows(self) -> int:
        """Return the number of rows in `files`."""
        return int(self._collect_frame(self._frame.select(pl.len())).item())

    def read_range(self, start: int, row_count: int) -> RowBatch:
        """Return up to `row_count` rows of `files`, from the position `start`."""
        return RowBatch(self, self._collect_frame(self._scan_rows().slice(start, row_count)))

    def get_location(self, row_index: int) -> str:
        """Return the location of the row at `row_index` for an error message, in which rows count from 1."""
        return f"row {row_index + 1}"

    def get_value_labels(self, column: str) -> dict[str, str]:
        """Return the file's label for each code of `column`."""
        return {}

    def find_numeric_cells(self, batch: RowBatch, column: str) -> pl.Series:
        """Return one boolean for each row of `batch`: whether that text was converted from a stored number."""
        return pl.repeat(False, len(batch), eager=True)

    def find_user_missing_cells(self, batch: RowBatch, column: str) -> pl.Series:
        """Return one boolean for each row of `batch`: whether the file declares that value as missing."""
        return pl.repeat(False, len(batch), eager=True)

    def _scan_rows(self) -> pl.LazyFrame:
        return self._frame.select(pl.selectors.by_name(*self._get_retained_columns())).with_row_index(ROW)

    def _collect_frame(self, frame: pl.LazyFrame) -> pl.DataFrame:
        try:
            return frame.collect()
        except READ_ERRORS:
            raise self._create_read_error() from None

    def _get_retained_columns(self) -> list[str]:
        return [name for name in self.header if self.keeps_all_columns or name in self.columns.values()]

    def _validate_batch(self, batch: RowBatch) -> RowBatch:
        """Raise for malformed rows of `batch`, and return the rows and columns to retain."""
        return batch

    def _create_read_error(self) -> InputError:
        return InputError(f"{self.label}: is damaged, or cannot be read by polars. Open it in polars to see the cause")

    def _select_columns(
        self, header: Sequence[str], frame_names: Sequence[str], required: Spellings, optional: Spellings
    ) -> None:
        self.header: dict[str, str] = {}
        for position, (name, heading) in enumerate(zip(frame_names, header, strict=True), 1):
            is_unique = heading and heading not in self.header.values()
            self.header[name] = heading if is_unique else f"{heading} (column {position})"
        self.columns: dict[str, str] = {}
        self.headings: dict[str, str] = {}
        location = self._header_location or self.label
        for column, spellings in {**optional, **required}.items():
            indices = find_header_indices(header, spellings)
            if len(indices) > 1:
                raise InputError(f"{location}: two columns are called {spellings[0]!r}. Rename or drop one")
            if indices:
                self.columns[column], self.headings[column] = frame_names[indices[0]], header[indices[0]].strip()
            elif column in required:
                # The presumed header may be a confidential record, so the message quotes only a close match.
                hint = "".join(f", only {name!r}" for name in get_close_matches(spellings[0], header, n=1))
                remedy = "Add the column, or correct its name in the config"
                raise InputError(f"{location}: there is no column {spellings[0]!r}{hint}. {remedy}")


class PartitionedSource(Source):
    """The Parquet files below a directory, except hidden ones. A `column=value` subdirectory adds that column."""

    def __init__(self, directory: Path, required: Spellings, optional: Spellings) -> None:
        files = (path for path in directory.rglob("*") if path.is_file() and path.suffix.lower() in PARQUET_SUFFIXES)
        paths = sorted(path for path in files if not _is_hidden(path.relative_to(directory)))
        if not paths:
            raise InputError(f"{directory}: is a directory with no Parquet file in it. Name the file")
        self.files, self._partitions = paths, []
        for path in paths:
            pairs = (name.partition("=") for name in path.relative_to(directory).parts[:-1])
            literals = [pl.lit(unquote(value)).alias(name) for name, separator, value in pairs if separator]
            frame = pl.scan_parquet(path, glob=False, hive_partitioning=False).with_columns(literals)
            self._partitions.append(Source(str(path), frame, required, optional))
        frame = pl.concat([partition._frame for partition in self._partitions], how="diagonal_relaxed")
        super().__init__(str(directory), frame, required, optional)

    @override
    def get_location(self, row_index: int) -> str:
        for partition in self._partitions:
            if row_index < (row_count := partition._frame.select(pl.len()).collect().item()):
                break
            row_index -= row_count
        return f"part {Path(partition.label).relative_to(self.label)}, {partition.get_location(row_index)}"


def _is_hidden(path: Path) -> bool:
    return any(name.startswith((".", "_")) for name in path.parts)


def find_header_indices(header: Sequence[str], spellings: Sequence[str]) -> list[int]:
    """Return the indices in `header` of the first of `spellings` that occurs: exactly, or ignoring case and spaces."""
    for name in spellings:
        exact = [index for index, cell in enumerate(header) if cell == name]
        if indices := exact or [i for i, cell in enumerate(header) if cell.strip().casefold() == name.casefold()]:
            return indices
    return []
