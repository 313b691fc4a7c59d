"""TopDown for the sums of an amount. It runs after the counts, and measures only cells with a nonzero estimate."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from geography import Histogram, Level
from geography.arrays import compute_offsets
from pipeline.errors import prefix_errors
from pipeline.estimation.amounts import NoisySums
from pipeline.model import PERSONS, Design, Query
from pipeline.model.counts import Counts
from pipeline.model.records import Records
from pipeline.privacy.accountant import Accountant
from pipeline.privacy.clamping import Clamp, SumSettings
from pipeline.privacy.guarantee import round_up
from pipeline.privacy.keys import Key, Stream
from pipeline.privacy.mechanisms import Mechanism, Sensitivity
from pipeline.steps.magnitude import create_clamped_aggregator, validate_magnitude
from pipeline.steps.protocols import PlanSection


@dataclass(frozen=True, eq=False)
class Sums:
    """The mechanisms for the sums of `amount`: one for each of `levels`, with equal shares of `rho * sums_share`."""

    design: Design
    amount: str
    clamp: Clamp
    query: Query  # the coarsest query that refines every table
    levels: list[Level]
    mechanisms: list[Mechanism]

    @classmethod
    def from_settings(cls, design: Design, settings: SumSettings, accountant: Accountant) -> Self | None:
        """Charge `accountant` for the mechanisms, or return None if `settings` has no `magnitude`."""
        if not (amount := settings.magnitude) or not (clamp := settings.amount_clamp):
            return None
        validate_magnitude(design, amount)
        spine = design.hierarchy.spine
        published = {level if level in spine else spine[-1] for table in design.tables for level in table.levels}
        # Spine levels with the same number of areas have the same areas.
        levels = list({len(level): level for level in spine if level in published or level is spine[0]}.values())
        level_rho = settings.guarantee.rho * settings.sums_share / len(levels)
        sensitivity = Sensitivity.from_sums(design.universes[PERSONS].stability, clamp)
        with prefix_errors("sums"):
            mechanisms = [accountant.create_mechanism(sensitivity, level_rho) for _ in levels]
        query = design.schema.find_common_refinement([table.query for table in design.tables])
        return cls(design, amount, clamp, query, levels, mechanisms)

    @property
    def bounds(self) -> tuple[int, int]:
        """The bounds on one person's contribution, in multiples of `clamp.unit`. A missing amount contributes 0."""
        lower, upper = self.clamp.lower, self.clamp.upper
        return (min(lower, 0), max(upper, 0)) if self.design.get_amount(self.amount).missing else (lower, upper)

    @property
    def mean_bounds(self) -> tuple[int, int]:
        """The bounds on a cell's sum divided by its count, in the units of the amount."""
        return self.bounds[0] * self.clamp.unit, self.bounds[1] * self.clamp.unit

    def describe_noise(self) -> PlanSection:
        """Return the plan section with the rho and standard deviation of each level."""
        rows = [
            {"level": level.name, "cells": self.query.size, "rho": round_up(mechanism.cost, 6)}
            | {"sigma": mechanism.standard_deviation * self.clamp.unit}
            for level, mechanism in zip(self.levels, self.mechanisms, strict=True)
        ]
        return PlanSection("sums", f"Noise on the sums of {self.amount}.", rows)

    def protect_sums(self, records: Records, persons: Counts, key: Key) -> Counts:
        """Return sums that add up across levels, for the cells where the protected counts `persons` are nonzero."""
        clamp, query = self.clamp, self.query
        aggregator = create_clamped_aggregator(self.design, records, self.amount, clamp)
        previous: tuple[Level, Histogram] | None = None
        for level, mechanism in zip(self.levels, self.mechanisms, strict=True):
            counts = persons.get_level_counts(query, level)
            if not len(counts.cells):
                return Counts([(query, persons.get_leaf_counts(query))])
            areas, cells = counts.areas, counts.cells
            stream = Stream(key.derive_subkey("level", level.name))
            true_sums = aggregator.get_level_counts(query, level).look_up_counts(areas, cells)
            measurements = mechanism.add_noise(true_sums[:, None], stream)[:, 0]
            noisy_sums = NoisySums(counts.counts, measurements, float(mechanism.variance), *self.bounds)
            if previous is None:
                sums = noisy_sums.clip_sums()
            else:
                parent_level, parent_indices = previous
                parents = parent_level.map_leaves_to_areas()[level.starts[:-1]]
                sums = noisy_sums.allocate_totals(sums, parent_indices.look_up_counts(parents[areas], cells))
            previous = level, Histogram(counts.starts, cells, np.arange(len(sums)), counts.width)
        return Counts([(query, assign_to_first_leaves(level, counts.with_counts(sums * clamp.unit)))])


def assign_to_first_leaves(level: Level, sums: Histogram) -> Histogram:
    """Return `sums` by leaf. No table is finer than `level`, so any one of an area's leaves can hold its sums."""
    lengths = np.zeros(level.leaf_count, np.int64)
    lengths[level.starts[:-1]] = np.diff(sums.starts)
    return Histogram(compute_offsets(lengths), sums.cells, sums.counts, sums.width)
