"""Groups the joins that share a household attribute, which are estimated together so that they agree."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np

from geography import Histogram, Level
from geography.arrays import Bools, Ints
from invariants import UNBOUNDED
from pipeline.errors import InputError
from pipeline.estimation.joins.fit import JoinMargins
from pipeline.estimation.joins.members import MemberBounds
from pipeline.methods.topdown.sums import assign_to_first_leaves
from pipeline.model import HOUSEHOLDS, Design, Query, Table
from pipeline.model.counts import Counts
from pipeline.model.membership import MemberLimit, list_householder_limits, list_member_limits
from pipeline.model.queries import Axis

MAX_JOINT_CELLS = 50_000_000  # of one group, over all areas of its finest level


def list_measured_depths(design: Design, table: Table) -> list[int]:
    """Return the depth of each level of `table`, where a level off the spine needs the finest."""
    spine = design.hierarchy.spine
    return sorted({spine.index(level) if level in spine else len(spine) - 1 for level in table.levels})


@dataclass(frozen=True, eq=False)
class JoinGroup:
    """Joins whose cells are sums over the cross of `households` and `persons`, in the areas at `depth`.

    Attributes:
        limits: The limits on members that the joins could contradict. `persons` separates the members of each.
    """

    design: Design
    tables: Sequence[Table]
    households: Query
    persons: Query
    depth: int
    limits: Sequence[MemberLimit]

    @classmethod
    def from_tables(cls, design: Design, tables: Sequence[Table]) -> Self:
        """Find the coarsest cells that refine `tables`, or raise `InputError` if there are too many."""
        queries = [table.query for table in tables]
        households, persons = (_refine_members(design, queries, of_households=flag) for flag in (True, False))
        depth = max(list_measured_depths(design, table)[-1] for table in tables)
        level = design.hierarchy.spine[depth]
        if (cell_count := households.size * persons.size * len(level)) > MAX_JOINT_CELLS:
            names = ", ".join(table.name for table in tables)
            raise InputError(
                f"the cross of the joins {names} has {cell_count:,} cells at the level {level.name}; the limit is "
                f"{MAX_JOINT_CELLS:,}. List coarser levels on the spine for them, or use coarser groupings"
            )
        limits, householders = _select_limits(design, households, persons), design.households.householders
        subsets = [limit.persons for limit in limits]
        subsets += [householders] if householders and _divides_subset(design, persons, householders) else []
        persons = _refine_members(design, [*queries, *subsets], of_households=False)
        return cls(design, tables, households, persons, depth, limits)

    @property
    def level(self) -> Level:
        """The level whose areas are estimated."""
        return self.design.hierarchy.spine[self.depth]

    @property
    def joint(self) -> Query:
        """The cross of `households` and `persons`, in that order."""
        triples = zip(self.design.schema.attributes, self.households.groups, self.persons.groups, strict=True)
        groups = tuple(left if attribute.is_of_household else right for attribute, left, right in triples)
        return Query((*self.households.axes, *self.persons.axes), groups)

    def compute_margins(self, persons: Counts, households: Counts) -> JoinMargins:
        """Return what the protected counts of `persons` and `households` imply."""
        design, limits = self.design, list_member_limits(self.design)
        sizes = [design.schema.parse_query(name) for name in design.households.size_names[:1]]
        query = _refine_members(design, [self.households, *sizes], of_households=True)
        min_sizes, max_sizes = _find_size_bounds(design, query, limits)
        members = np.ascontiguousarray(persons.get_level_counts(self.persons, self.level).to_dense().T)

        @cache
        def get_counts(query: Query) -> Histogram:
            return households.get_level_counts(query, self.level)

        def sum_households(query: Query, values: Ints) -> Ints:
            counts, cells = get_counts(query), self.households.map_cells_from(query)
            weighted = counts.with_counts(counts.counts * values[counts.cells])
            return np.ascontiguousarray(weighted.project_cells(cells, self.households.size).to_dense().T)

        def sum_bounds(subset: Query, query: Query, lower: Ints, upper: Ints) -> MemberBounds:
            is_member, is_open = self.persons.mask_cells_within(subset), upper == UNBOUNDED
            totals, closed = members[is_member].sum(axis=0), sum_households(query, upper * ~is_open)
            upper_sums = np.where(sum_households(query, is_open) > 0, totals, np.minimum(closed, totals))
            return MemberBounds(is_member, sum_households(query, lower), upper_sums)

        @cache
        def cross_households(attribute: int) -> Query:
            detailed = design.schema.parse_query(design.schema.attributes[attribute].name)
            return _refine_members(design, [self.households, detailed], of_households=True)

        subsets = []
        for limit in self.limits:
            crossed = cross_households(limit.attribute)
            categories = np.unique(crossed.groups[limit.attribute], return_index=True)[1]
            cells = categories[crossed.keep_attributes({limit.attribute}).map_cells_from(crossed)]
            subsets.append(sum_bounds(limit.persons, crossed, limit.lower[cells], limit.upper[cells]))
        householders, ones = design.households.householders, np.ones(query.size, np.int64)
        has_householders = householders and self.persons.is_refinement_of(householders)
        _, lower, upper = sum_bounds(design.households.members, query, min_sizes, max_sizes)
        return JoinMargins(
            self.depth,
            members,
            sum_households(query, max_sizes > min_sizes).astype(float),
            lower,
            upper,
            self._mask_possible_cells([*limits, *self.limits]),
            sum_bounds(householders, query, ones, ones) if householders and has_householders else None,
            subsets,
        )

    def convert_to_counts(self, estimates: Ints) -> Counts:
        """Return `estimates`, of shape [household cell, person cell, area], as counts on each area's first leaf."""
        by_area = Histogram.from_dense(estimates.reshape(-1, len(self.level)).T.astype(np.int64, order="C"))
        return Counts([(self.joint, assign_to_first_leaves(self.level, by_area))])

    def _mask_possible_cells(self, limits: Sequence[MemberLimit]) -> Bools:
        """Return `JoinMargins.is_possible`: false for the persons of a limit where its `upper` is 0."""
        is_possible = np.ones((self.households.size, self.persons.size), bool)
        for limit in limits:
            groups = list(self.design.households.members.groups)
            groups[limit.attribute] = np.where(limit.upper == 0, 0, -1)
            rows = self.households.mask_cells_within(Query((), tuple(groups)))
            is_possible &= ~np.outer(rows, self.persons.mask_cells_within(limit.persons))
        return is_possible


def group_joins(design: Design) -> list[JoinGroup]:
    """Return the connected components of the joins of `design`, where a shared household attribute links two."""
    components: list[tuple[set[str], list[Table]]] = []
    for table in (table for table in design.tables if table.is_join):
        attributes = map(design.schema.resolve_attribute, design.list_names(table))
        names = {attribute.name for attribute in attributes if attribute.is_of_household}
        linked = [component for component in components if component[0] & names]
        components = [component for component in components if not component[0] & names]
        tables = [other for _, others in linked for other in others]
        components.append((names.union(*(others for others, _ in linked)), [*tables, table]))
    return [JoinGroup.from_tables(design, tables) for _, tables in components]


def _select_limits(design: Design, households: Query, persons: Query) -> list[MemberLimit]:
    """Return the limits that a reader can compare with the cross of `households` and `persons`.

    A limit on an attribute that no table crosses with `households` is widened to all of its categories. Otherwise it
    would depend on counts of households that are not measured, and add their error.
    """
    members, limits = design.households.members, []
    for limit in list_member_limits(design):
        is_of_all = members.mask_cells_within(limit.persons).all()
        limits += [limit] if is_of_all or _divides_subset(design, persons, limit.persons) else []
    limits += list_householder_limits(design, persons)
    queries = [households, *(table.query for table in design.tables if table.universe == HOUSEHOLDS)]
    divided, *crosses = (
        {axis.attribute for axis in design.households.detailed.axes if np.ptp(query.groups[axis.attribute])}
        for query in queries
    )
    published = divided.union(*(attributes for attributes in crosses if attributes & divided))
    limits = [limit if limit.attribute in published else _widen_limit(limit) for limit in limits]
    return [limit for limit in limits if limit.attribute in published or (limit.is_declared and _has_bound(limit))]


def _widen_limit(limit: MemberLimit) -> MemberLimit:
    lower, upper = np.full_like(limit.lower, limit.lower.min()), np.full_like(limit.upper, limit.upper.max())
    return replace(limit, lower=lower, upper=upper)


def _has_bound(limit: MemberLimit) -> bool:
    return bool(limit.lower.any() or limit.upper.min() < UNBOUNDED)


def _divides_subset(design: Design, persons: Query, subset: Query) -> bool:
    """Whether `persons` divides an attribute by which `subset` selects among the members of households."""
    triples = zip(persons.groups, subset.groups, design.households.members.groups, strict=True)
    return any(groups.max() > 0 and ((selected < 0) & (members >= 0)).any() for groups, selected, members in triples)


def _find_size_bounds(design: Design, query: Query, limits: Sequence[MemberLimit]) -> tuple[Ints, Ints]:
    """Return the minimum and maximum size of a household in each cell of `query`.

    Only one limit is used: the protected counts satisfy each, but perhaps not the intersection of several.
    """
    for limit in limits:
        groups = query.groups[limit.attribute]
        if groups.any() and limit.lower.all() and design.households.members.mask_cells_within(limit.persons).all():
            lower, upper = np.full(groups.max() + 1, UNBOUNDED), np.zeros(groups.max() + 1, np.int64)
            np.minimum.at(lower, groups, limit.lower)
            np.maximum.at(upper, groups, limit.upper)
            cells = query.keep_attributes({limit.attribute}).map_cells_from(query)
            return lower[cells], upper[cells]
    return np.ones(query.size, np.int64), np.full(query.size, UNBOUNDED)


def _refine_members(design: Design, queries: Sequence[Query], *, of_households: bool) -> Query:
    """Return the coarsest query of all members that refines `queries` in household attributes, or in the others."""
    members = design.households.members
    groups, axes = list(members.groups), []
    for index, classes in enumerate(design.schema.find_common_refinement(queries).groups):
        if (attribute := design.schema.attributes[index]).is_of_household == of_households:
            used = np.unique(classes[members.groups[index] >= 0])
            groups[index] = np.where(members.groups[index] >= 0, np.searchsorted(used, classes), -1)
            axes.append(Axis(attribute.name, index, tuple(map(str, used))))
    return Query(tuple(axes), tuple(groups))
