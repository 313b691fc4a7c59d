"""Linear and mixed-integer programs, passed to OR-Tools as arrays."""

from typing import Any

from ortools.linear_solver.python import model_builder_helper as helper

from geography.arrays import Floats
from invariants.solver_limits import TIME_LIMIT_VARIABLE, SolverLimitError, read_time_limit


def solve_linear_program(
    cost: Floats, matrix: Any, totals: Floats, lower: Floats, upper: Floats, integer_count: int = 0
) -> Floats | None:
    """Return the x that minimises `cost @ x` subject to `matrix @ x == totals` and `lower <= x <= upper`.

    The first `integer_count` entries of x are integers. Returns None if the program is infeasible or unbounded.
    Raises `SolverLimitError` if the solver stops with no proof of either and no optimum, so the result never depends
    on the time limit.
    """
    model: Any = helper.ModelBuilderHelper()
    model.fill_model_from_sparse_data(lower, upper, cost, totals, totals, matrix)
    for variable in range(integer_count):
        model.set_var_integrality(variable, True)
    solver_name, time_limit = "scip" if integer_count else "glop", read_time_limit()
    solver: Any = helper.ModelSolverHelper(solver_name)
    solver.set_time_limit_in_seconds(time_limit)
    if not integer_count:  # GLOP's precision test is absolute, so large amounts fail it; callers check the solution
        solver.set_solver_specific_parameters("change_status_to_imprecise: false")
    solver.solve(model)
    status = solver.status()
    if status in (helper.SolveStatus.INFEASIBLE, helper.SolveStatus.UNBOUNDED):
        return None
    if status != helper.SolveStatus.OPTIMAL:
        raise SolverLimitError(
            f"{solver_name.upper()} stopped with status {status.name} on a program of {len(cost):,} variables, with a "
            f"time limit of {time_limit:g} seconds. Raise {TIME_LIMIT_VARIABLE}"
        )
    values: Floats = solver.variable_values()
    return values
