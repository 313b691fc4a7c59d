"""Controlled rounding of a sibling group to integers, as a minimum-cost flow.

Persons flow from the parent's cells into each sibling's cells, then through successively coarser sums to a sink.
Every arc is one count of one sibling, and costs that count's distance from the fit. A network has integer optima,
so the result sums to the parent and satisfies every limit on one of the nested sums.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from ortools.graph.python.min_cost_flow import SimpleMinCostFlow

from geography.arrays import Floats, Ints, compile_kernel, refine_partition, renumber_labels
from invariants.implied import Limits
from invariants.rules import UNBOUNDED
from invariants.system import RowSystem

_INTEGER_TOLERANCE = 1e-6  # a fitted sum this close to an integer counts as that integer
_MIN_FIT = 0.12  # in persons; the first attempt does not round up a cell with a smaller fit
_OPTIMAL = SimpleMinCostFlow.OPTIMAL
_COST_STEPS = 128  # costs resolve this many fractions of a person; the hash breaks closer ties


@dataclass(frozen=True, eq=False)
class PartitionChain:
    """Nested partitions of the cells, from the total to single cells: the sums that rounding keeps near the fit."""

    node: Ints  # [depth, cell]; sorting cells by the last depth makes the cells of every node adjacent
    row: Ints  # [depth, cell]: the limited row that the cell's node is, or -1
    has_all_rows: bool

    @classmethod
    def from_system(cls, system: RowSystem, labellings: Sequence[Ints]) -> PartitionChain:
        """Build the chain that splits first by the rows of `system`, then by each of `labellings` in turn."""
        cell_count = len(system.atom_of_cell)
        node = renumber_labels(system.atom_of_cell < 0)
        nodes, rows = [], []
        for depth, labels in enumerate([*system.layers, *labellings, np.arange(cell_count)]):
            node = refine_partition(node, labels)
            row = np.full(cell_count, -1, np.int64)
            if depth < len(system.layers):
                is_row = (labels >= 0) & (np.bincount(node)[node] == np.bincount(labels + 1)[labels + 1])
                row[is_row] = labels[is_row]
            nodes.append(node)
            rows.append(row)
        return cls(np.array(nodes), np.array(rows), int((np.unique(rows) >= 0).sum()) == system.row_count)


class _SumTree(NamedTuple):
    """A chain restricted to the cells of one sibling group. The arrays are by node, in topological order."""

    parent_nodes: Ints  # -1 for a root
    rows: Ints  # the limited row that the node is, or -1
    weights: Ints
    positions: Ints  # of a leaf node's cell, or -1


class _RoundingProblem(NamedTuple):
    """The arguments of `round_sibling_group`, as arrays for compiled code."""

    fit: Floats
    cells: Ints
    parent: Ints  # empty for the root
    lower: Ints
    upper: Ints
    first_area: int


def round_sibling_group(
    fit: Floats,
    cells: Ints,
    parent: Ints | None,
    limits: Limits,
    chain: PartitionChain,
    total_weight: int,
    first_area: int,
) -> Ints:
    """Return integer counts [sibling, position] near `fit` that sum to `parent`.

    Every nested sum is rounded to its floor or ceiling if the limits allow that, and further only if they do not.

    Args:
        fit: The real-valued counts, [sibling, position].
        cells: The cell index of each position.
        parent: The parent's count at each position; None for the root.
        limits: The limits of the siblings.
        chain: The nested sums to keep near the fit.
        total_weight: The cost of an error in a sibling's total, relative to one in any other sum.
        first_area: The index of the first sibling in its level, which seeds the tie-breaking hash.
    """
    tree = _build_sum_tree(chain.node, chain.row, cells, chain.node[-1].take(cells).argsort(), total_weight)
    supply = np.zeros(0, np.int64) if parent is None else parent
    lower, upper = limits.lower.astype(np.int64), limits.upper.astype(np.int64)
    problem = _RoundingProblem(fit, cells, supply, lower, upper, first_area)
    # Most fitted counts can be small fractions, which are rarely rounded up, so the first attempt prunes their arcs.
    for min_fit, is_relaxed in ((_MIN_FIT, False), (0.0, False), (0.0, True)):
        counts, supplies, arcs = _build_network(problem, tree, min_fit, is_relaxed)
        if not arcs.size:
            if not supplies.any():
                return counts
            continue
        solver = SimpleMinCostFlow()
        arc_indices = solver.add_arcs_with_capacity_and_unit_cost(arcs[0], arcs[1], arcs[2], arcs[3])
        solver.set_nodes_supplies(np.arange(len(supplies), dtype=np.int32), supplies)
        if solver.solve() == _OPTIMAL:
            _add_flows(counts.reshape(-1), arcs[4], arcs[5], solver.flows(arc_indices))
            return counts
    raise ArithmeticError("no counts satisfy the invariants: they contradict each other")


@compile_kernel
def _build_sum_tree(node: Ints, row: Ints, cells: Ints, order: Ints, total_weight: int) -> _SumTree:
    """Restrict the chain with the arrays `node` and `row` to `cells`, which `order` sorts by node.

    Nested sums that cover the same subset of `cells` are merged, with their weights added, unless both are limited.
    """
    depth_count, size = len(node), len(cells)
    parent_nodes, rows, weights, positions = np.full((4, depth_count * size), -1, np.int64)
    cell_counts = np.zeros(depth_count * size, np.int64)
    current = np.full(size, -1, np.int64)
    count = 0
    for depth in range(depth_count):
        first = 0
        while first < size:
            last = first + 1
            while last < size and node[depth, cells[order[last]]] == node[depth, cells[order[first]]]:
                last += 1
            index, node_row = current[first], row[depth, cells[order[first]]]
            if index < 0 or cell_counts[index] > last - first or (node_row >= 0 and rows[index] >= 0):
                parent_nodes[count], weights[count], cell_counts[count] = index, 0, last - first
                index = count
                count += 1
                current[first:last] = index
            rows[index] = max(rows[index], node_row)
            weights[index] += total_weight if depth == 0 else 1
            if depth == depth_count - 1:
                positions[index] = order[first]
            first = last
    return _SumTree(parent_nodes[:count], rows[:count], weights[:count], positions[:count])


@compile_kernel
def _hash_cell(area: int, cell: int) -> int:
    mixed = np.uint64(area) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(cell + 1) * np.uint64(0xD1B54A32D192ED03)
    for _ in range(2):
        mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    return np.int64(mixed >> np.uint64(33))  # type: ignore[return-value]


@compile_kernel
def _build_network(
    problem: _RoundingProblem, tree: _SumTree, min_fit: float, is_relaxed: bool
) -> tuple[Ints, Ints, Ints]:
    """Return the counts rounded down, the supply of each vertex, and the arcs that can change a count.

    A cell gets no arc to its ceiling if its fit is below both `min_fit` and a third of its largest among the siblings.
    If `is_relaxed`, a sum may also move beyond its floor or ceiling. The rows of the arcs are tail, head, capacity,
    cost, index of the count, and sign.

    Vertex 0 is the sink; it is also the source if there is no parent. Only vertices with an arc or a supply get an
    index, since most counts are zero and remain so. A hash of the public area and cell breaks ties.
    """
    fit, cells, parent, lower, upper, first_area = problem
    parent_nodes, rows, weights, positions = tree
    sibling_count, size = fit.shape
    node_count = len(parent_nodes)
    counts = np.zeros((sibling_count, size), np.int64)
    arcs = np.empty((6, sibling_count * node_count * (3 if is_relaxed else 1)), np.int64)
    supplies = np.zeros(1 + size + sibling_count * node_count, np.int64)
    tie_range = max(16, 4 * sibling_count)
    scale = tie_range * _COST_STEPS
    value, balance, vertex = np.empty(node_count), np.empty(node_count, np.int64), np.empty(node_count, np.int64)
    only_arc = np.empty(node_count, np.int64)  # the arc into a node, if it has exactly one; otherwise -1
    arc_count, vertex_count, thresholds = 0, 1 + len(parent), np.zeros(size)
    for sibling in range(sibling_count):
        for i in range(size):
            thresholds[i] = max(thresholds[i], min(fit[sibling, i] / 3, min_fit))
    for i in range(len(parent)):
        supplies[1 + i] = parent[i]
        supplies[0] -= parent[i]
    for sibling in range(sibling_count):
        value[:], balance[:], vertex[:] = 0.0, 0, -1
        for node in range(node_count - 1, -1, -1):
            parent_node, column = parent_nodes[node], positions[node]
            if column >= 0:
                value[node] = fit[sibling, column]
            if parent_node >= 0:
                value[parent_node] += value[node]
            low, high = 0, UNBOUNDED
            if rows[node] >= 0:
                low, high = lower[sibling, rows[node]], upper[sibling, rows[node]]
            base = min(max(int(value[node] + _INTEGER_TOLERANCE), low), high)
            fraction = value[node] - base
            is_pruned = value[node] < thresholds[column] if column >= 0 else vertex[node] < 0 and not is_relaxed
            steps = 1 if fraction > _INTEGER_TOLERANCE and base < high and not is_pruned else 0

            if column >= 0:
                counts[sibling, column] = base
                tail = 1 + column if len(parent) else 0
                supplies[tail] -= base
            else:
                balance[node] -= base
                if vertex[node] < 0 and (steps or is_relaxed or balance[node]):
                    vertex[node], vertex_count = vertex_count, vertex_count + 1
                tail = vertex[node]
                if tail >= 0:
                    supplies[tail] += balance[node]
            if parent_node >= 0:
                balance[parent_node] += base
            else:
                supplies[0] += base
            if not (steps or is_relaxed):
                continue

            # Two arcs in series become one, since the solver's time follows the size of the network.
            is_series = column < 0 and not is_relaxed and not balance[node] and only_arc[node] >= 0
            if is_series and tail == vertex_count - 1:
                vertex_count -= 1
            if parent_node >= 0:
                only_arc[parent_node] = -1 if vertex[parent_node] >= 0 else only_arc[node] if is_series else arc_count
                if vertex[parent_node] < 0:
                    vertex[parent_node], vertex_count = vertex_count, vertex_count + 1
            head = vertex[parent_node] if parent_node >= 0 else 0
            tie = _hash_cell(first_area + sibling, cells[column] if column >= 0 else -1 - rows[node]) % tie_range
            fraction = min(max(fraction, 0.0), 1.0)
            if is_series:
                arcs[1, only_arc[node]] = head
                arcs[3, only_arc[node]] += int((1 - 2 * fraction) * weights[node] * scale) + tie
                continue
            # Up to the ceiling, above it, and below the floor. Each costs the increase in squared distance.
            for move in range(3 if is_relaxed else 1):
                capacity = (steps, high - base - steps, base - low)[move]
                cost = (1 - 2 * fraction, 1 + 2 * steps - 2 * fraction, 1 + 2 * fraction)[move]
                if capacity > 0:
                    arcs[0, arc_count], arcs[1, arc_count] = (head, tail) if move == 2 else (tail, head)
                    arcs[2, arc_count] = capacity
                    arcs[3, arc_count] = int(cost * weights[node] * scale) + tie
                    arcs[4, arc_count] = sibling * size + column if column >= 0 else -1
                    arcs[5, arc_count] = -1 if move == 2 else 1
                    arc_count += 1
    return counts, supplies[:vertex_count], arcs[:, :arc_count]


@compile_kernel
def _add_flows(counts: Ints, targets: Ints, signs: Ints, flows: Ints) -> None:
    for arc in range(len(flows)):
        if targets[arc] >= 0:
            counts[targets[arc]] += signs[arc] * flows[arc]
