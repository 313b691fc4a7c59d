"""A local search over the assignment of a window, by random moves of one or two persons within a leaf.

Every state is valid: each assigned person is in a household whose cell fits its members. The result therefore meets
every condition between the two universes, however early the search stops.
"""

import numpy as np

from geography.arrays import Floats, Ints, compile_inner_kernel, compile_scalar_kernel
from invariants import UNBOUNDED
from pipeline.estimation.households.moves import (
    REFUSED,
    Outcome,
    apply_move,
    compute_leaf_cost,
    compute_window_cost,
    draw_index,
    evaluate_move,
    get_category,
    strip_offset,
    to_int64,
)
from pipeline.estimation.households.state import (
    HOUSEHOLDERS,
    MEMBERS,
    NONE,
    Assignment,
    Move,
    Objective,
    Rules,
    compile_inline_kernel,
)

# The types of proposal, each for a person and a random neighbour in the same leaf:
# MOVE: one of them joins the other's household, or starts one.
# REDRAW: the person's household gets another category of a declared attribute.
# REDRAW_FREE: the same, for an attribute that no member limits.
# SWAP: the two exchange their households.
# SWAP_ROLES: they also exchange a role attribute, which keeps all counts of persons that do not cross it with another.
# SWAP_SIMILAR: like SWAP_ROLES, with a neighbour in a nearby cell, which changes fewer sums and is valid more often.
# SWAP_HOUSEHOLDER: like SWAP_ROLES, with the person's own householder.
# RESTORE: the person gets a category that brings the counts of persons nearer to their estimates, and may move.
# RELABEL: the person gets another role.
# RELABEL_AND_MOVE: they also move. To assign a person, it may change any attribute.
# RELABEL_HOUSEHOLDER: the person moves, while one of the two householders gets another role.
# RECRUIT: the person, who is unassigned, starts a household with the neighbour.
# REPLACE: the unassigned person takes the neighbour's role and household, and the neighbour moves in the person's role.
MOVE, REDRAW, REDRAW_FREE, SWAP, SWAP_ROLES, SWAP_SIMILAR, SWAP_HOUSEHOLDER, RESTORE = range(8)
RELABEL, RELABEL_AND_MOVE, RELABEL_HOUSEHOLDER, RECRUIT, REPLACE = range(8, 13)
# Each stage of the assignment of one person has two types of proposal, its trials, and the valid ones that end it.
_PLACEMENT_STAGES = np.array(
    [
        (MOVE, MOVE, 30, 6),
        (RECRUIT, RECRUIT, 10, 3),
        (REPLACE, REPLACE, 40, 6),
        (RELABEL_AND_MOVE, RELABEL_HOUSEHOLDER, 200, 10),
    ]
)
BASE_EXCESS = 0.5  # see `SLOT.demand`
_PROPOSALS_PER_GAIN, _MAX_EXTRA_PROPOSALS = 4.0, 8.0
_MAX_TALLIED_GAIN = 200.0  # so that one rare gain does not decide the mix of proposals
_MAX_LEAF_GAIN = 16.0  # a move that costs the window's sums more than this is not evaluated for its leaf
_NEIGHBOUR_RETRIES = 2
_MIN_GAIN = 1e-6


@compile_scalar_kernel
def place_persons(rules: Rules, objective: Objective, state: Assignment) -> None:
    """Assign every person who has no household."""
    for leaf in range(len(state.leaves)):
        first = state.leaves[leaf].first_person
        for may_fail in (True, False):  # a child may have to wait until an adult has become a householder
            for person in range(first, first + state.leaves[leaf].person_count):
                while state.persons[person].household == NONE:
                    if not _place_person(rules, objective, state, leaf, person):
                        if not may_fail:
                            _force_person(rules, objective, state, leaf, person)
                        break


@compile_scalar_kernel
def improve_assignment(
    rules: Rules,
    objective: Objective,
    state: Assignment,
    proposal_counts: Floats,
    types: Ints,
    tallies: Floats,
    is_directed: bool,
) -> None:
    """Propose moves of the `types` in turn, apply those that gain, and add to `tallies`, [gains or proposals, type].

    The persons of a leaf share `proposal_counts[leaf]` proposals. A person's share is doubled if their household
    differs from its target, or exceeds the smallest size of the last class. They get more after each gain, and with
    `is_directed` those of `SLOT.demand`.
    """
    last_neutral_type = MOVE if objective.excess_weight else SWAP  # exact estimates need a wider search of plateaus
    open_size = UNBOUNDED if rules.size_counter == NONE else 0  # the smallest size in the last class
    for category in range(len(rules.limits)):
        open_size = max(open_size, rules.limits[category, rules.size_counter, 0])
    remaining, position = draw_index(state.random_state, to_int64(1024)) / -1024, 0
    for leaf in range(len(state.leaves)):
        own = state.leaves[leaf]
        share = proposal_counts[leaf] / own.person_count
        for index in range(own.first_household, own.first_household + own.person_count + 1):
            household, size = state.households[index], state.counts[index, MEMBERS]
            household.demand = share * (1 + ((household.cell != household.target) | (size > open_size)))
            if is_directed and size:
                household.demand += _sum_demands(objective, objective.household_slots, leaf, household.cell) / size
        # A loop of its own, so that its cache misses overlap.
        for index in range(own.first_person, own.first_person + own.person_count):
            member = state.persons[index]
            member.demand = state.households[member.household].demand
            if is_directed:
                member.demand += _sum_demands(objective, objective.person_slots, leaf, member.cell)
        for person in range(own.first_person, own.first_person + own.person_count):
            remaining += state.persons[person].demand
            while remaining > 0:
                remaining, position = remaining - 1, position + 1 if position + 1 < len(types) else 0
                proposal_type, cell = types[position], state.persons[person].cell
                tallies[1, proposal_type] += 1
                if proposal_type == RESTORE:
                    cell = _find_restoration(rules, objective, state, leaf, cell)
                    if cell == NONE:
                        continue
                move = _propose_move(rules, state, leaf, person, cell, proposal_type)
                if move.person == NONE:
                    continue
                outcome = evaluate_move(rules, objective, state, leaf, move, _MAX_LEAF_GAIN)
                if outcome.cost < (_MIN_GAIN if proposal_type <= last_neutral_type else -_MIN_GAIN):
                    apply_move(rules, objective, state, leaf, move, outcome)
                    if outcome.cost < -_MIN_GAIN:
                        tallies[0, proposal_type] += min(-outcome.cost, _MAX_TALLIED_GAIN)
                        remaining += min(-outcome.cost * _PROPOSALS_PER_GAIN, _MAX_EXTRA_PROPOSALS)


@compile_inline_kernel
def _sum_demands(objective: Objective, slots: Ints, leaf: int, cell: int) -> float:
    demand = 0.0
    for query in range(slots.shape[1]):
        index = slots[cell, query]
        demand += objective.slots[index].demand * (max(objective.differences[leaf, index], 0) + BASE_EXCESS)
    return demand


@compile_inline_kernel
def _get_atom(rules: Rules, cell: int) -> int:
    return int(rules.kinds[rules.kind_of_cell[cell]].atom)


@compile_inline_kernel
def _set_category(cell: int, axes: Ints, attribute: int, category: int) -> int:
    return int(cell + (category - get_category(cell, axes, attribute)) * axes[attribute, 0])


@compile_inline_kernel
def _propose_move(rules: Rules, state: Assignment, leaf: int, person: int, cell: int, proposal_type: int) -> Move:
    """Return a random move of `person`, who is to have `cell`. Its person is `NONE` if it is pointless."""
    own, persons, random_state, axes = state.leaves[leaf], state.persons, state.random_state, rules.person_axes
    neighbour = own.first_person + draw_index(random_state, own.person_count)
    salt = draw_index(random_state, to_int64(2**31))
    choice = (salt >> 3) & 63
    if proposal_type == MOVE and choice & 16 and persons[person].household != NONE:
        person, neighbour, cell = neighbour, person, persons[neighbour].cell
    elif proposal_type == SWAP_SIMILAR:
        distance = 1 + ((neighbour - own.first_person) >> (1 + (choice & 3)))
        neighbour = person + (distance if choice & 4 else -distance)
        neighbour = min(max(neighbour, own.first_person), own.first_person + own.person_count - 1)
    elif proposal_type in (SWAP, SWAP_ROLES):  # both may be in a sum that has an excess
        for _ in range(_NEIGHBOUR_RETRIES):
            other = own.first_person + draw_index(random_state, own.person_count)
            neighbour = other if persons[other].demand > persons[neighbour].demand else neighbour
    elif proposal_type == SWAP_HOUSEHOLDER:
        neighbour = state.households[persons[person].household].householder
    source, household = persons[person].household, persons[neighbour].household
    other = other_cell = other_household = to_int64(NONE)
    attribute, is_useful = 0, True
    if proposal_type >= SWAP_ROLES and proposal_type != RECRUIT:
        attribute = rules.role_attributes[draw_index(random_state, len(rules.role_attributes))]
    if proposal_type >= RECRUIT:
        person, other, other_cell, cell = neighbour, person, cell, persons[neighbour].cell
        source, household = household, persons[own.first_person + draw_index(random_state, own.person_count)].household
        household = own.spare if proposal_type == RECRUIT or household == NONE else household
        other_household, is_useful = household if proposal_type == RECRUIT else source, source != NONE
    elif SWAP <= proposal_type <= SWAP_HOUSEHOLDER:
        other, other_cell, other_household = neighbour, persons[neighbour].cell, source
        kind, other_kind = rules.kinds[persons[person].kind], rules.kinds[persons[other].kind]
        is_useful = (kind.flags != other_kind.flags) | (kind.offset != other_kind.offset)
        if proposal_type == SWAP:
            is_useful &= not ((kind.flags ^ other_kind.flags) >> HOUSEHOLDERS) & 1
    elif proposal_type in (REDRAW, REDRAW_FREE, RELABEL) or (proposal_type == RESTORE and choice & 7 > 4):
        household = source
    elif choice & 7 == 0 or household == NONE:
        household = own.spare
    if proposal_type in (MOVE, RELABEL_HOUSEHOLDER) and source != NONE:
        is_useful = household != source and not (rules.kinds[persons[person].kind].flags >> HOUSEHOLDERS) & 1
    if not is_useful:
        return Move(to_int64(NONE), cell, household, other, other_cell, other_household, other, salt)
    if SWAP_ROLES <= proposal_type <= SWAP_HOUSEHOLDER or proposal_type == REPLACE:
        step = (get_category(other_cell, axes, attribute) - get_category(cell, axes, attribute)) * axes[attribute, 0]
        cell, other_cell = cell + step, other_cell - step
    elif RELABEL <= proposal_type <= RELABEL_HOUSEHOLDER:
        example = persons[own.first_person + draw_index(random_state, own.person_count)]
        chosen = source if salt & 1 and source != NONE else household
        householder = state.households[chosen].householder
        if proposal_type == RELABEL_HOUSEHOLDER and householder != NONE and persons[householder].household == chosen:
            other, other_household = householder, chosen
            if example.household != NONE and state.households[example.household].householder != NONE:
                example = persons[state.households[example.household].householder]
        attribute = draw_index(random_state, len(axes)) if source == NONE and choice < 16 else attribute
        category = get_category(example.cell, axes, attribute) if salt & 6 else (salt * axes[attribute, 1]) >> 31
        if other == NONE:
            cell = _set_category(cell, axes, attribute, category)
        else:
            other_cell = _set_category(persons[other].cell, axes, attribute, category)
        if proposal_type == RELABEL and cell == persons[person].cell:
            return Move(to_int64(NONE), cell, household, other, other_cell, other_household, other, salt)
    preferred = state.households[household].cell - state.households[household].offset
    if state.households[household].cell == NONE:
        preferred = rules.fallbacks[_get_atom(rules, persons[person].cell), 1]
        if own.target_count:
            target = state.households[own.first_household + draw_index(random_state, own.target_count)].target
            preferred = strip_offset(rules, target)
    elif proposal_type in (REDRAW, REDRAW_FREE):
        attributes = rules.declared_attributes if proposal_type == REDRAW else rules.free_attributes
        attribute = attributes[draw_index(random_state, len(attributes))]
        size = rules.household_axes[attribute, 1]
        category = draw_index(random_state, size - 1)
        category += size > 1 and category >= get_category(preferred, rules.household_axes, attribute)
        preferred = _set_category(preferred, rules.household_axes, attribute, category)
    return Move(person, cell, household, other, other_cell, other_household, preferred, salt)


@compile_inline_kernel
def _find_restoration(rules: Rules, objective: Objective, state: Assignment, leaf: int, old: int) -> int:
    """Return a random cell to replace `old` in `leaf`, or `NONE` unless it brings persons nearer to their estimates."""
    axes, random_state, none = rules.person_axes, state.random_state, to_int64(NONE)
    choice = draw_index(random_state, to_int64(4))
    attribute = draw_index(random_state, len(axes) if choice & 1 else len(rules.role_attributes))
    attribute = attribute if choice & 1 else rules.role_attributes[attribute]
    category = draw_index(random_state, axes[attribute, 1])
    if choice & 2:
        example = state.persons[draw_index(random_state, len(state.persons))].estimated_cell
        category = get_category(example, axes, attribute)
    cell = _set_category(old, axes, attribute, category)
    if cell == old or _get_atom(rules, cell) != _get_atom(rules, old):
        return NONE
    cost = compute_window_cost(objective, objective.person_slots, (old, cell, none, none))
    cost += compute_leaf_cost(objective, objective.person_slots, state.leaves, leaf, (old, cell, none, none))
    return cell if cost < 0 else NONE


@compile_inner_kernel
def _evaluate_rare_move(
    rules: Rules, objective: Objective, state: Assignment, leaf: int, move: Move, max_cost: float
) -> Outcome:
    """`evaluate_move` without inlining, which would lengthen the compilation."""
    return evaluate_move(rules, objective, state, leaf, move, max_cost)


@compile_inline_kernel
def _place_person(rules: Rules, objective: Objective, state: Assignment, leaf: int, person: int) -> bool:
    """Apply the best of a few valid moves that assign a person, and return whether there was any.

    If no move assigns `person` as they are, it relabels and assigns any unassigned person.
    """
    own, none, valid_count = state.leaves[leaf], to_int64(NONE), 0
    best, best_outcome = Move(none, none, none, none, none, none, none, none), Outcome(REFUSED, none, none)
    for stage in range(len(_PLACEMENT_STAGES) if len(rules.person_axes) else 1):
        for trial in range(_PLACEMENT_STAGES[stage, 2]):
            proposal_type = _PLACEMENT_STAGES[stage, trial & 1]
            other = own.first_person + draw_index(state.random_state, own.person_count)
            is_other = RELABEL <= proposal_type < RECRUIT and state.persons[other].household == NONE
            chosen = other if is_other else person
            move = _propose_move(rules, state, leaf, chosen, state.persons[chosen].cell, proposal_type)
            if move.person == NONE:
                continue
            outcome = _evaluate_rare_move(rules, objective, state, leaf, move, best_outcome.cost + _MAX_LEAF_GAIN)
            valid_count += outcome.cost < REFUSED
            if outcome.cost < best_outcome.cost:
                best, best_outcome = move, outcome
            if valid_count == _PLACEMENT_STAGES[stage, 3]:
                break
        if valid_count:
            apply_move(rules, objective, state, leaf, best, best_outcome)
            break
    return valid_count > 0


@compile_inline_kernel
def _force_person(rules: Rules, objective: Objective, state: Assignment, leaf: int, person: int) -> None:
    """Assign `person` by a move that `build_rules` has shown to be valid, with as many own categories as possible."""
    own, own_cell = state.leaves[leaf], state.persons[person].cell
    atom, household = _get_atom(rules, own_cell), own.spare
    cell, preferred = rules.fallbacks[atom, 0], rules.fallbacks[atom, 1]
    if own.household_count >= own.max_household_count:
        position = draw_index(state.random_state, own.person_count)
        while state.households[own.first_household + position].cell == NONE:
            position = (position + 1) % (own.person_count + 1)
        household = own.first_household + position
        cell, preferred = (
            rules.fallbacks[atom, 2],
            state.households[household].cell - state.households[household].offset,
        )
    none, axes = to_int64(NONE), rules.person_axes
    for attribute in range(-1, len(axes) + 1):  # the person's own cell, each of its categories, and the result
        trial = own_cell if attribute < 0 else cell
        if 0 <= attribute < len(axes):
            trial = _set_category(cell, axes, attribute, get_category(own_cell, axes, attribute))
        move = Move(person, trial, household, none, none, none, preferred, to_int64(0))
        outcome = _evaluate_rare_move(rules, objective, state, leaf, move, np.float64(REFUSED))
        if outcome.cost < REFUSED:
            cell = trial
            if attribute == len(axes):
                apply_move(rules, objective, state, leaf, move, outcome)
