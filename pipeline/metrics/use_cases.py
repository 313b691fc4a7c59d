"""The effect of the errors on uses of the tables: redistricting, a fund, a threshold and a districting plan."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from geography import Histogram, Level
from geography.arrays import Floats, Ints
from pipeline.metrics.derivation import DerivedCounts
from pipeline.metrics.ground_truth import GroundTruth, HistogramPair, convert_to_vectors, fill_nulls, has_null
from pipeline.metrics.rows import MetricBlock, build_block, compute_percent, compute_ratio
from pipeline.metrics.specification import MetricSpecification
from pipeline.model import Query

TARGET_POPULATION, TARGET_POINTS = 500, 5  # the minimum size of an area, and the tolerance in percentage points
_REQUIRED_KEYS = {
    (TARGET := "Redistricting target"): "groups",
    (FUND := "Shared fund"): "fund",
    (THRESHOLD := "Threshold"): "threshold",
    (DEVIATION := "Population of districts"): "districts",
    (MAJORITIES := "Majorities in districts"): "districts and groups",
}
MAJORITY_MINORITY = "Majority-minority districts"


def score_use_cases(
    specification: MetricSpecification, truth: GroundTruth, published: DerivedCounts
) -> tuple[list[MetricBlock], dict[str, str]]:
    """Return the metrics of the configured use cases, and the reason for each one that was skipped."""
    blocks, skipped = [], {name: f"set {keys} to measure it" for name, keys in _REQUIRED_KEYS.items()}

    def add_use_case(
        name: str, queries: Sequence[Query], levels: Sequence[Level], compute_metrics: Callable[..., dict[str, float]]
    ) -> None:
        skipped[name] = "its counts do not follow from the published tables at these levels"
        for level in levels:
            if len(level) and all(published.can_answer_query(query, level) for query in queries):
                true_counts = (truth.compute_counts(query, level) for query in queries)
                published_counts = (published.get_level_counts(query, level) for query in queries)
                pairs = zip(true_counts, published_counts, strict=True)
                blocks.append(build_block(compute_metrics(*pairs), level=level.name))
                skipped.pop(name, None)

    design, fund, threshold = specification.design, specification.settings.fund, specification.settings.threshold
    total, groups, districts = design.schema.parse_query("total"), specification.groups, specification.districts
    if groups:
        add_use_case(TARGET, [groups, total], design.hierarchy.levels[1:], _score_redistricting)
    if fund and (eligible := specification.fund):
        add_use_case(FUND, [eligible.query], eligible.levels, partial(_score_fund, float(fund.amount), fund.minimum))
    if threshold and (eligible := specification.threshold):
        add_use_case(THRESHOLD, [eligible.query], eligible.levels, partial(_score_threshold, threshold.count))
    if districts:
        add_use_case(DEVIATION, [total], [districts], _score_deviation)
    if districts and groups:
        add_use_case(MAJORITIES, [groups, total], [districts], _score_majorities)
    if districts and (majority := specification.majority):
        add_use_case(MAJORITY_MINORITY, [majority.numerator, majority.denominator], [districts], _score_minorities)
    elif districts and groups:
        largest = truth.compute_counts(groups, design.hierarchy.spine[0]).compute_modes()[0]
        score_largest = partial(_score_minorities, cell=max(largest, 0))
        add_use_case(MAJORITY_MINORITY, [groups, total], [districts], score_largest)
    elif specification.majority:
        skipped[MAJORITY_MINORITY] = "set districts to measure it"
    return blocks, skipped


def _score_redistricting(groups: HistogramPair, totals: HistogramPair) -> dict[str, float]:
    """Count the large areas where the share of the largest published group is within tolerance. A null fails."""
    true_total, total = convert_to_vectors(totals)
    large = np.flatnonzero(true_total >= TARGET_POPULATION)
    true, published = (counts.take_areas(large) for counts in groups)
    largest, true_total, total = published.compute_modes(), true_total[large], total[large]
    true_count = true.look_up_counts(np.arange(len(large)), largest).astype(float)
    count = published.look_up_counts(np.arange(len(large)), largest).astype(float)
    is_unknown = np.isnan(total) | ((largest < 0) & has_null(published))
    # Cross-multiplied, so that rounding cannot fail a difference of exactly `TARGET_POINTS`.
    is_close = 100 * np.abs(count * true_total - true_count * total) <= TARGET_POINTS * total * true_total
    percent_met = float(compute_percent((is_close & (largest >= 0) & (total > 0)).sum(), len(large)))
    return {"target_areas": len(large), "target_met": percent_met, "target_suppressed": int(is_unknown.sum())}


def allocate_fund(amount: float, min_count: int, counts: HistogramPair) -> tuple[Floats, Floats]:
    """Allocate `amount` by the true and by the published `counts`. A null or a count below `min_count` receives 0."""
    eligible_counts = (np.where(values >= min_count, values, 0) for values in convert_to_vectors(counts))
    true_allocation, allocation = (amount * compute_ratio(values, values.sum(), 0) for values in eligible_counts)
    return true_allocation, allocation


def _score_fund(amount: float, min_count: int, counts: HistogramPair) -> dict[str, float]:
    true_allocation, allocation = allocate_fund(amount, min_count, counts)
    losses = np.maximum(true_allocation - allocation, 0)
    misallocated = max(losses.sum(), np.maximum(allocation - true_allocation, 0).sum())
    return {
        "fund_misallocated": misallocated,
        "fund_misallocated_percent": 100 * misallocated / amount,
        "fund_largest_loss": losses.max(initial=0),
        "fund_suppressed": has_null(counts[1]).sum(),
    }


def _score_threshold(threshold: int, counts: HistogramPair) -> dict[str, float]:
    true, published = convert_to_vectors(counts)
    return {
        "threshold_areas": (true >= threshold).sum(),
        "threshold_pushed_below": ((true >= threshold) & (published < threshold)).sum(),
        "threshold_pushed_above": ((true < threshold) & (published >= threshold)).sum(),
        "threshold_suppressed": np.isnan(published).sum(),
    }


def _score_deviation(totals: HistogramPair) -> dict[str, float]:
    """Score the deviation: the range of the district populations, as a percentage of their mean."""
    true, published = convert_to_vectors(totals)
    return {
        "districts": len(true),
        "deviation_true": float(compute_percent(np.ptp(true), true.mean())),
        "deviation_published": float(compute_percent(np.ptp(published), published.mean())),
        "district_mae": np.abs(published - true).mean(),
        "district_largest_error": float(compute_percent(np.abs(published - true).max(), true.mean())),
        "districts_suppressed": np.isnan(published).sum(),
    }


def _score_majorities(groups: HistogramPair, totals: HistogramPair) -> dict[str, float]:
    """Count the districts where the group with over half the population changes, appears or disappears."""
    true_total, total = convert_to_vectors(totals)
    true, published = _find_majority(groups[0], true_total), _find_majority(groups[1], total)
    suppressed_total = total - fill_nulls(groups[1]).compute_totals()
    is_unknown = np.isnan(total) | ((published < 0) & has_null(groups[1]) & (2 * suppressed_total > total))
    return {"majority_flips": ((true != published) & ~is_unknown).sum(), "majority_suppressed": is_unknown.sum()}


def _score_minorities(groups: HistogramPair, totals: HistogramPair, cell: int = 0) -> dict[str, float]:
    """Count the districts where the group in `cell` has under half the population. A null leaves one undetermined."""
    only_cell = np.where(np.arange(groups[0].width) == cell, 0, -1)
    counts = convert_to_vectors((groups[0].project_cells(only_cell, 1), groups[1].project_cells(only_cell, 1)))
    populations = np.array(convert_to_vectors(totals))
    # A total of 0 or less has no shares, so its district has no majority, whatever the group's count.
    true, published = np.where(populations <= 0, 0, 2 * np.array(counts) - populations)
    return {
        "majority_minority_true": (true < 0).sum(),
        "majority_minority_published": (published < 0).sum(),
        "majority_minority_gained": ((true >= 0) & (published < 0)).sum(),
        "majority_minority_lost": ((true < 0) & (published >= 0)).sum(),
        "majority_minority_suppressed": np.isnan(published).sum(),
    }


def _find_majority(counts: Histogram, totals: Floats) -> Ints:
    return np.where((totals > 0) & (2 * counts.compute_maxima() > totals), counts.compute_modes(), -1)
