"""Weighted least squares for one sibling group, by ADMM.

Minimises the sum over siblings of x'Jx/2 - h'x, where counts are non-negative, sum to the parent's in each cell, and
satisfy each sibling's limits. One half-step solves each sibling's linear system; the other projects each cell's counts
onto the parent's count and clips each limited sum. The result sums exactly, and satisfies the limits approximately.

Residuals that are negligible in each cell can accumulate over a wide schema, so the stopping rule also bounds the
residual of every sum of a sibling's cells. Where margins are measured far better than cells, the linear systems are
ill-conditioned, so each round solves for the change from the counts of the previous one (iterative refinement).
"""

from itertools import chain, repeat
from typing import NamedTuple

import numpy as np

from geography.arrays import Floats, Ints, compile_kernel
from invariants import UNBOUNDED, Limits
from invariants.solver_limits import SolverLimitError
from pipeline.estimation.linear import Precision, factorise_matrix, gather_sums, scatter_sums, solve_system

TOLERANCE = 2e-3  # in persons, independent of the size of the counts
SUM_TOLERANCE = 0.1  # in persons, for any sum of one sibling's cells
ITERATION_LIMIT_VARIABLE = "TALLYVEIL_FIT_ITERATION_LIMIT"
DEFAULT_ITERATION_LIMIT = 50_000
_SUM_WEIGHT = TOLERANCE / SUM_TOLERANCE
# A fit that misses the tolerances is accepted if its residual is below either of these.
_ACCEPTED_PERSONS, _ACCEPTED_STANDARD_ERRORS = 0.5, 0.1
_RELAXATION = 1.6
_EQUALITY_PENALTY = 30.0  # relative to the step
_ROUND_ITERATIONS = (40, 40, 80, 160, 320, 640, 1280)  # iterations between updates of the step; the last value repeats
_EXCLUDED = -1e30  # the value to project for a cell that is fixed at zero


class Fit(NamedTuple):
    """The solution and the solver status."""

    counts: Floats  # [sibling, position]
    has_converged: bool  # False if it misses the tolerances, by an amount that is negligible against noise and rounding


class _Constraints(NamedTuple):
    """The constraints of one sibling group. `_initialise_solver` fills `usable` and `penalties`."""

    totals: Floats  # the parent's count by position; empty for the root
    layers: Ints  # as in `RowSystem.layers`
    lower: Floats  # [sibling, row]
    upper: Floats  # [sibling, row]
    usable: Floats  # [sibling, position]: 1 if the count may be nonzero, otherwise 0
    penalties: Floats  # [sibling, row], relative to the step; 0 for a row that cannot bind


class _State(NamedTuple):
    """The ADMM variables, which are [sibling, position] unless noted. Duals and shifts are scaled by 1 / step."""

    counts: Floats
    duals: Floats
    origin: Floats  # the counts from which the linear systems solve for a change
    right_side: Floats  # h minus the matrix of the linear system times `origin`
    row_values: Floats  # [sibling, row]
    row_duals: Floats  # [sibling, row]
    shifts: Floats  # [position]: the multiplier of the parent's count


def fit_sibling_group(
    precision: Precision,
    information: Floats,
    parent: Ints | None,
    limits: Limits,
    iteration_limit: int = DEFAULT_ITERATION_LIMIT,
) -> Fit:
    """Fit the counts of a sibling group in `precision.cells`.

    Args:
        precision: The matrix J of each sibling.
        information: The vector h of each sibling, [sibling, position].
        parent: The parent's count at each position; None for the root.
        limits: The limits of the siblings.
        iteration_limit: The maximum number of iterations. A fit that is returned does not depend on it.

    Raises:
        SolverLimitError: The residual is not acceptable within `iteration_limit`.
    """
    totals = np.zeros(0) if parent is None else parent.astype(float)
    lower, upper, layers = limits.lower.astype(float), limits.upper.astype(float), limits.system.layers
    counts, duals, origin, usable = (np.zeros(information.shape) for _ in range(4))
    row_values, row_duals, penalties = (np.zeros(lower.shape) for _ in range(3))
    constraints = _Constraints(totals, layers, lower, upper, usable, penalties)
    state = _State(counts, duals, origin, information, row_values, row_duals, np.zeros(len(precision.cells)))
    first_step, mean_precision = _initialise_solver(precision, constraints, counts, row_values)
    magnitude = np.abs(information).max() / first_step
    tolerance = TOLERANCE + (1e-14 * magnitude if parent is None else 1e-12 * totals.max())
    condition_number = 1 + mean_precision * len(precision.cells) / first_step
    needs_refinement = np.finfo(float).eps * magnitude * condition_number > _SUM_WEIGHT * TOLERANCE
    negligible_error = _ACCEPTED_STANDARD_ERRORS / np.sqrt(mean_precision)
    accepted_residual = max(_ACCEPTED_PERSONS, negligible_error, tolerance / _SUM_WEIGHT)
    step, iteration_count, residual = first_step, 0, np.inf
    for iterations in chain(_ROUND_ITERATIONS, repeat(_ROUND_ITERATIONS[-1])):
        iteration_count += iterations
        if iteration_count > iteration_limit:
            break
        is_unrefined = needs_refinement and iteration_count == _ROUND_ITERATIONS[0]
        if needs_refinement and not is_unrefined:
            state = state._replace(origin=counts.copy(), right_side=information - step * counts)
            _subtract_terms(state.right_side, counts, precision)
            _subtract_penalties(state.right_side, counts, step * penalties, precision.cells, layers)
        # With a larger step, the counts change less at the same distance from the optimum.
        dual_scale = max(1.0, step / first_step)
        residuals = _run_admm(precision, constraints, state, step, iterations, (tolerance, tolerance / dual_scale))
        primal_residual, dual_residual, sum_residual = residuals
        dual_residual *= dual_scale
        if primal_residual < tolerance and dual_residual < tolerance and not is_unrefined:
            return Fit(counts, has_converged=True)
        residual = max(primal_residual, dual_residual, sum_residual)
        if iteration_count >= sum(_ROUND_ITERATIONS) and residual < accepted_residual:
            return Fit(counts, has_converged=False)
        change = min(max(np.sqrt((primal_residual + tolerance / 10) / (dual_residual + tolerance / 10)), 0.2), 5.0)
        step *= change
        for multipliers in (duals, state.shifts, row_duals):
            multipliers /= change
    raise SolverLimitError(
        f"the least-squares fit did not converge within {iteration_limit:,} iterations: the residual is "
        f"{residual:.3g} persons, and {accepted_residual:.3g} is acceptable. Raise {ITERATION_LIMIT_VARIABLE}"
    )


@compile_kernel
def _initialise_solver(
    precision: Precision, constraints: _Constraints, counts: Floats, row_values: Floats
) -> tuple[float, float]:
    """Split the parent's counts evenly among the siblings, and return the first step and the mean diagonal of J."""
    terms, term_set, cells, classes = precision[:4]
    totals, layers, lower, upper, usable, penalties = constraints
    sibling_count, size = counts.shape
    active_counts = np.zeros(size)
    cell_trace = trace = usable_count = 0.0
    for sibling in range(sibling_count):
        for i in range(size):
            if upper[sibling, layers[-1, cells[i]]] > 0:
                usable[sibling, i] = 1
                active_counts[i] += 1
                usable_count += 1
                cell_class = classes[cells[i]]
                cell_trace += terms[term_set[sibling], 0, cell_class, cell_class]
                for term in range(terms.shape[1]):
                    trace += terms[term_set[sibling], term, cell_class, cell_class]
    sizes, max_sums = np.zeros(lower.shape[1]), np.zeros(lower.shape[1])
    for sibling in range(sibling_count):
        sizes[:], max_sums[:] = 0, 0
        for i in range(size):
            if usable[sibling, i]:
                counts[sibling, i] = totals[i] / active_counts[i] if len(totals) else 0.0
                for layer in range(len(layers)):
                    row = layers[layer, cells[i]]
                    if row >= 0:
                        sizes[row] += 1
                        max_sums[row] += totals[i] if len(totals) else UNBOUNDED
                        row_values[sibling, row] += counts[sibling, i]
        for row in range(len(sizes)):
            low, high = lower[sibling, row], upper[sibling, row]
            if sizes[row] and (low > 0 or high < min(max_sums[row], UNBOUNDED)):
                penalties[sibling, row] = _EQUALITY_PENALTY if high - low < 1 else 1 / sizes[row]
            row_values[sibling, row] = min(max(row_values[sibling, row], low), high)
    step = 1.5 * (cell_trace if cell_trace > 1e-6 * trace else trace) / max(usable_count, 1.0)
    return step if step > 0 else 1.0, trace / usable_count if trace > 0 else 1.0


@compile_kernel
def _subtract_terms(result: Floats, counts: Floats, precision: Precision) -> None:
    """Subtract J times each sibling's `counts` from `result`."""
    terms, term_set, cells, classes, _, keys, _ = precision
    for term in range(len(keys)):
        cell_keys = keys[term][cells]
        key_indices = np.searchsorted(np.unique(cell_keys), cell_keys)
        sums = np.empty((key_indices.max() + 1, terms.shape[2]))
        for sibling in range(len(counts)):
            sums[:] = 0
            for i, cell in enumerate(cells):
                if cell_keys[i] >= 0:
                    sums[key_indices[i], classes[cell]] += counts[sibling, i]
            for i, cell in enumerate(cells):
                product = 0.0
                for other in range(terms.shape[2]):
                    product += terms[term_set[sibling], term, classes[cell], other] * sums[key_indices[i], other]
                result[sibling, i] -= product


@compile_kernel
def _subtract_penalties(result: Floats, counts: Floats, penalties: Floats, cells: Ints, layers: Ints) -> None:
    """Subtract from each cell of `result` the penalty times the sum of `counts`, for each row that contains it."""
    for sibling in range(len(counts)):
        sums = np.zeros(penalties.shape[1])
        for rows in layers:
            for i, cell in enumerate(cells):
                if rows[cell] >= 0:
                    sums[rows[cell]] += counts[sibling, i]
            for i, cell in enumerate(cells):
                if rows[cell] >= 0:
                    result[sibling, i] -= penalties[sibling, rows[cell]] * sums[rows[cell]]


@compile_kernel
def _run_admm(
    precision: Precision,
    constraints: _Constraints,
    state: _State,
    step: float,
    iterations: int,
    tolerances: tuple[float, float],
) -> tuple[float, float, float]:
    """Update `state` for at most `iterations`, until the primal and the dual residual are below their `tolerances`.

    Returns those two residuals, which include weighted sums, and the largest residual of a sum.
    """
    totals, layers, lower, upper, usable, penalties = constraints
    counts, duals, origin, right_side, row_values, row_duals, shifts = state
    sibling_count, size = counts.shape
    factors, factor_starts, rank = [], [0], 0
    for sibling in range(sibling_count):
        if sibling and _has_previous_matrix(precision.term_set, usable, penalties, sibling):
            factor_starts[-1] += 1
            continue
        support, penalty = np.flatnonzero(usable[sibling]), penalties[sibling] * step
        factors.append(factorise_matrix(precision, sibling, support, np.full(len(support), step), penalty, layers))
        factor_starts.append(sibling + 1)
        rank = max(rank, len(factors[-1].core))

    unconstrained, targets = np.zeros((sibling_count, size)), np.full((sibling_count, size), _EXCLUDED)
    vector, result, sums, coefficients = np.empty(size), np.empty(size), np.empty(rank), np.empty(rank)
    primal_residual = dual_residual = sum_residual = 0.0
    for _ in range(iterations):
        primal_residual = dual_residual = sum_residual = 0.0
        for index, matrix in enumerate(factors):
            support, penalised_rows, row_count = matrix.support, matrix.penalised_rows, len(matrix.core)
            first_penalised = row_count - 1 - len(penalised_rows)
            for sibling in range(factor_starts[index], factor_starts[index + 1]):
                for i in range(len(support)):
                    j = np.uint64(support[i])
                    vector[i] = right_side[sibling, j] + step * (counts[sibling, j] - duals[sibling, j])
                if len(penalised_rows):
                    coefficients[:] = 0
                    for a, row in enumerate(penalised_rows):
                        gap = row_values[sibling, row] - row_duals[sibling, row]
                        coefficients[first_penalised + a] = step * penalties[sibling, row] * gap
                    scatter_sums(matrix.low_rank_indices, coefficients, vector)
                solve_system(matrix, vector, result, sums, coefficients)
                for i in range(len(support)):
                    j = np.uint64(support[i])
                    result[i] += origin[sibling, j]
                    unconstrained[sibling, j] = result[i]
                    targets[sibling, j] = _relax_value(result[i], counts[sibling, j], duals[sibling, j])
                if len(penalised_rows):
                    gather_sums(matrix.low_rank_indices, result, sums, row_count)
                    for a, row in enumerate(penalised_rows):
                        row_sum, previous = sums[first_penalised + a], row_values[sibling, row]
                        target = _relax_value(row_sum, previous, row_duals[sibling, row])
                        value = min(max(target, lower[sibling, row]), upper[sibling, row])
                        row_values[sibling, row], row_duals[sibling, row] = value, target - value
                        primal_residual = max(primal_residual, abs(row_sum - value))
                        dual_residual = max(dual_residual, abs(value - previous))
        if len(totals):
            _find_shifts(targets, totals, shifts)
        for sibling in range(sibling_count):
            primal_sum = primal_norm = dual_sum = dual_norm = 0.0
            for i in range(size):
                value = max(targets[sibling, i] - shifts[i], 0.0)
                primal, dual = unconstrained[sibling, i] - value, value - counts[sibling, i]
                primal_residual, dual_residual = max(primal_residual, abs(primal)), max(dual_residual, abs(dual))
                primal_sum, primal_norm = primal_sum + primal, primal_norm + abs(primal)
                dual_sum, dual_norm = dual_sum + dual, dual_norm + abs(dual)
                counts[sibling, i], duals[sibling, i] = value, (targets[sibling, i] - value) * usable[sibling, i]
            # The largest sum over a subset of cells is that of all positive or of all negative entries.
            primal, dual = (primal_norm + abs(primal_sum)) / 2, (dual_norm + abs(dual_sum)) / 2
            primal_residual = max(primal_residual, _SUM_WEIGHT * primal)
            dual_residual = max(dual_residual, _SUM_WEIGHT * dual)
            sum_residual = max(sum_residual, primal, dual)
        if primal_residual < tolerances[0] and dual_residual < tolerances[1]:
            break
    return primal_residual, dual_residual, sum_residual


@compile_kernel
def _relax_value(unconstrained: float, value: float, dual: float) -> float:
    """Return the point to project: the over-relaxed step from `value` to `unconstrained`, plus `dual`."""
    return _RELAXATION * unconstrained + (1 - _RELAXATION) * value + dual


@compile_kernel
def _has_previous_matrix(term_set: Ints, usable: Floats, penalties: Floats, sibling: int) -> bool:
    """Return whether `sibling` has the same matrix as the previous sibling."""
    is_equal = term_set[sibling] == term_set[sibling - 1]
    for i in range(usable.shape[1]):
        is_equal &= usable[sibling, i] == usable[sibling - 1, i]
    for row in range(penalties.shape[1]):
        is_equal &= penalties[sibling, row] == penalties[sibling - 1, row]
    return is_equal  # type: ignore[no-any-return]


@compile_kernel
def _find_shifts(targets: Floats, totals: Floats, shifts: Floats) -> None:
    """Set `shifts` so that `max(targets - shifts, 0)` sums over the siblings to `totals`, by Newton's method."""
    sibling_count, size = targets.shape
    sums, active_counts = np.empty(size), np.empty(size)
    for _ in range(sibling_count + 2):
        sums[:], active_counts[:] = 0, 0
        for sibling in range(sibling_count):
            for i in range(size):
                excess = targets[sibling, i] - shifts[i]
                sums[i] += excess if excess > 0 else 0.0
                active_counts[i] += 1.0 if excess > 0 else 0.0
        has_converged = True
        for i in range(size):
            if active_counts[i] == 0:
                max_target = _EXCLUDED
                for sibling in range(sibling_count):
                    max_target = max(max_target, targets[sibling, i])
                shifts[i], has_converged = max_target - totals[i], False
            elif abs(sums[i] - totals[i]) > 1e-9 + 1e-14 * totals[i]:
                shifts[i], has_converged = shifts[i] + (sums[i] - totals[i]) / active_counts[i], False
        if has_converged:
            break
