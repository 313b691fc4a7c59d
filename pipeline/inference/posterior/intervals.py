"""Intervals from the draws of a Markov chain: their quantiles, stretched for the Monte Carlo error."""

from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

from geography import Histogram
from geography.arrays import Floats, Ints, iterate_slices
from pipeline.errors import InputError
from pipeline.inference.monte_carlo import compute_prediction_error, estimate_autocorrelation_times

DEFAULT_DRAWS, MAX_DRAWS = 100, 10_000
_BATCH_ROWS = 1_000_000


def validate_confidence(confidence: float, draw_count: int) -> None:
    """Raise `InputError` unless `confidence` is a probability whose tails `draw_count` draws resolve."""
    if not 0 < confidence < 1:
        raise InputError(f"confidence must be between 0 and 1, such as 0.9, not {confidence}")
    if (draw_count + 1) * (1 - confidence) < 2:
        raise InputError(
            f"{draw_count} draws are too few for confidence = {confidence}. Raise draws, or lower confidence"
        )


def count_draws(confidence: float) -> int:
    """Return a number of draws that resolves the tails of an interval at `confidence`."""
    return min(max(DEFAULT_DRAWS, round(5 / (1 - confidence))), MAX_DRAWS)


def summarise_values(values: Floats, confidence: float) -> tuple[float, float, float]:
    """Return the mean of a statistic's `values` in the draws, and limits like those of `summarise_histograms`."""
    tail = (1 - confidence) / 2
    low, median, high = np.quantile(values, [tail, 0.5, 1 - tail], method="weibull")
    _, (factor,) = _compute_widening_factors(values[:, None], confidence)
    low, high = median - factor * (median - low), median + factor * (high - median)
    if values.min() == 0:
        low, high = max(low, 0), max(high, np.quantile(values[values > 0], 1 - tail, method="weibull"))
    return float(values.mean()), float(low), float(high)


def summarise_histograms(draws: Sequence[Histogram], confidence: float) -> Floats:
    """Return the mean, standard error, lower and upper limit of each count, as [4, area * cell].

    The upper limit is at least a quantile of the draws in which the count is positive. Otherwise a rare cell would get
    [0, 0] in every area, and its intervals would fail in exactly the areas where it has persons.
    """
    area_count, width, draw_count = len(draws[0]), draws[0].width, len(draws)
    tail, result = (1 - confidence) / 2, np.zeros((4, area_count * width))
    for areas in iterate_slices(area_count, _BATCH_ROWS // width + 1):
        chunks = [draw.slice_areas(areas.start, min(areas.stop, area_count)) for draw in draws]
        keys = [chunk.areas * width + chunk.cells for chunk in chunks]
        positive_counts = np.bincount(np.concatenate(keys))
        rows, positions = np.flatnonzero(positive_counts), np.cumsum(positive_counts > 0) - 1
        values = np.zeros((draw_count, len(rows)), np.int32)
        for row, chunk, chunk_keys in zip(values, chunks, keys, strict=True):
            row[positions[chunk_keys]] = chunk.counts
        deviation_factors, factors = _compute_widening_factors(values, confidence)
        values = np.sort(values.T.copy())
        ranks = np.maximum(np.rint((positive_counts[rows] + 1) * tail).astype(np.int64), 1)
        rank, median = round((draw_count + 1) * tail), values[:, draw_count // 2]
        low, high = (np.rint(median + factors * (values[:, index] - median)) for index in (rank - 1, -rank))
        low, high = np.maximum(low, 0), np.maximum(high, values[np.arange(len(rows)), -ranks])
        deviations = values.std(axis=1, ddof=1) * deviation_factors
        result[:, areas.start * width + rows] = values.mean(axis=1), deviations, low, high
    return result


def _compute_widening_factors(values: Floats | Ints, confidence: float) -> tuple[Floats, Floats]:
    """Return the factors of the standard deviation and of the quantile interval of each column of `values` [draw, row].

    More extreme quantiles would not do: the draws of a slow chain do not reach the tails.
    """
    times = estimate_autocorrelation_times(values)
    grid = np.geomspace(1, times.max(initial=1))  # `stdtrit` is too slow for every row
    variance_factors, degrees = compute_prediction_error(grid, len(values))
    half_widths = stdtrit(degrees, (1 + confidence) / 2) * np.sqrt(variance_factors)
    # The quantiles of independent draws already allow for their error.
    return np.interp(times, grid, np.sqrt(variance_factors)), np.interp(times, grid, half_widths / half_widths[0])
