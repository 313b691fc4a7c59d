"""Parses ranges of a Parquet input on a cluster. The list of areas is too large to send, so the caller uses it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from geography.arrays import Ints
from pipeline.errors import InputError
from pipeline.model.records import AREA, Records
from pipeline.runtime.workers import Workers
from pipeline.tabular.source import BATCH_ROWS, READ_ERRORS, RowBatch, Source

type ColumnReaders = Mapping[str, Callable[[RowBatch], Ints]]
type ParsedRange = tuple[pl.Series, Records]  # distinct area codes, and merged records whose `AREA` indexes them


def parse_ranges(source: Source, readers: ColumnReaders, workers: Workers) -> Iterator[ParsedRange | None]:
    """Yield the ranges of `source`, whose `files` are absolute paths.

    A range is None if it has an invalid row, or if its worker does not see the same files.
    """
    parser = _RangeParser(source, readers, _stat_files(source))
    starts = range(0, max(source.count_rows(), 1), BATCH_ROWS)
    return workers.run_tasks(partial(parser.parse_range, start, BATCH_ROWS) for start in starts)


@dataclass(frozen=True)
class _RangeParser:
    source: Source
    readers: ColumnReaders
    file_states: list[tuple[int, int]]

    def parse_range(self, start: int, row_count: int) -> ParsedRange | None:
        try:
            if _stat_files(self.source) != self.file_states:
                return None
            batch = self.source.read_range(start, row_count)
            arrays = {name: read(batch) for name, read in self.readers.items()}
        except (InputError, *READ_ERRORS):  # Dask would log the message, which can quote a cell
            return None
        runs = batch[AREA].rle().struct.unnest()
        if runs["value"].has_nulls():
            return None
        indices = np.repeat(runs["value"].rank("dense").to_numpy().astype(np.int32) - 1, runs["len"].to_numpy())
        records = Records({AREA: indices, **arrays})
        if not 0 < records.counts.sum() < 2**31:
            return None
        return runs["value"].unique().sort(), records.take_rows(np.flatnonzero(records.counts)).merge_duplicates()


def _stat_files(source: Source) -> list[tuple[int, int]]:
    return [(state.st_size, state.st_mtime_ns) for state in (path.stat() for path in source.files)]
