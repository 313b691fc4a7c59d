"""Protection requirements: the interface between a method's rules, its search and the audit."""

from typing import NamedTuple

import numpy as np

from geography.arrays import Bools, Floats, Ints


class Insiders(NamedTuple):
    """What contributors know of the cells. Each array has one entry per cell.

    An insider is the largest contributor of a base cell, and has that base cell's index. The insider
    `owners[cell]`, if that is not -1, knows that the cell is at least `minima[cell]`, and where `is_exact[cell]`,
    that it has its true value. If `collude` is set, all insiders share their knowledge.
    """

    owners: Ints
    minima: Ints
    is_exact: Bools
    collude: bool = False


class Requirements(NamedTuple):
    """The protection intervals of one measure, counts or sums. All arrays but `base_values` have one entry per cell.

    Every reader knows that a cell is at least its entry in `floors`. Each cell needs a witness in which it is at
    most `lower_targets`, and one in which it is at least `upper_targets`. Where `resists_insiders` is set, the upper
    target must also be reached given the knowledge of each insider other than the cell's owner. No witness may
    change a cell where `is_fixed` is set. If `must_vary` is set, each suppressed cell must change in some witness.
    """

    name: str
    base_values: Ints
    values: Ints
    floors: Ints
    lower_targets: Ints
    upper_targets: Ints
    resists_insiders: Bools
    insiders: Insiders
    is_fixed: Bools
    must_vary: bool = True

    @property
    def is_sensitive(self) -> Bools:
        """Whether the protection interval of each cell is wider than its value."""
        return self.lower_targets < self.upper_targets

    def compute_change_bounds(self, cells: Ints, insiders: Ints) -> tuple[Floats, Floats]:
        """Return the lower and upper bounds on the change of each of `cells`, given the knowledge of `insiders`."""
        is_known = np.isin(self.insiders.owners[cells], insiders)
        minima = np.maximum(self.floors[cells], self.insiders.minima[cells] * is_known)
        max_changes = np.where(self.is_fixed[cells] | (is_known & self.insiders.is_exact[cells]), 0, np.inf)
        return np.where(self.is_fixed[cells], 0.0, minima - self.values[cells]), max_changes
