"""The public structure, the measurements and the estimates of a table of adaptive detail.

A *row* is one group in one area, with the index `group * area_count + area`. Detail 0 is the total, and each further
detail refines the one before.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, override

import numpy as np
lazy from scipy import sparse

from geography.arrays import Bools, Floats, Ints, compute_offsets

type SparseMatrix = sparse.csr_array  # a field of this type does not import scipy.sparse when its class is defined

MARGIN_DEVIATIONS = 1.645  # the half-width of a 90% interval, in standard deviations
MARGIN_COVERAGE = 0.9
MIN_VARIANCE = 1e-4


@dataclass(frozen=True, eq=False)
class AreaLinks:
    """How the areas of one level lie in those of an earlier level.

    Attributes:
        parent_level: The index of the earlier level, or None if there is none.
        parents: The parent of each area, in ascending order.
        is_covered: For each parent, whether its children cover it. They always do on the spine.
    """

    parent_level: int | None
    parents: Ints
    is_covered: Bools

    @property
    def equals_parent(self) -> Bools:
        """For each area, whether it is all of its parent."""
        is_equal: Bools = self.is_covered[self.parents] & (np.bincount(self.parents)[self.parents] == 1)
        return is_equal

    def get_parent_rows(self, rows: Ints) -> Ints:
        """Return the row of the same group in the parent area, for each of `rows`."""
        groups, areas = np.divmod(rows, len(self.parents))
        parent_rows: Ints = groups * len(self.is_covered) + self.parents[areas]
        return parent_rows

    def sum_children(self, values: Floats) -> Floats:
        """Return the sums of `values`, of shape [group, area], by group and parent."""
        return sum_columns(values, self.parents, len(self.is_covered))


@dataclass(frozen=True, eq=False)
class DetailChain:
    """Nested partitions of a group. `coarse_cells[d]` maps each cell of detail `d` to one of its parent detail."""

    coarse_cells: Sequence[Ints]

    def __len__(self) -> int:
        return len(self.coarse_cells)

    def get_size(self, detail: int) -> int:
        """Return the number of cells of `detail`."""
        return len(self.coarse_cells[detail])

    def list_parents(self, detail: int) -> Sequence[int]:
        """Return the details that `detail` subdivides directly, first that of `coarse_cells`; 0 for the total."""
        return [max(detail - 1, 0)]

    def list_ancestors(self, detail: int) -> list[int]:
        """Return `detail` and each detail that it subdivides."""
        return list(range(detail + 1))

    def map_cells(self, fine: int, coarse: int) -> Ints:
        """Return the cell of the detail `coarse` that contains each cell of the detail `fine`."""
        cells: Ints = np.arange(self.get_size(fine))
        for detail in range(fine, coarse, -1):
            cells = self.coarse_cells[detail][cells]
        return cells

    def sum_cells(self, values: Floats, fine: int, coarse: int) -> Floats:
        """Sum the last axis of `values` from the detail `fine` to the detail `coarse`."""
        return sum_columns(values, self.map_cells(fine, coarse), self.get_size(coarse))

    def distribute_cells(self, values: Floats, weights: Floats, fine: int, coarse: int) -> Floats:
        """Split `values` of the detail `coarse` in proportion to the positive `weights` of the detail `fine`."""
        result: Floats = weights * (values / self.sum_cells(weights, fine, coarse))[..., self.map_cells(fine, coarse)]
        return result


@dataclass(frozen=True, eq=False)
class DetailGraph(DetailChain):
    """The details of several tables. One such as `sex * age` can subdivide several earlier ones that do not nest.

    Attributes:
        parents: For each detail, the result of `list_parents`.
        cell_maps: For each detail, the result of `map_cells` by ancestor.
    """

    parents: Sequence[Sequence[int]]
    cell_maps: Sequence[Mapping[int, Ints]]

    @override
    def list_parents(self, detail: int) -> Sequence[int]:
        return self.parents[detail]

    @override
    def list_ancestors(self, detail: int) -> list[int]:
        return list(self.cell_maps[detail])

    @override
    def map_cells(self, fine: int, coarse: int) -> Ints:
        return self.cell_maps[fine][coarse]


class GroupPairs(NamedTuple):
    """For each code set, the index of its largest group, and that of its "alone" group if that is another, or -1."""

    outer: Ints
    inner: Ints


class LevelMeasurements(NamedTuple):
    """The noisy measurements of one level.

    Attributes:
        sizes: The first stage's totals, of shape [group, area].
        size_variance: Their variance; infinite if there is no first stage.
        details: The selected detail, of shape [group, area].
        cells: For each detail, the second stage's counts of the rows that selected it, of shape [row, cell].
        cell_variance: Their variance.
    """

    sizes: Ints
    size_variance: float
    details: Ints
    cells: Sequence[Ints]
    cell_variance: float


class DetailCounts(NamedTuple):
    """The `counts` and 90% `margins` of one detail at one level, of shape [row, cell], for the ascending `rows`.

    Both can be real numbers until they are published.
    """

    rows: Ints
    counts: Ints
    margins: Ints

    def get_counts(self, rows: Ints) -> Ints:
        """Return the counts of `rows`, all of which must be listed."""
        counts: Ints = self.counts[np.searchsorted(self.rows, rows)]
        return counts

    def find_positions(self, group_count: int, area_count: int, areas: Ints) -> Ints:
        """Return the index in `rows` of each group in each of `areas`, or -1."""
        rows = np.arange(group_count)[:, None] * area_count + areas
        if not len(self.rows):
            return np.full(rows.shape, -1)
        positions = np.minimum(np.searchsorted(self.rows, rows), len(self.rows) - 1)
        return np.where(self.rows[positions] == rows, positions, -1)

    def select_rows(self, selected: Ints | Bools) -> DetailCounts:
        """Return the positions in `selected`, which is an array of indices or a mask."""
        return DetailCounts(*(array[selected] for array in self))

    def slice_groups(self, first: int, last: int, area_count: int) -> DetailCounts:
        """Return the groups in `range(first, last)`, indexed from 0."""
        selected = slice(*np.searchsorted(self.rows, [first * area_count, last * area_count]))
        return DetailCounts(self.rows[selected] - first * area_count, self.counts[selected], self.margins[selected])


type LevelCounts = list[DetailCounts]  # by detail; a row is in each detail up to the one that it selected


def concatenate_groups(batches: Sequence[LevelCounts]) -> LevelCounts:
    """Return one level's counts of all groups, from those of consecutive `batches` of groups."""
    offsets = compute_offsets(np.array([len(batch[0].rows) for batch in batches]))
    return [concatenate_rows(details, offsets) for details in zip(*batches, strict=True)]


def concatenate_rows(parts: Sequence[DetailCounts], offsets: Ints) -> DetailCounts:
    """Return the rows of all `parts`, each shifted by its entry of `offsets`."""
    shifted = [cells._replace(rows=cells.rows + offset) for cells, offset in zip(parts, offsets, strict=False)]
    return DetailCounts(
        *(np.concatenate(arrays, dtype=np.result_type(np.int64, *arrays)) for arrays in zip(*shifted, strict=True))
    )


def sum_columns(values: Floats, new_columns: Ints, width: int) -> Floats:
    """Sum the last axis of `values` into `width` columns, where column `i` goes to `new_columns[i]`."""
    ones, indices = np.ones(len(new_columns), np.int64), np.arange(len(new_columns))
    matrix = sparse.csr_array((ones, (indices, new_columns)), shape=(len(new_columns), width))
    sums: Floats = values.reshape(-1, len(new_columns)) @ matrix
    return sums.reshape(*values.shape[:-1], width)


def sum_rows(values: Floats, new_rows: Ints, row_count: int) -> Floats:
    """Sum the first axis of the matrix `values` into `row_count` rows, where row `i` goes to `new_rows[i]`."""
    sums = np.zeros((row_count, values.shape[1]), values.dtype)
    np.add.at(sums, new_rows, values)
    return sums
