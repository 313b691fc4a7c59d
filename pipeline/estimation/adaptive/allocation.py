"""Splits integer counts into finer cells, so that they add up both within each row and over sibling rows."""

from typing import NamedTuple

import numpy as np

from geography.arrays import Floats, Ints, apportion_totals, compile_kernel, compute_offsets

_MAX_SWEEPS = 100
_LIMIT_PENALTY = 1e9
_TOLERANCE = 0.02


class SplitSums(NamedTuple):
    """The sums that a split must have. Both kinds must agree, and then a split exists.

    Attributes:
        coarse_counts: The sums of each row, of shape [row, coarse cell].
        coarse_cells: The coarse cell of each cell.
        parents: The parent of each row.
        parent_counts: The sums over the rows of each parent, of shape [parent, cell].
    """

    coarse_counts: Ints
    coarse_cells: Ints
    parents: Ints
    parent_counts: Ints


def split_counts(means: Floats, variances: Floats, sums: SplitSums, soft_limits: Ints | None = None) -> Ints:
    """Return non-negative integers near `means`, which has the shape [row, cell]. Larger `variances` move further.

    A count exceeds its entry of `soft_limits` only if the rounding finds no other way to reach `sums`.
    """
    order = np.argsort(sums.parents, kind="stable")
    starts = compute_offsets(np.bincount(sums.parents, minlength=len(sums.parent_counts)))
    counts = np.zeros(means.shape, np.int64)
    for coarse_cell in range(sums.coarse_counts.shape[1]):
        cells = np.flatnonzero(sums.coarse_cells == coarse_cell)
        block, row_totals = np.ix_(order, cells), sums.coarse_counts[order, coarse_cell].astype(np.int64)
        column_totals = np.ascontiguousarray(sums.parent_counts[:, cells], np.int64)
        limits = np.minimum(
            row_totals[:, None], np.full(len(cells), np.inf) if soft_limits is None else soft_limits[block]
        ).astype(float)
        values = np.clip(means[block], 0.0, limits)
        _rake_blocks(values, variances[block], limits, row_totals, column_totals, starts)
        counts[block] = _round_blocks(values, limits, row_totals, column_totals, starts)
    return counts


def split_in_two(means: Floats, variances: Floats, totals: Ints, parents: Ints, parent_parts: Ints) -> Ints:
    """Return the first of two parts of each of `totals`, near `means`. They sum to `parent_parts`, [parent, part]."""
    sums = SplitSums(totals[:, None], np.zeros(2, np.int64), parents, parent_parts)
    return split_counts(np.column_stack([means, totals - means]), np.column_stack([variances, variances]), sums)[:, 0]


def round_rows(means: Floats, variances: Floats, coarse_counts: Ints, coarse_cells: Ints) -> Ints:
    """As `split_counts`, for rows that have no parent."""
    sum_indices = (np.arange(len(means))[:, None] * coarse_counts.shape[1] + coarse_cells).reshape(-1)
    values, totals = np.maximum(means, 0).reshape(-1), coarse_counts.reshape(-1)
    gaps = totals - np.bincount(sum_indices, values, len(totals))
    weights = variances.reshape(-1) * np.where(values > 0, 1, 1e-9)
    values = np.maximum(values + weights * gaps[sum_indices] / np.bincount(sum_indices, weights)[sum_indices], 1e-9)
    quotas = values * totals[sum_indices] / np.bincount(sum_indices, values)[sum_indices]
    return apportion_totals(quotas, sum_indices, totals).reshape(means.shape)


@compile_kernel
def _shift_to_total(values: Floats, weights: Floats, limits: Floats, total: int) -> float:
    """Move `values` towards the sum `total` in proportion to `weights`, from 0 to `limits`. Return the former gap."""
    gap, weight_sum = float(total), 0.0
    for value in values:
        gap -= value
    for index in range(len(values)):
        weight_sum += weights[index] if (values[index] < limits[index] if gap > 0 else values[index] > 0) else 0.0
    for index in range(len(values) if weight_sum > 0 else 0):
        values[index] = min(max(values[index] + gap * weights[index] / weight_sum, 0.0), limits[index])
    return abs(gap)


@compile_kernel
def _rake_blocks(
    values: Floats, weights: Floats, limits: Floats, row_totals: Ints, column_totals: Ints, starts: Ints
) -> None:
    for parent in range(len(column_totals)):
        first, last = starts[parent], starts[parent + 1]
        for _ in range(_MAX_SWEEPS):
            gap = 0.0
            for row in range(first, last):
                gap = max(gap, _shift_to_total(values[row], weights[row], limits[row], row_totals[row]))
            for cell in range(values.shape[1]):
                column = values[first:last, cell], weights[first:last, cell], limits[first:last, cell]
                gap = max(gap, _shift_to_total(*column, column_totals[parent, cell]))
            if gap < _TOLERANCE:
                break


@compile_kernel
def _round_blocks(values: Floats, limits: Floats, row_totals: Ints, column_totals: Ints, starts: Ints) -> Ints:
    """Round row by row, within what is left of each column, and carry each column's rounding error to the next row."""
    width = values.shape[1]
    counts, remaining, targets = np.zeros(values.shape, np.int64), column_totals.copy(), np.zeros(width)
    for parent in range(len(column_totals)):
        targets[:] = 0.0
        for row in range(starts[parent], starts[parent + 1]):
            gap = row_totals[row]
            for cell in range(width):
                targets[cell] += values[row, cell]
                counts[row, cell] = min(max(int(targets[cell]), 0), int(limits[row, cell]), remaining[parent, cell])
                gap -= counts[row, cell]
            while gap:
                step, best_cell, best_gain = 1 if gap > 0 else -1, -1, 0.0
                for cell in range(width):
                    gain = step * (targets[cell] - counts[row, cell])
                    gain -= _LIMIT_PENALTY if counts[row, cell] + step > limits[row, cell] else 0.0
                    if 0 <= counts[row, cell] + step <= remaining[parent, cell] and (best_cell < 0 or gain > best_gain):
                        best_cell, best_gain = cell, gain
                counts[row, best_cell] += step
                gap -= step
            for cell in range(width):
                targets[cell] -= counts[row, cell]
                remaining[parent, cell] -= counts[row, cell]
    return counts
