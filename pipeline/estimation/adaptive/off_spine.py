"""Makes off-spine counts the sums of nodes of an `AreaTree`, so that they add up with all other published areas.

For each detail, the nodes start from the projected counts of the spine. Least squares pools those with the off-spine
counts. The tree is then fitted from the root down, with the pooled off-spine counts as soft constraints. Sums of nodes
satisfy the relations between groups, because each node does.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise, starmap

import numpy as np
lazy from scipy import sparse

from geography.arrays import Floats, Ints, compute_offsets
from pipeline.estimation.adaptive.area_tree import AreaTree
from pipeline.estimation.adaptive.margins import convert_to_margins, convert_to_variances, move_counts, narrow_margins
from pipeline.estimation.adaptive.node_estimates import NodeEstimator
from pipeline.estimation.adaptive.problem import (
    DetailChain,
    DetailCounts,
    LevelCounts,
    SparseMatrix,
    concatenate_rows,
)
from pipeline.estimation.adaptive.reconciliation import CountFitter
from pipeline.estimation.adaptive.relations import GroupRelations
from pipeline.estimation.adaptive.soft_sums import OffSpineTargets

_TARGET_WEIGHT = 0.25  # of the variance of a pooled off-spine count, in the soft constraints
_MAX_RESIDUAL_RATIO = 4.0  # of a squared residual to its variance, so that an outlier says little about the others


def fit_off_spine_levels(
    levels: Sequence[LevelCounts],
    tree: AreaTree,
    chain: DetailChain,
    relations: GroupRelations,
    populations: Sequence[Sequence[Floats]],
    max_totals: Sequence[Floats] | None,
) -> tuple[list[DetailCounts], int]:
    """Change `levels` in place as `reconcile_groups` does. Return the totals of `tree` by depth, and the deficit.

    `populations` and `max_totals` are for the depths of `tree`.
    """
    fitter = CountFitter([[] for _ in tree.levels], tree.depth_links, chain, relations, populations, max_totals)
    by_detail, originals = list(zip(*levels, strict=True)), relations.find_originals()
    positions = []
    for published in by_detail:
        copies = map(_copy_equal_groups, published, [originals] * len(published), tree.area_counts, strict=True)
        positions.append(_store_pooled(tree, published, *_pool_detail(fitter, tree, list(copies))))
    fitter.fit_details()
    for detail, published in enumerate(by_detail):
        nodes = [level[detail] for level in fitter.levels]
        for cells, counts in _iterate_spine_counts(tree, published, nodes):
            move_counts(cells, counts)
        sums = fitter.off_spine_targets[detail].sum_parts(nodes)
        for index, level_positions in zip(tree.off_spine, positions[detail], strict=True):
            move_counts(published[index], sums[level_positions])
    return [details[0] for details in fitter.levels], fitter.deficit


def _iterate_spine_counts(
    tree: AreaTree, published: Sequence[DetailCounts], nodes: Sequence[DetailCounts]
) -> Iterator[tuple[DetailCounts, Floats]]:
    """Yield each level of the spine in `published`, with the counts that `nodes` have for its rows."""
    for level, cells in zip(tree.levels, nodes, strict=True):
        if level.source is not None:
            yield published[level.source], cells.get_counts(level.get_node_rows(published[level.source].rows))


def _copy_equal_groups(cells: DetailCounts, originals: Ints, area_count: int) -> DetailCounts:
    """Return `cells` in which each group has the most precise row of any group with the same entry of `originals`."""
    if (originals == np.arange(len(originals))).all():
        return cells
    groups, areas = np.divmod(cells.rows, area_count)
    order = np.lexsort((cells.margins.sum(axis=1), keys := originals[groups] * area_count + areas))
    best = order[np.diff(keys[order], prepend=-1) > 0]
    distinct = cells._replace(rows=keys).select_rows(best)
    copies = [distinct.slice_groups(original, original + 1, area_count) for original in originals.tolist()]
    return concatenate_rows(copies, np.arange(len(originals)) * area_count)


def _pool_detail(
    fitter: CountFitter, tree: AreaTree, published: Sequence[DetailCounts]
) -> tuple[list[DetailCounts], list[DetailCounts]]:
    """Pool the `published` counts of the next detail, and give `fitter` the nodes and the off-spine targets.

    Return the nodes by depth, and the targets by off-spine level.
    """
    chain, detail, group_count = fitter.chain, len(fitter.off_spine_targets), fitter.relations.group_count
    rows = [published[index].rows for index in tree.off_spine]
    parts, pluralities = (
        [_build_sums(tree, rows, depth, group_count, field) for depth in range(len(tree.levels))]
        for field in ("parts", "pluralities")
    )
    estimator = NodeEstimator(tree, chain, detail, fitter.levels, [level[0] for level in fitter.populations])
    nodes, errors = estimator.estimate_nodes(published, [matrix.indices for matrix in parts])
    parts, pluralities = (
        [_select_columns(matrix, cells.rows) for matrix, cells in zip(matrices, nodes, strict=True)]
        for matrices in (parts, pluralities)
    )
    counts = np.concatenate([published[index].counts for index in tree.off_spine], dtype=float)
    variances = convert_to_variances(np.concatenate([published[index].margins for index in tree.off_spine]))
    targets = OffSpineTargets(counts, _TARGET_WEIGHT * variances, parts, pluralities)
    sums = targets.sum_parts(nodes)
    residuals = counts - sums
    for coarse in chain.list_parents(detail) if detail else ():
        counts += chain.distribute_cells(chain.sum_cells(sums - counts, detail, coarse), variances, detail, coarse)
    coarse_shifts = counts - sums - residuals
    shifts, target_shifts = errors.condition_on_sums(parts, counts - sums, variances)
    for values, shift in zip([counts, *(cells.counts for cells in nodes)], [target_shifts, *shifts], strict=False):
        np.maximum(values + shift, 0, out=values)
    for details, cells in zip(fitter.levels, nodes, strict=True):
        details.append(cells)
    fitter.off_spine_targets.append(targets)
    sum_variances, pooled = errors.compute_sum_variances(parts), []
    spans = starmap(slice, pairwise(compute_offsets(np.array(list(map(len, rows))))))
    for level, level_rows, span in zip(tree.off_spine.values(), rows, spans, strict=True):
        groups, areas = np.divmod(level_rows, level.area_count)
        pooled.append(cells := DetailCounts(level_rows, counts[span], convert_to_margins(variances[span])))
        narrow_margins(cells, coarse_shifts[span], level.area_count)
        margins = convert_to_margins(_pool_variances(variances[span], sum_variances[span], residuals[span], groups))
        # An area that equals its parent has been pooled with that already.
        np.minimum(cells.margins, margins, out=cells.margins, where=~level.equals_parent[areas, None])
    return nodes, pooled


def _store_pooled(
    tree: AreaTree, published: Sequence[DetailCounts], nodes: Sequence[DetailCounts], targets: Sequence[DetailCounts]
) -> list[Ints]:
    """Set `published` to a result of `_pool_detail`. Return the positions of each off-spine level in all `targets`."""
    for (cells, counts), area_count in zip(
        _iterate_spine_counts(tree, published, nodes), tree.area_counts, strict=False
    ):
        narrow_margins(cells, counts - cells.counts, area_count)
        cells.counts[:] = counts
    positions, start = [], 0
    for index, pooled in zip(tree.off_spine, targets, strict=True):
        indices = np.searchsorted(pooled.rows, published[index].rows)
        _, published[index].counts[:], published[index].margins[:] = pooled.select_rows(indices)
        positions.append(start + indices)
        start += len(pooled.rows)
    return positions


def _pool_variances(first: Floats, second: Floats, residuals: Floats, groups: Ints) -> Floats:
    """Return the variance of the precision-weighted mean of two estimates with the variances `first` and `second`.

    Their errors are correlated where they have a similar prior. If the `residuals` between them have k times the
    variance that independence implies, the mean has 2 - k times. The rows of each of `groups` share k.
    """
    ratios = np.minimum(residuals**2 / (first + second), _MAX_RESIDUAL_RATIO).mean(axis=1)
    means = (np.bincount(groups, ratios) / np.maximum(np.bincount(groups), 1))[groups, None]
    variances: Floats = first * second / (first + second) * (1 + np.abs(1 - means))
    return variances


def _build_sums(tree: AreaTree, rows: Sequence[Ints], depth: int, group_count: int, field: str) -> SparseMatrix:
    """Return the indicator matrix of the `rows` of all off-spine levels and every row of the nodes in `field`."""
    matrices = []
    for level, level_rows in zip(tree.off_spine.values(), rows, strict=True):
        node_areas = getattr(level, field)[depth]
        nodes, (groups, areas) = np.flatnonzero(node_areas >= 0), np.divmod(level_rows, level.area_count)
        entries = np.ones(len(nodes), np.int64), (node_areas[nodes], nodes)
        matrix = sparse.csr_array(entries, shape=(level.area_count, len(node_areas)))[areas]
        columns = np.repeat(groups, np.diff(matrix.indptr)) * len(node_areas) + matrix.indices
        shape = len(level_rows), group_count * len(node_areas)
        matrices.append(sparse.csr_array((matrix.data, columns, matrix.indptr), shape=shape))
    return sparse.vstack(matrices, "csr")


def _select_columns(matrix: SparseMatrix, columns: Ints) -> SparseMatrix:
    """Return the ascending `columns` of `matrix`, which must include all of its entries."""
    entries = matrix.data, np.searchsorted(columns, matrix.indices), matrix.indptr
    return sparse.csr_array(entries, shape=(matrix.shape[0], len(columns)))
