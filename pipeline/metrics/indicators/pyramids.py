"""Age pyramids, and the error in their shapes."""

from dataclasses import dataclass, replace

import numpy as np

from geography import Histogram, Level
from geography.arrays import Floats, Ints
from pipeline.metrics.age_bands import AgeBands
from pipeline.metrics.ground_truth import HistogramPair, fill_nulls, has_null
from pipeline.metrics.rows import compute_ratio

MIN_PYRAMID_POPULATION = 100
_BAND_YEARS, _TOP_AGE, _MIN_BANDS = 5, 90, 4


@dataclass(frozen=True, eq=False)
class Pyramid:
    """The `true` and `published` counts of one area, each of shape [sex, band]. `edges` are the bands' lowest ages."""

    level: str
    geocode: str
    is_worst: bool  # otherwise its dissimilarity is the median of its level
    dissimilarity: float
    sex_name: str
    sex_codes: tuple[str, ...]
    edges: Floats
    true: Ints
    published: Ints


def score_pyramids(bands: AgeBands, level: Level, counts: HistogramPair) -> tuple[dict[str, float], list[Pyramid]]:
    """Return the metrics of the areas of `MIN_PYRAMID_POPULATION` or more, and the median and the worst pyramid.

    The dissimilarity is half the sum of the absolute errors in the cells' shares, in percent. `counts` are those of
    `bands.by_sex`, whose bands are merged to five years where their edges allow it.
    """
    assert bands.by_sex
    is_kept = (bands.edges % _BAND_YEARS == 0) & (bands.edges <= _TOP_AGE)
    is_kept[0] = True
    is_kept |= is_kept.sum() < _MIN_BANDS
    edges, merged = bands.edges[is_kept], np.cumsum(is_kept) - 1
    areas = np.flatnonzero((counts[0].compute_totals() >= MIN_PYRAMID_POPULATION) & ~has_null(counts[1]))
    if not len(areas):
        return {}, []
    new_cell = np.concatenate([merged, merged + len(edges)])
    true, published = (fill_nulls(item).take_areas(areas).project_cells(new_cell, 2 * len(edges)) for item in counts)
    values = _compute_dissimilarities(true, published.with_counts(np.maximum(published.counts, 0)))
    order, sex = np.argsort(values, kind="stable"), bands.by_sex.axes[0]

    def create_pyramid(index: int) -> Pyramid:
        cells = (item.slice_areas(index, index + 1).to_dense().reshape(2, -1) for item in (true, published))
        return Pyramid(
            level.name, level.codes[int(areas[index])], False, values[index], sex.name, sex.labels, edges, *cells
        )

    pyramids = [create_pyramid(order[(len(order) - 1) // 2])]
    pyramids += [replace(create_pyramid(order[-1]), is_worst=True)] if len(order) > 1 else []
    return {"pyramid_areas": len(areas), "pyramid_mean": values.mean(), "pyramid_max": values.max()}, pyramids


def _compute_dissimilarities(true: Histogram, published: Histogram) -> Floats:
    aligned, counts = true.align_cells(published)
    areas = aligned.areas
    errors = compute_ratio(counts, published.compute_totals()[areas], 0) - aligned.counts / true.compute_totals()[areas]
    return 50 * np.bincount(areas, np.abs(errors), len(true))
