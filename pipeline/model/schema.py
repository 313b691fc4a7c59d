"""The attributes, their public categories and groupings, and the queries over them."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from geography.arrays import Ints, refine_partition
from pipeline.config.base import WhereClause
from pipeline.config.ranges import expand_code_ranges
from pipeline.config.sections import AttributeSection
from pipeline.errors import InputError, prefix_errors, suggest_name
from pipeline.model.queries import Axis, Query

RESERVED = ("level", "geocode", "count", "total")
MAX_ATTRIBUTES = 30


@dataclass(frozen=True, eq=False)
class Attribute:
    """A categorical variable: its input `column`, its category codes `values`, and any numeric `bins`.

    If `is_of_household`, all members of a household share it. The `column` of a derived one describes its definition.
    """

    name: str
    column: str
    values: tuple[str, ...]
    bins: Sequence[float]
    is_of_household: bool = False


class Schema:
    """The validated `attributes` of a config, with their groupings.

    Persons outside `household_population` have no household attributes, so a query that uses one filters them out.
    """

    def __init__(
        self, sections: Mapping[str, AttributeSection], household_population: WhereClause | None = None
    ) -> None:
        if len(sections) > MAX_ATTRIBUTES:
            raise InputError(f"attributes: there are {len(sections)}, and the limit is {MAX_ATTRIBUTES}")
        self.attributes = tuple(
            Attribute(
                name, _get_column_name(name, section), tuple(section.values), section.bins, section.is_of_household
            )
            for name, section in sections.items()
        )
        self._axes: dict[str, tuple[Axis, Ints]] = {}
        for index, (name, section) in enumerate(sections.items()):
            with prefix_errors(f"attributes.{name}"):
                _validate_codes(section.values)
                _validate_labels(section)
                self._add_axis(Axis(name, index, tuple(section.values)), np.arange(len(section.values)))
            for grouping, groups in section.groupings.items():
                with prefix_errors(f"attributes.{name}.groupings.{grouping}"):
                    _validate_codes(list(groups))
                    self._add_axis(Axis(grouping, index, tuple(groups)), _assign_groups(section.values, groups))
        with prefix_errors("data.household_population"):
            self.validate_person_names(household_population or {})
            self._member_filter = self.expand_where(household_population or {})
            self.parse_query("total", members_only=True)

    def __contains__(self, name: str) -> bool:
        """Whether `name` is an attribute or a grouping."""
        return name in self._axes

    def get_attribute(self, name: str) -> Attribute:
        """Return the attribute called `name`. Any other name, including a grouping's, raises `InputError`."""
        if (attribute := self.resolve_attribute(name)).name != name:
            raise InputError(f"{name!r} is a grouping. Name its attribute, {attribute.name}")
        return attribute

    def resolve_attribute(self, name: str) -> Attribute:
        """Return the attribute called `name`, or the one that has a grouping called `name`."""
        return self.attributes[self._find_axis(name)[0].attribute]

    def has_household_name(self, names: Iterable[str]) -> bool:
        """Whether any of `names` is a household attribute, or a grouping of one."""
        return any(self.resolve_attribute(name).is_of_household for name in names)

    def validate_person_names(self, names: Iterable[str]) -> None:
        """Raise `InputError` unless each of `names` is an attribute or a grouping of persons."""
        for name in names:
            if self.resolve_attribute(name).is_of_household:
                raise InputError(f"{name} describes households, and only attributes of persons are allowed here")

    @property
    def names(self) -> list[str]:
        """The names of all attributes and groupings."""
        return list(self._axes)

    @cached_property
    def detailed(self) -> Query:
        """The cross of all attributes of persons."""
        names = (attribute.name for attribute in self.attributes if not attribute.is_of_household)
        return self.parse_query(" * ".join(names) or "total")

    def parse_query(
        self, text: str, where: Mapping[str, Sequence[str]] | None = None, *, members_only: bool = False
    ) -> Query:
        """Parse `text`, which is `total` or attributes and groupings joined by `*`, filtered by `where`.

        With `members_only`, or with any household attribute, the query covers only the household population.
        """
        groups = [np.zeros(len(attribute.values), np.int64) for attribute in self.attributes]
        axes: dict[int, Axis] = {}
        for name in [] if text.strip() == "total" else text.split("*"):
            axis, group_of_category = self._find_axis(name.strip())
            if axis.attribute in axes:
                raise InputError(f"{text!r} uses the attribute {self.attributes[axis.attribute].name} twice")
            axes[axis.attribute], groups[axis.attribute] = axis, group_of_category.copy()
        conditions = list(self.expand_where(where or {}).items())
        if members_only or self.has_household_name([*(axis.name for axis in axes.values()), *(where or {})]):
            conditions += self._member_filter.items()
        for name, selected in conditions:
            axis, group_of_category = self._find_axis(name)
            groups[axis.attribute][~np.isin(group_of_category, [axis.labels.index(label) for label in selected])] = -1
        if any(group.max() < 0 for group in groups):
            raise InputError("where: no category meets all of its conditions")
        for attribute, axis in axes.items():
            used = np.unique(groups[attribute][groups[attribute] >= 0])
            axes[attribute] = Axis(axis.name, attribute, tuple(axis.labels[index] for index in used))
            groups[attribute] = np.where(groups[attribute] < 0, -1, np.searchsorted(used, groups[attribute]))
        return Query(tuple(axes.values()), tuple(groups))

    def expand_where(self, where: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
        """Return `where` with its ranges expanded. An unknown name or category raises `InputError`."""
        expanded = {}
        for name, entries in where.items():
            labels = self._find_axis(name)[0].labels
            with prefix_errors(f"where: {name}"):
                expanded[name] = expand_code_ranges(entries, labels)
            for label in expanded[name]:
                if label not in labels:
                    raise InputError(f"where: {name} has no category {label!r}. {suggest_name(label, labels)}")
        return expanded

    def find_common_refinement(self, queries: Sequence[Query]) -> Query:
        """Return the coarsest unfiltered query that refines each of `queries`, attribute by attribute."""
        axes, groups = [], []
        for index, attribute in enumerate(self.attributes):
            total = np.zeros(len(attribute.values), np.int64)
            groups.append(reduce(refine_partition, (query.groups[index] for query in queries), total))
            axes.append(Axis(attribute.name, index, tuple(map(str, range(groups[-1].max() + 1)))))
        return Query(tuple(axes), tuple(groups))

    def _add_axis(self, axis: Axis, group_of_category: Ints) -> None:
        if axis.name.casefold() in (name.casefold() for name in (*RESERVED, *self._axes)):
            raise InputError(f'the name {axis.name!r} is taken. Choose another; column = "..." names the input column')
        if "*" in axis.name or not axis.name or axis.name != axis.name.strip() or axis.name.startswith("^"):
            raise InputError("a name cannot be empty, contain '*', begin with '^', or begin or end with a space")
        self._axes[axis.name] = axis, group_of_category

    def _find_axis(self, name: str) -> tuple[Axis, Ints]:
        if name not in self._axes:
            raise InputError(f"{name!r} is not an attribute or a grouping. {suggest_name(name, self._axes)}")
        return self._axes[name]


def _get_column_name(name: str, section: AttributeSection) -> str:
    if section.derive:
        return f"{section.derive}({section.source or sorted(section.where.items()) or ''})"
    return section.column or name


def _validate_labels(section: AttributeSection) -> None:
    groupings = section.groupings
    all_codes = [*section.values, *(code for groups in groupings.values() for code in groups)]
    _validate_keys("labels", section.labels, "category or group", all_codes)
    _validate_codes([section.labels.get(code, code) for code in section.values])
    _validate_keys("grouping_titles", section.grouping_titles, "grouping", groupings)
    _validate_keys("grouping_labels", section.grouping_labels, "grouping", groupings)
    for name, labels in section.grouping_labels.items():
        _validate_keys(f"grouping_labels.{name}", labels, "group", groupings[name])
        _validate_codes([labels.get(code, code) for code in groupings[name]])


def _validate_keys(location: str, keys: Iterable[str], noun: str, valid_keys: Collection[str]) -> None:
    if unknown := [key for key in keys if key not in valid_keys]:
        raise InputError(f"{location}: there is no {noun} {unknown[0]!r}. {suggest_name(unknown[0], valid_keys)}")


def _validate_codes(codes: Sequence[str]) -> None:
    for code, count in Counter(codes).items():
        if count > 1:
            raise InputError(f"{code!r} is listed twice")
        if code.isspace():
            raise InputError(f'{code!r} has only spaces. Write "" for the category of an empty cell')


def _assign_groups(values: Sequence[str], groups: Mapping[str, Sequence[str]]) -> Ints:
    """Return the group index of each of `values`, or -1 if it is in no group."""
    index_of_value = {value: index for index, value in enumerate(values)}
    result = np.full(len(values), -1, np.int64)
    for index, (label, members) in enumerate(groups.items()):
        for member in members:
            if member not in index_of_value:
                remedy = suggest_name(member, values)
                raise InputError(f"{label} lists {member!r}, which is not among the values. {remedy}")
            if result[index_of_value[member]] >= 0:
                raise InputError(f"{member!r} is listed twice. Groups must not overlap; make a second grouping")
            result[index_of_value[member]] = index
    return result
