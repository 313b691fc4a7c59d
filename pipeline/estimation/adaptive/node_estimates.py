"""Gives counts to the nodes of an `AreaTree`: the published ones, their sums, and priors where there are none."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
lazy from scipy import sparse

from geography.arrays import Bools, Floats, Ints
from pipeline.estimation.adaptive.area_tree import AreaTree, TreeErrors
from pipeline.estimation.adaptive.margins import convert_to_margins, convert_to_variances
from pipeline.estimation.adaptive.problem import (
    AreaLinks,
    DetailChain,
    DetailCounts,
    LevelCounts,
    SparseMatrix,
)

_MIN_DISPERSION = 20.0  # the variance of an unmeasured count over its mean
_PSEUDOCOUNT = 0.1


class NodeEstimator(NamedTuple):
    """Estimates `detail`. By depth, `nodes` has the earlier details and `populations` the totals, [node, 1]."""

    tree: AreaTree
    chain: DetailChain
    detail: int
    nodes: Sequence[LevelCounts]
    populations: Sequence[Floats]

    def estimate_nodes(
        self, published: Sequence[DetailCounts], part_rows: Sequence[Ints]
    ) -> tuple[list[DetailCounts], TreeErrors]:
        """Return real-valued counts by depth, and the errors of those down to the deepest part of an off-spine area.

        The rows are those of the `published` levels, the `part_rows` of each depth, and the ancestors of both.
        """
        tree, links = self.tree, self.tree.depth_links
        known = [self._reorder_published(published, depth) for depth in range(len(links))]
        rows = [_merge_rows(cells.rows, further) for cells, further in zip(known, part_rows, strict=True)]
        for depth in reversed(range(1, len(links))):
            rows[depth - 1] = _merge_rows(rows[depth - 1], links[depth].get_parent_rows(rows[depth]))
        result = [cells._replace(counts=cells.counts.astype(float)) for cells in known]
        all_variances, shares, matrices = [np.zeros(known[0].counts.shape)], [np.zeros(0)], [sparse.csr_array((0, 0))]
        for depth in range(1, tree.part_depth_count):
            children, has_all = _link_rows(links[depth], rows[depth - 1], rows[depth])
            counts, variances, is_known = self._sum_known(known, depth, rows[depth])
            remainders = np.maximum(result[depth - 1].counts - children @ counts, 0)
            priors = self._compute_priors(depth, rows[depth], counts, children.T @ remainders) * ~is_known[:, None]
            dispersions = _MIN_DISPERSION + remainders  # one child can have all of a remainder
            variances += (children.T @ dispersions) * (priors + _PSEUDOCOUNT) * ~is_known[:, None]
            margins = convert_to_margins(variances)
            counts = self._shift_to_coarser(depth, rows[depth], counts + priors, margins)
            result[depth] = DetailCounts(rows[depth], counts, margins)
            remainders = np.maximum(remainders - children @ priors, 0)
            sums = children @ variances + dispersions * (remainders + _PSEUDOCOUNT) * ~has_all[:, None]
            all_variances.append(variances)
            shares.append(variances / (children.T @ sums))
            matrices.append(children)
        return result, TreeErrors(all_variances, shares, matrices)

    def _reorder_published(self, published: Sequence[DetailCounts], depth: int) -> DetailCounts:
        """Return the published counts of the nodes at `depth`, which has no rows if that level is not published."""
        level = self.tree.levels[depth]
        if level.source is None:
            return published[0].select_rows(np.arange(0))
        rows = level.get_node_rows(published[level.source].rows)
        return published[level.source]._replace(rows=rows).select_rows(np.argsort(rows))

    def _sum_known(self, known: Sequence[DetailCounts], depth: int, rows: Ints) -> tuple[Floats, Floats, Bools]:
        """Return the `known` counts in `rows` or else in their children, their variances, and whether that is all."""
        cells, levels = known[depth], self.tree.levels
        if levels[depth].source is None and depth + 1 < len(levels):
            cells = known[depth + 1]
            matrix, is_known = _link_rows(levels[depth + 1].link, rows, cells.rows)
        else:
            matrix = _build_indicator(rows, cells.rows)
            is_known = np.diff(matrix.indptr) > 0
        return matrix @ cells.counts.astype(float), matrix @ convert_to_variances(cells.margins), is_known

    def _compute_priors(self, depth: int, rows: Ints, counts: Floats, remainders: Floats) -> Floats:
        """Return what `counts` lack: a share of their parents' `remainders`, or cells in the proportions of those."""
        chain, detail, link = self.chain, self.detail, self.tree.levels[depth].link
        if not detail:
            sizes = self.populations[depth][:, 0] + _PSEUDOCOUNT
            shares = sizes / np.bincount(link.parents, sizes)[link.parents]
            totals: Floats = remainders * shares[rows % len(shares), None]
            return totals
        coarse, weights = chain.list_parents(detail)[0], remainders + _PSEUDOCOUNT
        gaps = np.maximum(self.nodes[depth][coarse].get_counts(rows) - chain.sum_cells(counts, detail, coarse), 0)
        return chain.distribute_cells(gaps, weights, detail, coarse)

    def _shift_to_coarser(self, depth: int, rows: Ints, counts: Floats, margins: Ints) -> Floats:
        """Return `counts` after the shifts that the coarser details of their `rows` have had."""
        for coarse in self.chain.list_parents(self.detail) if self.detail else ():
            gaps = self.nodes[depth][coarse].get_counts(rows) - self.chain.sum_cells(counts, self.detail, coarse)
            counts = counts + self.chain.distribute_cells(gaps, convert_to_variances(margins), self.detail, coarse)
        return np.maximum(counts, 0)


def _merge_rows(first: Ints, second: Ints) -> Ints:
    """Return the ascending union of `first` and `second`. On such runs, a sort is much faster than `np.union1d`."""
    rows = np.sort(np.concatenate([first, second]), kind="stable")
    return rows[np.diff(rows, prepend=-1) > 0]


def _build_indicator(rows: Ints, members: Ints) -> SparseMatrix:
    """Return the matrix [row, member] that has a 1 where an entry of the ascending `rows` equals one of `members`."""
    entries = np.ones(len(members), np.int64), (np.searchsorted(rows, members), np.arange(len(members)))
    return sparse.csr_array(entries, shape=(len(rows), len(members)))


def _link_rows(link: AreaLinks, parent_rows: Ints, rows: Ints) -> tuple[SparseMatrix, Bools]:
    """Return the indicator matrix [parent row, row], and whether `rows` has all children of each parent row."""
    matrix = _build_indicator(parent_rows, link.get_parent_rows(rows))
    return matrix, np.diff(matrix.indptr) == np.bincount(link.parents)[parent_rows % len(link.is_covered)]
