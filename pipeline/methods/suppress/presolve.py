"""Witnesses for unpublished base cells that change no published cell, and so are valid for any pattern.

Those for counts are exchanges. With separate tables of many attributes, one for a sum changes about as many base cells
as the area has published cells, by unequal amounts. The search for cycles cannot find it. Here it is a real solution,
by least squares or by a linear program, which `LatticeRounder` makes integer.

The *support* of an area is the base cells with large sums, which compensate the change of a target. Each target gets
one witness for each fold of the support, in which that fold keeps its true sums. So no insider refutes them all.
"""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np
from scipy import sparse
from threadpoolctl import threadpool_limits

from geography.arrays import Floats, Ints, narrow_integers
from pipeline.methods.suppress.area_matrices import FOLD_COUNT, create_membership_rows, split_groups
from pipeline.methods.suppress.empty_cells import has_hidden_cells
from pipeline.methods.suppress.lattice import LatticeRounder
from pipeline.methods.suppress.problem import Problem
lazy from invariants.programs import solve_linear_program

_MAX_GROUP_SIZE, _MAX_ROW_COUNT = 3000, 400  # of one dense matrix
_MIN_ROW_COUNT = 20  # with fewer published cells in an area, cycles are short and the search is faster
_SUPPORT_PER_ROW = 4
_MAX_BATCH_SIZE = 16  # targets outside the support that share a witness
_OVERSHOOT = 1.2  # of the change of a target in the support, where rounding may reduce it
_MAX_DECREASE = 0.9  # in a linear program, as a share of a sum, so that rounding leaves it non-negative
_MAX_FAILURES = 8  # of linear programs, for one fold and direction
_MAX_SPLIT_COUNT = 24  # halves of folds that are tried for one group
_TOLERANCE = 1e-6


def list_presolve_witnesses(problem: Problem) -> dict[int, list[sparse.csr_array]]:
    """Return batches of candidate witnesses, with shape [witness, base cell], by the index of their measure."""
    batches = {index: [witnesses] for index, witnesses in enumerate(problem.exchange_witnesses)}
    measure = problem.measures[-1]
    if measure.name == "sum" and not measure.insiders.collude and has_hidden_cells(problem.system):
        with threadpool_limits(1):  # so that rounding errors do not depend on the thread count
            batches[len(problem.measures) - 1] = list(_iterate_sum_witnesses(problem))
    return batches


def _iterate_sum_witnesses(problem: Problem) -> Iterator[sparse.csr_array]:
    system, measure = problem.system, problem.measures[-1]
    sums = measure.base_values
    increases, decreases = (ends[problem.base_cells] - sums for ends in (measure.upper_targets, measure.lower_targets))
    for group in split_groups(system.area_of_base, np.flatnonzero(system.base_counts), _MAX_GROUP_SIZE):
        if not increases[group].any():
            continue
        _, matrix = create_membership_rows(system.cells_of_base[group, : len(system.slices)])
        if _MIN_ROW_COUNT <= len(matrix) <= _MAX_ROW_COUNT and len(matrix) < np.count_nonzero(sums[group]):
            changes = _solve_group(matrix, sums[group], increases[group], decreases[group])
            arrays = narrow_integers(changes.data), group[changes.indices].astype(np.int32), changes.indptr
            yield sparse.csr_array(arrays, (changes.shape[0], len(sums)))


def _solve_group(matrix: Ints, sums: Ints, increases: Ints, decreases: Ints) -> sparse.csr_array:
    """Return witnesses in the null space of `matrix` that change columns by `increases` or the negative `decreases`."""
    shares = (matrix * sums / np.maximum(matrix @ sums, 1)[:, None]).max(axis=0)
    support = np.argsort(-shares, kind="stable")[: min(_SUPPORT_PER_ROW * len(matrix), np.count_nonzero(shares))]
    others = np.setdiff1d(np.flatnonzero(increases), support)
    # `others` form a grid. A batch is part of a row or of a column, so no two of them share both kinds of batch.
    width = min(math.isqrt(len(others)) + 1, _MAX_BATCH_SIZE)
    rows, columns = np.divmod(np.arange(len(others)), width)
    batch_labels = [rows, rows // width * width + columns]
    witnesses, failures = [], []
    for index in range(FOLD_COUNT):
        labels, fold = np.arange(len(sums)), support[index::FOLD_COUNT]
        labels[others] = len(sums) + batch_labels[index % 2]
        solver = _FoldSolver(matrix, sums, np.setdiff1d(support, fold))
        upper_witnesses, unmet_increases = solver.find_witnesses(increases, labels)
        lower_witnesses, decreases = solver.find_witnesses(decreases, labels)
        witnesses += [upper_witnesses, lower_witnesses]
        failures.append((fold, unmet_increases))
    witnesses += islice(_iterate_split_witnesses(matrix, sums, support, failures), _MAX_SPLIT_COUNT)
    return sparse.vstack(witnesses, format="csr")


def _iterate_split_witnesses(
    matrix: Ints, sums: Ints, support: Ints, failures: list[tuple[Ints, Ints]]
) -> Iterator[sparse.csr_array]:
    """Retry the `failures`, pairs of a fold and its unmet increases, with each half of the fold, recursively."""
    labels, increases = np.arange(len(sums)), np.max([unmet for _, unmet in failures], axis=0)
    if not increases.any():
        return
    is_viable = _FoldSolver(matrix, sums, support).find_witnesses(increases, labels)[1] == 0
    while failures:
        fold, increases = failures.pop()
        if len(fold) == 1:
            is_viable &= increases == 0
        for half in (fold[::2], fold[1::2]) if increases[is_viable].any() else ():
            solver = _FoldSolver(matrix, sums, np.setdiff1d(support, half))
            witnesses, unmet_increases = solver.find_witnesses(increases * is_viable, labels)
            failures.append((half, unmet_increases))
            yield witnesses


class _FoldSolver:
    """Finds witnesses in which only the targets and the `free` columns change."""

    def __init__(self, matrix: Ints, sums: Ints, free: Ints) -> None:
        self._matrix, self._sums, self._free, scales = matrix, sums, free, np.zeros(len(sums))
        scales[free] = sums[free]
        self._rounder, self._is_free = LatticeRounder(matrix, scales), scales > 0
        # The relative changes of least squares that compensate an increase of 1, with shape [column, free column].
        scaled = (matrix * scales)[:, self._free]
        norms = np.maximum(np.linalg.norm(scaled, axis=1, keepdims=True), 1)
        inverse = np.linalg.pinv(scaled / norms, rtol=1e-9)
        self._compensations = -(matrix / norms).T @ inverse.T * scales[self._free]
        self._gains = np.ones(len(sums))  # the net increase of a column, which takes part in its own compensation
        self._gains[self._free] += np.diagonal(self._compensations[self._free])
        residuals = matrix.T + self._compensations @ matrix[:, self._free].T
        self._can_change = (np.abs(residuals).max(axis=1) < _TOLERANCE) & (self._gains > _TOLERANCE)

    def find_witnesses(self, changes: Ints, labels: Ints) -> tuple[sparse.csr_array, Ints]:
        """Return witnesses, and `changes` with 0 where one reaches it. Columns with equal `labels` may share one."""
        goals, is_met = changes * np.where(self._is_free, _OVERSHOOT, 1), np.zeros(len(changes), bool)
        targets, witnesses = np.flatnonzero(self._can_change & (changes != 0)), []

        def add_witnesses(vectors: Floats, batches: Ints, columns: Ints) -> None:
            rounded = self._rounder.round_vectors(vectors)
            is_reached = (rounded >= -self._sums).all(axis=1)[batches]
            is_reached &= rounded[batches, columns] / changes[columns] >= 1
            is_met[columns[is_reached]] = True
            witnesses.append(sparse.csr_array(rounded[np.unique(batches[is_reached])]))

        for target_labels in (labels, np.arange(len(labels))):  # the targets of a failed batch are retried alone
            distinct, batches = np.unique(target_labels[targets], return_inverse=True)
            vectors = np.zeros((len(distinct), len(changes)))
            vectors[batches, targets] = goals[targets] / self._gains[targets]
            vectors[:, self._free] += vectors @ self._compensations
            add_witnesses(vectors, batches, targets)
            targets = targets[~is_met[targets]]
        failure_count = 0
        for target in targets[np.argsort(-np.abs(changes[targets]), kind="stable")].tolist():
            if (vector := self._solve_program(target, goals[target])) is not None:
                add_witnesses(vector[None], np.zeros(1, np.int64), np.array([target]))
            failure_count += not is_met[target]
            if failure_count == _MAX_FAILURES:
                break
        return sparse.vstack(witnesses, format="csr"), changes * ~is_met

    def _solve_program(self, target: int, change: float) -> Floats | None:
        """Return a real vector in the null space with `change` at `target`, or None if the bounds allow none."""
        columns = np.union1d(self._free, [target])
        lower, upper = -_MAX_DECREASE * self._sums[columns] / abs(change), np.full(len(columns), np.inf)
        lower[columns == target] = upper[columns == target] = np.sign(change)
        matrix = sparse.csr_array(self._matrix[:, columns], dtype=float)
        solution = solve_linear_program(np.zeros(len(columns)), matrix, np.zeros(matrix.shape[0]), lower, upper)
        if solution is None:
            return None
        vector = np.zeros(len(self._sums))
        vector[columns] = solution * abs(change)
        return vector
