"""The counts that a swap leaves true in every area, because partners match on them.

Matching on one column can preserve others, such as bands of it or attributes derived from it, so the records decide. A
*contrast* gives each household a hash, such that those of one class sum to 0. The hashes of the units in a group of
categories then sum to 0 only if all households of a class have equally many of them, barring a collision.
"""

from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from geography.arrays import Ints, mix_bits, refine_partition, renumber_labels
from pipeline.methods.swap.households import Households, sum_by_group
from pipeline.methods.swap.selection import create_classifier, list_matched_invariants
from pipeline.methods.swap.settings import SwapSettings
from pipeline.model import HOUSEHOLDS, PERSONS
from pipeline.model.households import HouseholdSize
from pipeline.model.membership import MemberLimit, list_member_limits
from pipeline.steps.coverage import ExactCounts


def iterate_matched_counts(
    settings: SwapSettings, households: Households, partners: Ints, carried_columns: Sequence[str]
) -> Iterator[ExactCounts]:
    """Yield what each profile keeps true, unless it was not used. `partners` is -1 for a household that stayed.

    Partners fall back to a later profile only for lack of a donor, so a reader can rely on the counts of an earlier
    one even if a few pairs changed them.
    """
    design, records, moved = households.design, households.records, np.flatnonzero(partners >= 0)
    hierarchy, schema, indices = design.hierarchy, design.schema, np.arange(len(households))
    get_classes, hashes = create_classifier(settings, design, households, indices), mix_bits(indices).view(np.int64)
    filters = [bound.query for bound in design.bounds]
    filters += [schema.parse_query("total", settings.adults)] if settings.adults else []
    limits = list_member_limits(design)
    # Partners match on an invariant only if they cross its areas, so the coarser levels keep more.
    depths = {list_matched_invariants(design, depth): depth for depth in range(len(hierarchy.spine) - 1)}

    def sum_categories(weights: Ints) -> list[Ints]:
        """Return, by attribute, the sums of the households' `weights` over the units in each category."""
        of_persons = weights[households.index_of_record] * records.counts
        return [
            sum_by_group(categories[households.heads], weights, len(attribute.values))
            if attribute.is_of_household
            else sum_by_group(categories, of_persons, len(attribute.values))
            for attribute, categories in zip(schema.attributes, records.categories, strict=True)
        ]

    unit_counts = sum_categories(np.ones_like(indices))
    pair_sums = sum_categories((partners >= 0) * (hashes - hashes[partners]))
    for profile in settings.similar:
        for invariant_indices, depth in depths.items():
            classes = get_classes(tuple(profile), bool(settings.same_size), depth)
            if not (classes[moved] == classes[partners[moved]]).any():
                continue
            contrast = (
                hashes * np.bincount(classes)[classes] - sum_by_group(classes, hashes, classes.max() + 1)[classes]
            )
            invariants = [design.exact_invariants[index].query for index in invariant_indices]
            keeps_persons = bool(filters or invariants) or not contrast @ households.sizes
            groups = list(schema.find_common_refinement(invariants).groups)
            required = schema.find_common_refinement([*invariants, *filters]).groups
            for index, (attribute, sums) in enumerate(zip(schema.attributes, sum_categories(contrast), strict=True)):
                names = [attribute.name, *design.sections.attributes[attribute.name].groupings]
                groupings = (renumber_labels(schema.parse_query(name).groups[index]) for name in names)
                unchanged = (_merge_changed_groups(labels, sums, pair_sums[index]) for labels in groupings)
                matched, is_occupied = reduce(refine_partition, unchanged, required[index]), unit_counts[index] > 0
                if attribute.column.casefold() in carried_columns:
                    groups[index] = np.arange(len(matched))
                elif len(set(matched[is_occupied])) > len(set(groups[index][is_occupied])):
                    # Otherwise `matched` adds only empty categories, which would cost the invariants their exemption.
                    is_size = isinstance(design.households.derivations.get(attribute.name), HouseholdSize)
                    groups[index], keeps_persons = matched, keeps_persons or is_size or not attribute.is_of_household
            # One person who matches a condition on members proves one household of the categories that allow them.
            for limit in [limit for limit in limits if _is_limit_shown(limit, groups[limit.attribute])]:
                groups, keeps_persons = list(map(_split_by_filter, groups, limit.persons.groups, strict=True)), True
            finest = hierarchy.spine[depth + 1]
            levels = [level for level in hierarchy.levels if hierarchy.nest_level(finest, level) is not None]
            yield ExactCounts(
                groups=groups,
                levels=hierarchy.levels if finest is hierarchy.finest else levels,
                universes=(PERSONS, HOUSEHOLDS) if keeps_persons else (HOUSEHOLDS,),
                columns={name.casefold() for name in (*profile, *carried_columns)},
            )


def _is_limit_shown(limit: MemberLimit, groups: Ints) -> bool:
    """Whether some of the `groups` of the limit's attribute allows none of its persons."""
    return bool(np.setdiff1d(groups, groups[limit.upper > 0]).size)


def _split_by_filter(groups: Ints, filter_groups: Ints) -> Ints:
    return groups if filter_groups.min() >= 0 else refine_partition(groups, filter_groups)


def _merge_changed_groups(groups: Ints, class_sums: Ints, pair_sums: Ints) -> Ints:
    """Return `groups` with those merged whose counts a swap can change, given the sums of two contrasts by category.

    If the classes determine all groups, it does not matter that some pairs are of two classes.
    """
    if (is_changed := sum_by_group(groups, class_sums, len(groups)) != 0).any():
        is_changed |= sum_by_group(groups, pair_sums, len(groups)) != 0
    return np.where(is_changed[groups], -1, groups)
