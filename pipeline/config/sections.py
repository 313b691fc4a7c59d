"""The sections of a config file. Each field is a config key."""

import codecs
from collections.abc import Mapping
from fractions import Fraction
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, StrictBool, ValidationInfo, field_validator, model_validator

from geography import ROOT
from pipeline.config.base import (
    Code,
    Codes,
    FiniteFloat,
    NonNegativeFraction,
    NonNegativeInt,
    PositiveFraction,
    Section,
    Title,
    WhereClause,
    expand_shorthand,
    omit_if_default,
)
from pipeline.config.metrics import MetricSettings
from pipeline.config.ranges import expand_code_ranges, expand_value_ranges
from pipeline.errors import prefix_errors, suggest_name

MAX_DEPTH = 32


class FileSection(Section):
    """The path and format of an input file."""

    path: Path | None = None
    format: Literal["csv", "parquet", "ppmf"] | None = None
    encoding: str = "utf-8"
    sheet: str | None = None
    decimal: Literal[".", ","] | None = None
    value_labels: dict[str, StrictBool] = omit_if_default({})  # by column of a Stata or SPSS file: read labels
    distinct_spellings: StrictBool = omit_if_default(False)  # case, zeros and Unicode form distinguish codes

    @field_validator("encoding")
    @classmethod
    def _normalize_encoding(cls, name: str) -> str:
        try:
            "".encode(name)
        except LookupError:
            raise ValueError(f'{name!r} is not an encoding. Try "cp1252", "latin-1" or "utf-16"') from None
        return codecs.lookup(name).name


class ListSection(Section):
    """A list that is published. One that was drafted from the records is rejected until `checked` is true."""

    checked: StrictBool = Field(default=True, exclude=True)

    @field_validator("checked")
    @classmethod
    def _validate_checked(cls, checked: bool) -> bool:
        if not checked:
            raise ValueError(
                "this list was taken from the confidential file, and would disclose its values. Replace it with the "
                "public list, or check that it is the same, and then write checked = true"
            )
        return checked


class RowsSection(FileSection):
    """A confidential file whose rows have an area `code` and, optionally, a `count` of units."""

    count: str | Literal[False] | None = None
    code: str | None = None

    @field_validator("count", "weight", mode="before", check_fields=False)
    @classmethod
    def _validate_column_name(cls, value: object, info: ValidationInfo) -> object:
        if value is not False and not isinstance(value, str | None):
            raise ValueError(f'must name the column, as in {info.field_name} = "{info.field_name}", or be false')
        return value


class HouseholdRules(Section):
    """The public keys of `[data]`: filters that select the members of households, and one householder in each."""

    household_population: WhereClause = omit_if_default({})  # other persons, as in group quarters, are in no household
    householder: WhereClause = omit_if_default({})


class DataSection(RowsSection, HouseholdRules):
    """`[data]`: the confidential file of persons, and the total budget of its dataset."""

    household: str | None = None
    weight: str | Literal[False] | None = None
    dataset: str | None = None
    total_rho: PositiveFraction | None = None
    accept_further_release: StrictBool = False
    synthetic_households: StrictBool = False


class HousingSection(RowsSection):
    """`[housing]`: the confidential file of housing units, and its occupancy codes."""

    units: str
    residents: WhereClause = Field(default_factory=dict)
    table: str = "h1"
    column: str = "occupancy"
    occupied: Code = "occupied"
    vacant: Code = "vacant"
    not_homes: list[Code] = Field(default_factory=list)

    @model_validator(mode="after")
    def _validate_codes(self) -> Self:
        if len(codes := [self.occupied, self.vacant, *self.not_homes]) > len(set(codes)):
            raise ValueError("occupied, vacant and not_homes must be different codes")
        return self

    @model_validator(mode="before")
    @classmethod
    def _apply_ppmf_defaults(cls, value: object) -> object:
        if isinstance(value, Mapping) and value.get("format") == "ppmf":
            return {"column": "HH_STATUS", "occupied": "1", "vacant": "2", "not_homes": ["0"], **value}
        return value


class SecondGeography(FileSection):
    """`[geography.second.NAME]`: the public list of a geography that is independent of the spine."""

    column: str | None = None


class GeographySection(FileSection, ListSection):
    """`[geography]`: the public list of areas, with its spine and off-spine levels."""

    code: str | None = None
    levels: dict[str, NonNegativeInt | None]  # prefix widths, or None where each level has its own column
    length: NonNegativeInt | None = None  # of a full code
    unique_within_parent: StrictBool = omit_if_default(False)
    lead_string: Annotated[str, Field(min_length=1)] | None = omit_if_default()  # of a .hrc file
    off_spine: list[str] = Field(default_factory=list)
    no_area: dict[str, Codes] = Field(default_factory=dict)
    size_hint: str | None = None
    optimise_for: list[str] = Field(default_factory=list)
    second: dict[str, SecondGeography] = Field(default_factory=dict)
    root_name: Title | None = omit_if_default()
    names: dict[str, str] = omit_if_default({})  # by level: the column with the names of its areas, which is published
    titles: dict[str, Title] = omit_if_default({})  # by level

    @field_validator("levels", mode="before")
    @classmethod
    def _expand_level_columns(cls, value: object) -> object:
        if not isinstance(value, list):
            return {value: None} if isinstance(value, str) else value
        if len(set(map(str, value))) < len(value):
            raise ValueError("a level is listed twice")
        return dict.fromkeys(map(str, value))

    @model_validator(mode="after")
    def _validate_levels(self) -> Self:
        widths = [width for width in self.levels.values() if width is not None]
        if not 1 <= len(self.levels) <= MAX_DEPTH:
            raise ValueError(f"levels must name between 1 and {MAX_DEPTH} levels")
        if widths and (len(widths) < len(self.levels) or sorted({0, *widths})[1:] != widths):
            raise ValueError("the prefix widths in levels must be above 0 and increase from the coarsest to the finest")
        if bool(widths) != bool(self.code):
            raise ValueError("give either code and levels = { name = width, ... }, or levels = [columns] and no code")
        if self.length is not None and (not widths or self.length < widths[-1]):
            raise ValueError("length is that of a full code, so it needs code and is at least the last level's width")
        if self.unique_within_parent and widths:
            raise ValueError("unique_within_parent needs levels = [columns]; a prefix code already contains its parent")
        if unknown := set(self.no_area) - set(self.off_spine):
            raise ValueError(f"no_area names {min(unknown)!r}, which is not in off_spine")
        levels = [*self.levels, *self.off_spine, *self.second]
        if ROOT in self.names:
            raise ValueError('names: the root has no column. Write root_name = "..."')
        for key, valid_names in {"names": levels, "titles": [ROOT, *levels]}.items():
            if unknown := set(getattr(self, key)) - set(valid_names):
                raise ValueError(
                    f"{key}: there is no level {min(unknown)!r}. {suggest_name(min(unknown), valid_names)}"
                )
        return self


def _expand_group_list(groups: object) -> object:
    """Expand a grouping that is a list of codes and ranges: each entry is one group, and its own label."""
    if not isinstance(groups, list):
        return groups
    if any(type(entry) not in (str, int) for entry in groups):
        raise ValueError('each entry must be one code or range. Label a group of several: { label = ["1", "5..9"] }')
    if len(members_by_label := {str(entry): entry for entry in groups}) < len(groups):
        raise ValueError("an entry is listed twice")
    return members_by_label


_Grouping = Annotated[dict[str, Codes], BeforeValidator(_expand_group_list), Field(min_length=1)]


class MembersSection(Section):
    """`[[attributes.NAME.members]]`: how many members match `where`, by category or by group of the grouping `by`."""

    where: WhereClause = Field(default_factory=dict)
    by: str | None = None
    counts: Annotated[dict[str, Code], Field(min_length=1)]  # such as 1, "2..4" or "1+"; 0 where it is not listed


class AttributeSection(ListSection):
    """`[attributes.NAME]`: the public categories of an attribute, and their groupings, with ranges expanded."""

    values: Annotated[list[Code], BeforeValidator(expand_value_ranges)] = Field(default_factory=list)
    column: str | None = None
    groupings: dict[str, _Grouping] = Field(default_factory=dict)
    title: Title | None = omit_if_default()
    labels: dict[str, str] = omit_if_default({})
    grouping_titles: dict[str, Title] = omit_if_default({})
    grouping_labels: dict[str, dict[str, str]] = omit_if_default({})  # by grouping; they take precedence over `labels`
    other: Code | None = omit_if_default()  # the category for values that a record step suppresses
    bins: list[FiniteFloat] = omit_if_default([])  # the lower edge of each bin of a numeric column
    hierarchy: Path | None = omit_if_default()  # the loader expands it to values and groupings
    lead_string: Annotated[str, Field(min_length=1)] | None = omit_if_default()  # of the hierarchy
    distinct_spellings: StrictBool = omit_if_default(False)
    unit: Literal["persons", "households"] | None = omit_if_default()
    derive: Literal["household_size", "householder", "any_member"] | None = omit_if_default()
    source: str | None = omit_if_default()  # of derive = "householder"; the loader copies its categories
    where: WhereClause = omit_if_default({})  # of derive = "any_member"
    members: list[MembersSection] = omit_if_default([])

    _is_other_added: bool = False

    @property
    def is_of_household(self) -> bool:
        """Whether it describes a household, so that all members share it."""
        return self.unit == "households" or self.derive is not None

    @property
    def declared_values(self) -> list[str]:
        """`values` without the `other` category, if that was added only for suppressed values."""
        return self.values[:-1] if self._is_other_added else self.values

    @model_validator(mode="after")
    def _validate_and_complete_values(self) -> Self:
        if sorted(set(self.bins)) != self.bins:
            raise ValueError("bins are the lower edges of the bands, so they must increase")
        self._validate_derivation()
        if self.derive == "any_member" and not self.values:
            self.values.extend(["no", "yes"])
        if bool(self.values or self.bins) == bool(self.hierarchy) and not self.source:
            raise ValueError("give values, bins or both; or else a hierarchy")
        if self.lead_string and not self.hierarchy:
            raise ValueError("lead_string marks depth in a .hrc file, so it needs hierarchy")
        if 0 < len(self.values) < len(self.bins):
            raise ValueError(f"there are {len(self.bins)} bins, and values must name each")
        self.values.extend(() if self.values else _name_bins(self.bins))
        if self.values:  # with a hierarchy, the loader validates the section again once it has the values
            self._expand_group_ranges()
        if self.other and self.values and self.other not in self.values:
            for groups in self.groupings.values():  # a grouping that covers all values must still do so
                if {code for members in groups.values() for code in members} == set(self.values):
                    groups.setdefault(self.other, []).append(self.other)
            self.values.append(self.other)
            self._is_other_added = True
        return self

    def _validate_derivation(self) -> None:
        if bool(self.source) != (self.derive == "householder"):
            raise ValueError('derive = "householder" and source, an attribute or grouping of persons, need each other')
        if bool(self.where) != (self.derive == "any_member"):
            raise ValueError('derive = "any_member" and where, a filter on persons, need each other')
        if not self.derive:
            return
        if self.unit == "persons":
            raise ValueError('derive makes an attribute of households. Drop unit = "persons"')
        for key in ("column", "hierarchy", "other", *(() if self.derive == "household_size" else ("bins",))):
            if getattr(self, key):
                raise ValueError(f'derive = "{self.derive}" takes no {key}. Drop it')
        if self.derive == "any_member" and len(self.values) not in (0, 2):
            raise ValueError(
                'values must name two categories: no member matches, and one does. Omit it for "no", "yes"'
            )
        if self.derive == "household_size":
            if self.bins[:1] != [1] or not all(edge.is_integer() and edge < 2**31 for edge in self.bins):
                raise ValueError(
                    'derive = "household_size" needs integer bins that start at 1, such as bins = [1, 2, 3]'
                )
            if len(self.values) > len(self.bins):
                raise ValueError(f"there are {len(self.bins)} bins and {len(self.values)} values. Name each bin once")

    def _expand_group_ranges(self) -> None:
        declared_codes = [*self.values, self.other] if self.other and self.other not in self.values else self.values
        for name, groups in self.groupings.items():
            for label, members in groups.items():
                with prefix_errors(f"groupings.{name}.{label}"):
                    groups[label] = expand_code_ranges(members, declared_codes)


def _name_bins(edges: list[float]) -> list[str]:
    """Return a name for each bin. It has "to" and no dash, which a spreadsheet would parse as a date."""
    is_integer, names = all(edge.is_integer() for edge in edges), []
    for lower, upper in pairwise(edges):
        if not is_integer:
            names.append(f"{lower:.15g} to under {upper:.15g}")
        else:
            names.append(f"{lower:.15g} to {upper - 1:.15g}" if upper > lower + 1 else f"{lower:.15g}")
    return [*names, *(f"{edge:.15g}+" for edge in edges[-1:])]


class AmountSection(Section):
    """`[amounts.NAME]`: a numeric column, with its precision and its codes for missing and zero."""

    column: str | None = None
    missing: list[Code] = omit_if_default([])
    zero: list[Code] = omit_if_default([])
    decimals: Annotated[NonNegativeInt, Field(le=6)] = 0
    times: Annotated[NonNegativeInt, Field(ge=1, le=10**6)] = omit_if_default(1)  # a factor that is applied on reading


class TableSection(Section):
    """`[tables.NAME]`: a query, and the levels at which it is published."""

    query: str
    title: Title | None = omit_if_default()
    levels: Codes | None = None
    margins: StrictBool = False
    subtotals: StrictBool | Codes = omit_if_default(False)  # groupings, or true for all; implies `margins`
    where: WhereClause = Field(default_factory=dict)
    unit: Literal["persons", "households"] = "persons"
    zeros: StrictBool = False
    max_members: Annotated[NonNegativeInt, Field(ge=1, le=1000)] | None = omit_if_default()  # of a truncated join
    mean_of: str | None = omit_if_default()  # a table of persons, which this table of households divides


class LinkedReleaseSection(Section):
    """The linked release of an invariant. A config gives `path`; the other fields come from that release."""

    path: Path | None = Field(default=None, exclude=True)
    manifest_sha256: str = ""
    noise_sha256: str = ""  # its identifier in the ledger
    rho: NonNegativeFraction = Fraction(0)
    unprotected: list[str] = Field(default_factory=list)


class ExactSection(Section):
    """`[[invariants.exact]]`: a query that is published without noise at `level`."""

    level: str
    query: str
    where: WhereClause = Field(default_factory=dict)
    release: Annotated[LinkedReleaseSection | None, expand_shorthand("path")] = omit_if_default()


class ZeroSection(Section):
    """`[[invariants.zero]]`: a structural zero."""

    where: Annotated[WhereClause, Field(min_length=1)]


class BoundSection(Section):
    """`[[invariants.bound]]`: the minimum and maximum number of persons for each unit in the column `units`."""

    where: WhereClause = Field(default_factory=dict)
    units: str
    per_unit: tuple[NonNegativeInt, NonNegativeInt]

    @model_validator(mode="after")
    def _validate_order(self) -> Self:
        if self.per_unit[0] > self.per_unit[1]:
            raise ValueError("per_unit is [minimum, maximum], but the first number is larger")
        return self


class InvariantsSection(Section):
    """`[invariants]`: the constraints that the published counts satisfy."""

    exact: list[ExactSection] = Field(default_factory=list)
    zero: list[ZeroSection] = Field(default_factory=list)
    bound: list[BoundSection] = Field(default_factory=list)


class OutputSection(Section):
    """`[output]`: the files to write in addition to the Parquet tables."""

    csv: StrictBool = False
    microdata: StrictBool = False
    public_use: list[str] = omit_if_default([])
    unprotected_columns: list[str] = omit_if_default([])
    populated: list[str] = omit_if_default([])  # levels whose areas are flagged as inhabited or not


_Table = Annotated[TableSection, expand_shorthand("query")]


class PublicSections(Section):
    """The sections that describe what is published. The manifest contains a copy."""

    geography: GeographySection
    attributes: dict[str, AttributeSection] = Field(default_factory=dict)
    amounts: dict[str, AmountSection] = Field(default_factory=dict)
    tables: Annotated[dict[str, _Table], Field(min_length=1)]
    invariants: InvariantsSection = Field(default_factory=InvariantsSection)
    output: OutputSection = Field(default_factory=OutputSection)
    housing: HousingSection | None = None
    data: HouseholdRules = Field(default_factory=HouseholdRules)


class Sections(PublicSections):
    """All sections of a config."""

    version: Literal[1] = 1
    data: DataSection = Field(default_factory=DataSection)
    protect: list[dict[str, Any]] = Field(default_factory=list, min_length=1)  # absent only in a config for `score`
    report: MetricSettings = Field(default_factory=MetricSettings)
