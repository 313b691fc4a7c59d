"""Estimates each scenario's metrics as a mean over its replicates, with a 95% confidence interval."""

import numpy as np
import polars as pl
from scipy.special import stdtrit

from pipeline.metrics.advantage.attack import ADVANTAGE
from pipeline.metrics.rows import ALL, KEY_COLUMNS
from pipeline.reports.charts import Estimate
from pipeline.reports.formatting import format_number
from pipeline.reports.page import MetricIndex


def compute_estimates(rows: pl.DataFrame) -> dict[str, MetricIndex]:
    """Return each scenario's means and Student's t intervals. With one replicate, both bounds equal the mean."""
    pooled = rows.filter((pl.col("category") == ALL) | (pl.col("table") == ALL))
    value = pl.col("value")
    statistics = pooled.group_by("scenario", *KEY_COLUMNS, "metric", maintain_order=True).agg(
        mean=value.mean(), std=pl.when(value.min() < value.max()).then(value.std()).otherwise(0), count=pl.len()
    )
    counts = statistics["count"].to_numpy().astype(int)
    critical_values = stdtrit(np.maximum(np.arange(counts.max(initial=1) + 1) - 1, 1), 0.975)
    half_width = pl.Series(critical_values[counts] * statistics["std"].to_numpy() / np.sqrt(counts))
    statistics = statistics.with_columns(half_width=half_width)
    if len(advantages := pooled.filter(metric=ADVANTAGE)):
        # Each attacked replicate has an interval of its own, which is valid for a single replicate too.
        bounds = advantages.join(pooled.filter(metric=f"{ADVANTAGE}_low"), ["scenario", "replicate"], suffix="_low")
        combined = ((value - pl.col("value_low")) ** 2).sum().sqrt() / pl.len()
        statistics = statistics.update(
            bounds.group_by("scenario", "metric").agg(half_width=combined), ["scenario", "metric"]
        )
    mean, margin = pl.col("mean"), pl.col("half_width")
    statistics = statistics.with_columns(low=mean - margin, high=mean + margin)
    partitions = statistics.partition_by("scenario", as_dict=True)
    return {str(name): MetricIndex(partition, ["mean", "low", "high"]) for (name,), partition in partitions.items()}


def format_estimate(estimate: Estimate | None) -> str:
    """Format the mean, followed by ± and the half-width of its interval unless that is 0."""
    if estimate is None:
        return format_number(None)
    mean, _, high = estimate
    margin = f"\N{NO-BREAK SPACE}±\N{NO-BREAK SPACE}{float(f'{high - mean:.2g}'):,g}" if high > mean else ""
    return format_number(mean) + margin
