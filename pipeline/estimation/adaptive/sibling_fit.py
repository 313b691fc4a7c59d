"""Moves the counts of all groups in sibling areas as little as possible, until they satisfy the groups' relations.

A weighted least-squares projection is rounded, and a local search removes the violations that rounding leaves. Both use
only the inequalities that have been found to be tight, and add others until none is violated.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
lazy from scipy import sparse

from geography.arrays import Bools, Floats, Ints, apportion_totals, compile_kernel, mix_bits
from pipeline.estimation.adaptive.allocation import SplitSums, round_rows, split_counts
from pipeline.estimation.adaptive.problem import SparseMatrix
from pipeline.estimation.adaptive.relations import AreaLayout, GroupRelations
from pipeline.estimation.adaptive.soft_sums import SoftSums
from pipeline.estimation.unit_moves import FixedSums, Inequalities, get_csr_arrays, search_moves

_PROJECTION_ROUNDS, _MAX_SWEEPS, _TOLERANCE = 30, 40, 0.05
_MAX_DELAY = 16
_MAX_PROJECTED_EXCESS = 0.3
_SEARCH_ROUNDS, _MAX_FAILURES, _MAX_SEARCHED_SLACK = 40, 3, 1.5


class RowSums(NamedTuple):
    """The required sums of each row, `counts` [row, coarse cell], where `cells` has the coarse cell of each cell."""

    cells: Ints
    counts: Ints


class SiblingProblem(NamedTuple):
    """The counts of one detail in the children of some areas.

    Attributes:
        targets: The counts so far, of shape [row, cell].
        variances: Those of their errors.
        layout: The rows that the relations apply to.
        row_sums: The counts of each detail that this one subdivides; none for totals. Rounding keeps only the first.
        parents: The parent row of each row, in ascending order.
        parent_counts: The required sums over the rows of each parent, [parent row, cell]; None at the root.
        soft_sums: Further sums that the counts should be near, if any.
    """

    targets: Ints
    variances: Floats
    layout: AreaLayout
    row_sums: Sequence[RowSums]
    parents: Ints
    parent_counts: Ints | None
    soft_sums: SoftSums | None = None


def project_siblings(problem: SiblingProblem, relations: GroupRelations, population_variance: float) -> Floats:
    """Return the least-squares counts under the sums and `relations`, if the populations have `population_variance`."""
    equalities, (row_count, _) = _build_sums(problem, problem.row_sums, problem.parent_counts), problem.targets.shape
    populations = problem.layout.populations
    if np.isfinite(populations).all():
        problem = problem._replace(
            targets=np.vstack([problem.targets, populations]),
            variances=np.vstack([problem.variances, np.full(populations.shape, population_variance)]),
            layout=problem.layout._replace(population_rows=row_count + np.arange(len(populations))),
        )
        equalities.matrix.resize(len(equalities.bounds), problem.targets.size)
    return _project_targets(problem, relations, equalities)[0][:row_count]


def fit_siblings(problem: SiblingProblem, relations: GroupRelations) -> Ints:
    """Return non-negative counts with `problem.parent_counts` and the first of `problem.row_sums`.

    They satisfy `relations` and, with a lower priority, have the other sums, unless the search finds no such counts.
    """
    equalities, layout = _build_sums(problem, problem.row_sums, problem.parent_counts), problem.layout
    is_additive = (equalities.matrix @ problem.targets.reshape(-1) == equalities.bounds).all()
    counts = problem.targets.astype(np.int64, copy=False)
    if is_additive and (counts == problem.targets).all() and relations.is_satisfied(counts, layout):
        return counts
    values, active = _project_targets(problem, relations, equalities)
    counts = _round_values(problem, values)
    sums = FixedSums(
        problem.row_sums[0].cells if problem.row_sums else None,
        None if problem.parent_counts is None else problem.parents,
    )
    # A row's total is fixed, so it has the further sums if it exceeds none. If that fails, the search omits them.
    stages = [_build_sums(problem, [], None)]
    if len(problem.row_sums) > 1:
        stages.append(_build_sums(problem, problem.row_sums[1:], None))
    if problem.soft_sums:
        stages.append(merge_inequalities(stages[-1], problem.soft_sums.bound_rounding(values)))
    for further_sums in reversed(stages):
        failure_count = 0
        for _ in range(_SEARCH_ROUNDS):
            is_solved = not _find_violated(further_sums, counts).any() and relations.is_satisfied(counts, layout)
            if is_solved or failure_count == _MAX_FAILURES:
                break
            active = merge_inequalities(active, relations.find_inequalities(counts, layout, _MAX_SEARCHED_SLACK))
            search_moves(counts, values, problem.variances, searched := merge_inequalities(further_sums, active), sums)
            failure_count += bool(_find_violated(searched, counts).any())
    return counts


def find_invalid_areas(counts: Ints, problem: SiblingProblem, relations: GroupRelations) -> Bools:
    """Return whether each area of `problem.layout` violates `relations`, or a sum that rounding does not keep."""
    sums, is_invalid = _build_sums(problem, problem.row_sums[1:], None), np.zeros(len(counts), bool)
    for matrix in (
        sums.matrix[_find_violated(sums, counts)],
        relations.find_inequalities(counts, problem.layout, 0).matrix,
    ):
        is_invalid[matrix.indices // counts.shape[1]] = True
    has_invalid_row: Bools = (is_invalid[problem.layout.positions] & (problem.layout.positions >= 0)).any(axis=0)
    return has_invalid_row


def build_sum_matrix(rows: Ints, cells: Ints, shape: tuple[int, ...]) -> SparseMatrix:
    """Return the matrix that adds the count [i, j] to the sum [`rows[i]`, `cells[j]`] of `shape`, both flattened."""
    size = len(rows) * len(cells)
    entries = np.ones(size, np.int64), (rows[:, None] * shape[1] + cells).reshape(-1), np.arange(size + 1)
    return sparse.csc_array(entries, shape=(shape[0] * shape[1], size)).tocsr()


def _find_violated(inequalities: Inequalities, counts: Ints) -> Bools:
    is_violated: Bools = inequalities.matrix @ counts.reshape(-1) > inequalities.bounds
    return is_violated


def _build_sums(problem: SiblingProblem, row_sums: Sequence[RowSums], parent_counts: Ints | None) -> Inequalities:
    """Return `row_sums` and `parent_counts` as rows of a matrix on the counts of `problem`."""
    (row_count, width), size = problem.targets.shape, problem.targets.size
    matrices, bounds = [sparse.csr_array((0, size), dtype=np.int64)], [np.zeros(0)]
    for sums, rows, cells in (
        *((item.counts, np.arange(row_count), item.cells) for item in row_sums),
        (parent_counts, problem.parents, np.arange(width)),
    ):
        if sums is not None:
            matrices.append(build_sum_matrix(rows, cells, sums.shape))
            bounds.append(sums.reshape(-1))
    return Inequalities(sparse.vstack(matrices, "csr"), np.concatenate(bounds))


def merge_inequalities(first: Inequalities, second: Inequalities) -> Inequalities:
    """Return `first`, followed by the rows of `second` that it lacks."""
    if not len(first.bounds) or not len(second.bounds):
        return first if len(first.bounds) else second
    hashes = (mix_bits(np.arange(1, first.matrix.shape[1] + 1)) >> 20).astype(np.int64)
    known, candidates = (matrix @ hashes + bounds.astype(np.int64) for matrix, bounds in (first, second))
    known.sort()
    is_new = known[np.minimum(np.searchsorted(known, candidates), len(known) - 1)] != candidates
    matrix = sparse.vstack([first.matrix, second.matrix[is_new]], "csr")
    return Inequalities(matrix, np.concatenate([first.bounds, second.bounds[is_new]]))


def _project_targets(
    problem: SiblingProblem, relations: GroupRelations, equalities: Inequalities
) -> tuple[Floats, Inequalities]:
    """Return the approximate projection of the targets, and the inequalities that it has used."""
    shape, size, soft = problem.targets.shape, problem.targets.size, problem.soft_sums
    flat, variances = problem.targets.astype(float).reshape(-1), problem.variances.reshape(-1)
    active, stall_count = Inequalities(equalities.matrix[:0], np.zeros(0)), 0
    if soft:  # each is a further variable that equals its sum
        flat, variances = np.append(flat, soft.targets), np.append(soft.limit_variances(variances), soft.variances)
        negated = -sparse.eye_array(len(soft.targets), dtype=np.int64)
        stacked = sparse.block_array([[soft.matrix, negated], [equalities.matrix, None]], format="csr")
        equalities = Inequalities(stacked, np.append(np.zeros(len(soft.targets)), equalities.bounds))
    values, multipliers = flat[:size].reshape(shape), np.zeros(len(equalities.bounds))
    for round_index in range(_PROJECTION_ROUNDS):
        counts, layout = np.maximum(values, 0), problem.layout
        if layout.population_rows is not None:
            layout = layout._replace(populations=counts[layout.population_rows])
        violated = relations.find_inequalities(counts, layout, -_MAX_PROJECTED_EXCESS)
        previous_count, active = len(active.bounds), merge_inequalities(active, violated)
        stall_count += round_index > 0 and len(active.bounds) == previous_count
        if (round_index and not len(violated.bounds)) or stall_count == _MAX_FAILURES:
            break
        bounds = np.concatenate([equalities.bounds, active.bounds])
        multipliers = np.pad(multipliers, (0, len(bounds) - len(multipliers)))
        rows = active.matrix.data, active.matrix.indices, active.matrix.indptr
        widened = sparse.csr_array(rows, shape=(len(active.bounds), len(flat)))
        matrix = get_csr_arrays(sparse.vstack([equalities.matrix, widened], "csr"))
        _ascend_dual(flat, variances, matrix, bounds, multipliers, len(equalities.bounds))
    return np.maximum(values, 0), active


def _round_values(problem: SiblingProblem, values: Floats) -> Ints:
    """Return non-negative integers near `values`, with `problem.parent_counts` and the first of `problem.row_sums`."""
    _, variances, _, row_sums, parents, parent_counts, _ = problem
    if row_sums:
        coarse_cells, coarse_counts = row_sums[0]
        if parent_counts is None:
            return round_rows(values, variances, coarse_counts, coarse_cells)
        return split_counts(values, variances, SplitSums(coarse_counts, coarse_cells, parents, parent_counts))
    if parent_counts is None:
        return np.rint(values).astype(np.int64)
    quotas, totals = values[:, 0] + 1e-9, parent_counts[:, 0]
    return apportion_totals(quotas * (totals / np.bincount(parents, quotas))[parents], parents, totals)[:, None]


@compile_kernel
def _ascend_dual(
    values: Floats,
    variances: Floats,
    matrix: tuple[Ints, Ints, Ints],
    bounds: Floats,
    multipliers: Floats,
    equality_count: int,
) -> None:
    """Hildreth's coordinate ascent on the `multipliers`. The solution is the positive part of `values`.

    Most rows converge early. One that holds is skipped for twice as many sweeps each time, but not in the last.
    """
    starts, variables, signs = matrix
    due_sweeps, delays, is_final = np.zeros(len(bounds), np.int8), np.ones(len(bounds), np.int8), True
    for sweep in range(_MAX_SWEEPS):
        max_change = 0.0
        for index in range(len(bounds)):
            if due_sweeps[index] > sweep and not is_final:
                continue
            excess, curvature = -bounds[index], 1e-12
            for entry in range(starts[index], starts[index + 1]):
                excess += signs[entry] * max(values[variables[entry]], 0.0)
            if abs(excess) < _TOLERANCE / 10 or (index >= equality_count and excess < 0 and multipliers[index] == 0):
                delays[index] = min(2 * delays[index], _MAX_DELAY)
                due_sweeps[index] = sweep + delays[index]
                continue
            for entry in range(starts[index], starts[index + 1]):
                if values[variables[entry]] > 0 or signs[entry] * excess < 0:
                    curvature += variances[variables[entry]]
            step = excess / curvature if index < equality_count else max(excess / curvature, -multipliers[index])
            multipliers[index] += step
            delays[index], due_sweeps[index], max_change = 1, 0, max(max_change, abs(step) * curvature)
            for entry in range(starts[index], starts[index + 1]):
                values[variables[entry]] -= step * signs[entry] * variances[variables[entry]]
        if max_change < _TOLERANCE and is_final:
            break
        is_final = max_change < _TOLERANCE or sweep == _MAX_SWEEPS - 2
