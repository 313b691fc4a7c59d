"""Direct solution of one area's linear system, as diagonal blocks plus a low-rank correction (Woodbury identity)."""

from typing import NamedTuple

import numpy as np

from geography.arrays import Bools, Floats, Ints, compile_kernel, compile_scalar_kernel

_MIN_LAPACK_SIZE = 24  # below this, calling LAPACK costs more than the work


class Precision(NamedTuple):
    """The precision matrices J of a sibling group, restricted to `cells`. See `PrecisionStructure` for the terms."""

    terms: Floats  # [term set, term, class, class]
    term_set: Ints  # of each sibling
    cells: Ints  # the cell index of each position, sorted by block
    class_of_cell: Ints
    block_of_cell: Ints
    term_keys: Ints  # [term, cell]
    low_rank_rows: Ints  # [term, cell]


class Factorisation(NamedTuple):
    """The inverse of `A + U' C U` over an area's support. `A` is block diagonal, and each row of `U` sums cells."""

    support: Ints  # the positions of the cells that may be nonzero
    block_starts: Ints
    inverses: Floats  # of the blocks, flattened and concatenated
    low_rank_indices: Ints  # [partition, support index]: the row of U; its last row is padding, for cells in no sum
    core: Floats  # (I + C U inverse(A) U')^-1 C
    penalised_rows: Ints  # the limited rows that have a penalty; they are the last rows of U before the padding


@compile_kernel
def _invert_blocks(values: Floats, block_starts: Ints) -> None:
    """Invert in place the positive definite blocks with these offsets, which `values` holds row by row."""
    start = np.uint64(0)
    for block in range(len(block_starts) - 1):
        size = np.uint64(block_starts[block + 1] - block_starts[block])
        if size >= _MIN_LAPACK_SIZE:
            inverse = np.linalg.inv(values[start : start + size * size].reshape(np.int64(size), np.int64(size))).ravel()
            for index in range(size * size):
                values[start + index] = inverse[index]
        for pivot in range(size if size < _MIN_LAPACK_SIZE else np.uint64(0)):
            pivot_row = start + pivot * size
            scale = 1 / values[pivot_row + pivot]
            values[pivot_row + pivot] = 1
            for column in range(size):
                values[pivot_row + column] *= scale
            for index in range(size):
                if index != pivot:
                    row = start + index * size
                    multiple, values[row + pivot] = values[row + pivot], 0
                    for column in range(size):
                        values[row + column] -= multiple * values[pivot_row + column]
        start += size * size


@compile_kernel
def invert_submatrices(matrices: Floats, is_active: Bools, ridge: Floats) -> Floats:
    """Invert each of `matrices[area]` plus `ridge[area]` over the classes in `is_active[area]`; zero elsewhere."""
    result = np.zeros(matrices.shape)
    for area in range(len(matrices)):
        classes = np.flatnonzero(is_active[area])
        submatrix = np.empty((len(classes), len(classes)))
        for index in range(matrices.shape[1]):
            for i, row in enumerate(classes):
                for j, column in enumerate(classes):
                    submatrix[i, j] = (matrices[area, index, row, column] + matrices[area, index, column, row]) / 2
                submatrix[i, i] += ridge[area]
            _invert_blocks(submatrix.ravel(), np.array([0, len(classes)]))
            for i, row in enumerate(classes):
                for j, column in enumerate(classes):
                    result[area, index, row, column] = submatrix[i, j]
    return result


@compile_kernel
def factorise_matrix(
    precision: Precision, sibling: int, support: Ints, diagonal: Floats, penalty: Floats, layers: Ints
) -> Factorisation:
    """Factorise the precision matrix of one sibling, plus a diagonal and quadratic penalties.

    Args:
        precision: The matrices of the sibling group.
        sibling: The index of the sibling.
        support: The positions that the matrix is restricted to.
        diagonal: The value added to the diagonal, by support index.
        penalty: The weight on the square of each limited row.
        layers: The limited rows, as in `RowSystem.layers`.
    """
    all_terms, term_set, group_cells, classes, blocks, keys, low_rank_rows = precision
    terms = all_terms[term_set[sibling]]
    size = len(support)
    cells = np.empty(size, np.int64)
    block_starts = np.empty(size + 1, np.int64)
    block_count = 0
    for i in range(size):
        cells[i] = group_cells[support[i]]
        if i == 0 or blocks[cells[i]] != blocks[cells[i - 1]]:
            block_starts[block_count] = i
            block_count += 1
    block_starts[block_count] = size

    indices = np.full((len(low_rank_rows) + len(layers), size), -1, np.int64)
    row_term, row_cell = np.empty((2, len(low_rank_rows) * size), np.int64)
    penalised_rows = np.empty(len(penalty), np.int64)
    is_block_diagonal = np.ones(len(low_rank_rows), np.bool_)
    partition_count = rank = penalty_count = 0
    for term in range(len(low_rank_rows)):
        first, max_row = rank, -1
        for i in range(size):
            max_row = max(max_row, low_rank_rows[term, cells[i]])
        slots = np.full(max_row + 1, -1, np.int64)
        for i in range(size):
            row = low_rank_rows[term, cells[i]]
            if row >= 0:
                if slots[row] < 0:
                    slots[row], row_term[rank], row_cell[rank] = rank, term, cells[i]
                    rank += 1
                indices[partition_count, i] = slots[row]
        if rank > first:
            is_block_diagonal[term] = False
            partition_count += 1
    slots = np.full(len(penalty), -1, np.int64)
    for layer in range(len(layers)):
        first = penalty_count
        for i in range(size):
            row = layers[layer, cells[i]]
            if row >= 0 and penalty[row] > 0:
                if slots[row] < 0:
                    slots[row], penalised_rows[penalty_count] = rank + penalty_count, row
                    penalty_count += 1
                indices[partition_count, i] = slots[row]
        partition_count += penalty_count > first
    padding = rank + penalty_count
    for partition in range(partition_count):
        for i in range(size):
            if indices[partition, i] < 0:
                indices[partition, i] = padding

    block_starts, indices, entry_count = block_starts[: block_count + 1], indices[:partition_count], 0
    for block in range(block_count):
        entry_count += (block_starts[block + 1] - block_starts[block]) ** 2
    # Unsigned indices avoid numba's check for negative indices.
    inverses, cell_classes, cell_keys = np.zeros(entry_count), np.empty(size, np.uint64), np.empty(size, np.int64)
    for i in range(size):
        cell_classes[i] = classes[cells[i]]
    for term in range(len(low_rank_rows)):
        if is_block_diagonal[term]:
            for i in range(size):
                cell_keys[i] = keys[term, cells[i]]
            entry = np.uint64(0)
            for block in range(block_count):
                low, high = np.uint64(block_starts[block]), np.uint64(block_starts[block + 1])
                for p in range(low, high):
                    for q in range(low, high):
                        is_coupled = (cell_keys[p] == cell_keys[q]) & (cell_keys[p] >= 0)
                        inverses[entry] += is_coupled * terms[term, cell_classes[p], cell_classes[q]]
                        entry += np.uint64(1)
    end = 0
    for block in range(block_count):
        first, width = block_starts[block], block_starts[block + 1] - block_starts[block]
        for i in range(width):
            inverses[end + i * (width + 1)] += diagonal[first + i]
        end += width * width
    _invert_blocks(inverses, block_starts)
    projected = np.zeros((padding + 1, padding + 1))  # U inverse(A) U'
    for partition in range(partition_count):
        for other_partition in range(partition + 1):
            entry, weight = np.uint64(0), 0.5 if partition == other_partition else 1.0
            for block in range(block_count):
                low, high = np.uint64(block_starts[block]), np.uint64(block_starts[block + 1])
                for p in range(low, high):
                    for q in range(low, high):
                        row_index, column = np.uint64(indices[partition, p]), np.uint64(indices[other_partition, q])
                        projected[row_index, column] += weight * inverses[entry]
                        entry += np.uint64(1)
    for a in range(padding + 1):
        for b in range(a + 1):
            projected[a, b] = projected[b, a] = projected[a, b] + projected[b, a]

    coupling = np.zeros((padding + 1, padding + 1))  # C
    for a in range(rank):
        term, cell = row_term[a], row_cell[a]
        for b in range(rank):
            if row_term[b] == term and keys[term, cell] == keys[term, row_cell[b]]:
                coupling[a, b] = terms[term, classes[cell], classes[row_cell[b]]]
    for a in range(penalty_count):
        coupling[rank + a, rank + a] = penalty[penalised_rows[a]]
    core = _compute_core(coupling, projected)
    return Factorisation(support, block_starts, inverses, indices, core, penalised_rows[:penalty_count])


@compile_kernel
def _compute_core(coupling: Floats, projected: Floats) -> Floats:
    """Return `inverse(I + coupling @ projected) @ coupling`. Small matrices take Gauss-Jordan elimination."""
    size = len(coupling)
    if size >= _MIN_LAPACK_SIZE:
        core: Floats = np.linalg.inv(np.eye(size) + coupling @ projected) @ coupling
        return core
    rows = np.zeros((size, 2 * size))
    for a in range(size):
        rows[a, a] = 1
        for b in range(size):
            rows[a, size + b] = weight = coupling[a, b]
            for column in range(size if weight else 0):
                rows[a, column] += weight * projected[b, column]
    for pivot in range(size):
        best = pivot
        for a in range(pivot + 1, size):
            best = a if abs(rows[a, pivot]) > abs(rows[best, pivot]) else best
        scale = 1 / rows[best, pivot]
        for column in range(2 * size):
            value = rows[best, column] * scale
            rows[best, column] = rows[pivot, column]
            rows[pivot, column] = value
        for a in range(size):
            multiple = rows[a, pivot] if a != pivot else 0.0
            for column in range(2 * size if multiple else 0):
                rows[a, column] -= multiple * rows[pivot, column]
    return rows[:, size:].copy()


@compile_scalar_kernel
def solve_system(matrix: Factorisation, vector: Floats, result: Floats, sums: Floats, coefficients: Floats) -> None:
    """Set `result` to the solution for the right side `vector`. Overwrites `vector`, `sums` and `coefficients`."""
    rank = len(matrix.core)
    _solve_blocks(matrix.block_starts, matrix.inverses, vector, result)
    if rank > 1:
        gather_sums(matrix.low_rank_indices, result, sums, rank)
        for a in range(rank):
            total = 0.0
            for b in range(rank):
                total -= matrix.core[a, b] * sums[b]
            coefficients[a] = total
        scatter_sums(matrix.low_rank_indices, coefficients, vector)
        _solve_blocks(matrix.block_starts, matrix.inverses, vector, result)


@compile_kernel
def compute_inverse_diagonal(matrix: Factorisation, result: Floats) -> None:
    """Set `result`, by support index, to the diagonal of the inverse of `matrix`."""
    starts, indices, inverses, core = matrix.block_starts, matrix.low_rank_indices, matrix.inverses, matrix.core
    slots, rows, sums = np.full(len(core), -1), np.empty(len(core), np.uint64), np.empty(len(core))
    offset = np.uint64(0)
    for block in range(len(starts) - 1):
        first, last, used_count = np.uint64(starts[block]), np.uint64(starts[block + 1]), 0
        for partition in range(len(indices)):
            for j in range(first, last):
                row = np.uint64(indices[partition, j])
                if slots[row] < 0:
                    slots[row], rows[used_count], used_count = used_count, row, used_count + 1
        for i in range(first, last):
            for a in range(used_count):
                sums[a] = 0
            for partition in range(len(indices)):
                for j in range(first, last):
                    sums[np.uint64(slots[np.uint64(indices[partition, j])])] += inverses[offset + j - first]
            total = inverses[offset + i - first]
            for a in range(used_count):
                product = core[rows[a], rows[a]] * sums[a]
                for b in range(a):
                    product += (core[rows[a], rows[b]] + core[rows[b], rows[a]]) * sums[b]
                total -= sums[a] * product
            result[i], offset = total, offset + last - first
        for a in range(used_count):
            slots[rows[a]] = -1


@compile_scalar_kernel
def gather_sums(low_rank_indices: Ints, vector: Floats, sums: Floats, rank: int) -> None:
    """Set the first `rank` entries of `sums` to U times `vector`."""
    for a in range(rank):
        sums[a] = 0
    for i in range(low_rank_indices.shape[1]):
        for partition in range(len(low_rank_indices)):
            sums[np.uint64(low_rank_indices[partition, i])] += vector[i]


@compile_scalar_kernel
def scatter_sums(low_rank_indices: Ints, coefficients: Floats, vector: Floats) -> None:
    """Add U' times `coefficients` to `vector`."""
    for partition in range(len(low_rank_indices)):
        for i in range(low_rank_indices.shape[1]):
            vector[i] += coefficients[np.uint64(low_rank_indices[partition, i])]


@compile_scalar_kernel
def _solve_blocks(block_starts: Ints, inverses: Floats, vector: Floats, result: Floats) -> None:
    # Unsigned indices avoid numba's check for negative indices.
    offset = np.uint64(0)
    for block in range(len(block_starts) - 1):
        first, last = np.uint64(block_starts[block]), np.uint64(block_starts[block + 1])
        for i in range(first, last):
            total = 0.0
            for j in range(first, last):
                total += inverses[offset] * vector[j]
                offset += np.uint64(1)
            result[i] = total
