"""Chooses the secondary suppressions of one partition of the variables."""

from copy import deepcopy
from typing import NamedTuple

import numpy as np
from scipy import sparse

from geography.arrays import Bools, Floats, Ints, compute_offsets, mix_bits
from pipeline.methods.suppress.beam_search import MIN_COST, RecordArray, create_workspace, set_min_costs
from pipeline.methods.suppress.combinations import Effort
from pipeline.methods.suppress.local_search import COUNTS, ENTRY, SearchState, run_transactions
from pipeline.methods.suppress.random_walk import create_walker
from pipeline.methods.suppress.set_cover import choose_initial_secondaries

_CERTIFICATES_PER_ENTRY = 2  # of each measure: one for each end of the protection interval
_MAX_PASSES, _MIN_RETRY_COUNT, _MAX_RETRY_COUNT, _RETRY_SHARE = 3, 20, 100, 0.05
_MIN_DEPTH = 16  # steps of a cycle. A hypercube needs one or two more for each slice
# Here `max_length` is a multiple of the depth.
_EFFORT = Effort(
    seed_count=4,
    step_count=4,
    candidate_count=24,
    max_violations=3,
    max_length=2,
    max_invalidated=40,
    max_failures=8,
    walk_allowance=1500,
)
_EXTRA_EFFORT = Effort(
    seed_count=8,
    step_count=20,
    candidate_count=40,
    max_violations=8,
    max_length=10,
    max_invalidated=200,
    max_failures=200,
    walk_allowance=10_000,
)
_INITIAL_WALK_BUDGET = 8_000_000  # moves
_MAX_COST_FACTOR = 1.6  # by which an extra pass perturbs a cost


class Subproblem(NamedTuple):
    """The columns of the equations, and the arrays of `SearchState`, for some of the variables. All others are fixed.

    `order` lists the variables in the order in which they are protected. `balanced_costs` are those of the default
    setting. The first `count_measure_count` measures are counts, and the others sums. Only if `is_thorough` does
    the search use the set cover, and the random walk outside the extra passes.
    """

    matrix: sparse.csc_array
    variables: RecordArray
    statuses: RecordArray
    limits: RecordArray
    needs: RecordArray
    collude: Bools
    order: Ints
    balanced_costs: Floats
    slice_count: int
    count_measure_count: int
    extra_pass_count: int
    is_thorough: bool


class Solution(NamedTuple):
    """Whether each variable is null, whether it is still unprotected, and witnesses of shape [witness, variable]."""

    is_null: Bools
    is_unprotected: Bools
    witnesses: list[sparse.csr_array]  # by measure


def solve_subproblem(subproblem: Subproblem) -> Solution:
    """Return a pattern that protects the pending variables, as far as that is possible within `subproblem`.

    The search is tuned to balanced costs. For other costs it runs twice: from the balanced pattern, so that the result
    is no costlier than that, and from no secondaries. It returns the cheaper pattern.
    """
    costs, solutions = subproblem.variables["cost"], []
    has_balanced_costs = np.array_equal(costs, subproblem.balanced_costs)
    for initial_costs in [costs] if has_balanced_costs else [subproblem.balanced_costs, costs]:
        search = _build_initial_pattern(subproblem, initial_costs)
        search.improve_pattern(initial_costs)
        if initial_costs is not costs:
            search.improve_pattern(costs)
        solutions.append(search.get_solution())
    return min(solutions, key=lambda solution: (solution.is_unprotected.sum(), costs @ solution.is_null))


def _build_initial_pattern(subproblem: Subproblem, costs: Floats) -> _Search:
    """Return a search that has built its pattern from the set cover, or from no secondaries if that is not viable."""
    variables, secondaries = subproblem.variables.copy(), np.zeros(0, np.int64)
    variables["cost"] = costs
    if subproblem.is_thorough:
        secondaries = choose_initial_secondaries(
            subproblem.matrix, variables, subproblem.statuses, subproblem.limits, subproblem.needs
        )
    search = _Search(subproblem, costs, secondaries)
    search.build_pattern()
    if not search.state.statuses["is_pending"][secondaries].all():  # one of them has no witness, so it is determined
        search = _Search(subproblem, costs, secondaries[:0])
        search.build_pattern()
    return search


class _Search:
    def __init__(self, subproblem: Subproblem, costs: Floats, secondaries: Ints) -> None:
        size, limits, variables = len(subproblem.variables), subproblem.limits.copy(), subproblem.variables.copy()
        variables["is_null"][secondaries] = True
        depth = _MIN_DEPTH + 3 * subproblem.slice_count // 2
        self._subproblem, self._order = subproblem, subproblem.order
        self._efforts = [effort._replace(max_length=effort.max_length * depth) for effort in (_EFFORT, _EXTRA_EFFORT)]
        if not subproblem.is_thorough:
            self._efforts[0] = self._efforts[0]._replace(walk_allowance=0)
        self.workspace = create_workspace(subproblem.matrix, variables, limits, depth)
        owners = limits["owner"]
        insiders, owners[owners >= 0] = np.unique(owners[owners >= 0], return_inverse=True)
        is_informed = np.zeros((2, len(insiders) + 1), np.int8)
        is_informed[1] = 1
        self.state = SearchState(
            variables=variables,
            statuses=subproblem.statuses.copy(),
            limits=limits,
            needs=np.ascontiguousarray(subproblem.needs),
            collude=subproblem.collude.copy(),
            is_informed=is_informed,
            refuters=np.zeros(2 * len(insiders), np.int32),
            entries=np.zeros(size, ENTRY),
            queue=np.zeros(size, np.int64),
            toggled=np.zeros(2 * size, np.int64),
            invalidated=np.zeros(size, np.int32),
            certificates=np.zeros((0, 3), np.int64),
            counts=np.zeros(1, COUNTS),
            effort=self._efforts[0],
            walker=create_walker(self.workspace),
        )
        self.state.counts["walk_budget"] = _INITIAL_WALK_BUDGET * subproblem.is_thorough
        self._set_costs(costs)

    def build_pattern(self) -> None:
        """Add secondaries until every requirement has a witness, or the search for one has failed."""
        subproblem, statuses = self._subproblem, self.state.statuses
        # Counts go first: their limits are tighter, so their cycles often serve the sums, and seldom the reverse.
        for measure_count in sorted({subproblem.count_measure_count, len(subproblem.needs)}):
            self.state.counts["measures"] = measure_count
            # Most nulls vary in some witness of a sensitive cell, so that requirement comes second.
            for must_vary in (False, subproblem.statuses["must_vary"]):
                statuses["must_vary"] = must_vary
                self.protect_variables()

    def improve_pattern(self, costs: Floats) -> None:
        """Replace secondaries, so that the total of `costs` over the nulls decreases or stays the same."""
        self._set_costs(costs)
        for index in range(_MAX_PASSES):
            if not self._replace_secondaries(is_retry=index > 0):
                break
        if pass_count := self._subproblem.extra_pass_count:
            self._anneal_pattern(costs, pass_count)

    def get_solution(self) -> Solution:
        """Return the current pattern with its witnesses."""
        witnesses, is_null = self.certify_pattern(), self.state.variables["is_null"]
        has_failed = self._subproblem.statuses["is_pending"] & ~self.state.statuses["is_pending"]
        return Solution(is_null, has_failed & is_null, witnesses)

    def _anneal_pattern(self, costs: Floats, pass_count: int) -> None:
        """Run passes on costs with a decreasing perturbation, to leave a local optimum. Keep the cheapest pattern."""
        best = deepcopy((self.state, self.workspace))
        self.state = self.state._replace(effort=self._efforts[1])
        for index in range(1, pass_count + 1):
            offsets = mix_bits(np.arange(len(costs)) + index * len(costs)) / 2.0**63 - 1  # from -1 to 1
            factors = _MAX_COST_FACTOR ** (offsets * (1 - index / pass_count))
            self._set_costs(np.maximum(costs * factors, MIN_COST))
            self._replace_secondaries(is_retry=False)
            if costs @ self.state.variables["is_null"] < costs @ best[0].variables["is_null"]:
                best = deepcopy((self.state._replace(effort=self._efforts[0]), self.workspace))
        self.state, self.workspace = best
        self._set_costs(costs)

    def _replace_secondaries(self, is_retry: bool) -> bool:
        """Try to publish each secondary, the costliest first. Return whether any was published."""
        self.certify_pattern()
        variables = self.state.variables
        secondaries = np.flatnonzero(variables["is_null"] & self.state.statuses["is_secondary"])
        secondaries = secondaries[np.argsort(-variables["cost"][secondaries], kind="stable")]
        if is_retry:  # that gains little except on the costliest
            secondaries = secondaries[
                : int(np.clip(_RETRY_SHARE * len(secondaries), _MIN_RETRY_COUNT, _MAX_RETRY_COUNT))
            ]
        self.run_transactions(secondaries, is_replacing=True)
        return not variables["is_null"][secondaries].all()

    def _set_costs(self, costs: Floats) -> None:
        initial, self.state.variables["cost"] = self._subproblem.variables, costs
        set_min_costs(self.workspace, np.where(initial["is_null"] | initial["is_locked"], np.inf, costs))

    def run_transactions(self, targets: Ints, is_replacing: bool) -> None:
        """Call the kernel of that name, and enlarge the pool whenever it is full."""
        while len(targets := targets[run_transactions(self.state, self.workspace, targets, is_replacing) :]):
            entries = np.concatenate([self.state.entries, np.zeros_like(self.state.entries)], dtype=ENTRY)
            self.state = self.state._replace(entries=entries, invalidated=np.zeros(len(entries), np.int32))

    def protect_variables(self) -> None:
        """Meet the requirements on all pending variables that are null."""
        is_selected = self.state.variables["is_null"] & self.state.statuses["is_pending"]
        self.run_transactions(self._order[is_selected[self._order]], is_replacing=False)

    def certify_pattern(self) -> list[sparse.csr_array]:
        """Return the witnesses that the requirements of each measure need, and remove all others from the pool."""
        counts, measure_count = self.state.counts, len(self.state.needs)
        entries = self.state.entries[: counts["entries"][0]]
        certificates = np.zeros((_CERTIFICATES_PER_ENTRY * measure_count * len(entries), 3), np.int64)
        self.state = self.state._replace(certificates=certificates)
        counts["certificates"], counts["is_certifying"] = 0, True
        self.protect_variables()
        counts["is_certifying"] = False
        self.state = self.state._replace(certificates=certificates[:0])
        measures, starts, multipliers = certificates[: counts["certificates"][0]].T
        pool = sparse.csr_array(
            (entries["change"], (entries["start"], entries["variable"])), (len(entries), len(self._order))
        )
        order = np.lexsort((multipliers, starts, measures))
        order = order[np.diff(certificates[order], axis=0, prepend=-1).any(axis=1)]
        witnesses = pool[starts[order]]
        witnesses.data *= np.repeat(multipliers[order], np.diff(witnesses.indptr))
        self._replace_pool(pool[np.unique(starts)])
        return [witnesses[np.flatnonzero(measures[order] == measure)] for measure in range(measure_count)]

    def _replace_pool(self, pool: sparse.csr_array) -> None:
        entries, statuses, lengths = self.state.entries[: pool.nnz], self.state.statuses, np.diff(pool.indptr)
        entries["change"], entries["variable"], entries["is_valid"] = pool.data, pool.indices, True
        entries["failure_count"] = 0
        entries["start"], entries["end"] = np.repeat(pool.indptr[:-1], lengths), np.repeat(pool.indptr[1:], lengths)
        statuses["witness_count"] = np.bincount(pool.indices, minlength=len(statuses))
        offsets, order = compute_offsets(statuses["witness_count"]), np.argsort(pool.indices, kind="stable")
        previous = np.append(-1, order)
        statuses["last_entry"] = np.where(statuses["witness_count"] > 0, previous[offsets[1:]], -1)
        previous[offsets[:-1]] = -1
        entries["previous"][order] = previous[:-1]
        self.state.counts["entries"] = pool.nnz
