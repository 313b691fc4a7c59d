"""Bounds on regression coefficients where an amount is known only to lie in an interval (Manski and Tamer, 2002).

They assume nothing about where in its interval an amount lies.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import ndtri

from geography.arrays import Bools, Floats, Ints
from pipeline.errors import InputError
from pipeline.inference.corrections.gram import invert_gram
from pipeline.inference.corrections.inequalities import MeanInequalities
from pipeline.inference.corrections.public_use import MIN_EFFECTIVE_SIZE, PublicUseFile
from pipeline.inference.corrections.regression import (
    get_outcome,
    parse_formula,
    solve_moments,
    stack_columns,
)
from pipeline.inference.estimates import Estimates, build_rows, compute_critical_value, solve_critical_values
from pipeline.runtime.paths import StrPath

_MAX_CELLS = 200
_MISFIT_FACTOR = 1.25  # times the least slack, so that a poor fit gives no empty or single-point interval
_FIT_LEVEL = 0.999  # of the test that refuses a model


class _Bounds(NamedTuple):
    """The terms, and their bounds and confidence limits, each of shape [2, term]."""

    names: list[str]
    bounds: Floats
    limits: Floats


def bound_regression(
    release: StrPath, formula: str, *, limits: tuple[float, float] = (-np.inf, np.inf), confidence: float = 0.9
) -> Estimates:
    """Bound the coefficients of a linear regression in which one amount was banded or top-coded.

    Args:
        release: A release directory, or a copy of its public directory.
        formula: Such as "income ~ sex". If the banded amount is a term, the others must be categorical, and the
            conditional mean must be linear.
        limits: The least and greatest value that the amount can have. An open band of a response needs them.
        confidence: The confidence level of the intervals, each for the true coefficient.
    """
    compute_critical_value(confidence)
    response, terms = parse_formula(formula)
    file = PublicUseFile.from_release(release, [response, *terms])
    amounts = [name for name in (*terms, response) if name in file.design.sections.amounts]
    if (amount := next(filter(file.is_perturbed, amounts), None)) is None:
        raise InputError("no amount of the formula was banded or top-coded. Use fit_regression")
    bands = file.get_bands(amount)
    lower, upper = bands.find_true_intervals(bands.lower, bands.upper)
    intervals = np.array([np.maximum(lower, limits[0]), np.minimum(upper, limits[1])])
    if invalid_count := int((~(intervals[0] <= intervals[1])).sum()):
        raise InputError(f"{invalid_count:,} records have {amount} outside limits = {limits}. Widen them")
    if amount != response:
        others = [term for term in terms if term != amount]
        names, bounds, (low, high) = _bound_by_regressor(file, response, others, amount, intervals, confidence)
    elif np.isinf(intervals).any():
        raise InputError(f"{amount} has an open band, so the bounds are infinite. Give limits=(least, greatest)")
    else:
        names, bounds, (low, high) = _bound_by_response(file, terms, intervals, confidence)
    rows = build_rows(names, low=low, high=high, lower_bound=bounds[0], upper_bound=bounds[1])
    return Estimates(rows, "Manski-Tamer bounds", confidence, {"record_count": len(lower)})


def _bound_by_response(file: PublicUseFile, terms: Sequence[str], intervals: Floats, confidence: float) -> _Bounds:
    """Least squares is linear in the response, so each extreme puts every response at one end of its interval."""
    variables, weights = [file.get_exact_variable(term) for term in terms], file.weights
    names, columns = stack_columns(variables, len(weights))
    multipliers = columns @ invert_gram(columns.T * weights @ columns)
    is_raising = multipliers > 1e-9 * np.abs(multipliers).max(axis=0)
    bounds, influences = np.empty((2, len(names))), np.empty((2, len(weights), len(names)))
    for side, index in product(range(2), range(len(names))):
        fit = solve_moments(np.where(is_raising[:, index], intervals[side], intervals[1 - side]), variables, file)
        bounds[side, index], influences[side, :, index] = fit.coefficients[index], fit.influences[:, index]
    errors = np.sqrt([np.diag(file.compute_covariance(item)) for item in influences])
    normal_values = solve_critical_values(bounds, errors, confidence)
    margins = errors * [file.widen_critical_values(normal_values, item) for item in influences]
    return _Bounds(names, bounds, bounds + [[-1], [1]] * margins)


def _bound_by_regressor(
    file: PublicUseFile, response: str, terms: Sequence[str], amount: str, intervals: Floats, confidence: float
) -> _Bounds:
    """Each cell's mean response lies between the model's values at the two ends of the cell's interval."""
    if continuous := [term for term in terms if term in file.design.sections.amounts]:
        raise InputError(f"beside the banded term {amount}, the terms must be categorical. Drop {continuous[0]}")
    outcome = get_outcome(file, response)
    names, columns = stack_columns([file.get_exact_variable(term) for term in terms], len(outcome))
    cells, groups, sizes = np.unique(np.hstack([columns, intervals.T]), axis=0, return_inverse=True, return_counts=True)
    # An omitted inequality only widens the bounds.
    kept = [int(cell) for cell in np.flatnonzero(sizes >= MIN_EFFECTIVE_SIZE) if _is_large(file, groups == cell)]
    if not 0 < len(kept) <= _MAX_CELLS:
        cause = f"{len(kept):,} combinations of the terms have {MIN_EFFECTIVE_SIZE} or more records"
        raise InputError(f"{cause}, and the bounds need from 1 to {_MAX_CELLS:,}. Use fewer terms, or fit_regression")
    means, covariance = _estimate_means(file, outcome, groups, kept)
    programs = [MeanInequalities(cells[kept], means, covariance, sign) for sign in (1, -1)]
    max_slack = ndtri(1 - (1 - _FIT_LEVEL) / (2 * len(kept)))  # by Bonferroni's inequality
    if not (programs := [program for program in programs if program.least_slack <= max_slack]):
        raise InputError(f"the mean of {response} is not linear in the terms, wherever {amount} lies. Change the terms")
    min_slack = _MISFIT_FACTOR * min(program.least_slack for program in programs) + 1e-6
    extremes = np.empty((2, 2, len(names) + 1))  # [bound or limit, side, coefficient]
    for (side, direction), index in product(enumerate((1, -1)), range(len(names) + 1)):
        minima = [program.project_set(index, direction, confidence, min_slack) for program in programs]
        extremes[:, side, index] = direction * np.min(minima, axis=0)
    bounds = np.sort(extremes[0], axis=0)  # the estimates of a narrow set can cross
    limits = np.array([np.minimum(extremes[1, 0], bounds[0]), np.maximum(extremes[1, 1], bounds[1])])
    return _Bounds([*names, amount], bounds, limits)


def _is_large(file: PublicUseFile, is_selected: Bools) -> bool:
    return file.compute_effective_size(is_selected) >= MIN_EFFECTIVE_SIZE


def _estimate_means(file: PublicUseFile, outcome: Floats, groups: Ints, cells: Sequence[int]) -> tuple[Floats, Floats]:
    """Return the weighted mean of `outcome` in each of `cells`, which are values of `groups`, and their covariance."""
    if not np.ptp(outcome):
        raise InputError("the response is constant, so its errors are not identified. Use another")
    shares = file.weights / np.maximum(np.bincount(groups, file.weights), 1e-300)[groups]
    means = np.bincount(groups, shares * outcome)
    influences = sparse.csr_array((shares * (outcome - means[groups]), (groups, file.sampling_units)))[cells]
    covariance = (influences @ influences.T).toarray()
    # A rare outcome can be constant in a cell, whose own variance would then make its mean exact.
    is_constant = np.diag(covariance) < 1e-20 * outcome.var()
    return means[cells], covariance + np.diag(is_constant * outcome.var() * np.bincount(groups, shares**2)[cells])
