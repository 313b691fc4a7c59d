"""Builds a tree of areas that has the published spine, and in which each off-spine area is a union of nodes."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from geography import Level
from geography.arrays import Ints, combine_labels, refine_partition, renumber_labels
from geography.hierarchy import group_leaves
from pipeline.estimation.adaptive.area_tree import AreaTree, OffSpineNodes, TreeLevel
from pipeline.estimation.adaptive.problem import AreaLinks
from pipeline.methods.adaptive.area_unions import find_common_labels


def build_area_tree(
    levels: Sequence[Level], links: Sequence[AreaLinks], spine_count: int
) -> tuple[AreaTree, list[Level]]:
    """Return the tree of `levels`, the first `spine_count` of which are on the spine, and the leaves of its nodes.

    Below each spine level, an unpublished level groups the children that lie in the same off-spine areas. Below the
    finest, the children are leaves. Each off-spine area is then a union of few nodes, so few rounding errors add up.
    """
    leaf_areas = [level.map_leaves_to_areas() for level in levels]
    leaves, off_spine = np.arange(levels[0].leaf_count), leaf_areas[spine_count:]
    depths: list[tuple[int | None, Ints]] = [(0, leaf_areas[0])]  # the published level, and the node of each leaf
    for index, children in enumerate([*leaf_areas[1:spine_count], leaves], 1):
        signatures = combine_labels([find_common_labels(children, areas + 1) for areas in off_spine])
        clusters = refine_partition(depths[-1][1], renumber_labels(signatures)[children])
        is_published = index < spine_count
        if clusters.max() > depths[-1][1].max() and (clusters.max() < children.max() or not is_published):
            depths.append((None, clusters))
        if is_published:
            depths.append((index, refine_partition(clusters, children)))
    tree_levels, node_levels = [], []
    for depth, (source, nodes) in enumerate(depths):
        codes = pl.int_range(nodes.max() + 1, eager=True)
        node_levels.append(level := group_leaves("" if source is None else levels[source].name, codes, nodes))
        first_leaves, link = level.leaves[level.starts[:-1]], AreaLinks(None, nodes[:1], np.ones(1, bool))
        if depth:
            link = AreaLinks(depth - 1, depths[depth - 1][1][first_leaves], np.ones(len(node_levels[-2]), bool))
        source_nodes = nodes[:0] if source is None else np.argsort(leaf_areas[source][first_leaves])
        tree_levels.append(TreeLevel(link, source, source_nodes))
    leaf_nodes = [nodes for _, nodes in depths]
    off_spine_nodes = {
        index: OffSpineNodes(links[index].equals_parent, *_assign_nodes(areas, leaf_nodes))
        for index, areas in enumerate(off_spine, spine_count)
    }
    return AreaTree(tree_levels, off_spine_nodes), node_levels


def _assign_nodes(leaf_areas: Ints, leaf_nodes: Sequence[Ints]) -> tuple[list[Ints], list[Ints]]:
    """Return the parts and pluralities of the areas in `leaf_areas`. `leaf_nodes` has each leaf's node by depth."""
    remaining, label_count, parts, pluralities = leaf_areas.copy(), int(leaf_areas.max()) + 2, [], []
    for nodes in leaf_nodes:
        pairs, sizes = np.unique(nodes * label_count + remaining + 1, return_counts=True)
        pair_nodes, labels = np.divmod(pairs, label_count)
        largest = np.lexsort((-sizes, pair_nodes))[np.diff(pair_nodes, prepend=-1) > 0]
        pluralities.append(labels[largest] - 1)
        parts.append(find_common_labels(nodes, remaining))
        remaining[parts[-1][nodes] >= 0] = -1
    return parts, pluralities
