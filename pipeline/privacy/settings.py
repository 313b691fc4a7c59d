"""The config keys that set the budget of a step with a formal guarantee."""

from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Literal, Self

from pydantic import model_validator

from pipeline.config.base import PositiveFraction, Section
from pipeline.errors import InputError
from pipeline.privacy.guarantee import DEFAULT_DELTA, Guarantee, convert_epsilon_to_rho, round_down

_MAX_CALIBRATION_STEPS = 8
_CALIBRATION_TOLERANCE = Fraction(1, 2000)  # the share of `epsilon` that may stay unspent
_CALIBRATION_DIGITS = 5  # few, so that another machine's rounding errors give the same rho


class BudgetSettings(Section):
    """A budget: either `rho` (zCDP) or `epsilon`, and the `delta` at which one is converted to the other.

    Attributes:
        accounting: How epsilon and rho are related: "pld" by the privacy loss distribution of the step's mechanisms
            where that is tighter, and "zcdp" by the conversion that holds for any mechanism.
    """

    rho: PositiveFraction | None = None
    epsilon: PositiveFraction | None = None
    delta: PositiveFraction = DEFAULT_DELTA
    accounting: Literal["pld", "zcdp"] = "pld"

    @model_validator(mode="after")
    def _validate_budget(self) -> Self:
        if (self.rho is None) == (self.epsilon is None):
            raise ValueError("give the budget as either rho or epsilon")
        if self.delta >= 1:
            raise ValueError("delta must be below 1, and should be far below one over the number of persons")
        return self

    @property
    def guarantee(self) -> Guarantee:
        """The zCDP guarantee. An `epsilon` is converted as for any mechanism; `calibrate_rho` finds a larger rho."""
        if not (rho := self.rho or convert_epsilon_to_rho(self.epsilon or Fraction(0), self.delta)):
            raise InputError("epsilon is too small to give any budget. Raise it")
        return Guarantee(rho, self.delta)

    def calibrate_rho(self, compute_guarantee: Callable[[Self], Guarantee]) -> Self:
        """Return these settings with `epsilon` replaced by the largest rho found that stays within it.

        Epsilon need not be monotonic in rho, so only a rho that was evaluated, or that of `guarantee`, is returned.
        Settings with a `rho`, or with `accounting = "zcdp"`, are returned unchanged.

        Args:
            compute_guarantee: Returns the tight guarantee of the mechanisms that settings with a `rho` give.
        """
        if self.epsilon is None or self.accounting == "zcdp":
            return self
        best_rho = rho = self.guarantee.rho
        target = self.epsilon * (1 - _CALIBRATION_TOLERANCE / 2)
        for _ in range(_MAX_CALIBRATION_STEPS):
            try:
                guarantee = compute_guarantee(self.model_copy(update={"rho": rho, "epsilon": None}))
            except InputError:  # a limit such as `plan.caps` excludes this rho; one that excludes `best_rho` recurs
                break
            if (epsilon := guarantee.epsilon) <= self.epsilon:
                best_rho = max(best_rho, rho)
                if not guarantee.pld_epsilon or epsilon >= self.epsilon * (1 - _CALIBRATION_TOLERANCE):
                    break
            # Newton's step in logarithms for epsilon = rho + c * sqrt(rho), limited where that model is poor.
            factor = min(float(target / epsilon) ** float(2 * epsilon / (epsilon + rho)), 2.0)
            rho = round_down(rho * Fraction(factor), _CALIBRATION_DIGITS)
        return self.model_copy(update={"rho": best_rho, "epsilon": None})


def allocate_budget[Name](weights: Mapping[Name, Fraction], total: Fraction) -> dict[Name, Fraction]:
    """Split `total` in proportion to `weights`, omitting zero weights. The shares add up to exactly `total`."""
    if not (weight_sum := sum(weights.values())):
        raise InputError("nothing has a weight above 0. Set at least one positive weight")
    return {name: total * weight / weight_sum for name, weight in weights.items() if weight}
