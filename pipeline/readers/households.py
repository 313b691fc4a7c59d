"""Reads the columns that only household members have, validates each household, and derives its attributes."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from geography.arrays import Bools, Ints
from pipeline.model import Design
from pipeline.model.households import AnyMember, Derivation, HouseholderCategory, HouseholdSize
from pipeline.model.records import ATTRIBUTE, HOUSEHOLD, Column, Records
from pipeline.tabular.source import RowBatch, collect_or_raise, filter_valid_rows

_IS_MEMBER, _PARSED = "\0is_member", "\0parsed:"


def mark_members(design: Design, columns: Mapping[str, Column], batch: RowBatch) -> RowBatch:
    """Return `batch` with the mask of `data.household_population`, and the categories that it was read from."""

    def add_columns(rows: RowBatch) -> RowBatch:
        is_member, parsed = np.ones(len(rows), bool), []
        for attribute, groups in zip(design.schema.attributes, design.households.members.groups, strict=True):
            if groups.min() < 0:
                key = ATTRIBUTE + attribute.name
                is_member &= (groups >= 0).take(categories := columns[key].read(rows, key))
                parsed.append(pl.Series(_PARSED + key, categories))
        return replace(rows, frame=rows.frame.hstack([pl.Series(_IS_MEMBER, is_member), *parsed]))

    return filter_valid_rows(batch, add_columns)[0]


def find_parsed_categories(batch: RowBatch, key: str) -> Ints | None:
    """Return the categories of the attribute `key`, if `mark_members` has read them."""
    categories = batch.frame.get_column(_PARSED + key, default=None)
    return None if categories is None else categories.to_numpy(writable=True)


def restrict_to_members(column: Column) -> Column:
    """Return `column` with a reader that skips persons in no household. They get category 0, and no id."""
    return replace(column, read=partial(_read_members, column.read))


def _read_members(read: Callable[[RowBatch, str], Ints | pl.Series], batch: RowBatch, key: str) -> Ints | pl.Series:
    is_member = batch.frame.get_column(_IS_MEMBER)
    other_names = set(batch.source.columns.values()) - {batch.source.columns[key]}
    # A frame's `filter` would wait for the threads that decode the input.
    columns = [column.filter(is_member) for column in batch.frame if column.name not in other_names]
    values = read(replace(batch, frame=pl.DataFrame(columns)), key)
    if isinstance(values, pl.Series):
        return values
    categories = np.zeros(len(batch), values.dtype)
    categories[is_member.to_numpy()] = values
    return categories


def select_members(batch: RowBatch, mask: Bools) -> Bools:
    """Return the entries of `mask`, which has one for each row of `batch`, for the rows that have a household id."""
    selected: Bools = mask[batch.frame.get_column(_IS_MEMBER).to_numpy()]
    return selected


def number_non_members(records: Records, is_member: Bools, ranks: Ints) -> Ints:
    """Return a household index for each of `records`, from the `ranks` of the ids of those that `is_member` marks.

    Any other record gets an index of its own, in the order of its hash, which does not depend on row order.
    """
    indices = np.empty(len(records), np.int32)
    indices[is_member] = ranks
    others = np.flatnonzero(~is_member)
    subset = Records({name: array[others] for name, array in records.arrays.items()})
    order = np.argsort(subset.hash_rows(list(subset.arrays.values())))
    indices[others[order]] = ranks.max(initial=-1) + 1 + np.arange(len(others))
    return indices


def add_placeholders(design: Design, records: Records) -> Records:
    """Return `records` with zeros for each derived attribute, and all attributes in the order of the schema."""
    if not design.households.derivations:
        return records
    arrays, keys = records.arrays, [ATTRIBUTE + attribute.name for attribute in design.schema.attributes]
    categories = {key: arrays[key] if key in arrays else np.zeros(len(records), np.int8) for key in keys}
    return Records({name: array for name, array in arrays.items() if name not in categories} | categories)


def complete_households(design: Design, records: Records) -> Records:
    """Return `records` with their derived attributes, after reporting a row error for each invalid household."""
    households = design.households
    for attribute in design.schema.attributes:
        if attribute.is_of_household and attribute.name not in households.derivations:
            key = ATTRIBUTE + attribute.name
            remedy = f'attributes.{attribute.name} has unit = "households", so all members must agree. Correct one'
            records.validate_constant_in_households(records.arrays[key], key, remedy)
    if not households.derivations and not households.householders:
        return records
    is_member = records.mask_rows(households.members)
    householder_rows = _find_householders(design, records, is_member)
    arrays, non_members = {}, records.arrays[HOUSEHOLD][~is_member]
    for name, derivation in households.derivations.items():
        dtype = np.int16 if len(design.schema.get_attribute(name).values) < 2**15 else np.int32
        categories = _derive_categories(design, records, derivation, householder_rows).astype(dtype)
        categories[non_members] = 0
        arrays[ATTRIBUTE + name] = array = np.empty(len(records), dtype)
        for rows in records.list_slices():
            array[rows] = categories.take(records.arrays[HOUSEHOLD][rows])
    return records.with_arrays(arrays)


def _find_householders(design: Design, records: Records, is_member: Bools) -> Ints:
    """Return the record index of each householder, and report households that have none or several."""
    if (query := design.households.householders) is None:
        return np.zeros(0, np.int64)
    assert records.rows is not None
    rows, heads = np.flatnonzero(records.mask_rows(query)), records.household_heads
    households = records.arrays[HOUSEHOLD][rows]
    counts, amounts = np.zeros(len(heads), np.int32), records.counts[rows]
    for span in records.list_slices():
        np.add.at(counts, households[span], amounts[span])
    key = ATTRIBUTE + design.schema.resolve_attribute(next(iter(design.sections.data.householder))).name
    if len(missing := np.sort(heads[(counts == 0) & is_member[heads]])):
        cause = "no member of this household matches data.householder"
        remedy = "Correct one member, or exclude persons in group quarters with data.household_population"
        collect_or_raise(records.create_error(missing, key, f"{cause}. {remedy}"))
    if counts.max(initial=0) > 1:
        is_repeated = counts[households] > 1
        candidates, ids = rows[is_repeated], households[is_repeated]
        is_extra = ~pl.Series(ids).is_first_distinct().to_numpy() | (records.counts[candidates] > 1)
        first = candidates[ids == ids[is_extra][0]][0]
        cause = f"is a second householder of the household of {records.rows.get_location(first)}"
        if records.counts[first] > 1:
            cause = "matches data.householder and has a count above 1, so its household has several householders"
        remedy = "Exactly one member must match data.householder. Correct the record or its household id"
        collect_or_raise(records.create_error(candidates[is_extra], key, f"{cause}. {remedy}"))
    return rows


def _derive_categories(design: Design, records: Records, derivation: Derivation, householder_rows: Ints) -> Ints:
    """Return the category index of each household."""
    households, categories = records.arrays[HOUSEHOLD], np.zeros(len(records.household_heads), np.int32)
    match derivation:
        case HouseholdSize(lower_bounds):
            for rows in records.list_slices():
                np.add.at(categories, households[rows], records.counts[rows])
            tabulated = np.arange(min(categories.max(initial=0), lower_bounds[-1]) + 1)
            category_of_size = np.searchsorted(lower_bounds, tabulated, "right") - 1  # faster than a search for each
            for rows in records.list_slices():
                categories[rows] = category_of_size.take(categories[rows], mode="clip")
        case AnyMember(matches):
            is_match = records.mask_rows(matches)
            for rows in records.list_slices():
                categories[households[rows][is_match[rows]]] = 1
        case HouseholderCategory(source):
            (axis,) = source.axes
            cells = source.groups[axis.attribute][records.categories[axis.attribute][householder_rows]]
            if len(invalid := householder_rows[cells < 0]):
                key = ATTRIBUTE + design.schema.attributes[axis.attribute].name
                message = f"the householder is in no group of {axis.name}. Correct the record, or extend the grouping"
                collect_or_raise(records.create_error(invalid, key, message))
            categories[households[householder_rows]] = np.maximum(cells, 0)
    return categories
