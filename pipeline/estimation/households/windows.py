"""Assigns the persons of consecutive leaves to households, one window of sibling leaves at a time.

What the sums of a window still differ from their estimates is carried to the next windows of the same ancestors.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from geography import Histogram
from geography.arrays import Floats, Ints, compile_scalar_kernel, compute_offsets
from pipeline.estimation.households.exchanges import exchange_free_attributes
from pipeline.estimation.households.moves import PSEUDOCOUNT
from pipeline.estimation.households.passes import MAX_EFFORT, WindowSolver
from pipeline.estimation.households.redistribution import Targets, match_targets, redistribute_targets
from pipeline.estimation.households.state import (
    HOUSEHOLD,
    LEAF,
    NONE,
    PERSON,
    SAMPLE_COUNT,
    Assignment,
    Objective,
    Records,
    Rules,
)

_MAX_CACHE_ROWS = 1 << 13
_EXCHANGE_ROUNDS = 8  # of `redistribute_targets`, unless the estimates are nearly exact
_TYPICAL_SHARE = 0.2  # of a slot among households. A leaf's weights are scaled so that such a slot has about 1
_PRIOR_HOUSEHOLDS = 10  # with one member in excess each
_MAX_EXCESS_WEIGHT = 0.5
_RELABELLING_COST = 0.5
# A window tries to absorb about this much of one slot, and the logarithm of any more. All of it would distort the
# window for an unreachable estimate, and a hard limit would hide which of two slots differs more.
_MAX_CARRIED = 8
# The assignment is biased in some slots, and a window corrects only a share of what is carried, so each batch would end
# with the same remainder. An integral term removes it. Its limit is a count, and a share of the slot's expected count.
_INTEGRAL_GAIN, _MAX_OFFSET, _MAX_OFFSET_SHARE = 0.04, 6.0, 0.05
# The weight on the root's carried difference in a slot of `Assigner.drift_weights`, times its count in the window.
_DRIFT_CORRECTION = 1.0
_SMALL_BATCH_PERSONS = 100_000  # a batch of fewer, or with a variance below 1, makes more proposals


class Estimates(NamedTuple):
    """The counts of each universe, by leaf and detailed cell."""

    persons: Histogram
    households: Histogram


class Batch(NamedTuple):
    """Consecutive windows.

    Attributes:
        estimates: Those of their leaves. No leaf may have more households than members.
        target_keys: For each entry of the households, its cell in the query of `Rules.keys`.
        max_household_counts: By leaf.
        window_starts: The first leaf of each window, followed by the number of leaves.
        new_ancestors: For each of those, the index of the highest ancestor that begins there.
        first_leaf: The index of the first leaf in its level, which seeds the proposals.
    """

    estimates: Estimates
    target_keys: Ints
    max_household_counts: Ints
    window_starts: Ints
    new_ancestors: Ints
    first_leaf: int


@dataclass(frozen=True, eq=False)
class Assigner:
    """The rules and the weights, which all batches share.

    Attributes:
        person_slots: As in `Objective`.
        household_slots: As in `Objective`.
        slots: Of dtype `SLOT`, without the fields of a window.
        ancestor_weights: The weight of each [ancestor of a leaf, slot].
        drift_weights: By slot, a small weight at the root, in every pass. It keeps exchanges of roles from erasing the
            association of roles with other attributes, where no table shows it. Such slots have no other weight.
        noise: The typical variance of a leaf's measurements of households.
        min_effort: The least `effort` of a `WindowSolver`; above 1 for a small population.
        key_axes: As in `match_targets`.
        free_queries: The result of `find_free_queries`.
        internal_cells: By detailed cell of persons, its index in `rules` and `person_slots`.
        detailed_cells: The inverse of that permutation.
    """

    rules: Rules
    person_slots: Ints
    household_slots: Ints
    slots: Records
    ancestor_weights: Floats
    drift_weights: Floats
    noise: float
    min_effort: float
    key_axes: Ints
    free_queries: Ints
    internal_cells: Ints
    detailed_cells: Ints

    def assign_batch(self, batch: Batch, carried: Floats, offsets: Floats) -> Estimates:
        """Return by how much the estimated persons exceed the relabelled ones, and the households.

        `carried` has the differences from the estimates so far, [current ancestor, slot]. `offsets` has the
        integral term of each slot. Both are updated in place.
        """
        rules, (persons, households) = self.rules, batch.estimates
        member_cells = np.where(rules.atoms[self.internal_cells] == NONE, NONE, self.internal_cells)
        members = persons.project_cells(member_cells, persons.width)
        person_counts, target_counts = members.compute_totals(), households.compute_totals()
        if (target_counts > person_counts).any():
            raise ValueError("estimates has a leaf with more households than members")
        order = np.arange(len(households.cells)).repeat(households.counts)
        targets = Targets(households.areas[order], households.cells[order], batch.target_keys[order])
        matched, matched_starts = self._match_targets(members, targets, batch.window_starts)
        person_starts, target_starts = compute_offsets(person_counts), compute_offsets(target_counts)
        old_cells = members.cells.repeat(members.counts)
        new_cells, household_cells = old_cells.copy(), np.full(len(old_cells) + len(persons), NONE, np.int32)

        leaves = np.zeros(len(persons), LEAF)
        leaves["person_count"], leaves["target_count"] = person_counts, target_counts
        leaves["max_household_count"] = batch.max_household_counts
        leaves["scale"] = 1 / (1 + self.noise / (_TYPICAL_SHARE * target_counts + PSEUDOCOUNT))
        cache = np.zeros((1 << min(_MAX_CACHE_ROWS, len(old_cells)).bit_length(), 2 + SAMPLE_COUNT), np.int64)
        effort = min(max(_SMALL_BATCH_PERSONS / max(len(old_cells), 1), self.noise**-1.5, self.min_effort), MAX_EFFORT)
        # With nearly exact estimates, even a small excess cost would block the neutral moves that lead to them.
        excess_weight = min(self.noise, _MAX_EXCESS_WEIGHT) if self.noise**-1.5 < MAX_EFFORT else 0.0
        costs = _estimate_mean_excess(rules, households, len(old_cells)), excess_weight, _RELABELLING_COST
        solver = WindowSolver(rules, self.ancestor_weights.sum(axis=0), self.drift_weights, effort)
        slots, initial = self.slots.copy(), np.empty(len(self.slots))
        prices = np.zeros((len(slots), 2))
        weights, ancestors = (self.ancestor_weights, self.drift_weights), batch.new_ancestors.tolist()
        for index, (first, last) in enumerate(pairwise(batch.window_starts.tolist())):
            carried[ancestors[index] :] = 0
            span = slice(int(person_starts[first]), int(person_starts[last]))
            target_span, person_count = slice(target_starts[first], target_starts[last]), span.stop - span.start
            if not person_count:
                continue
            state = _allocate_state(rules, leaves[first:last], cache, batch.first_leaf + first, person_count)
            _initialise_state(state, rules.kind_of_cell, old_cells[span], targets.cells[target_span])
            _set_initial_differences(slots, weights, (carried, offsets), person_count, initial)
            differences = np.zeros((len(state.leaves), len(slots)), np.int32)
            objective = Objective(self.person_slots, self.household_slots, slots, differences, prices, *costs)
            if rules.householder_count:
                own = matched.take_rows(slice(matched_starts[index], matched_starts[index + 1]))
                redistribute_targets(rules, objective, state, own, _EXCHANGE_ROUNDS * (self.noise > 1))
            solver.solve_window(objective, state, max(len(carried) - 1 - ancestors[index + 1], 0))
            exchange_free_attributes(rules, objective, state, self.free_queries)
            carried += np.rint(slots["window_difference"] - initial)
            new_cells[span] = state.persons["cell"]
            household_cells[span.start + first : span.stop + last] = state.households["cell"]

        cells = household_cells[household_cells != NONE]
        starts, ones = compute_offsets(leaves["household_count"]), np.ones(len(cells), np.int64)
        changed = np.flatnonzero(new_cells != old_cells)
        leaf_keys = (np.searchsorted(person_starts, changed, "right") - 1) * persons.width
        entries = np.concatenate([leaf_keys + self.detailed_cells[cells[changed]] for cells in (old_cells, new_cells)])
        removed = Histogram.from_keys(entries, np.repeat([1, -1], len(changed)), len(persons), persons.width)
        return Estimates(removed, Histogram.from_entries(starts, cells, ones, households.width))

    def _match_targets(self, members: Histogram, targets: Targets, window_starts: Ints) -> tuple[Targets, Ints]:
        """Return the result of `match_targets`, with leaves numbered within their windows, and each window's start."""
        rules, windows = self.rules, np.arange(len(window_starts) - 1).repeat(np.diff(window_starts))
        rows = np.flatnonzero(rules.keys[members.cells] != NONE)
        rows = rows.repeat(members.counts[rows])
        householders = Targets(members.areas[rows], members.cells[rows], rules.keys[members.cells[rows]])
        matched = match_targets(rules, targets, householders, self.key_axes, windows)
        starts = np.searchsorted(windows[matched.leaves], np.arange(len(window_starts)))
        return matched._replace(leaves=matched.leaves - window_starts[windows[matched.leaves]]), starts


@compile_scalar_kernel
def _set_initial_differences(
    slots: Records, weights: tuple[Floats, Floats], history: tuple[Floats, Floats], person_count: int, initial: Floats
) -> None:
    """Set `initial` and the `slots` to the differences that a window of `person_count` persons tries to absorb.

    `weights` has `Assigner.ancestor_weights` and `Assigner.drift_weights`. `history` has `carried` and `offsets`, as in
    `Assigner.assign_batch`, and the latter are updated.
    """
    (ancestor_weights, drift_weights), (carried, offsets) = weights, history
    for index in range(len(slots)):
        weighted_sum, total_weight = 0.0, 1e-30
        for ancestor in range(len(carried)):
            weighted_sum += ancestor_weights[ancestor, index] * carried[ancestor, index]
            total_weight += ancestor_weights[ancestor, index]
        difference = _MAX_CARRIED * math.asinh(weighted_sum / total_weight / _MAX_CARRIED) if weighted_sum else 0.0
        limit = min(_MAX_OFFSET, _MAX_OFFSET_SHARE * slots[index].share * person_count)
        offsets[index] = min(max(offsets[index] + _INTEGRAL_GAIN * difference, -limit), limit)
        difference += offsets[index]
        if drift_weights[index] and len(carried):
            # A larger difference corrects the drift as a larger weight would, but does not block exchanges of roles.
            gain = _DRIFT_CORRECTION / (drift_weights[index] * (slots[index].share * person_count + 1))
            difference = (1 + gain) * carried[0, index]
        slots[index].window_difference = initial[index] = difference


def _allocate_state(rules: Rules, leaves: Records, cache: Ints, seed: int, person_count: int) -> Assignment:
    households = np.zeros(person_count + len(leaves), HOUSEHOLD)
    counts = np.zeros((len(households), len(rules.max_counts)), np.int32)
    return Assignment(leaves, np.empty(person_count, PERSON), households, counts, cache, np.array([seed]))


@compile_scalar_kernel
def _initialise_state(state: Assignment, kind_of_cell: Ints, cells: Ints, targets: Ints) -> None:
    """Write the persons with these `cells` to `state`, all unassigned, and the cells of the `targets`."""
    for index in range(len(cells)):
        person = state.persons[index]
        person.cell = person.estimated_cell = cells[index]
        person.kind, person.household = kind_of_cell[cells[index]], NONE
    first_person = first_target = 0
    for index in range(len(state.leaves)):
        leaf = state.leaves[index]
        leaf.first_person, leaf.first_household = first_person, first_person + index
        leaf.spare = leaf.first_household + leaf.target_count
        for rank in range(leaf.person_count + 1):
            household = state.households[leaf.first_household + rank]
            household.cell = household.target = household.householder = NONE
            if rank < leaf.target_count:
                household.target = targets[first_target + rank]
        first_person, first_target = first_person + leaf.person_count, first_target + leaf.target_count


def _estimate_mean_excess(rules: Rules, households: Histogram, member_count: int) -> float:
    """Return `Objective.mean_excess`, from the members whom the smallest sizes of `households` leave over."""
    if rules.size_counter == NONE:
        return 0.0
    stride, size, *_ = rules.household_axes[rules.limit_attributes[rules.size_counter]]
    lower, upper = rules.limits[households.cells // stride % size, rules.size_counter].T
    excess = max(member_count - lower @ households.counts, 0)
    return float((excess + _PRIOR_HOUSEHOLDS) / (households.counts[lower < upper].sum() + _PRIOR_HOUSEHOLDS))
