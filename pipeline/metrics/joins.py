"""The bias that truncation gives tables of persons by household attributes, and the error of averages."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from pipeline.metrics.ground_truth import GroundTruth
from pipeline.metrics.rows import build_rows, compute_percent, compute_ratio
from pipeline.model import NULL, Table
from pipeline.model.truncation import aggregate_truncated
from pipeline.release.published import PublishedTables


def score_joins(truth: GroundTruth, published: PublishedTables) -> Iterator[pl.DataFrame]:
    """Yield the metric rows of each truncated join and each average, by level."""
    for table in published.design.tables:
        if table.is_join and published.properties.truncates_joins:
            yield from _score_truncation(truth, published, table)
        if table.mean_of:
            yield from _score_average(truth, published, table, table.mean_of)


def _score_truncation(truth: GroundTruth, published: PublishedTables, table: Table) -> Iterator[pl.DataFrame]:
    truncated = aggregate_truncated(published.design, truth.records, table)
    for level in table.levels:
        true = truth.compute_counts(table.query, level)
        dropped = true.subtract_counts(truncated.get_level_counts(table.query, level)).counts
        metrics = {
            "truncation_bias": compute_ratio(-dropped.sum(), len(level) * table.query.size),
            "truncation_bias_percent": compute_percent(-dropped.sum(), true.counts.sum()),
            "truncation_max": dropped.max(initial=0),
        }
        yield build_rows(metrics, level=level.name, table=table.name)


def _score_average(
    truth: GroundTruth, published: PublishedTables, table: Table, numerator: Table
) -> Iterator[pl.DataFrame]:
    """Score the inner cells whose true and published household counts are positive."""
    households_by_level, persons_by_level = published.cells(table), published.cells(numerator)
    for level in table.levels:
        true_households = truth.compute_counts(table.query, level, table.universe)
        indices = true_households.areas, true_households.cells
        true_means = truth.compute_counts(numerator.query, level).look_up_counts(*indices) / true_households.counts
        households = table.drop_margins(households_by_level[level]).look_up_counts(*indices)
        persons = table.drop_margins(persons_by_level[level]).look_up_counts(*indices)
        has_mean = (households > 0) & (persons != NULL)
        errors = persons[has_mean] / households[has_mean] - true_means[has_mean]
        metrics = {
            "mean_me": compute_ratio(errors.sum(), len(errors)),
            "mean_mae": compute_ratio(np.abs(errors).sum(), len(errors)),
        }
        yield build_rows(metrics, level=level.name, table=table.name)
