"""Methods that studies compare with. A small count can be derived from their tables, so they are never publishable."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, override

import numpy as np
from pydantic import Field

from geography import Histogram
from geography.arrays import Ints
from pipeline.config.base import NonNegativeInt, Section
from pipeline.errors import InputError, prefix_errors
from pipeline.methods.random_round import CellRound
from pipeline.model import NULL, PERSONS, Design, Table
from pipeline.model.counts import Aggregator, create_aggregators
from pipeline.model.dataset import Dataset
from pipeline.model.table import validate_dense_size
from pipeline.privacy.keys import Key
from pipeline.steps.noise_model import NoiseModel, convert_to_log
from pipeline.steps.protocols import (
    MethodSummary,
    ProtectedTables,
    StepContext,
    StepSettings,
    TableProperties,
    TableStep,
)

_REMEDY = "Use it in a study or with --seed, and publish with"


class NearestRound(CellRound):
    """Rounds each cell to the nearest multiple of `base`, and halves upward."""

    summary = MethodSummary(
        "Rounding to the nearest multiple",
        "A baseline for studies. Small counts can be derived from its tables.",
    )
    uses_key = False

    @override
    def validate_publishable(self) -> None:
        cause = "nearest_round is not publishable, since the ranges of a total and its cells can determine a count"
        raise InputError(f"{cause}. {_REMEDY} controlled_round or coarsen")

    @override
    def get_noise_model(self) -> NoiseModel:
        return NoiseModel(lambda table, level, true, published: convert_to_log(published == self._round_counts(true)))

    @override
    def protect_tables(self, dataset: Dataset, key: Key, context: StepContext) -> ProtectedTables:
        aggregators = create_aggregators(self.design, dataset.persons)

        def round_levels(table: Table) -> Iterator[Histogram]:
            for true in aggregators[table.universe].iterate_table_levels(table):
                yield true.with_counts(self._round_counts(true.counts))

        return ProtectedTables(round_levels)

    def _round_counts(self, counts: Ints) -> Ints:
        rounded: Ints = (counts + self.base // 2) // self.base * self.base
        return rounded


class Suppress1980Settings(Section):
    """The keys of `suppress_1980`.

    Attributes:
        exempt: The attributes whose tables are never withheld: in 1980, race and Spanish origin.
        min_population: The fewest persons that a non-empty group needs for its other characteristics to be published.
        zero_below: A count below this in an exempt table is published as 0, unless it is the total of an area.
    """

    exempt: list[str] = Field(default_factory=list)
    min_population: Annotated[NonNegativeInt, Field(ge=1)] = 15
    zero_below: NonNegativeInt = 0


class Suppress1980(TableStep):
    """Withholds an area's whole table if it describes a small group, as in the 1980 US census, with no complements."""

    summary = MethodSummary(
        "Suppression as in the 1980 US census",
        "A baseline for studies. It shows small counts, and its blank cells can be derived.",
    )
    supported_universes = frozenset([PERSONS])
    uses_key = False

    def __init__(self, settings: StepSettings, design: Design, config_directory: Path) -> None:
        self.settings, self.design = Suppress1980Settings.from_mapping(settings), design
        with prefix_errors("exempt"):
            attributes = [design.schema.get_attribute(name) for name in self.settings.exempt]
        self._exempt = set(map(design.schema.attributes.index, attributes))
        for table in design.tables:
            if table.universe != PERSONS:
                raise InputError(f"suppress_1980 has no rule for households, which {table.name} counts. Drop the table")
            validate_dense_size(table)

    @classmethod
    @override
    def get_properties(cls, public_settings: StepSettings, design: Design) -> TableProperties:
        return TableProperties(False, True, ("zero",), consistent=False, nulls="withheld")

    @override
    def get_public_settings(self) -> dict[str, Any]:
        return self.settings.model_dump()

    @override
    def validate_publishable(self) -> None:
        cause = "suppress_1980 is not publishable, since it shows small counts, and its nulls follow by subtraction"
        raise InputError(f"{cause}. {_REMEDY} suppress or coarsen")

    @override
    def protect_tables(self, dataset: Dataset, key: Key, context: StepContext) -> ProtectedTables:
        aggregator, settings = Aggregator(self.design, dataset.persons), self.settings

        def suppress_levels(table: Table) -> Iterator[Histogram]:
            groups = table.query.keep_attributes(self._exempt)
            is_exempt = groups.is_refinement_of(table.query)
            has_total = (table.margins or table.size == 1) and all(labels.min() >= 0 for labels in table.query.groups)
            for level, true in zip(table.levels, aggregator.iterate_table_levels(table), strict=True):
                if is_exempt:
                    is_total = has_total & (true.cells == table.size - 1)
                    yield true.with_counts(true.counts * (is_total | (true.counts >= settings.zero_below)))
                    continue
                group_counts = aggregator.get_level_counts(groups, level)
                withheld = np.unique(group_counts.areas[group_counts.counts < settings.min_population])
                is_kept = ~np.isin(true.areas, withheld)
                null_keys = np.add.outer(withheld * table.size, np.arange(table.size)).reshape(-1)
                keys = np.append((true.areas * table.size + true.cells)[is_kept], null_keys)
                counts = np.append(true.counts[is_kept], np.full(len(null_keys), NULL))
                yield Histogram.from_keys(keys, counts, len(level), table.size)

        return ProtectedTables(suppress_levels)
