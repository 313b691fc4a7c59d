"""The posterior of a sibling group that sums to its parent, when each cell's prior is a Gaussian *site*."""

from typing import NamedTuple

import numpy as np

from geography.arrays import Floats, Ints, compile_inner_kernel, compile_kernel
from pipeline.estimation import linear
from pipeline.estimation.linear import Factorisation, Precision

_TOLERANCE, _MAX_ITERATIONS = 0.01, 40  # of conjugate gradients; the tolerance is in persons
_MAX_COUPLING = 0.5


class GaussianModel(NamedTuple):
    """The arrays of a solve, besides the precision of the measurements."""

    information: Floats  # [sibling, position], of the measurements
    site_information: Floats  # [sibling, position]
    site_precisions: Floats  # [sibling, position]
    usable: Floats  # [sibling, position]: 1 if the count may be nonzero, otherwise 0
    parent: Floats  # [position]
    means: Floats  # [sibling, position]; an output
    variances: Floats  # [sibling, position]; an output


class RowPenalties(NamedTuple):
    """Quadratic penalties that keep limited rows at their targets."""

    layers: Ints  # as in `RowSystem.layers`
    penalties: Floats  # [sibling, row]
    targets: Floats  # [sibling, row]


@compile_kernel
def build_dense_precision(terms: Floats, cells: Ints, classes: Ints, keys: Ints) -> Floats:
    """Return the matrix over `cells` with `terms` [term, class, class]. See `Precision` for `classes` and `keys`."""
    matrix, cell_keys = np.zeros((len(cells), len(cells))), np.empty(len(cells), np.int64)
    for term in range(len(terms)):
        for i, cell in enumerate(cells):
            cell_keys[i] = keys[term, cell]
        for i in range(len(cells)):
            if cell_keys[i] >= 0:
                couplings = terms[term, classes[cells[i]]]
                for j in range(len(cells)):
                    if cell_keys[i] == cell_keys[j]:
                        matrix[i, j] += couplings[classes[cells[j]]]
    return matrix


@compile_kernel
def is_nearly_diagonal(matrix: Floats, parent: Floats) -> bool:
    """Return whether the off-diagonal entries of `matrix` are weak enough to lag by one iteration.

    The variance of a cell is bounded both by its measurements and by its count in `parent`.
    """
    for i in range(len(parent)):
        coupling = 0.0
        for j in range(len(parent)):
            coupling += abs(matrix[i, j]) / (matrix[j, j] + 1 / parent[j]) * (i != j)
        if coupling >= _MAX_COUPLING or not matrix[i, i] > 0:
            return False
    return True


@compile_kernel
def solve_nearly_diagonal(matrix: Floats, model: GaussianModel, parent_variance: float) -> None:
    """Update the outputs of `model` for siblings that share the nearly diagonal `matrix`.

    This is one Jacobi iteration: the off-diagonal entries act through the previous means. At a `parent_variance` of 0,
    the siblings sum to the parent exactly.
    """
    information, site_information, site_precisions, usable, parent, means, variances = model
    coupling, residuals, sum_variances = np.empty(len(parent)), parent.copy(), np.full(len(parent), parent_variance)
    for sibling in range(len(means)):
        for i in range(len(parent)):
            total = 0.0
            for j in range(len(parent)):
                total += matrix[i, j] * means[sibling, j]
            coupling[i] = total
        for i in range(len(parent)):
            variances[sibling, i] = variance = usable[sibling, i] / (matrix[i, i] + site_precisions[sibling, i])
            right_side = information[sibling, i] + site_information[sibling, i] - coupling[i]
            means[sibling, i] = variance * (right_side + matrix[i, i] * means[sibling, i])
            residuals[i] -= means[sibling, i]
            sum_variances[i] += variance
    for sibling in range(len(means)):
        for i in range(len(parent)):
            means[sibling, i] += variances[sibling, i] * residuals[i] / sum_variances[i]
            variances[sibling, i] *= 1 - variances[sibling, i] / sum_variances[i]


@compile_kernel
def solve_coupled(
    precision: Precision, rows: RowPenalties, model: GaussianModel, parent_variance: float, shifts: Floats
) -> None:
    """Set the outputs of `model` for any `precision`.

    Conjugate gradients update the Lagrange multipliers `shifts` [position], which are added to every sibling's
    information, until the siblings sum to the parent.
    """
    layers, penalties, targets = rows
    information, site_information, site_precisions, usable, parent, means, variances = model
    factors, size, rank = [], len(parent), 0
    for sibling in range(len(means)):
        support = np.flatnonzero(usable[sibling])
        diagonal = site_precisions[sibling][support]
        factors.append(linear.factorise_matrix(precision, sibling, support, diagonal, penalties[sibling], layers))
        rank = max(rank, len(factors[-1].core))
    scratch, steps, buffer = np.empty((4, max(size, rank))), np.zeros(means.shape), np.empty(size)
    residuals, sum_variances = parent - parent_variance * shifts, np.full(size, parent_variance)
    for sibling, matrix in enumerate(factors):
        linear.compute_inverse_diagonal(matrix, buffer)
        scratch[3] = 0
        for a, row in enumerate(matrix.penalised_rows, len(matrix.core) - 1 - len(matrix.penalised_rows)):
            scratch[3, a] = penalties[sibling, row] * targets[sibling, row]
        for i, j in enumerate(matrix.support):
            variances[sibling, j] = buffer[i]
            scratch[0, i] = information[sibling, j] + site_information[sibling, j] + shifts[j]
            sum_variances[j] += max(buffer[i], 1e-9)
        linear.scatter_sums(matrix.low_rank_indices, scratch[3], scratch[0])
        _solve_sibling(matrix, scratch, means[sibling], residuals, -1.0)

    for sibling in range(len(means)):
        for i in range(size):
            variances[sibling, i] *= usable[sibling, i] - variances[sibling, i] / sum_variances[i]

    direction, previous_norm = np.zeros(size), 1.0
    for _ in range(_MAX_ITERATIONS):
        norm = max_residual = curvature = 0.0
        for i in range(size):
            norm, max_residual = norm + residuals[i] ** 2 / sum_variances[i], max(max_residual, abs(residuals[i]))
        if max_residual < _TOLERANCE + 0.1 * parent_variance**0.5:
            break
        for i in range(size):
            direction[i] = residuals[i] / sum_variances[i] + direction[i] * norm / previous_norm
            buffer[i] = parent_variance * direction[i]
        previous_norm = norm
        for sibling, matrix in enumerate(factors):
            for i, j in enumerate(matrix.support):
                scratch[0, i] = direction[j]
            _solve_sibling(matrix, scratch, steps[sibling], buffer, 1.0)
        for i in range(size):
            curvature += direction[i] * buffer[i]
        if not curvature > 0:
            break
        for i in range(size):
            shifts[i] += norm / curvature * direction[i]
            residuals[i] -= norm / curvature * buffer[i]
        for sibling in range(len(means)):
            for i in range(size):
                means[sibling, i] += norm / curvature * steps[sibling, i]


@compile_inner_kernel
def _solve_sibling(matrix: Factorisation, scratch: Floats, result: Floats, sums: Floats, sign: float) -> None:
    """Set `result` to the solution for the right side `scratch[0]`, and add `sign` times it to `sums`."""
    linear.solve_system(matrix, scratch[0], scratch[1], scratch[2], scratch[3])
    for i, j in enumerate(matrix.support):
        result[j] = scratch[1, i]
        sums[j] += sign * scratch[1, i]
