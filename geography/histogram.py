"""Sparse counts by area and cell."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from geography.arrays import Ints, compile_kernel, compute_offsets, group_equal_keys
from geography.hierarchy import Level

type _Arrays = tuple[Ints, Ints, Ints]  # the `starts`, `cells` and `counts` of a histogram, for compiled code


@dataclass(frozen=True, eq=False)
class Histogram:
    """A matrix [area, cell] with `width` columns, in compressed sparse row format.

    Area `a` has the counts `counts[starts[a]:starts[a + 1]]` in the same slice of `cells`, which is ascending.
    """

    starts: Ints
    cells: Ints
    counts: Ints
    width: int

    def __len__(self) -> int:
        return len(self.starts) - 1

    @classmethod
    def from_keys(cls, keys: Ints, counts: Ints, area_count: int, width: int) -> Self:
        """Build from `keys` of the form `area * width + cell`, in any order. Counts with equal keys are summed."""
        counts = counts.astype(np.int64, copy=False)
        if not (keys[1:] > keys[:-1]).all():
            order, first = group_equal_keys(keys)
            keys, counts = keys[order[first]], np.add.reduceat(counts[order], first)
        if not counts.all():
            keys, counts = keys[counts != 0], counts[counts != 0]
        starts = np.searchsorted(keys, np.arange(area_count + 1) * width)
        return cls(starts, (keys % width).astype(np.int32), counts, width)

    @classmethod
    def from_entries(cls, starts: Ints, cells: Ints, counts: Ints, width: int) -> Histogram:
        """Build from entries that are grouped by area. Their `cells` may repeat, in any order; -1 drops an entry."""
        entries = cls(starts, cells.astype(np.int32, copy=False), counts.astype(np.int64, copy=False), width)
        return entries.merge_areas(np.arange(len(starts)))

    @classmethod
    def from_dense(cls, counts: Ints) -> Self:
        """Build from an array [area, cell]."""
        indices, width = np.flatnonzero(counts != 0), counts.shape[1]  # a flat mask is scanned fastest
        starts = np.searchsorted(indices, (offsets := np.arange(len(counts) + 1) * width))
        cells = indices - offsets[:-1].repeat(np.diff(starts))
        return cls(starts, cells.astype(np.int32), counts.take(indices).astype(np.int64, copy=False), width)

    @classmethod
    def from_chunks(cls, chunks: Sequence[Histogram]) -> Self:
        """Concatenate the areas of `chunks`, which have equal widths."""
        return cls(
            compute_offsets(np.concatenate([np.diff(chunk.starts) for chunk in chunks])),
            np.concatenate([chunk.cells for chunk in chunks]),
            np.concatenate([chunk.counts for chunk in chunks]),
            chunks[0].width,
        )

    @classmethod
    def from_chunk_stream(cls, chunks: Iterable[Histogram], capacity: int, width: int) -> Self:
        """Like `from_chunks`, with one chunk in memory at a time. `capacity` bounds their total of stored counts."""
        cells, counts = np.empty(capacity, np.int32), np.empty(capacity, np.int64)  # unused pages stay unallocated
        lengths, end = [np.zeros(0, np.int64)], 0
        for chunk in chunks:
            span = slice(end, end := end + len(chunk.cells))
            cells[span], counts[span] = chunk.cells, chunk.counts
            lengths.append(np.diff(chunk.starts))
        return cls(compute_offsets(np.concatenate(lengths)), cells[:end], counts[:end], width)

    @property
    def areas(self) -> Ints:
        """The area index of each stored count."""
        return np.repeat(np.arange(len(self)), np.diff(self.starts))

    @property
    def _arrays(self) -> _Arrays:
        return self.starts, self.cells, self.counts

    def to_dense(self) -> Ints:
        """Return the counts as an array [area, cell]."""
        counts = np.zeros((len(self), self.width), np.int64)
        counts[self.areas, self.cells] = self.counts
        return counts

    def slice_areas(self, first: int, last: int) -> Histogram:
        """Return the areas in `range(first, last)`, without copying their counts."""
        span = slice(self.starts[first], self.starts[last])
        return Histogram(self.starts[first : last + 1] - span.start, self.cells[span], self.counts[span], self.width)

    def take_areas(self, areas: Ints) -> Histogram:
        """Return the areas with the indices `areas`, in that order and without zeros."""
        size = int((self.starts[1:][areas] - self.starts[areas]).sum())
        starts = np.zeros(len(areas) + 1, np.int64)
        result = Histogram(starts, np.empty(size, np.int32), np.empty(size, np.int64), self.width)
        _copy_areas(self._arrays, areas, result._arrays)
        return result.slice_areas(0, len(result))

    def sum_groups(self, members: Ints, starts: Ints) -> Histogram:
        """Sum the areas with the indices `members[starts[a]:starts[a + 1]]` into area `a` of the result."""
        return self._aggregate_entries(members, starts, np.zeros(0, np.int32), self.width)

    def aggregate_leaves(self, level: Level) -> Histogram:
        """Sum the areas of this histogram, which are leaves, into the areas of `level`."""
        return self.sum_groups(level.leaves, level.starts)

    def merge_areas(self, starts: Ints) -> Histogram:
        """Sum consecutive areas: area `a` of the result is the sum of those in `range(starts[a], starts[a + 1])`."""
        return self.sum_groups(np.arange(starts[0], starts[-1]), starts - starts[0])

    def project_cells(self, new_cell: Ints, width: int) -> Histogram:
        """Sum each cell into `new_cell[cell]`, or drop it for -1. If `new_cell` is 2-D, do so for each of its rows."""
        return self._aggregate_entries(np.arange(len(self)), np.arange(len(self) + 1), new_cell, width)

    def expand_counts(self, other: Histogram) -> Ints:
        """Return the counts aligned with `other.cells`, which must include every cell stored in this histogram."""
        if len(self.cells) == len(other.cells):
            return self.counts
        counts = np.zeros(len(other.cells), np.int64)
        counts[np.searchsorted(*(item.areas * self.width + item.cells for item in (other, self)))] = self.counts
        return counts

    def align_cells(self, other: Histogram) -> tuple[Histogram, Ints]:
        """Return this histogram, with explicit zeros, and the counts of `other`, over the union of their cells."""
        size = len(self.cells) + len(other.cells)
        union = Histogram(np.zeros_like(self.starts), np.empty(size, np.int32), np.zeros(size, np.int64), self.width)
        other_counts = np.zeros(size, np.int64)
        _merge_cells(self._arrays, other._arrays, union._arrays, other_counts)
        return union.slice_areas(0, len(union)), other_counts[: union.starts[-1]]

    def compute_totals(self) -> Ints:
        """Return the sum of each area's counts."""
        return np.diff(compute_offsets(self.counts)[self.starts])

    def compute_maxima(self) -> Ints:
        """Return each area's largest count, or 0 if none is positive."""
        maxima = np.zeros(len(self), np.int64)
        np.maximum.at(maxima, self.areas, self.counts)
        return maxima

    def compute_modes(self) -> Ints:
        """Return each area's first cell with its largest count, or -1 if no count is positive."""
        areas, modes = self.areas, np.full(len(self), -1)
        entries = np.flatnonzero((self.counts > 0) & (self.counts == self.compute_maxima()[areas]))[::-1]
        modes[areas[entries]] = self.cells[entries]
        return modes

    def look_up_counts(self, areas: Ints, cells: Ints) -> Ints:
        """Return the count of each pair of `areas` and `cells`; 0 where the cell is -1."""
        return _search_counts(self.starts, self.cells, self.counts, areas, cells.astype(np.int32, copy=False))

    def with_counts(self, counts: Ints) -> Histogram:
        """Return a histogram with `counts` in the stored cells of this one. Zeros are not stored."""
        is_nonzero = counts != 0
        starts = compute_offsets(is_nonzero)[self.starts]
        return Histogram(starts, self.cells[is_nonzero], counts[is_nonzero], self.width)

    def subtract_counts(self, other: Histogram) -> Histogram:
        """Return the difference `self - other`, cell by cell. Zeros are not stored."""
        if all(map(np.array_equal, self._arrays, other._arrays, strict=True)):
            return Histogram(np.zeros_like(self.starts), self.cells[:0], self.counts[:0], self.width)
        stacked = Histogram.from_chunks([self, Histogram(other.starts, other.cells, -other.counts, other.width)])
        members = np.arange(2 * len(self)).reshape(2, -1).T.reshape(-1)
        return stacked.sum_groups(members, 2 * np.arange(len(self) + 1))

    def _aggregate_entries(self, members: Ints, starts: Ints, new_cell: Ints, width: int) -> Histogram:
        """Sum the areas `members[starts[a]:starts[a + 1]]` into area `a`, and each cell into `new_cell[cell]`.

        An empty `new_cell` keeps every cell.
        """
        new_cell = np.ascontiguousarray(np.atleast_2d(new_cell).T, np.int32)
        size = min(int(np.diff(self.starts)[members].sum()) * new_cell.shape[1], (len(starts) - 1) * width)
        result = Histogram(np.zeros(len(starts), np.int64), np.empty(size, np.int32), np.empty(size, np.int64), width)
        sums = np.zeros(width, np.int64)  # numpy leaves the pages untouched, where numba would clear them all
        _sum_entries(self._arrays, members, starts, new_cell, sums, result._arrays)
        return result.slice_areas(0, len(result))


@compile_kernel
def _search_counts(starts: Ints, cells: Ints, counts: Ints, areas: Ints, target_cells: Ints) -> Ints:
    result = np.zeros(len(areas), np.int64)
    for index, area in enumerate(areas):
        low, high = starts[area], starts[area + 1]
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if cells[middle] < target_cells[index] else (low, middle)
        if low < starts[area + 1] and cells[low] == target_cells[index]:
            result[index] = counts[low]
    return result


@compile_kernel
def _merge_cells(left: _Arrays, right: _Arrays, union: _Arrays, new_other_counts: Ints) -> None:
    (starts, cells, counts), (other_starts, other_cells, other_counts) = left, right
    new_starts, new_cells, new_counts = union
    i = j = end = 0
    for area in range(1, len(starts)):
        while i < starts[area] or j < other_starts[area]:
            cell = cells[i] if i < starts[area] else 2**31
            other_cell = other_cells[j] if j < other_starts[area] else 2**31
            new_cells[end] = min(cell, other_cell)
            if cell <= other_cell:
                new_counts[end] = counts[i]
                i += 1
            if other_cell <= cell:
                new_other_counts[end] = other_counts[j]
                j += 1
            end += 1
        new_starts[area] = end


@compile_kernel
def _copy_areas(source: _Arrays, areas: Ints, target: _Arrays) -> None:
    (starts, cells, counts), (new_starts, new_cells, new_counts), end = source, target, 0
    for index in range(len(areas)):
        for entry in range(starts[areas[index]], starts[areas[index] + 1]):
            new_cells[end], new_counts[end] = cells[entry], counts[entry]
            end += counts[entry] != 0
        new_starts[index + 1] = end


@compile_kernel
def _sum_entries(
    source: _Arrays, members: Ints, member_starts: Ints, new_cell: Ints, sums: Ints, target: _Arrays
) -> None:
    (starts, cells, counts), (new_starts, new_cells, new_counts) = source, target
    width = len(sums)
    touched_bits = np.zeros((width + 63) // 64, np.uint64)
    touched_cells = np.empty(width + 1, np.uint32)
    one, end = np.uint64(1), 0
    for group in range(len(member_starts) - 1):
        size = 0
        for position in range(member_starts[group], member_starts[group + 1]):
            area = members[position]
            for entry in range(np.uint64(starts[area]), np.uint64(starts[area + 1])):
                for mapping in range(new_cell.shape[1]):
                    signed_cell = new_cell[np.uint32(cells[entry]), mapping] if len(new_cell) else cells[entry]
                    if signed_cell < 0:
                        continue
                    cell = np.uint64(signed_cell)  # unsigned indices are not tested for wraparound
                    word, bit = cell >> np.uint64(6), one << (cell & np.uint64(63))
                    sums[cell] += counts[entry]
                    touched_cells[size] = cell
                    size += (touched_bits[word] & bit) == 0
                    touched_bits[word] |= bit
        if len(touched_bits) > 32 * size:
            for position in range(1, size):
                if touched_cells[position] < touched_cells[position - 1]:
                    touched_cells[:size].sort()
                    break
        else:
            size = 0
            for index, bits in enumerate(touched_bits):
                while bits:
                    touched_cells[size] = 64 * index + np.int64(trailing_zeros(bits))  # type: ignore[call-arg]
                    bits &= bits - one
                    size += 1
        for position in range(size):
            touched = touched_cells[position]
            if sums[touched] != 0:
                new_cells[end], new_counts[end] = touched, sums[touched]
                end += 1
            sums[touched] = touched_bits[touched >> np.uint32(6)] = 0
        new_starts[group + 1] = end
