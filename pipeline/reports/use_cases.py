"""The captions and columns of the use cases, for both the report page and the study page."""

from collections.abc import Iterator, Mapping

from pipeline.config.base import WhereClause
from pipeline.metrics.specification import MetricSpecification
from pipeline.metrics.use_cases import FUND, MAJORITY_MINORITY, TARGET, TARGET_POINTS, TARGET_POPULATION, THRESHOLD
from pipeline.reports.page import PageSection, PageTable

_TARGET_COLUMNS = {"target_areas": "Areas", "target_met": "Met, %", "target_suppressed": "Undetermined"}
_FUND_COLUMNS = {
    "fund_misallocated": "Misallocated",
    "fund_misallocated_percent": "As % of the fund",
    "fund_largest_loss": "Largest loss of one area",
    "fund_suppressed": "Suppressed areas, allocated 0",
}
_THRESHOLD_COLUMNS = {
    "threshold_areas": "True number of areas",
    "threshold_pushed_below": "False negatives",
    "threshold_pushed_above": "False positives",
    "threshold_suppressed": "Suppressed",
}
_DISTRICT_COLUMNS = {
    "districts": "Districts",
    "deviation_true": "True deviation, %",
    "deviation_published": "Published deviation, %",
    "district_mae": "MAE",
    "district_largest_error": "Largest error, %",
    "majority_flips": "Majority flips",
    "districts_suppressed": "Suppressed",
    "majority_suppressed": "Majority undetermined",
}
_MINORITY_COLUMNS = {
    "majority_minority_true": "True number",
    "majority_minority_published": "Published number",
    "majority_minority_gained": "Only as published",
    "majority_minority_lost": "Only in truth",
    "majority_minority_suppressed": "Undetermined",
}


def describe_use_cases(specification: MetricSpecification) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the caption of each use case, and the column heading of each of its metrics."""
    labels = specification.design.labels

    def describe_scope(where: WhereClause) -> str:
        return f" ({labels.describe_filter(where)})" if where else ""

    question = f"is the largest group's share accurate to within {TARGET_POINTS} percentage points?"
    yield f"{TARGET}: in areas of {TARGET_POPULATION} persons or more, {question}", _TARGET_COLUMNS
    if fund := specification.settings.fund:
        amount = f"{float(fund.amount):,.0f}"
        rule = f"in proportion to their counts{describe_scope(fund.where)}"
        yield f"{FUND}: {amount} allocated to the areas of a level {rule}", _FUND_COLUMNS
    if threshold := specification.settings.threshold:
        count = f"a count{describe_scope(threshold.where)} of {threshold.count:,} or more"
        yield f"{THRESHOLD}: which areas have {count}?", _THRESHOLD_COLUMNS
    caption = "Districts: deviation is the largest population minus the smallest, as a percentage of the mean"
    yield caption, _DISTRICT_COLUMNS
    group, population = "the group that is largest overall", "the population"
    if majority := specification.settings.majority:
        group, population = f"the majority{describe_scope(majority.where)}", population + describe_scope(majority.among)
    yield f"{MAJORITY_MINORITY}: those where {group} is under half of {population}", _MINORITY_COLUMNS


def build_use_case_section(tables: list[PageTable], skipped: Mapping[str, str]) -> PageSection:
    """Return the section with `tables`, followed by a table of the reasons in `skipped`."""
    if skipped:
        tables = [*tables, PageTable("Not measured", ["Metric", "Reason"], list(skipped.items()), 2)]
    return PageSection("Use cases", "The effect of the errors on decisions that depend on the counts.", tables)
