"""The components of the report page and the study page: an index of metrics, tables, sections and the template."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import jinja2
import polars as pl
from markupsafe import Markup, escape

from geography import Level
from pipeline.metrics.rows import ALL, KEY_COLUMNS
from pipeline.model import Design, Table
from pipeline.reports.formatting import format_number
from pipeline.version import __version__

_MAX_HEADLINE_CELLS = 4096
MAX_TABLE_BYTES = 1_800_000  # of all tables of a page
_CELL_BYTES, _LABEL_BYTES, _TABLE_BYTES = 10, 40, 200  # of markup


@dataclass(frozen=True)
class PageTable:
    """A table of formatted cells. page.html reads the fields by name."""

    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    label_count: int = 1  # the number of leading columns that are row headers
    text_count: int = 0  # the number of trailing columns that are text


@dataclass(frozen=True)
class PageSection:
    """A heading and a paragraph, followed by SVG charts and tables. page.html reads the fields by name."""

    heading: str
    text: str
    tables: Sequence[PageTable] = ()
    charts: Sequence[str] = ()
    is_collapsed: bool = False  # on a screen, until the reader opens it


class KeyFigure(NamedTuple):
    """A formatted number at the top of a page."""

    value: str
    caption: str


class RowKey(NamedTuple):
    """The values of `KEY_COLUMNS` in a metric row."""

    level: str
    table: str
    category: str
    size_class: str


class MetricIndex:
    """Metric rows, indexed by key. A value is a tuple of `value_columns`, or by default the `value` column."""

    def __init__(self, rows: pl.DataFrame, value_columns: Sequence[str] = ()) -> None:
        values = rows.select(value_columns).rows() if value_columns else rows["value"].to_list()
        self._metrics: dict[tuple[str, ...], dict[str, Any]] = {}
        runs = rows.select(pl.struct(KEY_COLUMNS).rle()).to_series().struct.unnest().unnest("value")
        names, offset = rows["metric"].to_list(), 0
        for length, *key in runs.rows():
            run = slice(offset, offset := offset + length)
            self._metrics.setdefault(tuple(key), {}).update(zip(names[run], values[run], strict=True))

    def __call__(
        self, level: str = ALL, table: str = ALL, category: str = ALL, size_class: str = ALL
    ) -> dict[str, Any]:
        """Return the value of each metric that has this key."""
        return self._metrics.get((level, table, category, size_class), {})

    def find_rows(self, metric: str) -> list[tuple[RowKey, dict[str, Any]]]:
        """Return each key that has `metric`, with all the metrics of that key."""
        return [(RowKey(*key), metrics) for key, metrics in self._metrics.items() if metric in metrics]


def mask_values(rows: pl.DataFrame, column: str, values: Sequence[str]) -> pl.Expr:
    """Return whether `column` of `rows` is one of `values`, which an `Enum` need not have among its categories."""
    dtype = rows.schema[column]
    known = dtype.categories.filter(dtype.categories.is_in(values)) if isinstance(dtype, pl.Enum) else values
    return pl.col(column) == known[0] if len(known) == 1 else pl.col(column).is_in(list(known))


def build_table(
    caption: str,
    label_headings: Sequence[str],
    columns: Mapping[str, str],
    rows: Iterable[tuple[Sequence[str], Mapping[str, Any]]],
    format_value: Callable[[Any], str] = format_number,
) -> list[PageTable]:
    """Return a list of one table without its empty rows and columns, or an empty list if every row is empty.

    Args:
        caption: The title of the table.
        label_headings: The headings of the row header columns.
        columns: The heading of each metric.
        rows: The row headers and the metrics of each row.
        format_value: Formats a value, or None for a missing one.
    """
    rows = [(labels, metrics) for labels, metrics in rows if any(name in metrics for name in columns)]
    used = {name: heading for name, heading in columns.items() if any(name in metrics for _, metrics in rows)}
    cells = [[*labels, *(format_value(metrics.get(name)) for name in used)] for labels, metrics in rows]
    return [PageTable(caption, [*label_headings, *used.values()], cells, len(label_headings))] if rows else []


def select_headline_tables(design: Design, level: Level | None = None) -> list[Table]:
    """Return the smallest and the largest table, which represent the others in summaries and charts.

    With `level`, only the tables that have it are candidates. A table of over `_MAX_HEADLINE_CELLS` cells is skipped
    if possible: its mean error is near 0 under any method.
    """
    tables = [table for table in design.tables if level is None or level in table.levels]
    tables = [table for table in tables if table.query.size <= _MAX_HEADLINE_CELLS] or tables
    return list(dict.fromkeys(select(tables, key=lambda table: table.query.size) for select in (min, max) if tables))


def select_fine_levels(design: Design, table: Table) -> list[str]:
    """Return the names of the three finest spine levels of `table`, finest first, or else of its first three levels."""
    levels = [level for level in reversed(design.hierarchy.spine) if level in table.levels] or table.levels
    return [level.name for level in levels[:3]]


def render_page(
    title: str,
    facts: Mapping[str, str],
    summary: Sequence[str] | Mapping[str, Sequence[str]],
    sections: Sequence[PageSection],
    csv_name: str,
    *,
    subtitle: str = "",
    key_figures: Sequence[KeyFigure] = (),
    opening: str = "",
) -> str:
    """Render page.html with the `sections` that have a chart or a table. `csv_name` is the file of all metrics.

    `summary` has sentences, or sentences by topic. The tables of the longest sections are cut, so that all of them
    take at most `MAX_TABLE_BYTES`. `opening` is markup that precedes the summary.
    """
    sections = _limit_tables([section for section in sections if section.charts or section.tables], csv_name)
    header = {"title": title, "subtitle": subtitle, "key_figures": key_figures, "summary": summary, "facts": facts}
    header["opening"] = opening
    return str(render_template("page.html", **header, sections=sections, csv_name=csv_name, version=__version__))


def render_template(name: str, /, **variables: Any) -> Markup:
    """Render the template at the path `name` below this package, with every value escaped."""
    return Markup(_create_environment().get_template(name).render(variables))


def divide_budget(demands: Sequence[int], budget: int) -> list[int]:
    """Return an equal share of `budget` for each of `demands`. What a small demand leaves goes to the larger ones."""
    shares = [0] * len(demands)
    for rank, index in enumerate(sorted(range(len(demands)), key=demands.__getitem__)):
        shares[index] = min(demands[index], budget // (len(demands) - rank))
        budget -= shares[index]
    return shares


@cache
def _create_environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader("pipeline.reports", ".")
    return jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)


def _limit_tables(sections: Sequence[PageSection], file_name: str) -> list[PageSection]:
    sizes = [[_measure_rows(table) for table in section.tables] for section in sections]
    shares, result = divide_budget([sum(map(sum, item)) for item in sizes], MAX_TABLE_BYTES), []
    for section, table_sizes, share in zip(sections, sizes, shares, strict=True):
        tables, omitted_count = [], 0
        for table, row_sizes in zip(section.tables, table_sizes, strict=True):
            row_count = max(sum(size <= share for size in accumulate(row_sizes)) - 1, 0)
            share, omitted_count = share - sum(row_sizes), omitted_count + len(table.rows) - row_count
            tables += [replace(table, rows=table.rows[:row_count])] if row_count or not table.rows else []
        note = f" A further {omitted_count:,} rows do not fit on this page; their figures are in {file_name}."
        result.append(replace(section, text=section.text + note, tables=tables) if omitted_count else section)
    return result


def _measure_rows(table: PageTable) -> list[int]:
    """Return an upper bound on the bytes of the caption with the header, and then of each row."""
    markup = _CELL_BYTES * (len(table.header) + 1) + _LABEL_BYTES * (table.label_count + table.text_count)
    rows = [[table.caption, *table.header], *table.rows]
    sizes = [len(escape("".join(map(str, row))).encode()) + markup for row in rows]
    return [sizes[0] + _TABLE_BYTES + _LABEL_BYTES * len(table.header), *sizes[1:]]
