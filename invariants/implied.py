"""Propagation of the rules up the spine, so that no solution at one level makes a lower level infeasible."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from geography import Hierarchy
from geography.arrays import Bools, Ints
from invariants.regions import Region, merge_components
from invariants.rules import UNBOUNDED, InvariantError, Rule
from invariants.system import RowSystem

MAX_LIMITS = 300_000_000  # areas times limited sums at one level
MAX_LOOKAHEAD = 20_000  # variables in the integer program that keeps the descendants of one sibling group feasible


@dataclass(frozen=True, eq=False)
class Limits:
    """The feasible regions of a range of areas.

    Attributes:
        system: The rows that are constrained.
        lower: The minimum of each sum, [area, row].
        upper: The maximum of each sum, [area, row], or `UNBOUNDED`.
        components: By area index, the components of each region that `lower` and `upper` do not fully describe.
    """

    system: RowSystem
    lower: Ints
    upper: Ints
    components: dict[int, tuple[Region, ...]] = field(default_factory=dict)

    def slice_areas(self, first: int, last: int) -> Limits:
        """Return the limits of the areas in `range(first, last)`."""
        areas = range(first, last) if self.components else ()
        components = {area - first: self.components[area] for area in areas if area in self.components}
        return Limits(self.system, self.lower[first:last], self.upper[first:last], components)

    def get_region(self, area: int) -> Region:
        """Return the feasible region of the area with the index `area`."""
        return Region(self.system, self.lower[area], self.upper[area], self.components.get(area, ()))

    def with_rows(self, rows: slice | int, lower: Ints, upper: Ints) -> Limits:
        """Return a copy with new limits for `rows`. It holds floats, so that a limit can be a fitted value."""
        result = Limits(self.system, self.lower.astype(float), self.upper.astype(float), self.components)
        result.lower[:, rows], result.upper[:, rows] = lower, upper
        return result


Constraints = tuple[Limits, ...]  # one for each level of the spine, root first


def derive_constraints(hierarchy: Hierarchy, is_possible: Bools, rules: Sequence[Rule]) -> Constraints:
    """Return the limits that `rules` imply at each level. `is_possible` is false for the structural zeros."""
    levels = []
    for depth, limits in _derive_levels(hierarchy, _build_systems(hierarchy, is_possible, rules), rules):
        _check_lookahead(_count_group_variables(hierarchy, depth, limits), rules)
        levels.append(limits)
    return tuple(reversed(levels))


def compute_lookahead_bound(
    hierarchy: Hierarchy, is_possible: Bools, bounds: Sequence[Rule], exact: Sequence[Rule]
) -> int:
    """Return an upper bound on the variables of any sibling group's integer program, for any values of `exact`.

    The `lower` and `upper` of the rules in `exact` are not read. Raises `InvariantError` if `derive_constraints`
    would raise it for all values.
    """
    rules, exact_depth = [*exact, *bounds], max((rule.depth for rule in exact), default=-1)
    systems = _build_systems(hierarchy, is_possible, rules)
    max_count = nested_count = 0
    for depth, limits in _derive_levels(hierarchy, systems, bounds):
        if depth == exact_depth:
            # These components follow from the bounds alone, and the root's program contains them all.
            nested_count = sum(region.variable_count for regions in limits.components.values() for region in regions)
            _check_lookahead(nested_count, rules)
            break
        max_count = max(max_count, _count_group_variables(hierarchy, depth, limits))
        _check_lookahead(max_count, rules)
    for depth in {rule.depth for rule in rules if 0 < rule.depth <= exact_depth}:
        system = systems[depth]
        is_free = np.ones(system.atom_count, bool)
        for rule in (rule for rule in exact if rule.depth == depth):
            rows = system.find_rows(rule.row_of_cell)[1]
            is_free[rows[rows < system.atom_count]] = False
        nested_count += len(hierarchy.spine[depth]) * int(is_free.sum())
    if not nested_count:
        return max_count
    return max(max_count, nested_count + hierarchy.max_sibling_count * systems[0].atom_count)


def _build_systems(hierarchy: Hierarchy, is_possible: Bools, rules: Sequence[Rule]) -> list[RowSystem]:
    """Return the rows of each level, root first. They depend on the rules' cells, not on their values."""
    systems: list[RowSystem] = []
    for depth in reversed(range(len(hierarchy.spine))):
        labellings = [rule.row_of_cell for rule in rules if rule.depth == depth]
        if systems and not labellings:
            systems.append(systems[-1])
        else:
            child_layers = list(systems[-1].layers) if systems else []
            systems.append(RowSystem.from_labellings(is_possible, labellings + child_layers))
        check_limit_count(len(hierarchy.spine[depth]), systems[-1].row_count, hierarchy.spine[depth].name)
    return systems[::-1]


def _derive_levels(
    hierarchy: Hierarchy, systems: Sequence[RowSystem], rules: Sequence[Rule]
) -> Iterator[tuple[int, Limits]]:
    """Yield the depth and the limits of each level, finest first."""
    children: Limits | None = None
    for depth, system in reversed(list(enumerate(systems))):
        shape = (len(hierarchy.spine[depth]), system.row_count)
        limits = Limits(system, np.zeros(shape, np.int32), np.full(shape, UNBOUNDED, np.int32))
        for rule in rules:
            if rule.depth == depth:
                _intersect_limits(limits, rule.row_of_cell, rule.lower, rule.upper)
        if children:
            starts = hierarchy.child_starts[depth]
            summed = _sum_limits(children, starts)
            for layer in children.system.layers:
                _intersect_limits(limits, layer, *summed)
        system.tighten_limits(limits.lower, limits.upper)
        if children:
            children_have_rules = any(rule.depth == depth + 1 for rule in rules)
            limits.components.update(_derive_components(children, starts, children_have_rules))
        yield depth, limits
        children = limits


def merge_limits(limits: Limits, starts: Ints) -> Limits:
    """Return the limits of the unions of consecutive areas that begin at `starts`, which ends with their number."""
    lower, upper = (np.minimum(sums, UNBOUNDED).astype(np.int32) for sums in _sum_limits(limits, starts))
    return Limits(limits.system, lower, upper, _derive_components(limits, starts, children_have_rules=True))


def _sum_limits(limits: Limits, starts: Ints) -> list[Ints]:
    return [np.add.reduceat(limit, starts[:-1], dtype=np.int64) for limit in (limits.lower, limits.upper)]


def check_limit_count(area_count: int, row_count: int, level_name: str) -> None:
    """Raise `InvariantError` if a level has more than `MAX_LIMITS` constrained sums."""
    if (sum_count := area_count * row_count) > MAX_LIMITS:
        raise InvariantError(
            f"the invariants fix or bound {sum_count:,} sums at level {level_name}, and the limit is {MAX_LIMITS:,}. "
            "Make a smaller query exact, or make it exact at a coarser level"
        )


def _intersect_limits(limits: Limits, labels: Ints, lower: Ints, upper: Ints) -> None:
    classes, rows = limits.system.find_rows(labels)
    limits.lower[:, rows] = np.maximum(limits.lower[:, rows], lower[:, classes])
    limits.upper[:, rows] = np.minimum(limits.upper[:, rows], upper[:, classes])


def _derive_components(children: Limits, starts: Ints, children_have_rules: bool) -> dict[int, tuple[Region, ...]]:
    """Return the components of each parent whose summed limits allow counts that are infeasible for its children.

    Limits describe the parent in full when it has one child that they describe, or when each child is a box: a sum
    of boxes is the box of the summed limits.
    """
    is_composite = np.zeros(len(children.lower), bool)
    is_composite[list(children.components)] = True
    is_not_box = is_composite | children.system.find_binding_groups(children.lower, children.upper).any(axis=1)
    is_sum = np.logical_or.reduceat(is_not_box, starts[:-1]) & ((np.diff(starts) > 1) | is_composite[starts[:-1]])
    result = {}
    for parent in np.flatnonzero(is_sum).tolist():
        components: list[Region] = []
        for child in range(starts[parent], starts[parent + 1]):
            region = children.get_region(child)
            # A child at a level without rules equals the sum of its components.
            components += region.components if region.components and not children_have_rules else [region]
        result[parent] = merge_components(components)
    return result


def _count_group_variables(hierarchy: Hierarchy, depth: int, limits: Limits) -> int:
    """Return the variable count of the largest integer program among the sibling groups at `depth`."""
    group_starts = hierarchy.child_starts[depth - 1] if depth else np.arange(2)
    variable_counts = np.zeros(len(limits.lower), np.int64)
    for area in limits.components:
        variable_counts[area] = limits.get_region(area).variable_count
    return int(np.add.reduceat(variable_counts, group_starts[:-1]).max())


def _check_lookahead(variable_count: int, rules: Sequence[Rule]) -> None:
    if variable_count > MAX_LOOKAHEAD:
        raise InvariantError(
            f"these invariants cannot be guaranteed together: {'; '.join(rule.name for rule in rules)}. "
            f"They cross in so many areas that they need an integer program of {variable_count:,} unknowns, "
            f"and the limit is {MAX_LOOKAHEAD:,}. Drop one of the crossing invariants, or release each region alone"
        )
