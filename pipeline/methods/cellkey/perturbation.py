"""Perturbs the counts and sums of any table by its cell keys, for a run and for a table on demand alike."""

from collections.abc import Iterator
from itertools import repeat
from typing import NamedTuple

import numpy as np

from geography import Histogram
from geography.arrays import Ints
from pipeline.methods.cellkey.ptable import PerturbationTable
from pipeline.methods.cellkey.record_keys import round_keys
from pipeline.methods.cellkey.settings import CellKeySettings
from pipeline.methods.cellkey.sums import KeyedSums
from pipeline.model import Design
from pipeline.model.counts import create_aggregators
from pipeline.model.records import WEIGHT, WEIGHT_UNITS, Records
from pipeline.model.table import NULL, Table
from pipeline.steps.cell_keys import KeyedCells, RecordKeys
from pipeline.steps.protocols import ProtectedTables


class KeyedRecords(NamedTuple):
    """The records after any record steps, with their `keys` and, for sums, the `seeds` of their factors."""

    records: Records
    keys: RecordKeys
    seeds: Ints | None


class _PerturbedCells(NamedTuple):
    """The non-empty cells of one table at one level. The arrays follow `true.counts`."""

    true: Histogram
    keys: Ints
    record_counts: Ints  # perturbed
    counts: Ints  # to publish: `record_counts`, times any mean weight


class Perturbation:
    """The perturbed tables of `keyed_records`."""

    def __init__(
        self, design: Design, keyed_records: KeyedRecords, ptable: PerturbationTable, settings: CellKeySettings
    ) -> None:
        records, keys, seeds = keyed_records
        self._ptable, self._modulus, self._threshold = ptable, keys.modulus, settings.threshold
        self._cells = KeyedCells(design, records, keys)
        self._weights = create_aggregators(design, records, weighted=True) if WEIGHT in records.arrays else {}
        self._sums = None
        if settings.magnitude:
            assert seeds is not None
            self._sums = KeyedSums(design, records, settings.magnitude, settings.magnitude_noise, seeds)

    def get_protected_tables(self) -> ProtectedTables:
        """Return the counts, and the sums if the settings have a magnitude."""
        return ProtectedTables(self.iterate_counts, self._iterate_sums if self._sums else None)

    def iterate_counts(self, table: Table) -> Iterator[Histogram]:
        """Yield the counts to publish at each level of `table`."""
        return (self._apply_threshold(cells, cells.counts) for cells in self._perturb_levels(table))

    def iterate_record_counts(self, table: Table) -> Iterator[Histogram]:
        """Yield the perturbed, unweighted counts at each level of `table`, with 0 for any below the threshold."""
        for cells in self._perturb_levels(table):
            yield cells.true.with_counts(cells.record_counts * (cells.record_counts >= self._threshold))

    def _iterate_sums(self, table: Table) -> Iterator[Histogram]:
        assert self._sums
        for cells, terms in zip(self._perturb_levels(table), self._sums.iterate_terms(table), strict=True):
            rounded_keys, _ = round_keys(cells.keys, self._modulus)
            values = self._sums.perturb_sums(terms, cells.true, rounded_keys, cells.record_counts * (cells.counts > 0))
            yield self._apply_threshold(cells, values)

    def _perturb_levels(self, table: Table) -> Iterator[_PerturbedCells]:
        weight_sums = self._weights[table.universe].iterate_table_levels(table) if self._weights else repeat(None)
        for (true, cell_keys), weight in zip(self._cells.iterate_table_levels(table), weight_sums, strict=False):
            table_keys = _rescale_keys(cell_keys, self._modulus, self._ptable.modulus)
            counts = unweighted = self._ptable.perturb_counts(true.counts, table_keys)
            if weight is not None:
                mean_weights = weight.expand_counts(true) / WEIGHT_UNITS / true.counts
                counts = np.floor(unweighted * mean_weights + 0.5).astype(np.int64) * (unweighted >= self._threshold)
            yield _PerturbedCells(true, cell_keys, unweighted, counts)

    def _apply_threshold(self, cells: _PerturbedCells, values: Ints) -> Histogram:
        """Return `values` in `cells`, with null wherever the published count is below the threshold."""
        if not self._threshold:
            return cells.true.with_counts(values)
        is_below_threshold = cells.true.with_counts(cells.counts).to_dense() < self._threshold
        return Histogram.from_dense(np.where(is_below_threshold, NULL, cells.true.with_counts(values).to_dense()))


def _rescale_keys(keys: Ints, modulus: int, new_modulus: int) -> Ints:
    return keys * (new_modulus // modulus) if new_modulus >= modulus else keys * new_modulus // modulus
