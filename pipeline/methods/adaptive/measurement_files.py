"""The noisy measurements of a table of adaptive detail as a file, ordered by batch of groups, level, group and area."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from pipeline.errors import VerificationError
from pipeline.estimation.adaptive.problem import LevelMeasurements
from pipeline.methods.adaptive.budget import LevelMechanisms
from pipeline.methods.adaptive.groups import GroupList
from pipeline.methods.adaptive.measure import BatchSource
from pipeline.methods.adaptive.table import AdaptiveTable
from pipeline.tabular.parquet import read_partitions, write_partitions
from pipeline.tabular.parsing import CodeList


class StoredBatch(NamedTuple):
    """A `BatchSource` that was read from a file."""

    levels: list[LevelMeasurements]

    def read_measurements(self) -> list[LevelMeasurements]:
        """Return the measurements of each level."""
        return self.levels


class MeasurementFile(NamedTuple):
    """Writes and reads the measurements of `table`, whose levels have the `mechanisms`, in `public_directory`."""

    table: AdaptiveTable
    mechanisms: Sequence[LevelMechanisms]
    public_directory: Path

    def write_batches(self, sources: Iterable[BatchSource]) -> None:
        """Write one source for each of the table's batches. A partition of the file has whole batches."""
        frames = (
            self._build_frame(self.table.groups.slice_sets(*span), source.read_measurements())
            for span, source in zip(self.table.batches, sources, strict=True)
        )
        write_partitions(self.public_directory / self.table.measurement_file_name, frames)

    def read_batches(self) -> Iterator[StoredBatch]:
        """Yield each batch. Raise `VerificationError` unless the file has exactly the layout that is written."""
        table, partition = self.table, pl.DataFrame()
        partitions = read_partitions(self.public_directory / table.measurement_file_name)
        for span in table.batches:
            groups, partition = (
                table.groups.slice_sets(*span),
                partition if len(partition) else next(partitions, partition),
            )
            row_count = len(groups) * sum(map(len, table.levels))
            frame, partition = partition.head(row_count), partition.slice(row_count)
            if len(frame) < row_count:
                raise self._create_error()
            levels = self._parse_frame(frame, len(groups))
            if not frame.equals(self._build_frame(groups, levels)):
                raise self._create_error()
            yield StoredBatch(levels)
        if len(partition) or next(partitions, None) is not None:
            raise self._create_error()

    def _build_frame(self, groups: GroupList, levels: Sequence[LevelMeasurements]) -> pl.DataFrame:
        frames, names = [], pl.Series([query.name for query in self.table.queries])
        for level, mechanisms, measured in zip(self.table.levels, self.mechanisms, levels, strict=True):
            details = measured.details.reshape(-1)
            group_indices, areas = np.divmod(np.arange(len(details)), len(level))
            values = pl.concat(
                pl.Series(cells.astype(np.int64)).arr.to_list() for cells in measured.cells if len(cells)
            )
            sizes = pl.Series(measured.sizes.reshape(-1), dtype=pl.Int64)
            frames.append(
                groups.to_frame()[group_indices].select(
                    pl.lit(level.name).alias("level"),
                    level.codes.gather(areas).alias("geocode"),
                    pl.all(),
                    size=sizes if mechanisms.sizes else pl.lit(None, pl.Int64),
                    size_variance=pl.lit(str(mechanisms.sizes.variance) if mechanisms.sizes else None, pl.String),
                    detail=names.gather(details.astype(np.int32)),
                    values=values.gather(np.argsort(np.argsort(details, kind="stable"))),
                    variance=pl.lit(str(mechanisms.cells.variance)),
                )
            )
        return pl.concat(frames)

    def _parse_frame(self, frame: pl.DataFrame, group_count: int) -> list[LevelMeasurements]:
        queries, levels, end = self.table.queries, [], 0
        names, cell_counts = CodeList(pl.Series([query.name for query in queries])), [query.size for query in queries]
        for level, mechanisms in zip(self.table.levels, self.mechanisms, strict=True):
            rows = frame[end : (end := end + group_count * len(level))]
            details, values = names.find_exact_indices(rows["detail"]), rows["values"]
            lengths = values.list.len().fill_null(0).to_numpy()
            if details.min() < 0 or (lengths != np.take(cell_counts, details)).any() or values.explode().has_nulls():
                raise self._create_error()
            flat, cell_details = values.explode().to_numpy(), details.repeat(lengths)
            cells = [flat[cell_details == detail].reshape(-1, count) for detail, count in enumerate(cell_counts)]
            sizes = rows["size"].fill_null(0).to_numpy(writable=True).reshape(group_count, -1)
            details = details.astype(np.int8).reshape(sizes.shape)
            levels.append(
                LevelMeasurements(sizes, mechanisms.size_variance, details, cells, float(mechanisms.cells.variance))
            )
        return levels

    def _create_error(self) -> VerificationError:
        cause = "does not have the groups, areas, cells and variances that the budget states"
        return VerificationError(f"{self.table.measurement_file_name} {cause}")
