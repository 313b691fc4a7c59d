"""Linear regression by corrected moments, for variables under noise, PRAM, rounding or split sampling.

The errors of different variables are independent, so a product of two is already unbiased. Only each variable's
products with itself need a correction. The normal equations are then unbiased estimating equations.
"""

from collections.abc import Sequence
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np

from geography.arrays import Floats
from pipeline.errors import InputError
from pipeline.inference.combining import combine
from pipeline.inference.corrections.gram import CorrectedGram, invert_gram
from pipeline.inference.corrections.imaginary_noise import simulate_bias
from pipeline.inference.corrections.public_use import PublicUseFile, Variable
from pipeline.inference.estimates import Estimates, build_rows, compute_critical_value
from pipeline.runtime.paths import StrPath
from pipeline.steps.error_models import Heaping

_MAX_LEVERAGE = 0.9  # that of a record under noise, or of a household, can exceed 1


class Fit(NamedTuple):
    """A solution of the corrected normal equations.

    Attributes:
        names: Those of the columns.
        coefficients: One for each column.
        influences: The change in them if a record is left out, of shape [record, column].
    """

    names: list[str]
    coefficients: Floats
    influences: Floats


def fit_regression(
    release: StrPath, formula: str, *, keep_limits: bool = False, smooth: bool = False, confidence: float = 0.9
) -> Estimates:
    """Estimate the linear regression that the true records would give, from a public-use file.

    Args:
        release: A release directory, or a copy of its public directory.
        formula: Such as "income ~ hours + sex". The response is an amount, or has two categories.
        keep_limits: Whether to model a top-coded or bottom-coded amount as it is, instead of refusing it.
        smooth: Whether to assume that no amount is heaped on round numbers. The file cannot show that, so
            otherwise a rounded or banded amount gives `lower_bound` and `upper_bound` too, and intervals around both.
        confidence: The confidence level of the intervals.
    """
    compute_critical_value(confidence)
    response, terms = parse_formula(formula)
    file = PublicUseFile.from_release(release, [response, *terms], allow_synthesis=True)
    if file.synthesis_type and (perturbed := list(filter(file.is_perturbed, [response, *terms]))):
        raise InputError(f"{perturbed[0]} was perturbed in a synthetic file, and no correction covers both. Drop it")
    fits, variances = [], []
    for copy in file.iterate_copies():
        outcome = get_outcome(copy, response, keep_limits=keep_limits)
        variables = [copy.get_variable(term, keep_limits=keep_limits) for term in terms]
        fits.append(solve_moments(outcome, variables, copy))
        variances.append(np.diag(copy.compute_covariance(fits[-1].influences)))
    names, diagnostics = fits[0].names, {"record_count": len(file.rows) / len(fits)}
    if not file.synthesis_type:
        shifts = None if smooth else _bound_heaping_shifts(file, [response, *terms], fits[0], keep_limits=keep_limits)
        rows = file.build_rows(names, fits[0].coefficients, fits[0].influences, confidence, shifts)
        return Estimates(rows, "Least squares with corrected moments", confidence, diagnostics)
    if any(fit.names != names for fit in fits):
        raise InputError("a category of the model is absent from some synthetic copies. Use a coarser grouping")
    by_term = zip(np.transpose([fit.coefficients for fit in fits]), np.transpose(variances), strict=True)
    estimates, errors, low, high = np.transpose([combine(*pair, file.synthesis_type, confidence) for pair in by_term])
    rows = build_rows(names, estimate=estimates, standard_error=errors, low=low, high=high)
    return Estimates(rows, "Least squares, combined over synthetic copies", confidence, diagnostics)


def _bound_heaping_shifts(file: PublicUseFile, names: Sequence[str], fit: Fit, *, keep_limits: bool) -> Floats:
    """Return the least and greatest change of each coefficient if amounts are heaped. `names[0]` is the response."""
    shifts = np.zeros((2, len(fit.names)))
    for heaped_name in filter(file.depends_on_heaping, names):
        changes = [np.zeros(len(fit.names))]
        for heaping in (Heaping.AT_VALUES, Heaping.AT_EDGES):
            outcome, *variables = (
                file.get_variable(
                    name, keep_limits=keep_limits, heaping=heaping if name == heaped_name else Heaping.NONE
                )
                for name in names
            )
            changes.append(solve_moments(outcome.values[:, 0], variables, file).coefficients - fit.coefficients)
        shifts += [np.min(changes, axis=0), np.max(changes, axis=0)]
    return shifts


def parse_formula(formula: str) -> tuple[str, list[str]]:
    """Return the response and the terms of `formula`. The term 1 is the constant, which every model has."""
    response, _, right_side = formula.partition("~")
    terms = [term.strip() for term in right_side.split("+")]
    if not response.strip() or not all(terms):
        raise InputError(f'the formula {formula!r} is incomplete. Write "y ~ x + z", or "y ~ 1" for a mean')
    return response.strip(), [term for term in terms if term != "1"]


def get_outcome(file: PublicUseFile, name: str, *, keep_limits: bool = False) -> Floats:
    """Return each record's unbiased value of `name`, which must be an amount or have two categories."""
    variable = file.get_variable(name, keep_limits=keep_limits)
    if (column_count := len(variable.names)) != 1:
        raise InputError(
            f"the response {name} has {column_count + 1} categories. Use an amount, or a grouping into two"
        )
    return variable.values[:, 0]


def stack_columns(variables: Sequence[Variable], record_count: int) -> tuple[list[str], Floats]:
    """Return the names and the matrix [record, column] of a constant and `variables`."""
    names = ["constant", *(name for variable in variables for name in variable.names)]
    return names, np.column_stack([np.ones(record_count), *(variable.values for variable in variables)])


def solve_moments(outcome: Floats, variables: Sequence[Variable], file: PublicUseFile) -> Fit:
    """Solve the corrected normal equations of `outcome` on a constant and `variables`."""
    weights, (names, columns) = file.weights, stack_columns(variables, len(outcome))
    matrix, ends = columns.T * weights @ columns, np.cumsum([1, *(len(variable.names) for variable in variables)])
    blocks = zip(starmap(slice, pairwise(ends)), variables, strict=True)
    noisy_blocks = [(block, item) for block, item in blocks if (item.squares != item.values**2).any()]
    for block, variable in noisy_blocks:
        matrix[block, block] = np.diag(weights @ variable.squares)  # no record has two categories

    def multiply_terms(vector: Floats) -> Floats:
        products: Floats = columns * (columns @ vector)[:, None]
        for block, (_, values, squares, _) in noisy_blocks:
            products[:, block] += squares * vector[block] - values * (values @ vector[block])[:, None]
        return weights[:, None] * products

    gram = CorrectedGram(file, columns, inverse := invert_gram(matrix), multiply_terms)
    coefficients, influences = gram.solve_equations(outcome)
    leverages = np.vecdot(columns @ inverse, columns)
    for block, (block_names, values, squares, _) in noisy_blocks:
        gram.validate_precision(block_names[0].partition(" = ")[0], range(block.start, block.stop))
        leverages += squares @ np.diag(inverse)[block] - np.vecdot(values @ inverse[block, block], values)
    leverages = np.bincount(file.sampling_units, weights * leverages)[file.sampling_units].clip(0, _MAX_LEVERAGE)
    influences /= (1 - leverages)[:, None]
    if any(variable.log_variance for variable in variables):
        coefficients -= simulate_bias(gram, noisy_blocks, outcome, coefficients)
    elif noisy_blocks:  # with the leverages this is the jackknife, which leaves less bias for a skewed term
        coefficients -= gram.estimate_bias(influences)
    return Fit(names, coefficients, influences)
