"""Splits the counts of a large hierarchy into shards, which are protected and audited one at a time.

A shard *owns* a range of areas along the spine. It also has a few *partner* areas in full. All other records are merged
into *remainders*, which no witness may change, and which give every cell of those areas its true value. So a witness of
a shard is one of the whole release. Further nulls never invalidate a witness, so the union of the patterns is safe.
"""

from typing import NamedTuple

import numpy as np

from geography.arrays import Bools, Ints, combine_labels, compact_labels, iterate_slices, mix_bits, renumber_labels
from pipeline.methods.suppress.costs import compute_cost_amounts
from pipeline.methods.suppress.problem import Problem
from pipeline.methods.suppress.settings import SuppressSettings
from pipeline.methods.suppress.spine_ranges import compute_boundary_depths, split_bases
from pipeline.model import Design
from pipeline.model.records import AREA, ATTRIBUTE, COUNT, Records
from pipeline.steps.cell_system import (
    MAX_MEMBERSHIPS,
    BaseCells,
    find_base_cells,
    list_published_levels,
    list_slices,
    sum_by_label,
    validate_membership_count,
)

SHARD_SIZE = 400_000  # the base cells that one shard owns, unless a single area has more
_CHUNK_ROWS = 1 << 21  # records that are merged at once
_DONORS_PER_TYPE = 4
_PARTNER_SHARE = 0.1  # of `SHARD_SIZE`, for the base cells of the areas of donors


class Shard(NamedTuple):
    """The input of one suppression problem. Each array has one entry per record.

    Attributes:
        records: Those of its own and its partner areas, and one example of each remainder.
        unit_counts: The units that each represents.
        cost_amounts: Their part of the amount that is the cost, if there is one.
        is_own: Whether it is in an own area, or None if the shard is the whole release.
        is_remainder: Whether it represents a remainder, or None likewise.
    """

    records: Records
    unit_counts: Ints
    cost_amounts: Ints | None
    is_own: Bools | None = None
    is_remainder: Bools | None = None

    def restrict_problem(self, problem: Problem) -> Problem:
        """Return `problem` with the remainders fixed, and with requirements only on cells that meet an own area."""
        if self.is_own is None or self.is_remainder is None:
            return problem
        system, (counts,) = problem.system, problem.measures
        # By area, in order to include the empty base cells that the problem has added.
        areas = system.area_of_base[problem.base_of_record]
        is_own = system.sum_by_cell(np.isin(system.area_of_base, areas[self.is_own]).astype(np.int64)) > 0
        is_fixed = np.zeros(system.size, bool)
        is_fixed[problem.base_cells] = np.isin(system.area_of_base, areas[self.is_remainder])
        counts = counts._replace(
            lower_targets=np.where(is_own, counts.lower_targets, counts.values),
            upper_targets=np.where(is_own, counts.upper_targets, counts.values),
            resists_insiders=counts.resists_insiders & is_own,
            is_fixed=is_fixed,
        )
        return problem._replace(measures=[counts], exchange_witnesses=())  # exchanges may change a remainder


class Shards:
    """The shards of `records`. Sums make one shard, since their rules need every contributor to a cell.

    Attributes:
        base_counts: The count of each base cell of the whole release, or None if there is one shard.
    """

    def __init__(self, settings: SuppressSettings, design: Design, records: Records) -> None:
        unit_counts, slice_count = records.get_unit_counts(design.tables[0].universe), len(list_slices(design))
        self._threshold, self._max_size = settings.threshold, min(SHARD_SIZE, MAX_MEMBERSHIPS // (2 * slice_count))
        self._whole = Shard(records, unit_counts, compute_cost_amounts(settings.cost, records))
        self._offsets, self.base_counts = np.array([0, len(records)]), None
        if settings.magnitude or len(records) <= self._max_size:
            return
        bases, self._whole = _merge_base_cells(design, _merge_chunks(design, self._whole))
        self._area_of_base, self._cell_type_of_base = bases.area_of_base, bases.cell_type_of_base
        levels = list_published_levels(design)
        cuts = list(split_bases(compute_boundary_depths(design, bases.representatives), self._max_size))
        area_starts = np.flatnonzero(np.diff(self._area_of_base, prepend=-1, append=-1))
        self._offsets = np.unique(area_starts[np.searchsorted(area_starts, cuts)])  # an area is never split
        validate_membership_count(int(np.diff(self._offsets).max()) * slice_count)
        if len(self) > 1:
            self.base_counts = self._whole.unit_counts
            examples = bases.representatives.take_rows(area_starts[:-1])
            self._areas_by_level = [examples.get_areas(level).astype(np.int32) for level in levels]
            self._donor_areas = self._choose_donor_areas(np.diff(area_starts))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def create_shard(self, index: int) -> Shard:
        """Return the shard with that `index`."""
        if len(self) == 1:
            return self._whole
        (first, end), whole = self._offsets[index : index + 2], self._whole
        is_detailed = np.zeros(int(self._area_of_base[-1]) + 1, bool)  # by area
        is_detailed[self._area_of_base[first:end]] = True
        # A small cell that extends beyond the own areas needs all of its base cells.
        labels, label_count = self._label_remainders(is_detailed)
        is_small = sum_by_label(labels, whole.unit_counts, label_count) < self._threshold
        is_detailed[self._area_of_base[is_small[labels]]] = True
        is_detailed[self._donor_areas] = True
        labels, label_count = self._label_remainders(is_detailed)
        details = np.flatnonzero(is_detailed[self._area_of_base])
        labels[details] = label_count + np.arange(len(details))
        example_of_label = np.full(label_count + len(details), -1)
        example_of_label[labels] = np.arange(len(labels))
        used_labels = np.flatnonzero(example_of_label >= 0)
        rows = example_of_label[used_labels]

        def sum_values(values: Ints) -> Ints:
            return sum_by_label(labels, values, len(example_of_label))[used_labels]

        cost_amounts = None if whole.cost_amounts is None else sum_values(whole.cost_amounts)
        is_own, is_remainder = (rows >= first) & (rows < end), used_labels < label_count
        return Shard(whole.records.take_rows(rows), sum_values(whole.unit_counts), cost_amounts, is_own, is_remainder)

    def _label_remainders(self, is_detailed: Bools) -> tuple[Ints, int]:
        """Return a label for each base cell, and an upper bound on the labels.

        Equal labels mean that no cell of a published area that overlaps a detailed one tells the base cells apart.
        """
        labellings = [
            np.where(np.isin(areas, areas[is_detailed], kind="table"), areas, -1) for areas in self._areas_by_level
        ]
        area_labels = renumber_labels(combine_labels(labellings))
        return compact_labels(combine_labels([area_labels[self._area_of_base], self._cell_type_of_base]))

    def _choose_donor_areas(self, area_sizes: Ints) -> Ints:
        """Return areas that every shard has, so that a witness can cross shards instead of changing their totals.

        For each cell type, the rarest first, they have the smallest base cells that can still give up enough units.
        """
        counts, cell_types = self._whole.unit_counts, self._cell_type_of_base
        ranks = np.where(counts >= self._threshold, counts, counts.max() + self._threshold - counts)
        tie_breaks = (mix_bits(np.arange(len(counts))) >> np.uint64(48)).astype(np.int64)  # to scatter the donors
        order = np.argsort(combine_labels([cell_types, ranks, tie_breaks]), kind="stable")
        starts, sizes = np.unique(cell_types[order], return_index=True, return_counts=True)[1:]
        by_size, positions = np.argsort(sizes, kind="stable"), np.arange(_DONORS_PER_TYPE)
        donors = order[(starts[by_size, None] + positions)[positions < sizes[by_size, None]]]
        areas: Ints = self._area_of_base[donors]
        return areas[np.cumsum(area_sizes[areas]) <= _PARTNER_SHARE * self._max_size]


def _merge_chunks(design: Design, shard: Shard) -> Shard:
    """Return `shard` with the records of each base cell merged within each chunk of rows, which bounds the memory."""
    names, chunks = [name for name in shard.records.arrays if name.startswith((AREA, ATTRIBUTE, COUNT))], []
    for rows in iterate_slices(len(shard.records), _CHUNK_ROWS):
        records = Records({name: shard.records.arrays[name][rows] for name in names})
        cost_amounts = None if shard.cost_amounts is None else shard.cost_amounts[rows]
        chunks.append(_merge_base_cells(design, Shard(records, shard.unit_counts[rows], cost_amounts))[1])
    amounts = [chunk.cost_amounts for chunk in chunks if chunk.cost_amounts is not None]
    return Shard(
        Records.from_chunks([chunk.records for chunk in chunks]),
        np.concatenate([chunk.unit_counts for chunk in chunks]),
        np.concatenate(amounts) if amounts else None,
    )


def _merge_base_cells(design: Design, shard: Shard) -> tuple[BaseCells, Shard]:
    """Return the base cells of `shard`, and the shard with one record for each."""
    bases = find_base_cells(design, shard.records)
    labels, base_count = bases.base_of_record, len(bases.area_of_base)
    cost_amounts = None if shard.cost_amounts is None else sum_by_label(labels, shard.cost_amounts, base_count)
    return bases, Shard(bases.representatives, sum_by_label(labels, shard.unit_counts, base_count), cost_amounts)
