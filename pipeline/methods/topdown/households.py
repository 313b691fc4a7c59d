"""TopDown for households. They are estimated after persons and given them, and then both are made to agree."""

from dataclasses import replace

import numpy as np

from geography import Histogram
from geography.arrays import Ints
from invariants import UNBOUNDED
from pipeline.config.sections import BoundSection
from pipeline.errors import InputError, prefix_errors
from pipeline.estimation.households.objective import MeasuredDesign
from pipeline.estimation.households.reconciliation import Reconciliation
from pipeline.estimation.households.rules import build_rules, create_key_query
from pipeline.estimation.households.state import NONE
from pipeline.estimation.households.windows import Estimates
from pipeline.estimation.traversal import Traversal
from pipeline.methods.topdown import forecast
from pipeline.methods.topdown.backends import Backend, DenseBackend, SparseBackend
from pipeline.methods.topdown.budget import Budget
from pipeline.methods.topdown.household_budget import MEMBER_COUNTS, HouseholdBudget
from pipeline.methods.topdown.measure import NoisyMeasurements
from pipeline.methods.topdown.member_rules import validate_members
from pipeline.methods.topdown.spine import Spine
from pipeline.model import HOUSEHOLDS, HOUSING_UNITS, PERSONS, Design
from pipeline.model.counts import Aggregator, Counts
from pipeline.model.dataset import Dataset
from pipeline.model.measurements import OnDemandMeasurements
from pipeline.model.projection import extract_household_records
from pipeline.model.records import Records
from pipeline.privacy.keys import Key
from pipeline.runtime.workers import Workers
from pipeline.steps.protocols import PlanSection, StepContext, StepResources
lazy from pipeline.estimation.sparse.effort import HOUSEHOLD_EFFORT

_MAX_COUNTS, _IS_INHABITED = "estimated maximum of households", "estimated to be inhabited"
_BYTES_PER_HOUSEHOLD = 40


class HouseholdTables:
    """Measures and estimates the households of `design`, whose persons have the spine `persons` and `person_budget`.

    Attributes:
        is_large: Whether it is worth starting worker processes.
    """

    def __init__(self, design: Design, persons: Spine, person_budget: Budget, allocation: HouseholdBudget) -> None:
        self._design, self._persons, self._allocation = design, persons, allocation
        self._spine, self._budget, self._person_budget = allocation.spine, allocation.budget, person_budget
        self._rules = build_rules(design, persons.measured, self._spine.measured)
        self._key_query = create_key_query(design, self._spine.measured)
        housing = design.sections.housing
        self._unit_counts = persons.measured.unit_counts[housing.units] if housing else None
        with prefix_errors("households"):
            ones = np.ones(len(design.hierarchy.finest), np.int64)
            self._planned_backend = self._create_backend(self._budget, ones, ones)
        self.is_large = self._planned_backend.is_large

    def get_plan_sections(self) -> list[PlanSection]:
        """Return the noise, expected error and size of households."""
        design, budget, settings = self._spine.measured, self._budget, self._allocation.settings
        noise = "Noise on households. At equal rho, a query by size or `any_member` has up to four times the variance."
        error = "Expected mean absolute error of a cell of households, before they are fitted to the persons."
        sections = [
            replace(forecast.describe_noise(design, budget), caption=noise),
            replace(forecast.describe_errors(design, budget, settings, None), caption=error),
        ]
        if settings.plan.targets:
            targets = forecast.describe_targets(design, budget, settings)
            rows = [{key: value for key, value in row.items() if key != "least_rho"} for row in targets.rows]
            sections.append(replace(targets, caption="Targets for households.", rows=rows))
        sections.append(
            replace(forecast.describe_size(design, budget, settings), caption="Size of the households' job.")
        )
        return [replace(section, name=f"household_{section.name}") for section in sections]

    def estimate_resources(self, persons: StepResources) -> StepResources:
        """Return the resources of both universes, from those of `persons`. Workers fit one universe at a time."""
        own = self._planned_backend.estimate_resources()
        memory = persons.memory + own.memory + _BYTES_PER_HOUSEHOLD * (self._allocation.settings.plan.people or 0)
        return StepResources(memory, max(persons.memory_per_worker, own.memory_per_worker), persons.disk + own.disk)

    def validate_dataset(self, dataset: Dataset) -> None:
        """Raise `InputError` if a household breaks a declared limit, or the occupied units are not the households."""
        design, records = self._design, dataset.persons
        validate_members(design, records)
        if design.housing and HOUSING_UNITS in dataset.records:
            units, finest = design.housing.design, design.hierarchy.finest
            occupied = Aggregator(units, dataset.records[HOUSING_UNITS]).get_leaf_counts(units.schema.detailed)
            counts = np.bincount(extract_household_records(design, records).get_leaves(), minlength=len(finest))
            if len(leaves := np.flatnonzero(occupied.to_dense()[:, 0] != counts)):
                raise InputError(
                    f"housing: the occupied units of {finest.name} {finest.codes[int(leaves[0])]} are not as many as "
                    "its households. Correct the file of housing units, or the household ids"
                )

    def measure_households(self, records: Records, key: Key) -> NoisyMeasurements:
        """Return the noisy measurements of the households of the person `records`."""
        declared = self._spine.declared
        aggregator = Aggregator(declared, extract_household_records(self._design, records))
        counts = self._spine.to_measured(
            aggregator.get_leaf_counts(declared.schema.detailed), declared.hierarchy.finest
        )
        return NoisyMeasurements(counts, key, self._spine.measured.hierarchy, self._budget)

    def estimate_counts(
        self,
        source: OnDemandMeasurements,
        budget: Budget,
        persons: Histogram,
        workers: Workers,
        context: StepContext,
        publishes: bool,
    ) -> tuple[dict[str, Counts], Traversal]:
        """Return the counts of every universe, and the estimation of households from `source`, which has `budget`.

        `persons` is their estimate by measured leaf and detailed cell. `publishes` keeps the estimation's requests.
        """
        design, rules, measured = self._design, self._rules, self._spine.measured
        member_counts = persons.project_cells((rules.atoms != NONE) - 1, 1).compute_totals()
        householders = persons.project_cells(np.minimum(rules.keys, 0), 1).compute_totals()
        hints = self._compute_hints(householders if rules.householder_count else member_counts)
        backend = self._create_backend(budget, member_counts, hints)
        estimation = backend.create_estimation(source, [], publishes)
        directory = context.checkpoint_directory / HOUSEHOLDS
        estimates = Estimates(persons, estimation.estimate_counts(workers, context.progress, directory))
        context.notes.extend(f"households, {note}" for note in estimation.notes)
        reconciliation = Reconciliation(
            rules,
            MeasuredDesign(self._persons.measured, self._person_budget.queries, self._person_budget.layouts),
            MeasuredDesign(measured, budget.queries, budget.layouts),
            self._key_query,
            self._unit_counts,
        )
        estimates = reconciliation.reconcile_counts(estimates, workers, context.progress, directory)
        persons, households = map(self._spine.to_declared, estimates)
        counts = {
            PERSONS: Counts([(design.schema.detailed, persons)]),
            HOUSEHOLDS: Counts([(design.households.detailed, households)]),
        }
        if housing := design.housing:
            occupied = households.compute_totals()
            occupancy = Histogram.from_dense(np.column_stack([occupied, housing.unit_counts - occupied]))
            counts[HOUSING_UNITS] = Counts([(housing.design.schema.detailed, occupancy)])
        return counts, estimation

    def _compute_hints(self, person_counts: Ints) -> Ints:
        """Return the geometric mean of `person_counts` and any public count that predicts members, such as units."""
        design, members = self._persons.measured, self._design.households.members
        pairs = zip(self._design.bounds, design.bounds, strict=True)
        units = next(
            (measured.unit_counts for bound, measured in pairs if members.mask_cells_within(bound.query).all()), None
        )
        if units is None and (hint := design.sections.geography.size_hint):
            units = design.unit_counts[hint]
        if units is None:
            return person_counts
        hints: Ints = np.ceil(np.sqrt(person_counts * np.maximum(units, 1.0))).astype(np.int64)
        return hints

    def _create_backend(self, budget: Budget, member_counts: Ints, hints: Ints) -> Backend[object]:
        """Return the estimator of households that are bounded by the estimated `member_counts` of each leaf."""
        design, settings = self._spine.measured, self._allocation.settings
        max_counts = member_counts if self._unit_counts is None else np.minimum(member_counts, self._unit_counts)
        unit_counts = {MEMBER_COUNTS: hints, _MAX_COUNTS: max_counts, _IS_INHABITED: np.minimum(member_counts, 1)}
        bounds = [
            BoundSection(units=_MAX_COUNTS, per_unit=(0, 1)),
            BoundSection(units=_IS_INHABITED, per_unit=(1, UNBOUNDED)),
        ]
        invariants = design.sections.invariants.model_copy(update={"bound": bounds})
        sections = design.sections.model_copy(update={"invariants": invariants})
        conditioned = Design(sections, design.hierarchy, unit_counts)
        (SparseBackend if settings.is_sparse else DenseBackend).validate_design(conditioned)
        if settings.is_sparse:
            return SparseBackend(conditioned, budget, settings, HOUSEHOLD_EFFORT)
        return DenseBackend(conditioned, budget, settings)
