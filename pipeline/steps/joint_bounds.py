"""Finds the small counts and the amounts that exact marginals disclose together with the public relations.

The unknowns are the persons and the households, or the sums, in each cell of a `RelatedCross`.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
lazy from scipy import sparse

from geography.arrays import Bools, Floats, Ints
from invariants import UNBOUNDED
from pipeline.model import HOUSEHOLDS, PERSONS, Query
from pipeline.model.membership import MAX_MEMBER_COUNT
from pipeline.model.records import HOUSEHOLD, Records
from pipeline.steps import exact_marginals
from pipeline.steps.count_program import CountProgram
from pipeline.steps.dominance import CellSums, Contributions, has_bounded_contribution
from pipeline.steps.exact_marginals import Marginal
from pipeline.steps.related_cross import RelatedCross, Stratum
from pipeline.steps.witness_solver import Constraints

type _AreaBounds = list[tuple[Query, Ints, Ints]]  # each bound invariant, with its lower and upper bound by area


class _MemberBound(NamedTuple):
    """`sign` * (a household's members in `persons` - `factors`) is its *slack*, and at least 0.

    A slack `is_unknown` unless the opposite bound fixes it, it repeats a count, or its bound is arbitrary.
    """

    persons: Query
    sign: int
    factors: Ints
    is_unknown: Bools


def has_small_count(cross: RelatedCross, records: Records, min_count: int) -> bool:
    """Whether a reader can prove that a cell with fewer than `min_count` units is not empty.

    The slack of a bound on members counts as a cell: 11 persons in 10 households prove one household of two.
    """
    if not cross.has_relations:
        return False
    counts, max_size, area_bounds = {PERSONS: records.counts}, MAX_MEMBER_COUNT, _list_area_bounds(cross)
    is_small = _mask_small_cells(cross.label_records(records), records.counts, min_count)
    if cross.has_households:
        counts[HOUSEHOLDS] = records.get_unit_counts(HOUSEHOLDS) * records.mask_rows(cross.design.households.members)
        labels = exact_marginals.label_records(records, cross.household_marginal)
        is_small |= _mask_small_cells(labels, counts[HOUSEHOLDS], min_count)
        max_size += int(np.bincount(records.arrays[HOUSEHOLD], records.counts).max())
        for persons, sign, factors, is_unknown in _iterate_member_bounds(
            cross, records.categories, len(records), max_size
        ):
            if is_unknown.any():
                slacks = sign * (records.counts * records.mask_rows(persons) - factors * counts[HOUSEHOLDS])
                is_small |= is_unknown & _mask_small_cells(labels, slacks, min_count)

    def is_disclosive(stratum: Stratum) -> bool:
        true_counts = {
            unit: np.bincount(stratum.row_cells, values[stratum.rows], stratum.cell_count)
            for unit, values in counts.items()
        }
        solution, public, published = _list_count_constraints(cross, stratum, true_counts, max_size, area_bounds)
        return CountProgram(solution, public, published, min_count).has_small_count(exempts_public=stratum.is_complete)

    return cross.has_disclosure(records, is_small, is_disclosive)


def has_bounded_amount(cross: RelatedCross, records: Records, contributions: Contributions) -> bool:
    """Whether one contributor can bound the value of another by the sums of the marginals, against the p% rule."""
    if not cross.has_relations:
        return False
    cells, area_bounds = cross.label_records(records), _list_area_bounds(cross)
    is_dominated = (CellSums.from_contributions(contributions, cells).compute_deficits() > 0)[cells]

    def is_disclosive(stratum: Stratum) -> bool:
        sums = CellSums.from_contributions(contributions.take_rows(stratum.rows), stratum.row_cells, stratum.cell_count)
        blocks = [_create_sums(stratum.label_cells(edge), stratum.cell_count) for edge in cross.edges[PERSONS]]
        for query, _, upper in area_bounds:
            if cross.query.is_refinement_of(query):  # the sum of the cells that can have no person is 0
                is_empty = stratum.mask_cells(query) & (upper[stratum.areas[cross.bound_level]] == 0)
                blocks.append(_create_sums(np.zeros(stratum.cell_count, np.int64), stratum.cell_count, is_empty))
        return has_bounded_contribution(sparse.vstack(blocks, format="csr"), sums)

    return cross.has_disclosure(records, is_dominated, is_disclosive)


def _list_count_constraints(
    cross: RelatedCross, stratum: Stratum, true_counts: Mapping[str, Floats], max_size: int, area_bounds: _AreaBounds
) -> tuple[Floats, list[Constraints], list[Constraints]]:
    """Return the true persons, households and slacks, the public constraints, and those of the marginals."""
    solution, household_cells = true_counts[PERSONS], stratum.label_cells(cross.household_marginal)
    examples = np.unique(household_cells, return_index=True)[1]  # a cell of persons for each cell of households
    public = []
    if cross.has_households:
        solution = np.append(solution, np.bincount(household_cells, true_counts[HOUSEHOLDS]))
        categories, blocks, masks = [values[examples] for values in stratum.categories], [], []
        for persons, sign, factors, is_unknown in _iterate_member_bounds(cross, categories, len(examples), max_size):
            is_counted = stratum.mask_cells(persons)
            members = _create_sums(household_cells, len(solution), is_counted)
            limits = _create_sums(np.arange(len(examples)), len(solution), factors, stratum.cell_count)
            can_bind = factors > 0 if sign > 0 else is_unknown | (np.bincount(household_cells, is_counted) > 0)
            blocks.append(sign * (members - limits)[can_bind])
            masks.append(is_unknown[can_bind])
        slacks, is_unknown = sparse.vstack(blocks, format="csr"), np.concatenate(masks)
        # Where the records break a declared rule, it is relaxed just enough to admit them.
        minima = (slacks @ solution).clip(max=0)
        solution = np.append(solution, (slacks @ solution - minima)[is_unknown])
        matrix = sparse.hstack([slacks, -sparse.eye_array(len(minima), format="csr")[:, is_unknown]], format="csr")
        public.append(Constraints(matrix, minima, np.where(is_unknown, minima, np.inf)))

    def fix_marginal(marginal: Marginal, unit: str) -> Constraints:
        labels = stratum.label_cells(marginal)
        if unit == HOUSEHOLDS:
            sums = _create_sums(labels[examples], len(solution), first_column=stratum.cell_count)
        else:
            sums = _create_sums(labels, len(solution))
        return Constraints(sums, sums @ solution, sums @ solution)

    public += [fix_marginal(marginal, PERSONS) for marginal in cross.declared]
    for query, lower, upper in area_bounds:
        areas, labels = np.unique(stratum.areas[cross.bound_level], return_inverse=True)
        sums = _create_sums(labels, len(solution), stratum.mask_cells(query))
        public.append(Constraints(sums, lower[areas], np.where(upper[areas] < UNBOUNDED, upper[areas], np.inf)))
    return solution, public, [fix_marginal(edge, unit) for unit, edges in cross.edges.items() for edge in edges]


def _iterate_member_bounds(
    cross: RelatedCross, categories: Sequence[Ints], length: int, max_size: int
) -> Iterator[_MemberBound]:
    """Yield the bounds on the households of `length` cells or records, which have `categories` by attribute."""
    households, ones = cross.design.households, np.ones(length, np.int64)
    ranges = [(households.members, ones, max_size * ones)]
    ranges += [(households.householders, ones, ones)] if households.householders else []
    for limit in cross.limits:
        indices = categories[limit.attribute]
        ranges.append((limit.persons, limit.lower[indices], limit.upper.clip(max=max_size)[indices]))
    for persons, lower, upper in ranges:
        yield _MemberBound(persons, 1, lower, (lower > 0) & (lower < upper))
        yield _MemberBound(persons, -1, upper, (lower < upper) & (upper < max_size))


def _list_area_bounds(cross: RelatedCross) -> _AreaBounds:
    pairs = ((bound.query, bound.get_bounds(cross.bound_level)) for bound in cross.design.bounds)
    return [(query, lower[:, 0], upper[:, 0]) for query, (lower, upper) in pairs]


def _create_sums(
    labels: Ints, column_count: int, weights: Ints | Bools | int = 1, first_column: int = 0
) -> sparse.csr_array:
    """Return the matrix that sums the columns from `first_column` by their `labels`, with `weights`."""
    entries = np.ones(len(labels)) * weights, (labels, first_column + np.arange(len(labels)))
    return sparse.csr_array(entries, (labels.max() + 1, column_count))


def _mask_small_cells(cells: Ints, counts: Ints, min_count: int) -> Bools:
    """Return whether each record is in a cell with a count above 0 and below `min_count`."""
    totals = np.bincount(cells, counts)
    return ((totals > 0) & (totals < min_count))[cells]
