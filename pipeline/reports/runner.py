"""The `report` and `score` commands: read a release and the true records, score the release, and write the results."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import polars as pl

from pipeline.config.loader import Config, ConfigSource, read_toml
from pipeline.config.metrics import MetricSettings
from pipeline.config.sections import Sections
from pipeline.errors import InputError, prefix_errors
from pipeline.metrics.ground_truth import GroundTruth
from pipeline.metrics.rows import concat_rows
from pipeline.metrics.scoring import score_release
from pipeline.metrics.specification import MetricSpecification
from pipeline.model.records import Records
from pipeline.readers.records import RecordReader
from pipeline.reports import result_files
from pipeline.reports.accuracy.area_page import AREA_PAGE, render_area_page
from pipeline.reports.accuracy.maps import read_map_boundaries
from pipeline.reports.accuracy.page import render_release_page
from pipeline.reports.accuracy.worst_areas import rank_areas
from pipeline.reports.area_results import AREAS, INDICATORS, AreaResults
from pipeline.reports.subject import CONFIG_REMEDY, Subject, open_any_release, open_own_release
from pipeline.runtime.paths import StrPath
from pipeline.runtime.progress import Progress
from pipeline.runtime.workers import Resources
from pipeline.storage.contents import GEOGRAPHY
from pipeline.storage.directory import ReleaseDirectory, lock_release_directory, write_atomically
from pipeline.storage.manifest import MANIFEST, find_public_directory
from pipeline.tabular.source import InputSource
lazy from pipeline.methods.adaptive.groups import compute_code_checksum
lazy from pipeline.metrics.adaptive import score_adaptive_tables
lazy from pipeline.readers.housing_units import read_housing_units
lazy from pipeline.reports.notebook import render_notebook_tables


@dataclass(frozen=True, eq=False)
class Report:
    """The result of `report`, `score` or `compare`. All of it is confidential.

    Attributes:
        page: The path of the HTML page.
        csv: The path of the CSV file that holds `rows`, or in a large report the coarser ones.
        metric_rows: `rows`, whose text columns may be `Enum`s.
        summary: The sentences at the top of the page.
        area_files: The content of areas.parquet and indicators.parquet, which a later report may overwrite on disk.
    """

    page: Path
    csv: Path
    metric_rows: pl.DataFrame = field(repr=False)
    summary: tuple[str, ...]
    area_files: Mapping[str, bytes] = field(default_factory=dict, repr=False)

    @cached_property
    def rows(self) -> pl.DataFrame:
        """One row for each value of each metric."""
        return self.metric_rows.cast({pl.Enum: pl.String})

    @cached_property
    def areas(self) -> pl.DataFrame | None:
        """The error of each table in each area, as in areas.parquet. A study has None."""
        return self._decode_file(AREAS)

    @cached_property
    def indicators(self) -> pl.DataFrame | None:
        """The rates and the median age of each area, as in indicators.parquet. A study has None."""
        return self._decode_file(INDICATORS)

    def _decode_file(self, name: str) -> pl.DataFrame | None:
        return pl.read_parquet(self.area_files[name]) if name in self.area_files else None

    def _repr_html_(self) -> str:
        return render_notebook_tables(self.page, self.rows, self.summary)


def report(
    release: StrPath,
    *,
    config: ConfigSource | None = None,
    data: InputSource | None = None,
    geography: InputSource | None = None,
    housing: InputSource | None = None,
    progress: bool = False,
) -> Report:
    """Score a release against its input, and write the pages and the results to its confidential directory.

    Args:
        release: The release directory, which contains `public`.
        config: Required if the input files have moved, or if `estimate` made the release.
        data: Overrides the config's source of records.
        geography: Overrides the config's list of areas.
        housing: Overrides the config's source of housing units.
        progress: Whether to display progress.
    """
    public, reporter = find_public_directory(Path(release)), Progress(progress)
    if public == Path(release):
        raise InputError(f"{release}: is a public directory, and a report is confidential. Specify its parent")
    source = ReleaseDirectory(public.parent).read_source()
    with reporter.track_stage("Reading and checking"):
        run_config = _load_stored_config(source, Path(release)) if config is None else Config.from_source(config)
        if source:
            run_config = replace(run_config, sections=_accept_released_input(run_config.sections))
        inputs = _Inputs(open_own_release(public, run_config, geography), data, geography, housing)
        if source:
            _validate_same_input(inputs, source, release)
    return _write_report(inputs, public.parent, reporter, has_checksum=bool(source))


def score(
    config: ConfigSource,
    published: InputSource,
    out: StrPath,
    *,
    data: InputSource | None = None,
    geography: InputSource | None = None,
    housing: InputSource | None = None,
    skip_unlisted: bool = False,
    progress: bool = False,
) -> Report:
    """Score a release that any tool made against the config's records, and write the report to `out`/confidential.

    Args:
        config: The true records, the geography and the tables to score. It needs no `[[protect]]`.
        published: Records or counted rows in the layout of `[data]`, a PPMF, a P.L. 94-171 download, a directory of
            tables, or a tallyveil release.
        out: The output directory, which must not hold a release or a study.
        data: Overrides the config's source of records.
        geography: Overrides the config's list of areas.
        housing: Overrides the config's source of housing units.
        skip_unlisted: Whether to skip the published rows of areas that the geography does not list.
        progress: Whether to display progress.
    """
    _validate_output_directory(Path(out), published)
    with (reporter := Progress(progress)).track_stage("Reading and checking"):
        run_config = Config.from_source(config, needs_steps=False)
        subject = open_any_release(published, run_config, geography, skip_unlisted, data)
        inputs = _Inputs(subject, data, geography, housing)
        subject.validate_coverage(inputs.truth)
    return _write_report(inputs, Path(out), reporter, has_checksum=False)


def _validate_output_directory(out: Path, published: InputSource) -> None:
    """Raise `InputError` if `out` is in use, or if the report would be inside a directory that is published."""
    resolved = out.resolve()
    published_directory = Path(published).resolve() if isinstance(published, str | PathLike) else None
    for directory in (resolved, *resolved.parents):
        is_public = (directory / MANIFEST).is_file() and (directory / GEOGRAPHY).exists()
        if is_public or (directory == published_directory and not (directory / "public").is_dir()):
            cause = f"is inside the published directory {directory}, and a report is confidential"
            raise InputError(f"{out}: {cause}. Choose an output directory outside it")
    ReleaseDirectory(out).validate_unused()


class _Inputs:
    """The release `subject`, with the metrics' settings, the boundaries and the true records that its config names."""

    def __init__(
        self, subject: Subject, data: InputSource | None, geography: InputSource | None, housing: InputSource | None
    ) -> None:
        config, design, areas = subject.config, subject.persons.design, subject.areas
        self.subject, self.adaptive = subject, subject.reader.adaptive if subject.reader else None
        with prefix_errors(f"{config.label}: report"):
            settings = MetricSettings.from_mapping(config.sections.report.dump_with_absolute_paths(config.directory))
            self.specification = MetricSpecification(settings, config, design, areas, geography)
            self.boundaries = read_map_boundaries(self.specification)
        reader = RecordReader(config.sections.data, design, areas, self.adaptive.columns if self.adaptive else {})
        thread_count = Resources(pl.thread_pool_size()).thread_count
        self.persons = reader.read_records(config.get_input_source("data", data), False, thread_count)
        self.truth = GroundTruth(design, self.persons)
        self.housing_units: Records | None = None
        if (section := config.sections.housing) and subject.housing_units:
            self.housing_units = read_housing_units(config.get_input_source("housing", housing), section, design, areas)


def _validate_same_input(inputs: _Inputs, source: Mapping[str, Any], release: StrPath) -> None:
    label, universes = inputs.subject.config.label, inputs.specification.design.counted_universes
    if inputs.persons.compute_checksum(universes) != source["checksum"]:
        raise InputError(f"{label}: its records are not those that {release} was made from. {CONFIG_REMEDY}")
    if inputs.adaptive and compute_code_checksum(inputs.persons) != source.get("codes"):
        raise InputError(f"{label}: its group codes are not those of {release}. {CONFIG_REMEDY}")
    if inputs.housing_units is not None and inputs.housing_units.compute_checksum(["persons"]) != source["housing"]:
        raise InputError(f"{label}: its housing units are not those of {release}. {CONFIG_REMEDY}")


def _write_report(inputs: _Inputs, out: Path, progress: Progress, *, has_checksum: bool) -> Report:
    subject, specification, housing_units = inputs.subject, inputs.specification, None
    if subject.housing_units and inputs.housing_units is not None:
        housing_units = GroundTruth(subject.housing_units.design, inputs.housing_units), subject.housing_units
    design, truth = specification.design, inputs.truth
    areas = AreaResults(design)
    scores = score_release(specification, truth, subject.persons, progress, housing_units, areas, as_enums=True)
    if subject.reader and inputs.adaptive:
        adaptive_rows = score_adaptive_tables(inputs.adaptive, inputs.persons, subject.reader.public_directory)
        scores = replace(scores, rows=concat_rows([scores.rows.cast({pl.Enum: pl.String}), adaptive_rows]))
    rankings = rank_areas(design, areas)
    html, summary = render_release_page(specification, scores, subject, rankings, inputs.boundaries, has_checksum)
    area_files = areas.encode_files()
    with lock_release_directory(out) as directory:
        path = directory.confidential_directory
        write_atomically(path / "accuracy.csv", result_files.encode_metrics_csv(scores.rows))
        for name, content in {"accuracy.parquet": result_files.encode_parquet(scores.rows), **area_files}.items():
            write_atomically(path / name, [content])
        write_atomically(path / AREA_PAGE, [render_area_page(design, rankings).encode()])
        write_atomically(path / "report.html", [html.encode()])
    return Report(path / "report.html", path / "accuracy.csv", scores.rows, summary, area_files)


def _load_stored_config(source: Mapping[str, Any] | None, release: Path) -> Config:
    """Return the config of the run, with `[report]` taken from the current config file if that still exists."""
    if source is None:
        raise InputError(f"{release}: does not record its input. {CONFIG_REMEDY}: --config CONFIG")
    sections, path = Sections.from_mapping(source["sections"]), source["config"]
    if path and Path(path).is_file():
        with prefix_errors(str(Path(path))):
            sections = sections.model_copy(update={"report": Sections.from_mapping(read_toml(Path(path))).report})
    return Config(sections, path or "config", Path(source["folder"]))


def _accept_released_input(sections: Sections) -> Sections:
    """Disable input checks that the run may predate. The checksum and the published lists identify the input."""
    data, geography, spellings = sections.data, sections.geography, {"distinct_spellings": True}
    data = data.model_copy(update=spellings | {"count": data.count or False, "weight": data.weight or False})
    second = {name: section.model_copy(update=spellings) for name, section in geography.second.items()}
    geography = geography.model_copy(update=spellings | {"second": second})
    return sections.model_copy(update={"data": data, "geography": geography})
