"""Finds the categories whose small counts have the largest bias, among those of all tables and levels."""

from typing import NamedTuple

import polars as pl

from pipeline.metrics.rows import ALL, KEY_COLUMNS, format_size_classes
from pipeline.metrics.specification import CHARACTERISTIC_BREAKS
from pipeline.reports.page import RowKey, mask_values

MIN_BIAS_CELLS = 30  # the bias of fewer cells is not summarised, and ranks lower in proportion
_LISTED_COUNT = 20
_METRICS = ("cells", "mean_true", "me", "malpe")

type Group = tuple[RowKey, dict[str, float]]


class BiasedGroups(NamedTuple):
    """Groups with a MALPE other than 0, worst first: those to list, and up to one with `MIN_BIAS_CELLS` or more."""

    listed: list[Group]
    summarised: list[Group]


def find_biased_groups(rows: pl.DataFrame) -> BiasedGroups:
    """Rank the categories in the metric `rows` by their MALPE in the smallest size class."""
    is_small = mask_values(rows, "size_class", format_size_classes(CHARACTERISTIC_BREAKS)[:1])
    rows = rows.filter(is_small, mask_values(rows, "metric", _METRICS), pl.col("category") != ALL)
    # A group has each of the other metrics if and only if it has a cell that is not null.
    cells, *others = (rows.filter(mask_values(rows, "metric", [metric])) for metric in _METRICS)
    groups = cells.filter(pl.col("value") > 0).select(*KEY_COLUMNS, cells="value")
    groups = groups.hstack([item["value"].alias(metric) for metric, item in zip(_METRICS[1:], others, strict=True)])
    magnitude = pl.col("malpe").abs()

    def list_worst(candidates: pl.DataFrame, score: pl.Expr, count: int) -> list[Group]:
        worst = candidates.filter(magnitude > 0).sort(-score, maintain_order=True).head(count)
        return list(zip(map(RowKey._make, worst[KEY_COLUMNS].rows()), worst[_METRICS].to_dicts(), strict=True))

    return BiasedGroups(
        list_worst(groups, magnitude * pl.col("cells").clip(upper_bound=MIN_BIAS_CELLS), _LISTED_COUNT),
        list_worst(groups.filter(pl.col("cells") >= MIN_BIAS_CELLS), magnitude, 1),
    )
