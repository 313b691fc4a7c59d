"""The integer step for rules that are not a network: CP-SAT minimises the persons moved between atoms."""

from typing import Any, NamedTuple

import numpy as np
lazy from ortools.sat.python import cp_model

from geography.arrays import Ints
from invariants.implied import Limits
from invariants.regions import Region
from invariants.rules import UNBOUNDED
from invariants.solver_limits import DEFAULT_TIME_LIMIT, TIME_LIMIT_VARIABLE, SolverLimitError, read_time_limit

_OPTIMALITY_TIME_LIMIT = 2.0  # deterministic time for a proof of optimality
_RELATIVE_GAP = 0.1
_GAP_PER_SIBLING = 2  # one person who moves between two atoms


class Repair(NamedTuple):
    """The solution and the solver status."""

    counts: Ints  # [sibling, atom]
    is_optimal: bool  # otherwise within 10%, or one person per sibling, of the minimum distance


def find_nearest_feasible(
    target_counts: Ints, limits: Limits, parent: Ints | None, time_limit: float = DEFAULT_TIME_LIMIT
) -> Repair:
    """Return the feasible counts [sibling, atom] that sum to `parent` and are nearest to `target_counts` in L1.

    A solution exists: at the root the true counts are one, and below it the parent was chosen to have one. A merely
    feasible solution can be arbitrarily far from the fit, so `SolverLimitError` is raised unless one is proven near the
    optimum within `time_limit`, in deterministic time. Counts that are returned do not depend on that limit.
    """
    model = cp_model.CpModel()
    siblings = [_add_region(model, limits.get_region(area)) for area in range(len(target_counts))]
    if parent is not None:
        for atom, count in enumerate(parent.tolist()):
            model.add_linear_constraint(sum(counts[atom] for counts in siblings), count, count)
    distances = []
    for counts, targets in zip(siblings, target_counts.tolist(), strict=True):
        for count, target in [*zip(counts, targets, strict=True), (sum(counts), sum(targets))]:
            if not isinstance(count, int):
                distances.append(distance := model.new_int_var(0, 2 * UNBOUNDED, ""))
                model.add(distance >= count - target)
                model.add(distance >= target - count)
    model.minimize(sum(distances))

    goal = "counts near the fit that satisfy the invariants"
    solver, is_optimal = solve_near_optimum(model, _GAP_PER_SIBLING * len(target_counts), time_limit, goal)
    return Repair(np.array([[solver.value(count) for count in counts] for counts in siblings], np.int64), is_optimal)


def solve_near_optimum(model: Any, absolute_gap: int, time_limit: float, goal: str) -> tuple[Any, bool]:
    """Return a CP-SAT solver whose solution is within 10% or `absolute_gap` of the minimum, and whether it is optimal.

    Raises:
        SolverLimitError: No such solution is proven within `time_limit`, in deterministic time.
        ArithmeticError: `model` is infeasible. Both messages describe the solution as `goal`.
    """

    def is_near_optimum() -> bool:
        if status not in (cp_model.OPTIMAL, cp_model.FEASIBLE):
            return False
        distance = solver.objective_value
        return bool(distance - solver.best_objective_bound <= max(absolute_gap, _RELATIVE_GAP * distance))

    solver = create_solver(_OPTIMALITY_TIME_LIMIT)
    status = solver.solve(model)
    if status != cp_model.INFEASIBLE and not is_near_optimum():
        solver = create_solver(time_limit)
        solver.parameters.absolute_gap_limit, solver.parameters.relative_gap_limit = absolute_gap, _RELATIVE_GAP
        status = solver.solve(model)  # OPTIMAL as soon as a gap limit is met
        if status in (cp_model.UNKNOWN, cp_model.FEASIBLE):
            raise _create_timeout_error(goal, time_limit)
    if status not in (cp_model.OPTIMAL, cp_model.FEASIBLE):
        raise ArithmeticError(f"there are no {goal}: CP-SAT returned {solver.status_name(status)}")
    return solver, solver.objective_value - solver.best_objective_bound < 1


def solve_within_limit(model: Any, deterministic_time_limit: float) -> Any:
    """Return a CP-SAT solver that holds the best solution found for `model`, or None if it is infeasible.

    The limit is in deterministic time, so the solution does not depend on the machine's load. If none is found within
    it, the search for a first solution continues up to `read_time_limit()`, then raises `SolverLimitError`.
    """
    solver = create_solver(deterministic_time_limit)
    status = solver.solve(model)
    if status == cp_model.UNKNOWN:
        solver = create_solver(time_limit := read_time_limit())
        solver.parameters.stop_after_first_solution = True
        if (status := solver.solve(model)) == cp_model.UNKNOWN:
            raise _create_timeout_error("solution", time_limit)
    return solver if status in (cp_model.OPTIMAL, cp_model.FEASIBLE) else None


def create_solver(deterministic_time_limit: float) -> Any:
    """Return a CP-SAT solver with one worker, whose result does not depend on the machine's load."""
    solver = cp_model.CpSolver()
    solver.parameters.num_workers = 1
    solver.parameters.linearization_level = 2
    solver.parameters.catch_sigint_signal = False
    solver.parameters.max_deterministic_time = deterministic_time_limit
    return solver


def _create_timeout_error(goal: str, time_limit: float) -> SolverLimitError:
    return SolverLimitError(
        f"CP-SAT found no {goal} within its deterministic time limit of {time_limit:g}. Raise {TIME_LIMIT_VARIABLE}"
    )


def _add_region(model: Any, region: Region) -> list[Any]:
    """Constrain `model` to `region`, and return one variable or constant per atom."""
    system, lower, upper = region.system, region.lower.tolist(), region.upper.tolist()
    counts = [
        low if low == high else model.new_int_var(low, high, "")
        for low, high in zip(lower[: system.atom_count], upper, strict=False)
    ]
    for row, group in enumerate(system.groups, system.atom_count):
        if lower[row] > 0 or upper[row] < UNBOUNDED:
            model.add_linear_constraint(sum(counts[atom] for atom in group), lower[row], upper[row])
    if region.components:
        component_system = region.components[0].system
        component_counts = [_add_region(model, component) for component in region.components]
        balance = [sum(terms) for terms in zip(*component_counts, strict=True)]
        for count, atom in zip(counts, component_system.atom_of_cell[system.example_cells], strict=True):
            balance[atom] = balance[atom] - count
        for difference in balance:
            model.add_linear_constraint(difference, 0, 0)
    return counts
