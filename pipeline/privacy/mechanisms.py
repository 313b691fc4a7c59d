"""Noise mechanisms. This is the only module that turns a sensitivity and a budget into a noise scale.

Neighbouring datasets differ in one changed person record. For an integer-valued query:

- The discrete Gaussian with variance parameter `l2_squared / (2 rho)` is rho-zCDP.
- The discrete Laplace with scale `l1 / epsilon` is epsilon-DP.

Source: Canonne, Kamath and Steinke, 2020, "The Discrete Gaussian for Differential Privacy".
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Self

import numpy as np

from geography.arrays import Ints
from pipeline.model.universe import Stability
from pipeline.privacy.clamping import Clamp
from pipeline.privacy.distributions import Distribution
from pipeline.privacy.keys import Stream
from pipeline.privacy.sampler import get_sampler


@dataclass(frozen=True)
class Sensitivity:
    """The largest change that one person record makes to a query over disjoint cells and areas.

    Attributes:
        l1: An upper bound on the sum of the absolute changes of all cells.
        l2_squared: An upper bound on the sum of their squares.
        l_infinity: An upper bound on the absolute change of one cell, or None if only the other two are known.
        stability: The stability of the units that the query counts or sums, if the bounds follow from it.
        per_household: The sensitivity to one entire household of any size, where it is known without a `stability`.
    """

    l1: int
    l2_squared: int
    l_infinity: int | None = None
    stability: Stability | None = field(default=None, compare=False)
    per_household: Sensitivity | None = field(default=None, compare=False)

    def get_household_cost_ratio(self, member_count: int, *, is_pure: bool) -> Fraction:
        """Return the loss of one changed household of up to `member_count` persons over that of one person.

        Epsilon, if `is_pure`, is proportional to the L1 norm of the change, and rho to the squared L2 norm.
        """
        if household := self.per_household:
            return Fraction(household.l1, self.l1) if is_pure else Fraction(household.l2_squared, self.l2_squared)
        return self.get_household_factor(member_count) ** (1 if is_pure else 2)

    def get_household_factor(self, member_count: int) -> Fraction:
        """Return the ratio of either norm for one changed household of up to `member_count` persons to that for one.

        A household with n units takes them out of one cell and puts them into another, where one person does so with
        `units_per_cell`. Without a `stability`, the ratio is `member_count`, by the triangle inequality.
        """
        if not (stability := self.stability):
            return Fraction(member_count)
        return Fraction(min(member_count, stability.units_per_household or member_count), stability.units_per_cell)

    @classmethod
    def from_counts(cls, stability: Stability) -> Self:
        """Return the sensitivity of a histogram of units with this `stability`.

        Each of `unit_count` changed units subtracts 1 from one cell and adds 1 to another, so `l1 = 2 * unit_count`.
        No cell changes by more than `units_per_cell`, so `l2_squared = l1 * units_per_cell`. Both are 2 for persons.
        """
        l1 = 2 * stability.unit_count
        return cls(
            l1=l1, l2_squared=l1 * stability.units_per_cell, l_infinity=stability.units_per_cell, stability=stability
        )

    @classmethod
    def from_sums(cls, stability: Stability, clamp: Clamp) -> Self:
        """Return the sensitivity of sums of clamped amounts, in multiples of `clamp.unit`.

        Each changed unit subtracts up to B = `clamp.bound` from one cell and adds up to B to another, which multiplies
        the `l1` of counts by B and their `l2_squared` by B**2. If amounts can have both signs, a unit can instead
        change one cell by 2B. That has the same L1 norm, and twice the squared L2 norm.
        """
        counts, sign_count = cls.from_counts(stability), 2 if clamp.lower < 0 < clamp.upper else 1
        return cls(
            l1=counts.l1 * clamp.bound,
            l2_squared=counts.l2_squared * clamp.bound**2 * sign_count,
            # Two households in one cell can each gain or lose up to this much.
            l_infinity=stability.units_per_cell * clamp.bound * sign_count,
            stability=stability,
        )


@dataclass(frozen=True)
class Mechanism(ABC):
    """Exact integer noise for a query of this `sensitivity`, at this `cost` in the mechanism's privacy measure.

    Use only a mechanism from `Accountant.create_mechanism` on confidential data, and only once for each cell: a second
    measurement with other draws is not charged.
    """

    sensitivity: Sensitivity
    cost: Fraction

    @property
    @abstractmethod
    def variance(self) -> Fraction:
        """The variance of the continuous counterpart, which is an upper bound on that of the discrete noise."""

    @property
    @abstractmethod
    def distribution(self) -> Distribution:
        """The distribution of one draw."""

    @property
    def standard_deviation(self) -> float:
        """The square root of `variance`."""
        return math.sqrt(self.variance)

    def add_noise(self, values: Ints, stream: Stream, first_row: int = 0) -> Ints:
        """Return `values`, of shape [row, cell], plus noise. Row 0 takes the draws of row `first_row` of `stream`."""
        noise = np.zeros(values.shape, np.int32)
        rows, columns = np.arange(len(values)), range(values.shape[1])
        self.write_noise(noise, stream, first_row=first_row, rows=rows, columns=columns)
        return values + noise

    def draw_noise(self, stream: Stream, draw_indices: Ints) -> Ints:
        """Return the noise at `draw_indices`. `write_noise` gives a cell the index `row * cell count + cell`."""
        return get_sampler(self.distribution).draw_at(stream, draw_indices.reshape(-1)).reshape(draw_indices.shape)

    def write_noise(self, output: Ints, stream: Stream, *, first_row: int, rows: Ints, columns: range) -> None:
        """Overwrite `output[rows, columns]` with noise, for a caller that adds sparse counts to it.

        Args:
            output: An int32 array of shape [row, column].
            stream: The random bits of this query alone. The draws do not depend on `columns.start`, so two queries
                that shared a stream would share noise.
            first_row: The row of `stream` whose draws row 0 of `output` takes.
            rows: Ascending row indices into `output`.
            columns: The consecutive columns of the query's cells.
        """
        get_sampler(self.distribution).fill_rows(stream, first_row, rows, columns.start, len(columns), output)


class DiscreteGaussian(Mechanism):
    """The discrete Gaussian mechanism. Its `cost` is rho, under zero-concentrated differential privacy."""

    @property
    def variance(self) -> Fraction:
        """`l2_squared / (2 rho)`."""
        return self.sensitivity.l2_squared / (2 * self.cost)

    @property
    def distribution(self) -> Distribution:
        """P(x) is proportional to exp(-x^2 / (2 variance))."""
        return Distribution.from_gaussian_variance(self.variance)


class DiscreteLaplace(Mechanism):
    """The discrete Laplace (two-sided geometric) mechanism. Its `cost` is epsilon, under pure differential privacy."""

    @property
    def scale(self) -> Fraction:
        """`l1 / epsilon`."""
        return self.sensitivity.l1 / self.cost

    @property
    def variance(self) -> Fraction:
        """`2 scale^2`."""
        return 2 * self.scale**2

    @property
    def distribution(self) -> Distribution:
        """P(x) is proportional to exp(-|x| / scale)."""
        return Distribution.from_laplace_scale(self.scale)
