"""Small count rounding as a table step.

Every base cell below `base` becomes 0 or `base`, and published cells are sums of base cells. The tables are then the
exact tables of a population without small cells, so they add up, and no small count can be derived from them.
"""

from functools import partial
from pathlib import Path
from typing import Annotated, Any, override

from pydantic import Field, StrictBool

from pipeline.config.base import NonNegativeInt, Section
from pipeline.methods.small_count_round.annealing import round_small_cells
from pipeline.model import Design
from pipeline.model.dataset import Dataset
from pipeline.privacy.keys import Key, Stream
from pipeline.steps.cell_system import CellSystem, list_slices
from pipeline.steps.protocols import (
    MethodSummary,
    ProtectedTables,
    StepContext,
    StepSettings,
    TableProperties,
    TableStep,
)
from pipeline.steps.related_attributes import validate_no_joins


class SmallCountSettings(Section):
    """Counts below `base` are rounded. With `adjust_large`, larger base cells may change to compensate."""

    base: Annotated[NonNegativeInt, Field(ge=2, le=100)] = 3
    adjust_large: StrictBool = True


class SmallCountRound(TableStep):
    """Rounds the small base cells so that the published cells change as little as possible."""

    summary = MethodSummary(
        "Small count rounding",
        "Small counts are rounded to 0 or to the base, such that the tables still add up. Many larger counts do not "
        "change.",
    )

    def __init__(self, settings: StepSettings, design: Design, config_directory: Path) -> None:
        self.settings, self.design = SmallCountSettings.from_mapping(settings), design
        list_slices(design)  # rejects tables that are not one system

    @classmethod
    @override
    def get_properties(cls, public_settings: StepSettings, design: Design) -> TableProperties:
        return TableProperties(True, True, ("zero",), min_nonzero=SmallCountSettings.from_mapping(public_settings).base)

    @override
    def get_public_settings(self) -> dict[str, Any]:
        return self.settings.model_dump()

    @override
    def validate_publishable(self) -> None:
        # A count of 5 persons in households of five can only be one household.
        validate_no_joins(self.design, self.design.households.size_names)

    @override
    def protect_tables(self, dataset: Dataset, key: Key, context: StepContext) -> ProtectedTables:
        with context.progress.track_stage("Rounding"):
            system = CellSystem(self.design, dataset.persons)
            rounded = round_small_cells(system, self.settings.base, self.settings.adjust_large, Stream(key))
        values = system.sum_by_cell(rounded)
        deviations = abs(values - system.sum_by_cell(system.base_counts))
        if len(deviations):
            context.notes.append(
                f"rounding changed the {len(deviations):,} non-empty cells by at most {deviations.max()}, and by "
                f"{deviations.mean():.3f} on average"
            )
        return ProtectedTables(partial(system.iterate_table_levels, values))
