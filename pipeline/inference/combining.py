"""Combining rules: one estimate and its confidence interval from several synthetic copies or posterior draws."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from pipeline.errors import InputError
from pipeline.inference.monte_carlo import compute_prediction_error, estimate_autocorrelation_times


class Combined(NamedTuple):
    """A combined estimate, its standard error, and the bounds of its confidence interval."""

    estimate: float
    standard_error: float
    low: float
    high: float


def combine(estimates: Sequence[float], variances: Sequence[float], kind: str, confidence: float = 0.95) -> Combined:
    """Combine the estimates of one statistic from several synthetic copies.

    Args:
        estimates: The estimate from each copy.
        variances: The variance of each estimate, computed as if the copy were real data.
        kind: "full" or "partial" synthesis, or "imputed" for draws from a posterior. Pass those in their order: 20 or
            more are corrected for autocorrelation.
        confidence: The confidence level of the interval.
    """
    copy_count = len(estimates)
    if kind not in ("full", "partial", "imputed") or not 0 < confidence < 1:
        raise InputError('kind is "full" or "partial" synthesis, or "imputed", and confidence is between 0 and 1')
    if copy_count != len(variances) or copy_count < (1 if kind == "full" else 2):
        raise InputError("give an estimate and a variance for each copy. Partly synthetic data need two copies or more")
    mean, within, probability = float(np.mean(estimates)), float(np.mean(variances)), (1 + confidence) / 2
    if kind == "full":  # Raab, Nowok and Dibben's rule, for draws from the posterior predictive distribution
        variance, quantile = within * (1 + 2 / copy_count), ndtri(probability)
    else:
        factor, degrees = 1 / copy_count, copy_count - 1.0  # Reiter's rule
        if kind == "imputed":  # Rubin's rule, at the effective sample size
            times = estimate_autocorrelation_times(np.asarray(estimates, float)[:, None])
            (factor,), (degrees,) = compute_prediction_error(times, copy_count)
        variance = within + (between := float(np.var(estimates, ddof=1)) * factor)
        quantile = stdtrit(degrees * (variance / between) ** 2, probability) if between else ndtri(probability)
    error = float(np.sqrt(variance))
    return Combined(mean, error, mean - float(quantile) * error, mean + float(quantile) * error)
