"""Who gains and who loses: the net error of types of area, the undercount of each group, and shifts of a fund.

A suppressed count is taken as 0 throughout.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl

from geography import Level
from pipeline.metrics.derivation import DerivedCounts
from pipeline.metrics.ground_truth import GroundTruth, convert_to_vectors, fill_nulls
from pipeline.metrics.rows import build_rows, compute_percent, compute_ratio
from pipeline.metrics.specification import MetricSpecification
from pipeline.metrics.use_cases import allocate_fund
from pipeline.model import Query
from pipeline.release.published import PublishedTables

AREA_TYPES = SMALLEST, LARGEST, MOST_MIXED = "smallest quarter", "largest quarter", "most mixed quarter"
_MIN_GROUP_SHARE = 0.01
_MIN_FUND_AREAS = 10


def score_impacts(
    specification: MetricSpecification, truth: GroundTruth, published: PublishedTables
) -> Iterator[pl.DataFrame]:
    """Yield the rows of each impact that follows from `published`, at the finest level where it does."""
    design, groups, counts = specification.design, specification.homogeneity_query, DerivedCounts(published)
    total = design.schema.parse_query("total")

    def find_finest_level(query: Query) -> Level | None:
        return next((level for level in design.hierarchy.spine[::-1] if counts.can_answer_query(query, level)), None)

    if level := find_finest_level(total):
        yield _score_area_types(truth, counts, total, groups, level)
    if groups.size > 1 and (level := find_finest_level(groups)):
        true, shown = truth.compute_counts(groups, level).align_cells(
            fill_nulls(counts.get_level_counts(groups, level))
        )
        sizes = np.bincount(true.cells, true.counts, groups.size)
        missing = np.bincount(true.cells, np.clip(true.counts - shown, 0, true.counts), groups.size)
        order = np.argsort(-sizes, kind="stable")
        order = order[sizes[order] >= _MIN_GROUP_SHARE * sizes.sum()]
        metrics = {"group_persons": sizes[order], "group_displaced_percent": compute_percent(missing, sizes)[order]}
        names = pl.Series([groups.describe_cell(cell) for cell in order.tolist()], dtype=pl.String)
        yield build_rows(metrics, level=level.name, category=names)
    fund, eligible, level = specification.settings.fund, specification.fund, select_fund_level(specification)
    if fund and eligible and level and counts.can_answer_query(eligible.query, level):
        pair = truth.compute_counts(eligible.query, level), counts.get_level_counts(eligible.query, level)
        true_allocation, allocation = allocate_fund(float(fund.amount), fund.minimum, pair)
        changes = allocation - true_allocation
        for name, area in {"fund_top_gain": int(changes.argmax()), "fund_top_loss": int(changes.argmin())}.items():
            yield build_rows({name: abs(changes[area])}, level=level.name, category=level.codes[area])


def select_fund_level(specification: MetricSpecification) -> Level | None:
    """Return the level that represents the fund: the first that it names, or else the first of enough areas."""
    if not (fund := specification.settings.fund) or not specification.fund:
        return None
    levels = [level for level in specification.fund.levels if len(level)]
    preferred = (level for level in levels if fund.levels or len(level) >= _MIN_FUND_AREAS)
    return next(preferred, max(levels, key=len, default=None))


def _score_area_types(
    truth: GroundTruth, counts: DerivedCounts, total: Query, groups: Query, level: Level
) -> pl.DataFrame:
    true, published = convert_to_vectors((truth.compute_counts(total, level), counts.get_level_counts(total, level)))
    errors, inhabited = np.nan_to_num(published) - true, np.flatnonzero(true)
    modal_shares = compute_ratio(truth.compute_counts(groups, level).compute_maxima(), true)
    quarters = [
        inhabited[np.argsort(keys[inhabited], kind="stable")[: len(inhabited) // 4]]
        for keys in (true, -true, modal_shares)
    ]
    percents = [compute_percent(errors[areas].sum(), true[areas].sum()) for areas in quarters]
    return build_rows({"net_error_percent": percents}, level=level.name, size_class=AREA_TYPES)
