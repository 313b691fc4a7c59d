"""Ranges for the original cells, from *located* persons: those whose finest area and cell the release discloses.

Persons are located in multiples of a step, and only while every disclosed count and every remainder keeps `threshold`
others. Those others are then a population that has been safely coarsened on its own. A range is the located persons of
a cell, plus what the counts of the others allow, so it leaves no small count either.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from geography import ROOT, Histogram, Level
from geography.arrays import Bools, Ints, compute_offsets
from pipeline.methods.coarsen.category_tree import CategoryTree
from pipeline.methods.coarsen.components import Component
from pipeline.methods.coarsen.split_rule import SplitRule
from pipeline.model import NULL, Table
from pipeline.model.merged import (
    Box,
    CellRanges,
    convert_to_histogram,
    convert_to_matrix,
    list_bits,
    list_cells,
    list_members,
)


class LevelParts(NamedTuple):
    """The disclosed `parts` [unit, node] of one level of the chain, and the unit of each leaf."""

    parts: Histogram
    leaf_units: Ints


def draw_step_counts(counts: Ints, step: int, rule: SplitRule) -> Ints:
    """Return how many multiples of `step` to propose for `counts`: at times fewer, so that none is an upper bound."""
    step_counts: Ints = counts // step
    candidates = np.flatnonzero(step_counts)
    step_counts[candidates] -= np.array(rule.draw_thresholds(len(candidates)), np.int64) - rule.threshold
    return np.maximum(step_counts, 0)


def select_anchors(leaf_areas: Ints, leaf_units: Ints, leaf_totals: Ints, step: int, rule: SplitRule) -> Bools:
    """Return a mask of the leaves in the one area of each unit that may have located persons: about the largest.

    With several, the tables of independent attributes could together account for all persons of the unit.
    """
    step_counts = draw_step_counts(np.bincount(leaf_areas, leaf_totals).astype(np.int64), step, rule)
    order = np.lexsort((leaf_areas, -step_counts[leaf_areas]))
    _, first = np.unique(leaf_units[order], return_index=True)
    return np.isin(leaf_areas, leaf_areas[order[first]])


def locate_persons(
    tree: CategoryTree, counts: Histogram, levels: Sequence[LevelParts], step: int, rule: SplitRule
) -> Histogram:
    """Return the located persons among the true `counts` [leaf, cell of the component]. `levels` start at the root."""
    proposals = counts.with_counts(draw_step_counts(counts.counts, step, rule))
    if not len(proposals.counts):
        return proposals
    owners, constraints, capacities = [], [], list[int]()
    for indices, keys, totals in _iterate_constraints(tree, proposals, levels):
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        owners.append(indices)
        constraints.append(inverse + len(capacities))
        capacities += (np.maximum(totals[first] - rule.threshold, 0) // step).tolist()
    entry_owners = np.concatenate(owners)
    by_owner = np.concatenate(constraints)[np.argsort(entry_owners, kind="stable")].tolist()
    starts, step_counts = compute_offsets(np.bincount(entry_owners)).tolist(), proposals.counts.tolist()
    for index in np.argsort(-proposals.counts, kind="stable").tolist():
        selected = by_owner[starts[index] : starts[index + 1]]
        step_counts[index] = min(step_counts[index], *(capacities[constraint] for constraint in selected))
        for constraint in selected:
            capacities[constraint] -= step_counts[index]
    return proposals.with_counts(np.array(step_counts) * step)


def _iterate_constraints(
    tree: CategoryTree, proposals: Histogram, levels: Sequence[LevelParts]
) -> Iterator[tuple[Ints, Ints, Ints]]:
    """Yield indices into `proposals`, and the key and the count of a part or a remainder that contains each."""
    ends, leaf_nodes = np.array(tree.ends), tree.leaf_of_cell[proposals.cells]
    inner, tree_parents = np.flatnonzero(ends > np.arange(len(ends)) + 1), np.zeros(len(ends), np.int64)
    tree_parents[inner + 1] = tree_parents[ends[inner + 1]] = inner
    indices, previous = np.arange(len(leaf_nodes)), None
    for parts, leaf_units in levels:
        entries = find_parts(parts, leaf_units[proposals.areas], leaf_nodes)
        yield indices, entries, parts.counts[entries]
        if previous:
            (parent_parts, leaf_parents), parent_nodes = previous
            unit_parents = np.zeros(len(parts), np.int64)
            unit_parents[leaf_units] = leaf_parents
            keys = np.concatenate([_list_keys(parent_parts), unit_parents[parts.areas] * parts.width + parts.cells])
            order = np.argsort(keys, kind="stable")
            sums = compute_offsets(np.concatenate([parent_parts.counts, -parts.counts])[order])
            # A proposal is in the remainder of each node that its parent discloses and its unit does not.
            members, nodes, selected = indices, parent_nodes, []
            while len(members):
                is_below = nodes > parts.cells[entries[members]]
                members, nodes = members[is_below], nodes[is_below]
                selected.append((members, nodes))
                nodes = tree_parents[nodes]
            members, nodes = map(np.concatenate, zip(*selected, strict=True))
            offsets = leaf_parents[proposals.areas[members]] * parts.width
            first, last = (np.searchsorted(keys[order], offsets + bound) for bound in (nodes, ends[nodes]))
            yield members, offsets + nodes, sums[last] - sums[first]
        previous = (parts, leaf_units), parts.cells[entries]


def find_parts(parts: Histogram, units: Ints, leaf_nodes: Ints) -> Ints:
    """Return the index in `parts` of the part that contains each non-empty pair of `units` and `leaf_nodes`."""
    ends: Ints = np.searchsorted(_list_keys(parts), units * parts.width + leaf_nodes, "right")
    return ends - 1


def _list_keys(parts: Histogram) -> Ints:
    keys: Ints = parts.areas.astype(np.int64) * parts.width + parts.cells
    return keys


def subtract_located(tree: CategoryTree, level: LevelParts, located: Histogram) -> Histogram:
    """Return the parts of `level` without the `located` persons."""
    entries = find_parts(level.parts, level.leaf_units[located.areas], tree.leaf_of_cell[located.cells])
    sums = np.bincount(entries, located.counts, len(level.parts.counts)).astype(np.int64)
    return level.parts.with_counts(level.parts.counts - sums)


def build_ranges(
    table: Table,
    component: Component,
    node_boxes: Sequence[Box],
    located: Histogram,
    rests: Mapping[Level, Histogram],
    units: Mapping[Level, Ints],
) -> dict[Level, CellRanges]:
    """Return the ranges of `table`. `rests` are the parts of `build_table`, less the `located` persons."""
    new_cell = table.query.map_cells_from(component.query)
    possible = Histogram.from_dense(component.is_possible[None].astype(np.int64))
    is_possible = table.add_margins(possible.project_cells(new_cell, table.query.size)).to_dense()[0] > 0
    within, overlaps = _relate_nodes(table, node_boxes, is_possible)
    located, ranges = table.add_margins(located.project_cells(new_cell, table.query.size)), {}
    for level in table.levels:
        # The leaves of the root are those of the spine, even if these are of a second geography.
        is_root = level.name == ROOT
        sums = located.merge_areas(np.array([0, len(located)])) if is_root else located.aggregate_leaves(level)
        floor, level_units = convert_to_matrix(sums), units[level]
        rest = convert_to_matrix(rests[level].take_areas(level_units))
        is_unmerged = np.bincount(level_units)[level_units] == 1
        lower = convert_to_histogram(floor + (rest * is_unmerged[:, None]) @ within)
        upper = convert_to_histogram(floor + rest @ overlaps)
        upper.counts[rest[:, [len(node_boxes)]].toarray()[upper.areas, 0] > 0] = NULL
        ranges[level] = CellRanges(lower, upper)
    return ranges


def _relate_nodes(table: Table, node_boxes: Sequence[Box], is_possible: Bools) -> list[sparse.csr_array]:
    """Return two 0/1 matrices [node, cell]: whether the cell contains the node, and whether they overlap.

    The extra node after the last, which marks an unknown unit, overlaps every cell that `is_possible`.
    """
    query, members = table.query, [list_members(table, axis) for axis in range(len(table.shape))]
    within, overlaps = [], []
    for box in node_boxes:
        labels = [np.unique(groups[list_bits(mask)]) for groups, mask in zip(query.groups, box, strict=True)]
        hits = [
            item[:, (own := labels[axis.attribute])[own >= 0]] for item, axis in zip(members, query.axes, strict=True)
        ]
        is_inside, is_touched = (all(item[end] >= 0 for item in labels) for end in (0, -1))
        within.append(list_cells([hit.all(axis=1) for hit in hits])[: None if is_inside else 0])
        overlaps.append(list_cells([hit.any(axis=1) for hit in hits])[: None if is_touched else 0])
    matrices = []
    for rows in ([*within, np.arange(0)], [*overlaps, np.arange(table.size)]):
        cells, starts = np.concatenate(rows), compute_offsets(np.array([len(row) for row in rows]))
        matrices.append(sparse.csr_array((is_possible[cells].astype(np.int64), cells, starts), (len(rows), table.size)))
    return matrices
