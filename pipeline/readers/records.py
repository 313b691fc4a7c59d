"""Reads the confidential records, and validates each against the public lists."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import compress
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from geography import Level
from geography.arrays import Bools, Floats, Ints, iterate_slices
from pipeline.config.codes import describe_spelling_variants, find_spelling_variants, strip_cells
from pipeline.config.sections import AmountSection, AttributeSection, DataSection
from pipeline.errors import InputError
from pipeline.model import Design
from pipeline.model.invariant import StructuralZero
from pipeline.model.records import AMOUNT, AREA, ATTRIBUTE, COUNT, HOUSEHOLD, WEIGHT, WEIGHT_UNITS, Column, Records
from pipeline.readers import households
from pipeline.readers.areas import AreaList, LocalCodes
from pipeline.readers.remote import parse_ranges
from pipeline.runtime.memory import trim_heap
from pipeline.runtime.workers import Workers, run_in_threads
from pipeline.tabular import parsing
from pipeline.tabular.files import open_source
from pipeline.tabular.parsing import CodeList
from pipeline.tabular.source import Frame, InputSource, RowBatch, Source, collect_or_raise, filter_valid_rows

MAX_RECORDED_PERSONS = 2_000_000_000
_MAX_TOTAL_WEIGHT = 10**12
_ZEROS_PER_PASS = 32

# The components of a block's code in the Census Bureau's microdata: the width and the headings of each.
_PPMF_COMPONENTS = {
    f"{AREA}/state": (2, ["TABBLKST"]),
    f"{AREA}/county": (3, ["TABBLKCOU"]),
    f"{AREA}/tract": (6, ["TABTRACTCE", "TABTRACT"]),
    f"{AREA}/block": (4, ["TABBLK"]),
}
_FLOAT_ERROR = 2e-7  # relative error of a 32-bit float, which a Parquet file can contain
_PERSON_LIMIT_MESSAGE = f"holds more than {MAX_RECORDED_PERSONS:,} people, which is the limit"
_COUNT_NAME = re.compile(r"count|_?freq_?|frequency", re.IGNORECASE)
WEIGHT_NAME = re.compile(
    r"((person|pers|household|hh|sample|sampling|survey|design|final|base|calibrated|[afiphw])[ _.-]?)?"
    r"(weights?|wgt|wght|wt)([ _.-]?(person|household|final))?|perwt|"
    r"gewicht|gewichtung|hochrechnungsfaktor|poids|pond[eé]ration|peso|ponderador",
    re.IGNORECASE,
)
_UNLISTED_REMEDY = "Correct it, or add the area to that public list"


class RecordReader:
    """Reads records with the columns that `design` needs, and the `extra` columns that steps request.

    The key of every geographic column begins with `AREA`, so that a step which moves a record can update them all.
    """

    def __init__(self, section: DataSection, design: Design, areas: AreaList, extra: Mapping[str, Column]) -> None:
        self._section, self._design, self._areas = section, design, areas
        self._columns = {}
        for level in design.hierarchy.second_geographies:
            second = design.sections.geography.second[level.name]
            read = partial(_read_areas, CodeList(level.codes), str(second.path))
            self._columns[AREA + level.name] = Column(second.column or level.name, read)
        for attribute in design.schema.attributes:
            if (settings := design.sections.attributes[attribute.name]).derive:
                continue
            read = partial(_read_categories, attribute.name, settings, CodeList(pl.Series(attribute.values)))
            read = partial(parsing.read_bins, attribute.bins, attribute.values) if attribute.bins else read
            self._columns[ATTRIBUTE + attribute.name] = Column(attribute.column, read)
        self._extra_columns = dict(extra)
        for name, amount in design.sections.amounts.items():
            self._extra_columns[AMOUNT + name] = Column(amount.column or name, partial(_read_amounts, name, amount))
        if section.weight:
            self._extra_columns[WEIGHT] = Column(section.weight, _read_weights)
        self._household_tables = [table for table in design.tables if table.universe == "households"]
        id_names = [column.name for column in extra.values() if column.is_per_row or column.is_distinct]
        ids = {name.casefold() for name in (section.household, *id_names) if name is not None}
        for name, column in (self._columns | self._extra_columns).items():
            if name.startswith((ATTRIBUTE, AMOUNT)) and column.name.casefold() in ids:
                cause = f"the column {column.name} is an id or a key"
                raise InputError(f"{cause}, so it cannot be an attribute or an amount")
        if HOUSEHOLD in design.sections.output.public_use and not section.household:
            raise InputError("output.public_use lists household. Name data.household")
        if self._household_tables and not section.household:
            raise InputError(f"tables.{self._household_tables[0].name} counts households. Name data.household")
        if design.needs_household_ids and not section.household:
            raise InputError("household attributes and rules need the column of household ids. Name data.household")

    def read_records(
        self, input_source: InputSource, keep_all_columns: bool, thread_count: int = 1, cluster: Workers | None = None
    ) -> Records:
        """Read and validate the records in `input_source`.

        `keep_all_columns` retains every column of the input. If only counts are needed, equal records are merged,
        and the workers of `cluster` parse Parquet files.
        """
        columns = self._columns | self._extra_columns
        if self._section.household and (keep_all_columns or self._design.needs_household_ids):
            columns[HOUSEHOLD] = Column(self._section.household, parsing.read_household_ids)
        if self._section.household_population:
            keys = [
                HOUSEHOLD,
                *(ATTRIBUTE + item.name for item in self._design.schema.attributes if item.is_of_household),
            ]
            columns |= {key: households.restrict_to_members(columns[key]) for key in keys if key in columns}
        can_merge = not keep_all_columns and len(columns) == len(self._columns)
        source = self._open_source(input_source, columns, keep_all_columns)
        spine = self._design.hierarchy.spine
        ancestors = {level: CodeList(level.codes) for level in spine if f"{AREA}={level.name}" in source.columns}
        is_plain = can_merge and not (ancestors or self._areas.local_codes or self._section.format == "ppmf")
        if cluster and source.files and is_plain:
            assert isinstance(input_source, str | PathLike)
            if parsed := self._read_on_cluster(Path(input_source).absolute(), cluster):
                return Records.from_sorted_chunks(parsed, thread_count)
        chunks, frames, person_count = [], [], 0
        labels: dict[str, list[pl.Series]] = {}
        batches = source.iterate_batches() if isinstance(input_source, Frame) else _iterate_file_batches(source)
        tasks = (partial(self._parse_batch, batch, columns, ancestors, can_merge) for batch in batches)
        for records, batch_labels in run_in_threads(thread_count, tasks):
            if (person_count := person_count + int(records.counts.sum())) > MAX_RECORDED_PERSONS:
                raise InputError(f"{source.label}: {_PERSON_LIMIT_MESSAGE}")
            for name, values in batch_labels.items():
                labels.setdefault(name, []).append(values)
            chunks.append(Records(records.arrays))
            if records.rows is not None:
                frames.append(records.rows.frame if keep_all_columns else records.rows.select_row_indices())
        if can_merge:
            return Records.from_sorted_chunks(chunks, thread_count)
        records, chunks = households.add_placeholders(self._design, Records.from_chunks(chunks)), []
        trim_heap()  # the large arrays that follow cannot reuse the memory of the chunks
        ranks = {name: parsing.rank_labels(pl.concat(values)) for name, values in labels.items()}
        is_member = records.mask_rows(self._design.households.members)
        if self._section.household_population:
            ranks[HOUSEHOLD] = households.number_non_members(records, is_member, ranks[HOUSEHOLD])
        records = Records({**records.arrays, **ranks}, columns, RowBatch(source, pl.concat(frames)))
        if HOUSEHOLD in labels and not self._section.distinct_spellings:
            _validate_household_spellings(records, pl.concat(labels[HOUSEHOLD]), is_member)
        return self._complete_records(records)

    def _read_on_cluster(self, path: Path, cluster: Workers) -> list[Records] | None:
        """Return merged chunks, or None if the input must be read locally, which also locates any invalid row."""
        readers: dict[str, Any] = {name: partial(_read_column, name, column) for name, column in self._columns.items()}
        readers[COUNT] = partial(_read_counts, bool(self._section.count))
        chunks, person_count = [], 0
        for parsed in parse_ranges(self._open_source(path, self._columns, False), readers, cluster):
            if parsed is None or (rows := self._areas.codes.find_indices(parsed[0])).min() < 0:
                return None
            leaves = self._areas.leaf_of_row[rows].astype(np.int32)
            records = parsed[1].with_arrays({AREA: leaves[parsed[1].get_leaves()]})
            chunks.append(records if (leaves[1:] > leaves[:-1]).all() else records.merge_duplicates())
            if (person_count := person_count + int(records.counts.sum())) > MAX_RECORDED_PERSONS:
                return None
            if _find_violated_zeros(records, self._design.zeros):
                return None
        return chunks

    def _open_source(self, input_source: InputSource, columns: Mapping[str, Column], keep_all_columns: bool) -> Source:
        section, geography = self._section, self._design.sections.geography
        *coarser, finest = geography.levels
        required = {name: [column.name] for name, column in columns.items()}
        optional = {} if geography.code else {f"{AREA}={name}": [name] for name in coarser}
        if geography.unique_within_parent:
            required |= optional
        if section.format == "ppmf":
            required |= {column: spellings for column, (_, spellings) in _PPMF_COMPONENTS.items()}
        else:
            required[AREA] = [section.code or geography.code or finest]
        if keep_all_columns:
            headings = [*geography.levels, *geography.off_spine, geography.code or finest, "TABBLKGRP", "TABBLKGRPCE"]
            optional |= {f"{AREA}*{name}": [name] for name in headings}
        if section.count:
            required[COUNT] = [section.count]
        source = open_source(input_source, "the data frame", required, optional, section)
        self._validate_undeclared_columns(source)
        source.keeps_all_columns = keep_all_columns
        return source

    def _parse_batch(
        self, batch: RowBatch, columns: Mapping[str, Column], ancestors: Mapping[Level, CodeList], can_merge: bool
    ) -> tuple[Records, dict[str, pl.Series]]:
        """Return the records with a nonzero count, and separately their labels, which are ranked across batches."""
        if self._section.household_population:
            batch = households.mark_members(self._design, columns, batch)
        readers: dict[str, Callable[[RowBatch], Any]] = {
            AREA: partial(self._find_leaves, ancestors=ancestors),
            **{name: partial(_read_column, name, column) for name, column in columns.items()},
            COUNT: partial(_read_counts, bool(self._section.count)),
        }
        batch, *results = filter_valid_rows(batch, lambda rows: rows, *readers.values())
        arrays: dict[str, Any] = dict(zip(readers, results, strict=True))
        labels = {name: arrays.pop(name) for name in readers if isinstance(arrays[name], pl.Series)}
        records = Records(arrays, columns, batch)
        if not records.counts.all():
            masks = dict.fromkeys(labels, records.counts > 0)
            if self._section.household_population:
                masks[HOUSEHOLD] = households.select_members(batch, records.counts > 0)
            labels = {name: values.filter(masks[name]) for name, values in labels.items()}
            records = records.take_rows(np.flatnonzero(records.counts))
        if records.counts.sum() > MAX_RECORDED_PERSONS:
            raise InputError(f"{batch.source.label}: {_PERSON_LIMIT_MESSAGE}")
        result = records.merge_duplicates() if can_merge else records
        if not self._design.households.derivations:
            self._validate_zeros(records, result)
        return result, labels

    def _validate_zeros(self, records: Records, merged: Records) -> None:
        """Report the `records` in a structural zero. `merged` has the same cells, and is faster to search."""
        for zero in _find_violated_zeros(merged, self._design.zeros):
            violations = np.flatnonzero(records.mask_rows(zero.query))
            message = f"breaks the structural zero: {zero.name}. Correct the record, or drop that invariant"
            collect_or_raise(records.create_error(violations, None, message))

    def _find_leaves(self, batch: RowBatch, ancestors: Mapping[Level, CodeList]) -> Ints:
        areas, label = self._areas, self._areas.rows.source.label
        if areas.local_codes:
            return self._find_local_leaves(batch, areas.local_codes)
        codes = _read_ppmf_codes(batch) if self._section.format == "ppmf" else None
        leaves = areas.leaf_of_row[_read_areas(areas.codes, label, batch, AREA, codes)]
        for level, code_list in ancestors.items():
            declared_ancestors = _read_areas(code_list, label, batch, column := f"{AREA}={level.name}")
            if len(mismatches := np.flatnonzero(declared_ancestors != level.map_leaves_to_areas()[leaves])):
                message = f"its {areas.hierarchy.finest.name} has another parent in {label}. Correct one of the files"
                raise batch.create_error(mismatches, column, message)
        return leaves.astype(np.int32)

    def _find_local_leaves(self, batch: RowBatch, local_codes: LocalCodes) -> Ints:
        label, spine = self._areas.rows.source.label, self._design.hierarchy.spine
        columns = [*(f"{AREA}={level.name}" for level in spine[1:-1]), AREA]
        rows = local_codes.find_rows(batch, columns)
        if len(unlisted := np.flatnonzero(rows < 0)):
            for code_list, column in zip(local_codes.code_lists, columns, strict=True):
                _read_areas(code_list, label, batch, column)
            message = f"{label} has no such {spine[-1].name} under these parents. {_UNLISTED_REMEDY}"
            raise batch.create_error(unlisted, AREA, message)
        return self._areas.leaf_of_row[rows].astype(np.int32)

    def _validate_undeclared_columns(self, source: Source) -> None:
        """Raise for an unused column that is named like a count or a weight, unless the config says it is none."""
        for internal_name, heading in source.header.items():
            if internal_name in source.columns.values():
                continue
            name = heading.strip()
            if self._section.count is None and _COUNT_NAME.fullmatch(name):
                cause = f"has a column {name!r}, so a row may represent several persons"
                remedy = f'In the config, write count = "{name}" if it does, or count = false if it is one'
                raise InputError(f"{source.label}: {cause}. {remedy}")
            if self._section.weight is None and WEIGHT_NAME.fullmatch(name):
                raise InputError(
                    f"{source.label}: has a column {name!r}, so the records may be a weighted sample. "
                    f'Under [data], write weight = "{name}" to apply it, or weight = false to count without weights'
                )

    def _complete_records(self, records: Records) -> Records:
        """Validate unique ids, the total weight and households, which need all records, and add derived attributes."""
        for name in (name for name, column in records.columns.items() if column.is_distinct):
            if len(repeats := (~pl.Series(records.arrays[name]).is_first_distinct()).arg_true()):
                message = "this id is in an earlier row too. Use a unique id per row"
                collect_or_raise(records.create_error(repeats, name, message))
        if WEIGHT in records.arrays and records.arrays[WEIGHT] / WEIGHT_UNITS @ records.counts > _MAX_TOTAL_WEIGHT:
            raise InputError(f"the weights add up to more than {_MAX_TOTAL_WEIGHT:,}, the limit. Scale them down")
        if HOUSEHOLD not in records.arrays:
            return records
        for name in (name for name in records.arrays if name.startswith(AREA)):
            remedy = "A household lives in one area. If ids restart in each area, make them unique"
            records.validate_constant_in_households(records.arrays[name], name, remedy)
        records = households.complete_households(self._design, records)
        if self._design.households.derivations:
            self._validate_zeros(records, records)
        for table in self._household_tables:
            if all(self._design.schema.has_household_name([name]) for name in self._design.list_names(table)):
                continue
            remedy = f"The table {table.name} counts households, so it can use only what all members share"
            records.validate_constant_in_households(records.get_cells(table.query), None, remedy)
        return records


def _find_violated_zeros(records: Records, zeros: Sequence[StructuralZero]) -> list[StructuralZero]:
    """Return those `zeros` that contain any of `records`. A category has a bit for each zero that includes it."""
    violated = list[StructuralZero]()
    for span in iterate_slices(len(zeros), _ZEROS_PER_PASS):
        bits, found = 1 << np.arange(len(zeros[span]), dtype=np.uint32), 0
        masks = [
            bits @ (np.array(rows) >= 0) for rows in zip(*(zero.query.groups for zero in zeros[span]), strict=True)
        ]
        filters = [pair for pair in zip(masks, records.categories, strict=True) if pair[0].min() < bits.sum()]
        for rows in records.list_slices():
            matches = np.full(len(records.counts[rows]), bits.sum(), np.uint32)
            for mask, categories in filters:
                matches &= mask.take(categories[rows])
            found |= np.bitwise_or.reduce(matches)
        violated += compress(zeros[span], found & bits)
    return violated


def _read_counts(has_column: bool, batch: RowBatch) -> Ints:
    if not has_column:
        return np.ones(len(batch), np.int32)
    return parsing.read_integers(batch, COUNT, MAX_RECORDED_PERSONS).astype(np.int32)


def _read_column(name: str, column: Column, batch: RowBatch) -> Ints | pl.Series:
    categories = households.find_parsed_categories(batch, name)
    return column.read(batch, name) if categories is None else categories


def _read_areas(code_list: CodeList, label: str, batch: RowBatch, column: str, codes: pl.Series | None = None) -> Ints:
    return code_list.read_cells(batch, column, f"an area listed in {label}", _UNLISTED_REMEDY, codes)


def _read_categories(name: str, section: AttributeSection, categories: CodeList, batch: RowBatch, column: str) -> Ints:
    indices = categories.find_cells(batch, column)
    if len(unknown := np.flatnonzero(indices < 0)):
        cells = strip_cells(batch[column].gather(unknown))
        if not cells[0]:
            remedy = f'Fill it in, or list "" in attributes.{name}.values to make that a category'
            raise batch.create_error(unknown[(cells == "").to_numpy()], column, f"the cell is empty. {remedy}")
        for grouping, groups in section.groupings.items():
            if cells[0] in groups:
                cause = f"{cells[0]!r} is a group of {grouping}. A record needs one of the leaf categories below it"
                raise batch.create_error(unknown[cells.is_in(list(groups)).to_numpy()], column, cause)
        label = f"the hierarchy of {name}" if f"{name}_1" in section.groupings else f"attributes.{name}.values"
        remedy = f"Correct it, or add it to {label}"
        if literal := next((code for code in section.values if ".." in code), None):
            remedy += f', where "{literal}" is one code. For a range, write {{ range = "{literal}" }}'
        return categories.read_cells(batch, column, f"a category of {name}", remedy)
    return indices.astype(np.int16 if len(categories.codes) < 2**15 else np.int32)


def _validate_household_spellings(records: Records, ids: pl.Series, is_member: Bools) -> None:
    """Reject two spellings of an id, which would split a household. `ids` has one for each record that `is_member`."""
    if ids.dtype != pl.String:
        return
    members, heads = np.flatnonzero(is_member), records.household_heads
    if variants := find_spelling_variants(ids.gather(members.searchsorted(heads[is_member[heads]]))):
        indices = members[(ids == variants[1]).to_numpy()]
        collect_or_raise(records.create_error(indices, HOUSEHOLD, describe_spelling_variants(*variants)))


def _read_amounts(name: str, section: AmountSection, batch: RowBatch, column: str) -> Floats:
    codes = list(dict.fromkeys([*section.zero, *section.missing]))
    indices = CodeList(pl.Series(codes)).find_cells(batch, column) if codes else np.full(1, -1)
    if "" in section.missing:
        indices[(indices < 0) & batch.source.find_user_missing_cells(batch, column).to_numpy()] = codes.index("")
    amounts = parsing.read_numbers(batch, column, indices >= 0 if codes else None)
    amounts = np.where((indices >= 0) & (indices < len(section.zero)), 0, amounts * section.times)
    rounded: Floats = amounts.round(section.decimals) + 0.0
    magnitudes = np.abs(amounts)
    has_excess_decimals = np.abs(rounded - amounts) > _FLOAT_ERROR * np.minimum(magnitudes, 10**3)
    if len(invalid := np.flatnonzero(has_excess_decimals | (magnitudes > parsing.MAX_AMOUNT))):
        message = (
            f"has more than {section.decimals} decimals, or is above {parsing.MAX_AMOUNT:.0e}. Under [amounts.{name}], "
            "write times = 100 or another factor to sum it in smaller units, or set decimals if it is not summed"
        )
        raise batch.create_error(invalid, column, message)
    return rounded


def _read_weights(batch: RowBatch, column: str) -> Ints:
    integer, fraction = parsing.read_decimals(batch, column, MAX_RECORDED_PERSONS)
    divisor = parsing.FRACTION_UNITS // WEIGHT_UNITS
    weights: Ints = integer * WEIGHT_UNITS + (fraction + divisor // 2) // divisor
    return weights


def _read_ppmf_codes(batch: RowBatch) -> pl.Series:
    code = pl.repeat("", len(batch), eager=True)
    for column, (width, _) in _PPMF_COMPONENTS.items():
        digits = batch[column].cast(pl.String).str.strip_chars().str.strip_suffix(".0")
        if len(invalid := (~digits.str.contains(rf"^[0-9]{{1,{width}}}$")).fill_null(True).arg_true()):
            cause = f"is not a code of up to {width} digits. Correct it"
            raise batch.create_error(invalid, column, parsing.describe_invalid_code(digits[invalid[0]], cause))
        code += digits.str.zfill(width)
    return code


def _iterate_file_batches(source: Source) -> Iterator[RowBatch]:
    """Yield the batches of `source`. An empty file indicates a failed export, and releasing it would spend budget."""
    row_count = 0
    for batch in source.iterate_batches():
        row_count += len(batch)
        yield batch
    if not row_count:
        raise InputError(f"{source.label}: has no records. Export it again")
