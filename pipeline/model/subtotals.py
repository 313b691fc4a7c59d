"""Subtotals: coarser groupings of a table's axes, which it publishes in the same dimensions as the categories."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from geography.arrays import Ints
from pipeline.errors import InputError
from pipeline.model.queries import Axis, Query
from pipeline.model.schema import Schema


class Subtotals(NamedTuple):
    """The groups of one `grouping` on the axis with index `axis`.

    Attributes:
        labels: The labels that it appends to the axis. A group that the axis already has is not repeated.
        positions: For each label of the query's axis, the index of its group on the table's axis, or -1.
    """

    axis: int
    grouping: str
    labels: tuple[str, ...]
    positions: Ints


def create_subtotals(schema: Schema, query: Query, selection: bool | Sequence[str]) -> tuple[Subtotals, ...]:
    """Return the subtotals of `query`, by axis and from the finest grouping to the coarsest.

    Args:
        schema: The attributes and their groupings.
        query: The table's query.
        selection: The names of groupings, or True for every grouping that is coarser than an axis.

    Raises:
        InputError: If a named grouping is not coarser than an axis, or two different groups have one label.
    """
    if not selection:
        return ()
    names = schema.names if selection is True else list(dict.fromkeys(selection))
    groupings = sorted((schema.parse_query(name) for name in names), key=lambda grouping: -grouping.size)
    result: list[Subtotals] = []
    for index, axis in enumerate(query.axes):
        coarser = [grouping for grouping in groupings if _is_coarser(grouping, schema.parse_query(axis.name))]
        result += _create_axis_subtotals(index, axis, query.groups[axis.attribute], coarser)
    if selection is True and not result:
        raise InputError(f"no grouping is coarser than an axis of {query.name!r}. Declare one, or use margins = true")
    used_names = {subtotals.grouping for subtotals in result}
    if selection is not True and (unused := [name for name in names if name not in used_names]):
        cause = f"the groups of {unused[0]} are not sums of the categories of an axis of {query.name!r}"
        raise InputError(f"{cause}. Put the finest breakdown in the query, and the coarser ones here")
    return tuple(result)


def _is_coarser(grouping: Query, finer: Query) -> bool:
    """Whether `grouping` is another breakdown of the attribute of `finer` that splits none of its groups."""
    (axis,), (finer_axis,) = grouping.axes, finer.axes
    if axis.attribute != finer_axis.attribute or axis.name == finer_axis.name:
        return False
    fine, coarse = finer.groups[axis.attribute], grouping.groups[axis.attribute]
    return len(set(zip(fine[fine >= 0], coarse[fine >= 0], strict=True))) == finer.size


def _create_axis_subtotals(index: int, axis: Axis, groups: Ints, groupings: Sequence[Query]) -> list[Subtotals]:
    """`groups` has each category's index on `axis`, or -1 if the table filters it out."""
    entries = {label: (position, [position]) for position, label in enumerate(axis.labels)}  # with their members
    result = []
    for grouping in groupings:
        group_of_label = np.full(len(axis.labels), -1)
        group_of_label[groups[groups >= 0]] = grouping.groups[axis.attribute][groups >= 0]
        positions, previous_count = np.full(len(axis.labels), -1), len(entries)
        for group, label in enumerate(grouping.axes[0].labels):
            if members := np.flatnonzero(group_of_label == group).tolist():
                positions[members], existing_members = entries.setdefault(label, (len(entries), members))
                if existing_members != members:
                    cause = f"{label!r} labels a group of {grouping.name} and another one on the axis {axis.name}"
                    raise InputError(f"{cause}. Rename one")
        result.append(Subtotals(index, grouping.name, tuple(entries)[previous_count:], positions))
    return result
