"""True and published counts over the union of their stored cells, which the metrics of a table all read."""

from collections.abc import Iterator
from typing import NamedTuple

from geography import Histogram
from geography.arrays import Ints, split_batches

_BATCH_SIZE = 2_000_000  # nonzero counts

type Entries = tuple[Ints, Ints, Ints, Ints]  # the starts and cells of aligned histograms, and both their counts


class AlignedBatch(NamedTuple):
    """The `entries` of a range of `areas`."""

    areas: slice
    entries: Entries


class AlignedCounts:
    """Iterates over `true` and `published` in batches of areas. If one batch holds them all, it is computed once."""

    def __init__(self, true: Histogram, published: Histogram) -> None:
        self.true, self.published = true, published
        self._ranges = list(split_batches(true.starts + published.starts, _BATCH_SIZE))
        self._batches = list(self._align_batches()) if len(self._ranges) == 1 else None

    def __iter__(self) -> Iterator[AlignedBatch]:
        return iter(self._batches or self._align_batches())

    def _align_batches(self) -> Iterator[AlignedBatch]:
        for start, stop in self._ranges:
            entries = align_entries(self.true.slice_areas(start, stop), self.published.slice_areas(start, stop))
            yield AlignedBatch(slice(start, stop), entries)


def align_entries(true: Histogram, published: Histogram) -> Entries:
    """Return the counts of both histograms in each cell that either stores."""
    aligned, published_counts = true.align_cells(published)
    return aligned.starts, aligned.cells, aligned.counts, published_counts
