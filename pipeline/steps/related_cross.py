"""The cross of the variables that structural zeros, bounds and the rules on households relate, as programs see it.

The other variables are summed out, since acyclic marginals without a sensitive cell extend any solution to them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from geography import Level
from geography.arrays import Bools, Ints, combine_labels, compact_labels, refine_partition, renumber_labels
from pipeline.errors import InputError
from pipeline.model import HOUSEHOLDS, PERSONS, Design, Query
from pipeline.model.excluded_cells import MAX_CROSS_CELLS
from pipeline.model.membership import MemberLimit, list_householder_limits, list_member_limits
from pipeline.model.queries import list_used_attributes
from pipeline.model.records import Records
from pipeline.steps import exact_marginals
from pipeline.steps.exact_marginals import Marginal, Partition, Variable, get_dimension
from pipeline.steps.household_definitions import mask_possible_query_cells
from pipeline.steps.witness_solver import AuditLimitError

MAX_PROGRAM_CELLS = 200_000  # in one stratum


@dataclass(frozen=True)
class Stratum:
    """The cells of a cross in one area that no marginal extends beyond.

    Attributes:
        rows: The indices of its records.
        row_cells: The cell index of each of `rows`.
        areas: The area of each cell, at each level of the cross.
        categories: For each attribute, one category of each cell.
        is_complete: Whether it has all possible cells, and not only the occupied ones.
    """

    rows: Ints
    row_cells: Ints
    areas: Mapping[Level, Ints]
    categories: Sequence[Ints]
    cell_count: int
    is_complete: bool

    def label_cells(self, marginal: Marginal) -> Ints:
        """Return consecutive labels that are equal for the cells in one cell of `marginal`."""
        labels = [
            self.areas[item]
            if isinstance(item, Level)
            else np.array(item.groups)[self.categories[item.attribute_index]]
            for item in marginal
        ]
        return renumber_labels(combine_labels([np.zeros(self.cell_count, np.int64), *labels]))

    def mask_cells(self, query: Query) -> Bools:
        """Return whether each cell passes the filters of `query`, which the cross must refine."""
        return query.mask_records(self.categories, self.cell_count)


class RelatedCross:
    """The cross of the variables of exact marginals that the public design or the two universes relate.

    Args:
        design: The public design.
        closed: The acyclic marginals of each universe, none of which has a sensitive cell that is not declared.
        declared: The marginals of the exact invariants.
        bound_level: The level at which the bound invariants apply, if not the finest.
        splits_households: Whether the cells may separate the members of a household where no marginal does.

    Attributes:
        variables: The levels and partitions of the cross.
        query: Its cells in one area. They also separate the categories that a rule or a bound treats differently.
        edges: The marginals of each universe, reduced to `variables`.
        declared: The reduced marginals of those invariants that hold within each stratum.
        has_households: Whether the counts of households are among the unknowns.
        household_marginal: The levels and partitions that all members of a household share.
        limits: The rules on the members of households that apply.
    """

    def __init__(
        self,
        design: Design,
        closed: Mapping[str, Sequence[Marginal]],
        declared: Sequence[Marginal] = (),
        *,
        bound_level: Level | None = None,
        splits_households: bool = True,
    ) -> None:
        self.design, hierarchy, schema = design, design.hierarchy, design.schema
        self.bound_level = hierarchy.finest if bound_level is None else bound_level
        undeclared = {
            unit: {
                item
                for edge in edges
                if unit != PERSONS or not exact_marginals.is_implied_by_any(hierarchy, edge, declared)
                for item in edge
            }
            for unit, edges in closed.items()
        }
        of_persons, of_households = undeclared.get(PERSONS, set()), undeclared.get(HOUSEHOLDS, set())
        published = {item for edges in closed.values() for edge in edges for item in edge}
        zeros, bounds = [zero.query for zero in design.zeros], [bound.query for bound in design.bounds]
        # A definition alone restricts no household, so it matters only if its attribute is published or in a zero.
        dimensions = set(map(get_dimension, published)) | list_used_attributes(zeros)
        limits = [*list_member_limits(design), *list_householder_limits(design, schema.detailed)]
        limits = [limit for limit in limits if limit.is_declared or limit.attribute in dimensions]
        self.has_households = bool(limits or closed.get(HOUSEHOLDS))
        limited = {limit.attribute for limit in limits}
        roles = [design.households.members, design.households.householders] if self.has_households else []
        filters = [*bounds, *filter(None, roles)]
        related: set[Variable] = {item for item in published if get_dimension(item) in limited}
        related |= {self.bound_level} if bounds else set()
        constant = set(of_households)
        if self.has_households:
            constant |= {item for item in of_persons | related if _is_of_household(design, item)}
            shared = set(map(get_dimension, of_persons)) & set(map(get_dimension, constant))
            related |= {item for item in of_persons | constant if get_dimension(item) in shared}
            related |= {item for item in constant if isinstance(item, Level)}
        relations = [*zeros, *filters, *(limit.persons for limit in limits)]
        related |= _coarsen_partitions(published, schema.find_common_refinement(relations))
        # The detail that only invariants have, such as their blocks, is theirs to disclose.
        visible = related | of_persons | of_households
        self.edges = {
            unit: exact_marginals.reduce_marginals(_project_marginals(design, edges, visible), related)
            for unit, edges in closed.items()
        }
        edges = [edge for unit_edges in self.edges.values() for edge in unit_edges]
        self.variables: Marginal = frozenset(related).union(*edges)
        self._levels = frozenset(item for item in self.variables if isinstance(item, Level))
        bound_edges = _project_marginals(design, [frozenset([self.bound_level])] if bounds else [], self._levels)
        self._stratum_levels = self._levels.intersection(*edges, *bound_edges)
        projected = _project_marginals(design, declared, self.variables)
        self.declared = [marginal for marginal in projected if self._stratum_levels <= marginal]

        queries = [_create_query(design, item) for item in self.variables if isinstance(item, Partition)]
        limits = list_member_limits(design)
        counted = [limit.persons for limit in limits if limit.attribute in limited]
        limits += list_householder_limits(design, schema.find_common_refinement([*queries, *filters, *zeros, *counted]))
        self.limits = [limit for limit in limits if limit.attribute in limited]
        classes = list(map(_group_by_bounds, self.limits))
        queries += [_create_query(design, partition) for partition in classes]
        queries += [*filters, *(limit.persons for limit in self.limits)] if splits_households else []
        cross = schema.find_common_refinement(queries)
        self.query = cross.keep_attributes(list_used_attributes([cross]))
        self.household_marginal: Marginal = (self.variables & constant).union(classes)

    @property
    def has_relations(self) -> bool:
        """Whether anything relates the marginals, besides the cells that they share."""
        return bool(self.has_households or self.query.axes or self.design.bounds)

    def label_records(self, records: Records) -> Ints:
        """Return each record's cell index in the cross."""
        areas = exact_marginals.label_records(records, self._levels)
        return compact_labels(combine_labels([areas, records.get_cells(self.query)]))[0]

    def has_disclosure(self, records: Records, is_sensitive: Bools, is_disclosive: Callable[[Stratum], bool]) -> bool:
        """Whether a stratum that has a record of `is_sensitive` `is_disclosive`.

        Raises:
            InputError: If the audit of a stratum exceeds a limit.
        """
        if not is_sensitive.any():
            return False
        strata = exact_marginals.label_records(records, self._stratum_levels)
        areas, cells = exact_marginals.label_records(records, self._levels), records.get_cells(self.query)
        rows = np.flatnonzero(np.isin(strata, strata[is_sensitive]))
        rows = rows[np.argsort(strata[rows], kind="stable")]
        level_areas, size = {level: records.get_areas(level) for level in self._levels}, self.query.size

        def create_stratum(indices: Ints, is_complete: bool) -> Stratum:
            _, first, inverse = np.unique(areas[indices], return_index=True, return_inverse=True)
            true_cells = inverse * size + cells[indices]
            unknowns = np.union1d(true_cells, self._list_possible_cells(len(first)) if is_complete else cells[:0])
            return Stratum(
                rows=indices,
                row_cells=np.searchsorted(unknowns, true_cells),
                areas={level: values[indices[first]][unknowns // size] for level, values in level_areas.items()},
                categories=self._list_categories(unknowns % size),
                cell_count=len(unknowns),
                is_complete=is_complete,
            )

        try:
            return any(  # the occupied cells alone usually have the witnesses, and are far fewer
                all(is_disclosive(create_stratum(indices, is_complete)) for is_complete in (False, True))
                for indices in np.split(rows, np.flatnonzero(np.diff(strata[rows])) + 1)
            )
        except AuditLimitError as error:
            name = exact_marginals.describe_marginal(self.design, self.variables)
            raise InputError(
                f"the exact margins of {name} are not proved to be safe. Their audit {error}. Publish coarser tables, "
                "or end with a table step such as cellkey"
            ) from None

    def _list_possible_cells(self, area_count: int) -> Ints:
        if (size := area_count * self.query.size) > MAX_PROGRAM_CELLS:
            raise AuditLimitError(f"has {size:,} cells, and the limit is {MAX_PROGRAM_CELLS:,}")
        zeros = [zero.query for zero in self.design.zeros]
        cross = self.design.schema.find_common_refinement(
            [self.query.keep_attributes(list_used_attributes(zeros)), *zeros]
        )
        if cross.size > MAX_CROSS_CELLS:  # the mask would omit the cells that only several zeros together exclude
            raise AuditLimitError(f"crosses zeros in {cross.size:,} cells, above the limit of {MAX_CROSS_CELLS:,}")
        is_possible = mask_possible_query_cells(self.design, self.query, with_declared=True)
        return np.flatnonzero(np.tile(is_possible, area_count))

    def _list_categories(self, cells: Ints) -> list[Ints]:
        shape = [groups.max() + 1 for groups in self.query.groups]
        pairs = zip(self.query.groups, np.unravel_index(cells, shape or 1), strict=False)
        return [np.unique(groups, return_index=True)[1][coordinates] for groups, coordinates in pairs]


def _is_of_household(design: Design, variable: Variable) -> bool:
    return isinstance(variable, Level) or design.schema.attributes[variable.attribute_index].is_of_household


def _group_by_bounds(limit: MemberLimit) -> Partition:
    return Partition.from_groups(limit.attribute, combine_labels([limit.lower, renumber_labels(limit.upper)]))


def _coarsen_partitions(published: set[Variable], relations: Query) -> set[Partition]:
    """Return the finest published partition of each attribute, with the groups merged that `relations` treat alike."""
    result = set()
    for index, classes in enumerate(relations.groups):
        groupings = [
            np.array(item.groups) for item in published if isinstance(item, Partition) and item.attribute_index == index
        ]
        groups = reduce(refine_partition, groupings, np.zeros_like(classes))
        overlaps = np.zeros((groups.max() + 1, classes.max() + 1), bool)
        overlaps[groups, classes] = True
        if (merged := np.unique(overlaps, axis=0, return_inverse=True)[1]).any():
            result.add(Partition.from_groups(index, merged[groups]))
    return result


def _project_marginals(
    design: Design, marginals: Sequence[Marginal], variables: set[Variable] | Marginal
) -> list[Marginal]:
    return [exact_marginals.add_implied(design.hierarchy, edge, variables) for edge in marginals]


def _create_query(design: Design, partition: Partition) -> Query:
    groups = [np.zeros(len(attribute.values), np.int64) for attribute in design.schema.attributes]
    groups[partition.attribute_index] = np.array(partition.groups)
    return Query((), tuple(groups))
