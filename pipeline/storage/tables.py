"""Tables as files: level, geocode, one text column for each axis, count, and optionally sum and mean."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl

from geography import Histogram, Level
from geography.arrays import Ints, split_batches
from pipeline.model import NULL, Table
from pipeline.tabular.parquet import EncodingTask, FrameBuilder, create_encoding_tasks, write_encoded_files

MEASURES = ("count", "sum")
MEAN = pl.when(pl.col("count") > 0).then(pl.col("sum") / pl.col("count")).alias("mean")
_FRAME_ROWS = 250_000
_BYTES_PER_VALUE = 22  # in a frame of text columns, as a reader holds it


@dataclass(frozen=True)
class TableLayout:
    """The columns of a table's file. Unlike a `Table` it holds no geography, so it is cheap to send to a worker.

    Attributes:
        level_names: The table's levels, in the order of the file.
        labels: The labels of each axis, by its name.
        measure_count: 2 if there are sums besides the counts, and otherwise 1.
        lists_zeros: Whether there is a row for every cell.
        has_means: Whether there is a column of means.
    """

    level_names: Sequence[str]
    labels: dict[str, tuple[str, ...]]
    measure_count: int
    lists_zeros: bool
    has_means: bool

    @classmethod
    def from_table(cls, table: Table, measure_count: int) -> Self:
        """Return the layout of `table`."""
        labels = dict(zip((axis.name for axis in table.query.axes), table.labels, strict=True))
        level_names = [level.name for level in table.levels]
        return cls(level_names, labels, measure_count, table.zeros, measure_count > 1 and table.has_means)

    @property
    def schema(self) -> pl.Schema:
        """The columns, without the means."""
        text = dict.fromkeys(["level", "geocode", *self.labels], pl.String())
        return pl.Schema({**text, **dict.fromkeys(MEASURES[: self.measure_count], pl.Int64())})

    def build_frame(self, level_index: int, codes: pl.Series, measures: Sequence[Histogram]) -> pl.DataFrame:
        """Return the rows of the areas with `codes`, at one level. The level and the axes are `Enum` columns."""
        if self.lists_zeros:
            areas, cells = np.divmod(np.arange(len(codes) * measures[0].width), measures[0].width)
            values = [measure.to_dense().reshape(-1) for measure in measures]
        else:
            areas, cells = measures[0].areas, measures[0].cells
            values = [measure.expand_counts(measures[0]) for measure in measures]
        axes, cells = list[pl.Series](), cells.astype(np.uint32)
        for labels in reversed(self.labels.values()):
            quotients = cells // len(labels)
            axes.insert(0, _create_enum_series(labels).gather(pl.Series(cells - quotients * len(labels))))
            cells = quotients
        columns = [
            pl.repeat(self.level_names[level_index], len(areas), dtype=pl.Enum(self.level_names), eager=True),
            codes.gather(pl.Series(areas.astype(np.uint32))),
            *axes,
            *map(_create_measure_series, values),
        ]
        frame = pl.DataFrame(dict(zip(self.schema, columns, strict=True)))
        return frame.with_columns(MEAN) if self.has_means else frame


def write_table(path: Path, table: Table, *measures: Iterable[Histogram]) -> None:
    """Write `table` as Parquet. `measures` are the counts at each of its levels, and then the sums if it has any."""
    write_encoded_files(task() for task in create_table_tasks(path, table, *measures))


def create_table_tasks(path: Path, table: Table, *measures: Iterable[Histogram]) -> Iterator[EncodingTask]:
    """Return a task for each file that `write_table` would write."""
    builders = _iterate_builders(table, measures)
    row_bytes = _BYTES_PER_VALUE * (2 + len(table.shape) + len(measures))
    return create_encoding_tasks(path, ((build, row_count * row_bytes) for build, row_count in builders))


def iterate_table_frames(table: Table, *measures: Iterable[Histogram]) -> Iterator[pl.DataFrame]:
    """Yield the rows that `write_table` would write. The first frame is empty, and each other has one level."""
    return (build() for build, _ in _iterate_builders(table, measures))


def iterate_person_rows(table: Table, counts: Histogram) -> Iterator[pl.DataFrame]:
    """Yield frames with one row per person of `counts`, sorted like a table so that the order discloses nothing."""
    frames = (frame.cast({pl.Enum: pl.String}) for frame in iterate_table_frames(table, [counts]))
    persons = (frame[np.repeat(np.arange(len(frame)), frame["count"].to_numpy())] for frame in frames)
    return (frame.drop("level", "count") for frame in persons)


def _create_measure_series(values: Ints) -> pl.Series:
    return pl.Series(values).scatter(nulls, None) if len(nulls := np.flatnonzero(values == NULL)) else pl.Series(values)


def _create_enum_series(labels: Sequence[str]) -> pl.Series:
    return pl.Series(labels, dtype=pl.Enum(labels))


def _iterate_builders(table: Table, measures: Sequence[Iterable[Histogram]]) -> Iterator[tuple[FrameBuilder, int]]:
    """Yield the builder and the row count of each frame. The first is empty, since a file may have no other."""
    layout = TableLayout.from_table(table, len(measures))
    no_areas = [Histogram.from_dense(np.zeros((0, table.size), np.int64))] * len(measures)
    header = partial(layout.build_frame, 0, pl.Series(dtype=pl.String), no_areas)
    by_level = enumerate(zip(table.levels, *measures, strict=True))
    builders = (_split_level(layout, index, level, values) for index, (level, *values) in by_level)
    return chain([(header, 0)], chain.from_iterable(builders))


def _split_level(
    layout: TableLayout, level_index: int, level: Level, measures: Sequence[Histogram]
) -> Iterator[tuple[FrameBuilder, int]]:
    codes = level.codes
    if not codes.is_sorted():
        codes, measures = codes.gather(level.code_order), [measure.take_areas(level.code_order) for measure in measures]
    row_starts = np.arange(len(level) + 1) * measures[0].width if layout.lists_zeros else measures[0].starts
    for first, last in split_batches(row_starts, _FRAME_ROWS):
        # Copies, so that a pending task does not keep the whole table in memory.
        chunks = [Histogram.from_chunks([measure.slice_areas(first, last)]) for measure in measures]
        yield partial(layout.build_frame, level_index, codes[first:last], chunks), row_starts[last] - row_starts[first]
