"""The contents of an external release, and the policy for its areas that the geography does not list."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from geography import Histogram, Level
from pipeline.config.sections import TableSection
from pipeline.model import Design
from pipeline.model.records import Records

UNLISTED_REMEDY = "If the file covers more than the geography, add --skip-unlisted"

type TableCounts = Mapping[Level, Histogram]


@dataclass(frozen=True, eq=False)
class ExternalTables:
    """Tables as published. `counts` has each one that the release has, by name, and `notes` says what it lacks."""

    design: Design  # with only those tables, levels and margins
    counts: Mapping[str, TableCounts]
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class ExternalRecords:
    """Published records, with the `design` of the attributes that they have. `notes` says what they lack."""

    layout: str
    design: Design
    persons: Records
    housing_units: Records | None
    notes: list[str]


def restrict_tables(design: Design, tables: Mapping[str, TableSection]) -> Design:
    """Return `design` with only `tables`. An average is dropped unless its numerator is there at the same levels."""
    complete = {}
    for name, section in tables.items():
        numerator = tables.get(section.mean_of or "")
        has_numerator = numerator and (numerator.levels, numerator.margins) == (section.levels, section.margins)
        complete[name] = section if has_numerator else section.model_copy(update={"mean_of": None})
    return Design(design.sections.model_copy(update={"tables": complete}), design.hierarchy, design.unit_counts)
