"""Lays out all pooled tables of one unit as one table, so that the relations between groups hold across tables.

A table that lacks a level or a detail of another gets it as a sum of its own counts, as a reader could compute it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from geography import Level
from geography.arrays import Floats, Ints
from pipeline.errors import prefix_errors
from pipeline.estimation.adaptive.area_tree import AreaTree
from pipeline.estimation.adaptive.margins import convert_to_margins, convert_to_variances
from pipeline.estimation.adaptive.problem import (
    AreaLinks,
    DetailCounts,
    DetailGraph,
    LevelCounts,
    concatenate_rows,
    sum_columns,
    sum_rows,
)
from pipeline.estimation.adaptive.relations import GroupRelations
from pipeline.methods.adaptive.area_tree import build_area_tree
from pipeline.methods.adaptive.area_unions import AreaSums, find_area_sums
from pipeline.methods.adaptive.details import build_detail_graph, is_equivalent, merge_details, merge_nested_details
from pipeline.methods.adaptive.groups import GroupList
from pipeline.methods.adaptive.relations import derive_relations
from pipeline.methods.adaptive.table import AdaptiveDesign, AdaptiveTable, link_levels
from pipeline.model import HOUSEHOLDS, PERSONS, Query
from pipeline.tabular.parsing import CodeList

type TableCounts = Sequence[LevelCounts]  # of all groups, by level


@dataclass(frozen=True, eq=False)
class TableUnion:
    """The groups of `tables`, one table after another. Its fields are as in `AdaptiveTable`.

    Attributes:
        determined: For each table, the details that its counts determine.
        area_sums: The sets of areas of `levels` that have the same union, with off-spine areas on either side.
    """

    tables: Sequence[AdaptiveTable]
    levels: Sequence[Level]
    links: Sequence[AreaLinks]
    queries: Sequence[Query]
    determined: Sequence[Sequence[int]]
    area_sums: AreaSums

    @cached_property
    def detail_graph(self) -> DetailGraph:
        """How the cells of `queries` subdivide each other."""
        return build_detail_graph(self.queries)

    @property
    def unit(self) -> str:
        """The universe that the tables count."""
        return self.tables[0].unit

    @cached_property
    def groups(self) -> GroupList:
        """The groups of all tables. One that several tables list occurs once for each."""
        return GroupList([group for table in self.tables for group in table.groups.groups])

    @cached_property
    def relations(self) -> GroupRelations:
        """The inequalities among `groups`. Raises `InputError` if they are too complex."""
        if len(self.tables) == 1:
            return self.tables[0].relations
        with prefix_errors(f"adaptive: the groups of {self.name} together"):
            return derive_relations(self.groups, has_gaps=True)

    @property
    def name(self) -> str:
        """The names of the tables, for messages."""
        return " and ".join(table.name for table in self.tables)

    def merge_counts(self, counts: Sequence[TableCounts], *, keeps_partial_sums: bool) -> list[LevelCounts]:
        """Return the `counts` of each table in the layout of the union.

        A sum over areas is partial if some of them lack the detail. With `keeps_partial_sums`, it has a large margin.
        """
        expanded = [self._expand_counts(index, levels, keeps_partial_sums) for index, levels in enumerate(counts)]
        if len(expanded) == 1:
            return expanded[0]
        return [
            [
                concatenate_rows([levels[index][detail] for levels in expanded], self._group_starts * len(level))
                for detail in range(len(self.queries))
            ]
            for index, level in enumerate(self.levels)
        ]

    def add_area_sums(self, levels: Sequence[DetailCounts]) -> list[DetailCounts]:
        """Return one detail of a result of `merge_counts`, with the further rows that `area_sums` determine."""
        result = list(levels)
        for unions in self.area_sums.unions:
            sums, cells = unions.sum_members(levels), result[unions.level_index]
            if (is_new := ~np.isin(sums.rows, cells.rows)).any():
                cells = concatenate_rows([cells, sums.select_rows(is_new)], np.zeros(2, np.int64))
                result[unions.level_index] = cells.select_rows(np.argsort(cells.rows))
        return result

    def derive_totals(self, counts: Sequence[TableCounts]) -> list[DetailCounts]:
        """Return by level all totals that the `counts` of each table determine."""
        return self.add_area_sums([level[0] for level in self.merge_counts(counts, keeps_partial_sums=False)])

    def extract_counts(self, merged: TableCounts, table_index: int) -> list[LevelCounts]:
        """Return the counts of one table in its own layout, from a result of `merge_counts`."""
        table, (first, last) = self.tables[table_index], self._group_starts[table_index : table_index + 2].tolist()
        result = []
        for level in table.levels:
            index, details = self._find_level(level), []
            for query in table.queries:
                node = next(node for node in self.determined[table_index] if is_equivalent(self.queries[node], query))
                cells = _project_cells(
                    merged[index][node].slice_groups(first, last, len(level)), self.queries[node], query
                )
                details.append(_reorder_areas(cells, self.levels[index], level))
            result.append(details)
        return result

    @cached_property
    def _group_starts(self) -> Ints:
        return np.cumsum([0, *(len(table.groups) for table in self.tables)])

    def _find_level(self, level: Level) -> int:
        return [other.name for other in self.levels].index(level.name)

    def _expand_counts(self, table_index: int, counts: TableCounts, keeps_partial_sums: bool) -> list[LevelCounts]:
        table, nodes = self.tables[table_index], self.determined[table_index]
        empty = [np.zeros((0, query.size), np.int64) for query in self.queries]
        result = [[DetailCounts(np.zeros(0, np.int64), cells, cells) for cells in empty] for _ in self.levels]
        listed = set(map(self._find_level, table.levels))
        for level, details in zip(table.levels, counts, strict=True):
            index = self._find_level(level)
            for node in nodes:
                detail = next(i for i, query in enumerate(table.queries) if query.is_refinement_of(self.queries[node]))
                cells = _project_cells(details[detail], table.queries[detail], self.queries[node])
                result[index][node] = _reorder_areas(cells, level, self.levels[index])
        for index in reversed(range(len(self.levels))):
            children = [child for child in sorted(listed) if self.links[child].parent_level == index]
            if index in listed or not children:
                continue
            listed.add(index)
            for node in nodes:
                parent_rows = [self.links[child].get_parent_rows(result[child][node].rows) for child in children]
                all_rows = np.arange(len(table.groups) * len(self.levels[index]))
                rows = np.unique(np.concatenate(parent_rows)) if node else all_rows
                root = result[0][node] if keeps_partial_sums else None
                result[index][node] = _sum_children(result[children[0]][node], self.links[children[0]], rows, root)
        return result


@dataclass(frozen=True, eq=False)
class TableUnions:
    """The `unions` of a release, that of persons first. Of their common levels, `spine_count` are on the spine."""

    unions: Sequence[TableUnion]
    spine_count: int

    @classmethod
    def from_design(cls, adaptive: AdaptiveDesign, *, is_as_stated: bool = False) -> Self:
        """Merge the tables of each unit. Unpooled tables are in no union.

        With `is_as_stated`, the tables share only the details and areas that `adaptive.version` states, for checks.
        """
        design, merge = (
            adaptive.design,
            merge_nested_details if is_as_stated and adaptive.version < 4 else merge_details,
        )
        selected = [design.get_level(level.name) for table in adaptive.tables for level in table.levels]
        by_unit = ([table for table in adaptive.tables if table.unit == unit] for unit in (PERSONS, HOUSEHOLDS))
        first, *others = adaptive.tables
        levels, links = link_levels(design.hierarchy, selected) if others else (first.levels, first.links)
        spine_count = sum(level in selected for level in design.hierarchy.spine)
        has_sums = adaptive.is_pooled and (adaptive.version >= 4 or not is_as_stated)
        area_sums = find_area_sums(levels, spine_count) if has_sums else AreaSums()
        unions = [
            TableUnion(tables, levels, links, *merge([table.queries for table in tables]), area_sums)
            for tables in by_unit
            if tables and adaptive.is_pooled
        ]
        return cls(unions, spine_count)

    @cached_property
    def area_tree(self) -> tuple[AreaTree, list[Level]] | None:
        """The result of `build_area_tree`, or None if the sums along the links imply those of all unions of areas."""
        for union in self.unions[:1]:
            if not all(item.is_implied(union.links, self.spine_count) for item in union.area_sums.list_partitions()):
                return build_area_tree(union.levels, union.links, self.spine_count)
        return None

    @cached_property
    def householder_groups(self) -> dict[int, Ints]:
        """For groups of persons, the groups of households whose householders they contain. Can raise `InputError`."""
        if len(self.unions) < 2:
            return {}
        persons, households = (union.groups.groups for union in self.unions)
        with prefix_errors("adaptive: the groups of all tables together"):
            subgroups, count = derive_relations(GroupList([*households, *persons])).subgroups, len(households)
        return {group - count: others[others < count] for group, others in subgroups.items() if group >= count}

    def compute_household_bounds(self, person_totals: Sequence[DetailCounts], levels: Sequence[Level]) -> list[Floats]:
        """Return by level the fewest persons in any group that contains a group of households, [group, area]."""
        (persons, households), bounds = self.unions, []
        for level, cells in zip(levels, person_totals, strict=True):
            totals = np.full((len(persons.groups), len(level)), np.inf)
            totals.flat[cells.rows] = cells.counts[:, 0]
            bounds.append(limits := np.full((len(households.groups), len(level)), np.inf))
            for group, contained in self.householder_groups.items():
                limits[contained] = np.minimum(limits[contained], totals[group])
        return bounds


def _project_cells(cells: DetailCounts, source: Query, target: Query) -> DetailCounts:
    """Return `cells` of `source` in those of `target`, which it refines."""
    if source is target:
        return cells
    columns = target.map_cells_from(source)
    variances = sum_columns(convert_to_variances(cells.margins), columns, target.size)
    margins = convert_to_margins(variances)
    return DetailCounts(cells.rows, sum_columns(cells.counts, columns, target.size), margins)


def _reorder_areas(cells: DetailCounts, source: Level, target: Level) -> DetailCounts:
    """Return `cells` with the areas of `source` in the order of `target`."""
    if source.codes.equals(target.codes):
        return cells
    groups, areas = np.divmod(cells.rows, len(source))
    rows = groups * len(source) + CodeList(target.codes).find_exact_indices(source.codes)[areas]
    return cells._replace(rows=rows).select_rows(np.argsort(rows))


def _sum_children(children: DetailCounts, link: AreaLinks, rows: Ints, root: DetailCounts | None) -> DetailCounts:
    """Return the sums of `children` in the parent `rows`. Without the counts of the `root`, drop partial sums."""
    positions = np.searchsorted(rows, link.get_parent_rows(children.rows))
    groups, areas = np.divmod(rows, len(link.is_covered))
    child_counts = np.bincount(link.parents, minlength=len(link.is_covered))[areas]
    is_complete = link.is_covered[areas] & (np.bincount(positions, minlength=len(rows)) == child_counts)
    variances = sum_rows(convert_to_variances(children.margins), positions, len(rows))
    if root is not None:  # what a sum lacks is then spread over its cells in the proportions of the root
        variances[~is_complete] += root.get_counts(groups[~is_complete]) + 1
    margins = convert_to_margins(variances)
    sums = DetailCounts(rows, sum_rows(children.counts, positions, len(rows)), margins)
    return sums.select_rows(is_complete) if root is None else sums
