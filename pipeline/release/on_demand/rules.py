"""The rules for a table on demand.

A refusal depends only on public inputs and earlier requests. Withholding an area depends only on perturbed counts, so
it discloses no more than the withheld table would. Both see the unfiltered table, so that a filter cannot evade them.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from geography import Histogram, Level
from geography.arrays import Bools, Ints
from pipeline.errors import InputError
from pipeline.methods.cellkey.residual import compute_residuals, expand_view, list_noisy_views
from pipeline.methods.cellkey.settings import RequestRules
from pipeline.methods.cellkey.store import RecordStore
from pipeline.model import HOUSEHOLDS, Design, Query
from pipeline.model.queries import Axis
from pipeline.model.schema import Schema
from pipeline.model.table import Table
from pipeline.model.views import View
from pipeline.steps.coverage import list_attributes
from pipeline.steps.household_definitions import mask_possible_query_cells


class Breakdown(NamedTuple):
    """The counts of `query` at `level`, which have been published or requested."""

    query: Query
    level: Level


def _list_breakdowns(schema: Schema, views: Sequence[View]) -> list[Breakdown]:
    """Return the inner cells of `views` at each of their levels, summed over any attribute that `schema` lacks."""
    breakdowns = []
    for view in views:
        axes, groups = [], []
        for index, attribute in enumerate(schema.attributes):
            groups.append(view.layers[index][0] if index in view.layers else np.zeros(len(attribute.values), np.int64))
            if groups[-1].any():
                axes.append(Axis(attribute.name, index, tuple(map(str, range(groups[-1].max() + 1)))))
        breakdowns += [Breakdown(Query(tuple(axes), tuple(groups)), level) for level in view.levels]
    return breakdowns


def get_unfiltered_query(schema: Schema, query: str, where: Mapping[str, Sequence[str]]) -> str:
    """Return the text of the query that has an axis for each axis of `query` and for each condition of `where`."""
    names = {axis.attribute: axis.name for axis in schema.parse_query(query).axes}
    for name in where:
        condition = schema.parse_query(name)
        attribute = condition.axes[0].attribute
        current = schema.parse_query(names.setdefault(attribute, name))
        if not current.is_refinement_of(condition):
            names[attribute] = name if condition.is_refinement_of(current) else schema.attributes[attribute].name
    return " * ".join(names.values()) or "total"


def validate_request(rules: RequestRules, design: Design, unfiltered: Table, views: Sequence[View]) -> None:
    """Raise `InputError` if `rules` refuse the table `unfiltered`, after the published `views`."""
    request, attributes = Breakdown(unfiltered.query, unfiltered.levels[0]), list_attributes(design, unfiltered)
    if len(attributes) > rules.max_attributes:
        cause = (
            f"the query and its filter use {len(attributes)} attributes, and max_attributes is {rules.max_attributes}"
        )
        raise InputError(f"{cause}. Drop one")
    if request.query.size > rules.max_cells:
        cause = f"without its filter the table has {request.query.size:,} cells, and max_cells is {rules.max_cells:,}"
        raise InputError(f"{cause}. Use coarser groupings")
    levels = {level.name: level for level in design.hierarchy.levels}

    def determines_level(fine: Level, coarse: Level) -> bool:
        return design.hierarchy.nest_level(fine, coarse) is not None

    used_names = {*attributes, *(name for name, level in levels.items() if determines_level(request.level, level))}
    history = _list_breakdowns(design.schema, views if rules.forbidden_pairs else ())
    own_queries = [item.query for item in history if determines_level(item.level, request.level)]
    for pair in rules.forbidden_pairs:
        for name, other in (pair, pair[::-1]):
            if {name, other} <= used_names:
                raise InputError(f"forbidden_pairs: {name} and {other} cannot be in one table. Drop one")
            if name not in used_names or not {name, other} <= levels.keys():
                continue
            for previous in (item for item in history if determines_level(item.level, levels[other])):
                shared = request.query.find_common_coarsening(previous.query)
                if shared and not any(query.is_refinement_of(shared) for query in own_queries):
                    raise InputError(
                        f"forbidden_pairs: {previous.query.name} has been published by {previous.level.name}, and its "
                        f"difference from this table by {request.level.name} would describe the overlaps of {name} "
                        f"and {other}. Use coarser groupings or a coarser level"
                    )


def validate_declared_groups(schema: Schema, table: Table) -> None:
    """Raise `InputError` if the filter of `table` makes a cell from a set of categories that the config does not name.

    Each such set has its own noise, so the differences of many sets with and without one category would average to
    that category's true count.
    """
    members_only = table.is_join or table.universe == HOUSEHOLDS
    breakdowns = [schema.parse_query("total", members_only=members_only)]
    for name in schema.names:
        if members_only or not schema.has_household_name([name]):
            with suppress(InputError):  # a grouping can lie entirely outside the household population
                breakdowns.append(schema.parse_query(name, members_only=members_only))
    axis_indices = {axis.attribute: index for index, axis in enumerate(table.query.axes)}
    for attribute, groups in enumerate(table.query.groups):
        layers = [groups]
        if attribute in axis_indices:
            layers = [np.append(layer, -1)[groups] for layer in table.get_layers(axis_indices[attribute])]
        declared = [query.groups[attribute] for query in breakdowns]
        declared += [np.minimum(grouping, 0) for grouping in declared]  # the total of each
        if not _list_category_sets(layers) <= _list_category_sets(declared):
            raise InputError(
                f"where: the filter sums categories of {schema.attributes[attribute].name} that are no declared group, "
                "and many such sums could be averaged. Select one category or group, or make it an axis without margins"
            )


def _list_category_sets(groupings: Sequence[Ints]) -> set[bytes]:
    return {(groups == group).tobytes() for groups in groupings for group in np.unique(groups[groups >= 0])}


def find_violations(
    store: RecordStore,
    design: Design,
    table: Table,
    perturbed: Histogram,
    margin_violations: Mapping[str, Bools],
    other_views: Sequence[View],
) -> dict[str, Bools]:
    """Return, by the name of each rule, whether each area fails it.

    `perturbed` has the inner cells of `table`. `other_views` are those of the dataset's other releases.
    """
    rules, query = store.settings.on_demand, table.query
    assert rules
    is_possible = mask_possible_query_cells(design, query)
    populations, areas = perturbed.compute_totals(), perturbed.areas
    small_counts = np.bincount(areas[perturbed.counts < rules.small_count], minlength=len(perturbed))
    is_disclosive = np.zeros(len(perturbed), bool)
    for index, axis in enumerate(query.axes):
        if rules.sensitive is None or design.schema.attributes[axis.attribute].name in rules.sensitive:
            disclosed = _count_disclosed_units(perturbed, query.shape, index, is_possible)
            is_disclosive |= _exceeds_share(disclosed, populations, rules.max_disclosed_share)
    violations = {
        "min_population": populations < rules.min_population,
        "min_mean_count": populations < float(rules.min_mean_count * int(is_possible.sum())),
        **margin_violations,
        "max_small_share": _exceeds_share(small_counts, np.diff(perturbed.starts), rules.max_small_share),
        "max_disclosed_share": is_disclosive,
    }
    has_small_cell = _has_small_cell(perturbed, is_possible, rules.min_margin)
    is_undecided = has_small_cell & ~np.any(list(violations.values()), axis=0)
    if is_undecided.any() and not _keeps_noise(store, design, table, other_views):
        violations["min_residual_variance"] = has_small_cell
    return violations


def _has_small_cell(counts: Histogram, is_checked: Bools, min_count: int) -> Bools:
    """Return by area whether a cell of `is_checked` is below `min_count`. That includes 0, which can be a true 1."""
    is_large = is_checked[counts.cells] & (counts.counts >= min_count)
    return np.bincount(counts.areas[is_large], minlength=len(counts)) < (int(is_checked.sum()) if min_count else 0)


def _keeps_noise(store: RecordStore, design: Design, table: Table, other_views: Sequence[View]) -> bool:
    """Whether the inner cells of `table` are within the step's limits, beside the release's tables and `other_views`.

    Each of its margins, declared subtotals and coarser levels is counted, since any could be requested next.
    """
    view = View.from_table(table)
    views = [expand_view(design, view), *list_noisy_views(design, design.tables), *other_views]
    (residual,) = compute_residuals(design, store.ptable, store.settings.threshold, [view], views)
    return residual.is_within_limits(store.settings)


def _count_disclosed_units(counts: Histogram, shape: Sequence[int], axis: int, is_possible: Bools) -> Ints:
    """Count by area the units whose category on `axis` follows from their others, and not from structural zeros."""
    cells = np.arange(counts.width).reshape(shape)
    has_alternatives = is_possible.reshape(shape).sum(axis, keepdims=True) > 1
    rows = np.broadcast_to(np.where(has_alternatives, cells.take([0], axis), -1), shape).reshape(-1)
    row_totals = counts.project_cells(rows, counts.width)
    category_counts = counts.with_counts(np.ones_like(counts.counts)).project_cells(rows, counts.width)
    return row_totals.with_counts(row_totals.counts * (category_counts.counts == 1)).compute_totals()


def _exceeds_share(parts: Ints, totals: Ints, share: Fraction) -> Bools:
    return parts / np.maximum(totals, 1) > float(share)
