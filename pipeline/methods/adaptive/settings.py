"""The keys of `[protect.adaptive]`."""

from fractions import Fraction
from typing import Annotated, Final, Literal, Self

from pydantic import BeforeValidator, Field, StrictBool, field_validator, model_validator

from pipeline.config.base import Code, Codes, NonNegativeInt, PositiveFraction, Section, omit_if_default
from pipeline.config.ranges import expand_value_ranges
from pipeline.config.sections import FileSection

ALONE: Final = "alone"
ANY: Final = "any"
MAX_CODE_COLUMNS = 32
MAX_DETAILS = 8

Match = Literal["alone", "any"]
_BUDGET_KEYS = ("share", "rho", "margin")


class CodeListSettings(Section):
    """The public `values` of the input `columns`, each of which has one of a person's codes or is empty."""

    columns: Annotated[Codes, Field(max_length=MAX_CODE_COLUMNS)]
    values: Annotated[list[Code], BeforeValidator(expand_value_ranges), Field(min_length=1)]


class CodeSetSettings(Section):
    """A set of `codes` of one code list. It has one group for each entry of `match`."""

    codes: Codes
    code_list: str | None = None
    match: Annotated[list[Match], Field(min_length=1)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_codes(cls, value: object) -> object:
        return {"codes": value} if isinstance(value, list | str | int) else value

    @field_validator("match", mode="before")
    @classmethod
    def _expand_match(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value


class GroupListSettings(FileSection):
    """A public list of code sets: either `sets`, or the file at `path`."""

    sets: dict[str, CodeSetSettings] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        if bool(self.path) == bool(self.sets):
            raise ValueError("give either path, a file with the columns group and code, or sets = { name = [codes] }")
        return self


class AdaptiveLevelSettings(Section):
    """The budget of one level, and the noisy size from which a group gets each further detail.

    Attributes:
        share: The budget as a fraction of the step's rho.
        rho: The budget itself.
        margin: The budget as the 90% margin of error of a count that the second stage measures.
        thresholds: One size for each of the table's `details`.
    """

    share: PositiveFraction | None = omit_if_default()
    rho: PositiveFraction | None = omit_if_default()
    margin: Annotated[NonNegativeInt, Field(ge=1)] | None = omit_if_default()
    thresholds: list[NonNegativeInt] | None = omit_if_default()

    @model_validator(mode="after")
    def _validate_level(self) -> Self:
        if sum(getattr(self, key) is not None for key in _BUDGET_KEYS) > 1:
            raise ValueError("give only one of share, rho and margin")
        if self.thresholds and sorted(self.thresholds) != self.thresholds:
            raise ValueError(f"thresholds must not decrease, but they are {self.thresholds}")
        return self

    @property
    def has_budget(self) -> bool:
        """Whether `share`, `rho` or `margin` is set."""
        return any(getattr(self, key) for key in _BUDGET_KEYS)


class AdaptiveTableSettings(AdaptiveLevelSettings):
    """A table of adaptive detail. The keys that it shares with a level are the defaults of its `levels`.

    Attributes:
        groups: The name of its group list.
        details: Queries, each of which refines the one before.
        selection_share: The fraction of each level's budget that measures the sizes of the groups.
    """

    groups: str
    unit: Literal["persons", "households"] = "persons"
    details: Annotated[list[str], Field(max_length=MAX_DETAILS)] = Field(default_factory=list)
    levels: Annotated[dict[str, AdaptiveLevelSettings], Field(min_length=1)]
    selection_share: PositiveFraction = Fraction(1, 10)

    @field_validator("levels", mode="before")
    @classmethod
    def _expand_level_names(cls, value: object) -> object:
        return {str(name): {} for name in value} if isinstance(value, list) else value

    @model_validator(mode="after")
    def _validate_table(self) -> Self:
        if self.selection_share >= 1:
            raise ValueError("selection_share is the first stage's share of the budget, and must be below 1")
        for name, level in self.levels.items():
            if not level.has_budget and not self.has_budget:
                raise ValueError(f"levels.{name} has no budget. Give share, rho or margin, there or for the table")
            if (count := len(self.get_thresholds(name))) != len(self.details):
                cause = f"levels.{name} has {count} thresholds for {len(self.details)} details"
                raise ValueError(f"{cause}. Give one for each detail, there or for the table")
        return self

    def get_thresholds(self, level_name: str) -> list[int]:
        """Return the thresholds of the level `level_name`."""
        return self.levels[level_name].thresholds or self.thresholds or []

    def get_budget(self, level_name: str) -> AdaptiveLevelSettings:
        """Return the settings that have the budget of the level `level_name`."""
        return self.levels[level_name] if self.levels[level_name].has_budget else self


class AdaptiveSettings(Section):
    """The code lists, group lists and tables, by name.

    Attributes:
        estimator: "pooled", or "unpooled" for the Census Bureau's method.
        suppress: Whether "unpooled" withholds small totals below the first two levels of the spine.
        version: Since 2, a manifest states the relations between the groups of a table. Since 3, it states them across
            tables, and `publish_measurements` includes these tables. Since 4, tables also agree where their details
            do not nest.
    """

    version: Literal[2, 3, 4] = 4
    estimator: Literal["pooled", "unpooled"] = "pooled"
    suppress: StrictBool = omit_if_default(True)
    codes: Annotated[dict[str, CodeListSettings], Field(min_length=1)]
    groups: Annotated[dict[str, GroupListSettings], Field(min_length=1)]
    tables: Annotated[dict[str, AdaptiveTableSettings], Field(min_length=1)]
