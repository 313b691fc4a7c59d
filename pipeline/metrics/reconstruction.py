"""Reconstructs the records of an area from its published cells alone, with CP-SAT."""

from collections.abc import Sequence

import numpy as np
lazy from ortools.sat.python import cp_model

from geography import Histogram, Level
from geography.arrays import Ints
from invariants.repair import solve_within_limit
from pipeline.model import NULL, Query, Table
from pipeline.release.published import PublishedTables

MAX_RECORD_TYPES = 200_000
_MAX_VARIABLES = 2_000  # per area; the record types with most support are kept
_DETERMINISTIC_TIME_LIMIT = 1.0  # per area


def reconstruct_records(
    published: PublishedTables, tables: Sequence[Table], query: Query, level: Level, areas: Ints
) -> Histogram:
    """Return, for each of `areas`, the counts of `query` whose `tables` are nearest to the published ones in L1.

    Each cell of `query` is one record type, and `query` must refine the query of every table.
    """
    properties, offset, incidence = published.properties, 0, []
    for table in tables:
        is_counted = (cells := table.query.map_cells_from(query)) >= 0
        starts, ones = np.append(0, np.cumsum(is_counted)), np.ones(is_counted.sum(), np.int64)
        one_hot = table.add_margins(Histogram(starts, cells[is_counted].astype(np.int32), ones, table.query.size))
        incidence.append((one_hot.areas, one_hot.cells + offset))
        offset += table.size
    types, cells = map(np.concatenate, zip(*incidence, strict=True))  # record type `types[i]` counts in `cells[i]`
    is_possible = ~np.any([query.mask_cells_within(zero.query) for zero in published.design.zeros], axis=0)
    null_ranges = {"suppressed": (1, 2**40), "suppressed or empty": (0, 2**40), "withheld": (0, 2**40)}
    null_range = null_ranges.get(properties.nulls, (0, max(properties.threshold - 1, 0)))
    table_counts, results = [published.cells(table)[level].take_areas(areas) for table in tables], []
    for index in range(len(areas)):
        values = np.concatenate([counts.slice_areas(index, index + 1).to_dense()[0] for counts in table_counts])
        lower, upper = (np.where(values == NULL, bound, values) for bound in null_range)
        # Removing a record lowers the residual of each of its zero cells, and can raise it only in its positive cells.
        conflicts, support = (np.bincount(types, mask[cells], query.size) for mask in (upper <= 0, lower > 0))
        is_exact = properties.additive and properties.multiple_of == 1
        candidates = np.flatnonzero(is_possible & (conflicts == 0 if is_exact else conflicts < support))
        candidates = np.sort(candidates[np.argsort((conflicts - support)[candidates], kind="stable")[:_MAX_VARIABLES]])
        is_used = np.isin(types, candidates)
        solution = _solve_l1(np.searchsorted(candidates, types[is_used]), cells[is_used], len(candidates), lower, upper)
        results.append(Histogram.from_keys(candidates, solution, 1, query.size))
    return Histogram.from_chunks(results)


def _solve_l1(variable_indices: Ints, cells: Ints, variable_count: int, lower: Ints, upper: Ints) -> Ints:
    """Return non-negative integers that minimise the total distance of the cell sums from [`lower`, `upper`].

    Variable `variable_indices[i]` is a term of the sum for `cells[i]`.
    """
    model, max_count = cp_model.CpModel(), int(lower.max(initial=1)) + 1
    variables = [model.new_int_var(0, max_count, "") for _ in range(variable_count)]
    terms_by_cell: dict[int, list[cp_model.IntVar]] = {}
    for index, cell in zip(variable_indices.tolist(), cells.tolist(), strict=True):
        terms_by_cell.setdefault(cell, []).append(variables[index])
    residuals = []
    for cell, terms in terms_by_cell.items():
        total = cp_model.LinearExpr.sum(terms)
        if upper[cell] > 0:
            deficit, excess = model.new_int_var(0, max_count, ""), model.new_int_var(0, max_count * len(terms), "")
            model.add_linear_constraint(total + deficit - excess, int(lower[cell]), int(upper[cell]))
            total = deficit + excess
        residuals.append(total)
    model.minimize(cp_model.LinearExpr.sum(residuals))
    solver = solve_within_limit(model, _DETERMINISTIC_TIME_LIMIT)
    return np.array([solver.value(variable) for variable in variables], np.int64)
