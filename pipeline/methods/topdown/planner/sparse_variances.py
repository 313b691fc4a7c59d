"""The posterior variance of table rows under the `entropic` estimator, at a cost independent of the number of cells.

As in an analysis of variance, a table's error is a sum of independent components: one for each coarsening that the
table shares with other queries. A component is measured by every query that refines it, and is 0 if an exact invariant
does. The decomposition is exact for nested groupings with equal shares; unequal shares enter through effective sizes.
"""

from collections.abc import Sequence

import numpy as np
lazy from scipy.sparse import csr_array

from geography.arrays import Floats
from pipeline.methods.topdown.budget import MAX_WHOLE_CELLS
from pipeline.methods.topdown.planner.assumptions import (
    compute_category_shares,
    compute_pooling_matrix,
    get_assumed_population,
    get_size_variance,
    list_exact_queries,
)
from pipeline.methods.topdown.planner.lattice import QueryLattice, sum_group_shares
from pipeline.methods.topdown.settings import TopDownSettings
from pipeline.model import Design, Query

_ZIPF_EXPONENT = 1.0  # wide schemas have near-uniform attributes, such as age, as well as skewed ones
_ROW_BIN_COUNT = 12
# Around the parent's composition, a count m in a component of k cells has the variance m + _DISPERSION * m^2 / k.
_DISPERSION = 0.3
_NOISE_LIMITED_COUNT = 10  # a cell with fewer persons varies less than typical noise does


class SparseVariances:
    """The `VarianceModel` of `entropic`. A term is a pair of a table row and one of its table's components."""

    def __init__(self, design: Design, queries: Sequence[Query], settings: TopDownSettings) -> None:
        hierarchy, table_queries = design.hierarchy, [table.query for table in design.tables]
        shares = compute_category_shares(design, settings.plan, _ZIPF_EXPONENT)
        exact_queries = [exact.query for exact in design.exact_invariants]
        members = [*queries, *list_marginals(design), *table_queries, *exact_queries]
        lattice = QueryLattice(members, shares)
        element_of = dict(zip(members, lattice.element_of_query.tolist(), strict=True))

        bins = [_bin_rows(query, shares) for query in table_queries]
        self.row_shares, self.row_weights = map(np.concatenate, zip(*bins, strict=True))
        self.table_of_row = np.repeat(np.arange(len(bins)), [len(row_shares) for row_shares, _ in bins])
        row_elements = np.array([element_of[query] for query in table_queries])[self.table_of_row]
        rows, components = np.nonzero(lattice.refines[row_elements])
        dimensions, terms = lattice.dimensions[components], np.arange(len(rows))
        self._row_sums = csr_array((dimensions / np.bincount(rows, dimensions)[rows], (terms, rows)))

        query_elements, table_cell_shares = [element_of[q] for q in queries], lattice.cell_shares[row_elements[rows]]
        area_counts = np.array([len(level) for level in hierarchy.spine])[:, None]
        populations = get_assumed_population(design, settings.plan) / area_counts
        self._precision_per_rho = _compute_precisions(lattice, query_elements, populations)
        self._term_scales = csr_array(
            (1 / table_cell_shares, (components, terms)), shape=(len(lattice.sizes), len(terms))
        )
        is_whole = [query.size <= MAX_WHOLE_CELLS for query in queries]  # only these are pooled upward
        self._pooling = np.array([compute_pooling_matrix(hierarchy, pools_descendants=flag) for flag in is_whole])

        counts = populations * self.row_shares[rows]
        sizes = lattice.sizes[components]
        dispersions = np.where(sizes > 1, _DISPERSION / sizes, get_size_variance(design))
        dispersions = np.where(area_counts > 1, dispersions, 1)  # the root has no parent to take a composition from
        component_counts = counts * lattice.cell_shares[components] / table_cell_shares
        self._prior_precisions = 1 / (counts * (1 + dispersions * component_counts))
        for precisions, level in zip(self._prior_precisions, hierarchy.spine, strict=True):
            for query in list_exact_queries(design, level):
                precisions[lattice.refines[element_of[query], components]] = np.inf

    def compute_variances(self, rhos: Floats) -> Floats:
        """Return the variances by [depth, row] for `rhos` by [depth, query]."""
        precisions = np.einsum("eq,eqc->ec", np.einsum("qem,mq->eq", self._pooling, rhos), self._precision_per_rho)
        self._term_variances = 1 / (self._prior_precisions + precisions @ self._term_scales)
        variances: Floats = self._term_variances @ self._row_sums
        return variances

    def compute_gains(self, weights: Floats) -> Floats:
        """Return the negative gradient, [depth, query], of the sum of the last variances times `weights`."""
        by_component = (weights @ self._row_sums.T * self._term_variances**2) @ self._term_scales.T
        by_query = np.einsum("ec,eqc->eq", by_component, self._precision_per_rho)
        gains: Floats = np.einsum("qem,eq->mq", self._pooling, by_query)
        return gains


def list_marginals(design: Design) -> list[Query]:
    """Return the total, and the one-way marginal of each axis of a published table."""
    names = dict.fromkeys(axis.name for table in design.tables for axis in table.query.axes)
    return [design.schema.parse_query(name) for name in ("total", *names)]


def _compute_precisions(lattice: QueryLattice, elements: Sequence[int], populations: Floats) -> Floats:
    """Return the precision per unit of rho, [depth, query, component], times the share of a table's cell.

    It is proportional to the size of the query's cells. Where they are small against the noise, the estimator weights
    each by its expected count, so that only the largest ones add their noise to a sum.
    """
    cell_shares = lattice.cell_shares[elements]
    exponents = 1 / (1 + populations * cell_shares / _NOISE_LIMITED_COUNT)
    relative_skews = np.maximum(lattice.skews[elements, None] / lattice.skews, 1)
    precisions: Floats = lattice.refines[elements] * cell_shares[:, None] * relative_skews ** exponents[:, :, None]
    return precisions


def _bin_rows(query: Query, category_shares: Sequence[Floats]) -> tuple[Floats, Floats]:
    """Bin the rows of `query` by size. Return each bin's mean share of the population, and its share of the rows."""
    shares, weights = np.ones(1), np.ones(1)
    for groups, attribute_shares in zip(query.groups, category_shares, strict=True):
        group_shares = sum_group_shares(groups, attribute_shares)
        shares = np.outer(shares, group_shares).reshape(-1)
        weights = weights.repeat(len(group_shares)) / len(group_shares)
        logarithms = np.log(shares / shares.min())
        _, bins = np.unique((logarithms * _ROW_BIN_COUNT / (logarithms.max() + 1e-6)).astype(int), return_inverse=True)
        shares, weights = np.bincount(bins, weights * shares) / np.bincount(bins, weights), np.bincount(bins, weights)
    return shares, weights
