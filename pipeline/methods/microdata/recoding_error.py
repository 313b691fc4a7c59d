"""The error that rounding, banding, top-coding and bottom-coding give an amount."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import override

import numpy as np

from geography.arrays import Floats
from pipeline.errors import InputError
from pipeline.steps.error_models import AmountError, Heaping

_MAX_UNITS = 2.0**52  # a bound beyond it is infinite
_REMEDY = "Use fit_interval_regression or bound_regression"
_LIMITS_REMEDY = f"{_REMEDY}. If no earlier step changed the amount, keep_limits=True models it within its limits"


@dataclass(frozen=True, eq=False)
class RecodingError(AmountError):
    """The error of one recoding.

    Attributes:
        round_amounts: The recoding, with any random rounding replaced by rounding to nearest.
        band_starts: The magnitudes at which its rule changes.
        is_random: Whether it rounds at random.
        scale: The number of the amount's smallest units in 1.
    """

    round_amounts: Callable[[Floats], Floats]
    band_starts: Floats
    is_random: bool
    scale: int

    @property
    @override
    def depends_on_heaping(self) -> bool:
        return len(self.band_starts) > 0

    @override
    def correct_moments(
        self, values: Floats, squares: Floats, *, keep_limits: bool, heaping: Heaping
    ) -> tuple[Floats, Floats]:
        """Without heaping, this is Sheppard's correction."""
        if keep_limits and not len(self.band_starts):
            return values, squares
        if not np.array_equal(self.round_amounts(values).round(6), values.round(6)) or (squares != values**2).any():
            raise InputError(f"a later step hides which values it was rounded to or limited to. {_LIMITS_REMEDY}")
        lower, upper = self._find_preimages(values, values)
        if (is_censored := np.isinf(upper - lower)).any() and not keep_limits:
            raise InputError(f"{is_censored.sum():,} records are top-coded or bottom-coded. {_LIMITS_REMEDY}")
        lower, upper = (np.where(is_censored, values, bounds) for bounds in (lower, upper))
        squared_steps = (upper - lower + 1 / self.scale) ** 2
        variances = (squared_steps - 1 / self.scale**2) / 12
        if squared_steps.mean() > values.var():
            raise InputError(f"its bands are wider than its standard deviation. {_REMEDY}")
        if self.is_random:
            return values, squares - 2 * variances * (heaping is Heaping.NONE)
        midpoints = (lower + upper) / 2
        if heaping is not Heaping.NONE:
            heaps = values if heaping is Heaping.AT_VALUES else midpoints + self.compute_edge_offsets(lower, upper)
            return heaps, heaps**2
        return midpoints, midpoints**2 - variances

    @override
    def find_intervals(self, lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
        return super().find_intervals(lower, upper) if self.is_random else self._find_preimages(lower, upper)

    @override
    def compute_edge_offsets(self, lower: Floats, upper: Floats) -> Floats:
        """Bands are of magnitudes, and ties are rounded away from 0, so the closed edge is the one nearest to 0."""
        lower, upper = np.where(np.isfinite(lower) & np.isfinite(upper), [lower, upper], 0)
        offsets: Floats = np.clip(0, lower, upper) - (lower + upper) / 2
        return offsets

    def _find_preimages(self, lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
        """Return the least and the greatest amount that is recoded to a value within each pair of bounds."""
        edges = np.ceil(self.band_starts * self.scale)
        if (self._round_units(edges) < self._round_units(edges - 1)).any():
            raise InputError("its bands do not keep the order of the amounts, so a value is not an interval")
        first = self._find_first_units(np.rint(lower * self.scale))
        return first / self.scale, (self._find_first_units(np.rint(upper * self.scale) + 1) - 1) / self.scale

    def _round_units(self, units: Floats) -> Floats:
        return np.rint(self.round_amounts(units / self.scale) * self.scale)

    def _find_first_units(self, targets: Floats) -> Floats:
        """Return the least amount that is recoded to each of `targets` or more, by bisection."""
        distinct, indices = np.unique(targets, return_inverse=True)
        low, high = np.full(len(distinct), -_MAX_UNITS), np.full(len(distinct), _MAX_UNITS)
        while (high - low > 1).any():
            middle = np.floor((low + high) / 2)
            is_reached = self._round_units(middle) >= distinct
            low, high = np.where(is_reached, low, middle), np.where(is_reached, middle, high)
        return np.where(np.abs(high) >= _MAX_UNITS - 1, np.copysign(np.inf, high), high)[indices]
