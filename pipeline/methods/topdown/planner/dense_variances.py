"""The posterior variance of table rows under the dense estimators.

Each depth has one typical area, with a Gaussian prior around the assumed counts, and with the measurements of its
descendants pooled. The most frequent cells are modelled jointly. A table row that contains none of them is isolated:
it is modelled independently.
"""

from collections.abc import Sequence

import numpy as np

from geography.arrays import Floats, Ints
from pipeline.methods.topdown.planner.assumptions import (
    compute_cell_shares,
    compute_pooling_matrix,
    get_assumed_population,
    get_size_variance,
    list_exact_queries,
)
from pipeline.methods.topdown.settings import TopDownSettings
from pipeline.model import Design, Query

_JOINT_CELL_COUNT = 128
_DISPERSION, _CELL_EFFECT_VARIANCE = 2.0, 0.5
_INVARIANT_PRECISION = 1e4
_RIDGE = 1e-13  # keeps the inverse accurate where a sum is measured and its terms are not
_ISOLATED_BIN_COUNT = 16


class DenseVariances:
    """The `VarianceModel` of `bayes`, `pooled` and `das2020`."""

    def __init__(self, design: Design, queries: Sequence[Query], settings: TopDownSettings) -> None:
        spine, detailed = design.hierarchy.spine, design.schema.detailed
        population, shares = get_assumed_population(design, settings.plan), compute_cell_shares(design, settings.plan)
        table_queries = [table.query for table in design.tables]
        joint_cells = np.argsort(-shares, kind="stable")[:_JOINT_CELL_COUNT]

        def compute_gram_matrix(query: Query) -> Floats:
            cells = query.map_cells_from(detailed)[joint_cells]
            return np.array((cells[:, None] == cells) & (cells >= 0), float)

        self._gram_matrices = np.array([compute_gram_matrix(query) for query in queries])
        self._pooling = compute_pooling_matrix(design.hierarchy, pools_descendants=settings.pools_descendants)
        self._prior_precisions = []  # by depth, with the invariants
        for level in spine:
            counts = shares[joint_cells] * population / len(level)
            precisions = 1 / _compute_prior_variance(counts)
            information = precisions * counts  # for the size effect, by the Sherman-Morrison formula
            size_effect = np.outer(information, information) / (1 / get_size_variance(design) + information @ counts)
            exact_gram = sum(map(compute_gram_matrix, list_exact_queries(design, level)))
            self._prior_precisions.append(np.diag(precisions) - size_effect + _INVARIANT_PRECISION * exact_gram)

        summaries = [_summarise_rows(query, detailed, shares, joint_cells) for query in table_queries]
        self._row_cells, self.row_shares, self.row_weights = map(np.concatenate, zip(*summaries, strict=True))
        self.table_of_row = np.repeat(np.arange(len(summaries)), [len(summary[1]) for summary in summaries])
        self._is_isolated = ~self._row_cells.any(axis=1)
        precision_per_rho = [[t.size / q.size * q.is_refinement_of(t) for t in table_queries] for q in queries]
        self._precision_per_rho = np.array(precision_per_rho)[:, self.table_of_row]  # [query, row], for isolated rows
        row_counts = np.outer([population / len(level) for level in spine], self.row_shares)
        self._isolated_prior_precisions = 1 / _compute_prior_variance(row_counts)

    def compute_variances(self, rhos: Floats) -> Floats:
        """Return the variances by [depth, row] for `rhos` by [depth, query]."""
        pooled_rhos = self._pooling @ rhos
        precisions = np.tensordot(pooled_rhos, self._gram_matrices, 1) + self._prior_precisions
        limits = pooled_rhos.sum(axis=1)[:, None, None] + _INVARIANT_PRECISION
        ridges = _RIDGE * np.minimum(precisions, limits).max(axis=(1, 2))[:, None, None]
        self._covariances = self._row_cells @ np.linalg.inv(precisions + ridges * np.eye(precisions.shape[1]))
        isolated_precisions = self._isolated_prior_precisions + pooled_rhos @ self._precision_per_rho
        self._isolated_variances = self._is_isolated / isolated_precisions
        variances: Floats = (self._covariances * self._row_cells).sum(axis=2) + self._isolated_variances
        return variances

    def compute_gains(self, weights: Floats) -> Floats:
        """Return the negative gradient, [depth, query], of the sum of the last variances times `weights`."""
        by_cell_pair = (self._covariances * weights[:, :, None]).transpose(0, 2, 1) @ self._covariances
        joint_gains = np.tensordot(by_cell_pair, self._gram_matrices, ((1, 2), (1, 2)))
        isolated_gains = (weights * self._isolated_variances**2) @ self._precision_per_rho.T
        gains: Floats = self._pooling.T @ (joint_gains + isolated_gains)
        return gains


def _compute_prior_variance(counts: Floats) -> Floats:
    return counts * (_DISPERSION + _CELL_EFFECT_VARIANCE * counts)


def _summarise_rows(query: Query, detailed: Query, shares: Floats, joint_cells: Ints) -> tuple[Floats, Floats, Floats]:
    """Return the modelled rows of the table `query`: their joint cells, population shares and shares of its size."""
    size, row_of_cell = query.size, query.map_cells_from(detailed)
    row_shares = np.bincount(row_of_cell + 1, shares, size + 1)[1:]
    rows = np.unique(row_of_cell[joint_cells])
    rows = rows[rows >= 0]
    isolated = np.sort(np.delete(row_shares, rows))[::-1]
    # Isolated rows of similar size are binned, and one row represents each bin.
    edges = np.unique(np.geomspace(1, len(isolated) + 1, _ISOLATED_BIN_COUNT).round().astype(int)) - 1
    bin_shares = np.add.reduceat(isolated, edges[:-1]) / np.diff(edges) if len(isolated) else isolated
    row_cells = np.vstack([rows[:, None] == row_of_cell[joint_cells], np.zeros((len(bin_shares), len(joint_cells)))])
    return row_cells, np.append(row_shares[rows], bin_shares), np.append(np.ones(len(rows)), np.diff(edges)) / size
