"""The expected error of each table at each level, as a smooth function of each query's rho at each level."""

from collections.abc import Sequence
from functools import partial
from typing import Protocol

import numpy as np

from geography import Level
from geography.arrays import Floats, Ints
from pipeline.methods.topdown.planner.assumptions import get_assumed_population, sample_areas
from pipeline.methods.topdown.planner.dense_variances import DenseVariances
from pipeline.methods.topdown.planner.sparse_variances import SparseVariances
from pipeline.methods.topdown.settings import TopDownSettings
from pipeline.model import Design, Query
from pipeline.model.invariant import ExactInvariant

MAX_RHO = 1e4  # every count is exact at this budget, so a larger one is modelled as this


class VarianceModel(Protocol):
    """The posterior variance of representative table rows, in a typical area at each depth of the spine.

    Attributes:
        table_of_row: The index of each row's table.
        row_shares: The share of the population in each row.
        row_weights: The share of its table's cells that each row represents.
    """

    table_of_row: Ints
    row_shares: Floats
    row_weights: Floats

    def compute_variances(self, rhos: Floats) -> Floats:
        """Return the variances by [depth, row] for `rhos` by [depth, query], and keep the state for `compute_gains`."""

    def compute_gains(self, weights: Floats) -> Floats:
        """Return the negative gradient, [depth, query], of the sum of the variances times `weights`, [depth, row]."""


class ErrorModel:
    """Predicts the mean absolute error of a published cell from the rho of each of `queries`.

    Attributes:
        levels: The levels that have areas, on or off the spine.
        is_published: [level, table]: whether the table is published at the level.
        is_exact: [level, table]: whether an exact invariant determines it there.
    """

    def __init__(self, design: Design, queries: Sequence[Query], settings: TopDownSettings) -> None:
        hierarchy, population = design.hierarchy, get_assumed_population(design, settings.plan)
        self.queries, self.tables = list(queries), design.tables
        self.levels = [level for level in hierarchy.levels if len(level)]
        model_class = SparseVariances if settings.is_sparse else DenseVariances
        self._variance_model: VarianceModel = model_class(design, queries, settings)
        rows = self._variance_model

        samples = [sample_areas(hierarchy, level) for level in self.levels]
        self._loadings = np.vstack([loadings for _, loadings in samples])
        self._counts = np.outer(np.concatenate([sizes for sizes, _ in samples]) * population, rows.row_shares)
        level_of_area = np.repeat(np.arange(len(samples)), [len(sizes) for sizes, _ in samples])
        self._area_means = np.equal.outer(np.arange(len(samples)), level_of_area) / np.bincount(level_of_area)[:, None]
        self._row_means = np.equal.outer(rows.table_of_row, np.arange(len(self.tables))) * rows.row_weights[:, None]
        self.is_published = np.array([[level in table.levels for table in self.tables] for level in self.levels])
        is_exact = partial(is_determined, design, design.exact_invariants)
        self.is_exact = np.array([[is_exact(table.query, level) for table in self.tables] for level in self.levels])

    def predict_errors(self, rhos: Floats) -> Floats:
        """Return the errors by [level, table] for `rhos` by [depth, query], and keep the state for `compute_gains`."""
        depth_variances = self._variance_model.compute_variances(rhos * min(1, MAX_RHO / rhos.sum()))
        variances = np.maximum(self._loadings @ depth_variances, 1e-12)
        # A Gaussian's mean absolute error, capped smoothly at twice the count: the error if every person is misplaced.
        errors = (np.pi / (2 * variances) + (2 * self._counts) ** -2) ** -0.5
        self._slopes = errors**3 * np.pi / (4 * variances**2)
        result: Floats = self._area_means @ errors @ self._row_means * ~self.is_exact
        return result

    def compute_gains(self, weights: Floats) -> Floats:
        """Return the negative gradient, [depth, query], of the sum of the errors times `weights`, [level, table].

        It is evaluated at the `rhos` of the last call to `predict_errors`.
        """
        by_row = self._loadings.T @ (self._area_means.T @ (weights * ~self.is_exact) @ self._row_means.T * self._slopes)
        return np.maximum(self._variance_model.compute_gains(by_row), 0)


def is_determined(design: Design, invariants: Sequence[ExactInvariant], query: Query, level: Level) -> bool:
    """Return whether one of the exact `invariants` determines the counts of `query` at `level`."""
    exact_levels = (exact.level for exact in invariants if exact.query.is_refinement_of(query))
    return any(design.hierarchy.nest_level(exact_level, level) is not None for exact_level in exact_levels)
