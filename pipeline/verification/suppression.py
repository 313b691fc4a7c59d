"""Checks whether a null can be derived from the published tables, whose relations become linear equations."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from geography import Level
from geography.arrays import Ints, compute_offsets, split_batches
from geography.lazy_histogram import LazyHistogram
from pipeline.errors import VerificationError
from pipeline.model import NULL
from pipeline.verification.determinacy import find_determined

_CHUNK_CELLS = 1 << 18


class _Entries(NamedTuple):
    """Signed published cells. `variables` has the index of a null in `Equations`, and -1 for any other cell."""

    areas: Ints
    cells: Ints
    values: Ints  # for a null, its minimum
    variables: Ints
    signs: Ints

    def take_rows(self, rows: Ints | slice) -> _Entries:
        return _Entries(*(column[rows] for column in self))


def _concatenate_entries(chunks: Iterable[_Entries]) -> _Entries:
    return _Entries(*map(np.concatenate, zip(*chunks, strict=True)))


@dataclass(frozen=True, eq=False)
class Terms:
    """A sparse histogram whose cells are signed sums of published cells. It is lazy, like a `LazyHistogram`.

    Attributes:
        slice_areas: Computes the entries of the areas in `range(first, last)`.
        source_starts: The offsets, by area, of the cells that it reads. They size the chunks.
        width: The number of cells in an area.
    """

    slice_areas: Callable[[int, int], _Entries]
    source_starts: Ints
    width: int

    def iterate_chunks(self) -> Iterator[_Entries]:
        """Yield the entries of consecutive ranges of areas, at least one."""
        for first, last in list(split_batches(self.source_starts, _CHUNK_CELLS)) or [(0, 0)]:
            yield self.slice_areas(first, last)

    def project_cells(self, new_cell: Ints, width: int) -> Terms:
        """Return the sums in `width` cells, where each row of `new_cell` maps a cell to a new one or to -1."""

        def project_areas(first: int, last: int) -> _Entries:
            entries = self.slice_areas(first, last)
            cells = np.atleast_2d(new_cell)[:, entries.cells]
            mapping, rows = np.nonzero(cells >= 0)
            return entries.take_rows(rows)._replace(cells=cells[mapping, rows])

        return Terms(project_areas, self.source_starts, width)

    def aggregate_leaves(self, level: Level) -> Terms:
        """Return the sums by the areas of `level`. Their entries are stored."""
        entries = _concatenate_entries(self.iterate_chunks())
        entries = entries._replace(areas=level.map_leaves_to_areas()[entries.areas])
        entries = entries.take_rows(np.argsort(entries.areas, kind="stable"))
        starts = np.searchsorted(entries.areas, np.arange(len(level) + 1))  # after the entries that are in no area
        return Terms(lambda first, last: entries.take_rows(slice(starts[first], starts[last])), starts, self.width)

    def subtract_counts(self, other: Terms) -> Terms:
        """Return the difference in each area and cell."""

        def subtract_areas(first: int, last: int) -> _Entries:
            negated = other.slice_areas(first, last)
            return _concatenate_entries([self.slice_areas(first, last), negated._replace(signs=-negated.signs)])

        return replace(self, slice_areas=subtract_areas, source_starts=self.source_starts + other.source_starts)


class Equations:
    """The linear constraints on one measure of all tables. A null represents a value of at least `min_value`."""

    def __init__(self, min_value: int) -> None:
        self._min_value, self._null_count = min_value, 0
        self._locations: list[tuple[str, Level, Ints]] = []  # with the offsets of the nulls by area
        self._rows: list[tuple[Ints, Ints, Ints]] = []  # their lengths, variables and coefficients
        self._totals: list[Ints] = []
        self._slack: list[Ints] = []

    def add_cells(self, name: str, level: Level, values: LazyHistogram) -> Terms:
        """Create a variable for each null of `values`, from the file `name` at `level`, and return the cells."""
        null_counts = values.map_chunks(lambda _, chunk: np.diff(compute_offsets(chunk.counts == NULL)[chunk.starts]))
        null_starts = self._null_count + compute_offsets(np.concatenate([np.zeros(0, np.int64), *null_counts]))
        self._null_count = int(null_starts[-1])
        self._locations.append((name, level, null_starts))

        def slice_areas(first: int, last: int) -> _Entries:
            chunk = values.slice_areas(first, last)
            is_null = chunk.counts == NULL
            variables = np.where(is_null, null_starts[first] + np.cumsum(is_null) - 1, -1).astype(np.int32)
            counts = np.where(is_null, self._min_value, chunk.counts)
            return _Entries(first + chunk.areas, chunk.cells, counts, variables, np.ones(len(counts), np.int8))

        return Terms(slice_areas, values.source_starts, values.width)

    def add_residual(self, residual: Terms, may_be_positive: bool, describe_cell: Callable[[int, int], str]) -> None:
        """Check the cells of `residual` that involve no null, and store the others as constraints."""
        for entries in residual.iterate_chunks():
            keys, row = np.unique(entries.areas * residual.width + entries.cells, return_inverse=True)
            totals, nulls = np.zeros(len(keys), np.int64), entries.variables >= 0
            np.add.at(totals, row, entries.signs * entries.values)
            coordinates = row[nulls].astype(np.int32), entries.variables[nulls]
            rows = sparse.csr_array((entries.signs[nulls].astype(np.int16), coordinates), (len(keys), self._null_count))
            rows.eliminate_zeros()  # a null on both sides of a relation
            lengths = np.diff(rows.indptr)
            has_null = lengths > 0
            if len(violations := np.flatnonzero(~has_null & ((totals < 0) if may_be_positive else (totals != 0)))):
                raise VerificationError(describe_cell(*divmod(int(keys[violations[0]]), residual.width)))
            self._rows.append((lengths[has_null], rows.indices.copy(), rows.data.copy()))
            self._totals.append(-totals[has_null])
            self._slack.append(np.full(has_null.sum(), may_be_positive))

    def check_nulls(self) -> None:
        """Raise `VerificationError` if the constraints are infeasible, or determine the value of a null."""
        if not any(map(len, self._totals)):
            return
        is_determined = find_determined(*self.pop_system())
        if len(fixed := np.flatnonzero(is_determined[: self._null_count])):
            name, level, starts = next(entry for entry in self._locations if entry[2][-1] > fixed[0])
            area = level.codes[int(np.searchsorted(starts, fixed[0], side="right")) - 1]
            raise VerificationError(f"{name}: a null at {level.name} {area} can be derived from the other cells")

    def pop_system(self) -> tuple[sparse.csr_array, Ints]:
        """Return `matrix` and `totals` of the constraints `matrix @ x = totals`, x >= 0, and free the stored rows.

        The entries of x are each null less its minimum, then the slack of each inequality.
        """
        if not self._rows:
            return sparse.csr_array((0, self._null_count), dtype=np.int16), np.zeros(0, np.int64)
        lengths, variables, signs = map(np.concatenate, zip(*self._rows, strict=True))
        self._rows.clear()
        starts, slack_rows = compute_offsets(lengths).astype(np.int32), np.flatnonzero(np.concatenate(self._slack))
        matrix = sparse.csr_array((signs, variables, starts), (len(lengths), self._null_count))
        if len(slack_rows):
            slack = -np.ones(len(slack_rows), np.int16), (slack_rows, np.arange(len(slack_rows)))
            matrix = sparse.hstack([matrix, sparse.csr_array(slack, (len(lengths), len(slack_rows)))], format="csr")
        return matrix, np.concatenate(self._totals)
