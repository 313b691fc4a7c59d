"""The total absolute error of shares (TAES): the error in how a population is distributed over child areas."""

import numpy as np

from geography import Histogram
from geography.arrays import Bools, Floats, Ints, compile_scalar_kernel
from pipeline.metrics.alignment import AlignedCounts, Entries, align_entries
from pipeline.metrics.ground_truth import fill_nulls
from pipeline.metrics.rows import compute_ratio
from pipeline.model import NULL


class ShareScorer:
    """Computes the TAES of any level within the areas that have the counts `true` and `published`.

    Args:
        true: The true counts of the containing areas.
        published: Their published counts.
        is_inner: For each cell, whether it is not a margin. Inner cells are taken as shares of their sum.
        by_cell: Whether to compute a value for each cell.
    """

    def __init__(self, true: Histogram, published: Histogram, is_inner: Bools, by_cell: bool) -> None:
        self._is_inner, self._null_cells = is_inner, _find_null_cells(published)
        parents = true, fill_nulls(published)
        totals = [parent.with_counts(parent.counts * is_inner[parent.cells]).compute_totals() for parent in parents]
        self._scales = compute_ratio(1, np.array(totals), 0)
        self._entries = align_entries(*parents) if by_cell else None

    def compute_errors(self, children: AlignedCounts, parent_of_area: Ints) -> Floats:
        """Return the TAES of each cell if `by_cell`, followed by that of all inner cells. A null makes it NaN."""
        width = len(self._is_inner) if self._entries else 0
        cell_errors, total_error = np.zeros(width), 0.0
        for areas, entries in children:
            total_error += _sum_share_errors(entries, parent_of_area[areas], self._scales, self._is_inner)
            if self._entries:
                _add_cell_errors(entries, parent_of_area[areas], self._entries, np.zeros((2, width)), cell_errors)
        null_cells = np.concatenate([self._null_cells, _find_null_cells(children.published)])
        if self._entries:
            cell_errors[null_cells] = np.nan
        return np.append(cell_errors, np.nan if self._is_inner[null_cells].any() else total_error)


def _find_null_cells(counts: Histogram) -> Ints:
    return counts.cells[np.flatnonzero(counts.counts == NULL)]


@compile_scalar_kernel
def _sum_share_errors(entries: Entries, parent_of_area: Ints, scales: Floats, is_inner: Ints) -> float:
    """Return the TAES of the inner cells. `scales` has the reciprocal totals, as [true or published, parent]."""
    starts, cells, true, published = entries
    total = 0.0
    for area in range(len(parent_of_area)):
        true_scale, published_scale = scales[0, parent_of_area[area]], scales[1, parent_of_area[area]]
        for entry in range(starts[area], starts[area + 1]):
            if is_inner[cells[entry]]:
                # A fused multiply-add would leave a rounding error where the shares are equal.
                true_share, share = true[entry] * true_scale, published[entry] * published_scale
                total += max(true_share, share) - min(true_share, share)
    return total


@compile_scalar_kernel
def _add_cell_errors(entries: Entries, parent_of_area: Ints, parents: Entries, buffer: Floats, sums: Floats) -> None:
    """Add each cell's share errors to `sums`. `buffer` receives one parent's counts, as [true or published, cell]."""
    (starts, cells, true, published), (parent_starts, parent_cells, parent_true, parent_published) = entries, parents
    for area in range(len(parent_of_area)):
        if area == 0 or parent_of_area[area] != parent_of_area[area - 1]:
            for cell in range(len(sums)):
                buffer[0, cell] = buffer[1, cell] = 0
            for entry in range(parent_starts[parent_of_area[area]], parent_starts[parent_of_area[area] + 1]):
                buffer[0, parent_cells[entry]] = parent_true[entry]
                buffer[1, parent_cells[entry]] = parent_published[entry]
        for entry in range(starts[area], starts[area + 1]):
            cell = cells[entry]
            true_share = true[entry] / buffer[0, cell] if buffer[0, cell] else 0.0
            share = published[entry] / buffer[1, cell] if buffer[1, cell] else 0.0
            sums[cell] += abs(share - true_share)
