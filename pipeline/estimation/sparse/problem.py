"""Builds the public problem of the `entropic` estimator. Nothing in it has a value for every area and cell."""

from collections.abc import Sequence

import numpy as np

from geography import Histogram
from geography.arrays import Ints
from invariants.rounding import PartitionChain
from pipeline.estimation.problem import derive_limits, find_possible_cells, list_invariant_names, select_invariants
from pipeline.estimation.sparse.atoms import Atoms, BoundedAtoms, ExactAtoms
from pipeline.estimation.sparse.batch import SparseQueries
from pipeline.estimation.sparse.effort import Effort
from pipeline.estimation.sparse.tree import SparseProblem
from pipeline.model import Design, Query
from pipeline.model.cell_maps import refine_queries
from pipeline.model.invariant import ExactInvariant
from pipeline.model.measurements import Layout


def find_determining_invariant(design: Design) -> ExactInvariant | None:
    """Return an exact invariant of every person in every leaf that implies all other invariants, if there is one."""
    others = _list_queries(design)
    for exact in design.linked_invariants[:1] or design.exact_invariants:
        is_complete = exact.level is design.hierarchy.finest and all(groups.min() >= 0 for groups in exact.query.groups)
        if is_complete and all(map(exact.query.is_refinement_of, others)):
            return exact
    return None


def find_invariant_query(design: Design) -> Query:
    """Return the coarsest query that refines those of all exact invariants and bounds."""
    if determining := find_determining_invariant(design):
        return determining.query
    return refine_queries(design.schema.detailed, _list_queries(design))


def make_sparse_problem(
    design: Design,
    measured: Sequence[Query],
    column_offsets: Ints,
    layouts: Sequence[Layout],
    exact_values: Sequence[Histogram],
    effort: Effort,
) -> SparseProblem:
    """Return the problem, or raise `InputError` if the invariants cannot be guaranteed together.

    `measured` and `column_offsets` are as in `SparseQueries`, and the other arguments as in `make_problem`.
    """
    hierarchy, detailed, space = design.hierarchy, design.schema.detailed, find_invariant_query(design)
    values, bounds = select_invariants(design, exact_values)
    atoms: list[Atoms]
    if determining := find_determining_invariant(design):
        leaves = values[determining]
        counts = [*(leaves.aggregate_leaves(level) for level in hierarchy.spine[:-1]), leaves]
        atoms, is_allowed = list(map(ExactAtoms, counts)), counts[0].to_dense()[0] > 0
    else:
        constraints = derive_limits(design, space, values, bounds)
        atoms = [BoundedAtoms(limits, PartitionChain.from_system(limits.system, [])) for limits in constraints]
        atom_of_cell = constraints[0].system.atom_of_cell
        is_allowed = (atom_of_cell >= 0) & (constraints[0].upper[0, atom_of_cell] > 0)
    root_cells = np.flatnonzero(find_possible_cells(design, detailed) & is_allowed[space.map_cells_from(detailed)])
    queries = SparseQueries(detailed, space, measured, column_offsets, [table.query for table in design.tables])
    names = list_invariant_names(values, bounds)
    return SparseProblem(
        hierarchy, queries, layouts, atoms, root_cells.astype(np.int32), _get_hints(design), names, effort
    )


def _list_queries(design: Design) -> list[Query]:
    return [exact.query for exact in design.exact_invariants] + [bound.query for bound in design.bounds]


def _get_hints(design: Design) -> Ints:
    """Return the size hint of each leaf, or else the most numerous units of any bound, or else 1."""
    if hint := design.sections.geography.size_hint:
        return design.unit_counts[hint]
    ones = np.ones(len(design.hierarchy.finest), np.int64)
    return max((bound.unit_counts for bound in design.bounds), key=np.sum, default=ones)
