"""Chooses how far each unit of a level splits its count along the category tree.

A unit can split a node only if its parent does. Among the children of one parent, the *remainder* of a node is the
parent's count minus those of the children that disclose it. Every disclosed count and every remainder is 0 or reaches
the threshold, and `docs/methods/coarsening.md` shows why no other derivable count can then be small.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from geography import Histogram
from geography.arrays import Bools, Ints, compute_offsets
from pipeline.methods.coarsen.category_tree import CategoryTree
from pipeline.methods.coarsen.split_rule import SplitRule


class Split(NamedTuple):
    """The ascending `units` that split one node, and their counts in its `left` and `right` child."""

    units: Ints
    left: Ints
    right: Ints


class LevelSplits(NamedTuple):
    """The `splits` of one level by node, and the `parts` [unit, node]: the disclosed counts that are not split."""

    splits: Mapping[int, Split]
    parts: Histogram


def choose_splits(
    tree: CategoryTree, counts: Histogram, parents: Ints, parent_splits: Mapping[int, Split] | None, rule: SplitRule
) -> LevelSplits:
    """Split the units of one level.

    Args:
        tree: The tree of the component.
        counts: The true counts [unit, node], at the leaves of `tree`.
        parents: The parent of each unit.
        parent_splits: The splits of the parents, or None for the root, which makes every split of `tree`.
        rule: The test of each proposal.
    """
    keys, cumulative = counts.areas * counts.width + counts.cells, compute_offsets(counts.counts)
    totals = counts.compute_totals()
    splits, part_keys, part_counts = {}, [], []
    stack = [(0, np.arange(len(counts)), totals)]
    while stack:
        node, units, totals = stack.pop()
        units, totals = units[totals > 0], totals[totals > 0]
        is_split = np.zeros(len(units), bool)
        if len(units) and tree.ends[node] > node + 1 and (parent_splits is None or node in parent_splits):
            right_child = tree.ends[node + 1]
            first, middle = (np.searchsorted(keys, units * counts.width + start) for start in (node, right_child))
            left = cumulative[middle] - cumulative[first]
            if parent_splits is None:
                is_split[:] = True
            else:
                proposal = Split(units, left, totals - left)
                is_split = _test_proposals(proposal, parents[units], parent_splits[node], rule.derive_rule(node))
            if is_split.any():
                split = splits[node] = Split(units[is_split], left[is_split], (totals - left)[is_split])
                stack += [(node + 1, split.units, split.left), (right_child, split.units, split.right)]
        part_keys.append(units[~is_split] * counts.width + node)
        part_counts.append(totals[~is_split])
    parts = Histogram.from_keys(np.concatenate(part_keys), np.concatenate(part_counts), len(counts), counts.width)
    return LevelSplits(splits, parts)


def _test_proposals(proposal: Split, parents: Ints, parent_split: Split, rule: SplitRule) -> Bools:
    """Return which units of `proposal` make the split. Larger units come first, so small ones form the remainder."""
    totals = proposal.left + proposal.right
    positions = np.searchsorted(parent_split.units, parents).clip(max=len(parent_split.units) - 1)
    candidates = np.flatnonzero(parent_split.units[positions] == parents)
    candidates = candidates[np.lexsort((-totals[candidates], positions[candidates]))]
    left_remainders, right_remainders = parent_split.left.tolist(), parent_split.right.tolist()
    columns = (values[candidates].tolist() for values in (positions, proposal.left, proposal.right))
    is_accepted = []
    for position, left, right, threshold in zip(*columns, rule.draw_thresholds(len(candidates)), strict=True):
        left_rest, right_rest = left_remainders[position] - left, right_remainders[position] - right
        is_accepted.append(rule.is_accepted(threshold, left, right, left_rest, right_rest))
        if is_accepted[-1]:
            left_remainders[position], right_remainders[position] = left_rest, right_rest
    # A split that follows from the remainders discloses nothing new.
    left_rests, right_rests = (np.array(rests)[positions[candidates]] for rests in (left_remainders, right_remainders))
    is_derivable = (left_rests == 0) | (right_rests == 0) | (left_rests + right_rests == totals[candidates])
    is_split = np.zeros(len(totals), bool)
    is_split[candidates] = np.array(is_accepted, bool) | is_derivable
    return is_split
