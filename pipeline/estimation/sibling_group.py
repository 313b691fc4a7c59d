"""Estimation of one sibling group: fit, round, and repair where the rules are not a network."""

from dataclasses import dataclass, field

import numpy as np

from geography.arrays import Floats, Ints
from invariants import UNBOUNDED, Limits
from invariants.repair import find_nearest_feasible
from invariants.rounding import PartitionChain, round_sibling_group
from pipeline.estimation.fit import fit_sibling_group
from pipeline.estimation.likelihood import Likelihood
from pipeline.estimation.linear import Precision
from pipeline.estimation.prior.hints import Hints
from pipeline.estimation.prior.posterior import Posterior
from pipeline.estimation.prior.state import Prior
from pipeline.estimation.solver_status import SolverLimits, SolverStatus

MAX_PRIOR_CELLS = 1000  # with more, the prior's small errors per cell accumulate in the totals, and it is slow
_TOTAL_BAND = 0.1  # how far the 2020 method lets its second pass move the totals of its first
_TOTAL_WEIGHT = 3  # in rounding, a sibling's total counts as much as three of its other sums
_TOTALS_FIRST_WEIGHT = 1000  # so large that totals are in effect rounded in a separate pass


@dataclass(frozen=True, eq=False)
class SiblingGroup:
    """The children of one parent, with all inputs to the estimation of their counts."""

    likelihood: Likelihood
    areas: slice  # among the areas of `likelihood`
    first_area: int  # the index of the first sibling in its level
    cells: Ints  # those that may be nonzero, sorted by block
    parent: Ints | None  # the parent's counts in `cells`; None for the root
    limits: Limits
    chain: PartitionChain
    hints: Hints
    solver_limits: SolverLimits
    statuses: set[SolverStatus] = field(default_factory=set)  # filled by `estimate_counts`

    def create_posterior(self) -> Posterior:
        """Return the initial state of expectation propagation. The group must have a parent."""
        assert self.parent is not None
        return Posterior(self.likelihood, self.areas, self.cells, self.parent, self.limits, self.hints)

    def estimate_counts(self, totals_first: bool, prior: Prior | None) -> Ints:
        """Return integer counts [sibling, position] that sum to the parent and satisfy the limits.

        Args:
            totals_first: Whether to fit and round the totals before the cells, as the 2020 method does.
            prior: The prior for posterior means; None for least squares.
        """
        system = self.limits.system
        fit_limits = self._constrain_totals() if totals_first else self.limits
        means = self._compute_posterior_means(prior) if prior else None
        counts = self._round_counts(self._fit_counts(fit_limits) if means is None else means, self.limits, totals_first)
        if self.chain.has_all_rows and not self.limits.components:
            return counts
        atoms = self._sum_by_atom(counts)
        sums = system.sum_rows(atoms)
        if not self.limits.components and ((self.limits.lower <= sums) & (sums <= self.limits.upper)).all():
            return counts
        parent_atoms = None if self.parent is None else atoms.sum(axis=0)
        time_limit = self.solver_limits.deterministic_time_limit
        feasible, is_optimal = find_nearest_feasible(atoms, self.limits, parent_atoms, time_limit)
        if not is_optimal:
            self.statuses.add(SolverStatus.REPAIR_NOT_OPTIMAL)
        if (feasible == atoms).all():
            return counts
        # With the atoms fixed, the limits of the groups are implied, and the remaining problem is a network.
        fixed = self.limits.with_rows(slice(None), np.zeros(1), np.full(1, UNBOUNDED))
        fixed = fixed.with_rows(slice(system.atom_count), feasible, feasible)
        return self._round_counts(self._fit_counts(fixed), fixed, totals_first)

    def _compute_posterior_means(self, prior: Prior) -> Floats | None:
        if len(self.cells) > MAX_PRIOR_CELLS:
            self.statuses.add(SolverStatus.PRIOR_TOO_MANY_CELLS)
            return None
        means = self.create_posterior().compute_means(prior)
        if means is None:
            self.statuses.add(SolverStatus.PRIOR_NOT_CONVERGED)
        return means

    def _run_solver(self, precision: Precision, information: Floats, parent: Ints | None, limits: Limits) -> Floats:
        fit = fit_sibling_group(precision, information, parent, limits, self.solver_limits.iteration_limit)
        if not fit.has_converged:
            self.statuses.add(SolverStatus.FIT_NOT_CONVERGED)
        return fit.counts

    def _fit_counts(self, limits: Limits) -> Floats:
        likelihood = self.likelihood
        precision = likelihood.structure.create_precision(likelihood.terms, likelihood.term_set[self.areas], self.cells)
        return self._run_solver(precision, likelihood.compute_information(self.areas, self.cells), self.parent, limits)

    def _round_counts(self, fit: Floats, limits: Limits, totals_first: bool) -> Ints:
        weight = _TOTALS_FIRST_WEIGHT if totals_first else _TOTAL_WEIGHT
        return round_sibling_group(fit, self.cells, self.parent, limits, self.chain, weight, self.first_area)

    def _constrain_totals(self) -> Limits:
        """Return limits that keep the totals near a fit to the total queries alone: the 2020 method's first pass."""
        likelihood, system = self.likelihood, self.limits.system
        structure, layout = likelihood.structure, likelihood.layout
        weights = layout.precisions * structure.is_total[layout.query_indices]
        profile = layout.profile[self.areas].astype(np.int64)
        if self.parent is None or not weights[profile].any(axis=1).all():
            return self.limits
        # Totals and limits do not distinguish the cells of an atom, so one cell represents each.
        parent = self._sum_by_atom(self.parent[None])[0]
        atoms = np.flatnonzero(parent)
        atoms = atoms[np.argsort(structure.block_of_cell[system.example_cells[atoms]])]
        cells = system.example_cells[atoms]
        information = likelihood.compute_information(self.areas, cells, weights)
        precision = structure.create_precision(structure.compute_terms(layout.query_indices, weights), profile, cells)
        totals = self._run_solver(precision, information, parent[atoms], self.limits).sum(axis=1)
        lower, upper = self.limits.lower[:, system.total_row], self.limits.upper[:, system.total_row]
        band = (np.clip(totals + sign * _TOTAL_BAND, lower, upper) for sign in (-1, 1))
        return self.limits.with_rows(system.total_row, *band)

    def _sum_by_atom(self, counts: Ints) -> Ints:
        system = self.limits.system
        atoms = np.zeros((system.atom_count, len(counts)), np.int64)
        np.add.at(atoms, system.atom_of_cell[self.cells], counts.T)
        return atoms.T
