"""`export`: a release in another layout. It reads the published files alone."""

from collections.abc import Callable, Sequence
from pathlib import Path

from pipeline.errors import InputError, suggest_name
from pipeline.formats import microdata, nmf, sdmx, wide
from pipeline.model.merged import get_ranges_file
from pipeline.release.reader import ReleaseReader
from pipeline.runtime.paths import StrPath
from pipeline.storage.atomic_files import create_files_atomically
from pipeline.storage.manifest import MARKER, MARKER_TEXT
from pipeline.storage.merged_tables import MEMBER_COLUMNS, list_merged_files

_TABLE_FORMATS = {"csv": wide.write_wide_csv, "xlsx": wide.write_workbook, "duckdb": wide.write_database}
# Each of these returns a sentence for each thing that it omitted.
_CENSUS_FORMATS: dict[str, Callable[[ReleaseReader, Path], list[str] | None]] = {
    "pl": wide.write_redistricting_tables,
    "ppmf": microdata.write_ppmf,
    "mdf": microdata.write_mdf,
    "nmf": nmf.write_nmf,
}
_SDMX = "sdmx"
FORMATS = (*_TABLE_FORMATS, _SDMX, *_CENSUS_FORMATS)


def export(
    release: StrPath,
    out: StrPath,
    format: str,
    *,
    tables: Sequence[str] | str = (),
    agency: str | None = None,
    period: str | None = None,
) -> list[Path]:
    """Write `release` to the directory `out`, and return the paths written.

    Args:
        release: A release directory, or a copy of its public directory.
        out: The output directory. If a Census Bureau layout omits anything, OMITTED_<format>.txt in it says what.
        format: One of `FORMATS`.
        tables: The names of the tables to write as csv, xlsx, duckdb or sdmx. Defaults to all.
        agency: For sdmx, the id of the agency that maintains the dataflows.
        period: For sdmx, the reference year, month or day, which is written as TIME_PERIOD.
    """
    if format not in FORMATS:
        raise InputError(f"there is no format {format!r}. {suggest_name(format, FORMATS)}")
    if tables and format in _CENSUS_FORMATS:
        raise InputError(
            f"the format {format!r} has a fixed content. Select tables only with csv, xlsx, duckdb or sdmx"
        )
    if (agency or period) and format != _SDMX:
        raise InputError(f"the format {format!r} takes no agency or period. Drop them, or use sdmx")
    reader, marker = ReleaseReader.from_directory(Path(release)), Path(out, MARKER)
    long_files = {table.file_name: table for table in _list_long_tables(reader)}
    files = _select_tables({**reader.files, **long_files}, [tables] if isinstance(tables, str) else tables)
    if reader.properties.merged_threshold:
        files = {**files, **{table.file_name: table for table in _list_member_tables(reader, files)}}
    with create_files_atomically(Path(out), []) as staging_directory:
        if format in _TABLE_FORMATS:
            _TABLE_FORMATS[format](reader, files, staging_directory)
        elif format == _SDMX:
            sdmx.write_sdmx(reader, files, staging_directory, agency or sdmx.DEFAULT_AGENCY, period)
        elif omissions := _CENSUS_FORMATS[format](reader, staging_directory):
            (staging_directory / f"OMITTED_{format}.txt").write_text("\n".join(omissions) + "\n", encoding="utf-8")
        if not reader.manifest.publishable and not marker.exists():
            (staging_directory / MARKER).write_text(MARKER_TEXT)
        return sorted(Path(out, path.name) for path in staging_directory.iterdir())


def _list_long_tables(reader: ReleaseReader) -> list[wide.LongTable]:
    if reader.properties.merged_threshold:
        files = zip(reader.design.tables, list_merged_files(reader.design), strict=False)
        return [wide.LongTable(table.name, file_name, 3 + len(table.shape)) for table, file_name in files]
    adaptive_tables = reader.adaptive.tables if reader.adaptive else ()
    return [wide.LongTable(table.name, table.file_name, 5 + len(table.queries[-1].axes)) for table in adaptive_tables]


def _list_member_tables(reader: ReleaseReader, files: wide.TableFiles) -> list[wide.LongTable]:
    """Return the lists of merged areas and categories, and any ranges of `files`, under names that no table has."""
    prefix = "merged_"
    while any(table.name.casefold().startswith(prefix) for table in reader.design.tables):
        prefix += "_"
    tables = [wide.LongTable(prefix + Path(name).stem, name, len(columns)) for name, columns in MEMBER_COLUMNS.items()]
    for table in files.values():
        if isinstance(table, wide.LongTable) and (name := get_ranges_file(table.name)) in reader.properties.files:
            tables.append(wide.LongTable(f"{prefix}ranges_{table.name}", name, table.column_count + 1))
    return tables


def _select_tables(files: wide.TableFiles, names: Sequence[str]) -> wide.TableFiles:
    """Return the entries of `files` whose table is in `names`, or all entries if `names` is empty."""
    known_names = [table.name for table in files.values()]
    for name in names:
        if name not in known_names:
            raise InputError(f"there is no table {name!r}. {suggest_name(name, known_names)}")
    return {file: table for file, table in files.items() if not names or table.name in names}
