"""What the public definitions of household attributes imply for tables, such as no child where `has_child` is no."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from geography.arrays import Bools
from pipeline.errors import InputError
from pipeline.model import Design, Query
from pipeline.model.excluded_cells import find_excluded_cells
from pipeline.model.membership import MemberLimit, list_householder_limits, list_member_limits
from pipeline.model.queries import list_used_attributes
from pipeline.model.table import MAX_TABLE_CELLS


class PossibleCells(NamedTuple):
    """Whether a person can be in each cell of `query`, which has no filter."""

    query: Query
    mask: Bools


def mask_possible_query_cells(design: Design, query: Query, *, with_declared: bool = False) -> Bools:
    """Return whether the structural zeros and `find_possible_cells` allow a person in each cell of `query`."""
    possible = find_possible_cells(design, [query], with_declared=with_declared)
    cross = design.schema.find_common_refinement([query, possible.query])
    cells = query.map_cells_from(cross)[possible.mask[possible.query.map_cells_from(cross)]]
    is_defined = np.bincount(cells[cells >= 0], minlength=query.size) > 0
    result: Bools = is_defined & (find_excluded_cells(query, design, jointly=True) < 0)
    return result


def find_possible_cells(design: Design, queries: Sequence[Query], *, with_declared: bool = False) -> PossibleCells:
    """Return the combinations of the attributes of `queries` that the definitions of those of households allow.

    `with_declared` adds the config's `members`, which only TopDown checks against the records.
    """
    schema, members, attributes = design.schema, design.households.members, list_used_attributes(queries)
    limits = [*list_member_limits(design), *list_householder_limits(design, schema.detailed)]
    limits = [limit for limit in limits if limit.attribute in attributes and (with_declared or not limit.is_declared)]
    if not limits:
        return PossibleCells(schema.parse_query("total"), np.ones(1, bool))
    if householders := design.households.householders:
        ones = np.ones_like(limits[0].lower)
        limits = [*limits, MemberLimit("one householder", householders, limits[0].attribute, ones, ones)]
    names = dict.fromkeys(schema.attributes[limit.attribute].name for limit in limits)
    zeros = [zero.query for zero in design.zeros]
    cross = schema.find_common_refinement(
        [*map(schema.parse_query, names), *(limit.persons for limit in limits), *zeros]
    )
    if cross.size > MAX_TABLE_CELLS:
        cause = f"the definitions of {', '.join(names)} and the structural zeros cross to {cross.size:,} cells"
        raise InputError(f"{cause}, and the limit is {MAX_TABLE_CELLS:,}. Publish fewer household attributes")
    of_households = {index for index, attribute in enumerate(schema.attributes) if attribute.is_of_household}
    households = cross.keep_attributes(of_households)
    persons = cross.keep_attributes(set(range(len(schema.attributes))) - of_households)
    cross = Query((*households.axes, *persons.axes), cross.groups)
    is_allowed = np.ones((households.size, persons.size), bool)
    for zero in zeros:
        is_allowed &= ~cross.mask_cells_within(zero).reshape(is_allowed.shape)
    is_allowed &= _mask_members(households, persons, limits, is_allowed) | ~persons.mask_cells_within(members)
    query = cross.keep_attributes(attributes)
    return PossibleCells(query, np.bincount(query.map_cells_from(cross), is_allowed.reshape(-1), query.size) > 0)


def _mask_members(households: Query, persons: Query, limits: Sequence[MemberLimit], is_allowed: Bools) -> Bools:
    """Restrict `is_allowed`, of shape [household cell, person cell], to the members that `limits` permit."""
    coordinates = np.unravel_index(np.arange(households.size), households.shape)
    categories = {axis.attribute: values for axis, values in zip(households.axes, coordinates, strict=True)}
    bounds = [(limit.lower[categories[limit.attribute]], limit.upper[categories[limit.attribute]]) for limit in limits]
    counted = np.array([persons.mask_cells_within(limit.persons) for limit in limits])
    result = is_allowed.copy()
    for is_counted, (_, upper) in zip(counted, bounds, strict=True):
        result[np.ix_(upper == 0, is_counted)] = False
        for index in np.flatnonzero((counted <= is_counted).all(axis=1)):
            # The members that a narrower limit requires can use up this one, as in a household of one person.
            lower = bounds[index][0]
            result[np.ix_(lower == upper, is_counted & ~counted[index])] = False
            result[lower > upper] = False
    for is_counted, (lower, _) in zip(counted, bounds, strict=True):
        result[(lower > 0) & ~result[:, is_counted].any(axis=1)] = False
    return result
