"""Builds a witness as an integer combination of those in the pool.

Every such combination satisfies the equations. Each step adds the witness that best corrects one variable that is
outside its limits, as in Gaussian elimination. That finds cycles that are too long for the beam search.
"""

import math
from typing import NamedTuple

from geography.arrays import compile_inner_kernel
from pipeline.methods.suppress.beam_search import RecordArray, Request, Workspace, add_change, clear_solution

MAX_CHANGE = 2.0**50  # of one variable, so that no product or sum overflows
_TARGET_WEIGHT, _LENGTH_WEIGHT = 3.0, 0.03  # in a score, where another variable outside its limits has weight 1


class Effort(NamedTuple):
    """Limits on the work of the local search.

    Attributes:
        seed_count: The witnesses of the target from which a combination is started.
        step_count: The witnesses in one combination.
        candidate_count: The witnesses that one step compares.
        max_violations: The variables that may be outside their limits after a step.
        max_length: The variables that a combination may change.
        max_invalidated: A secondary that is in more witnesses is not replaced: that is slow, and rarely succeeds.
        max_failures: Nor is one in a witness that this many replacements of the pass have failed to do without.
        walk_allowance: The moves that each search for a witness adds to the budget of the random walk.
    """

    seed_count: int
    step_count: int
    candidate_count: int
    max_violations: int
    max_length: int
    max_invalidated: int
    max_failures: int
    walk_allowance: int


@compile_inner_kernel
def combine_witnesses(
    workspace: Workspace,
    entries: RecordArray,
    statuses: RecordArray,
    variables: RecordArray,
    limits: RecordArray,
    request: Request,
    cutoff: float,
    effort: Effort,
) -> float:
    """Like `solve_request`. `limits` are those of the request's measure, and `entries` and `statuses` the pool."""
    columns, counts, seed = workspace.columns, workspace.counts[0], statuses[request.target].last_entry
    for _ in range(effort.seed_count):
        if seed < 0:
            break
        clear_solution(workspace)
        variable, first_entry, candidate_count = request.target, seed, 1
        seed_start, seed = entries[seed].start, entries[seed].previous
        for step in range(effort.step_count):
            lower, upper = get_bounds(variables, limits, request, variable)
            change = columns[variable].change
            correction = int(min(max(change, lower), upper)) - change
            best_score, best_start, best_multiplier, entry = math.inf, -1, 0, first_entry
            for _ in range(candidate_count):
                if entry < 0:
                    break
                start, unit_change, entry = entries[entry].start, entries[entry].change, entries[entry].previous
                if step > 0 and start == seed_start:
                    continue
                multiplier, score = compute_multiplier(correction, unit_change), 0.0
                for index in range(start, entries[start].end):
                    other = entries[index].variable
                    before = float(columns[other].change)
                    after = before + float(multiplier) * entries[index].change
                    lower, upper = get_bounds(variables, limits, request, other)
                    weight = _TARGET_WEIGHT if other == request.target else 1.0
                    score += weight * (int(not lower <= after <= upper) - int(not lower <= before <= upper))
                    if not variables[other].is_null:
                        score += (int(after != 0) - int(before != 0)) * variables[other].cost / cutoff
                    score += _LENGTH_WEIGHT * (int(after != 0) - int(before != 0))
                    if abs(after) > MAX_CHANGE:
                        score = math.inf
                if score < best_score:
                    best_score, best_start, best_multiplier = score, start, multiplier
            if best_start < 0:
                break
            for index in range(best_start, entries[best_start].end):
                add_change(workspace, entries[index].variable, best_multiplier * entries[index].change)
            cost, violation_count, length = 0.0, 0, 0
            for index in range(counts.changed):
                other = workspace.changed[index]
                lower, upper = get_bounds(variables, limits, request, other)
                if not lower <= columns[other].change <= upper:
                    variable, violation_count = other, violation_count + 1
                if columns[other].change != 0:
                    length += 1
                    cost += 0.0 if variables[other].is_null else variables[other].cost
            if violation_count > effort.max_violations or length > effort.max_length:
                break
            if violation_count == 0:
                if cost < cutoff:
                    return cost
                break
            first_entry, candidate_count = statuses[variable].last_entry, effort.candidate_count
    return math.inf


@compile_inner_kernel
def compute_multiplier(change: int, unit_change: int) -> int:
    """Return the multiple of `unit_change` that is nearest to 0 and reaches `change`."""
    multiplier = (abs(change) + abs(unit_change) - 1) // abs(unit_change)
    return multiplier if (change > 0) == (unit_change > 0) else -multiplier


@compile_inner_kernel
def get_bounds(variables: RecordArray, limits: RecordArray, request: Request, variable: int) -> tuple[float, float]:
    """Return the bounds on the change of `variable` in a solution of `request`."""
    limit = limits[variable]
    if variable == request.target:
        change = float(request.change)
        return (change, MAX_CHANGE) if change > 0 else (-float(limit.capacity), change)
    is_known = limit.owner >= 0 and request.is_informed[limit.owner] != 0
    if limit.is_fixed or variables[variable].is_locked or (is_known and limit.is_exact):
        return 0.0, 0.0
    return -float(limit.known_capacity if is_known else limit.capacity), MAX_CHANGE
