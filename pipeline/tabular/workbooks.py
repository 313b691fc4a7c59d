"""Reads a sheet of a workbook, and keeps the distinction between numbers, text and error values."""

from collections.abc import Sequence
from pathlib import Path
from typing import override

import numpy as np
import polars as pl
from python_calamine import CalamineError, CalamineWorkbook, CellError

from pipeline.errors import InputError, suggest_name
from pipeline.tabular.source import ROW, RowBatch, Source, Spellings
from pipeline.tabular.text import MissingHeaderError, TextSource

_MAX_SHEET_ROWS = 2**20


class SheetSource(TextSource):
    """The cells of one sheet as text. An error value is its literal, such as `#N/A`, and never an empty cell."""

    _line_noun = "row"

    def __init__(self, label: str, rows: Sequence[Sequence[object]], required: Spellings, optional: Spellings) -> None:
        columns = list(zip(*rows, strict=True))
        text = pl.DataFrame([pl.Series(list(map(_format_cell, column)), dtype=pl.String) for column in columns])
        content = text.select(pl.all().str.replace_all(r"[\r\n]+", " ")).write_csv(include_header=False).encode()
        super().__init__(label, content, required, optional)
        self.has_decimal_points = False  # a text cell can come from any locale
        self._is_numeric = np.array([[type(cell) in (int, float) for cell in column] for column in columns])

    @override
    def find_numeric_cells(self, batch: RowBatch, column: str) -> pl.Series:
        return pl.Series(self._is_numeric[int(self.columns[column]), self._header_end + batch.frame[ROW].to_numpy()])


def open_workbook(path: Path, sheet: str | None, required: Spellings, optional: Spellings) -> Source:
    """Open the sheet named `sheet`, or else the only one with the `required` columns."""
    try:
        with CalamineWorkbook.from_path(path) as book:
            if sheet is not None and sheet not in book.sheet_names:
                raise InputError(f"{path}: has no sheet {sheet!r}. {suggest_name(sheet, book.sheet_names)}")
            names = [sheet] if sheet else book.sheet_names
            sheets = {name: book.get_sheet_by_name(name, load_merged_cells=False) for name in names}
    except CalamineError, OSError:
        raise InputError(f"{path}: is damaged, has a password, or is not a workbook. Save it again") from None
    sources, errors = {}, list[InputError]()
    for name, cells in sheets.items():
        rows = cells.to_python(skip_empty_area=False, preserve_errors=True, empty_as_none=True)
        if len(rows) >= _MAX_SHEET_ROWS:
            raise InputError(f"{path}: the sheet {name!r} is full, so rows may have been cut off. Use the CSV file")
        try:
            sources[name] = SheetSource(f"{path}, sheet {name}", rows, required, optional)
        except InputError as error:
            errors.append(error)
    if not sources:
        raise min(errors, key=lambda error: isinstance(error, MissingHeaderError))
    # Rows may continue in a sheet with no header, so only a sheet that is too narrow for them can be ignored.
    candidates = [name for name, cells in sheets.items() if cells.width >= (len(required) or 2)]
    if len(candidates) > 1:
        longest = max(sources, key=lambda name: sheets[name].height)
        remedy = f'Name one, as in sheet = "{longest}"'
        raise InputError(f"{path}: the rows may be in any of the sheets {candidates}. {remedy}")
    return sources[min(sources, key=lambda name: name not in candidates)]


def _format_cell(cell: object) -> str | None:
    """Return `cell` as text. A spreadsheet keeps 15 significant digits; further ones are rounding error."""
    match cell:
        case str() | None:
            return cell or None
        case float():
            return f"{cell:.15g}"
        case bool():
            return str(cell).lower()
        case CellError():
            return cell.value
    return str(cell)
