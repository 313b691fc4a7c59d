"""Stores the results of a stage's tasks on disk, so that a run can resume and need not hold them all in memory."""

import io
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from geography.arrays import Ints
from pipeline.runtime.workers import Workers

TaskResult = tuple[int, Sequence[Ints]]  # the area count and the arrays to store
Task = Callable[[], TaskResult]
_HEADER = np.dtype([("size", "<u8"), ("areas", "<u8"), ("checksum", "<u8")])


@dataclass(frozen=True)
class CheckpointEntry:
    """One task's result: `size` bytes at `offset` in `path`. Any machine that has the file can read it."""

    path: Path
    offset: int
    size: int
    area_count: int

    def read_arrays(self) -> list[Ints]:
        """Return the arrays that the task returned."""
        with self.path.open("rb") as file:
            file.seek(self.offset)
            arrays = []
            while file.tell() < self.offset + self.size:
                arrays.append(np.lib.format.read_array(file))
        return arrays


def run_with_checkpoints(
    path: Path, tasks: Iterable[Task], spans: Sequence[tuple[int, int]], workers: Workers
) -> Iterator[CheckpointEntry]:
    """Yield an entry for each of `tasks`, in order, and append new results to a checkpoint file named after `path`.

    `spans` has the range of areas of each task. Tasks that a run with the same `spans` completed are skipped.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    path = path.with_suffix(f".{zlib.crc32(np.array(spans).tobytes()):08x}").absolute()
    with path.open("ab") as file:
        entries = list(_iterate_valid_entries(path))
        end = file.truncate(entries[-1].offset + entries[-1].size if entries else 0)
        yield from entries
        remaining_tasks = (partial(_run_and_serialize, task) for task in islice(tasks, len(entries), None))
        for area_count, content in workers.run_bundled_tasks(remaining_tasks, len(spans) - len(entries)):
            file.write(np.array((len(content), area_count, _compute_checksum(area_count, content)), _HEADER).tobytes())
            file.write(content)
            file.flush()
            end += _HEADER.itemsize + len(content)
            yield CheckpointEntry(path, end - len(content), len(content), area_count)


def _run_and_serialize(task: Task) -> tuple[int, bytes]:
    (area_count, arrays), content = task(), io.BytesIO()
    for array in arrays:
        np.lib.format.write_array(content, array)
    return area_count, content.getvalue()


def _compute_checksum(area_count: int, content: bytes) -> int:
    return zlib.crc32(content, area_count + 1)  # nonzero seed: the zeros that a power failure can leave are invalid


def _iterate_valid_entries(path: Path) -> Iterator[CheckpointEntry]:
    """Yield the entries before the first that is truncated or corrupt."""
    file_size = path.stat().st_size
    with path.open("rb") as file:
        while len(header := file.read(_HEADER.itemsize)) == _HEADER.itemsize:
            size, area_count, checksum = np.frombuffer(header, _HEADER).item()
            if file.tell() + size > file_size or _compute_checksum(area_count, file.read(size)) != checksum:
                return
            yield CheckpointEntry(path, file.tell() - size, size, area_count)
