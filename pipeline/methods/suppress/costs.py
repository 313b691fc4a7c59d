"""The cost of suppressing each published cell, which the search minimises."""

import numpy as np

from geography.arrays import Bools, Floats, Ints
from pipeline.errors import InputError, suggest_name
from pipeline.methods.suppress.problem import Problem
from pipeline.model import Design
from pipeline.model.records import AMOUNT, Records
from pipeline.steps.cell_system import CellSystem, sum_by_label

BUILT_IN_COSTS = ("cells", "value")
_AREA_TOTAL_FACTOR = 1000
_TIE_BREAK = 0.01  # the most by which its value raises the cost of a cell under `cost = "cells"`


def validate_cost(design: Design, cost: str | None) -> None:
    """Raise `InputError` unless `cost` is None, or names either a built-in cost or a declared amount."""
    amounts = design.sections.amounts
    if cost in BUILT_IN_COSTS and cost in amounts:
        raise InputError(f"cost: {cost!r} is both a built-in cost and an amount. Rename the amount")
    if cost is not None and cost not in (names := [*BUILT_IN_COSTS, *amounts]):
        cause = f'{cost!r} is not "cells", "value" or an amount that is declared under [amounts]'
        raise InputError(f"cost: {cause}. {suggest_name(cost, names)}")


def compute_cost_amounts(cost: str | None, records: Records) -> Ints | None:
    """Return each record's part of the amount `cost`, scaled to integers, or None if `cost` is not an amount."""
    if cost is None or cost in BUILT_IN_COSTS:
        return None
    amounts = np.nan_to_num(records.arrays[f"{AMOUNT}{cost}"]) * records.counts
    # Integers, so that the sums do not depend on the order of rows.
    units: Ints = np.rint(amounts * (2.0**30 / (amounts.max(initial=0) or 1))).astype(np.int64)
    return units


def compute_costs(problem: Problem, cost: str | None, cost_amounts: Ints | None) -> Floats:
    """Return the non-negative cost of each published cell. `cost_amounts` are by record, if `cost` is an amount."""
    system = problem.system
    if cost is None:
        return compute_balanced_costs(problem)
    if cost == "cells":
        return 1 + _TIE_BREAK * (1 - 1 / _compute_size_roots(problem))
    if cost_amounts is None:
        return problem.measures[-1].values[: system.published_count].astype(float)
    base_sums = sum_by_label(problem.base_of_record, cost_amounts, len(system.base_counts))
    return system.sum_by_cell(base_sums)[: system.published_count].astype(float)


def compute_balanced_costs(problem: Problem) -> Floats:
    """Return the default cost of each published cell, which balances the number of nulls against their value."""
    return _compute_size_roots(problem) * np.where(find_area_totals(problem.system), _AREA_TOTAL_FACTOR, 1)


def find_area_totals(system: CellSystem) -> Bools:
    """Return whether each published cell is the total of an area, over all categories."""
    is_total = np.zeros(system.published_count + 1, bool)
    for slice_, cells in zip(system.slices, system.cells_of_base.T, strict=False):
        is_total[cells] = not any(slice_.has_axis)
    return is_total[:-1]


def _compute_size_roots(problem: Problem) -> Floats:
    """Return the square root of 1 plus the value of each published cell, in units of the mean amount."""
    system, measure = problem.system, problem.measures[-1]
    values = measure.values[: system.published_count].astype(float)
    roots: Floats = np.sqrt(1 + values * system.base_counts.sum() / max(measure.base_values.sum(), 1))
    return roots
