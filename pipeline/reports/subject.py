"""Opens the release that a report scores, whether tallyveil or another tool made it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Any

from pipeline.config.loader import Config
from pipeline.config.metrics import PublishedLayout
from pipeline.config.sections import FileSection
from pipeline.errors import InputError
from pipeline.metrics.derivation import has_consistent_counts
from pipeline.metrics.ground_truth import GroundTruth, convert_to_records
from pipeline.metrics.merged import replace_with_estimates
from pipeline.model import Design, Table
from pipeline.readers.areas import AreaList
from pipeline.release.inputs import load_design
from pipeline.release.published import PublishedTables
from pipeline.release.reader import ReleaseReader
from pipeline.steps.protocols import TableProperties
from pipeline.storage import contents
from pipeline.storage.manifest import MANIFEST, Manifest, read_manifest
from pipeline.tabular.source import InputSource
from pipeline.verification.verifier import check_checksums, translate_read_errors
lazy from pipeline.formats.external.records import read_external_records, read_redistricting_records
lazy from pipeline.formats.external.release import ExternalRecords, ExternalTables, TableCounts, restrict_tables
lazy from pipeline.formats.external.tables import find_table_files, read_external_tables
lazy from pipeline.formats.legacy import is_legacy_download
lazy from pipeline.metrics.coverage import validate_coverage
lazy from pipeline.release.executor import read_protected_records
lazy from pipeline.storage.merged_tables import read_merged_tables

CONFIG_REMEDY = "Specify the config that it was made with"
_MAX_CACHED_COUNTS = 20_000_000
_NO_PROPERTIES = TableProperties(additive=False, non_negative=False, invariants=(), consistent=False)
_DISPLAY_KEYS = {"title", "labels", "grouping_titles", "grouping_labels", "root_name", "names", "titles"}


@dataclass(frozen=True, eq=False)
class Subject:
    """A release in terms of `config` and its `areas`. The design of `persons` has only the tables that it has.

    Attributes:
        reader: The release, if tallyveil made it.
        origin: Its path and layout, if another tool made it.
        notes: Sentences on what it lacks, and on what was skipped.
    """

    config: Config
    areas: AreaList
    persons: PublishedTables
    housing_units: PublishedTables | None
    reader: ReleaseReader | None = None
    origin: str = ""
    notes: Sequence[str] = ()

    def validate_coverage(self, truth: GroundTruth) -> None:
        """Raise `InputError` if another tool's release lacks areas or categories, and the config does not say why."""
        layout = self.config.sections.report.published
        if not self.reader and not (layout and layout.absent_rows):
            validate_coverage(self.origin, truth, self.persons)


def open_own_release(public: Path, config: Config, geography: InputSource | None) -> Subject:
    """Open the public directory of a tallyveil release, whose tables replace those of `config`."""
    manifest = read_manifest(public)
    with translate_read_errors():
        check_checksums(public, manifest)
        stored = manifest.parse_sections()
    overrides = {"tables": stored.tables, "invariants": stored.invariants, "output": stored.output}
    amounts = stored.amounts | config.sections.amounts  # a config without its steps may not declare one
    config = replace(config, sections=config.sections.model_copy(update=overrides | {"amounts": amounts}))
    areas, design = load_design(config, geography)
    _validate_same_design(design, public, manifest, config.label)
    reader = ReleaseReader(public, manifest, design)
    copies = read_protected_records(public.parent / "confidential") if reader.keeps_records else []
    if not copies and reader.persons.counts_records:
        detailed_counts = reader.get_level_counts(design.schema.detailed, design.hierarchy.spine[0])
        copies = [] if detailed_counts is None else [convert_to_records(design, detailed_counts)]
    persons = replace(reader.persons, copies=copies, cells=_cache_cells(reader.persons.cells))
    if reader.properties.merged_threshold:
        persons = replace_with_estimates(persons, {item.table: item for item in read_merged_tables(public, design)})
    return Subject(config, areas, persons, reader.housing_units, reader)


def open_any_release(
    published: InputSource,
    config: Config,
    geography: InputSource | None,
    skip_unlisted: bool = False,
    true_source: InputSource | None = None,
) -> Subject:
    """Open a tallyveil release, a directory of tables, a P.L. 94-171 download, a PPMF, or records.

    `true_source` overrides the path of `[data]`, whose header tells which published columns are no counts.
    """
    path = Path(published) if isinstance(published, str | PathLike) else None
    if path and not path.exists():
        raise InputError(f"{path}: there is no such file or directory. Correct the path of the published release")
    if path and (public := _find_own_release(path)):
        return open_own_release(public, config, geography)
    areas, design = load_design(config, geography)
    data, origin = config.sections.data, str(path or "a frame")
    layout = config.sections.report.published or PublishedLayout()
    if path and path.is_dir() and find_table_files(path, design):
        file = FileSection(encoding=data.encoding, decimal=data.decimal)
        tables = read_external_tables(path, design, file, skip_unlisted, layout.absent_rows)
        return Subject(config, areas, *_wrap_tables(tables), None, f"{origin}, read as tables", tables.notes)
    if layout.absent_rows == "suppressed":
        cause = f'absent_rows = "suppressed" needs a directory of tables, and {origin} is not one'
        raise InputError(f'{config.label}: report.published: {cause}. Write "zero", or remove the key')
    if path and is_legacy_download(path):
        records = read_redistricting_records(path, design, areas, skip_unlisted)
    elif path and path.is_dir() and not any(path.rglob("*.parquet")):
        raise InputError(f"{path}: has no file of a table of the config. Name each like {design.tables[0].name}.csv")
    else:
        records = read_external_records(published, config, design, areas, skip_unlisted, true_source)
    origin = f"{origin}, read as {records.layout}"
    return Subject(config, areas, *_tabulate_records(records, design), None, origin, records.notes)


def _cache_cells(get_cells: Callable[[Table], TableCounts]) -> Callable[[Table], TableCounts]:
    """Return `get_cells` with a cache of up to `_MAX_CACHED_COUNTS`, since use cases and rates read tables again."""
    cache, capacity = dict[Table, TableCounts](), _MAX_CACHED_COUNTS

    def get_cached_cells(table: Table) -> TableCounts:
        nonlocal capacity
        if table in cache:
            return cache[table]
        cells = get_cells(table)
        if (size := sum(len(counts.cells) + len(counts) for counts in cells.values())) <= capacity:
            cache[table], capacity = cells, capacity - size
        return cells

    return get_cached_cells


def _find_own_release(path: Path) -> Path | None:
    """Return the public directory if `path` is a release, its public directory, or its directory of tables."""
    candidates = [path / "public", path, *([path.absolute().parent] if path.name == "tables" else ())]
    return next(
        (item for item in candidates if (item / MANIFEST).is_file() and (item / contents.GEOGRAPHY).exists()), None
    )


def _wrap_tables(tables: ExternalTables) -> tuple[PublishedTables, PublishedTables | None]:
    design, housing_units = tables.design, None
    persons = PublishedTables(design, _NO_PROPERTIES, False, lambda table: tables.counts[table.name])
    if has_consistent_counts(persons):
        detailed, root = design.schema.detailed, design.hierarchy.spine[0]
        has_copy = persons.can_answer_query(detailed, root)
        copies = [convert_to_records(design, persons.get_level_counts(detailed, root))] if has_copy else []
        persons = replace(persons, counts_records=True, copies=copies)
    if design.housing and design.housing.design.tables[0].name in tables.counts:
        housing_units = PublishedTables(design.housing.design, _NO_PROPERTIES, False, persons.cells)
        housing_units = replace(housing_units, counts_records=has_consistent_counts(housing_units))
    return persons, housing_units


def _tabulate_records(records: ExternalRecords, design: Design) -> tuple[PublishedTables, PublishedTables | None]:
    design, housing_units = restrict_tables(design, records.design.sections.tables), None
    counts, tables = GroundTruth(records.design, records.persons), {item.name: item for item in records.design.tables}
    get_cells = _cache_cells(lru_cache(2)(lambda table: counts.compute_table_counts(tables[table.name])))
    if design.housing and records.housing_units:
        unit_counts = GroundTruth(design.housing.design, records.housing_units)
        housing_units = PublishedTables(design.housing.design, _NO_PROPERTIES, True, unit_counts.compute_table_counts)
    return PublishedTables(design, _NO_PROPERTIES, True, get_cells, copies=[records.persons]), housing_units


def _validate_same_design(design: Design, public: Path, manifest: Manifest, label: str) -> None:
    """Raise `InputError` unless `design` is that of the release. Titles, labels and names may differ."""
    declared, stored = design.to_json(), manifest.to_json()
    keys = ("schema", "geography", *stored.keys() & {"amounts"} & declared.keys())
    if any(_list_definitions(declared, key) != _list_definitions(stored, key) for key in keys):
        raise InputError(f"{label}: its attributes or levels are not those of the release. {CONFIG_REMEDY}")
    if declared.get("housing") != manifest.housing:
        raise InputError(f"{label}: its [housing] is not that of the release. {CONFIG_REMEDY}")
    if contents.find_geography_mismatches(design, public):
        raise InputError(f"{label}: its list of areas is not that of the release. {CONFIG_REMEDY}")


def _list_definitions(sections: Mapping[str, Any], key: str) -> list[tuple[str, Any]]:
    """Return the entries of the section `key` in order, without display text."""

    def drop_display_keys(section: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in section.items() if name not in _DISPLAY_KEYS}

    if key == "geography":
        return list(drop_display_keys(sections[key]).items())
    return [(name, drop_display_keys(entry)) for name, entry in sections[key].items()]
