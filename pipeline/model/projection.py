"""Splits a design and its records into one part with the attributes of persons, and one with those of households."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.config.sections import HouseholdRules, InvariantsSection, OutputSection, TableSection, ZeroSection
from pipeline.errors import InputError
from pipeline.model.design import Design
from pipeline.model.records import AREA, ATTRIBUTE, COUNT, Records
from pipeline.model.universe import HOUSEHOLDS, PERSONS


def create_person_design(design: Design) -> Design:
    """Return `design` without household attributes, and without the tables and structural zeros that need them.

    Its `schema.detailed` has the cells of `design.schema.detailed`, in the same order. It may have no table.
    A join is replaced by its margin of persons.
    """
    if not design.needs_household_ids:
        return design
    sections = design.sections
    tables = [table for table in design.tables if table.universe == PERSONS and not table.is_join]
    update = {
        "tables": {table.name: sections.tables[table.name] for table in tables} | _list_join_margins(design, PERSONS),
        "invariants": sections.invariants.model_copy(update={"zero": _select_zeros(design, of_households=False)}),
    }
    return _create_design(design, update, of_households=False)


def create_household_design(design: Design) -> Design:
    """Return the design of the records of `extract_household_records`: household attributes, tables and zeros.

    Its `schema.detailed` has the cells of `design.households.detailed`, in the same order. Its tables count its own
    records, so take sensitivities from the universe of households in `design`, never from the result.

    Raises:
        InputError: If a table of households uses an attribute of persons.
    """
    tables = {}
    for table in (table for table in design.tables if table.universe == HOUSEHOLDS):
        section = design.sections.tables[table.name]
        for name in design.list_names(table):
            if not (attribute := design.schema.resolve_attribute(name)).is_of_household:
                raise InputError(
                    f"the table {table.name} counts households by {name}, which is an attribute of persons. "
                    f'Under [attributes.{attribute.name}], write unit = "households" if all members share it'
                )
        tables[table.name] = section.model_copy(update={"unit": PERSONS, "mean_of": None})
    tables |= _list_join_margins(design, HOUSEHOLDS)
    invariants = InvariantsSection(zero=_select_zeros(design, of_households=True))
    output = OutputSection(csv=design.sections.output.csv)
    update = {"tables": tables, "invariants": invariants, "amounts": {}, "housing": None, "output": output}
    return _create_design(design, update, of_households=True)


def extract_person_records(design: Design, records: Records) -> Records:
    """Return the person `records` of `design` with the attributes of `create_person_design` only."""
    return records.drop_arrays([ATTRIBUTE + item.name for item in design.schema.attributes if item.is_of_household])


def extract_household_records(design: Design, records: Records) -> Records:
    """Return one record for each household of the person `records`, for `create_household_design`."""
    heads = records.household_heads
    heads = heads[records.mask_rows(design.households.members)[heads]]
    names = [name for name in records.arrays if name.startswith(AREA)]
    names += [ATTRIBUTE + attribute.name for attribute in design.schema.attributes if attribute.is_of_household]
    return Records({name: records.arrays[name][heads] for name in names} | {COUNT: np.ones(len(heads), np.int32)})


def _list_join_margins(design: Design, universe: str) -> dict[str, TableSection]:
    """Return the margin in `universe` of each join, unless a table has it. Joins are fitted to these margins.

    A margin of households includes their size, which bounds their members.
    """
    schema, of_households, margins = design.schema, universe == HOUSEHOLDS, {}
    for join in (table for table in design.tables if table.is_join):
        section = design.sections.tables[join.name]
        own = [name for name in design.list_names(join) if schema.has_household_name([name]) == of_households]
        names = [axis.name for axis in join.query.axes if axis.name in own]
        where = {name: codes for name, codes in section.where.items() if name in own}
        if not of_households:
            where = design.sections.data.household_population | where
        elif sizes := design.households.size_names[:1]:
            names = [*(name for name in names if schema.resolve_attribute(name).name != sizes[0]), *sizes]
        text = " * ".join(names) or "total"
        query = schema.parse_query(text, where, members_only=of_households)
        if not any(
            table.universe == universe
            and not table.is_join
            and table.query.is_refinement_of(query)
            and set(table.levels) >= set(join.levels)
            for table in design.tables
        ):
            margins[f"{join.name} ({universe})"] = TableSection(query=text, where=where, levels=section.levels)
    return margins


def _select_zeros(design: Design, *, of_households: bool) -> list[ZeroSection]:
    zeros = design.sections.invariants.zero
    return [zero for zero in zeros if design.schema.has_household_name(zero.where) == of_households]


def _create_design(design: Design, update: Mapping[str, Any], *, of_households: bool) -> Design:
    plain: dict[str, Any] = {"unit": None, "derive": None, "source": None, "where": {}, "members": []}
    attributes = {
        name: section.model_copy(update=plain)
        for name, section in design.sections.attributes.items()
        if section.is_of_household == of_households
    }
    sections = design.sections.model_copy(update={**update, "attributes": attributes, "data": HouseholdRules()})
    return Design(sections, design.hierarchy, design.unit_counts)
