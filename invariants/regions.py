"""The feasible region of an area: the counts for which its descendants can still satisfy their rules.

Summed limits are not always sufficient: two blocks of exactly 10 persons that allow the types {0, 1} and {2, 3} cannot
sum to (9, 9, 1, 1). Such a region is described as a Minkowski sum of components, each with separate limits.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from geography.arrays import Ints
from invariants.rules import UNBOUNDED
from invariants.system import RowSystem


@dataclass(frozen=True, eq=False)
class Region:
    """The counts by atom that are within the limits of each row, and in the Minkowski sum of any `components`."""

    system: RowSystem
    lower: Ints
    upper: Ints
    components: tuple[Region, ...] = ()

    @property
    def variable_count(self) -> int:
        """The number of integer variables: the atoms that are not fixed, including those of all components."""
        is_free = (self.lower < self.upper)[: self.system.atom_count]
        return int(is_free.sum()) + sum(region.variable_count for region in self.components)


def merge_components(regions: Sequence[Region]) -> tuple[Region, ...]:
    """Return fewer regions with the same sum. Summing limits is exact for boxes, and for simplices of one shape."""
    simple = [region for region in regions if not region.components]
    merged = [region for region in regions if region.components]
    if not simple:
        return tuple(merged)
    system = simple[0].system
    lower = np.array([region.lower for region in simple], np.int64)
    upper = np.array([region.upper for region in simple], np.int64)
    is_binding = system.find_binding_groups(lower, upper)
    slack = (upper - lower)[:, : system.atom_count]
    remainder = lower[:, system.total_row] - lower[:, : system.atom_count].sum(axis=1)
    # A simplex: an exact total whose remainder may go to any of the free atoms, with no other group binding.
    is_simplex = (
        (lower[:, system.total_row] == upper[:, system.total_row])
        & ((slack == 0) | (slack >= remainder[:, None])).all(axis=1)
        & ~is_binding[:, 1:].any(axis=1)
    )
    indices_by_shape: dict[bytes, list[int]] = {}
    for index, region in enumerate(simple):
        if not is_binding[index].any():
            indices_by_shape.setdefault(b"", []).append(index)
        elif is_simplex[index]:
            indices_by_shape.setdefault((slack[index] > 0).tobytes(), []).append(index)
        else:
            merged.append(region)
    for indices in indices_by_shape.values():
        merged.append(Region(system, lower[indices].sum(axis=0), np.minimum(upper[indices].sum(axis=0), UNBOUNDED)))
    return tuple(merged)
