"""Takes the noisy measurements: each is a true count plus one draw from the mechanism that `budget` created for it.

Estimation reads only these measurements, never the confidential counts or the key.

Noise is never stored. A draw's random bits are determined by the key and by its public level, query, area and cell, so
measuring a cell again returns the same value and discloses nothing more. For the same reason a cell that is never
requested need not be drawn: the result is that of drawing every cell, and discarding that one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import override

import numpy as np

from geography import Hierarchy, Histogram
from geography.arrays import Bools, Floats, Ints, compile_kernel, narrow_integers
from geography.lazy_histogram import LazyHistogram
from pipeline.methods.topdown.budget import Budget, LevelBudget
from pipeline.model.cell_maps import CellMap, decode_cells, map_categories
from pipeline.model.measurements import CellReader, CellRequest, CellSelection, OnDemandMeasurements
from pipeline.privacy.keys import Key, Stream

_MAX_STORED_CELLS = 200_000_000  # areas times cells
# Drawing every cell of a query is faster if it has fewer cells than this, or if more than this share is needed.
_MIN_SELECTED_CELLS, _MAX_SELECTED_SHARE = 100, 0.25


class NoisyMeasurements(OnDemandMeasurements):
    """The noisy measurements of one universe, drawn when they are read.

    An instance holds true counts and keys, and so does each callable that it returns for a worker. Only the arrays
    that those callables return are protected.

    Args:
        counts: The true counts, by leaf of `hierarchy` and detailed cell.
        key: The key from which each level's and query's random stream is derived.
        hierarchy: The geography whose spine is measured.
        budget: The mechanisms of each level of that spine.
    """

    def __init__(self, counts: Histogram, key: Key, hierarchy: Hierarchy, budget: Budget) -> None:
        self._spine = hierarchy.spine
        # The leaves are kept for the whole run, and their counts fit in a fraction of 64 bits.
        narrow_counts = narrow_integers(counts.counts)
        self._leaf_counts = LazyHistogram.from_arrays(counts.starts, counts.cells, narrow_counts, counts.width)
        # The counts of a larger level are summed for one range of areas at a time, which saves their memory.
        self._stored_counts: dict[int, Histogram | LazyHistogram] = {
            depth: counts.aggregate_leaves(level)
            for depth, level in enumerate(hierarchy.spine[:-1])
            if len(level) * counts.width <= _MAX_STORED_CELLS
        }
        self._stored_counts[len(hierarchy.spine) - 1] = self._leaf_counts
        self._latest: dict[int, _AreaRange] = {}  # by depth, so that all readers of one task share their counts
        self._streams = [
            [Stream(level_key.derive_subkey("query", *query.identity)) for query in level.queries]
            for level_key, level in zip(
                (key.derive_subkey("level", level.name) for level in hierarchy.spine), budget.levels, strict=True
            )
        ]
        self._cell_maps = [list(map(CellMap.from_query, level.queries)) for level in budget.levels]
        self._level_budgets = budget.levels

    @override
    def slice_areas(self, depth: int, first: int, last: int) -> Callable[[], Ints]:
        return self._select_areas(depth, first, last).measure_whole_queries

    @override
    def select_cells(self, depth: int, first: int, last: int, selection: CellSelection) -> Callable[[], Ints]:
        return partial(self._select_areas(depth, first, last).measure_whole_queries, selection)

    @override
    def select_queries(self, depth: int, first: int, last: int, mask: Bools) -> Callable[[], Ints]:
        return partial(self._select_areas(depth, first, last).measure_whole_queries, query_mask=mask)

    @override
    def open_cells(self, depth: int, first: int, last: int) -> CellReader:
        return self._select_areas(depth, first, last).measure_cells

    def _select_areas(self, depth: int, first: int, last: int) -> _AreaRange:
        latest = self._latest.get(depth)
        if latest is None or (latest.first_area, len(latest.true_counts)) != (first, last - first):
            self._latest[depth] = self._create_area_range(depth, first, last)
        return self._latest[depth]

    def _create_area_range(self, depth: int, first: int, last: int) -> _AreaRange:
        budget = self._level_budgets[depth]
        budget = replace(budget, layout=budget.layout.slice_areas(first, last))
        if depth in self._stored_counts:
            counts = self._stored_counts[depth].slice_areas(first, last)
        else:
            starts = self._spine[depth].starts[first : last + 1]
            counts = self._leaf_counts.slice_areas(starts[0], starts[-1]).merge_areas(starts - starts[0])
        return _AreaRange(counts, budget, self._streams[depth], self._cell_maps[depth], first)


@dataclass(frozen=True, eq=False)
class _AreaRange:
    """Consecutive areas of one level from `first_area`, with their `true_counts` and each query's random stream."""

    true_counts: Histogram
    budget: LevelBudget
    streams: Sequence[Stream]
    cell_maps: Sequence[CellMap]
    first_area: int

    def measure_whole_queries(self, selection: CellSelection | None = None, query_mask: Bools | None = None) -> Ints:
        """Return the measurements, [area, column]; 0 where none is taken, or outside `selection` or `query_mask`."""
        layout, counts = self.budget.layout, self.true_counts
        output = np.zeros((len(counts), layout.width), np.int32)
        areas_by_profile = [np.flatnonzero(layout.profile == profile) for profile in range(len(layout.variances))]
        categories, positions = self._decode_entries(counts.cells)
        selected = self._decode_entries(selection.cells) if selection else None
        is_read = (np.diff(layout.column_offsets) > 0) & (True if query_mask is None else query_mask)
        for index in np.flatnonzero(is_read).tolist():
            # Profiles share the stream, but have disjoint areas, and so use disjoint rows of it.
            stream, cell_map = self.streams[index], self.cell_maps[index]
            columns, has_noise = range(*layout.column_offsets[index : index + 2]), np.zeros(len(counts), bool)
            drawn = np.ones((1, len(columns)), bool), np.zeros(len(counts), np.int64)
            if selection and selected and len(columns) >= _MIN_SELECTED_CELLS:
                query_cells = map_categories(selected[0], cell_map.terms)[selected[1]]
                is_needed, sizes = _mark_cells(selection.starts, query_cells, len(columns))
                if sizes[selection.group_of_area].sum() < _MAX_SELECTED_SHARE * len(counts) * len(columns):
                    drawn = is_needed, selection.group_of_area
            for mechanisms, areas in zip(self.budget.mechanisms, areas_by_profile, strict=True):
                if not (mechanism := mechanisms[index]) or not len(areas):
                    continue
                if drawn[0].all():
                    mechanism.write_noise(output, stream, first_row=self.first_area, rows=areas, columns=columns)
                else:
                    draw_indices, targets = _list_draws(drawn, areas, self.first_area, columns.start, layout.width)
                    output.put(targets, mechanism.draw_noise(stream, draw_indices))
                has_noise[areas] = True
            query_cells = map_categories(categories, cell_map.terms)
            sparse = counts.starts, positions, counts.counts
            _add_true_counts(sparse, query_cells, has_noise, drawn, columns.start, output)
        return output

    def measure_cells(self, request: CellRequest) -> Floats:
        """Return the measurements of `request`, [area, cell]; NaN in an area that does not measure its query."""
        layout, areas = self.budget.layout, slice(request.first - self.first_area, request.last - self.first_area)
        (index,) = np.flatnonzero(layout.query_indices == request.query).tolist()
        stream, cell_map = self.streams[index], self.cell_maps[index]
        cells, profiles = request.cells, layout.profile[areas]
        # A cell outside the query would take the draw of a cell of another area.
        if not 0 <= areas.start < areas.stop <= len(self.true_counts) or cells[0] < 0 or cells[-1] >= cell_map.size:
            raise IndexError(f"areas {request.first} to {request.last} or their cells are outside the measurements")
        if (cells[1:] <= cells[:-1]).any():
            raise ValueError("the requested cells must be in ascending order")
        counts = self.true_counts.slice_areas(areas.start, areas.stop)
        query_cells = map_categories(self._decode_cells(counts.cells), cell_map.terms)
        true_counts = _sum_requested_cells(counts.starts, query_cells, counts.counts, cells)
        output = np.full(true_counts.shape, np.nan)
        for profile, mechanisms in enumerate(self.budget.mechanisms):
            if (mechanism := mechanisms[index]) and len(rows := np.flatnonzero(profiles == profile)):
                draw_indices = (request.first + rows)[:, None] * cell_map.size + cells
                output[rows] = true_counts[rows] + mechanism.draw_noise(stream, draw_indices)
        return output

    def _decode_entries(self, cells: Ints) -> tuple[Ints, Ints]:
        """Return categories, of all detailed cells or else of the fewer `cells`, and the column of each of `cells`."""
        if (width := self.true_counts.width) <= len(cells):
            return self._decode_cells(np.arange(width, dtype=np.int32)), cells
        return self._decode_cells(cells), np.arange(len(cells), dtype=np.int32)

    def _decode_cells(self, cells: Ints) -> Ints:
        return decode_cells(cells, np.array(self.budget.schema_shape, np.int64))


type _DrawnCells = tuple[Bools, Ints]  # a mask [group, cell of one query], and the group of each area


@compile_kernel
def _mark_cells(starts: Ints, query_cells: Ints, cell_count: int) -> tuple[Bools, Ints]:
    """Return a mask [group, cell] of the `query_cells` of the groups that begin at `starts`, and its row sums."""
    is_marked, sizes = np.zeros((len(starts) - 1, cell_count), np.bool_), np.zeros(len(starts) - 1, np.int64)
    for group in range(len(is_marked)):
        for entry in range(starts[group], starts[group + 1]):
            if query_cells[entry] >= 0:
                sizes[group] += not is_marked[group, query_cells[entry]]
                is_marked[group, query_cells[entry]] = True
    return is_marked, sizes


@compile_kernel
def _list_draws(drawn: _DrawnCells, areas: Ints, first_area: int, column: int, row_width: int) -> tuple[Ints, Ints]:
    """Return the draw index of each drawn cell of `areas`, and its flat index in rows of `row_width` from `column`."""
    is_drawn, group_of_area = drawn
    cells, sizes, count = np.empty(is_drawn.shape, np.int32), np.zeros(len(is_drawn), np.int64), 0
    for group in range(len(is_drawn)):
        for cell in range(is_drawn.shape[1]):
            if is_drawn[group, cell]:
                cells[group, sizes[group]] = cell
                sizes[group] += 1
    for area in areas:
        count += sizes[group_of_area[area]]
    draw_indices, targets, end = np.empty(count, np.int64), np.empty(count, np.int64), np.uint64(0)
    for area in areas:
        group = group_of_area[area]
        for position in range(sizes[group]):
            draw_indices[end] = (first_area + area) * is_drawn.shape[1] + cells[group, position]
            targets[end] = area * row_width + column + cells[group, position]
            end += np.uint64(1)
    return draw_indices, targets


@compile_kernel
def _add_true_counts(
    sparse: tuple[Ints, Ints, Ints], query_cells: Ints, has_noise: Bools, drawn: _DrawnCells, column: int, output: Ints
) -> None:
    """Add `sparse` counts to `output`, only in the `drawn` cells of areas with `has_noise`, so that none is exact."""
    (starts, positions, counts), (is_drawn, group_of_area) = sparse, drawn
    for area in range(len(output)):
        if has_noise[area]:
            for entry in range(starts[area], starts[area + 1]):
                query_cell = query_cells[np.uint32(positions[entry])]
                if query_cell >= 0 and is_drawn[group_of_area[area], query_cell]:
                    output[area, np.uint64(column + query_cell)] += counts[entry]


@compile_kernel
def _sum_requested_cells(starts: Ints, query_cells: Ints, counts: Ints, requested: Ints) -> Ints:
    """Return the sums of `counts`, [area, position], whose `query_cells` are among the ascending `requested` ones."""
    sums = np.zeros((len(starts) - 1, len(requested)), np.int64)
    positions = np.searchsorted(requested, query_cells)
    for area in range(len(sums)):
        for entry in range(starts[area], starts[area + 1]):
            if positions[entry] < len(requested) and requested[positions[entry]] == query_cells[entry]:
                sums[area, positions[entry]] += counts[entry]
    return sums
