"""Convergence diagnostics of Markov chains: rank-normalised split R-hat and effective sample size (Vehtari, 2021)."""

import numpy as np
from scipy.special import ndtri
from scipy.stats import rankdata

from geography.arrays import Floats


def diagnose_chains(chains: Floats) -> tuple[float, float]:
    """Return R-hat, for location or scale, and the bulk effective number of draws. `chains` is [chain, draw]."""
    halves = chains[:, chains.shape[1] % 2 :].reshape(2 * len(chains), -1)
    if not np.ptp(halves, axis=1).any():
        return np.inf, 0.0
    scores, folded_scores = _normalise_ranks(halves), _normalise_ranks(np.abs(halves - np.median(halves)))
    r_hat = max(np.sqrt(np.divide(*_compute_variances(values))) for values in (scores, folded_scores))
    (total, within), length = _compute_variances(scores), halves.shape[1]
    spectrum = np.abs(np.fft.rfft(scores - scores.mean(axis=1, keepdims=True), 2 * length)) ** 2
    autocovariances = np.fft.irfft(spectrum)[:, : length - length % 2].mean(axis=0) / (length - 1)
    pair_sums = (1 - (within - autocovariances) / total).reshape(-1, 2).sum(axis=1)
    # Geyer's initial monotone sequence, which ends at the first sum that is not positive.
    autocorrelation_time = 2 * np.minimum.accumulate(pair_sums).clip(min=0).sum() - 1
    return float(r_hat), float(halves.size / max(autocorrelation_time, 1))


def _normalise_ranks(values: Floats) -> Floats:
    scores: Floats = ndtri((rankdata(values).reshape(values.shape) - 3 / 8) / (values.size + 1 / 4))
    return scores


def _compute_variances(chains: Floats) -> tuple[float, float]:
    """Return the estimate of the posterior variance from all chains, and the mean variance within one."""
    within = max(float(chains.var(axis=1, ddof=1).mean()), 1e-300)
    return within * (1 - 1 / chains.shape[1]) + float(chains.mean(axis=1).var(ddof=1)), within
