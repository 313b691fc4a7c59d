"""Queries: counts over disjoint sets of persons, defined by a grouping of each attribute's categories."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from geography.arrays import Bools, Ints


@dataclass(frozen=True)
class Axis:
    """A dimension of a query: the attribute or grouping `name`, its `attribute` index, and its group `labels`."""

    name: str
    attribute: int
    labels: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Query:
    """A histogram query, whose cells are indexed in row-major order over `axes`.

    `groups[attribute][category]` is the category's index on the attribute's axis, 0 if the attribute has no axis,
    and -1 if the query filters that category out. An `is_indirect` query is observed through another universe.
    """

    axes: tuple[Axis, ...]
    groups: tuple[Ints, ...]
    is_indirect: bool = False

    @property
    def name(self) -> str:
        """The axis names as a config writes them, such as "sex * age" or "total"."""
        return " * ".join(axis.name for axis in self.axes) or "total"

    @property
    def identity(self) -> tuple[str, ...]:
        """The sorted axis names, which are the same for every order of the axes."""
        return tuple(sorted(axis.name for axis in self.axes))

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return tuple(len(axis.labels) for axis in self.axes)

    @property
    def size(self) -> int:
        """The number of cells."""
        return math.prod(self.shape)

    @property
    def filtered_attributes(self) -> list[int]:
        """The indices of the attributes of which it omits a category."""
        return [index for index, groups in enumerate(self.groups) if groups.min() < 0]

    def describe_cell(self, cell: int) -> str:
        """Return the labels of the cell with index `cell`, such as "sex = F, age = 20"."""
        indices = np.unravel_index(cell, self.shape)
        conditions = (f"{axis.name} = {axis.labels[index]}" for axis, index in zip(self.axes, indices, strict=True))
        return ", ".join(conditions) or "total"

    def get_cells(self, categories: Sequence[Ints], record_count: int) -> Ints:
        """Return each record's cell index, or -1 if it is filtered out. `categories` has one array per attribute."""
        cells: Ints = np.zeros(record_count, np.int32 if self.size < 2**30 else np.int64)
        for axis in self.axes:
            groups, category = self.groups[axis.attribute], categories[axis.attribute]
            cells *= len(axis.labels)
            cells += category if (groups == np.arange(len(groups))).all() else groups.astype(cells.dtype).take(category)
        if any(groups.min() < 0 for groups in self.groups):
            cells |= self.mask_records(categories, record_count).view(np.int8) - 1  # -1 has every bit set
        return cells.astype(np.int64, copy=False)

    def mask_records(self, categories: Sequence[Ints], record_count: int) -> Bools:
        """Return whether each record passes the filters. `categories` has one array per attribute."""
        mask = np.ones(record_count, bool)
        for groups, category in zip(self.groups, categories, strict=True):
            if groups.min() < 0:
                kept = np.flatnonzero(groups >= 0).tolist()
                if kept and kept[-1] - kept[0] < len(kept):  # comparisons are vectorised, unlike look-ups
                    mask &= (category >= kept[0]) & (category <= kept[-1])
                else:
                    mask &= (groups >= 0).take(category)
        return mask

    def is_refinement_of(self, coarser: Query) -> bool:
        """Whether each cell of `coarser` is a sum of cells of this query."""
        if not coarser._split_attributes <= self._split_attributes:
            return False
        triples = zip(self.groups, coarser.groups, self._representatives, strict=True)
        return all((np.where(fine >= 0, coarse[first][fine], -1) == coarse).all() for fine, coarse, first in triples)

    def map_cells_from(self, finer: Query) -> Ints:
        """Return, for each cell of the refinement `finer`, the index of the cell here that contains it, or -1."""
        indices = dict(zip((axis.attribute for axis in finer.axes), np.indices(finer.shape, sparse=True), strict=True))
        strides = dict(zip((axis.attribute for axis in self.axes), self.size // np.cumprod(self.shape), strict=True))
        cells = np.zeros((), np.int64)
        for attribute, first in enumerate(finer._representatives):
            groups = self.groups[attribute][first[indices.get(attribute, 0)]]
            cells = cells + np.where(groups >= 0, groups * strides.get(attribute, 0), -self.size)
        return np.maximum(cells, -1).reshape(-1)

    def find_common_coarsening(self, other: Query) -> Query | None:
        """Return the finest query that both this one and `other` refine, or None if they share no count."""
        groups = tuple(join_groupings(left, right) for left, right in zip(self.groups, other.groups, strict=True))
        if any(joined.max() < 0 for joined in groups):
            return None
        axes = []
        for axis in self.axes:
            left, joined = self.groups[axis.attribute], groups[axis.attribute]
            if joined.max() > 0:
                members = (np.unique(left[joined == group]) for group in range(joined.max() + 1))
                labels = tuple(" + ".join(axis.labels[index] for index in indices) for indices in members)
                axes.append(Axis(axis.name, axis.attribute, labels))
        return Query(tuple(axes), groups)

    def drop_filters(self) -> Query:
        """Return the same cells without the filters on attributes that have no axis."""
        return self.keep_attributes({axis.attribute for axis in self.axes})

    def drop_ungrouped_axes(self) -> Query:
        """Return the query summed over each attribute that it neither groups nor filters."""
        is_grouped = [groups.min() < 0 or groups.max() + 1 != len(groups) for groups in self.groups]
        return self.keep_attributes({index for index, flag in enumerate(is_grouped) if flag})

    def is_within(self, other: Query) -> bool:
        """Whether the population of this query is a proper subset of the population of `other`."""
        pairs = [(left >= 0, right >= 0) for left, right in zip(self.groups, other.groups, strict=True)]
        is_subset = all((left <= right).all() for left, right in pairs)
        return is_subset and any((left < right).any() for left, right in pairs)

    def mask_cells_within(self, other: Query) -> Bools:
        """Return a mask of the cells that lie entirely within the population of `other`."""
        result = np.ones((), bool)  # broadcast to `shape` only once
        indices = dict(zip((axis.attribute for axis in self.axes), np.indices(self.shape, sparse=True), strict=True))
        for index, (left, right) in enumerate(zip(self.groups, other.groups, strict=True)):
            if right.min() < 0:
                result = result & ~np.isin(indices.get(index, 0), left[right < 0])
        return np.broadcast_to(result, self.shape).flatten()

    def keep_attributes(self, indices: set[int]) -> Query:
        """Return the query summed over all attributes but those with these `indices`."""
        groups = (group if index in indices else np.zeros_like(group) for index, group in enumerate(self.groups))
        return Query(tuple(axis for axis in self.axes if axis.attribute in indices), tuple(groups))

    @cached_property
    def _split_attributes(self) -> set[int]:
        """The indices of the attributes whose categories are not all in one group."""
        return {index for index, groups in enumerate(self.groups) if groups.min() < groups.max()}

    @cached_property
    def _representatives(self) -> list[Ints]:
        """For each attribute, the first category of each of its groups."""
        uniques = (np.unique(groups, return_index=True) for groups in self.groups)
        return [categories[labels >= 0] for labels, categories in uniques]


def list_used_attributes(queries: Iterable[Query]) -> set[int]:
    """Return the indices of the attributes that any of `queries` groups or filters."""
    return {index for query in queries for index, groups in enumerate(query.groups) if groups.any()}


def join_groupings(first: Ints, second: Ints) -> Ints:
    """Return the finest grouping that both refine. A group that overlaps a filtered category (-1) becomes -1."""
    joined = np.where((first < 0) | (second < 0), -1, np.arange(len(first)))
    while True:
        previous = joined
        for groups in (first, second):
            minima = np.full(groups.max() + 2, len(groups))
            np.minimum.at(minima, groups, joined)
            joined = minima[groups]
        if (joined == previous).all():
            return np.where(joined < 0, -1, np.searchsorted(np.unique(joined[joined >= 0]), joined))
