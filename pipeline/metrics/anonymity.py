"""The `anonymity` command: k-anonymity, l-diversity and t-closeness of any file."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from geography import Histogram
from geography.arrays import Floats, Ints, combine_labels, compact_labels, compute_offsets
from pipeline.config.codes import normalize_codes, strip_cells
from pipeline.config.sections import FileSection
from pipeline.errors import InputError
from pipeline.tabular.files import open_source
from pipeline.tabular.parsing import read_numbers, validate_no_error_values
from pipeline.tabular.source import InputSource, RowBatch

_MISSING_VALUES = ["", ".", "na", "n/a", "nan", "null"]


def anonymity(
    file: InputSource,
    keys: Sequence[str],
    sensitive: Sequence[str] = (),
    *,
    ordered: Sequence[str] = (),
    encoding: str = "utf-8",
) -> pl.DataFrame:
    """Return the k-anonymity, l-diversity and t-closeness of `file`, in the columns measure, column and value.

    Args:
        file: A path or a data frame, with one record in each row.
        keys: The quasi-identifier columns. Records that agree on all of them form an equivalence class.
        sensitive: Categorical sensitive columns.
        ordered: Numeric sensitive columns, for which t is the earth mover's distance.
        encoding: The text encoding of `file`.
    """
    if not keys or isinstance(keys, str):
        raise InputError("keys: must be a non-empty list of the quasi-identifier columns")
    columns = {name: [name] for name in (*keys, *sensitive, *ordered)}
    rows = open_source(file, "the frame", columns, {}, FileSection.from_mapping({"encoding": encoding})).read_all()
    if not len(rows):
        raise InputError(f"{rows.source.label}: has no records")

    for name in columns:
        validate_no_error_values(rows, name, strip_cells(rows[name]))
    labels, label_count = compact_labels(combine_labels([_rank_values(strip_cells(rows[name])) for name in keys]))
    sizes = np.bincount(labels, minlength=label_count)
    labels, sizes = (np.cumsum(sizes > 0) - 1)[labels], sizes[sizes > 0]
    totals = {"records": len(rows), "classes": len(sizes), "uniques": (sizes == 1).sum(), "k": sizes.min()}
    results = [(metric, "", float(value)) for metric, value in totals.items()]
    for name in dict.fromkeys((*sensitive, *ordered)):
        cells = _read_sensitive_values(rows, name, is_ordered=name in ordered)
        ranks = (ranks := _rank_values(cells)) - ranks.min()
        marginal = np.bincount(ranks) / len(ranks)
        by_class = Histogram.from_keys(labels * len(marginal) + ranks, np.ones(len(ranks)), len(sizes), len(marginal))
        if name in ordered:
            distances = _compute_ordered_distances(by_class, sizes, marginal)
        else:
            shares = by_class.counts / sizes[by_class.areas]
            distances = np.bincount(by_class.areas, np.maximum(shares - marginal[by_class.cells], 0))
        distinct_l, entropy_l = _measure_diversity(by_class, has_missing=cells.has_nulls())
        results += [("l", name, float(distinct_l)), ("entropy_l", name, entropy_l), ("t", name, float(distances.max()))]
        if cells.has_nulls():
            results.append(("missing", name, float(cells.null_count())))
    return pl.DataFrame(results, ["measure", "column", "value"], orient="row")


def _rank_values(values: pl.Series) -> Ints:
    """Return dense ranks from 1, and 0 for a null."""
    return values.rank("dense").fill_null(0).to_numpy().astype(np.int64)


def _read_sensitive_values(rows: RowBatch, column: str, *, is_ordered: bool) -> pl.Series:
    """Return null for a missing value. Two spellings of one value are equal, since they add no diversity."""
    codes = normalize_codes(strip_cells(rows[column]))
    is_missing = codes.is_in(_MISSING_VALUES) | rows.source.find_user_missing_cells(rows, column)
    if not is_ordered:
        return codes.set(is_missing, None)
    if rows[column].dtype.is_numeric():
        return rows[column].set(is_missing, None)
    return pl.Series(read_numbers(rows, column, is_missing.to_numpy()), nan_to_null=True)


def _measure_diversity(by_class: Histogram, *, has_missing: bool) -> tuple[int, float]:
    """Return distinct and entropy l-diversity. With `has_missing`, cell 0 holds missing values and is ignored."""
    is_observed = by_class.cells >= int(has_missing)
    classes, counts = by_class.areas[is_observed], by_class.counts[is_observed]
    if not (distinct_count := int(np.bincount(classes, minlength=len(by_class)).min())):
        return 0, 0.0
    shares = counts / np.bincount(classes, counts)[classes]
    return distinct_count, float(np.exp(np.bincount(classes, -shares * np.log(shares)).min()))


def _compute_ordered_distances(by_class: Histogram, sizes: Ints, marginal: Floats) -> Floats:
    """Return each class's earth mover's distance from `marginal`: the mean absolute difference of their CDFs.

    The CDF of a class is constant between its observed values, so each such interval takes two prefix sums.
    """
    classes, starts, marginal_cdf = by_class.areas, by_class.starts, np.cumsum(marginal)
    cdf_sums, offsets = np.append(0, np.cumsum(marginal_cdf)), compute_offsets(by_class.counts)
    class_cdf = (offsets[1:] - offsets[starts[classes]]) / sizes[classes]
    start, stop = by_class.cells, np.append(by_class.cells[1:], 0)
    stop[starts[1:] - 1] = len(marginal)
    crossing = np.clip(np.searchsorted(marginal_cdf, class_cdf), start, stop)
    gaps = class_cdf * (2 * crossing - start - stop) + cdf_sums[start] + cdf_sums[stop] - 2 * cdf_sums[crossing]
    distances: Floats = (np.bincount(classes, gaps) + cdf_sums[start[starts[:-1]]]) / max(len(marginal) - 1, 1)
    return distances
