"""Samples the root's cells where there are too many to fit, as in linked hypercubes.

Nearly all of them would be fitted as tiny fractions and rounded to 0. A rough fit, which takes one number for each cell
and no labels, finds those first. Each cell is then kept with a probability proportional to its count, up to 1, and
stands for the ones that are dropped. Only noisy answers and invariants are read.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from geography.arrays import Floats, Ints, compile_kernel
from pipeline.model import Query
from pipeline.model.cell_maps import CellMap

MAX_ROOT_CELLS = 2_000_000  # with more, they are sampled
_MIN_SAMPLE_WEIGHT, _MAX_SAMPLE_WEIGHT = 0.02, 0.25  # persons for whom a sampled cell stands
_SWEEP_COUNT = 3
_MIN_FACTOR = 0.2  # of one update, so that negative noise rules no cell out
_OUTLIER_DEVIATIONS = 5
_BLOCK_CELLS = 1 << 12
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class RootMeasurement(NamedTuple):
    """A measured `query`, the `variance` of its noise, and a function from its ascending cells to their answers."""

    query: Query
    variance: float
    read_cells: Callable[[Ints], Floats]


def sample_root_cells(
    cells: Ints, detailed: Query, invariant: Query, measurements: Sequence[RootMeasurement]
) -> tuple[Ints, Floats]:
    """Return some of the ascending `cells` of `detailed`, and a positive starting count for each.

    Every cell of `invariant` that contains one of `cells` keeps one, so that the invariants remain feasible.
    """
    counts = np.zeros(detailed.size, np.float32)
    counts[cells] = 1
    ordered = sorted(measurements, key=lambda measurement: measurement.query.size)
    answers = [
        (_split_cell_map(query, detailed.shape), variance, read_cells(np.arange(query.size, dtype=np.int32)))
        for query, variance, read_cells in ordered
        if query.size <= MAX_ROOT_CELLS
    ]
    has_scale = False
    for _ in range(_SWEEP_COUNT):
        for cell_map, variance, values in answers:
            expected = _sum_cells(counts, cell_map, len(values))
            if not has_scale and not np.isnan(values).any():
                has_scale, scale = True, max(values.sum(), 1) / max(expected.sum(), 1)
                counts *= scale
                expected *= scale
            _scale_cells(counts, cell_map, _estimate_factors(expected, values, variance))
    for query, variance, read_cells in ordered[len(answers) :]:
        _raise_outliers(counts, _split_cell_map(query, detailed.shape), query.size, variance, read_cells)

    counts[cells] = np.maximum(counts[cells], 1e-30)
    weight = _MAX_SAMPLE_WEIGHT
    while weight > _MIN_SAMPLE_WEIGHT and np.minimum(counts, weight / 2).sum() / (weight / 2) < MAX_ROOT_CELLS:
        weight /= 2
    is_sampled = _sample_cells(counts, weight)
    required = _find_largest_cells(counts, _split_cell_map(invariant, detailed.shape), invariant.size)
    is_selected = is_sampled.copy()
    is_selected[required[required >= 0]] = True
    selected = np.flatnonzero(is_selected).astype(np.int32)
    return selected, np.maximum(counts[selected], np.where(is_sampled[selected], weight, 1e-9))


def _estimate_factors(expected: Floats, values: Floats, variance: float) -> Floats:
    """Return the posterior mean of each count over its `expected` value, for a prior variance of m + m^2."""
    residuals = np.nan_to_num(values - expected)
    # An answer far above the noise shows that the prior is wrong, however small the expected count.
    scale = np.where(residuals > _OUTLIER_DEVIATIONS * np.sqrt(variance), expected + residuals, expected)
    prior_variance = scale * (1 + scale)
    change = residuals * prior_variance / (prior_variance + variance)
    factors: Floats = np.maximum(1 + change / np.maximum(expected, 1e-20), _MIN_FACTOR)
    return factors


def _raise_outliers(
    counts: Floats, cell_map: tuple[Ints, Ints], size: int, variance: float, read_cells: Callable[[Ints], Floats]
) -> None:
    """Scale `counts` up to the answers of a very large query, wherever those are far above the noise."""
    sums = _sum_cells(counts, cell_map, size)
    for first in range(0, size, MAX_ROOT_CELLS):
        expected = sums[first : first + MAX_ROOT_CELLS]
        values = read_cells(np.arange(first, first + len(expected), dtype=np.int32))
        is_outlier = values > expected + _OUTLIER_DEVIATIONS * np.sqrt(variance)
        expected[:] = np.where(is_outlier, values / np.maximum(expected, 1e-20), 1)
    _scale_cells(counts, cell_map, sums)


def _split_cell_map(query: Query, shape: Sequence[int]) -> tuple[Ints, Ints]:
    """Return `outer` and `inner`, where detailed cell `i * len(inner) + j` is in cell `outer[i] + inner[j]`."""
    outer, inner = np.zeros(1, np.int64), np.zeros(1, np.int64)
    for terms, size in zip(CellMap.from_query(query).terms[::-1], shape[::-1], strict=True):
        if len(inner) < _BLOCK_CELLS:
            inner = np.add.outer(terms[:size], inner).ravel()
        else:
            outer = np.add.outer(terms[:size], outer).ravel()
    return outer, inner


@compile_kernel
def _sum_cells(counts: Floats, cell_map: tuple[Ints, Ints], size: int) -> Floats:
    (outer, inner), sums = cell_map, np.zeros(size)
    for i in range(len(outer)):
        for j in range(len(inner)):
            if outer[i] + inner[j] >= 0:
                sums[np.uint64(outer[i] + inner[j])] += counts[np.uint64(i * len(inner) + j)]
    return sums


@compile_kernel
def _scale_cells(counts: Floats, cell_map: tuple[Ints, Ints], factors: Floats) -> None:
    outer, inner = cell_map
    for i in range(len(outer)):
        for j in range(len(inner)):
            if outer[i] + inner[j] >= 0:
                counts[np.uint64(i * len(inner) + j)] *= factors[np.uint64(outer[i] + inner[j])]


@compile_kernel
def _find_largest_cells(counts: Floats, cell_map: tuple[Ints, Ints], size: int) -> Ints:
    """Return the detailed cell with the largest positive count in each cell of a query; -1 if there is none."""
    (outer, inner), largest, maxima = cell_map, np.full(size, -1), np.zeros(size)
    for i in range(len(outer)):
        for j in range(len(inner)):
            group, cell = outer[i] + inner[j], i * len(inner) + j
            if group >= 0 and counts[cell] > maxima[group]:
                largest[group], maxima[group] = cell, counts[cell]
    return largest


@compile_kernel
def _sample_cells(counts: Floats, weight: float) -> Ints:
    """Return a mask that has each cell with the probability `count / weight`, by a fixed low-discrepancy sequence."""
    is_sampled, threshold = np.empty(len(counts), np.bool_), 0.5
    for cell in range(len(counts)):
        threshold += _GOLDEN_RATIO
        threshold -= threshold >= 1
        is_sampled[cell] = counts[cell] > threshold * weight
    return is_sampled
