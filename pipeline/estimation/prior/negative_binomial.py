"""One count's posterior: a negative binomial prior times the likelihood exp(information x - precision x^2 / 2)."""

import math

import numpy as np

from geography.arrays import Floats, compile_kernel
from pipeline.estimation.prior.state import MAX_LOG_VARIANCE

_GAUSSIAN_Z = 5.5  # standard deviations from zero, beyond which the posterior is treated as Gaussian
_MAX_TERMS = 400  # counts that are summed one by one; the rest is integrated
_TAIL_SHARE = 0.02  # of the mean, that the omitted terms may have
_LOG_STEP, _MAX_COUNT = 0.1, 1e12


@compile_kernel
def compute_prior_variance(rate: float, dispersion: float, log_variance: float) -> float:
    """Return the variance of an overdispersed count with mean `rate`, whose log rate has variance `log_variance`."""
    return rate * (dispersion + rate * log_variance * (1 + log_variance / 2))


@compile_kernel
def compute_posterior(
    precision: float, information: float, rate: float, variance: float, with_marginal: bool
) -> tuple[float, float, float]:
    """Return the posterior mean, the posterior variance, and the log marginal likelihood.

    Args:
        precision: The precision of the Gaussian likelihood.
        information: That precision times the mean of the likelihood.
        rate: The mean of the prior.
        variance: The variance of the prior, which must exceed `rate`.
        with_marginal: Whether to compute the log marginal likelihood; otherwise 0 is returned for it.
    """
    probability = 1 - rate / variance
    shape, slope = rate * rate / (variance - rate), information + math.log(probability)
    log_marginal = shape * math.log(rate / variance) if with_marginal else 0.0
    mode = max(slope / precision, rate if shape > 1 else 0.0)
    if mode * mode * precision > _GAUSSIAN_Z**2 / 4 or shape > _GAUSSIAN_Z**2 / 4:
        curvature = precision
        for _ in range(8):
            # The prior's slope, from its ratio between neighbouring counts.
            numerator, denominator = max(mode + shape - 0.5, 0.25), mode + 0.5
            curvature = precision + max(1 / denominator - 1 / numerator, 0.0)
            step = (slope - precision * mode + math.log(numerator / denominator)) / curvature
            mode = max(mode + step, mode / 4)
            if step * step * curvature < 1e-4:
                break
        if mode * mode * curvature > _GAUSSIAN_Z**2:
            if with_marginal:
                log_marginal += math.lgamma(mode + shape) - math.lgamma(shape) - math.lgamma(mode + 1)
                log_marginal += mode * (slope - precision * mode / 2) + math.log(2 * math.pi / curvature) / 2
            return mode, 1 / curvature, log_marginal

    weight, factor, decay = 1.0, math.exp(min(slope - precision / 2, 300.0)), math.exp(-precision)
    total, moment_1, moment_2 = 1.0, 0.0, 0.0
    for count in range(1, _MAX_TERMS):
        ratio = (count - 1 + shape) / count * factor
        weight *= ratio
        factor *= decay
        total, moment_1, moment_2 = total + weight, moment_1 + weight * count, moment_2 + weight * count * count
        # The terms fall at least geometrically, which bounds the tail. With a wide likelihood they fall slowly.
        if weight < 1e-4 * moment_1 and weight * count < _TAIL_SHARE * moment_1 * (1 - max(factor, ratio)):
            break
    else:
        tail = _integrate_tail(precision, slope, shape)
        total, moment_1, moment_2 = total + weight * tail[0], moment_1 + weight * tail[1], moment_2 + weight * tail[2]
    mean = moment_1 / total
    return mean, moment_2 / total - mean * mean, log_marginal + math.log(total) if with_marginal else 0.0


@compile_kernel
def _integrate_tail(precision: float, slope: float, shape: float) -> tuple[float, float, float]:
    """Return moments 0 to 2 of the counts from `_MAX_TERMS` up, relative to the weight of the last summed count.

    Midpoint rule in the logarithm of the count. The posterior is at least 1 / `_GAUSSIAN_Z` wide on that scale.
    """
    reference = _compute_log_weight(_MAX_TERMS - 1.0, precision, slope, shape)
    count, growth = (_MAX_TERMS - 0.5) * math.exp(_LOG_STEP / 2), math.exp(_LOG_STEP)
    total = moment_1 = moment_2 = 0.0
    while count < _MAX_COUNT:
        weight = _LOG_STEP * count * math.exp(_compute_log_weight(count, precision, slope, shape) - reference)
        total, moment_1, moment_2 = total + weight, moment_1 + weight * count, moment_2 + weight * count * count
        if weight * count * count <= 1e-5 * moment_2:
            break
        count *= growth
    return total, moment_1, moment_2


@compile_kernel
def _compute_log_weight(count: float, precision: float, slope: float, shape: float) -> float:
    return math.lgamma(count + shape) - math.lgamma(count + 1) + count * (slope - precision * count / 2)


@compile_kernel
def compute_log_likelihoods(cells: Floats, dispersion: float, cell_variance: float) -> Floats:
    """Return the log marginal likelihood of each cell, given all other cells.

    The rows of `cells` are the cavity precision, the cavity information, the rate, and the variance of the log rate
    without the cell's independent effect, whose variance is `cell_variance`.
    """
    precisions, information, rates, log_variances = cells[0], cells[1], cells[2], cells[3]
    result = np.empty(len(rates))
    for index, rate in enumerate(rates):
        variance = compute_prior_variance(rate, dispersion, min(log_variances[index] + cell_variance, MAX_LOG_VARIANCE))
        result[index] = compute_posterior(precisions[index], information[index], rate, variance, True)[2]
    return result
