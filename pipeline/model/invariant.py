"""The types of invariant: exact counts, structural zeros and bounds."""

from dataclasses import dataclass

import numpy as np

from geography import Histogram, Level
from geography.arrays import Ints
from invariants import UNBOUNDED
from pipeline.config.sections import LinkedReleaseSection
from pipeline.model.queries import Query


@dataclass(frozen=True, eq=False)
class ExactInvariant:
    """Counts of `query` at `level` that are published exactly: the true ones, or those of `linked_release`."""

    name: str
    query: Query
    level: Level
    linked_release: LinkedReleaseSection | None = None

    @property
    def invariant_type(self) -> str:
        """The type as `TableProperties.invariants` names it: "earlier" with a linked release, otherwise "exact"."""
        return "earlier" if self.linked_release else "exact"


@dataclass(frozen=True, eq=False)
class StructuralZero:
    """A total, `query`, that is 0 in every area."""

    invariant_type = "zero"
    name: str
    query: Query


@dataclass(frozen=True, eq=False)
class BoundInvariant:
    """A total, `query`, that lies between the two `per_unit` multiples of `unit_counts`, of shape [leaf]."""

    invariant_type = "bound"
    name: str
    query: Query
    unit_counts: Ints
    per_unit: tuple[int, int]

    def get_bounds(self, level: Level) -> tuple[Ints, Ints]:
        """Return the lower and upper bound on the persons in each area of `level`, each of shape [area, 1]."""
        units = np.minimum(level.sum_leaves(self.unit_counts), UNBOUNDED)
        lower, upper = (units * min(factor, UNBOUNDED) for factor in self.per_unit)
        return lower.clip(max=UNBOUNDED, out=lower)[:, None], upper.clip(max=UNBOUNDED, out=upper)[:, None]


@dataclass(frozen=True)
class BoundViolation:
    """The indices of the `areas` that violate a bound, and an `explanation` for the first of them."""

    areas: Ints
    explanation: str


def find_bound_violation(bound: BoundInvariant, person_counts: Histogram, level: Level) -> BoundViolation | None:
    """Return the areas of `level` whose `person_counts` violate `bound`, or None if there are none."""
    lower, upper = bound.get_bounds(level)
    counts = person_counts.to_dense()
    is_above = (counts > upper) & (upper < UNBOUNDED)
    if not len(areas := np.flatnonzero(is_above | (counts < lower))):
        return None
    area = int(areas[0])
    comparison, limit = ("more", upper) if is_above[area, 0] else ("fewer", lower)
    cause = f"{level.name} {level.codes[area]} has {comparison} than {limit[area, 0]:,}"
    return BoundViolation(areas, f"{cause}, against the invariant: {bound.name}")
