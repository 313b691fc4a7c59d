"""Divides the protected persons of each area among the cells of their households, to fit noisy counts of a join.

The unknowns have shape [household cell, person cell, area], for the areas of one level of the spine. They start from
the protected counts of households. Then, from the root down, each level's measurements are shrunk towards the current
fit by empirical Bayes, and iterative proportional fitting (IPF) scales the unknowns to the result.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
lazy from scipy import sparse

from geography import Hierarchy
from geography.arrays import Bools, Floats, Ints
from pipeline.estimation.joins.members import MemberBounds, repair_subsets, round_members
from pipeline.estimation.joins.pooling import NoisyCounts, match_parents, sum_siblings

_IPF_ITERATIONS, _BOUND_ITERATIONS = 12, 3
_TINY = 1e-9
_MIN_RATIO = 1e-3  # of a target to the current fit, so that a later level can still raise the cell
_SAMPLE_CELLS = 20_000
_OUTLIER_THRESHOLD = 3  # beyond this many standard deviations of the noise, a residual overrides the fitted variance
# The candidates for the variance of a true count around its fit m, which is linear * m + quadratic * m**2.
_VARIANCE_COEFFICIENTS = list(product(4.0 ** np.arange(-2, 3), 4.0 ** np.arange(-10, 2)))


class JoinMargins(NamedTuple):
    """What the protected counts of persons and households imply for the areas at `depth`.

    Attributes:
        depth: The depth on the spine of the areas that are estimated.
        persons: The members of households, of shape [person cell, area]. The result adds up to these.
        households: The expected share of any members beyond `lower`, of shape [household cell, area].
        lower: The minimum number of members, of the same shape.
        upper: The maximum, at most the area's persons.
        is_possible: Whether such a household can have such a member, of shape [household cell, person cell].
        householders: The bounds of exactly one member for each household, if the person cells show them.
        subsets: The other bounds on some of the members.
    """

    depth: int
    persons: Ints
    households: Floats
    lower: Ints
    upper: Ints
    is_possible: Bools
    householders: MemberBounds | None
    subsets: Sequence[MemberBounds]


class MeasuredJoin(NamedTuple):
    """One table: its cell index or -1 for each flattened pair of cells, and the result of `pool_descendants`."""

    cells: Ints
    pooled: list[NoisyCounts]

    def sum_cells(self, joint: Floats) -> Floats:
        """Return the table's cells from `joint`, of shape [household cell, person cell, area]."""
        pairs = np.flatnonzero(self.cells >= 0)
        shape = len(self.pooled[0].values), len(self.cells)
        sums: Floats = sparse.csr_array((np.ones(len(pairs)), (self.cells[pairs], pairs)), shape) @ joint.reshape(
            shape[1], -1
        )
        return sums


def estimate_join(hierarchy: Hierarchy, margins: JoinMargins, tables: Sequence[MeasuredJoin]) -> tuple[Ints, list[int]]:
    """Return counts, [household cell, person cell, area], within `margins`, and the result of `repair_subsets`."""
    member_counts = _apply_bounds(margins.lower + margins.households, margins)
    fit = np.maximum(margins.is_possible, _TINY)[:, :, None] * member_counts[:, None] * (margins.persons + _TINY)
    for _ in range(_IPF_ITERATIONS):
        _scale_households(fit, member_counts)
        _scale_persons(fit, margins)
    for depth in range(margins.depth + 1):
        starts = np.searchsorted(hierarchy.spine[margins.depth].starts, hierarchy.spine[depth].starts)
        measured = [table for table in tables if depth < len(table.pooled)]
        current = sum_siblings(fit, starts)
        targets = [
            _compute_targets(hierarchy, depth, table.sum_cells(current), table.pooled[depth]) for table in measured
        ]
        for _ in range(_IPF_ITERATIONS):
            for table, target in zip(measured, targets, strict=True):
                ratios = (target + _TINY) / (table.sum_cells(sum_siblings(fit, starts)) + _TINY)
                # Tables can disagree on a shared margin, and partial steps converge to a compromise.
                ratios = np.vstack([ratios ** (1 / len(measured)), np.ones(ratios.shape[1])])
                fit *= np.repeat(ratios[table.cells], np.diff(starts), axis=1).reshape(fit.shape)
            _scale_households(fit, _apply_bounds(fit.sum(axis=1), margins))
            _scale_persons(fit, margins)
    member_counts = _apply_bounds(fit.sum(axis=1), margins)
    for _ in range(_IPF_ITERATIONS):
        _scale_households(fit, member_counts)
        _scale_persons(fit, margins)
    sizes = MemberBounds(np.ones(len(margins.persons), bool), margins.lower, margins.upper)
    counts = round_members(fit, margins.persons, sizes, margins.householders, margins.is_possible)
    return counts, repair_subsets(counts, fit, [sizes, *filter(None, [margins.householders])], margins.subsets)


def _scale_households(fit: Floats, member_counts: Floats) -> None:
    fit *= (member_counts / np.maximum(fit.sum(axis=1), _TINY**3))[:, None]


def _scale_persons(fit: Floats, margins: JoinMargins) -> None:
    """Scale each subset of the members into its bounds, and then each person cell to its count."""
    fit += _TINY**3  # so that an empty person cell is no division by zero
    for is_member, lower, upper in filter(None, [*margins.subsets, margins.householders]):
        sums = fit[:, is_member].sum(axis=1)
        fit[:, is_member] *= (np.maximum(np.clip(sums, lower, upper), _TINY**3) / sums)[:, None]
    fit *= margins.persons / fit.sum(axis=0)


def _apply_bounds(member_counts: Floats, margins: JoinMargins) -> Floats:
    """Scale the excess of `member_counts` over `lower`, so that they are within bounds and near each area's total."""
    widths, slack = margins.upper - margins.lower, margins.persons.sum(axis=0) - margins.lower.sum(axis=0)
    excess = np.clip(member_counts - margins.lower, _MIN_RATIO * margins.households, widths)
    for _ in range(_BOUND_ITERATIONS):
        excess = np.minimum(excess * (slack / np.maximum(excess.sum(axis=0), _TINY)), widths)
    bounded: Floats = margins.lower + excess
    return bounded


def _compute_targets(hierarchy: Hierarchy, depth: int, fit: Floats, measured: NoisyCounts) -> Floats:
    """Return the posterior means of the cells `fit`, of shape [cell, area], with each parent's sums unchanged."""
    residuals = measured.values - fit
    prior_variances = _estimate_variances(fit, residuals, np.broadcast_to(measured.variances, fit.shape))
    weights = prior_variances / (prior_variances + measured.variances)
    targets = fit + weights * residuals
    if depth:
        starts = hierarchy.child_starts[depth - 1]
        targets = match_parents(targets, weights * measured.variances + _TINY, sum_siblings(fit, starts), starts)
    clipped: Floats = np.maximum(targets, _MIN_RATIO * fit)
    return clipped


def _estimate_variances(fit: Floats, residuals: Floats, noise_variances: Floats) -> Floats:
    """Return the variance of each true count around `fit`, with the coefficients of the highest marginal likelihood."""
    occupied = np.flatnonzero(fit > _TINY)
    sample = occupied[:: 1 + len(occupied) // _SAMPLE_CELLS]
    means, squares, noise = fit.flat[sample], residuals.flat[sample] ** 2, noise_variances.flat[sample]

    def compute_deviance(coefficients: tuple[float, float]) -> float:
        variances = noise + means * (coefficients[0] + coefficients[1] * means)
        return float((np.log(variances) + squares / variances).sum())

    linear, quadratic = min(_VARIANCE_COEFFICIENTS, key=compute_deviance)
    outliers = (residuals**2 - _OUTLIER_THRESHOLD**2 * noise_variances) * np.minimum(fit**2 / noise_variances, 1)
    variances: Floats = np.maximum(fit * (linear + quadratic * fit), outliers)
    return variances
