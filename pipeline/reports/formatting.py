"""Formats numbers and the privacy guarantee for the readers of a report."""

import math

from pipeline.privacy.guarantee import Guarantee, round_up

SYNTHETIC_HOUSEHOLDS_FACT = {
    "Households": "synthetic: they were generated from counts, so metrics that depend on them are only indicative"
}
SIGNIFICANCE_LEVELS = (0.01, 0.05, 0.1)


def format_number(value: float | None, signed: bool = False) -> str:
    """Format `value` with about three significant digits, an integer without decimals, and None as a dash."""
    if value is None:
        return "\N{EN DASH}"
    magnitude, sign = abs(value), "+" if signed and value != 0 else ""
    if 0 < magnitude < 1e-4:
        return f"{value:{sign}.1e}"
    decimals = 0 if magnitude >= 100 or value == round(value) else min(2 - math.floor(math.log10(magnitude)), 4)
    return f"{value:{sign}z,.{decimals}f}"


def format_power(guarantee: Guarantee, significance_level: float) -> str:
    """Format the bound on a test's power as a percentage, rounded up like every privacy loss."""
    return f"{math.ceil(1000 * guarantee.compute_max_power(significance_level)) / 10:g}%"


def explain_guarantee(guarantee: Guarantee | None) -> str:
    """Return sentences that state the privacy budget and the bound that it puts on a hypothesis test."""
    if guarantee is None:
        return "The method gives no formal privacy guarantee."
    return (
        f"The privacy budget is rho = {round_up(guarantee.rho, 7)}, and its noise gives epsilon = "
        f"{round_up(guarantee.epsilon, 6)} at delta = {float(guarantee.delta):g}. Whatever else an attacker knows, a "
        "test of one person's record with a false positive rate of 1% has a power of at most "
        f"{format_power(guarantee, 0.01)}. This holds between datasets that agree on the invariants, "
        "which are not protected."
    )
