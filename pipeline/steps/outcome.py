"""Checks the protected records themselves, before their counts or sums are published without perturbation."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from geography.arrays import Ints
from pipeline.errors import InputError
from pipeline.model import HOUSEHOLDS, PERSONS, Design
from pipeline.model.records import AMOUNT, COUNT, HOUSEHOLD, Records
from pipeline.steps import exact_marginals
from pipeline.steps.coverage import REMEDY, Coverage, ExactCounts
from pipeline.steps.dominance import CellSums, Contributions
from pipeline.steps.exact_marginals import Marginal
from pipeline.steps.joint_bounds import has_bounded_amount, has_small_count
from pipeline.steps.linked_tables import find_linked_cross
from pipeline.steps.public_use_classes import get_file_marginal, list_checked_columns
from pipeline.steps.related_cross import RelatedCross

_COUNT_REMEDY = f"{REMEDY}. Or publish coarser tables and levels, or declare these counts as an exact invariant"
_SUM_REMEDY = "Add amount_noise, or end with suppress or cellkey"


class ExactMarginal(NamedTuple):
    """Counts of `universe` that a release publishes without perturbation, or sums if `amount` is not empty."""

    universe: str
    amount: str
    marginal: Marginal


def list_published_marginals(
    design: Design, records: Records, coverage: Coverage, magnitude: str | None
) -> list[ExactMarginal]:
    """Return the marginals of the protected `records` in the tables and the public-use file.

    That excludes counts of a sample, and sums of the amount `magnitude` if it is randomised or declared unprotected.
    """
    published, output = [], design.sections.output
    amounts = [] if COUNT in coverage.randomised else [""]
    if magnitude and AMOUNT + magnitude not in coverage.randomised and magnitude not in output.unprotected_columns:
        amounts.append(magnitude)
    for table in design.tables:
        for level, amount in product(table.levels, amounts):
            marginal = exact_marginals.create_marginal(design, table.query.groups, [level])
            published.append(ExactMarginal(table.universe, amount, marginal))
    if output.public_use and "" in amounts:
        published.append(ExactMarginal(PERSONS, "", marginal := get_file_marginal(design, records)))
        if HOUSEHOLD in list_checked_columns(design):
            published += [ExactMarginal(HOUSEHOLDS, "", item) for item in _project_on_households(design, [marginal])]
    return list(dict.fromkeys(published))


def list_exact_marginals(design: Design, published: Sequence[ExactMarginal], coverage: Coverage) -> list[ExactMarginal]:
    """Return what the `published` marginals show of the true records."""
    exact = [item for item in published if item.amount]  # a moved or sampled person's amount is still a true amount
    for groups, levels, universes, _ in coverage.list_exact_counts(design):
        for universe in universes:
            marginals = _list_count_marginals(published, universe)
            projected = exact_marginals.project_marginals(design, marginals, groups, levels)
            exact += [ExactMarginal(universe, "", marginal) for marginal in projected]
    return list(dict.fromkeys(exact))


def validate_published_marginals(
    design: Design,
    records: Records,
    published: Sequence[ExactMarginal],
    coverage: Coverage,
    known: Sequence[ExactMarginal] = (),
) -> None:
    """Raise `InputError` if the `published` marginals, beside the `known` true ones, disclose a count or an amount."""
    min_count, invariants = coverage.min_count, _list_invariant_marginals(design)
    exact = list(dict.fromkeys([*list_exact_marginals(design, published, coverage), *known]))
    parts = coverage.list_exact_counts(design)
    validate_exact_marginals(design, records, exact, min_count, parts if coverage.matched_counts else ())
    for counts in parts:
        if PERSONS not in counts.universes:
            _validate_household_bounds(design, records, _list_count_marginals(published, PERSONS), counts, min_count)
        for universe in counts.universes:
            if not (marginals := _list_count_marginals(published, universe)):
                continue
            declared = invariants if universe == PERSONS else []
            unit_counts = _count_units(design, records, universe)
            if cross := find_linked_cross(design, records, unit_counts, marginals, declared, counts, min_count):
                raise InputError(
                    f"two tables share a randomised level or attribute, and its cells link them to prove a true count "
                    f"below {min_count} of {exact_marginals.describe_marginal(design, cross)}. {_COUNT_REMEDY}"
                )


def validate_exact_marginals(
    design: Design, records: Records, exact: Sequence[ExactMarginal], min_count: int, parts: Sequence[ExactCounts] = ()
) -> None:
    """Raise `InputError` if a count below `min_count`, or a dominated sum, can be derived from `exact`.

    If `parts` together cover the counts in `exact`, each gets its own integer program. One for all would cross every
    area with the attributes that are exact only nationally.
    """
    if counts := [item for item in exact if not item.amount]:
        closed = _close_counts(design, records, counts, min_count)
        for cross in _iterate_crosses(design, closed, parts):
            if has_small_count(cross, records, min_count):
                name = exact_marginals.describe_marginal(design, cross.variables)
                raise InputError(
                    f"the steps leave margins of {name} exact, and with the structural zeros, the bounds or the rules "
                    f"on households they prove a count below {min_count}. {_COUNT_REMEDY}"
                )
    for amount in dict.fromkeys(item.amount for item in exact if item.amount):
        _validate_sums(design, records, [item for item in exact if item.amount == amount], amount)


def _close_counts(
    design: Design, records: Records, exact: Sequence[ExactMarginal], min_count: int
) -> dict[str, list[Marginal]]:
    """Return acyclic marginals of each universe that imply `exact`, or raise `InputError` if one has a small count."""
    hierarchy, closed, invariants = design.hierarchy, {}, _list_invariant_marginals(design)
    for universe in dict.fromkeys([*(item.universe for item in exact), PERSONS]):
        marginals = [item.marginal for item in exact if item.universe == universe]
        declared = invariants if universe == PERSONS else []
        closed[universe] = (
            exact_marginals.close_marginals(hierarchy, [*marginals, *declared]) if marginals else declared
        )
        for name, small_count in _iterate_small_counts(design, records, universe, closed[universe], min_count):
            raise InputError(
                f"the steps leave the counts of {name} exact, and {small_count:,} of them have fewer than "
                f"{min_count} {universe}. {_COUNT_REMEDY}"
            )
    return closed


def _validate_household_bounds(
    design: Design, records: Records, of_persons: Sequence[Marginal], exact: ExactCounts, min_count: int
) -> None:
    """Raise `InputError` if a count of persons, even a randomised one, bounds the `exact` households in its cell."""
    if not (marginals := exact_marginals.project_marginals(design, of_persons, exact.groups, exact.levels)):
        return
    closed = exact_marginals.close_marginals(design.hierarchy, [*marginals, *_list_invariant_marginals(design)])
    for name, small_count in _iterate_small_counts(design, records, PERSONS, closed, min_count):
        raise InputError(
            f"the steps leave the counts of {name} exact for households, and {small_count:,} of those cells have "
            f"fewer than {min_count} persons, so fewer than {min_count} households. {_COUNT_REMEDY}"
        )


def _iterate_small_counts(
    design: Design, records: Records, universe: str, marginals: Sequence[Marginal], min_count: int
) -> Iterator[tuple[str, int]]:
    """Yield the name of each of `marginals` that is no invariant and has cells below `min_count`, and their number."""
    declared = _list_invariant_marginals(design) if universe == PERSONS else []
    for marginal in marginals:
        if exact_marginals.is_implied_by_any(design.hierarchy, marginal, declared):
            continue
        counts = np.bincount(exact_marginals.label_records(records, marginal), _count_units(design, records, universe))
        if small_count := int(np.count_nonzero((counts > 0) & (counts < min_count))):
            yield exact_marginals.describe_marginal(design, marginal), small_count


def _list_count_marginals(published: Sequence[ExactMarginal], universe: str) -> list[Marginal]:
    return [item.marginal for item in published if (item.universe, item.amount) == (universe, "")]


def _iterate_crosses(
    design: Design, closed: Mapping[str, Sequence[Marginal]], parts: Sequence[ExactCounts]
) -> Iterator[RelatedCross]:
    invariants, spine = _list_invariant_marginals(design), design.hierarchy.spine
    if not parts:
        yield RelatedCross(design, closed, invariants)
    for groups, levels, *_ in parts:
        edges = {unit: exact_marginals.project_marginals(design, closed[unit], groups, levels) for unit in closed}
        bound_level = next((level for level in reversed(spine) if level in levels), spine[0])
        yield RelatedCross(design, edges, invariants, bound_level=bound_level)


def _validate_sums(design: Design, records: Records, exact: Sequence[ExactMarginal], amount: str) -> None:
    """A table of households sums the amounts of their members, so it can be differenced with one of persons."""
    for universe in dict.fromkeys(item.universe for item in exact):
        marginals = [item.marginal for item in exact]
        if universe == HOUSEHOLDS:
            marginals = _project_on_households(design, marginals)
        closed = exact_marginals.close_marginals(design.hierarchy, marginals)
        contributions = Contributions.from_records(records, universe, amount)
        for marginal in closed:
            sums = CellSums.from_contributions(contributions, exact_marginals.label_records(records, marginal))
            if dominated_count := np.count_nonzero(sums.compute_deficits() > 0):
                name = exact_marginals.describe_marginal(design, marginal)
                cause = f"its sum discloses a contribution in {dominated_count:,} cells of {name}"
                raise InputError(f"no step randomises {amount}, and {cause}. {_SUM_REMEDY}")
        cross = RelatedCross(design, {PERSONS: closed}, splits_households=universe == PERSONS)
        if has_bounded_amount(cross, records, contributions):
            name = exact_marginals.describe_marginal(design, cross.variables)
            raise InputError(
                f"no step randomises {amount}, and with the structural zeros, the bounds or the rules on households "
                f"its sums disclose a contribution in a cell of {name}. {_SUM_REMEDY}"
            )


def _project_on_households(design: Design, marginals: Sequence[Marginal]) -> list[Marginal]:
    """Return what `marginals` show by the variables that all members of a household share."""
    groups, levels = design.households.detailed.groups, design.hierarchy.levels
    return exact_marginals.project_marginals(design, marginals, groups, levels)


def _list_invariant_marginals(design: Design) -> list[Marginal]:
    return [
        exact_marginals.create_marginal(design, item.query.groups, [item.level]) for item in design.exact_invariants
    ]


def _count_units(design: Design, records: Records, universe: str) -> Ints:
    """Return each record's contribution to the tables of `universe`."""
    counts = records.get_unit_counts(universe)
    return counts if universe == PERSONS else counts * records.mask_rows(design.households.members)
