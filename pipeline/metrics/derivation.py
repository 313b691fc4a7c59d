"""Counts that are sums and differences of published cells, such as children from all persons and adults."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import reduce
from typing import NamedTuple

import numpy as np

from geography import Histogram, Level
from geography.arrays import Floats, Ints, compute_offsets, group_equal_keys, refine_partition
from pipeline.model import NULL, PERSONS, Query
from pipeline.model.queries import Axis, join_groupings
from pipeline.release.published import PublishedTables

_MAX_ATOMS = 4096  # the columns of the elimination

type _Vector = dict[int, Fraction]
type Derivation = list[_Term]


class _Term(NamedTuple):
    """The contribution of `source`: a matrix [source cell, target cell] in compressed sparse row format."""

    source: Query
    starts: Ints
    target_cells: Ints
    coefficients: Floats


class DerivedCounts:
    """Answers queries on persons from one published table if possible, and otherwise from several."""

    def __init__(self, published: PublishedTables) -> None:
        self._published = published
        self._derivations: dict[tuple[Query, ...], Derivation | None] = {}

    def can_answer_query(self, query: Query, level: Level) -> bool:
        """Whether the tables determine `query` at `level`."""
        return self._published.can_answer_query(query, level) or self._get_derivation(query, level) is not None

    def get_level_counts(self, query: Query, level: Level) -> Histogram:
        """Return the counts of a query that `can_answer_query` accepts. A count that needs a null is null."""
        if self._published.can_answer_query(query, level):
            return self._published.get_level_counts(query, level)
        chunks = []
        for term in self._get_derivation(query, level) or ():
            counts = self._published.get_level_counts(term.source, level)
            lengths = np.diff(term.starts)[counts.cells]
            entries = np.repeat(np.arange(len(lengths)), lengths)
            positions = np.arange(len(entries)) + (term.starts[counts.cells] - compute_offsets(lengths)[:-1])[entries]
            values = np.where(counts.counts == NULL, np.nan, counts.counts)[entries] * term.coefficients[positions]
            chunks.append((counts.areas[entries] * query.size + term.target_cells[positions], values))
        keys, values = map(np.concatenate, zip(*chunks, strict=True))
        order, starts = group_equal_keys(keys)
        sums = np.nan_to_num(np.rint(np.add.reduceat(values[order], starts)), nan=NULL)
        return Histogram.from_keys(keys[order[starts]], sums, len(level), query.size)

    def _get_derivation(self, query: Query, level: Level) -> Derivation | None:
        nest_level = self._published.design.hierarchy.nest_level
        tables = sorted(self._published.design.tables, key=lambda table: table.query.size)
        sources = [
            table.query
            for table in tables
            if table.universe == PERSONS and any(nest_level(item, level) is not None for item in table.levels)
        ]
        if (key := (query, *sources)) not in self._derivations:
            self._derivations[key] = derive_query(query, sources)
        return self._derivations[key]


def has_consistent_counts(published: PublishedTables) -> bool:
    """Whether no count is null or negative, and each table has the sums of its finest level and of finer tables."""
    hierarchy, tables = published.design.hierarchy, published.design.tables
    inner = {
        table: {level: table.drop_margins(item) for level, item in published.cells(table).items()} for table in tables
    }
    for table, level in ((item, level) for item in tables for level in item.levels):
        sources = (
            (source, source_level, nested)
            for source in tables
            if source.universe == table.universe and source.query.is_refinement_of(table.query)
            for source_level in source.levels
            if (nested := hierarchy.nest_level(source_level, level)) is not None
        )
        source, source_level, nested = max(sources, key=lambda item: (len(item[1]), item[0].query.size))
        if any((item.counts < 0).any() for item in (inner[source][source_level], published.cells(table)[level])):
            return False
        sums = inner[source][source_level].project_cells(table.query.map_cells_from(source.query), table.query.size)
        if len(table.add_margins(sums.aggregate_leaves(nested)).subtract_counts(published.cells(table)[level]).counts):
            return False
    return True


def derive_query(target: Query, sources: Sequence[Query]) -> Derivation | None:
    """Return the cells of `target` as linear combinations of marginals of `sources`, or None if there are none.

    Only attributes that `target` uses or a source filters can matter. Their categories are first pooled as far as
    `target` and the filters allow, and then as far as the groupings of `sources` allow too.
    """
    coarse, fine = [], []
    for attribute, groups in enumerate(target.groups):
        source_groups = [source.groups[attribute] for source in sources]
        distinguishable = reduce(refine_partition, source_groups, np.zeros_like(groups))
        if refine_partition(distinguishable, groups).max() > distinguishable.max():
            return None  # `target` separates two categories that every source pools
        filters = ((other < 0).astype(np.int64) for other in source_groups)
        coarse.append(reduce(refine_partition, filters, np.unique(groups, return_inverse=True)[1]))
        fine.append(reduce(refine_partition, source_groups, coarse[-1]) if coarse[-1].any() else coarse[-1])
    for atoms in map(_create_query, (coarse, fine)):
        if atoms.size <= _MAX_ATOMS and (derivation := _solve_over_atoms(target, sources, atoms)):
            return derivation
    return None


def _create_query(groups: Sequence[Ints]) -> Query:
    """Return the query with the groups `groups[attribute][category]`, whose labels are their indices."""
    labels = (tuple(map(str, range(attribute_groups.max() + 1))) for attribute_groups in groups)
    return Query(tuple(Axis(str(index), index, axis_labels) for index, axis_labels in enumerate(labels)), tuple(groups))


def _solve_over_atoms(target: Query, sources: Sequence[Query], atoms: Query) -> Derivation | None:
    """Solve by exact Gaussian elimination. Earlier sources enter the basis first, so the result prefers them."""
    joined = (list(map(join_groupings, source.groups, atoms.groups, strict=True)) for source in sources)
    marginals = [_create_query(groups) for groups in joined if all(item.max() >= 0 for item in groups)]
    # Columns from `atoms.size` on record which source cells a row combines.
    offsets = np.cumsum([atoms.size, *(marginal.size for marginal in marginals)]).tolist()
    basis: dict[int, _Vector] = {}
    for marginal, offset in zip(marginals, offsets, strict=False):
        for cell, row in enumerate(_iterate_indicator_rows(marginal, atoms)):
            row = _reduce_row(row | {offset + cell: Fraction(1)}, basis)
            if (pivot := min(row)) < atoms.size:
                basis[pivot] = {column: value / row[pivot] for column, value in row.items()}
    entries = []
    for cell, row in enumerate(_iterate_indicator_rows(target, atoms)):
        if min(row := _reduce_row(row, basis)) < atoms.size:
            return None
        entries += [(column, cell, -float(value)) for column, value in row.items()]
    columns, cells, coefficients = map(np.array, zip(*sorted(entries), strict=True))
    terms = (
        _Term(marginal, np.searchsorted(columns, offset + np.arange(marginal.size + 1)), cells, coefficients)
        for marginal, offset in zip(marginals, offsets, strict=False)
    )
    return [term for term in terms if term.starts[0] < term.starts[-1]]


def _iterate_indicator_rows(query: Query, atoms: Query) -> Iterator[_Vector]:
    cells = query.map_cells_from(atoms)
    return (dict.fromkeys(np.flatnonzero(cells == cell).tolist(), Fraction(1)) for cell in range(query.size))


def _reduce_row(row: _Vector, basis: dict[int, _Vector]) -> _Vector:
    """Subtract rows of `basis`, which are keyed by their first column, until the first column of `row` has none."""
    while (pivot := min(row)) in basis:
        factor = row[pivot]
        for column, value in basis[pivot].items():
            if difference := row.pop(column, 0) - factor * value:
                row[column] = difference
    return row
