"""Stacks: sibling groups with equally many siblings, which are fitted and rounded as one.

A small group takes less time in the kernels than in calling them. A stack concatenates the cells of its groups, and no
query joins cells of two of them, so they stay independent. Only groups whose invariants limit totals alone are stacked:
each group is then one atom.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from geography import Histogram
from geography.arrays import Floats, Ints, compute_offsets, split_batches
from invariants import Limits
from pipeline.estimation.sparse.atoms import project_to_limits

MAX_STACK_VARIABLES = 40_000  # cells times siblings, whose arrays stay in the processor's cache
_GOLDEN_RATIO, _TIE_RANGE = 1.618033988749895, 1e-3  # evenly spread offsets, so that ties favour no position


class Stack(NamedTuple):
    """The sibling groups with the indices `groups` in their batch. `areas` and the limits are [group, sibling]."""

    groups: Ints
    parents: Histogram
    parent_totals: Floats
    areas: Ints
    lower: Floats
    upper: Floats

    def project_totals(self, totals: Floats) -> Floats:
        """Return positive `totals`, [group, sibling], scaled to sum to the parents and to lie nearly within limits."""
        totals, rows = np.maximum(totals, 1e-9), np.arange(len(totals))[None]
        project_to_limits(totals, rows, self.lower, self.upper, self.parent_totals)
        return totals

    def round_totals(self, fit: Floats) -> Ints | None:
        """Round up the largest remainders of `fit`, or return None if that cannot give the parents within limits."""
        totals = np.minimum(np.maximum(np.floor(fit), self.lower), self.upper)
        shortfalls, is_open = self.parent_totals - totals.sum(axis=1), totals < self.upper
        if ((shortfalls < 0) | (shortfalls > is_open.sum(axis=1))).any():
            return None
        costs = np.where(is_open, totals - fit + _TIE_RANGE * (self.areas * _GOLDEN_RATIO % 1), np.inf)
        rounded: Ints = totals.astype(np.int64) + (costs.argsort().argsort() < shortfalls[:, None])
        return rounded


def iterate_stacks(parents: Histogram, starts: Ints, limits: Limits) -> Iterator[Stack]:
    """Yield stacks of those small groups, which begin at `starts`, whose `limits` leave some total open."""
    if limits.system.row_count > 1 or limits.components:
        return
    lower, upper, sibling_counts = limits.lower[:, 0].astype(float), limits.upper[:, 0].astype(float), np.diff(starts)
    sizes, totals = sibling_counts * np.diff(parents.starts), parents.compute_totals().astype(float)
    is_stacked = (sibling_counts > 1) & (sizes > 0) & (sizes <= MAX_STACK_VARIABLES)
    is_stacked &= np.logical_or.reduceat(lower < upper, starts[:-1])
    for sibling_count in np.unique(sibling_counts[is_stacked]).tolist():
        candidates = np.flatnonzero(is_stacked & (sibling_counts == sibling_count))
        for first, last in split_batches(compute_offsets(sizes[candidates]), MAX_STACK_VARIABLES):
            groups = candidates[first:last]
            areas = starts[groups, None] + np.arange(sibling_count)
            yield Stack(groups, parents.take_areas(groups), totals[groups], areas, lower[areas], upper[areas])
