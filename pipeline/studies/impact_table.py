"""The committee's table of who gains and who loses under each option."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from pipeline.metrics.specification import MetricSpecification
from pipeline.model import Query
from pipeline.model.labels import Labels
from pipeline.reports.formatting import format_number
from pipeline.reports.page import PageTable
from pipeline.studies.impacts import AREA_TYPES


def build_impact_table(
    specification: MetricSpecification, rows: pl.DataFrame, titles: Mapping[str, str]
) -> tuple[PageTable, str] | None:
    """Return the table and its explanation, or None without any impact. `titles` has the row header by scenario."""
    labels, groups, value = specification.design.labels, specification.homogeneity_query, pl.col("value")
    rows, notes = rows.filter(pl.col("scenario").is_in(list(titles))), []
    columns: dict[str, dict[str, str]] = {}

    def select_rows(metric: str) -> pl.DataFrame:
        """Return the rows of `metric` at one level, so that a column compares equal areas."""
        matches = rows.filter(metric=metric)
        return matches.filter(pl.col("level") == pl.col("level").first())

    def average_rows(matches: pl.DataFrame) -> list[tuple[str, float]]:
        return matches.group_by("scenario").agg(value.mean()).rows()

    if len(net := select_rows("net_error_percent")):
        level = labels.get_level_title(net["level"][0])
        for area_type in AREA_TYPES:
            means = average_rows(net.filter(size_class=area_type))
            heading = f"Population, {area_type.removesuffix(' quarter')} areas"
            columns[heading] = {name: f"{mean:+z.1f}%" if round(mean, 1) else "0" for name, mean in means}
        notes.append(
            f"Population is the net overcount (+) or undercount of a quarter of the inhabited areas ({level})."
        )
    if len(displaced := select_rows("group_displaced_percent")):
        by_group = displaced.group_by("category", maintain_order=True).agg(value.mean())
        largest, worst = by_group["category"][0], by_group.sort("value", descending=True)["category"][0]
        cells = {groups.describe_cell(cell): cell for cell in range(groups.size)}
        for category in dict.fromkeys(name for name in (largest, worst) if name in cells):
            means = average_rows(displaced.filter(category=category))
            heading = f"Displaced: {_describe_group(labels, groups, cells[category])}"
            columns[heading] = {name: f"{mean:.1f}%" if mean else "0" for name, mean in means}
        level = labels.get_level_title(displaced["level"][0])
        notes.append(
            f"Displaced is the share of a group not counted in its own {level}, "
            "for the largest group and the most affected one of at least 1% of persons."
        )
    for metric, heading in {"fund_top_gain": "Largest gain of funds", "fund_top_loss": "Largest loss of funds"}.items():
        extremes = select_rows(metric).sort("value", maintain_order=True).unique("scenario", keep="last")
        for name, level, code, amount in extremes.select("scenario", "level", "category", "value").rows():
            text = f"{labels.get_area_name(level, code)}: {format_number(round(amount))}" if round(amount) else "0"
            columns.setdefault(heading, {})[name] = text
    if "Largest loss of funds" in columns:
        notes.append("Gains and losses of funds are the largest in any run; another run may affect other areas.")
    if not columns:
        return None
    cells_by_row = [
        [title, *(column.get(name, format_number(None)) for column in columns.values())]
        for name, title in titles.items()
    ]
    return PageTable("Who gains and who loses", ["Option", *columns], cells_by_row), " ".join(notes)


def _describe_group(labels: Labels, groups: Query, cell: int) -> str:
    """Return the labels of `cell`. A code without a label is preceded by the title of its attribute."""
    words = []
    for axis, index in zip(groups.axes, np.unravel_index(cell, groups.shape), strict=True):
        label = labels.get_category_label(axis.name, code := axis.labels[index])
        words.append(f"{labels.get_attribute_title(axis.name)} {code}" if label == code else label)
    return ", ".join(words)
