"""Exact approximate Bayesian computation (Gong, 2022).

A simulated table is accepted with the probability that the noise turns it into the published one, relative to the
greatest such probability. The accepted parameters are independent draws from the exact posterior.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from pipeline.errors import InputError
from pipeline.inference.estimates import Estimates, compute_critical_value
from pipeline.inference.noisy_tables.prior import Prior, call_model, draw_parameters, summarise_draws
from pipeline.inference.noisy_tables.table import NoisyTable
from pipeline.runtime.paths import StrPath

_BATCH_CELLS = 100_000
_MAX_SIMULATED_CELLS = 500_000_000
_OPTIMISTIC_EXTRA_DRAWS = 5  # added to those accepted so far, so that a refusal is not bad luck


def sample_abc(
    release: StrPath,
    table: str,
    prior: Prior,
    simulate: Callable[..., Any],
    *,
    level: str | None = None,
    areas: Sequence[str] | str = (),
    draws: int = 2000,
    seed: int | None = None,
    confidence: float = 0.9,
) -> Estimates:
    """Sample the posterior of any model that can simulate the true counts. It suits a table of a few cells.

    Args:
        release: A release by `noise`, or by `topdown` with published measurements.
        table: The name of a table or, under TopDown, a measured query.
        prior: A frozen distribution of `scipy.stats` for each parameter, by name.
        simulate: Takes a numpy `Generator` and each parameter by name, with shape [draw, 1]. Returns true counts of
            shape [draw, cell]: the cells of each area in turn, without margins.
        level: One of the table's levels. Defaults to the first.
        areas: Area codes. Defaults to all areas of `level`, sorted by code.
        draws: The number of draws to return.
        seed: Makes the draws reproducible.
        confidence: The probability of the posterior intervals.
    """
    compute_critical_value(confidence)
    if draws < 2:
        raise InputError(f"draws must be 2 or more, not {draws}")
    noisy, generator = NoisyTable.from_release(release, table, level, areas), np.random.default_rng(seed)
    compute_log_likelihoods, published = noisy.create_likelihood(), noisy.counts.reshape(-1)
    max_log_weight = compute_log_likelihoods(np.maximum(published, 0)).sum()  # no true count is negative
    batch_size, accepted, accepted_count, proposal_count = max(_BATCH_CELLS // len(published), 1), [], 0, 0
    while accepted_count < draws:
        parameters = draw_parameters(prior, batch_size, generator)
        counts = call_model(partial(simulate, generator), prior, parameters, len(published))
        if (counts % 1).any():
            raise InputError("simulate returned a fraction. Return counts, such as generator.poisson(means)")
        log_ratios = compute_log_likelihoods(counts).sum(axis=1) - max_log_weight
        accepted.append(parameters[generator.random(batch_size) < np.exp(log_ratios)])
        accepted_count, proposal_count = accepted_count + len(accepted[-1]), proposal_count + batch_size
        if proposal_count * len(published) * draws > _MAX_SIMULATED_CELLS * (accepted_count + _OPTIMISTIC_EXTRA_DRAWS):
            cause = (
                f"{accepted_count:,} of {proposal_count:,} simulated tables were accepted, too few for {draws:,} draws"
            )
            raise InputError(f"{cause}. Select fewer cells, narrow the prior, or use sample_mcmc")
    rows, frame = summarise_draws(prior, np.concatenate(accepted)[:draws], confidence)
    diagnostics = {"acceptance_rate": accepted_count / proposal_count}
    return Estimates(rows, "Exact approximate Bayesian computation", confidence, diagnostics, frame)
