"""TopDown as a table step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, override

from geography import Histogram, Level
from geography.arrays import Floats
from pipeline.errors import InputError
from pipeline.estimation.joins.pooling import NoisyCounts
from pipeline.estimation.solver_status import SolverLimits
from pipeline.estimation.traversal import Traversal
from pipeline.methods.adaptive.component import SourceFactory
from pipeline.methods.adaptive.populations import PopulationTarget, ProtectedCounts
from pipeline.methods.adaptive.table import inline_group_files
from pipeline.methods.topdown import forecast
from pipeline.methods.topdown.allocation import (
    Allocation,
    allocate_budget,
    calibrate_settings,
    compute_guarantee,
    select_person_settings,
)
from pipeline.methods.topdown.backends import DenseBackend, SparseBackend, choose_estimator
from pipeline.methods.topdown.count_variances import compute_count_variance
from pipeline.methods.topdown.household_budget import Spines
from pipeline.methods.topdown.households import HouseholdTables
from pipeline.methods.topdown.measure import NoisyMeasurements
from pipeline.methods.topdown.measurement_files import MeasurementFiles
from pipeline.methods.topdown.member_observations import ObservedPersons, list_observations
from pipeline.methods.topdown.planner.assumptions import get_assumed_population
from pipeline.methods.topdown.population_observations import observe_targets
from pipeline.methods.topdown.settings import HouseholdSettings, TopDownSettings
from pipeline.methods.topdown.spine import Spine
from pipeline.model import HOUSEHOLDS, HOUSING_UNITS, PERSONS, Design, Query, Table
from pipeline.model.counts import Aggregator, Counts
from pipeline.model.dataset import Dataset
from pipeline.model.measurements import OnDemandMeasurements, PublishedMeasurements
from pipeline.model.membership import project_query
from pipeline.model.projection import extract_person_records
from pipeline.privacy.keys import Key
from pipeline.runtime.workers import start_workers
from pipeline.steps.protocols import (
    ALL_INVARIANT_TYPES,
    MeasurementStep,
    MethodSummary,
    PlanSection,
    ProtectedTables,
    StepContext,
    StepIdentity,
    StepResources,
    StepSettings,
    TableProperties,
)

_BYTES_PER_SUM = 150  # while sums are distributed among children
_PLANNED_KEYS = ("estimator", "levels", "housing", "households")  # which a later version may compute differently


class TopDown(MeasurementStep):
    """Measures queries at each level of the spine under zCDP, and estimates consistent non-negative integer tables.

    Attributes:
        design: The design of persons on the measured spine.
        budget: The mechanisms of persons.
    """

    summary = MethodSummary(
        "TopDown",
        "Random noise is added to counts at several levels of geography. One set of non-negative, consistent counts "
        "is then estimated from the noisy ones and the invariants. Small counts can be biased.",
    )
    settings: TopDownSettings
    supported_universes = frozenset([PERSONS, HOUSEHOLDS, HOUSING_UNITS])
    has_backing_records = supports_microdata = True

    def __init__(self, settings: Mapping[str, Any], design: Design, config_directory: Path) -> None:
        parsed = TopDownSettings.from_mapping(inline_group_files(settings, config_directory))
        _validate_design(design, parsed)
        self._entire_design, self.spines = design, Spines.from_design(design)
        self.spine = self.spines.persons
        self.design = self.spine.measured
        self.settings = choose_estimator(parsed, self.design)
        backend_class = SparseBackend if self.settings.is_sparse else DenseBackend
        backend_class.validate_design(self.design)
        SolverLimits.from_environment()  # rejects an invalid limit before the budget is charged
        self.settings = calibrate_settings(self.spines, self.settings)
        self._allocation = allocate_budget(self.spines, self.settings)
        self.budget, self._occupancy, self._sums, _, households, self._joins, self._adaptive = self._allocation
        if self._adaptive:
            self.columns, self.confidential_inputs = self._adaptive.design.columns, str(self._adaptive.to_settings())
        self.warnings = forecast.list_unmeasured_tables(self.design, self.budget)
        self._households = HouseholdTables(design, self.spine, self.budget, households) if households else None
        is_sparse, observed = self.settings.is_sparse, self.budget
        self._observations = list_observations(design, households.budget, observed, is_sparse) if households else []
        for observation in self._observations:
            observed = observed.add_observations(observation.query, observation.precisions)
        self._backend, self._observed_budget = backend_class(self.design, observed, self.settings), observed
        if households:
            self.warnings += forecast.list_unmeasured_tables(households.spine.measured, households.budget)

    @classmethod
    @override
    def get_properties(cls, public_settings: Mapping[str, Any], design: Design) -> TableProperties:
        settings = TopDownSettings.from_mapping(public_settings)
        allocation = allocate_budget(spines := Spines.from_design(design), settings)
        spine = spines.persons
        files = _list_files(spine, allocation, Path()) if settings.publish_measurements else []
        bounds = allocation.sums.mean_bounds if allocation.sums else None
        guarantee = compute_guarantee(spine, settings, allocation)
        names = tuple(name for universe_files in files for name in universe_files.file_names)
        names += tuple(allocation.joins.file_names) if allocation.joins and files else ()
        if design.needs_household_ids:
            guarantee = allocation.accountant.add_household_costs(guarantee)
        if allocation.adaptive:
            names += allocation.adaptive.list_file_names(has_measurements=_has_adaptive_measurements(settings))
        invariants = (*ALL_INVARIANT_TYPES, "earlier") if design.linked_releases else ALL_INVARIANT_TYPES
        return TableProperties(
            True,
            True,
            invariants,
            sums=bool(bounds),
            mean_bounds=bounds,
            guarantee=guarantee,
            files=names,
            households_agree=bool(allocation.households),
            truncates_joins=True,
            joins_follow_rules="joins_version" in public_settings,
            extra_tables=allocation.adaptive.design.finest_tables if allocation.adaptive else (),
        )

    @classmethod
    @override
    def get_clamp_function(cls, public_settings: Mapping[str, Any]) -> Callable[[Floats], Floats] | None:
        clamp = TopDownSettings.from_mapping(public_settings).amount_clamp
        return clamp.clamp_amounts if clamp else None

    @classmethod
    @override
    def check_files(cls, public_settings: Mapping[str, Any], design: Design, public_directory: Path) -> list[str]:
        if not (settings := TopDownSettings.from_mapping(public_settings)).publish_measurements:
            return []
        spines = Spines.from_design(design)
        for files in _list_files(spines.persons, allocation := allocate_budget(spines, settings), public_directory):
            files.verify_files()
        if allocation.joins:
            allocation.joins.read_files(public_directory)
        if allocation.adaptive and _has_adaptive_measurements(settings):
            allocation.adaptive.verify_measurements(public_directory)
        return ["the measurements have the areas, queries and variances that the budget states"]

    @override
    def get_public_settings(self) -> dict[str, Any]:
        keys = {"delta", "estimator", "publish_measurements"}
        keys |= {"magnitude", "clamp", "sums_share"} if self._sums else set()
        keys |= {"joins_share", "joins_version"} if self._joins else set()
        keys |= {"accounting"} if self.settings.accounting == "zcdp" else set()
        keys |= {"household_sensitivity"} if self._allocation.households else set()
        serialised = self.settings.model_dump(mode="json", include=keys)
        serialised |= {"housing": self._occupancy.to_settings()} if self._occupancy else {}
        serialised |= {"households": households.to_settings()} if (households := self._allocation.households) else {}
        serialised |= {"adaptive": self._adaptive.to_settings()} if self._adaptive else {}
        return {"rho": str(self.settings.guarantee.rho), **serialised, "levels": self.budget.to_settings()}

    @override
    def get_identity(self, entry: StepSettings, stored_entry: StepSettings | None) -> StepIdentity:
        settings = dict(entry)
        if settings.get("household_sensitivity") == "uniform":  # keeps the digests of manifests that imply it
            del settings["household_sensitivity"]
        if stored_entry is not None:
            settings |= {key: stored_entry[key] for key in _PLANNED_KEYS if key in settings and key in stored_entry}
            settings = _restore_version(settings, stored_entry, "joins_version")
            if self._adaptive:
                stored_adaptive = stored_entry.get("adaptive", {})
                settings["adaptive"] = _restore_version(settings["adaptive"], stored_adaptive, "version")
        return StepIdentity(settings, str(settings.get("adaptive", "")))

    @override
    def get_plan_sections(self) -> list[PlanSection]:
        design, budget, declared = self.design, self.budget, self.spine.declared
        settings = select_person_settings(self.spines, self.settings)
        if households := self._allocation.households:  # the baseline then leaves persons the same rho
            settings = settings.model_copy(update={"households": HouseholdSettings(share=households.share)})
        baseline = None
        if inserted := self.spine.inserted_levels:
            update = {key: _omit_keys(getattr(settings.plan, key), inserted) for key in ("caps", "priorities")}
            plan = settings.plan.model_copy(update=update)
            unoptimised = settings.model_copy(update={"levels": _omit_keys(settings.levels, inserted), "plan": plan})
            others = Spine(households.spine.declared, households.spine.declared) if households else None
            baseline = (
                declared,
                allocate_budget(Spines(Spine(declared, declared), others, self.spines.entire), unoptimised).persons,
            )
        result = [forecast.describe_noise(design, budget), forecast.describe_errors(design, budget, settings, baseline)]
        result += [forecast.describe_targets(design, budget, settings)] if settings.plan.targets else []
        result += [component.describe_noise() for component in (self._occupancy, self._sums) if component]
        result += self._joins.describe_noise() if self._joins else []
        result += [self._adaptive.describe_noise()] if self._adaptive else []
        result.append(forecast.describe_size(design, budget, settings))
        return result + (self._households.get_plan_sections() if self._households else [])

    @override
    def estimate_resources(self) -> StepResources:
        resources = self._backend.estimate_resources()
        resources = self._adaptive.add_resources(resources) if self._adaptive else resources
        if self._households:
            resources = self._households.estimate_resources(resources)
            return replace(resources, memory=resources.memory + (self._joins.memory_bytes if self._joins else 0))
        if not self._sums:
            return resources
        sum_count = len(self._sums.levels[-1]) * self._sums.query.size
        sum_bytes = _BYTES_PER_SUM * int(min(sum_count, get_assumed_population(self.design, self.settings.plan)))
        return replace(resources, memory=resources.memory + sum_bytes)

    @override
    def get_plan_warnings(self) -> list[str]:
        """Also raise `InputError` for invariants that `validate_invariants` would reject for any records."""
        return [*self._backend.check_invariants(), *forecast.list_unavailable_inference(self.design, self.settings)]

    @override
    def validate_invariants(self, invariant_values: Sequence[Histogram]) -> None:
        self._backend.get_problem(self._reorder_values(invariant_values))

    @override
    def validate_dataset(self, dataset: Dataset) -> None:
        if self._households:
            self._households.validate_dataset(dataset)

    @override
    def protect_tables(self, dataset: Dataset, key: Key, context: StepContext) -> ProtectedTables:
        declared, persons = self.spine.declared, extract_person_records(self._entire_design, dataset.persons)
        sources = [self._measure_persons(Aggregator(declared, persons).get_leaf_counts(declared.schema.detailed), key)]
        if self._households:
            sources.append(self._households.measure_households(dataset.persons, key.derive_subkey(HOUSEHOLDS)))
        if self._occupancy and HOUSING_UNITS in dataset.records:  # a study reads only persons
            sources.append(self._occupancy.measure_units(dataset.records[HOUSING_UNITS], key.derive_subkey("housing")))
        adaptive = self._adaptive
        groups = adaptive.measure_tables(dataset.persons, key.derive_subkey("adaptive")) if adaptive else None
        protected = self._estimate_counts(
            sources, dataset.invariant_values, context, groups, publishes=self.settings.publish_measurements
        )
        if self._joins:
            measurements = self._joins.measure_tables(dataset.persons, key.derive_subkey("joins"))
            protected = self._joins.add_tables(
                protected, measurements, context, publishes=self.settings.publish_measurements
            )
        if not self._sums:
            return protected
        with context.progress.track_stage("Fitting sums"):
            sums = self._sums.protect_sums(dataset.persons, protected.histograms[PERSONS], key.derive_subkey("sums"))
        return replace(protected, sums=sums.iterate_table_levels)

    @property
    @override
    def publishes_measurements(self) -> bool:
        return self.settings.publish_measurements

    @override
    def open_measurements(self, public_directory: Path, universe: str = PERSONS) -> PublishedMeasurements:
        if not self.settings.publish_measurements:
            remedy = "TopDown writes them if publish_measurements = true"
            raise InputError(f"{public_directory}: has no measurements. {remedy}")
        if universe == HOUSEHOLDS and not self._households:
            raise InputError(f"{public_directory}: has no measurements of households, since no table counts them")
        return _list_files(self.spine, self._allocation, public_directory)[universe == HOUSEHOLDS]

    @override
    def pool_joins(self, public_directory: Path) -> dict[Table, list[NoisyCounts]]:
        return self._joins.pool_levels(self._joins.read_files(public_directory)) if self._joins else {}

    @override
    def estimate_tables(
        self, public_directory: Path, invariant_values: Sequence[Histogram], context: StepContext
    ) -> ProtectedTables:
        sources = _list_files(self.spine, self._allocation, public_directory)
        groups = self._adaptive.open_measurements(public_directory) if self._adaptive else None
        protected = self._estimate_counts(sources, invariant_values, context, groups, publishes=True)
        if not self._joins:
            return protected
        return self._joins.add_tables(protected, self._joins.read_files(public_directory), context, publishes=True)

    @override
    def simulate_tables(
        self, counts: Histogram, invariant_values: Sequence[Histogram], key: Key, context: StepContext
    ) -> ProtectedTables:
        return self._estimate_counts(
            [self._measure_persons(counts, key)], invariant_values, context, None, publishes=False
        )

    def _compute_variance(self, universe: str, query: Query, level: Level) -> float:
        """Return the approximate variance of a protected cell of `query`, which is on the entire design."""
        design, budget = self.design, self.budget
        if universe == HOUSEHOLDS and (households := self._allocation.households):
            design, budget = households.spine.measured, households.budget
        query = project_query(self._entire_design, query, of_households=universe == HOUSEHOLDS)
        return compute_count_variance(design, budget, query, level)

    def _reorder_values(self, invariant_values: Sequence[Histogram]) -> list[Histogram]:
        """Return the values of the exact invariants in the order of the measured spine."""
        pairs = zip(self.design.exact_invariants, invariant_values, strict=True)
        return [
            self.spine.to_measured(values, self.spine.declared.get_level(exact.level.name)) for exact, values in pairs
        ]

    def _measure_persons(self, counts: Histogram, key: Key) -> OnDemandMeasurements:
        """Return the noisy measurements of `counts`, which are by declared leaf and detailed cell."""
        true_counts = self.spine.to_measured(counts, self.spine.declared.hierarchy.finest)
        return NoisyMeasurements(true_counts, key, self.design.hierarchy, self.budget)

    def _estimate_counts(
        self,
        sources: Sequence[OnDemandMeasurements],
        invariant_values: Sequence[Histogram],
        context: StepContext,
        groups: SourceFactory | None,
        *,
        publishes: bool,
    ) -> ProtectedTables:
        """Estimate the tables from `sources`: the measurements of persons, then of any households or housing units.

        Also write the tables of adaptive detail from their measurements `groups`, which can improve the others.
        """
        fits = [self._fit_counts(sources, invariant_values, context, [], publishes)]

        def refit_counts(targets: Sequence[PopulationTarget]) -> dict[str, Counts]:
            fits.append(self._fit_counts(sources, invariant_values, context, targets, publishes))
            return fits[-1][0]

        if self._adaptive and groups:
            bounds, has_file = ProtectedCounts(fits[0][0], self._compute_variance), self._adaptive.design.version >= 3
            self._adaptive.publish_tables(groups, bounds, refit_counts, context, publishes=publishes and has_file)
        if publishes:
            outputs = _list_files(self.spine, self._allocation, context.public_directory)
            with context.progress.track_stage("Writing measurements"):
                for files, measurements in zip(outputs, sources, strict=True):
                    files.write_files(measurements)
                for files, measurements, *estimations in zip(outputs, sources, *(fit[1] for fit in fits), strict=False):
                    files.write_cells(measurements, chain(*(item.iterate_requests() for item in estimations)))
        counts, design = fits[-1][0], self._entire_design
        return ProtectedTables(
            lambda table: counts[design.get_universe(table).name].iterate_table_levels(table), None, counts
        )

    def _fit_counts(
        self,
        sources: Sequence[OnDemandMeasurements],
        invariant_values: Sequence[Histogram],
        context: StepContext,
        targets: Sequence[PopulationTarget],
        publishes: bool,
    ) -> tuple[dict[str, Counts], list[Traversal]]:
        """Return the counts of each universe, which follow any `targets`, and the estimations from `sources`."""
        design, households, source, backend = self._entire_design, self._households, sources[0], self._backend
        if self._observations and self._allocation.households:
            source = ObservedPersons(source, sources[1], self._allocation.households.budget.layouts, self._observations)
        if targets:
            context = replace(context, checkpoint_name="refit")
            source, budget = observe_targets(source, self._observed_budget, self.spine, design, PERSONS, targets)
            backend = type(backend)(self.design, budget, self.settings)
        is_large = backend.is_large or bool(households and households.is_large)
        with start_workers(context.resources, is_large, context.confidential_directory) as workers:
            estimations = [backend.create_estimation(source, self._reorder_values(invariant_values), publishes)]
            leaf_counts = estimations[0].estimate_counts(workers, context.progress, context.checkpoint_directory)
            context.notes.extend(estimations[0].notes)
            if households and (own := self._allocation.households):
                source, budget = observe_targets(sources[1], own.budget, own.spine, design, HOUSEHOLDS, targets)
                counts, estimation = households.estimate_counts(
                    source, budget, leaf_counts, workers, context, publishes
                )
                estimations.append(estimation)
            else:
                counts = {PERSONS: Counts([(design.schema.detailed, self.spine.to_declared(leaf_counts))])}
            if self._occupancy and len(sources) > 1:
                persons = Counts([(self.spine.declared.schema.detailed, self.spine.to_declared(leaf_counts))])
                estimator = self.settings.dense_estimator
                counts[HOUSING_UNITS] = self._occupancy.estimate_units(sources[1], persons, estimator, workers, context)
        return counts, estimations


def _list_files(spine: Spine, allocation: Allocation, public_directory: Path) -> list[MeasurementFiles]:
    """Return the measurement files of persons, and then of any households or housing units."""
    files = [MeasurementFiles(public_directory, spine, allocation.persons, "measurements")]
    if households := allocation.households:
        files.append(MeasurementFiles(public_directory, households.spine, households.budget, "measurements/households"))
    if occupancy := allocation.occupancy:
        housing_spine = Spine.from_design(occupancy.housing.design)
        files.append(MeasurementFiles(public_directory, housing_spine, occupancy.budget, "measurements/housing"))
    return files


def _has_adaptive_measurements(public_settings: TopDownSettings) -> bool:
    adaptive = public_settings.adaptive
    is_current = adaptive is not None and "version" in adaptive.model_fields_set and adaptive.version >= 3
    return public_settings.publish_measurements and is_current


def _restore_version(settings: StepSettings, stored_settings: StepSettings, key: str) -> dict[str, Any]:
    """Return `settings` with the version that `stored_settings` have under `key`, or without one if they have none."""
    if key in settings and key in stored_settings:
        return {**settings, key: stored_settings[key]}
    return {name: value for name, value in settings.items() if name != key}


def _omit_keys[Value](mapping: Mapping[str, Value], keys: Sequence[str]) -> dict[str, Value]:
    return {key: value for key, value in mapping.items() if key not in keys}


def _validate_design(design: Design, settings: TopDownSettings) -> None:
    hierarchy = design.hierarchy
    if hierarchy.second_geographies:
        raise InputError(
            f"TopDown cannot publish the second geography {hierarchy.second_geographies[0].name!r}, "
            "since its areas cut across the finest ones. Drop it, or use another method"
        )
    if design.needs_household_ids and settings.magnitude:
        raise InputError("magnitude: TopDown cannot sum amounts in a config that defines households. Drop one")
    for exact in design.exact_invariants:
        if exact.level not in hierarchy.spine:
            raise InputError(f"TopDown cannot guarantee {exact.name}: the level is off the spine. Use a level on it")
