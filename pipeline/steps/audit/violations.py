"""Decides whether the published cells meet the protection requirements. It does not depend on how they were chosen.

A *witness* is a set of alternative tables, given as integer changes to the base cells, and so additive by construction.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from scipy import sparse

from geography.arrays import Bools, Ints, iterate_slices
from pipeline.steps.audit.coverage import NO_INSIDERS, WitnessCoverage
from pipeline.steps.audit.requirements import Requirements
from pipeline.steps.cell_system import CellSystem
lazy from invariants.programs import solve_linear_program

_BATCH_SIZE = 1 << 16  # witnesses that are checked at once


class Violation(NamedTuple):
    """A reader can bound `cell` inside its protection interval, or compute a suppressed `cell` exactly."""

    cell: int
    cause: Literal["upper bound", "upper bound for an insider", "lower bound", "exact value"]


def find_violations(
    system: CellSystem, requirements: Requirements, suppressed: Bools, hints: Iterable[sparse.csr_array] = ()
) -> Iterator[Violation]:
    """Yield each requirement that the pattern fails.

    `suppressed` has one entry per published cell of `system`. The reader knows all other published cells, and that
    every combination of areas and categories that is not a base cell is empty. Each of `hints` has candidate
    witnesses, with shape [witness, base cell].

    A requirement is met only by a witness that passes a check in integer arithmetic, and is violated only if an
    integer program over all base cells is infeasible. So `hints` affect the running time and never the result.
    """
    audit = _Audit(system, requirements, suppressed, hints)
    coverage = audit.coverage
    for cell in np.flatnonzero(coverage.find_unmet_cells()).tolist():
        value = requirements.values[cell]
        while (insiders := coverage.find_unmet_insiders(cell)) is not None:
            if not audit.can_change(cell, requirements.upper_targets[cell] - value, insiders):
                yield Violation(cell, "upper bound for an insider" if len(insiders) else "upper bound")
                break
        target = requirements.lower_targets[cell]
        if coverage.minima[cell] > target and not audit.can_change(cell, target - value):
            yield Violation(cell, "lower bound")
    if not requirements.must_vary:
        return
    for cell in np.flatnonzero(suppressed & (coverage.minima == coverage.maxima)[: len(suppressed)]).tolist():
        is_constant = coverage.minima[cell] == coverage.maxima[cell]
        if is_constant and not audit.can_change(cell, 1) and not audit.can_change(cell, -1):
            yield Violation(cell, "exact value")


def compute_coverage(
    system: CellSystem, requirements: Requirements, suppressed: Bools, hints: Iterable[sparse.csr_array]
) -> WitnessCoverage:
    """Return the coverage of the valid `hints` alone. The arguments are as in `find_violations`."""
    return _Audit(system, requirements, suppressed, hints).coverage


class _Audit:
    def __init__(
        self, system: CellSystem, requirements: Requirements, suppressed: Bools, hints: Iterable[sparse.csr_array]
    ) -> None:
        self._system, self._requirements = system, requirements
        self.coverage = WitnessCoverage(requirements)
        self._is_visible = np.append(~suppressed, np.zeros(system.size - system.published_count, bool))
        self._memberships = system.create_membership_matrix()
        for witnesses in hints:
            for rows in iterate_slices(witnesses.shape[0], _BATCH_SIZE):
                self.accept_witnesses(witnesses[rows])

    @cached_property
    def _free_bases(self) -> Ints:
        """The base cells that are not alone in a visible cell."""
        fixes_base = self._is_visible & (self._memberships.sum(axis=0) == 1)
        return np.flatnonzero(self._memberships @ fixes_base == 0)

    @cached_property
    def _free_members(self) -> sparse.csr_array:
        """The memberships, with shape [cell, free base cell]."""
        return sparse.csr_array(self._memberships[self._free_bases].T, dtype=float)

    def accept_witnesses(self, witnesses: sparse.csr_array, insiders: Ints = NO_INSIDERS) -> bool:
        """Record those `witnesses` that agree with the release and with what `insiders` know. Return whether all do."""
        if witnesses.dtype.kind != "i":
            return False
        witnesses = witnesses.astype(np.int64)
        witnesses.sum_duplicates()
        is_valid = np.ones(witnesses.shape[0], bool)
        rows, bases = witnesses.tocoo().coords
        is_valid[rows[self._requirements.base_values[bases] + witnesses.data < 0]] = False
        changes = witnesses @ self._memberships
        changes.eliminate_zeros()
        rows, cells = changes.tocoo().coords
        lower, upper = self._requirements.compute_change_bounds(cells, insiders)
        is_valid[rows[self._is_visible[cells] | (changes.data < lower) | (changes.data > upper)]] = False
        self.coverage.add_witnesses(changes if is_valid.all() else changes[np.flatnonzero(is_valid)])
        return bool(is_valid.all())

    def can_change(self, cell: int, change: int, insiders: Ints = NO_INSIDERS) -> bool:
        """Return whether a witness changes `cell` by `change`, or further in that direction, and record it if so."""
        matrix, bases = self._free_members, self._free_bases
        members = matrix.indices[matrix.indptr[cell] : matrix.indptr[cell + 1]]
        lower, upper = self._requirements.compute_change_bounds(np.arange(self._system.size), insiders)
        lower[self._is_visible] = upper[self._is_visible] = 0
        if change > 0:
            lower[cell] = max(lower[cell], change)
        else:
            upper[cell] = min(upper[cell], change)
        if lower[cell] > upper[cell] or not len(members):
            return False
        rows = np.flatnonzero(np.diff(matrix.indptr))
        # The variables are the increase and the decrease of each base cell, then the change of each cell.
        equations = sparse.hstack([matrix[rows], -matrix[rows], -sparse.eye_array(len(rows))], format="csr")
        costs = np.append(np.ones(2 * len(bases)), np.zeros(len(rows)))
        minima = np.append(np.zeros(2 * len(bases)), lower[rows])
        maxima = np.concatenate([np.full(len(bases), np.inf), self._requirements.base_values[bases], upper[rows]])
        for integer_count in (0, 2 * len(bases)):  # the relaxation usually has an integer optimum
            solution = solve_linear_program(costs, equations, np.zeros(len(rows)), minima, maxima, integer_count)
            if solution is None:
                return False
            changes = np.rint(solution[: len(bases)] - solution[len(bases) : 2 * len(bases)]).astype(np.int64)
            witness = sparse.csr_array((changes, bases, [0, len(bases)]), (1, self._memberships.shape[0]))
            if lower[cell] <= changes[members].sum() <= upper[cell] and self.accept_witnesses(witness, insiders):
                return True
        raise ArithmeticError("the solution of the audit's integer program violates its constraints")
