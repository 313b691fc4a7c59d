"""SDMX-CSV 2.0: one file for each table, with a row for every cell and its status flags."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import polars as pl

from pipeline.errors import InputError, prefix_errors
from pipeline.formats.wide import TableFiles
from pipeline.methods.adaptive.table import COUNT, MARGIN_OF_ERROR, AdaptiveTable
from pipeline.model import Table
from pipeline.model.table import MARGIN, validate_dense_size
from pipeline.release.reader import ReleaseReader
from pipeline.storage.populated import POPULATED, read_populated_flags
from pipeline.storage.tables import iterate_table_frames
from pipeline.tabular.csv_writer import escape_formulas
from pipeline.tabular.parquet import read_partitions, scan_partitions
from pipeline.verification.structural_zeros import mask_possible_cells

DEFAULT_AGENCY = "TALLYVEIL"
_TOTAL_CODE, _EMPTY_CODE = "_T", "_U"
_AGENCY_PATTERN = re.compile(r"[A-Za-z][\w-]*(\.[A-Za-z][\w-]*)*", re.ASCII)
_PERIOD_PATTERN = re.compile(r"\d{4}(-(0[1-9]|1[0-2])(-(0[1-9]|[12]\d|3[01]))?)?", re.ASCII)
_MEASURE_COLUMNS = {"OBS_VALUE": "count", "OBS_SUM": "sum", "OBS_MEAN": "mean"}
_FIXED_COLUMNS = (
    *("STRUCTURE", "STRUCTURE_ID", "ACTION", "GEO_LEVEL", "GEO", "TIME_PERIOD"),
    *(*_MEASURE_COLUMNS, "OBS_STATUS", "CONF_STATUS", "POPULATED"),
)


def write_sdmx(release: ReleaseReader, files: TableFiles, directory: Path, agency: str, period: str | None) -> None:
    """Write each table of `files` as the dataflow `agency`:TABLE(1.0), with `period` as its TIME_PERIOD, if any."""
    if not _AGENCY_PATTERN.fullmatch(agency):
        raise InputError(f"agency: {agency!r} is not an SDMX agency id. Use letters, digits, _ and -, as in ESTAT")
    if period is not None and not _PERIOD_PATTERN.fullmatch(period):
        raise InputError(f"period: {period!r} is not a year, month or day. Write it as 2021, 2021-03 or 2021-03-21")
    tables: dict[str, Table | AdaptiveTable] = {}
    adaptive_tables = {table.file_name: table for table in release.adaptive.tables} if release.adaptive else {}
    for file_name, listed in files.items():
        if (table := listed if isinstance(listed, Table) else adaptive_tables.get(file_name)) is None:
            raise InputError(f"{listed.name} has cells that vary by area, which no dataflow describes. Use csv")
        if isinstance(table, Table):
            validate_dense_size(table)
        if (other := tables.setdefault(_create_id(table.name), table)) is not table:
            raise InputError(f"{other.name} and {table.name} have one SDMX id. Export them separately, with --table")
    for dataflow, table in tables.items():
        constants = {"STRUCTURE": "dataflow", "STRUCTURE_ID": f"{agency}:{dataflow}(1.0)", "ACTION": "I"}
        with prefix_errors(table.name), (directory / f"{table.name}.sdmx.csv").open("wb") as file:
            for index, frame in enumerate(_iterate_observations(release, table, constants, period)):
                frame.write_csv(file, include_header=index == 0, line_terminator="\r\n")


def _iterate_observations(
    release: ReleaseReader, table: Table | AdaptiveTable, constants: Mapping[str, str], period: str | None
) -> Iterator[pl.DataFrame]:
    design = release.design
    if isinstance(table, Table):
        is_possible = mask_possible_cells(design.get_record_design(design.get_universe(table)), table)
        measures = [[by_level[level] for level in table.levels] for by_level in release.read_measures(table)]
        frames: Iterable[pl.DataFrame] = iterate_table_frames(replace(table, zeros=True), *measures)
        axes = {axis.name: labels for axis, labels in zip(table.query.axes, table.labels, strict=True)}
        has_means = len(measures) > 1 and table.has_means
        values = dict(islice(_MEASURE_COLUMNS.items(), len(measures) + has_means))
        dimensions = _create_dimensions(axes, list(axes) if table.margins else [], values)
    else:
        is_possible, values = np.ones(1, bool), {"OBS_VALUE": COUNT, "MARGIN_OF_ERROR": MARGIN_OF_ERROR}
        frames, dimensions = _read_adaptive_table(release.public_directory / table.file_name, values)
    flags = {
        level.name: read_populated_flags(release.public_directory, level)
        for level in table.levels
        if level.name in design.sections.output.populated
    }
    for frame in frames:
        exists = pl.lit(pl.Series(np.tile(is_possible, len(frame) // len(is_possible))))
        is_confidential = exists & pl.col("count").is_null()
        columns = [
            *(pl.lit(value).alias(name) for name, value in constants.items()),
            escape_formulas(pl.col("level").cast(pl.String)).alias("GEO_LEVEL"),
            escape_formulas(pl.col("geocode").cast(pl.String)).alias("GEO"),
            *dimensions,
            *([pl.lit(period).alias("TIME_PERIOD")] if period else []),
            *(pl.when(exists & ~is_confidential).then(pl.col(source)).alias(name) for name, source in values.items()),
            # Primary and secondary suppressions get one flag, since telling them apart would help an attacker.
            pl.when(is_confidential)
            .then(pl.lit("Q"))
            .when(exists)
            .then(pl.lit("A"))
            .otherwise(pl.lit("M"))
            .alias("OBS_STATUS"),
            pl.when(is_confidential).then(pl.lit("C")).otherwise(pl.lit("F")).alias("CONF_STATUS"),
        ]
        if flags:
            areas = flags.get(frame["level"][0]) if len(frame) else None
            flag = (
                pl.lit(None) if areas is None else pl.col("geocode").replace_strict(areas["geocode"], areas[POPULATED])
            )
            columns.append(flag.cast(pl.Int8).alias("POPULATED"))
        yield frame.with_columns(columns).select(column.meta.output_name() for column in columns)


def _read_adaptive_table(path: Path, measure_ids: Iterable[str]) -> tuple[Iterator[pl.DataFrame], list[pl.Expr]]:
    """Return the rows at `path`, one level in each frame, and the dimensions: group, match, detail and attributes."""
    labels = scan_partitions(path).drop("level", "geocode", COUNT, MARGIN_OF_ERROR)
    axes = labels.select(pl.all().unique().implode()).collect().row(0, named=True)
    frames = (frame.cast({name: pl.Enum(axes[name]) for name in axes}) for frame in read_partitions(path))
    by_level = (part for frame in frames for part in frame.partition_by("level"))
    return by_level, _create_dimensions(axes, list(axes)[3:], measure_ids)


def _create_dimensions(
    axes: Mapping[str, Sequence[str]], names_with_margins: Sequence[str], measure_ids: Iterable[str]
) -> list[pl.Expr]:
    """Return the column of codes for each of `axes`, which maps a column's name to the labels of its `Enum`."""
    used_ids, columns = {*_FIXED_COLUMNS, *measure_ids}, []
    for name, labels in axes.items():
        if (component := _create_id(name)) in used_ids:
            raise InputError(f"the axis {name} has the SDMX id {component}, which is taken. Rename it")
        used_ids.add(component)
        codes = [
            _TOTAL_CODE if name in names_with_margins and label == MARGIN else label or _EMPTY_CODE for label in labels
        ]
        if len(set(codes)) < len(codes):
            cause = f"SDMX writes a margin as {_TOTAL_CODE} and an empty code as {_EMPTY_CODE}"
            raise InputError(f"{cause}, and {name} has such a category too. Rename it")
        escaped = pl.DataFrame({"code": codes}).select(escape_formulas(pl.col("code"))).to_series()
        if escaped.is_duplicated().any():
            raise InputError(f"two codes of {name} differ only by the apostrophe that escapes a formula. Rename one")
        columns.append(pl.lit(escaped).gather(pl.col(name).to_physical()).alias(component))
    return columns


def _create_id(name: str) -> str:
    """Return `name` as an SDMX id: upper-case ASCII letters, digits and underscores, with a letter first."""
    identifier = re.sub(r"\W", "_", name.upper(), flags=re.ASCII)
    return identifier if identifier[0].isalpha() else f"X{identifier}"
