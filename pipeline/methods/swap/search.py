"""Compiled searches for swap partners. Households are indexed in order of priority.

A pool is a set of households that match in a profile and share an enclosing area. Partners come from one pool.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from geography.arrays import Bools, Ints, compile_kernel

_MAX_GREEDY_COMPARISONS = 256  # for one recipient and queue

type _Groups = tuple[Ints, Ints]  # the offset of each group, and the households sorted by group


class Constraints(NamedTuple):
    """What decides whether two households of one pool can be partners."""

    level_masks: Ints  # [household] bit `i` is set if it must leave its area of level `i`
    leaves: Ints  # [geography, household] geography 0 is the spine
    geography_of_level: Ints  # [level]
    area_of_leaf: Ints  # [level, leaf]
    member_starts: Ints  # [household + 1] offsets into `members`
    members: Ints  # [record] twice the risk class, plus 1 if that class is rare in one of the record's areas


@compile_kernel
def index_members(households: Ints, risk_classes: Ints, is_rare: Bools, order: Ints) -> tuple[Ints, Ints]:
    """Return `Constraints.member_starts` and `.members`. `order` lists the values of `households` by priority."""
    offsets, starts = np.zeros(len(order), np.int32), np.zeros(len(order) + 1, np.int32)
    for household in households:
        offsets[household] += 1
    for index, household in enumerate(order):
        starts[index + 1] = starts[index] + offsets[household]
        offsets[household] = starts[index]
    members = np.empty(len(households), np.uint32)
    for record, household in enumerate(households):
        members[offsets[household]] = 2 * risk_classes[record] + is_rare[record]
        offsets[household] += 1
    return starts, members


@compile_kernel
def can_swap(constraints: Constraints, first: int, second: int, extra_mask: int, allow_same_class: bool) -> bool:
    """Return whether a swap takes both households out of their areas at the levels of their masks and of `extra_mask`.

    Unless `allow_same_class`, neither may have a member in a risk class that is rare for the other.
    """
    mask, level = constraints.level_masks[first] | constraints.level_masks[second], 0
    needs_class_check = mask != 0 and not allow_same_class
    mask |= extra_mask
    while mask:
        if mask & 1:
            geography = constraints.geography_of_level[level]
            first_area = constraints.area_of_leaf[level, constraints.leaves[geography, first]]
            if first_area == constraints.area_of_leaf[level, constraints.leaves[geography, second]]:
                return False
        mask >>= 1
        level += 1
    if needs_class_check:
        starts, members = constraints.member_starts, constraints.members
        for first_index in range(starts[first], starts[first + 1]):
            for second_index in range(starts[second], starts[second + 1]):
                left, right = members[first_index], members[second_index]
                if left >> 1 == right >> 1 and (left | right) & 1:
                    return False
    return True


@compile_kernel
def _sort_by_group(households: Ints, groups: Ints, group_count: int) -> _Groups:
    """Stable counting sort of `households` by their `groups`. Returns the offsets and the sorted households."""
    starts = np.zeros(group_count + 1, np.int64)
    for group in groups:
        starts[group + 1] += 1
    for group in range(group_count):
        starts[group + 1] += starts[group]
    result, ends = np.empty(len(households), np.int32), starts.copy()
    for index, group in enumerate(groups):
        result[ends[group]] = households[index]
        ends[group] += 1
    return starts, result


class SearchPass(NamedTuple):
    """The inputs of one search over one partition into pools."""

    recipients: Ints  # unmatched households that need a partner
    pools: Ints  # [household]
    pool_count: int
    is_preferred: Bools  # [household] whether it needs a partner too, so that one swap serves both
    excluded_mask: int  # the levels whose areas cannot be left within a pool
    extra_mask: int  # the levels at which a greedy match changes the area, even without risk
    allow_same_class: bool
    max_new_pairs: int


@compile_kernel
def match_greedily(constraints: Constraints, search: SearchPass, partner: Ints) -> int:
    """Give each recipient the first compatible unmatched donor of its pool. Updates `partner`; returns the new pairs.

    Each pool has two ring buffers: preferred donors, then the others. An incompatible donor goes to the back, so that
    a run of them does not block later recipients.
    """
    pools, level_masks, is_preferred = search.pools, constraints.level_masks, search.is_preferred
    has_recipient = np.zeros(search.pool_count, np.bool_)
    for recipient in search.recipients:
        has_recipient[pools[recipient]] = True
    donors, queues, size = np.empty(len(pools), np.int32), np.empty(len(pools), np.int64), 0
    for household, pool in enumerate(pools):
        donors[size], queues[size] = household, 2 * pool + 1 - is_preferred[household]
        size += has_recipient[pool] & (partner[household] < 0) & (level_masks[household] & search.excluded_mask == 0)
    starts, donors = _sort_by_group(donors[:size], queues[:size], 2 * search.pool_count)
    heads, lengths, pair_count = starts[:-1].copy(), starts[1:] - starts[:-1], 0
    for recipient in search.recipients:
        if pair_count == search.max_new_pairs:
            break
        for queue in range(2 * pools[recipient], 2 * pools[recipient] + 2):
            start, end = starts[queue], starts[queue + 1]
            remaining, comparison_count = lengths[queue], 0
            while partner[recipient] < 0 and remaining and comparison_count < _MAX_GREEDY_COMPARISONS:
                donor, tail = donors[heads[queue]], heads[queue] + lengths[queue]
                heads[queue] = heads[queue] + 1 if heads[queue] + 1 < end else start
                remaining -= 1
                if partner[donor] >= 0:
                    lengths[queue] -= 1
                elif can_swap(constraints, recipient, donor, search.extra_mask, search.allow_same_class):
                    partner[recipient], partner[donor] = donor, recipient
                    lengths[queue] -= 1
                    pair_count += 1
                else:
                    donors[tail if tail < end else tail - (end - start)] = donor
                    comparison_count += 1
    return pair_count


class _AlternatingTree(NamedTuple):
    """Work arrays of Edmonds' blossom algorithm, each indexed by household."""

    predecessor: Ints  # the previous household on a path that reaches it by an unmatched edge, or -1
    base: Ints  # of its contracted odd cycle; itself outside one
    is_outer: Bools  # whether a path from the root reaches it by a matched edge
    is_marked: Bools  # temporary, within one contraction
    households: Ints  # those in the tree, in order of insertion
    queue: Ints  # the outer ones, in order of insertion


@compile_kernel
def match_by_augmenting(constraints: Constraints, search: SearchPass, partner: Ints) -> int:
    """Match at-risk recipients along alternating paths. Updates `partner`, and returns the number of new pairs.

    A recipient may take a matched donor if that donor's partner is not at risk, or finds another donor in turn. So
    no at-risk household becomes unmatched. The search is exact until it reaches its limit on comparisons.
    """
    household_count = len(partner)
    pool_index = _sort_by_group(np.arange(household_count).astype(np.int32), search.pools, search.pool_count)
    tree = _AlternatingTree(
        predecessor=np.full(household_count, -1, np.int32),
        base=np.arange(household_count).astype(np.int32),
        is_outer=np.zeros(household_count, np.bool_),
        is_marked=np.zeros(household_count, np.bool_),
        households=np.empty(household_count, np.int32),
        queue=np.empty(household_count, np.int32),
    )
    pair_count = 0
    for recipient in search.recipients:
        if pair_count == search.max_new_pairs:
            break
        if partner[recipient] >= 0:
            continue
        donor, tree_size = _find_path(constraints, search, partner, tree, pool_index, recipient)
        if donor >= 0 and partner[donor] >= 0:
            partner[partner[donor]] = -1
        elif donor >= 0:
            pair_count += 1
        while donor >= 0:
            household = tree.predecessor[donor]
            previous_donor = partner[household]
            partner[household], partner[donor] = donor, household
            donor = previous_donor
        for household in tree.households[:tree_size]:
            tree.predecessor[household], tree.base[household], tree.is_outer[household] = -1, household, False
    return pair_count


@compile_kernel
def _find_path(
    constraints: Constraints, search: SearchPass, partner: Ints, tree: _AlternatingTree, pool_index: _Groups, root: int
) -> tuple[int, int]:
    """Grow `tree` to a donor that is unmatched or whose partner is not at risk. Returns it or -1, and the tree size."""
    starts, donors = pool_index
    remaining_comparisons = max(_MAX_GREEDY_COMPARISONS, (2**22 + 4 * len(partner)) // len(search.recipients))
    predecessor, base, is_outer, is_marked, households, queue = tree
    households[0], queue[0], is_outer[root] = root, root, True
    head, tail, size = 0, 1, 1
    while head < tail:
        household = queue[head]
        head += 1
        if constraints.level_masks[household] == 0:
            return partner[household], size
        pool = search.pools[household]
        # Lowest priority first: those donors are the most likely to be unmatched.
        for index in range(starts[pool + 1] - 1, starts[pool] - 1, -1):
            donor = donors[index]
            remaining_comparisons -= 1
            if remaining_comparisons < 0:
                return -1, size
            if base[donor] == base[household] or (predecessor[donor] >= 0 and not is_outer[donor]):
                continue
            if not can_swap(constraints, household, donor, 0, search.allow_same_class):
                continue
            if is_outer[donor]:
                cycle_base = _mark_cycle(tree, partner, household, donor, size)
                for member in households[:size]:
                    if is_marked[base[member]]:
                        base[member] = cycle_base
                        if not is_outer[member]:
                            queue[tail], is_outer[member] = member, True
                            tail += 1
                remaining_comparisons -= size
                continue
            predecessor[donor], households[size], displaced = household, donor, partner[donor]
            size += 1
            if displaced < 0 or constraints.level_masks[displaced] == 0:
                return donor, size
            households[size], queue[tail], is_outer[displaced] = displaced, displaced, True
            size += 1
            tail += 1
    return -1, size


@compile_kernel
def _mark_cycle(tree: _AlternatingTree, partner: Ints, first: int, second: int, size: int) -> int:
    """Mark the bases on the odd cycle that the edge (`first`, `second`) closes, and return the cycle's base."""
    predecessor, base, _, is_marked, households, _ = tree
    is_marked[households[:size]] = False
    ancestor = base[first]
    is_marked[ancestor] = True
    while partner[ancestor] >= 0:
        ancestor = base[predecessor[partner[ancestor]]]
        is_marked[ancestor] = True
    cycle_base: int = base[second]
    while not is_marked[cycle_base]:
        cycle_base = base[predecessor[partner[cycle_base]]]
    is_marked[households[:size]] = False
    ends = np.array([first, second], np.int32)
    for side in range(2):
        household, previous = ends[side], ends[1 - side]
        while base[household] != cycle_base:
            is_marked[base[household]] = is_marked[base[partner[household]]] = True
            predecessor[household], previous = previous, partner[household]
            household = predecessor[previous]
    return cycle_base


type Stage = tuple[Callable[[Constraints, SearchPass, Ints], int], bool]  # a search, and its `allow_same_class`

# A donor in the recipient's rare class leaves the rare count unchanged, so it is the last resort.
AT_RISK_STAGES = [(search, allow) for allow in (False, True) for search in (match_greedily, match_by_augmenting)]
GREEDY_STAGES = [(match_greedily, False), (match_greedily, True)]
