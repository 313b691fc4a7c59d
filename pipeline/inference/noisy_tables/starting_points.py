"""Starts each chain near a mode of the posterior, which warm-up alone would not reach from a vague prior."""

from collections.abc import Callable
from typing import Any

import numpy as np

from geography.arrays import Floats
from pipeline.inference.noisy_tables.prior import Prior, call_model, compute_log_priors, draw_parameters
from pipeline.inference.noisy_tables.table import NoisyTable

_CANDIDATE_COUNT = 32  # draws from the prior for each chain
_SCORING_STEPS = 25
_STEP_LENGTHS = np.append(0.25 ** np.arange(7), 0)
_DIFFERENCE = 1e-6  # of the prior's interquartile range


class ModeSearch:
    """Fisher scoring of a quasi-likelihood whose variance is the model's mean plus the variance of the noise.

    Attributes:
        parameters: The result for each chain, of shape [chain, parameter]. Each starts from its own prior draws, so
            R-hat can still detect a second mode.
    """

    def __init__(
        self,
        noisy: NoisyTable,
        prior: Prior,
        model: Callable[..., Any],
        chain_count: int,
        generator: np.random.Generator,
    ) -> None:
        self._prior, self._model = prior, model
        self._published, self._variances = noisy.counts.reshape(-1), noisy.variances.reshape(-1) + 0.01
        candidates = draw_parameters(prior, _CANDIDATE_COUNT * chain_count, generator)
        lower, self._medians, upper = np.quantile(candidates, [0.25, 0.5, 0.75], axis=0)
        self._spreads = upper - lower
        self.parameters = self._select_best(candidates.reshape(_CANDIDATE_COUNT, chain_count, -1))
        for _ in range(_SCORING_STEPS):
            means, jacobians = self._linearise_model()
            variances = means + self._variances
            scores = np.matvec(jacobians, (self._published - means) / variances)
            steps = np.matvec(self._compute_covariances(jacobians, variances), scores)
            self.parameters = self._select_best(self.parameters + _STEP_LENGTHS[:, None, None] * steps)

    def compute_step_factors(self) -> Floats:
        """Return Metropolis step factors [2, chain, parameter, parameter]: given the counts, and moving with them."""
        means, jacobians = self._linearise_model()
        covariances = [self._compute_covariances(jacobians, variances) for variances in (means + 0.01, self._variances)]
        values, vectors = np.linalg.eigh(covariances / np.outer(self._spreads, self._spreads))
        factors: Floats = self._spreads[:, None] * vectors * np.sqrt(np.abs(values) * 4 / len(self._prior))[:, :, None]
        return factors

    def _compute_means(self, parameters: Floats) -> Floats:
        return call_model(self._model, self._prior, parameters, len(self._published))

    def _select_best(self, candidates: Floats) -> Floats:
        """Return each chain's best of `candidates` [candidate, chain, parameter]. The last must be in the support."""
        objectives = np.array([compute_log_priors(self._prior, parameters) for parameters in candidates])
        for parameters, objective in zip(candidates, objectives, strict=True):
            shifted = self._compute_means(np.where(np.isfinite(objective)[:, None], parameters, candidates[-1]))
            shifted += self._variances
            objective += (np.maximum(self._published + self._variances, 0) * np.log(shifted) - shifted).sum(axis=1)
        best: Floats = candidates[objectives.argmax(axis=0), np.arange(candidates.shape[1])]
        return best

    def _linearise_model(self) -> tuple[Floats, Floats]:
        """Return the means, and their derivatives [chain, parameter, cell] by steps that stay in the support."""
        means = self._compute_means(self.parameters)
        steps = np.copysign(_DIFFERENCE * self._spreads, self._medians - self.parameters)
        changes = [self._compute_means(self.parameters + steps * unit) - means for unit in np.eye(len(self._prior))]
        return means, np.stack(changes, axis=1) / steps[:, :, None]

    def _compute_covariances(self, jacobians: Floats, variances: Floats) -> Floats:
        scaled = jacobians * self._spreads[:, None]
        information = scaled / variances[..., None, :] @ scaled.mT + np.eye(len(self._prior))
        covariances: Floats = np.linalg.pinv(information, hermitian=True) * np.outer(self._spreads, self._spreads)
        return covariances
