"""Metrics as long-format rows: level, table, category, size_class, metric, value."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from geography.arrays import Floats, Ints

ALL = "all"
KEY_COLUMNS = ("level", "table", "category", "size_class")
ROW_SCHEMA = pl.Schema({**dict.fromkeys((*KEY_COLUMNS, "metric"), pl.String()), "value": pl.Float64()})


class KeyColumn(NamedTuple):
    """A dictionary-encoded key: group `g` has `labels[indices[g]]`."""

    indices: Ints
    labels: Sequence[str]


class MetricBlock(NamedTuple):
    """Metrics in wide form, from which `expand_blocks` builds millions of rows with a few calls to polars.

    Attributes:
        metrics: For each metric name, a scalar or one value per group.
        keys: For any of `KEY_COLUMNS`, the key of all groups or of each. The default is `ALL`.
    """

    metrics: Mapping[str, Any]
    keys: Mapping[str, str | KeyColumn]


def build_rows(metrics: Mapping[str, Any], suffix: str = "", /, **keys: Sequence[str] | pl.Series) -> pl.DataFrame:
    """Return one row of `ROW_SCHEMA` for each group and metric of `build_block` whose value is not NaN."""
    return expand_blocks([build_block(metrics, suffix, **keys)])


def build_block(metrics: Mapping[str, Any], suffix: str = "", /, **keys: Sequence[str] | pl.Series) -> MetricBlock:
    """Return the metrics of some groups.

    Args:
        metrics: For each metric name, a scalar or one value per group.
        suffix: Appended to each metric name.
        **keys: For any of `KEY_COLUMNS`, a string or one string per group. The default is `ALL`.
    """
    columns = {
        name: key if isinstance(key, str) else KeyColumn(np.arange(len(key)), list(key)) for name, key in keys.items()
    }
    return MetricBlock({name + suffix: values for name, values in metrics.items()}, columns)


def expand_blocks(
    blocks: Sequence[MetricBlock], other_rows: pl.DataFrame | None = None, *, as_enums: bool = False
) -> pl.DataFrame:
    """Return a row for each group and metric of `blocks` whose value is not NaN, followed by `other_rows`.

    The rows have `ROW_SCHEMA`. With `as_enums`, its text columns are `Enum`s, which are faster to filter and write.
    """
    dictionaries = {name: {ALL: 0} for name in (*KEY_COLUMNS, "metric")}
    codes, row_counts, value_chunks = {name: list[Ints]() for name in dictionaries}, [], []
    label_codes: dict[tuple[str, int], Ints] = {}

    def encode_labels(name: str, labels: Iterable[str]) -> Ints:
        dictionary = dictionaries[name]
        return np.array([dictionary.setdefault(label, len(dictionary)) for label in labels], np.uint32)

    for block in blocks:
        values = np.array([np.atleast_1d(metric) for metric in block.metrics.values()], float)
        values = np.add(values.T, 0.0, order="C")  # -0.0 becomes 0.0
        for name in KEY_COLUMNS:
            if isinstance(key := block.keys.get(name, ALL), str):
                codes[name].append(encode_labels(name, [key]).repeat(len(values)))
                continue
            if (cache_key := (name, id(key.labels))) not in label_codes:  # the blocks of a table share its categories
                label_codes[cache_key] = encode_labels(name, key.labels)
            codes[name].append(label_codes[cache_key][key.indices])
        metric_codes = np.tile(encode_labels("metric", block.metrics), len(values))
        counts, values = np.full(len(values), len(block.metrics)), values.reshape(-1)
        if len(undefined := np.flatnonzero(is_nan := np.isnan(values))):
            counts -= np.bincount(undefined // len(block.metrics), minlength=len(counts))
            metric_codes, values = metric_codes[~is_nan], values[~is_nan]
        codes["metric"].append(metric_codes)
        row_counts.append(counts)
        value_chunks.append(values)
    counts, columns = np.concatenate(row_counts), {}
    group_of_row = pl.Series(np.repeat(np.arange(len(counts), dtype=np.uint32), counts))
    for name, dictionary in dictionaries.items():
        if as_enums and other_rows is not None:
            encode_labels(name, other_rows[name].unique(maintain_order=True))
        labels = pl.Series(list(dictionary), dtype=pl.Enum(list(dictionary)) if as_enums else pl.String)
        column = labels[pl.Series(np.concatenate(codes.pop(name)))]
        columns[name] = column if name == "metric" else column[group_of_row]
    rows = pl.DataFrame(columns | {"value": pl.Series(np.concatenate(value_chunks))})
    return rows if other_rows is None else rows.vstack(other_rows.cast(rows.schema))


def concat_rows(frames: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """Concatenate zero or more frames of `ROW_SCHEMA`."""
    return pl.concat([pl.DataFrame(schema=ROW_SCHEMA), *frames])


def compute_ratio(numerator: Any, denominator: Any, default: float = np.nan) -> Floats:
    """Divide elementwise, with `default` where `denominator` is 0."""
    result = np.full(np.broadcast(numerator, denominator).shape, float(default))
    np.divide(numerator, denominator, out=result, where=np.not_equal(denominator, 0))
    return result


def compute_percent(value: Any, total: Any) -> Floats:
    """Return `value` as a percentage of `total`, with NaN where `total` is 0."""
    return compute_ratio(np.multiply(value, 100.0), total)


def format_size_classes(breaks: Sequence[int]) -> list[str]:
    """Name the classes that start at 0 and at each of `breaks`. A spreadsheet would parse "1-4" as a date."""
    bins = zip([0, *breaks], breaks, strict=False)
    return [f"{low:,}" if high == low + 1 else f"{low:,} to {high - 1:,}" for low, high in bins] + [f"{breaks[-1]:,}+"]
