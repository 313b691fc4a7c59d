"""The counts that a reader can add up from the published tables of one universe."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from geography import Histogram, Level
from geography.arrays import Floats, Ints
from pipeline.model import NULL, Design, Query, Table
from pipeline.model.merged import MergedTable
from pipeline.model.records import Records
from pipeline.steps.protocols import TableProperties


@dataclass(frozen=True, eq=False)
class PublishedSums:
    """The published sums of `amount` by table and level, and the function that clamped it, if any."""

    amount: str
    cells: Callable[[Table], Mapping[Level, Histogram]]
    clamp: Callable[[Floats], Floats] | None


@dataclass(frozen=True, eq=False)
class PublishedTables:
    """Published tables. `cells` gives a table's counts by level; `counts_records` says that all count one set."""

    design: Design
    properties: TableProperties
    counts_records: bool
    cells: Callable[[Table], Mapping[Level, Histogram]]
    sums: PublishedSums | None = None
    copies: Sequence[Records] = ()  # of the protected records, where the steps yield any
    synthesis: str | None = None  # "full" or "partial"
    merged: Mapping[Table, MergedTable] = field(default_factory=dict)  # if `cells` are estimates from merged tables
    _cell_counts: dict[tuple[Table, Query], int] = field(default_factory=dict, init=False, repr=False)

    def can_answer_query(self, query: Query, level: Level) -> bool:
        """Whether some table adds up to `query` at `level`."""
        return next(self._iterate_source_levels(query, level), None) is not None

    def get_level_counts(self, query: Query, level: Level) -> Histogram:
        """Return the counts of persons, from as few published cells as possible. A sum with a null in it is null."""
        _, table, source_level = min(self._iterate_sources(query, level), key=lambda source: source[0])
        new_cell = _map_fewest_cells(table, query)
        cells, nested = self.cells(table)[source_level], self.design.hierarchy.nest_level(source_level, level)
        assert nested is not None

        def sum_cells(counts: Ints) -> Histogram:
            sums = replace(cells, counts=counts).project_cells(new_cell, query.size)
            return sums if source_level is level else sums.aggregate_leaves(nested)

        if not (is_null := cells.counts == NULL).any():
            return sum_cells(cells.counts)
        sums, nulls = sum_cells(np.where(is_null, 0, cells.counts)).align_cells(sum_cells(is_null.astype(np.int64)))
        return sums.with_counts(np.where(nulls > 0, NULL, sums.counts))

    def _iterate_sources(self, query: Query, level: Level) -> Iterator[tuple[int, Table, Level]]:
        for table, source_levels in self._iterate_source_levels(query, level):
            if (table, query) not in self._cell_counts:
                self._cell_counts[table, query] = int((_map_fewest_cells(table, query) >= 0).sum())
            for source_level in source_levels:
                areas = len(level) if source_level is level else len(source_level) + 1
                yield areas * self._cell_counts[table, query], table, source_level

    def _iterate_source_levels(self, query: Query, level: Level) -> Iterator[tuple[Table, list[Level]]]:
        """Yield each table that refines `query`, with those of its levels that nest in `level`, if there are any."""
        nest_level = self.design.hierarchy.nest_level
        for table in self.design.tables:
            if table.universe == "persons" and table.query.is_refinement_of(query):
                levels = [item for item in table.levels if nest_level(item, level) is not None]
                if levels:
                    yield table, levels


def _map_fewest_cells(table: Table, query: Query) -> Ints:
    """Map each cell of `table` to a cell of `query`, or to -1. A margin replaces the cells that it sums."""
    inner = query.map_cells_from(table.query).reshape(table.query.shape)
    positions = []
    for axis in range(inner.ndim):
        layers = table.get_layers(axis, with_repeats=True)[::-1]  # in a tie, the margin is first
        for layer in sorted(layers, key=lambda layer: len(np.unique(layer))):
            indices, first, inverse = np.unique(layer, return_index=True, return_inverse=True)
            if indices[0] >= 0 and (inner == inner.take(first[inverse], axis)).all():
                break
        inner = inner.take(first, axis)
        positions.append(indices)
    new_cell = np.full(table.shape, -1)
    new_cell[np.ix_(*positions)] = inner
    return new_cell.reshape(-1)
