"""The keys of a `coarsen` step."""

from fractions import Fraction
from typing import Annotated

from pydantic import Field, StrictBool, field_validator

from pipeline.config.base import NonNegativeFraction, NonNegativeInt, Section
from pipeline.config.boundaries import BoundarySection
from pipeline.steps.coverage import DEFAULT_MIN_COUNT

MIN_PUBLISHABLE_DECOY_RATE, MAX_DECOY_RATE = Fraction(1, 100), Fraction(9, 10)


class CoarsenSettings(Section):
    """The `[[protect]]` table of `coarsen`.

    Attributes:
        threshold: No count from 1 to below this is published or derivable.
        group_disclosure: Whether it must not be derivable that a category is empty in an inhabited area.
        decoy_rate: The probability that a split is rejected although its smallest count is 0 or `threshold`.
        ordered: The attributes, besides those with `bins`, whose categories merge only with their neighbours.
        boundaries: The polygons that define adjacency, by level.
    """

    threshold: Annotated[NonNegativeInt, Field(ge=2, le=1_000_000)] = DEFAULT_MIN_COUNT
    group_disclosure: StrictBool = True
    decoy_rate: NonNegativeFraction = Fraction(1, 4)
    ordered: list[str] = Field(default_factory=list)
    boundaries: dict[str, BoundarySection] = Field(default_factory=dict)

    @field_validator("decoy_rate")
    @classmethod
    def _validate_decoy_rate(cls, rate: Fraction) -> Fraction:
        if rate > MAX_DECOY_RATE:
            raise ValueError(f"must be at most {float(MAX_DECOY_RATE)}, not {float(rate)}")
        return rate
