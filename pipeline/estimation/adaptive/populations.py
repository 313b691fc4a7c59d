"""Estimates the population from both its noisy counts and the groups within it.

Disjoint groups add up to at most the population. Where they are the more precise side, the population must move.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
lazy from scipy import sparse
lazy from scipy.sparse import linalg

from geography.arrays import Floats, Ints, compute_offsets
from pipeline.estimation.adaptive.dispersion import compute_inflation, fit_variance_terms
from pipeline.estimation.adaptive.problem import DetailChain, SparseMatrix
from pipeline.estimation.adaptive.sibling_fit import build_sum_matrix

_MIN_ERROR_SHARE = 0.05  # of the groups' standard errors at one level and detail, that a noisy population adds
_NEWTON_STEPS, _MAX_ITERATIONS = 12, 200
_TOLERANCE = 0.01  # of the root mean square of the differences between sums that must be equal
_ZERO_VARIANCE = 0.1  # of the minimum 0

type Membership = tuple[int, int, Ints]  # a level, a finer level, and each finer area's area in the first, or -1


class PopulationCells(NamedTuple):
    """One detail of the population at one level. All arrays have the shape [area, cell].

    Attributes:
        counts: The protected counts.
        variance: That of their noise.
        minima: The largest sum of disjoint groups, or 0 if the counts are no bound.
        minimum_variances: The variances of those sums.
        group_error: The sum of the standard errors of all counts of the groups.
    """

    counts: Floats
    variance: float
    minima: Floats
    minimum_variances: Floats
    group_error: float

    @property
    def variances(self) -> Floats:
        """Those of `counts`. Non-negativity limits the error of a small count, however large the noise is."""
        variances: Floats = 1 / (1 / self.variance + 1 / (np.maximum(self.counts, self.minima) + 1) ** 2)
        return variances

    @property
    def is_noisy(self) -> bool:
        """Whether fitting the groups within `counts` would add a notable share to their error."""
        shares = self.variance / (self.variance + self.minimum_variances)
        return bool((shares * np.maximum(self.minima - self.counts, 0)).sum() > _MIN_ERROR_SHARE * self.group_error)

    def shrink_counts(self) -> Floats:
        """Return `counts`, moved towards a common multiple of `minima` as far as noise explains their residuals."""
        means = self.minima * self.counts.sum(axis=0) / np.maximum(self.minima.sum(axis=0), 1)
        residuals, variances, is_used = self.counts - means, self.variances, self.minima > 0
        terms, known_variances = (
            np.stack([self.minima + 1, self.minima**2], axis=-1),
            variances + self.minimum_variances,
        )
        coefficients = fit_variance_terms(residuals[is_used], known_variances[is_used], terms[is_used])
        priors = self.minimum_variances + terms @ coefficients
        priors *= compute_inflation(residuals, priors + variances)
        return np.where(is_used, means + residuals * priors / (priors + variances), self.counts)


def fit_populations(
    details: Mapping[int, Sequence[PopulationCells]], memberships: Sequence[Membership], chain: DetailChain
) -> list[list[Floats]]:
    """Return least-squares counts by detail and level, which add up across `details` and by `memberships`.

    The minima are soft bounds, and each level has the same total weight. Otherwise the noise of the minima would add
    up over small areas, and raise the counts of large ones.
    """
    area_starts = compute_offsets(np.array([len(cells.counts) for cells in details[0]]))
    flat = [cells for levels in details.values() for cells in levels]
    counts = np.concatenate([cells.shrink_counts() for cells in flat], axis=None)
    fields = ((cells.variances, cells.minima, cells.minimum_variances) for cells in flat)
    variances, minima, minimum_variances = (np.concatenate(arrays, axis=None) for arrays in zip(*fields, strict=True))
    scales = np.repeat([len(cells.counts) for cells in flat], [cells.counts.size for cells in flat])
    variances, minimum_variances = scales * variances, scales * np.where(minima > 0, minimum_variances, _ZERO_VARIANCE)
    sums, values = _build_sums(list(details), area_starts, memberships, chain), counts
    multipliers = np.zeros(sums.shape[0])
    for _ in range(_NEWTON_STEPS):  # in each, a violated minimum is a further measurement
        gains = (values < minima) * variances / (variances + minimum_variances)
        means, weights = counts + gains * (minima - counts), variances * (1 - gains)
        multipliers, _ = linalg.cg(
            linalg.aslinearoperator(sums * weights) @ linalg.aslinearoperator(sums.T),
            sums @ means,
            multipliers,
            atol=_TOLERANCE * len(multipliers) ** 0.5,
            maxiter=_MAX_ITERATIONS,
            M=sparse.diags_array(1 / (abs(sums) @ weights)),
        )
        values = means - weights * (sums.T @ multipliers)
        if np.array_equal(values < minima, gains > 0):
            break
    by_detail = np.split(np.maximum(values, 0), area_starts[-1] * np.cumsum(list(map(chain.get_size, details)))[:-1])
    return [np.split(array.reshape(area_starts[-1], -1), area_starts[1:-1]) for array in by_detail]


def _build_sums(
    details: Sequence[int], area_starts: Ints, memberships: Sequence[Membership], chain: DetailChain
) -> SparseMatrix:
    """Return the matrix whose product with counts is 0 if they add up. They are flattened from [detail, area, cell]."""
    area_count, by_level = area_starts[-1], [sparse.csr_array((0, area_starts[-1]))]
    for level, finer, owners in memberships:
        members, shape = np.flatnonzero(owners >= 0), (area_starts[level + 1] - area_starts[level], area_count)
        sums = sparse.csr_array((np.ones(len(members)), (owners[members], area_starts[finer] + members)), shape)
        by_level.append(sums - sparse.eye_array(*shape, k=area_starts[level]))
    area_sums, blocks = sparse.vstack(by_level), []
    for detail in details:
        blocks.append({detail: sparse.kron(area_sums, sparse.eye_array(chain.get_size(detail)), "csr")})
        for coarse in chain.list_parents(detail) if detail else ():
            sums = build_sum_matrix(
                np.arange(area_count), chain.map_cells(detail, coarse), (area_count, chain.get_size(coarse))
            )
            blocks.append({detail: sums, coarse: -sparse.eye_array(sums.shape[0])})
    return sparse.block_array([list(map(row.get, details)) for row in blocks], format="csr")
