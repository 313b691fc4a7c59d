"""Redistributes the estimated households of a window among its leaves, so that they suit each leaf's persons.

In a noisy leaf the estimates of the two universes are nearly independent, so few of its households fit its persons,
while most of the window's households fit the window's persons. Each householder therefore takes a target of the window
with their key. Those with equal keys then exchange targets, until each leaf needs about the members that it has.
"""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from geography.arrays import Floats, Ints, compile_inner_kernel, compile_scalar_kernel, group_equal_keys
from pipeline.estimation.households.moves import (
    compute_leaf_weight,
    draw_index,
    get_category,
    replace_cell,
    to_int64,
)
from pipeline.estimation.households.state import (
    FIRST_LIMIT,
    NONE,
    Assignment,
    Objective,
    Rules,
    compile_inline_kernel,
)

_MIN_SLOT_FEATURES = 24  # the first slots are those of the smallest queries
_VECTOR_LENGTH = 32  # features are padded to a multiple, so that their loops have no scalar remainder
_MEMBER_WEIGHT = 0.5  # of a squared difference between the needed and the available members
_OPTIONAL_MEMBERS = 0.1  # expected in a household whose limits allow more than their lower one

type _Arrays = tuple[Floats, Floats, Floats]  # the features by target, and the residuals and weights by leaf


class Targets(NamedTuple):
    """Estimated households, each with its leaf, its cell, and its entry of `Rules.keys`."""

    leaves: Ints
    cells: Ints
    keys: Ints

    def take_rows(self, rows: Ints | slice) -> Targets:
        """Return the households at `rows`."""
        return Targets(self.leaves[rows], self.cells[rows], self.keys[rows])


def match_targets(rules: Rules, targets: Targets, householders: Targets, key_axes: Ints, windows: Ints) -> Targets:
    """Give the `householders` distinct `targets` of their windows, as far as there are any.

    A target with an equal key in the same leaf is preferred, then one in the window, then one with a similar key.

    Args:
        rules: The rules.
        targets: The estimated households.
        householders: Their leaves, their cells of persons, and their keys.
        key_axes: The stride and the size of each axis of the key, in the order in which matching ignores them.
        windows: The window of each leaf.

    Returns:
        The matched targets by window and key, each with the leaf, the key and the attributes of its householder.
    """
    key_count, sides = int(key_axes[:, 1].prod()), (householders, targets)
    matches, pending = np.full(len(householders.keys), NONE), [np.arange(len(side.keys)) for side in sides]

    def match_pending(left_labels: Ints, right_labels: Ints) -> None:
        left, right = _match_equal_labels(left_labels[pending[0]], right_labels[pending[1]])
        matches[pending[0][left]] = pending[1][right]
        pending[:] = np.delete(pending[0], left), np.delete(pending[1], right)

    match_pending(*(side.leaves * key_count + side.keys for side in sides))
    labels = [windows[side.leaves] * key_count + side.keys for side in sides]
    order, _ = group_equal_keys(labels[0])
    match_pending(*labels)
    for stride, size in key_axes.tolist():
        for side_labels, indices in zip(labels, pending, strict=True):
            side_labels[indices] -= side_labels[indices] // stride % size * stride
        match_pending(*labels)
    order = order[matches[order] != NONE]
    matched, target_cells = householders.take_rows(order), targets.cells[matches[order]]
    cells = rules.kinds["offset"].astype(np.int32)[rules.kind_of_cell[matched.cells]]
    for stride, size, _, _, is_fixed in rules.household_axes.tolist():
        if not is_fixed:
            cells += target_cells // stride % size * stride
    return matched._replace(cells=cells)


def _match_equal_labels(left: Ints, right: Ints) -> tuple[Ints, Ints]:
    """Return the indices in `left` and in `right` of a largest set of disjoint pairs with equal labels."""
    (left_order, starts), right_order = group_equal_keys(left), group_equal_keys(right)[0]
    left, right = left[left_order], np.append(right[right_order], NONE)
    shifts = np.searchsorted(right[:-1], left[starts]) - starts
    positions = np.minimum(np.arange(len(left)) + shifts.repeat(np.diff(starts, append=len(left))), len(right) - 1)
    is_matched = right[positions] == left
    return left_order[is_matched], right_order[positions[is_matched]]


def redistribute_targets(
    rules: Rules, objective: Objective, state: Assignment, matched: Targets, round_count: int
) -> None:
    """Replace the targets of `state` by the `matched` ones of its window, after `round_count` rounds of exchanges.

    The exchanges minimise a weighted sum of squared *residuals* of each leaf: the needed minus the available members
    of each counter, followed by the differences in the first slots. A target's *features* are its terms in those.
    """
    width = len(rules.max_counts) - FIRST_LIMIT + min(len(objective.slots), _MIN_SLOT_FEATURES)
    width += -width % _VECTOR_LENGTH
    features = np.zeros((len(matched.cells), width), np.float32)
    residuals, weights = np.zeros((2, len(state.leaves), width), np.float32)
    _replace_targets(rules, objective, state, matched, (features, residuals, weights), round_count)


@compile_scalar_kernel
def _replace_targets(
    rules: Rules, objective: Objective, state: Assignment, matched: Targets, arrays: _Arrays, round_count: int
) -> None:
    slots, leaves, none = objective.household_slots, state.leaves, to_int64(NONE)
    for index in range(len(leaves)):
        leaf = leaves[index]
        for household in range(leaf.first_household, leaf.first_household + leaf.target_count):
            replace_cell(objective, slots, leaves, index, state.households[household].target, none)
            state.households[household].target = NONE
        leaf.target_count, leaf.spare = 0, leaf.first_household
    _set_member_features(rules, state, matched, arrays)
    _add_slot_features(objective, state, matched, arrays, len(rules.max_counts) - FIRST_LIMIT)
    for _ in range(round_count):
        _exchange_targets(matched, arrays, state.random_state)
    for index in range(len(matched.cells)):
        leaf, cell = leaves[matched.leaves[index]], to_int64(matched.cells[index])
        state.households[leaf.spare].target, state.households[leaf.spare].key = cell, matched.keys[index]
        leaf.target_count, leaf.spare = leaf.target_count + 1, leaf.spare + 1
        replace_cell(objective, slots, leaves, matched.leaves[index], none, cell)


@compile_inline_kernel
def _set_member_features(rules: Rules, state: Assignment, matched: Targets, arrays: _Arrays) -> None:
    """Set the members that each target needs, and subtract each leaf's persons from its residuals.

    The needs of a counter are scaled to sum to its persons in the window.
    """
    (features, residuals, weights), axes = arrays, rules.household_axes
    for attribute in range(len(axes)):
        for index in range(len(features) if axes[attribute, 2] < axes[attribute, 3] else 0):
            category = get_category(matched.cells[index], axes, attribute)
            for counter in range(axes[attribute, 2], axes[attribute, 3]):
                lower, upper = rules.limits[category, counter, 0], rules.limits[category, counter, 1]
                features[index, counter - FIRST_LIMIT] = lower + _OPTIONAL_MEMBERS * (upper > lower)
    for index in range(len(state.leaves)):
        leaf = state.leaves[index]
        for person in range(leaf.first_person, leaf.first_person + leaf.person_count):
            flags = rules.kinds[state.persons[person].kind].flags >> FIRST_LIMIT
            while flags:
                column: int = trailing_zeros(flags)  # type: ignore[call-arg]
                residuals[index, column] -= 1
                flags &= flags - 1
    for column in range(len(rules.max_counts) - FIRST_LIMIT):
        available = needed = 0.0
        for index in range(len(residuals)):
            available, weights[index, column] = available - residuals[index, column], _MEMBER_WEIGHT
        for index in range(len(features)):
            needed += features[index, column]
        for index in range(len(features)):
            features[index, column] *= available / max(needed, 1.0)


@compile_inline_kernel
def _add_slot_features(objective: Objective, state: Assignment, matched: Targets, arrays: _Arrays, first: int) -> None:
    """Fill the columns from `first` with the slots, and add all features of the targets to their leaves' residuals."""
    (features, residuals, weights), slots = arrays, objective.household_slots
    slot_count = min(features.shape[1] - first, len(objective.slots))
    for leaf in range(len(state.leaves)):
        for index in range(slot_count):
            residuals[leaf, first + index] = objective.differences[leaf, index]
            weights[leaf, first + index] = compute_leaf_weight(objective.slots[index], state.leaves[leaf])
    for index in range(len(features)):
        for query in range(slots.shape[1]):
            if slots[matched.cells[index], query] < slot_count:
                features[index, first + slots[matched.cells[index], query]] = 1
        row = np.uint64(matched.leaves[index])
        for column in range(features.shape[1]):
            residuals[row, column] += features[index, column]


@compile_inner_kernel
def _exchange_targets(matched: Targets, arrays: _Arrays, random_state: Ints) -> None:
    """Pair each target with a random one of equal key, and exchange their cells and features if that gains."""
    (leaves, cells, keys), (features, residuals, weights), first, end = matched, arrays, 0, 0
    for index in range(len(cells)):
        if index == end:
            first = end
            while end < len(keys) and keys[end] == keys[index]:
                end += 1
        left, right = np.uint64(index), np.uint64(first + draw_index(random_state, end - first))
        a, b, cost = np.uint64(leaves[left]), np.uint64(leaves[right]), np.float32(0)
        if a == b or cells[left] == cells[right]:
            continue
        for column in range(features.shape[1]):
            change = features[right, column] - features[left, column]
            cost += change * weights[a, column] * (change + residuals[a, column] + residuals[a, column])
            cost += change * weights[b, column] * (change - residuals[b, column] - residuals[b, column])
        if cost < 0:
            cells[left], cells[right] = cells[right], cells[left]
            for row, sign in ((a, np.float32(1)), (b, np.float32(-1))):
                for column in range(features.shape[1]):
                    residuals[row, column] += sign * (features[right, column] - features[left, column])
            for column in range(features.shape[1]):
                features[left, column], features[right, column] = features[right, column], features[left, column]
