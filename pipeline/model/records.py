"""The confidential records in memory, as one array per column."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import polars as pl

from geography import Level
from geography.arrays import Bools, Ints, combine_labels, group_equal_keys, iterate_slices, mix_bits
from pipeline.errors import InputError
from pipeline.model.queries import Query
from pipeline.model.universe import PERSONS
from pipeline.runtime.memory import evict_mapped_pages, trim_heap
from pipeline.runtime.workers import run_in_threads
from pipeline.tabular.source import RowBatch, collect_or_raise

AREA, ATTRIBUTE, COUNT, HOUSEHOLD, WEIGHT = "area:", "attribute:", "count", "household", "weight"
AMOUNT = "amount:"  # amounts are floats, and NaN where they are missing
CODE = "code:"  # a column of the codes that define the groups of an adaptive table
WEIGHT_UNITS = 10**6  # weights are integer millionths, so that their sums do not depend on the order of rows
_SLICE, _MERGED_SLICES = 1 << 14, 64
_WORKING_ROWS = 1 << 16
_TRIM_ROWS = 1 << 22  # merged rows between calls of `trim_heap`


@dataclass(frozen=True)
class Column:
    """An input column that a step reads.

    Attributes:
        name: Its name in the input.
        read: Parses it from a batch. A text result is converted to ranks, which do not depend on row order.
        is_per_row: Whether a value belongs to an entire row, so that a row with a count above 1 cannot be split.
        is_distinct: Whether each row must have a different value.
    """

    name: str
    read: Callable[[RowBatch, str], Ints | pl.Series]
    is_per_row: bool = False
    is_distinct: bool = False


@dataclass(frozen=True, eq=False)
class Records:
    """Immutable records, each of which represents one or more identical persons.

    Attributes:
        arrays: Arrays of shape [record]. The keys are `COUNT`, `HOUSEHOLD`, `WEIGHT`, a name prefixed by `AREA`,
            `ATTRIBUTE` or `AMOUNT`, and those of `columns`. `AREA` alone has the leaf index on the spine.
        columns: How each additional array was read.
        rows: Each record's row of the input; None once duplicates have been merged.
        generalisation: The grouping of each generalised attribute, and a level name under `AREA`.
    """

    arrays: Mapping[str, Ints]
    columns: Mapping[str, Column] = field(default_factory=dict)
    rows: RowBatch | None = None
    generalisation: Mapping[str, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.counts)

    @property
    def counts(self) -> Ints:
        """The number of persons that each record represents; never 0."""
        return self.arrays[COUNT]

    @property
    def categories(self) -> list[Ints]:
        """The category index of each record, as one array per attribute in schema order."""
        return [array for name, array in self.arrays.items() if name.startswith(ATTRIBUTE)]

    @property
    def label_arrays(self) -> list[Ints]:
        """The area and category arrays, which determine a record's cell in every table."""
        return [array for name, array in self.arrays.items() if name.startswith((AREA, ATTRIBUTE))]

    @cached_property
    def household_heads(self) -> Ints:
        """The index of the first record of each household, of shape [household]."""
        households = self.arrays[HOUSEHOLD]
        heads = np.empty(int(households.max(initial=-1)) + 1, np.int32)
        for rows in reversed(self.list_slices()):
            ids = households[rows]
            heads[ids[::-1]] = np.arange(rows.start + len(ids) - 1, rows.start - 1, -1, dtype=np.int32)
        return heads

    def list_slices(self) -> list[slice]:
        """Return slices that cover the records. Their temporary arrays are reused, where larger ones fault in pages."""
        return list(iterate_slices(len(self), _WORKING_ROWS))

    def get_leaves(self, base: str = "") -> Ints:
        """Return each record's leaf index on the spine, or its area index in the second geography `base`."""
        return self.arrays[AREA + base]

    def get_areas(self, level: Level) -> Ints:
        """Return each record's area index at `level`."""
        return level.map_leaves_to_areas()[self.get_leaves(level.base)]

    def get_cells(self, query: Query) -> Ints:
        """Return each record's cell index in `query`, or -1 if it is filtered out."""
        return query.get_cells(self.categories, len(self))

    def mask_rows(self, query: Query) -> Bools:
        """Return whether `query` counts each record."""
        return query.mask_records(self.categories, len(self))

    def get_unit_counts(self, universe: str) -> Ints:
        """Return each record's contribution to a count of `universe`. A household counts on its first record."""
        if universe == PERSONS:
            return self.counts
        counts = np.zeros(len(self), np.int32)
        counts[self.household_heads] = 1
        return counts

    def get_weights(self, universe: str) -> Ints:
        """Return each record's contribution to a weighted count, in millionths. A household has its members' mean."""
        weights: Ints = self.arrays[WEIGHT] * self.counts
        if universe == PERSONS:
            return weights
        sums, sizes = np.zeros((2, len(self.household_heads)), np.int64)
        np.add.at(sums, self.arrays[HOUSEHOLD], weights)
        np.add.at(sizes, self.arrays[HOUSEHOLD], self.counts)
        return np.where(self.get_unit_counts(universe), (sums // sizes)[self.arrays[HOUSEHOLD]], 0)

    def hash_rows(self, arrays: Sequence[Ints]) -> Ints:
        """Return a 64-bit hash of each record's values in `arrays`, which have shape [record]."""
        hashes = np.zeros(len(self), np.uint64)
        for rows in iterate_slices(len(self), _SLICE):
            hashes[rows] = _hash_slice(arrays, rows, len(hashes[rows]))
        return hashes

    def compute_checksum(self, universes: Sequence[str]) -> str:
        """Return a checksum of the true tables of `universes`. It does not depend on row order or on merging."""
        get_amounts = self.get_weights if WEIGHT in self.arrays else self.get_unit_counts
        amounts, sums = list(map(get_amounts, universes)), np.zeros(len(universes), np.uint64)
        for rows in iterate_slices(len(self), _SLICE):
            hashes = _hash_slice(self.label_arrays, rows, len(self.counts[rows]))
            sums += np.array([hashes @ values[rows].astype(np.uint64) for values in amounts], np.uint64)
        return "".join(f"{total:016x}" for total in sums)

    def evict_mapped_pages(self) -> None:
        """Free the memory of the arrays that are mapped from files. They are read again when they are next used."""
        for array in self.arrays.values():
            evict_mapped_pages(array)

    def drop_arrays(self, names: Container[str]) -> Records:
        """Return the records without the arrays in `names`."""
        arrays = {name: array for name, array in self.arrays.items() if name not in names}
        columns = {name: column for name, column in self.columns.items() if name in arrays}
        return replace(self, arrays=arrays, columns=columns)

    def with_arrays(self, arrays: Mapping[str, Ints]) -> Records:
        """Return the records with `arrays` added or replaced."""
        return replace(self, arrays={**self.arrays, **arrays})

    def with_generalisation(self, generalisation: Mapping[str, str]) -> Records:
        """Return the records with `generalisation` merged into the existing one."""
        return Records(self.arrays, self.columns, self.rows, {**self.generalisation, **generalisation})

    def take_rows(self, indices: Ints) -> Records:
        """Return the records at `indices`. Households are renumbered consecutively, in the same order."""
        rows = None if self.rows is None else replace(self.rows, frame=self.rows.frame[indices])
        arrays = {name: array[indices] for name, array in self.arrays.items()}
        if HOUSEHOLD in arrays:
            arrays[HOUSEHOLD] = (np.cumsum(np.bincount(arrays[HOUSEHOLD]) > 0, dtype=np.int32) - 1)[arrays[HOUSEHOLD]]
        return replace(self, arrays=arrays, rows=rows)

    def merge_duplicates(self) -> Records:
        """Return one record for each distinct value of `label_arrays`, in ascending order, with the summed count."""
        order, first = group_equal_keys(combine_labels(self.label_arrays))
        representatives = order[first]
        arrays = {name: array[representatives] for name, array in self.arrays.items()}
        return Records(arrays | {COUNT: np.add.reduceat(self.counts[order], first, dtype=np.int32)})

    def create_error(self, indices: int | Ints | pl.Series, column: str | None, message: str) -> InputError:
        """Return an error with `message` that locates the records at `indices` in the input."""
        assert self.rows is not None
        return self.rows.create_error(indices, column, message)

    def validate_constant_in_households(self, values: Ints, column: str | None, message: str) -> None:
        """Report a row error with `message` if `values`, of shape [record], vary within a household."""
        assert self.rows is not None
        heads, households = self.household_heads, self.arrays[HOUSEHOLD]
        expected = values[heads]
        if any((values[rows] != expected.take(households[rows])).any() for rows in self.list_slices()):
            mismatches = np.flatnonzero(values != expected[households])
            other = self.rows.get_location(heads[households[mismatches[0]]])
            cause = f"differs from {other}, which is of the same household. {message}"
            collect_or_raise(self.create_error(mismatches, column, cause))

    @classmethod
    def from_sorted_chunks(cls, chunks: list[Records], threads: int) -> Records:
        """Merge `chunks` that are each merged, and so sorted by leaf, one range of leaves at a time.

        The list is emptied, so that a chunk is freed as soon as its last leaf has been merged.
        """
        capacity = sum(map(len, chunks))
        arrays = {name: np.empty(capacity, array.dtype) for name, array in chunks[0].arrays.items()}
        ranges, end = _split_leaf_ranges(chunks), 0
        chunks.clear()

        def merge_pieces(pieces: Sequence[Records]) -> Records:
            return pieces[0] if len(pieces) == 1 else cls.from_chunks(pieces).merge_duplicates()

        tasks = (partial(merge_pieces, ranges.pop(0)) for _ in range(len(ranges)))
        for merged in run_in_threads(threads, tasks):
            span = slice(end, end := end + len(merged))
            for name, array in arrays.items():
                array[span] = merged.arrays[name]
            if span.start // _TRIM_ROWS != end // _TRIM_ROWS:
                trim_heap()
        return cls({name: array[:end] for name, array in arrays.items()})

    @classmethod
    def from_chunks(cls, chunks: Sequence[Records]) -> Records:
        """Concatenate the arrays of `chunks`."""
        return cls({name: np.concatenate([chunk.arrays[name] for chunk in chunks]) for name in chunks[0].arrays})


def _hash_slice(arrays: Sequence[Ints], rows: slice, row_count: int) -> Ints:
    hashes = np.zeros(row_count, np.uint64)
    for values in arrays:
        words = values[rows].view(np.uint64) if values.dtype == float else values[rows].astype(np.uint64)
        hashes = mix_bits(hashes ^ words)
    return hashes


def _split_leaf_ranges(chunks: Sequence[Records]) -> list[list[Records]]:
    """Return, for consecutive ranges of leaves, the non-empty slices of `chunks` that are in each."""
    chunks = [chunk for chunk in chunks if len(chunk)]
    if not chunks:
        return []
    samples = np.sort(np.concatenate([chunk.get_leaves()[::_SLICE] for chunk in chunks]))
    # A chunk's last leaf is a range of its own. In a sorted input, no other leaf is in two chunks.
    last_leaves = np.array([chunk.get_leaves()[-1] for chunk in chunks])
    edges = np.unique(np.concatenate([samples[_MERGED_SLICES::_MERGED_SLICES], last_leaves, last_leaves + 1]))
    ranges: list[list[Records]] = [[] for _ in range(len(edges) + 1)]
    for chunk in chunks:
        offsets = np.concatenate([[0], np.searchsorted(chunk.get_leaves(), edges), [len(chunk)]])
        for index in np.flatnonzero(np.diff(offsets)):
            rows = slice(offsets[index], offsets[index + 1])
            ranges[index].append(Records({name: array[rows] for name, array in chunk.arrays.items()}))
    return [pieces for pieces in ranges if pieces]
