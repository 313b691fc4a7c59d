"""Finds witnesses: other values of some cells that agree with all that a release publishes exactly.

An audit accepts a release only on the strength of witnesses, and its work has deterministic limits.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
lazy from ortools.sat.python import cp_model
lazy from scipy import optimize, sparse

from geography.arrays import Bools, Floats, Ints
from invariants.solver_limits import TIME_LIMIT_VARIABLE, SolverLimitError, read_time_limit
from pipeline.errors import InputError
lazy from invariants.repair import create_solver

MAX_CONSTRAINT_COUNT = 30_000  # of one program
MAX_SOLVED_CELLS = 5_000_000  # summed over the solver calls for one program
MAX_DETERMINISTIC_TIME = 20.0  # of CP-SAT, summed in the same way
_MIN_CALL_CELLS = 1000  # the overhead of one call
_ATTEMPT_TIME = 1.0  # the deterministic time of a call that may fail without a proof
_INFEASIBLE_STATUS = 2

type _Matrix = sparse.csr_array  # a class evaluates its annotations, which would import scipy.sparse at start-up


class AuditLimitError(InputError):
    """An audit reached one of its limits without a proof of protection. The message names the limit."""


class Constraints(NamedTuple):
    """`lower <= matrix @ x <= upper`, where `matrix` has integer entries and a bound may be infinite."""

    matrix: _Matrix
    lower: Floats
    upper: Floats

    @classmethod
    def from_blocks(cls, blocks: Sequence[Constraints]) -> Self:
        """Concatenate the rows of `blocks`."""
        matrices, lower, upper = zip(*blocks, strict=True)
        return cls(sparse.vstack(matrices, format="csr"), np.concatenate(lower), np.concatenate(upper))

    def is_solution(self, values: Floats) -> bool:
        """Whether `values` satisfy every row, with no tolerance."""
        sums = self.matrix @ values
        return bool(((self.lower <= sums) & (sums <= self.upper)).all())


class WitnessSolver:
    """Solves the variants of one program, and raises `AuditLimitError` once they exceed the limits together."""

    def __init__(self) -> None:
        self._solved_cells, self._deterministic_time = 0, 0.0

    def solve_linear(
        self, constraints: Constraints, lower: Floats, is_allowed: Bools, targets: Ints, thresholds: Floats | int
    ) -> Floats | None:
        """Return the x >= `lower` that maximises the sum of min(x, `thresholds`) over `targets`, or None.

        None means that `constraints` are infeasible. Outside `is_allowed`, which includes `targets`, x is `lower`.
        """
        if (row_count := len(constraints.lower)) > MAX_CONSTRAINT_COUNT:
            raise AuditLimitError(
                f"has {row_count:,} constraints, above the limit of {MAX_CONSTRAINT_COUNT:,} in one area"
            )
        self._charge_cells(size := len(lower))
        columns = np.append(np.arange(size), targets)  # a second column for each target's value up to its threshold
        column_lower, column_upper = lower[columns], np.where(is_allowed, np.inf, lower)[columns]
        column_lower[targets], column_upper[size:] = 0, thresholds
        result = optimize.milp(
            -(np.arange(len(columns)) >= size).astype(float),
            bounds=optimize.Bounds(column_lower, column_upper),
            constraints=optimize.LinearConstraint(constraints.matrix[:, columns], constraints.lower, constraints.upper),
            options={"time_limit": read_time_limit()},
        )
        if result.status == _INFEASIBLE_STATUS:
            return None
        if not result.success:
            raise SolverLimitError(f"the audit of exact tables stopped: {result.message}. Raise {TIME_LIMIT_VARIABLE}")
        return np.bincount(columns, result.x)

    def solve_integer(
        self, constraints: Constraints, upper: Ints, hint: Floats, targets: Ints, threshold: int, *, needs_proof: bool
    ) -> Floats | None:
        """Return integers from 0 to `upper` in which one or, if possible, more of `targets` reach `threshold`.

        Returns None if there are none or, without `needs_proof`, if a short search from `hint` finds none.
        """
        columns = np.flatnonzero(upper)
        self._charge_cells(len(columns))
        model: Any = cp_model.CpModel()
        variables = [model.new_int_var(0, limit, "") for limit in upper[columns].tolist()]
        for variable, value in zip(variables, hint[columns].astype(np.int64).tolist(), strict=True):
            model.add_hint(variable, value)
        matrix = constraints.matrix[:, columns].astype(np.int64)
        bounds = np.clip([constraints.lower, constraints.upper], -(2**60), 2**60).astype(np.int64)
        for row in np.flatnonzero((np.diff(matrix.indptr) > 0) | (bounds[0] > 0) | (bounds[1] < 0)):
            entries = slice(matrix.indptr[row], matrix.indptr[row + 1])
            terms = [variables[index] for index in matrix.indices[entries].tolist()]
            total = cp_model.LinearExpr.weighted_sum(terms, matrix.data[entries].tolist())
            model.add_linear_constraint(total, *bounds[:, row].tolist())
        if len(targets):
            indicators = [model.new_bool_var("") for _ in targets]
            for index, indicator in zip(np.searchsorted(columns, targets).tolist(), indicators, strict=True):
                model.add(variables[index] >= threshold * indicator)
            model.add_bool_or(indicators)
            model.maximize(cp_model.LinearExpr.sum(indicators))
        remaining_time = max(MAX_DETERMINISTIC_TIME - self._deterministic_time, 0)
        solver = create_solver(remaining_time if needs_proof else min(remaining_time, _ATTEMPT_TIME))
        solver.parameters.relative_gap_limit = 1
        status = solver.solve(model)
        self._deterministic_time += solver.response_proto.deterministic_time
        if status in (cp_model.OPTIMAL, cp_model.FEASIBLE):
            return np.bincount(columns, [solver.value(variable) for variable in variables], len(upper))
        if status != cp_model.INFEASIBLE and (needs_proof or remaining_time <= _ATTEMPT_TIME):
            raise AuditLimitError(f"needs more than the limit of {MAX_DETERMINISTIC_TIME:g} units of CP-SAT time")
        return None

    def _charge_cells(self, cell_count: int) -> None:
        self._solved_cells += max(cell_count, _MIN_CALL_CELLS)
        if self._solved_cells > MAX_SOLVED_CELLS:
            raise AuditLimitError(f"needs more than the limit of {MAX_SOLVED_CELLS:,} cells over all solver calls")
