"""HTML from template strings. It stands in for Jinja, whose import and compilation would slow every run."""

from collections.abc import Iterable, Sequence
from html import escape
from string.templatelib import Template

type Content = str | Template | Iterable[Content]


def render_html(content: Content) -> str:
    """Return `content` as HTML. Only the literal parts of a template are markup, and every string is escaped."""
    if isinstance(content, str):
        return escape(content)
    if isinstance(content, Template):
        return "".join(part if isinstance(part, str) else render_html(part.value) for part in content)
    return "".join(map(render_html, content))


def create_list(items: Iterable[Content]) -> Template:
    """Return a bulleted list of `items`."""
    return t"<ul>\n{[t'<li>{item}</li>\n' for item in items]}</ul>\n"


def create_table(headings: Sequence[str], rows: Iterable[Sequence[str]], *, is_numeric: bool = False) -> Template:
    """Return a table whose first column heads the rows. With `is_numeric`, the others are right-aligned."""
    head = [t'<th scope="col">{heading}</th>' for heading in headings]
    body = [t'<tr><th scope="row">{row[0]}</th>{[t"<td>{cell}</td>" for cell in row[1:]]}</tr>\n' for row in rows]
    style = "numbers" if is_numeric else "text"
    return t'<table class="{style}">\n<thead><tr>{head}</tr></thead>\n<tbody>\n{body}</tbody>\n</table>\n'
