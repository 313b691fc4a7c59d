"""Updates of a negative binomial count: Poisson with a gamma rate, whose variance is its mean / concentration.

Given the number of *clusters* in the count, the likelihood of that mean is Poisson, so a hierarchy of such rates is
conjugate: Zhou and Carin, "Negative Binomial Process Count and Mixture Modeling".
"""

import math

import numpy as np

from geography.arrays import Bools, Floats, Ints, compile_scalar_kernel
from pipeline.inference.posterior.variates import advance_state, draw_normal

_SHARED_LOG_VARIANCE, _LOG_VARIANCE = 9.0, 0.5  # of the prior: of the sets with one label, and of one set
_MAX_LOG_STEP = 0.5
_AVERAGED_DRAWS = 8  # the time constant of an exponential moving average
_MAX_CLUSTERED_CONCENTRATION = 3.0  # below it, counts are clearly more dispersed than Poisson ones
_MIN_SHAPE = 1e-12
_MIN_NORMAL_VARIANCE = 100  # above it clusters are drawn from a normal approximation, in constant time


class Concentrations:
    """The concentrations of several sets of counts. Those with equal `labels` have a log-normal prior in common.

    Attributes:
        values: Their current values, [set, 1]. They start at `prior_median`.
        is_learned: A mask [set, 1] of those that `update_values` draws.
    """

    def __init__(self, rng: np.random.Generator, labels: Ints, prior_median: float) -> None:
        self.values: Floats = np.full((len(labels), 1), prior_median)
        self.is_learned: Bools = np.ones(self.values.shape, bool)
        self._rng, self._log_median, self._has_same_label = rng, math.log(prior_median), np.equal.outer(labels, labels)
        covariance = _SHARED_LOG_VARIANCE * self._has_same_label + _LOG_VARIANCE * np.eye(len(labels))
        self._prior_precision, self._log_estimates = np.linalg.inv(covariance), np.log(self.values)

    def update_values(self, scores: Floats) -> None:
        """Draw the values from a log-normal approximation, given the `scores` [set, area] of independent counts."""
        information = np.diag(np.einsum("ij,ij->i", scores, scores)) + self._prior_precision
        gradients = scores.sum(axis=1)[:, None] - self._prior_precision @ (np.log(self.values) - self._log_median)
        gradients += np.linalg.cholesky(information) @ self._rng.standard_normal(gradients.shape)
        steps = np.linalg.solve(information, gradients).clip(-_MAX_LOG_STEP, _MAX_LOG_STEP)
        self.values = self.values * np.exp(steps * self.is_learned)
        self._log_estimates += self.is_learned * (np.log(self.values) - self._log_estimates) / _AVERAGED_DRAWS

    def fix_clustered_values(self, is_clustered: Bools | bool = False) -> None:
        """Stop learning the values of each label whose counts cluster, and keep a moving average of their draws.

        `is_clustered` marks the sets [set, 1] that are known to, whatever their values.
        """
        is_clustered = is_clustered | (self._log_estimates < math.log(_MAX_CLUSTERED_CONCENTRATION))
        self.is_learned = ~(self._has_same_label @ is_clustered)

    def scale_dispersions(self, factor: float) -> None:
        """Set the values that are no longer learned to their estimates, divided by `factor`."""
        self.values = np.where(self.is_learned, self.values, np.exp(self._log_estimates) / factor)


def compute_cluster_factors(concentrations: Floats, exposures: Floats | float) -> Floats:
    """Return the expected clusters per unit of the mean rate, where a count has the mean `exposures` * the rate."""
    factors: Floats = concentrations * np.log1p(exposures / concentrations)
    return factors


def compute_scores(counts: Floats, mean_clusters: Floats, shapes: Floats, fractions: Floats | float) -> Floats:
    """Return the derivatives of the log likelihood in the log concentration.

    Args:
        counts: The counts, or their sums over cells.
        mean_clusters: The expected clusters in them.
        shapes: The concentration times their mean rates.
        fractions: The exposure / (concentration + exposure).
    """
    scores: Floats = mean_clusters - counts * (1 - fractions) + shapes * (fractions + np.log1p(-fractions))
    return scores


@compile_scalar_kernel
def count_clusters(counts: Ints, shapes: Floats, generator: Ints, clusters: Floats) -> None:
    """Set `clusters` to draws of the Chinese restaurant table distribution, or to its means if `generator` is empty."""
    for index in range(len(counts)):
        shape, count, total, variance = max(shapes[index], _MIN_SHAPE), counts[index], 1.0, 0.0
        if not count:
            clusters[index] = 0
            continue
        if count > 1 and (not len(generator) or count > _MIN_NORMAL_VARIANCE):
            # Two terms of the sum of shape / (shape + previous), and the rest by the corrected midpoint rule.
            first, last = shape + 1.5, shape + count - 0.5
            total += shape / (shape + 1) + shape * (math.log(last / first) + (1 / last**2 - 1 / first**2) / 24)
            variance = total - shape * count / (shape + count)
        if len(generator) and variance > _MIN_NORMAL_VARIANCE:
            total = min(max(np.rint(total + math.sqrt(variance) * draw_normal(generator)), 1.0), float(count))
        elif len(generator):
            state, cluster_count = generator[0], 1
            for previous in range(1, count):
                state, uniform = advance_state(state)
                cluster_count += uniform * (shape + previous) < shape
            generator[0], total = state, cluster_count
        clusters[index] = total
