"""Which files a design publishes, and how they are written and read back."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from geography import Histogram, Level, build_hierarchy, create_second_geography
from pipeline.model import PERSONS, Table
from pipeline.model.design import PUBLIC_USE, Design, list_unit_columns, validate_geography_names
from pipeline.runtime.progress import ProgressCallback
from pipeline.runtime.workers import start_file_workers
from pipeline.steps.protocols import ProtectedTables, StepContext, TableProperties
from pipeline.storage.manifest import Manifest
from pipeline.storage.tables import create_table_tasks, iterate_person_rows
from pipeline.tabular.csv_writer import encode_csv
from pipeline.tabular.parquet import EncodingTask, read_partitions, write_encoded_files, write_partitions
lazy from pipeline.storage.merged_tables import list_merged_files, write_merged_tables
lazy from pipeline.storage.public_use import write_public_use

GEOGRAPHY = "geography.parquet"
AREA_NAMES = "area_names.parquet"
MICRODATA = "microdata.parquet"


class ReleaseDescription(NamedTuple):
    """All that a release publishes besides its protected tables. `step_settings` are the public ones."""

    design: Design
    properties: TableProperties
    step_settings: list[dict[str, Any]]
    invariant_values: Sequence[Histogram]
    is_publishable: bool


def get_table_files(design: Design, properties: TableProperties) -> dict[str, Table]:
    """Return each published table by its relative path.

    Zeros are listed under a threshold, which makes them null too, and where a count of 0 can have a noisy sum. Merged
    tables have their own layout, and are among `list_extra_files` instead.
    """
    is_dense = properties.threshold or (properties.sums and not properties.non_negative)
    tables = [] if properties.merged_threshold else design.published_tables
    return {f"tables/{table.name}.parquet": replace(table, zeros=True) if is_dense else table for table in tables}


def list_extra_files(design: Design, properties: TableProperties) -> list[str]:
    """Return the relative paths of the table step's files, besides those of `get_table_files`."""
    return [*properties.files, *(list_merged_files(design) if properties.merged_threshold else ())]


def has_sums(design: Design, properties: TableProperties, table: Table) -> bool:
    """Whether the published `table` has a column of sums."""
    return bool(table.mean_of) or (properties.sums and not design.get_universe(table).has_own_records)


def get_invariant_files(design: Design) -> dict[str, Table]:
    """Return a table for each exact invariant by its relative path, numbered in the manifest's order."""
    tables = (Table(exact.name, exact.query, (exact.level,)) for exact in design.exact_invariants)
    return {f"invariants/exact_{position}.parquet": table for position, table in enumerate(tables, 1)}


def list_record_files(design: Design) -> list[str]:
    """Return the names of the record-level files that `design` publishes."""
    flags = {MICRODATA: design.sections.output.microdata, PUBLIC_USE: bool(design.sections.output.public_use)}
    return [name for name, is_published in flags.items() if is_published]


def get_csv_files(design: Design, properties: TableProperties) -> dict[str, str]:
    """Return, for the path of each CSV file, the path of the Parquet file that it duplicates."""
    sources = [*get_table_files(design, properties), *list_record_files(design)]
    sources += [
        name for name in list_extra_files(design, properties) if name.startswith(("tables/", "units/", "ranges/"))
    ]
    sources = sources if design.sections.output.csv else []
    return {name.removesuffix("parquet") + "csv": name for name in sources}


def create_microdata_table(design: Design) -> Table:
    """Return the table whose cells are the rows of the microdata file: all attributes, by leaf."""
    return Table("microdata", design.schema.detailed, (design.hierarchy.finest,))


def get_geography_files(design: Design) -> dict[str, pl.DataFrame]:
    """Return the area lists of the spine and of each second geography, and any area names, by relative path."""
    spine = design.hierarchy.to_frame().hstack([pl.Series(name, units) for name, units in design.unit_counts.items()])
    second, names = design.hierarchy.second_geographies, design.hierarchy.area_names
    files = {GEOGRAPHY: spine} | {_get_area_file(level.name): level.codes.to_frame(level.name) for level in second}
    return files if names is None else files | {AREA_NAMES: names}


def digest_geography(design: Design) -> str:
    """Return the SHA-256 of the published area lists."""
    digest = hashlib.sha256()
    for frame in get_geography_files(design).values():
        digest.update(frame.write_csv().encode())
    return digest.hexdigest()


def write_contents(description: ReleaseDescription, protected: ProtectedTables, context: StepContext) -> None:
    """Write the geography, invariants, tables and record files to `context.public_directory`."""
    design, properties, _, invariant_values, _ = description
    directory = context.public_directory

    def iterate_tasks(advance: ProgressCallback) -> Iterator[EncodingTask]:
        for (name, table), values in zip(get_invariant_files(design).items(), invariant_values, strict=True):
            yield from create_table_tasks(directory / name, table, [values])
        for name, table in get_table_files(design, properties).items():
            measures = [protected.counts(table)]
            if table.mean_of:
                by_level = zip(table.mean_of.levels, protected.counts(table.mean_of), strict=True)
                measures.append([counts for level, counts in by_level if level in table.levels])
            elif protected.sums and has_sums(design, properties, table):
                measures.append(protected.sums(table))
            yield from create_table_tasks(directory / name, table, *measures)
            advance(1)

    with context.progress.track_stage("Writing tables", len(design.published_tables)) as advance:
        for name, areas in get_geography_files(design).items():
            areas.write_parquet(directory / name, mkdir=True)
        with start_file_workers(context.resources, context.confidential_directory) as workers:
            write_encoded_files(workers.run_tasks(iterate_tasks(advance)))
        if properties.merged_threshold:
            write_merged_tables(directory, design, protected.merged)
            advance(len(design.tables))
        if design.sections.output.microdata:
            persons = protected.histograms[PERSONS].get_leaf_counts(design.schema.detailed)
            frames = iterate_person_rows(create_microdata_table(design), persons)
            write_partitions(directory / MICRODATA, frames)
        if design.sections.output.public_use:
            write_public_use(directory / PUBLIC_USE, design, protected.records)
        for name, source in get_csv_files(design, properties).items():
            with (directory / name).open("wb") as file:
                file.writelines(encode_csv(read_partitions(directory / source)))


def find_geography_mismatches(design: Design, public_directory: Path, *, with_names: bool = False) -> list[str]:
    """Return the paths of the published area lists that differ from those of `design`, and `with_names` of theirs."""
    files = {name: areas for name, areas in get_geography_files(design).items() if with_names or name != AREA_NAMES}
    return [name for name, areas in files.items() if not next(read_partitions(public_directory / name)).equals(areas)]


def read_design(public_directory: Path, manifest: Manifest) -> Design:
    """Rebuild the design of a release from its `manifest` and its published area lists."""
    sections = manifest.parse_sections()
    validate_geography_names(sections)
    geography, areas = sections.geography, next(read_partitions(public_directory / GEOGRAPHY))
    hierarchy, _ = build_hierarchy(areas, list(geography.levels), geography.off_spine)
    paths = {name: public_directory / _get_area_file(name) for name in geography.second}
    second = tuple(create_second_geography(name, next(read_partitions(path))[name]) for name, path in paths.items())
    units = {name: areas[name].to_numpy() for name in list_unit_columns(sections)}
    hierarchy = replace(hierarchy, second_geographies=second)
    if named_levels := [hierarchy[name] for name in sorted(geography.names)]:
        hierarchy = replace(hierarchy, area_names=_read_area_names(public_directory / AREA_NAMES, named_levels))
    return Design(sections, hierarchy, units)


def _read_area_names(path: Path, levels: Sequence[Level]) -> pl.DataFrame:
    """Return one row for each area of `levels`, whatever other rows and columns the file has."""
    areas = pl.concat(pl.DataFrame({"level": level.name, "geocode": level.codes.sort()}) for level in levels)
    names = next(read_partitions(path)).select("level", "geocode", pl.col("name").cast(pl.String))
    return areas.join(names, ["level", "geocode"], "left", validate="1:1", maintain_order="left")


def _get_area_file(level: str) -> str:
    return f"areas/{level}.parquet"
