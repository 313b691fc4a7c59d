"""Finds the levels at which each household is at risk: on the spine, off it and in second geographies."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from geography import Level
from geography.arrays import Bools, Floats, Ints, combine_labels, compact_labels, compile_kernel
from pipeline.methods.swap.households import RISK, Households
from pipeline.methods.swap.settings import SwapSettings

MAX_LEVEL_COUNT = 63  # a level mask is an int64


class HouseholdRisk(NamedTuple):
    """A level mask has bit `i` set for `hierarchy.levels[i]`. A risk class is one combination of `risk` values."""

    level_masks: Ints  # [household] the levels at which it must leave its area
    max_risks: Floats  # [household] over its members and all levels
    risk_classes: Ints  # [record]
    is_rare: Bools  # [record] whether its risk class is rare at some level; never with `risk_columns`


def assess_risk(settings: SwapSettings, levels: Sequence[Level], households: Households) -> HouseholdRisk:
    """Compute each household's risk at all `levels`, whichever of them the tables use.

    No household is at risk outside all areas of an off-spine level, or in an area that contains all records.
    """
    records = households.records
    labels = [households.get_person_labels(name) for name in settings.risk or ()] or [np.zeros(len(records), np.int8)]
    risk_classes, class_count = compact_labels(combine_labels(labels))
    result = HouseholdRisk(
        level_masks=np.zeros(len(households), np.int64),
        max_risks=np.zeros(len(households), np.float32),
        risk_classes=risk_classes,
        is_rare=np.zeros(len(records), bool),
    )
    for base in dict.fromkeys(level.base for level in levels):
        # Risk is computed once for each group of records that share it.
        if settings.risk is None:
            groups, group_leaves = np.arange(len(records)), records.get_leaves(base)
        else:
            groups, group_leaves, group_classes = _group_records(records.get_leaves(base), risk_classes, class_count)
        person_counts = np.bincount(groups, records.counts, len(group_leaves))
        occupied_leaves = np.flatnonzero(np.bincount(group_leaves, person_counts))
        masks, max_risks = np.zeros(len(group_leaves), np.int64), np.zeros(len(group_leaves), np.float32)
        for index, level in enumerate(levels):
            area_of_leaf = level.map_leaves_to_areas()
            if level.base != base or len(np.unique(area_of_leaf[occupied_leaves])) < 2:
                continue
            areas = area_of_leaf[group_leaves]
            if settings.risk is None:
                risks = records.arrays.get(RISK + level.name, 0.0)
            else:
                cells, _ = compact_labels((areas + 1) * class_count + group_classes)
                risks = (1 / np.maximum(np.bincount(cells, person_counts), 1))[cells]
            risks = np.where(areas >= 0, risks, 0)
            masks[risks > settings.threshold] |= 1 << index
            np.maximum(max_risks, risks, out=max_risks)
        _accumulate_risk(households.index_of_record, groups, masks, max_risks, result)
    if settings.risk is None:
        result.is_rare[:] = False
    return result


def _group_records(leaves: Ints, risk_classes: Ints, class_count: int) -> tuple[Ints, Ints, Ints]:
    """Return the group of each record, and the leaf and risk class of each group. Groups may be empty."""
    groups = leaves * np.int64(class_count) + risk_classes
    if (group_count := int(groups.max(initial=-1)) + 1) <= 2 * len(groups):
        return groups, *np.divmod(np.arange(group_count), class_count)
    keys, groups = np.unique(groups, return_inverse=True)
    return groups, *np.divmod(keys, class_count)


@compile_kernel
def _accumulate_risk(households: Ints, groups: Ints, masks: Ints, risks: Floats, result: HouseholdRisk) -> None:
    level_masks, max_risks, _, is_rare = result
    for record, household in enumerate(households):
        group = groups[record]
        level_masks[household] |= masks[group]
        max_risks[household] = max(max_risks[household], risks[group])
        is_rare[record] |= masks[group] != 0
