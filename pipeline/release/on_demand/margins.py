"""The rule `min_margin`: no table breaks down a small count, or all the terms of a difference that equals it.

Each breakdown of a count repeats it with independent noise, so a reader with many tables has every large count almost
exactly. A small count is a difference of large ones in three ways: a total less its other categories, a group less a
group of another grouping, and a parent area less its other children. One term of each must keep its noise.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from geography import Hierarchy, Histogram, Level
from geography.arrays import Bools, Ints, refine_partition
from pipeline.errors import InputError
from pipeline.methods.cellkey.perturbation import Perturbation
from pipeline.model import HOUSEHOLDS, Design, Query, Table
from pipeline.model.queries import Axis
from pipeline.model.schema import Schema
from pipeline.model.subtotals import Subtotals
from pipeline.steps.household_definitions import mask_possible_query_cells

_MAX_LISTED_MARGINS = 10
_HOUSEHOLD_POPULATION, _OTHER = "household_population", "other"


class MarginViolations(NamedTuple):
    """The outcome of `min_margin` at one level.

    Attributes:
        has_small_margin: Whether each area has a margin below `min_margin`.
        is_complement: Whether each area is withheld so that a small margin of another is not derived from it.
        empty_margins: The first margins that can exist and are 0 in every area: likely undeclared structural zeros.
    """

    has_small_margin: Bools
    is_complement: Bools
    empty_margins: list[dict[str, str]]


class _Layer(NamedTuple):
    """Disjoint sets of categories: their `labels`, and in `groups` the index of each category's set, or -1."""

    labels: tuple[str, ...]
    groups: Ints


def check_margins(design: Design, perturbation: Perturbation, table: Table, min_margin: int) -> MarginViolations:
    """Return the areas of the one level of `table` that `min_margin` withholds, from their perturbed counts."""
    hierarchy, (level,) = design.hierarchy, table.levels
    # The root has no sibling, and for a second geography its counts would take a further pass over the records.
    levels = (*(item for item in hierarchy.spine[1:] if _is_ancestor(hierarchy, item, level)), level)
    totals = Table("total", design.schema.parse_query("total"), levels, universe=table.universe)
    has_small_margin, is_complement = np.zeros((2, len(level)), bool)
    empty_margins = []
    for margin_table, is_checked in _list_margin_tables(design, replace(table, levels=levels)) if min_margin else ():
        parent, complements = hierarchy.spine[0], Histogram.from_dense(np.zeros((1, margin_table.size), np.int64))
        counts_by_level = map(perturbation.iterate_record_counts, (margin_table, totals))
        for child, counts, populations in zip(levels, *counts_by_level, strict=True):
            is_large = is_checked[counts.cells] & (counts.counts >= min_margin)
            large_margins = counts.with_counts(is_large.astype(np.int64))
            sibling_groups, parent = hierarchy.find_containing_level(child, parent), child
            assert sibling_groups
            complements = _select_complements(large_margins, sibling_groups, populations.compute_totals(), complements)
        has_small_margin |= np.diff(large_margins.starts) < is_checked.sum()
        is_complement[complements.areas] = True
        empty_margins += _list_empty_margins(margin_table, is_checked, counts)
    return MarginViolations(has_small_margin, is_complement & ~has_small_margin, empty_margins)


def _is_ancestor(hierarchy: Hierarchy, candidate: Level, level: Level) -> bool:
    if level in hierarchy.spine:
        return hierarchy.spine.index(candidate) < hierarchy.spine.index(level)
    return hierarchy.find_containing_level(level, candidate) is not None


def _select_complements(
    large_margins: Histogram, sibling_groups: Level, populations: Ints, parent_complements: Histogram
) -> Histogram:
    """Return 1 for each margin that is large, and must not be broken down either.

    In each of `sibling_groups`, whose leaves are the areas, that is in the least populous area where it is large.
    One is selected if the margin is small in a sibling, or is among `parent_complements`, which are sums of their
    children. The choice depends on that margin alone, so every table that breaks it down withholds the same area.
    """
    areas, cells = large_margins.areas, large_margins.cells
    parents = sibling_groups.map_leaves_to_areas()[areas]
    large_counts = large_margins.aggregate_leaves(sibling_groups).look_up_counts(parents, cells)
    has_small_sibling = large_counts < np.diff(sibling_groups.starts)[parents]
    entries = np.flatnonzero(has_small_sibling | (parent_complements.look_up_counts(parents, cells) > 0))
    entries = entries[np.argsort(populations[areas[entries]], kind="stable")]
    _, first_indices = np.unique(parents[entries] * large_margins.width + cells[entries], return_index=True)
    return large_margins.with_counts(np.bincount(entries[first_indices], minlength=len(cells)))


def _list_margin_tables(design: Design, table: Table) -> list[tuple[Table, Bools]]:
    """Return tables with the counts that `table` breaks down or that follow from those, and a mask of them in each."""
    schema, tables = design.schema, [_create_margin_table(design, table)]
    members = schema.parse_query("total", members_only=True)
    filtered = members.filtered_attributes
    if table.is_join and filtered:
        # The persons outside the household population are all persons less those that `table` counts.
        axes = {axis.attribute: axis for axis in table.query.axes if not schema.has_household_name([axis.name])}
        query = table.query.keep_attributes({*axes, *filtered})
        household_axis_count = len(table.query.axes) - len(axes)
        for index in filtered:
            axes.setdefault(index, Axis(schema.attributes[index].name, index, (_HOUSEHOLD_POPULATION,)))
        persons = Table(table.name, Query(tuple(axes.values()), query.groups), table.levels)
        tables.append(_create_margin_table(design, persons, with_inner_cells=household_axis_count > 1))
    return tables


def _create_margin_table(design: Design, table: Table, *, with_inner_cells: bool = False) -> tuple[Table, Bools]:
    """Return `table` with the differences of groups as subtotals, and a mask of its margins that can exist."""
    schema, axes, groups = design.schema, list(table.query.axes), list(table.query.groups)
    population = schema.parse_query("total", members_only=table.is_join or table.universe == HOUSEHOLDS)
    subtotals, inner_positions, atom_slices = [], [], []
    for index, axis in enumerate(table.query.axes):
        own, is_counted = _Layer(axis.labels, groups[axis.attribute]), population.groups[axis.attribute] >= 0
        differences = list(_iterate_differences(schema, axis, own.groups, is_counted))
        layers = [own, *differences] if differences else []
        if layers:
            atoms = reduce(refine_partition, (layer.groups[is_counted] for layer in layers))
            groups[axis.attribute] = np.full(len(is_counted), -1)
            groups[axis.attribute][is_counted] = atoms
            axes[index] = replace(axis, labels=tuple(map(str, range(atoms.max() + 1))))
        end = atom_count = len(axes[index].labels)
        for layer in layers:
            positions = np.full(atom_count, -1)
            positions[atoms] = np.where(layer.groups < 0, -1, end + layer.groups)[is_counted]
            subtotals.append(Subtotals(index, axis.name, layer.labels, positions))
            end += len(layer.labels)
        inner_positions.append(slice(end))
        atom_slices.append(slice(atom_count if layers else 0))
    result = replace(table, query=Query(tuple(axes), tuple(groups)), margins=True, subtotals=tuple(subtotals))
    possible_cells = result.add_margins(Histogram.from_dense(mask_possible_query_cells(design, result.query)[None]))
    is_checked = (possible_cells.to_dense() > 0).reshape(result.shape)
    is_checked[tuple(inner_positions)] &= with_inner_cells
    for index, atom_slice in enumerate(atom_slices):
        np.moveaxis(is_checked, index, 0)[atom_slice] = False
    return result, is_checked.reshape(-1)


def _iterate_differences(schema: Schema, axis: Axis, groups: Ints, is_counted: Bools) -> Iterator[_Layer]:
    """Yield the undeclared sets of categories that follow from the `groups` of `axis` and one other grouping."""
    if (is_omitted := is_counted & (groups < 0)).any():
        yield _Layer((_OTHER,), np.where(is_omitted, 0, -1))
    for name in schema.names:
        if schema.resolve_attribute(name) is not schema.attributes[axis.attribute]:
            continue
        with suppress(InputError):  # a grouping can lie entirely outside the household population
            other = schema.parse_query(name)
            pairs = np.column_stack([groups, other.groups[axis.attribute]])
            if len(bridges := _find_bridges(np.unique(pairs[is_counted], axis=0))):
                left, right = (*axis.labels, _OTHER), (*other.axes[0].labels, _OTHER)
                is_member = (pairs[:, None] == bridges).all(axis=2) & is_counted[:, None]
                labels = tuple(f"{left[first]} and {name} = {right[second]}" for first, second in bridges)
                yield _Layer(labels, np.where(is_member.any(axis=1), is_member.argmax(axis=1), -1))


def _find_bridges(overlaps: Ints) -> Ints:
    """Return those of `overlaps` [overlap, group of each grouping] that are no whole group, but follow from groups."""
    is_whole = [np.bincount(column + 1)[column + 1] == 1 for column in overlaps.T]
    overlaps = overlaps[~np.any(is_whole, axis=0)]
    incidence = np.concatenate([np.equal.outer(np.unique(column), column) for column in overlaps.T]).astype(float)
    bridges: Ints = overlaps[np.isclose((np.linalg.pinv(incidence).T * incidence).sum(axis=0), 1)]
    return bridges


def _list_empty_margins(table: Table, is_checked: Bools, counts: Histogram) -> list[dict[str, str]]:
    is_empty = is_checked & (np.bincount(counts.cells, minlength=table.size) == 0)
    axes = list(zip(table.query.axes, table.labels, strict=True))
    return [
        {axis.name: labels[index] for (axis, labels), index in zip(axes, row, strict=True) if index < len(labels) - 1}
        for row in np.argwhere(is_empty.reshape(table.shape))[:_MAX_LISTED_MARGINS]
    ]
