"""TopDown for housing units. It runs after persons, so that each leaf's occupied units agree with its residents.

Occupied and vacant units are both measured. Their sum is public, so only the vacant count is estimated.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import Any, Self, override

import numpy as np

from geography import Histogram
from geography.arrays import Floats, Ints
from invariants import Rule, derive_constraints
from pipeline.config.sections import ExactSection, InvariantsSection
from pipeline.errors import InputError, prefix_errors
from pipeline.estimation.structure import PrecisionStructure
from pipeline.estimation.tree import Estimation, Estimator, Problem
from pipeline.methods.topdown.budget import Budget
from pipeline.methods.topdown.forecast import describe_noise
from pipeline.methods.topdown.measure import NoisyMeasurements
from pipeline.methods.topdown.planner.split import Planner
from pipeline.methods.topdown.settings import LevelSettings, TopDownSettings
from pipeline.model import HOUSING_UNITS
from pipeline.model.counts import Aggregator, Counts
from pipeline.model.design import OCCUPANCY, Design, Housing
from pipeline.model.measurements import Measurements
from pipeline.model.records import Records
from pipeline.model.schema import Schema
from pipeline.privacy.accountant import Accountant
from pipeline.privacy.keys import Key
from pipeline.runtime.workers import Workers
from pipeline.steps.protocols import PlanSection, StepContext

_DEFAULT_RHO_SHARE = Fraction(1, 40)  # of `TopDownSettings.counts_rho`


@dataclass(frozen=True, eq=False)
class Occupancy:
    """The mechanisms of housing units. `rho` is for one changed unit, and one person can change two."""

    housing: Housing
    rho: Fraction
    budget: Budget

    @classmethod
    def from_settings(cls, design: Design, settings: TopDownSettings, accountant: Accountant) -> Self | None:
        """Charge `accountant` for the mechanisms, or return None if `design` has no housing units."""
        if not (housing := design.housing):
            if settings.housing:
                raise InputError("housing: the config has no [housing] section. Add it, or drop this")
            return None
        stability, hierarchy = design.universes[HOUSING_UNITS].stability, housing.design.hierarchy
        rho = (settings.housing and settings.housing.rho) or settings.counts_rho * _DEFAULT_RHO_SHARE
        if stability.unit_count * rho >= settings.counts_rho:
            raise InputError("housing.rho: it is charged twice, which would leave nothing for persons. Lower it")
        if not (weights := settings.housing and settings.housing.levels):
            totals = InvariantsSection(exact=[ExactSection(level=hierarchy.finest.name, query="total")])
            with_totals = Design(housing.design.sections.model_copy(update={"invariants": totals}), hierarchy, {})
            planned = Planner(with_totals, TopDownSettings(rho=rho)).plan_levels(rho)
            weights = {name: level.weight for name, level in planned.items()}
        levels = {name: LevelSettings(weight=weights[name], queries={OCCUPANCY: Fraction(1)}) for name in weights}
        with prefix_errors("housing"):
            return cls(housing, rho, Budget(housing.design, stability, rho, levels, accountant))

    def to_settings(self) -> dict[str, Any]:
        """Return the `housing` config table that reproduces this budget."""
        weights = {name: level["weight"] for name, level in self.budget.to_settings().items()}
        return {"rho": str(self.rho), "levels": weights}

    def describe_noise(self) -> PlanSection:
        """Return the plan section with the rho and variance of each level."""
        caption = "Noise on occupancy. Its rho is charged twice: one person who moves can change two housing units."
        return PlanSection("housing", caption, describe_noise(self.housing.design, self.budget).rows)

    def measure_units(self, records: Records, key: Key) -> Measurements:
        """Return the noisy counts of occupied and vacant units in the housing unit `records`."""
        design = self.housing.design
        counts = Aggregator(design, records).get_leaf_counts(design.schema.detailed)
        return NoisyMeasurements(counts, key, design.hierarchy, self.budget, np.arange(2, dtype=np.int32)[None])

    def estimate_units(
        self, source: Measurements, persons: Counts, estimator: Estimator, workers: Workers, context: StepContext
    ) -> Counts:
        """Return each leaf's occupied and vacant units, within the bounds that the protected `persons` imply."""
        design, units, total = self.housing.design, self.housing.unit_counts, Schema({}).detailed
        resident_counts = persons.get_leaf_counts(self.housing.residents).compute_totals()
        min_occupied, max_occupied = self.housing.get_occupancy_bounds(resident_counts)
        vacant_bounds = (units - max_occupied)[:, None], (units - min_occupied)[:, None]
        rule = Rule("vacant homes", len(design.hierarchy.spine) - 1, np.zeros(1, np.int64), *vacant_bounds)
        all_cells = np.ones(1, bool)
        # Averaging two measurements leaves one column, with half the variance.
        layouts = [
            replace(layout, column_offsets=layout.column_offsets // 2, variances=layout.variances / 2)
            for layout in self.budget.layouts
        ]
        min_weight = min(layout.precisions[layout.precisions > 0].min(initial=1e3) for layout in layouts)
        structure = PrecisionStructure(total, [total], [], min_weight)
        constraints = derive_constraints(design.hierarchy, all_cells, [rule])
        problem = Problem(design.hierarchy, structure, layouts, constraints, [], [(all_cells, units)], [rule.name])
        vacancies = _VacancyMeasurements(source, [level.sum_leaves(units) for level in design.hierarchy.spine])
        estimation = Estimation(problem, vacancies, estimator)
        checkpoint_directory = context.checkpoint_directory / "homes"
        vacant = estimation.estimate_counts(workers, context.progress, checkpoint_directory).compute_totals()
        context.notes.extend(f"housing, {note}" for note in estimation.notes)
        return Counts([(design.schema.detailed, Histogram.from_dense(np.column_stack([units - vacant, vacant])))])


@dataclass(frozen=True)
class _VacancyMeasurements(Measurements):
    """The mean of two measurements of each area's vacant units: the direct one, and all units minus the occupied."""

    source: Measurements
    unit_counts: list[Ints]  # by depth

    @override
    def slice_areas(self, depth: int, first: int, last: int) -> Callable[[], Floats]:
        unit_counts = self.unit_counts[depth][first:last, None]
        return partial(_average_vacancies, self.source.slice_areas(depth, first, last), unit_counts)


def _average_vacancies(get_measurements: Callable[[], Ints], unit_counts: Ints) -> Floats:
    measurements = get_measurements()
    mean: Floats = (unit_counts - measurements[:, :1] + measurements[:, 1:]) / 2
    return mean
