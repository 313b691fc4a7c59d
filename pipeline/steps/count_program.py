"""Decides whether linear constraints on the counts of cells prove a small count.

A cell is *bounded* if no integer solution has `min_count` in it. A set of cells with a determined small count has only
bounded cells, so there is no such set if one solution leaves all bounded cells empty.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from geography.arrays import Bools, Floats, Ints
from pipeline.model.membership import MAX_MEMBER_COUNT
from pipeline.steps.witness_solver import Constraints, WitnessSolver

_TOLERANCE = 1e-4  # of the linear solver


class CountProgram:
    """Non-negative integers with the true `solution`. The `public` constraints hold without the `published` ones."""

    def __init__(
        self, solution: Floats, public: Sequence[Constraints], published: Sequence[Constraints], min_count: int
    ) -> None:
        self._true_counts, self._min_count, self._solver = solution, min_count, WitnessSolver()
        self._public = Constraints.from_blocks(public) if public else None
        self._all = Constraints.from_blocks([*public, *published])
        self._max_count = int(solution.sum()) + min_count * MAX_MEMBER_COUNT  # CP-SAT needs finite domains

    def has_small_count(self, *, exempts_public: bool) -> bool:
        """Whether each solution has a unit in a cell that is bounded below `min_count`.

        With `exempts_public`, a cell that the public constraints alone bound does not count.
        """
        is_cleared, is_bounded = self._true_counts >= self._min_count, np.zeros(len(self._true_counts), bool)
        public = self._public if exempts_public else None
        # The solver's solution occupies far fewer cells than the true one.
        while (solution := self._find_witness(self._all, np.arange(0), ~is_bounded)) is not None:
            is_cleared |= solution >= self._min_count
            target_limit = len(solution)
            while len(targets := np.flatnonzero((solution > 0) & ~is_cleared & ~is_bounded)[:target_limit]):
                is_cleared |= self._mask_reached(self._all, targets)
                if len(targets) == 1 and not is_cleared[targets[0]]:
                    is_exempt = public is not None and not self._mask_reached(public, targets)[targets[0]]
                    (is_cleared if is_exempt else is_bounded)[targets] = True
                target_limit = 2 * len(targets) if is_cleared[targets].any() else (len(targets) + 3) // 4
            if not solution[is_bounded].any():
                return False
        return True

    def _mask_reached(self, constraints: Constraints, targets: Ints) -> Bools:
        solution = self._find_witness(constraints, targets, is_allowed := np.ones(len(self._true_counts), bool))
        return ~is_allowed if solution is None else solution >= self._min_count

    def _find_witness(self, constraints: Constraints, targets: Ints, is_allowed: Bools) -> Floats | None:
        """Return an integer solution within `is_allowed` that has `min_count` in some of any `targets`, or None.

        With at most one target, None is a proof that there is no such solution.
        """
        min_count, solver = self._min_count, self._solver
        relaxed = solver.solve_linear(constraints, np.zeros(len(is_allowed)), is_allowed, targets, min_count)
        if relaxed is None or (len(targets) and relaxed[targets].max() < min_count - _TOLERANCE):
            return None
        if constraints.is_solution(rounded := relaxed.round()):
            return rounded
        # A fractional solution proves nothing, but there is usually an integer one near it.
        for is_near in self._iterate_neighbourhoods(relaxed > _TOLERANCE, targets):
            upper = self._max_count * (is_near & is_allowed)
            solution = solver.solve_integer(constraints, upper, rounded, targets, min_count, needs_proof=False)
            if solution is not None:
                return solution
        if len(targets) > 1:
            return None
        upper = self._max_count * is_allowed
        return solver.solve_integer(constraints, upper, self._true_counts, targets, min_count, needs_proof=True)

    def _iterate_neighbourhoods(self, is_near: Bools, targets: Ints) -> Iterator[Bools]:
        """Yield growing sets of cells: `is_near` and `targets`, then with more and more of the occupied ones."""
        is_near[targets] = True
        yield is_near
        occupied = np.flatnonzero(self._true_counts)
        for factor in (1, 4):
            is_near[occupied[:: max(len(occupied) // (factor * np.count_nonzero(is_near)), 1)]] = True
            if self._public:  # these rows tie the persons of a cell of households to it
                entries = abs(self._public.matrix)
                yield is_near | (entries.T @ (entries @ is_near) > 0)
            else:
                yield is_near
