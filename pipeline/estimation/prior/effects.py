"""Prediction of each cell's rate from the sibling's other cells, through the random effects that they share.

In a stratum, a cell's log rate is the sibling's size effect plus, for each attribute, its category's effect minus the
mean effect of all categories. So a category effect changes the composition of a population, not its size.
"""

import math
from typing import NamedTuple

import numpy as np

from geography.arrays import Floats, Ints, compile_kernel
from pipeline.estimation.prior import state as layers
from pipeline.estimation.prior.state import MAX_LOG_VARIANCE, OFFSET, RELIABILITY, RESIDUAL, SHRINKAGE, Prior

_STUDENT_DOF, _FIRST_SIZE_VARIANCE, _MIN_RATE = 4.0, 0.5, 1e-4
_MAX_EFFECTS = 32  # per stratum. The effect of a smaller category is treated as independent between cells
_LARGE_SHARE, _MIN_PERSONS = 0.05, 8


class Effects(NamedTuple):
    """The effects of one sibling group in one stratum. Effect 0 is the size, minus the mean category effects."""

    positions: Ints  # of the stratum's cells
    of_cell: Ints  # [cell, attribute]: the effect; -1 for one that is not shared, 0 if the attribute has one category
    attribute: Ints  # of each effect
    shares: Floats  # of the parent's population, in each effect's category
    loadings: Floats  # [cell, attribute]: the variance that shared effects of variance 1 give its log rate


class GroupArrays(NamedTuple):
    """The arrays of a sibling group that all strata share."""

    usable: Floats  # [sibling, position]: 1 if the count may be nonzero, otherwise 0
    parent: Floats  # [position]
    state: Floats  # [layer, sibling, position]
    log_sizes: Floats  # [stratum, sibling]: the logarithm of the hint
    sizes: Floats  # [stratum, sibling, column]: the state of the size effects


@compile_kernel
def select_effects(stratum: int, strata: Ints, cells: Ints, parent: Floats, categories: Ints) -> Effects:
    """Select the categories with the largest populations as the shared effects of one stratum.

    Args:
        stratum: The index of the stratum.
        strata: The stratum of each position.
        cells: The cell index of each position.
        parent: The parent's count at each position.
        categories: The category indices, [attribute, cell].
    """
    positions = np.flatnonzero(strata == stratum)
    attribute_count, size = len(categories), len(positions)
    of_cell = np.zeros((size, attribute_count), np.int64)
    persons = np.zeros(size * attribute_count + 1)
    cell_counts, attributes = np.zeros(len(persons), np.int64), np.zeros(len(persons), np.int64)
    candidate_count, total = 1, parent[positions].sum()
    for attribute in range(attribute_count):
        candidates = np.zeros(categories[attribute, -1] + 1, np.int64)
        for i, position in enumerate(positions):
            category = categories[attribute, cells[position]]
            if not candidates[category]:
                candidates[category], attributes[candidate_count] = candidate_count, attribute
                candidate_count += 1
            of_cell[i, attribute] = candidates[category]
            persons[candidates[category]] += parent[position]
            cell_counts[candidates[category]] += 1
    new_indices, selected, count = np.full(candidate_count, -1), np.zeros(_MAX_EFFECTS, np.int64), 1
    for _ in range(candidate_count):
        effect = int(persons[:candidate_count].argmax())
        if persons[effect] < _MIN_PERSONS or count == _MAX_EFFECTS:
            break
        if cell_counts[effect] < size and (cell_counts[effect] > 1 or persons[effect] > _LARGE_SHARE * total):
            new_indices[effect], selected[count], count = count, effect, count + 1
        persons[effect] = -persons[effect]  # marks it as visited
    for i in range(size):
        for attribute in range(attribute_count):
            effect = of_cell[i, attribute]
            of_cell[i, attribute] = new_indices[effect] if cell_counts[effect] < size else 0
    shares = -persons[selected[:count]] / total
    shares[0] = 1
    loadings = np.zeros((size, attribute_count))
    for effect in range(1, count):
        attribute = attributes[selected[effect]]
        for i in range(size):
            loadings[i, attribute] += ((of_cell[i, attribute] == effect) - shares[effect]) ** 2
    return Effects(positions, of_cell, attributes[selected[:count]], shares, loadings)


@compile_kernel
def predict_rates(
    stratum: int, effects: Effects, prior: Prior, group: GroupArrays, sums: Floats, is_first: bool
) -> None:
    """Set each cell's rate, and the mean and variance of its logarithm, from the sites of the sibling's other cells.

    Args:
        stratum: The index of the stratum.
        effects: Its effects.
        prior: The parameters of the level.
        group: The sibling group, whose `state` and `sizes` are updated.
        sums: Accumulates, by attribute, the sum of the squared effects and their effective degrees of freedom.
        is_first: Whether this is the first iteration, in which there are no sites yet.
    """
    positions, of_cell, attribute, shares, loadings = effects
    usable, parent, state, sizes = group.usable, group.parent, group.state, group.sizes[stratum]
    slope, size_variance, variances = prior.size_slopes[stratum], prior.size_variances[stratum], prior.variances
    log_sizes = group.log_sizes[stratum]
    # Every innermost loop is over the siblings that may have persons in the stratum, so that it is vectorised.
    siblings, count, size_sum = np.empty(len(usable), np.uint64), 0, 0.0
    for sibling in range(len(usable)):
        for position in positions:
            if usable[sibling, position]:
                siblings[count], count = sibling, count + 1
                size_sum += math.exp(slope * log_sizes[sibling])
                break
    expected, prior_variances, mean, variance = np.empty((4, count))
    for s in range(count):
        if is_first:  # until the measurements show which hints are accurate, all have a low weight
            sizes[siblings[s], SHRINKAGE] = min(size_variance / _FIRST_SIZE_VARIANCE, 1.0)
        prior_variances[s] = size_variance / sizes[siblings[s], SHRINKAGE]
        expected[s] = slope * log_sizes[siblings[s]] - math.log(size_sum) - size_variance / 2
        expected[s] += sizes[siblings[s], OFFSET]
    sites = np.empty((2, 0 if is_first else len(positions), count))
    for i in range(sites.shape[1]):
        for s in range(count):
            sites[0, i, s] = state[layers.RATE_PRECISION, siblings[s], np.uint64(positions[i])]
            sites[1, i, s] = state[layers.RATE_INFORMATION, siblings[s], np.uint64(positions[i])]
    indices, index_counts = _list_shared_effects(of_cell)
    effect_count = 0 if is_first else len(shares)
    means, covariances = np.zeros((effect_count, count)), np.empty((effect_count, effect_count, count))
    if not is_first:
        _solve_effects(effects, variances, (expected, prior_variances), sites, means, covariances)
        mean[:], variance[:] = 0, 0
        for a in range(effect_count):
            squares = remaining = 0.0
            for s in range(count):
                mean[s] += shares[a] * means[a, s]
                squares, remaining = squares + means[a, s] ** 2, remaining + covariances[a, a, s]
            for b in range(a + 1):
                weight = shares[a] * shares[b] * (1 if a == b else 2)
                for s in range(count):
                    variance[s] += weight * covariances[a, b, s]
            if a:
                sums[attribute[a], 0] += squares
                sums[attribute[a], 1] += count - remaining / variances[attribute[a]]
        for s in range(count):
            sizes[siblings[s], RESIDUAL] = mean[s] - expected[s]
            sizes[siblings[s], RELIABILITY] = 1 - variance[s] / prior_variances[s]
        _recentre_sizes(sizes, size_variance)

    for i in range(len(positions)):
        position, shared, unshared = np.uint64(positions[i]), 0.0, 0.0
        for a in range(len(variances)):
            shared += loadings[i, a] * variances[a]
            unshared += variances[a] * (of_cell[i, a] < 0)
        for s in range(count):
            mean[s], variance[s] = (expected[s], prior_variances[s] + shared) if is_first else (0.0, 0.0)
        if not is_first:
            for a in range(index_counts[i]):
                for s in range(count):
                    mean[s] += means[indices[i, a], s]
                for b in range(a + 1):
                    row, column, weight = indices[i, a], indices[i, b], 1.0 if a == b else 2.0
                    for s in range(count):
                        variance[s] += weight * covariances[row, column, s]
            for s in range(count):
                scale = 1 / max(1 - sites[0, i, s] * variance[s], 1e-6)  # removes this cell's site
                mean[s], variance[s] = (mean[s] - variance[s] * sites[1, i, s]) * scale, variance[s] * scale
        for s in range(count):
            sibling = siblings[s]
            rate = parent[position] * math.exp(min(mean[s] + (min(variance[s], MAX_LOG_VARIANCE) - shared) / 2, 3.0))
            state[layers.RATE, sibling, position] = max(rate, _MIN_RATE) * usable[sibling, position]
            state[layers.LOG_RATE, sibling, position] = mean[s]
            state[layers.SHARED_VARIANCE, sibling, position] = variance[s]
            state[layers.EFFECT_VARIANCE, sibling, position] = variance[s] + unshared


@compile_kernel
def _solve_effects(
    effects: Effects, variances: Floats, size_prior: tuple[Floats, Floats], sites: Floats, means: Floats, matrix: Floats
) -> None:
    """Add the effects' posterior to `means`, [effect, sibling], and set the lower triangle of its covariance `matrix`.

    `size_prior` is the mean and the variance of each sibling's size effect. `sites` is [layer, cell, sibling], with
    the precision and then the information.
    """
    shares, (indices, index_counts), (expected, prior_variances) = (
        effects.shares,
        _list_shared_effects(effects.of_cell),
        size_prior,
    )
    effect_count, count = means.shape
    vector, column, inverse = np.empty(means.shape), np.empty(means.shape), 1 / prior_variances
    for a in range(effect_count):
        for s in range(count):
            vector[a, s] = shares[a] * expected[s] * inverse[s]
        for b in range(a + 1):
            weight, own = shares[a] * shares[b], 1 / variances[effects.attribute[a]] if a == b > 0 else 0.0
            for s in range(count):
                matrix[a, b, s] = weight * inverse[s] + own
    for i in range(len(indices)):
        for a in range(index_counts[i]):
            for s in range(count):
                vector[indices[i, a], s] += sites[1, i, s]
            for b in range(a + 1):
                row, other = indices[i, a], indices[i, b]
                for s in range(count):
                    matrix[row, other, s] += sites[0, i, s]
    # The sweep operator, which keeps the matrix symmetric and leaves its negated inverse.
    for pivot in range(effect_count):
        for s in range(count):
            inverse[s] = 1 / matrix[pivot, pivot, s]
        for a in range(effect_count):
            row, other = np.uint64(max(a, pivot)), np.uint64(min(a, pivot))
            for s in range(count):
                column[a, s], matrix[row, other, s] = matrix[row, other, s], 0.0
        for s in range(count):
            column[pivot, s] = -1.0
        for a in range(effect_count):
            for b in range(a + 1):
                for s in range(count):
                    matrix[a, b, s] -= column[a, s] * column[b, s] * inverse[s]
    for a in range(effect_count):
        for b in range(a + 1):
            for s in range(count):
                matrix[a, b, s] = covariance = -matrix[a, b, s]
                means[a, s] += covariance * vector[b, s]
            for s in range(count if b < a else 0):
                means[b, s] += matrix[a, b, s] * vector[a, s]


@compile_kernel
def _recentre_sizes(sizes: Floats, variance: float) -> None:
    """Move the common component of the residuals into the offset, and update the shrinkage weights.

    Size effects have Student's t distribution with `_STUDENT_DOF` degrees of freedom, so that a prison with no housing
    units is not shrunk towards its hint: the larger a sibling's residual, the lower the weight of its hint.
    """
    residual_sum, reliability_sum = 0.0, 1e-9
    for size in sizes:
        residual_sum += size[RESIDUAL] * size[SHRINKAGE]
        reliability_sum += size[RELIABILITY] * size[SHRINKAGE]
    for size in sizes:
        size[OFFSET] += residual_sum / reliability_sum
        size[RESIDUAL] -= residual_sum / reliability_sum * size[RELIABILITY]
        if size[SHRINKAGE]:
            denominator = _STUDENT_DOF + size[RESIDUAL] ** 2 / variance + (1 - size[RELIABILITY]) / size[SHRINKAGE]
            size[SHRINKAGE] = (_STUDENT_DOF + 1) / denominator


@compile_kernel
def _list_shared_effects(of_cell: Ints) -> tuple[Ints, Ints]:
    """Return the shared effects of each cell in ascending order, [cell, index], and the number of them."""
    indices, counts = np.zeros((len(of_cell), of_cell.shape[1] + 1), np.uint64), np.ones(len(of_cell), np.int64)
    for cell in range(len(of_cell)):
        for attribute in range(of_cell.shape[1]):
            effect, rank = of_cell[cell, attribute], 1
            for other in range(of_cell.shape[1]):
                rank += 0 < of_cell[cell, other] < effect
            if effect > 0:
                indices[cell, rank] = effect
                counts[cell] += 1
    return indices, counts
