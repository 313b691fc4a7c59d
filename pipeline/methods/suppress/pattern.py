"""The search for secondary suppressions. The audit checks its result, so it affects utility and not safety.

It runs in rounds. Each splits the base cells along the spine into partitions, which are solved independently with
all cells that span several of them fixed. What that cannot protect is left to the next round, with larger partitions.
"""

from functools import partial
from itertools import batched, pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from geography.arrays import Bools, Floats, Ints, narrow_integers
from pipeline.methods.suppress.problem import Problem
from pipeline.methods.suppress.search import Solution, Subproblem, solve_subproblem
from pipeline.methods.suppress.spine_ranges import compute_boundary_depths, split_bases
from pipeline.methods.suppress.variables import VariableModel
from pipeline.runtime.checkpoints import TaskResult, run_with_checkpoints
from pipeline.runtime.workers import start_workers
from pipeline.steps.protocols import StepContext

PARTITION_SIZE = 30_000  # base cells, in the first round
_PARTITION_GROWTH = 16


class Pattern(NamedTuple):
    """The result of the search.

    Attributes:
        suppressed: Whether each published cell is null.
        witnesses: For each measure, batches of witnesses for the audit, with shape [witness, base cell].
        fallback_count: The number of cells for which the search failed, and above which all totals are null.
    """

    suppressed: Bools
    witnesses: list[list[sparse.csr_array]]
    fallback_count: int


def choose_pattern(problem: Problem, costs: Floats, context: StepContext) -> Pattern:
    """Return a pattern that meets the requirements of `problem`. `costs` has one entry per published cell."""
    system = problem.system
    base_count, partition_size = len(system.base_counts), PARTITION_SIZE
    if problem.settings.magnitude:
        # A sum's witness cannot use empty base cells, so a partition that has few others would protect none.
        occupied_count = max(int(np.count_nonzero(system.base_counts)), 1)
        partition_size *= int(np.clip(base_count // occupied_count, 1, _PARTITION_GROWTH))
    # Counts of many small areas have short cycles, so the thorough search would add time and save few nulls.
    is_thorough = bool(problem.settings.magnitude) or (base_count <= PARTITION_SIZE and not problem.label)
    model = VariableModel(problem, costs, is_thorough)
    boundary_depths = compute_boundary_depths(system.design, system.representatives)
    with (
        context.progress.track_stage(f"Suppressing{problem.label}", int(model.is_unprotected.sum())) as advance,
        start_workers(context.resources, base_count > partition_size, context.confidential_directory) as workers,
    ):
        while model.is_unprotected.any():
            spans = list(pairwise(split_bases(boundary_depths, partition_size)))
            spans = [span for span in spans if model.is_unprotected[model.list_variables(*span)].any()]
            tasks = (partial(_solve_partition, model.create_subproblem(model.list_variables(*span))) for span in spans)
            path = context.checkpoint_directory / f"suppress-{partition_size}{problem.label}"
            for span, entry in zip(spans, run_with_checkpoints(path, tasks, spans, workers), strict=True):
                advance(model.add_solution(model.list_variables(*span), _unpack_solution(entry.read_arrays())))
            if partition_size >= base_count:
                break
            partition_size *= _PARTITION_GROWTH
    fallback_count = model.suppress_containing_cells()
    return Pattern(model.get_suppressed_cells(), model.witnesses, fallback_count)


def _solve_partition(subproblem: Subproblem) -> TaskResult:
    solution = solve_subproblem(subproblem)
    arrays = [array for matrix in solution.witnesses for array in (matrix.data, matrix.indices, matrix.indptr)]
    return 0, [solution.is_null, solution.is_unprotected, *map(narrow_integers, arrays)]


def _unpack_solution(arrays: list[Ints]) -> Solution:
    is_null, is_unprotected, *parts = arrays
    witnesses = [sparse.csr_array(part, (len(part[2]) - 1, len(is_null))) for part in batched(parts, 3, strict=True)]
    return Solution(is_null, is_unprotected, witnesses)
