"""Reads the measurements of households as further ones of householders, spouses and partners, at no privacy cost."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, override

import numpy as np

from geography.arrays import Bools, Floats, Ints
from pipeline.estimation.households.objective import compute_precision_ratio
from pipeline.methods.topdown.budget import Budget
from pipeline.model import Design, Query
from pipeline.model.measurements import CellReader, CellSelection, Layout, Measurements, OnDemandMeasurements
from pipeline.model.membership import list_member_limits, match_householders, project_query
from pipeline.model.queries import Axis

_MAX_DENSE_OBSERVATIONS, _MAX_SPARSE_OBSERVATIONS = 3, 16  # each slows the fit of persons
_MIN_PRECISION_SHARE = 0.15  # of a term, in all that a level measures of an observed query. One with less is not read


class _Term(NamedTuple):
    """Sums of the measured query of households at `query_index`, whose cells `cell_map` maps to those observed.

    `precisions` has for each depth that of the largest sum, by profile; 0 where the query is not measured.
    """

    query_index: int
    cell_map: Ints
    precisions: list[Floats]


class Observation(NamedTuple):
    """A `query` of persons, which is observed as the inverse-variance mean of `terms`."""

    query: Query
    terms: list[_Term]

    @property
    def precisions(self) -> list[Floats]:
        """For each depth, the precision by profile."""
        return [np.sum(rows, axis=0) for rows in zip(*(term.precisions for term in self.terms), strict=True)]


def list_observations(design: Design, budget: Budget, person_budget: Budget, is_sparse: bool) -> list[Observation]:
    """Return the most precise observations of persons in `budget`, that of the households of `design`.

    They omit what adds little to the measurements of `person_budget`.
    """
    observations: dict[bytes, Observation] = {}
    for index in np.flatnonzero(np.diff(budget.get_column_offsets(budget.queries))).tolist():
        measured = design.schema.parse_query(budget.queries[index].name, members_only=True)
        for persons, cell_map in _iterate_counted_persons(design, measured):
            term_count = np.bincount(cell_map[cell_map >= 0]).max(initial=1)
            precisions = [
                row.precisions[:, row.query_indices == index].sum(axis=1) / term_count for row in budget.layouts
            ]
            query = _rename_axes(project_query(design, persons, of_households=False), len(observations))
            key = np.concatenate([[axis.attribute for axis in query.axes], *query.groups]).tobytes()
            observations.setdefault(key, Observation(query, [])).terms.append(_Term(index, cell_map, precisions))
    ranked = sorted(observations.values(), key=lambda item: -item.query.size * sum(map(np.max, item.precisions)))
    ranked = ranked[: _MAX_SPARSE_OBSERVATIONS if is_sparse else _MAX_DENSE_OBSERVATIONS]
    return [item for item in (_drop_negligible_terms(item, person_budget) for item in ranked) if item.terms]


def _drop_negligible_terms(observation: Observation, person_budget: Budget) -> Observation:
    """Return `observation` without each term at the depths where it adds little, in every profile."""
    ratios = np.array([compute_precision_ratio(observation.query, query) for query in person_budget.queries])
    pairs = zip(person_budget.layouts, observation.precisions, strict=True)
    minima = [_MIN_PRECISION_SHARE * (own.precisions @ ratios[own.query_indices] + row) for own, row in pairs]
    terms = [
        term._replace(precisions=[row * (row > low).any() for row, low in zip(term.precisions, minima, strict=True)])
        for term in observation.terms
    ]
    return Observation(observation.query, [term for term in terms if any(map(np.any, term.precisions))])


@dataclass(frozen=True)
class ObservedPersons(OnDemandMeasurements):
    """The measurements of `persons`, followed in each row by the `observations` in those of `households`."""

    persons: OnDemandMeasurements
    households: Measurements
    household_layouts: Sequence[Layout]
    observations: Sequence[Observation]

    @override
    def slice_areas(self, depth: int, first: int, last: int) -> Callable[[], Ints]:
        return self._add_observations(self.persons.slice_areas(depth, first, last), depth, first, last)

    @override
    def select_cells(self, depth: int, first: int, last: int, selection: CellSelection) -> Callable[[], Ints]:
        return self._add_observations(self.persons.select_cells(depth, first, last, selection), depth, first, last)

    @override
    def select_queries(self, depth: int, first: int, last: int, mask: Bools) -> Callable[[], Ints]:
        own_mask = mask[: len(mask) - sum(item.precisions[depth].any() for item in self.observations)]
        return self._add_observations(self.persons.select_queries(depth, first, last, own_mask), depth, first, last)

    @override
    def open_cells(self, depth: int, first: int, last: int) -> CellReader:
        return self.persons.open_cells(depth, first, last)

    def _add_observations(
        self, read_persons: Callable[[], Ints], depth: int, first: int, last: int
    ) -> Callable[[], Ints]:
        if not (observations := [item for item in self.observations if item.precisions[depth].any()]):
            return read_persons
        layout = self.household_layouts[depth].slice_areas(first, last)
        needed = [term.query_index for item in observations for term in item.terms if term.precisions[depth].any()]
        read_households = self.households.select_queries(depth, first, last, np.isin(layout.query_indices, needed))
        return partial(_append_observations, read_persons, read_households, layout, depth, observations)


def _append_observations(
    read_persons: Callable[[], Ints],
    read_households: Callable[[], Ints],
    layout: Layout,
    depth: int,
    observations: Sequence[Observation],
) -> Ints:
    rows, columns = read_households(), [read_persons()]
    for observation in observations:
        means, total = np.zeros((len(rows), observation.query.size)), observation.precisions[depth]
        for query_index, cell_map, precisions in observation.terms:
            weights = np.divide(precisions[depth], total, out=np.zeros(len(total)), where=total > 0)
            for position in np.flatnonzero((layout.query_indices == query_index) & weights.any()):
                values = rows[:, layout.column_offsets[position] : layout.column_offsets[position + 1]]
                means += weights[layout.profile, None] * (
                    values @ np.equal.outer(cell_map, range(means.shape[1])).astype(float)
                )
        columns.append(np.rint(means).astype(np.int32))
    return np.hstack(columns)


def _iterate_counted_persons(design: Design, measured: Query) -> Iterator[tuple[Query, Ints]]:
    """Yield each query of persons that the query of households `measured` determines, with the map between cells."""
    if queries := match_householders(design, measured):
        yield queries.persons, queries.households.map_cells_from(measured)
    for limit in list_member_limits(design):
        # Where each household has none or exactly one of these persons, such as a spouse, it counts them.
        if (limit.lower == limit.upper).all() and limit.upper.max() == 1:
            groups = list(design.households.members.groups)
            groups[limit.attribute] = limit.upper - 1
            if not measured.is_refinement_of(households := Query((), tuple(groups))):
                continue
            cell_map, householders = households.map_cells_from(measured), design.households.householders
            is_householder = householders is not None and limit.persons.is_within(householders)
            if is_householder and (queries := match_householders(design, measured, limit.persons)):
                yield queries.persons, np.where(cell_map >= 0, queries.households.map_cells_from(measured), -1)
            else:
                yield limit.persons, cell_map


def _rename_axes(query: Query, index: int) -> Query:
    """Return `query` with an axis for each filter, and an `identity` that no config can name."""
    axes = [Axis(f"{axis.name}*{index}", axis.attribute, axis.labels) for axis in query.axes]
    for attribute, groups in enumerate(query.groups):
        if groups.min() < 0 and all(axis.attribute != attribute for axis in query.axes):
            axes.append(Axis(f"members*{index}", attribute, ("members",)))
    return Query(tuple(axes), query.groups, is_indirect=True)
