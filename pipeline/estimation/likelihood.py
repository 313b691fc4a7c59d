"""The Gaussian likelihood of a range of areas, and the pooling of siblings' likelihoods into their parent's."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from geography.arrays import Bools, Floats, Ints, compile_kernel, compute_offsets, refine_partition, renumber_labels
from pipeline.estimation.linear import invert_submatrices
from pipeline.estimation.structure import PrecisionStructure
from pipeline.model.measurements import Layout

_RIDGE = 1e-7  # of an area's largest weight; it regularises the directions that no query measures there or below


@dataclass(frozen=True, eq=False)
class PooledLikelihood:
    """The likelihood of each area from its descendants: a precision, and that times the best linear estimate.

    Only the *active* classes, whose counts can be nonzero in an area, are stored. Most areas have few.
    """

    is_active: Bools  # [area, class]
    vectors: Floats  # [active class of an area, ungrouped cell]
    matrices: Floats  # [pair of active classes of an area, term]

    @classmethod
    def from_dense(cls, is_active: Bools, information: Floats, terms: Floats) -> PooledLikelihood:
        """Keep the active classes of `information` [area, position] and `terms` [area, term, class, class]."""
        vectors = information.reshape(*is_active.shape, -1)[is_active]
        return cls(is_active, vectors, terms.transpose(0, 2, 3, 1)[_find_active_pairs(is_active)])

    @classmethod
    def from_chunks(cls, chunks: Iterable[Sequence[Floats]]) -> PooledLikelihood:
        """Concatenate the areas of `chunks`, each of which holds the arrays of one instance in field order."""
        return cls(*map(np.concatenate, zip(*chunks, strict=True)))

    def to_dense(self) -> tuple[Floats, Floats]:
        """Return the information [area, position] and the terms [area, term, class, class], zero where inactive."""
        area_count, class_count = self.is_active.shape
        information = np.zeros((area_count, class_count, self.vectors.shape[1]))
        terms = np.zeros((area_count, self.matrices.shape[1], class_count, class_count))
        information[self.is_active] = self.vectors
        terms.transpose(0, 2, 3, 1)[_find_active_pairs(self.is_active)] = self.matrices
        return information.reshape(area_count, -1), terms

    def slice_areas(self, first: int, last: int) -> PooledLikelihood:
        """Return the areas in `range(first, last)`."""
        vectors, matrices = (slice(starts[first], starts[last]) for starts in self._starts)
        return PooledLikelihood(self.is_active[first:last], self.vectors[vectors], self.matrices[matrices])

    @cached_property
    def _starts(self) -> tuple[Ints, Ints]:
        counts = self.is_active.sum(axis=1)
        return compute_offsets(counts), compute_offsets(counts**2)


class Likelihood:
    """The measurements of a range of areas and their descendants, as a precision J and information vector h each.

    Attributes:
        measurements: The noisy measurements, [area, column of `layout`].
        terms: The distinct matrices J, [term set, term, class, class].
        term_set: The index in `terms` of each area.
    """

    def __init__(
        self,
        structure: PrecisionStructure,
        layout: Layout,
        read_measurements: Callable[[], Ints],
        read_pooled: Callable[[], PooledLikelihood] | None,
    ) -> None:
        self.structure, self.layout, self.measurements = structure, layout, read_measurements()
        self.terms = structure.compute_terms(layout.query_indices, layout.precisions)
        self.term_set = layout.profile.astype(np.int64)
        self._pooled_information = None
        if read_pooled is not None:
            self._pooled_information, terms = read_pooled().to_dense()
            self.terms, self.term_set = self.terms[self.term_set], np.arange(len(terms))
            self.terms[:, : structure.key_count] += terms

    @cached_property
    def total_weights(self) -> Floats:
        """The inverse of the standard error of each area's total, from its own measurements."""
        layout, is_complete = self.layout, self.structure.is_complete[self.layout.query_indices]
        weights: Floats = np.sqrt(layout.precisions @ (is_complete / np.diff(layout.column_offsets)))[layout.profile]
        return weights

    @cached_property
    def scales(self) -> Floats:
        """For each term set, the largest precision of one cell, or the smallest weight if nothing is measured."""
        scales = np.einsum("stcc->sc", self.terms).max(axis=1)
        return np.where(scales > 0, scales, self.structure.min_weight)

    def compute_information(self, areas: slice, cells: Ints, weights: Floats | None = None) -> Floats:
        """Return h for `areas` and `cells`, including descendants. `weights` [profile, query] replace the layout's."""
        weights = self.layout.precisions if weights is None else weights
        measurements = self.measurements[areas]
        is_used = np.ones((len(measurements), 1), bool)
        information = self._weigh_measurements(measurements, self.layout.profile[areas], cells, weights, is_used)
        if self._pooled_information is not None:
            information += self._pooled_information[areas][:, self.structure.position_of_cell[cells]]
        return information

    def pool_siblings(self, group_starts: Ints, is_active: Bools, is_parent_active: Bools) -> PooledLikelihood:
        """Return the parents' likelihoods, from the sums of their children's best linear estimates and covariances.

        Args:
            group_starts: The offsets of the sibling groups among the areas.
            is_active: By [area, class], whether the counts can be nonzero.
            is_parent_active: The same, by [parent, class].
        """
        structure, layout = self.structure, self.layout
        weights = layout.precisions * structure.is_pooled[layout.query_indices]
        parent_count = len(is_parent_active)
        parent = np.repeat(np.arange(parent_count), np.diff(group_starts))
        # Areas with one pattern share a covariance, so such siblings are summed before any system is solved.
        pattern = refine_partition(self.term_set, renumber_labels(is_active @ (1 << np.arange(is_active.shape[1]))))
        _, firsts, subgroup, sizes = np.unique(refine_partition(parent, pattern), True, True, True)
        measurements = self.measurements
        if self._pooled_information is None:
            measurements = _sum_rows(measurements, subgroup, len(firsts))
        information = self._weigh_measurements(
            measurements, layout.profile[firsts], structure.cell_order, weights, is_active[firsts]
        )
        if self._pooled_information is not None:  # each area is a subgroup, in order
            information += self._pooled_information

        examples = np.unique(pattern, return_index=True)[1]
        pattern_weights = weights[layout.profile[examples]]
        has_detailed_query = pattern_weights @ (np.diff(layout.column_offsets) == len(structure.position_of_cell)) > 0
        scale = np.where(pattern_weights.any(axis=1), pattern_weights.max(axis=1, initial=0), structure.min_weight)
        spectrum = structure.to_spectrum(self.terms[self.term_set[examples]])
        covariance = invert_submatrices(spectrum, is_active[examples], np.where(has_detailed_query, 0, _RIDGE * scale))
        estimates = structure.multiply_vectors(structure.to_terms(covariance)[pattern[firsts]], information)
        summed = (covariance[pattern[firsts]] * sizes[:, None, None, None]).reshape(len(firsts), -1)

        covariance = _sum_rows(summed, parent[firsts], parent_count).reshape(parent_count, *covariance.shape[1:])
        precision = structure.to_terms(invert_submatrices(covariance, is_parent_active, np.zeros(parent_count)))
        information = structure.multiply_vectors(precision, _sum_rows(estimates, parent[firsts], parent_count))
        return PooledLikelihood.from_dense(is_parent_active, information, precision)

    def _weigh_measurements(
        self, measurements: Ints, profile: Ints, cells: Ints, weights: Floats, is_used: Bools
    ) -> Floats:
        columns = _Columns(self.layout.query_indices, self.layout.column_offsets, self.structure.query_cells)
        return _sum_weighted(measurements, weights, profile, columns, cells, is_used)


class _Columns(NamedTuple):
    """The column of the measurements that counts a cell: `starts[i] + query_cells[queries[i], cell]`."""

    queries: Ints
    starts: Ints
    query_cells: Ints


def _find_active_pairs(is_active: Bools) -> Bools:
    return is_active[:, :, None] & is_active[:, None, :]


@compile_kernel
def _sum_rows(rows: Floats, group: Ints, group_count: int) -> Floats:
    sums = np.zeros((group_count, rows.shape[1]))
    for index in range(len(rows)):
        target, source = sums[group[index]], rows[index]
        for column in range(len(source)):
            target[column] += source[column]
    return sums


@compile_kernel
def _sum_weighted(
    measurements: Ints, weights: Floats, profile: Ints, columns: _Columns, cells: Ints, is_used: Bools
) -> Floats:
    """Return, by [area, position], the weighted sum of the `measurements` that count each of `cells`.

    The positions are in equal segments, and the result is 0 in those that `is_used`, [area, segment], does not mark.
    """
    queries, starts, query_cells = columns
    information, size = np.zeros((len(measurements), len(cells))), len(cells) // is_used.shape[1]
    offsets, is_counted = np.empty(len(cells), np.uint64), np.empty(len(cells))
    for index, query in enumerate(queries):
        for i in range(len(cells)):
            cell = query_cells[query, cells[i]]
            offsets[i], is_counted[i] = starts[index] + max(cell, 0), cell >= 0
        for area in range(len(measurements)):
            weight = weights[profile[area], index]
            for segment in range(is_used.shape[1]):
                if weight and is_used[area, segment]:
                    for i in range(np.uint64(segment * size), np.uint64((segment + 1) * size)):
                        information[area, i] += weight * is_counted[i] * measurements[area, offsets[i]]
    return information
