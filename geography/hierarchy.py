"""Levels of areas. Every area is a set of leaves, the areas of the finest level."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np
import polars as pl

from geography.arrays import Ints

ROOT = "nation"


@dataclass(frozen=True, eq=False)
class Level:
    """Disjoint areas: area `a` has the code `codes[a]` and the leaves `leaves[starts[a]:starts[a + 1]]`."""

    name: str
    codes: pl.Series
    starts: Ints
    leaves: Ints
    leaf_count: int  # including the leaves that are in no area of this level
    base: str = ""  # the name of the second geography whose leaves these are; empty for those of the spine

    def __len__(self) -> int:
        return len(self.codes)

    @cached_property
    def code_order(self) -> Ints:
        """The area indices sorted by code, which is the order of publication."""
        return self.codes.arg_sort().to_numpy().astype(np.int64)

    def find_member_starts(self, finer: Level) -> Ints | None:
        """Return the offsets of each area's members in `finer`, or None unless that is a deeper level of one spine."""
        is_deeper = self.leaves is finer.leaves and len(self) <= len(finer)  # a spine's levels share one array
        return np.searchsorted(finer.starts, self.starts) if is_deeper else None

    @cached_property
    def is_leaf_level(self) -> bool:
        """Whether each area is the leaf with the same index."""
        indices = np.arange(self.leaf_count + 1)
        return np.array_equal(self.starts, indices) and np.array_equal(self.leaves, indices[:-1])

    def sum_leaves(self, leaf_values: Ints) -> Ints:
        """Return the sum of `leaf_values` over the leaves of each area."""
        values = leaf_values[self.leaves]
        return values if len(self) == len(values) else np.add.reduceat(values, self.starts[:-1])

    def map_leaves_to_areas(self) -> Ints:
        """Return the area index of each leaf, or -1 for a leaf in no area."""
        areas = np.full(self.leaf_count, -1, np.int64)
        areas[self.leaves] = np.repeat(np.arange(len(self)), np.diff(self.starts))
        return areas


@dataclass(frozen=True, eq=False)
class Hierarchy:
    """The spine, root first and numbered so that siblings are adjacent, and the off-spine levels.

    A second geography also covers all records, but its areas may split the leaves of the spine. `area_names` has
    the columns `level`, `geocode` and `name`, with a row for each area of the levels whose areas have names.
    """

    spine: tuple[Level, ...]
    off_spine: tuple[Level, ...] = ()
    second_geographies: tuple[Level, ...] = ()
    area_names: pl.DataFrame | None = None
    _nesting_cache: dict[tuple[Level, Level], Level | None] = field(default_factory=dict, init=False, repr=False)

    @property
    def levels(self) -> tuple[Level, ...]:
        """The spine, then the off-spine levels, then the second geographies."""
        return self.spine + self.off_spine + self.second_geographies

    @property
    def finest(self) -> Level:
        """The level whose areas are the leaves."""
        return self.spine[-1]

    @cached_property
    def child_starts(self) -> tuple[Ints, ...]:
        """The offsets by depth: area `a` at depth `d` has the children `range(*child_starts[d][a : a + 2])`."""
        return tuple(np.searchsorted(child.starts, parent.starts) for parent, child in pairwise(self.spine))

    @property
    def max_sibling_count(self) -> int:
        """The largest number of children of any area of the spine."""
        return max(int(np.diff(starts).max()) for starts in self.child_starts)

    def __getitem__(self, name: str) -> Level:
        return {level.name: level for level in self.levels}[name]

    def get_depth(self, name: str) -> int:
        """Return the index in the spine of the level `name`."""
        return [level.name for level in self.spine].index(name)

    def nest_level(self, fine: Level, coarse: Level) -> Level | None:
        """Return `coarse` with the areas of `fine` as its leaves, or None unless its areas are unions of those."""
        if (fine, coarse) not in self._nesting_cache:
            self._nesting_cache[fine, coarse] = self._build_nested_level(fine, coarse)
        return self._nesting_cache[fine, coarse]

    def find_containing_level(self, fine: Level, coarse: Level) -> Level | None:
        """Like `nest_level`, but each area of `fine` must lie in one of `coarse`, and they need not cover it."""
        if coarse is self.spine[0]:
            return group_leaves(coarse.name, coarse.codes, np.zeros(len(fine), np.int64))
        parents = self._find_parents(fine, coarse) if fine.base == coarse.base else None
        return None if parents is None or (parents < 0).any() else group_leaves(coarse.name, coarse.codes, parents)

    def _build_nested_level(self, fine: Level, coarse: Level) -> Level | None:
        if fine.base != coarse.base:
            return self.find_containing_level(fine, coarse) if fine.base else None
        if fine is self.finest:
            return coarse
        parents = self._find_parents(fine, coarse)
        if parents is None or np.diff(fine.starts)[parents >= 0].sum() != len(coarse.leaves):
            return None
        return group_leaves(coarse.name, coarse.codes, parents)

    def _find_parents(self, fine: Level, coarse: Level) -> Ints | None:
        """Return the `coarse` area of each `fine` area, -1 where it has none, or None if any `fine` area is split."""
        leaf_parents = coarse.map_leaves_to_areas()[fine.leaves]
        parents: Ints = leaf_parents[fine.starts[:-1]]
        return None if (leaf_parents != np.repeat(parents, np.diff(fine.starts))).any() else parents

    def to_frame(self) -> pl.DataFrame:
        """Return the codes, with a row per leaf and a column per level below the root; null for no area."""
        columns = {}
        for level in self.spine[1:] + self.off_spine:
            areas = pl.Series(level.map_leaves_to_areas())
            columns[level.name] = level.codes.gather(areas.set(areas < 0, None))
        return pl.DataFrame(columns)


def group_leaves(name: str, codes: pl.Series, area_of_leaf: Ints) -> Level:
    """Return the level in which each leaf is in the area with the index `area_of_leaf`, or in none for -1."""
    order = np.argsort(area_of_leaf, kind="stable")
    starts = np.searchsorted(area_of_leaf[order], np.arange(len(codes) + 1))
    return Level(name, codes, starts - starts[0], order[starts[0] :], len(order))


def create_second_geography(name: str, codes: pl.Series) -> Level:
    """Return a second geography with one area, and one leaf, per distinct code."""
    codes = codes.sort().unique(maintain_order=True)  # faster than the reverse order, on codes that are sorted
    return Level(name, codes, np.arange(len(codes) + 1), np.arange(len(codes)), len(codes), base=name)
