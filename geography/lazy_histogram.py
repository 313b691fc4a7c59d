"""Sparse counts that are computed for one range of areas at a time, so that no intermediate result is held whole."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from geography.arrays import Ints, split_batches
from geography.hierarchy import Level
from geography.histogram import Histogram

_CHUNK_ENTRIES = 1 << 18

type TaskRunner = Callable[[Iterable[Callable[[], Any]]], Iterator[Any]]  # yields the tasks' results in order


def _run_serially(tasks: Iterable[Callable[[], Any]]) -> Iterator[Any]:
    return (task() for task in tasks)


@dataclass(frozen=True, eq=False)
class LazyHistogram:
    """A matrix [area, cell] with `width` columns. It has the operations of `Histogram` under the same names.

    Attributes:
        slice_areas: Computes the areas in `range(first, last)`.
        source_starts: The offsets, by area, of the stored counts that `slice_areas` reads. They size the chunks.
        run_tasks: Evaluates chunks, possibly in threads. Derived histograms inherit it.
    """

    slice_areas: Callable[[int, int], Histogram]
    source_starts: Ints
    width: int
    run_tasks: TaskRunner = _run_serially

    def __len__(self) -> int:
        return len(self.source_starts) - 1

    @classmethod
    def from_histogram(cls, histogram: Histogram) -> Self:
        """Wrap `histogram`, without copying it."""
        return cls(histogram.slice_areas, histogram.starts, histogram.width)

    @classmethod
    def from_arrays(cls, starts: Ints, cells: Ints, counts: Ints, width: int) -> Self:
        """Wrap the arrays of a `Histogram`, which may have narrower types than its own, and explicit zeros."""
        stored = Histogram(starts, cells, counts, width)

        def widen_areas(first: int, last: int) -> Histogram:
            narrow = stored.slice_areas(first, last)
            chunk = Histogram(narrow.starts, narrow.cells.astype(np.int32), narrow.counts.astype(np.int64), width)
            return chunk if narrow.counts.all() else chunk.with_counts(chunk.counts)

        return cls(widen_areas, starts, width)

    def map_chunks[Result](self, function: Callable[[int, Histogram], Result]) -> Iterator[Result]:
        """Yield `function(first_area, chunk)` for consecutive ranges of areas that cover this histogram."""

        def evaluate_chunk(first: int, last: int) -> Result:
            return function(first, self.slice_areas(first, last))

        ranges = list(split_batches(self.source_starts, max(_CHUNK_ENTRIES, self.width)))
        run_tasks = self.run_tasks if len(ranges) > 1 else _run_serially
        return run_tasks(partial(evaluate_chunk, first, last) for first, last in ranges)

    def to_histogram(self) -> Histogram:
        """Compute all areas at once."""
        return self.slice_areas(0, len(self))

    def project_cells(self, new_cell: Ints, width: int) -> LazyHistogram:
        """Sum each cell into `new_cell[cell]`, as `Histogram.project_cells` does."""

        def project_areas(first: int, last: int) -> Histogram:
            return self.slice_areas(first, last).project_cells(new_cell, width)

        return replace(self, slice_areas=project_areas, width=width)

    def subtract_counts(self, other: LazyHistogram) -> LazyHistogram:
        """Return the difference `self - other`, cell by cell."""

        def subtract_areas(first: int, last: int) -> Histogram:
            return self.slice_areas(first, last).subtract_counts(other.slice_areas(first, last))

        return replace(self, slice_areas=subtract_areas, source_starts=self.source_starts + other.source_starts)

    def aggregate_leaves(self, level: Level) -> LazyHistogram:
        """Sum the areas of this histogram, which are leaves, into the areas of `level`. The sums are stored."""
        area_of_leaf = level.map_leaves_to_areas()

        def sum_chunk(first: int, chunk: Histogram) -> tuple[Ints, Histogram]:
            return _sum_by_label(chunk, area_of_leaf[first : first + len(chunk)])

        labels, partial_sums = zip(*self.map_chunks(sum_chunk), strict=True) if len(self) else ((), ())
        zeros = Histogram(np.zeros(len(level) + 1, np.int64), np.zeros(0, np.int32), np.zeros(0, np.int64), self.width)
        stacked = Histogram.from_chunks([zeros, *partial_sums])  # with `zeros`, every area has a label
        del partial_sums
        _, sums = _sum_by_label(stacked, np.concatenate([np.arange(len(level)), *labels]))
        return replace(LazyHistogram.from_histogram(sums), run_tasks=self.run_tasks)


def _sum_by_label(histogram: Histogram, labels: Ints) -> tuple[Ints, Histogram]:
    """Return the distinct `labels` but -1, ascending, and the sum of the areas with each."""
    members = np.argsort(labels, kind="stable")[np.count_nonzero(labels < 0) :]
    distinct, starts = np.unique(labels[members], return_index=True)
    return distinct, histogram.sum_groups(members, np.append(starts, len(members)))
