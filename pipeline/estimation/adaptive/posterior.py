"""The posterior of a group's total in each area, given a noisy total and the estimate in the parent area.

The prior is a mixture of binomials and negative binomials. All have the mean m that the parent implies, and each has
another variance (1 + c) m + s m**2. The weights are learned for each group, by maximum likelihood.
"""

import math
from itertools import product
from typing import NamedTuple

import numpy as np

from geography.arrays import Bools, Floats, Ints, compile_kernel
from pipeline.estimation.adaptive.problem import MARGIN_COVERAGE

# (c, s): from a group that fills its areas, through persons who cluster in households, to a group in a few areas.
_COMPONENTS = np.array(
    [(-0.8, 0), (-0.5, 0), *product((0.1, 2.0), (0.002, 0.03, 0.15, 0.6, 2.5, 10.0)), (8, 50), (60, 300)]
)
_WINDOW_DEVIATIONS = 5.0
_MAX_DEVIATION = 12.0  # in grid steps; larger noise has a coarser grid
_MIN_DENSITY = 1e-14  # of the prior, so that a measurement that no component explains is taken as it is
_MIN_EXCESS = 1e-3  # of the variance over that of a Poisson distribution, relative to the mean
_MAX_SAMPLED_AREAS = 1000
_MAX_SAMPLED_SHARE = 0.5  # of its parent; a larger child determines the mean of its own prior
_EM_ITERATIONS = 100
_EM_MOMENTUM = 0.93  # plain iterations barely leave their start where the noise exceeds the prior's deviation
_SHARED_WEIGHT = 4.0  # the weights of similar groups count as this many areas of each group
_UNIFORM_WEIGHT = 0.5  # equal weights count as this many similar groups
_TILT_ITERATIONS = 8
_BISECTIONS = 24


class TotalLikelihood(NamedTuple):
    """Unbiased estimates of totals, and their variances, of shape [group, area]."""

    values: Floats
    variances: Floats


class TotalPosterior(NamedTuple):
    """The point estimates, posterior moments and 90% half-widths of totals, of shape [group, area]."""

    quotas: Floats
    means: Floats
    variances: Floats
    half_widths: Floats


class ParentTotals(NamedTuple):
    """The parents' published `counts` and posterior moments, [group, parent], and their children's offsets."""

    counts: Ints
    means: Floats
    variances: Floats
    is_covered: Bools
    child_starts: Ints


def compute_posterior(
    likelihood: TotalLikelihood, prior_means: Floats, shares: Floats, parents: ParentTotals
) -> TotalPosterior:
    """Return the posterior, with the quotas that have the least expected absolute error among those that add up.

    Those are one common quantile of the siblings' posteriors. `shares` has each area's share of the
    population of its parent.
    """
    steps = np.ceil(np.sqrt(likelihood.variances) / _MAX_DEVIATION)
    values, deviations = likelihood.values / steps, np.sqrt(likelihood.variances) / steps
    firsts = np.maximum(np.floor(values - _WINDOW_DEVIATIONS * deviations), 0)
    widths = np.ceil(np.maximum(values, 0) + _WINDOW_DEVIATIONS * deviations) - firsts + 1
    means, scales = np.maximum(prior_means / steps, 1e-6), np.ones(values.shape)
    windows = np.stack([values, deviations, means, firsts, widths, steps, scales], axis=-1)
    weights = _learn_weights(_sample_windows(windows, shares, parents))
    result = np.zeros((*values.shape, 4))
    for group, group_windows in enumerate(windows):
        masses = _compute_masses(group_windows, weights[group], int(widths[group].max()), _COMPONENTS)[0]
        targets = parents.counts[group].astype(float), parents.means[group].astype(float)
        _condition_siblings(masses, group_windows, *targets, parents.is_covered, parents.child_starts, result[group])
    return TotalPosterior(*np.moveaxis(result, -1, 0))


def _sample_windows(windows: Floats, shares: Floats, parents: ParentTotals) -> Floats:
    """Return a systematic sample of the areas, with the variances that their residuals have.

    An area is part of the parent that its prior mean comes from, and so is its noise. That lowers both variances.
    """
    areas = np.flatnonzero(shares < _MAX_SAMPLED_SHARE)
    areas = areas[:: len(areas) // _MAX_SAMPLED_AREAS + 1]
    sample, parent_areas = (
        np.ascontiguousarray(windows[:, areas]),
        np.searchsorted(parents.child_starts, areas, "right") - 1,
    )
    variances = sample[..., 1] ** 2
    inherited = (
        parents.variances[:, parent_areas]
        * (parents.is_covered / np.maximum(np.diff(parents.child_starts), 1) ** 2)[parent_areas]
    )
    sample[..., 1] = np.sqrt(np.maximum(variances - inherited / sample[..., 5] ** 2, variances / 2))
    sample[..., 6] = 1 - shares[areas]
    return sample


def _learn_weights(sample: Floats) -> Floats:
    """Return the weights, [group, component], by expectation maximisation on a `sample` of windows.

    Where the noise exceeds the prior's deviation, a group's own areas say little and its weights come from other
    groups. Those must have a similar size: a large group is less dispersed, and would make a rare one's margins narrow.
    """
    log_sizes = np.log1p((sample[..., 2] * sample[..., 5]).sum(axis=1, keepdims=True))
    features = np.exp(-((log_sizes - np.arange(log_sizes.max() + 2)) ** 2))  # inner products are a Gaussian kernel
    self_similarities = (features**2).sum(axis=1, keepdims=True)
    weights = np.full((len(sample), len(_COMPONENTS)), 1 / len(_COMPONENTS))
    flat, width = sample.reshape(-1, sample.shape[-1]), int(sample[..., 4].max(initial=1))
    likelihoods = _compute_masses(flat, weights[0], width, _COMPONENTS)[1].reshape(*sample.shape[:2], len(_COMPONENTS))
    previous = weights
    for _ in range(_EM_ITERATIONS):
        weights, previous = weights * (weights / previous) ** _EM_MOMENTUM, weights
        inverse_evidence = 1 / (likelihoods @ weights[:, :, None])
        expected_counts = weights * (inverse_evidence.swapaxes(1, 2) @ likelihoods)[:, 0]
        shared = features @ (features.T @ expected_counts) - self_similarities * expected_counts
        shared += _UNIFORM_WEIGHT * max(sample.shape[1], 1) / len(_COMPONENTS)
        weights = expected_counts + _SHARED_WEIGHT * shared / shared.sum(axis=1, keepdims=True)
        weights /= weights.sum(axis=1, keepdims=True)
    return weights


@compile_kernel
def _start_recurrence(mean: float, excess: float, count: float) -> tuple[float, float, float]:
    """Return the shape, the ratio and the density at `count` of the law with about the variance (1 + `excess`) `mean`.

    A binomial of n trials has the recurrence of a negative binomial with the shape -n.
    """
    if excess > -_MIN_EXCESS:
        excess = max(excess, _MIN_EXCESS)
        shape = mean / excess
        log_coefficient = math.lgamma(count + shape) - math.lgamma(shape) if count else 0.0
    else:
        shape = -max(np.rint(mean / -excess), math.floor(mean) + 2.0)
        excess = mean / shape
        log_coefficient = math.lgamma(1 - shape) - math.lgamma(1 - shape - count) if 0 < count <= -shape else 0.0
    ratio, log_density = excess / (1 + excess), -shape * math.log1p(excess)
    if count:
        log_density += log_coefficient - math.lgamma(count + 1) + count * math.log(abs(ratio))
    return shape, ratio, 0.0 if 0 < -shape < count else math.exp(log_density)


@compile_kernel
def _compute_masses(windows: Floats, weights: Floats, max_width: int, components: Floats) -> tuple[Floats, Floats]:
    """Return the unnormalised posterior, [area, grid point], and each component's likelihood, [area, component]."""
    component_count = len(components)
    masses, likelihoods = np.zeros((len(windows), max_width)), np.zeros((len(windows), component_count))
    shapes, ratios, densities = np.zeros(component_count), np.zeros(component_count), np.zeros(component_count)
    for area in range(len(windows)):
        value, deviation, mean, first = windows[area, 0], windows[area, 1], windows[area, 2], windows[area, 3]
        for index in range(component_count):
            dispersion = (1 + components[index, 0]) / windows[area, 5] + components[index, 1] * mean
            excess = dispersion * windows[area, 6] - 1
            shapes[index], ratios[index], densities[index] = _start_recurrence(mean, excess, first)
        nearest_distance = np.rint(max(value, 0.0)) - value
        for point in range(int(windows[area, 4])):
            count = first + point
            noise_density = math.exp((nearest_distance**2 - (count - value) ** 2) / (2 * deviation**2))
            mass, inverse = 0.0, 1 / (count + 1)
            for index in range(component_count):
                joint = (densities[index] + _MIN_DENSITY) * noise_density
                likelihoods[area, index] += joint
                mass += weights[index] * joint
                densities[index] *= (count + shapes[index]) * ratios[index] * inverse
            masses[area, point] = mass
    return masses, likelihoods


@compile_kernel
def _tilt_masses(masses: Floats, windows: Floats, slope: float, result: Floats) -> tuple[float, float]:
    """Multiply `masses` by exp(`slope` * count) and normalise them. Store the moments, and return their sums."""
    mean_sum, variance_sum = 0.0, 0.0
    for area in range(len(masses)):
        width, step = int(windows[area, 4]), windows[area, 5]
        factor, ratio, total, first_moment, second_moment = 1.0, math.exp(slope * step), 0.0, 0.0, 0.0
        for point in range(width):
            masses[area, point] *= factor
            factor *= ratio
            total += masses[area, point]
        for point in range(width):
            masses[area, point] /= total
            first_moment += masses[area, point] * point
            second_moment += masses[area, point] * point * point
        result[area, 1] = (windows[area, 3] + first_moment) * step
        result[area, 2] = max(second_moment - first_moment**2, 1e-9) * step**2
        mean_sum += result[area, 1]
        variance_sum += result[area, 2]
    return mean_sum, variance_sum


@compile_kernel
def _find_quantiles(cumulative: Floats, windows: Floats, probability: float, quantiles: Floats) -> float:
    """Write each area's quantile at `probability` to `quantiles`, and return their sum."""
    total = 0.0
    for area in range(len(cumulative)):
        low, high = 0, int(windows[area, 4]) - 1
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if cumulative[area, middle] < probability else (low, middle)
        quantiles[area] = (windows[area, 3] + low) * windows[area, 5]
        total += quantiles[area]
    return total


@compile_kernel
def _find_half_width(cumulative: Floats, width: int, centre: int) -> float:
    """Return the half-width of the 90% interval around the grid point `centre`, interpolated between points."""
    radius, previous = 0, 0.0
    while True:
        coverage = cumulative[min(centre + radius, width - 1)]
        coverage -= cumulative[centre - radius - 1] if centre > radius else 0.0
        if coverage >= MARGIN_COVERAGE or radius >= width:
            fraction = (MARGIN_COVERAGE - previous) / max(coverage - previous, 1e-9)
            return float(radius - 0.5 + fraction if radius else fraction / 2)
        radius, previous = radius + 1, coverage


@compile_kernel
def _condition_siblings(
    all_masses: Floats, all_windows: Floats, counts: Floats, means: Floats, covers: Bools, starts: Ints, output: Floats
) -> None:
    """Condition the children of each parent on their sum, and write the fields of `TotalPosterior` to `output`."""
    all_lower, all_upper = np.zeros(len(output)), np.zeros(len(output))
    for parent in range(len(counts)):
        first, last = starts[parent], starts[parent + 1]
        masses, windows, result = all_masses[first:last], all_windows[first:last], output[first:last]
        lower, upper, max_slope = all_lower[first:last], all_upper[first:last], 1.0
        for area in range(len(windows)):  # so that one Newton step moves no area by more than its noise
            max_slope = min(max_slope, 1 / (windows[area, 1] * windows[area, 5]))
        mean_sum, variance_sum = _tilt_masses(masses, windows, 0.0, result)
        for _ in range(_TILT_ITERATIONS if covers[parent] or mean_sum > means[parent] else 0):
            if (means[parent] - mean_sum) ** 2 < 1e-3 * variance_sum:
                break
            slope = min(max((means[parent] - mean_sum) / variance_sum, -max_slope), max_slope)
            mean_sum, variance_sum = _tilt_masses(masses, windows, slope, result)
        for area in range(len(masses)):
            for point in range(1, int(windows[area, 4])):
                masses[area, point] += masses[area, point - 1]
        low, high, target = 0.0, 1.0, counts[parent]
        if not covers[parent]:
            target = min(target, _find_quantiles(masses, windows, 0.5, lower))
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            low, high = (middle, high) if _find_quantiles(masses, windows, middle, lower) < target else (low, middle)
        lower_sum = _find_quantiles(masses, windows, low, lower)
        upper_sum = _find_quantiles(masses, windows, high, upper)
        fraction = min(max((target - lower_sum) / max(upper_sum - lower_sum, 1e-9), 0.0), 1.0)
        for area in range(len(masses)):
            result[area, 0] = lower[area] + fraction * (upper[area] - lower[area])
            centre = int(result[area, 0] / windows[area, 5] - windows[area, 3] + 0.5)
            result[area, 3] = _find_half_width(masses[area], int(windows[area, 4]), centre) * windows[area, 5]
