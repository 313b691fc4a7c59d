"""A chi-squared test of independence that accounts for the noise.

Each residual is scaled by its Poisson variance plus that of the noise, and the fitted margins are projected out, which
makes the statistic asymptotically chi-squared (Kifer and Rogers, 2017). The p-value is from a parametric bootstrap, so
that it also holds for small counts and for Laplace noise.
"""

from collections.abc import Sequence

import numpy as np

from geography.arrays import Floats
from pipeline.errors import InputError
from pipeline.inference.estimates import Estimates, build_normal_rows, compute_critical_value
from pipeline.inference.noisy_tables.table import NoisyTable
from pipeline.privacy.moments import tabulate_probabilities
from pipeline.runtime.paths import StrPath

_MIN_MARGIN = 0.5  # replaces a noisy margin that is not positive
_MAX_AXIS_LENGTH = 120


def assess_independence(
    release: StrPath,
    table: str,
    *,
    level: str | None = None,
    areas: Sequence[str] | str = (),
    replicates: int = 999,
    seed: int | None = None,
    confidence: float = 0.9,
) -> Estimates:
    """Test whether the two axes of `table` are independent in the population of one area.

    The diagnostics are `statistic`, `degrees_of_freedom` and `p_value`. Each row estimates the excess of a cell's
    expected count over that under independence.

    Args:
        release: A release by `noise`, or by `topdown` with published measurements.
        table: The name of a table or, under TopDown, a measured query, with two axes.
        level: One of its levels. Defaults to the first.
        areas: The code of the area, unless `level` has only one.
        replicates: The number of tables to simulate under independence.
        seed: Makes the p-value reproducible.
        confidence: The confidence level of the intervals.
    """
    compute_critical_value(confidence)
    noisy, generator = NoisyTable.from_release(release, table, level, areas), np.random.default_rng(seed)
    shape = noisy.selection.table.query.shape
    if len(shape) != 2 or min(shape) < 2 or max(shape) > _MAX_AXIS_LENGTH:
        raise InputError(f"the table {table} has shape {shape}. Use one with two axes of 2 to {_MAX_AXIS_LENGTH} cells")
    if len(noisy.counts) != 1:
        raise InputError(f"the test is for one area, and {len(noisy.counts):,} are selected. Give one code in areas")
    if not 19 <= replicates <= 1_000_000:
        raise InputError(f"replicates must be from 19 to 1,000,000, not {replicates}")
    values, probabilities = tabulate_probabilities(noisy.get_distributions()[0])
    counts, variance = noisy.counts.reshape(1, *shape).astype(float), float(noisy.variances.max())
    (expected,), (statistic,) = _fit_independence(counts), _compute_statistics(counts, variance)
    exceedance_count = 0
    for start in range(0, replicates, 200):
        size = (min(200, replicates - start), *shape)
        simulated = generator.poisson(expected, size) + generator.choice(values, size, p=probabilities)
        exceedance_count += int((_compute_statistics(simulated.astype(float), variance) >= statistic - 1e-9).sum())
    diagnostics = {
        "statistic": float(statistic),
        "degrees_of_freedom": (shape[0] - 1) * (shape[1] - 1),
        "p_value": (1 + exceedance_count) / (1 + replicates),
    }
    # By the delta method, the errors of the excesses are those of the cells, centred along both axes.
    left, right = (np.eye(len(sums)) - sums[:, None] / expected.sum() for sums in (expected.sum(1), expected.sum(0)))
    variances = left**2 @ (np.maximum(counts[0], 0) + variance) @ (right**2).T
    rows = build_normal_rows(noisy.label_cells(), (counts - expected).reshape(-1), variances.reshape(-1), confidence)
    return Estimates(rows, "Chi-squared test of independence under noise", confidence, diagnostics)


def _fit_independence(counts: Floats) -> Floats:
    """Return the expected counts under independence, from `counts` of shape [table, row, column]."""
    rows, columns = (np.maximum(counts.sum(axis, keepdims=True), _MIN_MARGIN) for axis in (2, 1))
    expected: Floats = rows * columns / rows.sum(axis=1, keepdims=True)
    return expected


def _compute_statistics(counts: Floats, noise_variance: float) -> Floats:
    """Return the least weighted sum of squared residuals of each table, with the model linearised at its fit."""
    expected = _fit_independence(counts)
    precisions, residuals = 1 / (expected + noise_variance), counts - expected
    weights, scores = expected**2 * precisions, expected * precisions * residuals
    # The row effects have a diagonal normal matrix, so they are eliminated first. The last column is the reference.
    row_weights, row_scores = weights.sum(axis=2), scores.sum(axis=2)
    loadings = (weights / row_weights[:, :, None]).mT
    normal = (np.eye(counts.shape[2]) * weights.sum(axis=1)[:, None] - loadings @ weights)[:, :-1, :-1]
    column_scores = (scores.sum(axis=1) - np.matvec(loadings, row_scores))[:, :-1]
    explained = np.vecdot(column_scores, np.linalg.solve(normal, column_scores[:, :, None])[:, :, 0])
    explained += (row_scores**2 / row_weights).sum(axis=1)
    statistics: Floats = (precisions * residuals**2).sum(axis=(1, 2)) - explained
    return statistics
