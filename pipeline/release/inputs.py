"""From a config to a checked design, steps and records. Nothing here draws noise or writes a file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from geography.arrays import Ints
from pipeline.config.loader import Config, ConfigSource
from pipeline.errors import InputError, prefix_errors
from pipeline.model import HOUSING_UNITS, PERSONS
from pipeline.model.counts import Aggregator
from pipeline.model.dataset import Dataset
from pipeline.model.design import Design, list_unit_columns, validate_geography_names
from pipeline.model.invariant import find_bound_violation
from pipeline.model.records import WEIGHT
from pipeline.readers.areas import AreaList, read_areas, read_second_geography
from pipeline.readers.records import RecordReader
from pipeline.release.linked import read_linked_values, resolve_linked_releases
from pipeline.runtime.workers import Workers
from pipeline.steps.protocols import StepSettings
from pipeline.tabular.source import InputSource, collect_or_raise
lazy from pipeline.methods.sequence import StepSequence
lazy from pipeline.readers.housing_units import read_housing_units
lazy from pipeline.release.further_release import list_linked_entries, validate_budget
lazy from pipeline.storage.ledger import sum_rho

_MIN_INFORMATIVE_TOTAL = 10  # smaller totals can match a count of housing units by chance
CONFIDENTIAL_GEOGRAPHY_MESSAGE = (
    "the geography is the confidential file itself. The list of areas is published, and one taken from the records "
    "shows which areas are inhabited. Use a public list"
)


def load_design(config: Config, geography: InputSource | None) -> tuple[AreaList, Design]:
    """Read the public lists of areas, with `geography` overriding the config's file, and build the design."""
    sections = config.sections
    with prefix_errors(config.label):
        validate_geography_names(sections)
    source = config.get_input_source("geography", geography)
    second_sections = sections.geography.second.items()
    second = {name: config.resolve_path(section.path, f"geography.second.{name}") for name, section in second_sections}
    area_paths = [*second.values(), *([config.resolve_path(sections.geography.path, "")] if geography is None else [])]
    record_paths = [file.path for file in (sections.data, sections.housing) if file and file.path]
    if any(config.resolve_path(path, "").resolve() in map(Path.resolve, area_paths) for path in record_paths):
        raise InputError(f"{config.label}: {CONFIDENTIAL_GEOGRAPHY_MESSAGE}")
    areas = read_areas(source, sections.geography, list_unit_columns(sections))
    name_columns, names, levels = sections.geography.names, dict(areas.names), []
    for name, section in second_sections:
        level, level_names = read_second_geography(second[name], name, section, name_columns.get(name))
        levels.append(level)
        if level_names is not None:
            names[name] = level_names
    area_names = pl.concat(names[name] for name in sorted(names)) if names else None
    hierarchy = replace(areas.hierarchy, second_geographies=tuple(levels), area_names=area_names)
    with prefix_errors(config.label):
        return areas, Design(resolve_linked_releases(sections, config.directory), hierarchy, areas.units)


@dataclass(frozen=True, eq=False)
class ReleaseInputs:
    """All that can be known without opening the confidential file."""

    config: Config
    areas: AreaList
    design: Design
    steps: StepSequence
    reader: RecordReader

    @classmethod
    def from_config(cls, source: ConfigSource, geography: InputSource | None) -> ReleaseInputs:
        """Load the config and the public geography, and build the steps."""
        config = Config.from_source(source)
        return cls.from_steps(config, *load_design(config, geography), config.sections.protect)

    @classmethod
    def from_steps(
        cls, config: Config, areas: AreaList, design: Design, protect: Sequence[StepSettings], in_study: bool = False
    ) -> ReleaseInputs:
        """Build the steps of `protect`. With `in_study`, allow what only a study may try."""
        data = config.sections.data
        with prefix_errors(config.label):
            steps = StepSequence(protect, design, config.directory, in_study, bool(data.weight))
            is_weighted = bool(data.weight) or any(step.adds_weights for step in steps.record_steps)
            if is_weighted and not steps.table_step.supports_weights:
                remedy = "Drop data.weight" if data.weight else "Give the sample weights = false"
                raise InputError(f"{steps.method_names[-1]} cannot protect weighted counts. {remedy}")
            if is_weighted and not in_study and (design.exact_invariants or design.bounds):
                raise InputError("exact invariants and bounds count records, so weighted tables cannot keep them")
            if not is_weighted and not in_study and WEIGHT in design.sections.output.public_use:
                raise InputError("output.public_use lists weight, but there is no data.weight and no sample")
            return cls(config, areas, design, steps, RecordReader(data, design, areas, steps.columns))

    @property
    def warnings(self) -> list[str]:
        """The steps' warnings, which follow from public inputs alone."""
        return [warning for step in self.steps.all_steps for warning in step.warnings]

    def validate_publishable(self) -> None:
        """Raise `InputError` if the config alone makes an unseeded run invalid."""
        with prefix_errors(self.config.label):
            self.steps.validate_publishable()
            if guarantee := self.steps.properties.guarantee:
                linked = list_linked_entries(self.design)
                validate_budget(guarantee.rho - sum_rho(linked), linked, self.config.sections.data)

    def read_dataset(
        self,
        data: InputSource | None,
        housing: InputSource | None = None,
        threads: int = 1,
        cluster: Workers | None = None,
    ) -> Dataset:
        """Read each universe's file, or the frame that overrides it."""
        source = self.config.get_input_source("data", data)
        records = {PERSONS: self.reader.read_records(source, bool(self.steps.record_steps), threads, cluster)}
        if section := self.config.sections.housing:
            source = self.config.get_input_source("housing", housing)
            records[HOUSING_UNITS] = read_housing_units(source, section, self.design, self.areas)
        elif housing is not None:
            raise InputError(f"{self.config.label}: a housing frame was given, but there is no [housing] section")
        return Dataset(records)

    def validate_dataset(self, dataset: Dataset, is_seeded: bool) -> Dataset:
        """Make every check that needs the records, and return `dataset` with its invariant values."""
        records = dataset.persons
        if not is_seeded and not len(records):
            raise InputError(f"{self.config.label}: the data have no persons, so the release would be empty")
        design, counts = self.design, Aggregator(self.design, records)
        for bound in design.bounds:
            if violation := find_bound_violation(bound, counts.get_leaf_counts(bound.query), design.hierarchy.finest):
                remedy = "Correct the records or the count of units, or widen per_unit"
                message = f"in the data, {violation.explanation}. {remedy}"
                collect_or_raise(self.areas.create_error(violation.areas, message))
        if hint := design.sections.geography.size_hint:
            totals = counts.get_leaf_counts(design.schema.parse_query("total")).compute_totals()
            _validate_size_hint(design.unit_counts[hint], totals, hint)
        with prefix_errors(self.config.label):
            invariant_values = [
                read_linked_values(design, exact, is_seeded)
                if exact.linked_release
                else counts.get_level_counts(exact.query, exact.level)
                for exact in design.exact_invariants
            ]
        dataset = replace(dataset, invariant_values=invariant_values)
        for step in self.steps.all_steps:
            step.validate_records(records)
        if not self.steps.record_steps:
            self.steps.table_step.validate_dataset(dataset)
        with prefix_errors(self.config.label):
            self.steps.table_step.validate_invariants(invariant_values)
        return dataset


def _validate_size_hint(hint: Ints, totals: Ints, column: str) -> None:
    """The hint is published, so it must not be the totals, even rescaled, rounded or a little out of date."""
    is_large, is_same = totals >= _MIN_INFORMATIVE_TOTAL, hint == totals
    is_copy = any(mask.any() and is_same[mask].mean() > share for mask, share in ((is_large, 0.5), (totals > 0, 0.9)))
    can_fit_line = len(np.unique(totals[is_large])) >= _MIN_INFORMATIVE_TOTAL
    if is_copy or (can_fit_line and _is_linear(totals[is_large], hint[is_large])):
        cause = f"the column {column} repeats the confidential totals, and a hint is published without protection"
        raise InputError(f"geography.size_hint: {cause}. Name a public count, such as housing units")


def _is_linear(x: Ints, y: Ints) -> bool:
    """Whether 90% of the points lie within 1 of a line with a nonzero slope. The fit is robust to outliers."""
    order, half = np.argsort(x), len(x) // 2
    runs, rises = (values[order[-half:]] - values[order[:half]] for values in (x, y))
    slope = np.median(rises[runs > 0] / runs[runs > 0])
    residuals = np.abs(y - slope * x - np.median(y - slope * x))
    is_inlier = residuals <= np.quantile(residuals, 0.9)
    if not np.ptp(x[is_inlier]):
        return False
    line = np.polynomial.Polynomial.fit(x[is_inlier], y[is_inlier], 1).convert()
    return bool(abs(line(1) - line(0)) >= 0.1 and (np.abs(y - line(x)) < 1).mean() >= 0.9)
