"""The config keys of suppression."""

from fractions import Fraction
from typing import Annotated, Self

from pydantic import Field, StrictBool, model_validator

from pipeline.config.base import NonNegativeInt, PositiveFraction, Section

DEFAULT_P = Fraction(10)  # for sums, unless the config has a rule


class Dominance(Section):
    """The (n, k) rule: a sum is sensitive if its `n` largest contributions exceed `k` percent of it."""

    n: Annotated[NonNegativeInt, Field(ge=1, le=20)]
    k: PositiveFraction


class SuppressSettings(Section):
    """The keys of a `[[protect]]` step with `method = "suppress"`. `p` and `safety` are percentages."""

    threshold: Annotated[NonNegativeInt, Field(le=1_000_000)] = 3
    magnitude: str | None = None
    p: PositiveFraction | None = None
    dominance: list[Dominance] = Field(default_factory=list)
    safety: PositiveFraction = Fraction(10)
    group_disclosure: StrictBool = True
    cost: str | None = None
    extra_passes: Annotated[NonNegativeInt, Field(le=1000)] = 0
    holding: str | None = None
    waiver: str | None = None

    @property
    def effective_p(self) -> Fraction:
        """The percentage of the p% rule, which is 0 if only `dominance` is set."""
        return self.p or (Fraction(0) if self.dominance else DEFAULT_P)

    @model_validator(mode="after")
    def _validate_rules(self) -> Self:
        if (self.p or self.dominance) and not self.magnitude:
            raise ValueError("p and dominance are rules on amounts. Name their column with magnitude")
        if (self.holding or self.waiver) and not self.magnitude:
            raise ValueError("holding and waiver describe the contributors to a sum. Name its column with magnitude")
        if self.waiver and self.dominance:
            raise ValueError("a waiver applies to the p% rule, and not to dominance. Remove waiver or dominance")
        if self.threshold < 2 and not self.magnitude:
            raise ValueError("these settings would protect no small count. Raise threshold to 2 or more")
        if any(percent >= 100 for percent in (self.p or 0, self.safety, *(rule.k for rule in self.dominance))):
            raise ValueError("p, k and safety are percentages, and must be below 100")
        return self
