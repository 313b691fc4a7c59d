"""Compares means, correlations and a regression between the protected records and the true records."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import polars as pl

from geography.arrays import Floats, Ints
from pipeline.errors import InputError
from pipeline.metrics.rows import build_rows, compute_ratio
from pipeline.model import Design
from pipeline.model.records import AMOUNT, ATTRIBUTE, WEIGHT, WEIGHT_UNITS, Records
lazy from pipeline.inference.combining import combine

ANALYSIS = "Means, correlations and regression"
_MAX_VARIABLES, _MAX_TERMS = 16, 200
_Statistic = tuple[float, float]  # an estimate and its variance


@dataclass(frozen=True, eq=False)
class _Variable:
    name: str
    column: str
    indicator: Ints | None = None  # the value for each category; None for an amount

    def get_values(self, rows: pl.DataFrame) -> Floats:
        values = rows.get_column(self.column).to_numpy()
        return values if self.indicator is None else self.indicator[values]


class Analysis:
    """The statistics to compare. An attribute or grouping becomes an indicator for each category but the first."""

    def __init__(self, design: Design, formula: str | None) -> None:
        self._design, self._response, self._terms = design, list[_Variable](), list[_Variable]()
        if formula is not None:
            response, _, terms = formula.partition("~")
            self._response = self._expand_names([response.strip()]) if terms.strip() else []
            if len(self._response) != 1:
                raise InputError('write "y ~ x + z", where y is an amount or has two categories')
            self._terms = self._expand_names(dict.fromkeys(map(str.strip, terms.split("+"))))
            if len(self._terms) > _MAX_TERMS:
                raise InputError(f"the formula has {len(self._terms):,} coefficients, and the limit is {_MAX_TERMS}")
        variables = self._expand_names(design.sections.amounts)
        variables += (
            self._response + self._terms
            if formula
            else self._expand_names(axis.name for axis in design.schema.detailed.axes)
        )
        self._summarised = list({variable.name: variable for variable in variables}.values())[:_MAX_VARIABLES]

    def score_copies(self, true: Records, copies: Sequence[Records], synthesis: str | None) -> Iterator[pl.DataFrame]:
        """Yield estimates, 95% intervals and their overlaps. `synthesis` selects the rule that combines `copies`."""
        true_statistics, by_copy = self._compute_statistics(true), list(map(self._compute_statistics, copies))
        keys = [key for key in true_statistics if all(key in statistics for statistics in by_copy)]
        if not keys:
            return
        true_intervals = [_compute_interval([true_statistics[key]], None) for key in keys]
        copy_intervals = [_compute_interval([statistics[key] for statistics in by_copy], synthesis) for key in keys]
        intervals = np.array([true_intervals, copy_intervals])  # [source, key, (estimate, low, high)]
        statistic_types, names = zip(*keys, strict=True)
        is_correlation = np.array(statistic_types) == "correlation"
        intervals[:, is_correlation] = np.tanh(intervals[:, is_correlation])
        _, lows, highs = intervals.transpose(2, 0, 1)
        overlaps = compute_ratio(highs.min(axis=0) - lows.max(axis=0), highs - lows).mean(axis=0)
        metrics = {
            f"analysis_{source}{suffix}": values
            for source, source_intervals in zip(("true", "protected"), intervals, strict=True)
            for suffix, values in zip(("", "_low", "_high"), source_intervals.T, strict=True)
        }
        yield build_rows(metrics | {"interval_overlap": overlaps}, category=names, size_class=statistic_types)
        for statistic_type in dict.fromkeys(statistic_types):
            if len(selected := overlaps[(np.array(statistic_types) == statistic_type) & ~np.isnan(overlaps)]):
                yield build_rows({f"overlap_{statistic_type}": np.maximum(selected, 0).mean()})

    def _expand_names(self, names: Iterable[str]) -> list[_Variable]:
        return [variable for name in names for variable in self._create_variables(name)]

    def _create_variables(self, name: str) -> list[_Variable]:
        if name in self._design.sections.amounts:
            return [_Variable(name, AMOUNT + name)]
        attribute, query = self._design.schema.resolve_attribute(name), self._design.schema.parse_query(name)
        groups, labels = query.groups[query.axes[0].attribute], query.axes[0].labels
        return [
            _Variable(f"{name} = {label}", ATTRIBUTE + attribute.name, np.where(groups < 0, np.nan, groups == index))
            for index, label in list(enumerate(labels))[1 : _MAX_TERMS + 2]
        ]

    def _compute_statistics(self, records: Records) -> dict[tuple[str, str], _Statistic]:
        """Return each finite statistic of `records`, keyed by its type and its variables."""
        variables = (*self._summarised, *self._terms, *self._response)
        columns = list(dict.fromkeys(variable.column for variable in variables))
        if not columns or any(name not in records.arrays for name in columns):
            return {}
        weights = records.arrays[WEIGHT] / WEIGHT_UNITS if WEIGHT in records.arrays else np.ones(1)
        frame = pl.DataFrame({name: records.arrays[name] for name in columns})
        frame = frame.with_columns(weight=records.counts * weights, squared_weight=records.counts * weights**2)
        rows = frame.group_by(pl.selectors.by_name(columns)).sum().sort(pl.selectors.by_name(columns))
        statistics = {("mean", variable.name): _fit_regression(rows, variable, ())[0] for variable in self._summarised}
        values = {variable: variable.get_values(rows) for variable in self._summarised}
        weights, squared_weights = rows[WEIGHT].to_numpy(), rows["squared_weight"].to_numpy()
        for x, y in combinations(self._summarised, 2):
            if x.column != y.column and (z := _compute_fisher_z(values[x], values[y], weights, squared_weights)):
                statistics["correlation", f"{x.name} with {y.name}"] = z
        if self._response:
            keys = [("coefficient", name) for name in ("constant", *(term.name for term in self._terms))]
            statistics.update(zip(keys, _fit_regression(rows, self._response[0], self._terms), strict=True))
        return {key: statistic for key, statistic in statistics.items() if np.isfinite(statistic).all()}


def _compute_interval(statistics: Sequence[_Statistic], synthesis: str | None) -> tuple[float, float, float]:
    """Return the estimate and its 95% interval. A single copy, unless fully synthetic, is analysed as real data."""
    estimates, variances = zip(*statistics, strict=True)
    if synthesis == "full" or len(statistics) > 1:
        estimate, _, low, high = combine(estimates, variances, synthesis or "partial")
        return estimate, low, high
    half_width = 1.959964 * variances[0] ** 0.5
    return estimates[0], estimates[0] - half_width, estimates[0] + half_width


def _fit_regression(rows: pl.DataFrame, response: _Variable, terms: Sequence[_Variable]) -> list[_Statistic]:
    """Fit weighted least squares with sandwich variances. A coefficient that is not identifiable is NaN."""

    def iterate_batches() -> Iterator[tuple[Floats, Floats, Floats, Floats]]:
        for batch in rows.iter_slices(100_000):
            x = np.column_stack([np.ones(len(batch)), *(term.get_values(batch) for term in terms)])
            y = response.get_values(batch)
            mask = ~np.isnan(x).any(axis=1) & ~np.isnan(y)
            yield x[mask], y[mask], batch[WEIGHT].to_numpy()[mask], batch["squared_weight"].to_numpy()[mask]

    size = 1 + len(terms)
    gram, moments, score_covariance = np.zeros((size, size)), np.zeros(size), np.zeros((size, size))
    for x, y, weights, _ in iterate_batches():
        gram, moments = gram + (x.T * weights) @ x, moments + x.T @ (weights * y)
    scale = np.outer(*[compute_ratio(1, np.sqrt(np.diag(gram)), 0)] * 2)
    inverse = np.linalg.pinv(gram * scale, 1e-11, hermitian=True)
    is_identifiable = np.abs(np.diag(inverse @ (gram * scale)) - 1) < 1e-4
    coefficients = (inverse := inverse * scale) @ moments
    for x, y, _, squared_weights in iterate_batches():
        score_covariance += (x.T * squared_weights * (y - x @ coefficients) ** 2) @ x
    variances = np.maximum(np.diag(inverse @ score_covariance @ inverse), 0)
    return list(zip(np.where(is_identifiable, coefficients, np.nan).tolist(), variances.tolist(), strict=True))


def _compute_fisher_z(x: Floats, y: Floats, weights: Floats, squared_weights: Floats) -> _Statistic | None:
    """Return Fisher's z of the weighted correlation, and its variance at Kish's effective sample size."""
    is_complete = ~np.isnan(x + y)
    x, y, weights = x[is_complete], y[is_complete], weights[is_complete]
    effective_size = weights.sum() ** 2 / squared_weights[is_complete].sum() if weights.any() else 0
    if effective_size <= 3 or not (np.ptp(x) and np.ptp(y)):
        return None
    x, y = (values - weights @ values / weights.sum() for values in (x, y))
    correlation = weights @ (x * y) / np.sqrt((weights @ x**2) * (weights @ y**2))
    return (float(np.arctanh(correlation)), 1 / (effective_size - 3)) if abs(correlation) < 1 - 1e-12 else None
