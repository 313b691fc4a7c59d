"""The section of the accuracy report on tables of adaptive detail."""

import polars as pl

from pipeline.metrics.rows import ALL
from pipeline.model.labels import Labels
from pipeline.reports.page import MetricIndex, PageSection, build_table
lazy from pipeline.methods.adaptive.table import AdaptiveDesign

ADAPTIVE_COLUMNS = {
    "cells": "Published cells",
    "suppressed": "Suppressed",
    "me": "ME",
    "mae": "MAE",
    "mae_nulls_as_zero": "MAE, suppressed as 0",
    "mean_margin": "Mean margin",
    "margin_coverage": "Within margin, %",
    "margin_coverage_nonzero": "Of nonzero counts, %",
}
_TEXT = "About 90% of counts should be within their margin of error. Zeros are often exact, which raises that share."


def build_adaptive_section(adaptive: AdaptiveDesign | None, metric_rows: pl.DataFrame, labels: Labels) -> PageSection:
    """Return the errors of each table of `adaptive` by level and detail. The section is empty if that is None."""
    tables = []
    for table in adaptive.tables if adaptive else ():
        index = MetricIndex(metric_rows.filter(table=table.name))
        rows = [
            ([labels.get_level_title(key.level), key.category], metrics)
            for key, metrics in index.find_rows("mae")
            if key.level != ALL
        ]
        tables += build_table(table.name, ["Level", "Detail"], ADAPTIVE_COLUMNS, rows)
    return PageSection("Tables of adaptive detail", _TEXT, tables)
