"""The error of each table in each area."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import polars as pl

from geography import Level
from geography.arrays import Ints, compile_scalar_kernel
from pipeline.metrics.alignment import AlignedCounts, Entries
from pipeline.metrics.rows import compute_percent
from pipeline.model import NULL, Table

_SUM_COUNT = 8  # the rows that `_accumulate_errors` fills


class AreaCollector(Protocol):
    """Receives frames with one row for each area, in index order, as they are computed."""

    def add_table_rows(self, table: Table, rows: pl.DataFrame) -> None:
        """Receive the result of `build_area_rows`, for all levels of `table`."""

    def add_indicator_rows(self, name: str, level: Level, rows: pl.DataFrame) -> None:
        """Receive the values of the rate `name`, or of the median age."""


def sum_area_errors(table: Table, counts: AlignedCounts, inner_cells: Ints) -> Ints:
    """Return the sums for `build_area_rows`, with shape [sum, area]. Only the total uses a margin.

    `inner_cells` maps each cell of `table` to the cell of its query, or to -1 if it is a margin.
    """
    sums = np.empty((len(counts.true), _SUM_COUNT), np.int64)
    for areas, entries in counts:
        _accumulate_errors(entries, inner_cells, table.size - 1 if table.margins else -1, sums[areas])
    return sums.T


def build_area_rows(table: Table, level_sums: Sequence[Ints]) -> pl.DataFrame:
    """Return a row for each area, from the result of `sum_area_errors` at each level."""
    sums = np.empty((_SUM_COUNT, sum(item.shape[1] for item in level_sums)), np.int64)
    np.concatenate(level_sums, axis=1, out=sums)
    true_totals, totals, total_null_count, absolute, largest, largest_cell, null_count, null_true = sums
    errors, is_unknown, is_all_null = totals - true_totals, total_null_count > 0, null_count == table.query.size
    nullable = {
        "published_total": (totals, is_unknown),
        "error": (errors, is_unknown),
        "percent_error": (compute_percent(errors, true_totals), is_unknown | (true_totals == 0)),
        "absolute_error": (absolute, is_all_null),
        "absolute_percent_error": (compute_percent(absolute, true_totals), is_all_null | (true_totals == 0)),
        "largest_error": (largest, is_all_null),
        "largest_error_cell": (largest_cell, largest_cell < 0),
    }
    columns = {
        name: pl.Series(values).scatter(np.flatnonzero(is_null), None) if is_null.any() else values
        for name, (values, is_null) in nullable.items()
    }
    return pl.DataFrame({"true_total": true_totals, **columns, "suppressed": null_count, "suppressed_true": null_true})


@compile_scalar_kernel
def _accumulate_errors(entries: Entries, inner_cells: Ints, total_cell: int, sums: Ints) -> None:
    """Fill `sums`, which has shape [area, sum]. With a `total_cell` of -1, the total is the sum of all cells."""
    starts, cells, true, published = entries
    for area in range(len(starts) - 1):
        true_total, total, total_null_count = 0, 0, 0
        absolute, largest, largest_cell, null_count, null_true = 0, 0, -1, 0, 0
        for entry in range(starts[area], starts[area + 1]):
            cell, is_null = cells[entry], published[entry] == NULL
            if total_cell < 0 or cell == total_cell:
                true_total += true[entry]
                total += 0 if is_null else published[entry]
                total_null_count += is_null
            if inner_cells[cell] < 0:
                continue
            if is_null:
                null_count, null_true = null_count + 1, null_true + true[entry]
                continue
            error = published[entry] - true[entry]
            absolute += abs(error)
            if abs(error) > abs(largest):
                largest, largest_cell = error, inner_cells[cell]
        sums[area, 0], sums[area, 1], sums[area, 2], sums[area, 3] = true_total, total, total_null_count, absolute
        sums[area, 4], sums[area, 5], sums[area, 6], sums[area, 7] = largest, largest_cell, null_count, null_true
