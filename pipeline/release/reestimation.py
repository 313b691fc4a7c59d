"""`estimate`: a release from published measurements alone, tallyveil's or another system's."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

from geography import Histogram
from pipeline.config.base import Section
from pipeline.errors import InputError
from pipeline.estimation.problem import build_structure, make_problem
from pipeline.estimation.tree import Estimation, Estimator
from pipeline.methods.registry import EXTERNAL_METHOD, get_table_step_class
from pipeline.methods.sequence import StepSequence
from pipeline.model import PERSONS, Design, Query
from pipeline.model.counts import Counts
from pipeline.model.measurements import Layout, Measurements
from pipeline.release.runner import publish_release, write_release
from pipeline.runtime.progress import Progress
from pipeline.runtime.workers import Resources, start_workers
from pipeline.steps.protocols import MeasurementStep, ProtectedTables, StepContext
from pipeline.storage.contents import ReleaseDescription
from pipeline.storage.directory import lock_release_directory
from pipeline.storage.manifest import MARKER
from pipeline.verification.verifier import verify_public_directory

_LARGE_JOB = 50_000  # blocks


class ExternalMeasurements(Measurements, Protocol):
    """Noisy measurements that another system drew, read from the directory `root`."""

    root: Path
    design: Design
    queries: list[Query]
    layouts: list[Layout]
    exact_values: list[Histogram]
    notes: list[str]

    def partition_large_files(self, directory: Path) -> None:
        """Copy into `directory` any file that would otherwise be read many times."""


class _EstimatorSettings(Section):
    estimator: Estimator = "bayes"


class EstimationTask(NamedTuple):
    """What the new release will state, and the function that estimates its tables."""

    description: ReleaseDescription
    estimate_tables: Callable[[StepContext], ProtectedTables]


def run_estimation(task: EstimationTask, output_directory: Path, resources: Resources, progress: Progress) -> None:
    """Estimate, write, verify and publish the release of `task`."""
    with lock_release_directory(output_directory) as directory:
        directory.validate_unused()
        directory.erase_secrets()  # an interrupted estimate may have been of other measurements
        staging_directory = directory.create_staging_directory()
        context = StepContext(staging_directory, directory.confidential_directory, resources, progress)
        write_release(task.description, task.estimate_tables(context), context)
        verify_public_directory(context.public_directory, progress, resources)
        publish_release(directory, context)


def prepare_release(
    public_directory: Path, overrides: dict[str, str], resources: Resources, progress: Progress
) -> EstimationTask:
    """Verify the release in `public_directory`, and prepare to estimate it again with `overrides` of its settings."""
    source, _ = verify_public_directory(public_directory, progress, resources)
    if not source.properties.files:
        raise InputError(f"{public_directory}: has no measurements. TopDown writes them if publish_measurements = true")
    if source.adaptive and source.adaptive.tables[0].measurement_file_name not in source.properties.files:
        remedy = "TopDown writes them if publish_measurements = true"
        raise InputError(f"{public_directory}: has adaptive tables, whose measurements are not published. {remedy}")
    if source.properties.sums:
        raise InputError(
            f"{public_directory}: has sums, which were fitted to its counts and are not among the measurements"
        )
    design, manifest, invariant_values = source.design, source.manifest, source.read_invariant_values()
    steps = StepSequence([manifest.steps[-1] | manifest.implied_settings | overrides], design, public_directory)
    assert isinstance(steps.table_step, MeasurementStep)
    if steps.properties.files != source.properties.files:
        raise InputError(
            f"{public_directory}: its large queries were drawn for another family of estimators. Only a release by "
            'estimator = "entropic" has their cells on demand, and only that estimator reads them'
        )
    steps.table_step.validate_invariants(invariant_values)
    settings = [*manifest.steps[:-1], *steps.get_public_settings()]
    description = ReleaseDescription(design, steps.properties, settings, invariant_values, manifest.publishable)
    return EstimationTask(description, partial(steps.table_step.estimate_tables, public_directory, invariant_values))


def prepare_external(source: ExternalMeasurements, overrides: dict[str, str]) -> EstimationTask:
    """Prepare to estimate from `source`. tallyveil did not draw its noise, so the release states no guarantee."""
    estimator = _EstimatorSettings.from_mapping(overrides).estimator
    design, precisions = source.design, dict.fromkeys(source.queries, 0.0)
    for layout in source.layouts:
        for index, precision in zip(layout.query_indices, (1 / layout.variances).max(axis=0), strict=True):
            precisions[source.queries[index]] += precision
    structure = build_structure(design, source.queries, source.layouts)
    problem = make_problem(design, structure, source.layouts, precisions, source.exact_values)

    def estimate_tables(context: StepContext) -> ProtectedTables:
        context.notes.extend(source.notes)
        source.partition_large_files(context.checkpoint_directory / "measurements")
        is_large = len(design.hierarchy.finest) > _LARGE_JOB
        with start_workers(context.resources, is_large, context.confidential_directory) as workers:
            estimation = Estimation(problem, source, estimator)
            leaves = estimation.estimate_counts(workers, context.progress, context.checkpoint_directory)
        context.notes.extend(estimation.notes)
        persons = Counts([(design.schema.detailed, leaves)])
        return ProtectedTables(persons.iterate_table_levels, histograms={PERSONS: persons})

    properties = get_table_step_class(EXTERNAL_METHOD).get_properties({}, design)
    settings = [{"method": EXTERNAL_METHOD, "estimator": estimator}]
    is_publishable = not any((directory / MARKER).exists() for directory in (source.root, source.root.parent))
    description = ReleaseDescription(design, properties, settings, source.exact_values, is_publishable)
    return EstimationTask(description, estimate_tables)
