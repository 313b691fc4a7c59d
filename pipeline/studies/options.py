"""Reduces each scenario to the few measures on which a committee compares it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from pipeline.metrics.advantage.attack import ADVANTAGE
from pipeline.metrics.rows import ALL
from pipeline.reports.charts import Estimate
from pipeline.reports.page import MetricIndex
from pipeline.studies.accuracy_targets import find_worst_value
from pipeline.studies.estimates import compute_estimates
from pipeline.studies.impacts import select_fund_level
from pipeline.studies.scenarios import Scenario, Study

RISK, BOUND, FINE_ERROR, COARSE_ERROR, FUND, FLIPS = "risk", "bound", "fine error", "coarse error", "fund", "flips"


class RiskAxis(NamedTuple):
    """The row that measures a scenario's risk, and its `heading`."""

    level: str
    table: str
    metric: str
    heading: str


@dataclass(frozen=True, eq=False)
class Option:
    """A scenario as the committee sees it.

    Attributes:
        measures: Those of the measures above that it has. Lower is better in each.
        target_values: Its worst replicate's value for each accuracy target, or None.
        violated_invariants: The declared invariants that any replicate violates.
    """

    scenario: Scenario
    measures: Mapping[str, Estimate]
    target_values: Sequence[float | None]
    violated_invariants: Sequence[str]

    @property
    def name(self) -> str:
        """The name of the scenario."""
        return self.scenario.name


def get_risk(index: MetricIndex, axis: RiskAxis) -> Estimate | None:
    """Return a scenario's risk. Its inference advantage is at its own finest level, which may not be that of `axis`."""
    if axis.metric == ADVANTAGE:
        return next((metrics[ADVANTAGE] for _, metrics in index.find_rows(ADVANTAGE)), None)
    return index(axis.level, axis.table).get(axis.metric)


def list_options(
    study: Study, rows: pl.DataFrame, indexes: Mapping[str, MetricIndex], axis: RiskAxis | None
) -> tuple[list[Option], str | None]:
    """Return an option for each scenario, and the level of `FINE_ERROR`, or None if they share no table."""
    specification, options = study.scenarios[0].specification, []
    errors, fine_level = _compute_errors(study, rows)
    levels = {FUND: select_fund_level(specification), FLIPS: specification.districts}
    for scenario in study.scenarios:
        index, scenario_rows = indexes[scenario.name], rows.filter(scenario=scenario.name)
        measures = {RISK: axis and get_risk(index, axis)} | (errors[scenario.name]() if errors else {})
        measures[BOUND] = next((item[f"{ADVANTAGE}_bound"] for _, item in index.find_rows(f"{ADVANTAGE}_bound")), None)
        for name, metric in {FUND: "fund_misallocated", FLIPS: "majority_flips"}.items():
            measures[name] = index(level.name).get(metric) if (level := levels[name]) else None
        values = [find_worst_value(target, scenario_rows) for target in study.settings.target]
        violated = [key.category for key, item in index.find_rows("invariant_missed") if item["invariant_missed"][0]]
        options.append(Option(scenario, {name: value for name, value in measures.items() if value}, values, violated))
    return options, fine_level


def _compute_errors(study: Study, rows: pl.DataFrame) -> tuple[dict[str, MetricIndex], str | None]:
    """Return each scenario's total absolute error per 100 units, at the finest level and at all others.

    It is averaged over the tables and levels that all scenarios publish, with a suppressed cell as 0.
    """
    names = ["mae", "mae_nulls_as_zero", "mean_true", "cells", "suppressed", "suppressed_true"]
    rows = rows.filter(pl.col("metric").is_in(names), pl.col("table") != ALL, category=ALL, size_class=ALL)
    mae, with_nulls, mean_true, cells, nulls, null_true = (
        pl.col("value").filter(pl.col("metric") == name).sum() for name in names
    )
    error_total = pl.when(nulls > 0).then(with_nulls * (cells + nulls)).otherwise(mae * cells)
    totals = rows.group_by("scenario", "replicate", "level", "table", maintain_order=True).agg(
        error=error_total, units=mean_true * cells + null_true
    )
    totals = totals.filter(pl.col("units") > 0)
    totals = totals.filter(pl.col("scenario").n_unique().over("level", "table") == len(study.scenarios))
    hierarchy = study.scenarios[0].inputs.design.hierarchy
    preferred = (*hierarchy.spine[:0:-1], *hierarchy.levels[::-1])
    if (fine_level := next((level.name for level in preferred if level.name in totals["level"]), None)) is None:
        return {}, None
    metric = pl.when(level=fine_level).then(pl.lit(FINE_ERROR)).otherwise(pl.lit(COARSE_ERROR))
    means = totals.group_by("scenario", "replicate", metric=metric, maintain_order=True).agg(
        value=(100 * pl.col("error") / pl.col("units")).mean()
    )
    keys = dict.fromkeys(("level", "table", "category", "size_class"), pl.lit(ALL))
    return compute_estimates(means.with_columns(**keys)), fine_level
