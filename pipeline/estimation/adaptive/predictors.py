"""Prior means from the protected counts of the release's other tables, with weights learned from the measurements."""

from typing import NamedTuple

import numpy as np
lazy from scipy import sparse

from geography.arrays import Floats, Ints
from pipeline.estimation.adaptive.problem import AreaLinks, SparseMatrix

_RESPONSE_DEVIATIONS = 2.0  # a smaller total is mostly noise, and counts as 0 when rates are learned
_PSEUDOCOUNT = 100.0  # members of each group who are taken to be distributed like the population
_POPULATION_WEIGHT = 0.05
_RATE_ITERATIONS = 30


class Predictors(NamedTuple):
    """Protected counts in the areas of one level.

    Attributes:
        populations: The totals of persons, of shape [area].
        categories: The counts of single categories, such as a race, of shape [area, category].
    """

    populations: Ints
    categories: SparseMatrix


def compute_population_shares(children: Predictors, parents: Predictors, link: AreaLinks) -> Floats:
    """Return each area's smoothed share of its parent's population."""
    shares: Floats = (children.populations + 1) / (
        parents.populations + np.bincount(link.parents, minlength=len(link.is_covered))
    )[link.parents]
    return shares


def predict_shares(
    values: Floats, variances: Floats, children: Predictors, parents: Predictors, link: AreaLinks
) -> Floats:
    """Return each area's expected share of a group's count in its parent, from the noisy totals `values`.

    A group has its own rate in each category. The rates for the even areas are learned from the odd ones and the
    reverse, so that no prior is fitted to the measurement that it is combined with. All shapes are [group, area].
    """
    population_shares = compute_population_shares(children, parents, link)
    shares = np.tile(population_shares, (len(values), 1))
    responses = np.where(values > _RESPONSE_DEVIATIONS * np.sqrt(variances), values, 0)
    responses += _PSEUDOCOUNT * children.populations / max(children.populations.sum(), 1)
    for parity in range(2 if children.categories.shape[1] else 0):
        predicted, training = slice(parity, None, 2), slice(1 - parity, None, 2)
        rates = _learn_rates(responses[:, training].T, children.categories[training], link.parents[training])
        parent_sums = (parents.categories @ rates)[link.parents[predicted]]
        fitted = (children.categories[predicted] @ rates / np.maximum(parent_sums, 1e-30)).T
        shares[:, predicted] += (1 - _POPULATION_WEIGHT) * (parent_sums.T > 0) * (fitted - shares[:, predicted])
    sums = np.where(link.is_covered, link.sum_children(shares), 1)
    normalised: Floats = shares / sums[:, link.parents]
    return normalised


def _learn_rates(responses: Floats, categories: sparse.csr_array, parents: Ints) -> Floats:
    """Return the rates, [category, group], that maximise the multinomial likelihood of `responses` among siblings."""
    indices = np.arange(len(parents))
    membership = sparse.csr_array(
        (np.ones(len(parents)), (parents, indices)), shape=(parents.max(initial=0) + 1, len(parents))
    )
    parent_categories, parent_responses = membership @ categories, membership @ responses
    rates = np.ones((categories.shape[1], responses.shape[1]))
    for _ in range(_RATE_ITERATIONS):
        observed = categories.T @ (responses / (categories @ rates + 1e-30))
        expected = parent_categories.T @ (parent_responses / (parent_categories @ rates + 1e-30))
        rates *= (observed + 1e-9) / (expected + 1e-9)
    return rates
