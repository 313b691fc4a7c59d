"""Probabilities and variances of noise in floating point, for analysts and plans. No release draws from them."""

import math
from functools import lru_cache

import numpy as np

from geography.arrays import Floats, Ints
from pipeline.privacy.distributions import Distribution

_MAX_EXPONENT = 45  # values beyond it have under exp(-45) times the probability of 0


def compute_log_weights(values: Ints, quadratic: float | Floats, linear: float | Floats) -> Floats:
    """Return the logarithm of P(value) / P(0) for each of `values`, from the coefficients of its `Distribution`."""
    magnitudes: Floats = np.abs(values).astype(float)
    return -(quadratic * magnitudes + linear) * magnitudes


@lru_cache(maxsize=8)
def tabulate_probabilities(distribution: Distribution) -> tuple[Ints, Floats]:
    """Return the values whose probability is not negligible, and their probabilities."""
    quadratic, linear = float(distribution.quadratic), float(distribution.linear)
    radius = math.ceil(2 * _MAX_EXPONENT / (linear + math.sqrt(linear**2 + 4 * quadratic * _MAX_EXPONENT)))
    values = np.arange(-radius, radius + 1)
    weights = np.exp(compute_log_weights(values, quadratic, linear))
    return values, weights / weights.sum()


def compute_variance(distribution: Distribution) -> float:
    """Return the variance of the discrete `distribution`, which is below that of its continuous counterpart."""
    values, probabilities = tabulate_probabilities(distribution)
    return float(probabilities @ values.astype(float) ** 2)


def compute_radius(distribution: Distribution, probability: float) -> int:
    """Return the least r for which a draw from `distribution` is within r of 0 with at least `probability`."""
    values, probabilities = tabulate_probabilities(distribution)
    return int(np.searchsorted(np.bincount(np.abs(values), probabilities).cumsum(), probability))
