"""Estimates non-negative integer counts that add up across areas and detail, from all measurements of a code set.

Totals come first. Each level's cells are then split one detail at a time, within the coarser cells of the same area
and the same cells of the parent. A parent's detail must be at least that of its children, and an outer group's at
least that of its inner group.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from geography.arrays import Bools, Floats, Ints
from pipeline.estimation.adaptive import cell_filter
from pipeline.estimation.adaptive.allocation import SplitSums, round_rows, split_counts, split_in_two
from pipeline.estimation.adaptive.cell_filter import CellEstimates, CellObservations
from pipeline.estimation.adaptive.margins import convert_to_margins
from pipeline.estimation.adaptive.predictors import Predictors
from pipeline.estimation.adaptive.problem import (
    MARGIN_DEVIATIONS,
    MIN_VARIANCE,
    AreaLinks,
    DetailChain,
    DetailCounts,
    GroupPairs,
    LevelCounts,
    LevelMeasurements,
    sum_rows,
)
from pipeline.estimation.adaptive.totals import Totals, constrain_variances, estimate_totals

_ROUNDING_VARIANCE = 1 / 6  # the difference of two carried rounding errors


class _Cells(NamedTuple):
    """One detail at one level, for `rows` that index code sets and areas.

    Attributes:
        rows: The rows whose outer group has this detail or a finer one.
        parts: The counts, [part, row, cell].
        variances: The variances of the errors, [inner or outer group, row, cell].
    """

    rows: Ints
    parts: Ints
    variances: Floats


class _Prior(NamedTuple):
    """The prior `means` of each detail from 1, [part, row, cell], and the `dispersion` around them."""

    means: Sequence[Floats]
    dispersion: Floats


def estimate_pooled(
    measurements: Sequence[LevelMeasurements],
    links: Sequence[AreaLinks],
    chain: DetailChain,
    pairs: GroupPairs,
    predictors: Sequence[Predictors],
) -> list[LevelCounts]:
    """Return the counts of each level. The first must be the root."""
    observations = [
        [_collect_observations(level, pairs, detail) for detail in range(1, len(chain))] for level in measurements
    ]
    for index, link in reversed(list(enumerate(links))):
        if link.parent_level is not None:
            _pool_children(observations[link.parent_level], observations[index], link)
    levels: list[list[_Cells]] = []
    for index, level_totals in enumerate(estimate_totals(measurements, links, pairs, predictors)):
        link, totals = links[index], _convert_totals(level_totals)
        if link.parent_level is None:
            parent, prior = None, _compute_root_prior(totals, observations[index])
        else:
            parent = levels[link.parent_level]
            prior = _learn_prior(totals, observations[index], parent, link)
        levels.append(_estimate_level(totals, observations[index], prior, parent, link, chain))
    return [
        [_convert_to_groups(cells, level.details >= detail, pairs, detail) for detail, cells in enumerate(estimates)]
        for level, estimates in zip(measurements, levels, strict=True)
    ]


def _collect_observations(level: LevelMeasurements, pairs: GroupPairs, detail: int) -> CellObservations:
    rows, area_count = np.flatnonzero(level.details[pairs.outer] >= detail), level.details.shape[1]
    values = np.zeros((2, len(rows), level.cells[detail].shape[1]))
    variances, measured_rows = np.full(values.shape, np.inf), np.flatnonzero(level.details == detail)
    for index, groups in enumerate((pairs.inner[rows // area_count], pairs.outer[rows // area_count])):
        is_measured = (groups >= 0) & (level.details[groups, rows % area_count] == detail)
        positions = np.searchsorted(measured_rows, (groups * area_count + rows % area_count)[is_measured])
        values[index, is_measured] = level.cells[detail][positions]
        variances[index, is_measured] = max(level.cell_variance, MIN_VARIANCE)
    return CellObservations(rows, values, variances)


def _pool_children(parents: Sequence[CellObservations], children: Sequence[CellObservations], link: AreaLinks) -> None:
    """Average `parents` in place with the sums of their `children`, where all of those have the parent's detail."""
    child_counts = np.where(link.is_covered, np.bincount(link.parents, minlength=len(link.is_covered)), -1)
    for (rows, values, variances), child in zip(parents, children, strict=True):
        positions = np.searchsorted(rows, link.get_parent_rows(child.rows))
        is_complete = np.bincount(positions, minlength=len(rows)) == child_counts[rows % len(child_counts)]
        for index in range(2):
            sums, sum_variances = (sum_rows(array[index], positions, len(rows)) for array in child[1:])
            mask = is_complete[:, None] & np.isfinite(sum_variances + variances[index])
            gains = variances[index][mask] / (variances[index] + sum_variances)[mask]
            values[index][mask] += gains * (sums - values[index])[mask]
            variances[index][mask] *= 1 - gains


def _convert_totals(totals: Totals) -> _Cells:
    parts = np.stack([totals.inner, totals.outer - totals.inner]).reshape(2, -1, 1)
    half_widths = np.stack([totals.inner_half_widths, totals.outer_half_widths]).reshape(2, -1, 1)
    return _Cells(np.arange(parts.shape[1]), parts, (half_widths / MARGIN_DEVIATIONS) ** 2)


def _compute_shares(parts: Floats) -> Floats:
    """Return the smoothed share of each cell in its row of `parts`. A small part resembles the sum of both."""
    sums = parts.sum(axis=0) + 0.5
    smoothed = parts + sums * sums.shape[1] / sums.sum(axis=1, keepdims=True)
    shares: Floats = smoothed / smoothed.sum(axis=2, keepdims=True)
    return shares


def _compute_root_prior(totals: _Cells, observations: Sequence[CellObservations]) -> _Prior:
    """Return a weak prior, which only splits an outer group's measurements between the parts.

    Each cell is taken to be one standard deviation larger, so that noise does not make one a certain 0.
    """
    means = []
    for rows, values, variances in observations:
        sizes = np.maximum(values[1], 0) + np.sqrt(np.where(np.isfinite(variances[1]), variances[1], 0))
        means.append(totals.parts[:, rows] * _compute_shares(np.stack([sizes, sizes]) / 2))
    return _Prior(means, cell_filter.WEAK_DISPERSION)


def _learn_prior(
    totals: _Cells, observations: Sequence[CellObservations], parent: Sequence[_Cells], link: AreaLinks
) -> _Prior:
    """Return a prior with the composition of the `parent` level."""
    means, sibling_shares = [], []
    for detail, (rows, _, _) in enumerate(observations, 1):
        parent_parts = _select_rows(parent[detail], link.get_parent_rows(rows)).parts
        means.append(totals.parts[:, rows] * _compute_shares(parent_parts))
        sibling_shares.append(1 - (totals.parts[:, rows].sum(axis=(0, 2)) + 1) / (parent_parts.sum(axis=(0, 2)) + 1))
    return _Prior(means, cell_filter.learn_dispersion(observations, means, sibling_shares))


def _estimate_level(
    totals: _Cells,
    observations: Sequence[CellObservations],
    prior: _Prior,
    parent: Sequence[_Cells] | None,
    link: AreaLinks,
    chain: DetailChain,
) -> list[_Cells]:
    """Return the cells of each detail at one level, from its `totals` and the cells of its `parent` level."""
    prior_means, dispersion = prior
    result = [totals]
    for detail, estimates in enumerate(cell_filter.filter_details(observations, prior_means, dispersion, chain), 1):
        rows = observations[detail - 1].rows
        coarse = _select_rows(result[-1], rows)
        estimates = CellEstimates(
            cell_filter.condition_on_sums(estimates, coarse.parts, chain, detail), estimates.covariances
        )
        variances = _compute_group_variances(estimates.covariances)
        sums = chain.sum_cells(variances, detail, detail - 1)[..., chain.coarse_cells[detail]]
        variances = constrain_variances(variances, sums, coarse.variances[..., chain.coarse_cells[detail]])
        if parent is None:
            result.append(_Cells(rows, _round_root(estimates, coarse.parts, chain.coarse_cells[detail]), variances))
            continue
        positions = np.searchsorted(parent[detail].rows, link.get_parent_rows(rows))
        siblings = _Siblings(parent[detail], positions, coarse.parts, chain, detail)
        result.append(_Cells(rows, *siblings.fit_to_parent(estimates, variances, dispersion)))
    return result


def _select_rows(cells: _Cells, rows: Ints) -> _Cells:
    positions = np.searchsorted(cells.rows, rows)
    return _Cells(rows, cells.parts[:, positions], cells.variances[:, positions])


def _compute_group_variances(covariances: Floats) -> Floats:
    """Return the variances of the inner and the outer group from the `covariances` of the parts."""
    variances: Floats = np.maximum(np.stack([covariances[0, 0], covariances.sum(axis=(0, 1))]), MIN_VARIANCE)
    return variances


def _round_root(estimates: CellEstimates, coarse_parts: Ints, coarse_cells: Ints) -> Ints:
    """Return the parts of the root. Each row is its own parent, whose outer counts are rounded first."""
    outer_variances = _compute_group_variances(estimates.covariances)[1]
    outer = round_rows(estimates.means.sum(axis=0), outer_variances, coarse_parts.sum(axis=0), coarse_cells)
    means, variances = cell_filter.condition_first_part(estimates, outer)
    # Within a coarse cell, the fine cells are the rows of a split into the two parts.
    row_count, coarse_count = coarse_parts.shape[1:]
    blocks = (np.arange(row_count)[:, None] * coarse_count + coarse_cells).reshape(-1)
    block_parts = coarse_parts.reshape(2, -1).T
    inner = split_in_two(means.reshape(-1), variances.reshape(-1), outer.reshape(-1), blocks, block_parts)
    return np.stack([inner.reshape(outer.shape), outer - inner.reshape(outer.shape)])


class _Siblings(NamedTuple):
    """Rows to split into the cells of `detail`, with their `coarse_parts` and their `positions` in `parent`."""

    parent: _Cells
    positions: Ints
    coarse_parts: Ints
    chain: DetailChain
    detail: int

    def fit_to_parent(self, estimates: CellEstimates, variances: Floats, dispersion: Floats) -> tuple[Ints, Floats]:
        """Return the parts and the variances of the rows.

        One further row in each parent has the children without this detail, and any part that no child covers.
        """
        parent, positions, coarse_parts, chain, detail = self
        coarse_cells, parent_count = chain.coarse_cells[detail], len(parent.rows)
        coarse_sums = np.stack([sum_rows(part, positions, parent_count) for part in coarse_parts])
        remainders = chain.sum_cells(parent.parts, detail, detail - 1) - coarse_sums
        shares = _compute_shares(parent.parts)
        means = (remainders / chain.sum_cells(shares, detail, detail - 1))[..., coarse_cells] * shares
        covariances = cell_filter.compute_prior_covariances(means, dispersion)
        stacked = CellEstimates(
            np.concatenate([estimates.means, means], axis=1),
            np.concatenate([estimates.covariances, covariances], axis=2),
        )
        totals = np.concatenate([coarse_parts, remainders], axis=1)
        parents = np.concatenate([positions, np.arange(parent_count)])
        outer_sums = SplitSums(totals.sum(axis=0), coarse_cells, parents, parent.parts.sum(axis=0))
        outer = split_counts(stacked.means.sum(axis=0), _compute_group_variances(stacked.covariances)[1], outer_sums)
        first_sums, second_sums = (SplitSums(totals[i], coarse_cells, parents, parent.parts[i]) for i in range(2))
        first = split_counts(*cell_filter.condition_first_part(stacked, outer), first_sums, outer)
        # This changes nothing unless the first part had to exceed the outer group somewhere.
        second = split_counts(outer - first, _compute_group_variances(stacked.covariances)[1], second_sums)
        sums = np.stack([sum_rows(group, positions, parent_count) for group in variances])
        sums += _compute_group_variances(covariances)
        variances = constrain_variances(variances, sums[:, positions], parent.variances[:, positions])
        return np.stack([first, second])[:, : len(positions)], variances


def _convert_to_groups(cells: _Cells, is_published: Bools, pairs: GroupPairs, detail: int) -> DetailCounts:
    """Return the counts of the rows that `is_published`, of shape [group, area], marks."""
    rows, (group_count, area_count) = np.flatnonzero(is_published), is_published.shape
    sets, is_outer, is_paired = np.zeros(group_count, np.int64), np.zeros(group_count, np.int64), pairs.inner >= 0
    sets[pairs.outer], sets[pairs.inner[is_paired]] = np.arange(len(is_paired)), np.flatnonzero(is_paired)
    is_outer[pairs.outer] = 1
    groups, areas = np.divmod(rows, area_count)
    positions = np.searchsorted(cells.rows, sets[groups] * area_count + areas)
    counts = cells.parts[0, positions] + is_outer[groups, None] * cells.parts[1, positions]
    variances = cells.variances[is_outer[groups], positions]
    if detail:
        variances += np.minimum(variances, _ROUNDING_VARIANCE)
    return DetailCounts(rows, counts, convert_to_margins(variances))
