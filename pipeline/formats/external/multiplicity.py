"""Determines how many persons a published row represents, and rejects a file in which that is ambiguous."""

from collections.abc import Callable

import polars as pl

from pipeline.config.codes import TOTAL_CODE, strip_cells
from pipeline.errors import InputError
from pipeline.model.records import Records

_NUMBER = r"^\d[\d.,' ]*$"
_COUNT_REMEDY = 'Under [report], write published.count = "COLUMN", or published.count = false if a row is one person'
_WEIGHT_REMEDY = 'Under [report], write published.weight = "COLUMN", or published.weight = false to use no weights'


def validate_unused_columns(
    label: str, sample: pl.DataFrame, may_hold_counts: bool, is_true_column: Callable[[str], bool]
) -> None:
    """Raise `InputError` if a column of `sample`, which the config does not use, may change the counts.

    Args:
        label: The name of the published file.
        sample: Its first rows, with the unused columns under their headings.
        may_hold_counts: Whether the file has no count column, and the config does not state that it needs none.
        is_true_column: Whether the true records have a column with this heading, which is then no count.
    """
    for name in sample.columns:
        texts = strip_cells(sample[name])
        texts = texts.filter(texts != "")
        is_total = texts.str.contains(TOTAL_CODE)
        if is_total.any() and not is_total.all() and not is_true_column(name):
            cause = (
                f"the column {name!r} has the value {texts.filter(is_total)[0]!r}, so persons would be counted twice"
            )
            raise InputError(f"{label}: {cause}. Remove the rows of totals, or the column")
        if may_hold_counts and 2 * texts.str.contains(_NUMBER).sum() > len(texts) and not is_true_column(name):
            cause = f"has no count column, and its numeric column {name!r} is not in the true records"
            raise InputError(f"{label}: {cause}. {_COUNT_REMEDY}")


def validate_person_rows(label: str, records: Records, count_column: str, has_all_attributes: bool) -> None:
    """Raise `InputError` if `records`, whose file lacks `count_column`, may be counted rows without their counts.

    Counted rows that have every attribute do not repeat an area and a cell, as records do.
    """
    keys = pl.DataFrame([records.get_leaves(), *records.categories], orient="col")
    if not has_all_attributes or not ((records.counts > 1).any() or keys.is_duplicated().any()):
        cause = f"has no column {count_column!r}, and its rows may be either persons or cells"
        raise InputError(f"{label}: {cause}. {_COUNT_REMEDY}")


def create_weight_error(label: str, weight_column: str) -> InputError:
    """Return the error for records that have neither counts nor the `weight_column` of the true records."""
    return InputError(f"{label}: has no column {weight_column!r}, and the true records are weighted. {_WEIGHT_REMEDY}")
