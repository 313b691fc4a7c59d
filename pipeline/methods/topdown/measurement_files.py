"""The noisy measurements as files: measurements/<level>.parquet, with one row for each measured area and query."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import override

import numpy as np
import polars as pl

from geography import Histogram, Level
from geography.arrays import Ints, compute_offsets
from pipeline.errors import VerificationError
from pipeline.estimation.traversal import MAX_BATCH_VALUES
from pipeline.methods.topdown.budget import Budget
from pipeline.methods.topdown.cell_files import CellFile
from pipeline.methods.topdown.spine import Spine
from pipeline.model.measurements import (
    CellReader,
    CellRequest,
    Layout,
    Measurements,
    OnDemandMeasurements,
    PublishedMeasurements,
)
from pipeline.tabular.parquet import count_rows, scan_partitions, write_partitions

_SPINE_FILE = "spine.parquet"
_VALUES_TYPE = pl.List(pl.Int32)


class MeasurementFiles(PublishedMeasurements, OnDemandMeasurements):
    """Writes, verifies and reads the measurements of one universe, in `subdirectory` of `public_directory`.

    Attributes:
        file_names: The paths of its files, relative to `public_directory`.
    """

    def __init__(self, public_directory: Path, spine: Spine, budget: Budget, subdirectory: str) -> None:
        self._spine, self._levels = spine, spine.measured.hierarchy.spine
        self._budgets = [level.select_queries(on_demand=False) for level in budget.levels]
        self.design, self.queries, self.layouts = (
            spine.measured,
            budget.queries,
            [level.layout for level in self._budgets],
        )
        self._paths, self._cell_files = dict[int, Path](), dict[int, CellFile]()
        for depth, level in enumerate(self._levels):
            if self._budgets[depth].queries:
                self._paths[depth] = public_directory / subdirectory / f"{level.name}.parquet"
            if (on_demand := budget.levels[depth].select_queries(on_demand=True)).queries:
                path = public_directory / subdirectory / "cells" / f"{level.name}.parquet"
                self._cell_files[depth] = CellFile(path, level, on_demand)
        self._spine_path = public_directory / _SPINE_FILE if spine.inserted_levels else None
        paths = [*self._paths.values(), *(file.path for file in self._cell_files.values()), self._spine_path]
        self.file_names = [path.relative_to(public_directory).as_posix() for path in paths if path]
        self._row_starts = [compute_offsets(layout.is_measured.sum(axis=1)) for layout in self.layouts]

    def write_files(self, source: Measurements) -> None:
        """Write the measurements of `source`, and the measured spine if it has inserted levels."""
        if self._spine_path:
            self.design.hierarchy.to_frame().write_parquet(self._spine_path)
        for depth, path in self._paths.items():
            frames = (self._build_frame(source, depth, *span) for span in self.iterate_area_ranges(depth))
            write_partitions(path, frames, self.get_row_group_size(depth))

    def write_cells(self, source: OnDemandMeasurements, requests: Iterable[CellRequest]) -> None:
        """Write the cells of the on-demand queries that `requests` name. Those of published files are all copied."""
        all_requests = list(requests)
        for depth, file in self._cell_files.items():
            if isinstance(source, MeasurementFiles):
                file.path.parent.mkdir(parents=True, exist_ok=True)
                source._cell_files[depth].path.copy(file.path)
            else:
                read_cells = source.open_cells(depth, 0, len(self._levels[depth]))
                file.write_cells((request for request in all_requests if request.depth == depth), read_cells)

    def verify_files(self) -> None:
        """Raise `VerificationError` unless the files have exactly the rows and variances of the budget."""
        hierarchy = self.design.hierarchy
        if self._spine_path and not scan_partitions(self._spine_path).collect().equals(hierarchy.to_frame()):
            raise VerificationError(f"{_SPINE_FILE} is not the spine that the geography and optimise_for give")
        for depth, path in self._paths.items():
            if count_rows(path) != self._row_starts[depth][-1]:
                raise VerificationError(f"measurements/{path.name} has too many or too few rows")
            for span in self.iterate_area_ranges(depth):
                self.slice_areas(depth, *span)()
        for file in self._cell_files.values():
            file.verify_cells()

    @override
    def open_cells(self, depth: int, first: int, last: int) -> CellReader:
        return self._cell_files[depth].open_cells(first, last)

    @override
    def slice_areas(self, depth: int, first: int, last: int) -> Callable[[], Ints]:
        layout, metadata = (
            self.layouts[depth].slice_areas(first, last),
            self._budgets[depth].describe_rows(self._levels[depth], first, last),
        )
        return partial(_read_rows, self._paths.get(depth), int(self._row_starts[depth][first]), metadata, layout)

    @override
    def iterate_area_ranges(self, depth: int) -> Iterator[tuple[int, int]]:
        area_count, batch_size = (
            len(self._levels[depth]),
            max(1, 4 * MAX_BATCH_VALUES // max(self.layouts[depth].width, 1)),
        )
        return ((first, min(first + batch_size, area_count)) for first in range(0, area_count, batch_size))

    @override
    def get_row_group_size(self, depth: int) -> int:
        # Row groups are small, since a task reads only the areas that it estimates.
        return max(1, MAX_BATCH_VALUES // 16 * len(self.layouts[depth].query_indices) // self.layouts[depth].width)

    @override
    def reorder_areas(self, counts: Histogram, level: Level) -> Histogram:
        return self._spine.to_measured(counts, level)

    def _build_frame(self, source: Measurements, depth: int, first: int, last: int) -> pl.DataFrame:
        layout, rows = self.layouts[depth].slice_areas(first, last), source.slice_areas(depth, first, last)()
        blocks = np.split(rows, layout.column_offsets[1:-1], axis=1)
        values = pl.concat([pl.Series(np.ascontiguousarray(block)).cast(_VALUES_TYPE) for block in blocks])
        areas, queries = np.nonzero(layout.is_measured)
        return (
            self._budgets[depth]
            .describe_rows(self._levels[depth], first, last)
            .with_columns(values=values.gather(queries * len(rows) + areas))
        )


def _read_rows(path: Path | None, first_row: int, metadata: pl.DataFrame, layout: Layout) -> Ints:
    """Return the measurements, [area, column], after checking that the rows from `first_row` match `metadata`."""
    measurements = np.zeros((len(layout.profile), layout.width), np.int32)
    if path is None or not len(metadata):
        return measurements
    rows = scan_partitions(path).slice(first_row, len(metadata)).collect()
    is_measured, query_sizes = layout.is_measured, np.diff(layout.column_offsets)
    if (
        rows.schema != {**metadata.schema, "values": _VALUES_TYPE}
        or not rows.drop("values").equals(metadata)
        or not np.array_equal(rows["values"].list.len().to_numpy(), query_sizes[np.nonzero(is_measured)[1]])
        or (values := rows["values"].explode()).has_nulls()
    ):
        cause = "does not have the areas, queries and variances of the budget"
        raise VerificationError(f"measurements/{path.name} {cause}")
    if is_measured[areas := is_measured.any(axis=1)].all():
        measurements[areas] = values.to_numpy().reshape(-1, layout.width)
    else:
        measurements[np.repeat(is_measured, query_sizes, axis=1)] = values.to_numpy()
    return measurements
