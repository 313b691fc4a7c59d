"""Reads the public list of areas."""

from collections.abc import Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path

import numpy as np
import polars as pl

from geography import GeographyError, Level, build_hierarchy, create_second_geography
from geography.arrays import Ints
from invariants import UNBOUNDED
from pipeline.config.codes import (
    TOTAL_CODE,
    TOTAL_PHRASE,
    describe_spelling_variants,
    find_spelling_variants,
    select_non_integers,
    strip_cells,
)
from pipeline.config.hrc import read_hrc
from pipeline.config.sections import GeographySection, SecondGeography
from pipeline.errors import InputError
from pipeline.tabular import parsing
from pipeline.tabular.files import open_source
from pipeline.tabular.parsing import CodeList
from pipeline.tabular.source import InputSource, RowBatch, filter_valid_rows

MAX_AREAS = 50_000_000
_LOCAL_CODES_REMEDY = "If codes restart in each parent, write unique_within_parent = true under [geography]"
_CODE_LENGTH_REMEDY = (
    "Correct the widths in levels. Or, if the codes lost leading zeros or go finer than the last level, "
    "write length = N under [geography], with the length of a full code"
)
_SEPARATOR = "_"  # a spreadsheet would read 1-01, 1/01 or 1:01 as a date or a time


def _join_codes(columns: Mapping[str, pl.Series]) -> dict[str, pl.Series]:
    """Return the geocodes of `columns`, which are coarsest first: each code with those of its ancestors in front."""
    names = list(columns)
    geocodes = (pl.concat_str(names[:depth], separator=_SEPARATOR).alias(name) for depth, name in enumerate(names, 1))
    return pl.DataFrame(columns).select(geocodes).to_dict()


class LocalCodes:
    """Looks up a row of the list of areas by one code for each level.

    It serves codes that are unique only within their parent, such as districts numbered from 01 in each region.
    """

    def __init__(self, columns: Mapping[str, pl.Series]) -> None:
        """Index `columns`, which are those of the list of areas, coarsest first."""
        self.code_lists = [CodeList(codes.unique()) for codes in columns.values()]
        self._sorted_keys = []
        parents: Ints = np.zeros(1, np.int64)
        for code_list, codes in zip(self.code_lists, columns.values(), strict=True):
            keys = parents * len(code_list.codes) + code_list.find_exact_indices(codes)
            sorted_keys, self._row_of_leaf, parents = np.unique(keys, return_index=True, return_inverse=True)
            self._sorted_keys.append(sorted_keys)

    def find_rows(self, batch: RowBatch, columns: Sequence[str]) -> Ints:
        """Return the row of the list for each row of `batch`, or -1. `columns` hold its codes, coarsest first."""
        areas, is_listed = np.zeros(len(batch), np.int64), np.ones(len(batch), bool)
        for code_list, sorted_keys, column in zip(self.code_lists, self._sorted_keys, columns, strict=True):
            indices = code_list.find_cells(batch, column)
            keys = areas * len(code_list.codes) + indices
            areas = np.searchsorted(sorted_keys, keys).clip(max=len(sorted_keys) - 1)
            is_listed &= (indices >= 0) & (sorted_keys[areas] == keys)
        return np.where(is_listed, self._row_of_leaf[areas], -1)


class AreaList:
    """The public list of areas, and its hierarchy.

    Attributes:
        hierarchy: The spine and off-spine levels.
        units: For each column of public unit counts, its total in each leaf.
        codes: The code of each row. Rows can be finer than the finest level.
        leaf_of_row: The leaf index of each row.
        rows: The location of each row, for error messages.
        names: The result of `read_area_names` for each level whose areas have names.
        local_codes: The lookup for codes that are unique only within their parent, if they are.
    """

    def __init__(self, section: GeographySection, unit_columns: list[str], rows: RowBatch) -> None:
        spine = list(section.levels)
        _validate_row_count(rows)
        if section.code:
            widths = {name: width or 0 for name, width in section.levels.items()}
            codes = read_fixed_width_codes(rows, section.code, list(widths.values()), section.length)
            columns = {name: codes.str.slice(0, width) for name, width in widths.items()}
        else:
            columns = {name: read_codes(rows, name) for name in spine}
            for name in spine:
                _validate_no_totals(rows, name, columns[name], is_finest=name == spine[-1])
            codes = columns[spine[-1]]
        no_area = section.no_area
        off_spine = {name: read_off_spine_codes(rows, name, no_area.get(name, [])) for name in section.off_spine}
        for name, values in off_spine.items():
            _validate_no_totals(rows, name, values, is_finest=False)
        if not section.distinct_spellings:
            for name, values in columns.items():
                _validate_spellings(rows, section.code or name, values)
            for name, values in off_spine.items():
                _validate_spellings(rows, name, values)
        self.local_codes: LocalCodes | None = None
        if section.unique_within_parent:
            self.local_codes, columns = LocalCodes(columns), _join_codes(columns)
            codes = columns[spine[-1]]
        _validate_unique_codes(rows, section.code or spine[-1], codes, columns)
        columns |= off_spine
        try:
            self.hierarchy, self.leaf_of_row = build_hierarchy(pl.DataFrame(columns), spine, section.off_spine)
        except GeographyError as error:
            first, second = error.rows
            remedy = f". {_LOCAL_CODES_REMEDY}" if error.column in spine else ""
            message = f"{error} (see {rows.get_location(first)} too){remedy}"
            raise rows.create_error(second, error.column, message) from None
        self.names = {
            name: read_area_names(rows, column, name, columns[name])
            for name, column in section.names.items()
            if name in columns
        }
        self.units = {name: np.zeros(len(self.hierarchy.finest), np.int64) for name in unit_columns}
        for name, leaf_counts in self.units.items():
            np.add.at(leaf_counts, self.leaf_of_row, parsing.read_integers(rows, name, UNBOUNDED))
        self.codes, self.rows = CodeList(codes), RowBatch(rows.source, rows.select_row_indices())

    def create_error(self, leaves: Ints, message: str) -> InputError:
        """Return an error for the rows of `leaves`, which are ascending. `message` describes the first leaf."""
        rows = np.flatnonzero(np.isin(self.leaf_of_row, leaves))
        return self.rows.create_error(rows[np.argsort(self.leaf_of_row[rows], kind="stable")], None, message)


def read_areas(source: InputSource, section: GeographySection, unit_columns: list[str]) -> AreaList:
    """Read and validate the list of areas in `source`, with the public unit counts in `unit_columns`."""
    label = "the geography frame"
    column_names = [*([section.code] if section.code else section.levels), *section.off_spine, *unit_columns]
    column_names += [column for level, column in section.names.items() if level not in section.second]
    if isinstance(source, str | PathLike) and Path(source).suffix.lower() == ".hrc":
        lead_string, is_local = section.lead_string, section.unique_within_parent
        branches = read_hrc(Path(source), section.encoding, lead_string=lead_string, unique_within_parent=is_local)
        if section.code or len(branches[0]) != len(column_names):
            raise InputError(f"{source}: has {len(branches[0])} levels. Name each, as in levels = [...], and no column")
        label, source = str(source), pl.DataFrame(branches, column_names, orient="row")
    rows = open_source(source, label, {name: [name] for name in column_names}, {}, section).read_all(MAX_AREAS)
    return filter_valid_rows(rows, partial(AreaList, section, unit_columns))[0]


def read_second_geography(
    path: Path, name: str, section: SecondGeography, name_column: str | None = None
) -> tuple[Level, pl.DataFrame | None]:
    """Read the areas of the second geography `name`, which is independent of the spine, and any names."""
    required = ({name_column: [name_column]} if name_column else {}) | {name: [section.column or name]}
    rows = open_source(path, name, required, {}, section).read_all(MAX_AREAS)
    _validate_row_count(rows)
    _validate_no_totals(rows, name, codes := read_codes(rows, name), is_finest=True)
    _validate_unique_codes(rows, name, codes, {})
    if not section.distinct_spellings:
        _validate_spellings(rows, name, codes)
    names = read_area_names(rows, name_column, name, codes) if name_column else None
    return create_second_geography(name, codes), names


def read_area_names(rows: RowBatch, column: str, level: str, codes: pl.Series) -> pl.DataFrame:
    """Return `level`, `geocode` and `name` for each area, sorted by code. `codes` has the area of each row, or null.

    The name is that of any of the area's rows, and null if all their cells in `column` are empty.
    """
    text = strip_cells(rows[column]).str.replace_all(r"[\s\p{Cc}]+", " ")
    frame = pl.DataFrame({"geocode": codes, "name": text.set((text == "") | codes.is_null(), None)})
    frame = frame.with_columns(first=pl.col("name").first(ignore_nulls=True).over("geocode"))
    if len(conflicts := (frame["name"] != frame["first"]).arg_true()):
        code, name, first = frame.row(conflicts[0])
        message = f"{level} {code!r} has the name {name!r}, but {first!r} in an earlier row. Give it one name"
        raise rows.create_error(conflicts, column, message)
    areas = frame.drop_nulls("geocode").unique("geocode").sort("geocode")
    return areas.select(level=pl.lit(level), geocode="geocode", name="first")


def _validate_row_count(rows: RowBatch) -> None:
    if not 0 < len(rows) <= MAX_AREAS:
        raise InputError(f"{rows.source.label}: must list from 1 to {MAX_AREAS:,} areas")


def _validate_unique_codes(rows: RowBatch, column: str, codes: pl.Series, levels: dict[str, pl.Series]) -> None:
    if not (codes[1:] > codes[:-1]).all() and len(repeats := (~codes.is_first_distinct()).arg_true()):
        code = codes[repeats[0]]
        is_same = codes == code
        message = f"duplicate area {code!r}, first listed on {rows.get_location(is_same.arg_true()[0])}. List it once"
        if any(level.filter(is_same).n_unique() > 1 for level in levels.values()):
            message += f". It has two parents. {_LOCAL_CODES_REMEDY}"
        raise rows.create_error(repeats, column, message)


def _validate_spellings(rows: RowBatch, column: str, codes: pl.Series) -> None:
    """Raise if two of `codes`, one for each of `rows`, are spellings of the same code."""
    if variants := find_spelling_variants(codes):
        raise rows.create_error((codes == variants[1]).arg_true(), column, describe_spelling_variants(*variants))


def _validate_no_totals(rows: RowBatch, column: str, codes: pl.Series, *, is_finest: bool) -> None:
    """Raise for a row of totals. A level's only area can be "Total", and a parent of several can be "North total"."""
    candidates = select_non_integers(codes).unique()
    totals = candidates.filter(candidates.str.contains(TOTAL_CODE) | candidates.str.contains(TOTAL_PHRASE))
    if not len(totals) or codes.n_unique() == 1:
        return
    is_total = codes.is_in(totals.implode()) & (codes.str.contains(TOTAL_CODE) | codes.is_unique() | is_finest)
    if len(indices := is_total.arg_true()):
        raise rows.create_error(indices, column, f"{codes[indices[0]]!r} {parsing.TOTAL_ROW_MESSAGE}")


def _read_text(rows: RowBatch, column: str) -> pl.Series:
    text = strip_cells(rows[column])
    if len(rounded := text.str.contains(parsing.ROUNDED_CODE).arg_true()):
        raise rows.create_error(rounded, column, parsing.describe_invalid_code(text[rounded[0]], ""))
    # If every code ends in ".0", the column holds integers that were converted to floats.
    return text.str.strip_suffix(".0") if text.str.contains(r"^(\d+\.0)?$").all() else text


def read_codes(rows: RowBatch, column: str) -> pl.Series:
    """Return the cells of `column` as text. An empty cell or a spreadsheet's error value is an error."""
    codes = _read_text(rows, column)
    parsing.validate_no_error_values(rows, column, codes)
    if len(empty := (codes == "").arg_true()):
        raise rows.create_error(empty, column, parsing.describe_invalid_code("", ""))
    return codes


def read_fixed_width_codes(rows: RowBatch, column: str, widths: list[int], declared_length: int | None) -> pl.Series:
    """Return the codes in `column`, all of `declared_length` or else of the last of the prefix `widths`.

    Dropped leading zeros are restored if `declared_length` or another code confirms the length.
    """
    codes = read_codes(rows, column)
    _validate_no_totals(rows, column, codes, is_finest=True)
    lengths, full_length = codes.str.len_chars(), declared_length or widths[-1]
    if (is_full := lengths == full_length).all():
        return codes
    is_unpadded = codes.str.contains(r"^[1-9]\d*$") & (lengths > full_length - widths[0]) & (lengths < full_length)
    for width in widths[:-1]:  # a row for an entire county is not a block whose zeros were dropped
        is_unpadded &= ~codes.is_in(codes.filter(is_full).str.head(width).unique().implode())
    is_length_known = bool(declared_length or is_full.any())
    if len(invalid := (~is_full & ~(is_unpadded & is_length_known)).arg_true()):
        remedy = "Correct it" if is_length_known else _CODE_LENGTH_REMEDY
        cause = f"has {lengths[invalid[0]]} characters, but codes here have {full_length}. {remedy}"
        raise rows.create_error(invalid, column, parsing.describe_invalid_code(codes[invalid[0]], cause))
    return codes.str.zfill(full_length)


def read_off_spine_codes(rows: RowBatch, column: str, no_area: list[str]) -> pl.Series:
    """Return the codes in `column`, with null for those in `no_area`."""
    codes = _read_text(rows, column)
    distinct = codes.unique()
    no_area_codes = distinct.filter(CodeList(pl.Series(no_area, dtype=pl.String).unique()).find_indices(distinct) >= 0)
    is_outside = codes.is_in(no_area_codes.implode())
    if len(empty := ((codes == "") & ~is_outside).arg_true()):
        remedy = f'If that means "in no area", write no_area = {{ {column} = "" }} under [geography]'
        raise rows.create_error(empty, column, f"the cell is empty. {remedy}")
    codes = codes.set(is_outside, None)
    parsing.validate_no_error_values(rows, column, codes)
    return codes
