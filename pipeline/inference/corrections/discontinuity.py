"""Regression discontinuity and kink designs whose running variable was redrawn with known probabilities.

A redrawn record lies on the wrong side of the cutoff, so a sharp design looks fuzzy and its jump shrinks (Abowd and
Schmutte, 2015). Weighting each record by the inverse of the transition matrix restores the moments at each true value.
"""

import math

import numpy as np

from geography.arrays import Floats, Ints
from pipeline.errors import InputError
from pipeline.inference.corrections.gram import CorrectedGram, invert_gram
from pipeline.inference.corrections.public_use import PublicUseFile
from pipeline.inference.corrections.regression import get_outcome
from pipeline.inference.estimates import Estimates, compute_critical_value
from pipeline.runtime.paths import StrPath

_MIN_FIRST_STAGE_F = 10  # below it, the ratio of the two changes is far from normal


def fit_discontinuity(
    release: StrPath,
    outcome: str,
    running: str,
    *,
    cutoff: float,
    bandwidth: float,
    kink: bool = False,
    treatment: str | None = None,
    confidence: float = 0.9,
) -> Estimates:
    """Estimate the change in `outcome` at `cutoff`, by a linear fit on each side.

    Args:
        release: A release directory, or a copy of its public directory.
        outcome: An amount, or a variable with two categories.
        running: An attribute with numeric codes, or an amount that no step changed.
        cutoff: The least value of `running` on the upper side.
        bandwidth: The greatest distance from `cutoff` that the fits use.
        kink: Whether to estimate the change in slope of a continuous line, instead of a jump.
        treatment: For a fuzzy design, the variable by whose change that of `outcome` is divided.
        confidence: The confidence level of the interval.
    """
    compute_critical_value(confidence)
    if not (math.isfinite(cutoff) and bandwidth > 0):
        raise InputError(f"cutoff must be finite and bandwidth above 0, not {cutoff} and {bandwidth}")
    responses = [outcome, treatment] if treatment else [outcome]
    file = PublicUseFile.from_release(release, [*responses, running])
    positions, indices, inverse_transitions = _get_running_variable(file, running)
    distances = positions - cutoff
    is_inside, is_above = np.abs(distances) <= bandwidth, distances >= 0
    if min((is_inside & side).sum() for side in (is_above, ~is_above)) < 2:
        raise InputError(f"{running} has fewer than 2 values within the bandwidth on one side of {cutoff:g}. Widen it")
    for side, is_on_side in (("below", ~is_above), ("above", is_above)):
        is_selected = is_inside & is_on_side
        by_published = is_selected if inverse_transitions is None else inverse_transitions @ is_selected > 0.5
        file.validate_sample_size(by_published[indices], f"the bandwidth {side} the cutoff")
    changes = [distances * is_above] if kink else [distances * is_above, is_above]
    basis = np.column_stack([np.ones(len(distances)), distances, *changes]) * is_inside[:, None]

    def estimate_by_record(values: Floats) -> Floats:
        """Return each record's unbiased estimate of `values` [position, column] at its true position."""
        return (values if inverse_transitions is None else inverse_transitions @ values)[indices]

    def multiply_terms(vector: Floats) -> Floats:
        return file.weights[:, None] * estimate_by_record(basis * (basis @ vector)[:, None])

    totals = np.bincount(indices, file.weights, len(positions if inverse_transitions is None else inverse_transitions))
    totals = totals if inverse_transitions is None else totals @ inverse_transitions
    gram = CorrectedGram(file, estimate_by_record(basis), invert_gram(basis.T * totals @ basis), multiply_terms)
    if is_perturbed := file.is_perturbed(running):
        gram.validate_precision(running, [basis.shape[1] - 1])
    effects, influences = [], []
    for name in responses:
        coefficients, record_influences = gram.solve_equations(get_outcome(file, name))
        effects.append(coefficients[-1] - (gram.estimate_bias(record_influences)[-1] if is_perturbed else 0))
        influences.append(record_influences[:, -1])
    effect, influence = effects[0], influences[0]
    if treatment:
        covariance = file.compute_covariance(np.column_stack(influences))
        if effects[1] ** 2 <= _MIN_FIRST_STAGE_F * covariance[1, 1]:
            cause = f"the change of {treatment} at the cutoff has an F statistic below {_MIN_FIRST_STAGE_F}"
            raise InputError(f"{cause}, so its effect is not identified. Widen bandwidth, or drop treatment")
        # Beale's ratio estimator, which has no bias of order 1 / size.
        effect = (effects[0] * effects[1] + covariance[0, 1]) / (effects[1] ** 2 + covariance[1, 1])
        influence = (influences[0] - effect * influences[1]) / effects[1]
    term = treatment or ("kink" if kink else "jump")
    rows = file.build_rows([term], np.array([effect]), influence[:, None], confidence)
    return Estimates(rows, "Local linear regression with corrected moments", confidence, {"record_count": len(indices)})


def _get_running_variable(file: PublicUseFile, name: str) -> tuple[Floats, Ints, Floats | None]:
    """Return the true positions, each record's published index, and any weights [published index, position]."""
    if name in file.design.sections.amounts:
        if file.is_perturbed(name):
            cause = f"a step changed the amount {name} in every record, so none is known to be beside the cutoff"
            raise InputError(f"{cause}. The correction needs an attribute that pram redrew")
        positions, indices = np.unique(file.rows[name].to_numpy().astype(float), return_inverse=True)
        return positions, indices, None
    labels, indices, weights = file.get_categories(name)
    try:
        positions = np.array(labels, float)
    except ValueError:
        raise InputError(f"the running variable {name} has categories that are not numbers. Use another") from None
    return positions, indices, weights
