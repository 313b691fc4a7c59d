"""Finds a cheap integer change of the tables in which one variable changes as required, by augmenting cycles.

A *cycle* changes variables by one unit each, so that all equations still hold. In a table of two dimensions it is a
cycle of the network, and in more dimensions a hypercube is the simplest. A beam search builds it a variable at a time:
each step corrects one violated equation, and may violate others. Its time depends on the length of the cycle and of
the equations that it meets, and not on the size of the tables.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from geography.arrays import Bools, Floats, Ints, compile_inner_kernel, compute_offsets, mix_bits

type RecordArray = NDArray[Any]


def create_record_type(**field_types: type) -> np.dtype[Any]:
    """Return an aligned record type. Kernels compile and run faster on a few record arrays than on many plain ones."""
    return np.dtype(list(field_types.items()), align=True)


VARIABLE = create_record_type(
    cost=np.float64,  # of suppressing its cells, relative to a typical one, and at least `MIN_COST`
    is_null=np.bool_,  # or unpublished
    is_locked=np.bool_,  # it must not change
)
LIMITS = create_record_type(
    capacity=np.int64,  # the largest decrease that a reader cannot rule out
    known_capacity=np.int64,  # the same for `owner`
    owner=np.int32,  # an insider, or -1
    is_exact=np.bool_,  # whether `owner` knows the value
    is_fixed=np.bool_,  # whether no witness of this measure may change it
)
_COLUMN = create_record_type(
    change=np.int64,  # in the solution so far
    hash=np.int64,  # of its entries; that of a residual is the signed sum over the steps
    start=np.uint32,
    end=np.uint32,
    is_listed=np.bool_,  # in `Workspace.changed`
)
_NODE = create_record_type(
    cost=np.float64,
    amount=np.int64,  # the largest multiple of the steps so far that stays within the limits
    hash=np.int64,
    variable_mask=np.int64,  # a Bloom filter of the variables of the steps
    parent=np.int32,
    step=np.int32,  # a signed index of a variable
    violation=np.int32,  # the sum of the absolute residuals
    rank=np.int32,  # in the beam of its depth
)
_BEAM_ENTRY = create_record_type(score=np.float64, node=np.int64)
_VISIT = create_record_type(hash=np.int64, score=np.float64)
_COUNTS = create_record_type(changed=np.int64, cycle=np.int64, searches=np.int64)

MIN_COST = 1e-3
FREE = MIN_COST / 2  # a cutoff that admits only nulls
_STEP_COST = 2e-3  # so that cycles of nulls that carry more are preferred
_NARROW_WIDTH, _MIN_WIDTH, _DEFAULT_WIDTH, _MAX_WIDTH = 4, 12, 16, 256
_WIDTH_PER_COST = 4
_WEIGHT, _MIN_WEIGHT, _MAX_WEIGHT, _WEIGHT_PER_COST = 0.7, 0.1, 1e10, 0.3  # of a unit of violation, in a score
_IMPROVEMENT = 0.85  # the factor by which another search must lower the cost
_MAX_SPLIT = 4  # a cycle carries at least the remaining change divided by this, unless none can
_MAX_ESCALATION = 32
_EXTRA_DEPTH = 4  # steps for which a search continues after its last improvement
_VISIT_COUNT = 1 << 13


class Workspace(NamedTuple):
    """The equations by column and by row, and the working arrays of the search.

    A *signed index* is twice an index, plus 1 for a negative sign. Matrix entries and residuals are stored that way.

    Attributes:
        columns: See `_COLUMN`. `start` and `end` delimit its `column_entries`.
        column_entries: The signed rows of each variable, in ascending order. Rows are in the order of their lengths.
        row_starts: The offsets of `row_entries`, with shape [measure + 1, row + 1]. A measure's rows omit its fixed
            variables, and the last rows omit none.
        row_entries: The signed variables of each row.
        null_counts: The number of nulls that can correct a residual, with shape [measure, signed row].
        min_costs: For each row, a lower bound on the cost of a new null. See `set_min_costs`.
        residuals: Those of the node that is being expanded, by signed row.
        nodes: The search tree, with `_MAX_WIDTH` nodes for each depth.
        beams: The best nodes of the current and the next depth, in ascending order of score.
        violated_rows: The signed rows of their residuals, with shape [2, rank, position]. See `_merge_residuals`.
        visits: A hash table of the best score for a residual.
        cycle: The steps of the best cycle so far.
        changed: The variables of the solution.
        counts: The lengths in use of `changed` and `cycle`, and the number of searches.
    """

    columns: RecordArray
    column_entries: Ints
    row_starts: Ints
    row_entries: Ints
    null_counts: Ints
    min_costs: Floats
    residuals: Ints
    nodes: RecordArray
    beams: RecordArray
    violated_rows: Ints
    visits: RecordArray
    cycle: Ints
    changed: Ints
    counts: RecordArray


class Request(NamedTuple):
    """Change the variable `target` by `change` in `measure`.

    The insiders for whom `is_informed` is set must not be able to refute the result.
    """

    target: int
    change: int
    measure: int
    is_informed: Ints


class _BeamParameters(NamedTuple):
    """The parameters of one beam search.

    Attributes:
        cutoff: The cost that a cycle must stay below.
        weight: A node's score is its cost plus this for each unit of violation.
        width: The number of nodes that are kept at each depth.
        min_amount: A cycle may carry only part of the remaining change, down to this. Its cost is scaled to the whole.
        is_monotone: Whether all variables must change in the direction of the target. Such a cycle changes every
            total above a base cell, so it is costly, but easy to find.
    """

    cutoff: float
    weight: float
    width: int
    min_amount: int
    is_monotone: bool


def create_workspace(
    matrix: sparse.csc_array, variables: RecordArray, limits: RecordArray, max_depth: int
) -> Workspace:
    """Return the workspace for `matrix @ x = 0`, whose entries are 1 or -1, and cycles of up to `max_depth` steps.

    `limits` has shape [measure, variable].
    """
    by_row = matrix.tocsr()
    by_row = by_row[np.argsort(np.diff(by_row.indptr), kind="stable")]
    by_column, columns = by_row.tocsc(), np.zeros(len(variables), _COLUMN)
    columns["start"], columns["end"] = by_column.indptr[:-1], by_column.indptr[1:]
    columns["hash"] = by_column.T.astype(np.int64) @ mix_bits(np.arange(matrix.shape[0])).view(np.int64)
    can_increase = (variables["is_null"] & ~limits["is_fixed"]).T.astype(np.int32)
    can_decrease, positive, negative = can_increase * (limits["capacity"].T > 0), by_row > 0, by_row < 0
    null_counts = [positive @ can_decrease + negative @ can_increase, positive @ can_increase + negative @ can_decrease]
    row_starts, row_entries = _list_row_entries(by_row, limits["is_fixed"])
    list_size = max_depth + int(np.diff(by_column.indptr).max(initial=0)) + 1
    return Workspace(
        columns=columns,
        column_entries=(2 * by_column.indices + (by_column.data < 0)).astype(np.uint32),
        row_starts=row_starts,
        row_entries=row_entries,
        null_counts=np.transpose(null_counts).reshape(len(limits), -1).astype(np.int32, order="C"),
        min_costs=np.zeros(matrix.shape[0]),
        residuals=np.zeros(2 * matrix.shape[0], np.int16),
        nodes=np.zeros(max_depth * _MAX_WIDTH, _NODE),
        beams=np.zeros((2, _MAX_WIDTH), _BEAM_ENTRY),
        violated_rows=np.zeros((2, _MAX_WIDTH, list_size), np.uint32),
        visits=np.zeros(_VISIT_COUNT, _VISIT),
        cycle=np.zeros(max_depth, np.int32),
        changed=np.zeros(len(variables), np.int64),
        counts=np.zeros(1, _COUNTS),
    )


def _list_row_entries(matrix: sparse.csr_array, is_fixed: Bools) -> tuple[Ints, Ints]:
    """Return `row_starts` and `row_entries` of `Workspace`. `is_fixed` has shape [measure, variable]."""
    blocks = [(2 * matrix.indices + (matrix.data < 0)).astype(np.uint32)]
    starts = np.tile(matrix.indptr.astype(np.uint32), (len(is_fixed) + 1, 1))
    for measure in np.flatnonzero(is_fixed.any(axis=1)):
        is_kept = ~is_fixed[measure, matrix.indices]
        starts[measure] = sum(map(len, blocks)) + compute_offsets(is_kept)[matrix.indptr]
        blocks.append(blocks[0][is_kept])
    return starts, np.concatenate(blocks)


def set_min_costs(workspace: Workspace, costs: Floats) -> None:
    """Compute `workspace.min_costs` from the `costs` of the variables, infinite for one that cannot become null."""
    starts = workspace.row_starts[-1]
    workspace.min_costs[:] = np.minimum.reduceat(costs[workspace.row_entries[: starts[-1]] >> 1], starts[:-1])


@compile_inner_kernel
def toggle_null(workspace: Workspace, variables: RecordArray, limits: RecordArray, variable: int) -> None:
    """Suppress `variable`, or publish it if it is null."""
    record, column = variables[variable], workspace.columns[variable]
    record.is_null = not record.is_null
    step = 1 if record.is_null else -1
    for measure in range(len(limits)):
        for position in range(column.start, column.end):
            entry = workspace.column_entries[position]
            workspace.null_counts[measure, entry ^ 1] += step * (not limits[measure, variable].is_fixed)
            workspace.null_counts[measure, entry] += step * (limits[measure, variable].capacity > 0)


@compile_inner_kernel
def solve_request(
    workspace: Workspace, variables: RecordArray, limits: RecordArray, request: Request, cutoff: float
) -> float:
    """Return the cost of the new nulls of a solution, or infinity if none below `cutoff` is found.

    The solution is the `change` of the columns that `workspace.changed` lists.
    """
    columns, counts = workspace.columns, workspace.counts[0]
    clear_solution(workspace)
    cost = 0.0
    while columns[request.target].change != request.change:
        amount = _choose_cycle(workspace, variables, limits, request, cutoff - cost)
        if amount == 0:
            return math.inf
        for index in range(counts.cycle):
            step = workspace.cycle[index]
            if not columns[step >> 1].is_listed and not variables[step >> 1].is_null:
                cost += variables[step >> 1].cost
            add_change(workspace, step >> 1, -amount if step & 1 else amount)
    return cost


@compile_inner_kernel
def clear_solution(workspace: Workspace) -> None:
    """Set the change of every variable to 0."""
    for index in range(workspace.counts[0].changed):
        column = workspace.columns[workspace.changed[index]]
        column.change, column.is_listed = 0, False
    workspace.counts[0].changed = 0


@compile_inner_kernel
def add_change(workspace: Workspace, variable: int, change: int) -> None:
    """Add `change` to `variable` in the solution."""
    column, counts = workspace.columns[variable], workspace.counts[0]
    column.change += change
    if not column.is_listed:
        column.is_listed, workspace.changed[counts.changed] = True, variable
        counts.changed += 1


@compile_inner_kernel
def _choose_cycle(
    workspace: Workspace, variables: RecordArray, limits: RecordArray, request: Request, cutoff: float
) -> int:
    """Put a cycle in `workspace.cycle` and return its amount, or return 0 if none below `cutoff` is found.

    The first searches admit only nulls. Each later one must improve on the best cycle so far.
    """
    remainder = abs(request.change - workspace.columns[request.target].change)
    best_amount, min_amount, escalation, attempt = 0, max(remainder // _MAX_SPLIT, 1), 1, 0
    is_free = cutoff <= FREE
    free_attempt_count = 2 if is_free else 1
    while escalation <= _MAX_ESCALATION:
        if attempt < free_attempt_count:
            limit, weight, width = FREE, 1.0, _NARROW_WIDTH if attempt == 0 else _DEFAULT_WIDTH
        elif is_free:
            break
        elif cutoff < math.inf:  # the more there is to save, the wider the beam
            limit, weight = cutoff, max(_MIN_WEIGHT, _WEIGHT_PER_COST * cutoff)
            width = int(min(max(_WIDTH_PER_COST * cutoff, _MIN_WIDTH), _MAX_WIDTH))
        else:
            limit, weight, width = cutoff, _WEIGHT * escalation**2, min(2 * _DEFAULT_WIDTH * escalation, _MAX_WIDTH)
            if 2 * escalation >= _MAX_ESCALATION:  # the last two attempts close a cycle at any cost
                weight = _MAX_WEIGHT
        is_monotone = limit == math.inf and escalation == _MAX_ESCALATION
        parameters = _BeamParameters(limit, weight, width, min_amount, is_monotone)
        cost, amount = _search_cycle(workspace, variables, limits, request, parameters)
        if amount > 0:
            best_amount, cutoff = amount, cost * _IMPROVEMENT
            if cost == 0:
                break
        elif limit == math.inf:
            escalation, min_amount = 2 * escalation, max(min_amount // 16, 1)
        elif attempt >= free_attempt_count:
            break
        attempt += 1
    return best_amount


@compile_inner_kernel
def _search_cycle(
    workspace: Workspace, variables: RecordArray, limits: RecordArray, request: Request, parameters: _BeamParameters
) -> tuple[float, int]:
    """Run one beam search. Return the scaled cost and the amount of its best cycle, or an amount of 0."""
    cutoff, weight, width, min_amount, is_monotone = parameters
    nodes, columns, residuals, counts = workspace.nodes, workspace.columns, workspace.residuals, workspace.counts[0]
    bounds, null_counts = limits[request.measure], workspace.null_counts[request.measure]
    row_starts = workspace.row_starts[request.measure]
    remainder, best_amount = abs(request.change - columns[request.target].change), 0
    counts.searches += 1
    root, target_column = nodes[0], columns[request.target]
    root.step, root.amount = 2 * request.target + (request.change < 0), remainder
    root.hash, root.violation = counts.searches * 0x2545F4914F6CDD1D, target_column.end - target_column.start
    if root.violation == 0:
        workspace.cycle[0], counts.cycle = root.step, 1
        return 0.0, remainder
    workspace.beams[0, 0].node, beam_size, end_depth = 0, 1, len(workspace.cycle)
    for depth in range(1, len(workspace.cycle)):
        beam, next_beam, next_size = workspace.beams[1 - depth % 2], workspace.beams[depth % 2], 0
        threshold = math.inf
        for rank in range(beam_size):
            node = nodes[beam[rank].node]
            visit = workspace.visits[node.hash & (_VISIT_COUNT - 1)]
            is_superseded = visit.hash == node.hash and visit.score < beam[rank].score
            if is_superseded or node.cost * remainder >= cutoff * node.amount:
                continue
            node.rank, violated = rank, workspace.violated_rows[depth % 2, rank]
            inherited = workspace.violated_rows[1 - depth % 2, nodes[node.parent].rank]
            violated_count = node.violation
            inherited = inherited[: nodes[node.parent].violation if depth > 1 else 0]
            _merge_residuals(workspace.column_entries, columns[node.step >> 1], node.step & 1, inherited, violated)
            # Correct the row with the fewest nulls, or without a cutoff the shortest, which closes more reliably.
            row = violated[0]
            for index in range(violated_count):
                residuals[violated[index]] += 1
                if cutoff < math.inf and null_counts[violated[index]] < null_counts[row]:
                    row = violated[index]
            for index in range(row_starts[row >> 1], row_starts[(row >> 1) + 1]):
                entry = workspace.row_entries[index]
                variable, is_decrease = np.uint32(entry >> 1), (entry & 1) == (row & 1)
                record, column, step = variables[variable], columns[variable], 2 * np.int64(variable) + is_decrease
                step_cost = 0.0 if record.is_null or column.is_listed else record.cost
                if step_cost >= cutoff or record.is_locked or variable == request.target:
                    continue
                if is_monotone and is_decrease != (request.change < 0):
                    continue
                limit, amount, step_count = bounds[variable], node.amount, 1
                if node.variable_mask >> (variable & 63) & 1:
                    step_count = _count_steps(nodes, beam[rank].node, step)
                    step_cost *= step_count == 1
                is_known = limit.owner >= 0 and request.is_informed[limit.owner] != 0
                if step_count == 0 or (is_known and limit.is_exact):
                    continue
                if is_decrease:
                    capacity = (limit.known_capacity if is_known else limit.capacity) + column.change
                    amount = min(amount, capacity if step_count == 1 else capacity // step_count)
                if amount < min_amount:
                    continue
                scale, cost = remainder / amount, node.cost + step_cost
                if cost * scale >= cutoff:
                    continue
                violation, next_cost = violated_count, 0.0
                own_count = record.is_null and (is_decrease or limit.capacity > 0)
                for position in range(column.start, column.end):
                    other = np.uint32(workspace.column_entries[position] ^ is_decrease)
                    is_corrected = residuals[np.uint32(other ^ 1)] > 0
                    violation += 1 - 2 * is_corrected
                    if null_counts[other] == own_count and not is_corrected:  # that row will need another null
                        next_cost = max(next_cost, workspace.min_costs[other >> 1])
                if violation == 0:
                    cutoff, best_amount, end_depth = cost * scale, amount, depth + _EXTRA_DEPTH
                    counts.cycle = _store_cycle(nodes, beam[rank].node, step, workspace.cycle)
                    continue
                score = (cost + _STEP_COST * depth) * scale + weight * violation
                if score >= threshold or violation > len(workspace.cycle) - depth:
                    continue
                if counts.changed == 0 and (cost + next_cost) * scale >= cutoff:
                    continue
                child_hash = node.hash - column.hash if is_decrease else node.hash + column.hash
                visit = workspace.visits[child_hash & (_VISIT_COUNT - 1)]
                if visit.hash == child_hash and visit.score <= score:
                    continue
                visit.hash, visit.score = child_hash, score
                if next_size < width:
                    next_beam[next_size].node = depth * _MAX_WIDTH + next_size
                    next_size += 1
                child = nodes[_replace_last_entry(next_beam, next_size, score)]
                child.cost, child.amount, child.hash = cost, amount, child_hash
                child.parent, child.step, child.violation = beam[rank].node, step, violation
                child.variable_mask = node.variable_mask | (1 << (variable & 63))
                if next_size == width:
                    threshold = next_beam[width - 1].score
            for index in range(violated_count):
                residuals[violated[index]] = 0
        beam_size = next_size
        if beam_size == 0 or depth >= end_depth:
            break
    return cutoff, best_amount


@compile_inner_kernel
def _merge_residuals(entries: Ints, column: Any, sign_bit: int, inherited: Ints, violated: Ints) -> None:
    """Set `violated` to the `inherited` residuals plus a step of `column`.

    Both lists have one signed row for each unit of a residual, in ascending order.
    """
    position, length = 0, 0
    for index in range(column.start, column.end):
        entry = entries[index] ^ sign_bit
        while position < len(inherited) and inherited[position] >> 1 < entry >> 1:
            violated[length] = inherited[position]
            position, length = position + 1, length + 1
        if position < len(inherited) and inherited[position] == entry ^ 1:
            position += 1
        else:
            violated[length] = entry
            length += 1
    for index in range(position, len(inherited)):
        violated[length + index - position] = inherited[index]


@compile_inner_kernel
def _count_steps(nodes: RecordArray, node: int, step: int) -> int:
    """Return how often the path to `node` would contain `step` after adding it, or 0 if it has the opposite step."""
    step_count = 1
    while node > 0:
        if nodes[node].step == step ^ 1:
            return 0
        step_count += nodes[node].step == step
        node = nodes[node].parent
    return step_count


@compile_inner_kernel
def _store_cycle(nodes: RecordArray, node: int, step: int, cycle: Ints) -> int:
    """Write `step` and the path to `node` into `cycle`, and return their number."""
    cycle[0], cycle[1], length = step, nodes[0].step, 2
    while node > 0:
        cycle[length] = nodes[node].step
        node, length = nodes[node].parent, length + 1
    return length


@compile_inner_kernel
def _replace_last_entry(beam: RecordArray, size: int, score: float) -> int:
    """Give the last of `size` entries the new `score`, restore the order, and return that entry's node."""
    position, node = size - 1, beam[size - 1].node
    while position > 0 and beam[position - 1].score > score:
        beam[position].score, beam[position].node = beam[position - 1].score, beam[position - 1].node
        position -= 1
    beam[position].score, beam[position].node = score, node
    return int(node)
