"""The public design of a table of adaptive detail: its groups, its nested queries and its levels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np

from geography import Hierarchy, Level
from geography.arrays import split_batches
from geography.hierarchy import group_leaves
from pipeline.errors import InputError, prefix_errors, suggest_name
from pipeline.estimation.adaptive.problem import AreaLinks, DetailChain
from pipeline.estimation.adaptive.relations import GroupRelations
from pipeline.methods.adaptive.group_file import read_code_sets
from pipeline.methods.adaptive.groups import CodeColumns, GroupList
from pipeline.methods.adaptive.relations import derive_relations
from pipeline.methods.adaptive.settings import AdaptiveSettings, AdaptiveTableSettings, GroupListSettings
from pipeline.model import HOUSEHOLDS, PERSONS, Design, Query, Table
from pipeline.model.design import validate_file_names
from pipeline.model.records import Column
from pipeline.model.table import MARGIN

MAX_AREAS = 1_000_000  # in all levels of a table
MAX_CELLS = 2_000  # of the finest detail
MAX_GROUP_CELLS = 20_000_000  # areas times cells of the finest detail
MAX_ROWS = 1_000_000_000  # groups times areas
COUNT, MARGIN_OF_ERROR = "count", "margin_of_error"
_RESERVED_NAMES = ("group", "match", "detail", MARGIN_OF_ERROR, "estimate", "standard_error", "low", "high")
# Groups times areas, and that times the finest cells. Priors are learned by batch, so the estimates depend on these.
_BATCH_ROWS, _BATCH_CELLS = 500_000, 12_000_000


@dataclass(frozen=True, eq=False)
class AdaptiveTable:
    """A validated table.

    Attributes:
        householders: The total of the householders if it counts households, and otherwise None.
        queries: The query of each detail, from the total.
        levels: The spine levels from the coarsest, then the off-spine levels. Areas are ordered by parent.
        links: For each level, its parents in the finest earlier spine level that contains its areas.
    """

    name: str
    settings: AdaptiveTableSettings
    groups: GroupList
    householders: Query | None
    queries: Sequence[Query]
    levels: Sequence[Level]
    links: Sequence[AreaLinks]

    @classmethod
    def from_settings(cls, name: str, settings: AdaptiveTableSettings, groups: GroupList, design: Design) -> Self:
        """Resolve `settings` against `design`, or raise `InputError`."""
        householders = design.households.householders if settings.unit == HOUSEHOLDS else None
        if settings.unit == HOUSEHOLDS and not householders:
            remedy = 'Under [data], write a filter such as householder = { relationship = "1" }'
            raise InputError(
                f"a household is in the groups of its householder, so data.householder is needed. {remedy}"
            )
        with prefix_errors("details"):
            queries = _parse_details(settings.details, design, is_of_households=settings.unit == HOUSEHOLDS)
        with prefix_errors("levels"):
            selected = [design.get_level(level_name) for level_name in settings.levels]
            if empty := [level.name for level in selected if not len(level)]:
                raise InputError(f"{empty[0]} has no areas. Drop it")
            _validate_size(sum(map(len, selected)), len(groups), queries[-1].size)
        return cls(name, settings, groups, householders, queries, *link_levels(design.hierarchy, selected))

    @property
    def unit(self) -> str:
        """The universe that it counts."""
        return self.settings.unit

    @property
    def file_name(self) -> str:
        """The path of its file, relative to public/."""
        return f"tables/{self.name}.parquet"

    @property
    def measurement_file_name(self) -> str:
        """The path of its published measurements, relative to public/."""
        return f"measurements/adaptive/{self.name}.parquet"

    @cached_property
    def detail_chain(self) -> DetailChain:
        """How the cells of `queries` nest."""
        pairs = pairwise([self.queries[0], *self.queries])
        return DetailChain([coarse.map_cells_from(fine) for coarse, fine in pairs])

    @cached_property
    def relations(self) -> GroupRelations:
        """The inequalities among `groups`. Raises `InputError` if they are too complex."""
        with prefix_errors(f"adaptive.tables.{self.name}: groups"):
            return derive_relations(self.groups)

    @cached_property
    def batches(self) -> list[tuple[int, int]]:
        """The ranges of code sets that are measured, estimated and stored together."""
        row_count = min(_BATCH_ROWS, _BATCH_CELLS // self.queries[-1].size)
        return list(split_batches(self.groups.set_starts, row_count // sum(map(len, self.levels))))


@dataclass(frozen=True, eq=False)
class AdaptiveDesign:
    """All tables of adaptive detail of a release, with `settings` in which every group list is explicit.

    Attributes:
        version: As in `AdaptiveSettings`; 1 for a manifest that states none.
    """

    design: Design
    settings: AdaptiveSettings
    tables: Sequence[AdaptiveTable]
    version: int

    @classmethod
    def from_settings(cls, settings: AdaptiveSettings, design: Design) -> Self:
        """Resolve `settings`, whose group files `inline_group_files` has read, or raise `InputError`."""
        code_lists, group_lists, tables = _create_code_lists(settings), {}, []
        for name, group_list in settings.groups.items():
            with prefix_errors(f"adaptive.groups.{name}"):
                group_lists[name] = GroupList.from_sets(group_list.sets, code_lists)
        with prefix_errors("adaptive.tables"):
            validate_file_names([*(table.name for table in design.published_tables), *settings.tables])
        for name, table in settings.tables.items():
            with prefix_errors(f"adaptive.tables.{name}"):
                if name == "total" or name in design.schema:
                    raise InputError("a query has this name, so `query` could not tell them apart. Rename the table")
                if table.groups not in group_lists:
                    raise InputError(
                        f"groups: there is no list {table.groups!r}. {suggest_name(table.groups, group_lists)}"
                    )
                if settings.estimator == "pooled" and (root := design.hierarchy.spine[0].name) not in table.levels:
                    raise InputError(f"levels: pooling starts from the level {root}. Add it")
                tables.append(AdaptiveTable.from_settings(name, table, group_lists[table.groups], design))
        return cls(design, settings, tables, settings.version)

    @classmethod
    def from_public_settings(cls, step_settings: Mapping[str, object], design: Design) -> Self | None:
        """Return the design in a table step's public settings, or None if it has no such tables."""
        if "adaptive" not in step_settings:
            return None
        settings = AdaptiveSettings.from_mapping(step_settings["adaptive"], "adaptive")
        adaptive = cls.from_settings(settings, design)
        return adaptive if "version" in settings.model_fields_set else replace(adaptive, version=1)

    @property
    def is_pooled(self) -> bool:
        """Whether the counts are non-negative, and add up across areas."""
        return self.settings.estimator == "pooled"

    @property
    def columns(self) -> dict[str, Column]:
        """The code columns to read, by their key in `Records.arrays`."""
        code_lists = (code_list for table in self.tables for code_list in table.groups.code_lists)
        return {key: column for code_list in code_lists for key, column in code_list.columns.items()}

    @property
    def finest_tables(self) -> tuple[Table, ...]:
        """Each table at its finest detail, with the levels of `design`."""
        return tuple(
            Table(
                table.name,
                table.queries[-1],
                tuple(self.design.get_level(level.name) for level in table.levels),
                universe=table.settings.unit,
            )
            for table in self.tables
        )

    def get_bounding_queries(self, unit: str, queries: Sequence[Query]) -> tuple[str, Sequence[Query]]:
        """Return a universe, and the query of its protected counts that bounds each of `queries` of `unit`.

        The first is the total. Where no ordinary table counts households, only that has a bound: the persons.
        """
        if unit == PERSONS or HOUSEHOLDS in self.design.universes:
            return unit, queries
        return PERSONS, [self.design.schema.parse_query("total")]

    def is_bound(self, universe: str, query: Query, level: Level) -> bool:
        """Whether the protected counts of `query` of `universe` bound the groups at `level`.

        The total does. Other cells may be unmeasured, unless an ordinary table, an exact invariant or the microdata
        determine them.
        """
        if not query.axes:
            return True
        design = self.design
        sources = [(table.query, table.levels) for table in design.tables if table.universe == universe]
        if universe == PERSONS:
            sources += [(exact.query, (exact.level,)) for exact in design.exact_invariants]
            sources += (
                [(design.schema.detailed, (design.hierarchy.finest,))] if design.sections.output.microdata else []
            )
        levels = (
            source for finer, source_levels in sources if finer.is_refinement_of(query) for source in source_levels
        )
        return any(design.hierarchy.nest_level(source, design.get_level(level.name)) is not None for source in levels)

    def get_attribute_names(self, table: AdaptiveTable) -> list[str]:
        """Return the attributes that the details of `table` divide, each of which is a column of its file."""
        return [self.design.schema.attributes[axis.attribute].name for axis in table.queries[-1].axes]

    def is_suppressed(self, level: Level) -> bool:
        """Whether small totals are withheld at `level`, as the Census Bureau does below the state."""
        exempt_names = [upper.name for upper in self.design.hierarchy.spine[:2]]
        return not self.is_pooled and self.settings.suppress and level.name not in exempt_names


def inline_group_files(step_settings: Mapping[str, Any], config_directory: Path) -> Mapping[str, Any]:
    """Return `step_settings` with the sets of each group file instead of its path, as the manifest publishes them."""
    if "adaptive" not in step_settings:
        return step_settings
    settings = AdaptiveSettings.from_mapping(step_settings["adaptive"], "adaptive")
    code_lists, groups = _create_code_lists(settings), dict(settings.groups)
    for name, group_list in settings.groups.items():
        if group_list.path:
            groups[name] = GroupListSettings(sets=read_code_sets(group_list, config_directory, code_lists))
    return {**step_settings, "adaptive": settings.model_copy(update={"groups": groups})}


def _create_code_lists(settings: AdaptiveSettings) -> dict[str, CodeColumns]:
    code_lists = {}
    for name, code_list in settings.codes.items():
        with prefix_errors(f"adaptive.codes.{name}"):
            code_lists[name] = CodeColumns.from_settings(name, code_list)
    return code_lists


def _parse_details(texts: Sequence[str], design: Design, *, is_of_households: bool) -> list[Query]:
    queries = [design.schema.parse_query(text, members_only=is_of_households) for text in ("total", *texts)]
    for coarse, fine in pairwise(queries):
        for axis in fine.axes:
            if design.schema.attributes[axis.attribute].is_of_household != is_of_households:
                unit = "households" if is_of_households else "persons"
                raise InputError(f"the table counts {unit}, and {axis.name} is not one of their attributes. Drop it")
        if any(fine.groups[axis.attribute].min() < 0 for axis in fine.axes):
            raise InputError(f"{fine.name!r} has a grouping that omits categories. Add a group for them")
        if not fine.is_refinement_of(coarse) or fine.size == coarse.size:
            cause = f"{fine.name!r} does not subdivide the cells of {coarse.name!r}"
            raise InputError(f"{cause}. List nested queries from the coarsest, without the total")
        if fine.size > MAX_CELLS:
            raise InputError(f"{fine.name!r} has {fine.size:,} cells; the limit is {MAX_CELLS:,}. Use groupings")
        for axis in fine.axes:
            if (name := design.schema.attributes[axis.attribute].name) in _RESERVED_NAMES:
                raise InputError(f"the attribute {name!r} has the name of another column of the table. Rename it")
            if MARGIN in axis.labels:
                raise InputError(f"sums are labelled {MARGIN!r}, and so is a category of {axis.name}. Rename it")
    return queries


def _validate_size(area_count: int, group_count: int, cell_count: int) -> None:
    for name, value, limit in (
        ("areas", area_count, MAX_AREAS),
        ("areas times groups", area_count * group_count, MAX_ROWS),
        ("areas times cells", area_count * cell_count, MAX_GROUP_CELLS),
    ):
        if value > limit:
            raise InputError(f"the table has {value:,} {name}; the limit is {limit:,}. Drop the finest level")


def link_levels(hierarchy: Hierarchy, selected: Sequence[Level]) -> tuple[list[Level], list[AreaLinks]]:
    """Return `AdaptiveTable.levels` and `AdaptiveTable.links` for the `selected` levels."""
    levels, links = list[Level](), list[AreaLinks]()
    for level in (level for level in hierarchy.levels if level in selected):
        link = AreaLinks(None, np.zeros(len(level), np.int64), np.ones(1, bool))
        for index, parent in reversed(list(enumerate(levels))):
            if parent in hierarchy.spine and (nested := hierarchy.find_containing_level(level, parent)):
                parents = nested.map_leaves_to_areas()
                is_covered = np.bincount(parents, np.diff(level.starts), len(parent)) == np.diff(parent.starts)
                link = AreaLinks(index, parents, is_covered)
                break
        if (np.diff(link.parents) < 0).any():
            order = np.argsort(link.parents, kind="stable")
            new_areas = np.append(np.argsort(order), -1)[level.map_leaves_to_areas()]
            level, link = (
                group_leaves(level.name, level.codes.gather(order), new_areas),
                replace(link, parents=link.parents[order]),
            )
        levels.append(level)
        links.append(link)
    return levels, links
