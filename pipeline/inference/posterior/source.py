"""Reads what the posterior needs from a release."""

import tempfile
from pathlib import Path

from geography import Histogram
from pipeline.inference.posterior.model import ModelBuilder
from pipeline.model import PERSONS
from pipeline.release.reader import ReleaseReader
from pipeline.runtime.progress import Progress
from pipeline.runtime.workers import Resources
from pipeline.steps.protocols import StepContext


def create_model_builder(reader: ReleaseReader, unit: str) -> ModelBuilder:
    """Return the builder of the models of `unit`, or raise `InputError` if the release has no measurements of it."""
    measurements = reader.measurement_step.open_measurements(reader.public_directory, unit)
    values = reader.read_invariant_values()
    exact_counts = {
        exact: measurements.reorder_areas(counts, reader.design.get_level(exact.level.name))
        for exact, counts in zip(measurements.design.exact_invariants, values, strict=unit == PERSONS)
        if not exact.linked_release  # linked counts are not true counts
    }
    finest = reader.design.hierarchy.finest
    return ModelBuilder(
        measurements, exact_counts, lambda: measurements.reorder_areas(_read_estimates(reader, unit, values), finest)
    )


def _read_estimates(reader: ReleaseReader, unit: str, invariant_values: list[Histogram]) -> Histogram:
    """Return the protected counts by leaf and detailed cell. If they are not published, they are estimated again."""
    design = reader.design
    detailed = design.schema.detailed if unit == PERSONS else design.households.detailed
    if unit == PERSONS and (counts := reader.get_level_counts(detailed, design.hierarchy.finest)) is not None:
        return counts
    with tempfile.TemporaryDirectory() as temporary:
        context = StepContext(Path(temporary, "public"), Path(temporary), Resources(1), Progress())
        context.public_directory.mkdir()
        protected = reader.measurement_step.estimate_tables(reader.public_directory, invariant_values, context)
        return protected.histograms[unit].get_leaf_counts(detailed)
