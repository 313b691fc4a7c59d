"""Data augmentation MCMC (Ju, Awan, Gong and Rao, 2022), for true counts that are Poisson given the parameters.

The chain alternates between the parameters given the true counts, and the true counts given the parameters and the
published table. The second step replaces some of a cell's records by draws from the model, and accepts by the ratio of
the noise's probabilities alone. Those two steps mix slowly where the noise exceeds the Poisson variation, so a third
moves the parameters and the counts together.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.special import xlogy

from geography.arrays import Floats, Ints
from pipeline.errors import InputError
from pipeline.inference.estimates import Estimates, compute_critical_value
from pipeline.inference.noisy_tables.convergence import diagnose_chains
from pipeline.inference.noisy_tables.prior import Prior, call_model, compute_log_priors, summarise_draws
from pipeline.inference.noisy_tables.starting_points import ModeSearch
from pipeline.inference.noisy_tables.table import NoisyTable
from pipeline.runtime.paths import StrPath

_CHAIN_COUNT = 16
_TARGET_ACCEPTANCE = 0.3
_MAX_CELLS = 100_000
_MAX_MEAN = 1e15  # numpy can draw no larger count, and no published one is near it
_MAX_R_HAT, _MIN_EFFECTIVE_DRAWS = 1.05, 100


def sample_mcmc(
    release: StrPath,
    table: str,
    prior: Prior,
    means: Callable[..., Any],
    *,
    level: str | None = None,
    areas: Sequence[str] | str = (),
    draws: int = 16_000,
    seed: int | None = None,
    confidence: float = 0.9,
) -> Estimates:
    """Sample the posterior of a Poisson model of the true counts. It warns if the chains have not converged.

    Args:
        release: A release by `noise`, or by `topdown` with published measurements.
        table: The name of a table or, under TopDown, a measured query.
        prior: A frozen continuous distribution of `scipy.stats` for each parameter, by name.
        means: Takes each parameter by name, with shape [draw, 1]. Returns the expected true counts, of shape
            [draw, cell]: the cells of each area in turn, without margins.
        level: One of the table's levels. Defaults to the first.
        areas: Area codes. Defaults to all areas of `level`, sorted by code.
        draws: The number of draws to return, from 16 chains. Half as many come first, as warm-up.
        seed: Makes the draws reproducible.
        confidence: The probability of the posterior intervals.
    """
    compute_critical_value(confidence)
    if (length := -(-draws // _CHAIN_COUNT)) < 10:
        raise InputError(f"draws must be {10 * _CHAIN_COUNT} or more, not {draws}")
    if discrete := [name for name, distribution in prior.items() if not hasattr(distribution, "logpdf")]:
        raise InputError(f"prior: {discrete[0]} needs a continuous scipy.stats distribution. Use one, or sample_abc")
    noisy = NoisyTable.from_release(release, table, level, areas)
    if noisy.counts.size > _MAX_CELLS:
        raise InputError(f"the selection has {noisy.counts.size:,} cells; the limit is {_MAX_CELLS:,}. Use fewer areas")
    chains = _Chains(noisy, prior, means, np.random.default_rng(seed))
    for iteration in range(length // 2):
        chains.advance_state(adaptation_rate=min(0.5, len(prior) * (iteration + 1) ** -0.6))
    history = np.stack([chains.advance_state() for _ in range(length)], axis=1)  # [chain, draw, parameter]
    r_hats, effective_draws = np.transpose([diagnose_chains(values) for values in history.transpose(2, 0, 1)])
    rows, frame = summarise_draws(
        prior, history.reshape(-1, len(prior)), confidence, r_hat=r_hats, effective_draws=effective_draws
    )
    diagnostics = {"max_r_hat": float(r_hats.max()), "min_effective_draws": float(effective_draws.min())}
    if r_hats.max() > _MAX_R_HAT or effective_draws.min() < _MIN_EFFECTIVE_DRAWS:
        cause = f"R-hat is {r_hats.max():.3f}, with {effective_draws.min():.0f} effective draws"
        warnings.warn(f"the chains have not converged: {cause}. Raise draws", RuntimeWarning, stacklevel=2)
    return Estimates(rows, "Data augmentation MCMC", confidence, diagnostics, frame)


class _Chains:
    """The state of all chains. Each array has the chain as its first axis."""

    def __init__(self, noisy: NoisyTable, prior: Prior, model: Callable[..., Any], generator: np.random.Generator):
        self._prior, self._model, self._generator = prior, model, generator
        self._compute_log_likelihoods, self._published = noisy.create_likelihood(), noisy.counts.reshape(-1)
        self._noise_variances = noisy.variances.reshape(-1)
        search = ModeSearch(noisy, prior, model, _CHAIN_COUNT, generator)
        self._parameters, self._step_factors = search.parameters, search.compute_step_factors()
        self._means = call_model(model, prior, self._parameters, len(self._published))
        self._log_priors = compute_log_priors(prior, self._parameters)
        shares = self._means / (self._means + self._noise_variances + 1e-9)
        self._counts = np.rint(self._means + shares * (self._published - self._means)).clip(min=0).astype(np.int64)

    def advance_state(self, adaptation_rate: float = 0) -> Floats:
        """Update the counts and then the parameters, and return the parameters."""
        for moves_counts, factors in zip((False, True), self._step_factors, strict=True):
            self._update_counts()
            normals = self._generator.standard_normal(self._parameters.shape)
            probabilities = self._update_parameters(steps := np.matvec(factors, normals), moves_counts=moves_counts)
            if adaptation_rate:  # robust adaptive Metropolis, as a rank-one update of each factor
                growth = np.sqrt(1 + adaptation_rate * (probabilities - _TARGET_ACCEPTANCE)) - 1
                directions = normals * (growth / (normals**2).sum(axis=1))[:, None]
                factors += steps[:, :, None] * directions[:, None, :]
        return self._parameters

    def _update_counts(self) -> None:
        generator, means = self._generator, self._means
        shares = np.minimum(generator.uniform(0.2, 2) * (self._noise_variances + 0.5) / np.maximum(means, 1e-300), 1)
        counts, log_ratios = self._propose_counts(1 - shares, shares * means)
        self._counts = np.where(generator.exponential(size=means.shape) > -log_ratios, counts, self._counts)

    def _propose_counts(self, kept_shares: Floats, added_means: Floats) -> tuple[Ints, Floats]:
        """Return the counts after thinning them and adding records, and each cell's log ratio of noise probabilities.

        This is reversible between two Poisson distributions, whose probabilities therefore cancel in the acceptance.
        """
        counts = self._generator.binomial(self._counts, kept_shares) + self._generator.poisson(added_means)
        after, before = self._compute_log_likelihoods(np.array([counts, self._counts]))
        return counts, after - before

    def _update_parameters(self, steps: Floats, *, moves_counts: bool) -> Floats:
        """Make one Metropolis step, and return each chain's probability of acceptance."""
        log_priors = compute_log_priors(self._prior, self._parameters + steps)
        # The model need not be defined outside the prior's support.
        proposals = self._parameters + steps * np.isfinite(log_priors)[:, None]
        means = call_model(self._model, self._prior, proposals, len(self._published))
        if moves_counts:
            kept_shares = np.minimum(means, self._means) / np.maximum(self._means, 1e-300)
            counts, log_ratios = self._propose_counts(kept_shares, (means - self._means).clip(0, _MAX_MEAN))
        else:
            counts = self._counts
            log_ratios = xlogy(counts, means) - xlogy(counts, self._means) - means + self._means
        probabilities: Floats = np.exp(np.minimum(log_ratios.sum(axis=1) + log_priors - self._log_priors, 0))
        is_accepted = self._generator.random(_CHAIN_COUNT) < probabilities
        self._parameters = np.where(is_accepted[:, None], proposals, self._parameters)
        self._means = np.where(is_accepted[:, None], means, self._means)
        self._counts = np.where(is_accepted[:, None], counts, self._counts)
        self._log_priors = np.where(is_accepted, log_priors, self._log_priors)
        return probabilities
