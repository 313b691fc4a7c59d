"""The baseline for disclosure risk: a prediction from an area's total and its neighbours, without its tables."""

import numpy as np

from geography import Hierarchy, Histogram, Level
from geography.arrays import Ints, apportion_totals, compute_offsets, split_batches
from pipeline.metrics.ground_truth import GroundTruth
from pipeline.model import Query

_BATCH_SIZE = 2_000_000  # nonzero counts


class BaselinePredictor:
    """Predicts the counts of `query` in each area of `level` from the distribution in the surrounding area."""

    def __init__(
        self, hierarchy: Hierarchy, truth: GroundTruth, query: Query, level: Level, universe: str = "persons"
    ) -> None:
        self.true_counts = truth.compute_counts(query, level, universe)
        self._ancestors = [
            (truth.compute_counts(query, outer, universe), nested.map_leaves_to_areas())
            for outer in reversed(hierarchy.spine)
            if (len(outer) < len(level) or outer is hierarchy.spine[0])
            and (nested := hierarchy.find_containing_level(level, outer))
        ]

    def count_neighbours(self, areas: Ints) -> Histogram:
        """Return, for each of `areas`, the counts of the other records in the smallest containing area that has any.

        The area's records are excluded, because they would leak its distribution into the baseline.
        """
        area_counts = self.true_counts.take_areas(areas)
        neighbours = area_counts.subtract_counts(area_counts)
        for ancestor_counts, ancestor_of_area in self._ancestors:
            pending = np.flatnonzero((neighbours.compute_totals() == 0) & (area_counts.compute_totals() > 0))
            if not len(pending):
                break
            containing_counts = ancestor_counts.take_areas(ancestor_of_area[areas[pending]])
            others = containing_counts.subtract_counts(area_counts.take_areas(pending))
            indices = np.arange(len(areas))
            indices[pending] = len(areas) + np.arange(len(pending))
            neighbours = Histogram.from_chunks([neighbours, others]).take_areas(indices)
        return neighbours

    def predict_counts(self, areas: Ints) -> Histogram:
        """Apportion the true total of each of `areas` in proportion to its neighbours, by largest remainders."""
        neighbours, totals = self.count_neighbours(areas), self.true_counts.take_areas(areas).compute_totals()
        area_indices = neighbours.areas
        quotas = neighbours.counts * (totals / np.maximum(neighbours.compute_totals(), 1))[area_indices]
        return neighbours.with_counts(apportion_totals(quotas, area_indices, totals))

    def predict_all_areas(self) -> Histogram:
        """Return `predict_counts` for every area of the level, computed in batches to bound memory."""
        parent_counts, parent_of_area = self._ancestors[0]
        batches = split_batches(compute_offsets(np.diff(parent_counts.starts)[parent_of_area] + 1), _BATCH_SIZE)
        return Histogram.from_chunks([self.predict_counts(np.arange(*batch)) for batch in batches])
