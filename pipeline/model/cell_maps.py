"""Maps chosen detailed cells to the cells of queries, without an array as long as the cross of all attributes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from geography.arrays import Ints, compile_kernel, refine_partition
from pipeline.model.queries import Axis, Query

_FILTERED = -(2**40)  # makes any sum of terms negative


class CellMap(NamedTuple):
    """A query's cell index as a sum of one term per attribute. `terms` has shape [attribute, category]."""

    terms: Ints
    size: int

    @classmethod
    def from_query(cls, query: Query) -> CellMap:
        """Return the map of `query`."""
        strides = np.zeros(len(query.groups), np.int64)
        strides[[axis.attribute for axis in query.axes]] = query.size // np.cumprod(query.shape, dtype=np.int64)
        terms = np.zeros((len(query.groups), max(map(len, query.groups), default=0)), np.int64)
        for row, groups, stride in zip(terms, query.groups, strides, strict=True):
            row[: len(groups)] = np.where(groups >= 0, groups * stride, _FILTERED)
        return cls(terms, query.size)


@compile_kernel
def decode_cells(cells: Ints, shape: Ints) -> Ints:
    """Return the categories, [attribute, position], of detailed `cells` in a schema of `shape`."""
    categories = np.empty((len(shape), len(cells)), np.int32)
    for position in range(len(cells)):
        rest = np.uint32(cells[position])
        for attribute in range(len(shape) - 1, -1, -1):
            quotient = np.uint32(rest // np.uint32(shape[attribute]))
            categories[attribute, position], rest = rest - quotient * np.uint32(shape[attribute]), quotient
    return categories


@compile_kernel
def map_categories(categories: Ints, terms: Ints) -> Ints:
    """Return the query cell of each column of `categories`, by `CellMap.terms`; negative if it is filtered out."""
    cells = np.zeros(categories.shape[1], np.int64)
    for attribute in range(len(terms)):
        if terms[attribute].any():
            for position in range(len(cells)):
                cells[position] += terms[attribute, np.uint32(categories[attribute, position])]
    return cells


def refine_groups(groups: Sequence[Ints], query: Query) -> list[Ints]:
    """Return each attribute's `groups`, which are numbered from 0, split by the groups and filters of `query`."""
    return [refine_partition(old, new) if new.any() else old for old, new in zip(groups, query.groups, strict=True)]


def refine_queries(detailed: Query, queries: Sequence[Query]) -> Query:
    """Return the coarsest query that refines all `queries` and filters nothing out. Its labels are empty."""
    groups = [np.zeros_like(categories) for categories in detailed.groups]
    for query in queries:
        groups = refine_groups(groups, query)
    axes = [Axis(axis.name, axis.attribute, ("",) * int(groups[axis.attribute].max() + 1)) for axis in detailed.axes]
    return Query(tuple(axes), tuple(groups))
