"""The least weighted absolute change of non-negative counts that satisfies linear constraints."""

from itertools import pairwise, starmap
from typing import Any, NamedTuple

import numpy as np
lazy from ortools.sat.python import cp_model
lazy from scipy import optimize, sparse

from geography.arrays import Floats
from invariants.repair import solve_within_limit
from pipeline.estimation.adaptive.problem import SparseMatrix

_DECIMALS = 6  # of a real solution; the further ones are rounding errors
_MAX_DISTANCE = 16  # by which an integer move may exceed the largest real one
_COST_SCALE = 50  # CP-SAT has integer costs
_TIME_LIMIT, _TIME_PER_VARIABLE = 0.2, 1e-4  # in deterministic time


class MoveProgram(NamedTuple):
    """Moves of the integer `counts` cost `costs` per unit, and each unit of a count earns its entry of `rewards`.

    The constraints are `lower <= matrix @ counts <= upper`, which counts of 0 must satisfy.
    """

    counts: Floats
    costs: Floats
    rewards: Floats
    matrix: SparseMatrix
    lower: Floats
    upper: Floats

    def solve_relaxation(self) -> Floats:
        """Return the optimal real counts."""
        sums = self.matrix @ self.counts
        result = optimize.milp(  # the variables are the increases, and then the decreases
            self._stack_costs(),
            bounds=optimize.Bounds(0, np.append(np.full(len(self.counts), np.inf), self.counts)),
            constraints=(sparse.hstack([self.matrix, -self.matrix]), self.lower - sums, self.upper - sums),
        )
        if not result.success:
            raise ArithmeticError(
                f"the linear program on {len(self.counts):,} adaptive counts failed: {result.message}"
            )
        counts: Floats = self.counts + np.subtract(*result.x.reshape(2, -1)).round(_DECIMALS)
        return counts

    def solve_integers(self, relaxed: Floats) -> Floats:
        """Return the best integer counts that CP-SAT finds in a fixed time, with moves like those to `relaxed`."""
        max_move, sums = int(np.abs(relaxed - self.counts).max()) + _MAX_DISTANCE, self.matrix @ self.counts
        model: Any = cp_model.CpModel()
        limits = np.append(np.full(len(self.counts), max_move), np.minimum(self.counts, max_move)).astype(np.int64)
        moves = np.array([model.new_int_var(0, limit, "") for limit in limits.tolist()])
        matrix = sparse.hstack([self.matrix, -self.matrix], "csr", np.int64)
        bounds = np.maximum(self.lower - sums, -limits.sum()).astype(np.int64), (self.upper - sums).astype(np.int64)
        for row, low, high in zip(starmap(slice, pairwise(matrix.indptr)), *bounds, strict=True):
            terms = cp_model.LinearExpr.weighted_sum(list(moves[matrix.indices[row]]), matrix.data[row].tolist())
            model.add_linear_constraint(terms, int(low), int(high))
        costs = np.ceil(_COST_SCALE * self._stack_costs()).astype(np.int64)
        model.minimize(cp_model.LinearExpr.weighted_sum(list(moves), costs.tolist()))
        if not (solver := solve_within_limit(model, _TIME_LIMIT + _TIME_PER_VARIABLE * len(moves))):
            raise ArithmeticError(f"{len(self.counts):,} adaptive counts have no integer solution within {max_move}")
        counts: Floats = self.counts + np.subtract(*np.reshape([solver.value(move) for move in moves], (2, -1)))
        return counts

    def _stack_costs(self) -> Floats:
        return np.concatenate([self.costs - self.rewards, self.costs + self.rewards])
