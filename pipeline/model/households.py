"""The public definitions of households: who is a member, who is the householder, and how attributes are derived."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from geography.arrays import Ints
from pipeline.config.base import WhereClause
from pipeline.config.sections import AttributeSection, PublicSections
from pipeline.errors import InputError, prefix_errors
from pipeline.model.queries import Query
from pipeline.model.schema import Schema


@dataclass(frozen=True, eq=False)
class HouseholdSize:
    """The number of members. `lower_bounds`, of shape [category], start at 1; the last category has no upper bound."""

    lower_bounds: Ints


@dataclass(frozen=True, eq=False)
class HouseholderCategory:
    """The householder's cell in `source`, a query of persons whose one axis has the attribute's categories."""

    source: Query


@dataclass(frozen=True, eq=False)
class AnyMember:
    """Category 1 if a member is in `matches`, a filtered total of the household population, and otherwise 0."""

    matches: Query


type Derivation = HouseholdSize | HouseholderCategory | AnyMember


@dataclass(frozen=True, eq=False)
class Households:
    """The definitions of households. All queries are on the schema of the entire design.

    Attributes:
        members: The total of the persons who belong to a household.
        householders: The total of the householders, or None if the config does not define them.
        derivations: The definition of each derived attribute, by its name. Other household attributes are read.
        detailed: The cross of all household attributes.
    """

    members: Query
    householders: Query | None
    derivations: dict[str, Derivation]
    detailed: Query

    @classmethod
    def from_sections(cls, sections: PublicSections, schema: Schema) -> Self:
        """Resolve the definitions in `sections`, or raise `InputError`."""
        householders = None
        if sections.data.householder:
            with prefix_errors("data.householder"):
                householders = _parse_member_filter(schema, sections.data.householder)
        derivations = {}
        for name, section in sections.attributes.items():
            if section.derive:
                with prefix_errors(f"attributes.{name}"):
                    derivations[name] = _create_derivation(schema, section, has_householders=bool(householders))
        names = " * ".join(attribute.name for attribute in schema.attributes if attribute.is_of_household)
        detailed = schema.parse_query(names or "total", members_only=True)
        return cls(schema.parse_query("total", members_only=True), householders, derivations, detailed)

    @property
    def size_names(self) -> list[str]:
        """The names of the attributes that are derived from the number of members."""
        return [name for name, derivation in self.derivations.items() if isinstance(derivation, HouseholdSize)]

    @property
    def defining_queries(self) -> list[Query]:
        """The queries whose cells determine each person's membership, role and household attributes."""
        queries = [self.detailed, *([self.householders] if self.householders else [])]
        for derivation in self.derivations.values():
            if isinstance(derivation, HouseholderCategory):
                queries.append(derivation.source)
            elif isinstance(derivation, AnyMember):
                queries.append(derivation.matches)
        return queries


def _parse_member_filter(schema: Schema, where: WhereClause) -> Query:
    schema.validate_person_names(where)
    return schema.parse_query("total", where, members_only=True)


def _create_derivation(schema: Schema, section: AttributeSection, *, has_householders: bool) -> Derivation:
    if section.derive == "household_size":
        return HouseholdSize(np.array(section.bins, np.int64))
    if section.source is None:
        return AnyMember(_parse_member_filter(schema, section.where))
    if not has_householders:
        remedy = 'Under [data], write a filter such as householder = { relationship = "1" }'
        raise InputError(f'derive = "householder" needs data.householder. {remedy}')
    schema.validate_person_names([section.source])
    source = schema.parse_query(section.source)
    if list(source.axes[0].labels) != section.declared_values:
        raise InputError(f"values differ from the categories of the source, {section.source}. Omit values")
    return HouseholderCategory(source)
