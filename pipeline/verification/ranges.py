"""Checks the ranges of a merged table: they agree with its rows and each other, and leave no small difference."""

import numpy as np

from geography import Histogram
from geography.arrays import Ints
from pipeline.errors import VerificationError
from pipeline.model import NULL, Design
from pipeline.model.merged import MergedTable, get_ranges_file


def check_ranges(design: Design, merged: MergedTable, threshold: int) -> None:
    """Raise `VerificationError` unless each upper bound or count exceeds the lower bounds in it by 0 or `threshold`."""
    table, name = merged.table, get_ranges_file(merged.table.name)
    if not merged.ranges:
        raise VerificationError(f"{name}: is missing")

    def check_differences(location: str, differences: Ints) -> None:
        if (differences < 0).any():
            raise VerificationError(f"{name}: {location} contradict each other")
        if ((differences > 0) & (differences < threshold)).any():
            raise VerificationError(f"{name}: {location} differ by a count below the threshold")

    for level, (lower, upper) in merged.ranges.items():
        location = f"at level {level.name},"
        check_differences(f"{location} a lower bound and 0", lower.counts)
        check_differences(f"{location} the bounds of a cell", _subtract_bounds(upper, lower))
        # An unknown upper bound counts as more than any row.
        inner_lower, inner_upper = table.drop_margins(lower), table.drop_margins(upper)
        inner_upper = inner_upper.with_counts(np.where(inner_upper.counts == NULL, 2**32, inner_upper.counts))
        rows = merged.counts[level].with_counts(np.maximum(merged.counts[level].counts, 0))
        sums = merged.sum_by_row(level, rows, inner_lower)
        check_differences(f"{location} a count and its lower bounds", rows.counts - sums)
        check_differences(f"{location} a margin and its cells", _subtract_bounds(upper, table.add_margins(inner_lower)))
        maxima = table.add_margins(inner_upper)
        is_short = (merged.sum_by_row(level, rows, inner_upper) < rows.counts).any()
        if is_short or (maxima.look_up_counts(lower.areas, lower.cells) < lower.counts).any():
            raise VerificationError(f"{name}: {location} a count exceeds the upper bounds of its cells")
        for coarse in (other for other in table.levels if other in design.hierarchy.spine and other is not level):
            if (nested := design.hierarchy.find_containing_level(level, coarse)) is not None:
                differences = _subtract_bounds(merged.ranges[coarse].upper, lower.aggregate_leaves(nested))
                check_differences(f"the ranges by {coarse.name} and by {level.name}", differences)


def _subtract_bounds(upper: Histogram, lower: Histogram) -> Ints:
    """Return the difference in each cell that has either bound, unless `upper` is unknown."""
    aligned, lower_counts = upper.align_cells(lower)
    differences: Ints = (aligned.counts - lower_counts)[aligned.counts != NULL]
    return differences
