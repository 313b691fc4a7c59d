"""Scores each rate and the median age, at every level where they follow from the published tables."""

import numpy as np
import polars as pl

from geography import Histogram, Level
from geography.arrays import Floats, compute_offsets
from pipeline.config.metrics import MEDIAN_AGE
from pipeline.metrics.areas import AreaCollector
from pipeline.metrics.derivation import DerivedCounts
from pipeline.metrics.ground_truth import GroundTruth, HistogramPair, convert_to_vectors, fill_nulls, has_null
from pipeline.metrics.indicators.pyramids import Pyramid, score_pyramids
from pipeline.metrics.rows import ALL, MetricBlock, build_block, compute_ratio, format_size_classes
from pipeline.metrics.specification import MetricSpecification, Ratio
from pipeline.model import Query

BASE_BREAKS = (100, 1000)  # the size classes of an indicator, by its true denominator
BASE_CLASSES = format_size_classes(BASE_BREAKS)
INDICATOR_SCHEMA = {"base": pl.Int64, **dict.fromkeys(["true", "published", "error"], pl.Float64)}


class IndicatorScorer:
    """Scores all indicators on construction. A `collector` receives the values of each area.

    Attributes:
        blocks: The metrics.
        skipped: The reason for each indicator that no level has.
        pyramids: The median and the worst age pyramid of each level.
    """

    def __init__(
        self,
        specification: MetricSpecification,
        truth: GroundTruth,
        published: DerivedCounts,
        collector: AreaCollector | None,
    ) -> None:
        self._truth, self._published, self._collector = truth, published, collector
        self.blocks, self.pyramids = list[MetricBlock](), list[Pyramid]()
        names = [*specification.rates, *([MEDIAN_AGE] if specification.age_bands else ())]
        self.skipped = dict.fromkeys(names, "it does not follow from the published tables")
        levels = list(filter(len, specification.design.hierarchy.levels))
        for name, ratio in specification.rates.items():
            for level in levels:
                self._score_ratio(name, ratio, level)
        for level in levels:
            for bands in specification.age_bands:
                if counts := self._get_counts(bands.query, level):
                    true, medians = (compute_medians(histogram, bands.edges) for histogram in counts)
                    self._add_values(MEDIAN_AGE, level, counts[0].compute_totals(), true, medians)
                    break
            for bands in specification.age_bands:
                if bands.by_sex and (counts := self._get_counts(bands.by_sex, level)):
                    metrics, pyramids = score_pyramids(bands, level, counts)
                    self.blocks += [build_block(metrics, level=level.name)] if metrics else []
                    self.pyramids += pyramids
                    break

    def _get_counts(self, query: Query, level: Level) -> HistogramPair | None:
        if not self._published.can_answer_query(query, level):
            return None
        return self._truth.compute_counts(query, level), self._published.get_level_counts(query, level)

    def _score_ratio(self, name: str, ratio: Ratio, level: Level) -> None:
        numerators, denominators = (self._get_counts(query, level) for query in (ratio.numerator, ratio.denominator))
        if numerators and denominators:
            bases = np.maximum(convert_to_vectors(denominators), 0)
            true, published = compute_ratio(ratio.per * np.array(convert_to_vectors(numerators)), bases)
            self._add_values(name, level, bases[0], true, published)

    def _add_values(self, name: str, level: Level, bases: Floats, true: Floats, published: Floats) -> None:
        self.skipped.pop(name, None)
        errors, classes = published - true, np.searchsorted(BASE_BREAKS, bases, "right")
        if self._collector:
            columns = dict(zip(INDICATOR_SCHEMA, (bases.astype(np.int64), true, published, errors), strict=True))
            self._collector.add_indicator_rows(name, level, pl.DataFrame(columns, nan_to_null=True))
        masks = {ALL: np.ones(len(level), bool)} | {label: classes == index for index, label in enumerate(BASE_CLASSES)}
        masks = {label: mask & ~np.isnan(true) for label, mask in masks.items()}
        if metrics := {
            label: _summarise_errors(true[mask], errors[mask]) for label, mask in masks.items() if mask.any()
        }:
            by_name = {metric: [group[metric] for group in metrics.values()] for metric in metrics[ALL]}
            self.blocks.append(build_block(by_name, level=level.name, category=name, size_class=list(metrics)))


def compute_medians(counts: Histogram, edges: Floats) -> Floats:
    """Return each area's median, interpolated within the band that starts at one of `edges`, or NaN.

    A median in the last band is its lower edge. Negative counts are taken as 0, and a null makes the median NaN.
    """
    is_unknown, counts = has_null(counts), fill_nulls(counts)
    counts = counts.with_counts(np.maximum(counts.counts, 0))
    cumulative, totals = compute_offsets(counts.counts), counts.compute_totals()
    areas = np.flatnonzero((totals > 0) & ~is_unknown)
    ranks = cumulative[counts.starts[areas]] + totals[areas] / 2
    entries = np.searchsorted(cumulative, ranks) - 1
    bands, medians = counts.cells[entries], np.full(len(counts), np.nan)
    widths = np.diff(edges, append=edges[-1])[bands]
    medians[areas] = edges[bands] + widths * (ranks - cumulative[entries]) / counts.counts[entries]
    return medians


def _summarise_errors(true: Floats, errors: Floats) -> dict[str, float]:
    is_defined = ~np.isnan(errors)
    true, errors = (values[is_defined] if is_defined.any() else values[:1] * np.nan for values in (true, errors))
    return {
        "indicator_areas": int(is_defined.sum()),
        "indicator_undefined": int((~is_defined).sum()),
        "indicator_mean_true": true.mean(),
        "indicator_me": errors.mean(),
        "indicator_mae": np.abs(errors).mean(),
        "indicator_p95": float(np.quantile(np.abs(errors), 0.95)),
        "indicator_max": np.abs(errors).max(),
    }
