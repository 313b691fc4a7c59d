"""The public design of a release: areas, schema, tables and invariants. It contains nothing confidential."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from geography import ROOT, Hierarchy, Level
from geography.arrays import Ints
from pipeline.config.sections import (
    AmountSection,
    BoundSection,
    ExactSection,
    HouseholdRules,
    HousingSection,
    PublicSections,
    TableSection,
)
from pipeline.errors import InputError, prefix_errors, suggest_name
from pipeline.model.averages import add_mean
from pipeline.model.households import Households
from pipeline.model.invariant import BoundInvariant, ExactInvariant, StructuralZero
from pipeline.model.labels import Labels
from pipeline.model.queries import Query
from pipeline.model.schema import Schema
from pipeline.model.subtotals import create_subtotals
from pipeline.model.table import DEFAULT_MAX_MEMBERS, MARGIN, MAX_TABLE_CELLS, Table, validate_dense_size
from pipeline.model.universe import HOUSEHOLDS, HOUSING_UNITS, PERSONS, Stability, Universe

OCCUPANCY = "occupancy"
PUBLIC_USE, COPY = "public_use.parquet", "copy"


@dataclass(frozen=True, eq=False)
class Housing:
    """The public design of the housing units.

    Attributes:
        design: Their design, whose only attribute is occupancy.
        unit_counts: The public number of housing units, of shape [leaf].
        residents: The total of the persons who live in housing units.
    """

    design: Design
    unit_counts: Ints
    residents: Query

    def get_occupancy_bounds(self, resident_counts: Ints) -> tuple[Ints, Ints]:
        """Return the lower and upper bound on the occupied units of each leaf, for `resident_counts` by leaf."""
        return np.minimum(resident_counts, 1), np.minimum(resident_counts, self.unit_counts)


class Design:
    """The public sections of a config, validated and resolved against the geography.

    Attributes:
        unit_counts: Each public count column of the geography, of shape [leaf], by name.
        households: The definitions of households, their members and their derived attributes.
        tables: The tables that are counted from the person records.
        exact_invariants: The counts that are published without protection.
        linked_invariants: Those of them that repeat the counts of a linked release.
        linked_releases: The release of each of `linked_invariants`.
        zeros: The structural zeros.
        bounds: The bound invariants.
        housing: The design of the housing units, if the config has a `[housing]` section.
        universes: Persons, and each other universe that a table counts, by name.
    """

    def __init__(self, sections: PublicSections, hierarchy: Hierarchy, unit_counts: Mapping[str, Ints]) -> None:
        self.sections = sections
        self.hierarchy = hierarchy
        self.unit_counts = unit_counts
        self.schema = Schema(sections.attributes, sections.data.household_population)
        self.households = Households.from_sections(sections, self.schema)
        self.tables: list[Table] = []
        self.exact_invariants: list[ExactInvariant] = []
        self.zeros: list[StructuralZero] = []
        self.bounds: list[BoundInvariant] = []
        with prefix_errors("tables"):
            validate_file_names(sections.tables)
            _validate_table_titles(sections.tables)
        for name, table in sections.tables.items():
            with prefix_errors(f"tables.{name}"):
                self.tables.append(self._create_table(name, table))
        for index, (name, table) in enumerate(sections.tables.items()):
            if table.mean_of is not None:
                with prefix_errors(f"tables.{name}.mean_of"):
                    self.tables[index] = add_mean(self.tables[index], table.mean_of, self.tables, self.households)
        for index, exact in enumerate(sections.invariants.exact, 1):
            with prefix_errors(f"invariants.exact[{index}]"):
                self.exact_invariants.append(self._create_exact_invariant(exact))
        for index, zero in enumerate(sections.invariants.zero, 1):
            with prefix_errors(f"invariants.zero[{index}]"):
                if len({self.schema.has_household_name([name]) for name in zero.where}) > 1:
                    raise InputError("where mixes attributes of persons and of households. Use only one of the two")
                query = self.schema.parse_query("total", zero.where)
                self.zeros.append(StructuralZero(f"nobody{_describe_filter(zero.where)}", query))
        for index, bound in enumerate(sections.invariants.bound, 1):
            with prefix_errors(f"invariants.bound[{index}]"):
                self.bounds.append(self._create_bound_invariant(bound))
        self.linked_invariants = [exact for exact in self.exact_invariants if exact.linked_release]
        self.linked_releases = [exact.linked_release for exact in self.exact_invariants if exact.linked_release]
        self._validate_columns()
        with prefix_errors("output.populated"):
            for name in sections.output.populated:
                self.get_level(name)
        with prefix_errors("housing"):
            self.housing = self._create_housing(sections.housing) if sections.housing else None
        tables = {
            name: tuple(table for table in self.tables if table.universe == name) for name in self.counted_universes
        }
        tables |= {HOUSING_UNITS: tuple(self.housing.design.tables)} if self.housing else {}
        self.universes = {name: Universe(name, universe_tables) for name, universe_tables in tables.items()}

    @cached_property
    def labels(self) -> Labels:
        """The titles, category labels and area names, for display."""
        return Labels(self.sections, self.hierarchy.area_names)

    def get_universe(self, table: Table) -> Universe:
        """Return the universe that the published `table` counts."""
        universes = self.universes.values()
        return next(universe for universe in universes if any(other.name == table.name for other in universe.tables))

    def get_stability(self, table: Table) -> Stability:
        """Return the bound on how one changed person record changes the units of `table`, after any truncation."""
        return Stability.from_join(table.max_members) if table.is_join else self.get_universe(table).stability

    def get_record_design(self, universe: Universe) -> Design:
        """Return the design whose attributes the records of `universe` have."""
        return self.housing.design if self.housing and universe.has_own_records else self

    @property
    def published_tables(self) -> list[Table]:
        """The tables of all universes. `tables` has only those that are counted from the person records."""
        universes = (universe for universe in self.universes.values() if universe.has_own_records)
        return [*self.tables, *(table for universe in universes for table in universe.tables)]

    @property
    def invariants(self) -> list[ExactInvariant | StructuralZero | BoundInvariant]:
        """All invariants: exact ones, then structural zeros, then bounds."""
        return [*self.exact_invariants, *self.zeros, *self.bounds]

    @property
    def leaf_constraints(self) -> list[BoundInvariant | StructuralZero]:
        """The invariants that constrain every leaf without confidential values: bounds and structural zeros."""
        return [*self.bounds, *self.zeros]

    @property
    def unprotected_items(self) -> list[str]:
        """A description of each item that is published without protection and is not an invariant."""
        housing, linked = self.sections.housing, self.linked_releases
        return [
            *(f"size hint: {name}" for name in [self.sections.geography.size_hint] if name),
            *([f"area names: {', '.join(names)}"] if (names := self.sections.geography.names) else ()),
            *([f"{housing.units} exact by {self.hierarchy.finest.name}"] if housing else ()),
            *(f"public-use column: {name}" for name in self.sections.output.unprotected_columns),
            *(f"populated flag: {name}" for name in self.sections.output.populated),
            *(f"through the earlier release: {name}" for release in linked for name in release.unprotected),
        ]

    @property
    def counted_universes(self) -> list[str]:
        """The names of the universes counted from person records: persons, and households if a table needs them."""
        return list(
            dict.fromkeys([PERSONS, *(HOUSEHOLDS if table.is_join else table.universe for table in self.tables)])
        )

    @property
    def needs_household_ids(self) -> bool:
        """Whether any table, attribute or rule refers to households."""
        rules, has_attribute = self.sections.data, self.schema.has_household_name(self.sections.attributes)
        return HOUSEHOLDS in self.universes or has_attribute or bool(rules.householder or rules.household_population)

    def list_names(self, table: Table) -> list[str]:
        """Return the attributes and groupings that the config names in the query and the filter of `table`."""
        return [*table.query.identity, *self.sections.tables[table.name].where]

    def get_level(self, name: str) -> Level:
        """Return the level called `name`, or raise `InputError`."""
        names = [level.name for level in self.hierarchy.levels]
        if name not in names:
            raise InputError(f"there is no level {name!r}. {suggest_name(name, names)}")
        return self.hierarchy[name]

    def get_amount(self, name: str) -> AmountSection:
        """Return the settings of the amount called `name`, or raise `InputError`."""
        if name not in (amounts := self.sections.amounts):
            raise InputError(f"{name!r} is not declared under [amounts]. {suggest_name(name, amounts)}")
        return amounts[name]

    def to_json(self) -> dict[str, Any]:
        """Return the sections for the manifest: the geography as in geography.parquet, and no input file or column."""
        sections, housing = self.sections, self.sections.housing
        amounts = {name: amount.model_dump(exclude={"column"}) for name, amount in sections.amounts.items()}
        rules = sections.data.model_dump(include=set(HouseholdRules.model_fields))
        return {
            "geography": {
                "levels": list(sections.geography.levels),
                "off_spine": sections.geography.off_spine,
                "size_hint": sections.geography.size_hint,
                "optimise_for": sections.geography.optimise_for,
                "second": {name: {} for name in sections.geography.second},
                **sections.geography.model_dump(include={"root_name", "names", "titles"}),
            },
            "schema": {name: entry.model_dump(exclude={"column"}) for name, entry in sections.attributes.items()},
            **sections.model_dump(mode="json", include={"tables", "invariants", "output"}),
            **({"amounts": amounts} if amounts else {}),
            **({"housing": housing.model_dump(include={"units", "residents", "table"})} if housing else {}),
            **({"data": rules} if rules else {}),
        }

    def _validate_columns(self) -> None:
        columns = self.sections.output.public_use
        names = [*(level.name for level in self.hierarchy.levels), *self.schema.names, *self.sections.amounts]
        if name := next((name for name in self.sections.amounts if names.count(name) > 1), None):
            raise InputError(f'amounts: the name {name!r} is taken. Choose another; column = "..." names the column')
        names += ["weight", "household"]
        for name in self.sections.output.unprotected_columns:
            if name not in columns:
                remedy = suggest_name(name, columns)
                raise InputError(f"output.unprotected_columns: {name!r} is not in public_use. {remedy}")
        for name in columns:
            if name not in names:
                raise InputError(f"output.public_use: there is no column {name!r}. {suggest_name(name, names)}")
            if names.count(name) + columns.count(name) > 2 or name == COPY:
                raise InputError(f"output.public_use: {name!r} is listed twice, or is ambiguous. Rename one")
            if (
                self.sections.data.household_population
                and name in self.schema
                and self.schema.has_household_name([name])
            ):
                cause = f"{name} has no value for persons outside data.household_population"
                raise InputError(f"output.public_use: {cause}. Drop the column")

    def _create_table(self, name: str, section: TableSection) -> Table:
        selected = [self.get_level(level) for level in section.levels or ()]
        levels = tuple(level for level in self.hierarchy.levels if level in selected or not selected)
        query = self.schema.parse_query(section.query, section.where, members_only=section.unit == HOUSEHOLDS)
        is_join = section.unit == PERSONS and self.schema.has_household_name([*query.identity, *section.where])
        if section.max_members and not is_join:
            raise InputError("max_members applies only to a table of persons by a household attribute. Drop it")
        max_members = (section.max_members or DEFAULT_MAX_MEMBERS) if is_join else 0
        has_means = not any(amount.missing for amount in self.sections.amounts.values())
        with prefix_errors("subtotals"):
            subtotals = create_subtotals(self.schema, query, section.subtotals)
        margins = section.margins or bool(subtotals)
        table = Table(
            name, query, levels, margins, section.zeros, section.unit, has_means, max_members, subtotals=subtotals
        )
        if table.margins and any(MARGIN in labels[:-1] for labels in table.labels):
            raise InputError(f"margins are labelled {MARGIN!r}, and so is a category. Rename it, or drop the margins")
        _validate_cell_count(table.size)
        if table.zeros:
            validate_dense_size(table)
        return table

    def _create_exact_invariant(self, section: ExactSection) -> ExactInvariant:
        query = self.schema.parse_query(section.query, section.where)
        self.schema.validate_person_names([*query.identity, *section.where])
        _validate_cell_count(query.size)
        name = f"{query.name}{_describe_filter(section.where)} {'as published before' if section.release else 'exact'}"
        return ExactInvariant(f"{name} by {section.level}", query, self.get_level(section.level), section.release)

    def _create_housing(self, section: HousingSection) -> Housing:
        validate_file_names([*self.sections.tables, section.table])
        self.schema.validate_person_names(section.residents)
        residents = self.schema.parse_query("total", section.residents)
        if not any(
            bound_section.units == section.units and residents.mask_cells_within(bound.query).all()
            for bound_section, bound in zip(self.sections.invariants.bound, self.bounds, strict=True)
        ):
            raise InputError(
                f"residents cannot live where there is no home. Add an [[invariants.bound]] on them, with units = "
                f'"{section.units}" and per_unit = [0, 99999]'
            )
        settings = {
            "geography": {"levels": [level.name for level in self.hierarchy.spine[1:]]},
            "attributes": {OCCUPANCY: {"values": ["occupied", "vacant"]}},
            "tables": {section.table: OCCUPANCY},
            "output": {"csv": self.sections.output.csv},
        }
        design = Design(PublicSections.from_mapping(settings), self.hierarchy, {})
        return Housing(design, self.unit_counts[section.units], residents)

    def _create_bound_invariant(self, section: BoundSection) -> BoundInvariant:
        self.schema.validate_person_names(section.where)
        lower, upper = section.per_unit
        name = f"{lower:,} to {upper:,} people{_describe_filter(section.where)} for each of {section.units}"
        query = self.schema.parse_query("total", section.where)
        return BoundInvariant(name, query, self.unit_counts[section.units], section.per_unit)


def list_unit_columns(sections: PublicSections) -> list[str]:
    """Return the public count columns of the geography that bounds, the size hint and housing refer to."""
    names = [*(bound.units for bound in sections.invariants.bound), sections.geography.size_hint]
    names += [sections.housing.units] if sections.housing else []
    return [name for name in dict.fromkeys(names) if name]


def validate_geography_names(sections: PublicSections) -> None:
    """Raise `InputError` unless levels are valid file names, and differ from the count columns stored with them."""
    geography = sections.geography
    with prefix_errors("geography"):
        validate_file_names([ROOT, *geography.levels, *geography.off_spine, *geography.second])
        if shared := set(list_unit_columns(sections)) & {*geography.levels, *geography.off_spine}:
            raise InputError(f"{min(shared)!r} is both a level and a count of units. Rename one")


def validate_file_names(names: Iterable[str]) -> None:
    """Raise `InputError` unless `names` are portable file names that are distinct when case is ignored."""
    seen = set()
    for name in names:
        if not name.isprintable() or not 0 < len(name.encode()) <= 200 or re.search(r'[/\\:*?"<>|]|^[ .^]|[ .]$', name):
            raise InputError(f'{name!r} cannot name a file. Remove / \\ : * ? " < > |, and outer dots and spaces')
        if name.casefold() in seen:
            raise InputError(f"the name {name!r} is taken, in this or another letter case. Choose another")
        seen.add(name.casefold())


def _validate_table_titles(tables: Mapping[str, TableSection]) -> None:
    name_of_title: dict[str, str] = {}
    for name, table in tables.items():
        if (other := name_of_title.setdefault(title := table.title or name, name)) != name:
            raise InputError(f"{other} and {name} both have the title {title!r}. Change one")


def _validate_cell_count(cell_count: int) -> None:
    if cell_count > MAX_TABLE_CELLS:
        cause = f"it has {cell_count:,} cells per area; the limit is {MAX_TABLE_CELLS:,}"
        raise InputError(f"{cause}. Use coarser groupings")


def _describe_filter(where: Mapping[str, Sequence[str]]) -> str:
    conditions = " and ".join(f"{name} = {'|'.join(codes)}" for name, codes in where.items())
    return f" with {conditions}" if where else ""
