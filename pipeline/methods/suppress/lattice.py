"""Rounds real solutions of `matrix @ x = 0` to integer ones, by lattice reduction.

Where every base cell is in many published cells, no basis of `matrix` has a small integer inverse, so elimination
alone turns a rounding error of 1 into corrections of thousands. A reduced basis of the integer null space keeps them
small.
"""

import numpy as np

from geography.arrays import Floats, Ints, compile_scalar_kernel

_MAX_ENTRY = 2**16  # at which elimination stops, so that double precision suffices for the reduction
_NULLITY = 40  # columns of the lattice beyond the equations that elimination leaves
_MAX_DIMENSION = 120
_EQUATION_WEIGHT = 2.0**12  # relative to the largest weight of a column
_MAX_SCALE_RATIO = 2.0**10
_LOVASZ_FACTOR, _MAX_COEFFICIENT = 0.9, 0.51
_MAX_ITERATIONS = 200_000  # so that the reduction terminates despite rounding errors


class LatticeRounder:
    """Rounds vectors in the null space of the integer `matrix`.

    The correction of each column is about proportional to its entry of `scales`. Where that is 0 there is none.
    """

    def __init__(self, matrix: Ints, scales: Floats) -> None:
        movable = np.flatnonzero(scales)
        scales = scales[movable]
        tableau, pivot_rows, pivot_columns = _eliminate_unit_pivots(matrix[:, movable], scales)
        column_count, other_rows = len(movable), np.setdiff1d(np.arange(len(matrix)), pivot_rows)
        other_rows = other_rows[tableau[other_rows, :column_count].any(axis=1)]
        columns = np.setdiff1d(np.arange(column_count), pivot_columns)
        columns = columns[np.argsort(-scales[columns], kind="stable")]
        columns = columns[: min(len(other_rows) + _NULLITY, _MAX_DIMENSION)]
        # A lattice vector has the residuals of `other_rows`, then the changes of `pivot_columns` and of `columns`.
        tableau = tableau[np.append(other_rows, pivot_rows)]
        lattice_columns = np.append(pivot_columns, columns)
        self._matrix, self._columns = matrix, movable[lattice_columns]
        self._transform = np.pad(tableau[:, column_count:], ((0, len(columns)), (0, 0))).astype(float)
        self._basis = np.vstack([tableau[:, columns], -np.eye(len(columns))]).T.copy()
        weights = np.maximum(scales[lattice_columns].min() / scales[lattice_columns], 1 / _MAX_SCALE_RATIO)
        self._weights = np.append(np.full(len(other_rows), _EQUATION_WEIGHT), weights)
        self._orthogonal, self._squared_norms = np.zeros_like(self._basis), np.zeros(len(columns))
        _reduce_basis(self._basis, self._weights, self._orthogonal, self._squared_norms)

    def round_vectors(self, vectors: Floats) -> Ints:
        """Return integer vectors in the null space near `vectors`, of shape [vector, column], or 0 where that fails."""
        rounded = np.rint(vectors)
        errors = rounded @ self._matrix.T @ self._transform.T
        for index in reversed(np.flatnonzero(self._squared_norms)):  # Babai's nearest plane algorithm
            multipliers = errors @ (self._orthogonal[index] * self._weights / self._squared_norms[index])
            errors -= np.outer(np.rint(multipliers), self._basis[index])
        rounded[:, self._columns] -= errors[:, -len(self._columns) :]
        is_exact = (np.abs(rounded) < 2.0**50).all(axis=1, keepdims=True)
        integers = np.where(is_exact, rounded, 0).astype(np.int64)
        integers[(integers @ self._matrix.T).any(axis=1)] = 0
        return integers


def _eliminate_unit_pivots(matrix: Ints, scales: Floats) -> tuple[Ints, Ints, Ints]:
    """Return the tableau `[matrix, identity]` after Gauss-Jordan elimination, with the rows and columns of its pivots.

    All pivots are 1 or -1, which keeps the entries integers.
    """
    tableau, column_count = np.hstack([matrix, np.eye(len(matrix), dtype=np.int64)]), matrix.shape[1]
    rows, pivots = np.arange(len(matrix)), []
    while (is_pivot := np.abs(remaining := tableau[rows, :column_count]) == 1).any():
        # A short column keeps the entries small, and a large scale can absorb more of the error.
        squares = np.square(remaining)
        column = int(np.argmin(np.where(is_pivot.any(axis=0), squares.sum(axis=0) / np.sqrt(scales), np.inf)))
        candidates = np.flatnonzero(is_pivot[:, column])
        row = int(rows[candidates[np.argmin(squares[candidates].sum(axis=1))]])
        pivot_row, changed_rows = tableau[row] * tableau[row, column], np.flatnonzero(tableau[:, column])
        updated = tableau[changed_rows] - np.outer(tableau[changed_rows, column], pivot_row)
        if np.abs(updated).max() > _MAX_ENTRY:
            break
        tableau[changed_rows] = updated
        tableau[row], rows = pivot_row, rows[rows != row]
        pivots.append((row, column))
    pivot_rows, pivot_columns = np.array(pivots, np.int64).reshape(-1, 2).T
    return tableau, pivot_rows, pivot_columns


@compile_scalar_kernel
def _reduce_basis(basis: Floats, weights: Floats, orthogonal: Floats, squared_norms: Floats) -> None:
    """LLL-reduce the integer rows of `basis` in place, under the Euclidean norm of `weights` times a row.

    `orthogonal` receives the Gram-Schmidt vectors of the weighted rows, and `squared_norms` their squared norms.
    """
    row, (row_count, length) = 0, basis.shape
    for _ in range(_MAX_ITERATIONS):
        if row == row_count:
            break
        for index in range(length):
            orthogonal[row, index] = basis[row, index] * weights[index]
        max_multiplier, last_coefficient = 0.0, 0.0
        for other in range(row - 1, -1, -1):
            product = 0.0
            for index in range(length):
                product += orthogonal[row, index] * orthogonal[other, index]
            coefficient = product / squared_norms[other]
            if abs(coefficient) > _MAX_COEFFICIENT:
                multiplier = np.rint(coefficient)
                coefficient, max_multiplier = coefficient - multiplier, max(max_multiplier, abs(multiplier))
                for index in range(length):
                    basis[row, index] -= multiplier * basis[other, index]
                    orthogonal[row, index] -= multiplier * basis[other, index] * weights[index]
            for index in range(length):
                orthogonal[row, index] -= coefficient * orthogonal[other, index]
            if other == row - 1:
                last_coefficient = coefficient
        if max_multiplier > _MAX_ENTRY:  # cancellation has cost precision, so the row is orthogonalised again
            continue
        squared_norm = 0.0
        for index in range(length):
            squared_norm += orthogonal[row, index] ** 2
        squared_norms[row] = squared_norm
        if row > 0 and squared_norm < (_LOVASZ_FACTOR - last_coefficient**2) * squared_norms[row - 1]:
            for index in range(length):
                basis[row, index], basis[row - 1, index] = basis[row - 1, index], basis[row, index]
            row -= 1
        else:
            row += 1
