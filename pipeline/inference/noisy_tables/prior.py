"""What both samplers share: the user's prior, the call of their model, and the summary of the draws."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import polars as pl

from geography.arrays import Floats
from pipeline.errors import InputError
from pipeline.inference.estimates import build_rows

type Prior = Mapping[str, Any]  # a frozen distribution of `scipy.stats` for each parameter, by name


def draw_parameters(prior: Prior, size: int, generator: np.random.Generator) -> Floats:
    """Return independent draws from `prior`, of shape [draw, parameter]."""
    if not prior or not all(hasattr(distribution, "rvs") for distribution in prior.values()):
        raise InputError('prior needs a scipy.stats distribution for each parameter, such as {"p": stats.beta(1, 1)}')
    return np.column_stack([item.rvs(size=size, random_state=generator) for item in prior.values()])


def compute_log_priors(prior: Prior, parameters: Floats) -> Floats:
    """Return the log density of each row of `parameters`, which is minus infinity outside the support."""
    pairs = zip(prior.values(), parameters.T, strict=True)
    log_priors: Floats = np.sum([distribution.logpdf(values) for distribution, values in pairs], axis=0)
    return np.where(np.isfinite(log_priors), log_priors, -np.inf)


def call_model(model: Callable[..., Any], prior: Prior, parameters: Floats, cell_count: int) -> Floats:
    """Return the result of `model`, of shape [draw, cell]. It gets each parameter by name, with shape [draw, 1]."""
    values = np.array(model(**dict(zip(prior, parameters.T[:, :, None], strict=True))), float)
    if values.shape[:1] != (len(parameters),) or values.size != len(parameters) * cell_count:
        cause = f"the model returned shape {values.shape} for {len(parameters):,} draws"
        raise InputError(f"{cause}. Return a row for each draw, with the {cell_count:,} cells of the selected areas")
    if not (np.isfinite(values) & (values >= 0)).all():
        raise InputError("the model returned a negative or non-finite value. Restrict the prior to valid parameters")
    return values.reshape(len(parameters), cell_count)


def summarise_draws(prior: Prior, draws: Floats, confidence: float, **columns: Floats) -> tuple[pl.DataFrame, ...]:
    """Return the rows of posterior means, deviations and equal-tailed intervals, and `draws` as a frame."""
    low, high = np.quantile(draws, [(1 - confidence) / 2, (1 + confidence) / 2], axis=0)
    moments = {"estimate": draws.mean(axis=0), "standard_error": draws.std(axis=0, ddof=1)}
    rows = build_rows(list(prior), **moments, low=low, high=high, **columns)
    return rows, pl.DataFrame(draws, list(prior), orient="row")
