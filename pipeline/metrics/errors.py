"""Error metrics of pairs of true and published counts.

Each `compute_` function takes `labels`, the group of each pair, and returns one array of `group_count` values for
each metric name.
"""

from functools import cached_property

import numpy as np

from geography.arrays import Floats, Ints
from pipeline.metrics.pairs import CountPairs, SortedValues, WeightedGroups
from pipeline.metrics.rows import compute_percent, compute_ratio
from pipeline.model import NULL

_QUANTILES = {"median": 0.5, "p90": 0.9, "p95": 0.95, "max": 1.0}
_DISTANCE_QUANTILES = {"min": 0.0, **{f"p{n}": n / 100 for n in (*range(10, 100, 10), 95, 99)}, "max": 1.0}
_DISTANCE_THRESHOLDS = (0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5)
ERROR_BINS = range(-6, 7)  # the errors whose frequencies are reported; the first and last bins are open-ended


class PairErrors:
    """The errors of the `visible` ones of `pairs`, which are not null. Several groupings of the pairs share them."""

    def __init__(self, pairs: CountPairs) -> None:
        self.pairs, self._is_visible = pairs, pairs.published != NULL
        self.visible = pairs.select_rows(self._is_visible)
        self.errors = (self.visible.published - self.visible.true).astype(float)

    @cached_property
    def percent_errors(self) -> Floats:
        """Where the true count is 0, the denominator is the mean of the two counts."""
        true = self.visible.true
        return compute_ratio(100 * self.errors, np.where(true > 0, true, np.abs(self.errors) / 2), 0)

    @cached_property
    def magnitudes(self) -> tuple[SortedValues, SortedValues]:
        """The absolute errors and the absolute percent errors."""
        return SortedValues(np.abs(self.errors)), SortedValues(np.abs(self.percent_errors))

    def group_visible_pairs(self, labels: Ints, group_count: int) -> WeightedGroups:
        """Return the groups of `visible`. `labels` has the group of each of `pairs`."""
        labels = labels if self.visible is self.pairs else labels[self._is_visible]
        return WeightedGroups(labels, self.visible.frequency, group_count)


def compute_bureau_metrics(source: PairErrors, labels: Ints, group_count: int) -> dict[str, Floats]:
    """Return the Census Bureau's metrics. Null cells are counted separately and excluded from them."""
    pairs, visible, groups = source.pairs, source.visible, source.group_visible_pairs(labels, group_count)
    errors, percent_errors = source.errors, source.percent_errors
    absolute, absolute_percent = (item.values for item in source.magnitudes)
    rmse = np.sqrt(groups.compute_mean(errors**2))
    metrics = {
        "cells": groups.sizes,
        "mean_true": (mean_true := groups.compute_mean(visible.true)),
        "me": groups.compute_mean(errors),
        "mae": groups.compute_mean(absolute),
        "rmse": rmse,
        "mape": groups.compute_mean(absolute_percent),
        "malpe": groups.compute_mean(percent_errors),
        "cv": compute_percent(rmse, mean_true),
        **_compute_quantile_metrics("ae", source.magnitudes[0], groups, _QUANTILES),
        **_compute_quantile_metrics("ape", source.magnitudes[1], groups, _QUANTILES),
        "ape_2_to_5": groups.compute_sum((absolute_percent >= 2) & (absolute_percent <= 5)),
        "ape_over_5": groups.compute_sum(absolute_percent > 5),
        "ape_over_10": groups.compute_sum(absolute_percent > 10),
        "ae_over_200": groups.compute_sum(absolute > 200),
        "false_zeros": groups.compute_sum((visible.true > 0) & (visible.published == 0)),
        "false_nonzeros": groups.compute_sum((visible.true == 0) & (visible.published != 0)),
    }
    metrics["suppressed"] = np.zeros(group_count)
    if visible is not pairs:
        is_null, all_cells = pairs.published == NULL, WeightedGroups(labels, pairs.frequency, group_count)
        metrics["suppressed"] = all_cells.compute_sum(is_null)
        metrics["suppressed_true"] = all_cells.compute_sum(pairs.true * is_null)
        metrics["mae_nulls_as_zero"] = all_cells.compute_mean(abs(np.where(is_null, 0, pairs.published) - pairs.true))
    return metrics


def compute_bias(source: PairErrors, labels: Ints, group_count: int) -> dict[str, Floats]:
    """Return the number of non-null cells, their mean error and their mean percent error."""
    groups = source.group_visible_pairs(labels, group_count)
    means = {"me": groups.compute_mean(source.errors), "malpe": groups.compute_mean(source.percent_errors)}
    return {"cells": groups.sizes, **means}


def compute_distances(source: PairErrors, labels: Ints, group_count: int) -> dict[str, Floats]:
    """Return the frequency of each error, and the distances of R's cellKey package.

    d1 and d3 exclude the cells where both counts are 0; d2 excludes those where the true count is 0.
    """
    visible, groups = source.visible, source.group_visible_pairs(labels, group_count)
    true, published = visible.true, visible.published
    errors, is_nonzero = published - true, (true != 0) | (published != 0)
    frequencies = groups.count_classes(np.clip(errors, ERROR_BINS[0], ERROR_BINS[-1]) - ERROR_BINS[0], len(ERROR_BINS))
    metrics = dict(zip(map(format_bin_metric, ERROR_BINS), frequencies, strict=True))
    for name, distances, mask, thresholds in (
        ("d1", np.abs(errors), is_nonzero, range(ERROR_BINS[-1])),
        ("d2", compute_ratio(np.abs(errors), true), true > 0, _DISTANCE_THRESHOLDS),
        ("d3", np.abs(np.sqrt(np.maximum(published, 0)) - np.sqrt(true)), is_nonzero, _DISTANCE_THRESHOLDS),
    ):
        values, selected = distances[mask], WeightedGroups(groups.labels[mask], visible.frequency[mask], group_count)
        metrics[f"{name}_mean"] = selected.compute_mean(values)
        metrics |= _compute_quantile_metrics(name, SortedValues(values), selected, _DISTANCE_QUANTILES)
        cumulative = selected.count_classes(np.searchsorted(thresholds, values), len(thresholds) + 1).cumsum(axis=0)
        for threshold, counts in zip(thresholds, cumulative, strict=False):
            metrics[f"{name}_up_to_{threshold}"] = compute_percent(counts, selected.sizes)
    return metrics


def format_bin_metric(error: int) -> str:
    """Return the name of the metric that counts the cells with `error`, one of `ERROR_BINS`."""
    magnitude = abs(error) if abs(error) < ERROR_BINS[-1] else "more"
    return f"changed_{'up' if error > 0 else 'down'}_{magnitude}" if error else "unchanged"


def compute_pmse(source: PairErrors, labels: Ints, group_count: int) -> dict[str, Floats]:
    """Return the propensity score MSE given area and cell, and its ratio to that expected of two random samples."""
    pairs = source.pairs
    groups, combined = WeightedGroups(labels, pairs.frequency, group_count), pairs.true + pairs.published
    record_count = groups.compute_sum(combined)
    share = compute_ratio(groups.compute_sum(pairs.published), record_count)
    propensity = compute_ratio(pairs.published, combined, 0)
    pmse = compute_ratio(groups.compute_sum(combined * (propensity - share[labels]) ** 2), record_count)
    expected = compute_ratio((groups.compute_sum(combined > 0) - 1) * (1 - share) ** 2 * share, record_count)
    return {"pmse": pmse, "pmse_ratio": compute_ratio(pmse, expected)}


def _compute_quantile_metrics(
    prefix: str, values: SortedValues, groups: WeightedGroups, probabilities: dict[str, float]
) -> dict[str, Floats]:
    quantiles = groups.compute_quantiles(values, list(probabilities.values()))
    return {f"{prefix}_{label}": row for label, row in zip(probabilities, quantiles, strict=True)}
