"""Interval regression: the normal linear model of an amount that was banded, top-coded or split-sampled."""

import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import chdtrc, log_ndtr, logsumexp, ndtr

from geography.arrays import Floats
from pipeline.errors import InputError
from pipeline.inference.corrections.gram import invert_gram
from pipeline.inference.corrections.public_use import PublicUseFile
from pipeline.inference.corrections.regression import parse_formula, stack_columns
from pipeline.inference.estimates import Estimates, compute_critical_value
from pipeline.runtime.paths import StrPath

_MIN_WIDTH = 1e-4  # in standard deviations; the probability of a narrower interval would lose precision
_GRADIENT_TOLERANCE = 1e-6
_MAX_HARMLESS_WIDTH = 0.25  # in standard deviations; with only narrower intervals, the fit is that of least squares
_VARIANCE_RIDGE = 0.003  # a cosine of an exact amount has a variance of 0.5
_FIT_LEVEL = 0.001  # of the test that refuses a model


class _Evaluation(NamedTuple):
    """The likelihood at some parameters.

    Attributes:
        log_likelihoods: That of each record.
        scores: Their gradients, of shape [record, parameter].
        hessian: That of the negative weighted sum.
        residuals: The standardised bounds, of shape [2, layer, record].
        layer_shares: Each layer's share of a record's likelihood, of shape [layer, record].
    """

    log_likelihoods: Floats
    scores: Floats
    hessian: Floats
    residuals: Floats
    layer_shares: Floats


class _Fit(NamedTuple):
    """The coefficients followed by sigma, each record's influence on them, and the likelihood there."""

    estimates: Floats
    influences: Floats
    maximum: _Evaluation


def fit_interval_regression(
    release: StrPath, formula: str, *, assume_normal: bool = False, confidence: float = 0.9
) -> Estimates:
    """Fit a linear model with normal errors by maximum likelihood, from the interval that each record shows.

    Args:
        release: A release directory, or a copy of its public directory.
        formula: Such as "income ~ hours + sex" or "log(income) ~ sex". No step may have changed its terms.
        assume_normal: Whether to trust that the errors are normal with one variance. Otherwise a model is refused if
            the file contradicts that, and the interval of the constant allows for heaps on the edges of the bands.
        confidence: The confidence level of the intervals.
    """
    compute_critical_value(confidence)
    response, terms = parse_formula(formula)
    logarithm = re.fullmatch(r"log\(\s*(.*?)\s*\)", response)
    amount = logarithm[1] if logarithm else response
    file = PublicUseFile.from_release(release, [amount, *terms])
    bands = file.get_bands(amount)
    bounds, layer_weights = bands.compute_layers()
    if logarithm and (invalid_count := int((bounds[1, 0] <= 0).sum())):
        raise InputError(f"{invalid_count:,} records have {amount} of 0 or less. Use the model without log")
    is_censored, offsets = np.isinf(bounds[:, 0]).any(axis=0), bands.edge_offsets
    if logarithm:
        layer_weights = layer_weights * (is_positive := bounds[1] > 0)
        bounds = np.where(is_positive, bounds, bounds[:, :1])
        ratios = 1 + offsets / np.where(is_censored | (bounds[0, 0] <= 0), np.inf, bounds[:, 0].clip(0).mean(axis=0))
        offsets = np.log(ratios, out=np.zeros(len(ratios)), where=ratios > 0)
    bounds = bounds + np.reshape([-0.5, 0.5], (2, 1, 1)) / bands.scale
    if logarithm:
        bounds = np.log(bounds, out=np.full_like(bounds, -np.inf), where=bounds > 0)
    names, columns = stack_columns([file.get_exact_variable(term) for term in terms], len(offsets))
    fit = _maximise_likelihood(bounds, layer_weights, columns, file.weights / file.weights.sum())
    diagnostics: dict[str, float] = {"record_count": len(offsets), "censored_count": int(is_censored.sum())}
    shifts = np.zeros((2, len(fit.estimates)))
    if not assume_normal:
        shifts[:, 0] = sorted([0, file.weights @ offsets / max(file.weights @ ~is_censored, 1)])
    rows = file.build_rows([*names, "residual standard deviation"], fit.estimates, fit.influences, confidence, shifts)
    if file.is_perturbed(amount) and np.ptp(fit.maximum.residuals[:, 0], axis=0).max() > _MAX_HARMLESS_WIDTH:
        diagnostics["normality_p_value"] = p_value = _assess_normality(file, fit.maximum, columns)
        if p_value < _FIT_LEVEL and not assume_normal:
            raise InputError(
                f"the errors of {response} are not normal with one variance (p = {p_value:.2g}), so the estimates "
                f"would be biased. Model {amount if logarithm else f'log({amount})'}, use bound_regression, or accept "
                "the bias with assume_normal=True"
            )
    return Estimates(rows, "Interval regression with normal errors", confidence, diagnostics)


def _assess_normality(file: PublicUseFile, fit: _Evaluation, columns: Floats) -> float:
    """Return the p-value of a conditional moment test of the shape of the errors, and of their equal variance.

    The moments are cosines of each error's normal probability. They are bounded, so the test keeps its level in small
    samples, which one of skewness and kurtosis does not.
    """
    low, high = ndtr(fit.residuals)
    cosines = [
        (fit.layer_shares * np.cos(order * np.pi * (low + high) / 2) * np.sinc(order * (high - low) / 2)).sum(axis=0)
        for order in range(1, 5)
    ]
    weights = file.weights[:, None] / file.weights.sum()
    terms = columns[:, 1:] - (weights * columns[:, 1:]).sum(axis=0)
    moments = np.column_stack([*cosines, cosines[1][:, None] * terms / np.sqrt((weights * terms**2).sum(axis=0))])
    # Estimating the parameters removes from the moments their projection on the scores.
    moments -= fit.scores @ np.linalg.lstsq(np.sqrt(weights) * fit.scores, np.sqrt(weights) * moments)[0]
    left, singular_values, _ = np.linalg.svd(file.sum_by_unit(weights * moments), full_matrices=False)
    # Few bands leave a combination of the moments almost constant, with a variance that is from rare bands alone.
    variances = singular_values**2 / (weights**2).sum()
    return float(chdtrc(len(variances), left.sum(axis=0) ** 2 @ (variances / (variances + _VARIANCE_RIDGE))))


def _maximise_likelihood(bounds: Floats, layer_weights: Floats, columns: Floats, weights: Floats) -> _Fit:
    """Fit the model to `bounds` and `layer_weights`, which are like those of `Bands.compute_layers`.

    The log-likelihood is concave in (coefficients, 1) / sigma, so that is what the solver varies.
    """
    edges = bounds[is_finite := np.isfinite(bounds)]
    if len(edges) == 0 or np.ptp(edges) < 1e-9 * np.abs(edges).max():
        raise InputError("the amount has at most two bands, so its scale is not identified. Use bound_regression")
    centre, scale, signs = edges.mean(), edges.std(), np.reshape([-1, 1], (2, 1, 1))
    bounds = (bounds - centre) / scale
    bounds += signs * np.maximum(_MIN_WIDTH - (bounds[1] - bounds[0]), 0) / 2
    whitening = np.linalg.cholesky(invert_gram(columns.T * weights @ columns))
    whitened, finite_bounds = columns @ whitening, np.where(is_finite, bounds, 0)
    log_weights = np.log(layer_weights, out=np.full_like(layer_weights, -np.inf), where=layer_weights > 0)

    @lru_cache(maxsize=1)
    def evaluate_records(*parameters: float) -> _Evaluation:
        residuals = parameters[-1] * bounds - whitened @ parameters[:-1]
        low, high = np.where(residuals[0] > 0, -residuals[::-1], residuals)  # the lower tail has the precision
        log_below = log_ndtr(high)
        by_layer = log_weights + log_below + np.log(-np.expm1(log_ndtr(low) - log_below))
        log_likelihoods = logsumexp(by_layer, axis=0)
        ratios = signs * np.exp(log_weights - residuals**2 / 2 - log_likelihoods) / np.sqrt(2 * np.pi)
        scores = np.column_stack(
            [-whitened * ratios.sum(axis=(0, 1))[:, None], (ratios * finite_bounds).sum(axis=(0, 1))]
        )
        factors = weights * ratios * np.where(is_finite, residuals, 0)
        constant, linear, quadratic = ((factors * finite_bounds**power).sum(axis=(0, 1)) for power in range(3))
        cross = -linear[None] @ whitened
        curvature = np.block([[whitened.T * constant @ whitened, cross.T], [cross, quadratic.sum()]])
        hessian = curvature + scores.T * weights @ scores
        return _Evaluation(log_likelihoods, scores, hessian, residuals, np.exp(by_layer - log_likelihoods))

    def compute_objective(parameters: Floats) -> tuple[float, Floats]:
        if parameters[-1] <= 0:
            return np.inf, np.zeros(len(parameters))
        evaluation = evaluate_records(*parameters)
        return float(-weights @ evaluation.log_likelihoods), -weights @ evaluation.scores

    def compute_hessian(parameters: Floats) -> Floats:
        return evaluate_records(*parameters).hessian if parameters[-1] > 0 else np.eye(len(parameters))

    start = np.append(np.zeros(columns.shape[1]), 1)
    options = {"gtol": _GRADIENT_TOLERANCE}
    result = minimize(compute_objective, start, jac=True, hess=compute_hessian, method="trust-exact", options=options)
    maximum = evaluate_records(*result.x)
    # Where a category lies wholly in an open band, the likelihood flattens out and has no maximum.
    if np.abs(result.jac).max() > 100 * _GRADIENT_TOLERANCE or np.linalg.eigvalsh(maximum.hessian)[0] < 1e-4:
        raise InputError(
            "the likelihood has no maximum, as when a category is wholly top-coded. Use a coarser grouping"
        )
    sigma = scale / result.x[-1]
    estimates = np.append(whitening @ result.x[:-1], 1) * sigma
    jacobian = np.column_stack([np.vstack([whitening * sigma, np.zeros(len(whitening))]), -estimates / result.x[-1]])
    estimates[0] += centre
    return _Fit(estimates, weights[:, None] * maximum.scores @ np.linalg.solve(maximum.hessian, jacobian.T), maximum)
