"""Verifies every declared property of a release from its published files alone."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import polars as pl

from geography import Histogram, Level
from pipeline.errors import VerificationError
from pipeline.methods.registry import get_table_step_class
from pipeline.model import Design, Table
from pipeline.runtime.progress import Progress, ProgressCallback
from pipeline.runtime.workers import Resources, Workers, start_file_workers, start_threads
from pipeline.steps.protocols import TableProperties, TableStep, VerifiableStep
from pipeline.storage import contents
from pipeline.storage.manifest import MANIFEST, MARKER, Manifest, compute_checksums, read_manifest
from pipeline.storage.table_reader import (
    LazyLevels,
    LevelHistograms,
    TableFile,
    create_code_lists,
    read_table,
    read_tables,
)
from pipeline.tabular.csv_writer import encode_csv
from pipeline.tabular.parquet import read_partitions
from pipeline.tabular.parsing import CodeList
lazy from pipeline.certificate.page import CERTIFICATE, check_certificate, validate_certificate_version
lazy from pipeline.methods.adaptive.table import AdaptiveDesign
lazy from pipeline.methods.sequence import iterate_record_steps
lazy from pipeline.runtime.display import describe_publishable, render_facts
lazy from pipeline.storage.merged_tables import read_merged_tables
lazy from pipeline.storage.populated import list_populated_files, read_populated_flags
lazy from pipeline.storage.public_use import check_public_use
lazy from pipeline.verification.adaptive import check_adaptive_tables
lazy from pipeline.verification.additivity import Marginals
lazy from pipeline.verification.households import check_households
lazy from pipeline.verification.joins import check_joins, check_member_rules
lazy from pipeline.verification.merged import check_merged_tables
lazy from pipeline.verification.properties import PropertyChecker, check_housing_units

type _FileReader = Callable[[Mapping[str, Table]], Iterator[tuple[str, Table, list[LazyLevels]]]]


@dataclass(frozen=True)
class Verification:
    """The result of a successful `verify`. A release that fails a check raises `VerificationError` instead.

    Attributes:
        publishable: Whether the manifest marks the release as publishable, which a seeded one is not.
        checked: A description of each check that passed.
        not_shown: The invariants that the tables are too coarse to show in full.
    """

    publishable: bool
    checked: tuple[str, ...]
    not_shown: tuple[str, ...]

    def _repr_html_(self) -> str:
        facts = [("Publishable", describe_publishable(self.publishable)), *(("ok", text) for text in self.checked)]
        return render_facts("Verified", [*facts, *(("Not visible in full", text) for text in self.not_shown)])


@dataclass(frozen=True, eq=False)
class StoredRelease:
    """The files that `manifest` declares in `public_directory`. Tables are read when they are needed."""

    public_directory: Path
    manifest: Manifest
    design: Design

    @property
    def step_class(self) -> type[TableStep]:
        """The class of the step that made the tables."""
        return get_table_step_class(self.manifest.last_step[0])

    @cached_property
    def properties(self) -> TableProperties:
        """The properties of the tables, as the table step declares them."""
        return self.step_class.get_properties(self.manifest.last_step[1], self.design)

    @cached_property
    def files(self) -> dict[str, Table]:
        """Each published table, by its relative path."""
        return contents.get_table_files(self.design, self.properties)

    @cached_property
    def codes(self) -> dict[Level, CodeList]:
        """The sorted area codes of each level."""
        return create_code_lists(self.design.hierarchy)

    @cached_property
    def adaptive(self) -> AdaptiveDesign | None:
        """The tables of adaptive detail, if there are any."""
        settings = self.manifest.last_step[1]
        return AdaptiveDesign.from_public_settings(settings, self.design) if "adaptive" in settings else None

    def count_measures(self, table: Table) -> int:
        """Return 2 if `table` has sums besides its counts, and otherwise 1."""
        return 1 + contents.has_sums(self.design, self.properties, table)

    def read_measures(self, table: Table) -> list[LevelHistograms]:
        """Read the counts of `table` by level, and then any sums."""
        name = f"tables/{table.name}.parquet"
        return read_table(self.public_directory / name, self.files[name], self.codes, self.count_measures(table))

    def read_invariant_values(self) -> list[Histogram]:
        """Read the values of each exact invariant, by area and cell."""
        directory, files = self.public_directory, contents.get_invariant_files(self.design)
        return [read_table(directory / name, table, self.codes)[0][table.levels[0]] for name, table in files.items()]


def verify_public_directory(
    public_directory: Path, progress: Progress, resources: Resources
) -> tuple[StoredRelease, Verification]:
    """Check every file in `public_directory` against the manifest, or raise `VerificationError`."""
    manifest = read_manifest(public_directory)
    validate_certificate_version(public_directory, manifest)
    with translate_read_errors(), progress.track_stage("Verifying", len(manifest.tables)) as advance:
        check_checksums(public_directory, manifest)
        release = StoredRelease(public_directory, manifest, contents.read_design(public_directory, manifest))
        design, step, properties = release.design, release.step_class, release.properties
        if key := manifest.find_difference(Manifest.from_design(design, manifest.steps, properties)):
            raise VerificationError(f"{MANIFEST}: its {key} does not follow from the method and its parameters")
        record_steps = [
            step_class(settings, design, public_directory)
            for step_class, settings in iterate_record_steps(manifest.steps)
            if issubclass(step_class, VerifiableStep)
        ]
        _check_file_list(release, record_steps)
        checked = ["every file matches its checksum, and there is no other file"]
        checked += step.check_files(manifest.last_step[1], design, public_directory)

        with (
            start_file_workers(resources, public_directory) as workers,
            start_threads(resources.thread_count) as threads,
        ):
            read_files = partial(_read_files, release, workers, threads)
            passed, not_shown = _check_tables(release, record_steps, read_files, advance)
        passed += check_certificate(public_directory, manifest)
    return release, Verification(manifest.publishable, (*checked, *passed), tuple(not_shown))


def _read_files(
    release: StoredRelease, workers: Workers, threads: Workers, tables: Mapping[str, Table]
) -> Iterator[tuple[str, Table, list[LazyLevels]]]:
    """Yield the name, table and measures of each of `tables`. `workers` parse them, and `threads` will sum them."""
    files = []
    for name, table in tables.items():
        measure_count = release.count_measures(table) if name in release.files else 1
        files.append(TableFile(release.public_directory / name, table, measure_count, name == contents.MICRODATA))
    for (name, table), measures in zip(tables.items(), read_tables(files, release.codes, workers), strict=True):
        for by_level in measures:
            by_level.update({level: replace(values, run_tasks=threads.run_tasks) for level, values in by_level.items()})
        yield name, table, measures


def _check_tables(
    release: StoredRelease, record_steps: Sequence[VerifiableStep], read_files: _FileReader, advance: ProgressCallback
) -> tuple[list[str], list[str]]:
    """Return the passed checks of the tables and records, and the invariants that they are too coarse to show."""
    design, properties, directory = release.design, release.properties, release.public_directory
    if properties.merged_threshold:
        merged = read_merged_tables(directory, design)
        passed, not_shown = check_merged_tables(design, merged, release.read_invariant_values(), properties)
        advance(len(design.tables))
        for record_step in record_steps:
            passed += record_step.check_result(directory, lambda *_: None)
        return passed, not_shown
    checker = PropertyChecker(design, properties, release.step_class.has_backing_records)
    own_tables = {name: table for name, table in release.files.items() if design.get_universe(table).has_own_records}
    tables = {contents.MICRODATA: contents.create_microdata_table(design)} if design.sections.output.microdata else {}
    by_size = sorted(release.files.items(), key=lambda named: -named[1].query.size)
    tables |= {name: table for name, table in by_size if name not in own_tables}
    for name, table, measures in read_files(tables):
        checker.add_table(name, table, measures[: 1 + properties.sums])
        advance(name != contents.MICRODATA)
    invariants = read_files(contents.get_invariant_files(design))
    exact = [Marginals(name, table.query, design.hierarchy, counts) for name, table, (counts,) in invariants]
    passed, not_shown = checker.finish_checks(exact)
    passed += check_joins(design, properties, release.read_measures)
    passed += check_member_rules(design, checker.counts) if properties.joins_follow_rules else []
    if release.adaptive:
        passed += check_adaptive_tables(release.adaptive, directory, [*checker.counts, *exact])
    passed += check_public_use(directory, design) if design.sections.output.public_use else []
    get_counts = checker.get_level_counts if release.step_class.is_plain_tabulation else lambda *_: None
    for record_step in record_steps:
        passed += record_step.check_result(directory, get_counts)
    occupancy = None
    for name, table, measures in read_files(own_tables):
        own_design = design.get_record_design(design.get_universe(table))
        PropertyChecker(own_design, properties).add_table(name, table, measures)
        finest = design.hierarchy.finest
        residents = checker.get_level_counts(design.housing.residents, finest) if design.housing else None
        check_housing_units(design, occupancy := measures[0][finest].to_histogram(), residents)
        passed.append("housing units add up across levels, and to the public count of units")
        (not_shown if residents is None else passed).append("occupied units agree with the residents of each area")
    if properties.households_agree:
        agreed, hidden = check_households(design, checker.counts, occupancy)
        passed, not_shown = passed + agreed, not_shown + hidden
    return passed, not_shown


@contextmanager
def translate_read_errors() -> Iterator[None]:
    """Raise `VerificationError` for any error that reading a damaged release causes in the block."""
    try:
        yield
    except (
        pl.exceptions.PolarsError,
        pl.exceptions.PanicException,
        FileNotFoundError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
    ) as error:
        raise VerificationError(f"the release is damaged: {type(error).__name__}: {error}") from error


def check_checksums(public_directory: Path, manifest: Manifest) -> None:
    """Raise `VerificationError` if a file is missing, has changed, or is not listed in `manifest`."""
    expected, actual = manifest.checksums, compute_checksums(public_directory)
    for name in sorted({*expected, *actual}):
        if name not in actual:
            raise VerificationError(f"{name} is missing")
        if expected.get(name) != actual[name]:
            raise VerificationError(f"{name} {'has changed' if name in expected else 'is not in the manifest'}")


def _check_file_list(release: StoredRelease, record_steps: Sequence[VerifiableStep]) -> None:
    manifest, design, properties = release.manifest, release.design, release.properties
    if manifest.publishable is not (MARKER not in manifest.checksums):
        raise VerificationError(f"{MANIFEST} and {MARKER} disagree on whether the release is publishable")
    copies = contents.get_csv_files(design, properties)
    expected = {MARKER, *copies, *contents.list_extra_files(design, properties), *release.files}
    expected.update(contents.get_geography_files(design), contents.get_invariant_files(design))
    expected.update(contents.list_record_files(design), *(step.public_files for step in record_steps))
    expected.update(list_populated_files(design), [CERTIFICATE] if manifest.certificate_version else [])
    for name in design.sections.output.populated:
        read_populated_flags(release.public_directory, design.get_level(name))
    for name in manifest.checksums:
        if name not in expected and name.rpartition("/")[0] not in expected:
            raise VerificationError(f"{name} is not a file that this release publishes")
    for name, source in copies.items():
        digest = hashlib.sha256()
        for text in encode_csv(read_partitions(release.public_directory / source)):
            digest.update(text)
        if digest.hexdigest() != manifest.checksums.get(name):
            raise VerificationError(f"{name} does not repeat {source}")
    if mismatches := contents.find_geography_mismatches(design, release.public_directory, with_names=True):
        raise VerificationError(f"{mismatches[0]} does not list each area once, in order, with only its columns")
