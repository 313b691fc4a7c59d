"""The best linear unbiased estimate of any sum over the tree, and its variance, by generalised least squares.

Likelihoods are pooled upward, and each sibling group is then conditioned on its parent's estimate. For the variance of
a sum, its weights are passed upward: each sibling group adds its contribution, and leaves a weight on the parent.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from geography import Hierarchy
from geography.arrays import Floats, Ints, split_batches
from pipeline.errors import InputError

_MAX_ELEMENTS = 300_000_000  # in the covariances of one level
_BATCH_ELEMENTS = 4_000_000


class LevelLikelihood(NamedTuple):
    """The Gaussian likelihood of one level's measurements, in information form.

    Attributes:
        profile: The index into `precisions` of each area.
        precisions: The precision matrices [profile, cell, cell].
        information: The information vectors [area, cell]: precision times mean.
    """

    profile: Ints
    precisions: Floats
    information: Floats


class _Covariances:
    """One covariance matrix per profile, stored as eigenvalues and eigenvectors.

    Some eigenvalues represent zero and some infinity, so a dense matrix would lose the digits of those in between.
    """

    def __init__(self, matrices: Floats, is_precision: bool = False) -> None:
        values, self._vectors = np.linalg.eigh(matrices)
        self.values = 1 / np.maximum(values, 1e-300) if is_precision else values

    def to_dense(self, power: int) -> Floats:
        """Return the matrices [profile, cell, cell], raised to `power`."""
        matrices: Floats = self._vectors * self.values[:, None] ** power @ self._vectors.mT
        return matrices

    def multiply_vectors(self, profile: Ints, vectors: Floats, power: int = 1) -> Floats:
        """Return each area's covariance, raised to `power`, times its `vectors` [area, cell, sum]."""
        result, order = np.empty(vectors.shape), np.argsort(profile, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(profile[order])) + 1):
            basis, values = self._vectors[profile[rows[0]]], self.values[profile[rows[0]]]
            rotated = np.tensordot(vectors[rows], basis, (1, 0)) * values**power
            result[rows] = np.tensordot(rotated, basis, (2, 1)).mT
        return result


class _Pooled(NamedTuple):
    """Each area's estimate from the measurements of its subtree, or from those of its children's subtrees only."""

    profile: Ints
    covariances: _Covariances
    estimates: Floats  # [area, cell, 1]


class TreeEstimator:
    """The generalised least squares estimator for the `likelihoods` of a spine, root first.

    `diffuse_variance` represents infinity in the directions that a leaf's measurements do not determine.
    `is_diffuse` tells whether there is such a direction.
    """

    def __init__(self, hierarchy: Hierarchy, likelihoods: Sequence[LevelLikelihood], diffuse_variance: float) -> None:
        self._starts, leaves = hierarchy.child_starts, likelihoods[-1]
        covariances, size = _Covariances(leaves.precisions, is_precision=True), leaves.information.shape[1]
        is_undetermined = covariances.values >= 1e11 * covariances.values.min(axis=1, keepdims=True, initial=1e200)
        covariances.values[is_undetermined], self.is_diffuse = diffuse_variance, bool(is_undetermined.any())
        estimates = covariances.multiply_vectors(leaves.profile, leaves.information[:, :, None])
        self._areas, self._sibling_groups = [_Pooled(leaves.profile, covariances, estimates)], list[_Pooled]()
        for level, starts in zip(likelihoods[-2::-1], reversed(self._starts), strict=True):
            children = self._areas[0]
            # Areas with the same profile and the same multiset of child profiles share a covariance.
            hashes = np.random.default_rng(0).integers(2**62, size=len(children.covariances.values))
            signatures = np.column_stack([level.profile, np.add.reduceat(hashes[children.profile], starts[:-1])])
            _, representatives, profile = np.unique(signatures, return_index=True, return_inverse=True, axis=0)
            validate_size(len(representatives) * size**2)
            shape = len(profile), len(hashes)
            members = sparse.csr_matrix((np.ones(len(children.profile)), children.profile, starts), shape)
            summed = members[representatives] @ children.covariances.to_dense(1).reshape(-1, size**2)
            estimates = np.add.reduceat(children.estimates, starts[:-1])
            group = _Pooled(profile, _Covariances(summed.reshape(-1, size, size)), estimates)
            precisions = level.precisions[level.profile[representatives]]
            covariances = _Covariances(group.covariances.to_dense(-1) + precisions, is_precision=True)
            information = level.information[:, :, None] + group.covariances.multiply_vectors(profile, estimates, -1)
            self._areas.insert(0, _Pooled(profile, covariances, covariances.multiply_vectors(profile, information)))
            self._sibling_groups.insert(0, group)
        self._estimates = [self._areas[0].estimates]
        for starts, group, children in zip(self._starts, self._sibling_groups, self._areas[1:], strict=True):
            multipliers = group.covariances.multiply_vectors(group.profile, self._estimates[-1] - group.estimates, -1)
            corrections = children.covariances.multiply_vectors(
                children.profile, multipliers.repeat(np.diff(starts), 0)
            )
            self._estimates.append(children.estimates + corrections)

    def estimate_sums(self, depth: int, starts: Ints, areas: Ints, cells: Floats) -> tuple[Floats, Floats]:
        """Return the estimates and variances [set, sum] of weighted sums of cells over sets of areas.

        Args:
            depth: The spine level of the areas.
            starts: Offsets into `areas`: set `s` has `areas[starts[s]:starts[s + 1]]`.
            areas: Area indices.
            cells: The weights [cell, sum].
        """
        estimates = sum_area_sets(self._estimates[depth][:, :, 0], starts, areas) @ cells
        if not depth or (np.diff(starts) != 1).any():
            return estimates, self._compute_variances(depth, starts, areas, cells)
        # Siblings with the same profile have the same variances.
        parents = np.searchsorted(self._starts[depth - 1], areas, "right")
        keys = self._areas[depth].profile[areas] * (parents.max() + 1) + parents
        _, distinct, inverse = np.unique(keys, return_index=True, return_inverse=True)
        return estimates, self._compute_variances(depth, np.arange(len(distinct) + 1), areas[distinct], cells)[inverse]

    def _compute_variances(self, depth: int, starts: Ints, areas: Ints, cells: Floats) -> Floats:
        """Return the variances [set, sum], in batches of sums that bound the memory of the largest set."""
        row_count = max(int(np.diff(starts).max()), len(self._areas[depth].covariances.values))
        batch_size = 1 + _BATCH_ELEMENTS // (row_count * len(cells))
        batches = np.split(cells, range(batch_size, cells.shape[1], batch_size), axis=1)
        return np.hstack([self._propagate_weights(depth, starts, areas, batch) for batch in batches])

    def _propagate_weights(self, depth: int, starts: Ints, areas: Ints, cells: Floats) -> Floats:
        variances, level = np.zeros((len(starts) - 1, cells.shape[1])), self._areas[depth]
        profiles = np.arange(len(level.covariances.values))
        by_profile = level.covariances.multiply_vectors(profiles, np.broadcast_to(cells, (len(profiles), *cells.shape)))
        for first, last in split_batches(starts, _BATCH_ELEMENTS // cells.size + 1):
            sets = np.repeat(np.arange(first, last), np.diff(starts[first : last + 1]))
            nodes = areas[starts[first] : starts[last]]
            cross_covariance = by_profile[level.profile[nodes]]  # of each node's cells with its set's sums
            np.add.at(variances, sets, (cross_covariance * cells).sum(axis=1))
            for parent_depth in reversed(range(depth)):
                parent, group = self._areas[parent_depth], self._sibling_groups[parent_depth]
                parents = np.searchsorted(self._starts[parent_depth], nodes, "right") - 1
                keys, pair = np.unique(sets * len(parent.profile) + parents, return_inverse=True)
                aggregation = sparse.csr_matrix((np.ones(len(pair)), (pair, np.arange(len(pair)))))
                summed = (aggregation @ cross_covariance.reshape(len(pair), -1)).reshape(len(keys), *cells.shape)
                sets, nodes = np.divmod(keys, len(parent.profile))
                weights = group.covariances.multiply_vectors(parent.profile[nodes], summed, -1)
                cross_covariance = parent.covariances.multiply_vectors(parent.profile[nodes], weights)
                np.add.at(variances, sets, (weights * (cross_covariance - summed)).sum(axis=1))
        if not variances.min(initial=0) > -0.01:
            raise InputError("the variances of these measurements are too far apart to combine reliably")
        return np.maximum(variances, 0)


def sum_area_sets[Rows: (Floats, sparse.csr_array)](rows: Rows, starts: Ints, areas: Ints) -> Rows:
    """Return the sum of `rows` [area, column] over each set `areas[starts[s]:starts[s + 1]]`."""
    sums: Rows = sparse.csr_array((np.ones(len(areas)), areas, starts), (len(starts) - 1, rows.shape[0])) @ rows
    return sums


def validate_size(element_count: int) -> None:
    """Raise `InputError` if a query needs an array of `element_count` elements, and that exceeds the limit."""
    if element_count > _MAX_ELEMENTS:
        raise InputError(
            f"the query takes {element_count:,} numbers at once, and the limit is {_MAX_ELEMENTS:,}. "
            "Ask for fewer cells at a time, with where"
        )
