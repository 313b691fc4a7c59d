"""Unbiased random rounding: a count is rounded up with probability remainder / base, and otherwise down."""

from collections.abc import Iterator, Mapping
from itertools import permutations, product
from pathlib import Path
from typing import Annotated, Any, NamedTuple, override

import numpy as np
from pydantic import Field

from geography import Histogram, Level
from geography.arrays import Bools, Ints
from pipeline.config.base import NonNegativeInt, Section
from pipeline.errors import InputError
from pipeline.model import Design, Table
from pipeline.model.counts import create_aggregators
from pipeline.model.dataset import Dataset
from pipeline.model.records import Records
from pipeline.privacy.keys import Key
from pipeline.steps.cell_keys import KeyedCells, RecordKeys
from pipeline.steps.coverage import DEFAULT_MIN_COUNT
from pipeline.steps.noise_model import NoiseModel, create_rounding_model
from pipeline.steps.protocols import (
    MethodSummary,
    ProtectedTables,
    StepContext,
    StepSettings,
    TableProperties,
    TableStep,
)
from pipeline.steps.related_attributes import list_published_attributes, validate_distinct_columns, validate_no_joins

# From this base, a total determines a small count only if 9 or more cells all round in the least likely direction.
_MIN_UNAUDITED_BASE = 5


class RoundSettings(Section):
    """The keys of a rounding step: every published count is a multiple of `base`."""

    base: Annotated[NonNegativeInt, Field(ge=2, le=1_000_000)]


class CellRound(TableStep):
    """The base of the steps that round each cell to a multiple of `base` on its own. The tables are not additive."""

    def __init__(self, settings: StepSettings, design: Design, config_directory: Path) -> None:
        self.base, self.design = RoundSettings.from_mapping(settings).base, design

    @classmethod
    @override
    def get_properties(cls, public_settings: StepSettings, design: Design) -> TableProperties:
        return TableProperties(False, True, ("zero",), multiple_of=RoundSettings.from_mapping(public_settings).base)

    @override
    def get_public_settings(self) -> dict[str, Any]:
        return {"base": self.base}


class RandomRound(CellRound):
    """Rounds each cell to an adjacent multiple of `base` by its cell key."""

    summary = MethodSummary(
        "Random rounding",
        "Each count is rounded up or down at random to a multiple of the base. A multiple, including 0, does not "
        "change.",
    )

    @override
    def validate_publishable(self) -> None:
        # With base 5, a count of 5 persons in households of five can only be one household.
        validate_no_joins(self.design, self.design.households.size_names)
        if self.base < _MIN_UNAUDITED_BASE:  # the audit relates the groupings of one attribute, and not two attributes
            validate_distinct_columns(self.design, list_published_attributes(self.design))

    @override
    def get_repeat_conditions(self) -> Mapping[str, object] | None:
        if self.base < _MIN_UNAUDITED_BASE:
            return None  # the audit covers one release
        # `RecordKeys.from_run_key` indexes the records by the positions of their areas and categories in these lists.
        attributes = [(item.column, item.values, item.bins) for item in self.design.schema.attributes]
        hierarchy = self.design.hierarchy
        areas = [level.codes.to_list() for level in (hierarchy.finest, *hierarchy.second_geographies)]
        return {"base": self.base, "attributes": attributes, "areas": areas}

    @override
    def get_noise_model(self) -> NoiseModel:
        return create_rounding_model(self.base, is_keyed=True)

    @override
    def protect_tables(self, dataset: Dataset, key: Key, context: StepContext) -> ProtectedTables:
        # By cell key, since the same persons rounded in opposite directions in two cells would reveal a narrower range.
        keys = RecordKeys.from_run_key(dataset.persons, key)
        cells = KeyedCells(self.design, dataset.persons, keys)

        def round_levels(table: Table) -> Iterator[Histogram]:
            for true, cell_keys in cells.iterate_table_levels(table):
                remainders = true.counts % self.base
                is_rounded_up = cell_keys * self.base < remainders * keys.modulus
                yield true.with_counts(true.counts - remainders + self.base * is_rounded_up)

        return ProtectedTables(round_levels)

    @override
    def validate_result(self, records: Records, protected: ProtectedTables) -> None:
        """Raise `InputError` if a small count follows from a margin, from a coarser level or from a coarser table.

        A rounded count is less than the base from the true one. If all addends of a total are at one end of their
        ranges while the total is at the opposite end of its range, only the true counts add up.
        """
        if self.base >= _MIN_UNAUDITED_BASE:
            return
        aggregators, cells = create_aggregators(self.design, records), {}
        for table in self.design.tables:
            true_levels = aggregators[table.universe].iterate_table_levels(table)
            for level, true, rounded in zip(table.levels, true_levels, protected.counts(table), strict=True):
                errors = rounded.expand_counts(true) - true.counts
                cells[table, level] = _RoundedCells(true, errors == self.base - 1, errors == 1 - self.base)
        for (table, level), (total_table, total_level) in product(cells, repeat=2):
            if (nested := self.design.hierarchy.nest_level(level, total_level)) is None:
                continue
            for total_cells in _iterate_cell_maps(table, total_table):
                if _has_determined_count(cells[table, level], cells[total_table, total_level], total_cells, nested):
                    cause = f"determine a count below {DEFAULT_MIN_COUNT} in the table {table.name}"
                    remedy = "Run it again, which draws another rounding; raise base; or use controlled_round"
                    raise InputError(f"random_round: the rounded totals {cause}. {remedy}")


class _RoundedCells(NamedTuple):
    """The non-empty cells of one table at one level. The masks follow `true.counts`."""

    true: Histogram
    is_at_lower_bound: Bools
    is_at_upper_bound: Bools


def _iterate_cell_maps(table: Table, total_table: Table) -> Iterator[Ints]:
    """Yield, for each aggregation of `table`, the cell of `total_table` that contains each cell, or -1."""
    if table is total_table:
        yield np.arange(table.size)
        for axis in range(len(table.shape)):
            for fine, coarse in permutations(table.get_layers(axis, with_repeats=True), 2):
                cell_map = np.full(table.shape[axis], -1)
                cell_map[fine[fine >= 0]] = coarse[fine >= 0]
                if (np.where(fine >= 0, cell_map[fine], -1) == coarse).all():
                    yield table.map_cells_along(axis, fine[fine >= 0], coarse[fine >= 0])
    elif table.universe == total_table.universe and table.query.is_refinement_of(total_table.query):
        total_cells = np.full(table.size, -1)
        total_inner_cells = np.append(_list_inner_cells(total_table), -1)
        total_cells[_list_inner_cells(table)] = total_inner_cells[total_table.query.map_cells_from(table.query)]
        yield total_cells


def _list_inner_cells(table: Table) -> Ints:
    """Return the indices of the cells of `table` that are not margins."""
    return np.arange(table.size).reshape(table.shape)[tuple(map(slice, table.query.shape))].reshape(-1)


def _has_determined_count(addends: _RoundedCells, totals: _RoundedCells, total_cells: Ints, nested: Level) -> bool:
    total = totals.true

    def count_addends(mask: Bools) -> Ints:
        projected = addends.true.with_counts(mask.astype(np.int64)).project_cells(total_cells, total.width)
        return projected.aggregate_leaves(nested).look_up_counts(total.areas, total.cells)

    # An empty addend is at its lower bound, 0, and never at its upper one.
    cells_per_total = np.bincount(total_cells + 1, minlength=total.width + 1)[1:]
    addend_counts = np.diff(nested.starts)[total.areas] * cells_per_total[total.cells]
    is_determined = totals.is_at_upper_bound & (count_addends(~addends.is_at_lower_bound) == 0)
    is_determined |= totals.is_at_lower_bound & (count_addends(addends.is_at_upper_bound) == addend_counts)
    return bool((is_determined & (count_addends(addends.true.counts < DEFAULT_MIN_COUNT) > 0)).any())
