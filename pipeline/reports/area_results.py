"""Collects the results for each area as they are scored, with names, and encodes them as Parquet files."""

import io
from collections import defaultdict
from itertools import accumulate

import numpy as np
import polars as pl

from geography import Level
from pipeline.metrics.indicators.scoring import INDICATOR_SCHEMA
from pipeline.metrics.rows import ALL
from pipeline.model import Design, Query, Table
from pipeline.reports.page import select_headline_tables
from pipeline.reports.result_files import encode_parquet

AREAS, INDICATORS = "areas.parquet", "indicators.parquet"
_MAX_PLAIN_ROWS = 200_000  # a longer frame is held as Parquet, since a nation's would not all fit in memory
_MAX_INDICATORS = 4  # on the pages


class AreaResults:
    """An `AreaCollector` for the tables of `design`.

    Attributes:
        headline_rows: The rows of the headline tables of each level, which the pages show.
        indicator_errors: By level, the errors of the first few indicators, by name.
    """

    def __init__(self, design: Design) -> None:
        self._design, self._names = design, dict[Level, pl.Series]()
        self._table_rows = dict[str, pl.LazyFrame]()
        self._area_keys: dict[tuple[Level, ...], pl.DataFrame] = {}
        self._indicator_rows: list[pl.LazyFrame] = []
        self.headline_rows: dict[tuple[Level, Table], pl.DataFrame] = {}
        self.indicator_errors = defaultdict[Level, dict[str, pl.Series]](dict)

    def add_table_rows(self, table: Table, rows: pl.DataFrame) -> None:
        """Store the result of `build_area_rows`."""
        for level, offset in zip(table.levels, accumulate(map(len, table.levels), initial=0), strict=False):
            if table in select_headline_tables(self._design, level):
                self.headline_rows[level, table] = rows.slice(offset, len(level))
        categories = _name_cells(table.query, rows["largest_error_cell"])
        rows = rows.clone().replace_column(rows.get_column_index("largest_error_cell"), categories)
        self._table_rows[table.name] = self._store_rows(table.levels, "table", table.name, rows)

    def add_indicator_rows(self, name: str, level: Level, rows: pl.DataFrame) -> None:
        """Store the `rows` of `INDICATOR_SCHEMA`."""
        if len(self.indicator_errors[level]) < _MAX_INDICATORS:
            self.indicator_errors[level][name] = rows["error"]
        self._indicator_rows.append(self._store_rows((level,), "indicator", name, rows))

    def get_names(self, level: Level) -> pl.Series:
        """Return the name of each area of `level`, or else its code."""
        if level not in self._names:
            codes = pl.DataFrame({"level": level.name, "geocode": level.codes})
            self._names[level] = self._design.labels.add_area_names(codes)["name"]
        return self._names[level]

    def encode_files(self) -> dict[str, bytes]:
        """Return the content of each file, by its name."""
        header = pl.LazyFrame(
            schema=dict.fromkeys(["level", "geocode", "name", "indicator"], pl.String) | INDICATOR_SCHEMA
        )
        names = (table.name for table in self._design.published_tables)
        table_rows, files = [self._table_rows[name] for name in names if name in self._table_rows], {}
        for name, frames in {AREAS: table_rows, INDICATORS: [header, *self._indicator_rows]}.items():
            pl.concat(frames).sink_parquet(buffer := io.BytesIO(), compression_level=1, statistics=False)
            files[name] = buffer.getvalue()
        return files

    def _store_rows(self, levels: tuple[Level, ...], key: str, name: str, rows: pl.DataFrame) -> pl.LazyFrame:
        if levels not in self._area_keys:
            self._area_keys[levels] = pl.concat(
                pl.DataFrame({"level": level.name, "geocode": level.codes, "name": self.get_names(level)})
                for level in levels
            )
        rows = self._area_keys[levels].hstack([pl.Series(key, [name]).new_from_index(0, len(rows)), *rows])
        return rows.lazy() if len(rows) <= _MAX_PLAIN_ROWS else pl.scan_parquet(encode_parquet(rows))


def _name_cells(query: Query, cells: pl.Series) -> pl.Series:
    """Return the category of each of `cells` as the metric rows name it. A null stays null."""
    indices = cells.fill_null(query.size).to_numpy()
    is_used = np.zeros(query.size + 1, bool)
    is_used[indices] = True
    distinct, labels = np.flatnonzero(is_used[:-1]), [ALL] * int(is_used[0])
    if query.axes:
        axes = zip(query.axes, np.unravel_index(distinct, query.shape), strict=True)
        terms = ([f"{axis.name} = {axis.labels[index]}" for index in indices.tolist()] for axis, indices in axes)
        labels = list(map(", ".join, zip(*terms, strict=True)))
    positions = pl.Series((np.cumsum(is_used, dtype=np.uint32) - 1)[indices])
    return pl.Series("largest_error_category", [*labels, None], pl.String)[positions]
