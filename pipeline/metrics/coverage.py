"""Detects an external release that lacks whole areas or categories, which would otherwise be scored as 0."""

import numpy as np

from geography import Histogram, Level
from geography.arrays import Ints
from pipeline.errors import InputError
from pipeline.metrics.ground_truth import GroundTruth
from pipeline.model import NULL, Table
from pipeline.release.published import PublishedTables

MIN_ABSENT_COUNT = 100  # protection may empty a smaller area or category
_ERROR_FACTOR = 2  # or one that is below this multiple of the largest error of the others
_REMEDY = (
    "Complete the file, or restrict the config to what it covers. If it is complete, write "
    'published.absent_rows = "zero" under [report], or "suppressed" for tables that omit suppressed cells'
)


def validate_coverage(label: str, truth: GroundTruth, published: PublishedTables) -> None:
    """Raise `InputError` if an area or a category of any table has a large true count, and no published one."""
    for table in published.design.tables:
        true_counts, published_counts = truth.compute_table_counts(table), published.cells(table)
        for level in filter(len, table.levels):
            true, counts = (table.drop_margins(by_level[level]) for by_level in (true_counts, published_counts))
            if cause := _describe_absent_counts(table, level, true, counts):
                raise InputError(f"{label}: in the table {table.name}, {cause}. {_REMEDY}")


def _describe_absent_counts(table: Table, level: Level, true: Histogram, published: Histogram) -> str | None:
    suffix = "has no published count other than 0, which the errors elsewhere do not explain"
    if len(areas := _find_absent_groups(true, true.areas, published, published.areas, len(level))):
        return f"{level.name} {level.codes[int(areas[0])]!r} {suffix} ({len(areas):,} of {len(level):,} areas)"
    for index, axis in enumerate(table.query.axes):
        true_groups, groups = (_get_categories(table, index, counts) for counts in (true, published))
        if len(categories := _find_absent_groups(true, true_groups, published, groups, len(axis.labels))):
            return f"{axis.name} = {axis.labels[categories[0]]!r} at the level {level.name} {suffix}"
    return None


def _find_absent_groups(true: Histogram, true_groups: Ints, published: Histogram, groups: Ints, size: int) -> Ints:
    """Return the groups without a published count whose true sum is too large for protection to have removed.

    `true_groups` and `groups` assign each stored count of `true` and of `published` to one of `size` groups.
    """
    true_sums, is_listed = np.bincount(true_groups, true.counts, size), np.bincount(groups, minlength=size) > 0
    is_complete = is_listed & (np.bincount(groups, published.counts == NULL, size) == 0)
    errors = np.abs(np.bincount(groups, published.counts, size) - true_sums)[is_complete]
    return np.flatnonzero(~is_listed & (true_sums >= max(MIN_ABSENT_COUNT, _ERROR_FACTOR * errors.max(initial=0))))


def _get_categories(table: Table, axis: int, counts: Histogram) -> Ints:
    """Return the index on `axis` of each stored cell of `counts`."""
    return np.unravel_index(counts.cells, table.query.shape)[axis]
