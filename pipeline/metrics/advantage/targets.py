"""Samples the targets of the attack, with the candidate records among which the attacker chooses for each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from geography import Histogram, Level
from geography.arrays import Bools, Ints, combine_labels, compute_offsets, renumber_labels
from pipeline.model import Design, Query, Table
from pipeline.model.counts import Aggregator
from pipeline.model.dataset import Dataset
from pipeline.model.records import ATTRIBUTE, COUNT, HOUSEHOLD, Records

LIST_LENGTH = 64  # the records in the attacker's list: the target's, and those of other unique persons
_LEFT_OUT_PERIOD = 3  # every third target is left out


@dataclass(frozen=True, eq=False)
class Targets:
    """Persons who are unique in their area of `level`, in random order.

    Attributes:
        level: The level whose areas the attacker knows.
        rows: Each target's index in the records.
        areas: Each target's area index at `level`.
        starts: Target `t` has the candidates in `range(starts[t], starts[t + 1])`.
        candidates: The attributes of each candidate. Its count is its multiplicity in the attacker's list.
        is_correct: Whether each candidate is its target's own record.
        population: The number of unique persons that the targets were sampled from.
    """

    level: Level
    rows: Ints
    areas: Ints
    starts: Ints
    candidates: Records
    is_correct: Bools
    population: int

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def owners(self) -> Ints:
        """The target index of each candidate."""
        return np.repeat(np.arange(len(self)), np.diff(self.starts))

    @property
    def is_left_out(self) -> Bools:
        """Whether each target is absent from the counterfactual release."""
        mask: Bools = np.arange(len(self)) % _LEFT_OUT_PERIOD == 0
        return mask


def sample_targets(
    design: Design,
    records: Records,
    level: Level,
    known: Sequence[Query],
    *,
    max_targets: int,
    max_candidates: int,
    seed: int,
) -> Targets:
    """Sample persons whose cells in the tables at `level` no other person of their area shares.

    Each target's list has its own record, and those of unique persons who are drawn at random among those with the
    same cells of `known`. A record that another resident of the area has is dropped, since the target is unique.
    """
    generator, areas = np.random.default_rng(seed), records.get_areas(level)
    types = label_record_types(records, list_person_tables(design, level))
    type_count, is_placed = int(types.max(initial=0)) + 1, areas >= 0
    keys = areas * type_count + types
    residents = Histogram.from_keys(keys[is_placed], records.counts[is_placed], len(level), type_count)
    unique = np.flatnonzero(is_placed & (residents.look_up_counts(np.maximum(areas, 0), types) == 1))
    links = combine_labels([np.zeros(len(records), np.int8), *map(records.get_cells, known)])
    unique = unique[np.lexsort((keys[unique], links[unique]))]  # so that the order of the input rows is irrelevant
    eligible = unique[_mask_single_households(records)[unique]] if design.needs_household_ids else unique
    rows = generator.permutation(eligible)[:max_targets]
    rows = rows[_mask_within_bounds(design, records, rows)]

    first, last = (np.searchsorted(links[unique], links[rows], side)[:, None] for side in ("left", "right"))
    listed = np.column_stack([rows, unique[generator.integers(first, last, (len(rows), LIST_LENGTH - 1))]]).ravel()
    owners = np.repeat(np.arange(len(rows)), LIST_LENGTH)
    is_possible = (types[listed] == types[rows][owners]) | (
        residents.look_up_counts(areas[rows][owners], types[listed]) == 0
    )
    listed, owners = listed[is_possible], owners[is_possible]
    # Candidates are sorted by type, so that their order does not reveal the correct one.
    _, indices, multiplicities = np.unique(owners * type_count + types[listed], return_index=True, return_counts=True)
    starts = compute_offsets(np.bincount(owners[indices], minlength=len(rows)))
    target_count = int(np.searchsorted(starts, max_candidates, "right")) - 1
    rows, starts, indices = rows[:target_count], starts[: target_count + 1], indices[: starts[target_count]]
    arrays = {name: array[listed[indices]] for name, array in records.arrays.items() if name.startswith(ATTRIBUTE)}
    candidates = Records(arrays | {COUNT: multiplicities[: len(indices)]})
    return Targets(
        level, rows, areas[rows], starts, candidates, listed[indices] == rows[owners[indices]], len(eligible)
    )


def list_person_tables(design: Design, level: Level) -> list[Table]:
    """Return the tables of persons that are published at `level`."""
    return [table for table in design.tables if table.universe == "persons" and level in table.levels]


def label_record_types(records: Records, tables: Sequence[Table]) -> Ints:
    """Return labels from 0 that are equal for records in the same cell of each of `tables`."""
    cells = [records.get_cells(table.query) for table in tables]
    return renumber_labels(combine_labels([np.zeros(len(records), np.int8), *cells]))


def remove_persons(design: Design, dataset: Dataset, rows: Ints) -> Dataset:
    """Return `dataset` without the person records at `rows`, and with the exact invariants of the remaining ones."""
    records = dataset.persons.take_rows(np.delete(np.arange(len(dataset.persons)), rows))
    counts = Aggregator(design, records)
    invariant_values = [
        values if exact.linked_release else counts.get_level_counts(exact.query, exact.level)
        for exact, values in zip(design.exact_invariants, dataset.invariant_values, strict=True)
    ]
    return replace(dataset.replace_persons(records), invariant_values=invariant_values)


def _mask_single_households(records: Records) -> Bools:
    """Mask the persons who live alone. Leaving out any other would change the attributes of their household."""
    households = records.arrays[HOUSEHOLD]
    mask: Bools = np.bincount(households, records.counts)[households] == 1
    return mask


def _mask_within_bounds(design: Design, records: Records, rows: Ints) -> Bools:
    """Mask those of `rows` that can all be left out without violating the lower limit of a bound."""
    leaves, mask = records.get_leaves(), np.ones(len(rows), bool)
    for bound in design.bounds:
        is_counted, lower = records.get_cells(bound.query) >= 0, bound.get_bounds(design.hierarchy.finest)[0][:, 0]
        remaining = np.bincount(np.delete(leaves, rows), np.delete(records.counts * is_counted, rows), len(lower))
        mask &= ~is_counted[rows] | (remaining >= lower)[leaves[rows]]
    return mask
