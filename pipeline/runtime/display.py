"""HTML tables that show results in a notebook. All text is escaped."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape

MAX_ROWS = 200
CONFIDENTIAL = (
    "Confidential",
    "Computed from the confidential records. Clear this output before you share the notebook.",
)


def format_value(value: object) -> str:
    """Format a number with separators, and None as empty text."""
    if isinstance(value, float):
        return f"{value:z,.3f}"
    return f"{value:,}" if isinstance(value, int) else str(value or "")


def describe_publishable(is_publishable: bool) -> str:
    """Return "yes", or else the reason that a result must not be published."""
    return "yes" if is_publishable else "NO: made with a seed, so its noise can be removed"


def render_facts(caption: str, facts: Iterable[tuple[str, object]]) -> str:
    """Return a table with one row for each pair of a heading and a value."""
    return _render_table(caption, [_render_cell("th", name) + _render_cell("td", str(value)) for name, value in facts])


def render_rows(caption: str, rows: Sequence[Mapping[str, object]]) -> str:
    """Return a table of the first `MAX_ROWS` of `rows`, which map column names to values, or "" if there are none."""
    if not rows:
        return ""
    if len(rows) > MAX_ROWS:
        caption += f" (the first {MAX_ROWS} of {len(rows):,} rows)"
    heading = "".join(_render_cell("th", name, like=value) for name, value in rows[0].items())
    body = ("".join(_render_cell("td", value, like=value) for value in row.values()) for row in rows[:MAX_ROWS])
    return _render_table(caption, [heading, *body])


def _render_cell(tag: str, value: object, like: object = "") -> str:
    """Return a cell, which is right-aligned if `like` is a number."""
    alignment = "right" if isinstance(like, int | float) else "left"
    return f'<{tag} style="text-align:{alignment}">{escape(format_value(value))}</{tag}>'


def _render_table(caption: str, rows: Iterable[str]) -> str:
    # Without these classes, Jupyter would typeset the text between two dollar signs as mathematics.
    opening = '<table class="tex2jax_ignore mathjax_ignore"><caption style="caption-side:top;text-align:left">'
    return f"{opening}{escape(caption)}</caption>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
