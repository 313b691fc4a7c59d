"""Merges areas into units, within the unit of their parent, until each total is 0 or reaches the threshold."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from geography import Level
from geography.arrays import Bools, Ints, refine_partition
from pipeline.methods.coarsen.levels import LevelChain
from pipeline.methods.coarsen.split_rule import SplitRule
from pipeline.model.merged import find_first_members

EMPTY = -2
_NO_PAIRS = np.zeros((0, 2), np.int64)


class _LeafCounts(NamedTuple):
    totals: Ints
    is_decoy: Bools


@dataclass(frozen=True, eq=False)
class AreaUnits:
    """The units of every level. A unit is identified by the index of its first area.

    Attributes:
        by_leaf: For each level of the chain, the unit of each leaf. The key None is for the intersections of the last
            level with the crossing levels, if there are any.
        by_area: For each level of the chain and each crossing level, the unit of each area.
        covering: For each crossing level, the unit of each leaf: -1 for none or an unknown one, and `EMPTY` for a leaf
            of an uninhabited unit of the chain.
        unknown: For each crossing level, the units whose counts are no sum of units of the chain.
        finest: The label of each leaf in the intersections of all levels.
    """

    by_leaf: Mapping[Level | None, Ints]
    by_area: Mapping[Level, Ints]
    covering: Mapping[Level, Ints]
    unknown: Mapping[Level, Ints]
    finest: Ints

    @classmethod
    def from_totals(
        cls, chain: LevelChain, leaf_totals: Ints, adjacency: Mapping[Level, Ints], rule: SplitRule
    ) -> Self:
        """Choose the units from the persons in each leaf. `adjacency` has the adjacent pairs of areas, by level."""
        root, signatures = chain.nested[0], chain.label_crossing_areas()
        parents = np.zeros(chain.leaf_count, np.int64)
        by_leaf: dict[Level | None, Ints] = {root: parents}
        by_area = {root: np.zeros(1, np.int64)}
        finest = refine_partition(chain.nested[-1].map_leaves_to_areas(), signatures)
        leaves = _LeafCounts(leaf_totals, rule.draw_decoys(finest.max() + 1)[finest])  # the same decoys at every level
        for level in chain.nested[1:]:
            areas, pairs = level.map_leaves_to_areas(), adjacency.get(level, _NO_PAIRS)
            if level in chain.exact:
                by_area[level] = np.arange(len(level))
            else:
                if level is chain.nested[-1] and chain.crossing and _is_nested(areas, signatures):
                    # Separate the areas of the crossing levels first, so that few units straddle their borders.
                    segments = _split_disconnected(refine_partition(parents, signatures), areas, pairs)
                    segment_pairs = map_to_parents(areas, segments)[pairs]
                    segment_rule = rule.derive_rule("segments")
                    parents = _merge_areas(segments, parents, leaves, segment_pairs, segment_rule)[segments]
                by_area[level] = _merge_areas(areas, parents, leaves, pairs, rule.derive_rule("level", level.name))
            parents = by_leaf[level] = by_area[level][areas]
        if not _is_nested(chain.nested[-1].map_leaves_to_areas(), signatures):
            pieces = refine_partition(parents, signatures)
            piece_units = _merge_areas(pieces, parents, leaves, _NO_PAIRS, rule.derive_rule("pieces"))
            parents = by_leaf[None] = piece_units[pieces]
        is_inhabited = np.bincount(parents, leaf_totals)[parents] > 0
        covering, unknown = {}, {}
        for level in chain.crossing:
            by_area[level], unknown[level] = _merge_crossing_areas(level, parents, is_inhabited)
            units = np.append(np.where(np.isin(by_area[level], unknown[level]), -1, by_area[level]), -1)
            covering[level] = np.where(is_inhabited, units[level.map_leaves_to_areas()], EMPTY)
        return cls(by_leaf, by_area, covering, unknown, finest)


def map_to_parents(children: Ints, parents: Ints) -> Ints:
    """Return the parent of each child, from the child and the parent of each leaf."""
    result = np.zeros(children.max() + 1, np.int64)
    result[children] = parents
    return result


def _is_nested(children: Ints, parents: Ints) -> bool:
    return bool((map_to_parents(children, parents)[children] == parents).all())


def _split_disconnected(leaf_segments: Ints, leaf_areas: Ints, pairs: Ints) -> Ints:
    """Split each segment into the parts that the adjacent `pairs` connect. Its areas in no pair form one part."""
    segments = map_to_parents(leaf_areas, leaf_segments)
    sources, targets = pairs[segments[pairs[:, 0]] == segments[pairs[:, 1]]].T
    has_neighbour = np.bincount(pairs.reshape(-1), minlength=len(segments)) > 0
    components = np.where(has_neighbour, _label_components(sources, targets, len(segments)), -1)
    return refine_partition(leaf_segments, components[leaf_areas])


def _merge_areas(leaf_areas: Ints, leaf_parents: Ints, leaves: _LeafCounts, pairs: Ints, rule: SplitRule) -> Ints:
    """Return the unit of each area, which is a connected part of the spanning tree of its sibling group.

    From the tree's leaves upward, each edge is cut if the subtree and the rest of the group both pass `rule`.
    """
    parents = map_to_parents(leaf_areas, leaf_parents)
    order, successors = _build_spanning_forest(parents, pairs)
    totals, decoy_counts = (np.bincount(leaf_areas, values).astype(np.int64).tolist() for values in leaves)
    remaining, remaining_decoys = (np.bincount(leaf_parents, values).astype(np.int64).tolist() for values in leaves)
    merged_areas = []
    proposals = order.tolist(), successors[order].tolist(), parents[order].tolist(), rule.draw_thresholds(len(order))
    for area, successor, parent, threshold in zip(*proposals, strict=True):
        subtree = totals[area], decoy_counts[area]
        rest = remaining[parent] - totals[area], remaining_decoys[parent] - decoy_counts[area]
        if not remaining[parent] or (
            rule.is_run_accepted(threshold, *subtree) and rule.is_run_accepted(threshold, *rest)
        ):
            remaining[parent], remaining_decoys[parent] = rest
        else:
            totals[successor] += totals[area]
            decoy_counts[successor] += decoy_counts[area]
            merged_areas.append(area)
    merged = np.array(merged_areas, np.int64)
    return _label_components(merged, successors[merged], len(parents))


def _build_spanning_forest(parents: Ints, pairs: Ints) -> tuple[Ints, Ints]:
    """Return all areas but one of each sibling group, each before its successor, and the successor of every area.

    Adjacent `pairs` are preferred. Areas that they leave disconnected are joined in the order of their indices.
    """
    area_count, by_parent = len(parents), np.argsort(parents, kind="stable")
    is_last = np.append(np.diff(parents[by_parent]) != 0, True)
    following = np.where(is_last, area_count, np.roll(by_parent, -1))  # one extra vertex is the root of all trees
    pairs = np.sort(pairs[(parents[pairs[:, 0]] == parents[pairs[:, 1]]) & (pairs[:, 0] != pairs[:, 1])], axis=1)
    weights = np.concatenate([np.full(area_count, -1.0), np.full(len(pairs), -2.0)])
    edges = np.concatenate([by_parent, pairs[:, 0]]), np.concatenate([following, pairs[:, 1]])
    tree = csgraph.minimum_spanning_tree(sparse.csr_array((weights, edges), (area_count + 1,) * 2))
    order, successors = csgraph.breadth_first_order(tree, area_count, directed=False)
    order = order[:0:-1]
    return order[successors[order] != area_count], successors


def _merge_crossing_areas(level: Level, leaf_units: Ints, is_inhabited: Ints) -> tuple[Ints, Ints]:
    """Merge the areas of `level` that share an inhabited unit. Also return the areas that cannot be counted.

    Those are linked by such units to a leaf that is in no area.
    """
    areas, outside = level.map_leaves_to_areas()[is_inhabited], len(level)
    units = outside + 1 + leaf_units[is_inhabited]
    components = _label_components(np.where(areas < 0, outside, areas), units, outside + 2 + leaf_units.max())
    is_unknown = components[:outside] == components[outside]
    return np.where(is_unknown, np.arange(outside), components[:outside]), np.flatnonzero(is_unknown)


def _label_components(sources: Ints, targets: Ints, vertex_count: int) -> Ints:
    """Return the first vertex of the connected component of each vertex."""
    graph = sparse.csr_array((np.ones(len(sources)), (sources, targets)), (vertex_count, vertex_count))
    return find_first_members(csgraph.connected_components(graph, directed=False)[1])
