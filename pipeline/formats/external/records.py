"""Reads published records: rows in the layout of `[data]`, a PPMF, or the blocks of a P.L. 94-171 download."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from pipeline.config.loader import Config
from pipeline.config.metrics import PublishedLayout
from pipeline.config.sections import DataSection, FileSection, HouseholdRules, InvariantsSection, OutputSection
from pipeline.errors import InputError, prefix_errors
from pipeline.formats.external import multiplicity
from pipeline.formats.external.release import UNLISTED_REMEDY, ExternalRecords
from pipeline.formats.legacy import read_legacy
from pipeline.model import PERSONS, Design
from pipeline.model.design import OCCUPANCY
from pipeline.model.records import HOUSEHOLD, Records
from pipeline.model.schema import Schema
from pipeline.readers.areas import AreaList
from pipeline.readers.records import RecordReader
from pipeline.tabular.files import open_source
from pipeline.tabular.source import InputSource, collect_row_errors, find_header_indices

_PPMF_COLUMN = "TABBLKST"
_FRAME_LABEL, _AREA_KEY = "the published frame", "/area"
_COUNT_HEADINGS = ("count", "freq", "frequency")
_UNLISTED_MESSAGE = "add the area to that public list"  # how `RecordReader` ends that error


def read_external_records(
    source: InputSource,
    config: Config,
    design: Design,
    areas: AreaList,
    skip_unlisted: bool,
    true_source: InputSource | None = None,
) -> ExternalRecords:
    """Read records or counted rows whose columns are named as in the `[data]` of `config`, or a PPMF.

    The header decides which attributes the rows have, and whether they have household ids. It also decides whether
    they have counts and weights, unless `report.published` does. `true_source` overrides the path of `[data]`.
    """
    data, layout = config.sections.data, config.sections.report.published or PublishedLayout()
    file = FileSection(**data.model_dump(include={"encoding", "decimal", "value_labels", "distinct_spellings"}))
    code = data.code or design.sections.geography.code or design.hierarchy.finest.name
    # A title above the header is recognised by the columns that are required.
    required = {_AREA_KEY: [code, _PPMF_COLUMN, "geocode"]}
    opened = open_source(source, _FRAME_LABEL, required, {}, file)
    header = list(opened.header.values())

    def find_column(*names: str | bool | None) -> str | None:
        return next((name for name in names if isinstance(name, str) and find_header_indices(header, [name])), None)

    def is_true_column(name: str) -> bool:
        true_data = open_source(config.get_input_source("data", true_source), "the data frame", {}, {}, data)
        return bool(find_header_indices(list(true_data.header.values()), [name]))

    is_ppmf, household = bool(find_column(_PPMF_COLUMN)), find_column(data.household)
    available = _select_available(design, header, has_households=bool(household))
    default_weight = data.weight if data.weight is False else find_column(data.weight, "weight")
    section = DataSection(
        **file.model_dump(exclude={"format"}),
        **available.sections.data.model_dump(include=set(HouseholdRules.model_fields)),
        format="ppmf" if is_ppmf else None,
        code=find_column(code, "geocode"),
        count=find_column(data.count, *_COUNT_HEADINGS) if layout.count is None else layout.count,
        weight=default_weight if layout.weight is None else layout.weight,
        household=household,
    )
    lacks_counts = section.count is None and not section.weight and not is_ppmf
    if data.weight and section.weight is None and not (section.count or is_ppmf):
        raise multiplicity.create_weight_error(opened.label, data.weight)
    if not is_ppmf and (unused := _list_unused_columns(design, section, header)):
        opened.keeps_all_columns = True  # a blank or repeated heading cannot be requested by name
        sample = next(opened.iterate_batches()).to_input_frame()[unused]
        multiplicity.validate_unused_columns(opened.label, sample, lacks_counts, is_true_column)
    records, notes = _read_records(source, section, available, areas, skip_unlisted)
    if lacks_counts and data.count:
        has_all_attributes = len(available.schema.attributes) == len(design.schema.attributes)
        multiplicity.validate_person_rows(opened.label, records, data.count, has_all_attributes)
    name = "a PPMF" if is_ppmf else "counted rows" if section.count else "records"
    return ExternalRecords(name, available, records, None, [*_describe_omissions(design, available), *notes])


def read_redistricting_records(path: Path, design: Design, areas: AreaList, skip_unlisted: bool) -> ExternalRecords:
    """Read the persons, and the housing units if `design` has any, from the P.L. 94-171 download at `path`."""
    data, notes = read_legacy(path), []
    codes = data.blocks["geoid"].str.head(areas.codes.codes.str.len_chars().to_numpy().max())
    is_listed = areas.codes.find_indices(codes) >= 0
    if not is_listed.any() or not (skip_unlisted or is_listed.all()):
        block = data.blocks["geoid"][int(is_listed.argmin())]
        remedy = UNLISTED_REMEDY if is_listed.any() else "Use the file of the same state and census"
        raise InputError(f"{path}: the block {block} is not in {areas.rows.source.label}. {remedy}")
    if not is_listed.all():
        notes.append(f"Blocks that the geography does not list, and that are skipped: {(~is_listed).sum():,}.")
    blocks, section = data.persons.areas, DataSection(code="geoid", count="count")
    persons = data.decode_rows(blocks, data.persons.cells)
    persons = persons.with_columns(geoid=codes.gather(blocks), count=data.persons.counts).filter(is_listed[blocks])
    with prefix_errors(str(path)):
        available, housing_units = _select_available(design, persons.columns, has_households=False), None
        records = RecordReader(section, available, areas, {}).read_records(persons, False)
    if design.housing:
        counts = {"occupied": data.occupied, "vacant": data.blocks["housing_units"].to_numpy() - data.occupied}
        frames = (
            pl.DataFrame({"geoid": codes, OCCUPANCY: key, "count": counts[key]}).filter(is_listed) for key in counts
        )
        housing_units = RecordReader(section, design.housing.design, areas, {}).read_records(pl.concat(frames), False)
    notes = [*_describe_omissions(design, available), *notes]
    return ExternalRecords("a P.L. 94-171 file", available, records, housing_units, notes)


def _list_unused_columns(design: Design, section: DataSection, header: list[str]) -> list[str]:
    """Return the headings that neither `section` nor the areas, attributes and amounts of `design` name."""
    sections = design.sections
    names = [
        *(section.code, section.count, section.weight, section.household, HOUSEHOLD, "geocode"),
        *(level.name for level in design.hierarchy.levels),
        *(item.column for item in sections.geography.second.values()),
        *(item.column for item in sections.amounts.values()),
        *(name for item in design.schema.attributes for name in (item.name, item.column)),
        *sections.amounts,
    ]
    used = {index for name in names if isinstance(name, str) for index in find_header_indices(header, [name])}
    return [heading for index, heading in enumerate(header) if index not in used]


def _read_records(
    source: InputSource, section: DataSection, design: Design, areas: AreaList, skip_unlisted: bool
) -> tuple[Records, list[str]]:
    """Return the records, and a note on any rows that are skipped."""
    reader = RecordReader(section, design, areas, {})
    try:
        with collect_row_errors() if skip_unlisted else nullcontext() as collector:
            records = reader.read_records(source, False)
    except InputError as error:
        raise InputError(f"{error}. {UNLISTED_REMEDY}" if _UNLISTED_MESSAGE in str(error) else str(error)) from None
    summaries = collector.pop_summaries() if collector else []
    if errors := [summary for summary in summaries if _UNLISTED_MESSAGE not in summary or not len(records)]:
        raise InputError("\n".join(errors))
    row_counts = (summary.partition(":")[0] for summary in summaries)
    return records, [f"Skipped, since the geography does not list their areas: {count}." for count in row_counts]


def _select_available(design: Design, header: list[str], has_households: bool) -> Design:
    """Return `design` with only what the columns in `header` determine. It has no invariant that rejects a row."""
    sections, schema = design.sections, design.schema

    def is_present(column: str) -> bool:
        return bool(find_header_indices(header, [column]))

    # A public-use file has an attribute's categories under its name, whichever column and bins they came from.
    renamed = {
        item.name: sections.attributes[item.name].model_copy(update={"column": None, "bins": []})
        for item in schema.attributes
        if is_present(item.name) and not is_present(item.column) and not sections.attributes[item.name].derive
    }
    sections = sections.model_copy(update={"attributes": sections.attributes | renamed})
    stored = [item for item in Schema(sections.attributes).attributes if not sections.attributes[item.name].derive]
    names = [item.name for item in stored if is_present(item.column) and not item.is_of_household]
    if has_households := has_households and all(is_present(item.column) for item in stored):
        names = list(sections.attributes)
    second = {name: item for name, item in sections.geography.second.items() if is_present(item.column or name)}
    hierarchy = design.hierarchy
    hierarchy = replace(hierarchy, second_geographies=tuple(hierarchy[name] for name in second))
    tables = {}
    for table in design.tables:
        levels = [level.name for level in table.levels if level in hierarchy.levels]
        has_attributes = all(schema.resolve_attribute(name).name in names for name in design.list_names(table))
        if levels and has_attributes and (has_households or table.universe == PERSONS):
            tables[table.name] = sections.tables[table.name].model_copy(update={"levels": levels})
    if not tables:
        absent = ", ".join(item.column for item in stored if not is_present(item.column)) or "household ids"
        raise InputError(f"no table of the config follows from the published columns, which lack {absent}. Rename them")
    update: dict[str, Any] = {
        "attributes": {name: sections.attributes[name] for name in names},
        "amounts": {name: item for name, item in sections.amounts.items() if is_present(item.column or name)},
        "geography": sections.geography.model_copy(update={"second": second}),
        "data": sections.data if has_households else HouseholdRules(),
        "tables": tables,
        "invariants": InvariantsSection(),
        "output": OutputSection(),
        "housing": None,
    }
    return Design(sections.model_copy(update=update), hierarchy, design.unit_counts)


def _describe_omissions(design: Design, available: Design) -> list[str]:
    labels = design.labels
    tables = [labels.get_table_title(name) for name in design.sections.tables if name not in available.sections.tables]
    columns = [item.column for item in design.schema.attributes if item.name not in available.schema]
    columns += [name for name in design.sections.geography.second if name not in available.sections.geography.second]
    notes = [f"The release has no {', '.join(columns)}."] if columns else []
    return notes + ([f"Tables that do not follow from it, and are not scored: {'; '.join(tables)}."] if tables else [])
