"""Iterative scaling: fits counts to noisy and exact sums, with a Kullback-Leibler penalty towards their start.

For starting counts m, the fit x minimises

    sum(x log(x / m) - x + m) + sum over groups of (group sum - target)^2 / (2 variance),

where a variance of 0 is an equality, and each cell sums over the siblings to the parent. At the optimum x is m times
the exponential of one multiplier for each of the cell's groups. Each partition's multipliers are updated together, by
block coordinate ascent on the dual. They are not stored: a group's target is lowered by variance times multiplier, and
the fit has converged when each sum equals its adjusted target.

Where two partitions measure the same sum, raising one's multipliers and lowering the other's leaves x unchanged.
Coordinate ascent is very slow in these directions, so `reconcile_targets` optimises along them in closed form.
"""

from typing import NamedTuple

import numpy as np

from geography.arrays import Floats, Ints, compile_kernel
from pipeline.estimation.sparse.clusters import Clusters, sum_classes, sum_clustered_groups
from pipeline.estimation.sparse.partitions import join_partitions, scale_groups, sum_groups

TINY = 1e-200  # added to divisors, so that an empty group stays empty
MIN_COUNT = 1e-60  # a count that underflowed to 0 could never be scaled up again
_MAX_COARSE_SWEEPS, _COARSE_REDUCTION = 24, 0.1  # between two sweeps over all cells
_EXTRAPOLATION_PERIOD = 4


class Margins(NamedTuple):
    """Sums to fit. The first `noisy_count` partitions are noisy, and the others exact.

    Attributes:
        labels: As in `Partitions`.
        offsets: As in `Partitions`.
        targets: The adjusted target of each sum, [group, sibling]. Fitting updates it in place.
        variances: The variance of each target, [group, sibling].
        noisy_count: The number of noisy partitions.
        scales: For each partition, the unit in which its residuals are compared with the tolerance.
        parent: The count of each cell over all siblings; empty for the root.
    """

    labels: Ints
    offsets: Ints
    targets: Floats
    variances: Floats
    noisy_count: int
    scales: Floats
    parent: Floats


class Overlaps(NamedTuple):
    """The sums that pairs of partitions share.

    Attributes:
        terms: Rows of a group, the index of a shared sum within its pair, and 1 or -1 for the side of the pair.
        starts: The first row of each pair, followed by the total.
    """

    terms: Ints
    starts: Ints


class Coarsening(NamedTuple):
    """The coarse cell of each cell, as `labels` of shape [1, cell], and how the partitions of those are related."""

    labels: Ints
    overlaps: Overlaps
    clusters: Clusters


@compile_kernel
def find_overlaps(labels: Ints, offsets: Ints) -> Overlaps:
    """Return the overlaps of all pairs of the partitions with these `labels` and `offsets`."""
    count = len(labels)
    terms, starts = np.empty((count * offsets[count], 3), np.int32), np.zeros(count * (count - 1) // 2 + 1, np.int64)
    end = pair = 0
    for right in range(count):
        for left in range(right):
            left_count = offsets[left + 1] - offsets[left]
            joined, _ = join_partitions(labels[left], labels[right], left_count, offsets[right + 1] - offsets[right])
            for index, shared in enumerate(joined):
                if shared >= 0:
                    is_left = index < left_count
                    terms[end, 0] = offsets[left] + index if is_left else offsets[right] + index - left_count
                    terms[end, 1], terms[end, 2] = shared, 1 if is_left else -1
                    end += 1
            pair += 1
            starts[pair] = end
    return Overlaps(terms[:end], starts)


@compile_kernel
def reconcile_targets(targets: Floats, variances: Floats, overlaps: Overlaps, parent_sums: Floats) -> None:
    """Move `targets` by least squares, pair by pair, so that shared sums agree.

    The first groups are then made to sum over the siblings to `parent_sums`, which may be empty.
    """
    terms, sibling_count = overlaps.terms, targets.shape[1]
    differences, weights = np.empty(targets.shape), np.empty(targets.shape)
    for pair in range(len(overlaps.starts) - 1):
        shared_count = 0
        for term in range(overlaps.starts[pair], overlaps.starts[pair + 1]):
            shared_count = max(shared_count, terms[term, 1] + 1)
        differences[:shared_count], weights[:shared_count] = 0, TINY
        for term in range(overlaps.starts[pair], overlaps.starts[pair + 1]):
            group, shared, sign = np.uint64(terms[term, 0]), np.uint64(terms[term, 1]), terms[term, 2]
            for sibling in range(sibling_count):
                differences[shared, sibling] += sign * targets[group, sibling]
                weights[shared, sibling] += variances[group, sibling]
        for term in range(overlaps.starts[pair], overlaps.starts[pair + 1]):
            group, shared, sign = np.uint64(terms[term, 0]), np.uint64(terms[term, 1]), terms[term, 2]
            for sibling in range(sibling_count):
                share = variances[group, sibling] / weights[shared, sibling]
                targets[group, sibling] -= sign * share * differences[shared, sibling]
    for index in range(len(parent_sums)):
        difference, weight = parent_sums[index], TINY
        for sibling in range(sibling_count):
            difference -= targets[index, sibling]
            weight += variances[index, sibling]
        for sibling in range(sibling_count):
            targets[index, sibling] += variances[index, sibling] / weight * difference


@compile_kernel
def sweep_margins(counts: Floats, margins: Margins) -> float:
    """Update `counts` in place for each partition in turn, and then scale them to the parent.

    Returns the largest root mean square residual of a partition before its update, in units of `margins.scales`.
    """
    labels, offsets, sibling_count = margins.labels, margins.offsets, counts.shape[1]
    factors, residual = np.zeros(margins.targets.shape), 0.0
    for partition in range(len(labels) + 1):
        # One pass applies the previous partition's factors and sums for this one.
        for cell in range(len(counts)):
            if partition and labels[partition - 1, cell] >= 0:
                group = np.uint64(offsets[partition - 1] + labels[partition - 1, cell])
                for sibling in range(sibling_count):
                    counts[cell, sibling] *= factors[group, sibling]
            if partition < len(labels):
                if labels[partition, cell] >= 0:
                    group = np.uint64(offsets[partition] + labels[partition, cell])
                    for sibling in range(sibling_count):
                        factors[group, sibling] += counts[cell, sibling]
            else:
                total = 0.0
                for sibling in range(sibling_count):
                    total += counts[cell, sibling]
                scale = margins.parent[cell] / (total + TINY) if len(margins.parent) else 1.0
                for sibling in range(sibling_count):
                    counts[cell, sibling] = max(counts[cell, sibling] * scale, MIN_COUNT)
        if partition < len(labels):
            first, last = offsets[partition], offsets[partition + 1]
            sums, targets = factors[first:last].ravel(), margins.targets[first:last].ravel()
            if partition < margins.noisy_count:
                squares = _update_noisy_groups(sums, targets, margins.variances[first:last].ravel())
            else:
                squares = _update_exact_groups(sums, targets)
            residual = max(residual, np.sqrt(squares / max(len(sums), 1)) / margins.scales[partition])
    return residual


@compile_kernel
def _update_noisy_groups(sums: Floats, targets: Floats, variances: Floats) -> float:
    """Replace `sums` by factors, adjust `targets`, and return the sum of squared residuals."""
    squares = 0.0
    for index in range(len(sums)):
        residual = targets[index] - sums[index]
        squares += residual * residual
        # A Newton step, damped upwards, where the exponential would overshoot. It stays within [-2, 2].
        step = max(residual / (sums[index] + variances[index] + 0.5 * max(residual, 0.0) + TINY), -2.0)
        targets[index] -= variances[index] * step
        sums[index] = _compute_exponential(step)
    return squares


@compile_kernel
def _update_exact_groups(sums: Floats, targets: Floats) -> float:
    squares = 0.0
    for index in range(len(sums)):
        squares += (targets[index] - sums[index]) ** 2
        sums[index] = max(targets[index], 0.0) / (sums[index] + TINY)
    return squares


@compile_kernel
def _compute_exponential(exponent: float) -> float:
    """Return exp(`exponent`), to 1e-7 within [-2, 2], as a polynomial, which the compiler can vectorise."""
    x = exponent / 16
    power = 1 + x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x / 120))))
    for _ in range(4):
        power *= power
    return power


@compile_kernel
def fit_margins(
    counts: Floats, coarsening: Coarsening, coarse: Margins, fine: Margins, stop: tuple[float, int]
) -> float:
    """Fit `counts` in place to both sets of margins, and return the last residual.

    Args:
        counts: The starting counts, [cell, sibling].
        coarsening: The coarse cells.
        coarse: Margins of the coarse cells. They are few, so they are swept many times for each sweep over `fine`.
        fine: Margins of the cells.
        stop: The residual at which to stop, and the largest number of sweeps over `fine`.
    """
    tolerance, iteration_limit = stop
    coarse_offsets, residual = np.array([0, coarse.labels.shape[1]]), 0.0
    for _ in range(iteration_limit):
        before = sum_groups(counts, coarsening.labels, coarse_offsets)
        after = before.copy()
        residual, _ = fit_coarse_margins(after, coarse, coarsening, tolerance, _COARSE_REDUCTION)
        scale_groups(counts, coarsening.labels[0], after / (before + TINY))
        residual = max(residual, sweep_margins(counts, fine))
        if residual < tolerance:
            break
    return residual


@compile_kernel
def sum_parent(margins: Margins) -> Floats:
    """Return the parent's sum in each noisy group; empty for the root."""
    if not len(margins.parent):
        return np.zeros(0)
    count = margins.noisy_count
    return sum_groups(margins.parent.reshape(-1, 1), margins.labels[:count], margins.offsets[: count + 1]).ravel()


@compile_kernel
def fit_coarse_margins(
    counts: Floats, margins: Margins, coarsening: Coarsening, tolerance: float, reduction: float
) -> tuple[float, float]:
    """Sweep the coarse `counts` until the residual is below `tolerance`, or `reduction` times the first.

    Returns the first and the last residual. The number of sweeps is limited.
    """
    first_residual, residual, parent_sums = 0.0, 0.0, sum_parent(margins)
    previous_counts, previous_targets = counts, margins.targets
    for sweep in range(_MAX_COARSE_SWEEPS):
        residual = _sweep_clusters(counts, margins, coarsening.clusters)
        first_residual = first_residual if sweep else residual
        reconcile_targets(margins.targets, margins.variances, coarsening.overlaps, parent_sums)
        if residual < max(tolerance, first_residual * reduction):
            break
        if sweep % _EXTRAPOLATION_PERIOD == _EXTRAPOLATION_PERIOD // 2:
            if sweep > _EXTRAPOLATION_PERIOD:
                _extrapolate_multipliers(counts, margins, coarsening.clusters, previous_counts, previous_targets)
            previous_counts, previous_targets = counts.copy(), margins.targets.copy()
    return first_residual, residual


@compile_kernel
def _sweep_clusters(counts: Floats, margins: Margins, clusters: Clusters) -> float:
    """Like `sweep_margins`, but update the partitions of each of `clusters` on the sums of its classes."""
    residual = 0.0
    for cluster in range(len(clusters.classes)):
        before, first, last = (
            sum_classes(counts, clusters, cluster),
            clusters.starts[cluster],
            clusters.starts[cluster + 1],
        )
        after = before.copy()
        members = _slice_partitions(margins, clusters.labels[first:last], first, margins.parent[:0])
        residual = max(residual, sweep_margins(after, members))
        scale_groups(counts, clusters.classes[cluster], after / (before + TINY))
    first = clusters.starts[-1]
    others = _slice_partitions(margins, margins.labels[first:], first, margins.parent)
    return max(residual, sweep_margins(counts, others))


@compile_kernel
def _slice_partitions(margins: Margins, labels: Ints, first: int, parent: Floats) -> Margins:
    """Return the partitions of `margins` from `first`, on the cells of `labels`. They share its targets."""
    offsets, scales, noisy_count = margins.offsets[first:], margins.scales[first:], margins.noisy_count - first
    return Margins(labels, offsets, margins.targets, margins.variances, noisy_count, scales, parent)


@compile_kernel
def _extrapolate_multipliers(
    counts: Floats, margins: Margins, clusters: Clusters, previous_counts: Floats, previous: Floats
) -> None:
    """Take a Newton step along the multipliers' change since the `previous` targets: their slowest direction."""
    count = margins.noisy_count
    sums = sum_clustered_groups(counts, margins.labels[:count], margins.offsets[: count + 1], clusters).ravel()
    targets, variances, old_targets = margins.targets.ravel(), margins.variances.ravel(), previous.ravel()
    slope, curvature = 0.0, TINY
    for index in range(len(sums)):
        change = (old_targets[index] - targets[index]) / (variances[index] + TINY)
        slope += change * (targets[index] - sums[index])
        curvature += change * change * variances[index]
    values, changes, max_change = counts.ravel(), previous_counts.ravel(), TINY
    for index in range(len(values)):
        changes[index] = np.log((values[index] + TINY) / (changes[index] + TINY))
        curvature += values[index] * changes[index] ** 2
        max_change = max(max_change, abs(changes[index]) * (values[index] > 1e-9))
    length = min(max(slope / curvature, 0.0), 2 / max_change)
    for index in range(len(values)):
        values[index] *= _compute_exponential(min(max(length * changes[index], -2.0), 2.0))
    for index in range(len(sums)):
        targets[index] += length * (targets[index] - old_targets[index])
