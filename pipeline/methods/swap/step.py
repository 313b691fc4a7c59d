"""Targeted record swapping as a record step."""

from dataclasses import replace
from pathlib import Path
from typing import override

import numpy as np
import polars as pl

from geography import Level
from geography.arrays import Floats
from pipeline.errors import InputError, prefix_errors
from pipeline.methods.swap.households import LABEL, RISK, Households
from pipeline.methods.swap.matched_counts import iterate_matched_counts
from pipeline.methods.swap.report import report_swaps
from pipeline.methods.swap.risk import MAX_LEVEL_COUNT
from pipeline.methods.swap.selection import SwapOutcome, choose_partners
from pipeline.methods.swap.settings import SwapSettings
from pipeline.model import Design, Query
from pipeline.model.invariant import BoundInvariant, ExactInvariant, StructuralZero
from pipeline.model.records import AREA, COUNT, HOUSEHOLD, Column, Records
from pipeline.privacy.keys import Key
from pipeline.steps.coverage import Coverage
from pipeline.steps.protocols import MethodSummary, RecordStep, StepContext, StepSettings
from pipeline.steps.record_sampling import expand_to_persons, validate_splittable
from pipeline.tabular.parsing import FRACTION_UNITS, read_decimals, read_labels
from pipeline.tabular.source import RowBatch

_CARRIED = "carried:"


class Swap(RecordStep):
    """Exchanges the geography and the `carry_along` columns between pairs of matching households."""

    summary = MethodSummary(
        "Record swapping",
        "Selected households exchange their locations, and any columns that move with a location. All other "
        "households and values stay as they are.",
    )
    settings: SwapSettings
    updates_input_rows = requires_household_ids = True
    coverage = Coverage(randomised=frozenset([AREA]))

    def __init__(self, settings: StepSettings, design: Design, config_directory: Path) -> None:
        self.settings = parsed = SwapSettings.from_mapping(settings)
        self.design, schema = design, design.schema
        if len(design.hierarchy.finest) < 2:
            raise InputError("there is only one area, so no household can move")
        if (level_count := len(design.hierarchy.levels)) > MAX_LEVEL_COUNT:
            raise InputError(f"geography has {level_count} levels, and the limit is {MAX_LEVEL_COUNT}. Remove levels")
        names = [*(parsed.risk or ()), *(name for profile in parsed.similar for name in profile)]
        self.columns = {LABEL + name: Column(name, read_labels) for name in names if name not in schema}
        with prefix_errors("risk_columns"):
            for level, column in parsed.risk_columns.items():
                if design.get_level(level) is design.hierarchy.spine[0]:
                    raise InputError(f"{level} is the root, which no household can leave. Name another level")
                self.columns[RISK + level] = Column(column, _read_risk)
        with prefix_errors("adults"):
            schema.parse_query("total", parsed.adults)
        column_of = {attribute.name: attribute.column for attribute in schema.attributes}
        carried = [column_of.get(name, name) for name in parsed.carry_along]
        self.columns |= {_CARRIED + name: Column(name, _read_carried) for name in carried}
        self.carried_columns = [name.casefold() for name in carried]
        self._carries_attribute = any(column.casefold() in self.carried_columns for column in column_of.values())

    @override
    def can_preserve_counts(self, query: Query, level: Level) -> bool:
        return level is self.design.hierarchy.spine[0] and not self._carries_attribute

    @override
    def can_preserve_invariant(self, invariant: ExactInvariant | StructuralZero | BoundInvariant) -> bool:
        return not self._carries_attribute  # partners match in the counts of every invariant that a swap could change

    @override
    def validate_records(self, records: Records) -> None:
        assert records.rows is not None
        file_column = records.rows.source.columns
        per_record = [COUNT, HOUSEHOLD, *(name for name, column in records.columns.items() if column.is_per_row)]
        for name in (name for name in self.columns if name.startswith(_CARRIED)):
            if file_column[name] in map(file_column.get, per_record):
                raise InputError(f"carry_along: {self.columns[name].name} belongs to the record, not to its area")
            if HOUSEHOLD in records.arrays:
                message = "A carry_along column must be constant"
                records.validate_constant_in_households(records.arrays[name], name, message)
        if HOUSEHOLD not in records.arrays:
            validate_splittable(records)

    @override
    def transform_records(self, records: Records, key: Key, context: StepContext) -> Records:
        with context.progress.track_stage("Swapping"):
            households = Households(self.design, records if HOUSEHOLD in records.arrays else expand_to_persons(records))
            outcome = choose_partners(self.settings, self.design, households, key)
            swapped = self._exchange_columns(households, outcome)
            report_swaps(self.settings, households, outcome, swapped, context)
            if context.is_only_protection:
                levels, original = self.design.hierarchy.levels, households.records
                uncrossed = [
                    level for level in levels if np.array_equal(original.get_areas(level), swapped.get_areas(level))
                ]
                context.uncrossed_levels.append(uncrossed)
                matched_counts = iterate_matched_counts(
                    self.settings, households, outcome.partner, self.carried_columns
                )
                context.matched_counts.extend(matched_counts)
            return swapped

    def _exchange_columns(self, households: Households, outcome: SwapOutcome) -> Records:
        """Return the records with the geography and `carry_along` columns of each household's partner."""
        records, rows = households.records, households.records.rows
        assert rows is not None
        targets = np.flatnonzero((outcome.partner >= 0)[households.index_of_record])
        sources = households.heads[outcome.partner[households.index_of_record[targets]]]
        file_column = rows.source.columns
        column_names = {file_column[name] for name in file_column if name.startswith(AREA)}
        column_names |= {file_column[name] for name in self.columns if name.startswith(_CARRIED)}
        arrays = dict(records.arrays)
        for name in (name for name in arrays if name == AREA or file_column.get(name) in column_names):
            arrays[name] = arrays[name].copy()
            arrays[name][targets] = records.arrays[name][sources]
        columns = map(rows.frame.get_column, column_names)
        swapped = [column.clone().scatter(targets, column.gather(sources)) for column in columns]
        return replace(records, arrays=arrays, rows=replace(rows, frame=rows.frame.with_columns(swapped)))


def _read_risk(batch: RowBatch, column: str) -> Floats:
    integer_part, fraction = read_decimals(batch, column, 10**9)
    return integer_part + fraction / FRACTION_UNITS


def _read_carried(batch: RowBatch, column: str) -> pl.Series:
    return batch[column].cast(pl.String).fill_null("")
