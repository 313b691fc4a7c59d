"""`posterior`: joint draws of the true tables of a TopDown release."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from threadpoolctl import threadpool_limits

from geography import Histogram, Level
from geography.arrays import Floats, Ints, compute_offsets
from pipeline.errors import InputError, suggest_name
from pipeline.inference.monte_carlo import MIN_DRAWS
from pipeline.inference.posterior.intervals import (
    DEFAULT_DRAWS,
    MAX_DRAWS,
    summarise_histograms,
    summarise_values,
    validate_confidence,
)
from pipeline.inference.posterior.model import Model, ModelBuilder
from pipeline.inference.posterior.sampler import sample_draws
from pipeline.inference.posterior.source import create_model_builder
from pipeline.model import Query, Table
from pipeline.release.reader import ReleaseReader
from pipeline.runtime.paths import StrPath
from pipeline.storage.tables import iterate_table_frames

_MAX_STORED_COUNTS = 300_000_000
JOIN_MESSAGE = (
    "persons by a household attribute have no posterior, since only a truncated count of them is measured. "
    "Use `query` without --posterior"
)


class _Chain(NamedTuple):
    model: Model
    draws: list[Histogram]


class _TableSource(NamedTuple):
    """A table on the measured spine, the chain that has its cells, and its levels over the chain's leaves."""

    table: Table
    chain: _Chain
    levels: list[Level]

    def build_frame(self, draw: int) -> pl.DataFrame:
        """Return the rows of the table in one draw."""
        query = self.table.query
        counts = self.chain.draws[draw].project_cells(query.map_cells_from(self.chain.model.space), query.size)
        histograms = (self.table.add_margins(counts.aggregate_leaves(level)) for level in self.levels)
        return pl.concat(iterate_table_frames(self.table, histograms)).cast({pl.Enum: pl.String})


class Posterior:
    """Draws of the true counts of a release. The sampler runs when they are first needed, and they stay in memory.

    Attributes:
        count: The number of draws.
    """

    def __init__(self, reader: ReleaseReader, draw_count: int = DEFAULT_DRAWS, seed: int = 0) -> None:
        if not MIN_DRAWS <= draw_count <= MAX_DRAWS:
            raise InputError(f"draws must be from {MIN_DRAWS} to {MAX_DRAWS:,}, not {draw_count:,}")
        if seed < 0:
            raise InputError(f"the seed must be 0 or more, not {seed}")
        reader.measurement_step.open_measurements(reader.public_directory)  # raises if they are not published
        self._reader, self.count, self._seed = reader, draw_count, seed
        self._builders, self._chains = dict[str, ModelBuilder](), dict[tuple[str, bytes], _Chain]()

    def table(self, name: str, draw: int, levels: Sequence[str] | str | None = None) -> pl.DataFrame:
        """Return one draw of the table `name`, with the rows and the `count` column of the published one.

        Args:
            name: A table of persons or of households.
            draw: From 0 to `count` - 1.
            levels: The levels to return. Defaults to all of the table's.
        """
        if not 0 <= draw < self.count:
            raise InputError(f"the draws run from 0 to {self.count - 1}, not to {draw}")
        return self._prepare_table(name, levels).build_frame(draw)

    def interval(
        self,
        name: str,
        statistic: Callable[[pl.DataFrame], float],
        confidence: float = 0.9,
        levels: Sequence[str] | str | None = None,
    ) -> tuple[float, float, float]:
        """Return the posterior mean of `statistic` of the true table `name`, and the limits of its interval.

        `statistic` is called with `table(name, draw, levels)` for each draw.
        """
        validate_confidence(confidence, self.count)
        source = self._prepare_table(name, levels)
        values = np.array([statistic(source.build_frame(draw)) for draw in range(self.count)], float)
        if not np.isfinite(values).all():
            raise InputError("statistic must return a finite number for every draw. In a draw, any count may be 0")
        if not np.ptp(values):
            return float(values[0]), float(values[0]), float(values[0])
        return summarise_values(values, confidence)

    def validate_release(self, reader: ReleaseReader) -> None:
        """Raise `InputError` unless these are draws for the release of `reader`."""
        if reader.manifest != self._reader.manifest:
            raise InputError(f"posterior is of {self._reader.public_directory}, not of {reader.public_directory}")

    def summarise_counts(
        self,
        unit: str,
        target: Query,
        selection: Sequence[tuple[str, Ints]],
        confidence: float,
        *,
        together: bool,
    ) -> Floats:
        """Return the mean, standard error, lower and upper limit of each count, as [4, area * cell].

        Args:
            unit: The universe.
            target: The cells, in the schema of its measurements.
            selection: The names of levels of the measured spine, each with area indices.
            confidence: The probability of an interval.
            together: Whether to sum over the union of the areas.
        """
        validate_confidence(confidence, self.count)
        chain, levels = self._get_chain(unit, target, [name for name, _ in selection])
        sets = [
            level.leaves[level.starts[area] : level.starts[area + 1]]
            for level, (_, areas) in zip(levels, selection, strict=True)
            for area in areas
        ]
        sets = [np.unique(np.concatenate(sets))] if together else sets
        members, starts = np.concatenate(sets), compute_offsets(np.array(list(map(len, sets))))
        cell_map = target.map_cells_from(chain.model.space)
        draws = (draw.project_cells(cell_map, target.size) for draw in chain.draws)
        sums = [draw.sum_groups(members, starts) for draw in draws]
        return summarise_histograms(sums, confidence)

    def _prepare_table(self, name: str, levels: Sequence[str] | str | None) -> _TableSource:
        """Return the source of the frames of the table `name`, restricted to `levels`."""
        published = {table.name: table for table in self._reader.design.tables}
        if name not in published:
            raise InputError(f"there is no table {name!r} of persons or households. {suggest_name(name, published)}")
        if published[name].is_join:
            raise InputError(f"the table {name!r}: {JOIN_MESSAGE}")
        unit, names = published[name].universe, [level.name for level in published[name].levels]
        for level in (requested := [levels] if isinstance(levels, str) else names if levels is None else levels):
            if level not in names:
                raise InputError(f"levels: the table {name!r} has no level {level!r}. {suggest_name(level, names)}")
        table = next(table for table in self._get_builder(unit).design.tables if table.name == name)
        table = replace(table, levels=tuple(level for level in table.levels if level.name in requested))
        return _TableSource(table, *self._get_chain(unit, table.query, [level.name for level in table.levels]))

    def _get_builder(self, unit: str) -> ModelBuilder:
        if unit not in self._builders:
            self._builders[unit] = create_model_builder(self._reader, unit)
        return self._builders[unit]

    def _get_chain(self, unit: str, target: Query, level_names: Sequence[str]) -> tuple[_Chain, list[Level]]:
        """Return the chain that has `target`, and each named level with the chain's leaves as its leaves."""
        builder = self._get_builder(unit)
        hierarchy = builder.design.hierarchy
        finest = hierarchy.spine[builder.find_max_depth(target)]
        for name in level_names:
            if hierarchy.nest_level(finest, hierarchy[name]) is None:
                raise InputError(
                    f"the measurements are too noisy to show how {target.name} varies below the level {finest.name}, "
                    f"so a posterior for {name} would rest on the prior alone. Ask for unions of areas of "
                    f"{finest.name}, or for coarser cells"
                )
        key = unit, b"" if builder.is_joint else b"".join(groups.tobytes() for groups in target.groups)
        if key not in self._chains:
            model = builder.build_model(target)
            if (size := self.count * len(model.initial_counts.counts)) > _MAX_STORED_COUNTS:
                raise InputError(
                    f"{self.count:,} draws would hold about {size:,} nonzero counts, and the limit is "
                    f"{_MAX_STORED_COUNTS:,}. Use fewer draws"
                )
            with threadpool_limits(1):  # on small matrices, further BLAS threads only spin
                draws = sample_draws(model, np.random.default_rng(self._seed), self.count)
            self._chains[key] = _Chain(model, draws)
        nested = (hierarchy.nest_level(self._chains[key].model.levels[-1], hierarchy[name]) for name in level_names)
        return self._chains[key], [level for level in nested if level is not None]


def posterior(release: StrPath, *, draws: int = DEFAULT_DRAWS, seed: int = 0) -> Posterior:
    """Return the posterior of the true tables of a TopDown release with published measurements.

    It reads only the public files, and spends no budget.

    Args:
        release: The release's directory, or a copy of its public/.
        draws: The number of draws.
        seed: The seed of the sampler.
    """
    return Posterior(ReleaseReader.from_directory(Path(release)), draws, seed)
