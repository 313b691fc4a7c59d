"""The p% rule on the absolute values of an amount: in single cells, and under linear constraints on their sums."""

from typing import NamedTuple, Self

import numpy as np
lazy from scipy import sparse

from geography.arrays import Bools, Floats, Ints
from pipeline.model import HOUSEHOLDS
from pipeline.model.records import AMOUNT, HOUSEHOLD, Records
from pipeline.steps.magnitude import compute_contributions
from pipeline.steps.witness_solver import Constraints, WitnessSolver

DOMINANCE_PERCENT = 10  # the p of the p% rule
_MAX_SCALE_RATIO = 1000.0  # between the values of one program, so that the solver's absolute tolerance is negligible
_TOLERANCE = 1e-6  # relative to a deficit


class Contributions(NamedTuple):
    """For each record, the absolute contribution of each of its units, and the number of those that contribute."""

    values: Floats
    multiplicities: Ints

    @classmethod
    def from_records(cls, records: Records, universe: str, amount: str) -> Self:
        """Compute the contributions to sums of `amount`. That of a household is on its first record."""
        amounts = records.arrays[AMOUNT + amount]
        values, multiplicities = compute_contributions(records, amounts), records.counts * ~np.isnan(amounts)
        if universe != HOUSEHOLDS:
            return cls(np.abs(values) / records.counts, multiplicities)
        households = records.arrays[HOUSEHOLD]
        has_amount = (np.bincount(households, multiplicities) > 0)[households]
        return cls(np.abs(np.bincount(households, values))[households], records.get_unit_counts(universe) * has_amount)

    def take_rows(self, indices: Ints) -> Contributions:
        """Return those of the records at `indices`."""
        return Contributions(self.values[indices], self.multiplicities[indices])


class CellSums(NamedTuple):
    """The total and the two largest contributions of each cell, and whether it has a contributor."""

    totals: Floats
    largest: Floats
    second: Floats
    is_occupied: Bools

    @classmethod
    def from_contributions(cls, contributions: Contributions, cells: Ints, cell_count: int = 0) -> Self:
        """Aggregate `contributions` by `cells`, of shape [record], to at least `cell_count` cells."""
        totals = np.bincount(cells, contributions.values * contributions.multiplicities, cell_count)
        rows = np.repeat(np.arange(len(cells)), contributions.multiplicities.clip(max=2))
        rows = rows[np.lexsort((-contributions.values[rows], cells[rows]))]
        sorted_cells, extremes = cells[rows], np.zeros((2, len(totals)))
        ranks = np.arange(len(rows)) - np.searchsorted(sorted_cells, sorted_cells)
        extremes[ranks[ranks < 2], sorted_cells[ranks < 2]] = contributions.values[rows[ranks < 2]]
        return cls(totals, extremes[0], extremes[1], np.bincount(sorted_cells, minlength=len(totals)) > 0)

    def compute_deficits(self, has_attacker: Bools | bool = True) -> Floats:
        """Return by how much each total falls short of protecting its largest contribution; at most 0 if it is safe.

        Where `has_attacker`, the second largest contributor subtracts their own value. A total of 0 is never safe.
        """
        remainders = self.totals - self.largest - self.second * has_attacker
        return np.where(self.is_occupied, np.maximum(DOMINANCE_PERCENT * self.largest / 100, 1) - remainders, 0)


def has_bounded_contribution(matrix: sparse.csr_array, sums: CellSums) -> bool:
    """Whether a contributor who knows `matrix @ sums.totals` can bound another's value from above to within p%.

    A witness that keeps the largest contribution in each of several cells is valid against all of their contributors.
    The attackers are therefore split in halves, and only for the targets that have no such witness.
    """
    solver, cell_count = WitnessSolver(), len(sums.totals)
    constraints = Constraints(matrix, zeros := np.zeros(matrix.shape[0]), zeros)  # on the changes of the totals

    def has_bounded_target(targets: Ints, attackers: Ints) -> bool:
        has_attacker = np.bincount(attackers, minlength=cell_count) > 0
        deficits, slacks = sums.compute_deficits(has_attacker), sums.totals - sums.largest * has_attacker
        targets, target_limit = targets[deficits[targets] > 0], len(targets)
        while len(targets):
            scale = deficits[targets].max()
            batch = targets[deficits[targets] * _MAX_SCALE_RATIO >= scale][:target_limit]
            lower, thresholds = -(slacks / scale).clip(0, _MAX_SCALE_RATIO), deficits[batch] / scale
            changes = solver.solve_linear(constraints, lower, np.ones(cell_count, bool), batch, thresholds)
            assert changes is not None  # the true totals are a solution
            if (is_reached := changes[batch] >= thresholds * (1 - _TOLERANCE)).any():
                targets = np.setdiff1d(targets, batch[is_reached])
            elif len(attackers) > 1:
                return any(has_bounded_target(targets, attackers[start::2]) for start in (0, 1))
            elif len(batch) == 1:
                return True
            else:
                target_limit = 1
        return False

    occupied_cells = np.flatnonzero(sums.is_occupied)
    return has_bounded_target(occupied_cells, occupied_cells)
