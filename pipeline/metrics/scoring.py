"""Computes all accuracy metrics of one release."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from pipeline.metrics.accuracy import AccuracyScorer
from pipeline.metrics.analysis import ANALYSIS
from pipeline.metrics.areas import AreaCollector
from pipeline.metrics.derivation import DerivedCounts
from pipeline.metrics.ground_truth import GroundTruth
from pipeline.metrics.implausible_areas import count_implausible_areas
from pipeline.metrics.indicators.pyramids import Pyramid
from pipeline.metrics.indicators.scoring import IndicatorScorer
from pipeline.metrics.invariants import score_invariants
from pipeline.metrics.joins import score_joins
from pipeline.metrics.merged import score_detail
from pipeline.metrics.rows import concat_rows, expand_blocks
from pipeline.metrics.specification import MetricSpecification
from pipeline.metrics.sums import score_sums
from pipeline.metrics.use_cases import score_use_cases
from pipeline.release.published import PublishedTables
from pipeline.runtime.progress import Progress

PROPENSITY = "Propensity score (pMSE)"


@dataclass(frozen=True, eq=False)
class Scores:
    """The metric rows of one release or replicate."""

    rows: pl.DataFrame
    skipped: dict[str, str]  # the reason for each group of metrics that has no rows
    pyramids: Sequence[Pyramid] = ()


def score_release(
    specification: MetricSpecification,
    truth: GroundTruth,
    published: PublishedTables,
    progress: Progress,
    housing_units: tuple[GroundTruth, PublishedTables] | None = None,
    collector: AreaCollector | None = None,
    *,
    as_enums: bool = False,
) -> Scores:
    """Score `published` against `truth`, and the housing table too if `housing_units` is passed.

    A `collector` receives the results for each area. `as_enums` is as in `expand_blocks`.
    """
    tables, derived = specification.design.tables, DerivedCounts(published)
    scorer = AccuracyScorer(specification, truth, published, collector)
    with progress.track_stage("Scoring", len(tables)) as advance:
        by_table = {}
        for table in sorted(tables, key=lambda table: -table.size):  # smaller tables are aggregated from larger ones
            by_table[table] = list(scorer.score_table(table))
            advance(1)
        blocks = [*(block for table in tables for block in by_table[table]), scorer.score_all_tables()]
        use_cases, skipped = score_use_cases(specification, truth, derived)
        indicators = IndicatorScorer(specification, truth, derived, collector)
        rows = list(score_invariants(truth, published))
        rows += count_implausible_areas(specification, truth, derived, housing_units)
        rows += score_sums(truth, published)
        rows += score_joins(truth, published)
        rows += score_detail(published.merged)
        if published.copies:
            rows += specification.analysis.score_copies(truth.records, published.copies, published.synthesis)
        if housing_units and (housing := specification.housing):
            blocks += AccuracyScorer(housing, *housing_units, collector).score_table(housing.design.tables[0])
    if not published.counts_records:
        skipped[PROPENSITY] = "the method yields no records"
    if not published.copies:
        skipped[ANALYSIS] = skipped.get(PROPENSITY, "the release has no records")
    all_rows = expand_blocks([*blocks, *use_cases, *indicators.blocks], concat_rows(rows), as_enums=as_enums)
    return Scores(all_rows, skipped | indicators.skipped, indicators.pyramids)
