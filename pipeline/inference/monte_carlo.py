"""The Monte Carlo error of draws from a Markov chain. Every interval from posterior draws takes it from here."""

from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv

from geography.arrays import Floats, Ints

MIN_DRAWS = 20  # fewer do not show an autocorrelation, and are taken as independent
_MIN_EFFECTIVE_DRAWS = 4
_DRAWS_PER_FREQUENCY, _FREQUENCY_LIMITS = 12, (2, 32)
_SIGNIFICANCE = 0.05  # of the test for autocorrelation
# A chain mixes at several rates, and a short one hides the slowest. Long chains of the posterior have about this
# multiple of the autocorrelation time of an autoregression that is fitted to 100 of their draws.
_AUTOCORRELATION_FACTOR = 2.0


class PredictionError(NamedTuple):
    """The distribution of a quantity's true value around the mean of its draws: Student's t.

    Attributes:
        variance_factors: Its squared scale, relative to the sample variance. It is 1 + 1 / m for m independent draws.
        degrees: Its degrees of freedom, which are m - 1 for independent draws.
    """

    variance_factors: Floats
    degrees: Floats


def compute_prediction_error(autocorrelation_times: Floats, draw_count: int) -> PredictionError:
    """Return the error of `draw_count` draws. Autocorrelation biases their sample variance downward."""
    times, effective_counts = autocorrelation_times, draw_count / autocorrelation_times
    factors = (effective_counts + 1) / (effective_counts - 1) * (1 - 1 / draw_count)
    return PredictionError(factors, 2 * draw_count * times / (times**2 + 1) - 1)


def estimate_autocorrelation_times(values: Floats | Ints) -> Floats:
    """Return the integrated autocorrelation time of each column of `values` [draw, column], or 1 if none is detected.

    A first-order autoregression of effective size n has the share 2 / pi * arctan(pi * k / (2 * n)) of its variance in
    the k lowest frequencies of the cosine transform. For independent draws that share has a beta distribution.
    """
    draw_count, centred = len(values), values - values.mean(axis=0)
    if draw_count < MIN_DRAWS:
        return np.ones(values.shape[1])
    frequency_count = int(np.clip(draw_count // _DRAWS_PER_FREQUENCY, *_FREQUENCY_LIMITS))
    angles = np.pi * np.outer(np.arange(1, 1 + frequency_count), np.arange(draw_count) + 0.5) / draw_count
    energies = np.einsum("ij,ij->j", centred, centred) * draw_count / 2
    shares = ((np.cos(angles) @ centred) ** 2).sum(axis=0) / np.where(energies > 0, energies, 1)
    times = np.tan(np.pi / 2 * np.minimum(shares, 1)) * 2 * draw_count / (np.pi * frequency_count)
    threshold = betaincinv(frequency_count / 2, (draw_count - 1 - frequency_count) / 2, 1 - _SIGNIFICANCE)
    return np.where(
        shares > threshold, np.minimum(_AUTOCORRELATION_FACTOR * times, draw_count / _MIN_EFFECTIVE_DRAWS), 1
    )
