"""Reads delimited text, with any common separator, title lines above the header, and gzip compression."""

import csv
import gzip
import io
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TextIO, override

import numpy as np
import polars as pl

from pipeline.errors import InputError
from pipeline.tabular.fields import FieldScan, scan_fields
from pipeline.tabular.source import ROW, RowBatch, Source, Spellings, find_header_indices

_HEADER_SEARCH_LINES = 100
_FIELD_COUNT = "\0field count"
_MAX_SURPLUS_FIELDS = 32  # fields beyond the header's that are parsed, to check that they are empty
_SEPARATORS = ",;\t|"
_NOT_UTF8 = (
    'is not UTF-8 text. Save it as "CSV UTF-8", or name its encoding in the config: encoding = "cp1252" or "utf-16"'
)
_SCAN_CHUNK_BYTES = 2**18


class MissingHeaderError(InputError):
    """No line contains any of the required columns."""


class TextSource(Source):
    """Delimited text. The header is the first line with the most required names, under any common separator."""

    _line_noun = "line"

    def __init__(self, label: str, content: Path | bytes, required: Spellings, optional: Spellings) -> None:
        self.label, self._content = label, content
        try:
            with self._open_text() as file:
                lines = list(islice(iter(lambda: file.readline(2**20), ""), _HEADER_SEARCH_LINES))
            splits = [
                (line_number, separator, cells)
                for line_number, line in enumerate(lines, 1)
                for separator in _SEPARATORS
                for cells in csv.reader([line], delimiter=separator, skipinitialspace=True)
            ]
        except UnicodeDecodeError, csv.Error:
            raise InputError(f"{label}: {_NOT_UTF8}") from None
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"{label}: cannot be read: {error}") from None
        scores = []
        for _, _, cells in splits:
            scores.append(sum(bool(find_header_indices(cells, names)) for names in required.values()))
            if scores[-1] == len(required):  # no later line can score higher
                break
        scores = scores if required else _score_headers_by_width(splits)
        if 4 * sum(line.count("\0") for line in lines) > sum(map(len, lines)):  # UTF-16
            raise InputError(f"{label}: {_NOT_UTF8}")
        if not any(scores):  # the first lines may be confidential records, so the message omits them
            names = ", ".join(spellings[0] for spellings in required.values())
            expected = f"the columns {names}" if required else "the names of its columns"
            location = self._locate_line(1)
            raise MissingHeaderError(f"{location}: no header was found. The file needs a line with {expected}")
        header_line, self._separator, header = splits[scores.index(max(scores))]
        # A quoted name may span several lines.
        reader = csv.reader(lines[header_line - 1 :], delimiter=self._separator, skipinitialspace=True)
        header = next(reader)
        self._width, self._header_end = len(header), header_line - 1 + reader.line_num
        for line_number, separator, cells in splits:
            is_above_header = line_number < header_line and separator == self._separator
            if is_above_header and _count_nonblank(cells) >= max(2, _count_nonblank(header)):
                cause = f"has as many cells as the header on {self._line_noun} {header_line}, so it may be a record"
                raise InputError(f"{self._locate_line(line_number)}: {cause}. Move it below the header, or remove it")
        self.has_decimal_points = self._separator == ","
        self._header_location = self._locate_line(header_line)
        self._select_columns(header, [str(index) for index in range(len(header))], required, optional)
        self._terminator = "\r" if lines[self._header_end - 1].endswith("\r") else "\n"
        self._field_count = self._get_field_count(header, reader)

    @override
    def get_location(self, row_index: int) -> str:
        line, _ = next(islice(self._iterate_records(), row_index, None))
        return f"{self._line_noun} {line}"

    def _locate_line(self, line_number: int) -> str:
        return f"{self.label}, {self._line_noun} {line_number}"

    def _get_field_count(self, header: Sequence[str], first_records: Iterable[Sequence[str]]) -> int:
        """Return the fields per record: the header's, except for trailing separators on only one of the two."""
        try:
            counts = Counter(len(cells) for cells in first_records if _count_nonblank(cells))
        except csv.Error:
            return self._width
        modal_count = max(counts, key=lambda count: (counts[count], count == self._width), default=self._width)
        named_count = max(index for index, name in enumerate(header, 1) if name.strip())
        # An unquoted 1,200 moves the 200 into the next column, and leaves an empty field at the end of the line.
        can_hide_split_number = self._separator == "," and str(self._width - 1) not in self.columns.values()
        if modal_count < named_count or (modal_count > self._width and can_hide_split_number):
            return self._width
        return modal_count

    @cached_property
    def _field_scan(self) -> FieldScan:
        chunks, count = self._read_chunks(), self._field_count
        return scan_fields(chunks, separator=self._separator, terminator=self._terminator, expected_count=count)

    def _read_chunks(self) -> Iterator[bytes]:
        """Yield the bytes below the header. Each chunk ends with a line terminator."""
        terminator, remainder, skip_count = self._terminator.encode(), b"", self._header_end
        try:
            with self._open_text() as file:
                while block := file.buffer.read(max(_SCAN_CHUNK_BYTES, len(remainder))):
                    *skipped_lines, content = (remainder + block).split(terminator, skip_count)
                    skip_count -= len(skipped_lines)
                    end = content.rfind(terminator) + 1
                    remainder = content[end:]
                    if end:
                        yield content[:end]
        except EOFError, zlib.error:
            raise self._create_read_error() from None
        yield remainder + terminator

    def _open_text(self, errors: str = "strict") -> TextIO:
        if isinstance(self._content, bytes):
            return io.TextIOWrapper(io.BytesIO(self._content), "utf-8-sig", errors, "")
        opener = gzip.open if self._content.suffix.lower() == ".gz" else open
        return opener(self._content, "rt", encoding="utf-8-sig", errors=errors, newline="")

    def _iterate_records(self) -> Iterator[tuple[int, str]]:
        """Yield the number and the text of each record's first line. A quoted cell can span several lines."""
        with self._open_text(errors="replace") as file:
            start_line, text, is_quoted = 0, "", False
            for line_number, line in islice(enumerate(file, 1), self._header_end, None):
                start_line, text = (start_line, text) if is_quoted else (line_number, line)
                is_quoted ^= line.count('"') % 2 == 1
                if not is_quoted:
                    yield start_line, text
            if is_quoted:
                yield start_line, text

    @override
    def _scan_rows(self) -> pl.LazyFrame:
        max_count = int(self._field_scan.ragged_field_counts.max(initial=max(self._field_count, self._width)))
        return pl.scan_csv(
            self._content,
            has_header=False,
            separator=self._separator,
            eol_char=self._terminator,
            skip_lines=self._header_end,
            schema=dict.fromkeys(map(str, range(min(max_count, self._width + _MAX_SURPLUS_FIELDS))), pl.String),
            missing_columns="insert",
            extra_columns="ignore",
            truncate_ragged_lines=True,
            raise_if_empty=False,
            glob=False,
        ).with_row_index(ROW)

    @override
    def _validate_batch(self, batch: RowBatch) -> RowBatch:
        frame, text = batch.frame, pl.exclude(ROW)
        if self._field_scan.has_multiline_field:
            spans_records = text.str.count_matches(self._separator, literal=True) >= self._width - 1
            if len(merged := frame.filter(pl.any_horizontal(text.str.contains("\n") & spans_records))):
                message = 'a quoted cell runs over what look like further rows. Close the quote, or write it as ""'
                raise RowBatch(self, merged).create_error(0, None, message)
        surplus = frame.drop(ROW).columns[self._width :]
        if surplus and len(overlong := frame.filter(pl.any_horizontal(~_is_blank(pl.col(surplus))))):
            message = self._describe_long_record(self._width)
            raise RowBatch(self, overlong).create_error(np.arange(len(overlong)), None, message)
        self._validate_field_counts(frame)
        if frame.select(_is_blank(pl.col("0")).any()).item():
            frame = frame.filter(~pl.all_horizontal(_is_blank(text)))
        return RowBatch(self, frame.select(ROW, *self._get_retained_columns()))

    def _validate_field_counts(self, frame: pl.DataFrame) -> None:
        """Raise for the long records of `frame`, or else for its short ones. A blank record can have any length."""
        indices, field_counts, _ = self._field_scan
        if not len(indices) or not len(frame):
            return
        start, end = np.searchsorted(indices, [frame[ROW][0], frame[ROW][-1] + 1])
        counts = pl.DataFrame({ROW: indices[start:end], _FIELD_COUNT: field_counts[start:end]})
        ragged = frame.join(counts.cast({ROW: frame[ROW].dtype}), ROW, maintain_order="left")
        is_blank = ragged.select(pl.all_horizontal(_is_blank(pl.exclude(ROW, _FIELD_COUNT)))).to_series()
        is_long = ragged[_FIELD_COUNT] > self._field_count
        if len(rows := (is_long & ~is_blank).arg_true()):
            raise RowBatch(self, ragged).create_error(rows, None, self._describe_long_record(self._field_count))
        if len(rows := (~is_blank).arg_true()):
            actual_count = ragged[_FIELD_COUNT][rows[0]]
            cause = f"has fewer cells than the header: {actual_count}, where {self._field_count} are expected"
            remedy = f"Write every cell, empty ones too, with {self._separator!r} between, or remove the line"
            raise RowBatch(self, ragged).create_error(rows, None, f"{cause}. {remedy}")

    def _describe_long_record(self, expected_count: int) -> str:
        reference = "the header's" if expected_count == self._width else "the other records'"
        return (
            f"has more cells than {reference} {expected_count}. Put quotes around a cell that contains the separator, "
            "such as a number with a thousands separator or a decimal comma, or remove the extra separator"
        )

    @override
    def _create_read_error(self) -> InputError:
        with suppress(OSError, EOFError, zlib.error):
            for line, text in self._iterate_records():
                if "\N{REPLACEMENT CHARACTER}" in text:
                    return InputError(f"{self._locate_line(line)}: {_NOT_UTF8}")
                if text.count('"') % 2:
                    return InputError(f'{self._locate_line(line)}: a quote is not closed. Close it, or write it as ""')
        return InputError(f"{self.label}: is damaged, or is not delimited text. Export it again")


def open_encoded_text(path: Path, encoding: str, required: Spellings, optional: Spellings) -> Source:
    """Open delimited text that has another `encoding` than UTF-8, by transcoding it in memory."""
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding=encoding, newline="") as file:
            return TextSource(str(path), file.read().encode(), required, optional)
    except UnicodeError, OSError, EOFError, zlib.error:
        raise InputError(f"{path}: cannot be read as {encoding} text. Correct the encoding in the config") from None


def _score_headers_by_width(splits: Sequence[tuple[int, str, Sequence[str]]]) -> list[int]:
    """Mark the `splits` that can be the header if no name is required: those with the modal separator and width."""
    shapes = [
        (separator, max((position for position, cell in enumerate(cells, 1) if cell.strip()), default=0))
        for _, separator, cells in splits
    ]
    counts = Counter(shape for shape in shapes if shape[1] > 1) or Counter(shape for shape in shapes if shape[1])
    modal_separator, modal_width = max(counts, key=counts.__getitem__, default=("", 0))
    min_nonblank = modal_width if modal_width < 3 else modal_width - 1
    return [
        separator == modal_separator and width >= modal_width and _count_nonblank(cells) >= min_nonblank
        for (separator, width), (_, _, cells) in zip(shapes, splits, strict=True)
    ]


def _is_blank(columns: pl.Expr) -> pl.Expr:
    return columns.str.strip_chars().fill_null("") == ""


def _count_nonblank(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
