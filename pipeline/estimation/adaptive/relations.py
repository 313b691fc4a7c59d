"""The linear inequalities among the groups of one area and cell, as a circuit of sums and maxima.

A list can have exponentially many families of disjoint groups. The circuit finds the tightest one without listing them.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
lazy from scipy import sparse

from geography.arrays import Floats, Ints, iterate_slices
from pipeline.estimation.adaptive.problem import DetailCounts
from pipeline.estimation.unit_moves import Inequalities

_CHUNK_VALUES = 2_000_000  # nodes times areas times cells


class Gate(NamedTuple):
    """The sum or the maximum of the earlier nodes `left` and `right`."""

    is_maximum: bool
    left: int
    right: int


class Relation(NamedTuple):
    """`node` is at most 0. It bounds `group` from above if `is_cover`, and else from below; None is the population."""

    node: int
    group: int | None
    is_cover: bool


class AreaLayout(NamedTuple):
    """Where the counts of some areas are, and their bounds, which are infinite if unknown.

    Attributes:
        positions: The row of each [group, area], or -1.
        populations: By [area, cell].
        max_totals: If the rows have one cell, a further bound on each [group, area].
        population_rows: If the populations are variables too, the row of each area, which must equal `populations`.
    """

    positions: Ints
    populations: Floats
    max_totals: Floats | None = None
    population_rows: Ints | None = None

    def find_tight_totals(self, counts: Floats, max_slack: float) -> Inequalities:
        """Return the inequalities of `max_totals` whose slack in `counts` is below `max_slack`."""
        rows, bounds = np.zeros(0, np.int64), np.zeros(0)
        if self.max_totals is not None:
            is_tight = (self.positions >= 0) & (self.max_totals - counts[self.positions, 0] < max_slack)
            rows, bounds = self.positions[is_tight], self.max_totals[is_tight]
        entries = np.ones(len(rows), np.int64), rows, np.arange(len(rows) + 1)
        return Inequalities(sparse.csr_array(entries, shape=(len(rows), counts.size)), bounds)


@dataclass(frozen=True, eq=False)
class GroupRelations:
    """What a list of `group_count` groups implies for any persons.

    The nodes are each group's count, each group's negated count, the negated population, and then `gates`. Where a
    group lacks a detail, its count is 0 and its negated count is minus infinity, so every inequality remains valid.

    Attributes:
        subgroups: For each group that contains others, all of them.
    """

    group_count: int
    gates: Sequence[Gate]
    relations: Sequence[Relation]
    subgroups: Mapping[int, Ints]

    @property
    def input_count(self) -> int:
        """The number of nodes that are not gates."""
        return 2 * self.group_count + 1

    def find_originals(self) -> Ints:
        """Return for each group the first one that equals it for any persons, which can be itself."""
        originals = np.arange(self.group_count)
        for group, contained in self.subgroups.items():
            equal_groups = (other for other in contained.tolist() if group in self.subgroups.get(other, ()))
            originals[group] = min([group, *equal_groups])
        return originals

    def find_violation(self, counts: Ints, layout: AreaLayout) -> tuple[Relation, int] | None:
        """Return a relation that `counts`, of shape [row, cell], violate and the index of its area, or None."""
        for first, values in self._evaluate_nodes(counts, layout):
            if len(violations := np.argwhere(values[[relation.node for relation in self.relations]] > 0)):
                return self.relations[violations[0, 0]], first + int(violations[0, 1]) // counts.shape[1]
        return None

    def is_satisfied(self, counts: Ints, layout: AreaLayout) -> bool:
        """Whether `counts`, of shape [row, cell], satisfy every relation and `layout.max_totals`."""
        return not len(layout.find_tight_totals(counts, 0).bounds) and not self.find_violation(counts, layout)

    def compute_max_sums(self, cells: DetailCounts, area_count: int) -> Floats:
        """Return the largest sum of disjoint groups in `cells`, by [area, cell]. The population is at least that."""
        sums = np.zeros((area_count, cells.counts.shape[1]))
        nodes = [relation.node for relation in self.relations if relation.group is None]
        listed = np.flatnonzero(np.bincount(cells.rows % area_count))
        for chunk in iterate_slices(len(listed), _CHUNK_VALUES // self.group_count):
            positions = cells.find_positions(self.group_count, area_count, areas := listed[chunk])
            chunks = self._evaluate_nodes(cells.counts, AreaLayout(positions, sums[areas]))
            sums[areas] = np.concatenate([values[nodes].max(axis=0) for _, values in chunks]).reshape(len(areas), -1)
        return sums

    def find_inequalities(self, counts: Floats, layout: AreaLayout, max_slack: float) -> Inequalities:
        """Return each relation's tightest inequality in each area and cell, if its slack is below `max_slack`."""
        totals = layout.find_tight_totals(counts, max_slack)
        matrices, bounds, width = [totals.matrix], [totals.bounds], counts.shape[1]
        roots = np.array([relation.node for relation in self.relations])
        for first, values in self._evaluate_nodes(counts, layout):
            relations, points = np.nonzero(values[roots] > -max_slack)
            indices, nodes = self._trace_inputs(values, roots[relations], points)
            areas, cells = np.divmod(points[indices] + first * width, width)
            is_population = nodes == 2 * self.group_count
            bounds.append(np.zeros(len(points)))
            rows = layout.positions[nodes % self.group_count, areas]
            if layout.population_rows is None:
                bounds[-1][indices[is_population]] = layout.populations[areas[is_population], cells[is_population]]
                rows[is_population] = -1
            else:
                rows[is_population] = layout.population_rows[areas[is_population]]
            is_term = rows >= 0
            coordinates = indices[is_term], (rows * width + cells)[is_term]
            signs = np.where(nodes[is_term] < self.group_count, 1, -1)
            matrices.append(sparse.csr_array((signs, coordinates), shape=(len(points), counts.size)))
        return Inequalities(sparse.vstack(matrices, "csr"), np.concatenate(bounds))

    def _evaluate_nodes(self, counts: Floats, layout: AreaLayout) -> Iterator[tuple[int, Floats]]:
        """Yield the first area of each chunk of areas, and its values, [node, area * cell]."""
        group_count, node_count = self.group_count, self.input_count + len(self.gates)
        for areas in iterate_slices(len(layout.populations), _CHUNK_VALUES // (node_count * counts.shape[1]) + 1):
            positions = layout.positions[:, areas]
            values, is_listed = np.empty((node_count, positions.shape[1], counts.shape[1])), positions >= 0
            values[:group_count], values[group_count : 2 * group_count] = 0, -np.inf
            values[:group_count][is_listed] = listed = counts[positions[is_listed]]
            values[group_count : 2 * group_count][is_listed] = -listed
            values[2 * group_count] = -layout.populations[areas]
            for node, (is_maximum, left, right) in enumerate(self.gates, self.input_count):
                (np.maximum if is_maximum else np.add)(values[left], values[right], out=values[node])
            yield areas.start, values.reshape(node_count, -1)

    def _trace_inputs(self, values: Floats, roots: Ints, points: Ints) -> tuple[Ints, Ints]:
        """Return pairs of an index in `roots` and an input node, whose `values` sum to that root's at its point."""
        pending = defaultdict[int, list[Ints]](list)
        for indices in np.split(np.arange(len(roots)), np.flatnonzero(np.diff(roots)) + 1) if len(roots) else ():
            pending[int(roots[indices[0]])].append(indices)
        for node in reversed(range(self.input_count, len(values))):
            if node not in pending or not len(indices := np.concatenate(pending.pop(node))):
                continue
            is_maximum, left, right = self.gates[node - self.input_count]
            if is_maximum:
                is_left = values[left][points[indices]] >= values[right][points[indices]]
                pending[left].append(indices[is_left])
                pending[right].append(indices[~is_left])
            else:
                pending[left].append(indices)
                pending[right].append(indices)
        inputs = {0: np.zeros(0, np.int64)} | {node: np.concatenate(arrays) for node, arrays in pending.items()}
        return np.concatenate(list(inputs.values())), np.repeat(list(inputs), list(map(len, inputs.values())))
