"""The conditions that tie the counts of households to those of persons, derived from the attributes' definitions."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from geography.arrays import Ints
from invariants import UNBOUNDED
from pipeline.config.sections import MembersSection
from pipeline.errors import InputError, prefix_errors, suggest_name
from pipeline.model.design import Design
from pipeline.model.households import AnyMember, HouseholderCategory, HouseholdSize
from pipeline.model.queries import Axis, Query, join_groupings

MAX_MEMBER_COUNT = 1000  # the largest finite limit
_COUNT_PATTERN = re.compile(r"(\d{1,9})(?:(\+)|\.\.(\d{1,9}))?", re.ASCII)


@dataclass(frozen=True, eq=False)
class MemberLimit:
    """A household has between `lower` and `upper` of the `persons`, by its category of one attribute.

    Attributes:
        name: The condition in words.
        persons: A filtered total of the household population.
        attribute: The index of the household attribute in the schema.
        lower: Of shape [category].
        upper: Of shape [category]; `UNBOUNDED` where there is no limit.
        is_declared: Whether the config states it. Otherwise it defines the attribute, and holds for any household.
    """

    name: str
    persons: Query
    attribute: int
    lower: Ints
    upper: Ints
    is_declared: bool = False


class HouseholderQueries(NamedTuple):
    """A query of `households`, and the query of `persons` that counts their householders in the same cells."""

    households: Query
    persons: Query


def list_member_limits(design: Design) -> list[MemberLimit]:
    """Return the limits of all household attributes, in the order of the schema, or raise `InputError`."""
    limits = []
    for index, (name, section) in enumerate(design.sections.attributes.items()):
        match design.households.derivations.get(name):
            case HouseholdSize(lower_bounds=lower):
                upper = np.append(lower[1:] - 1, UNBOUNDED)
                description = f"{name} adds up to the household population"
                limits.append(MemberLimit(description, design.households.members, index, lower, upper))
            case AnyMember(matches=matches):
                description = f"{name} agrees with the persons that match it"
                limits.append(MemberLimit(description, matches, index, np.arange(2), np.array([0, UNBOUNDED])))
        for position, members in enumerate(section.members, 1):
            with prefix_errors(f"attributes.{name}.members[{position}]"):
                limits.append(_create_declared_limit(design, index, members))
    return limits


def list_householder_limits(design: Design, persons: Query) -> list[MemberLimit]:
    """Return that a householder is in the categories that the household states, as far as `persons` shows them."""
    householders, limits = design.households.householders, []
    for attribute, name in enumerate(design.sections.attributes):
        if not isinstance(derivation := design.households.derivations.get(name), HouseholderCategory):
            continue
        assert householders
        source, index = derivation.source, derivation.source.axes[0].attribute
        classes = join_groupings(source.groups[index], persons.groups[index].clip(0))
        for label in range(classes.max() + 1) if classes.max() > 0 else ():
            groups, counts = list(householders.groups), np.zeros(source.size, np.int64)
            groups[index] = np.where(classes == label, groups[index], -1)
            counts[source.groups[index][classes == label]] = 1
            if groups[index].max() >= 0:
                description = f"{name} agrees with the householders"
                limits.append(MemberLimit(description, Query((), tuple(groups)), attribute, counts, counts))
    return limits


def match_householders(design: Design, query: Query, subset: Query | None = None) -> HouseholderQueries | None:
    """Return the finest coarsening of `query`, of households, that the householders' attributes determine.

    Returns None if `design` defines no householders, or `query` filters on anything but its householder axes.
    `subset` restricts the query of persons to some of the householders.
    """
    if (householders := subset or design.households.householders) is None:
        return None
    sources = dict(_iterate_sources(design, query))
    kept = {axis.attribute for axis in sources}
    members = design.households.members
    household_groups, person_groups = list(members.groups), list(householders.groups)
    if any(
        attribute.is_of_household and index not in kept and groups.min() < 0
        for index, (attribute, groups) in enumerate(zip(design.schema.attributes, query.groups, strict=True))
    ):
        return None
    household_axes, person_axes = [], []
    for axis, source in sources.items():
        (source_axis,) = source.axes
        categories, groups = source.groups[source_axis.attribute], query.groups[axis.attribute]
        is_counted = (categories >= 0) & (person_groups[source_axis.attribute] >= 0)
        composed = np.where(is_counted, groups[categories], -1)
        if not len(used := np.unique(composed[composed >= 0])):
            return None
        new_index = np.full(len(axis.labels) + 1, -1)
        new_index[used] = np.arange(len(used))
        household_groups[axis.attribute], person_groups[source_axis.attribute] = new_index[groups], new_index[composed]
        labels = tuple(axis.labels[index] for index in used)
        household_axes.append(Axis(axis.name, axis.attribute, labels))
        person_axes.append(Axis(axis.name, source_axis.attribute, labels))
    households = Query(tuple(household_axes), tuple(household_groups))
    return HouseholderQueries(households, Query(tuple(person_axes), tuple(person_groups)))


def project_query(design: Design, query: Query, *, of_households: bool) -> Query:
    """Return `query`, of `design`, on the schema of `create_household_design` or of `create_person_design`."""
    attributes = enumerate(design.schema.attributes)
    indices = [index for index, attribute in attributes if attribute.is_of_household == of_households]
    axes = tuple(Axis(axis.name, indices.index(axis.attribute), axis.labels) for axis in query.axes)
    return Query(axes, tuple(query.groups[index] for index in indices))


def _iterate_sources(design: Design, query: Query) -> Iterator[tuple[Axis, Query]]:
    """Yield each axis of `query` that the householder determines, with its source; one for each source attribute."""
    seen = set()
    for axis in query.axes:
        derivation = design.households.derivations.get(design.schema.attributes[axis.attribute].name)
        if isinstance(derivation, HouseholderCategory) and derivation.source.axes[0].attribute not in seen:
            seen.add(derivation.source.axes[0].attribute)
            yield axis, derivation.source


def _create_declared_limit(design: Design, attribute: int, section: MembersSection) -> MemberLimit:
    schema, name = design.schema, design.schema.attributes[attribute].name
    if not schema.attributes[attribute].is_of_household:
        raise InputError(f'only households have members. Under [attributes.{name}], write unit = "households"')
    names = [name, *design.sections.attributes[name].groupings]
    if (by := section.by or name) not in names:
        raise InputError(f"by: {by!r} is not a grouping of {name}. {suggest_name(by, names)}")
    schema.validate_person_names(section.where)
    query = schema.parse_query(by)
    labels = query.axes[0].labels
    bounds = np.array([(0, 0)] * len(labels) + [(0, UNBOUNDED)])  # the last is for categories in no group
    for label, text in section.counts.items():
        if label not in labels:
            raise InputError(f"counts: {by} has no category {label!r}. {suggest_name(label, labels)}")
        with prefix_errors(f"counts.{label}"):
            bounds[labels.index(label)] = _parse_count(text)
    conditions = " and ".join(f"{key} = {'|'.join(codes)}" for key, codes in section.where.items())
    description = f"{by} agrees with the {f'persons with {conditions}' if conditions else 'household population'}"
    persons = schema.parse_query("total", section.where, members_only=True)
    lower, upper = bounds[query.groups[attribute]].T
    return MemberLimit(description, persons, attribute, lower, upper, is_declared=True)


def _parse_count(text: str) -> tuple[int, int]:
    if match := _COUNT_PATTERN.fullmatch(text):
        lower, upper = int(match[1]), int(match[3] or match[1])
        if lower <= upper <= MAX_MEMBER_COUNT:
            return lower, UNBOUNDED if match[2] else upper
    raise InputError(f'{text!r} is not a count of up to {MAX_MEMBER_COUNT:,} members. Write 1, "2..4" or "1+"')
