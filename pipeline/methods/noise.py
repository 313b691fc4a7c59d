"""Independent noise on every cell of every table at every level, projected onto any exact invariants.

The budget is rho, or epsilon for Laplace noise. The cost of one table's counts at one level is

    budget * (table weight / sum of table weights) / (the table's level count) * counts_share,

and that of its sums has `sums_share` instead. `_allocate_budget` has the accountant create a `Mechanism` for each
cost, and `_add_noise` applies it. The projection is post-processing, and costs nothing.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, override

import numpy as np
from pydantic import Field, model_validator

from geography import Histogram, Level
from geography.arrays import Floats, Ints, split_batches
from pipeline.config.base import PositiveFraction
from pipeline.errors import InputError, prefix_errors, suggest_name
from pipeline.methods.subspace.constraints import MAX_CELLS, find_constraints
from pipeline.methods.subspace.projection import Projection
from pipeline.model import HOUSEHOLDS, PERSONS, Design
from pipeline.model.counts import Aggregator, Counts, create_aggregators
from pipeline.model.dataset import Dataset
from pipeline.model.invariant import BoundInvariant, ExactInvariant, StructuralZero
from pipeline.model.records import AMOUNT, HOUSEHOLD, Records
from pipeline.model.table import Table, validate_dense_size
from pipeline.model.truncation import aggregate_truncated
from pipeline.privacy.accountant import Accountant
from pipeline.privacy.clamping import Clamp, SumSettings
from pipeline.privacy.guarantee import Guarantee, round_up
from pipeline.privacy.keys import Key, Stream
from pipeline.privacy.mechanisms import DiscreteLaplace, Mechanism, Sensitivity
from pipeline.privacy.moments import compute_variance
from pipeline.privacy.settings import allocate_budget
from pipeline.steps.error_models import AdditiveNoiseStep, CellNoise
from pipeline.steps.joins import describe_joins
from pipeline.steps.magnitude import create_clamped_aggregator, validate_magnitude
from pipeline.steps.noise_model import NoiseModel
from pipeline.steps.protocols import (
    MethodSummary,
    PlanSection,
    ProtectedTables,
    StepContext,
    StepResources,
    TableProperties,
)

_BATCH_CELLS = 4_000_000
_PROJECTION_BYTES_PER_CELL = 80

type _Mechanisms = dict[tuple[str, Level], Mechanism]  # by table name and level


class NoiseSettings(SumSettings):
    """The budget, the noise distribution, and each table's relative weight in the budget (by default 1)."""

    distribution: Literal["gaussian", "laplace"] = "gaussian"
    weights: dict[str, PositiveFraction] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _validate_laplace(self) -> Self:
        if self.distribution == "laplace" and self.model_fields_set & {"rho", "delta", "accounting"}:
            raise ValueError("Laplace noise takes epsilon alone, with no rho or delta, and no accounting")
        return self

    @property
    def guarantee(self) -> Guarantee:
        """Pure differential privacy for Laplace noise, and otherwise zCDP. The accountant picks the mechanism by it."""
        if self.epsilon and self.distribution == "laplace":
            return Guarantee.from_pure_epsilon(self.epsilon)
        return super().guarantee


class _Allocation(NamedTuple):
    """Every mechanism of a release. `level_costs` has each table's cost at one level, by its name."""

    level_costs: dict[str, Fraction]
    count_mechanisms: _Mechanisms
    sum_mechanisms: _Mechanisms
    accountant: Accountant


class Noise(AdditiveNoiseStep):
    """Adds discrete Gaussian or Laplace noise to each cell. Counts may be negative, and levels need not add up."""

    summary = MethodSummary(
        "Plain noise",
        "Independent random noise is added to each cell, empty or not. If there are exact invariants, the counts of "
        "persons are then adjusted, without bias, to agree with them. A margin is the sum of its cells.",
    )
    settings: NoiseSettings

    def __init__(self, settings: Mapping[str, Any], design: Design, config_directory: Path) -> None:
        self.settings, self.design = NoiseSettings.from_mapping(settings), design
        validate_magnitude(design, self.settings.magnitude)
        for table in design.tables:
            validate_dense_size(table)
            if table.is_join and self.settings.magnitude:
                raise InputError(f"magnitude: {table.name} is a truncated join, which has no sums. Drop one of the two")
        if self.settings.distribution == "gaussian":
            self.settings = self.settings.calibrate_rho(partial(_compute_guarantee, design))
        self._level_costs, self._count_mechanisms, self._sum_mechanisms, _ = _allocate_budget(design, self.settings)
        # Only a study continues with a refusal. It then measures how far the invariants are missed.
        self._invariant_refusal = _find_invariant_refusal(design)

    @classmethod
    @override
    def get_properties(cls, public_settings: Mapping[str, Any], design: Design) -> TableProperties:
        settings = NoiseSettings.from_mapping(public_settings)
        has_sums = bool(settings.magnitude)
        guarantee = _compute_guarantee(design, settings)
        return TableProperties(
            False, False, ("exact",), consistent=False, sums=has_sums, guarantee=guarantee, truncates_joins=True
        )

    @classmethod
    @override
    def get_clamp_function(cls, public_settings: Mapping[str, Any]) -> Callable[[Floats], Floats] | None:
        clamp = NoiseSettings.from_mapping(public_settings).amount_clamp
        return clamp.clamp_amounts if clamp else None

    @override
    def get_public_settings(self) -> dict[str, Any]:
        serialised = self.settings.model_dump(mode="json", exclude_unset=True, exclude_none=True)
        weights = {name: str(weight) for name, weight in _get_table_weights(self.design, self.settings).items()}
        return serialised | {"distribution": self.settings.distribution, "weights": weights}

    @override
    def can_preserve_invariant(self, invariant: ExactInvariant | StructuralZero | BoundInvariant) -> bool:
        """Return True, or raise `InputError`: the exact invariants are kept together, or not at all."""
        if self._invariant_refusal:
            raise InputError(self._invariant_refusal)
        return True

    @override
    def estimate_resources(self) -> StepResources:
        tables = self.design.tables if self.design.exact_invariants else []
        cell_count = max((len(level) * table.query.size for table in tables for level in table.levels), default=0)
        return StepResources(memory=_PROJECTION_BYTES_PER_CELL * min(cell_count, MAX_CELLS))

    @override
    def describe_noise(self, table: Table, level: Level) -> CellNoise:
        distribution = self._count_mechanisms[table.name, level].distribution
        if projection := self._create_projection(table, level):
            return CellNoise(projection.compute_variances(distribution), None)
        return CellNoise(np.broadcast_to(compute_variance(distribution), (len(level), table.query.size)), distribution)

    @override
    def get_plan_sections(self) -> list[PlanSection]:
        clamp, cost_column = self.settings.amount_clamp, "epsilon" if self.settings.distribution == "laplace" else "rho"
        rows = []
        for table in self.design.tables:
            index, cost = (table.name, table.levels[0]), round_up(self._level_costs[table.name], 6)
            row = {"table": table.name, "levels": len(table.levels), cost_column: cost}
            row["sigma"] = self._count_mechanisms[index].standard_deviation
            if clamp:
                row["sigma_of_sum"] = self._sum_mechanisms[index].standard_deviation * clamp.unit
            rows.append(row)
        caption = "Noise on each cell, at each level. A margin is the sum of its noisy cells."
        joins = [table for table in self.design.tables if table.is_join]
        mechanisms = [
            (table, level, self._count_mechanisms[table.name, level]) for table in joins for level in table.levels
        ]
        return [PlanSection("noise", caption, rows), *self._describe_projections(), *describe_joins(mechanisms)]

    def _describe_projections(self) -> list[PlanSection]:
        rows = []
        for table in self.design.tables:
            for level in table.levels:
                variances, distribution = self.describe_noise(table, level)
                if distribution is None:
                    limits = {"min_variance": float(variances.min()), "max_variance": float(variances.max())}
                    rows.append({"table": table.name, "level": level.name, **limits})
        caption = "The variance of one cell, where the noise is projected onto the exact invariants."
        return [PlanSection("variance", caption, rows)] if rows else []

    def _create_projection(
        self, table: Table, level: Level, invariant_values: Sequence[Histogram] | None = None
    ) -> Projection | None:
        constraints = None if self._invariant_refusal else find_constraints(self.design, table, level, invariant_values)
        return Projection(constraints) if constraints else None

    @override
    def get_noise_model(self) -> NoiseModel | None:
        if any(self._create_projection(table, level) for table in self.design.tables for level in table.levels):
            return None  # a projection makes the cells dependent, and changes their variances

        def compute_log_likelihood(table: Table, level: Level, true: Ints, published: Ints) -> Floats:
            mechanism = self._count_mechanisms[table.name, level]
            power, scale = (
                (1, mechanism.scale) if isinstance(mechanism, DiscreteLaplace) else (2, 2 * mechanism.variance)
            )
            log_masses: Floats = np.abs(published - true).astype(float) ** power / -float(scale)
            return log_masses

        return NoiseModel(compute_log_likelihood, covers_margins=False)

    @override
    def protect_tables(self, dataset: Dataset, key: Key, context: StepContext) -> ProtectedTables:
        records, invariant_values = dataset.persons, dataset.invariant_values
        aggregators = create_aggregators(self.design, records)

        def measure_counts(table: Table) -> Iterator[Histogram]:
            true_counts = (
                aggregate_truncated(self.design, records, table) if table.is_join else aggregators[table.universe]
            )
            noisy_levels = _measure_table(true_counts, self._count_mechanisms, key, "table", table)
            for level, counts in zip(table.levels, noisy_levels, strict=True):
                if projection := self._create_projection(table, level, invariant_values):
                    subkey = key.derive_subkey("projection", table.name, "level", level.name)
                    counts = Histogram.from_dense(projection.project_counts(counts.to_dense(), subkey))
                yield table.add_margins(counts)

        if not (amount := self.settings.magnitude) or not (clamp := self.settings.amount_clamp):
            return ProtectedTables(measure_counts)
        true_sums = {PERSONS: create_clamped_aggregator(self.design, records, amount, clamp)}
        if HOUSEHOLDS in self.design.counted_universes:
            true_sums[HOUSEHOLDS] = Aggregator(self.design, records, _clamp_household_totals(records, amount, clamp))

        def measure_sums(table: Table) -> Iterator[Histogram]:
            """Yield the noisy sums of `table` at each of its levels. `true_sums` are in multiples of `clamp.unit`."""
            for noisy_sums in _measure_table(true_sums[table.universe], self._sum_mechanisms, key, "sums", table):
                yield table.add_margins(noisy_sums.with_counts(noisy_sums.counts * clamp.unit))

        return ProtectedTables(measure_counts, measure_sums)


def _find_invariant_refusal(design: Design) -> str | None:
    """Return why the exact invariants cannot be kept in some table, or None if they can in all."""
    for table in design.tables:
        for level in table.levels:
            try:
                if constraints := find_constraints(design, table, level):
                    Projection(constraints)
            except InputError as error:
                cause = f"noise cannot keep the invariants in the table {table.name} by {level.name}: {error}"
                return f"invariants.exact: {cause}. Drop an invariant or that level, or use topdown"
    return None


def _get_table_weights(design: Design, settings: NoiseSettings) -> dict[str, Fraction]:
    """Return the weight of each table by its name, or raise `InputError` for a weight of an unknown table."""
    weights = {table.name: settings.weights.get(table.name, Fraction(1)) for table in design.tables}
    if unknown := [name for name in settings.weights if name not in weights]:
        raise InputError(f"weights: there is no table {unknown[0]!r}. {suggest_name(unknown[0], weights)}")
    return weights


def _allocate_budget(design: Design, settings: NoiseSettings) -> _Allocation:
    """Create all mechanisms of a release, from public inputs only."""
    accountant = Accountant(settings.guarantee, leaf_count=1)  # every leaf has the same mechanisms
    table_costs = allocate_budget(_get_table_weights(design, settings), accountant.budget)
    # A unit is in one cell of each table at each level, so the costs of all tables and levels add up.
    level_costs = {table.name: table_costs[table.name] / len(table.levels) for table in design.tables}
    count_mechanisms: _Mechanisms = {}
    sum_mechanisms: _Mechanisms = {}
    for table in design.tables:
        stability, level_cost = design.get_stability(table), level_costs[table.name]
        with prefix_errors(f"the table {table.name}"):
            for level in table.levels:
                sensitivity, cost = Sensitivity.from_counts(stability), level_cost * settings.counts_share
                count_mechanisms[table.name, level] = accountant.create_mechanism(sensitivity, cost)
                if clamp := settings.amount_clamp:
                    sensitivity, cost = Sensitivity.from_sums(stability, clamp), level_cost * settings.sums_share
                    sum_mechanisms[table.name, level] = accountant.create_mechanism(sensitivity, cost)
    return _Allocation(level_costs, count_mechanisms, sum_mechanisms, accountant)


def _compute_guarantee(design: Design, settings: NoiseSettings) -> Guarantee:
    accountant = _allocate_budget(design, settings).accountant
    guarantee = accountant.compute_tight_guarantee() if settings.accounting == "pld" else settings.guarantee
    return accountant.add_household_costs(guarantee) if design.needs_household_ids else guarantee


def _measure_table(
    aggregator: Counts, mechanisms: _Mechanisms, key: Key, key_label: str, table: Table
) -> Iterator[Histogram]:
    """Yield the noisy values of `table` at each of its levels, without margins. `aggregator` has the true values."""
    for level in table.levels:
        stream = Stream(key.derive_subkey(key_label, table.name, "level", level.name))
        true_values = aggregator.get_level_counts(table.query, level)
        yield _add_noise(true_values, mechanisms[table.name, level], stream)


def _clamp_household_totals(records: Records, amount: str, clamp: Clamp) -> Ints:
    """Return each household's clamped total, in multiples of `clamp.unit`, on one member, and 0 on the others.

    A household that changes cell moves the amounts of all its members, so the bound must apply to their total.
    """
    households = records.arrays[HOUSEHOLD]
    totals = np.bincount(households, np.nan_to_num(records.arrays[AMOUNT + amount]) * records.counts)
    return clamp.convert_to_units(totals)[households] * records.get_unit_counts(HOUSEHOLDS)


def _add_noise(values: Histogram, mechanism: Mechanism, stream: Stream) -> Histogram:
    """Add one draw to every cell of every area, empty ones included. Area `i` uses row `i` of `stream`."""
    batches = [values.slice_areas(0, 0)]
    for first, last in split_batches(np.arange(len(values) + 1) * values.width, _BATCH_CELLS):
        true_values = values.slice_areas(first, last).to_dense()
        batches.append(Histogram.from_dense(mechanism.add_noise(true_values, stream, first)))
    return Histogram.from_chunks(batches)
