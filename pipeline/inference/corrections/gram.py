"""The Gram matrix of true columns, estimated from perturbed records, and the effect of its error on a solution."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from geography.arrays import Floats
from pipeline.errors import InputError
from pipeline.inference.corrections.public_use import PublicUseFile

_MIN_EIGENVALUE = 1e-10  # of the correlation matrix of the columns
_MAX_RELATIVE_VARIANCE = 0.1  # of a corrected moment; like a first-stage F statistic of 10


@dataclass(frozen=True, eq=False)
class CorrectedGram:
    """An unbiased estimate of the weighted products of the true columns, which is a sum of one term for each record.

    Attributes:
        file: The records.
        columns: Unbiased estimates of the true columns, of shape [record, column].
        inverse: The inverse of the estimate.
        multiply_terms: Maps a vector to its product with each record's term, of shape [record, column].
    """

    file: PublicUseFile
    columns: Floats
    inverse: Floats
    multiply_terms: Callable[[Floats], Floats]

    def solve_equations(self, outcome: Floats) -> tuple[Floats, Floats]:
        """Return the coefficients of `outcome`, and each record's influence on them, of shape [record, column]."""
        products = self.columns * (self.file.weights * outcome)[:, None]
        coefficients = self.inverse @ products.sum(axis=0)
        return coefficients, (products - self.multiply_terms(coefficients)) @ self.inverse

    def estimate_bias(self, influences: Floats) -> Floats:
        """Return the coefficients' bias of order 1 / size, from the covariance of the matrix with their error."""
        unit_influences = self.file.sum_by_unit(influences)[self.file.sampling_units]
        return np.array([np.vdot(self.multiply_terms(-row), unit_influences) for row in self.inverse])

    def validate_precision(self, name: str, indices: Sequence[int]) -> None:
        """Raise `InputError` if the true variance of `name`, in the columns `indices`, is too uncertain a divisor."""
        weights, diagonal = self.file.weights, np.diag(self.inverse)
        reliabilities = np.diag(invert_gram(self.columns.T * weights @ self.columns)) / diagonal
        index = min(indices, key=lambda index: reliabilities[index])
        deviations = self.multiply_terms(self.inverse[index])
        deviations[:, index] -= weights / weights.sum()
        deviations = self.file.sum_by_unit(deviations)
        noise_share = 1 - reliabilities[index] ** 2  # the rest is from sampling, which least squares has too
        if noise_share * np.vdot(deviations @ self.inverse, deviations) > _MAX_RELATIVE_VARIANCE * diagonal[index]:
            cause = f"the noise in {name} hides its true variation in {len(weights):,} records"
            raise InputError(f"{cause}, so its coefficient is not identified. Use a model with less detail")


def invert_gram(gram: Floats) -> Floats:
    """Return the inverse of a matrix of moments, or raise `InputError` unless it is positive definite."""
    diagonal = np.diag(gram)
    scale = np.outer(*[np.sqrt(np.abs(diagonal))] * 2)
    if (diagonal <= 0).any() or np.linalg.eigvalsh(gram / scale)[0] < _MIN_EIGENVALUE:
        raise InputError(
            "the coefficients are not identified: some terms are collinear, or the noise exceeds their variation in "
            "so few records. Drop a term, or use a coarser grouping"
        )
    inverse: Floats = np.linalg.inv(gram / scale) / scale
    return inverse
