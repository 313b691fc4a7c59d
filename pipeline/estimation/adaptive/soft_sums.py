"""Soft constraints that keep sums of tree nodes near the pooled counts of off-spine areas."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
lazy from scipy import sparse

from geography.arrays import Floats, Ints
from pipeline.estimation.adaptive.problem import DetailCounts, SparseMatrix
from pipeline.estimation.unit_moves import Inequalities

_ROUNDING_DEVIATIONS = 0.5  # how far rounding may move a sum
_MAX_VARIANCE_RATIO = 10


class SoftSums(NamedTuple):
    """`matrix @ counts` should be near `targets`, with `variances`, for counts that are flattened from [row, cell]."""

    matrix: SparseMatrix
    targets: Floats
    variances: Floats

    def limit_variances(self, variances: Floats) -> Floats:
        """Return the flattened `variances` of the counts, at most a few times those of the sums that they are in.

        The sums determine such counts anyway, and a wider range of variances slows the projection in proportion.
        """
        limited = variances.copy()
        np.minimum.at(
            limited, self.matrix.indices, _MAX_VARIANCE_RATIO * np.repeat(self.variances, np.diff(self.matrix.indptr))
        )
        return limited

    def bound_rounding(self, values: Floats) -> Inequalities:
        """Return the inequalities that keep the sums of integers near those of the real `values`."""
        sums, tolerances = self.matrix @ values.reshape(-1), _ROUNDING_DEVIATIONS * np.sqrt(self.variances)
        bounds = np.concatenate([np.rint(sums + tolerances), -np.rint(sums - tolerances)])
        return Inequalities(sparse.vstack([self.matrix, -self.matrix], "csr"), bounds)


class OffSpineTargets(NamedTuple):
    """The pooled `counts` of one detail in all off-spine rows, and their `variances`, of shape [row, cell].

    Attributes:
        parts: By depth, the indicator matrix [off-spine row, node row] of `OffSpineNodes.parts`.
        pluralities: Those of `OffSpineNodes.pluralities`.
    """

    counts: Floats
    variances: Floats
    parts: Sequence[SparseMatrix]
    pluralities: Sequence[SparseMatrix]

    def sum_parts(self, nodes: Sequence[DetailCounts]) -> Floats:
        """Return the counts of the off-spine rows, from those of the `nodes` by depth."""
        terms = (matrix @ cells.counts for matrix, cells in zip(self.parts, nodes, strict=True))
        sums: Floats = sum(terms, np.zeros(self.counts.shape))
        return sums


class DepthTargets:
    """The soft sums of the chunks of one `depth` of `nodes`.

    A shift of a node is taken to shift the off-spine area that has the largest share of it. Each chunk makes up
    for the error that the earlier ones leave.
    """

    def __init__(self, targets: OffSpineTargets, nodes: Sequence[DetailCounts], depth: int) -> None:
        self._residuals, self._variances = targets.counts - targets.sum_parts(nodes), targets.variances
        self._pluralities = targets.pluralities[depth].tocsc()

    def create_sums(self, selected: Ints, indices: Ints, counts: Floats) -> SoftSums | None:
        """Return the sums of `counts`, whose rows `indices` are the nodes' rows `selected`, or None if it has none."""
        entries = self._pluralities[:, selected].tocoo()
        if not entries.nnz:
            return None
        rows, positions = np.unique(entries.row, return_inverse=True)
        matrix = sparse.csr_array((entries.data, (positions, indices[entries.col])), shape=(len(rows), len(counts)))
        by_cell = sparse.kron(matrix, sparse.eye_array(counts.shape[1], dtype=np.int64), "csr")
        targets = matrix @ counts + self._residuals[rows]
        return SoftSums(by_cell, targets.reshape(-1), self._variances[rows].reshape(-1))

    def record_shifts(self, selected: Ints, shifts: Floats) -> None:
        """Account for the `shifts` of the rows `selected`."""
        self._residuals -= self._pluralities[:, selected] @ shifts
