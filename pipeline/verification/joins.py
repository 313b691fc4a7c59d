"""Checks the averages, and that tables of persons by household attributes agree with tables of households."""

from collections.abc import Callable, Mapping, Sequence
from itertools import product

import numpy as np

from geography import Histogram, Level
from geography.arrays import Bools, Ints
from geography.lazy_histogram import LazyHistogram
from invariants import UNBOUNDED
from pipeline.errors import VerificationError
from pipeline.model import HOUSEHOLDS, PERSONS, Design, Query, Table
from pipeline.model.averages import is_in_same_households
from pipeline.model.membership import MemberLimit, list_householder_limits, list_member_limits
from pipeline.steps.protocols import TableProperties
from pipeline.verification.additivity import Marginals

type _Reader = Callable[[Table], Sequence[Mapping[Level, Histogram]]]  # the counts by level, and then any sums


def check_joins(design: Design, properties: TableProperties, read_measures: _Reader) -> list[str]:
    """Return a description of each passed check, or raise `VerificationError`."""
    passed = []
    for table in design.tables:
        if table.mean_of:
            sums, persons = read_measures(table)[1], read_measures(table.mean_of)[0]
            for level in table.levels:
                if len(sums[level].subtract_counts(persons[level]).cells):
                    cause = f"its sums are not the counts of {table.mean_of.name}"
                    raise VerificationError(f"{table.name}: at level {level.name}, {cause}")
            passed.append("each average divides the published counts of persons and of households")
    joins = [table for table in design.tables if table.is_join and properties.households_agree]
    for join, table in product(joins, design.tables):
        if table.universe == HOUSEHOLDS and is_in_same_households(join, table, design.households):
            _check_members(join, table, read_measures)
            passed.append(f"the persons of {join.name} fit the households of {table.name}")
    return list(dict.fromkeys(passed))


def check_member_rules(design: Design, tables: Sequence[Marginals[LazyHistogram]]) -> list[str]:
    """Check each join among `tables` against each table of households, in the cells of households that both show.

    The members must lie between the sums of those households' limits. Return a description of each passed check.
    """
    by_universe, passed = ([table for table in tables if table.universe == name] for name in (PERSONS, HOUSEHOLDS)), []
    for join, households in product(*by_universe):
        if (cells := _find_common_cells(design, join.query, households.query)) is None:
            continue
        spine = [level for level in design.hierarchy.spine if join.has_level(level) and households.has_level(level)]
        levels = [
            level for level in design.hierarchy.off_spine if join.has_level(level) and households.has_level(level)
        ]
        levels = spine[-1:] + (levels if design.hierarchy.finest not in spine else [])
        for limit in _list_limits(design, join.query):
            triples = zip(design.schema.attributes, cells.groups, limit.persons.groups, strict=True)
            members = Query(cells.axes, tuple(left if item.is_of_household else right for item, left, right in triples))
            if not join.query.is_refinement_of(members):
                continue
            for level in levels:
                counts = households.get_sums(level, households.query).to_histogram()
                lower, upper = _sum_limits(limit, counts, households.query, cells)
                persons = join.get_sums(level, members).to_histogram().to_dense()
                if len(violations := np.argwhere((persons < lower) | (persons > upper))):
                    area, cell = violations[0].tolist()
                    location = f"{level.name} {level.codes[area]}, {cells.describe_cell(cell)}"
                    pair = f"{join.name} and {households.name}"
                    raise VerificationError(f"at {location}, {pair} violate the condition: {limit.name}")
                passed.append(f"in each cell of households of a join, {limit.name}")
    return list(dict.fromkeys(passed))


def _list_limits(design: Design, join: Query) -> list[MemberLimit]:
    """Return the limits on members, and those that hold for any household: a member, and one householder."""
    attribute = design.households.detailed.axes[0].attribute
    ones = np.ones(len(design.schema.attributes[attribute].values), np.int64)
    limits = [MemberLimit("households have members", design.households.members, attribute, ones, ones * UNBOUNDED)]
    if householders := design.households.householders:
        limits.append(MemberLimit("households equal householders", householders, attribute, ones, ones))
    return [*limits, *list_member_limits(design), *list_householder_limits(design, join)]


def _find_common_cells(design: Design, join: Query, households: Query) -> Query | None:
    """Return the finest query of households that both determine, or None if that is only the total or nothing."""
    triples = zip(design.schema.attributes, join.groups, households.groups, strict=True)
    groups = tuple(left if attribute.is_of_household else right for attribute, left, right in triples)
    cells = households.find_common_coarsening(Query((), groups))
    members = design.households.members
    return None if cells is None or (cells.size == 1 and not cells.is_within(members)) else cells


def _sum_limits(limit: MemberLimit, counts: Histogram, query: Query, cells: Query) -> tuple[Ints, Ints]:
    """Return the sums of `limit`, [area, one of `cells`], over the households whose `counts` are by `query`."""
    groups = query.groups[limit.attribute]
    lower, upper = np.full(groups.max() + 1, UNBOUNDED), np.zeros(groups.max() + 1, np.int64)
    np.minimum.at(lower, groups[groups >= 0], limit.lower[groups >= 0])
    np.maximum.at(upper, groups[groups >= 0], limit.upper[groups >= 0])
    group_of_entry = query.keep_attributes({limit.attribute}).map_cells_from(query)[counts.cells]

    def sum_weighted(weights: Ints) -> Ints:
        weighted = counts.with_counts(counts.counts * weights[group_of_entry])
        return weighted.project_cells(cells.map_cells_from(query), cells.size).to_dense()

    is_open = upper == UNBOUNDED
    return sum_weighted(lower), np.where(sum_weighted(is_open) > 0, UNBOUNDED, sum_weighted(upper * ~is_open))


def _check_members(join: Table, table: Table, read_measures: _Reader) -> None:
    """Check that persons have a household and, unless `join` filters persons, that each household has a member."""
    has_all_members = all(map(np.array_equal, join.query.groups, table.query.groups, strict=True))
    persons_by_level, households_by_level = read_measures(join)[0], read_measures(table)[0]
    for level in (level for level in join.levels if level in table.levels):
        households = table.drop_margins(households_by_level[level])
        persons, household_counts = join.drop_margins(persons_by_level[level]).align_cells(households)
        is_violated: Bools = (household_counts == 0) | (has_all_members & (persons.counts < household_counts))
        if is_violated.any():
            index = int(is_violated.argmax())
            location = f"{level.name} {level.codes[int(persons.areas[index])]}"
            cell = join.query.describe_cell(int(persons.cells[index]))
            raise VerificationError(f"the persons of {join.name} do not fit {table.name} at {location}, {cell}")
