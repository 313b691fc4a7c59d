"""Writes an Excel workbook whose sheets are frames.

xlsxwriter writes the workbook and the header rows. It takes 5 microseconds per cell, so polars encodes the other rows.
"""

import io
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import polars as pl
lazy import xlsxwriter
lazy from xlsxwriter.utility import xl_rowcol_to_cell

_ROWS_END = b"</sheetData>"
_DIMENSION = re.compile(rb'<dimension ref="[^"]*"/>')
_BATCH_CELLS = 1_000_000
# XML has no literal for these characters, and Excel decodes _xHHHH_ to the character with that code.
_ESCAPES = {chr(code): f"_x{code:04X}_" for code in (*range(9), *range(11, 32), 0xFFFE, 0xFFFF)}
_ESCAPES |= {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
# Byte 1 separates fields, and bytes 2 and 3 enclose a field that is XML already. Escaped text has none of them.
_SEPARATOR_MARKUP = {b"\3\1\2": b"", b"\3\1": b"<c><v>", b"\1\2": b"</v></c>", b"\1": b"</v></c><c><v>"}


class Sheet(NamedTuple):
    """A sheet with a row of `headings`, and below it the `row_count` rows of `frames`."""

    name: str
    headings: Sequence[str]
    row_count: int
    frames: Iterable[pl.DataFrame]


def write_xlsx(path: Path, about: Mapping[str, str], sheets: Sequence[Sheet]) -> None:
    """Write a workbook with the sheet About, which lists `about`, and then `sheets`. A null is an empty cell."""
    workbook = xlsxwriter.Workbook(skeleton := io.BytesIO(), {"in_memory": True})
    worksheet, bold = workbook.add_worksheet("About"), workbook.add_format({"bold": True})
    worksheet.set_column(0, 0, 24)
    for row, entry in enumerate(about.items()):
        for column, text in enumerate(entry):
            worksheet.write_string(row, column, text)
    bodies = {}
    for number, sheet in enumerate(sheets, 2):
        worksheet = workbook.add_worksheet(sheet.name)
        worksheet.freeze_panes(1, 2)
        worksheet.set_column(0, 1, 18)
        for column, heading in enumerate(sheet.headings):
            worksheet.write_string(0, column, heading, bold)
        last_cell = xl_rowcol_to_cell(sheet.row_count, len(sheet.headings) - 1)
        bodies[f"xl/worksheets/sheet{number}.xml"] = last_cell, sheet.frames
    workbook.close()
    # In memory, since the finalizer of an archive whose write failed would print a traceback.
    output = io.BytesIO()
    with zipfile.ZipFile(skeleton) as source, zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED, True, 2) as archive:
        for name in source.namelist():
            with archive.open(name, "w") as member:
                content = source.read(name)
                member.writelines(_insert_rows(content, *bodies[name]) if name in bodies else [content])
    path.write_bytes(output.getvalue())


def _insert_rows(sheet_xml: bytes, last_cell: str, frames: Iterable[pl.DataFrame]) -> Iterator[bytes]:
    """Yield `sheet_xml` with the rows of `frames` after its header row."""
    head, separator, tail = sheet_xml.partition(_ROWS_END)
    yield _DIMENSION.sub(f'<dimension ref="A1:{last_cell}"/>'.encode(), head)
    first_row = 2
    for frame in filter(len, frames):
        for batch in frame.iter_slices(max(1, _BATCH_CELLS // frame.width)):
            yield _encode_rows(batch, first_row)
            first_row += len(batch)
    yield separator + tail


def _encode_rows(frame: pl.DataFrame, first_row: int) -> bytes:
    """Return the XML of the rows of `frame`. A cell without a reference follows the previous one in its row.

    The CSV writer formats numbers several times as fast as an expression, so its separators are replaced with markup.
    """
    fields = [pl.format('<row r="{}">\x03', pl.int_range(pl.len()) + first_row)]
    fields += [_encode_field(pl.nth(index), dtype) for index, dtype in enumerate(frame.dtypes)]
    frame.select(field.alias(str(index)) for index, field in enumerate(fields)).write_csv(
        buffer := io.BytesIO(),
        include_header=False,
        separator="\x01",
        line_terminator="\x01\x02</row>",
        null_value="\x02<c/>\x03",
        quote_style="never",
    )
    content = buffer.getvalue()
    for separator, markup in _SEPARATOR_MARKUP.items():
        content = content.replace(separator, markup)
    return content


def _encode_field(column: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Return a number as it is, and text as the XML of its cell."""
    if dtype.is_float():
        return pl.when(column.is_finite()).then(column)  # Excel rejects a file with the value NaN or inf
    if dtype.is_numeric():
        return column
    text = column.cast(pl.String).str.replace_all("_(x[0-9A-Fa-f]{4})", "_x005F_${1}").str.replace_many(_ESCAPES)
    return pl.format('\x02<c t="inlineStr"><is><t xml:space="preserve">{}</t></is></c>\x03', text)
