"""Checks merged tables: their rows are disjoint and add up, and no count or difference is below the threshold."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from geography import Histogram, Level
from geography.arrays import Bools, Ints, iterate_slices
from pipeline.errors import VerificationError
from pipeline.model import NULL, Design
from pipeline.model.merged import MergedTable, Slice, convert_to_matrix, list_slices
from pipeline.steps.protocols import TableProperties
from pipeline.verification.ranges import check_ranges

_CHUNK_ENTRIES = 1 << 23  # of a product [unit, box] or [unit, cell]
_UNKNOWN = -1


def check_merged_tables(
    design: Design, tables: Iterable[MergedTable], invariant_values: Sequence[Histogram], properties: TableProperties
) -> tuple[list[str], list[str]]:
    """Return the passed checks, and the invariants that the tables do not show. Raise `VerificationError` otherwise."""
    threshold, totals_by_level = properties.merged_threshold, dict[Level, Ints]()
    for exact, values in zip(design.exact_invariants, invariant_values, strict=True):
        totals_by_level[exact.level] = values.compute_totals()
    exact_levels, shown_levels, shown_zeros = set(totals_by_level), set(), set()
    for merged in tables:
        table = merged.table
        checker = _TableChecker(design, merged, threshold)
        for level in table.levels:
            if properties.nulls == "none" and (merged.counts[level].counts == NULL).any():
                raise VerificationError(f"{checker.name}: at level {level.name}, a count is null")
            checker.check_level(level)
            if level in exact_levels and (merged.units[level] != np.arange(len(level))).any():
                raise VerificationError(f"{checker.name}: merges areas of {level.name}, whose totals are invariant")
            if all(groups.min() >= 0 for groups in table.query.groups):
                totals = _compute_totals(merged.select_slice(level))
                if _has_difference(totals, totals_by_level.setdefault(level, totals)):
                    cause = "a total differs from that of another table or of an invariant"
                    raise VerificationError(f"{checker.name}: at level {level.name}, {cause}")
                shown_levels.add(level)
        checker.check_between_levels()
        if properties.files:
            check_ranges(design, merged, threshold)
        for zero in design.zeros:
            is_excluded = table.query.mask_cells_within(zero.query)
            if (merged.incidence @ ~is_excluded == 0).any():
                raise VerificationError(f"{checker.name}: has a nonzero count, against the invariant: {zero.name}")
            is_merged = (merged.incidence @ is_excluded)[~merged.slices.any(axis=1)].any()
            covers_all_leaves = any(len(level.leaves) == level.leaf_count for level in table.levels)
            if table.query.is_refinement_of(zero.query) and covers_all_leaves and not is_merged:
                shown_zeros.add(zero.name)
    shown = shown_zeros | {exact.name for exact in design.exact_invariants if exact.level in shown_levels}
    passed = [
        "counts are positive integers, in disjoint sets of declared areas and categories",
        "areas are merged only within the unit of their parent",
        "tables add up across levels and margins, and agree on their totals",
        f"no count is below {threshold}, nor any nonzero difference between a count and those within it",
        *([f"ranges contain the counts, and leave no difference below {threshold}"] if properties.files else ()),
        *(f"invariant: {invariant.name}" for invariant in design.invariants if invariant.name in shown),
    ]
    return passed, [invariant.name for invariant in design.invariants if invariant.name not in shown]


class _TableChecker:
    """Checks one table. `name` is its file."""

    def __init__(self, design: Design, merged: MergedTable, threshold: int) -> None:
        self.name = f"tables/{merged.table.name}.parquet"
        self._hierarchy, self._merged, self._threshold = design.hierarchy, merged, threshold
        incidence = merged.incidence
        shared_counts = (incidence @ incidence.T).tocoo()
        self._overlaps = shared_counts.astype(bool).astype(np.int64).tocsr()
        shared_counts.data = (shared_counts.data == np.diff(incidence.indptr)[shared_counts.row]).astype(np.int64)
        self._is_within = shared_counts.tocsr()  # [inner box, outer box]
        self._chunk_size = max(1, _CHUNK_ENTRIES // max(incidence.shape))

    def check_level(self, level: Level) -> None:
        """Check the counts at `level`, and the margins against the inner boxes."""
        counts, location = self._merged.counts[level].counts, f"at level {level.name}"
        if ((counts != NULL) & (counts < self._threshold)).any():
            raise VerificationError(f"{self.name}: {location}, a count is below the threshold")
        if not len(counts):
            return
        inner = self._merged.select_slice(level)
        for layers in list_slices(self._merged.table):
            rows = self._merged.select_slice(level, layers)
            indicators = convert_to_matrix(rows.with_counts(np.ones_like(rows.counts)))
            for units in iterate_slices(len(rows), self._chunk_size):
                if (indicators[units] @ self._merged.incidence).data.max(initial=0) > 1:
                    raise VerificationError(f"{self.name}: {location}, two rows of one unit overlap")
            if any(layers):
                is_covered = self._mask_covered_cells(layers)
                self._check_sums(f"{location}, the margins", rows, inner, True, is_covered.all())
                is_inside = self._merged.incidence @ ~is_covered == 0
                minima = _compute_totals(inner.with_counts(inner.counts * is_inside[inner.cells]))
                if ((totals := _compute_totals(rows)) < minima)[totals != _UNKNOWN].any():
                    raise VerificationError(f"{self.name}: {location}, the margins do not add up")

    def check_between_levels(self) -> None:
        """Check each level against the finest other level whose units contain its units."""
        merged, levels = self._merged, sorted(self._merged.table.levels, key=len)
        for coarse, fine in pairwise(level for level in levels if level in self._hierarchy.spine):
            if self._find_parents(fine, coarse) is None:
                raise VerificationError(f"{self.name}: a unit of {fine.name} is in several units of {coarse.name}")
        for index, fine in enumerate(levels):
            for coarse in reversed(levels[:index]):
                if (parents := self._find_parents(fine, coarse)) is None:
                    continue
                order = np.argsort(parents, kind="stable")
                starts = np.searchsorted(parents[order], np.arange(len(coarse) + 1))
                for layers in list_slices(merged.table):
                    rows = merged.select_slice(fine, layers)
                    is_null = rows.counts == NULL
                    sums = rows.with_counts(rows.counts * ~is_null).sum_groups(order, starts)
                    is_known = np.bincount(parents[rows.areas[is_null]], minlength=len(coarse)) == 0
                    is_complete = (
                        is_known & (len(fine.leaves) == fine.leaf_count) & self._mask_covered_cells(layers).all()
                    )
                    location = f"the counts by {coarse.name} and by {fine.name}"
                    self._check_sums(location, merged.select_slice(coarse, layers), sums, is_complete)
                break

    def _mask_covered_cells(self, layers: Slice) -> Bools:
        """Return the cells of the query that the slice sums. Subtotals may omit some, or leave them to earlier ones."""
        table = self._merged.table
        return table.locate_cells(np.arange(table.query.size), layers) >= 0

    def _find_parents(self, fine: Level, coarse: Level) -> Ints | None:
        """Return the unit of `coarse` for each unit of `fine`, or None unless each lies within one."""
        if coarse is self._hierarchy.spine[0]:
            return np.zeros(len(fine), np.int64)
        if fine.base != coarse.base or ((areas := coarse.map_leaves_to_areas()[fine.leaves]) < 0).any():
            return None
        leaf_parents = self._merged.units[coarse][areas]
        leaf_units = np.repeat(self._merged.units[fine], np.diff(fine.starts))
        parents = np.zeros(len(fine), np.int64)
        parents[leaf_units] = leaf_parents
        return parents if (parents[leaf_units] == leaf_parents).all() else None

    def _check_sums(
        self,
        location: str,
        outer: Histogram,
        inner: Histogram,
        is_complete: Bools | bool,
        has_all: bool | np.bool = True,
    ) -> None:
        """Compare two sets of counts [unit, box], apart from nulls.

        Where `is_complete`, `inner` counts all persons of `outer`. If `has_all` too, it counts no others.
        """
        inner_totals = np.where(is_complete, _compute_totals(inner), _UNKNOWN)
        if has_all and _has_difference(_compute_totals(outer), inner_totals):
            raise VerificationError(f"{self.name}: {location} do not add up")
        matrix = convert_to_matrix(inner.with_counts(inner.counts * (inner.counts != NULL)))
        for units in iterate_slices(len(outer), self._chunk_size):
            chunk = outer.slice_areas(units.start, min(units.stop, len(outer)))
            is_known = chunk.counts != NULL
            areas, boxes, counts = chunk.areas[is_known], chunk.cells[is_known], chunk.counts[is_known]
            if not len(counts):
                continue
            lower, upper = ((matrix[units] @ relation)[areas, boxes] for relation in (self._is_within, self._overlaps))
            if (counts < lower).any() or ((counts > upper) & (inner_totals[units][areas] != _UNKNOWN)).any():
                raise VerificationError(f"{self.name}: {location} do not add up")
            if ((counts > lower) & (counts - lower < self._threshold)).any():
                raise VerificationError(f"{self.name}: {location} differ by a count below the threshold")


def _compute_totals(counts: Histogram) -> Ints:
    """Return the total of each unit, or `_UNKNOWN` if it has a null."""
    is_null = counts.counts == NULL
    totals = counts.with_counts(counts.counts * ~is_null).compute_totals()
    totals[counts.areas[is_null]] = _UNKNOWN
    return totals


def _has_difference(first: Ints, second: Ints) -> bool:
    return bool(((first != second) & (first != _UNKNOWN) & (second != _UNKNOWN)).any())
