"""Tables whose rows are merged areas and merged categories, as coarsening publishes them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
lazy from scipy import sparse

from geography import Histogram, Level
from geography.arrays import Bools, Ints, compute_offsets, iterate_slices
from pipeline.model.design import Design
from pipeline.model.queries import Query
from pipeline.model.table import Table

type Box = tuple[int, ...]  # a Cartesian product of sets: for each axis, a bit mask of its indices
type Slice = tuple[int, ...]  # for each axis, the index of one of `Table.get_layers`

RANGE_COLUMNS = ("lower", "upper")
_CHUNK_ENTRIES = 1 << 23  # of a product [unit, box]


class CellRanges(NamedTuple):
    """Bounds [area, cell] on the original cells of a table, margins included. An unknown `upper` bound is `NULL`."""

    lower: Histogram
    upper: Histogram


@dataclass(frozen=True, eq=False)
class MergedTable:
    """The published rows of `table`. A *unit* is a set of areas of one level.

    Attributes:
        boxes: Sets of cells, as masks over `Table.labels`. The bits of a mask are of one layer.
        units: For each level, the index of the first area in the unit of each area.
        counts: For each level, the counts by box, stored at the first area of each unit. A count may be `NULL`.
        ranges: The ranges at each level, if they are published.
    """

    table: Table
    boxes: Sequence[Box]
    units: Mapping[Level, Ints]
    counts: Mapping[Level, Histogram]
    ranges: Mapping[Level, CellRanges] = field(default_factory=dict)

    @cached_property
    def incidence(self) -> sparse.csr_array:
        """The 0/1 matrix [box, cell of the query]. A margin contains all cells that it sums."""
        members = [list_members(self.table, axis) for axis in range(len(self.table.shape))]
        rows = [np.zeros(0, np.int64)]
        for box in self.boxes:
            rows.append(
                list_cells([item[list_bits(mask)].any(axis=0) for item, mask in zip(members, box, strict=True)])
            )
        cells, starts = np.concatenate(rows), compute_offsets(np.array([len(row) for row in rows[1:]], np.int64))
        return sparse.csr_array((np.ones_like(cells), cells, starts), (len(self.boxes), self.table.query.size))

    @cached_property
    def slices(self) -> Ints:
        """The layer [box, axis] of each box, which is that of its last label, since a layer may repeat earlier ones."""
        layers = [list_label_layers(self.table, axis) for axis in range(len(self.table.shape))]
        rows = [[item[mask.bit_length() - 1] for item, mask in zip(layers, box, strict=True)] for box in self.boxes]
        return np.array(rows, np.int64).reshape(len(self.boxes), len(layers))

    def select_slice(self, level: Level, layers: Slice | int = 0) -> Histogram:
        """Return the counts at `level` in the slice `layers`; by default, those with no subtotal and no margin."""
        counts, is_selected = self.counts[level], (self.slices == layers).all(axis=1)
        return counts.with_counts(counts.counts * is_selected[counts.cells])

    def sum_by_row(self, level: Level, rows: Histogram, values: Histogram) -> Ints:
        """Return the sum of `values` [area, cell of the query] over the areas and cells of each count of `rows`."""
        keys = self.units[level][values.areas] * values.width + values.cells
        matrix, sums = convert_to_matrix(Histogram.from_keys(keys, values.counts, len(level), values.width)), []
        for units in iterate_slices(len(level), max(1, _CHUNK_ENTRIES // rows.width)):
            if len((chunk := rows.slice_areas(units.start, min(units.stop, len(level)))).counts):
                sums.append((matrix[units] @ self.incidence.T).toarray()[chunk.areas, chunk.cells])
        return np.concatenate([np.zeros(0, np.int64), *sums])


def get_ranges_file(table_name: str) -> str:
    """Return the path of the ranges of a table, relative to public/."""
    return f"ranges/{table_name}.parquet"


def list_slices(table: Table) -> list[Slice]:
    """Return each choice of subtotals and margins that `table` publishes. The first has none."""
    return list(product(*(range(len(table.get_layers(axis))) for axis in range(len(table.shape)))))


def list_members(table: Table, axis: int) -> Bools:
    """Return the mask [label of the table, label of its query] of what each label of `axis` sums."""
    members: Bools = (table.get_layers(axis)[:, None] == np.arange(table.shape[axis])[:, None]).any(axis=0)
    return members


def list_label_layers(table: Table, axis: int) -> list[int]:
    """Return, for each label of `axis`, the first layer that has it."""
    layers = {label: index for index, labels in enumerate(table.get_layers(axis).tolist()) for label in labels}
    return [layers[label] for label in range(table.shape[axis])]


def list_cells(masks: Sequence[Bools]) -> Ints:
    """Return the row-major indices of the Cartesian product of `masks`, which has one for each axis."""
    cells = np.zeros(1, np.int64)
    for mask in masks:
        cells = np.add.outer(cells * len(mask), np.flatnonzero(mask)).reshape(-1)
    return cells


def mask_possible_cells(design: Design, query: Query) -> Bools:
    """Return a mask of the cells of `query` that are not within a structural zero."""
    is_possible = np.ones(query.size, bool)
    for zero in design.zeros:
        is_possible &= ~query.mask_cells_within(zero.query)
    return is_possible


def list_bits(mask: int) -> list[int]:
    """Return the indices of the set bits of `mask`, in ascending order."""
    indices = []
    while mask:
        indices.append((mask & -mask).bit_length() - 1)
        mask &= mask - 1
    return indices


def create_mask(indices: Iterable[int]) -> int:
    """Return the integer whose set bits are `indices`."""
    return sum(1 << int(index) for index in set(indices))


def find_first_members(labels: Ints) -> Ints:
    """Return, for each item, the index of the first item with the same label."""
    _, first_indices, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return first_indices[inverse]


def convert_to_matrix(counts: Histogram) -> sparse.csr_array:
    """Return `counts` as a SciPy matrix [area, cell]."""
    return sparse.csr_array((counts.counts, counts.cells, counts.starts), (len(counts), counts.width))


def convert_to_histogram(matrix: sparse.csr_array) -> Histogram:
    """Return the nonzero entries of the integer `matrix` [area, cell]."""
    entries, (area_count, width) = matrix.tocoo(), matrix.shape
    return Histogram.from_keys(entries.row.astype(np.int64) * width + entries.col, entries.data, area_count, width)
