"""The initial assignment of a leaf: each estimated household greedily takes the members that its cell needs."""

from numba.cpython.unsafe.numbers import trailing_zeros

from geography.arrays import Ints, compile_scalar_kernel
from pipeline.estimation.households.moves import (
    draw_index,
    get_category,
    replace_cell,
    resolve_cell,
    set_person,
    strip_offset,
    to_int64,
)
from pipeline.estimation.households.state import (
    FIRST_LIMIT,
    HOUSEHOLDERS,
    INVALID,
    NOBODY,
    NONE,
    Assignment,
    Objective,
    Rules,
    compile_inline_kernel,
)

_MAX_SCANNED = 32  # persons who are tried for one missing member of a household


@compile_scalar_kernel
def fill_targets(rules: Rules, objective: Objective, state: Assignment, pool: Ints) -> None:
    """Fill the target households of every leaf. Some persons stay unassigned. `pool` is scratch space, [person, 2]."""
    for leaf in range(len(state.leaves)):
        pool_size = _assign_householders(rules, state, leaf, pool)
        _assign_members(rules, state, leaf, pool[:pool_size], objective.mean_excess)
        _resolve_targets(rules, objective, state, leaf)


@compile_inline_kernel
def _assign_householders(rules: Rules, state: Assignment, leaf: int, pool: Ints) -> int:
    """Give each householder a target with their key. Return the number of other persons.

    These are shuffled into `pool`, each with their `KIND.flags`.
    """
    own, households, pool_size = state.leaves[leaf], state.households, 0
    end = own.first_household + min(own.target_count, own.max_household_count)
    for index in range(own.first_person, own.first_person + own.person_count):
        person = state.persons[index]
        if not (rules.kinds[person.kind].flags >> HOUSEHOLDERS) & 1:
            position = draw_index(state.random_state, pool_size + 1)
            pool[pool_size, 0], pool[pool_size, 1] = pool[position, 0], pool[position, 1]
            pool[position, 0], pool[position, 1] = index, rules.kinds[person.kind].flags
            pool_size += 1
            continue
        # Binary search for the first target of this key that has no householder yet.
        low, high, key = own.first_household, end, rules.keys[person.cell]
        while low < high:
            middle = (low + high) // 2
            if households[middle].key < key or (households[middle].key == key and state.counts[middle, HOUSEHOLDERS]):
                low = middle + 1
            else:
                high = middle
        if low < end and households[low].key == key:
            set_person(rules.kinds, state, index, person.kind, low)
    return pool_size


@compile_inline_kernel
def _update_masks(rules: Rules, state: Assignment, index: int, flags: int) -> None:
    """Update `HOUSEHOLD.satisfied` and `HOUSEHOLD.full` of the household at `index`, for the counters in `flags`."""
    household, axes = state.households[index], rules.limited_axes
    for attribute in range(len(axes)):
        counters = flags & ((1 << axes[attribute, 3]) - (1 << axes[attribute, 2]))
        category = get_category(household.target, axes, attribute) if counters else 0
        while counters:
            counter: int = trailing_zeros(counters)  # type: ignore[call-arg]
            household.satisfied |= (state.counts[index, counter] >= rules.limits[category, counter, 0]) << counter
            household.full |= (state.counts[index, counter] >= rules.limits[category, counter, 1]) << counter
            counters &= counters - 1


@compile_inline_kernel
def _assign_members(rules: Rules, state: Assignment, leaf: int, pool: Ints, mean_excess: float) -> None:
    """Move persons from `pool` to the targets, until these reach the lower limit of each counter."""
    own, counts, pool_size, unsatisfied = state.leaves[leaf], state.counts, len(pool), 0
    target_count = min(own.target_count, own.max_household_count)
    for index in range(own.first_household, own.first_household + target_count):
        household = state.households[index]
        household.satisfied = household.full = -to_int64(counts[index, HOUSEHOLDERS] != rules.householder_count)
        _update_masks(rules, state, index, to_int64(-1))
        unsatisfied |= ~household.satisfied
    for counter in rules.fill_order:
        is_size = counter == rules.size_counter
        if not (is_size or (unsatisfied >> counter) & 1):
            continue
        # The persons whom this counter counts move to the end of the pool, from where they are taken.
        start, any_flags = pool_size, 0
        for position in range(pool_size - 1, -1, -1):
            if (pool[position, 1] >> counter) & 1:
                start, any_flags = start - 1, any_flags | pool[position, 1]
                for column in range(2):
                    pool[position, column], pool[start, column] = pool[start, column], pool[position, column]
        shift = draw_index(state.random_state, target_count)
        # Every household gets its second member before any gets a third. Then open classes get their mean excess.
        for stage in range(0 if is_size else 1, 3 if is_size else 2):
            for rank in range(shift, shift + target_count if start < pool_size else 0):
                index = own.first_household + (rank if rank < target_count else rank - target_count)
                household = state.households[index]
                if ((household.full if stage == 2 else household.satisfied) >> counter) & 1:
                    continue
                category = get_category(household.target, rules.household_axes, rules.limit_attributes[counter])
                lower = rules.limits[category, counter, 0]
                if stage == 0:
                    lower = min(lower, 2)
                elif stage == 2:
                    lower += int(2 * mean_excess * draw_index(state.random_state, to_int64(1024)) / 1024 + 0.5)
                while counts[index, counter] < lower:
                    position = _select_member(pool, start, pool_size, household.full, any_flags)
                    if position == NONE:
                        break
                    person, pool_size = pool[position, 0], pool_size - 1
                    set_person(rules.kinds, state, person, state.persons[person].kind, index)
                    _update_masks(rules, state, index, pool[position, 1])
                    pool[position, 0], pool[position, 1] = pool[pool_size, 0], pool[pool_size, 1]


@compile_inline_kernel
def _select_member(pool: Ints, start: int, end: int, full_counters: int, any_flags: int) -> int:
    """Return one of the last positions of `pool[start:end]` whom none of the `full_counters` counts, or `NONE`.

    It prefers the person whom the most counters count, who fits the fewest other households. `any_flags` includes the
    `KIND.flags` of all of them.
    """
    best, max_count = NONE, -1
    for position in range(end - 1, max(end - _MAX_SCANNED, start) - 1, -1):
        flags, count = pool[position, 1], 0
        if flags == any_flags & ~full_counters:  # no candidate is better
            return position
        if not flags & full_counters:
            flags >>= FIRST_LIMIT
            while flags:
                flags, count = flags & (flags - 1), count + 1
            if count > max_count:
                best, max_count = position, count
    return best


@compile_inline_kernel
def _resolve_targets(rules: Rules, objective: Objective, state: Assignment, leaf: int) -> None:
    """Give each filled household the cell that fits its members, and dissolve those that fit none."""
    own, nobody = state.leaves[leaf], to_int64(NOBODY)
    for index in range(own.first_household, own.first_household + own.target_count):
        household, salt = state.households[index], draw_index(state.random_state, to_int64(2**31))
        preferred = strip_offset(rules, household.target)
        cell = resolve_cell(rules, state, index, (nobody, nobody, nobody, nobody), preferred, salt)
        household.cell = NONE if cell == INVALID else cell
        own.household_count += household.cell != NONE
        replace_cell(objective, objective.household_slots, state.leaves, leaf, household.target, household.cell)
    for index in range(own.first_person, own.first_person + own.person_count):
        person = state.persons[index]
        if person.household != NONE and state.households[person.household].cell == NONE:
            set_person(rules.kinds, state, index, person.kind, to_int64(NONE))
