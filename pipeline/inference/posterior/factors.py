"""Gamma factors that several classes share in a leaf. Arguments and results are [class, leaf]."""

import numpy as np

from geography.arrays import Floats, Ints
from pipeline.inference.posterior.clusters import (
    Concentrations,
    compute_cluster_factors,
    compute_scores,
    count_clusters,
)
from pipeline.inference.posterior.variates import create_generator, draw_gammas

_CONCENTRATION = 1.0  # the median of its prior
_MIN_MEAN = 1e-20


class SizeFactors:
    """A free factor in each leaf, which conditions on its exact size. Otherwise the effects would explain it."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng

    def draw_exposures(self, counts: Floats, means: Floats, *, learns: bool) -> Floats:
        """Draw the factors as the exposures of `means`. There is nothing to learn."""
        return self.draw_factors(counts, means)

    def draw_factors(self, counts: Floats, means: Floats) -> Floats:
        """Draw the factors, given Poisson `counts` with mean `means` times them."""
        factors: Floats = self._rng.standard_gamma(counts.sum(axis=0)) / np.maximum(means.sum(axis=0), _MIN_MEAN)
        return factors.astype(np.float32)[None]


class GroupFactors:
    """A factor for each group of classes, which the members of a household share.

    The variance of a group's rate is proportional to its mean, so it dominates where the group is rare. That of the
    effects is proportional to the squared mean. Without the factors, a rare group would spread over too many leaves.

    Args:
        rng: The source of randomness.
        groups: The group of each class.

    Attributes:
        concentrations: Those of the groups.
    """

    def __init__(self, rng: np.random.Generator, groups: Ints) -> None:
        self._generator, self._groups = create_generator(rng), groups
        self._members = (groups == np.arange(groups.max() + 1)[:, None]).astype(np.float32)
        self.concentrations = Concentrations(rng, np.zeros(len(self._members), np.int64), _CONCENTRATION)

    def draw_exposures(self, counts: Floats, means: Floats, *, learns: bool) -> Floats:
        """Return exposures such that `counts` have the likelihood of Poisson counts with mean exposures * `means`.

        Args:
            counts: Poisson counts with mean `means` times the factors, which are integrated out.
            means: The current means.
            learns: Whether to update the concentrations first, unless they are fixed.
        """
        counts, means, concentrations = self._members @ counts, self._sum_means(means), self.concentrations
        totals, clusters = counts.astype(np.int64).ravel(), np.empty(means.shape)
        if learns and concentrations.is_learned.any():
            shapes = concentrations.values * means
            count_clusters(totals, shapes.ravel(), self._generator[:0], clusters.ravel())
            scores = compute_scores(counts, clusters, shapes, 1 / (concentrations.values + 1))
            concentrations.update_values(scores)
        count_clusters(totals, (concentrations.values * means).ravel(), self._generator, clusters.ravel())
        # The likelihood has the factor means ** (clusters - counts), which a gamma variate turns into an exposure.
        exposures: Floats = draw_gammas(counts - clusters, self._generator) / means
        exposures += compute_cluster_factors(concentrations.values, 1.0)
        return exposures[self._groups]

    def draw_factors(self, counts: Floats, means: Floats) -> Floats:
        """Draw the factors, given Poisson `counts` with mean `means` times them."""
        means, concentrations = self._sum_means(means), self.concentrations.values.astype(np.float32)
        rates = draw_gammas(concentrations * means + self._members @ counts, self._generator)
        factors: Floats = (rates / ((concentrations + 1) * means))[self._groups]
        return factors

    def _sum_means(self, means: Floats) -> Floats:
        sums: Floats = np.maximum(self._members @ means, _MIN_MEAN)
        return sums
