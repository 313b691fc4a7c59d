"""The finished runs of a study, one Parquet file each, and the execution of those that are missing."""

import io
import json
from collections.abc import Callable, Mapping
from pathlib import Path

import polars as pl

from pipeline.errors import InputError
from pipeline.metrics.rows import ROW_SCHEMA
from pipeline.metrics.scoring import Scores
from pipeline.privacy.keys import Key
from pipeline.runtime.progress import Progress
from pipeline.runtime.workers import Resources, start_workers
from pipeline.storage.directory import write_atomically
from pipeline.studies.scenarios import RUN_VERSION
from pipeline.studies.simulation import RunContext

_MIN_PARALLEL_WORK = 100_000  # records times runs; below it, starting worker processes costs more than it saves
_MAX_PARALLEL_RECORDS = 20_000_000  # above it, a copy per worker takes too much memory, so each run uses all cores


class RunStore:
    """The runs in `confidential_directory` of a study with `seed`, whose largest input has `record_count` records.

    Attributes:
        context: The scratch directory and the resources of one run.
    """

    def __init__(
        self, confidential_directory: Path, seed: int, resources: Resources, record_count: int, progress: Progress
    ) -> None:
        self.seed, self._record_count, self._progress = seed, record_count, progress
        self._directory, scratch_directory = confidential_directory / "runs", confidential_directory / "scratch"
        self._directory.mkdir(exist_ok=True)
        scratch_directory.mkdir(exist_ok=True)
        is_large, serial = record_count > _MAX_PARALLEL_RECORDS, Resources(1)
        run_resources, self._pool_resources = (resources, serial) if is_large else (serial, resources)
        self.context = RunContext(scratch_directory.absolute(), run_resources)

    def get_path(self, *components: object) -> Path:
        """Return the file of the run that `components` identify."""
        return self._directory / f"{'-'.join(map(str, components))}.parquet"

    def derive_key(self, replicate: int) -> Key:
        """Return the key of `replicate`, counted from 1, which all scenarios share."""
        return Key.from_seed(self.seed).derive_subkey("replicate", replicate - 1)

    def run_missing(self, tasks: Mapping[Path, Callable[[], Scores]], stage: str) -> None:
        """Run each of `tasks` whose file does not exist, and store its result there. `stage` labels the progress."""
        pending = {path: task for path, task in tasks.items() if not path.exists()}
        is_parallel = len(pending) > 1 and len(pending) * self._record_count >= _MIN_PARALLEL_WORK
        with (
            self._progress.track_stage(f"{stage} {len(pending)} of {len(tasks)}", len(pending)) as advance,
            start_workers(self._pool_resources, is_parallel, self.context.scratch_directory) as pool,
        ):
            for path, scores in zip(pending, pool.run_tasks(pending.values()), strict=True):
                metadata = {"format_version": str(RUN_VERSION), "skipped": json.dumps(scores.skipped)}
                scores.rows.write_parquet(buffer := io.BytesIO(), metadata=metadata)
                write_atomically(path, [buffer.getvalue()])
                advance(1)


def read_run(path: Path) -> pl.DataFrame:
    """Return the metric rows of a stored run."""
    try:
        return pl.read_parquet(path, glob=False, hive_partitioning=False, schema=ROW_SCHEMA)
    except pl.exceptions.PolarsError:
        raise InputError(f"{path}: is damaged. Remove it to repeat that run") from None
