"""All nonzero published cells as sums of *base cells*: the sets of records that no table distinguishes.

Any non-negative integers in the base cells give tables that satisfy all additivity constraints at once.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
lazy from scipy import sparse

from geography import Histogram, Level
from geography.arrays import Ints, combine_labels, compute_offsets, renumber_labels
from pipeline.errors import InputError
from pipeline.model import Design, Query, Table
from pipeline.model.records import Records

MAX_SLICES = 2000
MAX_MEMBERSHIPS = 100_000_000  # base cells times slices


@dataclass(frozen=True, eq=False)
class Slice:
    """The disjoint cells of `table` at one `level`. `layers` has an index into `Table.get_layers` for each axis."""

    table: Table
    level: Level
    layers: tuple[int, ...]

    @property
    def axis_names(self) -> tuple[str, ...]:
        """The attribute or grouping that it shows on each axis, or "" at the margin."""
        return tuple(_list_layer_names(self.table, axis)[layer] for axis, layer in enumerate(self.layers))

    @property
    def has_axis(self) -> tuple[bool, ...]:
        """Whether each axis is kept, as categories or as subtotals, and so is not at its margin."""
        return tuple(map(bool, self.axis_names))

    @property
    def has_repeats(self) -> bool:
        """Whether one of its groupings has a group that an earlier slice publishes, as in a ragged hierarchy."""
        return any(
            (self.table.get_layers(axis) != self.table.get_layers(axis, with_repeats=True))[layer].any()
            for axis, layer in enumerate(self.layers)
        )

    def create_query(self, design: Design) -> Query:
        """Return the query of this slice, with the table's filter. It includes any group that a finer slice has."""
        names = filter(None, self.axis_names)
        query = design.schema.parse_query(" * ".join(names) or "total", design.sections.tables[self.table.name].where)
        pairs = zip(query.groups, self.table.query.groups, strict=True)
        return Query(query.axes, tuple(np.where(table_groups < 0, -1, groups) for groups, table_groups in pairs))


def list_slices(design: Design) -> list[Slice]:
    """Return the slices of all tables. Raise `InputError` if they cannot be treated as one system."""
    if len({table.universe for table in design.tables}) > 1:
        raise InputError("this method treats all tables jointly, so they must all count persons, or all households")
    layers = {
        table: [range(len(table.get_layers(axis))) for axis in range(len(table.shape))] for table in design.tables
    }
    slice_count = sum(len(table.levels) * math.prod(map(len, layers[table])) for table in design.tables)
    if slice_count > MAX_SLICES:
        cause = f"tables, levels and margins make {slice_count:,} slices; the limit is {MAX_SLICES:,}"
        raise InputError(f"{cause}. Drop some")
    return [
        Slice(table, level, indices)
        for table in design.tables
        for level in table.levels
        for indices in product(*layers[table])
    ]


class BaseCells(NamedTuple):
    """The base cells of some records, ordered by area along the spine. See `CellSystem` for the attributes."""

    base_of_record: Ints
    area_of_base: Ints
    cell_type_of_base: Ints
    representatives: Records


def list_published_levels(design: Design) -> list[Level]:
    """Return the levels at which any table is published, the spine first and from its root."""
    return [level for level in design.hierarchy.levels if any(level in table.levels for table in design.tables)]


def find_base_cells(design: Design, records: Records) -> BaseCells:
    """Group `records` by their published areas and table cells."""
    areas = renumber_labels(combine_labels([records.get_areas(level) for level in list_published_levels(design)]))
    cell_types = renumber_labels(combine_labels([records.get_cells(table.query) for table in design.tables]))
    base_of_record = renumber_labels(combine_labels([areas, cell_types]))
    order = np.argsort(combine_labels([base_of_record, *records.label_arrays]))
    first_rows = order[np.flatnonzero(np.diff(base_of_record[order], prepend=-1))]
    representatives = Records({name: array[first_rows] for name, array in records.arrays.items()})
    return BaseCells(base_of_record, areas[first_rows], cell_types[first_rows], representatives)


def sum_by_label(labels: Ints, values: Ints, label_count: int) -> Ints:
    """Return the exact sum of the integer `values` for each of the `labels` in `range(label_count)`."""
    sums = np.zeros(label_count, np.int64)
    np.add.at(sums, labels, values.astype(np.int64, copy=False))
    return sums


class CellSystem:
    """The base cells of `records`, and the published cells that contain them.

    `unit_counts` is the count that each record adds, by default in the universe of the tables. A record that adds 0
    declares a base cell that may be empty.

    Attributes:
        base_of_record: The base cell index of each record.
        area_of_base: For each base cell, an index of its combination of published areas.
        cell_type_of_base: For each base cell, an index of its combination of table cells, regardless of area.
        cells_of_base: The cell index, of shape [base cell, slice]; -1 where a slice excludes the base cell.
        size: The number of cells.
        published_count: The number of cells that are in a table. They precede the unpublished ones.
        representatives: One record of each base cell, the same for any order of `records`.
        base_counts: The true count of each base cell.
    """

    def __init__(self, design: Design, records: Records, unit_counts: Ints | None = None) -> None:
        self.design, self.slices = design, list_slices(design)
        bases = find_base_cells(design, records)
        self.base_of_record, self.area_of_base, self.cell_type_of_base, self.representatives = bases
        base_count = len(self.area_of_base)
        validate_membership_count(base_count * len(self.slices))

        self.cells_of_base = np.full((base_count, len(self.slices)), -1, np.int32)
        self._layouts: dict[tuple[Table, Level], Histogram] = {}  # each count is the cell's index plus 1
        self.size = 0
        for table in design.tables:
            inner = self.representatives.get_cells(table.query)
            for level in table.levels:
                columns = np.flatnonzero([item.table is table and item.level is level for item in self.slices])
                area = self.representatives.get_areas(level)
                rows = np.flatnonzero((area >= 0) & (inner >= 0))
                in_table = np.stack([table.locate_cells(inner[rows], self.slices[i].layers) for i in columns], 1)
                members, positions = np.nonzero(in_table >= 0)
                keys = in_table[members, positions] + area[rows[members]] * table.size
                keys, inverse = np.unique(keys, return_inverse=True)
                self.cells_of_base[rows[members], columns[positions]] = self.size + inverse
                cell_ids = self.size + 1 + np.arange(len(keys))
                self._layouts[table, level] = Histogram.from_keys(keys, cell_ids, len(level), table.size)
                self.size += len(keys)
        self.published_count = self.size
        unit_counts = records.get_unit_counts(design.tables[0].universe) if unit_counts is None else unit_counts
        self.base_counts = sum_by_label(self.base_of_record, unit_counts, base_count)

    def add_unpublished_cells(self, labels: Ints) -> Ints:
        """Add one cell for each distinct label of the base cells, other than -1, and return their indices in order."""
        indices = renumber_labels(np.append(labels, -1))[:-1] - 1
        first, self.size = self.size, self.size + int(indices.max(initial=-1)) + 1
        if self.size > first:
            validate_membership_count(self.cells_of_base.size + len(labels))
            column = np.where(indices < 0, -1, indices + first).astype(np.int32)
            self.cells_of_base = np.column_stack([self.cells_of_base, column])
        return np.arange(first, self.size)

    def get_query_cells(self, column: int) -> Ints:
        """Return that column of `cells_of_base` with the repeated groups too, so that it matches `create_query`."""
        cells: Ints = self.cells_of_base[:, column]
        if column >= len(self.slices) or not (slice_ := self.slices[column]).has_repeats:
            return cells
        table, examples = slice_.table, self.representatives
        areas, inner = examples.get_areas(slice_.level), examples.get_cells(table.query)
        rows, cells = np.flatnonzero((areas >= 0) & (inner >= 0)), cells.copy()
        in_table = table.locate_cells(inner[rows], slice_.layers, with_repeats=True)
        cells[rows] = self._layouts[table, slice_.level].look_up_counts(areas[rows], in_table) - 1
        return cells

    def sum_by_cell(self, base_values: Ints) -> Ints:
        """Return the sum of `base_values`, of shape [base cell], in each cell."""
        sums = np.zeros(self.size + 1, np.int64)
        for cells in self.cells_of_base.T:
            np.add.at(sums, cells, base_values)
        return sums[:-1]

    def list_members(self) -> tuple[Ints, Ints]:
        """Return the base cells of each cell in CSR form: offsets of shape [size + 1], and base cell indices."""
        bases, slices = np.nonzero(self.cells_of_base >= 0)
        cells = self.cells_of_base[bases, slices]
        order = np.argsort(cells, kind="stable")
        return np.searchsorted(cells[order], np.arange(self.size + 1)), bases[order]

    def create_membership_matrix(self) -> sparse.csr_array:
        """Return the 0-1 matrix of shape [base cell, cell] that is 1 where the cell contains the base cell."""
        is_member = self.cells_of_base >= 0
        cells, starts = self.cells_of_base[is_member], compute_offsets(is_member.sum(axis=1)).astype(np.int32)
        return sparse.csr_array((np.ones(len(cells), np.int64), cells, starts), (len(is_member), self.size))

    def iterate_table_levels(self, values: Ints, table: Table) -> Iterator[Histogram]:
        """Yield the histogram of `table` at each of its levels, filled from `values`, of shape [cell]."""
        layouts = (self._layouts[table, level] for level in table.levels)
        return (layout.with_counts(values[layout.counts - 1]) for layout in layouts)


def validate_membership_count(memberships: int) -> None:
    """Raise `InputError` if a system with that product of base cells and slices is too large."""
    if memberships > MAX_MEMBERSHIPS:
        raise InputError(
            f"the tables are too large to treat jointly: their cells have {memberships:,} members, and the limit "
            f"is {MAX_MEMBERSHIPS:,}. Publish coarser levels or fewer tables"
        )


def _list_layer_names(table: Table, axis: int) -> list[str]:
    return [table.query.axes[axis].name, *(item.grouping for item in table.subtotals if item.axis == axis), ""]
