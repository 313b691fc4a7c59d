"""The limits that estimation passes to its solvers, and the statuses that it reports to the operator."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple, Self

from geography import Level
from geography.arrays import Ints
from invariants.solver_limits import DEFAULT_TIME_LIMIT, SolverLimitError, read_limit, read_time_limit
from pipeline.errors import reraise_as_input_error
from pipeline.estimation.fit import DEFAULT_ITERATION_LIMIT, ITERATION_LIMIT_VARIABLE


class SolverLimits(NamedTuple):
    """The limits per sibling group. They decide only whether a solver fails, never which counts it returns."""

    iteration_limit: int = DEFAULT_ITERATION_LIMIT  # of ADMM or iterative scaling
    deterministic_time_limit: float = DEFAULT_TIME_LIMIT  # of CP-SAT

    @classmethod
    def from_environment(cls) -> Self:
        """Read the limits. Call this in the main process, because a cluster's workers have another environment."""
        with reraise_as_input_error(SolverLimitError):
            return cls(int(read_limit(ITERATION_LIMIT_VARIABLE, DEFAULT_ITERATION_LIMIT)), read_time_limit())


class SolverStatus(IntEnum):
    """How the solution of a sibling group departs from the usual one, while it stays valid. Stored in checkpoints."""

    PRIOR_TOO_MANY_CELLS = 0
    PRIOR_NOT_CONVERGED = 1
    PRIOR_BIASES_TOTALS = 2
    FIT_NOT_CONVERGED = 3
    REPAIR_NOT_OPTIMAL = 4
    CELLS_NOT_DRAWN = 5
    MEASUREMENTS_RELAXED = 6


_DESCRIPTIONS = {
    SolverStatus.PRIOR_TOO_MANY_CELLS: "the parent has too many nonzero cells for the prior, so least squares was used",
    SolverStatus.PRIOR_NOT_CONVERGED: "the posterior means did not converge, so least squares was used",
    SolverStatus.PRIOR_BIASES_TOTALS: "the prior would bias the totals, so least squares was used",
    SolverStatus.FIT_NOT_CONVERGED: "the fit missed its tolerance, by an amount that is small against the noise",
    SolverStatus.REPAIR_NOT_OPTIMAL: "CP-SAT kept the invariants with a change that is near, but not proven, minimal",
    SolverStatus.CELLS_NOT_DRAWN: "the published measurements lack some requested cells, which were left unmeasured",
    SolverStatus.MEASUREMENTS_RELAXED: "the measurements conflict with the parent's counts, and were given less weight",
}


def describe_sibling_group(spine: Sequence[Level], depth: int, area_index: int) -> str:
    """Return a description of the sibling group of the area `area_index` in the level at `depth`."""
    if depth == 0:
        return f"the root area {spine[0].codes[0]}"
    parent_level = spine[depth - 1]
    parent_index = int(parent_level.map_leaves_to_areas()[spine[depth].starts[area_index]])
    return f"the children of {parent_level.name} {parent_level.codes[parent_index]}"


def describe_statuses(spine: Sequence[Level], depth: int, statuses: Ints) -> list[str]:
    """Return one note per status. A row of `statuses` is a `SolverStatus` and the index of the first sibling."""
    notes = []
    for status, description in _DESCRIPTIONS.items():
        if len(area_indices := statuses[statuses[:, 0] == status, 1]):
            first_group = describe_sibling_group(spine, depth, int(area_indices[0]))
            groups = f"{len(area_indices):,} sibling group(s), first {first_group}"
            notes.append(f"level {spine[depth].name}, {groups}: {description}")
    return notes
