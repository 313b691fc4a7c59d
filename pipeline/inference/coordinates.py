"""Coordinates for an area's unknown counts, whose number follows the measured cells and not the schema.

A cell of a query is an indicator vector over the cells of a common refinement, the atoms. Only the span of the observed
cells can be estimated. It splits into the span of an exact query, which needs no estimation, and its orthogonal
complement, which gets an orthonormal basis. All of it is derived from inner products, so no array has an axis of atoms.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np
from scipy import sparse

from geography.arrays import Floats, Ints, compute_offsets
from pipeline.inference.linear import validate_size
from pipeline.model import Query

_TOLERANCE = 1e-9  # a squared norm below this fraction of a cell's is rounding error
_BATCH_CELLS = 4096


class Coordinates:
    """Expresses the cells of queries as a known sum of the cells of `exact`, plus a weighted sum of the unknowns.

    Args:
        atoms: An unfiltered query that refines every query that is passed.
        observed: The queries whose cells are observed with noise.
        exact: The query whose cells are known in every area, if any.

    Attributes:
        size: The number of unknowns.
        observed_weights: For each of `observed`, the weights [cell, unknown].
    """

    def __init__(self, atoms: Query, observed: Sequence[Query], exact: Query | None) -> None:
        self._representatives = [np.unique(groups, return_index=True)[1] for groups in atoms.groups]
        self._observed, self._exact = observed, exact
        self._exact_norms = self._count_atoms(exact) if exact else np.zeros(0)
        offsets = compute_offsets(np.array([query.size for query in observed], np.int64))
        validate_size(4 * int(offsets[-1]) ** 2)
        self._observed_exact_weights = sparse.vstack(
            [sparse.csr_array((0, len(self._exact_norms))), *map(self.compute_exact_weights, observed)], "csr"
        )
        gram = np.vstack([np.zeros((0, offsets[-1])), *(self._multiply_residuals(q).toarray() for q in observed)])
        norms = np.sqrt(np.concatenate([np.zeros(0), *map(self._count_atoms, observed)]))
        gram /= np.outer(norms, norms)
        values, vectors = np.linalg.eigh(gram)
        roots, vectors = np.sqrt(values[values > _TOLERANCE]), vectors[:, values > _TOLERANCE]
        vectors[gram.diagonal() < _TOLERANCE] = 0  # `exact` determines these cells
        self.size, self._basis = len(roots), vectors / roots / norms[:, None]
        self.observed_weights: list[Floats] = np.split(vectors * roots * norms[:, None], offsets[1:])[:-1]

    def compute_exact_weights(self, query: Query) -> sparse.csr_array:
        """Return the weights [cell, exact cell] of the projection of `query` onto the exact query."""
        if self._exact is None:
            return sparse.csr_array((query.size, 0))
        overlaps = self._count_overlaps(query, self._exact)
        overlaps.data /= self._exact_norms[overlaps.indices]
        return overlaps

    def compute_unknown_weights(self, query: Query) -> Floats:
        """Return the weights [cell, unknown] of `query`, for which `find_undetermined_cell` must return None."""
        weights: Floats = self._multiply_residuals(query) @ self._basis
        weights[(weights**2).sum(axis=1) < _TOLERANCE * self._count_atoms(query)] = 0
        return weights

    def find_undetermined_cell(self, query: Query) -> int | None:
        """Return the index of the first cell of `query` outside the span of the observed and exact cells, if any."""
        # Cells are disjoint, so at most as many as the dimension of the span can be in it.
        cells = slice(self.size + len(self._exact_norms) + 1)
        norms, products = self._count_atoms(query)[cells], self._multiply_residuals(query, cells)
        residuals = norms - self.compute_exact_weights(query)[cells].power(2) @ self._exact_norms
        for first in range(0, len(norms), _BATCH_CELLS):
            batch = slice(first, first + _BATCH_CELLS)
            residuals[batch] -= ((products[batch] @ self._basis) ** 2).sum(axis=1)
        return next(iter(np.flatnonzero(residuals > 10 * _TOLERANCE * norms).tolist()), None)

    def _multiply_residuals(self, query: Query, cells: slice = slice(None)) -> sparse.csr_array:
        """Return the inner products [cell, observed cell], after subtracting the projections onto the exact query."""
        known = self.compute_exact_weights(query)[cells].multiply(self._exact_norms) @ self._observed_exact_weights.T
        overlaps = [self._count_overlaps(query, other)[cells] for other in self._observed]
        return sparse.hstack([sparse.csr_array((known.shape[0], 0)), *overlaps], "csr") - known

    def _count_atoms(self, query: Query) -> Floats:
        """Return the number of atoms in each cell of `query`, which is its squared norm."""
        counts: Floats = self._count_overlaps(query, query).diagonal()
        return counts

    def _count_overlaps(self, left: Query, right: Query) -> sparse.csr_array:
        """Return the number of atoms in both cells, [left cell, right cell], as a Kronecker product over attributes."""
        factors = []
        for categories, *groups in zip(self._representatives, left.groups, right.groups, strict=True):
            pairs = np.array(groups)[:, categories]
            pairs = pairs[:, (pairs >= 0).all(axis=0)]
            shape = tuple(int(group.max()) + 1 for group in groups)
            factors.append(sparse.csr_array((np.ones(pairs.shape[1]), tuple(pairs)), shape))
        product = reduce(lambda first, second: sparse.kron(first, second, "csr"), factors, sparse.csr_array([[1.0]]))
        return product[_index_by_attribute_order(left)][:, _index_by_attribute_order(right)]


def _index_by_attribute_order(query: Query) -> Ints:
    """Return the index that each cell of `query` has when the axes are in the order of the attributes."""
    return Query(tuple(sorted(query.axes, key=lambda axis: axis.attribute)), query.groups).map_cells_from(query)
