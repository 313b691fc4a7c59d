"""Checks metric rows against the accuracy targets of a study, and states those targets in words."""

from collections.abc import Sequence

import polars as pl

from pipeline.errors import InputError, suggest_name
from pipeline.metrics.rows import ALL, KEY_COLUMNS
from pipeline.model.labels import Labels
from pipeline.studies.settings import AccuracyTarget

_METRIC_TITLES = {
    "mae": "mean absolute error",
    "mape": "mean absolute percent error",
    "rmse": "root mean squared error",
    "ae_max": "largest error",
    "fund_misallocated": "misallocated funds",
    "fund_misallocated_percent": "percent of the fund misallocated",
    "majority_flips": "flipped districts",
    "target_met": "percent of large areas with an accurate share of the largest group",
}


def find_worst_value(target: AccuracyTarget, rows: pl.DataFrame) -> float | None:
    """Return the least favourable value of the target's metric in `rows`, or None if no row has it."""
    matches = rows.filter(**{name: getattr(target, name) for name in KEY_COLUMNS})
    # `mae` alone would ignore the suppressed cells.
    metrics = ["mae", "mae_nulls_as_zero"] if target.metric == "mae" else [target.metric]
    values = matches.filter(pl.col("metric").is_in(metrics))["value"].to_list()
    return (min if target.max is None else max)(values, default=None)


def is_met(target: AccuracyTarget, value: float | None) -> bool:
    """Whether `value`, from `find_worst_value`, is within the limit of `target`."""
    if value is None:
        return False
    return value >= float(target.min or 0) if target.max is None else value <= float(target.max)


def validate_measured(targets: Sequence[AccuracyTarget], rows: pl.DataFrame, label: str) -> None:
    """Raise `InputError` if one of `targets` matches none of `rows`. `label` names the study."""
    for position, target in enumerate(targets, 1):
        if find_worst_value(target, rows) is not None:
            continue
        remedy = suggest_name(target.metric, rows["metric"].unique(maintain_order=True).to_list())
        if len(others := rows.filter(metric=target.metric)):
            example = ", ".join(f"{name} = {others[name][0]!r}" for name in KEY_COLUMNS if others[name][0] != ALL)
            remedy = f"Give the keys of one of its rows, such as {example or 'none'}"
        raise InputError(f"{label}: target[{position}]: no result has {target.metric!r} with these keys. {remedy}")


def describe_measure(target: AccuracyTarget, labels: Labels) -> str:
    """Return the name of `target`, or else its metric and keys in words."""
    words = [_METRIC_TITLES.get(target.metric, target.metric)]
    words += [f"in “{labels.get_table_title(target.table)}”"] if target.table != ALL else []
    words += [f"by {labels.get_level_title(target.level)}"] if target.level != ALL else []
    words += [f"({key})" for key in (target.category, target.size_class) if key != ALL]
    return target.name or " ".join(words)


def describe_limit(target: AccuracyTarget) -> str:
    """Return the limit of `target` in words, such as "at most 5"."""
    limit = f"{float(target.max or target.min or 0):,.12g}"
    return f"at least {limit}" if target.max is None else f"at most {limit}"
