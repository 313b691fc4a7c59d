"""Chooses initial secondaries from a relaxation in which each equation is considered on its own.

A null can change only if, in each of its equations, the other nulls can compensate. An equation where they cannot is
*deficient* and needs another null, so the relaxation is a set cover problem. Its solution prefers variables that serve
several equations, which a search for one witness at a time does not.
"""

import numpy as np
from scipy import sparse

from geography.arrays import Bools, Floats, Ints
from pipeline.methods.suppress.beam_search import RecordArray

_UNBOUNDED = 2.0**50  # the supply of a variable that can increase
_MAX_COST = 30  # a costlier variable is left to the search, which suppresses it only for a witness
_MAX_DEFICIENT_SHARE = 0.5  # rows per sensitive variable. Beyond it, the cover is too small a part of the pattern
_ITERATION_COUNT, _STEP_SIZE, _STEP_DECAY = 60, 0.3, 0.95  # of the subgradient method
_SMOOTHING = 0.1  # of the moving average of its solutions
_FIXED_SHARE, _MIN_FIXED_COUNT = 0.1, 5  # columns that one round may fix, as a share of the uncovered rows


def choose_initial_secondaries(
    matrix: sparse.csc_array, variables: RecordArray, statuses: RecordArray, limits: RecordArray, needs: RecordArray
) -> Ints:
    """Return cheap published variables that cover the deficient rows of `matrix`, or none if those are too many.

    The arguments are as in `SearchState`.
    """
    entries = matrix.tocsr().tocoo()
    (rows, columns), costs = entries.coords, variables["cost"]
    is_null, is_pending = variables["is_null"][columns], (variables["is_null"] & statuses["is_pending"])
    is_candidate = ~is_null & ~variables["is_locked"][columns] & (costs[columns] <= _MAX_COST)
    is_deficient = np.zeros(matrix.shape[0], bool)
    for measure_limits, measure_needs in zip(limits, needs, strict=True):
        entry_needs = np.where(is_pending, measure_needs, np.zeros_like(measure_needs))[columns]
        entry_needs["must_vary"] &= statuses["must_vary"][columns]
        for deficits, supplies in _compute_deficits(entries, is_null, measure_limits[columns], entry_needs):
            is_deficient |= deficits > 0
            is_candidate &= supplies >= deficits[rows]
    if is_deficient.sum() > _MAX_DEFICIENT_SHARE * (is_pending & statuses["must_vary"]).sum():
        return np.zeros(0, np.int64)
    # A new null in a row that has none needs another there.
    partner_costs = -_compute_row_maxima(entries, -costs[columns] * ~is_null)
    costs = costs + np.bincount(columns, partner_costs[rows], len(costs))
    is_candidate &= is_deficient[rows]
    cover = sparse.csr_array((np.ones(is_candidate.sum()), (rows[is_candidate], columns[is_candidate])), matrix.shape)
    return solve_set_cover(cover[np.diff(cover.indptr) > 0], costs)


def solve_set_cover(matrix: sparse.csr_array, costs: Floats) -> Ints:
    """Return cheap columns of the 0-1 `matrix` that together have a 1 in every row. No row may be empty.

    Each round optimises the Lagrangian prices of the uncovered rows, and fixes the disjoint columns that they favour.
    """
    chosen: list[int] = []
    while matrix.shape[0]:
        by_column = matrix.T.tocsr()
        sizes, usage = np.diff(by_column.indptr), np.zeros(len(costs))
        scales = np.minimum.reduceat((costs / np.maximum(sizes, 1))[matrix.indices], matrix.indptr[:-1])
        if not chosen:
            prices = scales
        for iteration in range(_ITERATION_COUNT):
            is_used = costs < by_column @ prices
            usage += _SMOOTHING * (is_used - usage)
            steps = _STEP_SIZE * _STEP_DECAY**iteration * scales
            prices = np.maximum(prices + steps * np.maximum(1 - matrix @ is_used, -1), 0)
        order = np.lexsort((-(by_column @ prices) / costs, -usage))
        is_uncovered = np.ones(matrix.shape[0], bool)
        for column in order[sizes[order] > 0][: max(int(_FIXED_SHARE * matrix.shape[0]), _MIN_FIXED_COUNT)].tolist():
            members = by_column.indices[by_column.indptr[column] : by_column.indptr[column + 1]]
            if is_uncovered[members].all():
                is_uncovered[members] = False
                chosen.append(column)
        matrix, prices = matrix[is_uncovered], prices[is_uncovered]
    return np.array(chosen, np.int64)


def _compute_deficits(
    entries: sparse.coo_array, is_null: Bools, limits: RecordArray, needs: RecordArray
) -> list[tuple[Floats, Floats]]:
    """Return the largest deficit of each row and the supply of each entry, for a positive and a negative residual.

    The *supply* of a variable is the residual that it can correct. The *deficit* of a null is its required change
    minus the supply of the other nulls, without the insider who knows most of it. The arguments are by entry.
    """
    rows, deficits, supplies = entries.coords[0], [], []
    is_variation = needs["must_vary"] & (needs["increase"] == 0) & (needs["decrease"] == 0)
    for sign in (1, -1):
        has_sign = entries.data == sign  # so its increase causes the residual, and its decrease corrects it
        supply = np.where(has_sign, limits["capacity"], _UNBOUNDED) * ~limits["is_fixed"]
        known_supply = np.where(has_sign, limits["known_capacity"], supply) * ~limits["is_exact"]
        losses = np.maximum(supply - known_supply, 0) * (is_null & (limits["owner"] >= 0))
        available = np.bincount(rows, supply * is_null)[rows] - supply
        available -= _compute_other_maxima(entries, losses) * (has_sign & needs["resists_insiders"])
        available *= has_sign | (limits["capacity"] > 0)
        demands = np.where(is_variation, 1, np.where(has_sign, needs["increase"], needs["decrease"]))
        deficits.append((demands - available) * (demands > 0))
        supplies.append(supply)
    # A variation needs only one direction. If it has none, the increase is required.
    is_determined = (deficits[0] > 0) & (deficits[1] > 0)
    return [
        (_compute_row_maxima(entries, np.where(is_variation, is_determined & (entries.data == sign), deficit)), supply)
        for sign, deficit, supply in zip((1, -1), deficits, supplies, strict=True)
    ]


def _compute_row_maxima(entries: sparse.coo_array, values: Floats) -> Floats:
    """Return the maximum of the `values` of the entries in each row."""
    maxima = np.full(entries.shape[0], -np.inf)
    np.maximum.at(maxima, entries.coords[0], values)
    return maxima


def _compute_other_maxima(entries: sparse.coo_array, values: Floats) -> Floats:
    """Return for each entry the maximum of the non-negative `values` of the other entries in its row."""
    rows = entries.coords[0]
    maxima = _compute_row_maxima(entries, values)[rows]
    is_maximum = values == maxima
    is_sole_maximum = is_maximum & (np.bincount(rows, is_maximum)[rows] == 1)
    others: Floats = np.where(is_sole_maximum, _compute_row_maxima(entries, values * ~is_sole_maximum)[rows], maxima)
    return others
