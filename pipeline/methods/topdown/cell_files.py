"""The cells that were drawn on demand, as files: measurements/cells/<level>.parquet.

Each has one row for every measured area and on-demand query, with the ascending `cells` and their noisy `values`.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl

from geography import Histogram, Level
from geography.arrays import Floats, Ints, compute_offsets
from pipeline.errors import VerificationError
from pipeline.methods.topdown.budget import LevelBudget
from pipeline.model.measurements import CellReader, CellRequest
from pipeline.tabular.parquet import count_rows, read_partitions, scan_partitions, write_partitions

_LIST_TYPE = pl.List(pl.Int32)
_MAX_FRAME_AREAS = 100_000
_ROW_GROUP_COUNT, _MAX_ROW_GROUP_SIZE = 256, 4096


class CellFile:
    """The file at `path` for the on-demand queries of one `level`, which are all the queries of `budget`."""

    def __init__(self, path: Path, level: Level, budget: LevelBudget) -> None:
        self.path, self._level, self._budget = path, level, budget
        self._row_starts = compute_offsets(budget.layout.is_measured.sum(axis=1))

    def write_cells(self, requests: Iterable[CellRequest], read_cells: CellReader) -> None:
        """Write each cell that any of `requests` names, with its value from `read_cells`."""
        row_group_size = min(1 + int(self._row_starts[-1]) // _ROW_GROUP_COUNT, _MAX_ROW_GROUP_SIZE)
        write_partitions(self.path, self._build_frames(requests, read_cells), row_group_size)

    def verify_cells(self) -> None:
        """Raise `VerificationError` unless the file has the rows of the budget, and one value for each valid cell."""
        if count_rows(self.path) != self._row_starts[-1]:
            raise VerificationError(f"measurements/cells/{self.path.name} has too many or too few rows")
        first_row = 0
        sizes = {query.name: query.size for query in self._budget.queries}
        cells, values, size = pl.col("cells"), pl.col("values"), pl.col("query").replace_strict(sizes)
        is_valid = pl.all_horizontal(
            cells.list.drop_nulls().list.len() == cells.list.len(),
            values.list.drop_nulls().list.len() == values.list.len(),
            cells.list.len() == values.list.len(),
            cells.list.diff().list.min().fill_null(1) > 0,
            cells.list.first().fill_null(0) >= 0,
            cells.list.last().fill_null(0) < size,
        )
        for frame in read_partitions(self.path):
            first = int(np.searchsorted(self._row_starts, first_row, "right")) - 1
            last = int(np.searchsorted(self._row_starts, first_row + len(frame)))
            expected = self._budget.describe_rows(self._level, first, last)
            expected = expected.slice(first_row - int(self._row_starts[first]), len(frame))
            if (
                frame.schema != {**expected.schema, "cells": _LIST_TYPE, "values": _LIST_TYPE}
                or not frame.drop("cells", "values").equals(expected)
                or not frame.select(is_valid.fill_null(False).all()).item()
            ):
                cause = "does not have the areas, queries, variances and cells of the budget"
                raise VerificationError(f"measurements/cells/{self.path.name} {cause}")
            first_row += len(frame)

    def open_cells(self, first: int, last: int) -> CellReader:
        """Return a reader of the areas in `range(first, last)`, which may be sent to a worker."""
        layout = self._budget.layout.slice_areas(first, last)
        return _StoredCells(self.path, int(self._row_starts[first]), first, layout.is_measured, layout.query_indices)

    def _build_frames(self, requests: Iterable[CellRequest], read_cells: CellReader) -> Iterator[pl.DataFrame]:
        """Yield the rows of each range of areas that the same requests cover."""
        pending, active = sorted(requests, key=lambda request: -request.first), list[CellRequest]()
        edges = {*range(0, len(self._level), _MAX_FRAME_AREAS), len(self._level)}
        for first, last in pairwise(sorted(edges.union(*((request.first, request.last) for request in pending)))):
            while pending and pending[-1].first == first:
                active.append(pending.pop())
            active = [request for request in active if request.last > first]
            layout, cell_lists, value_lists = self._budget.layout.slice_areas(first, last), [], []
            for query in layout.query_indices:
                matching = [request for request in active if request.query == query]
                cells = np.unique(np.concatenate([np.zeros(0, np.int32), *(request.cells for request in matching)]))
                values = np.zeros((last - first, 0))
                if matching:
                    values = read_cells(matching[0]._replace(first=first, last=last, cells=cells))
                cell_lists.append(_convert_to_lists(np.broadcast_to(cells, values.shape)))
                value_lists.append(_convert_to_lists(np.nan_to_num(values)))  # unmeasured areas have no row
            areas, queries = np.nonzero(layout.is_measured)
            gather = partial(pl.Series.gather, indices=queries * (last - first) + areas)
            rows = self._budget.describe_rows(self._level, first, last)
            yield rows.with_columns(cells=gather(pl.concat(cell_lists)), values=gather(pl.concat(value_lists)))


def _convert_to_lists(rows: Floats) -> pl.Series:
    if not rows.size:
        return pl.Series([[]], dtype=_LIST_TYPE).new_from_index(0, len(rows))
    return pl.Series(rows.astype(np.int32, order="C")).cast(_LIST_TYPE)


@dataclass(eq=False)
class _StoredCells:
    """The rows from `first_row` of a file: one for each true entry of `is_measured`, [area, query]."""

    path: Path
    first_row: int
    first_area: int
    is_measured: Ints
    query_indices: Ints

    def __call__(self, request: CellRequest) -> Floats:
        positions, values = self._content
        areas = np.arange(request.first, request.last) - self.first_area
        rows = areas * len(self.query_indices) + self.query_indices.tolist().index(request.query)
        found = positions.look_up_counts(rows.repeat(len(request.cells)), np.tile(request.cells, len(rows)))
        result: Floats = np.where(found > 0, values[found], np.nan)
        return result.reshape(len(rows), -1)

    @cached_property
    def _content(self) -> tuple[Histogram, Ints]:
        """The position of each stored cell in the second result, by area and query. Position 0 is unused."""
        frame = scan_partitions(self.path).slice(self.first_row, int(self.is_measured.sum())).collect()
        lengths = np.zeros(self.is_measured.size, np.int64)
        lengths[self.is_measured.ravel()] = frame["cells"].list.len().to_numpy()
        cells, values = (frame[name].explode().drop_nulls().to_numpy(writable=True) for name in ("cells", "values"))
        return Histogram(compute_offsets(lengths), cells, np.arange(1, len(cells) + 1), 2**31), np.append(0, values)
