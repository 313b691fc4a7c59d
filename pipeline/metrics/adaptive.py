"""The error of the tables of adaptive detail, and the coverage of their margins of error."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from geography.arrays import Floats, Ints
from pipeline.methods.adaptive.files import TableFile
from pipeline.methods.adaptive.table import AdaptiveDesign, AdaptiveTable
from pipeline.methods.adaptive.true_counts import GroupCounts
from pipeline.metrics.rows import ALL, build_rows, compute_percent, compute_ratio, concat_rows
from pipeline.model import NULL
from pipeline.model.records import Records

SELECTED = "selected detail"


def score_adaptive_tables(adaptive: AdaptiveDesign | None, records: Records, public_directory: Path) -> pl.DataFrame:
    """Return the metric rows of any tables of `adaptive`, whose files are in `public_directory`."""
    return concat_rows(_score_tables(adaptive, records, public_directory) if adaptive else ())


def _score_tables(adaptive: AdaptiveDesign, records: Records, public_directory: Path) -> Iterator[pl.DataFrame]:
    """Yield the metrics of each table by level and category.

    A category is one detail, all of them, or `SELECTED`: the finest detail that each group has in each area.
    """
    for table in adaptive.tables:
        sums = _sum_errors(adaptive, table, records, public_directory)
        sums = np.concatenate([sums, sums[:, :-1].sum(axis=1, keepdims=True)], axis=1)
        sums = np.concatenate([sums, sums.sum(axis=0, keepdims=True)])
        categories = [*(query.name for query in table.queries), SELECTED, ALL]
        for level_name, level_sums in zip([*(level.name for level in table.levels), ALL], sums, strict=True):
            cells, suppressed, withheld, errors, absolute_errors, margins, covered, nonzero, nonzero_covered = (
                level_sums.T
            )
            metrics = {
                "cells": cells,
                "suppressed": suppressed,
                "me": compute_ratio(errors, cells),
                "mae": compute_ratio(absolute_errors, cells),
                "mae_nulls_as_zero": compute_ratio(absolute_errors + withheld, cells + suppressed),
                "mean_margin": compute_ratio(margins, cells),
                "margin_coverage": compute_percent(covered, cells),
                "margin_coverage_nonzero": compute_percent(nonzero_covered, nonzero),
            }
            yield build_rows(metrics, level=level_name, table=table.name, category=categories)


def _sum_errors(adaptive: AdaptiveDesign, table: AdaptiveTable, records: Records, public_directory: Path) -> Floats:
    """Return the sums of `_sum_cell_errors`, [level, detail and then the selected one, sum]."""
    true_counts = GroupCounts.from_records(table, records)
    sums = np.zeros((len(table.levels), len(table.queries) + 1, 9))
    for first_group, groups, levels in TableFile(adaptive, table, public_directory).read_batches():
        batch_counts = true_counts.slice_groups(first_group, first_group + len(groups))
        for level_index, details in enumerate(levels):
            for detail, (rows, counts, margins) in enumerate(details):
                expected = batch_counts.compute_cells(level_index, detail, rows)
                is_finest = ~np.isin(rows, details[detail + 1].rows if detail + 1 < len(details) else [])
                sums[level_index, detail] += _sum_cell_errors(counts, margins, expected)
                sums[level_index, -1] += _sum_cell_errors(counts[is_finest], margins[is_finest], expected[is_finest])
    return sums


def _sum_cell_errors(counts: Ints, margins: Ints, expected: Ints) -> list[float]:
    is_null = counts == NULL
    errors, margins, is_nonzero = (counts - expected)[~is_null], margins[~is_null], counts[~is_null] != 0
    is_covered = np.abs(errors) <= margins
    terms = ~is_null, is_null, expected[is_null], errors, np.abs(errors), margins, is_covered
    return [float(term.sum()) for term in (*terms, is_nonzero, is_covered & is_nonzero)]
