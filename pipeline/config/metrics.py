"""The settings of the metrics: `[report]` in a config, or the top level of a study."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from pipeline.config.base import (
    Codes,
    FiniteFloat,
    NonNegativeInt,
    PositiveFraction,
    Section,
    Title,
    WhereClause,
    expand_shorthand,
    omit_if_default,
)
from pipeline.config.boundaries import BoundarySection

MEDIAN_AGE = "Median age"
_SizeClassEdges = Annotated[list[NonNegativeInt], Field(min_length=1, max_length=32)]


class UseCaseScope(Section):
    """The levels and the subpopulation to which a use case applies."""

    levels: Codes | None = None
    where: WhereClause = Field(default_factory=dict)


class Fund(UseCaseScope):
    """A use case in which `amount` is allocated to areas in proportion to their counts."""

    amount: PositiveFraction
    minimum: NonNegativeInt = 0  # an area with a smaller count is allocated nothing


class Threshold(UseCaseScope):
    """A use case in which an area qualifies if its count reaches `count`."""

    count: Annotated[NonNegativeInt, Field(ge=1)]


class Districts(Section):
    """A districting plan: a column of the geography file, or a block-assignment file."""

    path: Path | None = None  # default: the geography file
    column: str | None = None
    code: str | None = None
    no_area: Codes = Field(default_factory=lambda: ["", "ZZ", "ZZZ"])

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        if not self.path and not self.column:
            raise ValueError("give a column of the geography file, or the path of a block-assignment file")
        return self


class Rate(Section):
    """A rate or a ratio: the persons that `numerator` selects, for each `per` of those that `denominator` selects."""

    numerator: Annotated[WhereClause, Field(min_length=1)]
    denominator: WhereClause = Field(default_factory=dict)
    per: Annotated[NonNegativeInt, Field(ge=1, le=10**9)] = 100


class Ages(Section):
    """The `attribute` of age. `edges` has the lowest age of each category, unless the bins or the codes give it."""

    attribute: str
    edges: list[FiniteFloat] = Field(default_factory=list)

    @field_validator("edges")
    @classmethod
    def _validate_order(cls, edges: list[float]) -> list[float]:
        if sorted(set(edges)) != edges:
            raise ValueError("are the lowest age of each category, so they must increase")
        return edges


class Majority(Section):
    """The group that `where` selects. In a majority-minority district, it is under half of those `among` selects."""

    where: Annotated[WhereClause, Field(min_length=1)]
    among: WhereClause = Field(default_factory=dict)


class MetricSettings(Section):
    """The groups, size classes and use cases for which metrics are computed."""

    groups: str | None = None
    districts: Districts | None = None
    fund: Annotated[Fund | None, expand_shorthand("amount")] = None
    threshold: Annotated[Threshold | None, expand_shorthand("count")] = None
    adults: WhereClause | None = None
    regression: str | None = None
    within: str | None = None
    size_classes: dict[str, _SizeClassEdges] = Field(default_factory=dict)
    split_up_to: Annotated[NonNegativeInt, Field(le=100_000)] = 4096
    rates: dict[Title, Rate] = omit_if_default({})
    age: Annotated[Ages | None, expand_shorthand("attribute")] = omit_if_default()
    sex: str | None = omit_if_default()
    majority: Majority | None = omit_if_default()
    boundaries: dict[str, BoundarySection] = omit_if_default({})  # by level

    @field_validator("rates")
    @classmethod
    def _validate_rate_names(cls, rates: dict[str, Rate]) -> dict[str, Rate]:
        if reserved := rates.keys() & {MEDIAN_AGE, "all"}:
            raise ValueError(f"the name {min(reserved)!r} is taken. Choose another")
        return rates

    @field_validator("groups", mode="before")
    @classmethod
    def _join_crossed_attributes(cls, value: object) -> object:
        return " * ".join(map(str, value)) if isinstance(value, list) else value

    @field_validator("districts", mode="before")
    @classmethod
    def _expand_districts(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        return {"path" if value.lower().endswith((".csv", ".txt", ".tsv", ".gz", ".parquet")) else "column": value}

    def dump_with_absolute_paths(self, directory: Path) -> dict[str, Any]:
        """Return the keys that were set, with paths resolved against `directory`."""
        settings = self.model_dump(mode="json", exclude_unset=True, include=set(MetricSettings.model_fields))
        if self.districts and self.districts.path:
            settings["districts"]["path"] = str((directory / self.districts.path.expanduser()).absolute())
        for level, section in self.boundaries.items():
            settings["boundaries"][level]["path"] = str((directory / section.path.expanduser()).absolute())
        return settings
