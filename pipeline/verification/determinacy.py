"""Finds the unknowns that linear equations and non-negativity determine."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import SuperLU, splu

from geography.arrays import Bools, Floats, Ints, compute_offsets, split_batches
from pipeline.errors import VerificationError
lazy from invariants.programs import solve_linear_program

_VARIATION_TOLERANCE = 1e-7  # a free null varies by far more than this along a standard normal direction
_BATCH_SIZE = 20_000  # unknowns of independent components that are solved together
_MAX_NEWTON_STEPS = 60
_MAX_WEIGHT_PER_RESIDUAL = 10


def find_determined(matrix: sparse.csr_array | sparse.csc_array, totals: Ints) -> Bools:
    """Return a mask of the entries of x that are equal in all solutions of `matrix @ x = totals` with x >= 0.

    An entry is determined if it is always 0, or if it is 0 in every vector of the other columns' null space. A positive
    solution shows that no entry is always 0, and only where none is found does a linear program decide.

    Raises:
        VerificationError: If there is no solution.
    """
    row_count, by_row = len(totals), matrix.tocsr()
    component_count, components = _label_components(by_row)
    row_order, row_starts = _sort_by_component(components[:row_count], component_count)
    column_order, column_starts = _sort_by_component(components[row_count:], component_count)
    is_determined, positions = np.zeros(matrix.shape[1], bool), np.argsort(column_order)
    for first, end in split_batches(column_starts, _BATCH_SIZE):
        rows, columns = slice(row_starts[first], row_starts[end]), slice(column_starts[first], column_starts[end])
        if rows.start == rows.stop:
            continue
        block, block_totals = by_row[row_order[rows]], totals[row_order[rows]]
        arrays = block.data.astype(float), positions[block.indices] - columns.start, block.indptr
        block = sparse.csr_array(arrays, (len(block_totals), columns.stop - columns.start))
        # One elimination order serves all factorisations, which have the same sparsity.
        order = np.argsort(_factorise_gram_matrix(block, "MMD_AT_PLUS_A").perm_c)
        block, block_totals = block[order], block_totals[order]
        is_fixed = np.zeros(block.shape[1], bool)
        if not _has_positive_solution(block, block_totals):
            is_fixed = _find_zero_entries(block, block_totals)
        directions = _sample_null_space(block[:, ~is_fixed])
        is_fixed[~is_fixed] = np.abs(directions).max(axis=1, initial=0) < _VARIATION_TOLERANCE
        is_determined[column_order[columns]] = is_fixed
    return is_determined


def _label_components(matrix: sparse.csr_array) -> tuple[int, Ints]:
    """Return the number of connected components of `matrix`, and the component of each row, then of each column."""
    row_count, column_count = matrix.shape
    starts, size = np.pad(matrix.indptr, (0, column_count), mode="edge"), row_count + column_count
    graph = sparse.csr_array((np.ones(len(matrix.indices)), matrix.indices + row_count, starts), (size, size))
    component_count, components = connected_components(graph, directed=False)
    return component_count, components


def _sort_by_component(components: Ints, component_count: int) -> tuple[Ints, Ints]:
    return np.argsort(components, kind="stable"), compute_offsets(np.bincount(components, minlength=component_count))


def _has_positive_solution(matrix: sparse.csr_array, totals: Ints) -> bool:
    """Return True if Newton's method reaches a solution whose entries all far exceed its residual.

    It is a primal-dual interior point method with a fixed barrier: it aims at `solution * duals = 1`.
    """
    tolerance = 1e-7 + 1e-14 * np.abs(totals).max()
    solution = np.full(matrix.shape[1], max(float(np.abs(totals).mean()), 1.0))
    duals, residual = 1 / solution, np.inf
    for _ in range(_MAX_NEWTON_STEPS):
        # Without a cap, a null of millions puts the small nulls of its rows below the ridge, and the residual stalls.
        weights = (duals / solution + (_MAX_WEIGHT_PER_RESIDUAL * max(residual, 1)) ** -2.0) ** -0.5
        scaled = matrix * weights
        row_scales = 1 / np.sqrt(np.maximum(scaled.power(2).sum(axis=1), 1e-30))
        scaled = sparse.csr_array(scaled * row_scales[:, None])
        solver, step = _factorise_gram_matrix(scaled), weights**2 * (1 / solution - duals)
        for _ in range(3):  # iterative refinement
            step += weights * (scaled.T @ solver.solve(row_scales * (totals - matrix @ (solution + step))))
        dual_step = (1 - duals * step) / solution - duals
        solution, duals = _take_positive_step(solution, step), _take_positive_step(duals, dual_step)
        if solution.min(initial=np.inf) < 1000 * tolerance:
            return False
        if (residual := np.abs(totals - matrix @ solution).max()) < tolerance:
            return True
    return False


def _take_positive_step(values: Floats, step: Floats) -> Floats:
    """Return `values + step`, with the step shortened so that each value keeps at least a tenth."""
    return values + step * 0.9 / max(float((-step / values).max(initial=0)), 0.9)


def _find_zero_entries(matrix: sparse.csr_array, totals: Ints) -> Bools:
    """Return the entries that are always 0. With the totals scaled up freely, all others can reach 1 at once."""
    rows, size = matrix.shape
    scaled = sparse.hstack([matrix, matrix, -totals[:, None] / max(1, np.abs(totals).max()) ** 0.5], format="csr")
    lower, upper = np.append(np.zeros(2 * size), 1), np.append(np.ones(size), np.full(size + 1, np.inf))
    solution = solve_linear_program(np.append(-np.ones(size), np.zeros(size + 1)), scaled, np.zeros(rows), lower, upper)
    if solution is None:
        raise VerificationError("no values for the nulls make the tables add up")
    return solution[:size] < 0.5


def _sample_null_space(matrix: sparse.csr_array) -> Floats:
    """Project two random vectors onto the null space of `matrix`."""
    solver, directions = _factorise_gram_matrix(matrix), np.random.default_rng(0).normal(size=(matrix.shape[1], 2))
    for _ in range(4):
        directions -= matrix.T @ solver.solve(matrix @ directions)
    return directions


def _factorise_gram_matrix(matrix: sparse.csr_array, ordering: str = "NATURAL") -> SuperLU:
    """Factorise `matrix @ matrix.T`. A small ridge handles redundant equations."""
    gram = (matrix @ matrix.T + 1e-9 * sparse.eye_array(matrix.shape[0])).tocsc()
    return splu(gram, permc_spec=ordering, diag_pivot_thresh=0, options={"SymmetricMode": True})
