"""Builds areas.html: a list of areas and their errors that the reader can search and sort."""

import base64
import hashlib
import io
import json
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import polars as pl
from markupsafe import Markup

from pipeline.model import Design, Query
from pipeline.reports.accuracy.worst_areas import MIN_RANKED_COUNT, Ranking, describe_total
from pipeline.reports.page import divide_budget, render_template

AREA_PAGE = "areas.html"
MAX_DATA_BYTES = 4_000_000
_MIN_ROW_BYTES = 30
_NUMBER_COLUMNS = (
    "true_total",
    "published_total",
    "percent_error",
    "absolute_error",
    "absolute_percent_error",
    "largest_error",
    "suppressed_percent",
)


def render_area_page(design: Design, rankings: Sequence[Ranking], max_bytes: int = MAX_DATA_BYTES) -> str:
    """Return the HTML, with up to `max_bytes` of rows. A level whose areas do not all fit has its worst-hit ones."""
    rankings = sorted(rankings, key=lambda ranking: ranking.level.name not in design.sections.geography.names)
    describe_cell = cache(design.labels.describe_cell)
    encoded = [_encode_rows(ranking, describe_cell, max_bytes // _MIN_ROW_BYTES) for ranking in rankings]
    shares, levels = divide_budget([len(rows) for rows in encoded], max_bytes), []
    for ranking, rows, share in zip(rankings, encoded, shares, strict=True):
        header = {
            "title": design.labels.get_level_title(ranking.level.name),
            "areaCount": len(ranking.level),
            "total": describe_total(design, ranking.total_table),
            "cells": design.labels.get_table_title(ranking.cell_table.name)
            if ranking.cell_table.query.size > 1
            else None,
            "hasNulls": bool(ranking.rows["suppressed"].sum()),
            "indicators": list(ranking.indicators),
        }
        listed = rows[: max(rows.rfind(b"\n", 0, share), 0)].replace(b"\n", b",").decode()
        levels.append(f'{{"header":{json.dumps(header).replace("<", "\\u003c")},"rows":[{listed}]}}')
    script = render_template("accuracy/areas.js")
    return str(
        render_template(
            "accuracy/areas.html",
            root_name=design.sections.geography.root_name,
            data=Markup(f"[{','.join(levels)}]"),
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            min_count=MIN_RANKED_COUNT,
        )
    )


def _encode_rows(ranking: Ranking, describe_cell: Callable[[Query, int], str], max_rows: int) -> bytes:
    """Return the worst `max_rows` areas, worst first, as lines of JSON arrays with the fields that areas.js lists.

    No text has a literal "<", so none can end the script element.
    """
    ranks = [ranking.rows[name].to_numpy() for name in ("total_rank", "cell_rank", "null_rank")]
    order = np.argsort(np.min(ranks, axis=0) * len(ranking.level) + ranks[0])[:max_rows]
    indicators = [errors.alias(f"indicator {index}") for index, errors in enumerate(ranking.indicators.values())]
    rows = ranking.rows.hstack(indicators)[order]
    cells, inverse = np.unique(rows["largest_error_cell"].fill_null(-1).to_numpy(), return_inverse=True)
    labels = ("" if cell < 0 else describe_cell(ranking.cell_table.query, cell) for cell in cells.tolist())
    texts = [rows["geocode"], rows["name"].set(rows["name"] == rows["geocode"], ""), rows["within"].fill_null("")]
    texts = [*map(_escape_column, texts), pl.Series("cell", list(map(_escape_text, labels))).gather(inverse)]
    numbers = (
        pl.col(name).round_sig_figs(3) if rows[name].dtype.is_float() else name
        for name in [*_NUMBER_COLUMNS, *(errors.name for errors in indicators)]
    )
    fields = rows.select(pl.format('["{}","{}","{}","{}"', *texts), *numbers)
    buffer = io.BytesIO()
    fields.write_csv(buffer, include_header=False, quote_style="never", null_value="null", line_terminator="]\n")
    return buffer.getvalue()


def _escape_column(texts: pl.Series) -> pl.Series:
    values = texts.to_list()
    is_plain = _escape_text(joined := "".join(values)) == joined
    return texts if is_plain else pl.Series(texts.name, list(map(_escape_text, values)))


def _escape_text(text: str) -> str:
    """Return `text` as the content of a JSON string, without a literal "<"."""
    return json.dumps(text, ensure_ascii=False)[1:-1].replace("<", "\\u003c")
