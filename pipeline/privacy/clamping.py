"""Public bounds on one unit's contribution to a sum, from which `Sensitivity.from_sums` follows."""

from fractions import Fraction
from typing import Self

import numpy as np
from pydantic import StrictInt, model_validator

from geography.arrays import Floats, Ints
from pipeline.config.base import PositiveFraction
from pipeline.privacy.settings import BudgetSettings

_MAX_CLAMP = 10**9  # so that no sum can overflow


class Clamp:
    """Rounds amounts to a multiple of `unit`, and clamps them to public bounds.

    Attributes:
        unit: The smallest power of ten, at least 1, for which `bound` is at most 1,000. Counting in this unit keeps the
            noise scale within the sampler's limit.
        lower: The configured lower bound in units, rounded up so that it stays within the configured interval.
        upper: The configured upper bound in units, rounded down.
        bound: `max(|lower|, |upper|)`, the largest absolute contribution in units.
    """

    def __init__(self, lower: int, upper: int) -> None:
        self.unit = int(10 ** max(len(str(max(-lower, upper) - 1)) - 3, 0))
        self.lower, self.upper = -(-lower // self.unit), upper // self.unit
        self.bound = max(-self.lower, self.upper)

    def convert_to_units(self, amounts: Floats) -> Ints:
        """Return `clip(round(amounts / unit), lower, upper)` as integers, with 0 for a missing amount (NaN)."""
        units: Ints = np.nan_to_num(np.rint(amounts / self.unit).clip(self.lower, self.upper)).astype(np.int64)
        return units

    def clamp_amounts(self, amounts: Floats) -> Floats:
        """Return `amounts` rounded and clamped, on their original scale."""
        return self.convert_to_units(amounts) * float(self.unit)


class SumSettings(BudgetSettings):
    """The budget of a step that may also publish sums.

    Attributes:
        magnitude: The name of the amount to sum.
        clamp: The public lower and upper bound on one amount.
        sums_share: The fraction of the budget that is spent on sums.
    """

    magnitude: str | None = None
    clamp: tuple[StrictInt, StrictInt] | None = None
    sums_share: PositiveFraction = Fraction(1, 2)

    @model_validator(mode="after")
    def _validate_sums(self) -> Self:
        if bool(self.magnitude) != bool(self.clamp):
            raise ValueError("magnitude and clamp go together. clamp = [lower, upper] are public bounds on one amount")
        if self.clamp and not -_MAX_CLAMP <= self.clamp[0] < self.clamp[1] <= _MAX_CLAMP:
            raise ValueError(f"clamp is [lower, upper], within {_MAX_CLAMP:,} of 0")
        if (clamp := self.amount_clamp) and clamp.lower >= clamp.upper:
            raise ValueError(f"amounts are rounded to {clamp.unit:,}, so clamp must hold two multiples. Widen it")
        if self.sums_share >= 1:
            raise ValueError("sums_share is the share of the budget that sums get, and must be below 1")
        return self

    @property
    def amount_clamp(self) -> Clamp | None:
        """The `Clamp` for the bounds in `clamp`, or None if there are no sums."""
        return Clamp(*self.clamp) if self.clamp else None

    @property
    def counts_share(self) -> Fraction:
        """The fraction of the budget that is spent on counts."""
        return 1 - self.sums_share if self.magnitude else Fraction(1)
