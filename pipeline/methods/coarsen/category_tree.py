"""The binary tree of sets of cells along which every unit splits its count. It follows from the root's splits alone."""

import heapq
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from typing import NamedTuple, Self

import numpy as np

from geography import Histogram
from geography.arrays import Ints
from pipeline.methods.coarsen.components import CategorySet, Component
from pipeline.methods.coarsen.split_rule import SplitRule
from pipeline.model.merged import Box, create_mask, list_bits


class _Subtree(NamedTuple):
    box: Box
    total: int
    children: Sequence[_Subtree] = ()
    cells: Ints | None = None  # of a leaf: the non-empty cells of the component's query


@dataclass(frozen=True, eq=False)
class CategoryTree:
    """Nodes in preorder, so that a subtree is a range of indices. Cells that are known to be empty are in no node.

    Attributes:
        boxes: The categories of each node, as a mask for every attribute of the schema.
        ends: The end of each node's subtree. The children of an inner node `n` are `n + 1` and `ends[n + 1]`.
        leaf_of_cell: The leaf of each non-empty cell of the component's query, and otherwise -1.
    """

    boxes: Sequence[Box]
    ends: Sequence[int]
    leaf_of_cell: Ints

    @classmethod
    def from_root_counts(cls, component: Component, counts: Histogram, rule: SplitRule) -> Self:
        """Split `counts`, those of the root area, as far as `rule` accepts, one attribute after another."""
        box = tuple((1 << len(groups)) - 1 for groups in component.query.groups)
        root = _RootSplitter(component, counts, rule).split_attribute(0, box, np.arange(len(counts.cells)))
        nodes, stack, leaf_of_cell = [], [root], np.full(component.query.size, -1)
        while stack:
            nodes.append(node := stack.pop())
            stack.extend(reversed(node.children))
        ends = list(range(1, len(nodes) + 1))
        for index, node in reversed(list(enumerate(nodes))):
            if node.children:
                ends[index] = ends[ends[index + 1]]
            else:
                leaf_of_cell[node.cells] = index
        return cls([node.box for node in nodes], ends, leaf_of_cell)


class _RootSplitter:
    """Splits the root's count recursively. `entries` are indices into its stored counts."""

    def __init__(self, component: Component, counts: Histogram, rule: SplitRule) -> None:
        self._hierarchies, self._counts, self._rule, self._draw_indices = component.hierarchies, counts, rule, count()
        query = component.query
        self._groups, self._is_possible = query.groups, component.is_possible.reshape(query.shape)
        self._coordinates = np.unravel_index(counts.cells, query.shape) if query.axes else ()

    def split_attribute(self, depth: int, box: Box, entries: Ints) -> _Subtree:
        if depth == len(self._hierarchies) or not len(entries):
            return _Subtree(box, int(self._counts.counts[entries].sum()), cells=self._counts.cells[entries])
        return self._split_set(depth, self._hierarchies[depth].root, box, entries)

    def _split_set(self, depth: int, categories: CategorySet, box: Box, entries: Ints) -> _Subtree:
        index, _, is_ordered = self._hierarchies[depth]
        box = (*box[:index], categories.mask, *box[index + 1 :])
        if not categories.children:
            return self.split_attribute(depth + 1, box, entries)
        possible_mask = self._find_possible_categories(box, index)
        children = [child for child in categories.children if child.mask & possible_mask]
        child_of_group = np.zeros(len(self._groups[index]), np.int64)
        for position, child in enumerate(children):
            child_of_group[self._groups[index][list_bits(child.mask)]] = position
        positions = child_of_group[self._coordinates[index][entries]]
        totals = np.bincount(positions, self._counts.counts[entries], len(children)).astype(np.int64)
        subtrees, partition_totals = [], _partition_ordered if is_ordered else _partition_unordered
        for members in partition_totals(totals.tolist(), self._rule.derive_rule(next(self._draw_indices))):
            if len(selected := entries[np.isin(positions, members)]):
                merged = CategorySet(sum(children[member].mask for member in members))
                subtrees.append(self._split_set(depth, merged if members[1:] else children[members[0]], box, selected))
        return _join_neighbours(subtrees) if is_ordered else _join_smallest(subtrees)

    def _find_possible_categories(self, box: Box, index: int) -> int:
        """Return the mask of the categories of attribute `index` that have a cell in `box` outside structural zeros."""
        groups = [np.unique(labels[list_bits(mask)]) for labels, mask in zip(self._groups, box, strict=True)]
        is_possible = self._is_possible[np.ix_(*groups)].swapaxes(0, index).reshape(len(groups[index]), -1).any(axis=1)
        return create_mask(np.flatnonzero(np.isin(self._groups[index], groups[index][is_possible])).tolist())


def _partition_unordered(totals: list[int], rule: SplitRule) -> list[list[int]]:
    """Propose each of `totals` in turn, and return the groups of their indices. Rejected ones form one group."""
    groups, rejected, remaining = list[list[int]](), list[int](), sum(totals)
    for index, (total, threshold) in enumerate(zip(totals, rule.draw_thresholds(len(totals)), strict=True)):
        is_only_remaining = index == len(totals) - 1 and not rejected
        if not is_only_remaining and rule.is_accepted(threshold, total, remaining - total):
            groups.append([index])
            remaining -= total
        else:
            rejected.append(index)
    return [*groups, rejected]


def _partition_ordered(totals: list[int], rule: SplitRule) -> list[list[int]]:
    """Propose a cut after each of `totals` in turn, and return the runs of indices between the accepted cuts."""
    decoys, cuts = rule.draw_decoys(len(totals)).tolist(), [0]
    for cut, threshold in enumerate(rule.draw_thresholds(len(totals) - 1), 1):
        runs = slice(cuts[-1], cut), slice(cut, None)
        if all(rule.is_run_accepted(threshold, sum(totals[run]), sum(decoys[run])) for run in runs):
            cuts.append(cut)
    return [list(range(start, end)) for start, end in pairwise([*cuts, len(totals)])]


def _join_pair(left: _Subtree, right: _Subtree) -> _Subtree:
    return _Subtree(tuple(map(operator.or_, left.box, right.box, strict=True)), left.total + right.total, (left, right))


def _join_smallest(subtrees: Sequence[_Subtree]) -> _Subtree:
    """Return the Huffman tree, in which the rarest categories are separated last."""
    heap = sorted((subtree.total, position, subtree) for position, subtree in enumerate(subtrees))
    while len(heap) > 1:
        (_, position, left), (_, _, right) = heapq.heappop(heap), heapq.heappop(heap)
        heapq.heappush(heap, (left.total + right.total, position, _join_pair(left, right)))
    return heap[0][2]


def _join_neighbours(subtrees: Sequence[_Subtree]) -> _Subtree:
    """Join the two neighbours with the smallest total, until one tree remains."""
    trees = list(subtrees)
    while len(trees) > 1:
        position = min(range(len(trees) - 1), key=lambda index: trees[index].total + trees[index + 1].total)
        trees[position : position + 2] = [_join_pair(*trees[position : position + 2])]
    return trees[0]
