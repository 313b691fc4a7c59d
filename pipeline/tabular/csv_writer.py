"""Writes CSV, with text escaped so that a spreadsheet does not evaluate it."""

from collections.abc import Iterable, Iterator

import polars as pl


def encode_csv(frames: Iterable[pl.DataFrame]) -> Iterator[bytes]:
    """Yield `frames` as the chunks of one CSV file. Text that looks like a formula gets a leading apostrophe."""
    for index, frame in enumerate(frames):
        if index == 0:
            header = pl.DataFrame({"name": frame.columns}).select(escape_formulas(pl.col("name")))
            yield header.transpose().write_csv(include_header=False).encode()
        yield frame.with_columns(escape_formulas(pl.col(pl.String))).write_csv(include_header=False).encode()


def format_fields(texts: pl.Series) -> pl.Series:
    """Return each of `texts` as `encode_csv` writes it. This is for a column's distinct values, if it has many rows."""
    text = pl.first()
    quoted = pl.format('"{}"', text.str.replace_all('"', '""', literal=True))
    escaped = texts.to_frame().select(escape_formulas(text))
    return escaped.select(pl.when(text.str.contains(r'[",\r\n]|^$')).then(quoted).otherwise(text)).to_series()


def escape_formulas(text: pl.Expr) -> pl.Expr:
    """Return `text`, with a leading apostrophe wherever a spreadsheet would evaluate it."""
    is_formula = text.str.contains(r"^(\s*[=+\-@]|[\t\r])") & ~text.str.contains(r"^[+-]?\d+(\.\d+)?$")
    return pl.when(is_formula).then(text.str.replace("^", "'")).otherwise(text).name.keep()
