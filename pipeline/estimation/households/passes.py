"""The passes of the search over one window: their weights, their proposals by leaf and by type, and when they end.

The weight of a window's sums rises from pass to pass, so the leaves first approach their own estimates, and then those
that lose least absorb what the sums still differ.
"""

from typing import NamedTuple

import numpy as np

from geography.arrays import Floats, Ints, compile_scalar_kernel
from pipeline.estimation.households.filling import fill_targets
from pipeline.estimation.households.moves import update_prices
from pipeline.estimation.households.search import (
    BASE_EXCESS,
    MOVE,
    REDRAW,
    REDRAW_FREE,
    RELABEL,
    RELABEL_AND_MOVE,
    RELABEL_HOUSEHOLDER,
    RESTORE,
    SWAP,
    SWAP_HOUSEHOLDER,
    SWAP_ROLES,
    SWAP_SIMILAR,
    improve_assignment,
    place_persons,
)
from pipeline.estimation.households.state import Assignment, Objective, Records, Rules

MAX_EFFORT = 160
_PLACEMENT_FACTOR = 0.15  # of the weights of a window's sums, while persons are first assigned
# For each of the first passes, that factor and the proposals for each unit of a leaf's residual.
_RAMP = ((0.1, 0.18), (0.3, 0.05))
_LEAF_PASSES = ((0.0, 1.0),) * 16
# Between these numbers of counters, the proposals grow by this power, since each rule makes fewer of them valid.
_MIN_COUNTERS, _MAX_COUNTERS, _COUNTER_POWER = 4, 24, 1.1
_MAX_DIRECTED_DIFFERENCE, _MIN_LEAF_SHARE = 4, 0.05
# An excess in a slot with fewer than this count in a window cannot be offset by later windows, which have none to
# remove. A person or household in it has at least this `SLOT.demand`.
_MAX_RARE_COUNT, _RARE_PROPOSALS = 0.2, 60
_TYPE_RESOLUTION, _SHUFFLE_STEP = 48, 13


class _FinalPasses(NamedTuple):
    """The passes at full weight. They end once no sum differs by more than `tolerance`.

    Attributes:
        rate: The proposals in a pass, for each unit of the Euclidean norm of the sums' differences.
        max_idle_count: They also end after this many passes without a gain, or after `max_count` in all.
    """

    rate: float
    tolerance: float
    max_idle_count: int
    max_count: int


# By the number of further ancestors that end with the window, since no later window can correct those.
_FINAL_PASSES = (
    _FinalPasses(13, 1.5, 1, 2),
    _FinalPasses(15, 0.9, 2, 3),
    _FinalPasses(50, 0.6, 3, 8),
    _FinalPasses(500, 0.6, 12, 24),
)


class WindowSolver:
    """Solves the windows of one batch. `weights` and `drift_weights` are by slot, as in `Assigner`.

    `effort` multiplies the proposals of the first passes, and its square root those of the final ones.
    """

    def __init__(self, rules: Rules, weights: Floats, drift_weights: Floats, effort: float) -> None:
        self._rules, self._weights = rules, weights
        self._first_proposals, self._final_proposals = _Proposals(rules, False), _Proposals(rules, True)
        # Nearly exact estimates can be met in every leaf, which the weights of the sums would only obstruct.
        ramp = _LEAF_PASSES * (effort == MAX_EFFORT) + _RAMP
        counter_count = min(max(len(rules.max_counts), _MIN_COUNTERS), _MAX_COUNTERS)
        counter_factor = (counter_count / _MIN_COUNTERS) ** _COUNTER_POWER
        self._final_effort = counter_factor * effort**0.5
        self._ramp = [(factor * weights + drift_weights, counter_factor * effort * rate) for factor, rate in ramp]
        self._placement_weights = _PLACEMENT_FACTOR * weights + drift_weights
        self._final_weights = weights + drift_weights

    def solve_window(self, objective: Objective, state: Assignment, closed_count: int) -> None:
        """Assign every person of `state`. `closed_count` ancestors above the parent end with this window."""
        counts = np.empty(len(state.leaves))
        _set_weights(objective, self._placement_weights)
        fill_targets(self._rules, objective, state, np.empty((len(state.persons), 2), np.int64))
        place_persons(self._rules, objective, state)
        for weights, rate in self._ramp:
            _set_weights(objective, weights)
            self._first_proposals.run_pass(objective, state, rate * state.leaves["residual"])
        _set_weights(objective, self._final_weights)
        final = _FINAL_PASSES[min(closed_count, len(_FINAL_PASSES) - 1)]
        idle_count, previous_cost, limits = 0, np.inf, (self._final_effort * final.rate, final.tolerance)
        for _ in range(final.max_count):
            cost = _divide_proposals(objective, self._weights, state.leaves, limits, counts)
            idle_count, previous_cost = idle_count + 1 if cost >= previous_cost else 0, cost
            if idle_count == final.max_idle_count or not cost:
                break
            self._final_proposals.run_pass(objective, state, counts)


class _Proposals:
    """Proposes each type of move in proportion to the rate at which it has gained so far."""

    def __init__(self, rules: Rules, is_directed: bool) -> None:
        self._is_directed = is_directed
        types = [MOVE, SWAP, *[REDRAW] * (len(rules.declared_attributes) > len(rules.free_attributes))]
        types += [REDRAW_FREE] * (len(rules.free_attributes) > 0)
        types += [SWAP_ROLES, SWAP_SIMILAR, RESTORE, RELABEL, RELABEL_AND_MOVE] if len(rules.person_axes) else []
        types += [SWAP_HOUSEHOLDER, RELABEL_HOUSEHOLDER] * rules.householder_count
        self._rules, self._tallies = rules, np.zeros((2, RELABEL_HOUSEHOLDER + 1))
        self._tallies[:, types] = [[1], [100]]  # gains and proposals, by type
        self._types = np.empty(_TYPE_RESOLUTION + len(types), np.int64)

    def run_pass(self, objective: Objective, state: Assignment, counts: Floats) -> None:
        """Make about `counts[leaf]` proposals in each leaf that has persons, and `SLOT.demand` if `is_directed`."""
        types = self._types[: _list_types(self._tallies, self._types)]
        improve_assignment(self._rules, objective, state, counts, types, self._tallies, self._is_directed)


@compile_scalar_kernel
def _set_weights(objective: Objective, weights: Floats) -> None:
    for index in range(len(weights)):
        objective.slots[index].window_weight = weights[index]
        update_prices(objective, index)


@compile_scalar_kernel
def _list_types(tallies: Floats, types: Ints) -> int:
    """Write a cycle of types of proposal to `types`, and return its length. `tallies` is [gains or proposals, type]."""
    total, length = 0.0, 0
    for index in range(tallies.shape[1]):
        total += (tallies[0, index] / max(tallies[1, index], 1)) ** 2
    for index in range(tallies.shape[1]):
        if tallies[1, index]:
            for _ in range(1 + int(_TYPE_RESOLUTION / total * (tallies[0, index] / tallies[1, index]) ** 2)):
                types[length], length = index, length + 1
    for index in range(length):  # interleaved, since a person gets only a few consecutive proposals
        other = index * _SHUFFLE_STEP % length
        types[index], types[other] = types[other], types[index]
    return length


@compile_scalar_kernel
def _divide_proposals(
    objective: Objective, weights: Floats, leaves: Records, limits: tuple[float, float], counts: Floats
) -> float:
    """Set `counts` by leaf and `SLOT.demand`, and return the cost of the window's sums; 0 if all are within tolerance.

    `limits` has the rate and the tolerance, as in `_FinalPasses`. The proposals for an excess go to the persons or
    households in that slot, and those for a deficit to the leaves. Both favour leaves that differ with the same sign.
    """
    (rate, tolerance), slots, differences = limits, objective.slots, objective.differences
    cost = size_sum = squared_size_sum = person_count = 0.0
    for leaf in range(len(leaves)):
        counts[leaf], person_count = 0, person_count + leaves[leaf].person_count
    for index in range(len(slots)):
        difference, slots[index].demand = slots[index].window_difference, 0
        cost += weights[index] * difference * difference
        if weights[index] and abs(difference) > tolerance:
            size = min(abs(difference), _MAX_DIRECTED_DIFFERENCE)
            size_sum, squared_size_sum = size_sum + size, squared_size_sum + size * size
    for index in range(len(slots)):
        slot, share_sum = slots[index], 0.0
        if not weights[index] or abs(slot.window_difference) <= tolerance:
            continue
        count = rate * np.sqrt(squared_size_sum) / size_sum * min(abs(slot.window_difference), _MAX_DIRECTED_DIFFERENCE)
        if slot.window_difference < 0:
            for leaf in range(len(leaves)):
                share_sum += max(-differences[leaf, index], _MIN_LEAF_SHARE)
            for leaf in range(len(leaves)):
                counts[leaf] += max(-differences[leaf, index], _MIN_LEAF_SHARE) * (count / share_sum)
        else:
            for leaf in range(len(leaves)):
                excess = max(differences[leaf, index], 0)
                share_sum += (excess + BASE_EXCESS) * (slot.share * leaves[leaf].person_count + excess)
            is_rare = slot.share * person_count < _MAX_RARE_COUNT
            slot.demand = max(count / max(share_sum, 1.0), _RARE_PROPOSALS * is_rare)
    return cost if size_sum else 0.0
