"""Designs a perturbation table: each row is the unbiased noise of maximum entropy under the constraints."""

from fractions import Fraction
from typing import Annotated, Self

import numpy as np
from pydantic import Field, StrictBool, model_validator
lazy from scipy.optimize import minimize

from geography.arrays import Floats, Ints, compute_offsets
from pipeline.config.base import NonNegativeInt, PositiveFraction, Section
from pipeline.errors import InputError
from pipeline.methods.cellkey.ptable import PerturbationTable
from pipeline.tabular.parsing import FRACTION_UNITS

_PROBABILITY_UNITS = 10**8  # eight decimals, as in the files of other tools; no probability is below one unit
_VARIANCE_TOLERANCE = 5e-4  # a variance within this distance of its bound has reached it


class NoiseDesign(Section):
    """The constraints on the noise distribution of each count.

    Attributes:
        max_noise: The largest absolute noise.
        variance: The upper bound on the variance, or with `exact_variance`, its value.
        forbid_up_to: No perturbed count is from 1 to this value.
        stay: The minimum probability of zero noise, for counts that may be published.
        monotone: Whether probabilities must not decrease from negative noise to 0; one flag, or one per row from 1.
    """

    max_noise: Annotated[NonNegativeInt, Field(ge=1, le=50)]
    variance: PositiveFraction
    forbid_up_to: NonNegativeInt = 0
    stay: PositiveFraction | None = None
    monotone: StrictBool | list[StrictBool] = True
    exact_variance: StrictBool = False

    @model_validator(mode="after")
    def _validate_constraints(self) -> Self:
        gap = self.forbid_up_to + 1
        if self.max_noise < gap:
            raise ValueError(f"a count of {gap} must be able to become 0, so max_noise must be at least {gap}")
        if self.variance < (minimum := gap // 2 * (gap - gap // 2)):
            raise ValueError(f"variance must be at least {minimum} for unbiased noise that avoids 1 to {gap - 1}")
        if self.stay is not None and self.stay >= 1:
            raise ValueError("stay is a probability, and must be below 1")
        if isinstance(self.monotone, list) and len(self.monotone) != self.last_row:
            raise ValueError(f"monotone needs one entry for each count from 1 to {self.last_row}")
        return self

    @property
    def last_row(self) -> int:
        """The first count whose noise is symmetric."""
        return self.max_noise + (self.forbid_up_to + 1 if self.forbid_up_to else 0)

    def build_table(self) -> PerturbationTable:
        """Return the table with rows 0 to `last_row`, or raise `InputError` if a row is infeasible."""
        noise, bounds = [np.zeros(1, np.int64)], [np.full(1, _PROBABILITY_UNITS)]
        for count in range(1, self.last_row + 1):
            perturbed = np.arange(max(0, count - self.max_noise), count + self.max_noise + 1)
            noise.append(perturbed[(perturbed == 0) | (perturbed > self.forbid_up_to)] - count)
            probabilities = self._design_row(count, noise[-1])
            bounds.append(np.rint(np.cumsum(probabilities) / probabilities.sum() * _PROBABILITY_UNITS).astype(np.int64))
        starts = compute_offsets(np.array([len(row) for row in noise]))
        scaled = np.concatenate(bounds) * (FRACTION_UNITS // _PROBABILITY_UNITS)
        return PerturbationTable(starts, scaled, np.concatenate(noise), FRACTION_UNITS, self.last_row)

    def list_variance_warnings(self, table: PerturbationTable) -> list[str]:
        """Return a warning for each row of `table` whose variance is below the bound `variance`."""
        return [
            f"the noise on a count of {count}{' or more' if count == self.last_row else ''} has variance "
            f"{variance:.3f}, below the bound of {float(self.variance):g}"
            for count, variance in table.moments().select("count", "variance").rows()
            if count and variance < self.variance - _VARIANCE_TOLERANCE
        ]

    def _design_row(self, count: int, noise: Ints) -> Floats:
        probabilities = self._maximise_entropy(count, noise, Fraction(0))
        if probabilities is None:
            raise InputError(
                f"no unbiased noise for a count of {count} has variance {'' if self.exact_variance else 'at most '}"
                f"{float(self.variance):g} within these limits. Change variance, max_noise or monotone"
            )
        if self.stay and 0 in noise and probabilities[noise == 0][0] < self.stay:
            probabilities = self._maximise_entropy(count, noise, self.stay)
            if probabilities is None or probabilities @ noise**2 < self.variance - _VARIANCE_TOLERANCE:
                raise InputError(
                    f"stay = {float(self.stay):g} cannot be reached for a count of {count} with the variance at "
                    f"{float(self.variance):g}. Lower stay or variance"
                )
        return probabilities

    def _maximise_entropy(self, count: int, noise: Ints, min_stay: Fraction) -> Floats | None:
        """Return the probability of each value of `noise` for `count`, or None if the constraints are infeasible.

        Solves the dual problem: each probability is the exponential of a weighted sum of its constraint coefficients,
        with a floor of one unit.
        """
        monotone = self.monotone if isinstance(self.monotone, bool) else self.monotone[count - 1]
        differences = np.diff(np.eye(len(noise)), axis=0)[noise[:-1] < 0] if monotone and 0 in noise else ()
        scaled, scaled_variance = noise / np.abs(noise).max(), float(self.variance) / np.abs(noise).max() ** 2
        matrix = np.array([np.ones(len(noise)), scaled, -(scaled**2), noise == 0, *differences])
        lower = np.array([1, 0, -scaled_variance, float(min_stay), *np.zeros(len(differences))])

        def compute_probabilities(multipliers: Floats) -> Floats:
            return np.maximum(np.exp(np.minimum(multipliers @ matrix, 5)), 1 / _PROBABILITY_UNITS)  # type: ignore[no-any-return]

        def evaluate_dual(multipliers: Floats) -> tuple[float, Floats]:
            primal = compute_probabilities(multipliers)
            return primal @ (multipliers @ matrix - np.log(primal) + 1) - multipliers @ lower, matrix @ primal - lower

        is_equation = np.arange(len(matrix)) < (3 if self.exact_variance else 2)
        bounds = [(None if equation else 0, None) for equation in is_equation]
        options = {"ftol": 0, "gtol": 1e-11, "maxiter": 5000, "maxcor": 50}
        initial = np.zeros(len(matrix))
        result = minimize(evaluate_dual, initial, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
        slack = evaluate_dual(result.x)[1]
        return compute_probabilities(result.x) if np.where(is_equation, np.abs(slack), -slack).max() < 1e-6 else None
