"""Finds long cycles by a random walk with constraint weighting, like the local search solvers for satisfiability.

Each step picks a violated equation, and corrects it by the move that least increases the weighted violation of all.
That equation's weight then grows, so the walk reverts the moves that it cannot complete. Where the nulls are barely
sufficient, cycles have tens or hundreds of variables, which is beyond the beam search.
"""

import math
from typing import NamedTuple

import numpy as np

from geography.arrays import Floats, Ints, compile_inner_kernel
from pipeline.methods.suppress.beam_search import (
    FREE,
    RecordArray,
    Request,
    Workspace,
    add_change,
    clear_solution,
    create_record_type,
)
from pipeline.methods.suppress.combinations import get_bounds

_ROW = create_record_type(
    residual=np.int64,  # in multiples of the requested change
    walk=np.int64,  # the walk that initialised this record
    position=np.uint32,  # in `Walker.violated_rows`
    null_end=np.int64,  # the end of its moves of nulls, or -1 if they are not yet listed
    end=np.int64,  # the end of its moves of published variables, which follow
)
_MOVE = create_record_type(lower=np.float64, upper=np.float64, entry=np.uint32)  # bounds, and a signed variable
_COUNTS = create_record_type(walks=np.int64, moves=np.int64)

_MAX_STEPS = 10_000
_SCARCITY_WEIGHT = 4.0  # divided by the nulls that can correct a residual, it is added to an initial weight of 1
_WEIGHT_STEP, _MIN_WEIGHT = 0.6, 0.3
_SUPPRESSION_WEIGHT = 40.0  # only a row above this weight may get a new null
_MAX_WEIGHT = 70.0  # a row that reaches it is taken to be infeasible
_LENGTH_WEIGHT, _COST_WEIGHT, _NOISE_WEIGHT = 0.5, 10.0, 0.2  # in the score of a move
_MULTIPLIER, _INCREMENT = 6364136223846793005, 1442695040888963407  # of a linear congruential generator


class Walker(NamedTuple):
    """The working arrays of the walk.

    Attributes:
        rows: See `_ROW`.
        weights: The weight of a unit of residual, by signed row.
        moves: The variables that may change in each row, at the offsets of `Workspace.row_starts`.
        violated_rows: The rows with a residual.
        counts: The number of walks so far, and of the moves that they have evaluated.
    """

    rows: RecordArray
    weights: Floats
    moves: RecordArray
    violated_rows: Ints
    counts: RecordArray


def create_walker(workspace: Workspace) -> Walker:
    """Return the working arrays for the equations of `workspace`."""
    row_count = len(workspace.min_costs)
    return Walker(
        rows=np.zeros(row_count, _ROW),
        weights=np.zeros(2 * row_count),
        moves=np.zeros(len(workspace.row_entries), _MOVE),
        violated_rows=np.zeros(row_count, np.uint32),
        counts=np.zeros(1, _COUNTS),
    )


@compile_inner_kernel
def run_walk(
    walker: Walker, workspace: Workspace, variables: RecordArray, limits: RecordArray, request: Request, cutoff: float
) -> float:
    """Like `solve_request`, with changes that are multiples of `request.change`. `limits` are those of its measure.

    The result depends only on the pattern, its costs, `request` and `cutoff`, so a walk can be repeated.
    """
    rows, weights, moves, violated_rows, counts = walker
    columns, unit = workspace.columns, abs(request.change)
    clear_solution(workspace)
    counts[0].walks += 1
    _initialise_rows(walker, workspace, request.measure, request.target)
    variable, sign, violated_count, cost, random = request.target, request.change // unit, 0, 0.0, request.target
    for _ in range(_MAX_STEPS):
        if variable >= 0:
            column = columns[variable]
            if not variables[variable].is_null:
                cost += variables[variable].cost * (int(column.change != -sign * unit) - int(column.change != 0))
            add_change(workspace, variable, sign * unit)
            for position in range(column.start, column.end):
                entry = workspace.column_entries[position]
                row = rows[np.uint32(entry >> 1)]
                if row.residual == 0:
                    row.position, violated_rows[violated_count] = violated_count, entry >> 1
                    violated_count += 1
                row.residual += -sign if entry & 1 else sign
                if row.residual == 0:
                    violated_count -= 1
                    violated_rows[row.position] = violated_rows[violated_count]
                    rows[violated_rows[violated_count]].position = row.position
        if violated_count == 0:
            return cost if cost > FREE else 0.0
        random = random * _MULTIPLIER + _INCREMENT
        row_index = violated_rows[(random >> 32 & 0xFFFFFFFF) * violated_count >> 32]
        row, start = rows[row_index], workspace.row_starts[request.measure, row_index]
        if row.null_end < 0:
            _list_moves(walker, workspace, variables, limits, request, cutoff, row_index)
        signed_row = np.uint32(2 * row_index + (row.residual < 0))
        may_suppress = weights[signed_row] > _SUPPRESSION_WEIGHT
        end = row.end if may_suppress or cost > FREE else row.null_end
        counts[0].moves += end - start
        previous, variable, best_score = variable, -1, math.inf
        for index in range(np.uint64(start), np.uint64(end)):
            move = moves[index]
            other, other_sign = np.uint32(move.entry >> 1), 1 if (move.entry ^ signed_row) & 1 else -1
            column = columns[other]
            change = column.change + other_sign * unit
            if other == previous or not move.lower <= change <= move.upper:
                continue
            score = _LENGTH_WEIGHT if other_sign * column.change >= 0 else -_LENGTH_WEIGHT
            if np.int64(index) >= row.null_end:
                if column.change == 0 and (not may_suppress or cost + variables[other].cost >= cutoff):
                    continue
                score += _COST_WEIGHT * variables[other].cost * (int(change != 0) - int(column.change != 0))
            for position in range(np.uint64(column.start), np.uint64(column.end)):
                entry = np.uint32(workspace.column_entries[position] ^ (other_sign < 0))
                residual = rows[np.uint32(entry >> 1)].residual
                is_corrected = (-residual if entry & 1 else residual) < 0
                score += weights[np.uint32(entry ^ is_corrected)] * (1 - 2 * is_corrected)
            random = random * _MULTIPLIER + _INCREMENT
            score += _NOISE_WEIGHT / 2**24 * (random >> 40)
            if score < best_score:
                best_score, variable, sign = score, int(np.int64(other)), other_sign
        # Like a Lagrange multiplier, the weight moves from the opposite residual to this one.
        weights[signed_row] += _WEIGHT_STEP
        weights[np.uint32(signed_row ^ 1)] = max(weights[np.uint32(signed_row ^ 1)] - _WEIGHT_STEP, _MIN_WEIGHT)
        if weights[signed_row] > _MAX_WEIGHT:
            break
    return math.inf


@compile_inner_kernel
def _initialise_rows(walker: Walker, workspace: Workspace, measure: int, variable: int) -> None:
    """Reset the rows of `variable` that this walk has not yet reached."""
    for position in range(workspace.columns[variable].start, workspace.columns[variable].end):
        entry = workspace.column_entries[position]
        row = walker.rows[entry >> 1]
        if row.walk != walker.counts[0].walks:
            row.walk, row.residual, row.null_end = walker.counts[0].walks, 0, -1
            for signed_row in range(entry & ~1, (entry | 1) + 1):
                walker.weights[signed_row] = 1 + _SCARCITY_WEIGHT / (workspace.null_counts[measure, signed_row] + 0.1)


@compile_inner_kernel
def _list_moves(
    walker: Walker,
    workspace: Workspace,
    variables: RecordArray,
    limits: RecordArray,
    request: Request,
    cutoff: float,
    row_index: int,
) -> None:
    """List the variables of a row that may change: the nulls, then the published ones that cost less than `cutoff`."""
    row, row_starts = walker.rows[row_index], workspace.row_starts[request.measure]
    row.end = row_starts[row_index]
    for is_null in (True, False):
        row.null_end = row.end
        for index in range(row_starts[row_index], row_starts[row_index + 1]):
            entry = workspace.row_entries[index]
            variable = int(np.int64(entry >> 1))
            record = variables[variable]
            if record.is_null == is_null and (is_null or record.cost < cutoff) and variable != request.target:
                move = walker.moves[row.end]
                move.entry, (move.lower, move.upper) = entry, get_bounds(variables, limits, request, variable)
                row.end += move.lower < move.upper
                _initialise_rows(walker, workspace, request.measure, variable)
