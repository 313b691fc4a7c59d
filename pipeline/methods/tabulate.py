"""Tabulation with no further protection: the table step of a release that has only record steps."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, override

from pipeline.config.base import Section
from pipeline.model import PERSONS, Design
from pipeline.model.counts import Aggregator
from pipeline.model.dataset import Dataset
from pipeline.model.records import WEIGHT, WEIGHT_UNITS
from pipeline.privacy.keys import Key
from pipeline.steps.magnitude import create_sum_aggregator, validate_magnitude
from pipeline.steps.noise_model import EXACT_CELLS, NoiseModel
from pipeline.steps.protocols import (
    ALL_INVARIANT_TYPES,
    MethodSummary,
    ProtectedTables,
    StepContext,
    TableProperties,
    TableStep,
)


class TabulateSettings(Section):
    """The amount to sum in each cell, if any."""

    magnitude: str | None = None


class Tabulate(TableStep):
    """Counts the records that the record steps return, with each survey weight rounded to an integer."""

    summary = MethodSummary(
        "Tabulation",
        "The tables are exact counts of the records that the earlier steps leave. This step adds no protection.",
    )
    has_backing_records = is_plain_tabulation = supports_weights = True
    uses_key = False

    def __init__(self, settings: Mapping[str, Any], design: Design, config_directory: Path) -> None:
        self.magnitude, self.design = TabulateSettings.from_mapping(settings).magnitude, design
        validate_magnitude(design, self.magnitude)

    @classmethod
    @override
    def get_properties(cls, public_settings: Mapping[str, Any], design: Design) -> TableProperties:
        return TableProperties(True, True, ALL_INVARIANT_TYPES, sums="magnitude" in public_settings)

    @override
    def get_public_settings(self) -> dict[str, Any]:
        return {"magnitude": self.magnitude} if self.magnitude else {}

    @override
    def get_repeat_conditions(self) -> Mapping[str, object]:
        output = self.design.sections.output
        return {"public-use columns": sorted(output.public_use)} if output.public_use else {}

    @override
    def get_noise_model(self) -> NoiseModel:
        return EXACT_CELLS

    @override
    def protect_tables(self, dataset: Dataset, key: Key, context: StepContext) -> ProtectedTables:
        records = dataset.persons

        def create_aggregator(universe: str) -> Aggregator:
            if WEIGHT not in records.arrays:
                return Aggregator(self.design, records, records.get_unit_counts(universe))
            return Aggregator(self.design, records, (records.get_weights(universe) + WEIGHT_UNITS // 2) // WEIGHT_UNITS)

        aggregators = {universe: create_aggregator(universe) for universe in self.design.counted_universes}
        sums = create_sum_aggregator(self.design, records, self.magnitude) if self.magnitude else None
        return ProtectedTables(
            counts=lambda table: aggregators[table.universe].iterate_table_levels(table),
            sums=None if sums is None else sums.iterate_table_levels,
            histograms={PERSONS: aggregators[PERSONS]},
        )
