"""The counts that record steps leave exact in published tables, and all that a reader can derive from them.

A *marginal* is a count by one level and one partition of each attribute. If a set of marginals is acyclic as a
hypergraph over the partitions, the sharp upper bound of any other cell is the smallest marginal cell that contains it
(Dobra and Fienberg, 2000). So no small count can be derived if none is in those marginals. `close_marginals` adds the
crosses that make any set acyclic.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import combinations
from typing import Self

import numpy as np

from geography import Hierarchy, Level
from geography.arrays import Ints, combine_labels, compact_labels, refine_partition, renumber_labels
from pipeline.model import Design
from pipeline.model.queries import join_groupings
from pipeline.model.records import Records


@dataclass(frozen=True)
class Partition:
    """The categories of one attribute in groups, which are numbered in order of first appearance."""

    attribute_index: int
    groups: tuple[int, ...]

    @classmethod
    def from_groups(cls, attribute_index: int, groups: Ints) -> Self:
        """Normalise `groups`, an arbitrary label for each category. Filtered categories, -1, form a group too."""
        _, first_indices, inverse = np.unique(groups, return_index=True, return_inverse=True)
        return cls(attribute_index, tuple(renumber_labels(first_indices)[inverse].tolist()))


type Variable = Partition | Level
type Marginal = frozenset[Variable]


def create_marginal(design: Design, groups: Iterable[Ints], levels: Iterable[Level]) -> Marginal:
    """Return the marginal of a count by `levels` and by `groups`, one grouping of each attribute."""
    partitions = (Partition.from_groups(index, labels) for index, labels in enumerate(groups) if np.ptp(labels))
    return frozenset([*partitions, *(level for level in levels if level is not design.hierarchy.spine[0])])


def project_marginals(
    design: Design, marginals: Iterable[Marginal], groups: Sequence[Ints], levels: Collection[Level]
) -> list[Marginal]:
    """Return all that `marginals` show of the counts by `levels` and by `groups`, one grouping of each attribute."""
    hierarchy, classes = design.hierarchy, list(map(renumber_labels, groups))

    def drop_variables(marginal: Marginal) -> Marginal:
        kept: set[Variable] = {
            item for item in marginal if isinstance(item, Partition) and classes[item.attribute_index].any()
        }
        others = [item for item in marginal if isinstance(item, Level) and item not in levels]
        kept.update(level for level in levels if level in marginal or is_implied(hierarchy, level, others))
        return frozenset(kept - {hierarchy.spine[0]})

    def coarsen_partitions(marginal: Marginal) -> Marginal:
        variables: set[Variable] = {item for item in marginal if isinstance(item, Level)}
        for index in set(map(get_dimension, marginal)) - {-1}:
            if (joined := join_groupings(_refine_partitions(marginal, index), classes[index])).any():
                variables.add(Partition.from_groups(index, joined))
        return frozenset(variables)

    reduced = list(dict.fromkeys(map(drop_variables, marginals)))
    kept_classes = [Partition.from_groups(index, labels) for index, labels in enumerate(classes)]
    partitions = {item for marginal in reduced for item in marginal if isinstance(item, Partition)}
    if all(is_implied(hierarchy, item, kept_classes) for item in partitions):
        return reduced
    # Two groupings can show a class between them that neither shows alone.
    return list(dict.fromkeys(map(coarsen_partitions, close_marginals(hierarchy, reduced))))


def is_implied(hierarchy: Hierarchy, variable: Variable, marginal: Collection[Variable]) -> bool:
    """Whether a record's cell in `marginal` determines its value of `variable`."""
    if isinstance(variable, Level):
        return any(hierarchy.nest_level(level, variable) is not None for level in marginal if isinstance(level, Level))
    if variable.attribute_index not in map(get_dimension, marginal):
        return False
    cells = _refine_partitions(marginal, variable.attribute_index)
    return bool(refine_partition(cells, np.array(variable.groups)).max() == cells.max())


def is_implied_by_any(hierarchy: Hierarchy, marginal: Marginal, sources: Iterable[Marginal]) -> bool:
    """Whether the cells of `marginal` are sums of the cells of one of `sources`."""
    return any(all(is_implied(hierarchy, variable, source) for variable in marginal) for source in sources)


def add_implied(hierarchy: Hierarchy, marginal: Collection[Variable], variables: Iterable[Variable]) -> Marginal:
    """Return those of `variables` that `marginal` determines."""
    return frozenset(variable for variable in variables if is_implied(hierarchy, variable, marginal))


def keep_maximal(edges: Iterable[Marginal]) -> set[Marginal]:
    """Return those of `edges` that are not a proper subset of another."""
    distinct = set(edges)
    return {edge for edge in distinct if not any(edge < other for other in distinct)}


def close_marginals(hierarchy: Hierarchy, marginals: Sequence[Marginal]) -> list[Marginal]:
    """Return the maximal marginals of an acyclic set that contains `marginals`, the smallest first."""
    variables = {variable for marginal in marginals for variable in marginal}
    crossing_pairs = [pair for pair in combinations(variables, 2) if get_dimension(pair[0]) == get_dimension(pair[1])]
    edges = keep_maximal(add_implied(hierarchy, marginal, variables) for marginal in (*marginals, *crossing_pairs))
    while len(core := reduce_marginals(edges)) > 1:
        # Eliminate one variable on a cycle: the one whose marginals have the smallest cross.
        crosses = (frozenset().union(*(edge for edge in core if item in edge)) for item in frozenset().union(*core))
        edges = keep_maximal([*edges, add_implied(hierarchy, min(crosses, key=_get_sort_key), variables)])
    return sorted(edges, key=_get_sort_key)


def reduce_marginals(marginals: Iterable[Marginal], kept: Collection[Variable] = ()) -> set[Marginal]:
    """Return Graham's reduction of `marginals`: the `kept` variables, those that connect them, and those on cycles."""
    core = set(marginals)
    while True:
        degrees = Counter(variable for edge in core for variable in edge)
        reduced = keep_maximal(frozenset(item for item in edge if degrees[item] > 1 or item in kept) for edge in core)
        if reduced == core:
            return core
        core = reduced


def label_records(records: Records, marginal: Marginal) -> Ints:
    """Return the cell index of each record in `marginal`."""
    finest = next((item for item in marginal if isinstance(item, Level) and item.is_leaf_level and not item.base), None)
    labels = [
        records.get_areas(variable)
        if isinstance(variable, Level)
        else np.array(variable.groups, np.int32)[records.categories[variable.attribute_index]]
        for variable in marginal
        if finest is None
        or variable is finest
        or not isinstance(variable, Level)
        or variable.base  # others add nothing
    ]
    return compact_labels(combine_labels([np.zeros(len(records), np.int8), *labels]))[0]


def describe_marginal(design: Design, marginal: Marginal) -> str:
    """Return a name such as "sex * age by district"."""
    hierarchy = design.hierarchy
    finest = [level for level in hierarchy.levels if level in marginal]
    for level in [*reversed(hierarchy.off_spine), *hierarchy.spine]:
        if level in finest and is_implied(hierarchy, level, set(finest) - {level}):
            finest.remove(level)
    indices = sorted({variable.attribute_index for variable in marginal if isinstance(variable, Partition)})
    attributes = " * ".join(design.schema.attributes[index].name for index in indices) or "total"
    return f"{attributes} by {' and '.join(level.name for level in finest) or hierarchy.spine[0].name}"


def get_dimension(variable: Variable) -> int:
    """Return the index of the attribute of `variable`, or -1 for a level."""
    return variable.attribute_index if isinstance(variable, Partition) else -1


def _get_sort_key(marginal: Marginal) -> tuple[int, list[str]]:
    """Return the approximate number of cells, and a description that breaks ties in the same way in every run."""
    sizes: dict[int, int] = {}
    for variable in marginal:
        size = len(variable) if isinstance(variable, Level) else max(variable.groups) + 1
        sizes[get_dimension(variable)] = max(size, sizes.get(get_dimension(variable), 1))
    return math.prod(sizes.values()), sorted(item.name if isinstance(item, Level) else str(item) for item in marginal)


def _refine_partitions(marginal: Iterable[Variable], attribute_index: int) -> Ints:
    """Return the common refinement of the partitions of one attribute, of which `marginal` must have one."""
    partitions = (item for item in marginal if isinstance(item, Partition) and item.attribute_index == attribute_index)
    return reduce(refine_partition, (np.array(item.groups) for item in partitions))
