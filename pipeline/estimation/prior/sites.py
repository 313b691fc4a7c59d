"""Moment matching of each cell's two Gaussian sites to its tilted distribution."""

import math

import numpy as np

from geography.arrays import Floats, compile_inner_kernel, compile_kernel, compile_scalar_kernel
from pipeline.estimation.prior import state as layers
from pipeline.estimation.prior.negative_binomial import compute_posterior, compute_prior_variance


@compile_scalar_kernel
def initialise_sites(state: Floats, dispersion: float, min_precision: float) -> None:
    """Set each count's mean to its rate, and its site to a wide Gaussian there."""
    for sibling in range(state.shape[1]):
        for i in range(state.shape[2]):
            state[layers.MEAN, sibling, i] = rate = state[layers.RATE, sibling, i]
            precision = 1 / (rate * (dispersion + 3 * rate) + 1e-9) + min_precision
            state[layers.SITE_PRECISION, sibling, i] = precision
            state[layers.SITE_INFORMATION, sibling, i] = precision * rate


@compile_kernel
def update_sites(
    state: Floats, cell_variance: float, dispersion: float, min_precision: float, damping: float, median_shift: float
) -> float:
    """Update all sites, and return the squared distance of the tilted from the Gaussian means, over their variance.

    Args:
        state: The state of a sibling group, [layer, sibling, position].
        cell_variance: The variance of each cell's independent effect.
        dispersion: The index of dispersion of a count.
        min_precision: The lower bound on the precision of a count's site.
        damping: The fraction of each update that is applied.
        median_shift: In the last iteration, the fraction of variance / mean by which means are lowered; otherwise 0.
    """
    # The cells' dependency chains are long, so each stage is a loop of its own, without branches where possible.
    flat = state.reshape((layers.LAYER_COUNT, state.shape[1] * state.shape[2]))
    site_precisions, site_information = flat[layers.SITE_PRECISION], flat[layers.SITE_INFORMATION]
    precisions, information = flat[layers.CAVITY_PRECISION], flat[layers.CAVITY_INFORMATION]
    means, variances, rates = flat[layers.MEAN], flat[layers.VARIANCE], flat[layers.RATE]
    tilted = np.empty((4, len(rates)))
    log_variances, count_variances, tilted_means, tilted_variances = tilted[0], tilted[1], tilted[2], tilted[3]
    for i in range(len(rates)):
        precisions[i] = max(1 / max(variances[i], 1e-12) - site_precisions[i], 1e-3 * min_precision)
        information[i] = means[i] * (precisions[i] + site_precisions[i]) - site_information[i]
    for i, effect_variance in enumerate(flat[layers.EFFECT_VARIANCE]):
        log_variances[i] = min(effect_variance + cell_variance, layers.MAX_LOG_VARIANCE)
        count_variances[i] = compute_prior_variance(rates[i], dispersion, log_variances[i])
    squared_distance, variance_sum = 0.0, 1e-9
    for i, rate in enumerate(rates):
        tilted_means[i] = tilted_variances[i] = 0.0
        if rate:
            mean, variance, _ = compute_posterior(precisions[i], information[i], rate, count_variances[i], False)
            squared_distance += (mean - means[i]) ** 2
            variance_sum += variance + 0.01
            tilted_means[i], tilted_variances[i] = mean, variance
    for i in range(len(rates)):
        mean, variance, precision = tilted_means[i], tilted_variances[i], precisions[i]
        scale = max(mean**2 / (mean**2 + median_shift * variance + 1e-12), 0.01) if median_shift else 1.0
        site = max(1 / max(variance * scale, 1e-3) - precision, 0.1 * min(precision, 1 / count_variances[i]))
        site = max(site, min_precision)
        step = damping if rates[i] else 0.0
        site_precisions[i] += step * (site - site_precisions[i])
        site_information[i] += step * (mean * scale * (site + precision) - information[i] - site_information[i])
    if not median_shift:  # no iteration follows otherwise
        _update_rate_sites(flat, tilted, dispersion, damping)
    return squared_distance / variance_sum


@compile_inner_kernel
def _update_rate_sites(state: Floats, tilted: Floats, dispersion: float, damping: float) -> None:
    """Update the sites of the log rates in `state`, [layer, cell], from the rows of `tilted`, which it overwrites."""
    log_variances, count_variances, means, variances = tilted[0], tilted[1], tilted[2], tilted[3]
    rates, precisions = state[layers.RATE], state[layers.CAVITY_PRECISION]
    centres, shared_variances = state[layers.LOG_RATE], state[layers.SHARED_VARIANCE]
    rate_precisions, rate_information = state[layers.RATE_PRECISION], state[layers.RATE_INFORMATION]
    # Given the count, the rate is nearly gamma. Its moments give the slope and curvature for the log rate.
    reductions, log_ratios = variances, means  # of the variance of the log rate; of its posterior to its prior mean
    for i in range(len(rates)):
        log_variance, cluster_rate = log_variances[i], rates[i] / dispersion
        shape = 1 / log_variance + means[i] / dispersion
        unexplained = variances[i] / max(count_variances[i], 1e-9)
        numerator = shape + unexplained * cluster_rate * (1 + cluster_rate * log_variance)
        reductions[i] = log_variance - min(numerator / shape**2, log_variance)
        log_ratios[i] = shape / (1 / log_variance + cluster_rate)
    for i in range(len(rates)):
        log_ratios[i] = math.log(log_ratios[i])
    for i in range(len(rates)):
        log_variance, shared = log_variances[i], shared_variances[i]
        slope = (log_ratios[i] + reductions[i] / 2) / log_variance
        # Half the expected curvature is a floor on the observed one; otherwise a step could be unbounded.
        curvature = max(reductions[i] / log_variance**2, rates[i] ** 2 / (count_variances[i] + 1 / precisions[i]) / 2)
        precision = curvature / max(1 - curvature * min(shared, log_variance), 1e-3)
        step = damping if rates[i] else 0.0
        rate_precisions[i] += step * (precision - rate_precisions[i])
        rate_information[i] += step * (precision * centres[i] + slope * (1 + precision * shared) - rate_information[i])
