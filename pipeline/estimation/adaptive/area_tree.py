"""A tree of areas in which each off-spine area is a union of nodes, and least squares on its counts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
lazy from scipy import sparse
lazy from scipy.sparse import linalg

from geography.arrays import Bools, Floats, Ints
from pipeline.estimation.adaptive.problem import AreaLinks, SparseMatrix

_MAX_ITERATIONS = 150
_TOLERANCE = 0.1  # of the root mean square of the residual counts


class TreeLevel(NamedTuple):
    """The nodes at one depth. If they are the areas of the published level `source`, `source_nodes` has each's node."""

    link: AreaLinks
    source: int | None
    source_nodes: Ints

    def get_node_rows(self, rows: Ints) -> Ints:
        """Return the row of the same group and area among the nodes, for each of the `rows` of `source`."""
        areas = rows % len(self.source_nodes)
        node_rows: Ints = rows - areas + self.source_nodes[areas]
        return node_rows


class OffSpineNodes(NamedTuple):
    """The nodes of the areas of an off-spine level. Both lists have by depth each node's area, or -1.

    Attributes:
        equals_parent: For each area, whether it is all of the spine area that it is linked to.
        parts: The largest nodes within an area, which partition it.
        pluralities: The parts, and their ancestors that have more leaves in the area than in any other, or in none.
    """

    equals_parent: Bools
    parts: Sequence[Ints]
    pluralities: Sequence[Ints]

    @property
    def area_count(self) -> int:
        """The number of areas of the level."""
        return len(self.equals_parent)


@dataclass(frozen=True, eq=False)
class AreaTree:
    """The `levels` by depth, and the nodes of each `off_spine` level by its index among the published levels."""

    levels: Sequence[TreeLevel]
    off_spine: Mapping[int, OffSpineNodes]

    @property
    def depth_links(self) -> list[AreaLinks]:
        """The link of each depth to the one before."""
        return [level.link for level in self.levels]

    @property
    def area_counts(self) -> list[int]:
        """The number of areas of each published level."""
        spine = [len(level.source_nodes) for level in self.levels if level.source is not None]
        return spine + [level.area_count for level in self.off_spine.values()]

    @property
    def part_depth_count(self) -> int:
        """The number of depths down to the deepest part of an off-spine area."""
        by_level = (enumerate(nodes.parts, 1) for nodes in self.off_spine.values())
        return max(count for depths in by_level for count, areas in depths if areas.max() >= 0)

    def reorder_bounds(self, published: Sequence[Floats]) -> list[Floats]:
        """Return by depth the bounds, [group or cell, area], of the `published` levels, or else infinity."""
        bounds = [np.full((len(published[0]), len(level.link.parents)), np.inf) for level in self.levels]
        for level, array in zip(self.levels, bounds, strict=True):
            if level.source is not None:
                array[:, level.source_nodes] = published[level.source]
        return bounds

    def bound_parts(self, bounds: Sequence[Floats], part_bounds: Sequence[Floats], levels: Sequence[int]) -> None:
        """Lower `bounds` in place to `part_bounds` in the parts of the off-spine `levels`, and to the children's sums.

        Both have [group or cell, node] for each depth.
        """
        for depth in reversed(range(len(self.levels))):
            for index in levels:
                is_part = self.off_spine[index].parts[depth] >= 0
                np.minimum(bounds[depth], part_bounds[depth], out=bounds[depth], where=is_part)
            if depth:
                sums = self.levels[depth].link.sum_children(bounds[depth])
                np.minimum(bounds[depth - 1], sums, out=bounds[depth - 1])


class TreeErrors(NamedTuple):
    """A model of the errors of additive counts, with lists by depth and arrays of shape [row, cell].

    The root has no error. Siblings have independent errors with `variances`, conditioned on their parent's.

    Attributes:
        shares: Each row's share of the variances of its siblings, including those that have no row.
        children: The indicator matrix [parent row, row]; it has no rows at the root.
    """

    variances: Sequence[Floats]
    shares: Sequence[Floats]
    children: Sequence[SparseMatrix]

    def compute_sum_variances(self, parts: Sequence[SparseMatrix]) -> Floats:
        """Return the approximate variances of sums of rows, whose indicator matrices by depth are `parts`."""
        marginal = np.zeros(self.variances[0].shape)
        sums: Floats = parts[0] @ marginal
        for depth in range(1, len(self.variances)):
            shares = self.shares[depth]
            marginal = self.variances[depth] * (1 - shares) + shares**2 * (self.children[depth].T @ marginal)
            sums += parts[depth] @ marginal
        return sums

    def condition_on_sums(
        self, parts: Sequence[SparseMatrix], residuals: Floats, variances: Floats
    ) -> tuple[list[Floats], Floats]:
        """Return the least-squares shifts of the rows by depth, and those of independent estimates of their sums.

        The estimates have `variances` and exceed the sums by `residuals`. An unconverged result is less accurate.
        """
        parts, diagonal = parts[: len(self.variances)], self.compute_sum_variances(parts) + variances

        def multiply_covariance(vector: Floats) -> Floats:
            shifts = self._compute_shifts(parts, multipliers := vector.reshape(residuals.shape))
            product: Floats = sum(map(sparse.csr_array.dot, parts, shifts, strict=True), variances * multipliers)
            return product.reshape(-1)

        solution, _ = linalg.cg(
            linalg.LinearOperator((residuals.size,) * 2, multiply_covariance, dtype=float),
            residuals.reshape(-1),
            atol=_TOLERANCE * residuals.size**0.5,
            maxiter=_MAX_ITERATIONS,
            M=sparse.diags_array(1 / diagonal.reshape(-1)),
        )
        multipliers = solution.reshape(residuals.shape)
        return self._compute_shifts(parts, multipliers), -variances * multipliers

    def _compute_shifts(self, parts: Sequence[SparseMatrix], multipliers: Floats) -> list[Floats]:
        """Return the covariance of each row with the sums, times their `multipliers`, in one pass up and one down."""
        gradients, means = [matrix.T @ multipliers for matrix in parts], {}
        for depth in reversed(range(1, len(parts))):
            means[depth] = self.children[depth] @ (self.shares[depth] * gradients[depth])
            gradients[depth - 1] += means[depth]
        shifts = [np.zeros(self.variances[0].shape)]
        for depth in range(1, len(parts)):
            to_children = self.children[depth].T
            contrasts = self.variances[depth] * (gradients[depth] - to_children @ means[depth])
            shifts.append(contrasts + self.shares[depth] * (to_children @ shifts[-1]))
        return shifts
