"""The error of published sums and means, and the component of it that is due to clamping."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from pipeline.metrics.ground_truth import GroundTruth
from pipeline.metrics.rows import build_rows, compute_percent, compute_ratio
from pipeline.model import NULL
from pipeline.model.counts import Aggregator
from pipeline.model.records import AMOUNT
from pipeline.release.published import PublishedTables
lazy from pipeline.steps.magnitude import compute_contributions, create_sum_aggregator


def score_sums(truth: GroundTruth, published: PublishedTables) -> Iterator[pl.DataFrame]:
    """Yield the errors of non-null inner cells. A mean is scored where the true and published counts are positive."""
    design, sums, records = published.design, published.sums, truth.records
    if sums is None:
        return
    amounts, true_sums = records.arrays[AMOUNT + sums.amount], create_sum_aggregator(design, records, sums.amount)
    clamped_sums = sums.clamp and Aggregator(design, records, compute_contributions(records, sums.clamp(amounts)))
    for table in design.tables:
        counts_by_level, sums_by_level = published.cells(table), sums.cells(table)
        for level in table.levels:
            true = true_sums.get_level_counts(table.query, level)
            aligned, values = true.align_cells(table.drop_margins(sums_by_level[level]))
            is_visible, indices = values != NULL, (aligned.areas, aligned.cells)
            errors = (values - aligned.counts)[is_visible].astype(float)
            cell_count = len(level) * table.query.size - (~is_visible).sum()
            true_counts = truth.compute_counts(table.query, level, table.universe).look_up_counts(*indices)
            counts = table.drop_margins(counts_by_level[level]).look_up_counts(*indices)
            has_mean = is_visible & (true_counts > 0) & (counts > 0) & table.has_means
            mean_errors = values[has_mean] / counts[has_mean] - aligned.counts[has_mean] / true_counts[has_mean]
            metrics = {
                "sum_me": compute_ratio(errors.sum(), cell_count),
                "sum_mae": compute_ratio(np.abs(errors).sum(), cell_count),
                "mean_mae": compute_ratio(np.abs(mean_errors).sum(), len(mean_errors)),
            }
            if clamped_sums:
                bias = clamped_sums.get_level_counts(table.query, level).counts.sum() - true.counts.sum()
                metrics["clamping_bias"] = compute_ratio(bias, cell_count)
                metrics["clamping_bias_percent"] = compute_percent(bias, abs(true.counts.sum()))
            yield build_rows(metrics, level=level.name, table=table.name)
