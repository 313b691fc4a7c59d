"""Gaussian estimates of the cells of one level, from a prior and the measurements at the same or a finer detail.

A code set has two disjoint *parts*: its inner group, and the rest of its outer group. Arrays of both have the shape
[part, row, cell]. Non-negative parts keep the inner group within the outer one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from geography.arrays import Floats, Ints
from pipeline.estimation.adaptive.dispersion import compute_inflation, fit_variance_terms
from pipeline.estimation.adaptive.problem import MIN_VARIANCE, DetailChain

WEAK_DISPERSION = np.ones(3)


class CellObservations(NamedTuple):
    """Measurements of one detail, [inner or outer group, row, cell]. A variance is infinite where there is none."""

    rows: Ints
    values: Floats
    variances: Floats


class CellEstimates(NamedTuple):
    """The `means` of both parts, [part, row, cell], and their `covariances`, [part, part, row, cell]."""

    means: Floats
    covariances: Floats


def compute_prior_covariances(means: Floats, dispersion: Floats) -> Floats:
    """Return the covariances of counts with the prior `means`.

    The coefficients in `dispersion` are for clustering, a relative deviation that both parts share, and a relative
    deviation of each part.
    """
    clustering, shared, separate = dispersion
    diagonal = (1 + clustering) * means + separate * means**2 + MIN_VARIANCE
    covariances: Floats = shared * means[:, None] * means[None] + np.eye(2)[:, :, None, None] * diagonal
    return covariances


def learn_dispersion(
    observations: Sequence[CellObservations], prior_means: Sequence[Floats], sibling_shares: Sequence[Floats]
) -> Floats:
    """Return the `dispersion` of `compute_prior_covariances` that explains the residuals of each detail.

    A row is part of the parent that its prior comes from, which scales the variance of its residual by
    `sibling_shares`: the share of the parent's count that is outside it.
    """
    samples = [np.zeros((0, 2 + len(WEAK_DISPERSION)))]
    for (_, values, variances), means, scales in zip(observations, prior_means, sibling_shares, strict=True):
        sums = means.sum(axis=0)
        shares = means[0] / np.maximum(sums, MIN_VARIANCE)
        binomial, scales = shares * (1 - shares) * sums, np.broadcast_to(scales[:, None], sums.shape)
        contrast_variances = variances[0] + shares**2 * np.where(np.isfinite(variances[1]), variances[1], 0)
        for residuals, noise_variances, terms in (
            (values[1] - sums, variances[1], [sums, sums**2, (means**2).sum(axis=0)]),
            (values[0] - shares * values[1], contrast_variances, [binomial, 0 * sums, 2 * binomial**2]),
        ):
            is_used = np.isfinite(noise_variances + variances[1]) & (scales > 0.5)
            scaled = [(term * scales)[is_used] for term in terms]
            samples.append(np.column_stack([residuals[is_used], noise_variances[is_used] + scaled[0], *scaled]))
    sample = np.concatenate(samples)
    return fit_variance_terms(sample[:, 0], sample[:, 1], sample[:, 2:])


def filter_details(
    observations: Sequence[CellObservations], prior_means: Sequence[Floats], dispersion: Floats, chain: DetailChain
) -> list[CellEstimates]:
    """Return the estimates of each detail from 1, by a Kalman filter from the finest detail to the coarsest."""
    result: list[CellEstimates] = []
    for index in reversed(range(len(observations))):
        means, covariances = prior_means[index].copy(), compute_prior_covariances(prior_means[index], dispersion)
        if result:
            finer = np.searchsorted(observations[index].rows, observations[index + 1].rows)
            means[:, finer] = chain.sum_cells(result[-1].means, index + 2, index + 1)
            covariances[:, :, finer] = chain.sum_cells(result[-1].covariances, index + 2, index + 1)
        _, values, variances = observations[index]
        residuals = values[1] - means.sum(axis=0)
        covariances *= compute_inflation(residuals, covariances.sum(axis=(0, 1)) + variances[1])
        _observe_sum(means, covariances, residuals, variances[1], part_count=2)
        residuals = values[0] - means[0]
        # An outlier of the inner group moves persons between the parts, and leaves their sum.
        excess = covariances[0, 0] * (compute_inflation(residuals, covariances[0, 0] + variances[0]) - 1)
        covariances += np.array([[1, -1], [-1, 1]])[:, :, None, None] * excess
        _observe_sum(means, covariances, residuals, variances[0], part_count=1)
        result.append(CellEstimates(means, covariances))
    return result[::-1]


def condition_on_sums(estimates: CellEstimates, coarse_counts: Ints, chain: DetailChain, detail: int) -> Floats:
    """Return the means of `detail`, given that both parts add up to `coarse_counts` of the detail before."""
    gaps = coarse_counts - chain.sum_cells(estimates.means, detail, detail - 1)
    (first, cross), (_, second) = chain.sum_cells(estimates.covariances, detail, detail - 1)
    determinants = np.maximum(first * second - cross**2, 1e-12 * first * second)
    multipliers = np.stack([second * gaps[0] - cross * gaps[1], first * gaps[1] - cross * gaps[0]]) / determinants
    means: Floats = estimates.means + (estimates.covariances * multipliers[..., chain.coarse_cells[detail]]).sum(axis=1)
    return means


def condition_first_part(estimates: CellEstimates, outer_counts: Ints) -> tuple[Floats, Floats]:
    """Return the means and variances of the first part, given that both add up to `outer_counts`."""
    means, covariances = estimates.means.copy(), estimates.covariances.copy()
    _observe_sum(means, covariances, outer_counts - means.sum(axis=0), MIN_VARIANCE**2, part_count=2)
    return means[0], covariances[0, 0]


def _observe_sum(
    means: Floats, covariances: Floats, residuals: Floats, variances: Floats | float, part_count: int
) -> None:
    """Update `means` and `covariances` in place by a measurement of the sum of the first `part_count` parts."""
    cross = covariances[:, :part_count].sum(axis=1)
    gains = cross / (cross[:part_count].sum(axis=0) + variances)
    means += gains * residuals
    covariances -= gains[:, None] * cross[None]
    for part in range(2):  # rounding errors can leave a negative variance
        np.maximum(covariances[part, part], MIN_VARIANCE, out=covariances[part, part])
