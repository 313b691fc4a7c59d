"""Takes both stages' noisy measurements of a batch of groups. Only they, and never `GroupCounts`, reach estimation.

A draw's bits are determined by the key and by its public level, stage, detail, group, area and cell. The second stage
draws only the detail that the first one selected.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from geography.arrays import Ints
from pipeline.estimation.adaptive.problem import AreaLinks, LevelMeasurements
from pipeline.methods.adaptive.budget import LevelMechanisms
from pipeline.methods.adaptive.true_counts import GroupCounts
from pipeline.privacy.keys import Key, Stream
from pipeline.privacy.mechanisms import Mechanism


class LevelPlan(NamedTuple):
    """The `mechanisms` and `thresholds` of one level, and the `key` of its noise."""

    mechanisms: LevelMechanisms
    thresholds: Sequence[int]
    key: Key


class BatchMeasurer(NamedTuple):
    """The true `counts` of consecutive groups from `first_group`, and the `plans` of the levels."""

    counts: GroupCounts
    first_group: int
    plans: Sequence[LevelPlan]

    def measure_sizes(self) -> list[Ints]:
        """Return the first stage's totals, [group, area], at each level; 0 if the table has no first stage."""
        sizes = []
        for index, plan in enumerate(self.plans):
            totals = np.zeros((self.counts.matrix.shape[0], self.counts.area_counts[index]), np.int64)
            if mechanism := plan.mechanisms.sizes:
                totals.flat = self._measure_rows(index, 0, np.arange(totals.size), mechanism, "sizes").reshape(-1)
            sizes.append(totals)
        return sizes

    def select_details(self, sizes: Sequence[Ints]) -> list[Ints]:
        """Return the number of thresholds that each of the noisy `sizes` reaches."""
        pairs = zip(self.plans, sizes, strict=True)
        return [np.searchsorted(plan.thresholds, totals, side="right").astype(np.int8) for plan, totals in pairs]

    def measure_cells(self, sizes: Sequence[Ints], details: Sequence[Ints]) -> list[LevelMeasurements]:
        """Return the measurements of each level, with the second stage at `details`."""
        result = []
        for index, (mechanisms, _, _) in enumerate(self.plans):
            cells = [
                self._measure_rows(index, detail, np.flatnonzero(details[index] == detail), mechanisms.cells, "cells")
                for detail in range(len(self.counts.chain))
            ]
            variance = float(mechanisms.cells.variance)
            result.append(LevelMeasurements(sizes[index], mechanisms.size_variance, details[index], cells, variance))
        return result

    def _measure_rows(self, level_index: int, detail: int, rows: Ints, mechanism: Mechanism, stage: str) -> Ints:
        true_counts = self.counts.compute_cells(level_index, detail, rows)
        stream, size = Stream(self.plans[level_index].key.derive_subkey(stage, detail)), true_counts.shape[1]
        table_rows = self.first_group * self.counts.area_counts[level_index] + rows
        noisy_counts: Ints = true_counts + mechanism.draw_noise(stream, table_rows[:, None] * size + np.arange(size))
        return noisy_counts


class BatchSource(Protocol):
    """The noisy measurements of one batch of groups."""

    def read_measurements(self) -> list[LevelMeasurements]:
        """Return those of each level."""


class SelectedBatch(NamedTuple):
    """A `BatchSource` that draws the second stage of `measurer` at the selected `details` of each level."""

    measurer: BatchMeasurer
    details: Sequence[Ints]

    @property
    def first_group(self) -> int:
        """The index of its first group in the table."""
        return self.measurer.first_group

    def read_measurements(self) -> list[LevelMeasurements]:
        """Return those of each level. The key determines the noise, so the sizes are those that selected `details`."""
        return self.measurer.measure_cells(self.measurer.measure_sizes(), self.details)


def raise_details(details: Sequence[Ints], links: Sequence[AreaLinks], subgroups: Mapping[int, Ints]) -> None:
    """Raise `details` in place, so that no row is coarser than one that it contains. Pooling needs that."""
    for level_details, link in reversed(list(zip(details, links, strict=True))):
        for group, contained in subgroups.items():
            level_details[group] = np.maximum(level_details[group], level_details[contained].max(axis=0))
        if link.parent_level is not None:
            rows = np.flatnonzero(level_details)
            np.maximum.at(details[link.parent_level].reshape(-1), link.get_parent_rows(rows), level_details.flat[rows])
