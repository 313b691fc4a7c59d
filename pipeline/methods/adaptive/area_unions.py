"""Finds the published areas that are unions of others, where an off-spine area is on either side."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
lazy from scipy import sparse
lazy from scipy.sparse import csgraph

from geography import Level
from geography.arrays import Bools, Ints, combine_labels
from pipeline.estimation.adaptive.problem import AreaLinks, DetailCounts, sum_rows


class AreaUnions(NamedTuple):
    """Some of the `area_count` areas of the level `level_index`, each partitioned into areas of other levels.

    The index -1 stands for unpublished areas.

    Attributes:
        members: By the index of another level, the partitioned area that each of its areas is a member of, or -1.
    """

    level_index: int
    area_count: int
    members: Mapping[int, Ints]

    def sum_members(self, levels: Sequence[DetailCounts]) -> DetailCounts:
        """Return the sums, with margins of 0, in the rows whose members all have counts in `levels`."""
        area_count, all_rows, terms = self.area_count, [], []
        for index, owners in self.members.items():
            groups, areas = np.divmod(levels[index].rows, len(owners))
            is_member = owners[areas] >= 0
            all_rows.append((groups * area_count + owners[areas])[is_member])
            terms.append(levels[index].counts[is_member])
        rows, positions, term_counts = np.unique(np.concatenate(all_rows), False, True, True)
        sums = sum_rows(np.concatenate(terms), positions, len(rows))
        member_counts = np.bincount(np.concatenate(list(self.members.values())) + 1)[rows % area_count + 1]
        return DetailCounts(rows, sums, np.zeros_like(sums)).select_rows(term_counts == member_counts)

    def is_implied(self, links: Sequence[AreaLinks], spine_count: int) -> bool:
        """Whether the sums along `links` imply these: each off-spine area covers its parent with its fellow members."""
        for index, owners in self.members.items():
            if index >= spine_count:
                link = links[index]
                first_siblings = np.searchsorted(link.parents, link.parents)
                if (owners != owners[first_siblings]).any() or not link.is_covered[link.parents[owners >= 0]].all():
                    return False
        if self.level_index < spine_count:
            return True
        owners = np.concatenate(list(self.members.values()))
        return bool(links[self.level_index].equals_parent[owners[owners >= 0]].all())


class AreaSums(NamedTuple):
    """The `unions` that are published areas, and `pairs` of partitions of the same unpublished areas."""

    unions: Sequence[AreaUnions] = ()
    pairs: Sequence[tuple[AreaUnions, AreaUnions]] = ()

    def list_partitions(self) -> list[AreaUnions]:
        """Return `unions` and both sides of `pairs`."""
        return [*self.unions, *(side for pair in self.pairs for side in pair)]


def find_area_sums(levels: Sequence[Level], spine_count: int) -> AreaSums:
    """Return partitions of the areas of `levels`, the first `spine_count` of which are on the spine.

    An area is filled with those of one off-spine level, and then with the coarsest spine areas and the other off-spine
    areas, in both orders. An off-spine area is also filled from the spine first.
    """
    if len(levels) == spine_count:
        return AreaSums()
    leaf_areas = [level.map_leaves_to_areas() for level in levels]
    first_leaves = np.unique(combine_labels(leaf_areas[spine_count - 1 :]), return_index=True)[1]
    atom_areas = [areas[first_leaves] for areas in leaf_areas]
    unions = []
    for target in range(len(levels)):
        for order in _iterate_orders(target, len(levels), spine_count):
            members = _partition_areas(atom_areas, target, order, requires_first=order[0] >= spine_count)
            if members:
                unions.append(AreaUnions(target, len(levels[target]), members))
    level_pairs = (pair for pair in combinations(range(len(levels)), 2) if pair[1] >= spine_count)
    return AreaSums(unions, list(filter(None, (_pair_partitions(atom_areas, *pair) for pair in level_pairs))))


def find_common_labels(areas: Ints, labels: Ints) -> Ints:
    """Return for each of `areas` the label that all of its items have, or -1. An item in the area -1 is ignored."""
    common = np.full(areas.max() + 2, -1)
    common[areas] = labels
    common[areas[common[areas] != labels]] = -1
    return common[:-1]


def _pair_partitions(atom_areas: Sequence[Ints], first: int, second: int) -> tuple[AreaUnions, AreaUnions] | None:
    """Return the smallest regions that consist of several areas of each of two levels, or None if there are none."""
    offset = int(atom_areas[first].max()) + 1
    outside = offset + int(atom_areas[second].max()) + 1  # the vertex of the atoms that are in no area
    edges = [np.where(atom_areas[i] < 0, outside, atom_areas[i] + start) for i, start in ((first, 0), (second, offset))]
    graph = sparse.csr_array((np.ones(len(edges[0])), tuple(edges)), shape=(outside + 1, outside + 1))
    count, labels = csgraph.connected_components(graph, directed=False)
    sides = labels[:offset].astype(np.int64), labels[offset:outside].astype(np.int64)
    is_region = np.minimum(*(np.bincount(side, minlength=count) for side in sides)) > 1
    is_region[labels[outside]] = False
    if not is_region.any():
        return None
    first_owners, second_owners = (np.where(is_region[side], side, -1) for side in sides)
    return AreaUnions(-1, count, {first: first_owners}), AreaUnions(-1, count, {second: second_owners})


def _iterate_orders(target: int, level_count: int, spine_count: int) -> Iterator[list[int]]:
    spine = [index for index in range(spine_count) if index != target]
    off_spine = [index for index in range(spine_count, level_count) if index != target]
    if target >= spine_count:
        yield spine + off_spine
    for first in off_spine:
        others = [index for index in off_spine if index != first]
        yield [first, *spine, *others]
        if others and spine:
            yield [first, *others, *spine]


def _partition_areas(
    atom_areas: Sequence[Ints], target: int, order: Sequence[int], *, requires_first: bool
) -> dict[int, Ints]:
    """Return `AreaUnions.members` of the areas of `target` that the levels in `order` fill greedily.

    With `requires_first`, an area without a member in the first level is omitted.
    """
    unfilled, members = atom_areas[target].copy(), {}
    for index in order:
        members[index] = find_common_labels(atom_areas[index], unfilled)
        unfilled[np.append(members[index], -1)[atom_areas[index]] >= 0] = -1
    is_union: Bools = np.full(atom_areas[target].max() + 2, not requires_first)
    is_union[members[order[0]]] = True
    is_union[unfilled] = is_union[-1] = False
    members = {index: np.where(is_union[owners], owners, -1) for index, owners in members.items()}
    return {index: owners for index, owners in members.items() if (owners >= 0).any()}
