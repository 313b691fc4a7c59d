"""Margins of error. They are real numbers until they are published, so that each step can scale them.

An integer error of at most m corresponds to a continuous error of at most m + 1/2. So a margin is the half-width of a
90% interval less 1/2, and the nearest integer has about the nearest coverage.
"""

import numpy as np
lazy from scipy import special

from geography.arrays import Floats, Ints
from pipeline.estimation.adaptive.problem import MARGIN_COVERAGE, MARGIN_DEVIATIONS, MIN_VARIANCE, DetailCounts

_PRIOR_COUNTS = 5  # that are taken to have no shift, so that a few shifts change little
_MIN_VARIANCE_RATIO = 0.3
_SLACK_GAIN = 1.5  # by Stein's lemma, it is 1 for a tight inequality and 2 for one with a uniform slack
_MAX_SHIFT_RATIO = 4.0  # of a squared shift to its variance
_STRATUM_RATIO = 4  # of the largest variance in a stratum to the smallest
_OUTLIER_DEVIATIONS = 3.0
_BIASES = np.linspace(0, 3, 31)  # in standard deviations; beyond them, only one tail is outside the interval


def convert_to_margins(variances: Floats) -> Floats:
    """Return the margins of unbiased errors with `variances`."""
    return MARGIN_DEVIATIONS * np.sqrt(variances) - 0.5


def convert_to_variances(margins: Floats) -> Floats:
    """Return the variances of the errors that have `margins`."""
    return np.maximum(((margins + 0.5) / MARGIN_DEVIATIONS) ** 2, MIN_VARIANCE)


def round_margins(margins: Floats) -> Ints:
    """Return the integers to publish for `margins`."""
    return np.floor(margins + 0.5).astype(np.int64)


def narrow_margins(cells: DetailCounts, shifts: Floats, area_count: int, slacks: Floats | float = 0) -> None:
    """Update the margins of `cells` in place, after a least-squares fit to further information gave them `shifts`.

    Such a fit lowers a variance by the expected squared shift, which is estimated from the group's counts with a
    similar variance. An outlier says little about the others. It contradicts its own margin, which it widens.

    If the true counts satisfy inequalities with `slacks` of a standard deviation or more, the fit gains more than that.
    """
    if not shifts.any():
        return
    margins, variances, squares = cells.margins, convert_to_variances(cells.margins), shifts**2
    strata = np.emath.logn(_STRATUM_RATIO, variances / MIN_VARIANCE).astype(np.int64)
    strata += (cells.rows // area_count * (strata.max() + 1))[:, None]
    gains = 1 + (_SLACK_GAIN - 1) * np.minimum(slacks / np.sqrt(variances), 1)
    sums = np.bincount(strata.reshape(-1), (gains * np.minimum(squares / variances, _MAX_SHIFT_RATIO)).reshape(-1))
    factors = np.maximum(np.abs(1 - sums / (np.bincount(strata.reshape(-1)) + _PRIOR_COUNTS)), _MIN_VARIANCE_RATIO)
    # An exact integer still has a half-width of 1/2, so the margin is what scales.
    narrowed = convert_to_variances(np.where(margins > 0, margins * np.sqrt(factors)[strata], margins))
    margins[:] = convert_to_margins(narrowed + np.maximum(squares - _OUTLIER_DEVIATIONS**2 * variances, 0))


def move_counts(cells: DetailCounts, counts: Floats) -> None:
    """Set `cells` to `counts` in place. The move has no information, so each margin includes it as a bias."""
    is_moved = counts != cells.counts
    biases = np.abs(counts[is_moved] - cells.counts[is_moved])
    fractions = cells.counts[is_moved] % 1  # an integer with such a mean has at least the variance of a Bernoulli
    deviations = np.sqrt(np.maximum(convert_to_variances(cells.margins[is_moved]), fractions * (1 - fractions)))
    quantiles = np.sqrt(special.chndtrix(MARGIN_COVERAGE, 1, _BIASES**2)) - _BIASES
    cells.margins[is_moved] = biases + deviations * np.interp(biases / deviations, _BIASES, quantiles) - 0.5
    cells.counts[:] = counts
