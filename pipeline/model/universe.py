"""Universes: the types of unit that tables count, and how many units one person record can change."""

from dataclasses import dataclass
from typing import NamedTuple

from pipeline.model.table import Table

PERSONS, HOUSEHOLDS, HOUSING_UNITS = "persons", "households", "housing_units"


class Stability(NamedTuple):
    """One changed person record moves at most `unit_count` units, and at most `units_per_cell` in or out of a cell.

    An entire household has at most `units_per_household` units, or one for each member if that is None.
    """

    unit_count: int
    units_per_cell: int
    units_per_household: int | None = None

    @classmethod
    def from_join(cls, max_members: int) -> Stability:
        """Return the stability of persons by household attributes, with at most `max_members` in each household.

        A changed person changes only the household that they leave and the one that they enter. The counted members of
        each are replaced by at most `max_members` others, and both groups can leave one cell and enter another.
        """
        return cls(2 * max_members, 2 * max_members, max_members)


_STABILITIES = {
    PERSONS: Stability(unit_count=1, units_per_cell=1),
    # A person who moves can change the size or type of both households, and in the same way.
    HOUSEHOLDS: Stability(unit_count=2, units_per_cell=2, units_per_household=1),
    # A person who moves can vacate one unit and occupy another. Within one area the two changes cancel.
    HOUSING_UNITS: Stability(unit_count=2, units_per_cell=1, units_per_household=1),
}


@dataclass(frozen=True, eq=False)
class Universe:
    """The units called `name`, and the published `tables` that count them."""

    name: str
    tables: tuple[Table, ...]

    @property
    def stability(self) -> Stability:
        """The bound on how one changed person record can change these units."""
        return _STABILITIES[self.name]

    @property
    def has_own_records(self) -> bool:
        """Whether its units come from their own file, with their own attributes and no amounts."""
        return self.name not in (PERSONS, HOUSEHOLDS)
