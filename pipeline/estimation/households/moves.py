"""Evaluates and applies one change to the assignment of a leaf. A change that leaves a household invalid is refused."""

from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from geography.arrays import Ints, compile_inner_kernel
from pipeline.estimation.households.state import (
    ADDITION,
    HOUSEHOLDERS,
    INVALID,
    MEMBERS,
    NOBODY,
    NONE,
    REMOVAL,
    SAMPLE_COUNT,
    Assignment,
    Move,
    Objective,
    Records,
    Rules,
    compile_inline_kernel,
)

REFUSED = 1e30  # the cost of an invalid move
PSEUDOCOUNT = 0.5
# In a class of several sizes, a deviation from the mean size has a cost, or one open-ended household would absorb any
# difference between the two universes. Its mean is subtracted, so that it does not discourage the class itself.
_EXCESS_SCALE, _MEAN_EXCESS_COST = 8.0, 0.5
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D  # two sets of counts have the same hash with a probability near 2**-60
# numba compiles a function again for each literal or narrower type of an argument, which this cast prevents.
to_int64: Any = np.int64

type _Four = tuple[int, int, int, int]  # an old and a new value, twice


class Outcome(NamedTuple):
    """The change in the objective, or `REFUSED`, and the new cells of the two households of a `Move`."""

    cost: float
    target_cell: int
    source_cell: int


@compile_inline_kernel
def draw_index(random_state: Ints, count: int) -> int:
    """Return a pseudorandom index below `count`, from a linear congruential generator. Its seed is public."""
    random_state[0] = random_state[0] * 6364136223846793005 + 1442695040888963407
    return int(((random_state[0] >> 33) & 0x7FFFFFFF) * count >> 31)


@compile_inline_kernel
def get_category(cell: int, axes: Ints, attribute: int) -> int:
    """Return the category of `attribute` in `cell`. Each row of `axes` begins with a stride and a size."""
    return int(np.int64(np.uint32(np.uint32(cell) // np.uint32(axes[attribute, 0])) % np.uint32(axes[attribute, 1])))


@compile_inline_kernel
def set_person(kinds: Records, state: Assignment, index: int, kind: int, household: int) -> None:
    """Remove the person at `index` from any household, and add them to `household`, which may be `NONE`, as `kind`."""
    person = state.persons[index]
    for sign in (-1, 1):
        if person.household != NONE:
            own, sums = kinds[person.kind], state.households[person.household]
            for counter in range(state.counts.shape[1]):
                state.counts[person.household, counter] += sign * ((own.flags >> counter) & 1)
            sums.offset += sign * own.offset
            if (own.flags >> HOUSEHOLDERS) & 1 and sign > 0:
                sums.householder = index
        person.kind, person.household = kind, household


@compile_inline_kernel
def is_possible(rules: Rules, cell: int) -> bool:
    """Return whether no structural zero rules out this `cell` of households."""
    return bool((rules.possible_cells[np.uint64(cell >> 3)] >> (cell & 7)) & 1)


@compile_inline_kernel
def strip_offset(rules: Rules, cell: int) -> int:
    """Return this `cell` of households less the terms of the attributes that the householder determines."""
    axes, result = rules.household_axes, 0
    for attribute in range(len(axes)):
        if not axes[attribute, 4]:
            result += get_category(cell, axes, attribute) * axes[attribute, 0]
    return result


@compile_inline_kernel
def _count_after(counts: Ints, household: int, flags: _Four, counter: int) -> int:
    removed = ((flags[0] >> counter) & 1) + ((flags[2] >> counter) & 1)
    added = ((flags[1] >> counter) & 1) + ((flags[3] >> counter) & 1)
    return int(counts[np.uint64(household), np.uint64(counter)] + added - removed)


@compile_inline_kernel
def _is_within_limits(limits: Ints, counts: Ints, household: int, flags: _Four, counters: int, category: int) -> bool:
    """Return whether `category` allows the counts of the bit mask `counters`, after the change of `flags`."""
    while counters:
        counter: int = trailing_zeros(counters)  # type: ignore[call-arg]
        count, row, column = _count_after(counts, household, flags, counter), np.uint64(category), np.uint64(counter)
        if (count < limits[row, column, 0]) | (count > limits[row, column, 1]):
            return False
        counters &= counters - 1
    return True


@compile_inner_kernel
def _fill_cache(limits: Ints, counts: Ints, household: int, flags: _Four, counters: int, size: int, row: Ints) -> None:
    """Write evenly spaced samples of the `size` categories that allow the `counters` to `row`; `NONE` if none does."""
    row[0], category_count, rank, sample = NONE, 0, 0, 0
    for is_counted in (False, True):
        for category in range(size):
            if _is_within_limits(limits, counts, household, flags, counters, category):
                category_count, rank = category_count + (not is_counted), rank + is_counted
                while sample * category_count < rank * SAMPLE_COUNT:
                    row[sample], sample = category, sample + 1


@compile_inline_kernel
def resolve_cell(rules: Rules, state: Assignment, household: int, change: _Four, preferred: int, salt: int) -> int:
    """Return a cell that fits `household` after the `change` of kinds, with as much of `preferred` as that allows.

    Returns `NONE` if it has no members, and `INVALID` if they fit no cell or the selected one is a structural zero.
    """
    kinds, axes, counts, cache = rules.kinds, rules.limited_axes, state.counts, state.cache
    old, new = kinds[np.uint64(change[0])], kinds[np.uint64(change[1])]
    other_old, other_new = kinds[np.uint64(change[2])], kinds[np.uint64(change[3])]
    own, flags = state.households[np.uint64(household)], (old.flags, new.flags, other_old.flags, other_new.flags)
    if _count_after(counts, household, flags, to_int64(MEMBERS)) == 0:
        return NONE
    offset = own.offset + new.offset - old.offset + other_new.offset - other_old.offset
    if (_count_after(counts, household, flags, to_int64(HOUSEHOLDERS)) != rules.householder_count) | (offset < 0):
        return INVALID
    # The current cell fits the current counts, so only the counters that change need a check against its categories.
    changed = (flags[0] ^ flags[1] ^ flags[2] ^ flags[3]) | ((flags[0] & flags[2]) ^ (flags[1] & flags[3]))
    changed |= -to_int64((own.cell == NONE) | (preferred != own.cell - own.offset))
    cell = offset + preferred
    for attribute in range(len(axes)):
        first, end, is_fixed = axes[attribute, 2], axes[attribute, 3], axes[attribute, 4]
        counters = (1 << end) - (1 << first)
        checked = counters & (changed | -(is_fixed & (offset != own.offset)))
        if not checked:
            continue
        category = get_category(cell, axes, attribute)
        if _is_within_limits(rules.limits, counts, household, flags, checked, category):
            continue
        if is_fixed:
            return INVALID
        key = first << 32
        for counter in range(first, end):
            key = (
                key + min(_count_after(counts, household, flags, counter), rules.max_counts[counter])
            ) * _HASH_MULTIPLIER
            key ^= key >> 29
        row = np.uint64((key >> 32) & (len(cache) - 1))
        if cache[row, 0] != key:
            cache[row, 0] = key
            _fill_cache(rules.limits, counts, household, flags, counters, axes[attribute, 1], cache[row, 1:])
        if cache[row, 1] == NONE:
            return INVALID
        cell += (cache[row, 1 + (salt * SAMPLE_COUNT >> 31)] - category) * axes[attribute, 0]
    return int(cell) if cell == own.cell or is_possible(rules, cell) else INVALID


@compile_inline_kernel
def compute_leaf_weight(slot: Records, leaf: Records) -> float:
    """Return the weight of the squared difference of `slot`, of dtype `SLOT`, in `leaf`, of dtype `LEAF`."""
    return float(leaf.scale * (slot.precision + slot.prior_weight / (slot.share * leaf.person_count + PSEUDOCOUNT)))


@compile_inline_kernel
def compute_window_cost(objective: Objective, slots: Ints, cells: _Four) -> float:
    """Return the change in the cost of the window's sums, if they count the new `cells` in place of the old ones."""
    cost, prices = 0.0, objective.prices
    for old, new in ((cells[0], cells[1]), (cells[2], cells[3])):
        for query in range(slots.shape[1] if old != new else 0):
            a, b = slots[old, query], slots[new, query]
            cost += (prices[a, REMOVAL] + prices[b, ADDITION]) * (a != b)
    for query in range(slots.shape[1] if cells[0] != cells[1] and cells[2] != cells[3] else 0):
        a, b, c, d = slots[cells[0], query], slots[cells[1], query], slots[cells[2], query], slots[cells[3], query]
        # Both replacements can change one slot. Its two prices add up to twice its weight.
        cost += (prices[a, REMOVAL] + prices[a, ADDITION]) * ((a == c) - (a == d))
        cost += (prices[b, REMOVAL] + prices[b, ADDITION]) * ((b == d) - (b == c))
    return float(cost)


@compile_inline_kernel
def update_prices(objective: Objective, index: int) -> None:
    """Set `Objective.prices` of the slot at `index` from its weight and difference."""
    slot = objective.slots[index]
    objective.prices[index, REMOVAL] = slot.window_weight * (1 - 2 * slot.window_difference)
    objective.prices[index, ADDITION] = slot.window_weight * (1 + 2 * slot.window_difference)


@compile_inline_kernel
def compute_leaf_cost(objective: Objective, slots: Ints, leaves: Records, leaf: int, cells: _Four) -> float:
    """Like `compute_window_cost`, for the sums of `leaf`."""
    cost, own = 0.0, leaves[leaf]
    for query in range(slots.shape[1] if cells[0] != cells[1] or cells[2] != cells[3] else 0):
        a, b, c, d = slots[cells[0], query], slots[cells[1], query], slots[cells[2], query], slots[cells[3], query]
        if ((a == b) & (c == d)) | ((a == d) & (b == c)) or not objective.slots[max(a, b, c, d)].precision:
            continue
        for index, sign in ((a, -1), (b, 1), (c, -1), (d, 1)):
            slot, change = objective.slots[index], (index == b) + (index == d) - (index == a) - (index == c)
            cost += sign * compute_leaf_weight(slot, own) * (2 * objective.differences[leaf, index] + change)
    return cost


@compile_inline_kernel
def replace_cell(objective: Objective, slots: Ints, leaves: Records, leaf: int, old: int, new: int) -> None:
    """Count the cell `new` in place of `old` in `leaf`. Either may be `NONE`."""
    for query in range(slots.shape[1] if old != new else 0):
        if slots[old, query] != slots[new, query]:
            for index, sign in ((slots[old, query], -1), (slots[new, query], 1)):
                if index:
                    if objective.slots[index].prior_weight:
                        leaves[leaf].residual += 1 if sign * objective.differences[leaf, index] >= 0 else -1
                    objective.differences[leaf, index] += sign
                    objective.slots[index].window_difference += sign
                    update_prices(objective, index)


@compile_inline_kernel
def _compute_excess_cost(rules: Rules, objective: Objective, size: int, cell: int) -> float:
    counter = rules.size_counter
    if counter == NONE or cell == NONE:
        return 0.0
    category = get_category(cell, rules.household_axes, rules.limit_attributes[counter])
    lower, upper = rules.limits[category, counter, 0], rules.limits[category, counter, 1]
    if lower == upper:
        return 0.0
    mean = objective.mean_excess
    deviation = abs(size - lower - mean) / np.sqrt(0.5 + mean * (1 + mean))
    cost = deviation * deviation / (1 + deviation / _EXCESS_SCALE) - _MEAN_EXCESS_COST
    return float(objective.excess_weight * cost)


@compile_inline_kernel
def evaluate_move(
    rules: Rules, objective: Objective, state: Assignment, leaf: int, move: Move, max_cost: float
) -> Outcome:
    """Return the outcome of `move` in `leaf`, without applying it.

    A move that adds more than `max_cost` to the window's sums is hopeless, and its cost has only that part.
    """
    person, target, none, nobody = state.persons[move.person], move.household, to_int64(NONE), to_int64(NOBODY)
    refused, source, old_kind, kind = Outcome(REFUSED, none, none), person.household, person.kind, person.kind
    other_cell, other_source, other_old_kind, other_kind, relabelled_count = none, none, nobody, nobody, 0
    if move.cell != person.cell:
        kind = to_int64(rules.kind_of_cell[move.cell])
        relabelled_count += (move.cell != person.estimated_cell) - (person.cell != person.estimated_cell)
    if move.other != NONE:
        other = state.persons[move.other]
        other_cell, other_source, other_old_kind, other_kind = other.cell, other.household, other.kind, other.kind
        if move.other_cell != other_cell:
            other_kind = to_int64(rules.kind_of_cell[move.other_cell])
            relabelled_count += (move.other_cell != other.estimated_cell) - (other_cell != other.estimated_cell)
    kinds = rules.kinds
    if (kinds[kind].atom != kinds[old_kind].atom) | (kinds[other_kind].atom != kinds[other_old_kind].atom):
        return refused

    has_source = source != NONE and source != target
    old_target, old_source = state.households[target].cell, state.households[source].cell if has_source else none
    new_target, new_source = none, none
    for is_source in range(1 + has_source):  # a loop, so that the callee is inlined once
        household = source if is_source else target
        preferred = old_source - state.households[source].offset if is_source else move.preferred
        change = (
            old_kind if source == household else nobody,
            nobody if is_source else kind,
            other_old_kind if other_source == household else nobody,
            other_kind if move.other_household == household else nobody,
        )
        cell = resolve_cell(rules, state, household, change, preferred, move.salt)
        if cell == INVALID:
            return refused
        new_target, new_source = (new_target, cell) if is_source else (cell, none)
    growth = (old_target == NONE) - (has_source and new_source == NONE)
    if state.leaves[leaf].household_count + growth > state.leaves[leaf].max_household_count:
        return refused

    household_cells = old_target, new_target, old_source, new_source
    person_cells = person.cell, move.cell, other_cell, move.other_cell
    cost = compute_window_cost(objective, objective.household_slots, household_cells)
    if cost > max_cost and move.cell - person.cell == other_cell - move.other_cell:  # most sums of persons stay
        return Outcome(cost, new_target, new_source)
    cost += compute_window_cost(objective, objective.person_slots, person_cells)
    if cost > max_cost:
        return Outcome(cost, new_target, new_source)
    cost += objective.relabelling_cost * relabelled_count
    cost += compute_leaf_cost(objective, objective.household_slots, state.leaves, leaf, household_cells)
    cost += compute_leaf_cost(objective, objective.person_slots, state.leaves, leaf, person_cells)
    for is_source in range(1 + has_source):
        household, cell = (source, new_source) if is_source else (target, new_target)
        size_change = (target == household) + (move.other_household == household)
        size_change -= (source == household) + (other_source == household)
        if size_change:
            size = to_int64(state.counts[household, MEMBERS])
            cost += _compute_excess_cost(rules, objective, size + size_change, cell)
            cost -= _compute_excess_cost(rules, objective, size, state.households[household].cell)
    return Outcome(cost, new_target, new_source)


@compile_inner_kernel
def apply_move(rules: Rules, objective: Objective, state: Assignment, leaf: int, move: Move, outcome: Outcome) -> None:
    """Apply `move`, whose `outcome` is that of `evaluate_move` in the current state."""
    source, target, own = state.persons[move.person].household, move.household, state.leaves[leaf]
    for household, cell in ((target, outcome.target_cell), (NONE if source == target else source, outcome.source_cell)):
        if household != NONE:
            old = state.households[household].cell
            replace_cell(objective, objective.household_slots, state.leaves, leaf, old, cell)
            own.household_count += (old == NONE) - (cell == NONE)
            state.households[household].cell = cell
    changes = (move.person, move.cell, target), (move.other, move.other_cell, move.other_household)
    for index, cell, household in changes:
        if index != NONE:
            replace_cell(objective, objective.person_slots, state.leaves, leaf, state.persons[index].cell, cell)
            set_person(rules.kinds, state, index, to_int64(rules.kind_of_cell[cell]), household)
            state.persons[index].cell = cell
    while state.households[own.spare].cell != NONE:
        own.spare = own.spare + 1 if own.spare < own.first_household + own.person_count else own.first_household
