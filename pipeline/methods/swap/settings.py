"""The keys of a `[[protect]]` step with `method = "swap"`."""

from fractions import Fraction
from typing import Literal, Self

from pydantic import Field, StrictBool, model_validator

from pipeline.config.base import NonNegativeFraction, NonNegativeInt, Section, WhereClause


class SwapSettings(Section):
    """The swap rate, the definition of risk, and the variables on which partners must match."""

    rate: NonNegativeFraction = Fraction(1, 20)
    cap: StrictBool = False
    k_anonymity: NonNegativeInt = 3
    risk: list[str] | None = None
    risk_columns: dict[str, str] = Field(default_factory=dict)
    risk_threshold: NonNegativeFraction | None = None
    similar: list[list[str]] = Field(default_factory=lambda: [list[str]()], min_length=1, max_length=32)
    same_size: StrictBool | Literal["preferred"] = True
    adults: WhereClause | None = None
    carry_along: list[str] = Field(default_factory=list)

    @model_validator(mode="after")
    def _validate_settings(self) -> Self:
        if self.rate > 1:
            raise ValueError('rate is a share of households, at most 1. Write "0.05" for 5%')
        if (self.risk is None) == (not self.risk_columns):
            raise ValueError("give either risk = [the identifying attributes], or risk_columns")
        if self.risk_threshold is not None and not self.risk_columns:
            raise ValueError("risk_threshold requires risk_columns")
        if not self.rate and (self.cap or (self.k_anonymity < 2 and self.risk_threshold is None)):
            raise ValueError("these settings would swap no household. Raise rate")
        return self

    @property
    def threshold(self) -> float:
        """The risk above which a household must be swapped."""
        if self.risk_threshold is not None:
            return float(self.risk_threshold)
        return 1 / self.k_anonymity if self.k_anonymity else float("inf")
