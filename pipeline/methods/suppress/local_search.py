"""Kernels that suppress cells until every requirement has a witness, and then replace secondaries by cheaper ones.

Witnesses are kept in a pool, as directions. Any integer multiple of one that stays within the bounds of a measure is
a witness there too, so most requirements need no search. Each change of the pattern is a transaction, which is
rolled back if it cannot be completed within its budget.
"""

import math
from typing import NamedTuple

import numpy as np

from geography.arrays import Bools, Ints, compile_inner_kernel, compile_scalar_kernel
from pipeline.methods.suppress.beam_search import (
    FREE,
    RecordArray,
    Request,
    Workspace,
    create_record_type,
    solve_request,
    toggle_null,
)
from pipeline.methods.suppress.combinations import MAX_CHANGE, Effort, combine_witnesses, compute_multiplier
from pipeline.methods.suppress.random_walk import Walker, run_walk

NEEDS = create_record_type(
    increase=np.int64,  # up to the upper target
    decrease=np.int64,
    resists_insiders=np.bool_,
    must_vary=np.bool_,  # whether `must_vary` of `STATUS` applies to this measure
)
STATUS = create_record_type(
    is_pending=np.bool_,  # this search is responsible for its requirements
    must_vary=np.bool_,  # if it is null, a reader must not be able to compute it
    is_secondary=np.bool_,  # it may be published again
    is_queued=np.bool_,
    cause=np.int64,  # the variable for whose witness it was suppressed
    witness_count=np.int32,
    last_entry=np.int32,  # or -1
)
ENTRY = create_record_type(
    change=np.int64,
    variable=np.int64,
    previous=np.int32,  # the previous entry of `variable`, or -1
    start=np.int32,  # the first entry of the witness, which identifies it
    end=np.int32,
    is_valid=np.bool_,  # set in the first entry
    failure_count=np.int16,  # of replacements that invalidated it; set in the first entry
)
COUNTS = create_record_type(
    entries=np.int64,
    queued=np.int64,
    toggled=np.int64,
    invalidated=np.int64,
    certificates=np.int64,
    measures=np.int64,  # the requirements of later measures are ignored
    walk_budget=np.int64,  # a random walk may start while all so far have evaluated fewer moves
    is_certifying=np.bool_,
    is_pool_full=np.bool_,
)


class SearchState(NamedTuple):
    """The pattern, the pool of witnesses, and the log of the current transaction.

    Attributes:
        variables: See `VARIABLE`.
        statuses: See `STATUS`.
        limits: See `LIMITS`, with shape [measure, variable].
        needs: See `NEEDS`, with the same shape.
        collude: Whether the insiders of each measure share their knowledge.
        is_informed: Flags of shape [2, insider]. Row 0 marks `refuters` during a search, and row 1 is all ones.
        refuters: The insiders who refute all witnesses of the current requirement.
        entries: The pool; see `ENTRY`.
        queue: The variables whose requirements the transaction must check.
        toggled: The variables that it has suppressed or published.
        invalidated: The witnesses that it has invalidated.
        certificates: Rows of a measure, a witness and its multiplier.
        counts: The lengths in use of the arrays above; see `COUNTS`.
        effort: The limits on the work.
        walker: The working arrays of the random walk.
    """

    variables: RecordArray
    statuses: RecordArray
    limits: RecordArray
    needs: RecordArray
    collude: Bools
    is_informed: Ints
    refuters: Ints
    entries: RecordArray
    queue: Ints
    toggled: Ints
    invalidated: Ints
    certificates: Ints
    counts: RecordArray
    effort: Effort
    walker: Walker


_MET = -1
_WALK_REWARD = 20_000  # moves, added to the budget by a walk that needs no new null


@compile_scalar_kernel
def run_transactions(state: SearchState, workspace: Workspace, targets: Ints, is_replacing: bool) -> int:
    """Protect each of `targets`, or if `is_replacing`, try to publish that secondary. Return how many were processed.

    That is fewer than all only if the pool is full. A target that cannot be protected is no longer pending.
    """
    counts = state.counts[0]
    for index in range(len(targets)):
        target, first_entry, budget = targets[index], counts.entries, math.inf
        counts.queued = counts.toggled = counts.invalidated = 0
        counts.is_pool_full = False
        if not is_replacing:
            _enqueue_variable(state, target)
        elif state.variables[target].is_null and _is_replaceable(state, target):
            budget = _publish_variable(state, workspace, target) * (1 - 1e-9)
            state.variables[target].is_locked = True
        position = 0
        while position < counts.queued and budget > 0:
            variable = state.queue[position]
            budget -= _protect_variable(state, workspace, variable, budget)
            position += 1
        for position in range(counts.queued):
            state.statuses[state.queue[position]].is_queued = False
        state.variables[target].is_locked = False
        if not budget > 0:
            _roll_back(state, workspace, first_entry)
            if counts.is_pool_full:
                return index
            if not is_replacing:
                state.statuses[target].is_pending = False
    return len(targets)


@compile_inner_kernel
def _is_replaceable(state: SearchState, target: int) -> bool:
    """Return whether `state.effort` allows an attempt to publish the secondary `target`."""
    entries, entry = state.entries, state.statuses[target].last_entry
    while entry >= 0:
        first, entry = entries[entries[entry].start], entries[entry].previous
        if first.is_valid and first.failure_count >= state.effort.max_failures:
            return False
    return bool(state.statuses[target].witness_count <= state.effort.max_invalidated)


@compile_inner_kernel
def _enqueue_variable(state: SearchState, variable: int) -> None:
    status, counts = state.statuses[variable], state.counts[0]
    if status.is_pending and state.variables[variable].is_null and not status.is_queued:
        status.is_queued, state.queue[counts.queued] = True, variable
        counts.queued += 1


@compile_inner_kernel
def _toggle_variable(state: SearchState, workspace: Workspace, variable: int) -> None:
    toggle_null(workspace, state.variables, state.limits, variable)
    state.toggled[state.counts[0].toggled] = variable
    state.counts[0].toggled += 1


@compile_inner_kernel
def _publish_variable(state: SearchState, workspace: Workspace, target: int) -> float:
    """Invalidate the witnesses of `target`, publish the secondaries that are left in none, and return their cost."""
    entries, counts = state.entries, state.counts[0]
    _toggle_variable(state, workspace, target)
    saving, entry = state.variables[target].cost, state.statuses[target].last_entry
    while entry >= 0:
        start = entries[entry].start
        if entries[start].is_valid:
            entries[start].is_valid, state.invalidated[counts.invalidated] = False, start
            counts.invalidated += 1
            for index in range(start, entries[start].end):
                variable = entries[index].variable
                status = state.statuses[variable]
                status.witness_count -= 1
                if status.witness_count == 0 and status.is_secondary and variable != target:
                    _toggle_variable(state, workspace, variable)
                    saving += state.variables[variable].cost
        entry = entries[entry].previous
    # The variables that are likeliest to fail go first.
    _enqueue_variable(state, state.statuses[target].cause)
    for includes_secondaries in range(2):
        for position in range(counts.invalidated):
            start = state.invalidated[position]
            for index in range(start, entries[start].end):
                if includes_secondaries or not state.statuses[entries[index].variable].is_secondary:
                    _enqueue_variable(state, entries[index].variable)
    return float(saving)


@compile_inner_kernel
def _roll_back(state: SearchState, workspace: Workspace, first_entry: int) -> None:
    entries, counts = state.entries, state.counts[0]
    while counts.entries > first_entry:
        counts.entries -= 1
        status = state.statuses[entries[counts.entries].variable]
        status.last_entry = entries[counts.entries].previous
        status.witness_count -= 1
    for position in range(counts.invalidated):
        start = state.invalidated[position]
        entries[start].is_valid = True
        entries[start].failure_count += 1
        for index in range(start, entries[start].end):
            state.statuses[entries[index].variable].witness_count += 1
    for position in range(counts.toggled):
        toggle_null(workspace, state.variables, state.limits, state.toggled[position])


@compile_inner_kernel
def _protect_variable(state: SearchState, workspace: Workspace, target: int, budget: float) -> float:
    """Meet all requirements on `target`. Return the cost of the new nulls, or infinity if it would reach `budget`."""
    cost = 0.0
    for measure in range(state.counts[0].measures - 1, -1, -1):
        needs = state.needs[measure, target]
        for kind in range(3 if needs.must_vary else 2):
            change = needs.increase if kind == 0 else -needs.decrease if kind == 1 else 1
            is_variation = kind == 2
            if is_variation and (needs.increase > 0 or needs.decrease > 0 or not state.statuses[target].must_vary):
                continue
            if change != 0:
                resists = kind == 0 and needs.resists_insiders
                cost += _meet_requirement(
                    state, workspace, measure, target, change, resists, is_variation, budget - cost
                )
                if cost >= budget:
                    return math.inf
    return cost


@compile_inner_kernel
def _meet_requirement(
    state: SearchState,
    workspace: Workspace,
    measure: int,
    target: int,
    change: int,
    resists: bool,
    is_variation: bool,
    budget: float,
) -> float:
    """Add witnesses that change `target` by `change`, or if `is_variation`, by that in either direction."""
    limit, total_cost = state.limits[measure, target], 0.0
    colludes = resists and state.collude[measure]
    is_informed = state.is_informed[1 if colludes else 0]
    while True:
        refuter_count = _find_refuters(state, measure, target, change, resists, is_variation)
        if refuter_count == _MET:
            return total_cost
        # The second attempt is an alternative that may be cheaper: a decrease, or a witness for one refuter only.
        # If it is not, the third repeats the first.
        has_alternative = refuter_count > 1 or (is_variation and limit.capacity > 0)
        allowance, cost = budget - total_cost, math.inf
        state.counts[0].walk_budget += state.effort.walk_allowance
        may_walk = state.walker.counts[0].moves < state.counts[0].walk_budget
        for attempt in range(3):
            is_alternative, first_cost = attempt == 1, cost
            informed = state.refuters[: min(refuter_count, 1) if is_alternative else refuter_count]
            for insider in informed:
                is_informed[insider] = 1
            if colludes:
                is_informed[limit.owner] = 0
            request = Request(target, -change if is_alternative and is_variation else change, measure, is_informed)
            cutoff = min(allowance, first_cost) if is_alternative else allowance
            cost = _find_witness(state, workspace, request, cutoff, may_walk)
            for insider in informed:
                is_informed[insider] = 0
            if colludes:
                is_informed[limit.owner] = 1
            if cost == 0 or not has_alternative or (is_alternative and cost <= first_cost):
                break
        if cost >= allowance or not _add_witness(state, workspace, target):
            return math.inf
        total_cost += cost


@compile_inner_kernel
def _find_witness(state: SearchState, workspace: Workspace, request: Request, cutoff: float, may_walk: bool) -> float:
    """Like `solve_request`. Try a cycle of nulls, which is short, a combination, a walk, then a cheaper cycle."""
    variables, limits = state.variables, state.limits[request.measure]
    if solve_request(workspace, variables, state.limits, request, FREE) == 0:
        return 0.0
    cost = combine_witnesses(workspace, state.entries, state.statuses, variables, limits, request, cutoff, state.effort)
    if cost == 0:
        return 0.0
    walk_cost, walk_cutoff = math.inf, min(cost, cutoff)
    if may_walk:
        walk_cost = run_walk(state.walker, workspace, variables, limits, request, walk_cutoff)
    if walk_cost == 0:
        state.counts[0].walk_budget += _WALK_REWARD
        return 0.0
    cost = min(cost, walk_cost)
    cycle_cost = solve_request(workspace, variables, state.limits, request, min(cost, cutoff))
    if cycle_cost < cost or cost == math.inf:
        return cycle_cost
    # The workspace holds one solution at a time, so the cheapest is computed again.
    if walk_cost == cost:
        return run_walk(state.walker, workspace, variables, limits, request, walk_cutoff)
    return combine_witnesses(workspace, state.entries, state.statuses, variables, limits, request, cutoff, state.effort)


@compile_inner_kernel
def _find_refuters(
    state: SearchState, measure: int, target: int, change: int, resists: bool, is_variation: bool
) -> int:
    """Return `_MET` if the pool meets the requirement, or else the number of `state.refuters`, 0 if no witness fits."""
    entries, limits, marks, counts = state.entries, state.limits[measure], state.is_informed[0], state.counts[0]
    refuter_count, entry = 0, state.statuses[target].last_entry
    while entry >= 0:
        start, unit_change, entry = entries[entry].start, entries[entry].change, entries[entry].previous
        if not entries[start].is_valid:
            continue
        multiplier = compute_multiplier(change, unit_change)
        if not _is_within_limits(entries, start, multiplier, limits):
            multiplier = -multiplier
            if not is_variation or not _is_within_limits(entries, start, multiplier, limits):
                continue
        previous_count = kept_count = refuter_count
        for index in range(start, entries[start].end if resists else start):
            limit = limits[entries[index].variable]
            refutes = limit.is_exact or multiplier * entries[index].change < -limit.known_capacity
            if refutes and limit.owner >= 0 and limit.owner != limits[target].owner and not marks[limit.owner]:
                marks[limit.owner], state.refuters[kept_count] = 1, limit.owner
                kept_count += 1
        # The refuters of this witness are marked, and follow those of the earlier witnesses.
        refuter_count = kept_count if previous_count == 0 else 0
        for index in range(previous_count):
            if marks[state.refuters[index]]:
                state.refuters[refuter_count] = state.refuters[index]
                refuter_count += 1
        for index in range(previous_count, kept_count):
            marks[state.refuters[index]] = 0
        if refuter_count > 0 and state.collude[measure]:
            refuter_count = 0
            continue
        if counts.is_certifying and (previous_count == 0 or refuter_count < previous_count):
            certificate = state.certificates[counts.certificates]
            certificate[0], certificate[1], certificate[2] = measure, start, multiplier
            counts.certificates += 1
        if refuter_count == 0:
            return _MET
    return refuter_count


@compile_inner_kernel
def _is_within_limits(entries: RecordArray, start: int, multiplier: int, limits: RecordArray) -> bool:
    for index in range(start, entries[start].end):
        change, limit = float(multiplier) * entries[index].change, limits[entries[index].variable]
        if limit.is_fixed or change < -limit.capacity or change > MAX_CHANGE:
            return False
    return True


@compile_inner_kernel
def _add_witness(state: SearchState, workspace: Workspace, target: int) -> bool:
    """Add the solver's solution to the pool and suppress its variables, or return False if the pool is full."""
    entries, counts, column_count = state.entries, state.counts[0], workspace.counts[0].changed
    start, divisor = counts.entries, 0
    if start + column_count > len(entries):
        counts.is_pool_full = True
        return False
    for index in range(column_count):
        variable = workspace.changed[index]
        change = workspace.columns[variable].change
        if change != 0:
            entry, status = entries[counts.entries], state.statuses[variable]
            entry.change, entry.variable, entry.previous, entry.start = change, variable, status.last_entry, start
            status.last_entry = counts.entries
            status.witness_count += 1
            counts.entries += 1
            divisor = math.gcd(divisor, change)
            if not state.variables[variable].is_null:
                status.cause = target
                _toggle_variable(state, workspace, variable)
                _enqueue_variable(state, variable)
    for index in range(start, counts.entries):
        entries[index].change //= divisor
    entries[start].end, entries[start].is_valid, entries[start].failure_count = counts.entries, True, 0
    return True
