"""The nulls of the release: the union of the patterns of all shards."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from geography import Histogram, Level
from geography.arrays import Ints, group_equal_keys
from pipeline.methods.suppress.costs import find_area_totals
from pipeline.methods.suppress.pattern import Pattern
from pipeline.methods.suppress.problem import Problem
from pipeline.model import NULL, Table
from pipeline.model.counts import Counts

_SENSITIVE, _EMPTY, _AREA_TOTAL, _ABOVE_ONE = 1, 2, 4, 8  # the flags of a null


class NullCells:
    """The null cells of each table and level, with flags for the notes. Several shards may add the same cell."""

    def __init__(self) -> None:
        self._batches: dict[tuple[Table, Level], list[tuple[Ints, Ints]]] = defaultdict(list)  # keys and flags
        self._fallback_count = 0

    def add_pattern(self, problem: Problem, pattern: Pattern) -> None:
        """Add the nulls of `pattern`, which solves `problem`."""
        system, counts, size = problem.system, problem.measures[0], problem.system.published_count
        flags = _SENSITIVE * problem.is_sensitive + _EMPTY * (counts.values == 0)
        flags += _ABOVE_ONE * (counts.is_sensitive & (counts.lower_targets > 1))
        flags = flags[:size] + _AREA_TOTAL * find_area_totals(system)
        for table in system.design.tables:
            # A histogram stores no 0, so it keeps only the nulls.
            histograms = system.iterate_table_levels((flags + 1) * pattern.suppressed, table)
            for level, nulls in zip(table.levels, histograms, strict=True):
                keys = nulls.areas * table.size + nulls.cells
                self._batches[table, level].append((keys, (nulls.counts - 1).astype(np.int8)))
        self._fallback_count += pattern.fallback_count

    def iterate_table_levels(self, values: Counts, table: Table) -> Iterator[Histogram]:
        """Yield the `values` of `table` at each of its levels, with `NULL` in the null cells."""
        for level, true_values in zip(table.levels, values.iterate_table_levels(table), strict=True):
            keys, _ = self._merge_batches(table, level)
            union, is_null = true_values.align_cells(
                Histogram.from_keys(keys, np.ones_like(keys), len(level), table.size)
            )
            union.counts[is_null > 0] = NULL
            yield union

    def describe_pattern(self, occupied_count: int) -> Iterator[str]:
        """Yield notes for the operator. `occupied_count` is the number of non-empty cells."""
        flags = np.concatenate([self._merge_batches(*key)[1] for key in self._batches])

        def count_nulls(required: int, excluded: int = 0) -> int:
            return int(np.count_nonzero(flags & (required | excluded) == required))

        yield (
            f"of {occupied_count:,} non-empty cells, {count_nulls(_SENSITIVE):,} are sensitive and "
            f"{count_nulls(0, _SENSITIVE | _EMPTY):,} more are null"
        )
        if total_count := count_nulls(_AREA_TOTAL, _SENSITIVE):
            yield f"{total_count:,} of those further nulls are totals of areas"
        if empty_count := count_nulls(_EMPTY):
            yield f"{empty_count:,} empty cells are null, so that no area is shown to be all in one category"
        if floor_count := count_nulls(_ABOVE_ONE):
            cause = "are sums of several non-empty cells"
            yield f"{floor_count:,} sensitive counts {cause}, and so may be seen to exceed 1"
        if self._fallback_count:
            yield f"the search found no witness for {self._fallback_count:,} cells, so all totals above them are null"

    def _merge_batches(self, table: Table, level: Level) -> tuple[Ints, Ints]:
        """Return the distinct keys, `area * table.size + cell`, in ascending order, and their flags."""
        batches = self._batches[table, level]
        if len(batches) > 1:
            keys, flags = map(np.concatenate, zip(*batches, strict=True))
            order, starts = group_equal_keys(keys)
            batches[:] = [(keys[order[starts]], np.bitwise_or.reduceat(flags[order], starts))]
        return batches[0]
