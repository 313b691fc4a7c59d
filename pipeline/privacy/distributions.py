"""Noise distributions on the integers, with rigorous bounds on their tail probabilities in integer arithmetic."""

import math
from dataclasses import dataclass
from fractions import Fraction

MAX_STANDARD_DEVIATION = 100_000  # the sampler tabulates each tail probability, so its setup time grows with this
_GUARD_BITS = 96  # working precision beyond the result; too few would only make the bounds wider, never wrong


@dataclass(frozen=True)
class Distribution:
    """The distribution over all integers x with P(x) proportional to `exp(-quadratic * x**2 - linear * |x|)`."""

    quadratic: Fraction
    linear: Fraction

    @classmethod
    def from_gaussian_variance(cls, variance: Fraction) -> Distribution:
        """Return the discrete Gaussian: P(x) is proportional to `exp(-x**2 / (2 * variance))`."""
        return cls(1 / (2 * variance), Fraction(0))

    @classmethod
    def from_laplace_scale(cls, scale: Fraction) -> Distribution:
        """Return the discrete Laplace: P(x) is proportional to `exp(-|x| / scale)`."""
        return cls(Fraction(0), 1 / scale)

    def compute_tail_bounds(self, bits: int) -> tuple[list[int], list[int]]:
        """Return non-increasing lists with `lower[i] <= P(|x| > i) * 2**bits <= upper[i]`. `lower` ends in 0.

        With the weights `w(k) = exp(-quadratic * k**2 - linear * k)` and `T(i)` their sum over k > i,
        `P(|x| > i) = 2 T(i) / (1 + 2 T(0))`. The ratio `w(k + 1) / w(k)` starts at `exp(-quadratic - linear)` and is
        multiplied by `exp(-2 * quadratic)` at each step. All values are fixed-point intervals, rounded outwards. The
        ratios never increase, so a geometric series bounds the sum of the omitted weights.
        """
        precision = bits + _GUARD_BITS
        one = 1 << precision
        ratio_low, ratio_high = compute_exp_bounds(self.quadratic + self.linear, precision)
        step_low, step_high = compute_exp_bounds(2 * self.quadratic, precision)
        weights_low, weights_high = [], []  # of 1, 2, 3, ...
        low, high = ratio_low, ratio_high
        while True:
            ratio_low, ratio_high = ratio_low * step_low >> precision, -(-ratio_high * step_high >> precision)
            if high << (bits + 2) < one - ratio_high:
                break
            weights_low.append(low)
            weights_high.append(high)
            low, high = low * ratio_low >> precision, -(-high * ratio_high >> precision)
        tails_low, tails_high = [0], [-(-(high << precision) // (one - ratio_high))]
        for low, high in zip(reversed(weights_low), reversed(weights_high), strict=True):
            tails_low.append(tails_low[-1] + low)
            tails_high.append(tails_high[-1] + high)
        total_low, total_high = one + 2 * tails_low[-1], one + 2 * tails_high[-1]
        lower = [(tail << (bits + 1)) // total_high for tail in reversed(tails_low)]
        upper = [-(-(tail << (bits + 1)) // total_low) for tail in reversed(tails_high)]
        return lower, upper


def compute_exp_bounds(exponent: Fraction, precision: int) -> tuple[int, int]:
    """Return integers with `low <= exp(-exponent) * 2**precision <= high`, for a non-negative `exponent`.

    The exponent is halved until it is below 1. There the Taylor terms alternate and decrease, so the first omitted
    term bounds the error. Squaring, rounded outwards, undoes the halving.
    """
    if exponent >= precision:  # e > 2
        return 0, 1
    halvings = math.floor(exponent).bit_length()
    numerator, denominator = exponent.numerator, exponent.denominator << halvings
    low = high = term_low = term_high = 1 << precision
    order = 0
    while term_high > 1:
        order += 1
        term_low = term_low * numerator // (denominator * order)
        term_high = -(-term_high * numerator // (denominator * order))
        low, high = (low - term_high, high - term_low) if order % 2 else (low + term_low, high + term_high)
    low, high = max(low - 1, 0), min(high + 1, 1 << precision)
    for _ in range(halvings):
        low, high = low * low >> precision, -(-high * high >> precision)
    return low, high
