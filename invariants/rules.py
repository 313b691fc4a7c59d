"""The numeric form of an invariant: limits on sums of cells, in every area of one level."""

from dataclasses import dataclass

from geography.arrays import Ints

UNBOUNDED = 2**31 - 1  # an upper limit that never binds: above the largest accepted population


class InvariantError(ValueError):
    """The invariants cannot be guaranteed together."""


@dataclass(frozen=True, eq=False)
class Rule:
    """In each area at `depth`, the cells with `row_of_cell == r` sum to between `lower` and `upper` at [area, r]."""

    name: str
    depth: int
    row_of_cell: Ints
    lower: Ints
    upper: Ints
