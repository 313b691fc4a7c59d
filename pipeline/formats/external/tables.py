"""Reads a directory with a file for each table of a config, in the layout of a release or that of `export`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from geography import Histogram
from geography.arrays import Ints
from pipeline.config.codes import TOTAL_CODE, strip_cells
from pipeline.config.sections import FileSection
from pipeline.errors import InputError
from pipeline.formats.external.release import UNLISTED_REMEDY, ExternalTables, TableCounts, restrict_tables
from pipeline.formats.wide import MAX_COLUMNS, format_cell_headings
from pipeline.model import NULL, Design, Table
from pipeline.tabular import parsing
from pipeline.tabular.files import open_source
from pipeline.tabular.parsing import CodeList
from pipeline.tabular.source import PARQUET_SUFFIXES, ROW, RowBatch, Source

_NULL_MARKS = ["", "na", "n/a", "nan", "null", "x", "c", "d", "*", ":", ".", "..", "..."]  # of a suppressed count
_MAX_COUNT = 10**15
_LEVEL, _GEOCODE, _COUNT = "level", "geocode", "count"  # no attribute can have these names


class _Entries(NamedTuple):
    """Counts, each with its position in the file. `levels` are indices in the hierarchy's levels."""

    rows: Ints
    levels: Ints
    areas: Ints
    cells: Ints
    counts: Ints


def find_table_files(directory: Path, design: Design) -> dict[str, Path]:
    """Return the file of each table that has one: its name with any suffix. Parquet is preferred."""
    result: dict[str, Path] = {}
    for table in design.published_tables:
        paths = [
            path
            for path in directory.iterdir()
            if Path(path.name.removesuffix(".gz")).stem.casefold() == table.name.casefold()
        ]
        paths = [path for path in paths if path.suffix.lower() in PARQUET_SUFFIXES] or paths
        if len(paths) > 1:
            raise InputError(
                f"{directory}: {' and '.join(sorted(path.name for path in paths))} are one table. Keep one"
            )
        result |= {table.name: paths[0]} if paths else {}
    return result


def read_external_tables(directory: Path, design: Design, file: FileSection, skip_unlisted: bool) -> ExternalTables:
    """Read the tables in `directory`. A cell without a row is 0; a table or a level without one is not published."""
    paths, counts, sections, notes = find_table_files(directory, design), {}, {}, []
    titles = {table: f"“{design.labels.get_table_title(table.name)}”" for table in design.published_tables}
    if without_file := [titles.pop(table) for table in design.published_tables if table.name not in paths]:
        notes.append(f"Tables that have no file, and are not scored: {', '.join(without_file)}.")
    for table, title in titles.items():
        reader = _TableReader(design, table, skip_unlisted)
        by_level = reader.read_counts(paths[table.name], file)
        if reader.unlisted_count:
            notes.append(f"Rows of {title} that are skipped for their unlisted areas: {reader.unlisted_count:,}.")
        if absent := [
            design.labels.get_level_title(level.name) for level in table.levels if len(level) and level not in by_level
        ]:
            scope = "those levels" if table.name in design.sections.tables else "it"
            notes.append(f"The table {title} has no row by {', '.join(absent)}, so {scope} cannot be scored.")
        empty = Histogram.from_dense(np.zeros((0, table.size), np.int64))
        by_level = {level: by_level.get(level, empty) for level in table.levels if level in by_level or not len(level)}
        if section := design.sections.tables.get(table.name):
            update: dict[str, object] = {"levels": [level.name for level in by_level]}
            if table.margins and all(_lacks_margins(table, histogram) for histogram in by_level.values()):
                by_level = {level: table.drop_margins(histogram) for level, histogram in by_level.items()}
                update |= {"margins": False, "subtotals": False}
            sections[table.name], counts[table.name] = section.model_copy(update=update), by_level
        elif not absent:
            counts[table.name] = by_level
    if not sections:
        raise InputError(f"{directory}: has no file of a table of persons. Name each like {design.tables[0].name}.csv")
    return ExternalTables(restrict_tables(design, sections), counts, notes)


def _lacks_margins(table: Table, counts: Histogram) -> bool:
    return len(table.drop_margins(counts).cells) == len(counts.cells)


class _TableReader:
    """Reads the file of `table`. `unlisted_count` is the number of rows that it skipped for their areas."""

    def __init__(self, design: Design, table: Table, skip_unlisted: bool) -> None:
        self._design, self._table, self._skip_unlisted = design, table, skip_unlisted
        self._levels = design.hierarchy.levels
        self._area_lists = [CodeList(level.codes) for level in self._levels]
        self.unlisted_count = 0

    def read_counts(self, path: Path, file: FileSection) -> TableCounts:
        """Return the counts at each level that has a row."""
        table, (source, is_wide) = self._table, self._open_source(path, file)
        chunks = (chunk for batch in source.iterate_batches() for chunk in self._parse_batch(batch, is_wide))
        entries, result = _Entries(*map(np.concatenate, zip(*chunks, strict=True))), {}
        for level in table.levels:
            if not (mask := entries.levels == self._levels.index(level)).any():
                continue
            keys = entries.areas[mask] * table.size + entries.cells[mask]
            order = np.argsort(keys, kind="stable")
            if len(repeats := np.flatnonzero(np.diff(keys[order]) == 0)):
                first, second = (source.get_location(int(row)) for row in entries.rows[mask][order[repeats[0] :][:2]])
                raise InputError(f"{path}, {second}: repeats the area and cell of {first}. Keep one, or sum them")
            result[level] = Histogram.from_keys(keys[order], entries.counts[mask][order], len(level), table.size)
        if not result:
            levels = ", ".join(level.name for level in table.levels)
            raise InputError(f"{path}: has no row for an area of {levels}. Export it again, or remove the file")
        return result

    def _open_source(self, path: Path, file: FileSection) -> tuple[Source, bool]:
        """Return the source, and whether it has a column for each cell, keyed by the cell's index."""
        table, geography = self._table, self._design.sections.geography
        area = {_GEOCODE: [_GEOCODE, *filter(None, [geography.code]), "geoid"]}
        long = {axis.name: [axis.name] for axis in table.query.axes} | {_COUNT: [_COUNT]}
        source = open_source(path, "", area, long | {_LEVEL: [_LEVEL]}, file)
        if long.keys() <= source.columns.keys():
            return source, False
        if table.size <= MAX_COLUMNS:
            wide = {str(cell): [name] for cell, name in enumerate(format_cell_headings(self._design, table))}
            if wide.keys() & open_source(path, "", area, wide, file).columns.keys():
                return open_source(path, "", area | wide, {_LEVEL: [_LEVEL]}, file), True
        return open_source(path, "", area | long, {}, file), False  # raises, and names the absent column

    def _parse_batch(self, batch: RowBatch, is_wide: bool) -> Iterator[_Entries]:
        levels, areas = self._find_areas(batch)
        if (is_unlisted := areas < 0).any():
            self.unlisted_count += int(is_unlisted.sum())
            batch = RowBatch(batch.source, batch.frame.filter(~is_unlisted))
        keys = batch.frame[ROW].to_numpy(), levels[~is_unlisted], areas[~is_unlisted]
        if not is_wide:
            cells = self._read_cells(batch)
            yield _Entries(*(column[cells >= 0] for column in (*keys, cells, _read_counts(batch, _COUNT))))
            return
        for cell in range(self._table.size):
            counts = _read_counts(batch, str(cell))
            is_kept = (counts != 0) | (cell == 0)  # one cell of each row shows its level, and any repeat
            yield _Entries(*(column[is_kept] for column in (*keys, np.full(len(batch), cell), counts)))

    def _find_areas(self, batch: RowBatch) -> tuple[Ints, Ints]:
        """Return each row's level and area. The area is -1 if it is unlisted and may be skipped."""
        codes, areas = batch[_GEOCODE].cast(pl.String), np.full(len(batch), -1, np.int64)
        if _LEVEL in batch:
            names = [level.name for level in self._levels]
            remedy = f"Write one of {', '.join(names)}"
            levels = CodeList(pl.Series(names)).read_cells(batch, _LEVEL, "a level of the config", remedy)
            for index in np.unique(levels):
                areas[levels == index] = self._area_lists[index].find_indices(codes.filter(levels == index))
        else:
            levels = np.zeros(len(batch), np.int16)
            for index in map(self._levels.index, self._table.levels):
                matches = self._area_lists[index].find_indices(codes)
                if len(shared := np.flatnonzero((matches >= 0) & (areas >= 0))):
                    first, second = self._levels[levels[shared[0]]].name, self._levels[index].name
                    cause = f"{codes[int(shared[0])]!r} is a code of {first} and of {second}"
                    raise batch.create_error(shared, _GEOCODE, f"{cause}. Add a column level")
                levels[matches >= 0], areas[matches >= 0] = index, matches[matches >= 0]
        if len(unlisted := np.flatnonzero(areas < 0)):
            # A code that a spreadsheet damaged is never skipped, since its area would be scored as empty.
            is_damaged = strip_cells(codes.gather(unlisted)).str.contains(f"^$|{parsing.ROUNDED_CODE}").to_numpy()
            if len(invalid := unlisted[is_damaged] if self._skip_unlisted else unlisted):
                cause = f"is not an area of the geography. Correct it. {UNLISTED_REMEDY}"
                raise batch.create_error(
                    invalid, _GEOCODE, parsing.describe_invalid_code(codes[int(invalid[0])], cause)
                )
        return levels, areas

    def _read_cells(self, batch: RowBatch) -> Ints:
        """Return each row's cell, or -1 for a total in a table without margins."""
        cells, is_margin = np.zeros(len(batch), np.int64), np.zeros(len(batch), bool)
        for axis, codes in zip(self._table.query.axes, self._table.labels, strict=True):
            indices = self._read_categories(batch, axis.name, codes)
            cells, is_margin = cells * len(codes) + indices, is_margin | (indices < 0)
        return np.where(is_margin, -1, cells)

    def _read_categories(self, batch: RowBatch, name: str, codes: Sequence[str]) -> Ints:
        """Match codes, then labels, then codes as `encode_csv` escapes them, and then words for a total."""
        indices = CodeList(pl.Series(codes)).find_cells(batch, name).astype(np.int64)
        for aliases in (self._design.labels.get_category_labels(name, codes), [f"'{code}" for code in codes]):
            if len(unknown := np.flatnonzero(indices < 0)) and len(set(aliases)) == len(aliases):
                indices[unknown] = CodeList(pl.Series(aliases)).find_indices(batch[name].gather(unknown))
        unknown = np.flatnonzero(indices < 0)
        texts = strip_cells(batch[name].gather(unknown))
        if len(invalid := unknown[~texts.str.contains(TOTAL_CODE).to_numpy()]):
            cause = f"is not a category of {name} in this table. Correct it, or the config"
            raise batch.create_error(invalid, name, parsing.describe_invalid_code(batch[name][int(invalid[0])], cause))
        indices[unknown] = len(codes) - 1 if self._table.margins else -1
        return indices


def _read_counts(batch: RowBatch, column: str) -> Ints:
    """Return integers of either sign, with `NULL` for a suppressed count."""
    if (cells := batch[column]).dtype.is_integer():
        is_null, is_negative, magnitudes = cells.is_null(), cells < 0, cells.abs().fill_null(0)
    else:
        text = strip_cells(cells)
        is_null, is_negative = text.str.to_lowercase().is_in(_NULL_MARKS), text.str.contains(r"^[-\u2212]\d")
        magnitudes = text.str.replace(r"^[-\u2212](\d)", "${1}").set(is_null, "0")
    counts = parsing.read_integers(batch.with_columns({column: magnitudes}), column, _MAX_COUNT)
    return np.where(is_null.to_numpy(), NULL, np.where(is_negative.fill_null(False).to_numpy(), -counts, counts))
