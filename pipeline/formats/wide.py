"""Exports for spreadsheets and SQL: wide CSV, an Excel workbook, one DuckDB file, and the Bureau's tables."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
lazy import duckdb

from geography import Histogram, Level
from geography.arrays import Ints
from pipeline.errors import InputError
from pipeline.formats.census import H1, TABLES, parse_census_query
from pipeline.formats.xlsx import Sheet, write_xlsx
from pipeline.model import NULL, Design, Table
from pipeline.release.reader import ReleaseReader
from pipeline.storage.contents import get_geography_files
from pipeline.storage.manifest import MARKER_TEXT
from pipeline.tabular.csv_writer import encode_csv
from pipeline.tabular.parquet import count_rows, list_partitions, read_partitions, scan_partitions


class LongTable(NamedTuple):
    """A published file that is exported in its own long layout, such as an adaptive or a merged table."""

    name: str
    file_name: str
    column_count: int


type TableFiles = Mapping[str, Table | LongTable]  # by relative path

MAX_COLUMNS, MAX_SHEET_ROWS, MAX_WORKBOOK_CELLS = 16_384, 1_048_575, 50_000_000
_BATCH_CELLS = 8_000_000
_FROM_FILES = "FROM read_parquet(?, hive_partitioning = false)"
_DUCKDB_STORAGE_VERSION = "v1.0.0"  # the oldest DuckDB that opens the exported file


def write_wide_csv(release: ReleaseReader, files: TableFiles, directory: Path) -> None:
    """Write one CSV file per table of `files`, with a row per area and a column per cell."""
    _validate_width(release, files)
    for table in files.values():
        _write_csv(directory / f"{table.name}.csv", _pivot_table(release, table))


def write_workbook(release: ReleaseReader, files: TableFiles, directory: Path) -> None:
    """Write tables.xlsx, with a sheet of metadata and one sheet per table in the wide layout."""
    _validate_width(release, files)
    shapes = {table: _get_sheet_shape(release, table) for table in files.values()}
    row_counts = {table: row_count for table, (row_count, _) in shapes.items()}
    max_rows, cell_count = max(row_counts.values()), sum(row_count * width for row_count, width in shapes.values())
    if max_rows > MAX_SHEET_ROWS or cell_count > MAX_WORKBOOK_CELLS:
        raise InputError(
            f"the tables have up to {max_rows:,} areas and {cell_count:,} cells in all, and a workbook takes "
            f"{MAX_SHEET_ROWS:,} and {MAX_WORKBOOK_CELLS:,}. Use csv or duckdb, or select tables with --table"
        )
    tables = dict(zip(_make_sheet_names([table.name for table in row_counts]), row_counts, strict=True))
    about = _get_metadata(release) | {f"Sheet {name}": table.name for name, table in tables.items()}
    sheets = [
        Sheet(name, _list_headings(release, table), row_counts[table], _pivot_table(release, table))
        for name, table in tables.items()
    ]
    write_xlsx(directory / "tables.xlsx", about, sheets)


def write_database(release: ReleaseReader, files: TableFiles, directory: Path) -> None:
    """Write tables.duckdb: the tables of `files`, with a column of labels for each attribute that has any."""
    with _create_database(directory / "tables.duckdb") as database:
        database.execute("CREATE SCHEMA info")
        database.execute("CREATE TABLE info.about (name TEXT, value TEXT)")
        about = _get_metadata(release) | {"Manifest": json.dumps(release.manifest.to_json(), ensure_ascii=False)}
        database.executemany("INSERT INTO info.about VALUES (?, ?)", list(about.items()))
        for name, file in {Path(file).stem: file for file in get_geography_files(release.design)}.items():
            statement = f"CREATE TABLE info.{_quote_name(name)} AS {_FROM_FILES}"
            database.execute(statement, [_list_partition_paths(release.public_directory / file)])
        for file, table in files.items():
            columns, values = ["*"], list[object]()
            axes = (
                zip(table.query.axes, table.labels, _get_labels(release.design, table), strict=True)
                if isinstance(table, Table)
                else ()
            )
            for axis, codes, labels in axes:
                if labels != list(codes):
                    label_column = _quote_name(f"{axis.name}_label")
                    columns.append(f"?[list_position(?, {_quote_name(axis.name)})] AS {label_column}")
                    values += [labels, list(codes)]
            statement = f"CREATE TABLE {_quote_name(table.name)} AS SELECT {', '.join(columns)} {_FROM_FILES}"
            database.execute(statement, [*values, _list_partition_paths(release.public_directory / file)])


def write_redistricting_tables(release: ReleaseReader, directory: Path) -> list[str]:
    """Write each of P1 to P5 and H1 as CSV, at the levels where it can be derived. Return the omissions."""
    design, written = release.design, set[str]()
    if not release.properties.additive:
        raise InputError(
            f"the layout's subtotals are sums, and tables by {release.manifest.method} do not add up. Use csv"
        )
    tables: list[tuple[str, Ints, Callable[[Level], Histogram | None]]] = [
        (name, aggregation, partial(release.get_level_counts, query))
        for name, (text, adults_only, aggregation) in TABLES.items()
        if (query := parse_census_query(design, text, adults_only))
    ]
    if housing := release.housing_units:
        tables.append(("H1", H1, partial(housing.get_level_counts, housing.design.schema.detailed)))
    for name, aggregation, get_counts in tables:
        headings = [f"{name[0]}00{name[1]}{cell:04}" for cell in range(1, len(aggregation) + 1)]
        levels = ((level, counts) for level in design.hierarchy.levels if (counts := get_counts(level)) is not None)
        frames = (frame for level, counts in levels for frame in _pivot_level(level, [counts], headings, aggregation))
        if _write_csv(directory / f"{name}.csv", frames):
            written.add(name)
    if not written:
        raise InputError("none of P1 to P5 follows from the release. They need the attributes of the census presets")
    cause = "no published table gives it in the attributes and codes of the census presets"
    return [f"{name} is omitted: {cause}." for name in TABLES if name not in written]


@contextmanager
def _create_database(path: Path) -> Iterator[Any]:
    """Yield a connection to a new DuckDB file at `path`. A failed write raises `OSError`."""
    options: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "storage_compatibility_version": _DUCKDB_STORAGE_VERSION,
    }
    try:
        with duckdb.connect(path, config=options) as database:
            yield database
            # Closing also writes the log into the file, but ignores errors.
            database.execute("CHECKPOINT")
    except (duckdb.IOException, duckdb.TransactionException, duckdb.FatalException) as error:
        raise OSError(" ".join(str(error).split())) from error


def _list_partition_paths(path: Path) -> list[str]:
    """Return the table's Parquet files, with the characters that DuckDB reads as a glob escaped."""
    return [re.sub(r"([*?[])", r"[\1]", str(partition.absolute())) for partition in list_partitions(path)]


def _quote_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _write_csv(path: Path, frames: Iterator[pl.DataFrame]) -> bool:
    """Write `frames` to `path`, and return whether there was any content. An empty file is removed."""
    with path.open("wb") as file:
        file.writelines(encode_csv(frames))
    if is_empty := not path.stat().st_size:
        path.unlink()
    return not is_empty


def _validate_width(release: ReleaseReader, files: TableFiles) -> None:
    for table in files.values():
        if isinstance(table, Table) and (width := 2 + table.size * len(_list_measures(release, table))) > MAX_COLUMNS:
            raise InputError(
                f"{table.name} would have {width:,} columns, and the limit is {MAX_COLUMNS:,}. "
                "Use duckdb, or select other tables with --table"
            )


def _get_sheet_shape(release: ReleaseReader, table: Table | LongTable) -> tuple[int, int]:
    """Return the number of rows, and of cells in each."""
    if isinstance(table, Table):
        return sum(map(len, table.levels)), table.size
    return count_rows(release.public_directory / table.file_name), table.column_count


def _get_metadata(release: ReleaseReader) -> dict[str, str]:
    manifest, has_nulls = release.manifest, release.adaptive and not release.adaptive.is_pooled
    return {
        "Publishable": "yes" if manifest.publishable else MARKER_TEXT.strip(),
        "Method": manifest.method,
        "Guarantee": manifest.guarantee.statement if manifest.guarantee else "none",
        "Unprotected": "; ".join(manifest.unprotected),
        "Empty cell": "not published" if release.properties.nulls != "none" or has_nulls else "does not occur",
    }


def _make_sheet_names(names: Sequence[str]) -> list[str]:
    """Return distinct sheet names within Excel's limits: 31 characters, and no brackets or apostrophes."""
    truncated = [re.sub(r"[][']", "_", name)[:31] for name in names]
    used_names = ["about", "history", *map(str.casefold, truncated)]
    is_unique = len(set(used_names)) == len(used_names)
    return truncated if is_unique else [f"{index} {name}"[:31] for index, name in enumerate(truncated, 1)]


def _get_labels(design: Design, table: Table) -> list[list[str]]:
    """Return the labels of each axis. A group that shares a category's code does not take that category's label."""
    sections, result = design.sections, []
    for axis, codes in zip(table.query.axes, table.labels, strict=True):
        labels: Mapping[str, str] = {}
        if table.name in sections.tables:
            name, attribute = list(sections.attributes.items())[axis.attribute]
            excluded = () if axis.name == name else attribute.values
            labels = {code: label for code, label in attribute.labels.items() if code not in excluded}
        result.append([labels.get(code, code) for code in codes])
    return result


def format_cell_headings(design: Design, table: Table) -> list[str]:
    """Return the column heading of each cell of `table` in the wide layout, such as "sex: female | age: 85+"."""
    axes = [
        [f"{axis.name}: {label}" for label in (labels if len(set(labels)) == len(labels) else codes)]
        for axis, codes, labels in zip(table.query.axes, table.labels, _get_labels(design, table), strict=True)
    ]
    return [" | ".join(cell) or "count" for cell in product(*axes)]


def _list_headings(release: ReleaseReader, table: Table | LongTable) -> list[str]:
    if isinstance(table, LongTable):
        return scan_partitions(release.public_directory / table.file_name).collect_schema().names()
    counts = format_cell_headings(release.design, table)
    others = _list_measures(release, table)[1:]
    headings = [f"{name} | {heading}" for name in others for heading in counts] if table.query.axes else others
    return ["level", "geocode", *counts, *headings]


def _list_measures(release: ReleaseReader, table: Table) -> list[str]:
    return ["count", "sum", "mean"][: 3 if table.mean_of else release.count_measures(table)]


def _pivot_table(release: ReleaseReader, table: Table | LongTable) -> Iterator[pl.DataFrame]:
    if isinstance(table, LongTable):
        yield from read_partitions(release.public_directory / table.file_name)
        return
    headings, measures = _list_headings(release, table)[2:], release.read_measures(table)
    for level in table.levels:
        frames = _pivot_level(level, [measure[level] for measure in measures], headings[: len(measures) * table.size])
        yield from map(partial(_append_means, headings[2 * table.size :]), frames) if table.mean_of else frames


def _append_means(headings: Sequence[str], frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame`, which ends in counts and then sums, with their ratios as `headings`; null without a count."""
    counts, sums = np.hsplit(frame[:, 2:].to_numpy().astype(float), 2)
    means = np.divide(sums, counts, out=np.full(sums.shape, np.nan), where=counts > 0)
    return frame.hstack(pl.DataFrame(means, list(headings), orient="row").fill_nan(None))


def _pivot_level(
    level: Level, measures: Sequence[Histogram], headings: Sequence[str], aggregation: Ints | None = None
) -> Iterator[pl.DataFrame]:
    """Yield batches with a row per area. `aggregation` is [column, cell]; a sum over a null cell is null."""
    batch_size = max(1, _BATCH_CELLS // len(headings))
    for areas in np.split(level.code_order, range(batch_size, len(level), batch_size)):
        cells = np.hstack([measure.take_areas(areas).to_dense() for measure in measures])
        if aggregation is not None:
            nulls = cells == NULL
            cells = (np.where(nulls, 0, cells) @ aggregation.T.astype(float)).astype(np.int64)
            cells[nulls @ aggregation.T.astype(np.float32) > 0] = NULL
        counts = pl.DataFrame(cells, list(headings), orient="row")
        counts = counts.select(pl.all().replace(NULL, None)) if (cells == NULL).any() else counts
        codes = level.codes.gather(areas).to_frame("geocode")
        yield codes.select(pl.lit(level.name).alias("level"), "geocode").hstack(counts)
