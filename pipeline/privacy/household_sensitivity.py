"""The sensitivity of a query of households to one changed person record, from the definitions of its attributes.

A valid dataset stays valid only if the person who leaves a household is not its householder, or is its only member.
The household keeps its declared attributes and its householder's, so only its size and `any_member` attributes can
change. That is a *transition* between two cells, and entering a household is the reverse of one. A changed record
makes one of each, or else changes a single household. docs/reference/privacy.md lists the resulting cases.

A declared attribute with rules on members is the exception: a move can force it to change in the other members'
records, in both households. Structural zeros and invariants only exclude datasets, so they are ignored.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from pipeline.model import Design, Query
from pipeline.model.households import AnyMember, HouseholderCategory, HouseholdSize
from pipeline.privacy.mechanisms import Sensitivity

type _Cell = tuple[int, ...] | None  # the group of each size and `any_member` attribute; None if it is not counted
type _Transition = tuple[_Cell, _Cell]  # from a household's cell to its cell with one member fewer
_ONE_HOUSEHOLD = Sensitivity(l1=2, l2_squared=2, l_infinity=1)
# The lowest bit of a person's flags marks a householder, or any member if the config defines no householder.
# Each further bit marks a match of one `any_member` attribute.
_IS_FIRST = 1


def compute_household_sensitivity(design: Design, query: Query) -> Sensitivity:
    """Return the sensitivity of `query`, which counts the households of `design`, at a level with several areas."""
    sizes, matches, sources = [], [], []
    for axis in query.axes:
        groups = query.groups[axis.attribute].tolist()
        name = design.schema.attributes[axis.attribute].name
        if design.sections.attributes[name].members:
            return Sensitivity(l1=4, l2_squared=8, l_infinity=2, per_household=_ONE_HOUSEHOLD)
        match design.households.derivations.get(name):
            case HouseholdSize(lower_bounds):
                sizes.append((lower_bounds.tolist(), groups))
            case AnyMember(persons):
                matches.append((persons, groups))
            case HouseholderCategory(source):
                sources.append((source, groups))
    # Two households can make the same transition only if a group has sizes on both sides of another group.
    is_ordered = all(len(list(groupby(groups))) == len(set(groups)) for _, groups in sizes)
    l2_squared = 2
    for transitions in _iterate_transitions(design, sizes, matches, sources):
        l2_squared = max(l2_squared, _compute_max_norm(transitions))
        if l2_squared == (6 if is_ordered else 8):
            break
    if l2_squared == 2:
        return Sensitivity(l1=2, l2_squared=2, l_infinity=1, per_household=_ONE_HOUSEHOLD)
    return Sensitivity(l1=4, l2_squared=l2_squared, l_infinity=2, per_household=_ONE_HOUSEHOLD)


def _compute_max_norm(transitions: set[_Transition]) -> int:
    """Return the largest squared L2 norm of one of `transitions` and the reverse of one, in any two areas."""
    counted = {transition for transition in transitions if None not in transition}
    if any((target, source) in counted for source, target in counted):
        return 8
    if {source for source, _ in counted} & {target for _, target in counted}:
        return 6
    appearing = {target for source, target in transitions if source is None}
    vanishing = {source for source, target in transitions if target is None}
    if any(source in appearing or target in vanishing for source, target in counted):
        return 5
    return 4 if counted or appearing & vanishing else 2


def _iterate_transitions(
    design: Design,
    sizes: Sequence[tuple[list[int], list[int]]],
    matches: Sequence[tuple[Query, list[int]]],
    sources: Sequence[tuple[Query, list[int]]],
) -> Iterator[set[_Transition]]:
    """Yield the transitions within each cell of the householder's attributes, of households up to increasing sizes."""

    def find_cell(size: int, flags: int) -> _Cell:
        cell = [groups[sum(size >= bound for bound in bounds) - 1] for bounds, groups in sizes]
        cell += [groups[flags >> bit & 1] for bit, (_, groups) in enumerate(matches, 1)]
        return None if -1 in cell else tuple(cell)

    first_flags_by_cell, other_flags = _list_flags(design, [persons for persons, _ in matches], sources)
    # Further members match nothing new, so only the sizes at the edges of bins differ after the first few.
    edges = {size for bounds, _ in sizes for bound in bounds[1:] for size in (bound - 1, bound)}
    for first_flags in first_flags_by_cell:
        transitions = set[_Transition]((find_cell(1, flags), None) for flags in first_flags) - {(None, None)}
        household_flags = set(first_flags)
        for size in sorted(edges.union(range(1, len(matches) + 3))):
            pairs = {(flags | other, flags) for flags in household_flags for other in other_flags}
            cells = ((find_cell(size + 1, larger), find_cell(size, smaller)) for larger, smaller in pairs)
            transitions |= {(source, target) for source, target in cells if source != target}
            household_flags = {larger for larger, _ in pairs}
            yield transitions


def _list_flags(
    design: Design, matches: Sequence[Query], sources: Sequence[tuple[Query, list[int]]]
) -> tuple[set[frozenset[int]], set[int]]:
    """Return the flags that a lone member can have in each cell of the householder, and those of further members."""
    households = design.households
    filters = [households.householders or households.members, *matches]
    flag_sets = {frozenset([2 ** len(filters) - 1])}  # one for each cell of the attributes so far, without repeats
    all_flags = {2 ** len(filters) - 1}
    for attribute, members in enumerate(households.members.groups):
        flags_by_cell = defaultdict[tuple[int, ...], set[int]](set)
        for category in np.flatnonzero(members >= 0):
            cell = tuple(
                groups[index] if (index := source.groups[attribute][category]) >= 0 else -1
                for source, groups in sources
                if source.axes[0].attribute == attribute
            )
            flags_by_cell[cell].add(
                sum(1 << bit for bit, q in enumerate(filters) if q.groups[attribute][category] >= 0)
            )
        all_flags = {left & right for left in all_flags for right in set().union(*flags_by_cell.values())}
        flag_sets = {
            frozenset(left & right for left in flag_set for right in flags)
            for flag_set in flag_sets
            for cell, flags in flags_by_cell.items()
            if -1 not in cell
        }
    first_flags = {frozenset(flags for flags in flag_set if flags & _IS_FIRST) for flag_set in flag_sets}
    return first_flags, {flags for flags in all_flags if not (households.householders and flags & _IS_FIRST)}
