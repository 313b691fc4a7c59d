"""Makes a scenario's release in memory, without publishing it."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

from geography import Histogram, Level
from pipeline.errors import prefix_errors
from pipeline.methods.sequence import StepSequence
from pipeline.metrics.advantage.knowledge import ObservedRelease
from pipeline.metrics.ground_truth import convert_to_records
from pipeline.metrics.merged import replace_with_estimates
from pipeline.model import PERSONS, Design
from pipeline.model.dataset import Dataset
from pipeline.model.table import MAX_TABLE_CELLS, Table
from pipeline.privacy.keys import Key
from pipeline.release.executor import apply_steps
from pipeline.release.published import PublishedSums, PublishedTables
from pipeline.runtime.progress import Progress
from pipeline.runtime.workers import Resources
from pipeline.steps.protocols import MeasurementStep, ProtectedTables, StepContext
from pipeline.studies.scenarios import Scenario


class RunContext(NamedTuple):
    """The directory for the temporary files of runs, and the resources of each."""

    scratch_directory: Path
    resources: Resources


@contextmanager
def simulate_release(
    scenario: Scenario, dataset: Dataset, key: Key, context: RunContext
) -> Iterator[tuple[ObservedRelease, Path]]:
    """Yield the release of `dataset`, and the directory of its files. Only its tables outlive the context."""
    steps, step = scenario.inputs.steps, scenario.inputs.steps.table_step
    with tempfile.TemporaryDirectory(dir=context.scratch_directory) as name:
        directory, measurements = Path(name), None
        with prefix_errors(scenario.name):
            protected = apply_steps(
                steps, dataset, key, StepContext(directory, directory, context.resources, Progress())
            )
        if isinstance(step, MeasurementStep) and step.publishes_measurements:
            measurements = step.open_measurements(directory)
        tables = _convert_to_published(scenario.inputs.design, steps, protected)
        yield ObservedRelease(tables, step.get_noise_model(), measurements, bool(steps.record_steps)), directory


def _convert_to_published(design: Design, steps: StepSequence, protected: ProtectedTables) -> PublishedTables:
    def cache_levels(iterate: Callable[[Table], Iterable[Histogram]]) -> Callable[[Table], dict[Level, Histogram]]:
        return cache(lambda table: dict(zip(table.levels, iterate(table), strict=True)))

    step, settings, sums = steps.table_step, steps.table_step.get_public_settings(), None
    if protected.sums:
        sums = PublishedSums(settings["magnitude"], cache_levels(protected.sums), step.get_clamp_function(settings))
    copies = protected.records if step.is_plain_tabulation else ()
    persons, detailed = protected.histograms.get(PERSONS), design.schema.detailed
    if not copies and persons and detailed.size <= MAX_TABLE_CELLS:
        copies = [convert_to_records(design, persons.get_level_counts(detailed, design.hierarchy.spine[0]))]
    synthesis = next(filter(None, (record_step.synthesis_type for record_step in steps.record_steps)), None)
    get_cells = cache_levels(protected.counts)
    published = PublishedTables(design, steps.properties, step.has_backing_records, get_cells, sums, copies, synthesis)
    return replace_with_estimates(published, protected.merged) if protected.merged else published
