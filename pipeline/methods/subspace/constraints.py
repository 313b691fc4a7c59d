"""The sums of one table at one level that exact invariants determine.

Areas and cells that no invariant distinguishes form a class. All label arrays here have one entry for each pair of an
area class and a cell class, so their size follows the invariants and not the table.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import NamedTuple

import numpy as np

from geography import Hierarchy, Histogram, Level
from geography.arrays import Ints, combine_labels
from pipeline.errors import InputError
from pipeline.model import PERSONS, Design, Table

MAX_CELLS = 30_000_000  # of one table at one level, which is projected as a dense array


class Partition(NamedTuple):
    """Disjoint sums: the index of the sum that contains each class, or -1, and the total of each sum."""

    labels: Ints
    totals: Ints


@dataclass(frozen=True, eq=False)
class Constraints:
    """The known sums of a table at a level. A sum of `rows` may overlap those of `columns`, and neither contains one.

    Attributes:
        area_classes: The class index of each area.
        cell_classes: The class index of each cell, without margins.
        sizes: The number of counts in each pair of classes, flattened from [area class, cell class].
    """

    area_classes: Ints
    cell_classes: Ints
    sizes: Ints
    rows: Partition
    columns: Partition

    def expand_classes(self, values: Ints) -> Ints:
        """Return `values`, one for each pair of classes, as an array [area, cell]."""
        grid = values.reshape(self.area_classes.max() + 1, -1)
        expanded: Ints = grid[np.ix_(self.area_classes, self.cell_classes)]
        return expanded


class _SharedSums(NamedTuple):
    """The sums that a table and one invariant both determine. `totals` has shape [area label, cell label]."""

    area_labels: Ints
    cell_labels: Ints
    totals: Ints


def find_constraints(
    design: Design, table: Table, level: Level, invariant_values: Sequence[Histogram] | None = None
) -> Constraints | None:
    """Return the sums of `table` at `level` that the exact invariants determine, or None if there is none.

    The result depends only on public inputs. Without `invariant_values`, its totals are 0.

    Raises:
        InputError: If the table is too large, or more than two sums overlap where none contains another.
    """
    if table.universe != PERSONS or table.is_join or not len(level):  # a join omits persons, by truncation
        return None
    if not (shared := list(_iterate_shared_sums(design, table, level, invariant_values))):
        return None
    if (cell_count := len(level) * table.query.size) > MAX_CELLS:
        raise InputError(f"it has {cell_count:,} cells, and the limit with exact invariants is {MAX_CELLS:,}")
    first_areas, area_classes, area_counts = _find_classes([sums.area_labels for sums in shared])
    first_cells, cell_classes, cell_counts = _find_classes([sums.cell_labels for sums in shared])
    partitions = []
    for area_labels, cell_labels, totals in shared:
        areas, cells = area_labels[first_areas, None], cell_labels[first_cells]
        labels = np.where((areas < 0) | (cells < 0), -1, areas * totals.shape[1] + cells)
        partitions.append(Partition(labels.reshape(-1), totals.reshape(-1).copy()))
    _subtract_nested_sums(partitions)
    sizes = np.outer(area_counts, cell_counts).reshape(-1)
    return Constraints(area_classes, cell_classes, sizes, *_merge_disjoint_partitions(partitions))


def sum_by_label(labels: Ints, values: Ints, label_count: int) -> Ints:
    """Return the exact sum of `values` for each label, without those labelled -1."""
    sums = np.zeros(label_count + 1, np.int64)
    np.add.at(sums, labels, values)
    return sums[:-1]


def _iterate_shared_sums(
    design: Design, table: Table, level: Level, invariant_values: Sequence[Histogram] | None
) -> Iterator[_SharedSums]:
    for index, exact in enumerate(design.exact_invariants):
        query = None if exact.linked_release else table.query.find_common_coarsening(exact.query)
        if query is None or (nested := _nest_common_level(design.hierarchy, level, exact.level)) is None:
            continue
        in_table, in_invariant = nested
        totals = np.zeros((len(in_table), query.size), np.int64)
        if invariant_values is not None:
            values = invariant_values[index].project_cells(query.map_cells_from(exact.query), query.size)
            totals = values.aggregate_leaves(in_invariant).to_dense()
        if totals.size:
            yield _SharedSums(in_table.map_leaves_to_areas(), query.map_cells_from(table.query), totals)


def _nest_common_level(hierarchy: Hierarchy, first: Level, second: Level) -> tuple[Level, Level] | None:
    """Return the finest level whose areas are unions of those of `first` and of `second`, as nested in each."""
    for level in (first, second, *reversed(hierarchy.spine)):
        in_first, in_second = hierarchy.nest_level(first, level), hierarchy.nest_level(second, level)
        if in_first is not None and in_second is not None:
            return in_first, in_second
    return None


def _find_classes(labellings: Sequence[Ints]) -> tuple[Ints, Ints, Ints]:
    """Return the first member of each class of equal labels, the class of each member, and the size of each class."""
    return np.unique(combine_labels(labellings), return_index=True, return_inverse=True, return_counts=True)[1:]


def _subtract_nested_sums(partitions: Sequence[Partition]) -> None:
    """Subtract each sum from any that contains it, in place, until none contains another. The span is unchanged."""
    is_changed = True
    while is_changed:
        is_changed = False
        for inner, outer in permutations(partitions, 2):
            members = np.flatnonzero(inner.labels >= 0)
            labels, outer_labels = inner.labels[members], outer.labels[members]
            containers = np.full(len(inner.totals), -1)
            containers[labels] = outer_labels
            containers[labels[containers[labels] != outer_labels]] = -1
            if (containers >= 0).any():
                outer.totals[:] -= sum_by_label(containers, inner.totals, len(outer.totals))
                outer.labels[members[containers[labels] >= 0]] = -1
                is_changed = True


def _merge_disjoint_partitions(partitions: Sequence[Partition]) -> list[Partition]:
    """Return the same sums as two partitions, or raise `InputError`."""
    merged = [Partition(np.full(len(partitions[0].labels), -1), np.zeros(0, np.int64))] * 2
    for labels, totals in partitions:
        is_member = labels >= 0
        index = next((index for index, other in enumerate(merged) if (other.labels[is_member] < 0).all()), None)
        if index is None:
            raise InputError("three invariants overlap there, and none contains another")
        other = merged[index]
        offset_labels = np.where(is_member, labels + len(other.totals), other.labels)
        merged[index] = Partition(offset_labels, np.append(other.totals, totals))
    return merged
