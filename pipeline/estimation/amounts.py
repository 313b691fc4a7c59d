"""Allocation of each cell's sum of an amount to smaller areas, given their protected counts and noisy sums."""

from dataclasses import dataclass

import numpy as np
lazy from scipy.optimize import nnls

from geography.arrays import Floats, Ints, apportion_totals

_SAMPLE_CELLS, _REWEIGHTING_ROUNDS = 200_000, 3
_OUTLIER_THRESHOLD = 3  # beyond this many standard deviations of the noise, a residual overrides the fitted variance
_MIN_VARIANCE = 1e-3  # per person, so that every cell can absorb some of the remainder


@dataclass(frozen=True)
class NoisySums:
    """The noisy sums of an amount in the cells of one level that have a nonzero count.

    Attributes:
        counts: The protected count of each cell.
        measurements: The noisy sum of each cell.
        variance: The variance of the noise.
        min_amount: The lower bound on one person's amount.
        max_amount: The upper bound on one person's amount.
    """

    counts: Ints
    measurements: Ints
    variance: float
    min_amount: int
    max_amount: int

    def clip_sums(self) -> Ints:
        """Return the noisy sums, clipped to the bounds that the counts imply."""
        sums: Ints = np.clip(self.measurements, self.min_amount * self.counts, self.max_amount * self.counts)
        return sums

    def allocate_totals(self, totals: Ints, parent: Ints) -> Ints:
        """Return integer sums within the bounds, such that the cells with `parent == p` sum to `totals[p]`."""
        means = (totals / np.bincount(parent, self.counts))[parent]
        residuals = self.measurements - means * self.counts
        prior_variances = self._estimate_variances(means, residuals)
        shrinkage_weights = prior_variances / (prior_variances + self.variance)
        lower, upper = self.min_amount * self.counts, self.max_amount * self.counts
        sums = np.clip(means * self.counts + shrinkage_weights * residuals, lower, upper)
        # Each iteration meets a total, or moves one more of its cells to a bound.
        while (np.abs(shortfall := totals - np.bincount(parent, sums)) > 0.25).any():
            weights = shrinkage_weights * np.where(shortfall[parent] > 0, sums < upper, sums > lower)
            sums += (shortfall / np.maximum(np.bincount(parent, weights), 1e-300))[parent] * weights
            sums = np.clip(sums, lower, upper)
        return apportion_totals(sums, parent, totals)

    def _estimate_variances(self, means: Floats, residuals: Floats) -> Floats:
        """Return the variance of each true sum around its count times its parent's mean, fitted to the `residuals`.

        Its components are the variance between persons, the variance between areas, and the error of the count. The
        first two vanish where the mean is at a bound.
        """
        bound = (means - self.min_amount) * (self.max_amount - means) + 1  # on the variance of one person's amount
        components = np.column_stack([bound * self.counts, bound * self.counts.astype(float) ** 2, means**2 + 1])
        sample = slice(None, None, 1 + len(residuals) // _SAMPLE_CELLS)
        regressors, excess = components[sample], residuals[sample] ** 2 - self.variance
        coefficients = np.array([0.1, 0.01, 1])
        for _ in range(_REWEIGHTING_ROUNDS):
            scale = self.variance + regressors @ coefficients
            coefficients = nnls(regressors / scale[:, None], excess / scale)[0]
        fitted = components @ coefficients + _MIN_VARIANCE * self.counts
        variances: Floats = np.maximum(fitted, residuals**2 - _OUTLIER_THRESHOLD**2 * self.variance)
        return variances
