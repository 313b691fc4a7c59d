"""Builds the public problem that estimation solves, from a design and the layout of its measurements."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from geography import Histogram, Level
from geography.arrays import Bools, Ints
from invariants import Constraints, InvariantError, Rule, derive_constraints, implied
from pipeline.errors import InputError, reraise_as_input_error
from pipeline.estimation.prior.hints import Predictor
from pipeline.estimation.structure import PrecisionStructure
from pipeline.estimation.tree import Problem
from pipeline.model import Design, Query
from pipeline.model.invariant import BoundInvariant, ExactInvariant, find_bound_violation
from pipeline.model.measurements import Layout

type _Invariant = ExactInvariant | BoundInvariant
type _Values = Mapping[ExactInvariant, Histogram]


def build_structure(design: Design, queries: Sequence[Query], layouts: Sequence[Layout]) -> PrecisionStructure:
    """Return the structure of the measured `queries` and of the invariants of `design`."""
    weights = np.concatenate([layout.precisions.ravel() for layout in layouts])
    constraints = [invariant.query for invariant in design.leaf_constraints]
    return PrecisionStructure(design.schema.detailed, queries, constraints, weights[weights > 0].min())


def make_problem(
    design: Design,
    structure: PrecisionStructure,
    layouts: Sequence[Layout],
    query_rhos: Mapping[Query, float],
    exact_values: Sequence[Histogram],
) -> Problem:
    """Return the estimation problem, or raise `InputError` if the invariants cannot be guaranteed together.

    Args:
        design: The design on the measured spine.
        structure: The result of `build_structure`.
        layouts: The layout of the measurements at each depth.
        query_rhos: Each measured query's rho, summed over all levels. Only their ratios matter.
        exact_values: The counts of each exact invariant of `design`.
    """
    values, bounds = select_invariants(design, exact_values)
    constraints = derive_limits(design, design.schema.detailed, values, bounds)
    nesting, names = _select_rounding_axes(design, query_rhos), list_invariant_names(values, bounds)
    return Problem(design.hierarchy, structure, layouts, constraints, nesting, _list_predictors(design), names)


def select_invariants(design: Design, exact_values: Sequence[Histogram]) -> tuple[_Values, Sequence[BoundInvariant]]:
    """Return the exact invariants and the bounds to impose: all, or only a linked release's, which implies the rest."""
    values = dict(zip(design.exact_invariants, exact_values, strict=True))
    if linked := find_linked_invariant(design):
        _validate_linked_counts(design, linked, values)
        return {linked: values[linked]}, []
    return values, design.bounds


def list_invariant_names(values: _Values, bounds: Sequence[BoundInvariant]) -> list[str]:
    """Return the names of the invariants that `select_invariants` returned."""
    return [exact.name for exact in values] + [bound.name for bound in bounds]


def derive_limits(design: Design, space: Query, values: _Values, bounds: Sequence[BoundInvariant]) -> Constraints:
    """Return the limits at each depth, on the cells of `space`, which refines the query of every invariant."""
    rules = [_create_exact_rule(design, space, exact, counts.to_dense()) for exact, counts in values.items()]
    rules += [_create_bound_rule(design, space, bound) for bound in bounds]
    with reraise_as_input_error(InvariantError):
        return derive_constraints(design.hierarchy, find_possible_cells(design, space), rules)


def check_public_invariants(design: Design, space: Query) -> list[str]:
    """Raise `InputError` where `derive_limits` would for any records, and return a warning where it would for some."""
    possible, exact_invariants, bounds = find_possible_cells(design, space), design.exact_invariants, design.bounds
    if linked := find_linked_invariant(design):
        exact_invariants, bounds = [linked], []
    exact_rules = [_create_exact_rule(design, space, exact, np.zeros(0, np.int64)) for exact in exact_invariants]
    bound_rules = [_create_bound_rule(design, space, bound) for bound in bounds]
    with reraise_as_input_error(InvariantError):
        variable_count = implied.compute_lookahead_bound(design.hierarchy, possible, bound_rules, exact_rules)
    if variable_count <= implied.MAX_LOOKAHEAD:
        return []
    return [
        f"depending on the exact counts, the invariants need an integer program of up to {variable_count:,} unknowns, "
        f"and above {implied.MAX_LOOKAHEAD:,} the run is refused before any noise. `run --check` decides it"
    ]


def find_possible_cells(design: Design, space: Query) -> Bools:
    """Return whether each cell of `space` has a detailed cell that no structural zero rules out."""
    detailed = design.schema.detailed
    is_possible = np.ones(detailed.shape, bool)
    for zero in design.zeros:
        is_possible[np.ix_(*(groups >= 0 for groups in zero.query.groups))] = False
    if not is_possible.any():
        raise InputError("the structural zeros rule out every cell. Drop one")
    if space is detailed:
        return is_possible.reshape(-1)
    result = np.zeros(space.size + 1, bool)  # the last entry stands for the cells that `space` filters out
    result[space.map_cells_from(detailed)[is_possible.reshape(-1)]] = True
    return result[:-1]


def _create_exact_rule(design: Design, space: Query, exact: ExactInvariant, counts: Ints) -> Rule:
    depth = design.hierarchy.get_depth(exact.level.name)
    return Rule(exact.name, depth, exact.query.map_cells_from(space), counts, counts)


def _create_bound_rule(design: Design, space: Query, bound: BoundInvariant) -> Rule:
    depth, limits = len(design.hierarchy.spine) - 1, bound.get_bounds(design.hierarchy.finest)
    return Rule(bound.name, depth, bound.query.map_cells_from(space), *limits)


def _iterate_other_invariants(design: Design, linked: ExactInvariant) -> Iterator[tuple[_Invariant, Level | None]]:
    """Yield each invariant besides `linked`, with the nesting of the areas of `linked` in its level, if they nest."""
    for exact in design.exact_invariants:
        if exact is not linked:
            yield exact, design.hierarchy.nest_level(linked.level, exact.level)
    for bound in design.bounds:
        yield bound, design.hierarchy.nest_level(linked.level, design.hierarchy.finest)


def find_linked_invariant(design: Design) -> ExactInvariant | None:
    """Return the first invariant with a linked release, if any. Raise `InputError` unless it implies all others."""
    if not (linked := next(iter(design.linked_invariants), None)):
        return None
    for other, nested in _iterate_other_invariants(design, linked):
        if nested is None or not linked.query.is_refinement_of(other.query):
            raise InputError(
                f"TopDown cannot guarantee both: {linked.name}; {other.name}. The second must follow from the first. "
                "Hold more of the earlier release, or drop the second"
            )
    return linked


def _validate_linked_counts(design: Design, linked: ExactInvariant, values: _Values) -> None:
    """Raise `InputError` if the `linked` counts violate another invariant: they are protected counts, so they can."""
    counts, finest = values[linked], design.hierarchy.finest
    for other, nested in _iterate_other_invariants(design, linked):
        assert nested is not None
        sums = counts.project_cells(other.query.map_cells_from(linked.query), other.query.size).aggregate_leaves(nested)
        if (
            len(sums.subtract_counts(values[other]).counts)
            if isinstance(other, ExactInvariant)
            else find_bound_violation(other, sums, finest)
        ):
            raise InputError(f"the earlier release does not keep the invariant: {other.name}. Drop it")
    if len(excluded := counts.cells[~find_possible_cells(design, linked.query)[counts.cells]]):
        cell = linked.query.describe_cell(int(excluded.min()))
        raise InputError(f"the earlier release has people with {cell}, whom the structural zeros rule out. Drop one")


def _list_predictors(design: Design) -> list[Predictor]:
    """Return the size predictors by priority: a bound's units for its cells, the size hint, and the leaf count."""
    detailed = design.schema.detailed
    bounds = [(bound.query.map_cells_from(detailed) >= 0, bound.unit_counts) for bound in design.bounds]
    bounds.sort(key=lambda bound: bound[0].sum())
    all_cells = np.ones(detailed.size, bool)
    hinted = [(all_cells, design.unit_counts[hint])] if (hint := design.sections.geography.size_hint) else []
    leaves = all_cells, np.ones(len(design.hierarchy.finest), np.int64)
    return [*(bound for bound in bounds if not bound[0].all()), *hinted, *bounds, leaves]


def _select_rounding_axes(design: Design, query_rhos: Mapping[Query, float]) -> list[Ints]:
    """Return the axes of the well-measured marginals, shortest first. Rounding preserves the sums along them."""
    schema = design.schema
    marginals = [query for query in query_rhos if 1 < query.size < schema.detailed.size]
    marginals = marginals or [query for query in query_rhos if query.size == schema.detailed.size] or [schema.detailed]
    axis_names = (axis.name for query in (*marginals, *(table.query for table in design.tables)) for axis in query.axes)
    axis_rhos = {
        axis: sum(query_rhos.get(query, 0) for query in marginals if query.is_refinement_of(axis))
        for axis in map(schema.parse_query, dict.fromkeys(name for name in axis_names if name in schema))
    }
    selected = (axis for axis, rho in axis_rhos.items() if 5 * rho >= max(axis_rhos.values()))
    return [axis.map_cells_from(schema.detailed) for axis in sorted(selected, key=lambda axis: axis.size)]
