"""Selects swap partners: first for the at-risk households, then for others until `rate` is reached."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import product
from typing import NamedTuple

import numpy as np

from geography import Hierarchy
from geography.arrays import Floats, Ints, combine_labels, compact_labels, compile_kernel, compute_offsets
from pipeline.methods.swap.households import Households
from pipeline.methods.swap.risk import HouseholdRisk, assess_risk
from pipeline.methods.swap.search import AT_RISK_STAGES, GREEDY_STAGES, Constraints, SearchPass, Stage, index_members
from pipeline.methods.swap.settings import SwapSettings
from pipeline.model import Design
from pipeline.privacy.keys import Key, Stream

type Profile = Callable[[int], Ints]  # the class of each household, for partners that share an area at this depth


class SwapOutcome(NamedTuple):
    """The selected pairs, with arrays in the order of `Households`."""

    partner: Ints  # of each household, or -1
    level_masks: Ints  # as in `HouseholdRisk`
    is_capped: bool  # whether the at-risk households used all the pairs that `cap` allows


class Matching:
    """Disjoint pairs of households. `order` lists the households by priority; `partner` is -1 for an unmatched one.

    All arrays here are in order of priority, in which both recipients and donors are taken.
    """

    def __init__(self, hierarchy: Hierarchy, households: Households, risk: HouseholdRisk, order: Ints) -> None:
        self._spine, levels = hierarchy.spine, hierarchy.levels
        bases, heads = list(dict.fromkeys(level.base for level in levels)), households.heads[order]
        area_of_leaf = np.zeros((len(levels), max(level.leaf_count for level in levels)), np.int32)
        for row, level in zip(area_of_leaf, levels, strict=True):
            row[: level.leaf_count] = level.map_leaves_to_areas()
        member_starts, members = index_members(households.index_of_record, risk.risk_classes, risk.is_rare, order)
        self.constraints = Constraints(
            level_masks=risk.level_masks[order],
            leaves=np.array([households.records.get_leaves(base)[heads] for base in bases], np.int32),
            geography_of_level=np.array([bases.index(level.base) for level in levels]),
            area_of_leaf=area_of_leaf,
            member_starts=member_starts,
            members=members,
        )
        self.partner = np.full(len(order), -1, np.int32)
        self.pair_count = 0
        self._pools = np.empty(len(order), np.int64)

    def filter_unmatched(self, households: Ints) -> Ints:
        """Return those of `households` that have no partner, in the same order."""
        return households[self.partner[households] < 0]

    def match_recipients(
        self, recipients: Ints, depth: int, max_pairs: int, profiles: Sequence[Profile], stages: Sequence[Stage]
    ) -> None:
        """Match `recipients` in order, within enclosing areas above `depth`, until there are `max_pairs` in all."""
        batch_size = 0
        while len(recipients := self.filter_unmatched(recipients)) and self.pair_count < max_pairs:
            # The batch size follows the remaining pairs, or an easy match could displace a riskier household.
            batch_size = max(max_pairs - self.pair_count, 2 * batch_size if batch_size < 1024 else batch_size)
            is_preferred = self.constraints.level_masks != 0
            is_preferred[recipients] = True
            batch, recipients = recipients[:batch_size], recipients[batch_size:]
            for (search, allow_same_class), profile, shared_depth in product(stages, profiles, range(depth)[::-1]):
                if not len(batch := self.filter_unmatched(batch)) or self.pair_count >= max_pairs:
                    break
                pools, pool_count = self._compute_pools(profile, shared_depth)
                search_pass = SearchPass(
                    recipients=batch,
                    pools=pools,
                    pool_count=pool_count,
                    is_preferred=is_preferred,
                    excluded_mask=(2 << shared_depth) - 1,
                    extra_mask=1 << (len(self._spine) - 1),
                    allow_same_class=allow_same_class,
                    max_new_pairs=max_pairs - self.pair_count,
                )
                self.pair_count += search(self.constraints, search_pass, self.partner)

    def _compute_pools(self, profile: Profile, shared_depth: int) -> tuple[Ints, int]:
        leaves, area_of_leaf = self.constraints.leaves[0], self.constraints.area_of_leaf[shared_depth]
        area_count = len(self._spine[shared_depth])
        return compact_labels(_fill_pools(profile(shared_depth), leaves, area_of_leaf, area_count, self._pools))


@compile_kernel
def _fill_pools(classes: Ints, leaves: Ints, area_of_leaf: Ints, area_count: int, pools: Ints) -> Ints:
    for household, leaf in enumerate(leaves):
        pools[household] = classes[household] * area_count + area_of_leaf[leaf]
    return pools


def choose_partners(settings: SwapSettings, design: Design, households: Households, key: Key) -> SwapOutcome:
    """Match the households. The result does not depend on the tables, or on attributes that `settings` omits."""
    spine, household_count = design.hierarchy.spine, len(households)
    risk = assess_risk(settings, design.hierarchy.levels, households)
    risk_depths = _compute_depths(risk.level_masks, len(spine))
    words = Stream(key.derive_subkey("priority")).read_words(household_count)
    order = _order_by_priority(risk_depths, risk.max_risks, words, len(spine), settings.cap)
    matching = Matching(design.hierarchy, households, risk, order)
    leaves, level_masks = matching.constraints.leaves[0], matching.constraints.level_masks
    get_classes = create_classifier(settings, design, households, order)
    profiles = [partial(get_classes, tuple(profile), bool(settings.same_size)) for profile in settings.similar]

    starts = compute_offsets(np.bincount(risk_depths, minlength=len(spine)))
    max_pairs = int(household_count * settings.rate / 2) if settings.cap else household_count
    profile_lists = [profiles]
    if settings.same_size == "preferred":
        profile_lists.append(profiles + [partial(get_classes, tuple(profile), False) for profile in settings.similar])
    for depth, profile_list in product(range(1, len(spine)), profile_lists):
        recipients = np.arange(starts[depth], starts[depth + 1], dtype=np.int32)
        matching.match_recipients(recipients, depth, max_pairs, profile_list, AT_RISK_STAGES)
    is_capped = settings.cap and matching.pair_count >= max_pairs

    # A household that cannot leave all its areas of risk still leaves the coarsest area of the spine that it can.
    for depth in range(1, len(spine)):
        recipients = matching.filter_unmatched(np.arange(starts[depth + 1], dtype=np.int32))
        level_masks[recipients] = 1 << depth
        matching.match_recipients(recipients, depth, max_pairs, profiles, GREEDY_STAGES)

    # Each finest area gets its share of the rate, so that no area is known to be unperturbed.
    shares = np.cumsum(np.bincount(leaves, minlength=len(spine[-1]))) * float(settings.rate)
    offset = Stream(key.derive_subkey("quota")).read_words(1)[0] / 2**32
    quotas = np.diff(np.floor(shares + offset), prepend=0).astype(np.int64)
    recipients = _select_quota_recipients(leaves, matching.partner, quotas)
    target_pairs = max_pairs if settings.cap else matching.pair_count + (len(recipients) + 1) // 2
    matching.match_recipients(recipients, len(spine) - 1, target_pairs, profiles, GREEDY_STAGES[:1])
    if matching.pair_count < target_pairs:
        recipients = np.arange(household_count, dtype=np.int32)
        matching.match_recipients(recipients, len(spine) - 1, target_pairs, profiles, GREEDY_STAGES[:1])

    partner, moved = np.full(household_count, -1, np.int32), np.flatnonzero(matching.partner >= 0)
    partner[order[moved]] = order[matching.partner[moved]]
    return SwapOutcome(partner, risk.level_masks, is_capped)


@compile_kernel
def _compute_depths(level_masks: Ints, spine_length: int) -> Ints:
    """Return the coarsest depth in each mask: the finest for only off-spine levels, and `spine_length` if empty."""
    depths = np.full(len(level_masks), spine_length, np.int8)
    for household, mask in enumerate(level_masks):
        if mask:
            depth = 1
            while depth < spine_length - 1 and not mask >> depth & 1:
                depth += 1
            depths[household] = depth
    return depths


def _order_by_priority(risk_depths: Ints, risk: Floats, words: Ints, spine_length: int, riskiest_first: bool) -> Ints:
    """Order the households by `risk_depths`, then by sampling without replacement in proportion to `risk`.

    `words` has one random 32-bit word per household. With `riskiest_first`, at-risk households of one depth are in
    descending order of risk, and ties are broken at random.
    """
    uniform = (words.astype(np.float32) + np.float32(0.5)) / np.float32(2**32 + 2**10)
    if riskiest_first:
        uniform = np.where(risk_depths < spine_length, np.float32(0.5), uniform)
    arrival_times = -np.log(uniform) / np.maximum(risk, np.float32(1e-12))
    # Positive floats sort like their bits, and one sort of packed words is much faster than an indirect sort.
    keys = risk_depths.astype(np.uint64) << 58 | (arrival_times.view(np.uint32) >> 4).astype(np.uint64) << 31
    shuffle = np.argsort(words).astype(np.int32) if riskiest_first else None
    keys = keys if shuffle is None else keys[shuffle]
    keys |= np.arange(len(words), dtype=np.uint64)
    keys.sort()
    ranks = (keys & (2**31 - 1)).astype(np.int32)
    return ranks if shuffle is None else shuffle[ranks]


def create_classifier(
    settings: SwapSettings, design: Design, households: Households, order: Ints
) -> Callable[[tuple[str, ...], bool, int], Ints]:
    """Return a function from (profile, same_size, shared_depth) to the class of each household in `order`.

    Households of one class match in the columns of the profile, and in the counts of each invariant that a swap
    within an area at `shared_depth` could change.
    """
    common_labels = [np.zeros(len(households), np.int8)]
    if settings.adults:
        common_labels.append(households.label_by_query(design.schema.parse_query("total", settings.adults)))
    common_labels += [households.label_by_query(bound.query) for bound in design.bounds]

    @cache
    def compute_classes(profile: tuple[str, ...], same_size: bool, invariant_indices: tuple[int, ...]) -> Ints:
        columns = [*common_labels, *map(households.label_by_column, profile)]
        columns += [households.label_by_query(design.exact_invariants[index].query) for index in invariant_indices]
        if same_size:
            columns.append(households.sizes)
        return compact_labels(combine_labels(columns))[0].astype(np.int32)[order]

    def get_classes(profile: tuple[str, ...], same_size: bool, shared_depth: int) -> Ints:
        return compute_classes(profile, same_size, list_matched_invariants(design, shared_depth))

    return get_classes


def list_matched_invariants(design: Design, shared_depth: int) -> tuple[int, ...]:
    """Return the indices of the exact invariants that a swap within an area at `shared_depth` could change."""
    shared_levels = design.hierarchy.spine[: shared_depth + 1]
    return tuple(index for index, exact in enumerate(design.exact_invariants) if exact.level not in shared_levels)


@compile_kernel
def _select_quota_recipients(leaves: Ints, partner: Ints, quotas: Ints) -> Ints:
    """Return the first unmatched households of each leaf, up to the remainder of its quota. Modifies `quotas`."""
    for household, leaf in enumerate(leaves):
        quotas[leaf] -= partner[household] >= 0
    selected, size = np.empty(len(leaves), np.int32), 0
    for household, leaf in enumerate(leaves):
        if quotas[leaf] > 0 and partner[household] < 0:
            quotas[leaf] -= 1
            selected[size] = household
            size += 1
    return selected[:size]
