"""Rounds each area's table of household cells by person cells, with exact sums by person cell."""

import numpy as np

from geography.arrays import Bools, Floats, Ints, compile_kernel

_IMPOSSIBLE_PENALTY = 1e12


@compile_kernel
def round_allocations(fit: Floats, persons: Ints, lower: Ints, upper: Ints, is_possible: Bools) -> Ints:
    """Round `fit`, of shape [household cell, person cell, area], whose sums over the first axis are `persons`.

    Each cell's rounding error is carried into the next area, so that it does not accumulate in larger areas. Then
    single persons move until each household cell is within `lower` and `upper`, which must admit the area's total.
    """
    row_count, column_count, area_count = fit.shape
    result = np.zeros(fit.shape, np.int32)
    errors, sizes = np.zeros((row_count, column_count)), np.zeros(row_count, np.int64)
    for area in range(area_count):
        sizes[:] = 0
        for column in range(column_count):
            remainder = persons[column, area]
            for row in range(row_count):
                count = int(fit[row, column, area])
                result[row, column, area] = count
                errors[row, column] += fit[row, column, area] - count
                sizes[row] += count
                remainder -= count
            for _ in range(remainder):
                best_row, best_score = 0, -np.inf
                for row in range(row_count):
                    is_excluded = sizes[row] >= upper[row, area] or result[row, column, area] > fit[row, column, area]
                    score = errors[row, column] - _IMPOSSIBLE_PENALTY * (
                        is_excluded + 2 * (not is_possible[row, column])
                    )
                    if score > best_score:
                        best_row, best_score = row, score
                result[best_row, column, area] += 1
                errors[best_row, column] -= 1
                sizes[best_row] += 1
        _repair_bounds(result[:, :, area], errors, sizes, lower[:, area], upper[:, area], is_possible)
    return result


@compile_kernel
def _repair_bounds(counts: Ints, errors: Floats, sizes: Ints, lower: Ints, upper: Ints, is_possible: Bools) -> None:
    """Move persons between the rows of `counts`. Each move reduces a violation of the bounds, and creates none."""
    for row in range(len(sizes)):
        while sizes[row] < lower[row] or sizes[row] > upper[row]:
            step = 1 if sizes[row] < lower[row] else -1
            best_other, best_column, best_score = -1, -1, -np.inf
            for other in range(len(sizes)):
                if (sizes[other] <= lower[other]) if step > 0 else (sizes[other] >= upper[other]):
                    continue
                source, target = (other, row) if step > 0 else (row, other)
                for column in range(counts.shape[1]):
                    score = errors[target, column] - errors[source, column]
                    score -= _IMPOSSIBLE_PENALTY * (not is_possible[target, column])
                    if counts[source, column] > 0 and score > best_score:
                        best_other, best_column, best_score = other, column, score
            assert best_other >= 0, "the bounds do not admit the area's persons"
            for index, change in ((row, step), (best_other, -step)):
                counts[index, best_column] += change
                errors[index, best_column] -= change
                sizes[index] += change
