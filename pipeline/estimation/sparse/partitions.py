"""The partitions that queries induce on the cells of one sibling group."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from geography.arrays import Floats, Ints, compile_kernel
from pipeline.model import Query
from pipeline.model.cell_maps import CellMap, decode_cells, map_categories


class Partitions(NamedTuple):
    """Several partitions of the same cells into groups, which are numbered consecutively across partitions.

    Attributes:
        labels: The group of each cell within its partition, [partition, cell]; -1 if it is in none.
        offsets: The number of groups before each partition, followed by the total.
        query_cells: For each group, the cell of its query.
    """

    labels: Ints
    offsets: Ints
    query_cells: Ints


class QuerySet(NamedTuple):
    """The `CellMap` of several queries: `terms` is [query, attribute, category], and `sizes` is [query]."""

    terms: Ints
    sizes: Ints

    @classmethod
    def from_queries(cls, detailed: Query, queries: Sequence[Query]) -> QuerySet:
        """Return the set of `queries`, which may be empty."""
        terms = np.array([CellMap.from_query(query).terms for query in (detailed, *queries)])[1:]
        return cls(terms, np.array([query.size for query in queries], np.int64))


class CellPartitioner:
    """Partitions lists of detailed cells, in time proportional to their length."""

    def __init__(self, shape: Sequence[int]) -> None:
        self._shape = np.array(shape, np.int64)
        self._scratch = np.zeros(self._shape.prod(), np.int32)  # pages that are never touched take no memory

    def decode_cells(self, cells: Ints) -> Ints:
        """Return the categories, [attribute, position], of `cells`."""
        return decode_cells(cells, self._shape)

    def partition_cells(self, categories: Ints, queries: QuerySet, starts: Ints | None = None) -> Partitions:
        """Return the partition by each of `queries`. Groups are numbered by their first cell.

        With `starts`, the offsets of the segments of the positions, no group has positions of two segments.
        """
        starts = np.array([0, categories.shape[1]]) if starts is None else starts
        return _partition_cells(categories, starts, queries.terms, queries.sizes, self._scratch)


@compile_kernel
def _partition_cells(categories: Ints, starts: Ints, terms: Ints, sizes: Ints, scratch: Ints) -> Partitions:
    labels, offsets = np.empty((len(terms), categories.shape[1]), np.int32), np.zeros(len(terms) + 1, np.int64)
    capacity = 0
    for size in sizes:
        capacity += min(size * (len(starts) - 1), categories.shape[1])
    query_cells = np.empty(capacity, np.int32)
    for query in range(len(terms)):
        start = end = offsets[query]
        cells = map_categories(categories, terms[query])
        for segment in range(len(starts) - 1):
            earlier_count = end - start  # `scratch` has the latest label of each cell, plus 1
            for position in range(starts[segment], starts[segment + 1]):
                cell = cells[position]
                if cell >= 0 and scratch[cell] <= earlier_count:
                    query_cells[end] = cell
                    end += 1
                    scratch[cell] = end - start
                labels[query, position] = scratch[cell] - 1 if cell >= 0 else -1
        for group in range(start, end):
            scratch[query_cells[group]] = 0
        offsets[query + 1] = end
    return Partitions(labels, offsets, query_cells[: offsets[-1]])


def find_example_cells(labels: Ints, group_count: int) -> Ints:
    """Return one cell of each group of a partition whose `labels` leave no cell out."""
    examples = np.empty(group_count, np.int64)
    examples[labels] = np.arange(len(labels))
    return examples


@compile_kernel
def sum_groups(counts: Floats, labels: Ints, offsets: Ints) -> Floats:
    """Return the sums, [group, sibling], of `counts` over the groups of `Partitions.labels` and `offsets`."""
    sums = np.zeros((offsets[-1], counts.shape[1]))
    for partition in range(len(labels)):
        for cell in range(len(counts)):
            if labels[partition, cell] >= 0:
                group = np.uint64(offsets[partition] + labels[partition, cell])
                for sibling in range(counts.shape[1]):
                    sums[group, sibling] += counts[cell, sibling]
    return sums


@compile_kernel
def scale_groups(counts: Floats, labels: Ints, factors: Floats) -> None:
    """Multiply `counts` in place by `factors[label, sibling]`, where the cell's label is not -1."""
    for cell in range(len(counts)):
        if labels[cell] >= 0:
            group = np.uint64(labels[cell])
            for sibling in range(counts.shape[1]):
                counts[cell, sibling] *= factors[group, sibling]


@compile_kernel
def join_partitions(left: Ints, right: Ints, left_count: int, right_count: int) -> tuple[Ints, int]:
    """Return the finest partition that both labellings refine, and its number of groups.

    The first result has the joined group of each left group and then of each right group; -1 for those that are
    connected to a cell that one labelling leaves out.
    """
    outside = left_count + right_count
    roots = np.arange(outside + 1, dtype=np.uint64)
    for cell in range(len(left)):
        first = np.uint64(left[cell] if left[cell] >= 0 else outside)
        second = np.uint64(left_count + right[cell] if right[cell] >= 0 else outside)
        if roots[first] == roots[second]:  # as for most cells, once the paths are short
            continue
        while roots[first] != first:
            roots[first] = roots[roots[first]]
            first = roots[first]
        while roots[second] != second:
            roots[second] = roots[roots[second]]
            second = roots[second]
        roots[min(first, second)] = max(first, second)
    joined, count = np.full(outside + 1, -1, np.int32), 0
    for node in range(outside - 1, -1, -1):
        root = np.int64(roots[node])
        joined[node] = count if root == node else joined[root]
        count += root == node
    return joined[:-1], count
