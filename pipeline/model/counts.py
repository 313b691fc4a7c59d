"""Aggregates records by area and cell. Only the finest queries scan the records; coarser ones are projections."""

from collections.abc import Iterator, Sequence
from itertools import starmap

import numpy as np

from geography import Histogram, Level
from geography.arrays import Ints, iterate_slices, split_batches
from pipeline.model.design import Design
from pipeline.model.queries import Query
from pipeline.model.records import Records
from pipeline.model.table import Table

_CHUNK_ROWS = 1 << 16  # records whose working arrays stay in the processor's cache


class Counts:
    """Precomputed histograms by leaf, which answer any query that one of them refines."""

    def __init__(self, histograms: Sequence[tuple[Query, Histogram]] = ()) -> None:
        self._cache = [(query, "", histogram) for query, histogram in histograms]

    def get_leaf_counts(self, query: Query, base: str = "") -> Histogram:
        """Return the histogram of `query` by the spine's leaves, or by the areas of the second geography `base`."""
        for finer, cached_base, histogram in self._cache:
            if cached_base == base and finer is query:
                return histogram
            if cached_base == base and finer.is_refinement_of(query):
                return histogram.project_cells(query.map_cells_from(finer), query.size)
        self._cache.append(self._aggregate_records(query, base))
        return self.get_leaf_counts(query, base)

    def get_level_counts(self, query: Query, level: Level) -> Histogram:
        """Return the histogram of `query` by the areas of `level`."""
        return _aggregate_leaves(self.get_leaf_counts(query, level.base), level)

    def iterate_table_levels(self, table: Table) -> Iterator[Histogram]:
        """Yield the cells of `table`, margins included, at each of its levels."""
        leaves = {base: self.get_leaf_counts(table.query, base) for base in {level.base for level in table.levels}}
        sums: dict[Level, Histogram] = {}
        for level in sorted(table.levels, key=len, reverse=True):
            for finer in reversed(sums):  # the coarsest has the fewest counts to sum
                if (starts := level.find_member_starts(finer)) is not None:
                    sums[level] = sums[finer].merge_areas(starts)
                    break
            else:
                sums[level] = _aggregate_leaves(leaves[level.base], level)
        return (table.add_margins(sums.pop(level)) for level in table.levels)

    def _aggregate_records(self, query: Query, base: str) -> tuple[Query, str, Histogram]:
        raise KeyError(query.name)


class Aggregator(Counts):
    """Sums `amounts`, one per record and by default its person count, on demand and with a cache."""

    def __init__(self, design: Design, records: Records, amounts: Ints | None = None) -> None:
        super().__init__()
        self._design, self._records = design, records
        self._amounts = records.counts if amounts is None else amounts

    def _aggregate_records(self, query: Query, base: str) -> tuple[Query, str, Histogram]:
        tables = (table for table in self._design.tables if not base or any(item.base == base for item in table.levels))
        refinements = (table.query for table in tables if table.query.is_refinement_of(query))
        finest = max([query, *refinements], key=lambda query: query.size)
        leaf_count = self._design.hierarchy[base or self._design.hierarchy.finest.name].leaf_count
        histogram = self._sum_records(finest, base, leaf_count)
        self._records.evict_mapped_pages()
        return finest, base, histogram

    def _sum_records(self, query: Query, base: str, leaf_count: int) -> Histogram:
        leaves = self._records.get_leaves(base)
        chunks = (self._compute_keys(query, base, rows) for rows in iterate_slices(len(leaves), _CHUNK_ROWS))
        is_sorted = not (leaves[1:] < leaves[:-1]).any()
        if not is_sorted and leaf_count * query.size <= 2 * len(leaves):
            sums = np.zeros(leaf_count * query.size, np.int64)
            for keys, amounts in chunks:
                np.add.at(sums, keys, amounts.astype(np.int64))
            return Histogram.from_dense(sums.reshape(leaf_count, -1))
        if not is_sorted:
            keys, amounts = map(np.concatenate, zip(*chunks, strict=True))
            return Histogram.from_keys(keys, amounts, leaf_count, query.size)
        starts = np.searchsorted(leaves, np.arange(leaf_count + 1, dtype=np.promote_types(leaves.dtype, np.int32)))

        def sum_leaf_range(first: int, last: int) -> Histogram:
            rows = slice(starts[first], starts[last])
            if query.size <= _CHUNK_ROWS:  # one area's sums stay in the cache, so they are faster than a sort
                cells = query.get_cells([category[rows] for category in self._records.categories], len(leaves[rows]))
                offsets = starts[first : last + 1] - rows.start
                return Histogram.from_entries(offsets, cells, self._amounts[rows], query.size)
            keys, amounts = self._compute_keys(query, base, rows)
            return Histogram.from_keys(keys - first * query.size, amounts, last - first, query.size)

        ranges = split_batches(starts, _CHUNK_ROWS)
        return Histogram.from_chunk_stream(starmap(sum_leaf_range, ranges), len(leaves), query.size)

    def _compute_keys(self, query: Query, base: str, rows: slice) -> tuple[Ints, Ints]:
        leaves, amounts = self._records.get_leaves(base)[rows], self._amounts[rows]
        cells = query.get_cells([category[rows] for category in self._records.categories], len(leaves))
        keys = cells + leaves * np.int64(query.size)
        return (keys, amounts) if cells.min(initial=0) >= 0 else (keys[cells >= 0], amounts[cells >= 0])


def _aggregate_leaves(leaves: Histogram, level: Level) -> Histogram:
    """Like `Histogram.aggregate_leaves`, but return `leaves` itself where the result would be a copy."""
    return leaves if level.is_leaf_level and leaves.counts.all() else leaves.aggregate_leaves(level)


def create_aggregators(design: Design, records: Records, weighted: bool = False) -> dict[str, Aggregator]:
    """Return an aggregator of the true counts, or of the weights if `weighted`, for each counted universe."""
    get_amounts = records.get_weights if weighted else records.get_unit_counts
    return {universe: Aggregator(design, records, get_amounts(universe)) for universe in design.counted_universes}
