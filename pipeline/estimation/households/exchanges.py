"""Exchanges the *free* attributes, which no member limits, between similar households of different leaves.

The search changes one leaf at a time, so at full weight the window's sums keep it from repairing a leaf. An exchange
between households that are otherwise alike leaves those sums as they are.
"""

import numpy as np

from geography.arrays import Ints, compile_scalar_kernel, group_equal_keys
from pipeline.estimation.households.moves import (
    compute_leaf_weight,
    draw_index,
    get_category,
    is_possible,
    replace_cell,
    to_int64,
)
from pipeline.estimation.households.state import NONE, Assignment, Objective, Rules, compile_inline_kernel

_ROUND_COUNT = 8
_MAX_DISTANCE = 16  # between the two households of an exchange, in the order of their other attributes


def find_free_queries(rules: Rules, household_slots: Ints) -> Ints:
    """Return the columns of `household_slots` that depend on a free attribute."""
    is_dependent = np.zeros(household_slots.shape[1], bool)
    for stride, size in rules.household_axes[rules.free_attributes, :2].tolist():
        slots = household_slots[:-1].reshape(-1, size, stride * len(is_dependent))
        is_dependent |= (slots[:, 1:] != slots[:, :1]).any(axis=(0, 1)).reshape(stride, -1).any(axis=0)
    return np.flatnonzero(is_dependent)


def exchange_free_attributes(rules: Rules, objective: Objective, state: Assignment, queries: Ints) -> None:
    """Try a few exchanges for each household of `state`, in which every person is assigned.

    `queries` is the result of `find_free_queries`.
    """
    if len(queries) and len(state.leaves) > 1:
        rows = np.empty((state.leaves["household_count"].sum(), 4), np.int64)
        _list_households(state, rules.household_axes[rules.free_attributes], len(objective.household_slots), rows)
        _exchange_terms(rules, objective, state, rows.take(group_equal_keys(rows[:, 3])[0], axis=0), queries)


@compile_scalar_kernel
def _list_households(state: Assignment, free_axes: Ints, cell_count: int, rows: Ints) -> None:
    """Write each household to `rows`, with its leaf, the term of the `free_axes` in its cell, and a sort key."""
    row = 0
    for leaf in range(len(state.leaves)):
        first = state.leaves[leaf].first_household
        for index in range(first, first + state.leaves[leaf].person_count + 1):
            household, term = state.households[index], 0
            if household.cell != NONE:
                for axis in range(len(free_axes)):
                    term += get_category(household.cell, free_axes, axis) * free_axes[axis, 0]
                rows[row, 0], rows[row, 1], rows[row, 2] = index, leaf, term
                rows[row, 3] = household.offset * cell_count + household.cell - term
                row += 1


@compile_scalar_kernel
def _exchange_terms(rules: Rules, objective: Objective, state: Assignment, rows: Ints, queries: Ints) -> None:
    """Exchange the terms of nearby `rows` of `_list_households`, which are sorted by key."""
    for _ in range(_ROUND_COUNT):
        for left in range(len(rows)):
            right = left + 1 + draw_index(state.random_state, to_int64(_MAX_DISTANCE))
            if right >= len(rows) or rows[left, 1] == rows[right, 1] or rows[left, 2] == rows[right, 2]:
                continue
            step, pair = rows[right, 2] - rows[left, 2], (rows[left, 1], rows[right, 1])
            first, second = state.households[rows[left, 0]], state.households[rows[right, 0]]
            cells = first.cell, first.cell + step, second.cell, second.cell - step
            if _compute_exchange_cost(objective, state, pair, cells, queries) >= 0:
                continue
            if is_possible(rules, cells[1]) and is_possible(rules, cells[3]):
                for row, household, change in ((left, first, step), (right, second, -step)):
                    old = household.cell
                    replace_cell(objective, objective.household_slots, state.leaves, rows[row, 1], old, old + change)
                    household.cell += change
                    rows[row, 2] += change


@compile_inline_kernel
def _compute_exchange_cost(
    objective: Objective, state: Assignment, pair: tuple[int, int], cells: tuple[int, int, int, int], queries: Ints
) -> float:
    """Return the change in the objective, if each leaf of `pair` replaces one of the old `cells` by a new one."""
    cost, slots = 0.0, objective.household_slots
    for query in queries:
        a, b, c, d = slots[cells[0], query], slots[cells[1], query], slots[cells[2], query], slots[cells[3], query]
        for index, sign, leaf in ((a, -1, pair[0]), (b, 1, pair[0]), (c, -1, pair[1]), (d, 1, pair[1])):
            slot, change = objective.slots[index], (index == b) + (index == d) - (index == a) - (index == c)
            cost += sign * slot.window_weight * (2 * slot.window_difference + change)
            if a != b if leaf == pair[0] else c != d:
                weight = compute_leaf_weight(slot, state.leaves[leaf])
                cost += weight * (2 * sign * objective.differences[leaf, index] + 1)
    return cost
