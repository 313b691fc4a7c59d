"""A conditional logit model, which ranks each target's candidates by a linear function of their features."""

import numpy as np

from geography.arrays import Bools, Floats, Ints, compute_offsets

_PENALTY = 4.0  # the precision of each weight's Gaussian prior
_MAX_NEWTON_STEPS, _MAX_HALVINGS = 20, 20
_TOLERANCE = 1e-3  # the predicted fall of the loss, per target, below which the fit has converged


def fit_weights(features: Floats, sizes: Ints, is_correct: Bools, prior_weights: Floats) -> Floats:
    """Return the posterior mode of the weights, by Newton's method with step halving.

    Args:
        features: Of shape [candidate, feature], with each target's candidates adjacent.
        sizes: The number of candidates of each target.
        is_correct: Marks one candidate of each target.
        prior_weights: The mean of the weights' prior.
    """
    if not len(sizes):
        return prior_weights
    starts, owners = compute_offsets(sizes)[:-1], np.repeat(np.arange(len(sizes)), sizes)
    differences = features - features[is_correct][owners]
    is_used = differences.any(axis=0)
    differences, prior = np.ascontiguousarray(differences[:, is_used]), prior_weights[is_used]

    def compute_loss(weights: Floats) -> tuple[float, Floats]:
        scores = (differences @ weights.astype(np.float32)).astype(float)
        maxima = np.maximum.reduceat(scores, starts)
        masses = np.exp(np.maximum(scores - maxima[owners], -30))  # smaller ones would be slow subnormal float32
        totals = np.add.reduceat(masses, starts)
        loss = (maxima + np.log(totals)).sum() + _PENALTY / 2 * ((weights - prior) ** 2).sum()
        return loss, (masses / totals[owners]).astype(np.float32)

    weights = prior.copy()
    loss, probabilities = compute_loss(weights)
    for _ in range(_MAX_NEWTON_STEPS):
        means = np.add.reduceat(differences * probabilities[:, None], starts)
        centred = (differences - means[owners]) * np.sqrt(probabilities)[:, None]
        gradient = means.sum(axis=0, dtype=float) + _PENALTY * (weights - prior)
        step = np.linalg.solve(centred.T @ centred + _PENALTY * np.eye(len(weights)), gradient)
        if gradient @ step / 2 < _TOLERANCE * len(sizes):
            break
        for halving in range(_MAX_HALVINGS):
            new_loss, new_probabilities = compute_loss(new_weights := weights - step / 2**halving)
            if new_loss < loss:
                weights, loss, probabilities = new_weights, new_loss, new_probabilities
                break
    result = prior_weights.copy()
    result[is_used] = weights
    return result


def select_best(scores: Floats, starts: Ints) -> Ints:
    """Return the index of the first highest score in each segment of `scores`. `starts` ends with their length."""
    maxima = np.repeat(np.maximum.reduceat(scores, starts[:-1]), np.diff(starts))
    indices = np.flatnonzero(scores == maxima)
    return indices[np.searchsorted(indices, starts[:-1])]
