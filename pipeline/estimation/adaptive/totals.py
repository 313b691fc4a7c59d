"""Pools the measurements of each group's total over the stages, the levels and the two groups of a code set."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from geography.arrays import Floats, Ints, apportion_totals, compute_offsets
from pipeline.estimation.adaptive.allocation import split_in_two
from pipeline.estimation.adaptive.dispersion import compute_inflation, fit_variance_terms
from pipeline.estimation.adaptive.posterior import ParentTotals, TotalLikelihood, compute_posterior
from pipeline.estimation.adaptive.predictors import Predictors, compute_population_shares, predict_shares
from pipeline.estimation.adaptive.problem import (
    MARGIN_DEVIATIONS,
    MIN_VARIANCE,
    AreaLinks,
    GroupPairs,
    LevelMeasurements,
)

_SHARE_PSEUDOCOUNT = 20.0  # a small area's "alone" share is smoothed towards that of its parent


class Totals(NamedTuple):
    """The estimated totals of one level, of shape [code set, area]. A set with one group has no inner group.

    Attributes:
        outer: The counts of the outer groups.
        inner: The counts of the inner groups, or 0.
        outer_half_widths: The half-widths of the 90% intervals of `outer`.
        inner_half_widths: Those of `inner`.
        means: The posterior means of the outer groups.
        inner_shares: The smoothed ratio of the inner group to the outer one.
    """

    outer: Ints
    inner: Ints
    outer_half_widths: Floats
    inner_half_widths: Floats
    means: Floats
    inner_shares: Floats


def estimate_totals(
    measurements: Sequence[LevelMeasurements],
    links: Sequence[AreaLinks],
    pairs: GroupPairs,
    predictors: Sequence[Predictors],
) -> list[Totals]:
    """Return the totals of each level, the root first."""
    levels: list[Totals] = []
    for index, (values, variances) in enumerate(_pool_upward(measurements, links)):
        is_paired = (pairs.inner >= 0)[:, None]
        outer = TotalLikelihood(values[pairs.outer], variances[pairs.outer])
        inner = TotalLikelihood(values[pairs.inner] * is_paired, np.where(is_paired, variances[pairs.inner], np.inf))
        if (parent_level := links[index].parent_level) is None:
            levels.append(_estimate_root(outer, inner))
            continue
        level_predictors = predictors[index], predictors[parent_level]
        levels.append(_estimate_children(outer, inner, levels[parent_level], links[index], level_predictors))
    return levels


def constrain_variances(variances: Floats, sibling_sums: Floats, parent_variances: Floats) -> Floats:
    """Return the `variances` of independent estimates once their sum is set to an estimate with `parent_variances`."""
    shares = variances / sibling_sums
    constrained: Floats = variances * np.maximum(1 - shares, 0) + shares**2 * parent_variances
    return constrained


def _pool_upward(measurements: Sequence[LevelMeasurements], links: Sequence[AreaLinks]) -> list[TotalLikelihood]:
    """Return the best linear unbiased estimate of each total from both stages in the area and in its descendants."""
    precisions, weighted_sums = [], []
    for level in measurements:
        sums, cell_counts = np.zeros(level.details.shape), np.array([cells.shape[1] for cells in level.cells])
        for detail, cells in enumerate(level.cells):
            sums[level.details == detail] = cells.sum(axis=1)
        sum_precisions = 1 / (level.cell_variance * cell_counts[level.details])
        precisions.append(sum_precisions + 1 / level.size_variance)
        weighted_sums.append(sums * sum_precisions + level.sizes / level.size_variance)
    result = []
    for index, link in reversed(list(enumerate(links))):
        result.append(pooled := TotalLikelihood(weighted_sums[index] / precisions[index], 1 / precisions[index]))
        if link.parent_level is not None:
            child_precisions = link.is_covered / np.maximum(link.sum_children(pooled.variances), 1e-300)
            precisions[link.parent_level] += child_precisions
            weighted_sums[link.parent_level] += link.sum_children(pooled.values) * child_precisions
    return [TotalLikelihood(values, np.maximum(variances, MIN_VARIANCE)) for values, variances in reversed(result)]


def _estimate_root(outer: TotalLikelihood, inner: TotalLikelihood) -> Totals:
    is_paired = np.isfinite(inner.variances)
    common = outer.values + (inner.values - outer.values) * outer.variances / (outer.variances + inner.variances)
    means = np.maximum(np.where(inner.values > outer.values, common, outer.values), 0)
    inner_means = np.clip(inner.values, 0, means)
    inner_variances = np.where(is_paired, inner.variances, 0)
    return Totals(
        outer=np.rint(means).astype(np.int64),
        inner=np.rint(inner_means).astype(np.int64),
        outer_half_widths=MARGIN_DEVIATIONS * np.sqrt(outer.variances),
        inner_half_widths=MARGIN_DEVIATIONS * np.sqrt(inner_variances),
        means=means + np.sqrt(outer.variances) * np.exp(-means / np.sqrt(outer.variances)) / 2,  # never exactly 0
        inner_shares=is_paired * (inner_means + 1) / (means + 2),
    )


def _estimate_children(
    outer: TotalLikelihood,
    inner: TotalLikelihood,
    parent: Totals,
    link: AreaLinks,
    predictors: tuple[Predictors, Predictors],
) -> Totals:
    """Distribute the totals of `parent` among its children, and then split each into the inner group and the rest."""
    shares = parent.inner_shares[:, link.parents]
    split_variances = _learn_split_variances(outer, inner, shares)
    # The inner group's measurement, divided by its share, is another measurement of the outer group.
    inner_precisions = 1 / (inner.variances + split_variances)
    variances = 1 / (1 / outer.variances + shares**2 * inner_precisions)
    values = variances * (outer.values / outer.variances + shares * inner.values * inner_precisions)
    child_starts = compute_offsets(np.bincount(link.parents, minlength=len(link.is_covered)))
    posterior = compute_posterior(
        TotalLikelihood(values, variances),
        parent.means[:, link.parents] * predict_shares(values, variances, *predictors, link),
        compute_population_shares(*predictors, link),
        ParentTotals(
            parent.outer,
            parent.means,
            (parent.outer_half_widths / MARGIN_DEVIATIONS) ** 2,
            link.is_covered,
            child_starts,
        ),
    )
    counts = _round_quotas(posterior.quotas, parent.outer, link)
    half_widths = _constrain_half_widths(posterior.half_widths, posterior.variances, parent.outer_half_widths, link)

    gains = split_variances * inner_precisions
    inner_variances = split_variances * (1 - gains) + MIN_VARIANCE
    inner_counts = _split_inner(
        shares * counts + gains * (inner.values - shares * counts), inner_variances, counts, parent, link
    )
    inherited = (1 - gains) * shares
    inner_half_widths = _constrain_half_widths(
        np.sqrt((inherited * posterior.half_widths) ** 2 + MARGIN_DEVIATIONS**2 * inner_variances),
        inherited**2 * posterior.variances + inner_variances,
        parent.inner_half_widths,
        link,
    )
    inner_shares = (inner_counts + _SHARE_PSEUDOCOUNT * shares) / (counts + _SHARE_PSEUDOCOUNT)
    return Totals(counts, inner_counts, half_widths, inner_half_widths, posterior.means, inner_shares)


def _learn_split_variances(outer: TotalLikelihood, inner: TotalLikelihood, shares: Floats) -> Floats:
    """Return the prior variance of the inner count, given the outer one, around `shares` times that."""
    size_variances = 1 / (1 / outer.variances + shares**2 / inner.variances)
    sizes = size_variances * (outer.values / outer.variances + shares * inner.values / inner.variances)
    binomial = np.maximum(sizes, 0) * shares * (1 - shares)
    residuals, noise_variances = inner.values - shares * outer.values, inner.variances + shares**2 * outer.variances
    terms = np.stack([binomial, binomial**2], axis=-1)
    is_used = (sizes > 3 * np.sqrt(size_variances)) & np.isfinite(inner.variances)
    coefficients = fit_variance_terms(residuals[is_used], (noise_variances + binomial)[is_used], terms[is_used])
    variances: Floats = binomial + terms @ coefficients
    return variances * compute_inflation(residuals, variances + noise_variances)


def _round_quotas(quotas: Floats, parent_counts: Ints, link: AreaLinks) -> Ints:
    """Return integers near `quotas` that add up to the parent's count, or to at most that if it is not covered."""
    quotas = quotas + 1e-9  # so that a positive count can be distributed among quotas of 0
    sums = link.sum_children(quotas)
    targets = np.where(link.is_covered, parent_counts, np.minimum(np.rint(sums), parent_counts))
    scaled = quotas * (targets[:, link.parents] / sums[:, link.parents])  # a parent without children has a sum of 0
    parent_rows = link.get_parent_rows(np.arange(quotas.size))
    return apportion_totals(scaled.reshape(-1), parent_rows, targets.reshape(-1)).reshape(quotas.shape)


def _constrain_half_widths(half_widths: Floats, variances: Floats, parent_widths: Floats, link: AreaLinks) -> Floats:
    """Return `half_widths` after the constraint on the sum of siblings, in which each has its share of `variances`."""
    shares = variances / link.sum_children(variances)[:, link.parents] * link.is_covered[link.parents]
    squares = np.maximum(half_widths, 1e-3) ** 2
    sibling_sums = squares / np.maximum(shares, 1e-12)
    return np.sqrt(constrain_variances(squares, sibling_sums, parent_widths[:, link.parents] ** 2))


def _split_inner(means: Floats, variances: Floats, counts: Ints, parent: Totals, link: AreaLinks) -> Ints:
    """Return inner counts near `means`, from 0 to the outer `counts`, that add up to those of `parent`."""
    rows = np.flatnonzero(counts)
    # One further row in each parent has the part that its children do not cover.
    remainders = (parent.outer - link.sum_children(counts)).reshape(-1)
    remainder_means = remainders * parent.inner_shares.reshape(-1)
    totals = np.concatenate([counts.reshape(-1)[rows], remainders])
    split = split_in_two(
        np.concatenate([means.reshape(-1)[rows], remainder_means]),
        np.concatenate([variances.reshape(-1)[rows], remainder_means + MIN_VARIANCE]),
        totals,
        np.concatenate([link.get_parent_rows(rows), np.arange(len(remainders))]),
        np.column_stack([parent.inner.reshape(-1), (parent.outer - parent.inner).reshape(-1)]),
    )
    inner_counts = np.zeros(counts.size, np.int64)
    inner_counts[rows] = split[: len(rows)]
    return inner_counts.reshape(counts.shape)
