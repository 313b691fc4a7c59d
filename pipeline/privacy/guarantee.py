"""A privacy guarantee, and conversions between rho and epsilon. Every rounding overstates the privacy loss."""

import math
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal, localcontext
from fractions import Fraction

import numpy as np

DEFAULT_DELTA = Fraction(1, 10**10)
_DIGITS = 80
_SLACK = Fraction(1, 10**30)  # far above the error of a few operations at `_DIGITS`


def convert_rho_to_epsilon(rho: Fraction, delta: Fraction) -> Fraction:
    """Return an epsilon for which `rho`-zCDP implies (epsilon, `delta`)-DP.

    For every Renyi order a > 1 (Canonne, Kamath and Steinke, 2020, "The Discrete Gaussian for Differential Privacy"):

        epsilon = a * rho + ln(1 - 1 / a) - (ln(delta) + ln(a)) / (a - 1)

    The bound holds at every order, so the floating-point search for the best order cannot make it too small. It is
    evaluated to `_DIGITS` digits, and `_SLACK` is added to cover the rounding error.
    """
    log_delta = math.log(delta.numerator) - math.log(delta.denominator)
    low, high = -35.0, 35.0  # the logarithm of (order - 1); the slope of the bound rises with it
    for _ in range(60):
        middle = (low + high) / 2
        excess = math.exp(middle)
        low, high = (low, middle) if rho * excess**2 + log_delta + math.log1p(excess) > 0 else (middle, high)
    with localcontext(Context(prec=_DIGITS)):
        order = 1 + Decimal(math.exp(low))
        offset = (1 - 1 / order).ln() - (_convert_to_decimal(delta).ln() + order.ln()) / (order - 1)
    return max(rho * Fraction(order) + Fraction(offset) + _SLACK, Fraction(0))


def convert_epsilon_to_rho(epsilon: Fraction, delta: Fraction) -> Fraction:
    """Return the largest rho, rounded down to nine significant digits, that implies (`epsilon`, `delta`)-DP.

    This inverts `convert_rho_to_epsilon` by bisection. The result may be 0 if `epsilon` is tiny.
    """
    low, high = Fraction(0), epsilon
    while convert_rho_to_epsilon(high, delta) <= epsilon:
        high *= 2
    while high - low > high / 10**10:
        middle = (low + high) / 2
        low, high = (middle, high) if convert_rho_to_epsilon(middle, delta) <= epsilon else (low, middle)
        if high < Fraction(1, 10**30):
            break
    return round_down(low, 9)


def round_down(value: Fraction, digits: int) -> Fraction:
    """Return `value`, rounded down to `digits` significant digits."""
    return Fraction(_convert_to_decimal(value, Context(prec=digits, rounding=ROUND_FLOOR)))


def round_up(value: Fraction, digits: int) -> str:
    """Format `value` as a decimal, rounded up to `digits` significant digits."""
    return f"{_convert_to_decimal(value, Context(prec=digits, rounding=ROUND_CEILING)).normalize():f}"


@dataclass(frozen=True)
class Guarantee:
    """The privacy loss between datasets that differ in one person record and agree on all invariants.

    rho-zCDP means that the Renyi divergence of order a between their outputs is at most `a * rho` for every a > 1
    (Bun and Steinke, 2016). `str` gives the statement that is stored in the manifest.

    Attributes:
        rho: The zCDP parameter.
        delta: The delta at which `epsilon` is stated; 0 under pure DP.
        pure_epsilon: The epsilon of a pure DP guarantee, or None under zCDP.
        pld_epsilon: The epsilon at `delta` from the privacy loss distribution of the release's own mechanisms, or None
            if epsilon is converted from rho. It does not hold for other mechanisms with the same rho.
        household_costs: Pairs of a number of persons, and the loss of an entire household of up to that size: its
            epsilon under pure DP, and otherwise its rho. Empty if the release does not refer to households.
    """

    rho: Fraction
    delta: Fraction
    pure_epsilon: Fraction | None = None
    pld_epsilon: Fraction | None = None
    household_costs: tuple[tuple[int, Fraction], ...] = ()

    @classmethod
    def from_pure_epsilon(cls, epsilon: Fraction) -> Guarantee:
        """Return the guarantee of pure `epsilon`-DP, which implies `epsilon**2 / 2`-zCDP (Bun and Steinke, 2016)."""
        return cls(epsilon**2 / 2, Fraction(0), epsilon)

    @property
    def epsilon(self) -> Fraction:
        """An epsilon for which the release is (epsilon, `delta`)-DP."""
        return self.pure_epsilon or self.pld_epsilon or convert_rho_to_epsilon(self.rho, self.delta)

    def list_household_guarantees(self) -> list[tuple[int, Guarantee]]:
        """Return each size of `household_costs`, with the guarantee for one changed household of that size."""
        return [
            (size, Guarantee.from_pure_epsilon(cost) if self.pure_epsilon else Guarantee(cost, self.delta))
            for size, cost in self.household_costs
        ]

    def compute_max_power(self, significance: float) -> float:
        """Return an upper bound on the power of any test for one person's record at the level `significance`.

        A test's outcome is Bernoulli(power) on one dataset and Bernoulli(significance) on its neighbour. By
        post-processing, their Renyi divergence of order a is at most `a * rho` in both directions. Checking only a grid
        of orders can only overstate the power. Pure DP also bounds `power / significance` and
        `(1 - significance) / (1 - power)` by `exp(epsilon)`.
        """
        orders = 1 + np.geomspace(1e-4, 1e4, 400)

        def is_feasible(power: float) -> bool:
            pair = np.log([[power, 1 - power], [significance, 1 - significance]])
            divergences = np.logaddexp.reduce(orders * pair[:, :, None] + (1 - orders) * pair[::-1, :, None], axis=1)
            return bool((divergences / (orders - 1) <= orders * float(self.rho)).all())

        low, high = significance, 1.0
        for _ in range(24):
            low, high = (middle, high) if is_feasible(middle := (low + high) / 2) else (low, middle)
        if self.pure_epsilon:
            max_ratio = math.exp(min(float(self.pure_epsilon), 700))
            return min(high, max_ratio * significance, 1 - (1 - significance) / max_ratio)
        return high

    def __str__(self) -> str:
        rho, epsilon = f"rho = {round_up(self.rho, 7)} (zCDP)", f"epsilon = {round_up(self.epsilon, 6)}"
        delta = f"delta = {float(round_up(self.delta, 6)):g}"
        if self.pure_epsilon:
            loss = f"{epsilon} (pure DP), so {rho}"
        elif self.pld_epsilon:
            loss = f"{rho}, and {epsilon} at {delta} (privacy loss distribution)"
        else:
            loss = f"{rho}, so {epsilon} at {delta}"
        return f"{loss}, between datasets that differ in one record and agree on all invariants"


def _convert_to_decimal(value: Fraction, context: Context | None = None) -> Decimal:
    return (context or Context(prec=_DIGITS)).divide(Decimal(value.numerator), Decimal(value.denominator))
