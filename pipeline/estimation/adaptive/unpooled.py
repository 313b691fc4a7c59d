"""The estimates of the Census Bureau's SafeTab: the second stage's measurements, and their sums."""

from statistics import NormalDist

import numpy as np

from pipeline.estimation.adaptive.margins import convert_to_margins, round_margins
from pipeline.estimation.adaptive.problem import DetailChain, DetailCounts, LevelCounts, LevelMeasurements
from pipeline.model import NULL

_SUPPRESSION_DEVIATIONS = NormalDist().inv_cdf(0.9999)


def estimate_unpooled(measurements: LevelMeasurements, chain: DetailChain, *, suppresses: bool) -> LevelCounts:
    """Return the counts of one level. With `suppresses`, a lone total that may well be noise is `NULL`."""
    details, result = measurements.details.reshape(-1), []
    for detail in range(len(chain)):
        rows = np.flatnonzero(details >= detail)
        counts, margins = np.zeros((2, len(rows), chain.get_size(detail)), np.int64)
        for measured in range(detail, len(chain)):
            is_measured, term_counts = details[rows] == measured, np.bincount(chain.map_cells(measured, detail))
            counts[is_measured] = chain.sum_cells(measurements.cells[measured], measured, detail)
            margins[is_measured] = round_margins(convert_to_margins(term_counts * measurements.cell_variance))
        result.append(DetailCounts(rows, counts, margins))
    if suppresses:
        _, totals, margins = result[0]
        is_suppressed = (details == 0) & (totals[:, 0] <= _SUPPRESSION_DEVIATIONS * measurements.cell_variance**0.5)
        totals[is_suppressed] = margins[is_suppressed] = NULL
    return result
