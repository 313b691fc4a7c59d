"""The linear model of a release: the measurements that were drawn in every cell, and the exact invariants.

Cells that were drawn on demand are never read. Noisy answers selected them, so sums of them are biased.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from geography import Histogram
from geography.arrays import Floats, Ints
from pipeline.inference.coordinates import Coordinates
from pipeline.inference.linear import LevelLikelihood, validate_size
from pipeline.model import Query
from pipeline.model.invariant import ExactInvariant
from pipeline.model.measurements import PublishedMeasurements
from pipeline.release.reader import ReleaseReader

_INVARIANT_PRECISION = 1e4  # represents an infinite precision


class _Term(NamedTuple):
    """The contribution of one query to an area's likelihood, if each of its cells has noise of variance 1."""

    aggregation: sparse.csr_array  # [cell, coarsened cell]
    exact_weights: sparse.csr_array  # [coarsened cell, exact cell]
    weights: Floats  # [coarsened cell, unknown]

    def compute_precision(self) -> Floats:
        precision: Floats = self.weights.T / self.aggregation.sum(axis=0) @ self.weights
        return precision

    def compute_information(self, values: Ints | sparse.csr_array, exact_counts: sparse.csr_array) -> Floats:
        residuals = values @ self.aggregation - (exact_counts @ self.exact_weights.T).toarray()
        information: Floats = residuals / self.aggregation.sum(axis=0) @ self.weights
        return information


class LinearModel:
    """What the release of `reader` tells about `target`.

    The largest exact invariant of the finest level is known in every area, so it is subtracted and not estimated.

    Attributes:
        coordinates: The unknowns of each area.
    """

    def __init__(self, reader: ReleaseReader, measurements: PublishedMeasurements, target: Query) -> None:
        self._measurements, design = measurements, measurements.design
        exact_values = reader.read_invariant_values() if design.exact_invariants else []  # households have none
        self._invariant_counts = {
            exact: measurements.reorder_areas(counts, reader.design.get_level(exact.level.name))
            for exact, counts in zip(design.exact_invariants, exact_values, strict=True)
            if not exact.linked_release and exact.level in design.hierarchy.spine  # linked counts are not true counts
        }
        indices = sorted({index for layout in measurements.layouts for index in layout.query_indices.tolist()})
        queries: dict[int | ExactInvariant, Query] = {index: measurements.queries[index] for index in indices}
        queries |= {exact: exact.query for exact in self._invariant_counts}
        # Categories that neither `target` nor an observed grouping distinguishes merge into one atom, without loss.
        atoms = design.schema.find_common_refinement([target, *(q.drop_ungrouped_axes() for q in queries.values())])
        coarsened = {key: _coarsen_query(query, atoms) for key, query in queries.items()}
        aggregations = {key: _build_aggregation(query, coarsened[key]) for key, query in queries.items()}

        finest, exact_query = design.hierarchy.finest, None
        self._exact_counts = [sparse.csr_array((len(level), 0)) for level in design.hierarchy.spine]
        if candidates := [exact for exact in self._invariant_counts if exact.level is finest]:
            largest = max(candidates, key=lambda exact: coarsened[exact].size)
            counts, exact_query = self._invariant_counts.pop(largest), coarsened.pop(largest)
            counts = counts.project_cells(exact_query.map_cells_from(largest.query), exact_query.size)
            self._exact_counts = [_to_sparse(counts.aggregate_leaves(level)) for level in design.hierarchy.spine]
        self.coordinates = Coordinates(atoms, list(coarsened.values()), exact_query)
        self._terms = {
            key: _Term(aggregations[key], self.coordinates.compute_exact_weights(query), weights)
            for (key, query), weights in zip(coarsened.items(), self.coordinates.observed_weights, strict=True)
        }

    def get_exact_counts(self, depth: int) -> sparse.csr_array:
        """Return the counts [area, exact cell] of the subtracted invariant at `depth`."""
        return self._exact_counts[depth]

    def iterate_likelihoods(self) -> Iterator[LevelLikelihood]:
        """Yield each spine level's likelihood over the unknowns, root first."""
        measurements, size = self._measurements, self.coordinates.size
        spine = measurements.design.hierarchy.spine
        validate_size(size * max(len(spine[-1]), 8 * size))
        for depth, (level, layout) in enumerate(zip(spine, measurements.layouts, strict=True)):
            information, exact_counts = np.zeros((len(level), size)), self._exact_counts[depth]
            terms = [self._terms[index] for index in layout.query_indices.tolist()]
            unit_precisions = np.reshape([term.compute_precision() for term in terms], (-1, size, size))
            precisions = np.tensordot(layout.precisions, unit_precisions, 1)
            for first, last in measurements.iterate_area_ranges(depth) if terms else ():
                rows = measurements.slice_areas(depth, first, last)()
                by_query, known = np.split(rows, layout.column_offsets[1:-1], axis=1), exact_counts[first:last]
                for values, term, precision in zip(by_query, terms, layout.precisions.T, strict=True):
                    weights = precision[layout.profile[first:last], None]
                    information[first:last] += term.compute_information(values, known) * weights
            for exact, counts in self._invariant_counts.items():
                if exact.level is level:
                    term = self._terms[exact]
                    information += _INVARIANT_PRECISION * term.compute_information(_to_sparse(counts), exact_counts)
                    precisions = precisions + _INVARIANT_PRECISION * term.compute_precision()
            yield LevelLikelihood(layout.profile.astype(np.int64), precisions, information)


def _coarsen_query(query: Query, atoms: Query) -> Query:
    common = query.find_common_coarsening(atoms)
    assert common is not None
    return common


def _build_aggregation(fine: Query, coarse: Query) -> sparse.csr_array:
    """Return the indicator matrix [fine cell, coarse cell]."""
    indices = np.arange(fine.size), coarse.map_cells_from(fine)
    return sparse.csr_array((np.ones(fine.size), indices), (fine.size, coarse.size))


def _to_sparse(counts: Histogram) -> sparse.csr_array:
    return sparse.csr_array((counts.counts.astype(float), counts.cells, counts.starts), (len(counts), counts.width))
