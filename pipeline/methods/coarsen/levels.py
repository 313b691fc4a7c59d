"""Arranges the published levels as one nested chain, and the levels that cross it. All of this is public."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from geography import Hierarchy, Level
from geography.arrays import Ints, combine_labels, renumber_labels
from pipeline.errors import InputError
from pipeline.model import Design
from pipeline.model.invariant import ExactInvariant


@dataclass(frozen=True, eq=False)
class LevelChain:
    """The levels that coarsening works on.

    Attributes:
        nested: Levels that each partition the one before, from the root to the finest that is published.
        crossing: The other published levels. Their counts are sums over units of the chain.
        exact: The levels of `nested` whose totals follow from an invariant, and whose areas therefore never merge.
        invariants: The exact invariants that can be kept: the totals by a level of `nested`.
    """

    nested: tuple[Level, ...]
    crossing: tuple[Level, ...]
    exact: frozenset[Level]
    invariants: tuple[ExactInvariant, ...]

    @classmethod
    def from_design(cls, design: Design) -> Self:
        """Return the chain of `design`, or raise `InputError` if its levels cannot be made safe."""
        hierarchy, root = design.hierarchy, design.hierarchy.spine[0]
        used = {level for table in design.tables for level in table.levels}
        totals = [item for item in design.exact_invariants if not any(groups.any() for groups in item.query.groups)]
        used |= {invariant.level for invariant in totals}
        depth = max(index for index, level in enumerate(hierarchy.spine) if level in used or level is root)
        nested, crossing = list(hierarchy.spine[: depth + 1]), []
        for level in (level for level in hierarchy.levels if level in used and level not in hierarchy.spine):
            if level.base and (others := sorted(other.name for other in used - {root, level})):
                raise InputError(
                    f"coarsen cannot publish the second geography {level.name!r} with the level {others[0]!r}, since "
                    "the difference of two overlapping areas could be a small count. Drop one from the tables' levels"
                )
            if _can_insert_level(hierarchy, nested, level):
                nested = sorted([*nested, level], key=len)
            else:
                crossing.append(level)
        invariants = tuple(invariant for invariant in totals if invariant.level in nested)
        exact_depth = max((nested.index(invariant.level) for invariant in invariants), default=0)
        return cls(tuple(nested), tuple(crossing), frozenset(nested[: exact_depth + 1]), invariants)

    @property
    def leaf_count(self) -> int:
        """The number of leaves, which are those of the spine or of the one second geography."""
        return self.nested[-1].leaf_count

    def label_crossing_areas(self) -> Ints:
        """Return a label for each leaf, which is equal for leaves in the same area of every crossing level."""
        labellings = [level.map_leaves_to_areas() for level in self.crossing]
        return renumber_labels(combine_labels([np.zeros(self.leaf_count, np.int64), *labellings]))


def _can_insert_level(hierarchy: Hierarchy, nested: list[Level], level: Level) -> bool:
    pairs = (sorted((other, level), key=len) for other in nested[1:])
    is_complete = len(level.leaves) == level.leaf_count
    return is_complete and all(hierarchy.nest_level(fine, coarse) is not None for coarse, fine in pairs)
