"""`run --check`: every check that a run makes before its noise, with all errors listed and nothing written."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import psutil

from pipeline.config.loader import Config
from pipeline.errors import InputError, VerificationError
from pipeline.model.dataset import Dataset
from pipeline.release.identity import apply_implied_settings, compute_identity
from pipeline.release.inputs import ReleaseInputs, load_design
from pipeline.release.resources import ResourceEstimate, format_bytes
from pipeline.release.runner import RunRequest
from pipeline.runtime.display import CONFIDENTIAL, render_facts
from pipeline.runtime.memory import get_available_memory
from pipeline.runtime.paths import find_existing_directory, is_writable
from pipeline.runtime.progress import Progress
from pipeline.runtime.workers import Resources, connect_optional_cluster
from pipeline.storage.directory import ReleaseDirectory
from pipeline.tabular.source import RowErrorCollector, collect_row_errors
from pipeline.verification.verifier import verify_public_directory

_CHECK_NAMES = ("config", "geography", "steps", "data", "invariants", "ledger", "folder", "disk", "memory")


@dataclass(frozen=True)
class Rehearsal:
    """The result of a preflight check. It depends on the records, so it is confidential.

    Attributes:
        faults: For each check that failed, one line for each type of error.
        passed: For each check that passed, what it found.
    """

    faults: dict[str, list[str]] = field(default_factory=dict)
    passed: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = []
        for name in dict.fromkeys([*_CHECK_NAMES, *self.passed, *self.faults]):
            if name in self.faults:
                lines += [f"FAULT: {name}", *(f"  {line}" for line in self.faults[name])]
            elif name in self.passed:
                lines.append(f"ok: {name}: {self.passed[name]}" if self.passed[name] else f"ok: {name}")
            else:
                lines.append(f"not checked until the errors are corrected: {name}")
        verdict = "The run would be refused, or would fail." if self.faults else "The run can go ahead."
        return "\n".join([*lines, f"{verdict} No noise was drawn."])

    def _repr_html_(self) -> str:
        faults = [(f"FAULT: {name}", line) for name, lines in self.faults.items() for line in lines]
        passed = [(f"ok: {name}", text) for name, text in self.passed.items()]
        return render_facts(str(self).splitlines()[-1], [CONFIDENTIAL, *faults, *passed])


@dataclass(frozen=True)
class _Checklist(Rehearsal):
    row_errors: RowErrorCollector = field(kw_only=True)

    @contextmanager
    def run_check(self, name: str) -> Iterator[None]:
        """An error ends the check called `name`, and is recorded with the row errors that were collected."""
        error_lines = []
        try:
            yield
        except (InputError, VerificationError, OSError) as error:
            error_lines = str(error).splitlines()
        if lines := [*self.row_errors.pop_summaries(), *error_lines]:
            self.faults[name] = lines
            self.passed.pop(name, None)
        else:
            self.passed.setdefault(name, "")


def run_preflight(request: RunRequest, progress: Progress) -> Rehearsal:
    """Run each check whose prerequisites passed."""
    with progress.track_stage("Reading and checking"), collect_row_errors() as row_errors:
        _check_request(checks := _Checklist(row_errors=row_errors), request)
    return Rehearsal(checks.faults, checks.passed)


def _check_request(checks: _Checklist, request: RunRequest) -> None:
    directory = config = geography = inputs = dataset = None
    with checks.run_check("folder"):
        directory = ReleaseDirectory(request.output_directory)
        if not directory.is_started:
            directory.validate_unused()
        if not is_writable(request.output_directory):
            raise InputError(f"{request.output_directory}: cannot be written as a directory. Choose another")
    will_publish = request.seed is None and not (directory and directory.is_finished)
    if request.resources.scheduler:
        with checks.run_check("cluster"), connect_optional_cluster(request.resources, request.output_directory):
            pass
    with checks.run_check("config"):
        config = Config.from_source(request.config)
    if config:
        with checks.run_check("geography"):
            geography = load_design(config, request.geography)
            checks.passed["geography"] = f"{len(geography[1].hierarchy.finest):,} finest areas"
    if config and geography:
        with checks.run_check("steps"):
            inputs = ReleaseInputs.from_steps(config, *geography, config.sections.protect)
            if directory:
                inputs = apply_implied_settings(inputs, directory)
            if will_publish:
                inputs.validate_publishable()
            checks.passed["steps"] = f"{inputs.steps.method}; guarantee: {inputs.steps.properties.guarantee or 'none'}"
    if inputs is None:
        return
    with checks.run_check("data"):
        dataset = inputs.read_dataset(request.data, request.housing)
        checks.passed["data"] = f"{int(dataset.persons.counts.sum()):,} people"
    if dataset is not None:
        with checks.run_check("invariants"):
            inputs.validate_dataset(dataset, request.seed is not None)
        _check_stored_state(checks, request, inputs, dataset, directory)
    _check_machine(checks, request, ResourceEstimate(inputs, dataset.persons if dataset else None))


def _check_stored_state(
    checks: _Checklist, request: RunRequest, inputs: ReleaseInputs, dataset: Dataset, directory: ReleaseDirectory | None
) -> None:
    """Check what the release directory and the ledger hold already."""
    key = None
    if directory and directory.is_started:
        with checks.run_check("folder"):
            directory.validate_same_run(identity := compute_identity(inputs, dataset, request.seed, directory))
            if directory.is_finished:
                verify_public_directory(directory.public_directory, Progress(), Resources(workers=1))
            else:
                key = directory.read_secrets(dataset, identity["input"])[1]
            checks.passed["folder"] = "it holds this run, " + ("finished" if directory.is_finished else "to resume")
    with checks.run_check("ledger"):
        checks.passed["ledger"] = "nothing would be charged"
        if request.seed is None and not (directory and directory.is_finished):
            registration = request.create_registration(inputs, dataset)
            checks.passed["ledger"] = registration.validate_run(key or registration.choose_key())


def _check_machine(checks: _Checklist, request: RunRequest, estimate: ResourceEstimate) -> None:
    def compare_bytes(name: str, required: float, available: float, adjective: str, remedy: str) -> None:
        message = f"about {format_bytes(required)} is needed, and {format_bytes(available)} is {adjective}"
        checks.passed[name] = message
        if required > available:
            raise InputError(f"{message}. {remedy}")

    with checks.run_check("disk"):
        free_bytes = shutil.disk_usage(find_existing_directory(request.output_directory)).free
        compare_bytes("disk", estimate.disk, free_bytes, "free", "Free some space")
    with checks.run_check("memory"):
        available = get_available_memory() + psutil.Process().memory_info().rss
        peak_memory = estimate.get_peak_memory(estimate.limit_workers(request.resources))
        compare_bytes("memory", peak_memory, available, "available", "Try --memory")
