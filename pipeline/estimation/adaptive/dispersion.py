"""Learns from noisy residuals how far a group's composition in an area differs from that in the parent area."""

import numpy as np
lazy from scipy.optimize import nnls

from geography.arrays import Floats

_PRIOR_DEVIATION = 1.0
_MAX_RESIDUALS = 50_000
_ITERATIONS = 12
_TAIL_DEGREES = 4  # of freedom of Student's t


def fit_variance_terms(residuals: Floats, known_variances: Floats, terms: Floats) -> Floats:
    """Return coefficients c >= 0 for which each of `residuals` has the variance `known_variances + terms @ c`.

    This finds the posterior mode by iteratively reweighted least squares. `terms` has the shape [residual, term]. Each
    coefficient has a normal prior around 1, because an estimate of 0 from weak residuals would make margins too narrow.
    """
    sample = slice(None, None, len(residuals) // _MAX_RESIDUALS + 1)
    residuals, known_variances, terms = residuals[sample], known_variances[sample], terms[sample]
    coefficients, excess = np.ones(terms.shape[1]), residuals**2 - known_variances
    prior = np.eye(len(coefficients)) * 2**0.5 / _PRIOR_DEVIATION  # a weighted squared residual has the variance 2
    for iteration in range(_ITERATIONS):
        weights = 1 / (known_variances + terms @ coefficients)
        design = np.vstack([terms * weights[:, None], prior])
        norms = np.linalg.norm(design, axis=0)
        solution = nnls(design / norms, np.append(excess * weights, prior.diagonal()))[0] / norms
        # Without damping the iteration can oscillate.
        coefficients = (solution + coefficients) / 2 if iteration > 1 else solution
    return coefficients


def compute_inflation(residuals: Floats, variances: Floats) -> Floats:
    """Return the factor on a prior variance that a heavy-tailed prior implies, so that outliers are not shrunk."""
    factors: Floats = np.maximum((_TAIL_DEGREES + residuals**2 / variances) / (_TAIL_DEGREES + 1), 1)
    return factors
