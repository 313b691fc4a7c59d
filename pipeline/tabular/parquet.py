"""Reads and writes a Parquet file that, if it is large, is a directory of partitions with the same name."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path

import polars as pl

from pipeline.runtime.writes import translate_write_errors

PARTITION_BYTES = 128 * 2**20  # in memory

type FrameBuilder = Callable[[], pl.DataFrame]
type EncodingTask = Callable[[], tuple[Path, bytes]]  # returns a file's path and content, and writes nothing


def write_partitions(path: Path, frames: Iterable[pl.DataFrame], row_group_size: int | None = None) -> None:
    """Write `frames` to `path` in order, with about two partitions in memory at a time.

    `row_group_size` is the minimum number of rows that a reader decodes.
    """
    # The estimate omits string views.
    sized = ((frame, frame.estimated_size() + 16 * frame.height * frame.width) for frame in frames)
    for file, partition in _assign_partitions(path, sized):
        with translate_write_errors(path):
            pl.concat(partition).write_parquet(file, compression_level=1, row_group_size=row_group_size, mkdir=True)


def create_encoding_tasks(path: Path, builders: Iterable[tuple[FrameBuilder, float]]) -> Iterator[EncodingTask]:
    """Yield a task for each partition of `path`, from the builder and the approximate bytes of each frame.

    `Enum` columns are stored as text, and are faster to encode than `String` columns.
    """
    return (partial(_encode_partition, *partition) for partition in _assign_partitions(path, builders))


def write_encoded_files(files: Iterable[tuple[Path, bytes]]) -> None:
    """Write the results of encoding tasks."""
    for path, content in files:
        with translate_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)


def list_partitions(path: Path) -> list[Path]:
    """Return the partitions of `path` in order, or `path` itself if it is a single file."""
    return sorted(path.iterdir()) if path.is_dir() else [path]


def read_partitions(path: Path) -> Iterator[pl.DataFrame]:
    """Read the partitions of `path` one at a time."""
    return map(read_partition, list_partitions(path))


def read_partition(file: Path) -> pl.DataFrame:
    """Read one of the files that `list_partitions` returns."""
    return pl.read_parquet(file, glob=False, hive_partitioning=False)


def scan_partitions(path: Path) -> pl.LazyFrame:
    """Return a lazy frame over all partitions of `path`."""
    return pl.scan_parquet(list_partitions(path), glob=False, hive_partitioning=False)


def count_rows(path: Path) -> int:
    """Return the total number of rows in the partitions of `path`."""
    return int(scan_partitions(path).select(pl.len()).collect().item())


def create_text_metadata(frame: pl.DataFrame) -> dict[str, str]:
    """Return the Parquet metadata with which the `Enum` columns of `frame` are read as `String`."""
    # Parquet stores both types as dictionary-encoded text. Only the Arrow schema in the footer tells them apart.
    frame.clear().cast({pl.Enum: pl.String}).write_parquet(header := io.BytesIO())
    return pl.read_parquet_metadata(header.getvalue())


def _encode_partition(path: Path, builders: Sequence[FrameBuilder]) -> tuple[Path, bytes]:
    frames, content = [build() for build in builders], io.BytesIO()
    pl.concat(frames).write_parquet(content, compression_level=1, metadata=create_text_metadata(frames[0]))
    return path, content.getvalue()


def _assign_partitions[Item](path: Path, items: Iterable[tuple[Item, float]]) -> Iterator[tuple[Path, list[Item]]]:
    """Yield the file and the items of each partition of `path`, from pairs of an item and its bytes."""
    partitions = _group_partitions(items)
    first = list(islice(partitions, 2))
    if len(first) == 1:
        yield path, first.pop()
        return
    for index, partition in enumerate(chain((first.pop(0) for _ in range(2)), partitions)):
        yield path / f"part-{index:05}.parquet", partition


def _group_partitions[Item](items: Iterable[tuple[Item, float]]) -> Iterator[list[Item]]:
    buffered: list[Item] = []
    buffered_bytes = 0.0
    for item, byte_count in items:
        if buffered_bytes >= PARTITION_BYTES:
            yield buffered
            buffered, buffered_bytes = [], 0
        buffered.append(item)
        buffered_bytes += byte_count
    yield buffered
