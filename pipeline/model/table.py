"""A published table: a query at some levels, with or without margins and subtotals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from geography import Level
from geography.arrays import Ints
from pipeline.errors import InputError
from pipeline.model.queries import Query
from pipeline.model.subtotals import Subtotals

MARGIN = "Total"
NULL = -(2**62)  # the sentinel in a histogram for a cell that is published as null
MAX_TABLE_CELLS = 20_000_000  # in one area
DEFAULT_MAX_MEMBERS = 10
MAX_DENSE_ROWS = 200_000_000  # of a table that lists its zeros


class Summable(Protocol):
    """Values by area and cell that can be summed over cells, such as a `Histogram`."""

    def project_cells(self, new_cell: Ints, width: int) -> Self:
        """Return the sums in `width` cells, where `new_cell` maps each current cell to a new one or to -1."""


@dataclass(frozen=True, eq=False)
class Table:
    """The published cells of `query` at each of `levels`.

    Attributes:
        margins: Whether each axis ends with a total.
        zeros: Whether the file lists cells with a count of 0.
        universe: The name of the universe that it counts.
        has_means: Whether any sums come with means. They do not if the count includes persons with a missing amount.
        max_members: If it counts persons by a household attribute, the most members of one household that a method
            with a formal guarantee counts. Otherwise 0.
        mean_of: The table of persons whose counts this table of households has as sums, if any.
        subtotals: The groupings that follow the categories of an axis and precede its total. They need `margins`,
            and count as margins.
    """

    name: str
    query: Query
    levels: tuple[Level, ...]
    margins: bool = False
    zeros: bool = False
    universe: str = "persons"
    has_means: bool = True
    max_members: int = 0
    mean_of: Table | None = None
    subtotals: tuple[Subtotals, ...] = ()

    @property
    def is_join(self) -> bool:
        """Whether it counts persons by an attribute of their household."""
        return self.max_members > 0

    @property
    def labels(self) -> list[tuple[str, ...]]:
        """The labels of each axis: its categories, then any subtotals, then the margin."""
        labels = [axis.labels for axis in self.query.axes]
        for subtotals in self.subtotals:
            labels[subtotals.axis] += subtotals.labels
        return [(*axis_labels, MARGIN) for axis_labels in labels] if self.margins else labels

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis, margin included."""
        return tuple(map(len, self.labels))

    @property
    def size(self) -> int:
        """The number of cells in one area, margins included."""
        return math.prod(self.shape)

    def get_layers(self, axis: int, *, with_repeats: bool = False) -> Ints:
        """Return the breakdowns of `axis`: its categories, each grouping of its subtotals, and its margin.

        The result has shape [layer, label of the query's axis]. It gives the index on the table's axis that contains
        the label, or -1. A group that an earlier layer has too is -1, unless `with_repeats` is set.
        """
        length = end = self.query.shape[axis]
        layers = [np.arange(length)]
        for subtotals in (item for item in self.subtotals if item.axis == axis):
            layers.append(np.where((subtotals.positions >= end) | with_repeats, subtotals.positions, -1))
            end += len(subtotals.labels)
        return np.array([*layers, np.full(length, end)] if self.margins else layers)

    def locate_cells(self, inner: Ints, layers: Sequence[int], *, with_repeats: bool = False) -> Ints:
        """Return the table's cell that contains each query cell of `inner` in one of `get_layers` per axis, or -1."""
        cells = np.zeros(len(inner), np.int64)
        for axis, (length, layer) in enumerate(zip(self.query.shape, layers, strict=True)):
            labels = inner // math.prod(self.query.shape[axis + 1 :]) % length
            positions = self.get_layers(axis, with_repeats=with_repeats)[layer][labels]
            cells = np.where((positions < 0) | (cells < 0), -1, cells * self.shape[axis] + positions)
        return cells

    def map_cells_along(self, axis: int, sources: Ints, targets: Ints) -> Ints:
        """Map each cell with index `sources[i]` on `axis` to the one with `targets[i]`, and all others to -1."""
        positions = np.full(self.shape[axis], -1)
        positions[sources] = targets
        cells = np.arange(self.size, dtype=np.int32).reshape(self.shape).take(positions, axis)
        np.moveaxis(cells, axis, 0)[positions < 0] = -1
        return cells.reshape(-1)

    def add_margins[Sums: Summable](self, inner: Sums) -> Sums:
        """Return the table's cells from the query's cells `inner`, summing the margins one axis at a time."""
        if not self.margins:
            return inner
        cells = np.arange(self.size, dtype=np.int32).reshape(self.shape)
        sums = inner.project_cells(cells[tuple(map(slice, self.query.shape))].reshape(-1), self.size)
        for axis in range(cells.ndim):
            layers = self.get_layers(axis)
            cell_maps = [self.map_cells_along(axis, layers[0], layer) for layer in layers]
            sums = sums.project_cells(np.stack(cell_maps), self.size)
        return sums

    def drop_margins[Sums: Summable](self, sums: Sums) -> Sums:
        """Return the query's cells from the table's cells `sums`."""
        return sums.project_cells(self.map_inner_cells(), self.query.size) if self.margins else sums

    def map_inner_cells(self) -> Ints:
        """Return the query's cell for each of the table's cells, or -1 for a margin."""
        inner = np.full(self.shape, -1)
        inner[tuple(map(slice, self.query.shape))] = np.arange(self.query.size).reshape(self.query.shape)
        return inner.reshape(-1)


def validate_dense_size(table: Table) -> None:
    """Raise `InputError` if `table`, with its zeros listed, would exceed `MAX_DENSE_ROWS`."""
    if (row_count := table.size * sum(map(len, table.levels))) > MAX_DENSE_ROWS:
        cause = f"{table.name} has {row_count:,} rows with zeros; the limit is {MAX_DENSE_ROWS:,}"
        raise InputError(f"{cause}. Drop levels")
