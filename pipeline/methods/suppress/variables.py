"""The suppression problem by variable of the equations, from which the subproblems of the search are cut."""

import numpy as np
from scipy import sparse

from geography.arrays import Bools, Floats, Ints
from pipeline.methods.suppress.beam_search import LIMITS, MIN_COST, VARIABLE
from pipeline.methods.suppress.costs import compute_balanced_costs
from pipeline.methods.suppress.equations import build_equations
from pipeline.methods.suppress.local_search import NEEDS, STATUS
from pipeline.methods.suppress.presolve import list_presolve_witnesses
from pipeline.methods.suppress.problem import Problem
from pipeline.methods.suppress.search import Solution, Subproblem
from pipeline.steps.audit.violations import compute_coverage


class VariableModel:
    """The requirements and the pattern so far. A variable has the strictest requirements of its cells.

    Attributes:
        is_unprotected: Whether each variable has a requirement without a witness.
        witnesses: For each measure, batches of witnesses with shape [witness, base cell].
    """

    def __init__(self, problem: Problem, costs: Floats, is_thorough: bool) -> None:
        system, measures, self._is_thorough = problem.system, problem.measures, is_thorough
        self._problem, self._equations = problem, build_equations(system)
        self._published_variables = self._equations.variable_of_cell[: system.published_count]
        self._base_variables = self._equations.variable_of_cell[problem.base_cells]
        size = self._equations.matrix.shape[1]
        self._costs, self._balanced_costs = map(self._merge_costs, (costs, compute_balanced_costs(problem)))
        self._is_published = np.bincount(self._published_variables, minlength=size) > 0
        self._limits, self._needs = np.zeros((len(measures), size), LIMITS), np.zeros((len(measures), size), NEEDS)
        for measure, limits, needs in zip(measures, self._limits, self._needs, strict=True):
            insiders, values = measure.insiders, self._merge_cells(measure.values)
            limits["capacity"] = values - self._merge_cells(measure.floors)
            limits["known_capacity"] = values - self._merge_cells(np.maximum(measure.floors, insiders.minima))
            limits["owner"] = self._merge_cells(insiders.owners + 1) - 1
            limits["is_exact"] = self._merge_cells(insiders.is_exact)
            limits["is_fixed"] = self._merge_cells(measure.is_fixed)
            needs["must_vary"] = measure.must_vary
            needs["increase"] = self._merge_cells(measure.upper_targets - measure.values)
            needs["decrease"] = self._merge_cells(measure.values - measure.lower_targets)
            needs["resists_insiders"] = self._merge_cells(measure.resists_insiders)
        self.is_unprotected = self._merge_cells(problem.is_sensitive)
        self._is_null = self.is_unprotected | ~self._is_published
        is_empty = self._merge_cells(measures[0].values) == 0
        self._is_locked = is_empty & ~self._is_null & (not problem.settings.group_disclosure)
        self.witnesses: list[list[sparse.csr_array]] = [[] for _ in measures]
        self._apply_presolve()

    def list_variables(self, first_base: int, end_base: int) -> Ints:
        """Return the variables whose base cells all lie in that half-open range."""
        first, end = np.searchsorted(self._equations.first_bases, np.array([first_base, end_base], np.int32))
        indices: Ints = first + np.flatnonzero(self._equations.last_bases[first:end] < end_base)
        return indices

    def create_subproblem(self, indices: Ints) -> Subproblem:
        """Return the subproblem in which only the variables at `indices` can change."""
        equations, needs = self._equations, self._needs.take(indices, axis=1)
        columns = equations.matrix[:, indices]
        rows, entries = np.unique(columns.indices, return_inverse=True)
        variables, statuses = np.zeros(len(indices), VARIABLE), np.zeros(len(indices), STATUS)
        variables["cost"], balanced_costs = self._costs[indices], self._balanced_costs[indices]
        variables["is_null"], variables["is_locked"] = self._is_null[indices], self._is_locked[indices]
        statuses["is_secondary"], statuses["must_vary"] = ~variables["is_null"], self._is_published[indices]
        statuses["is_pending"], statuses["last_entry"] = self.is_unprotected[indices] | statuses["is_secondary"], -1
        # Published variables go first, so that the others can reuse their nulls, and fine ones before coarse ones.
        extents = equations.last_bases[indices] - equations.first_bases[indices]
        return Subproblem(
            matrix=sparse.csc_array((columns.data, entries, columns.indptr), (len(rows), len(indices))),
            variables=variables,
            statuses=statuses,
            limits=self._limits.take(indices, axis=1),
            needs=needs,
            collude=np.array([measure.insiders.collude for measure in self._problem.measures]),
            order=np.lexsort((-needs["increase"][-1], -balanced_costs, extents, ~statuses["must_vary"])),
            balanced_costs=balanced_costs,
            slice_count=self._problem.system.cells_of_base.shape[1],
            count_measure_count=sum(measure.name == "count" for measure in self._problem.measures),
            extra_pass_count=self._problem.settings.extra_passes,
            is_thorough=self._is_thorough,
        )

    def add_solution(self, indices: Ints, solution: Solution) -> int:
        """Store the `solution` for the variables at `indices`, and return the number of them that it protects."""
        protected_count = int((self.is_unprotected[indices] & ~solution.is_unprotected).sum())
        self._is_null[indices], self.is_unprotected[indices] = solution.is_null, solution.is_unprotected
        first_bases = self._equations.first_bases[indices]
        base_columns = np.flatnonzero(self._base_variables[first_bases] == indices)
        for batches, witnesses in zip(self.witnesses, solution.witnesses, strict=True):
            changes, shape = witnesses[:, base_columns], (witnesses.shape[0], len(self._base_variables))
            batches.append(
                sparse.csr_array((changes.data, first_bases[base_columns[changes.indices]], changes.indptr), shape)
            )
        return protected_count

    def suppress_containing_cells(self) -> int:
        """Protect the unprotected variables by suppressing every cell that contains one of their base cells.

        That always works, at a high cost. The audit finds the witnesses. Returns the number of such variables.
        """
        system, variable_of_cell = self._problem.system, self._equations.variable_of_cell
        if not self.is_unprotected.any():
            return 0
        variables_of_base = np.append(variable_of_cell, -1)[system.cells_of_base]
        is_empty = self._merge_cells(self._problem.measures[0].values) == 0
        # An empty variable needs its empty base cells, and any other only those that have units.
        is_needed = np.append(self.is_unprotected, False)[variables_of_base]
        is_needed &= (system.base_counts > 0)[:, None] | np.append(is_empty, False)[variables_of_base]
        containing = variables_of_base[is_needed.any(axis=1)]
        self._is_null[containing[containing >= 0]] = True
        return int(self.is_unprotected.sum())

    def get_suppressed_cells(self) -> Bools:
        """Return whether each published cell is null."""
        return self._is_null[self._published_variables]

    def _apply_presolve(self) -> None:
        """Store the witnesses that need no null, and remove the requirements that they meet from the search."""
        problem = self._problem
        no_nulls, candidates = np.zeros(problem.system.published_count, bool), list_presolve_witnesses(problem)
        for index, batches in candidates.items():
            measure, needs = problem.measures[index], self._needs[index]
            coverage = compute_coverage(problem.system, measure, no_nulls, batches)
            needs["increase"] *= self._merge_cells(coverage.find_unmet_cells())
            needs["decrease"] *= self._merge_cells(coverage.minima > measure.lower_targets)
            self.witnesses[index] += batches
        if candidates:
            self.is_unprotected &= ((self._needs["increase"] > 0) | (self._needs["decrease"] > 0)).any(axis=0)

    def _merge_costs(self, costs: Floats) -> Floats:
        """Return the cost of each variable, relative to a typical cell, from the `costs` of the published cells."""
        typical_cost = np.median(costs[costs > 0]) if costs.any() else 1
        totals = np.bincount(self._published_variables, costs, self._equations.matrix.shape[1])
        merged: Floats = np.maximum(totals / typical_cost, MIN_COST)
        return merged

    def _merge_cells(self, values: Ints) -> Ints:
        """Return the maximum of the non-negative `values` over the cells of each variable."""
        maxima = np.zeros(self._equations.matrix.shape[1], values.dtype)
        np.maximum.at(maxima, self._equations.variable_of_cell, values)
        return maxima
