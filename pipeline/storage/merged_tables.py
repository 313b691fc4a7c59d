"""Merged tables as files. They have the usual columns, and two more files list the members of each merged label."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np
import polars as pl

from geography import Histogram, Level
from geography.arrays import Ints, combine_labels, split_batches
from pipeline.errors import VerificationError
from pipeline.model import NULL, Design, Table
from pipeline.model.merged import RANGE_COLUMNS, CellRanges, MergedTable, create_mask, get_ranges_file, list_bits
from pipeline.storage.tables import MEASURES, TableLayout, iterate_table_frames
from pipeline.tabular.parquet import read_partitions, write_partitions
from pipeline.tabular.parsing import CodeList

AREAS_FILE, CATEGORIES_FILE = "units/areas.parquet", "units/categories.parquet"
MEMBER_COLUMNS = {AREAS_FILE: ("level", "geocode", "member"), CATEGORIES_FILE: ("table", "axis", "label", "member")}
_FRAME_ROWS = 250_000
_MIN_RANGE_LENGTH = 4  # so many consecutive categories are labelled by the first and the last


def list_merged_files(design: Design) -> list[str]:
    """Return the relative paths of the tables of `design`, and then those of the lists of members."""
    return [*(f"tables/{table.name}.parquet" for table in design.tables), *MEMBER_COLUMNS]


def write_merged_tables(public_directory: Path, design: Design, tables: Mapping[Table, MergedTable]) -> None:
    """Write the files of `list_merged_files`, and those of any ranges."""
    units = {level: labels for merged in tables.values() for level, labels in merged.units.items()}
    codes = {level: _format_unit_codes(level, units[level]) for level in design.hierarchy.levels if level in units}
    area_frames, category_rows = [], []
    for level, level_codes in codes.items():
        members = np.flatnonzero(np.bincount(units[level])[units[level]] > 1)
        frame = pl.DataFrame({"geocode": level_codes.gather(members), "member": level.codes.gather(members)})
        area_frames.append(frame.select(pl.lit(level.name).alias("level"), pl.all()).sort("geocode", "member"))
    for table, name in zip(design.tables, list_merged_files(design), strict=False):
        boxes, columns = tables[table].boxes, {}
        for index, (axis, labels) in enumerate(zip(table.query.axes, table.labels, strict=True)):
            label_of_mask = _format_merged_labels(labels, [box[index] for box in boxes])
            columns[axis.name] = pl.Series([label_of_mask[box[index]] for box in boxes], dtype=pl.String)
            for mask, label in label_of_mask.items():
                if mask.bit_count() > 1:
                    category_rows += [(table.name, axis.name, label, labels[bit]) for bit in list_bits(mask)]
        write_partitions(public_directory / name, _iterate_frames(tables[table], codes, columns))
        if tables[table].ranges:
            write_partitions(public_directory / get_ranges_file(table.name), _iterate_range_frames(tables[table]))
    write_partitions(public_directory / AREAS_FILE, area_frames)
    schema = dict.fromkeys(MEMBER_COLUMNS[CATEGORIES_FILE], pl.String)
    write_partitions(public_directory / CATEGORIES_FILE, [pl.DataFrame(category_rows, schema, orient="row")])


def read_merged_tables(public_directory: Path, design: Design) -> Iterator[MergedTable]:
    """Yield each table of `design`. Raise `VerificationError` for an undeclared code, or a repeated row or member."""
    areas, categories = (
        _read_frame(public_directory, name, pl.Schema(dict.fromkeys(columns, pl.String())))
        for name, columns in MEMBER_COLUMNS.items()
    )
    levels = {level.name: level for table in design.tables for level in table.levels}
    if unknown := set(areas["level"].unique()) - set(levels):
        raise VerificationError(f"{AREAS_FILE}: level {unknown.pop()!r} is not published")
    units, unit_codes = {}, {}
    for name, level in levels.items():
        units[level], unit_codes[level] = _read_units(level, areas.filter(level=name))
    for table, name in zip(design.tables, list_merged_files(design), strict=False):
        frame = _read_frame(public_directory, name, TableLayout.from_table(table, 1).schema)
        if (frame["count"] <= 0).any():
            raise VerificationError(f"{name}: a count is 0 or negative")
        masks, label_indices = [], [np.zeros(len(frame), np.int64)]
        for axis, labels in zip(table.query.axes, table.labels, strict=True):
            mask_of_label = _read_masks(
                labels[: len(labels) - table.margins], labels, categories.filter(table=table.name, axis=axis.name)
            )
            masks.append(list(mask_of_label.values()))
            label_indices.append(_find_indices(name, frame[axis.name], pl.Series(list(mask_of_label))))
        _, examples, box_indices = np.unique(combine_labels(label_indices), return_index=True, return_inverse=True)
        axes = list(zip(masks, label_indices[1:], strict=True))
        boxes = [tuple(axis_masks[indices[row]] for axis_masks, indices in axes) for row in examples]
        level_indices = _find_indices(name, frame["level"], pl.Series([level.name for level in table.levels]))
        values, width, counts = frame["count"].fill_null(NULL).to_numpy(), max(len(boxes), 1), {}
        for index, level in enumerate(table.levels):
            rows, first_areas = np.flatnonzero(level_indices == index), np.unique(units[level])
            positions = _find_indices(name, frame["geocode"].gather(rows), unit_codes[level].gather(first_areas))
            keys = first_areas[positions] * width + box_indices[rows]
            counts[level] = Histogram.from_keys(keys, values[rows], len(level), width)
            if len(counts[level].counts) != len(rows):
                raise VerificationError(f"{name}: at level {level.name}, a row is repeated")
        has_ranges = (public_directory / get_ranges_file(table.name)).exists()
        ranges = _read_ranges(public_directory, table) if has_ranges else {}
        yield MergedTable(table, boxes, {level: units[level] for level in table.levels}, counts, ranges)


def _format_unit_codes(level: Level, units: Ints) -> pl.Series:
    """Return the code of each area's unit: that of its first area, and then the number of others, as in "0101 +2"."""
    frame = pl.DataFrame({"code": level.codes.gather(units), "others": np.bincount(units)[units] - 1})
    is_merged, suffix = pl.col("others") > 0, " +"
    while level.codes.str.contains(suffix, literal=True).any():  # a merged code must not equal that of an area
        suffix += "+"
    merged_code = pl.col("code") + suffix + pl.col("others").cast(pl.String)
    return frame.select(pl.when(is_merged).then(merged_code).otherwise("code")).to_series()


def _format_merged_labels(labels: Sequence[str], masks: Sequence[int]) -> dict[int, str]:
    """Return a distinct label for each of `masks`, such as "a + c" or "a + c..f"."""
    result, used = {}, set(labels)
    for mask in sorted(set(masks), key=list_bits):
        terms = []
        for _, pairs in groupby(enumerate(list_bits(mask)), lambda pair: pair[1] - pair[0]):
            run = [labels[bit] for _, bit in pairs]
            terms += [f"{run[0]}..{run[-1]}"] if len(run) >= _MIN_RANGE_LENGTH else run
        label = " + ".join(terms)
        while mask.bit_count() > 1 and label in used:
            label = f"({label})"
        result[mask] = label
        used.add(label)
    return result


def _iterate_frames(
    merged: MergedTable, codes: Mapping[Level, pl.Series], columns: Mapping[str, pl.Series]
) -> Iterator[pl.DataFrame]:
    yield pl.DataFrame(schema=TableLayout.from_table(merged.table, 1).schema)
    for level in merged.table.levels:
        counts, level_codes = merged.counts[level].take_areas(level.code_order), codes[level].gather(level.code_order)
        for first, last in split_batches(counts.starts, _FRAME_ROWS):
            rows = counts.slice_areas(first, last)
            yield pl.DataFrame(
                {
                    "level": pl.repeat(level.name, len(rows.cells), dtype=pl.String, eager=True),
                    "geocode": level_codes.gather(first + rows.areas),
                    **{name: labels.gather(rows.cells) for name, labels in columns.items()},
                    "count": pl.Series(rows.counts).replace(NULL, None),
                }
            )


def _get_range_schema(table: Table) -> pl.Schema:
    return pl.Schema({**TableLayout.from_table(table, 0).schema, **dict.fromkeys(RANGE_COLUMNS, pl.Int64())})


def _iterate_range_frames(merged: MergedTable) -> Iterator[pl.DataFrame]:
    table, names = merged.table, _get_range_schema(merged.table).names()
    upper, lower = ([merged.ranges[level][side] for level in table.levels] for side in (1, 0))
    # The first measure determines the rows, and a lower bound of 0 is not stored.
    for frame in iterate_table_frames(replace(table, has_means=False), upper, lower):
        yield (
            frame.rename(dict(zip(MEASURES, reversed(RANGE_COLUMNS), strict=False)))
            .select(names)
            .cast({pl.Enum: pl.String})
        )


def _read_ranges(public_directory: Path, table: Table) -> dict[Level, CellRanges]:
    frame = _read_frame(public_directory, name := get_ranges_file(table.name), _get_range_schema(table))
    if frame["lower"].has_nulls() or (frame["lower"] < 0).any() or (frame["upper"] <= 0).any():
        raise VerificationError(f"{name}: a lower bound is null or negative, or an upper bound is not positive")
    cells = np.zeros(len(frame), np.int64)
    for axis, labels in zip(table.query.axes, table.labels, strict=True):
        cells = cells * len(labels) + _find_indices(name, frame[axis.name], pl.Series(labels))
    level_indices = _find_indices(name, frame["level"], pl.Series([level.name for level in table.levels]))
    bounds, ranges = [frame[column].fill_null(NULL).to_numpy() for column in RANGE_COLUMNS], {}
    for index, level in enumerate(table.levels):
        rows = np.flatnonzero(level_indices == index)
        keys = (
            _find_indices(name, frame["geocode"].gather(rows), level.codes).astype(np.int64) * table.size + cells[rows]
        )
        ranges[level] = CellRanges(*(Histogram.from_keys(keys, item[rows], len(level), table.size) for item in bounds))
        if len(ranges[level].upper.counts) != len(rows):
            raise VerificationError(f"{name}: at level {level.name}, a row is repeated")
    return ranges


def _read_frame(public_directory: Path, name: str, schema: pl.Schema) -> pl.DataFrame:
    frame = pl.concat(read_partitions(public_directory / name))
    if frame.schema != schema:
        raise VerificationError(f"{name}: does not have the columns {', '.join(schema)}, as text and integers")
    return frame


def _find_indices(name: str, column: pl.Series, codes: pl.Series) -> Ints:
    if ((indices := CodeList(codes).find_exact_indices(column)) < 0).any():
        raise VerificationError(f"{name}: {column.name} {column[int(indices.argmin())]!r} is not declared")
    return indices


def _read_units(level: Level, rows: pl.DataFrame) -> tuple[Ints, pl.Series]:
    """Return the unit of each area of `level`, and the code of that unit."""
    members, units = _find_indices(AREAS_FILE, rows["member"], level.codes), np.arange(len(level))
    if rows["member"].is_duplicated().any():
        raise VerificationError(f"{AREAS_FILE}: an area of level {level.name} is listed twice")
    units[members] = rows.with_columns(index=members).select(pl.col("index").min().over("geocode"))["index"].to_numpy()
    codes = _format_unit_codes(level, units)
    if not codes.gather(members).equals(rows["geocode"]):
        raise VerificationError(f"{AREAS_FILE}: at level {level.name}, a geocode does not match its members")
    return units, codes


def _read_masks(categories: Sequence[str], labels: Sequence[str], rows: pl.DataFrame) -> dict[str, int]:
    """Return the mask of each of `labels`, which are `categories` and any margin, and of each label in `rows`."""
    masks = {label: 1 << index for index, label in enumerate(labels)}
    indexed = rows.with_columns(index=_find_indices(CATEGORIES_FILE, rows["member"], pl.Series(categories)))
    for label, indices in indexed.group_by("label", maintain_order=True).agg("index").iter_rows():
        if label in masks:
            raise VerificationError(f"{CATEGORIES_FILE}: the label {label!r} is that of a category")
        masks[label] = create_mask(indices)
    return masks
