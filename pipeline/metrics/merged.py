"""Estimates the original cells from merged tables, so that they can be scored like those of any other method.

The estimate uses only what is published. Each merged count is spread over its areas and cells by iterative
proportional fitting to the estimate of the level above, and rounded by the largest remainder. With ranges, each cell
gets its lower bound first, and only the rest is spread.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, lru_cache

import numpy as np
import polars as pl
lazy from scipy import sparse

from geography import Histogram, Level
from geography.arrays import Floats, Ints, apportion_totals, compact_labels, iterate_slices
from pipeline.metrics.rows import build_rows, compute_percent
from pipeline.model import NULL, Design, Table
from pipeline.model.merged import MergedTable, convert_to_histogram, convert_to_matrix, mask_possible_cells
from pipeline.release.published import PublishedTables

_FITTING_SWEEPS = 5
_MIN_WEIGHT = 0.01  # of an area whose size hint is 0, which may still be inhabited
_MIN_FITTED_COUNT = 0.1  # smaller ones are dropped from the next level's prior, so that its size follows the persons
_MIN_PRIOR = 1e-9
_CHUNK_CELLS = 1 << 22
MERGED_TEXT = (
    "Coarsening perturbs no count. The errors are those of a reader who estimates the original areas and categories "
    "by spreading each merged count in proportion to the level above, beyond the lower bounds of any ranges."
)


def replace_with_estimates(published: PublishedTables, tables: Mapping[Table, MergedTable]) -> PublishedTables:
    """Return `published` with the estimates from `tables` as its cells."""
    design = published.design
    estimate_source = cache(lambda table: _estimate_table(design, tables[table]))

    def get_cells(table: Table) -> dict[Level, Histogram]:
        sources = (other for other in tables if set(table.levels) <= set(other.levels))
        finer = (other for other in sources if _can_estimate_from(table, other))
        source = max(finer, key=lambda other: other.query.size)
        estimates, new_cell = estimate_source(source), table.query.map_cells_from(source.query)
        inner = {level: estimates[level].project_cells(new_cell, table.query.size) for level in table.levels}
        return {level: table.add_margins(counts) for level, counts in inner.items()}

    return replace(published, cells=lru_cache(2)(get_cells), merged=tables)


def score_detail(tables: Mapping[Table, MergedTable]) -> Iterator[pl.DataFrame]:
    """Yield, for each table and level, how much of the original detail is published."""
    for table, merged in tables.items():
        is_single_cell = np.diff(merged.incidence.indptr) == 1
        for level in table.levels:
            rows, area_counts = merged.select_slice(level), np.bincount(merged.units[level], minlength=len(level))
            is_known = rows.counts != NULL
            is_unmerged = is_known & is_single_cell[rows.cells] & (area_counts[rows.areas] == 1)
            metrics = {
                "units": np.count_nonzero(area_counts),
                "nonempty_cells": is_known.sum(),
                "unmerged_cells": is_unmerged.sum(),
                "unmerged_percent": compute_percent(rows.counts[is_unmerged].sum(), rows.counts[is_known].sum()),
            }
            if merged.ranges:
                lower, upper = map(table.drop_margins, merged.ranges[level])
                widths = (upper.counts - lower.expand_counts(upper))[upper.counts != NULL]
                metrics["mean_range_width"] = widths.sum() / max(len(widths), 1)
            yield build_rows(metrics, level=level.name, table=table.name)


def _can_estimate_from(table: Table, source: Table) -> bool:
    """Whether `source` refines `table` and has the same filter, so that it has the same nulls."""
    return source.query.is_refinement_of(table.query) and not table.query.is_within(source.query)


def _estimate_table(design: Design, merged: MergedTable) -> dict[Level, Histogram]:
    """Return the estimated cells of the query at each level."""
    hierarchy, hint, size = design.hierarchy, design.sections.geography.size_hint, merged.table.query.size
    is_possible = mask_possible_cells(design, merged.table.query)
    fitted: dict[Level, sparse.csr_array] = {}
    result = {}
    for level in merged.table.levels:
        weights = level.sum_leaves(design.unit_counts[hint]) if hint and not level.base else np.diff(level.starts)
        weights = np.maximum(weights, _MIN_WEIGHT)
        finest = max((other for other in fitted if other in hierarchy.spine), key=len, default=None)
        containing = {other: nested for other in fitted if (nested := hierarchy.find_containing_level(level, other))}
        targets, lower = None, sparse.csr_array((len(level), size), dtype=np.int64)
        if merged.ranges:
            lower = convert_to_matrix(merged.table.drop_margins(merged.ranges[level].lower))
        if finest and (nested := hierarchy.nest_level(finest, level)):
            members = np.ones(len(nested.leaves)), nested.leaves, nested.starts
            prior = sparse.csr_array(members, (len(level), len(finest))) @ fitted[finest]
            prior = (prior - lower).maximum(0)
        elif containing:
            parent = max(containing, key=len)
            parents = containing[parent].map_leaves_to_areas()
            children = sparse.csr_array(
                (np.ones(len(level)), (parents, np.arange(len(level)))), (len(parent), len(level))
            )
            parent_cells = (fitted[parent] - children @ lower).maximum(0)
            prior = parent_cells[parents] * (weights / np.bincount(parents, weights)[parents])[:, None]
            targets = (parents, parent_cells) if len(level.leaves) == level.leaf_count else None
        else:
            prior = sparse.csr_array(weights[:, None]) @ sparse.csr_array(is_possible[None] / (weights.sum() * size))
        fitted[level], result[level] = _fit_level(merged, level, prior.tocsr(), targets)
        if merged.ranges:
            fitted[level] += lower
            result[level] = convert_to_histogram(convert_to_matrix(result[level]) + lower)
    return result


def _fit_level(
    merged: MergedTable, level: Level, prior: sparse.csr_array, targets: tuple[Ints, sparse.csr_array] | None
) -> tuple[sparse.csr_array, Histogram]:
    """Scale `prior` [area, cell] to the rows at `level`, less the lower bounds of any ranges.

    `targets` are each area's parent, and the parents' cells.

    Returns:
        The fitted values without the negligible ones, and their rounding.
    """
    rows, size = merged.select_slice(level), merged.table.query.size
    if merged.ranges:
        sums = merged.sum_by_row(level, rows, merged.table.drop_margins(merged.ranges[level].lower))
        rows = rows.with_counts(np.where(rows.counts == NULL, NULL, rows.counts - sums))
    if not len(rows.counts):
        return sparse.csr_array(prior.shape), Histogram.from_keys(rows.counts, rows.counts, len(level), size)
    first_cells = merged.incidence.indices[merged.incidence.indptr[rows.cells]]  # so that no row has an empty prior
    prior = prior + sparse.csr_array((np.full(len(rows.counts), _MIN_PRIOR), (rows.areas, first_cells)), prior.shape)
    row_indices = _find_rows(merged, level, rows, prior)
    is_used, entries = row_indices >= 0, prior.tocoo()
    areas, cells, values, row_indices = (array[is_used] for array in (*entries.coords, entries.data, row_indices))
    del entries

    def scale_to_rows(values: Floats) -> Floats:
        factors = rows.counts / np.bincount(row_indices, values)
        return np.multiply(values, np.where(rows.counts == NULL, 1, factors)[row_indices], dtype=float)

    if targets:
        parents, parent_cells = targets
        columns, _ = compact_labels(parents[areas] * size + cells)
        column_targets = parent_cells[parents[areas], cells] + _MIN_PRIOR
        for _ in range(_FITTING_SWEEPS):
            values = scale_to_rows(values)
            values *= column_targets / np.bincount(columns, values)[columns]
    values = scale_to_rows(values)
    rounded = apportion_totals(values, row_indices, np.rint(np.bincount(row_indices, values)).astype(np.int64))
    is_kept = (values >= _MIN_FITTED_COUNT) | (rounded > 0)
    areas, cells = areas[is_kept].astype(np.int64), cells[is_kept]
    fitted = sparse.csr_array((values[is_kept], (areas, cells)), prior.shape)
    return fitted, Histogram.from_keys(areas * size + cells, rounded[is_kept], len(level), size)


def _find_rows(merged: MergedTable, level: Level, rows: Histogram, entries: sparse.csr_array) -> Ints:
    """Return the index in `rows` of the row that contains each of `entries` [area, cell], or -1."""
    row_numbers = convert_to_matrix(replace(rows, counts=np.arange(len(rows.counts)) + 1))
    chunks = []
    for areas in iterate_slices(len(level), max(1, _CHUNK_CELLS // merged.table.query.size)):
        by_cell = (row_numbers[merged.units[level][areas]] @ merged.incidence).toarray()
        chunks.append(by_cell[entries[areas].tocoo().coords] - 1)
    return np.concatenate(chunks)
