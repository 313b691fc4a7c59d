"""Integer counts of a join that give each household cell its householders, and its other required members.

Arrays of counts have the shape [household cell, person cell, area].
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
lazy from ortools.sat.python import cp_model
lazy from scipy import sparse

from geography.arrays import Bools, Floats, Ints, iterate_slices
from invariants.repair import solve_near_optimum
from invariants.solver_limits import SolverLimitError, read_time_limit
from pipeline.estimation.joins.rounding import round_allocations
from pipeline.estimation.unit_moves import FixedSums, Inequalities, search_moves

_CHUNK_COUNTS = 200_000
_ABSOLUTE_GAP = 1  # persons moved in one area beyond the minimum


class MemberBounds(NamedTuple):
    """The bounds, of shape [household cell, area], on the members in the person cells of `is_member`."""

    is_member: Bools
    lower: Ints
    upper: Ints


def round_members(
    fit: Floats, persons: Ints, sizes: MemberBounds, householders: MemberBounds | None, is_possible: Bools
) -> Ints:
    """Round `fit` so that it adds up to `persons`, and satisfies `sizes` and `householders`."""
    counts, subsets = np.zeros(fit.shape, np.int32), [sizes]
    if householders:
        others = MemberBounds(
            ~householders.is_member, sizes.lower - householders.lower, sizes.upper - householders.lower
        )
        subsets = [householders, others]
    for is_member, lower, upper in subsets:
        columns = fit.compress(is_member, axis=1), persons[is_member]
        counts[:, is_member] = round_allocations(*columns, lower, upper, is_possible.compress(is_member, axis=1))
    return counts


def repair_subsets(
    counts: Ints, fit: Floats, required: Sequence[MemberBounds], subsets: Sequence[MemberBounds]
) -> list[int]:
    """Move persons between the household cells of `counts`, in place, until they satisfy `required` and `subsets`.

    `counts` satisfy `required` already. A local search repairs most areas, and CP-SAT the rest. A solution exists,
    because the protected persons of each area can be divided into its protected households.

    Returns:
        The areas in which CP-SAT's change is near the minimum, but not proven minimal.

    Raises:
        SolverLimitError: CP-SAT found no such change in the area at its `area_index`.
    """
    (row_count, column_count, _), suboptimal_areas = counts.shape, list[int]()
    invalid, bounds = np.flatnonzero(_sum_violations(counts, subsets, slice(None))), [*required, *subsets]
    for chunk in iterate_slices(len(invalid), _CHUNK_COUNTS // (row_count * column_count) + 1):
        areas = invalid[chunk]
        moved, means = counts[..., areas].T.astype(np.int64, order="C"), fit[..., areas].T
        parents = np.arange(moved.size) // row_count
        search_moves(
            moved.reshape(-1, 1), means, means + 1, _build_inequalities(bounds, areas), FixedSums(None, parents)
        )
        is_valid = _sum_violations(moved.T, bounds, areas) == 0
        counts[..., areas[is_valid]] = moved.T[..., is_valid]
        for area in areas[~is_valid].tolist():
            try:
                counts[..., area], is_optimal = _solve_area(counts[..., area], bounds, area)
            except SolverLimitError as error:
                error.area_index = area
                raise
            suboptimal_areas += [] if is_optimal else [area]
    return suboptimal_areas


def _solve_area(counts: Ints, subsets: Sequence[MemberBounds], area: int) -> tuple[Ints, bool]:
    """Return counts, [household cell, person cell], within `subsets` and near `counts`, and whether none is nearer."""
    model, persons = cp_model.CpModel(), counts.sum(axis=0)
    columns = np.flatnonzero(persons)
    changes = np.empty((len(counts), len(columns)), object)
    additions = []
    for (row, position), count in np.ndenumerate(counts[:, columns]):
        additions.append(model.new_int_var(0, int(persons[columns[position]] - count), ""))
        changes[row, position] = additions[-1] - model.new_int_var(0, int(count), "")
    for terms in changes.T:
        model.add_linear_constraint(sum(terms), 0, 0)
    for is_member, lower, upper in subsets:
        for row, total in enumerate(counts[:, is_member].sum(axis=1).tolist()):
            change = cp_model.LinearExpr.sum(changes[row, is_member[columns]].tolist())
            model.add_linear_constraint(change, int(lower[row, area]) - total, int(upper[row, area]) - total)
    model.minimize(cp_model.LinearExpr.sum(additions))
    goal = "counts near the fit that satisfy the rules on members"
    solver, is_optimal = solve_near_optimum(model, _ABSOLUTE_GAP, read_time_limit(), goal)
    solution = counts.copy()
    solution[:, columns] += np.vectorize(solver.value, [counts.dtype])(changes)
    return solution, is_optimal


def _sum_violations(counts: Ints, subsets: Sequence[MemberBounds], areas: Ints | slice) -> Ints:
    """Return by how many persons each area of `counts`, which has only `areas`, is outside `subsets`."""
    violations = np.zeros(counts.shape[2], np.int64)
    for is_member, lower, upper in subsets:
        sums = counts[:, is_member].sum(axis=1)
        violations += np.abs(sums - np.clip(sums, lower[:, areas], upper[:, areas])).sum(axis=0)
    return violations


def _build_inequalities(subsets: Sequence[MemberBounds], areas: Ints) -> Inequalities:
    """Return `subsets` in `areas`, for counts that are flattened from [area, person cell, household cell]."""
    matrices, bounds = [], []
    for is_member, lower, upper in subsets:
        sums = sparse.kron(sparse.csr_array(is_member[None]), sparse.eye_array(len(lower)), "csr")
        matrices += [matrix := sparse.kron(sparse.eye_array(len(areas)), sums, "csr"), -matrix]
        bounds += [upper[:, areas].T.reshape(-1), -lower[:, areas].T.reshape(-1)]
    return Inequalities(sparse.vstack(matrices, "csr"), np.concatenate(bounds))
