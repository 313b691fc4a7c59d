"""Selects the queries that the assignment keeps near their estimates, and weights them by their precision."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from geography import Histogram
from geography.arrays import Floats, Ints, compute_offsets
from pipeline.estimation.households.exchanges import find_free_queries
from pipeline.estimation.households.state import NONE, SLOT, Rules
from pipeline.estimation.households.windows import Assigner, Estimates
from pipeline.model import Design, Query
from pipeline.model.cell_maps import decode_cells
from pipeline.model.measurements import Layout
from pipeline.model.queries import Axis

_MAX_SLOTS, _MAX_TRACKED_QUERIES = 2000, 12  # of each universe
_MAX_ROLE_CROSSES, _CROSS_GROUPS = 4, 20
_SMALL_POPULATION, _MAX_SMALL_EFFORT = 300_000, 60  # a smaller one gets up to the proposals of this many persons
_DRIFT_WEIGHT = 0.01
_MIN_PRECISION = 1e-6
_MAX_WEIGHT_RATIO = 30.0  # between a query's precision and the median one of households
_PARENT_WEIGHT, _MAX_ANCESTOR_WEIGHT = 0.4, 16.0  # relative to the leaf; it doubles with each further level


class MeasuredDesign(NamedTuple):
    """The `design` of one universe on the measured spine, its measured `queries`, and their layout at each depth."""

    design: Design
    queries: Sequence[Query]
    layouts: Sequence[Layout]


def create_assigner(
    rules: Rules,
    persons: MeasuredDesign,
    households: MeasuredDesign,
    estimates: Estimates,
    depths: Sequence[int],
    key_query: Query,
) -> Assigner:
    """Return the assigner for leaves whose ancestors are at `depths`. Slot 0 is for cells that a query leaves out."""
    household_queries, person_queries = map(_select_tracked_queries, (households.design, persons.design))
    # Households have no microdata, so their other cells matter only to a table that is not tracked.
    tables = (table.query for table in households.design.tables)
    if not all(any(query.is_refinement_of(table) for query in household_queries) for table in tables):
        household_queries += _list_marginals(households.design, household_queries)
    person_queries += _list_marginals(persons.design, person_queries)
    crosses = _list_role_crosses(rules, persons.design, person_queries, estimates.persons)
    person_queries = _drop_constant_queries(rules, persons.design, person_queries)
    sizes = [query.size for query in (*household_queries, *person_queries)]
    household_slots, first_person_slot = _assign_slots(households.design, household_queries, 1)
    person_slots, slot_count = _assign_slots(persons.design, [*person_queries, *crosses], first_person_slot)

    precisions = _compute_precisions(households, household_queries)
    scales = np.median(precisions, axis=1, keepdims=True)
    precisions = np.hstack([precisions, _compute_precisions(persons, person_queries)])
    weights, weighted = np.zeros((len(scales), slot_count)), slice(1, 1 + sum(sizes))
    weights[:, weighted] = (precisions / scales).clip(1 / _MAX_WEIGHT_RATIO, _MAX_WEIGHT_RATIO).repeat(sizes, axis=1)
    slots, noise = np.zeros(slot_count, SLOT), float(1 / scales[-1, 0])
    slots["precision"], slots["prior_weight"][weighted] = weights[-1], noise
    for table, counts in zip((person_slots, household_slots), estimates, strict=True):
        totals = np.bincount(counts.cells, counts.counts)
        cells = np.flatnonzero(totals)
        slots["share"] += np.bincount(table[cells].ravel(), totals[cells].repeat(table.shape[1]), slot_count)
    slots["share"] /= max(estimates.persons.counts.sum(), 1)
    factors = np.minimum(_PARENT_WEIGHT * 2.0 ** np.arange(len(depths))[::-1], _MAX_ANCESTOR_WEIGHT)
    drift_weights = _DRIFT_WEIGHT * (np.arange(slot_count) >= weighted.stop)
    ancestor_weights = weights[list(depths)] * factors[:, None]
    key_axes = _rank_key_axes(rules, key_query, estimates.households)
    rules, internal_cells, detailed_cells = _reorder_person_cells(rules)
    person_slots = person_slots.take(np.append(detailed_cells, NONE), axis=0)
    return Assigner(
        rules=rules,
        person_slots=person_slots,
        household_slots=household_slots,
        slots=slots,
        ancestor_weights=ancestor_weights,
        drift_weights=drift_weights,
        noise=noise,
        min_effort=float(np.clip(_SMALL_POPULATION / (estimates.persons.counts.sum() + 1), 1, _MAX_SMALL_EFFORT)),
        key_axes=key_axes,
        free_queries=find_free_queries(rules, household_slots),
        internal_cells=internal_cells,
        detailed_cells=detailed_cells,
    )


def _reorder_person_cells(rules: Rules) -> tuple[Rules, Ints, Ints]:
    """Return `Assigner.rules`, `internal_cells` and `detailed_cells`.

    The attributes on which the counters depend get the largest strides, and the role attributes the smallest. Persons
    with nearby cells can then usually exchange their roles, and have adjacent rows in the lookup tables.
    """
    shape, flags = rules.person_axes[:, 1], rules.kinds["flags"][rules.kind_of_cell]
    is_ignored = np.array([not np.diff(flags.reshape(shape), axis=axis).any() for axis in range(len(shape))], bool)
    order = np.lexsort((shape, is_ignored, np.isin(np.arange(len(shape)), rules.role_attributes)))
    detailed_cells = np.arange(len(flags), dtype=np.int32).reshape(shape).transpose(order).reshape(-1)
    internal_cells, axes, fallbacks = np.empty_like(detailed_cells), rules.person_axes.copy(), rules.fallbacks.copy()
    internal_cells[detailed_cells] = np.arange(len(flags))
    axes[order, 0] = len(flags) // np.cumprod(shape[order])
    fallbacks[:, ::2] = np.append(internal_cells, NONE)[fallbacks[:, ::2]]
    tables = {name: getattr(rules, name)[detailed_cells] for name in ("kind_of_cell", "keys")}
    return rules._replace(person_axes=axes, fallbacks=fallbacks, **tables), internal_cells, detailed_cells


def _rank_key_axes(rules: Rules, key_query: Query, counts: Histogram) -> Ints:
    """Return `Assigner.key_axes`, ranked by their mutual information in `counts` with the other attributes.

    An axis that limits the members is last, since a target that differs in it would need other members.
    """
    totals = np.bincount(counts.cells, counts.counts)
    cells = np.flatnonzero(totals)
    categories, sizes = decode_cells(cells, rules.household_axes[:, 1].copy()), np.array(key_query.shape, np.int64)
    information = np.array([0.0 if rules.household_axes[axis.attribute, 4] else np.inf for axis in key_query.axes])
    for index, axis in enumerate(key_query.axes):
        groups = key_query.groups[axis.attribute][categories[axis.attribute]]
        for attribute in np.flatnonzero(rules.household_axes[:, 4] == 0):
            joint = np.zeros((sizes[index], rules.household_axes[attribute, 1]))
            np.add.at(joint, (groups, categories[attribute]), totals[cells])
            expected = np.outer(joint.sum(axis=1), joint.sum(axis=0)) / max(joint.sum(), 1)
            information[index] += joint[joint > 0] @ np.log(joint[joint > 0] / expected[joint > 0])
    return np.column_stack([key_query.size // np.cumprod(sizes), sizes])[information.argsort(kind="stable")]


def _list_role_crosses(rules: Rules, design: Design, tracked: Sequence[Query], counts: Histogram) -> list[Query]:
    """Return a role attribute by each other attribute, unless `tracked` shows that.

    The other attribute is grouped at a few quantiles of `counts`, and wherever a condition on members changes.
    """
    schema, crosses = design.schema, []
    totals = np.bincount(counts.cells, counts.counts, schema.detailed.size).reshape(schema.detailed.shape)
    flags = rules.kinds["flags"][rules.kind_of_cell].reshape(totals.shape)
    for role in rules.role_attributes[:1].tolist():
        roles = schema.parse_query(schema.attributes[role].name)
        for index, attribute in enumerate(schema.attributes):
            others = tuple(axis for axis in range(totals.ndim) if axis != index)
            sums = totals.sum(axis=others)
            quantiles = (sums.cumsum() - sums / 2) * _CROSS_GROUPS // (sums.sum() + 1)
            groups = compute_offsets((np.diff(quantiles) > 0) | np.diff(flags, axis=index).any(axis=others))
            if index != role and groups.any():
                axis = Axis(attribute.name, index, tuple(map(str, range(groups.max() + 1))))
                crosses.append(Query((*roles.axes, axis), (*roles.groups[:index], groups, *roles.groups[index + 1 :])))
    crosses = [query for query in crosses if not any(other.is_refinement_of(query) for other in tracked)]
    return [query for query in crosses if query.size <= _MAX_SLOTS][:_MAX_ROLE_CROSSES]


def _compute_precisions(measured: MeasuredDesign, queries: Sequence[Query]) -> Floats:
    """Return the precision, [depth, query], of a cell of each of `queries`, from an area and its descendants."""
    shares = np.array([[compute_precision_ratio(query, other) for query in queries] for other in measured.queries])
    spine, pooled = measured.design.hierarchy.spine, [np.zeros(len(queries))]
    for level, layout in zip(reversed(spine), reversed(measured.layouts), strict=True):
        mean_precisions = np.bincount(layout.profile, minlength=len(layout.precisions)) @ layout.precisions / len(level)
        pooled.append(pooled[-1] + mean_precisions @ shares[layout.query_indices] / len(level))
    precisions: Floats = np.array(pooled[:0:-1]) * [[len(level)] for level in spine] + _MIN_PRECISION
    return precisions


def compute_precision_ratio(query: Query, measured: Query) -> float:
    """Return 1 over the mean number of cells of `measured` in a cell of `query`, or 0 if they do not determine it."""
    if not measured.is_refinement_of(query):
        return 0.0
    pairs = zip(measured.groups, query.groups, strict=True)
    return query.size / math.prod(len(np.unique(fine[coarse >= 0])) for fine, coarse in pairs)


def _select_tracked_queries(design: Design) -> list[Query]:
    """Return the total and the smallest tables."""
    schema = design.schema
    tracked = [schema.parse_query("total")]
    for query in sorted((table.query for table in design.tables), key=lambda query: query.size):
        is_new = not any(other.size == query.size and other.is_refinement_of(query) for other in tracked)
        if is_new and len(tracked) < _MAX_TRACKED_QUERIES and sum(q.size for q in [*tracked, query]) <= _MAX_SLOTS:
            tracked.append(query)
    return tracked


def _list_marginals(design: Design, tracked: Sequence[Query]) -> list[Query]:
    """Return each attribute that none of the `tracked` queries shows."""
    marginals = (design.schema.parse_query(attribute.name) for attribute in design.schema.attributes)
    return [
        query
        for query in marginals
        if query.size <= _MAX_SLOTS and not any(other.is_refinement_of(query) for other in tracked)
    ]


def _drop_constant_queries(rules: Rules, design: Design, queries: Sequence[Query]) -> list[Query]:
    """Return the `queries` of persons whose counts a relabelling within an atom can change."""
    cells = np.flatnonzero((atoms := rules.atoms) != NONE)
    examples = rules.fallbacks[atoms[cells], 0]
    cell_maps = ((query, query.map_cells_from(design.schema.detailed)) for query in queries)
    return [query for query, cell_map in cell_maps if (cell_map[cells] != cell_map[examples]).any()]


def _assign_slots(design: Design, queries: Sequence[Query], first_slot: int) -> tuple[Ints, int]:
    """Return the slot of each [detailed cell, query], with a last row for no cell, and the end of those slots."""
    offsets = first_slot + compute_offsets(np.array([query.size for query in queries]))
    slots = np.zeros((design.schema.detailed.size + 1, len(queries)), np.min_scalar_type(max(offsets[-1], 2**8)))
    for index, query in enumerate(queries):
        slot_of_cell = np.append(np.arange(*offsets[index : index + 2]), 0).astype(slots.dtype)
        slots[:-1, index] = slot_of_cell[query.map_cells_from(design.schema.detailed)]
    return slots, int(offsets[-1])
