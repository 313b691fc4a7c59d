"""The tables of the accuracy report on the errors of each published table."""

from collections import Counter
from collections.abc import Sequence
from itertools import batched

from pipeline.metrics.accuracy import format_category_names
from pipeline.metrics.errors import ERROR_BINS, format_bin_metric
from pipeline.metrics.rows import ALL
from pipeline.metrics.specification import CHARACTERISTIC_BREAKS, MetricSpecification
from pipeline.model import Design
from pipeline.reports import page
from pipeline.reports.accuracy.small_groups import Group
from pipeline.reports.page import MetricIndex, PageSection, PageTable, RowKey, build_table

_MAIN_COLUMNS = {
    "cells": "Published cells",
    "suppressed": "Suppressed",
    "mean_true": "Mean true count",
    "me": "ME",
    "mae": "MAE",
    "mae_nulls_as_zero": "MAE, suppressed as 0",
    "rmse": "RMSE",
    "ae_p95": "95% within",
    "mape": "MAPE, %",
    "malpe": "MALPE, %",
    "cv": "CV, %",
}
_LEVEL_COLUMNS = _MAIN_COLUMNS | {"taes": "TAES", "false_zeros": "False zeros", "false_nonzeros": "False non-zeros"}
_OUTLIER_COLUMNS = {"ape_2_to_5": "Error 2% to 5%", "ape_over_5": "Error over 5%", "ae_over_200": "Error over 200"}
_JOIN_COLUMNS = {
    "truncation_bias": "Truncation bias per cell",
    "truncation_bias_percent": "Truncation bias, %",
    "truncation_max": "Most persons dropped from a cell",
    "me": "Mean error as published",
}
_AVERAGE_COLUMNS = {"mean_me": "Mean error of the average", "mean_mae": "MAE of the average"}
_DETAIL_COLUMNS = {
    "units": "Areas after merging",
    "nonempty_cells": "Non-empty cells",
    "unmerged_cells": "Unmerged cells",
    "unmerged_percent": "Persons in unmerged cells, %",
    "mean_range_width": "Mean width of a range",
}
_MAX_OVERVIEW_COLUMNS = 10
MAX_CATEGORIES = 20  # on the page; the files have all


def title_levels(design: Design, names: Sequence[str]) -> dict[str, str]:
    """Return the title of each level in `names`. One that several share is followed by the level's name."""
    titles = {name: design.labels.get_level_title(name) for name in names}
    counts = Counter(titles.values())
    return {name: title if counts[title] == 1 else f"{title} ({name})" for name, title in titles.items()}


def describe_category(design: Design, key: RowKey) -> str:
    """Return the labels of the category of the table in `key`."""
    table = next(table for table in design.published_tables if table.name == key.table)
    return design.labels.describe_cell(table, format_category_names(table).index(key.category))


def build_overview_table(design: Design, index: MetricIndex) -> list[PageTable]:
    """Return the MAE of every table at every level. The columns are tables or levels, whichever are fewer."""
    levels = title_levels(design, [level.name for level in design.hierarchy.levels])
    tables = {table.name: design.labels.get_table_title(table.name) for table in design.published_tables}
    errors = {(level, table): index(level, table).get("mae") for level in levels for table in tables}
    heading, row_titles, column_titles = "Level", levels, tables
    if len(tables) > len(levels):
        heading, row_titles, column_titles = "Table", tables, levels
        errors = {(table, level): error for (level, table), error in errors.items()}
    result = []
    for names in batched(column_titles, _MAX_OVERVIEW_COLUMNS, strict=False):
        rows = [
            ([title], {name: errors[row, name] for name in names if errors[row, name] is not None})
            for row, title in row_titles.items()
        ]
        columns = {name: column_titles[name] for name in names}
        result += build_table("Mean absolute error of every table, by level", [heading], columns, rows)
    return result


def build_detail_sections(design: Design, index: MetricIndex) -> list[PageSection]:
    """Return the section on the detail that coarsening keeps, if it was used."""
    labels = design.labels
    rows = [
        ([labels.get_table_title(key.table), labels.get_level_title(key.level)], metrics)
        for key, metrics in index.find_rows("nonempty_cells")
    ]
    tables = build_table("Each table without its margins", ["Table", "Level"], _DETAIL_COLUMNS, rows)
    text = "An unmerged cell has one area, and one category on each axis."
    return [PageSection("Detail after coarsening", text, tables)] if rows else []


def build_error_sections(design: Design, index: MetricIndex, biased_groups: Sequence[Group]) -> list[PageSection]:
    """Return the sections on errors by level, by category and by size class."""
    labels, by_level, by_category, by_size = design.labels, [], [], []
    get_title = labels.get_level_title
    for table in design.published_tables:
        title = labels.get_table_title(table.name)
        rows = [([get_title(level.name)], index(level.name, table.name)) for level in table.levels]
        caption = f"{title} ({labels.describe_query(table.query)})" if title == table.name else title
        by_level += build_table(caption, ["Level"], _LEVEL_COLUMNS, rows)
        levels = dict.fromkeys(page.select_fine_levels(design, table)[::2])
        names = format_category_names(table) if 1 < table.size <= MAX_CATEGORIES else []
        rows = [
            ([get_title(level), labels.describe_cell(table, cell)], index(level, table.name, name))
            for level in levels
            for cell, name in enumerate(names)
        ]
        by_category += build_table(title, ["Level", "Category"], _LEVEL_COLUMNS, rows)
    for table in page.select_headline_tables(design):
        rows = [
            ([get_title(key.level), key.size_class], metrics)
            for key, metrics in index.find_rows("suppressed")
            if (key.table, key.category) == (table.name, ALL) and key.size_class != ALL
        ]
        by_size += build_table(
            labels.get_table_title(table.name), ["Level", "True count"], _MAIN_COLUMNS | _OUTLIER_COLUMNS, rows
        )
    caption = f"Groups with the largest bias in counts below {CHARACTERISTIC_BREAKS[0]}"
    rows = [
        ([get_title(key.level), labels.get_table_title(key.table), describe_category(design, key)], values)
        for key, values in biased_groups
    ]
    by_size += build_table(caption, ["Level", "Table", "Category"], _MAIN_COLUMNS, rows)
    category_text = f"For tables of up to {MAX_CATEGORIES} cells; accuracy.parquet includes larger ones."
    return [
        PageSection("Each table, by level", "The terms are defined at the end.", by_level),
        PageSection("By category", category_text, by_category),
        PageSection("By size of the true count", "Small counts have the largest relative errors.", by_size),
    ]


def build_join_sections(design: Design, index: MetricIndex) -> list[PageSection]:
    """Return the section on truncated joins and on averages, if there are any."""
    labels, tables = design.labels, []
    for table in (table for table in design.tables if table.is_join or table.mean_of):
        rows = [([labels.get_level_title(level.name)], index(level.name, table.name)) for level in table.levels]
        tables += build_table(
            labels.get_table_title(table.name), ["Level"], _AVERAGE_COLUMNS if table.mean_of else _JOIN_COLUMNS, rows
        )
    text = (
        "Under a formal guarantee, a table of persons by household attributes measures at most max_members of each "
        "household. The bias is that of the truncated counts, before noise and estimation."
    )
    return [PageSection("Joins and averages", text, tables)] if tables else []


def build_distance_section(specification: MetricSpecification, index: MetricIndex) -> PageSection:
    """Return the section on the distances of cellKey, on TAES and on pMSE."""
    design, labels, overall = specification.design, specification.design.labels, index()
    columns = {f"d{n}_mean": f"Mean d{n}" for n in (1, 2, 3)}
    columns |= {
        "taes_within": f"TAES within {labels.get_level_title(specification.within.name)}",
        "pmse": "pMSE",
        "pmse_ratio": "pMSE ratio",
    }
    finest_levels = {table.name: page.select_fine_levels(design, table)[0] for table in design.published_tables}
    rows = [
        ([labels.get_table_title(table), labels.get_level_title(level)], index(level, table))
        for table, level in finest_levels.items()
    ]
    tables = build_table("Each table at its finest level", ["Table", "Level"], columns, rows)
    percentiles = {f"p{n}": f"{n}%" for n in (*range(10, 100, 10), 95, 99)}
    columns = {"mean": "Mean", "min": "Minimum", **percentiles, "max": "Maximum"}
    rows = [([name], {column: overall.get(f"{name}_{column}") for column in columns}) for name in ("d1", "d2", "d3")]
    tables += build_table("Distances over all tables and levels", ["Distance"], columns, rows)
    columns = {format_bin_metric(error): f"{error:+}" if error else "0" for error in ERROR_BINS}
    columns |= {format_bin_metric(ERROR_BINS[0]): "Lower", format_bin_metric(ERROR_BINS[-1]): "Higher"}
    tables += build_table("Cells by their error, over all tables and levels", [], columns, [([], overall)])
    text = (
        "The distances are those of the cellKey package: d1 is the absolute error, d2 is d1 divided by the true count, "
        "and d3 is the absolute difference of the two counts' square roots. pMSE measures how well protected records "
        "can be distinguished from true ones; two random samples of one population have an expected pMSE ratio of 1."
    )
    return PageSection("Other metrics", text, tables)
