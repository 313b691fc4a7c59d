"""Turnbull's estimate: the distribution of an amount that maximises the likelihood of the published intervals.

All its mass lies on the innermost intervals: those from a lower bound to the next bound, where that is an upper one.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from geography.arrays import Floats, Ints
from pipeline.errors import InputError
from pipeline.inference.corrections.bands import Bands
from pipeline.inference.corrections.public_use import PublicUseFile
from pipeline.inference.estimates import Estimates, build_rows, compute_critical_value, solve_critical_values
from pipeline.runtime.paths import StrPath

_MAX_ITERATIONS = 200_000
_MIN_SHARE = 1e-9
_MAX_LIKELIHOOD_GAP = 0.01  # between the log-likelihood of all records and its maximum


def estimate_distribution(
    release: StrPath, amount: str, below: Sequence[float], *, smooth: bool = False, confidence: float = 0.9
) -> Estimates:
    """Estimate the share of records whose true `amount` is below each threshold, with no model of its distribution.

    A threshold inside an innermost interval gets bounds, and no estimate. So does any threshold of a dithered amount.

    Args:
        release: A release directory, or a copy of its public directory.
        amount: An amount that was banded, top-coded or split-sampled.
        below: The thresholds.
        smooth: Whether to assume that a dithered amount has no heaps, which gives estimates instead of bounds.
        confidence: The confidence level of the intervals.
    """
    compute_critical_value(confidence)
    thresholds = np.atleast_1d(np.asarray(below, float))
    if thresholds.ndim != 1 or not len(thresholds) or np.isnan(thresholds).any():
        raise InputError(f"below must be a list of numbers, such as [10_000, 20_000], not {below!r}")
    file = PublicUseFile.from_release(release, [amount])
    bands = file.get_bands(amount)
    lower, upper = bands.lower, bands.upper
    starts, ends = _find_innermost_intervals(np.unique(lower), np.unique(upper))
    # A record's probability is the difference of two cumulative masses.
    keys = np.searchsorted(starts, lower) * (len(starts) + 1) + np.searchsorted(ends, upper, "right")
    keys, groups = np.unique(keys, return_inverse=True)
    first, last = np.divmod(keys, len(starts) + 1)
    weights = file.weights / file.weights.sum()
    shares = np.bincount(groups, weights)
    cumulative, iteration_count = _maximise_likelihood(first, last, shares, _MAX_LIKELIHOOD_GAP / len(weights))

    positions = _locate_thresholds(bands, starts, ends, thresholds, smooth=smooth)
    influences = _compute_influences(first, last, shares, cumulative, positions.reshape(-1))[groups] * weights[:, None]
    errors = np.sqrt([file.compute_covariance(column[:, None])[0, 0] for column in influences.T]).reshape(2, -1)
    bounds, is_identified = np.interp(positions, np.arange(len(cumulative)), cumulative), np.equal(*positions)
    critical_values = solve_critical_values(bounds, errors, confidence)
    # At 0 or 1 the information gives no error. The shares that are certainly and possibly below then bound the share.
    is_degenerate = (bounds < _MIN_SHARE) | (bounds > 1 - _MIN_SHARE)
    true_intervals = bands.find_true_intervals(lower, upper)
    outer_bounds = np.array([weights @ (limits[:, None] < thresholds) for limits in reversed(true_intervals)])
    file_size = file.compute_effective_size(np.ones(len(weights), bool))
    sizes = np.where(is_degenerate, file_size, bounds * (1 - bounds) / np.maximum(errors, _MIN_SHARE**2) ** 2)
    sizes = np.minimum(sizes, 1 / (weights @ weights))  # a rare share that misses the large weights has a small error
    centres = np.where(is_degenerate, outer_bounds, bounds).clip(0, 1)
    low, high = _compute_wilson_limits(centres, sizes, np.outer([-1, 1], critical_values))
    estimates, standard_errors = np.where(is_identified, [bounds[0], errors[0]], np.nan)
    rows = build_rows(
        [f"{amount} < {threshold:.15g}" for threshold in thresholds],
        estimate=estimates,
        standard_error=standard_errors,
        low=low,
        high=high,
        lower_bound=bounds[0],
        upper_bound=bounds[1],
    )
    diagnostics = {"record_count": len(weights), "iteration_count": iteration_count}
    return Estimates(rows, "Turnbull's nonparametric maximum likelihood", confidence, diagnostics)


def _locate_thresholds(bands: Bands, starts: Floats, ends: Floats, thresholds: Floats, *, smooth: bool) -> Floats:
    """Return the numbers of innermost intervals that are certainly and possibly below, of shape [2, threshold].

    With `smooth`, both count the fraction of a dithered interval, unless an earlier step recoded the amounts near it.
    """
    positions = np.array(
        [limits.searchsorted(thresholds) for limits in reversed(bands.find_true_intervals(starts, ends))], float
    )
    if smooth and bands.dither_radius:
        edges = (np.ceil((thresholds * bands.scale).round(6)) - 0.5) / bands.scale  # between two values of the amount
        interpolated = np.interp(edges, np.ravel([starts, ends], "F"), np.arange(1, 2 * len(starts) + 1) // 2)
        margins, points = np.array([[bands.dither_radius], [1 / bands.scale]]), edges.clip(starts[0], ends[-1])
        distances = np.abs(np.array(bands.find_true_intervals(points, points, margins)) - points)
        is_unchanged = (np.abs(distances - margins) < 1 / bands.scale).all(axis=(0, 1))
        positions[:, is_unchanged] = interpolated[is_unchanged]
    return positions


def _compute_wilson_limits(shares: Floats, sizes: Floats, critical_values: Floats) -> Floats:
    """Return the limits of Wilson's score interval for `shares` of `sizes` trials, at signed `critical_values`."""
    ratios = critical_values**2 / sizes
    margins = critical_values * np.sqrt((shares * (1 - shares) + ratios / 4) / sizes)
    limits: Floats = ((shares + ratios / 2 + margins) / (1 + ratios)).clip(0, 1)
    return limits


def _find_innermost_intervals(lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
    """Return the inclusive bounds of each innermost interval, from the sorted distinct `lower` and `upper` bounds."""
    ends = upper[np.searchsorted(upper, lower)]
    is_innermost = np.append(lower[1:] > ends[:-1], True)
    return lower[is_innermost], ends[is_innermost]


def _maximise_likelihood(first: Ints, last: Ints, shares: Floats, tolerance: float) -> tuple[Floats, int]:
    """Return the cumulative masses, from 0, and the number of EM iterations.

    Each of `shares` of the records covers the masses in `range(first, last)`. By concavity, the mean log-likelihood is
    within the largest gradient, less 1, of its maximum.
    """
    size = int(last.max())
    masses = np.full(size, 1 / size)
    for iteration in range(_MAX_ITERATIONS):
        cumulative = np.append(0, masses.cumsum())
        ratios = shares / np.maximum(cumulative[last] - cumulative[first], 1e-300)
        gradients = (np.bincount(first, ratios, size + 1) - np.bincount(last, ratios, size + 1)).cumsum()[:-1]
        if gradients.max() <= 1 + max(tolerance, 1e-7):
            return cumulative / cumulative[-1], iteration
        masses *= gradients
    raise InputError(
        f"Turnbull's estimate did not converge in {_MAX_ITERATIONS:,} iterations. Use fit_interval_regression"
    )


def _compute_influences(first: Ints, last: Ints, shares: Floats, cumulative: Floats, positions: Floats) -> Floats:
    """Return the influence of a record of each group on `cumulative` at `positions`, by the observed information."""
    size = len(cumulative)
    if size == 2:
        return np.zeros((len(shares), len(positions)))
    identity = sparse.eye_array(size, format="csr")[:, 1:-1]  # the first and last are fixed at 0 and 1
    inverse_probabilities = (shares > 0) / np.maximum(cumulative[last] - cumulative[first], 1e-300)
    scores = sparse.diags_array(inverse_probabilities) @ (identity[last] - identity[first])
    information = scores.T @ sparse.diags_array(shares) @ scores + 1e-12 * sparse.eye_array(size - 2)
    interpolation = np.maximum(1 - np.abs(np.arange(1, size - 1)[:, None] - positions), 0)
    influences: Floats = scores @ splu(information.tocsc()).solve(interpolation)
    return influences
