"""Limits on the work of one solver call. They are not part of a run's identity, so a resumed run may raise them."""

import math
import os

TIME_LIMIT_VARIABLE = "TALLYVEIL_SOLVER_TIME_LIMIT"
DEFAULT_TIME_LIMIT = 600.0


class SolverLimitError(TimeoutError):
    """A solver stopped without an acceptable solution, or its limit is invalid. Exit status 1; the run can resume."""

    area_index: int | None = None  # of the first sibling within its level, if the model was that of a sibling group


def read_limit(variable: str, default: float) -> float:
    """Return the positive, finite number in the environment variable `variable`, or `default` if it is unset."""
    text = os.environ.get(variable, str(default))
    try:
        limit = float(text)
    except ValueError:
        limit = math.nan
    if not 0 < limit < math.inf:
        raise SolverLimitError(f"{variable} must be a positive, finite number, not {text!r}. Correct or unset it")
    return limit


def read_time_limit(default: float = DEFAULT_TIME_LIMIT) -> float:
    """Return the time limit of one call: deterministic time units for CP-SAT, seconds for GLOP and SCIP."""
    return read_limit(TIME_LIMIT_VARIABLE, default)
