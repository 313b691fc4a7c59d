"""Checks the confidential households against the declared rules on their members."""

from functools import cache

import numpy as np

from geography.arrays import Bools, Ints, compile_kernel
from pipeline.errors import InputError
from pipeline.model import Design
from pipeline.model.membership import list_member_limits
from pipeline.model.records import ATTRIBUTE, HOUSEHOLD, Records


def validate_members(design: Design, records: Records) -> None:
    """Raise `InputError`, with the location of each such household, for the first rule that some household breaks."""

    @cache
    def get_categories(name: str) -> Ints:
        heads = records.household_heads
        return np.where(
            records.mask_rows(design.households.members)[heads], records.arrays[ATTRIBUTE + name][heads], -1
        )

    for limit in list_member_limits(design):
        if not limit.is_declared:
            continue
        name, is_counted = design.schema.attributes[limit.attribute].name, records.mask_rows(limit.persons)
        actual = np.zeros(len(records.household_heads), np.int32)
        _count_members(is_counted, records.arrays[HOUSEHOLD], records.counts, actual)
        if (is_invalid := _mask_violations(actual, get_categories(name), limit.lower, limit.upper)).any():
            invalid = np.sort(records.household_heads[is_invalid])
            message = f"this household breaks the rule that {limit.name}. Correct its records, or the rule"
            column = None if name in design.households.derivations else ATTRIBUTE + name
            raise InputError(message) if records.rows is None else records.create_error(invalid, column, message)


@compile_kernel
def _count_members(is_counted: Bools, households: Ints, counts: Ints, sums: Ints) -> None:
    for row in range(len(households)):
        sums[np.uint32(households[row])] += counts[row] * is_counted[row]


@compile_kernel
def _mask_violations(actual: Ints, categories: Ints, lower: Ints, upper: Ints) -> Bools:
    """Return whether each count is outside the limits of its category, which is -1 for a person in no household."""
    is_invalid = np.empty(len(actual), np.bool_)
    for index, category in enumerate(categories):
        is_invalid[index] = (category >= 0) & ((actual[index] < lower[category]) | (actual[index] > upper[category]))
    return is_invalid
