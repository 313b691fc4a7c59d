"""`run`: read and check the input, fix the key, protect, write, verify and publish. Each stage runs once."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pipeline.certificate.page import write_certificate
from pipeline.config.loader import ConfigSource
from pipeline.errors import InputError
from pipeline.model import HOUSING_UNITS, PERSONS
from pipeline.model.dataset import Dataset
from pipeline.privacy.keys import Key
from pipeline.release.executor import apply_steps, write_protected_records
from pipeline.release.identity import apply_implied_settings, compute_identity, describe_source
from pipeline.release.inputs import CONFIDENTIAL_GEOGRAPHY_MESSAGE, ReleaseInputs
from pipeline.release.publishability import validate_outcome
from pipeline.release.registration import Registration
from pipeline.release.resources import ResourceEstimate
from pipeline.runtime.memory import trim_heap
from pipeline.runtime.progress import Progress
from pipeline.runtime.workers import Resources, connect_optional_cluster, run_in_threads
from pipeline.steps.protocols import ProtectedTables, StepContext
from pipeline.storage.contents import ReleaseDescription, write_contents
from pipeline.storage.directory import ReleaseDirectory, lock_release_directory
from pipeline.storage.ledger import Ledger
from pipeline.storage.manifest import Manifest, write_manifest
from pipeline.storage.populated import write_populated_flags
from pipeline.tabular.source import InputSource
from pipeline.verification.households import check_household_counts
from pipeline.verification.properties import check_housing_units, check_person_invariants
from pipeline.verification.verifier import verify_public_directory
from pipeline.version import __version__
lazy from pipeline.release.on_demand.binding import write_binding


@dataclass(frozen=True)
class RunRequest:
    """The arguments of `run`. `data`, `geography` and `housing` replace the config's files, unless they are None."""

    config: ConfigSource
    output_directory: Path
    data: InputSource | None
    geography: InputSource | None
    housing: InputSource | None
    seed: int | None
    resources: Resources
    ledger: Ledger

    def __post_init__(self) -> None:
        if self.geography is not None and any(self.geography is frame for frame in (self.data, self.housing)):
            raise InputError(CONFIDENTIAL_GEOGRAPHY_MESSAGE)

    def create_registration(self, inputs: ReleaseInputs, dataset: Dataset) -> Registration:
        """Prepare the ledger entry of an unseeded run."""
        sources = [inputs.config.get_input_source("data", self.data)]
        if HOUSING_UNITS in dataset.records:
            sources.append(inputs.config.get_input_source("housing", self.housing))
        return Registration(self.ledger, inputs, dataset.persons, sources, self.output_directory)


class _Run:
    """A run whose input has been read and checked. `registration` is None unless it will publish."""

    def __init__(self, request: RunRequest, directory: ReleaseDirectory) -> None:
        """Make every check that needs no noise. Nothing is written."""
        inputs, is_seeded = ReleaseInputs.from_config(request.config, request.geography), request.seed is not None
        inputs = apply_implied_settings(inputs, directory)
        will_publish = not is_seeded and not directory.is_finished
        if will_publish:
            inputs.validate_publishable()
        ResourceEstimate(inputs, None).limit_workers(resources := request.resources)
        with connect_optional_cluster(resources, request.output_directory) as cluster:  # fails before budget is spent
            thread_count = 1 if resources.memory else resources.thread_count
            dataset = inputs.read_dataset(request.data, request.housing, thread_count, cluster)
        self.inputs = inputs
        self.resources = ResourceEstimate(inputs, dataset.persons).limit_workers(resources)
        tasks: list[Callable[[], Any]] = [  # the input is hashed while it is checked
            partial(inputs.validate_dataset, dataset, is_seeded),
            lambda: (compute_identity(inputs, dataset, request.seed, directory), describe_source(inputs, dataset)),
        ]
        self.dataset, (self.identity, self.source) = run_in_threads(self.resources.thread_count, tasks)
        self.registration = request.create_registration(inputs, dataset) if will_publish else None
        self.key = self.registration.choose_key() if self.registration else Key.from_seed(request.seed or 0)
        if self.registration and not directory.is_started:
            self.registration.validate_run(self.key)


def make_release(request: RunRequest, progress: Progress) -> None:
    """Make the release in `request.output_directory`, resume it, or only verify it if it is finished."""
    if not (directory := ReleaseDirectory(request.output_directory)).is_started:
        directory.validate_unused()
    elif directory.is_finished:
        directory.erase_secrets()  # in case the run was stopped just after publishing
    with progress.track_stage("Reading and checking"):
        run = _Run(request, directory)
    with lock_release_directory(request.output_directory) as directory:
        if directory.is_started:
            directory.validate_same_run(run.identity)
        else:
            directory.validate_unused()
            directory.begin_run(run.identity, run.source, run.dataset.persons, run.key)
        if directory.is_finished:
            del run.inputs, run.dataset
            verify_public_directory(directory.public_directory, progress, run.resources)
            return
        with progress.log_to_file(directory.log_path):
            _execute_run(run, directory, progress)


def _execute_run(run: _Run, directory: ReleaseDirectory, progress: Progress) -> None:
    """Each stage deletes what the next does not need, which halves a large run's memory."""
    resources, registration, steps = run.resources, run.registration, run.inputs.steps
    limits = {"workers": resources.workers, "memory": resources.memory, "scheduler": resources.scheduler}
    progress.log_event("run began", version=__version__, **limits)
    has_guarantee = bool(steps.properties.guarantee)
    dataset, key = directory.read_secrets(run.dataset, run.identity["input"], may_map=has_guarantee)
    settings, is_publishable = steps.get_public_settings(), registration is not None
    description = ReleaseDescription(steps.design, steps.properties, settings, dataset.invariant_values, is_publishable)
    context = StepContext(
        directory.create_staging_directory(),
        directory.confidential_directory,
        resources,
        progress,
        notes=run.inputs.warnings,
        is_only_protection=is_publishable and steps.table_step.is_plain_tabulation,
    )
    del run.inputs, run.dataset
    trim_heap()
    try:
        if registration:
            context.notes.extend(registration.begin_run(key))
        protected = apply_steps(steps, dataset, key.derive_subkey("replicate", 0), context)
        write_populated_flags(context.public_directory, steps.design, dataset.persons)
        if protected.records:
            write_protected_records(steps, protected.records, context)
        if registration and not registration.is_formal:
            outcome = validate_outcome(steps, dataset.persons, protected, context)
            registration.add_outcome(dataset.persons, protected.records, outcome, context.confidential_directory)
        serves_requests = steps.table_step.serves_requests
        del dataset, steps
        trim_heap()
        write_release(description, protected, context)
        del description, protected
        trim_heap()
        verify_public_directory(context.public_directory, progress, resources)
        if serves_requests:
            write_binding(directory, context.public_directory)
        if registration:
            context.notes.extend(registration.finish_run(context.public_directory))
    except InputError:
        # Without a guarantee nothing is spent before publication, so a corrected config may use the directory.
        if not has_guarantee:
            directory.abandon_run()
        raise
    publish_release(directory, context)


def write_release(description: ReleaseDescription, protected: ProtectedTables, context: StepContext) -> None:
    """Check the invariants on the counts behind the tables, and write all public files to the staging directory."""
    design, properties, step_settings, invariant_values, is_publishable = description
    if persons := protected.histograms.get(PERSONS):
        check_person_invariants(design, persons, invariant_values)
        if housing := design.housing:
            occupancy = protected.histograms[HOUSING_UNITS].get_leaf_counts(housing.design.schema.detailed)
            check_housing_units(design, occupancy, persons.get_leaf_counts(housing.residents))
    if properties.households_agree:
        check_household_counts(design, protected.histograms)
    write_contents(description, protected, context)
    manifest = Manifest.from_design(design, step_settings, properties)
    manifest = write_certificate(context.public_directory, manifest, is_publishable=is_publishable)
    write_manifest(context.public_directory, manifest, is_publishable=is_publishable)


def publish_release(directory: ReleaseDirectory, context: StepContext) -> None:
    """Store the notes and timings, and rename the verified staging directory to public/."""
    if context.notes:
        directory.notes_path.write_text("".join(f"{note}\n" for note in context.notes), encoding="utf-8")
    (directory.confidential_directory / "timings.json").write_text(json.dumps(context.progress.stage_seconds, indent=1))
    directory.publish_staged()
