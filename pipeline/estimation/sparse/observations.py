"""What the noisy measurements say about a range of areas: whole queries pooled upward, and others read on demand."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from geography.arrays import Bools, Floats, Ints
from pipeline.model.measurements import CellReader, CellRequest, Layout

_MAX_VALUES_PER_READ = 1 << 22


class Pooled(NamedTuple):
    """Unbiased `values`, [area, cell of all whole queries], and their `variances`, [area, query]; infinite if none."""

    values: Floats
    variances: Floats

    @classmethod
    def from_measurements(cls, rows: Ints, layout: Layout, column_offsets: Ints) -> Pooled:
        """Spread the `rows` of one level over the columns of all measured queries, which begin at `column_offsets`."""
        values, variances = (
            np.zeros((len(rows), column_offsets[-1])),
            np.full((len(rows), len(column_offsets) - 1), np.inf),
        )
        for query, first, last, noise in zip(
            layout.query_indices,
            layout.column_offsets,
            layout.column_offsets[1:],
            get_variances(layout).T,
            strict=False,
        ):
            if last > first and np.isfinite(noise).any():
                values[:, column_offsets[query] : column_offsets[query + 1]] = rows[:, first:last]
                variances[:, query] = noise
        return cls(values, variances)

    def slice_areas(self, first: int, last: int) -> Pooled:
        """Return the estimates of the areas in `range(first, last)`."""
        return Pooled(self.values[first:last], self.variances[first:last])

    def merge_areas(self, starts: Ints) -> Pooled:
        """Return the sums over consecutive areas that begin at `starts`, which ends with their number."""
        return Pooled(np.add.reduceat(self.values, starts[:-1]), np.add.reduceat(self.variances, starts[:-1]))

    def average_with(self, other: Pooled, column_offsets: Ints) -> Pooled:
        """Return the inverse-variance mean of these estimates and of independent `other` ones."""
        with np.errstate(divide="ignore"):
            variances = 1 / (1 / self.variances + 1 / other.variances)
        weights = np.divide(variances, other.variances, out=np.zeros_like(variances), where=np.isfinite(variances))
        return Pooled(
            self.values + weights.repeat(np.diff(column_offsets), 1) * (other.values - self.values), variances
        )

    def estimate_totals(self, column_offsets: Ints, is_complete: Bools) -> tuple[Floats, Floats]:
        """Return each area's best linear estimate of its population, and the variance of that.

        `is_complete` marks the queries that leave no category out, and so count every person.
        """
        sizes = np.diff(column_offsets)
        precisions = is_complete / (self.variances * np.maximum(sizes, 1))
        total_precisions = precisions.sum(axis=1) + 1e-30
        totals = np.zeros(len(precisions))
        for query in np.flatnonzero(precisions.any(axis=0)):
            totals += precisions[:, query] * self.values[:, column_offsets[query] : column_offsets[query + 1]].sum(
                axis=1
            )
        return totals / total_precisions, 1 / total_precisions


def get_variances(layout: Layout) -> Floats:
    """Return the actual variance of the noise, [area, query of `layout`]; infinity where there is no measurement."""
    with np.errstate(divide="ignore"):
        variances: Floats = (1 / layout.precisions)[layout.profile]
    return variances


class CellSource(NamedTuple):
    """Areas at `depth` whose measurements of one query stand for those of a range of areas.

    Attributes:
        reader: The reader of the areas from `first_area`.
        owners: For each of these areas, the index in the range of itself or of its ancestor.
        is_used: For each, whether it is the highest area on its path that measures the query.
    """

    depth: int
    first_area: int
    reader: CellReader
    owners: Ints
    is_used: Ints


@dataclass
class OnDemandCells:
    """The queries of a range of areas that are drawn on demand.

    An area that does not measure one is given the sum of its highest descendants that do.

    Attributes:
        query_indices: Those queries, among all measured ones.
        sources: For each, where its measurements are.
        variances: The variance of each [area, query]; infinity if some leaf below the area is not covered.
        requests: All that has been read so far.
    """

    query_indices: Sequence[int]
    sources: Sequence[Sequence[CellSource]]
    variances: Floats
    requests: list[CellRequest] = field(default_factory=list)

    def read_sums(self, query: int, starts: Ints, cells: Ints) -> Floats:
        """Return the noisy counts, [cell, union], of the ascending `cells` of the query at position `query`.

        The unions are of consecutive areas that begin at `starts`. A count is NaN if the source does not have it.
        """
        sums, step = np.zeros((len(starts) - 1, len(cells))), max(1, _MAX_VALUES_PER_READ // len(cells))
        for source in self.sources[query]:
            begin, end = np.searchsorted(source.owners, starts[[0, -1]]).tolist()
            for first in range(begin, end, step):
                last = min(first + step, end)
                if not (is_used := source.is_used[first:last]).any():
                    continue
                request = CellRequest(
                    source.depth, self.query_indices[query], source.first_area + first, source.first_area + last, cells
                )
                self.requests.append(request)
                values = source.reader(request)
                unions = np.searchsorted(starts, source.owners[first:last][is_used], "right") - 1
                edges = np.flatnonzero(np.diff(unions, prepend=-1))
                values = values if is_used.all() else values[is_used]
                sums[unions[edges]] += values if len(edges) == len(unions) else np.add.reduceat(values, edges)
        return np.ascontiguousarray(sums.T)
