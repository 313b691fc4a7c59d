"""Parses the cells of a column as codes of a public list, as labels or as numbers."""

import re
from collections.abc import Sequence
from functools import cache, cached_property
from typing import cast

import numpy as np
import polars as pl

from geography.arrays import Bools, Floats, Ints, compile_kernel, iterate_slices, renumber_labels
from pipeline.config.codes import ERROR_VALUE, TOTAL_CODE, normalize_codes, select_non_integers, strip_cells
from pipeline.errors import InputError
from pipeline.tabular.short_codes import MAX_CODE_BYTES, ShortCodeIndex
from pipeline.tabular.source import RowBatch

_HASHED_CODES = 200_000  # above this, building a hash table for each batch costs more than a binary search
_MIN_INDEXED_VALUES = 20_000  # fewer do not repay the call of compiled code
_SMALL_INTEGER_COUNT = 1000
_RANKED_ROWS = 1 << 16  # at a time, so that no temporary array is as long as the input
FRACTION_UNITS = 10**18
MAX_AMOUNT = 10**15
ROUNDED_CODE = r"^\d([.,]\d+)?[eE]\+\d+$"  # a long code that a spreadsheet converted to scientific notation
_DATE_PATTERN = r"\d{4}-\d\d-\d\d|\d\d?[-. ]+[A-Z][a-z]{2}$|[A-Z][a-z]{2}[- ]\d\d$|\d\d?[/.]\d\d?[/.]\d{2,4}$"
_MISSING_ID_PATTERN = r"(?i)^(n/?a|nan|-?inf|null|none|[-.?]|#[a-z/0]+[!?]?)$"
TOTAL_ROW_MESSAGE = "looks like a row of totals, which would be counted twice. Remove it"
_THOUSANDS_SEPARATORS = "'\u2019 \xa0\u202f"  # besides the point and the comma


class CodeList:
    """Looks up values in a list of distinct `codes`."""

    def __init__(self, codes: pl.Series) -> None:
        self.codes = codes

    def find_exact_indices(self, values: pl.Series) -> Ints:
        """Return the index in `codes` of each of `values`, or -1."""
        if len(values) >= _MIN_INDEXED_VALUES and values.dtype == pl.String and self._short_code_index:
            return self._short_code_index.find_indices(values)
        if len(self.codes) <= _HASHED_CODES:
            indices = values.cast(self._enum, strict=False).to_physical().cast(pl.Int32)
            return indices.fill_null(-1).to_numpy(writable=True)
        runs = values.rle().struct.unnest()
        sorted_codes, order = self._sorted_codes
        distinct, positions = runs["value"], np.zeros(len(runs), np.uint32)
        if len(runs):
            start = sorted_codes.search_sorted(distinct[:1]).item()
            _match_ascending(self._sorted_hashes, distinct.hash().to_numpy(), start, positions)
        if not (is_listed := sorted_codes.gather(positions).eq_missing(distinct).to_numpy()).all():
            positions = sorted_codes.search_sorted(distinct).clip(upper_bound=len(sorted_codes) - 1).to_numpy()
            is_listed = sorted_codes.gather(positions).eq_missing(distinct).to_numpy()
        return np.repeat(np.where(is_listed, order[positions], -1), runs["len"].to_numpy())

    def find_indices(self, values: pl.Series) -> Ints:
        """As `find_exact_indices`, but also match a code that a spreadsheet reformatted, if that is unambiguous."""
        values = values.cast(pl.String)
        indices = self.find_exact_indices(values)
        if len(unmatched := np.flatnonzero(indices < 0)):
            normalized_codes, code_indices = self._normalized_codes
            texts = values.gather(unmatched).fill_null("")
            distinct = texts.unique()
            distinct_indices = code_indices[normalized_codes.find_exact_indices(normalize_codes(distinct))]
            indices[unmatched] = texts.replace_strict(distinct, pl.Series(distinct_indices)).to_numpy()
        return indices

    def find_cells(self, batch: RowBatch, column: str) -> Ints:
        """As `find_indices`, for `column` of `batch`. An unlisted code matches through its value label, if any."""
        indices = self.find_indices(batch[column])
        if not (labels := batch.source.get_value_labels(column)):
            return indices
        codes = pl.Series(list(labels))
        by_code, by_label = self.find_indices(codes), self.find_indices(pl.Series(list(labels.values())))
        # A label conflicts if its code is listed too, or if it equals another listed code.
        is_taken = (by_code >= 0) | np.isin(by_label, by_code)
        if len(conflicts := np.flatnonzero((by_label >= 0) & (by_label != by_code) & is_taken)):
            name, code = batch.source.headings[column], codes[int(conflicts[0])]
            raise InputError(
                f"{batch.source.label}, column {name}: the code {code!r} has the label {labels[code]!r}, and the list "
                f"fits both codes and labels. Beside the file's path, write value_labels = {{ {name} = true }} to read "
                "the labels, or false to read the codes"
            )
        label_indices = np.append(by_label, -1)[CodeList(codes).find_exact_indices(batch[column])]
        return np.where(indices >= 0, indices, label_indices)

    def read_cells(
        self, batch: RowBatch, column: str, domain: str, remedy: str, values: pl.Series | None = None
    ) -> Ints:
        """Return the index in `codes` of each cell of `column`, or of `values` if they were derived from `batch`.

        An unlisted cell raises a `RowError` that says "is not `domain`" and gives `remedy`.
        """
        indices = self.find_cells(batch, column) if values is None else self.find_indices(values)
        values = batch[column] if values is None else values
        if len(unknown := np.flatnonzero(indices < 0)):
            texts = values.gather(unknown).cast(pl.String).fill_null("").str.strip_chars()
            error_types = ((texts == "").cast(pl.Int8) + 2 * texts.str.contains(ROUNDED_CODE).cast(pl.Int8)).to_numpy()
            message = describe_invalid_code(texts[0], f"is not {domain}. {remedy}")
            raise batch.create_error(unknown[error_types == error_types[0]], column, message)
        return indices.astype(np.int16) if len(self.codes) < 2**15 else indices

    @cached_property
    def _short_code_index(self) -> ShortCodeIndex | None:
        is_short = 0 < len(self.codes) <= _HASHED_CODES and (self.codes.str.len_bytes() <= MAX_CODE_BYTES).all()
        return ShortCodeIndex(self.codes) if is_short else None

    @cached_property
    def _enum(self) -> pl.Enum:
        return pl.Enum(self.codes)

    @cached_property
    def _sorted_codes(self) -> tuple[pl.Series, Ints]:
        if self.codes.is_sorted():
            return self.codes, np.arange(len(self.codes), dtype=np.int32)
        order = self.codes.arg_sort()
        return self.codes.gather(order), order.to_numpy().astype(np.int32)

    @cached_property
    def _sorted_hashes(self) -> Ints:
        return self._sorted_codes[0].hash().to_numpy()

    @cached_property
    def _normalized_codes(self) -> tuple[CodeList, Ints]:
        """The unambiguous normalized codes, and the index of each in `codes` followed by -1."""
        normalized = normalize_codes(self.codes)
        is_unique = normalized.is_unique()
        return CodeList(normalized.filter(is_unique)), np.append(np.flatnonzero(is_unique.to_numpy()), -1)


@compile_kernel
def _match_ascending(code_hashes: Ints, hashes: Ints, start: int, positions: Ints) -> None:
    """Set the `positions` of `hashes` in `code_hashes`, in one scan from `start`, until one is out of order."""
    row = 0
    for position in range(start, len(code_hashes)):
        if code_hashes[position] == hashes[row]:
            positions[row] = position
            row += 1
            if row == len(hashes):
                return


def describe_invalid_code(value: object, default_cause: str) -> str:
    """Return the error message for `value`: a recognised spreadsheet artefact, or else `default_cause`."""
    text = "" if value is None else str(value).strip()
    if not text:
        return "the cell is empty. Fill it in, or remove the row"
    if re.search(ROUNDED_CODE, text):
        return f"{text!r} is a code that a spreadsheet rounded. Export the file again with this column as text"
    if re.search(ERROR_VALUE, text):
        return f"{text!r} is the error value of a spreadsheet formula. Correct the formula, or enter the value"
    if re.search(TOTAL_CODE, text):
        return f"{text!r} {TOTAL_ROW_MESSAGE}"
    hint = ". If a spreadsheet made this date, export the column as text" if re.match(_DATE_PATTERN, text) else ""
    return f"{_truncate_cell(text)!r} {default_cause}{hint}"


def validate_no_error_values(batch: RowBatch, column: str, text: pl.Series) -> None:
    """Raise if `text`, the cells of `column`, has a spreadsheet's error value."""
    if select_non_integers(text).str.contains(ERROR_VALUE).any():
        invalid_indices = text.str.contains(ERROR_VALUE).arg_true()
        raise batch.create_error(invalid_indices, column, describe_invalid_code(text[invalid_indices[0]], ""))


def _validate_no_user_missing(batch: RowBatch, column: str, skipped: Bools | None = None) -> None:
    """Raise if a cell of `column`, outside the `skipped` rows, has a value that its file declares as missing."""
    is_missing = batch.source.find_user_missing_cells(batch, column)
    if is_missing.any() and len(indices := np.flatnonzero(is_missing.to_numpy() & (skipped is None or ~skipped))):
        remedy = "Correct it, or list it as a code: in missing for an amount, or in values after the bins"
        value = batch[column][int(indices[0])]
        raise batch.create_error(indices, column, f"{value!r} is a user-missing value. {remedy}")


def read_labels(batch: RowBatch, column: str) -> pl.Series:
    """Return the cells of `column` for use in comparisons only, such as ids. An empty or corrupted cell is an error."""
    labels, invalid_pattern = batch[column], f"^$|{ROUNDED_CODE}|{ERROR_VALUE}"
    if not labels.dtype.is_integer():
        labels = labels.cast(pl.String).str.strip_chars(' \t\xa0"')
        if select_non_integers(labels).str.contains(invalid_pattern).any():
            labels = labels.set(labels.str.contains(invalid_pattern).fill_null(False), None)
    if labels.has_nulls():
        invalid = labels.is_null().arg_true()
        raise batch.create_error(invalid, column, describe_invalid_code(batch[column].cast(pl.String)[invalid[0]], ""))
    return labels


def read_household_ids(batch: RowBatch, column: str) -> pl.Series:
    """Return the normalized household ids in `column`.

    Two spellings of an id would split a household, and a placeholder such as "NA" would merge unrelated persons.
    """
    _validate_no_user_missing(batch, column)
    if batch[column].dtype.is_integer() or not len(select_non_integers(batch[column].cast(pl.String))):
        return read_labels(batch, column)
    cells = strip_cells(batch[column])
    if len(missing := cells.str.contains(_MISSING_ID_PATTERN).arg_true()):
        detail = " but the error value of a formula" if re.search(ERROR_VALUE, cells[missing[0]]) else ""
        raise batch.create_error(missing, column, f"{cells[missing[0]]!r} is not an id{detail}. Give the household one")
    return read_labels(batch, column).str.normalize("NFKC").str.replace(r"^([0-9]+)[.,]0+$", "${1}")


def rank_labels(labels: pl.Series) -> Ints:
    """Return the dense rank of each of `labels`, from 0. Integers rank numerically, even if they are stored as text."""
    numbers = labels.cast(pl.Int64, strict=False)
    if numbers.has_nulls() or (labels.dtype == pl.String and not numbers.cast(pl.String).equals(labels)):
        return labels.cast(pl.String).rank("dense").to_numpy().astype(np.int32) - 1
    lowest, highest = (cast(int, value or 0) for value in (numbers.min(), numbers.max()))
    if lowest < 0 or highest > 2 * len(numbers) + _RANKED_ROWS:
        return renumber_labels(numbers.to_numpy()).astype(np.int32)
    slices, is_used = list(iterate_slices(len(numbers), _RANKED_ROWS)), np.zeros(highest + 1, bool)
    for rows in slices:
        is_used[numbers[rows].to_numpy()] = True
    ranks, result = np.cumsum(is_used, dtype=np.int32), np.empty(len(numbers), np.int32)
    for rows in slices:
        result[rows] = ranks.take(numbers[rows].to_numpy()) - 1
    return result


def read_integers(batch: RowBatch, column: str, max_value: int) -> Ints:
    """Return the cells of `column` as integers from 0 to `max_value`. Any other cell is an error."""
    _validate_no_user_missing(batch, column)
    cells = batch[column]
    numbers = (cells if cells.dtype.is_integer() else cells.cast(pl.String)).cast(pl.Int64, strict=False)
    if numbers.has_nulls() or not numbers.is_between(0, max_value).all():
        return read_decimals(batch, column, max_value, is_integer=True)[0]
    return numbers.to_numpy()


def read_decimals(batch: RowBatch, column: str, max_value: int, is_integer: bool = False) -> tuple[Ints, Ints]:
    """Parse the cells of `column` exactly, as numbers from 0 to `max_value`, without a fraction if `is_integer`.

    Return their integer parts, and their fractional parts in units of 1 / `FRACTION_UNITS`.
    """
    _validate_no_user_missing(batch, column)
    if not is_integer and (fractions := _parse_plain_fractions(batch[column])) is not None:
        return np.zeros_like(fractions), fractions
    expected, text = "a whole number" if is_integer else "a number", _normalize_number_text(batch, column, is_integer)
    units = pl.lit(text).cast(pl.Decimal(38, 18), strict=False).to_physical()
    integer, fraction = units // FRACTION_UNITS, units % FRACTION_UNITS
    is_valid = units.is_between(0, pl.lit(max_value, pl.Int128) * FRACTION_UNITS) & ((fraction == 0) | (not is_integer))
    parsed = pl.select(is_valid=is_valid.fill_null(False), integer=integer, fraction=fraction)
    if len(invalid := (~parsed["is_valid"]).arg_true()):
        shapes = text.gather(invalid).fill_null("").str.replace_all(r"\d+", "0").str.replace(r".*[^-0.,].*", "x")
        message = _describe_invalid_number(text[invalid[0]] or "", expected, max_value)
        raise batch.create_error(invalid.filter(shapes == shapes[0]), column, message)
    return parsed["integer"].cast(pl.Int64).to_numpy(), parsed["fraction"].cast(pl.Int64).to_numpy()


def _parse_plain_fractions(cells: pl.Series) -> Ints | None:
    """Return `cells` in units of 1 / `FRACTION_UNITS` if all are like "0.25". It avoids slow 128-bit division."""
    if cells.dtype != pl.String or cells.has_nulls() or not cells.str.contains(r"^0\.[0-9]{1,18}$").all():
        return None
    digits = cells.str.slice(2)
    scales = 10 ** np.arange(18, -1, -1)
    fractions: Ints = digits.cast(pl.Int64).to_numpy() * scales[digits.str.len_bytes().to_numpy()]
    return fractions


def read_numbers(batch: RowBatch, column: str, skipped: Bools | None = None) -> Floats:
    """Return the cells of `column` as finite floats of either sign, with NaN in the rows where `skipped` is true."""
    _validate_no_user_missing(batch, column, skipped)
    # A 32-bit 0.7 is below 0.7 once it is widened to 64 bits, so it is converted through its shortest text.
    is_exact = batch[column].dtype.is_numeric() and batch[column].dtype != pl.Float32
    text = batch[column] if is_exact else _normalize_number_text(batch, column, is_integer=False)
    numbers = text.cast(float, strict=False)
    values = numbers.to_numpy() if skipped is None else np.where(skipped, np.nan, numbers.to_numpy())
    if len(invalid := np.flatnonzero(~np.isfinite(values) & (True if skipped is None else ~skipped))):
        message = describe_invalid_code(text[int(invalid[0])], "is not a number. Correct it")
        raise batch.create_error(invalid, column, message)
    return values


def read_bins(edges: Sequence[float], values: Sequence[str], batch: RowBatch, column: str) -> Ints:
    """Return the index in `values` of each cell of `column`, by the bins whose lower bounds are `edges`.

    The `values` after the names of the bins are codes, such as one for "not known".
    """
    codes = CodeList(pl.Series(values[len(edges) :], dtype=pl.String))
    code_indices = codes.find_cells(batch, column) if len(codes.codes) else np.full(len(batch), -1, np.int32)
    if (integers := _look_up_small_integers(batch[column])) is None:
        bins: Ints = np.searchsorted(edges, read_numbers(batch, column, code_indices >= 0), "right") - 1
    else:
        _validate_no_user_missing(batch, column, code_indices >= 0)
        bins = np.searchsorted(edges, np.arange(_SMALL_INTEGER_COUNT), "right").astype(np.int32).take(integers) - 1
        bins[code_indices >= 0] = 0
    if len(invalid := np.flatnonzero(bins < 0)):
        message = f"is below {edges[0]:g}, where the first bin begins. Correct it, or add a bin"
        raise batch.create_error(invalid, column, message)
    indices = np.where(code_indices >= 0, len(edges) + code_indices, bins)
    return indices.astype(np.int16 if len(values) < 2**15 else np.int32)


@cache
def _list_small_integers() -> CodeList:
    return CodeList(pl.int_range(_SMALL_INTEGER_COUNT, eager=True).cast(pl.String))


def _look_up_small_integers(cells: pl.Series) -> Ints | None:
    """Return the values of `cells` if each is the text of an integer below 1,000. It is much faster than parsing."""
    if cells.dtype != pl.String:
        return None
    integers = _list_small_integers().find_exact_indices(cells)
    return integers if integers.min(initial=0) >= 0 else None


def _normalize_number_text(batch: RowBatch, column: str, is_integer: bool) -> pl.Series:
    """Return `column` with decimal points and no thousands separators. "1,000" is 1 or 1000, by locale."""
    cells = batch[column]
    if cells.dtype == pl.String and cells.str.contains(r"^0\.[0-9]+$").all():  # record keys: the same in any locale
        return cells
    text = cells.cast(pl.String).str.strip_chars(' \t\xa0"')
    if cells.dtype != pl.String or not text.str.contains(r"[.,' \xa0\u202f\u2019\u2212]").any():
        return text
    text = text.str.replace("\N{MINUS SIGN}", "-", literal=True)
    is_stored_number = batch.source.find_numeric_cells(batch, column)
    return text.zip_with(is_stored_number, _remove_locale(batch, column, text.set(is_stored_number, None), is_integer))


def _remove_locale(batch: RowBatch, column: str, text: pl.Series, is_integer: bool) -> pl.Series:
    def is_grouped(marks: str, ending: str = "") -> pl.Series:
        return text.str.contains(rf"^[-+]?[1-9][0-9]{{0,2}}([{marks}][0-9]{{3}})+{ending}$").fill_null(False)

    def is_fraction(mark: str) -> pl.Series:
        return text.str.contains(rf"^[-+]?[0-9]*[{mark}][0-9]+$") & ~is_grouped(mark)

    if mark := batch.source.decimal:
        other_mark = ".,".replace(mark, "")
        separators, ending = _THOUSANDS_SEPARATORS + other_mark, f"([{mark}][0-9]*)?"
        if is_grouped(other_mark).any() and len(invalid := is_fraction(other_mark).arg_true()):
            cause = f'{text[invalid[0]]!r} has the decimal mark {other_mark!r}, but the config has decimal = "{mark}"'
            raise batch.create_error(invalid, column, f"{cause}. Correct one of the two")
        text = text.zip_with(~is_grouped(separators, ending), text.str.replace_all(f"[{separators}]", ""))
        return text.str.replace(",", ".", literal=True)
    observed_marks = "".join(mark for mark in ".," if is_fraction(mark).any())
    default_mark = "." if batch.source.has_decimal_points else ""
    mark = "" if is_integer or len(observed_marks) > 1 else observed_marks or default_mark
    is_ambiguous = is_grouped(_THOUSANDS_SEPARATORS + ".,".replace(mark, ""))
    if len(invalid := (is_ambiguous | is_grouped(_THOUSANDS_SEPARATORS + ".,", "[.,][0-9]+")).arg_true()):
        remedy = 'Beside the file\'s path, write decimal = "." or decimal = ","'
        cause = f"{text[invalid[0]]!r} is a fraction or has a thousands separator"
        raise batch.create_error(invalid, column, f"{cause}. {remedy}")
    return text.str.replace(",", ".", literal=True)


def _describe_invalid_number(text: str, expected: str, max_value: int) -> str:
    if re.fullmatch(r"-\s*[0-9.,]+", text):
        return f"{text} is negative. It must be {expected} from 0 up; correct it"
    if re.fullmatch(r"[0-9]+", text):
        return f"{_truncate_cell(text)} is above the limit of {max_value:,}"
    return describe_invalid_code(text, f"is not {expected} up to {max_value:,}; correct it")


def _truncate_cell(text: str) -> str:
    """Return the start of `text`. An unsplit line is a confidential record, and must not be shown."""
    cell = re.split(r"[;|,\t\n]| (?=.* )", text)[0][:40]
    return cell if cell == text else cell + "..."
