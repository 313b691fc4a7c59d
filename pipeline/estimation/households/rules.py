"""Compiles the definitions of households to lookup tables, and proves that any estimate of persons can be assigned."""

import math
from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from geography.arrays import Bools, Ints, refine_partition, renumber_labels
from invariants import UNBOUNDED
from pipeline.errors import InputError
from pipeline.estimation.households.state import FIRST_LIMIT, HOUSEHOLDERS, KIND, NOBODY, NONE, Records, Rules
from pipeline.estimation.problem import find_possible_cells
from pipeline.model import Design, Query
from pipeline.model.households import AnyMember, HouseholderCategory, HouseholdSize
from pipeline.model.membership import MAX_MEMBER_COUNT, MemberLimit, list_member_limits
from pipeline.model.queries import Axis

MAX_CELLS = 5_000_000  # of either universe; each cell has an entry in the lookup tables
MAX_LIMITS = 60
_UNMATCHED = -(2**40)  # makes any sum of offsets negative


def build_rules(design: Design, persons: Design, households: Design) -> Rules:
    """Return the rules of `design`, whose projections on the two universes are `persons` and `households`.

    Raises:
        InputError: If some estimate of persons that keeps the invariants could not be assigned to households.
    """
    limits, definitions = list_member_limits(design), design.households
    _validate_sizes(persons, households, limits)
    attributes = [index for index, attribute in enumerate(design.schema.attributes) if attribute.is_of_household]
    household_axes = _build_axes(households.schema.detailed)

    flags = np.zeros(persons.schema.detailed.size, np.int64)
    for counter, query in enumerate([definitions.members, definitions.householders, *(x.persons for x in limits)]):
        if query:
            flags |= _mask_cells(design, query).astype(np.int64) << counter
    offsets, is_fixed = np.zeros(len(flags), np.int64), np.zeros(len(attributes), np.int64)
    for position, attribute in enumerate(households.schema.attributes):
        if isinstance(derivation := definitions.derivations.get(attribute.name), HouseholderCategory):
            categories = derivation.source.map_cells_from(design.schema.detailed)
            offsets += np.where(categories >= 0, categories * household_axes[position, 0], _UNMATCHED)
            is_fixed[position] = True
    offsets *= (flags >> HOUSEHOLDERS) & 1

    limit_attributes = np.array([attributes.index(limit.attribute) for limit in limits], np.int64)
    counter_starts = FIRST_LIMIT + np.searchsorted(limit_attributes, np.arange(len(attributes) + 1))
    bounds = _tabulate_limits(limits, max(households.schema.detailed.shape, default=1))
    is_size = [limit.persons.is_refinement_of(definitions.members) for limit in limits]
    cell_counts = [math.prod(int((groups >= 0).sum()) for groups in limit.persons.groups) for limit in limits]
    declared = [attribute.name not in definitions.derivations for attribute in households.schema.attributes]
    kind_of_cell, kinds = _list_kinds(flags, offsets, _label_atoms(persons, (flags & 1).astype(bool)))
    household_axes = np.column_stack([household_axes, counter_starts[:-1], counter_starts[1:], is_fixed])
    rules = Rules(
        kind_of_cell=kind_of_cell,
        kinds=kinds,
        keys=_map_householders(design, households, flags, offsets),
        fallbacks=np.zeros((0, 3), np.int64),
        person_axes=_build_axes(persons.schema.detailed),
        role_attributes=_find_role_attributes(design, limits),
        household_axes=household_axes,
        limited_axes=household_axes[np.diff(counter_starts) > 0],
        declared_attributes=np.flatnonzero(declared),
        free_attributes=np.flatnonzero(np.array(declared, bool) & (np.diff(counter_starts) == 0)),
        limit_attributes=np.append(np.zeros(FIRST_LIMIT, np.int64), limit_attributes),
        fill_order=FIRST_LIMIT + np.argsort(cell_counts, kind="stable"),
        limits=bounds.transpose(1, 0, 2).astype(np.int32, order="C"),
        max_counts=np.where(bounds < UNBOUNDED, bounds + np.array([0, 1]), 0).max(axis=(1, 2)),
        possible_cells=np.packbits(find_possible_cells(households, households.schema.detailed), bitorder="little"),
        size_counter=FIRST_LIMIT + is_size.index(True) if any(is_size) else NONE,
        householder_count=int(definitions.householders is not None),
    )
    rules = rules._replace(fallbacks=_find_fallbacks(rules, persons, limits))
    if design.housing:
        _validate_housing(design, limits, rules, persons)
    return rules


def create_key_query(design: Design, households: Design) -> Query:
    """Return the finest query of `households` in which each household's cell follows from its householder alone."""
    axes, groups = [], []
    for position, (attribute, signatures) in enumerate(
        zip(households.schema.attributes, _list_signatures(design), strict=True)
    ):
        is_fixed = isinstance(design.households.derivations.get(attribute.name), HouseholderCategory)
        groups.append(np.arange(len(attribute.values)) if is_fixed else renumber_labels(signatures[1]))
        if groups[-1].any():
            axes.append(Axis(attribute.name, position, tuple(map(str, range(groups[-1].max() + 1)))))
    return Query(tuple(axes), tuple(groups))


def _list_kinds(flags: Ints, offsets: Ints, atoms: Ints) -> tuple[Ints, Records]:
    """Return `Rules.kind_of_cell` and `Rules.kinds`, for the fields of `KIND` of each person cell."""
    starts = np.flatnonzero(np.append(True, (np.diff(flags) != 0) | (np.diff(offsets) != 0)))
    labels = refine_partition(renumber_labels(flags[starts]), renumber_labels(offsets[starts]))
    kind_of_cell = 1 + refine_partition(labels.repeat(np.diff(starts, append=len(flags))), atoms + 1).astype(np.int32)
    examples, kinds = np.zeros(kind_of_cell.max() + 1, np.int64), np.zeros(kind_of_cell.max() + 1, KIND)
    examples[kind_of_cell] = np.arange(len(flags))
    kinds["flags"], kinds["offset"], kinds["atom"] = flags[examples], offsets[examples], atoms[examples]
    kinds[NOBODY] = 0, 0, NONE
    return kind_of_cell, kinds


def _list_signatures(design: Design) -> list[tuple[int, Ints]]:
    """Return for each household attribute the counters that count only householders and that its categories fix.

    Each entry has their bit mask, and by category the `KIND.flags` within that mask which its householder must have.
    """
    householders, limits = design.households.householders, list(enumerate(list_member_limits(design), FIRST_LIMIT))
    result = []
    for index, attribute in enumerate(design.schema.attributes):
        mask, signatures = 0, np.zeros(len(attribute.values), np.int64)
        for counter, limit in limits:
            is_exact = limit.attribute == index and (limit.lower == limit.upper).all() and limit.upper.max() <= 1
            if is_exact and householders and limit.persons.is_within(householders):
                mask, signatures = mask | 1 << counter, signatures | limit.lower << counter
        result += [(mask, signatures)] if attribute.is_of_household else []
    return result


def _map_householders(design: Design, households: Design, flags: Ints, offsets: Ints) -> Ints:
    """Return `Rules.keys`. A householder whom no possible household can have gets `NONE`."""
    query, detailed = create_key_query(design, households), households.schema.detailed
    rows = np.flatnonzero(((flags >> HOUSEHOLDERS) & 1 == 1) & (offsets >= 0))
    cells, is_valid = offsets[rows], np.ones(len(rows), bool)
    for attribute, (stride, _), (mask, signatures) in zip(
        households.schema.attributes, _build_axes(detailed), _list_signatures(design), strict=True
    ):
        if mask and not isinstance(design.households.derivations.get(attribute.name), HouseholderCategory):
            distinct, categories = np.unique(signatures, return_index=True)
            positions = np.searchsorted(distinct, flags[rows] & mask) % len(distinct)
            cells, is_valid = (
                cells + stride * categories[positions],
                is_valid & (distinct[positions] == flags[rows] & mask),
            )
    keys, key_cells = np.full(len(flags), NONE, np.int32), query.map_cells_from(detailed)[cells]
    keys[rows] = np.where(is_valid & find_possible_cells(households, query)[key_cells], key_cells, NONE)
    return keys


def _validate_sizes(persons: Design, households: Design, limits: Sequence[MemberLimit]) -> None:
    for name, design in (("persons", persons), ("households", households)):
        if (size := design.schema.detailed.size) > MAX_CELLS:
            raise InputError(
                f"the attributes of {name} cross in {size:,} cells, and with tables of households the limit is "
                f"{MAX_CELLS:,}. Use fewer attributes or coarser categories"
            )
    if len(limits) > MAX_LIMITS:
        raise InputError(f"households have {len(limits)} conditions on members, and the limit is {MAX_LIMITS}")
    if large := [limit.name for limit in limits if limit.lower.max() > MAX_MEMBER_COUNT]:
        raise InputError(f"TopDown cannot guarantee that {large[0]}, with bins above {MAX_MEMBER_COUNT:,}. Drop those")


def _mask_cells(design: Design, query: Query) -> Bools:
    """Return whether the filtered total `query` counts each detailed cell of persons."""
    return query.map_cells_from(design.schema.detailed) >= 0


def _build_axes(detailed: Query) -> Ints:
    sizes = np.array(detailed.shape, np.int64)
    return np.column_stack([detailed.size // np.cumprod(sizes), sizes])


def _tabulate_limits(limits: Sequence[MemberLimit], category_count: int) -> Ints:
    """Return `Rules.limits`."""
    bounds = np.zeros((FIRST_LIMIT + len(limits), category_count, 2), np.int64)
    for row, limit in zip(bounds[FIRST_LIMIT:], limits, strict=True):
        row[: len(limit.lower)] = np.column_stack([limit.lower, limit.upper])
    return bounds


def _label_atoms(persons: Design, is_member: Bools) -> Ints:
    detailed = persons.schema.detailed
    is_used = is_member & find_possible_cells(persons, detailed)
    labels = np.zeros(int(is_used.sum()), np.int64)
    if not len(labels):
        raise InputError("the structural zeros rule out every member of a household. Drop one")
    for query in [exact.query for exact in persons.exact_invariants] + [bound.query for bound in persons.bounds]:
        labels = refine_partition(labels, query.map_cells_from(detailed)[is_used])
    atoms = np.full(detailed.size, NONE, np.int32)
    atoms[is_used] = labels
    return atoms


def _find_role_attributes(design: Design, limits: Sequence[MemberLimit]) -> Ints:
    """Return the attributes of persons that define householders, or else those of declared limits, or else all."""
    indices = [index for index, attribute in enumerate(design.schema.attributes) if not attribute.is_of_household]
    members, householders = design.households.members, design.households.householders
    queries = [householders] if householders else [limit.persons for limit in limits if limit.is_declared]
    is_role = [any((query.groups[index] != members.groups[index]).any() for query in queries) for index in indices]
    return np.flatnonzero(is_role) if any(is_role) else np.arange(len(indices))


def _find_fallbacks(rules: Rules, persons: Design, limits: Sequence[MemberLimit]) -> Ints:
    """Return `Rules.fallbacks`, or raise `InputError` if an atom has no cell that can live alone."""
    capped_counters = sum(
        1 << counter
        for counter, limit in enumerate(limits, FIRST_LIMIT)
        if limit.is_declared and limit.upper.min() < UNBOUNDED
    )
    first_cells = np.full(len(rules.kinds), len(rules.kind_of_cell))
    first_cells[rules.kind_of_cell[::-1]] = np.arange(len(rules.kind_of_cell))[::-1]
    fallbacks = np.full((rules.kinds["atom"].max() + 1, 3), NONE, np.int64)
    find_cell = cache(partial(_find_single_person_cell, rules))
    order = np.argsort(first_cells)
    for cell, (flags, offset, atom) in zip(first_cells[order].tolist(), rules.kinds[order].tolist(), strict=True):
        if atom == NONE:
            continue
        is_householder = (flags >> HOUSEHOLDERS) & 1
        if fallbacks[atom, 2] == NONE and not is_householder and not flags & capped_counters:
            fallbacks[atom, 2] = cell
        may_live_alone = fallbacks[atom, 0] == NONE and is_householder == rules.householder_count and offset >= 0
        if may_live_alone and find_cell(flags, offset) != NONE:
            fallbacks[atom, :2] = cell, find_cell(flags, offset) - offset
    _validate_fallbacks(rules, persons, fallbacks[:, 0], "can live alone")
    return fallbacks


def _find_single_person_cell(rules: Rules, flags: int, offset: int) -> int:
    """Return a possible cell of the household whose only member has these fields of `KIND`, or `NONE`."""
    cells = np.zeros(1, np.int64)
    for stride, size, first, end, is_fixed in rules.household_axes:
        categories = np.array([offset // stride % size]) if is_fixed else np.arange(size)
        for counter in range(first, end):
            count, (lower, upper) = (flags >> counter) & 1, rules.limits[categories, counter].T
            categories = categories[(lower <= count) & (count <= upper)]
        cells = np.add.outer(cells, categories * stride).reshape(-1)
    return int(next(iter(cells[rules.possible_cells[cells >> 3] >> (cells & 7) & 1 == 1]), NONE))


def _validate_fallbacks(rules: Rules, persons: Design, fallbacks: Ints, ability: str) -> None:
    if len(missing := np.flatnonzero(fallbacks == NONE)):
        example = persons.schema.detailed.describe_cell(int(np.argmax(rules.atoms == missing[0])))
        raise InputError(
            f"TopDown cannot guarantee that persons and households agree. An area's estimate may have a person with "
            f"{example}, and the invariants let that person change to no category that {ability}. "
            "Drop or coarsen the exact invariant, bound, structural zero or rule on members that prevents it"
        )


def _validate_housing(design: Design, limits: Sequence[MemberLimit], rules: Rules, persons: Design) -> None:
    """Raise `InputError` unless any household can take a further member, as it must once all units are occupied."""
    assert design.housing
    if (_mask_cells(design, design.housing.residents) != _mask_cells(design, design.households.members)).any():
        raise InputError("housing.residents and data.household_population select different persons. Make them equal")
    # A further member changes neither a declared attribute nor the householder's.
    derivations = [design.households.derivations.get(attribute.name) for attribute in design.schema.attributes]
    changing = [index for index, item in enumerate(derivations) if isinstance(item, HouseholdSize | AnyMember)]
    restrictions = [limit.name for limit in limits if limit.is_declared and limit.attribute in changing]
    for zero in design.zeros:
        filtered = {index: groups >= 0 for index in changing if (groups := zero.query.groups[index]).min() < 0}
        is_of_lone_persons = any(
            isinstance(size := derivations[index], HouseholdSize) and size.lower_bounds[1] == 2 and not mask[1:].any()
            for index, mask in filtered.items()
        )
        if filtered and not is_of_lone_persons:
            restrictions.append(zero.name)
    if restrictions:
        raise InputError(
            "TopDown cannot guarantee both that households fit in the housing units, and this restriction on their "
            f"members: {restrictions[0]}. Drop the restriction, or [housing]"
        )
    _validate_fallbacks(
        rules, persons, rules.fallbacks[:, 2], "is no householder, and that any household can have more of"
    )
