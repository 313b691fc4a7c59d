"""Coarsening as a table step."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, override

import numpy as np

from geography import Histogram, Level
from geography.arrays import Bools, Ints
from pipeline.errors import InputError, prefix_errors
from pipeline.methods.coarsen.areas import EMPTY, AreaUnits, map_to_parents
from pipeline.methods.coarsen.boundaries import find_adjacent_areas
from pipeline.methods.coarsen.category_tree import CategoryTree
from pipeline.methods.coarsen.components import Component, find_components
from pipeline.methods.coarsen.levels import LevelChain
from pipeline.methods.coarsen.ranges import LevelParts, build_ranges, locate_persons, select_anchors, subtract_located
from pipeline.methods.coarsen.settings import MIN_PUBLISHABLE_DECOY_RATE, CoarsenSettings
from pipeline.methods.coarsen.split_rule import SplitRule
from pipeline.methods.coarsen.splits import choose_splits
from pipeline.methods.coarsen.tables import build_table
from pipeline.model import PERSONS, Design, Table
from pipeline.model.counts import Aggregator
from pipeline.model.dataset import Dataset
from pipeline.model.invariant import BoundInvariant, ExactInvariant, StructuralZero
from pipeline.model.merged import RANGE_COLUMNS, MergedTable, find_first_members, get_ranges_file
from pipeline.privacy.keys import Key
from pipeline.steps.protocols import (
    MethodSummary,
    NullMeaning,
    PlanSection,
    ProtectedTables,
    StepContext,
    StepSettings,
    TableProperties,
    TableStep,
)
from pipeline.steps.related_attributes import list_published_attributes, validate_distinct_columns
from pipeline.tabular.boundaries import read_boundaries

MAX_RANGE_ROWS = 50_000_000  # of one table


class Coarsen(TableStep):
    """Publishes true counts of merged areas and categories, from which no count below the threshold follows."""

    summary = MethodSummary(
        "Coarsening",
        "Areas and categories are merged until no small count is published. This step adds no noise.",
    )
    supported_universes = frozenset([PERSONS])

    def __init__(self, settings: StepSettings, design: Design, config_directory: Path) -> None:
        self.settings, self.design = CoarsenSettings.from_mapping(settings), design
        for table in design.tables:
            if table.universe != PERSONS or table.is_join:
                raise InputError(f"coarsen cannot protect households, which the table {table.name} uses. Drop it")
            if table.zeros:
                raise InputError(f"coarsen lists no zeros. Drop zeros = true from the table {table.name}")
            if self.settings.ranges and (taken := set(RANGE_COLUMNS) & set(table.query.identity)):
                raise InputError(
                    f"ranges: an axis of the table {table.name} has the column name {min(taken)}. Rename it"
                )
            if self.settings.ranges and (row_count := table.size * sum(map(len, table.levels))) > MAX_RANGE_ROWS:
                cause = f"the table {table.name} has {row_count:,} cells, and the limit is {MAX_RANGE_ROWS:,}"
                raise InputError(f"ranges: {cause}. Drop levels, or ranges")
        with prefix_errors("ordered"):
            ordered_names = [design.schema.get_attribute(name).name for name in self.settings.ordered]
        self._chain, self._components = LevelChain.from_design(design), find_components(design, ordered_names)
        self._adjacency: dict[Level, Ints] = {}
        for name, section in self.settings.boundaries.items():
            with prefix_errors(f"boundaries.{name}"):
                if (level := design.get_level(name)) not in self._chain.nested:
                    raise InputError("the level is not published, or crosses another level. Drop its boundaries")
                self._adjacency[level] = find_adjacent_areas(read_boundaries(section, config_directory, level), level)
        self.warnings = [
            f"boundaries.{level.name}: {isolated_count:,} areas have no neighbour, and merge in order of code"
            for level, pairs in self._adjacency.items()
            if (isolated_count := len(level) - len(np.unique(pairs)))
        ]
        digests = (hashlib.sha256(pairs.tobytes()).hexdigest() for pairs in self._adjacency.values())
        self.confidential_inputs = "".join(digests)

    @classmethod
    @override
    def get_properties(cls, public_settings: StepSettings, design: Design) -> TableProperties:
        settings = CoarsenSettings.from_mapping(public_settings)
        has_filter = any(groups.min() < 0 for table in design.tables for groups in table.query.groups)
        has_filter |= any(item.positions.min() < 0 for table in design.tables for item in table.subtotals)
        has_gap = any(len(level.leaves) < level.leaf_count for table in design.tables for level in table.levels)
        nulls: NullMeaning = "withheld" if has_filter or has_gap else "none"
        files = tuple(get_ranges_file(table.name) for table in design.tables if settings.ranges)
        return TableProperties(
            True, True, ("exact", "zero"), nulls=nulls, files=files, merged_threshold=settings.threshold
        )

    @override
    def get_public_settings(self) -> dict[str, Any]:
        return self.settings.model_dump(mode="json", exclude={"boundaries", "decoy_rate"})

    @override
    def validate_publishable(self) -> None:
        validate_distinct_columns(self.design, list_published_attributes(self.design))
        if self.settings.decoy_rate < MIN_PUBLISHABLE_DECOY_RATE:
            raise InputError(
                f"coarsen: with decoy_rate = {self.settings.decoy_rate}, each merge would show that a count is below "
                f"the threshold. Use {float(MIN_PUBLISHABLE_DECOY_RATE)} or more, or run with --seed"
            )

    @override
    def get_plan_sections(self) -> list[PlanSection]:
        names = [attribute.name for attribute in self.design.schema.attributes]
        rows = [
            {
                "tables": ", ".join(table.name for table in component.tables),
                "attributes": ", ".join(names[hierarchy.attribute_index] for hierarchy in component.hierarchies),
                "cells": component.query.size,
            }
            for component in self._components
        ]
        caption = "Tables that are coarsened together. Later attributes lose their detail first."
        return [PlanSection("coarsening", caption, rows)]

    @override
    def get_plan_warnings(self) -> list[str]:
        cause = "crosses another level, so its counts are sums of smaller units, with only the detail common to those"
        return [f"{level.name} {cause}" for level in self._chain.crossing]

    @override
    def can_preserve_invariant(self, invariant: ExactInvariant | StructuralZero | BoundInvariant) -> bool:
        return isinstance(invariant, StructuralZero) or invariant in self._chain.invariants

    @override
    def validate_dataset(self, dataset: Dataset) -> None:
        if 0 < dataset.persons.counts.sum() < self.settings.threshold:
            cause = f"the data have fewer persons than threshold = {self.settings.threshold}"
            raise InputError(f"coarsen: {cause}, so no count can be published. Add records, or lower the threshold")

    @override
    def validate_invariants(self, invariant_values: Sequence[Histogram]) -> None:
        for invariant, values in zip(self.design.exact_invariants, invariant_values, strict=True):
            areas = values.areas[values.counts < self.settings.threshold]
            if len(areas) and invariant in self._chain.invariants:
                level = invariant.level
                raise InputError(
                    f"coarsen cannot keep the invariant: {invariant.name}, since {level.name} "
                    f"{level.codes[int(areas[0])]} is below threshold = {self.settings.threshold}. Use a coarser level"
                )

    @override
    def protect_tables(self, dataset: Dataset, key: Key, context: StepContext) -> ProtectedTables:
        settings, chain, counts = self.settings, self._chain, Aggregator(self.design, dataset.persons)
        rule = SplitRule(settings.threshold, float(settings.decoy_rate), not settings.group_disclosure, key)
        base, tables = chain.nested[-1].base, dict[Table, MergedTable]()
        with context.progress.track_stage("Coarsening", len(self._components)) as advance:
            leaf_counts = [counts.get_leaf_counts(component.query, base) for component in self._components]
            area_rule = replace(rule.derive_rule("areas"), allows_zero=True)
            units = AreaUnits.from_totals(chain, leaf_counts[0].compute_totals(), self._adjacency, area_rule)
            anchors = self._select_anchors(leaf_counts[0].compute_totals(), units, rule) if settings.ranges else None
            for index, component in enumerate(self._components):
                component_rule = rule.derive_rule("component", index)
                tables |= self._coarsen_component(component, leaf_counts[index], units, anchors, component_rule)
                advance(1)
        return ProtectedTables(lambda table: tables[table].counts.values(), merged=tables)

    @property
    def _range_step(self) -> int:
        return self.settings.range_step or self.settings.threshold + 2

    def _select_anchors(self, leaf_totals: Ints, units: AreaUnits, rule: SplitRule) -> Bools:
        *_, leaf_units = units.by_leaf.values()
        return select_anchors(units.finest, leaf_units, leaf_totals, self._range_step, rule.derive_rule("anchors"))

    def _coarsen_component(
        self, component: Component, leaf_counts: Histogram, units: AreaUnits, anchors: Bools | None, rule: SplitRule
    ) -> dict[Table, MergedTable]:
        """`anchors` are those of `select_anchors`, or None without ranges."""
        root_counts = leaf_counts.merge_areas(np.array([0, len(leaf_counts)]))
        tree = CategoryTree.from_root_counts(component, root_counts, rule.derive_rule("root"))
        node_counts = leaf_counts.project_cells(tree.leaf_of_cell, len(tree.boxes) + 1)
        published = {level for table in component.tables for level in table.levels}
        root, crossing = self._chain.nested[0], [level for level in self._chain.crossing if level in published]
        required = {root, *published, *(list(units.by_leaf)[-1:] if crossing else ())}
        parts: dict[Level | None, Histogram] = {}
        splits, leaf_parents = None, units.by_leaf[root]
        for depth, (level, leaf_units) in enumerate(units.by_leaf.items()):
            if level in required:
                counts = _sum_areas(node_counts, leaf_units, len(level) if level else leaf_units.max() + 1)
                parents = map_to_parents(leaf_units, leaf_parents)
                splits, parts[level] = choose_splits(tree, counts, parents, splits, rule.derive_rule("level", depth))
                leaf_parents = leaf_units
        level_parts = _add_crossing_parts(crossing, units, parts)
        tables = {table: build_table(table, tree.boxes, level_parts, units.by_area) for table in component.tables}
        if anchors is None:
            return tables
        levels = {level: LevelParts(values, units.by_leaf[level]) for level, values in parts.items()}
        candidates = _sum_candidates(leaf_counts, list(parts)[-1], units, anchors)
        located = locate_persons(tree, candidates, [*levels.values()], self._range_step, rule.derive_rule("ranges"))
        rests = {level: subtract_located(tree, values, located) for level, values in levels.items()}
        level_rests = _add_crossing_parts(crossing, units, rests)
        return {
            table: replace(
                merged, ranges=build_ranges(table, component, tree.boxes, located, level_rests, units.by_area)
            )
            for table, merged in tables.items()
        }


def _sum_candidates(leaf_counts: Histogram, level: Level | None, units: AreaUnits, anchors: Bools) -> Histogram:
    """Return the counts that ranges down to `level` may locate, at the first leaf of each area."""
    areas, is_candidate = units.finest, anchors
    if level and level is not list(units.by_leaf)[-1]:
        # Finer units of another component can straddle the areas of a merged unit, and would limit their totals.
        areas, area_units = level.map_leaves_to_areas(), units.by_area[level]
        is_candidate = np.bincount(area_units)[area_units[areas]] == 1
    return _sum_areas(leaf_counts, np.where(is_candidate, find_first_members(areas), -1), len(leaf_counts))


def _add_crossing_parts(
    crossing: Sequence[Level], units: AreaUnits, parts: Mapping[Level | None, Histogram]
) -> dict[Level, Histogram]:
    level_parts = {level: _sum_crossing_parts(level, units, parts) for level in crossing}
    return level_parts | {level: values for level, values in parts.items() if level}


def _sum_areas(counts: Histogram, groups: Ints, group_count: int) -> Histogram:
    """Sum the areas of `counts` by `groups`, and drop those whose group is negative."""
    order = np.argsort(groups, kind="stable")
    starts = np.searchsorted(groups[order], np.arange(group_count + 1))
    return counts.sum_groups(order[starts[0] :], starts - starts[0])


def _sum_crossing_parts(level: Level, units: AreaUnits, parts: Mapping[Level | None, Histogram]) -> Histogram:
    """Return the parts of each unit of the crossing `level`, from the largest units of the chain that lie within it."""
    targets, width = units.covering[level].copy(), next(iter(parts.values())).width
    keys, counts = [units.unknown[level] * width + width - 1], [np.ones_like(units.unknown[level])]
    for chain_level, level_parts in parts.items():
        leaves = np.flatnonzero(targets != EMPTY)
        leaf_units = units.by_leaf[chain_level][leaves]
        unit_targets = np.full(len(level_parts), -1)
        unit_targets[leaf_units] = targets[leaves]
        unit_targets[leaf_units[unit_targets[leaf_units] != targets[leaves]]] = -1
        targets[leaves[unit_targets[leaf_units] >= 0]] = EMPTY
        sums = _sum_areas(level_parts, unit_targets, len(level))
        keys.append(sums.areas * width + sums.cells)
        counts.append(sums.counts)
    return Histogram.from_keys(np.concatenate(keys), np.concatenate(counts), len(level), width)
