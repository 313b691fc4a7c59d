"""The tables that a notebook shows for a report or a study."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from pipeline.metrics.rows import ALL
from pipeline.runtime.display import CONFIDENTIAL, render_facts, render_rows


def render_notebook_tables(page: Path, rows: pl.DataFrame, summary: Sequence[str]) -> str:
    """Return the `summary`, and the mean absolute error in `rows` with one column for each level."""
    is_study = "scenario" in rows.columns
    facts = [CONFIDENTIAL, *(("", sentence) for sentence in summary), ("Page", str(page))]
    errors = rows.filter(pl.col("level", "table") != ALL, metric="mae", category=ALL, size_class=ALL)
    keys = ["table", "scenario"] if is_study else ["table"]
    by_level = errors.pivot("level", index=keys, values="value", aggregate_function="mean")
    by_table = by_level.sort(
        pl.col("table").cast(pl.Enum(by_level["table"].unique(maintain_order=True))), maintain_order=True
    )
    caption = "Mean absolute error of a cell" + (", averaged over the replicates" if is_study else "")
    return render_facts("Study" if is_study else "Accuracy report", facts) + render_rows(caption, by_table.to_dicts())
