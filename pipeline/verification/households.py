"""Checks that the counts of households agree with those of persons."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import combinations, groupby
from typing import NamedTuple

import numpy as np

from geography import Histogram, Level
from geography.arrays import Bools, Ints
from geography.lazy_histogram import LazyHistogram
from invariants import UNBOUNDED
from pipeline.errors import VerificationError
from pipeline.model import HOUSEHOLDS, PERSONS, Design, Query
from pipeline.model.counts import Counts
from pipeline.model.households import HouseholderCategory
from pipeline.model.membership import MemberLimit, list_member_limits, match_householders
from pipeline.verification.additivity import Marginals

type _Tables = Sequence[Marginals[LazyHistogram]]
_INHABITED = "households have members, and members have households"
_HOUSEHOLDERS = "households equal householders"
_OCCUPIED = "households equal occupied units"


class Comparison(NamedTuple):
    """Whether each area of `level` violates `condition`. `is_complete` is false if the tables show only a part."""

    condition: str
    level: Level
    is_violated: Bools
    is_complete: bool


def check_households(design: Design, tables: _Tables, occupancy: Histogram | None) -> tuple[list[str], list[str]]:
    """Check every condition as far as `tables`, of both universes, show it, or raise `VerificationError`.

    `occupancy` has the occupied and vacant units of each leaf, if there are housing units.

    Returns:
        The conditions that were checked in full, and those that the tables are too coarse to show in full.
    """
    complete = set()
    for condition, level, is_violated, is_complete in compare_universes(design, tables, occupancy):
        if is_violated.any():
            area = level.codes[int(is_violated.argmax())]
            raise VerificationError(f"{level.name} {area} violates the condition: {condition}")
        if is_complete and level is design.hierarchy.finest:
            complete.add(condition)
    conditions = [_INHABITED, *(limit.name for limit in list_member_limits(design))]
    if queries := match_householders(design, design.households.detailed):
        conditions += [_HOUSEHOLDERS, *(_describe_householders([axis.name]) for axis in queries.households.axes)]
    conditions = list(dict.fromkeys([*conditions, _OCCUPIED] if design.housing else conditions))
    return [name for name in conditions if name in complete], [name for name in conditions if name not in complete]


def check_household_counts(design: Design, counts: Mapping[str, Counts]) -> None:
    """Check every condition on the `counts` of each universe behind the tables, which may be too coarse to show it."""
    # The conditions read only these projections, which are far smaller than the detailed queries.
    definitions, limits, detailed = design.households, list_member_limits(design), design.households.detailed
    person_queries = [[definitions.members, *(limit.persons for limit in limits)]]
    attribute_sets = [set[int](), *({index} for index in sorted({limit.attribute for limit in limits}))]
    if definitions.householders:
        derivations = enumerate(definitions.derivations.get(item.name) for item in design.schema.attributes)
        sources = {index: item.source for index, item in derivations if isinstance(item, HouseholderCategory)}
        person_queries.append([definitions.householders, *sources.values()])
        attribute_sets.append(set(sources))
    queries = [(PERSONS, design.schema.find_common_refinement(members)) for members in person_queries]
    queries += [(HOUSEHOLDS, _keep_axes(design, detailed, attributes)) for attributes in attribute_sets]
    tables = []
    for universe, query in queries:
        by_level = {design.hierarchy.finest: LazyHistogram.from_histogram(counts[universe].get_leaf_counts(query))}
        tables.append(Marginals(universe, query, design.hierarchy, by_level, universe))
    check_households(design, tables, None)
    for zero in design.zeros:
        if detailed.is_refinement_of(zero.query) and len(counts[HOUSEHOLDS].get_leaf_counts(zero.query).cells):
            raise VerificationError(f"the result violates the invariant: {zero.name}")


def compare_universes(
    design: Design, tables: _Tables, occupancy: Histogram | None, levels: Sequence[Level] | None = None
) -> Iterator[Comparison]:
    """Yield each comparison that `tables` allow at `levels`.

    By default, a level is omitted once the leaves have been compared, since every condition is additive.
    """
    lookup, total = _Lookup(design, tables, levels), design.households.members
    for level, households, members in lookup.iterate_counts(total, total):
        bounds = np.ones(1, np.int64), np.full(1, UNBOUNDED)
        yield Comparison(_INHABITED, level, _find_violations(households, members, *bounds), True)
    for level, households, _ in lookup.iterate_counts(total, None) if occupancy is not None else ():
        assert occupancy is not None
        is_different = occupancy.aggregate_leaves(level).to_dense()[:, 0] != households.compute_totals()
        yield Comparison(_OCCUPIED, level, is_different, True)
    household_queries = [table.query for table in tables if table.universe == HOUSEHOLDS]
    yield from _compare_limits(design, lookup, household_queries)
    yield from _compare_householders(design, lookup, household_queries)


class _Lookup:
    def __init__(self, design: Design, tables: _Tables, levels: Sequence[Level] | None) -> None:
        self.design, self.tables, self.levels = design, tables, levels
        self._sum_households = lru_cache(maxsize=1)(_sum_table)  # consecutive limits read the same sums

    def iterate_counts(self, households: Query, persons: Query | None) -> Iterator[tuple[Level, Histogram, Histogram]]:
        """Yield the counts of both queries at each level that shows them. Without `persons`, repeat the first."""
        hierarchy = self.design.hierarchy
        for level in self.levels or (*reversed(hierarchy.spine), *hierarchy.off_spine):
            first = self._find_table(HOUSEHOLDS, households, level)
            second = self._find_table(PERSONS, persons, level) if persons else first
            if first and second:
                counts = self._sum_households(first, level, households)
                yield level, counts, _sum_table(second, level, persons) if persons else counts
                if level is hierarchy.finest and not self.levels:
                    return

    def _find_table(self, universe: str, query: Query, level: Level) -> Marginals[LazyHistogram] | None:
        tables = (table for table in self.tables if table.can_answer_query(query, [level], universe))
        return min(tables, key=lambda table: table.query.size, default=None)


def _sum_table(table: Marginals[LazyHistogram], level: Level, query: Query) -> Histogram:
    return table.get_sums(level, query).to_histogram()


def _compare_limits(design: Design, lookup: _Lookup, household_queries: Sequence[Query]) -> Iterator[Comparison]:
    """Compare each limit by each published grouping of its attribute."""
    for attribute, members in groupby(list_member_limits(design), lambda limit: limit.attribute):
        limits, groupings = list(members), {query.groups[attribute].tobytes(): query for query in household_queries}
        for published in groupings.values():
            if published.groups[attribute].min() >= 0:
                query = _keep_axes(design, published, {attribute})
                for limit in limits:
                    yield from _compare_limit(lookup, limit, query)


def _compare_limit(lookup: _Lookup, limit: MemberLimit, query: Query) -> Iterator[Comparison]:
    """Compare by the groups of `query`, each of which has the widest limits of its categories."""
    groups = query.groups[limit.attribute]
    lower, upper = np.full(query.size, UNBOUNDED), np.zeros(query.size, np.int64)
    np.minimum.at(lower, groups, limit.lower)
    np.maximum.at(upper, groups, limit.upper)
    is_complete = bool(((lower[groups] == limit.lower) & (upper[groups] == limit.upper)).all())
    if lower.any() or (upper < UNBOUNDED).any():
        for level, households, persons in lookup.iterate_counts(query, limit.persons):
            yield Comparison(limit.name, level, _find_violations(households, persons, lower, upper), is_complete)


def _compare_householders(design: Design, lookup: _Lookup, household_queries: Sequence[Query]) -> Iterator[Comparison]:
    """Compare by each subset of the householder's attributes that a table has."""
    seen = set()
    for published in household_queries:
        sections, attributes = design.sections.attributes, design.schema.attributes
        indices = [axis.attribute for axis in published.axes if sections[attributes[axis.attribute].name].source]
        for kept in (kept for size in range(len(indices) + 1) for kept in combinations(indices, size)):
            query = _keep_axes(design, published, set(kept))
            key = b"".join(groups.tobytes() for groups in query.groups)
            if key not in seen and (queries := match_householders(design, query)):
                seen.add(key)
                condition = _describe_householders([axis.name for axis in queries.households.axes])
                for level, households, persons in lookup.iterate_counts(*queries):
                    yield Comparison(condition, level, np.diff(households.subtract_counts(persons).starts) > 0, True)


def _describe_householders(names: Sequence[str]) -> str:
    return f"{_HOUSEHOLDERS} by {' * '.join(names)}" if names else _HOUSEHOLDERS


def _keep_axes(design: Design, query: Query, attributes: set[int]) -> Query:
    """Return the query of all households by the axes that `query` has for `attributes`."""
    pairs = enumerate(zip(query.groups, design.households.members.groups, strict=True))
    groups = tuple(own if index in attributes else members for index, (own, members) in pairs)
    return Query(tuple(axis for axis in query.axes if axis.attribute in attributes), groups)


def _find_violations(households: Histogram, persons: Histogram, lower: Ints, upper: Ints) -> Bools:
    """Return whether each area's `persons` are outside the sums of its households' limits, which are by cell."""

    def sum_weighted(weights: Ints) -> Ints:
        if not weights.any():
            return np.zeros(len(households), np.int64)
        return households.with_counts(households.counts * weights[households.cells]).compute_totals()

    counts, is_open = persons.compute_totals(), upper == UNBOUNDED
    minima = sum_weighted(lower)
    is_above = (counts > minima + sum_weighted((upper - lower) * ~is_open)) & (sum_weighted(is_open) == 0)
    is_violated: Bools = is_above | (counts < minima)
    return is_violated
