"""The prior, learned from the noisy measurements alone.

A sibling's count in a group varies around its expected count m with variance `m + dispersion * m^2`.
"""

from typing import NamedTuple

import numpy as np

from geography.arrays import Floats, Ints, compile_kernel
from pipeline.estimation.sparse.scaling import TINY

# Where the measurements say little, a dispersion tends to this value, which has this standard deviation.
PRIOR_DISPERSION, _PRIOR_DEVIATION = 0.02, 0.1
_MIN_DEVIATION = 0.05  # of one category's dispersion around that of its query
_ITERATIONS = 3
_MIN_EFFECT = 0.1  # the smallest factor of one update
_SIZE_POWERS = np.array([0, 0.5, 0.75, 1])
_SIZE_DEVIATIONS = np.geomspace(0.1, 2.5, 9)  # of the logarithm of an area's size around its prediction
_SIZE_SAMPLE_AREAS = 2048  # from which the power and the deviation are chosen
_SIZE_QUANTILES = np.linspace(-4, 4, 33)


class Sample(NamedTuple):
    """Counts by [group, sibling], with the `variances` of their noise and the result of `compute_freedom`."""

    expected: Floats
    observed: Floats
    variances: Floats
    freedom: Floats


@compile_kernel
def estimate_dispersions(sample: Sample, labels: Ints, count: int) -> Floats:
    """Return the dispersion of the groups of `sample` that have each of `count` labels.

    Each is shrunk towards the dispersion of all groups together, by as much as its own measurements leave open.
    """
    pooled = _fit_dispersions(sample, np.zeros_like(labels), np.full(1, PRIOR_DISPERSION), _PRIOR_DEVIATION)
    return pooled if count == 1 else _fit_dispersions(sample, labels, pooled.repeat(count), pooled[0] + _MIN_DEVIATION)


@compile_kernel
def _fit_dispersions(sample: Sample, labels: Ints, prior_means: Floats, prior_deviation: float) -> Floats:
    """Solve the moment equations by iterative reweighting."""
    expected, observed, variances, freedom = sample
    dispersions = prior_means + prior_deviation / 2
    for _ in range(_ITERATIONS):
        information = np.full(len(dispersions), prior_deviation**-2)
        scores = prior_means * information
        for group, label in enumerate(labels):
            dispersion, score, precision = dispersions[label], 0.0, 0.0
            for sibling in range(expected.shape[1]):
                base = variances[group, sibling] + freedom[group, sibling] * expected[group, sibling]
                slope = freedom[group, sibling] * expected[group, sibling] ** 2
                weight = slope / (2 * (base + dispersion * slope) ** 2 + TINY)
                score += weight * ((observed[group, sibling] - expected[group, sibling]) ** 2 - base)
                precision += weight * slope
            scores[label] += score
            information[label] += precision
        dispersions = np.maximum(scores / information, 0.0)
    return dispersions


def compute_freedom(expected: Floats) -> Floats:
    """Return the share of each count's variance, [group, sibling], that remains once the parent's count is known."""
    freedom: Floats = 1 - expected / (expected.sum(axis=1, keepdims=True) + TINY)
    return freedom


@compile_kernel
def discount_variances(variances: Floats, expected: Floats, targets: Floats, dispersions: Floats) -> Floats:
    """Return `variances` over each group's variance-to-mean ratio, since the penalty itself assumes a ratio of 1.

    `dispersions` is by group, and the other arrays by [group, sibling]. The ratio is taken between the expected count
    and a target above it, so that an outlying area is shrunk less.
    """
    result = np.empty(variances.shape)
    for group in range(len(result)):
        for sibling in range(result.shape[1]):
            mean, variance = expected[group, sibling], variances[group, sibling]
            mean += 0.5 * mean / (mean + variance + TINY) * max(targets[group, sibling] - mean, 0.0)
            result[group, sibling] = variance / (1 + dispersions[group] * mean)
    return result


@compile_kernel
def estimate_effects(expected: Floats, observed: Floats, variances: Floats, labels: Ints, count: int) -> Floats:
    """Return a factor, [label, sibling], for the `expected` counts of the groups with each of `count` labels.

    It is one Fisher scoring step for a random effect. Many groups whose noise hides each one still show it together.
    """
    scores, information = np.zeros((count, expected.shape[1])), np.zeros((count, expected.shape[1]))
    for group in range(len(expected)):
        label = np.uint64(labels[group])
        for sibling in range(expected.shape[1]):
            weight = expected[group, sibling] / (variances[group, sibling] + expected[group, sibling] + TINY)
            scores[label, sibling] += weight * (observed[group, sibling] - expected[group, sibling])
            information[label, sibling] += weight * expected[group, sibling]
    # Each score over its information is a measurement of the effect, which is 0 in expectation.
    sample = Sample(information, information + scores, np.zeros_like(scores), np.ones_like(scores))
    dispersions = estimate_dispersions(sample, np.arange(count, dtype=np.int32), count).reshape(-1, 1)
    return np.maximum(1 + scores * dispersions / (1 + information * dispersions), _MIN_EFFECT)


def estimate_sizes(totals: Floats, variances: Floats, hints: Floats, parents: Ints, parent_totals: Floats) -> Floats:
    """Return the posterior mean of each area's population, under a log-normal prior around a power of its hint.

    Args:
        totals: The noisy total of each area.
        variances: Its variance; infinity if there is none.
        hints: A positive public count for each area.
        parents: The index of each area's parent.
        parent_totals: The population of each parent.
    """
    variances = np.minimum(variances, 1e12) + 0.25
    best_likelihood, best_prior = -np.inf, (totals, 0.0)
    sample = np.arange(0, len(totals), 1 + len(totals) // _SIZE_SAMPLE_AREAS)
    for power in _SIZE_POWERS[::-1] if np.ptp(hints) else _SIZE_POWERS[:1]:
        shares = hints**power
        predictions = shares * ((parent_totals + 1e-3) / np.bincount(parents, shares))[parents]
        for deviation in _SIZE_DEVIATIONS:
            likelihood, _ = _compute_size_posteriors(totals[sample], variances[sample], predictions[sample], deviation)
            if likelihood > best_likelihood + 1e-6:
                best_likelihood, best_prior = likelihood, (predictions, deviation)
    sizes: Floats = np.maximum(_compute_size_posteriors(totals, variances, *best_prior)[1], 1e-3)
    return sizes


@compile_kernel
def _compute_size_posteriors(
    totals: Floats, variances: Floats, predictions: Floats, deviation: float
) -> tuple[float, Floats]:
    """Return the log-likelihood of `totals` and the posterior means, where a log size has this `deviation`."""
    factors, weights = np.empty(len(_SIZE_QUANTILES)), np.empty(len(_SIZE_QUANTILES))
    for index, quantile in enumerate(_SIZE_QUANTILES):
        factors[index], weights[index] = np.exp(deviation * quantile - deviation**2 / 2), np.exp(-(quantile**2) / 2)
    masses, moments = np.zeros(len(totals)), np.zeros(len(totals))
    for index in range(len(factors)):
        for area in range(len(totals)):
            # A mixture of narrow normal distributions, so that precise totals between the nodes are followed too.
            node = predictions[area] * factors[index]
            width = (node * deviation * 0.2) ** 2
            precision, residual = 1 / (width + variances[area]), totals[area] - node
            # Student's tails, so that an area far from every node follows its own total.
            mass = weights[index] * np.sqrt(precision) / (1 + residual**2 * precision * (1 / 15)) ** 8 + TINY
            masses[area] += mass
            moments[area] += mass * (node + residual * width * precision)
    likelihood = 0.0
    for area in range(len(totals)):
        likelihood += np.log(masses[area])
        moments[area] /= masses[area]
    return likelihood, moments
