"""Estimation of a level's prior from the noisy measurements of a sample of its sibling groups."""

from collections.abc import Sequence

import numpy as np

from geography import Histogram
from geography.arrays import Floats, Ints
from pipeline.estimation.prior import state as layers
from pipeline.estimation.prior.hints import Hints
from pipeline.estimation.prior.negative_binomial import compute_log_likelihoods
from pipeline.estimation.prior.posterior import Posterior
from pipeline.estimation.prior.state import Prior

_SAMPLE_CELLS, _MAX_SAMPLE_GROUPS = 40_000, 64  # cells are counted once per sibling
_MIN_SAMPLE_RANGES = 16
_ITERATION_COUNT = 8
_MIN_PARENT_COUNT = 20  # in a cell; with fewer persons, the fixed sum masks the dispersion
_LOW_RATE = 4
_SCORED_CELLS = 8_000
_INITIAL_WEIGHT = 3.0  # the starting values, which are wide, count as this many well-measured effects
_MAX_DRIFT, _MIN_DRIFT_COUNT = 0.7, 20  # in standard errors; and the number of totals that the test needs
_MIN_VARIANCE, _MAX_VARIANCE = 0.003, 4.0


def sample_groups(starts: Ints, parents: Histogram, max_cells: int, batch_count: int) -> list[tuple[int, int]]:
    """Return evenly spaced half-open ranges of the sibling groups with several siblings and 1 to `max_cells` cells.

    `starts` are the offsets of the level's sibling groups, and `parents` the counts of their parents. Reading a range
    has a fixed cost, so a level with a small `batch_count` gets fewer ranges, each with several groups.
    """
    siblings, cells = np.diff(starts), np.diff(parents.starts)
    sizes = siblings * cells * (siblings > 1) * (cells <= max_cells)
    if not len(candidates := np.flatnonzero(sizes)):
        return []
    count = int(np.clip(_SAMPLE_CELLS / sizes[candidates].mean(), 1, min(_MAX_SAMPLE_GROUPS, len(candidates))))
    length = max(count // max(batch_count, _MIN_SAMPLE_RANGES), 1)
    centres = (np.arange(count // length) + 0.5) * len(candidates) / (count // length)
    firsts = candidates[(centres - (length - 1) / 2).astype(int)].tolist()
    return [(first, first + length) for first in firsts]


def learn_prior(groups: Sequence[Posterior], hints: Hints) -> Prior:
    """Return the prior that fits `groups`, by MacKay's fixed-point updates while their posteriors converge."""
    strata, attributes = hints.log_sizes.shape[1], len(hints.categories)
    prior = initial = Prior(np.full(strata, 0.5), np.ones(strata), np.full(attributes, 0.5), 0.05, 2.0)
    if not groups:
        return prior
    for iteration in range(_ITERATION_COUNT):
        sums = np.sum([group.run_iteration(prior) for group in groups], axis=0)
        if iteration < 2:  # the effects have no data yet
            continue
        # The parent's count takes one degree of freedom from every effect.
        siblings = np.array([len(group.usable) for group in groups])
        sums[:, 1] *= 1 - len(groups) / siblings.sum()
        size_effects = np.concatenate([_get_size_effects(group) for group in groups], axis=2)
        residuals, reliability, shrinkage, log_sizes = size_effects
        curvatures = (shrinkage * reliability * log_sizes**2).sum(axis=1) + _INITIAL_WEIGHT * prior.size_variances
        gradients, squares = (shrinkage * residuals * log_sizes).sum(axis=1), (shrinkage * residuals**2).sum(axis=1)
        prior = prior._replace(
            size_slopes=np.clip(prior.size_slopes + gradients / curvatures, 0, 1.2),
            size_variances=_estimate_variance(squares, reliability.sum(axis=1), initial.size_variances),
            variances=_estimate_variance(sums[:, 0], sums[:, 1], initial.variances),
        )
        if iteration % 2:
            prior = _fit_dispersion(groups, prior)
    return prior


def has_biased_totals(groups: Sequence[Posterior], prior: Prior) -> bool:
    """Return whether `prior` biases the totals, as its shrinkage can when it accumulates over many sparse cells."""
    drifts = np.concatenate([np.zeros(0), *(group.compute_drift(prior) for group in groups)])
    return len(drifts) >= _MIN_DRIFT_COUNT and bool(np.mean(drifts**2) > _MAX_DRIFT**2)


def _get_size_effects(group: Posterior) -> Floats:
    """Return the residual, reliability, shrinkage weight and centred log size, as [4, stratum, sibling]."""
    columns = layers.RESIDUAL, layers.RELIABILITY, layers.SHRINKAGE
    residuals, reliability, shrinkage = (group.sizes[:, :, column] for column in columns)
    weights = reliability * shrinkage / np.maximum((reliability * shrinkage).sum(axis=1, keepdims=True), 1e-9)
    log_sizes = group.log_sizes - (weights * group.log_sizes).sum(axis=1, keepdims=True)
    return np.array([residuals, reliability * (1 - weights), shrinkage, log_sizes])


def _estimate_variance(squares: Floats, degrees: Floats, initial: Floats) -> Floats:
    variances: Floats = (squares + _INITIAL_WEIGHT * initial) / (degrees + _INITIAL_WEIGHT)
    return np.clip(variances, _MIN_VARIANCE, _MAX_VARIANCE)


def _fit_dispersion(groups: Sequence[Posterior], prior: Prior) -> Prior:
    """Return `prior` after one coordinate ascent step in `dispersion` and `cell_variance` on the pseudo-likelihood."""
    indices = [layers.CAVITY_PRECISION, layers.CAVITY_INFORMATION, layers.RATE, layers.EFFECT_VARIANCE]
    cells = np.hstack([group.state[indices][:, group.usable * group.parent >= _MIN_PARENT_COUNT] for group in groups])
    # Dispersion matters, and is identifiable, at low rates. In large counts it is confounded with the effects.
    low_rate, sample = (
        np.ascontiguousarray(subset[:, :: subset.shape[1] // _SCORED_CELLS + 1])
        for subset in (cells[:, cells[2] < _LOW_RATE], cells)
    )
    dispersions = [1 + (prior.dispersion - 1) * step for step in (1, 0.6, 1.6)]
    dispersion = max(dispersions, key=lambda value: compute_log_likelihoods(low_rate, value, prior.cell_variance).sum())
    variances = [prior.cell_variance * step for step in (1, 0.4, 2.5, 10)]
    variance = max(variances, key=lambda value: compute_log_likelihoods(sample, dispersion, value).sum())
    return prior._replace(dispersion=dispersion, cell_variance=variance)
