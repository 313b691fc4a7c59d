"""Perturbation tables in the formats of tau-Argus, the R package ptable and the ONS package."""

from dataclasses import replace
from decimal import Decimal
from pathlib import Path

import numpy as np
import polars as pl

from geography.arrays import Bools, Ints, compute_offsets
from pipeline.config.codes import normalize_codes
from pipeline.errors import InputError
from pipeline.methods.cellkey.ptable import PerturbationTable
from pipeline.runtime.paths import StrPath
from pipeline.tabular.files import open_source
from pipeline.tabular.parsing import FRACTION_UNITS, read_decimals, read_integers
from pipeline.tabular.source import RowBatch, find_header_indices

FORMATS = ("argus", "ptable", "ons")

_ONS_ROWS, _ONS_REPEAT_FROM = 750, 501
_ONS_COLUMNS = ("pcv", "ckey", "pvalue")
_MAX_VALUE = 1_000_000
# The names of the R package ptable, of the tables that come with tau-Argus, of Destatis and of the ONS.
_COLUMN_NAMES = {
    "i": ["i", "pcv"],
    "j": ["j"],
    "p": ["p", "p_ij", "pij"],
    "v": ["v", "diff"],
    "p_int_lb": ["p_int_lb", "p_ij_lb", "pij_lb", "kum_p_u"],
    "key": ["p_int_ub", "p_ij_ub", "pij_ub", "kum_p_o", "ckey"],
    "type": ["type"],
    "pvalue": ["pvalue"],
}
_ARGUS_COLUMNS = ("i", "j", "p", "v", "key")


def read_ptable(path: StrPath, *, repeat_from: int | None = None) -> PerturbationTable:
    """Read and validate the perturbation table at `path`, in the tau-Argus, ptable or ONS format.

    Its column names determine the format. Counts past the last row cycle through the rows from `repeat_from`: by
    default 501 in the ONS format, and otherwise the last row.
    """
    optional = _find_column_names(path := Path(path))
    required = {name: optional.pop(name) for name in ("i", "key")}
    rows = open_source(path, "", required, optional).read_all()
    is_ons = rows.source.headings["key"].casefold() == "ckey"
    if (value_column := "pvalue" if is_ons else "j") not in rows or not len(rows):
        raise InputError(f"{path}: has no rows with a column {value_column!r}, so it is not a perturbation table")
    table = _parse_ons(rows) if is_ons else _parse_intervals(rows)
    if is_ons and repeat_from is None and table.last_row != _ONS_ROWS:
        cause = f"ends at pcv {table.last_row}, where the ONS rule needs {_ONS_ROWS}"
        remedy = "If it is complete, set repeat_from to the first row of the cycle for larger counts"
        raise InputError(f"{path}: {cause}. {remedy}")
    repeat_from = (_ONS_REPEAT_FROM if is_ons else table.last_row) if repeat_from is None else repeat_from
    if not 1 <= repeat_from <= table.last_row:
        raise InputError(f"{path}: large counts would use row {repeat_from}, but it has rows 1 to {table.last_row}")
    if not table.noise[np.diff(table.bounds, prepend=0) != 0].any():
        raise InputError(f"{path}: changes no count, so it would publish the true tables. Use another table")
    return replace(table, repeat_from=repeat_from)


def format_ptable(table: PerturbationTable, format: str, key_count: int = 256) -> str:
    """Return `table` as the text of a file in `format`, one of `FORMATS`.

    The ONS format discretises fractional keys into `key_count` integer keys.
    """
    if format == "ons":
        key_count = key_count if table.has_fraction_keys else table.modulus
        row_count = _ONS_ROWS if table.repeat_from == table.last_row else table.last_row
        counts, cell_keys = np.repeat(np.arange(1, row_count + 1), key_count), np.tile(np.arange(key_count), row_count)
        width = table.modulus // key_count
        noise = table.perturb_counts(counts, cell_keys * width + width // 2) - counts
        return pl.DataFrame(dict(zip(_ONS_COLUMNS, (counts, cell_keys, noise), strict=True))).write_csv()
    if table.repeat_from != table.last_row:
        raise InputError(f"the {format} format cannot make large counts cycle through several rows. Write it as ons")
    frame, upper = table.to_frame(), table.bounds.tolist()
    lower = np.where(frame["p_int_lb"] > 0, np.roll(table.bounds, 1), 0).tolist()
    exact = {"p": np.subtract(upper, lower).tolist(), "p_int_lb": lower, "p_int_ub": upper}
    for name, values in exact.items():
        frame = frame.with_columns(pl.Series(name, [_format_decimal(value, table.modulus) for value in values]))
    if format == "argus":
        return frame.drop("p_int_lb").write_csv(separator=";")
    return frame.with_columns(type=pl.lit("all")).write_csv()


def _find_column_names(path: Path) -> dict[str, list[str]]:
    """Return the accepted names of each column. Five unknown names are read by position, as tau-Argus does."""
    header = list(open_source(path, "", {}, {}).header.values())
    present = {name for name, aliases in _COLUMN_NAMES.items() if find_header_indices(header, aliases)}
    has_standard_names = {"i", "key"} <= present and ("j" in present or "pvalue" in present)
    if has_standard_names or len(header) != len(_ARGUS_COLUMNS) or header[0].strip().isdigit():
        return dict(_COLUMN_NAMES)
    return {name: [heading] for name, heading in zip(_ARGUS_COLUMNS, header, strict=True)}


def _format_decimal(numerator: int, denominator: int) -> str:
    integer_part, _, decimals = f"{Decimal(numerator) / denominator:.18f}".partition(".")
    return f"{integer_part}.{decimals.rstrip('0'):0<8}"


def _parse_intervals(rows: RowBatch) -> PerturbationTable:
    perturbed, fraction = read_decimals(rows, "j", _MAX_VALUE)
    _check_rows(rows, fraction == 0, "j", "is a fraction, so this is a table for magnitudes. Use one for counts")
    if "type" in rows:
        is_all = (normalize_codes(rows["type"].cast(pl.String)) == "all").fill_null(False).to_numpy()
        _check_rows(rows, is_all, "type", 'must be "all" in a table for counts')
    counts, bounds = read_integers(rows, "i", _MAX_VALUE), _read_fractions(rows, "key")
    increments = np.diff(counts, prepend=-1)
    _check_rows(rows, (increments == 0) | (increments == 1), "i", "the rows must run 0, 1, 2, ... Add the missing rows")
    lower, is_last = np.where(increments, 0, np.roll(bounds, 1)), np.roll(increments, -1) == 1
    _check_rows(rows, bounds >= lower, "key", "is below the previous bound. Bounds must ascend in a row")
    _check_rows(rows, ~is_last | (bounds == FRACTION_UNITS), "key", "a row's last bound must be 1, to cover all keys")
    _check_rows(rows, (counts > 0) | (perturbed == 0), "j", "must be 0 where i is 0: an empty cell has no key")
    for column, expected in (("p", bounds - lower), ("p_int_lb", lower)):
        if column in rows:
            is_close = np.abs(_read_fractions(rows, column) - expected) <= FRACTION_UNITS // 10**6
            _check_rows(rows, is_close, column, "does not fit the upper bounds. Export the table again")
    if "v" in rows:
        is_difference = _read_signed_integers(rows, "v") == perturbed - counts
        _check_rows(rows, is_difference, "v", "must be j - i. Export the table again")
    return PerturbationTable(compute_offsets(np.bincount(counts)), bounds, perturbed - counts, FRACTION_UNITS, 0)


def _parse_ons(rows: RowBatch) -> PerturbationTable:
    counts, keys = (read_integers(rows, column, _MAX_VALUE) for column in ("i", "key"))
    noise, modulus = _read_signed_integers(rows, "pvalue"), int(keys.max()) + 1
    _check_rows(rows, counts + noise >= 0, "pvalue", "would make the count negative. Correct it")
    _check_rows(rows, (counts > 0) | (noise == 0), "pvalue", "must be 0 where pcv is 0: an empty cell has no key")
    pairs = counts * modulus + keys
    _check_rows(rows, pl.Series(pairs).is_first_distinct().to_numpy(), "key", "this pair is listed twice. Keep one")
    order = np.argsort(pairs)[(counts == 0).sum() :]
    if len(order) < counts.max() * modulus:
        count, key = divmod(modulus + int((pairs[order] == modulus + np.arange(len(order))).sum()), modulus)
        raise InputError(f"{rows.source.label}: has no row for pcv {count} and ckey {key}. Every pair needs one")
    starts = np.append(0, 1 + modulus * np.arange(counts.max() + 1))
    return PerturbationTable(starts, np.append(modulus, keys[order] + 1), np.append(0, noise[order]), modulus, 0)


def _read_fractions(rows: RowBatch, column: str) -> Ints:
    integer_part, fraction = read_decimals(rows, column, 1)
    units: Ints = integer_part * FRACTION_UNITS + fraction
    return units


def _read_signed_integers(rows: RowBatch, column: str) -> Ints:
    values = rows[column].cast(pl.String).str.strip_chars().cast(pl.Float64, strict=False).fill_null(0.5).to_numpy()
    _check_rows(rows, (np.abs(values) <= _MAX_VALUE) & (values == np.rint(values)), column, "is not an integer")
    return values.astype(np.int64)


def _check_rows(rows: RowBatch, is_valid: Bools, column: str, message: str) -> None:
    if not np.all(is_valid):
        raise rows.create_error(int(np.argmin(is_valid)), column, message)
