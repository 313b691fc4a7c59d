"""The noisy measurements, in the form that estimation reads."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from geography import Histogram, Level
from geography.arrays import Bools, Floats, Ints, compute_offsets
from pipeline.model.design import Design
from pipeline.model.queries import Query

_MIN_VARIANCE = 1e-3  # such a measurement is effectively exact, and larger precisions would only lose digits


@dataclass(frozen=True, eq=False)
class Layout:
    """What is measured in a range of areas. An area's measurements are one row, with the queries concatenated.

    Attributes:
        query_indices: Indices into the list of all measured queries.
        column_offsets: The first column of each query in the row, followed by the row's length. A query that is
            drawn on demand has no columns.
        variances: The noise parameter, of shape [profile, query]; infinity where the query is not measured.
        profile: The row of `variances` that applies to each area.
    """

    query_indices: Ints
    column_offsets: Ints
    variances: Floats
    profile: Ints

    @property
    def width(self) -> int:
        """The number of measurements in a row."""
        return int(self.column_offsets[-1])

    @property
    def is_measured(self) -> Ints:
        """A mask of shape [area, query]."""
        return np.isfinite(self.variances)[self.profile]

    @cached_property
    def precisions(self) -> Floats:
        """The inverse of the noise's actual variance, of shape [profile, query]. A small parameter overstates it."""
        values = np.arange(-20, 21)
        masses = np.exp(-(values**2) / (2 * self.variances[..., None]))
        actual = np.where(self.variances < 4, masses @ values**2 / masses.sum(axis=-1), self.variances)
        return 1 / np.maximum(actual, _MIN_VARIANCE)

    def slice_areas(self, first: int, last: int) -> Layout:
        """Return the layout of the areas in `range(first, last)`."""
        return replace(self, profile=self.profile[first:last])

    def ignore_queries(self, mask: Bools) -> Layout:
        """Return a layout with the same columns, in which the queries that `mask` marks are not measured."""
        return replace(self, variances=np.where(mask, np.inf, self.variances))

    def select_queries(self, mask: Bools) -> Layout:
        """Return the layout of the queries that `mask` marks."""
        offsets = compute_offsets(np.diff(self.column_offsets)[mask])
        return Layout(self.query_indices[mask], offsets, self.variances[:, mask], self.profile)


class CellRequest(NamedTuple):
    """The ascending `cells` of the measured query with index `query`, in the areas `range(first, last)` at `depth`."""

    depth: int
    query: int
    first: int
    last: int
    cells: Ints


class CellSelection(NamedTuple):
    """The detailed cells that may be nonzero in some areas: `cells[starts[g] : starts[g + 1]]` in those of group g."""

    starts: Ints
    cells: Ints
    group_of_area: Ints


type CellReader = Callable[[CellRequest], Floats]  # returns [area, cell], with NaN where there is no measurement


class Measurements(Protocol):
    """A source of noisy measurements for each depth of the spine."""

    def slice_areas(self, depth: int, first: int, last: int) -> Callable[[], Ints]:
        """Return a loader for the areas in `range(first, last)` at `depth`, which may be sent to a worker.

        The loader returns an array of shape [area, `Layout.width`], with 0 where a query is not measured.
        """

    def select_cells(self, depth: int, first: int, last: int, selection: CellSelection) -> Callable[[], Ints]:
        """Return a loader like that of `slice_areas`, which may give 0 for a measurement of no cell in `selection`."""
        return self.slice_areas(depth, first, last)

    def select_queries(self, depth: int, first: int, last: int, mask: Bools) -> Callable[[], Ints]:
        """Return a loader like that of `slice_areas`, which may give 0 for the layout's queries outside `mask`."""
        return self.slice_areas(depth, first, last)


class OnDemandMeasurements(Measurements, Protocol):
    """Measurements whose large queries are read cell by cell."""

    def open_cells(self, depth: int, first: int, last: int) -> CellReader:
        """Return a reader for requests within `range(first, last)` at `depth`, which may be sent to a worker."""


class PublishedMeasurements(Measurements, Protocol):
    """The noisy measurements of persons in a release.

    Attributes:
        design: The release's design on the spine that was measured, which may have further levels.
        queries: All measured queries, to which `Layout.query_indices` refers.
        layouts: What is measured in every cell at each depth of that spine.
    """

    design: Design
    queries: Sequence[Query]
    layouts: Sequence[Layout]

    def iterate_area_ranges(self, depth: int) -> Iterator[tuple[int, int]]:
        """Yield ranges of areas whose measurements fit in memory together."""

    def get_row_group_size(self, depth: int) -> int:
        """Return how many rows of measurements to store together."""

    def reorder_areas(self, counts: Histogram, level: Level) -> Histogram:
        """Return `counts`, which are by the areas of the declared `level`, in the order of the measured spine."""


def list_on_demand_queries(measurements: PublishedMeasurements) -> list[Query]:
    """Return the measured queries that were drawn only in the cells that estimation requested."""
    whole = {index for layout in measurements.layouts for index in layout.query_indices.tolist()}
    return [query for index, query in enumerate(measurements.queries) if index not in whole]
