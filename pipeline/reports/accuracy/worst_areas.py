"""Ranks the areas of each level by their errors, and lists the worst-hit ones by name."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
import polars as pl

from geography import Level
from geography.arrays import Floats, Ints
from pipeline.metrics.rows import compute_percent
from pipeline.model import Design, Table
from pipeline.reports.area_results import AreaResults
from pipeline.reports.formatting import format_number
from pipeline.reports.page import PageSection, PageTable, select_headline_tables

MIN_RANKED_COUNT = 100  # in a smaller area, an error of a few persons is a large percentage
_MAX_LEVEL_ROWS, _MAX_TABLE_ROWS = 5, 24
_TOTAL_COLUMNS = ["true_total", "published_total", "error", "percent_error"]
_CELL_COLUMNS = ["absolute_error", "absolute_percent_error", "largest_error", "largest_error_cell"]
_NULL_COLUMNS = ["suppressed", "suppressed_true", "suppressed_percent"]
_RANKED_COLUMNS = {"total_rank": "error", "cell_rank": "absolute_error", "null_rank": "suppressed_true"}


@dataclass(frozen=True, eq=False)
class Ranking:
    """The errors of the areas of `level`, in the total of one table and in the cells of another.

    Attributes:
        rows: A row for each area, in index order. It has `geocode`, `name`, `within`, `_TOTAL_COLUMNS` and
            `total_rank` from `total_table`, and `_CELL_COLUMNS`, `cell_rank`, `_NULL_COLUMNS` and `null_rank` from
            `cell_table`. The worst rank is 0.
        indicators: The error of the first few indicators in each area, by name.
    """

    level: Level
    total_table: Table
    cell_table: Table
    rows: pl.DataFrame
    indicators: dict[str, pl.Series]

    def list_worst(self, rank_column: str, count: int) -> list[dict[str, Any]]:
        """Return the rows of up to `count` areas that have an error, worst first."""
        ranks = self.rows[rank_column].to_numpy()
        rows = (self.rows.row(index, named=True) for index in np.flatnonzero(ranks < count).tolist())
        return sorted((row for row in rows if row[_RANKED_COLUMNS[rank_column]]), key=itemgetter(rank_column))


def rank_areas(design: Design, results: AreaResults) -> list[Ranking]:
    """Return the ranking of each level that has several areas and a table."""
    rankings = []
    for level in design.hierarchy.levels:
        if len(level) < 2 or not (tables := select_headline_tables(design, level)):
            continue
        totals, cells = results.headline_rows[level, tables[0]], results.headline_rows[level, tables[-1]]
        true_totals = cells["true_total"].to_numpy()
        percents = compute_percent(cells["suppressed_true"].to_numpy(), true_totals)
        columns = {
            "suppressed_percent": pl.Series(percents, nan_to_null=True),
            "geocode": level.codes,
            "name": results.get_names(level),
            "within": _name_containing_areas(design, level, results),
            "total_rank": _rank_errors(totals["percent_error"].to_numpy(), totals["true_total"].to_numpy()),
            "cell_rank": _rank_errors(cells["absolute_percent_error"].to_numpy(), true_totals),
            "null_rank": _rank_errors(percents, true_totals),
        }
        rows = pl.DataFrame(
            {name: totals[name] for name in _TOTAL_COLUMNS}
            | {name: cells[name] for name in (*_CELL_COLUMNS, *_NULL_COLUMNS[:-1])}
            | columns
        )
        rankings.append(Ranking(level, tables[0], tables[-1], rows, results.indicator_errors[level]))
    return rankings


def sort_worst_first(errors: Floats, true_totals: Ints) -> Ints:
    """Return the indices of the areas by descending magnitude of `errors`. Small areas follow all others with one."""
    magnitudes = np.nan_to_num(np.abs(errors))
    return np.lexsort([-magnitudes, (true_totals < MIN_RANKED_COUNT) | (magnitudes == 0)])


def describe_area(row: Mapping[str, Any]) -> str:
    """Return the name of the area in a row of a `Ranking`, or its code with the name of an area that contains it."""
    return f"{row['name']}, in {row['within']}" if row["within"] else str(row["name"])


def build_worst_area_section(design: Design, rankings: Sequence[Ranking]) -> PageSection:
    """Return the worst-hit areas of each level: by the error in a total, by that in the cells, and by nulls."""
    labels, tables = design.labels, []
    for table in dict.fromkeys(ranking.total_table for ranking in rankings):
        rows = [
            [*names, *(format_number(row[name], signed="error" in name) for name in _TOTAL_COLUMNS)]
            for names, row in _list_worst_rows(
                design, (item for item in rankings if item.total_table is table), "total_rank"
            )
        ]
        caption = f"Largest percent errors in {describe_total(design, table)}"
        tables.append(PageTable(caption, ["Level", "Area", "True", "Published", "Error", "Error, %"], rows, 2))
    for table in dict.fromkeys(ranking.cell_table for ranking in rankings if ranking.cell_table.query.size > 1):
        rows = [
            [
                *names,
                *(format_number(row[name], signed=name == "largest_error") for name in _CELL_COLUMNS[:-1]),
                labels.describe_cell(table.query, row["largest_error_cell"]),
            ]
            for names, row in _list_worst_rows(
                design, (item for item in rankings if item.cell_table is table), "cell_rank"
            )
        ]
        header = ["Level", "Area", "Summed error", "As % of the area's total", "Largest error", "In the cell"]
        caption = f"Largest errors summed over the cells of “{labels.get_table_title(table.name)}”"
        tables.append(PageTable(caption, header, rows, 2, 1))
    for table in dict.fromkeys(ranking.cell_table for ranking in rankings):
        rows = [
            [*names, *(format_number(row[name]) for name in _NULL_COLUMNS)]
            for names, row in _list_worst_rows(
                design, (item for item in rankings if item.cell_table is table), "null_rank"
            )
        ]
        header = ["Level", "Area", "Suppressed cells", "True count in them", "As % of the area's total"]
        tables.append(PageTable(f"Most suppression in “{labels.get_table_title(table.name)}”", header, rows, 2))
    text = (
        f"Areas with a true count of {MIN_RANKED_COUNT} or more rank first. To search and sort the areas, open "
        "areas.html in the same directory. areas.parquet has every area and table."
    )
    return PageSection("Worst-hit areas", text, [table for table in tables if table.rows])


def describe_total(design: Design, table: Table) -> str:
    """Return a noun phrase for the sum of all cells of `table`."""
    title = f"“{design.labels.get_table_title(table.name)}”"
    return title if table.size == 1 else f"the total of {title}"


def _list_worst_rows(
    design: Design, rankings: Iterable[Ranking], rank_column: str
) -> Iterator[tuple[list[str], dict[str, Any]]]:
    """Yield the row headers and the row of each area. Only the first row of a level names it."""
    rankings = list(rankings)
    for ranking in rankings:
        count = max(1, min(_MAX_LEVEL_ROWS, _MAX_TABLE_ROWS // len(rankings)))
        for position, row in enumerate(ranking.list_worst(rank_column, count)):
            yield ["" if position else design.labels.get_level_title(ranking.level.name), describe_area(row)], row


def _rank_errors(errors: Floats, true_totals: Ints) -> Ints:
    ranks = np.empty(len(errors), np.int64)
    ranks[sort_worst_first(errors, true_totals)] = np.arange(len(errors))
    return ranks


def _name_containing_areas(design: Design, level: Level, results: AreaResults) -> pl.Series:
    """Return, if `level` has no names, the name of the area of the finest named level that contains each area."""
    result, named = pl.repeat(None, len(level), dtype=pl.String, eager=True), design.sections.geography.names
    candidates = [item for item in design.hierarchy.levels if item.name in named and item.base == level.base]
    for outer in sorted(candidates, key=len, reverse=True) if level.name not in named else ():
        if len(outer) > 1:
            parents = outer.map_leaves_to_areas()[level.leaves]
            low, high = (reduce.reduceat(parents, level.starts[:-1]) for reduce in (np.minimum, np.maximum))
            names = results.get_names(outer)
            result = result.fill_null(
                names.gather(pl.Series(low).scatter(np.flatnonzero((low != high) | (low < 0)), None))
            )
    return result
