"""Reads the files of `pipeline.storage.tables`, and checks their columns, codes and order. A partition is one task."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from geography import Hierarchy, Histogram, Level
from geography.arrays import Ints, compute_offsets, narrow_integers
from geography.lazy_histogram import LazyHistogram
from pipeline.errors import VerificationError
from pipeline.model import NULL, Table
from pipeline.runtime.workers import Workers
from pipeline.storage.tables import MEAN, MEASURES, TableLayout
from pipeline.tabular.parquet import list_partitions, read_partition
from pipeline.tabular.parsing import CodeList

LevelHistograms = dict[Level, Histogram]
LazyLevels = dict[Level, LazyHistogram]


class TableFile(NamedTuple):
    """The file of `table`. It has sums if `measure_count` is 2, and one row per person if `is_microdata`."""

    path: Path
    table: Table
    measure_count: int = 1
    is_microdata: bool = False


class _LevelRows(NamedTuple):
    """Consecutive rows of one level. `geocodes` and `run_lengths` are the run-length encoding of their areas."""

    level_index: int
    geocodes: pl.Series
    run_lengths: Ints
    cells: Ints
    measures: list[Ints]


def create_code_lists(hierarchy: Hierarchy) -> dict[Level, CodeList]:
    """Return the sorted area codes of each level, for the functions that read tables."""
    return {
        level: CodeList(level.codes if level.codes.is_sorted() else level.codes.sort()) for level in hierarchy.levels
    }


def read_table(
    path: Path, table: Table, codes: Mapping[Level, CodeList], measure_count: int = 1, *, is_microdata: bool = False
) -> list[LevelHistograms]:
    """Return the counts by level, and then any sums. The arguments are as in `TableFile`."""
    measures = next(read_tables([TableFile(path, table, measure_count, is_microdata)], codes, Workers()))
    return [{level: values.to_histogram() for level, values in by_level.items()} for by_level in measures]


def read_tables(
    files: Sequence[TableFile], codes: Mapping[Level, CodeList], workers: Workers
) -> Iterator[list[LazyLevels]]:
    """Yield the counts by level, and then any sums, of each of `files`. `workers` parse the partitions."""
    tasks = list(map(_create_tasks, files))
    results = workers.run_tasks(chain.from_iterable(tasks))
    for file, file_tasks in zip(files, tasks, strict=True):
        yield _assemble_table(file, chain.from_iterable(islice(results, len(file_tasks))), codes)


def _create_tasks(file: TableFile) -> list[Callable[[], list[_LevelRows]]]:
    layout = TableLayout.from_table(file.table, file.measure_count)
    parse = partial(_parse_partition, file.path.name, layout, file.is_microdata)
    return [partial(parse, path) for path in list_partitions(file.path.absolute())]


def _parse_partition(name: str, layout: TableLayout, is_microdata: bool, path: Path) -> list[_LevelRows]:
    frame = read_partition(path)
    if is_microdata:
        runs = frame.select(pl.struct(pl.all()).rle()).to_series().struct
        level = pl.lit(layout.level_names[0]).alias("level")
        frame = runs.field("value").struct.unnest().select(level, pl.all(), count=runs.field("len").cast(pl.Int64))
    if layout.measure_count > 1 and "mean" in frame.columns:
        if not frame["mean"].equals(frame.select(MEAN).to_series()):
            raise VerificationError(f"{name}: a mean is not its sum over its count")
        frame = frame.drop("mean")
    if frame.schema != layout.schema:
        raise VerificationError(f"{name}: does not have the columns {', '.join(layout.schema)}, as text and integers")
    cells = np.zeros(len(frame), np.int32)
    for column, labels in zip(frame.get_columns()[2:], layout.labels.values(), strict=False):
        cells *= len(labels)
        cells += _find_codes(name, column, CodeList(pl.Series(labels)))
    level_names, level_lengths = _encode_runs(frame["level"])
    level_indices = _find_codes(name, level_names, CodeList(pl.Series(layout.level_names)))
    starts = compute_offsets(level_lengths)
    result = []
    for index, first, last in zip(level_indices, starts, starts[1:], strict=False):
        rows, level_cells = frame[first:last], cells[first:last]
        geocodes, run_lengths = _encode_runs(rows["geocode"])
        is_ascending = level_cells[1:] > level_cells[:-1]
        is_ascending[np.cumsum(run_lengths[:-1]) - 1] = True
        if not is_ascending.all():
            raise _create_order_error(name, layout.level_names[index])
        measures = [narrow_integers(rows[key].fill_null(NULL).to_numpy()) for key in MEASURES[: layout.measure_count]]
        result.append(_LevelRows(index, geocodes, run_lengths, narrow_integers(level_cells), measures))
    return result


def _assemble_table(file: TableFile, parsed: Iterable[_LevelRows], codes: Mapping[Level, CodeList]) -> list[LazyLevels]:
    """Join the rows of all partitions, and check what spans them: the areas' codes and order, and the zeros."""
    name, table = file.path.name, file.table
    row_counts = [np.zeros(len(level), np.int64) for level in table.levels]
    level_chunks = [[[np.zeros(0, np.int8)] * (1 + file.measure_count)] for _ in table.levels]  # cells and measures
    last_row = (0, -1, -1)  # level, area and cell
    for rows in parsed:
        if rows.level_index < last_row[0]:
            raise VerificationError(f"{name}: its levels are out of order")
        level = table.levels[rows.level_index]
        areas = _find_codes(name, rows.geocodes, codes[level])
        if (areas[1:] <= areas[:-1]).any() or (rows.level_index, areas[0], rows.cells[0]) <= last_row:
            raise _create_order_error(name, level.name)
        last_row = rows.level_index, areas[-1], rows.cells[-1]
        row_counts[rows.level_index][areas] += rows.run_lengths
        level_chunks[rows.level_index].append([rows.cells, *rows.measures])
    result: list[LazyLevels] = [{} for _ in range(file.measure_count)]
    for level, starts in zip(table.levels, map(compute_offsets, row_counts), strict=True):
        cells, *columns = map(np.concatenate, zip(*level_chunks.pop(0), strict=True))
        if len(cells) != len(level) * table.size if table.zeros else not columns[0].all():
            raise VerificationError(f"{name}: level {level.name} must list {'all' if table.zeros else 'no'} zeros")
        for by_level, counts in zip(result, columns, strict=True):
            by_level[level] = LazyHistogram.from_arrays(starts, cells, counts, table.size)
            if not level.codes.is_sorted():
                by_area = by_level[level].to_histogram().take_areas(np.argsort(level.code_order))
                by_level[level] = LazyHistogram.from_histogram(by_area)
    return result


def _encode_runs(column: pl.Series) -> tuple[pl.Series, Ints]:
    runs = column.rle().struct
    return runs.field("value").alias(column.name), runs.field("len").to_numpy()


def _find_codes(name: str, column: pl.Series, code_list: CodeList) -> Ints:
    if ((indices := code_list.find_exact_indices(column)) < 0).any():
        raise VerificationError(f"{name}: {column.name} {column[int(indices.argmin())]!r} is not declared")
    return indices


def _create_order_error(name: str, level_name: str) -> VerificationError:
    return VerificationError(f"{name}: at level {level_name}, rows are repeated or out of order")
