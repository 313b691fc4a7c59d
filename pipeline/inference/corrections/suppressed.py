"""The feasible interval of each suppressed cell, by linear programming over all published tables together."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy import sparse
from scipy.optimize import linprog
from scipy.sparse.csgraph import connected_components

from geography.arrays import Floats, Ints
from geography.lazy_histogram import LazyHistogram
from pipeline.errors import InputError, VerificationError
from pipeline.inference.estimates import Estimates, build_rows, label_cells
from pipeline.inference.selection import select_table
from pipeline.release.reader import ReleaseReader
from pipeline.runtime.paths import StrPath
from pipeline.verification.additivity import Relations
from pipeline.verification.properties import MIN_NULL_COUNT
from pipeline.verification.suppression import Equations, Terms

_MAX_WORK = 5_000_000  # the sum, over the requested nulls, of the unknowns that are linked to each
_TOLERANCE = 1e-6


def bound_suppressed_cells(
    release: StrPath, table: str, *, level: str | None = None, areas: Sequence[str] | str = (), sums: bool = False
) -> Estimates:
    """Return the least and the greatest value that the published tables allow in each null of `table`.

    The bounds are certain, so their confidence is 1. Without a published total above it, a null has no upper bound.

    Args:
        release: A release by `suppress`, or a copy of its public directory.
        table: The name of a table.
        level: One of its levels. Defaults to the first.
        areas: Area codes. Defaults to all areas of `level`.
        sums: Whether to bound the sums instead of the counts.
    """
    reader = ReleaseReader.from_directory(Path(release))
    if reader.properties.nulls not in MIN_NULL_COUNT:
        raise InputError(f"{release}: was made by {reader.manifest.method}, and this needs exact tables from suppress")
    if sums and not reader.properties.sums:
        raise InputError(f"{release}: publishes no sums. Drop sums=True")
    selected, selected_level, selected_areas = select_table(reader.design, table, level, areas)
    min_value = 0 if sums else MIN_NULL_COUNT[reader.properties.nulls]
    equations, marginals = Equations(min_value), []
    relations = Relations[Terms](reader.design.hierarchy, equations.add_residual, sums)
    for other in reader.design.tables:
        values = reader.read_measures(other)[sums]
        terms = {key: equations.add_cells(other.name, key, LazyHistogram.from_histogram(values[key])) for key in values}
        marginals.append(relations.check_within_table(other.name, other, terms))
        if other is selected:
            cells = terms[selected_level].slice_areas(0, len(selected_level))
            is_requested = (cells.variables >= 0) & np.isin(cells.areas, selected_areas)
    relations.check_between_tables(marginals)
    matrix, totals = equations.pop_system()
    low, high = (
        _bound_unknowns(sparse.csc_array(matrix, dtype=float), totals, cells.variables[is_requested]) + min_value
    )
    axes = {axis.name: labels for axis, labels in zip(selected.query.axes, selected.labels, strict=True)}
    labels = label_cells(selected_level, cells.areas[is_requested], axes, cells.cells[is_requested])
    rows = build_rows(labels, low=low, high=high, lower_bound=low, upper_bound=high)
    scope = ", for the records after the earlier steps" if len(reader.manifest.steps) > 1 else ""
    return Estimates(rows.sort("geocode", maintain_order=True), f"Feasible intervals by linear programming{scope}", 1.0)


def _bound_unknowns(matrix: sparse.csc_array, totals: Ints, indices: Ints) -> Floats:
    """Return integer bounds, of shape [2, index], on `x[indices]` where `matrix @ x = totals` and x >= 0."""
    graph = sparse.block_array([[None, matrix], [matrix.T, None]], format="csr")
    row_components, components = np.split(connected_components(graph, directed=False)[1], [len(totals)])
    if (work := int(np.bincount(components)[components[indices]].sum())) > _MAX_WORK:
        cause = f"the {len(indices):,} nulls need linear programs with {work:,} unknowns in all"
        raise InputError(f"{cause}, and the limit is {_MAX_WORK:,}. Ask for fewer areas")
    bounds = np.zeros((2, len(indices)))
    for component in np.unique(components[indices]):
        rows, columns = np.flatnonzero(row_components == component), np.flatnonzero(components == component)
        block, can_be_zero = matrix[:, columns][rows], np.zeros(len(columns), bool)
        for position in np.flatnonzero(components[indices] == component):
            is_target = columns == indices[position]
            for side, sign in [(1, -1)] if can_be_zero[is_target][0] else [(1, -1), (0, 1)]:
                result = linprog(sign * is_target, A_eq=block, b_eq=totals[rows])
                if result.status not in (0, 3):
                    raise VerificationError(f"the tables' linear program has no solution: {result.message}")
                bounds[side, position] = sign * np.ceil(result.fun - _TOLERANCE) if result.success else np.inf
                can_be_zero |= result.success and result.x < _TOLERANCE
    return bounds + 0.0
