"""The noisy counts of some areas of one table, with the distribution of their noise."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl

from geography.arrays import Floats, Ints
from pipeline.errors import InputError
from pipeline.inference.estimates import Estimates, build_rows, compute_critical_value, label_cells
from pipeline.inference.selection import TableSelection, select_areas, select_table
from pipeline.model import PERSONS, Table
from pipeline.privacy.distributions import Distribution
from pipeline.privacy.moments import compute_log_weights, compute_radius, compute_variance
from pipeline.release.reader import ReleaseReader
from pipeline.runtime.paths import StrPath
from pipeline.steps.error_models import AdditiveNoiseStep
from pipeline.steps.protocols import MeasurementStep


@dataclass(frozen=True, eq=False)
class NoisyTable:
    """True counts plus noise of a public distribution.

    Attributes:
        selection: The table and its areas.
        counts: The noisy counts, of shape [area, cell], without margins.
        variances: The variance of the noise on each of them.
        distributions: That of the independent noise in each area, or None if exact invariants make cells dependent.
    """

    selection: TableSelection
    counts: Ints
    variances: Floats
    distributions: Sequence[Distribution] | None

    @classmethod
    def from_release(cls, release: StrPath, name: str, level: str | None, areas: Sequence[str] | str) -> Self:
        """Read the table or measured query `name`, or raise `InputError` if its noise has no public distribution."""
        reader = ReleaseReader.from_directory(Path(release))
        step_class, has_record_steps = reader.step_class, len(reader.manifest.steps) > 1
        if issubclass(step_class, MeasurementStep) and not has_record_steps:
            return cls._from_measurements(reader, name, level, areas)
        if not issubclass(step_class, AdditiveNoiseStep) or has_record_steps:
            cause = f"was made by {reader.manifest.method}, whose tables are not true counts plus noise"
            raise InputError(f"{release}: {cause} of a published distribution. This needs noise or topdown alone")
        table, selected_level, indices = selection = select_table(reader.design, name, level, areas)
        step = step_class(reader.manifest.last_step[1], reader.design, reader.public_directory)
        variances, distribution = step.describe_noise(table, selected_level)
        counts = table.drop_margins(reader.read_measures(table)[0][selected_level].take_areas(indices))
        distributions = [distribution] * len(indices) if distribution else None
        return cls(selection, counts.to_dense(), variances[indices], distributions)

    @classmethod
    def _from_measurements(
        cls, reader: ReleaseReader, name: str, level_name: str | None, codes: Sequence[str] | str
    ) -> Self:
        measurements = reader.measurement_step.open_measurements(reader.public_directory)
        design, tables = measurements.design, {table.name: table for table in reader.design.tables}
        if name in tables and tables[name].universe != PERSONS:
            raise InputError(f"the table {name} counts {tables[name].universe}. Use `query`, or a table of persons")
        query = tables[name].query if name in tables else design.schema.parse_query(name)
        _, level, areas = selection = select_areas(
            design, Table(name, query, design.hierarchy.spine), level_name, codes
        )
        layout = measurements.layouts[depth := design.hierarchy.spine.index(level)]
        measured = [measurements.queries[index] for index in layout.query_indices]
        matches = [other.is_refinement_of(query) and query.is_refinement_of(other) for other in measured]
        if not any(matches):
            names = "; ".join(other.name for other in measured) or "none"
            raise InputError(f"{name} was not measured in every cell by {level.name}. The queries that were: {names}")
        position = matches.index(True)
        parameters = layout.variances[layout.profile[areas], position]
        if np.isinf(parameters).any():
            cause = f"{level.name} {level.codes[int(areas[parameters.argmax()])]} has no measurement of {name}"
            raise InputError(f"{cause}, as when it is an only child. Select its parent, or leave it out of areas")
        counts = np.empty((len(areas), query.size), np.int64)
        columns = layout.column_offsets[position] + measured[position].map_cells_from(query)
        for first, last in measurements.iterate_area_ranges(depth):
            if (is_inside := (areas >= first) & (areas < last)).any():
                counts[is_inside] = measurements.slice_areas(depth, first, last)()[areas[is_inside] - first][:, columns]
        distinct, indices = np.unique(parameters, return_inverse=True)
        distributions = [Distribution.from_gaussian_variance(Fraction(parameter)) for parameter in distinct]
        variances = np.array(list(map(compute_variance, distributions)))[indices, None]
        return cls(selection, counts, np.broadcast_to(variances, counts.shape), [distributions[i] for i in indices])

    def get_distributions(self) -> Sequence[Distribution]:
        """Return `distributions`, or raise `InputError` if the cells are dependent."""
        if self.distributions is None:
            cause = f"the table {self.selection.table.name} was projected onto exact invariants"
            raise InputError(f"{cause}, so its noise has no density cell by cell. Use estimate_counts")
        return self.distributions

    def create_likelihood(self) -> Callable[[Ints], Floats]:
        """Return a function from true counts, with `counts` flattened as the last axis, to each cell's log-likelihood.

        It is 0 where the true count equals the noisy one.
        """
        coefficients = np.array([(item.quadratic, item.linear) for item in self.get_distributions()], float)
        quadratic, linear = np.repeat(coefficients, self.counts.shape[1], axis=0).T
        return lambda true_counts: compute_log_weights(self.counts.reshape(-1) - true_counts, quadratic, linear)

    def label_cells(self) -> pl.DataFrame:
        """Return the level, area and categories of each of `counts`, flattened."""
        table, level, areas = self.selection
        axes = {axis.name: axis.labels for axis in table.query.axes}
        positions, cells = np.divmod(np.arange(self.counts.size), table.query.size)
        return label_cells(level, areas[positions], axes, cells)


def estimate_counts(
    release: StrPath, table: str, *, level: str | None = None, areas: Sequence[str] | str = (), confidence: float = 0.9
) -> Estimates:
    """Return the noisy counts of `table`, which are unbiased, with their standard errors and intervals.

    Args:
        release: A release by `noise`, or by `topdown` with published measurements.
        table: The name of a table or, under TopDown, a measured query.
        level: One of its levels. Defaults to the first.
        areas: Area codes. Defaults to all areas of `level`.
        confidence: The confidence level of the intervals.
    """
    critical_value, noisy = compute_critical_value(confidence), NoisyTable.from_release(release, table, level, areas)
    counts, errors = noisy.counts.reshape(-1), np.sqrt(noisy.variances).reshape(-1)
    if noisy.distributions is None:
        margins = np.ceil(critical_value * errors - 0.5)  # the normal interval, corrected for integer errors
    else:
        radii = {item: compute_radius(item, confidence) for item in set(noisy.distributions)}
        margins = np.repeat([radii[item] for item in noisy.distributions], noisy.counts.shape[1])
    limits = {"low": counts - margins, "high": counts + margins}
    rows = build_rows(noisy.label_cells(), estimate=counts, standard_error=errors, **limits)
    scope = ", of the households' members after truncation" if noisy.selection.table.is_join else ""
    return Estimates(rows, f"Noisy counts{scope}", confidence)
