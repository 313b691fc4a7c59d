"""`bootstrap`: a parametric bootstrap, which takes the published counts as ground truth and draws fresh noise."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from geography import Histogram
from geography.arrays import Floats
from pipeline.errors import InputError, suggest_name
from pipeline.model import HOUSEHOLDS, Design, Table
from pipeline.model.counts import Counts
from pipeline.privacy.keys import Key
from pipeline.release.reader import ReleaseReader
from pipeline.runtime.paths import StrPath
from pipeline.runtime.progress import Progress
from pipeline.runtime.workers import Resources, start_workers
from pipeline.steps.protocols import MeasurementStep, StepContext
from pipeline.storage.directory import ReleaseDirectory
from pipeline.storage.manifest import MARKER, MARKER_TEXT
from pipeline.storage.tables import write_table
from pipeline.tabular.parquet import scan_partitions
lazy from pipeline.inference.posterior.draws import Posterior
lazy from pipeline.inference.posterior.intervals import count_draws

FORMAT_VERSION = 2  # version 1 has no copy of the release
INDEX_FILE, RELEASE_DIRECTORY = "replicates.json", "release"
MAX_REPLICATES = 1000
_UNCALIBRATED_HINT = "uncalibrated=True uses the replicates alone, and covers small counts as little as half the time"
# With fewer leaves, workers cost more than they save. With more, one replicate needs all workers.
_PARALLEL_LEAVES = range(2_000, 500_000)


@dataclass(frozen=True)
class Replicates:
    """Bootstrap replicates on disk. Replicate 0 is the release itself.

    Attributes:
        folder: The directory that holds them.
        count: The number of replicates, excluding replicate 0.
        table_names: The tables that each replicate has.
        format_version: The version of the stored format.
    """

    folder: Path
    count: int
    table_names: list[str]
    format_version: int = FORMAT_VERSION

    @classmethod
    def open(cls, folder: StrPath) -> Self:
        """Open the replicates that `bootstrap` wrote to `folder`."""
        try:
            metadata = json.loads(Path(folder, INDEX_FILE).read_bytes())
            if metadata["format_version"] in (1, FORMAT_VERSION):
                return cls(Path(folder), metadata["replicates"], metadata["tables"], metadata["format_version"])
        except OSError, ValueError, KeyError, TypeError:
            raise InputError(f"{folder}: holds no finished replicates") from None
        raise InputError(f"{folder}: has format version {metadata['format_version']!r}, which needs a later tallyveil")

    def table(self, name: str, replicate: int) -> pl.DataFrame:
        """Read the table `name` of one replicate, from 0 to `count`."""
        if name not in self.table_names:
            raise InputError(f"there is no table {name!r}. {suggest_name(name, self.table_names)}")
        if not 0 <= replicate <= self.count:
            raise InputError(f"the replicates run from 0 to {self.count}, not to {replicate}")
        return scan_partitions(self.folder / str(replicate) / f"{name}.parquet").collect()

    def interval(
        self,
        name: str,
        statistic: Callable[[pl.DataFrame], float],
        confidence: float = 0.9,
        levels: Sequence[str] | str | None = None,
        *,
        uncalibrated: bool = False,
    ) -> tuple[float, float, float]:
        """Return an estimate of `statistic` of the true table `name`, and the lower and upper bounds of its interval.

        They are those of `Posterior.interval`, which needs a release with published measurements.

        Args:
            name: The table.
            statistic: A function of its rows.
            confidence: The probability of the interval.
            levels: The levels whose rows `statistic` gets. Defaults to all.
            uncalibrated: Whether to use the replicates' mean and root mean squared error instead. That interval
                undercovers. Replicates of format version 1 have no other, and raise `InputError` unless this is set.
        """
        if not 0 < confidence < 1:
            raise InputError(f"confidence must be between 0 and 1, such as 0.9, not {confidence}")
        if not uncalibrated:
            return self._get_posterior(count_draws(confidence)).interval(name, statistic, confidence, levels)
        tables = (self.table(name, index) for index in range(self.count + 1))
        if levels is not None:
            selected = [levels] if isinstance(levels, str) else list(levels)
            tables = (table.filter(pl.col("level").is_in(selected)) for table in tables)
        published, *replicated = map(statistic, tables)
        corrected, half_width = correct_bias(published, np.array(replicated), confidence)
        return float(corrected), float(corrected - half_width), float(corrected + half_width)

    @cached_property
    def _posteriors(self) -> dict[int, Posterior]:
        return {}

    def _get_posterior(self, draw_count: int) -> Posterior:
        if self.format_version == 1:
            raise InputError(
                f"{self.folder}: format version 1 has no copy of the measurements, which a valid interval needs. Use "
                f"pipeline.posterior(release).interval, or run `bootstrap` again. {_UNCALIBRATED_HINT}"
            )
        if not (self.folder / RELEASE_DIRECTORY).exists():
            raise InputError(
                f"{self.folder}: a valid interval needs a release with publish_measurements = true. "
                f"{_UNCALIBRATED_HINT}"
            )
        if draw_count not in self._posteriors:
            reader = ReleaseReader.from_directory(self.folder / RELEASE_DIRECTORY)
            self._posteriors[draw_count] = Posterior(reader, draw_count)
        return self._posteriors[draw_count]


def correct_bias(published: Floats | float, replicated: Floats, confidence: float) -> tuple[Floats, Floats]:
    """Return the bias-corrected values and their intervals' half-widths. `replicated` has the replicates on axis 0.

    The replicates' bias is only an estimate of the release's, so the interval uses their root mean squared error.
    """
    errors = replicated - published
    half_width = NormalDist().inv_cdf((1 + confidence) / 2) * np.sqrt((errors**2).mean(axis=0))
    return published - errors.mean(axis=0), half_width


def bootstrap(
    release: StrPath,
    out: StrPath,
    *,
    replicates: int = 25,
    seed: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = False,
) -> Replicates:
    """Write `replicates` replicates of a TopDown release to `out`. It reads no record and spends no budget."""
    resources = Resources.from_options(workers, None, scheduler)
    if not 2 <= replicates <= MAX_REPLICATES:
        raise InputError(f"replicates must be from 2 to {MAX_REPLICATES:,}, not {replicates:,}")
    directory = ReleaseDirectory(Path(out)).path
    if directory.is_file() or any(directory.glob("*")):
        raise InputError(f"{directory}: is not an empty directory, and nothing is overwritten. Choose another")
    reader = ReleaseReader.from_directory(Path(release))
    step, design = reader.measurement_step, reader.design
    if HOUSEHOLDS in design.universes:
        raise InputError(f"{release}: tables of households and joins cannot be simulated from persons. Use `query`")
    if (counts := reader.get_level_counts(design.schema.detailed, design.hierarchy.finest)) is None:
        raise InputError(f"{release}: has neither microdata nor a table of all attributes at the finest level")
    key = Key.from_entropy() if seed is None else Key.from_seed(seed).derive_subkey("bootstrap")
    step.validate_invariants(invariant_values := reader.read_invariant_values())
    leaf_count = len(design.hierarchy.finest)
    inner, outer = (resources, Resources(1)) if leaf_count >= _PARALLEL_LEAVES.stop else (Resources(1), resources)
    directory.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=directory.parent) as temporary,
        start_workers(outer, leaf_count in _PARALLEL_LEAVES, Path(temporary)) as pool,
        Progress(progress).track_stage("Making replicates", replicates + 1) as advance,
    ):
        staging = Path(temporary, "staging").absolute()
        keys = [None, *(key.derive_subkey("replicate", index) for index in range(replicates))]
        write = partial(_write_replicate, step, _GroundTruth(design, counts, invariant_values))
        tasks = (partial(write, subkey, staging / str(index), inner) for index, subkey in enumerate(keys))
        for _ in pool.run_tasks(tasks):
            advance(1)
        metadata = {"format_version": FORMAT_VERSION, "replicates": replicates, "tables": list(design.sections.tables)}
        (staging / INDEX_FILE).write_text(json.dumps(metadata | {"publishable": reader.manifest.publishable}, indent=1))
        if reader.manifest.last_step[1].get("publish_measurements"):
            shutil.copytree(reader.public_directory, staging / RELEASE_DIRECTORY)
        if not reader.manifest.publishable:
            (staging / MARKER).write_text(MARKER_TEXT)
        staging.rename(directory)
    return Replicates.open(directory)


class _GroundTruth(NamedTuple):
    design: Design
    counts: Histogram
    invariant_values: list[Histogram]


def _write_replicate(
    step: MeasurementStep, truth: _GroundTruth, key: Key | None, directory: Path, resources: Resources
) -> None:
    """Write the tables of one replicate: simulated with `key`, or tabulated from `truth` if `key` is None."""
    design, counts, invariant_values = truth
    get_counts: Callable[[Table], Iterable[Histogram]] = Counts([(design.schema.detailed, counts)]).iterate_table_levels
    if key is not None:
        with tempfile.TemporaryDirectory(dir=directory.parents[1]) as temporary:
            context = StepContext(directory, Path(temporary), resources, Progress())
            get_counts = step.simulate_tables(counts, invariant_values, key, context).counts
    for table in design.tables:
        write_table(directory / f"{table.name}.parquet", table, get_counts(table))
