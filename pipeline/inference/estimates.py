"""The result that every correction and sampler returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist

import numpy as np
import polars as pl
lazy from scipy.optimize import brentq

from geography import Level
from geography.arrays import Floats, Ints
from pipeline.errors import InputError


@dataclass(frozen=True, eq=False)
class Estimates:
    """Estimates that account for the protection of a release.

    Attributes:
        rows: One row for each `term`, or each area and cell, with `estimate`, `standard_error`, and the interval from
            `low` to `high`. Where the release gives only bounds, they are in `lower_bound` and `upper_bound`, and
            `estimate` and `standard_error` are null, unless a stated assumption selects a value between them.
        method: The estimator, in words.
        confidence: The level of the intervals.
        diagnostics: Values that describe the fit as a whole, by name.
        draws: A sampler's draws from the posterior, with a column for each term.
    """

    rows: pl.DataFrame
    method: str
    confidence: float
    diagnostics: Mapping[str, float] = field(default_factory=dict)
    draws: pl.DataFrame | None = None

    def __str__(self) -> str:
        diagnostics = "".join(f"\n{name} = {value:g}" for name, value in self.diagnostics.items())
        return f"{self.method}, with {100 * self.confidence:g}% intervals\n{self.rows}{diagnostics}"


def compute_critical_value(confidence: float) -> float:
    """Return the half-width of a normal interval in standard errors, or raise `InputError`."""
    if not 0 < confidence < 1:
        raise InputError(f"confidence must be between 0 and 1, such as 0.9, not {confidence}")
    return NormalDist().inv_cdf((1 + confidence) / 2)


def solve_critical_values(bounds: Floats, errors: Floats, confidence: float) -> Floats:
    """Return those of Imbens and Manski (2004): two-sided for equal bounds, and one-sided for distant ones.

    `bounds` and their standard `errors` have shape [2, parameter].
    """

    def compute_excess(value: float, relative_width: float) -> float:
        return NormalDist().cdf(value + relative_width) - NormalDist().cdf(-value) - confidence

    relative_widths = (bounds[1] - bounds[0]) / np.maximum(errors.max(axis=0), 1e-100)
    return np.array([brentq(compute_excess, -10, 10, (width,)) for width in relative_widths])


def build_rows(labels: pl.DataFrame | Sequence[str], **columns: Floats) -> pl.DataFrame:
    """Return `Estimates.rows` from the terms or label columns, and `columns`. NaN and absent columns become null."""
    labels = labels if isinstance(labels, pl.DataFrame) else pl.DataFrame({"term": labels}, {"term": pl.String})
    columns = dict.fromkeys(("estimate", "standard_error", "low", "high"), np.full(len(labels), np.nan)) | columns
    if conflicts := set(columns) & set(labels.columns):
        raise InputError(f"the table has an axis {min(conflicts)!r}, which is a column of the result. Rename it")
    return labels.hstack([pl.Series(name, np.asarray(item, float), nan_to_null=True) for name, item in columns.items()])


def build_normal_rows(
    labels: pl.DataFrame | Sequence[str], estimates: Floats, variances: Floats, confidence: float
) -> pl.DataFrame:
    """Return `Estimates.rows` with normal intervals."""
    errors = np.sqrt(np.maximum(variances, 0))
    margins = compute_critical_value(confidence) * errors
    return build_rows(
        labels, estimate=estimates, standard_error=errors, low=estimates - margins, high=estimates + margins
    )


def label_cells(level: Level, areas: Ints, axes: Mapping[str, Sequence[str]], cells: Ints) -> pl.DataFrame:
    """Return the label columns for pairs of `areas` and `cells`. `axes` has the labels of each axis, by name."""
    indices = np.unravel_index(cells, tuple(map(len, axes.values()))) if axes else ()
    columns = [pl.Series(name, axes[name], pl.String).gather(index) for name, index in zip(axes, indices, strict=True)]
    return level.codes.gather(areas).to_frame("geocode").select(pl.lit(level.name).alias("level"), "geocode", *columns)
