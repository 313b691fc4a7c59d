"""An upper bound on epsilon, from the privacy loss distribution (PLD) of a release's discrete Gaussians.

For output distributions P and Q, the loss is L = ln(P(y) / Q(y)) with y drawn from P, and

    delta(epsilon) = E[max(0, 1 - exp(epsilon - L))].

A pair dominates a mechanism if its delta is at least the mechanism's at every epsilon. The product of dominating pairs
dominates an adaptive composition, and its PLD is the convolution of theirs (Zhu, Dong and Wang, 2022, "Optimal
Accounting of Differential Privacy via Characteristic Function").

A changed record leaves one leaf and enters another. Each leaf's path of mechanisms takes half of their sensitivity, so
the release is dominated by the convolution of two paths, and delta is the maximum over all pairs of paths. A cell that
the record does not change, or that is never drawn, is a post-processing of the one that is charged.

Delta increases with every mass and every loss, and each approximation here only raises them. Masses are only added and
multiplied, with no FFT, so rounding errors are relative however small delta is. `verify` repeats this computation:
changing its result needs a new manifest format version.
"""

import math
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from functools import cache, lru_cache, reduce
from typing import NamedTuple

import numpy as np

from geography.arrays import Floats
from pipeline.privacy.mechanisms import Mechanism

type MechanismGroup = tuple[Mechanism, ...]  # mechanisms that apply to the same leaves
type LeafPath = tuple[int, ...]  # the indices of the groups that apply to one leaf

# An operation on n non-negative terms has a relative error below n * 2**-53, which totals under 1e-8 on any path. The
# margin covers that in delta, and in epsilon both the rounding of the losses and the tolerance of `verify`.
_ROUNDING_MARGIN = 1e-6
_MIN_DELTA = Fraction(1, 10**100)  # so that no mass that matters underflows
_MAX_LOSS_VARIANCE = 10**6  # about rho; so that exp(step) and the grid indices stay small
_STEPS_PER_DEVIATION = 128  # grid points per standard deviation of a path's loss
_TAIL_SHARE = 1e-9  # of delta: the mass that one truncation may move
_MAX_ENUMERATED_VARIANCE = 10**4  # above this, the continuous bound is as tight and faster
_ROUNDING_VARIANCE = Fraction(5, 4)  # see `_Grid.discretise_continuous`
_ROUNDING_LOG_RATIO = 1e-10  # above 4 * exp(-2 * pi**2 * _ROUNDING_VARIANCE)
_INTERVALS_PER_DEVIATION = 1024


class _Distribution(NamedTuple):
    """Upper bounds on the probability of the loss `(first_index + i) * step` for each i, and of an infinite loss."""

    first_index: int
    masses: Floats
    infinite_mass: float


@lru_cache(16)
def compute_pld_epsilon(
    groups: tuple[MechanismGroup, ...], paths: tuple[LeafPath, ...], delta: Fraction
) -> float | None:
    """Return an epsilon for which the discrete Gaussians in `groups` are (epsilon, `delta`)-DP for any two `paths`.

    Returns None if no bound is proven: if a cell can change by more than 1 and its noise has a variance below 2.5, if
    there is no mechanism, or if `delta` or rho is outside the range of the rounding error analysis.
    """
    mechanisms = [mechanism for group in groups for mechanism in group]
    if any(not _is_enumerated(mechanism) and mechanism.variance < 2 * _ROUNDING_VARIANCE for mechanism in mechanisms):
        return None
    costs = [sum(mechanism.cost for mechanism in group) for group in groups]
    loss_variance = max(sum(costs[index] for index in path) for path in paths)
    if delta < _MIN_DELTA or not 0 < loss_variance <= _MAX_LOSS_VARIANCE:
        return None
    grid = _Grid(math.sqrt(loss_variance) / _STEPS_PER_DEVIATION, float(delta) * _TAIL_SHARE)
    group_distributions = [grid.discretise_group(group) for group in groups]

    @cache
    def compose_path(path: LeafPath) -> _Distribution:
        if not path:
            return _Distribution(0, np.ones(1), 0.0)
        return grid.convolve_pair(compose_path(path[:-1]), group_distributions[path[-1]])

    distributions = [compose_path(path) for path in paths]
    epsilon = _solve_epsilon(distributions, grid.step, float(delta) * (1 - _ROUNDING_MARGIN))
    return max(epsilon, 0.0) * (1 + _ROUNDING_MARGIN) + grid.step * _ROUNDING_MARGIN


def _is_enumerated(mechanism: Mechanism) -> bool:
    """Whether the exact PLD is used. It is that of a change of 1, so no cell may change by more."""
    return mechanism.sensitivity.l_infinity == 1 and mechanism.variance <= _MAX_ENUMERATED_VARIANCE


class _Grid:
    """Builds dominating PLDs on the multiples of `step`. Each truncation moves at most `tail_mass` to a higher loss."""

    def __init__(self, step: float, tail_mass: float) -> None:
        self.step, self._tail_mass = step, tail_mass
        # Both Gaussians have P(|X| > t * sigma) <= 2 * exp(-t**2 / 2) (Canonne, Kamath and Steinke, 2020).
        self._tail_deviations = math.sqrt(2 * math.log(2 / tail_mass))

    def discretise_group(self, group: MechanismGroup) -> _Distribution:
        """Return the PLD of one path's half of the sensitivity of each mechanism in `group`."""
        cell_counts = Counter[Fraction]()
        for mechanism in filter(_is_enumerated, group):
            cell_counts[mechanism.variance] += math.ceil(mechanism.sensitivity.l1 / 2)
        factors = []
        for variance, cell_count in sorted(cell_counts.items(), reverse=True):  # the narrowest PLD first, for speed
            factors += [self.discretise_unit_change(float(variance))] * cell_count
        if others := [mechanism for mechanism in group if not _is_enumerated(mechanism)]:
            factors.append(self.discretise_continuous(others))
        return reduce(self.convolve_pair, factors, _Distribution(0, np.ones(1), 0.0))

    def discretise_unit_change(self, variance: float) -> _Distribution:
        """Return the PLD of one cell that changes by 1 in either direction: (1 - 2 X) / (2 `variance`) for noise X."""
        radius = int(self._tail_deviations * math.sqrt(variance))
        noise = np.arange(-radius, radius + 1)
        weights = np.exp(-(noise**2) / (2 * variance))
        return self._split_masses((0.5 - noise) / variance, weights / weights.sum())

    def discretise_continuous(self, mechanisms: Sequence[Mechanism]) -> _Distribution:
        """Return a PLD that dominates one path's half of `mechanisms`, for any integer changes within `l2_squared`.

        Draw Y from a continuous Gaussian of variance sigma**2 - s**2 around an integer, and then an integer from the
        discrete Gaussian of variance s**2 = `_ROUNDING_VARIANCE` around Y. By Poisson summation, both normalising
        constants are within 2 * exp(-2 * pi**2 * s**2) of the continuous ones, so each integer has the probability that
        the real noise gives it, within a factor c = exp(`_ROUNDING_LOG_RATIO`). The second draw is post-processing.
        So the continuous mechanism dominates, with masses times c and losses plus 2 ln(c) for each changed cell, of
        which there are at most `l1`. Its loss is normal, with a mean of half its variance.
        """
        variance = math.fsum(
            mechanism.sensitivity.l2_squared / (2 * (mechanism.variance - _ROUNDING_VARIANCE))
            for mechanism in mechanisms
        )
        log_ratio = _ROUNDING_LOG_RATIO * sum(mechanism.sensitivity.l1 for mechanism in mechanisms) / 2
        radius = math.ceil(self._tail_deviations * _INTERVALS_PER_DEVIATION)
        edges = np.arange(-radius, radius + 1) / _INTERVALS_PER_DEVIATION
        # Each interval takes its largest density and its largest loss.
        densities = np.exp(log_ratio - edges**2 / 2) / math.sqrt(2 * math.pi)
        masses = np.maximum(densities[:-1], densities[1:]) / _INTERVALS_PER_DEVIATION
        return self._split_masses(variance / 2 + math.sqrt(variance) * edges[1:] + 2 * log_ratio, masses)

    def convolve_pair(self, first: _Distribution, second: _Distribution) -> _Distribution:
        """Return the PLD of the composition. Its lower tail moves up to the first loss kept; its upper, to infinity."""
        masses = np.convolve(first.masses, second.masses)
        lower_count = int(np.searchsorted(np.cumsum(masses), self._tail_mass))
        end = len(masses) - int(np.searchsorted(np.cumsum(masses[::-1]), self._tail_mass))
        kept = masses[lower_count:end].copy()
        kept[0] += masses[:lower_count].sum()
        # The true probabilities add up to 1, so the union bound holds although the bounds in `masses` may exceed it.
        infinite_mass = first.infinite_mass + second.infinite_mass + float(masses[end:].sum())
        return _Distribution(first.first_index + second.first_index + lower_count, kept, infinite_mass)

    def _split_masses(self, losses: Floats, masses: Floats) -> _Distribution:
        """Divide each mass between the two adjacent grid points, so that its probabilities under P and Q are kept.

        Merging the two outcomes again is post-processing, so the result dominates (Doroshenko et al., 2022, "Connect
        the Dots"). Its error is quadratic in `step`, where rounding each loss up would add `step / 2` per mechanism.
        """
        positions = losses / self.step
        indices = np.floor(positions).astype(np.int64)
        excess, first_index = (positions - indices) * self.step, int(indices.min())
        scaled = masses / math.expm1(-self.step)
        indices -= first_index
        result = np.bincount(indices + 1, scaled * np.expm1(-excess)).astype(float)
        result[:-1] += np.bincount(indices, scaled * np.exp(-excess) * np.expm1(excess - self.step))
        return _Distribution(first_index, result, self._tail_mass)


def _solve_epsilon(distributions: Sequence[_Distribution], step: float, delta: float) -> float:
    """Return an epsilon at which the composition of any two of `distributions`, equal or not, is within `delta`."""
    first_index = min(distribution.first_index for distribution in distributions)
    width = max(distribution.first_index + len(distribution.masses) for distribution in distributions) - first_index
    padded = np.zeros((len(distributions), 3 * width))
    for row, distribution in zip(padded, distributions, strict=True):
        row[width + distribution.first_index - first_index :][: len(distribution.masses)] = distribution.masses
    profiles = _compute_profiles(padded, step)
    reversed_masses = padded[:, width : 2 * width][:, ::-1].copy()
    finite_delta = delta - 2 * max(distribution.infinite_mass for distribution in distributions)

    def compute_max_delta(index: int) -> float:
        """Return the largest E[delta_b(epsilon - L_a)] of any paths a and b, at (2 * first_index + index) * step."""
        return float((reversed_masses @ profiles[:, index + 1 : index + 1 + width].T).max())

    low, high = 0, 2 * width - 2  # no finite loss exceeds `high`
    if compute_max_delta(low) <= finite_delta:
        return 2 * first_index * step
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if compute_max_delta(middle) <= finite_delta else (middle, high)
    # Delta is convex in exp(epsilon), so the chord between two grid points is an upper bound.
    low_delta, high_delta = compute_max_delta(low), compute_max_delta(high)
    share = (low_delta - finite_delta) / (low_delta - high_delta)
    return (2 * first_index + low) * step + math.log1p(share * math.expm1(step))


def _compute_profiles(masses: Floats, step: float) -> Floats:
    """Return each row's delta at each grid point, from `masses` of shape [path, grid point].

    With r = exp(-step), delta[k] = r * delta[k + 1] + (1 - r) * sum(masses[k + 1 :]). A doubling scan solves it.
    """
    profiles = np.zeros_like(masses)
    profiles[:, :-1] = np.cumsum(masses[:, :0:-1], axis=1)[:, ::-1] * -math.expm1(-step)
    for exponent in range(masses.shape[1].bit_length()):
        shift = 2**exponent
        profiles[:, :-shift] += math.exp(-shift * step) * profiles[:, shift:]
    return profiles
