"""Best linear unbiased estimates from noisy counts of the same cells at several levels of the spine.

Source: Hay, Rastogi, Miklau and Suciu, 2010, "Boosting the Accuracy of Differentially Private Histograms Through
Consistency". Arrays of counts have shape [cell, area].
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
lazy from scipy import sparse

from geography import Hierarchy
from geography.arrays import Floats, Ints


class NoisyCounts(NamedTuple):
    """Unbiased `values`, of shape [cell, area], with independent errors whose `variances` have shape [area]."""

    values: Floats
    variances: Floats


def pool_descendants(hierarchy: Hierarchy, measurements: Mapping[int, NoisyCounts]) -> list[NoisyCounts]:
    """Return each area's estimate from itself and its descendants, at each depth down to the last measured one."""
    pooled = [measurements[max(measurements)]]
    for depth in reversed(range(max(measurements))):
        values, variances = (sum_siblings(array, hierarchy.child_starts[depth]) for array in pooled[-1])
        if own := measurements.get(depth):
            weights = variances / (variances + own.variances)
            values, variances = values + weights * (own.values - values), weights * own.variances
        pooled.append(NoisyCounts(values, variances))
    return pooled[::-1]


def estimate_area_sets(hierarchy: Hierarchy, pooled: list[NoisyCounts], sets: sparse.csr_array) -> NoisyCounts:
    """Return the estimate of each set of areas from all levels. Its variances, of shape [set], are those of one cell.

    Args:
        hierarchy: The spine of the measurements.
        pooled: The result of `pool_descendants`.
        sets: The indicator of the areas of the last depth in each set, of shape [set, area].
    """
    values = pooled[0].values
    for starts, children in zip(hierarchy.child_starts, pooled[1:], strict=False):
        values = match_parents(children.values, children.variances, values, starts)
    # Given its parent's count, a sum over siblings has a mean that is linear in that count, and a constant variance.
    coefficients, variances = sets, np.zeros(sets.shape[0])
    for depth in reversed(range(1, len(pooled))):
        starts, own = hierarchy.child_starts[depth - 1], pooled[depth].variances
        totals = sum_siblings(own, starts)
        shares = sparse.csc_array((own / np.repeat(totals, np.diff(starts)), np.arange(len(own)), starts))
        variances += coefficients.power(2) @ own
        coefficients = coefficients @ shares
        variances -= coefficients.power(2) @ totals
    return NoisyCounts((sets @ values.T).T, variances + coefficients.power(2) @ pooled[0].variances)


def match_parents(values: Floats, variances: Floats, totals: Floats, starts: Ints) -> Floats:
    """Return `values` moved in proportion to `variances`, so that the segments at `starts` add up to `totals`."""
    steps = (totals - sum_siblings(values, starts)) / sum_siblings(variances, starts)
    matched: Floats = values + variances * np.repeat(steps, np.diff(starts), axis=-1)
    return matched


def sum_siblings(values: Floats, starts: Ints) -> Floats:
    """Sum the last axis of `values` over each of the non-empty segments with the offsets `starts`."""
    return values if len(starts) - 1 == values.shape[-1] else np.add.reduceat(values, starts[:-1], axis=-1)
