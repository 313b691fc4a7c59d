"""A local search that moves single units between integer counts, until they satisfy sparse inequalities."""

from typing import NamedTuple

import numpy as np
lazy from scipy import sparse

from geography.arrays import Floats, Ints, compile_kernel, compute_offsets

type _SparseMatrix = sparse.csr_array  # a field of this type does not import scipy.sparse when its class is defined

_SEARCH_SWEEPS = 25
_MIN_PARTNERS = 16  # rows that the first sweep tries for a move; each later sweep tries more
_COST_SCALE, _MAX_COST = 1e-3, 0.1  # so that the four costs of a move never outweigh one unit of violation


class Inequalities(NamedTuple):
    """`matrix @ counts <= bounds`, for counts that are flattened from [row, cell]. Entries are 1 or -1."""

    matrix: _SparseMatrix
    bounds: Floats


class FixedSums(NamedTuple):
    """The sums that moves must keep.

    Attributes:
        coarse_cells: Each row keeps its sum over the cells with one label here. None needs rows of one cell.
        parents: Each cell keeps its sum over the rows with one of these ascending labels, if there are any.
    """

    coarse_cells: Ints | None
    parents: Ints | None


def search_moves(counts: Ints, means: Floats, variances: Floats, inequalities: Inequalities, sums: FixedSums) -> None:
    """Change the contiguous `counts`, [row, cell], in place and stay near `means`. Violations can remain."""
    matrix, parents = inequalities.matrix, np.arange(len(counts)) if sums.parents is None else sums.parents
    starts = compute_offsets(np.bincount(parents))
    _search_moves(
        flat := counts.reshape(-1, copy=False),
        np.column_stack([means.reshape(-1), variances.reshape(-1)]),
        (matrix @ flat - inequalities.bounds).astype(np.int64),
        get_csr_arrays(matrix),
        get_csr_arrays(matrix.T.tocsr()),
        np.column_stack([starts[parents], np.diff(starts)[parents]]),
        np.zeros(1, np.int64) if sums.coarse_cells is None else sums.coarse_cells.astype(np.int64),
        sums.coarse_cells is not None,
        sums.parents is not None,
    )


def get_csr_arrays(matrix: _SparseMatrix) -> tuple[Ints, Ints, Ints]:
    """Return the row offsets, column indices and entries in one type, so that each kernel is compiled once."""
    return np.asarray(matrix.indptr, np.int64), np.asarray(matrix.indices, np.int64), np.asarray(matrix.data, np.int64)


@compile_kernel
def _search_moves(
    counts: Ints,
    moments: Floats,
    excesses: Ints,
    by_inequality: tuple[Ints, Ints, Ints],
    by_variable: tuple[Ints, Ints, Ints],
    siblings: Ints,
    coarse_cells: Ints,
    has_row_sums: bool,
    has_column_sums: bool,
) -> None:
    """Reduce the positive `excesses` by unit moves of `counts`, which keep all sums.

    A move changes two cells in two sibling rows of one group. It must lower the weighted violation, and an inequality
    that no move improves gets a larger weight (Morris's breakout method). `moments` has each count's mean and variance,
    and `siblings` each row's first sibling and their number.
    """
    starts, variables, signs = by_inequality
    variable_starts, inequalities, variable_signs = by_variable
    width, weights = len(coarse_cells), np.ones(len(excesses))

    def score_change(variable: int, step: int) -> float:
        if counts[variable] + step < 0:
            return np.inf
        cost = _COST_SCALE * (2 * step * (counts[variable] - moments[variable, 0]) + 1) / moments[variable, 1]
        score: float = _MAX_COST * cost / (_MAX_COST + abs(cost))
        for entry in range(variable_starts[variable], variable_starts[variable + 1]):
            excess = excesses[inequalities[entry]]
            score += weights[inequalities[entry]] * (max(excess + step * variable_signs[entry], 0) - max(excess, 0))
        return score

    for sweep in range(_SEARCH_SWEEPS):
        partner_count, is_violated = _MIN_PARTNERS * (1 + sweep * sweep), False
        for index in range(len(excesses)):
            while excesses[index] > 0:
                is_violated, best_score, best_step, best_move = True, -0.5, 0, (-1, -1, -1, -1)
                offset = 7919 * (index + excesses[index] + sweep)
                for entry in range(starts[index], starts[index + 1]):
                    first, step = variables[entry], -signs[entry]
                    row, cell, first_score = first // width, first % width, score_change(first, step)
                    for cell_index in range(min(width, 4 * partner_count) if first_score < np.inf else 0):
                        other_cell = (offset + cell_index) % width
                        if has_row_sums and (other_cell == cell or coarse_cells[other_cell] != coarse_cells[cell]):
                            continue
                        second = row * width + other_cell if has_row_sums else -1
                        row_score = first_score + (score_change(second, -step) if has_row_sums else 0.0)
                        for row_index in range(min(siblings[row, 1], partner_count) if row_score < -0.5 else 0):
                            other_row = siblings[row, 0] + (offset + row_index) % siblings[row, 1]
                            third = other_row * width + cell if has_column_sums else -1
                            fourth = other_row * width + other_cell if has_column_sums and has_row_sums else -1
                            score = row_score + (score_change(third, -step) if third >= 0 else 0.0)
                            score += score_change(fourth, step) if fourth >= 0 else 0.0
                            if third != first and score < best_score:
                                best_score, best_step, best_move = score, step, (first, second, fourth, third)
                if not best_step:
                    weights[index] += 1 + weights[index] // 2
                    break
                for variable in best_move:  # the signs alternate
                    if variable >= 0:
                        counts[variable] += best_step
                        for entry in range(variable_starts[variable], variable_starts[variable + 1]):
                            excesses[inequalities[entry]] += best_step * variable_signs[entry]
                    best_step = -best_step
        if not is_violated:
            break
