"""Reads the population that tables of adaptive detail imply as further, precise measurements, at no privacy cost."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import override

import numpy as np

from geography import Histogram
from geography.arrays import Ints
from pipeline.methods.adaptive.populations import PopulationTarget
from pipeline.methods.topdown.budget import Budget
from pipeline.methods.topdown.spine import Spine
from pipeline.model import HOUSEHOLDS, Design
from pipeline.model.measurements import CellReader, OnDemandMeasurements
from pipeline.model.membership import project_query

_PRECISION = 10.0  # a target already combines all measurements, so it outweighs them


@dataclass(frozen=True)
class _ObservedCounts(OnDemandMeasurements):
    """The measurements of `source`, followed in each row by the histograms that `observed` has for its depth."""

    source: OnDemandMeasurements
    observed: Sequence[Sequence[Histogram]]

    @override
    def slice_areas(self, depth: int, first: int, last: int) -> Callable[[], Ints]:
        histograms = [counts.slice_areas(first, last) for counts in self.observed[depth]]
        return partial(_append_counts, self.source.slice_areas(depth, first, last), histograms)

    @override
    def open_cells(self, depth: int, first: int, last: int) -> CellReader:
        return self.source.open_cells(depth, first, last)


def observe_targets(
    source: OnDemandMeasurements,
    budget: Budget,
    spine: Spine,
    design: Design,
    universe: str,
    targets: Sequence[PopulationTarget],
) -> tuple[OnDemandMeasurements, Budget]:
    """Return `source` and `budget` of `universe` with its `targets`, whose queries are on the entire `design`."""
    hierarchy, targets = spine.measured.hierarchy, [target for target in targets if target.universe == universe]
    observed: list[list[Histogram]] = [[] for _ in hierarchy.spine]
    for _, query, level, counts in targets:
        last_depth, leaves = hierarchy.get_depth(level.name), spine.to_measured(counts, spine.declared.hierarchy.finest)
        for depth in range(last_depth + 1):
            observed[depth].append(leaves.aggregate_leaves(hierarchy.spine[depth]))
        precisions = [  # profile 0 is that of an only child, which shares the measurements of its parent
            _PRECISION * (np.arange(len(layout.variances)) > 0) * (depth <= last_depth)
            for depth, layout in enumerate(budget.layouts)
        ]
        budget = budget.add_observations(project_query(design, query, of_households=universe == HOUSEHOLDS), precisions)
    return (_ObservedCounts(source, observed) if targets else source), budget


def _append_counts(read_measurements: Callable[[], Ints], histograms: Sequence[Histogram]) -> Ints:
    return np.hstack([read_measurements(), *(counts.to_dense().astype(np.int32) for counts in histograms)])
