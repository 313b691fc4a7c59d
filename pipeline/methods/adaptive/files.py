"""A table of adaptive detail as a file, ordered by batch of groups, level, detail, group, area and cell."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from geography.arrays import Ints
from pipeline.errors import VerificationError
from pipeline.estimation.adaptive.problem import DetailCounts, LevelCounts
from pipeline.methods.adaptive.groups import GroupList
from pipeline.methods.adaptive.table import COUNT, MARGIN_OF_ERROR, AdaptiveDesign, AdaptiveTable
from pipeline.model import NULL
from pipeline.model.table import MARGIN
from pipeline.tabular.parquet import read_partitions, write_partitions
from pipeline.tabular.parsing import CodeList


class CountsBatch(NamedTuple):
    """The counts at each of the table's `levels`, for `groups`, which start at the index `first_group`."""

    first_group: int
    groups: GroupList
    levels: Sequence[LevelCounts]


class TableFile:
    """Writes and reads `table` of `adaptive` in `public_directory`."""

    def __init__(self, adaptive: AdaptiveDesign, table: AdaptiveTable, public_directory: Path) -> None:
        self._table, self._path = table, public_directory / table.file_name
        attributes = zip(adaptive.get_attribute_names(table), table.queries[-1].axes, strict=True)
        attribute_indices = {name: axis.attribute for name, axis in attributes}
        self._cell_labels = []  # for each detail, the columns that name its cells
        for query in table.queries:
            indices = np.unravel_index(np.arange(query.size), query.shape) if query.axes else ()
            labels = {
                axis.attribute: pl.Series(axis.labels).gather(i) for axis, i in zip(query.axes, indices, strict=True)
            }
            columns = {name: labels.get(index, [MARGIN] * query.size) for name, index in attribute_indices.items()}
            self._cell_labels.append(pl.DataFrame({"detail": [query.name] * query.size} | columns))

    def write_batches(self, batches: Iterable[Sequence[LevelCounts]]) -> None:
        """Write the counts of each of the table's batches. A partition of the file has whole batches."""
        spans = zip(self._table.batches, batches, strict=True)
        write_partitions(
            self._path, (self._build_frame(self._table.groups.slice_sets(*span), levels) for span, levels in spans)
        )

    def read_batches(self) -> Iterator[CountsBatch]:
        """Yield each batch. Raise `VerificationError` unless the file has exactly the layout that is written."""
        table, spans = self._table, list(self._table.batches)
        for partition in read_partitions(self._path):
            while len(partition):
                if not spans:
                    raise VerificationError(f"{table.file_name}: has rows after those of its last group")
                groups = table.groups.slice_sets(*(span := spans.pop(0)))
                names = CodeList(groups.to_frame()["group"].unique(maintain_order=True))
                sets = names.find_exact_indices(partition["group"])
                frame = partition.head(int(np.argmax(np.append(sets, -1) < 0)))
                levels = self._parse_frame(frame, groups, sets[: len(frame)])
                yield CountsBatch(int(table.groups.set_starts[span[0]]), groups, levels)
                partition = partition.slice(len(frame))
        if spans:
            raise VerificationError(
                f"{table.file_name}: lacks the group {table.groups.slice_sets(*spans[0]).groups[0].name!r}"
            )

    def _build_frame(self, groups: GroupList, levels: Sequence[LevelCounts]) -> pl.DataFrame:
        frames, group_labels = [], groups.to_frame()
        for level, level_counts in zip(self._table.levels, levels, strict=True):
            for cell_labels, (rows, counts, margins) in zip(self._cell_labels, level_counts, strict=True):
                group_indices, areas = np.divmod(np.repeat(rows, len(cell_labels)), len(level))
                values = (pl.Series(array.reshape(-1)).replace(NULL, None) for array in (counts, margins))
                columns = [
                    pl.repeat(level.name, len(areas), dtype=pl.String, eager=True).alias("level"),
                    level.codes.gather(areas).alias("geocode"),
                    *group_labels[group_indices],
                    *cell_labels[np.tile(np.arange(len(cell_labels)), len(rows))],
                    *map(pl.Series.alias, values, (COUNT, MARGIN_OF_ERROR), strict=True),
                ]
                frames.append(pl.DataFrame(columns))
        return pl.concat(frames)

    def _parse_frame(self, frame: pl.DataFrame, groups: GroupList, sets: Ints) -> list[LevelCounts]:
        table, error = (
            self._table,
            VerificationError(f"{self._table.file_name}: has missing, repeated or undeclared rows"),
        )
        is_any = (frame["match"] == "any").fill_null(False).to_numpy()
        group_indices = np.where(is_any, groups.set_starts[sets + 1] - 1, groups.set_starts[sets])
        level_indices = CodeList(pl.Series([level.name for level in table.levels])).find_exact_indices(frame["level"])
        details = CodeList(pl.Series([query.name for query in table.queries])).find_exact_indices(frame["detail"])
        counts, margins = (frame[name].fill_null(NULL).to_numpy() for name in (COUNT, MARGIN_OF_ERROR))
        levels: list[LevelCounts] = []
        for level_index, level in enumerate(table.levels):
            level_positions, codes = np.flatnonzero(level_indices == level_index), CodeList(level.codes)
            levels.append([])
            for detail, query in enumerate(table.queries):
                positions = level_positions[details[level_positions] == detail]
                if len(positions) % query.size:
                    raise error
                positions = positions.reshape(-1, query.size)
                areas = codes.find_exact_indices(frame["geocode"].gather(positions[:, 0]))
                rows = group_indices[positions[:, 0]] * len(level) + areas
                if (areas < 0).any() or (np.diff(rows) <= 0).any():
                    raise error
                levels[-1].append(DetailCounts(rows, counts[positions], margins[positions]))
            if len(levels[-1][0].rows) != len(groups) * len(level):
                raise error
        expected = self._build_frame(groups, levels)
        if frame.schema != expected.schema or not frame.equals(expected):
            raise error
        return levels
