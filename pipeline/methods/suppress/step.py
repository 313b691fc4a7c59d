"""Suppression as a table step."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, override

from geography import Histogram
from pipeline.errors import VerificationError
from pipeline.methods.suppress.contributors import (
    Contributions,
    collect_contributions,
    create_columns,
    validate_contributors,
    validate_non_negative,
)
from pipeline.methods.suppress.costs import compute_costs, validate_cost
from pipeline.methods.suppress.groups import list_constraint_queries
from pipeline.methods.suppress.nulls import NullCells
from pipeline.methods.suppress.pattern import Pattern, choose_pattern
from pipeline.methods.suppress.problem import Problem, build_problem, validate_exchanges, validate_work
from pipeline.methods.suppress.settings import SuppressSettings
from pipeline.methods.suppress.shards import Shard, Shards
from pipeline.model import Design
from pipeline.model.counts import Aggregator
from pipeline.model.dataset import Dataset
from pipeline.model.records import Records
from pipeline.privacy.keys import Key
from pipeline.steps.audit.violations import find_violations
from pipeline.steps.cell_system import CellSystem, list_slices, sum_by_label
from pipeline.steps.magnitude import validate_magnitude
from pipeline.steps.noise_model import EXACT_CELLS, NoiseModel
from pipeline.steps.protocols import (
    MethodSummary,
    NullMeaning,
    ProtectedTables,
    StepContext,
    StepSettings,
    TableProperties,
    TableStep,
)
from pipeline.steps.related_attributes import list_published_attributes, validate_distinct_columns, validate_no_joins


class Suppress(TableStep):
    """Publishes true values, and null in the cells of a suppression pattern that has passed the audit."""

    summary = MethodSummary(
        "Cell suppression",
        "Cells that confidential rules mark as sensitive are left blank, with further cells so that they cannot be "
        "derived exactly. This step does not change any other cell.",
    )

    def __init__(self, settings: StepSettings, design: Design, config_directory: Path) -> None:
        self.settings, self.design = SuppressSettings.from_mapping(settings), design
        list_slices(design)
        list_constraint_queries(design)  # rejects household definitions that are invalid or too large
        validate_magnitude(design, self.settings.magnitude)
        validate_cost(design, self.settings.cost)
        self.columns = create_columns(self.settings.holding, self.settings.waiver)

    @classmethod
    @override
    def get_properties(cls, public_settings: StepSettings, design: Design) -> TableProperties:
        nulls: NullMeaning = "suppressed or empty" if public_settings.get("group_disclosure") else "suppressed"
        return TableProperties(True, True, ("zero",), nulls=nulls, sums=bool(public_settings["sums"]))

    @override
    def get_public_settings(self) -> dict[str, Any]:
        name = self.settings.magnitude  # the rules stay confidential: they would narrow the bounds on nulls
        settings: dict[str, Any] = {"sums": bool(name)} | ({"magnitude": name} if name else {})
        if self.settings.group_disclosure:  # a reader needs to know that a null may be 0
            settings["group_disclosure"] = True
        return settings

    @override
    def validate_publishable(self) -> None:
        validate_distinct_columns(self.design, list_published_attributes(self.design), self.settings.magnitude)
        validate_no_joins(self.design, self.design.households.derivations)

    @override
    def validate_records(self, records: Records) -> None:
        validate_contributors(records, self.design.tables[0].universe)

    @override
    def validate_dataset(self, dataset: Dataset) -> None:
        self._collect_contributions(dataset.persons)
        if (cost := self.settings.cost) and cost in self.design.sections.amounts:
            validate_non_negative(dataset.persons, cost)
        threshold, counts = self.settings.threshold, self._create_aggregator(dataset.persons)
        small_count = sum(int((level.counts < threshold).sum()) for level in self._iterate_histograms(counts))
        validate_work(small_count, len(list_slices(self.design)))
        shards = Shards(self.settings, self.design, dataset.persons)
        shard = shards.create_shard(0)
        system = CellSystem(self.design, shard.records, shard.unit_counts)
        base_counts = system.base_counts if shards.base_counts is None else shards.base_counts
        validate_exchanges(self.settings, system, base_counts)

    @override
    def get_noise_model(self) -> NoiseModel:
        return EXACT_CELLS

    @override
    def protect_tables(self, dataset: Dataset, key: Key, context: StepContext) -> ProtectedTables:
        records, nulls = dataset.persons, NullCells()
        shards, contributions = Shards(self.settings, self.design, records), self._collect_contributions(records)
        for index in range(len(shards)):
            label = f" shard {index + 1} of {len(shards)}" if len(shards) > 1 else ""
            nulls.add_pattern(*self._protect_shard(shards.create_shard(index), contributions, label, context))
        counts, sums = self._create_aggregator(records), None
        context.notes.extend(
            nulls.describe_pattern(sum(len(level.cells) for level in self._iterate_histograms(counts)))
        )
        if contributions:
            amounts = sum_by_label(contributions.bases, contributions.amounts, len(records))
            sums = partial(nulls.iterate_table_levels, Aggregator(self.design, records, amounts))
        return ProtectedTables(partial(nulls.iterate_table_levels, counts), sums)

    def _protect_shard(
        self, shard: Shard, contributions: Contributions | None, label: str, context: StepContext
    ) -> tuple[Problem, Pattern]:
        """Return the problem of `shard` and a pattern that has passed its audit, or raise `VerificationError`."""
        problem = build_problem(self.settings, CellSystem(self.design, shard.records, shard.unit_counts), contributions)
        problem = shard.restrict_problem(problem)._replace(label=label)
        pattern = choose_pattern(problem, compute_costs(problem, self.settings.cost, shard.cost_amounts), context)
        with context.progress.track_stage(f"Auditing{label}"):
            for measure, hints in zip(problem.measures, pattern.witnesses, strict=True):
                if violation := next(find_violations(problem.system, measure, pattern.suppressed, hints), None):
                    cause = f"the release gives the {violation.cause} of a protected {measure.name}"
                    raise VerificationError(f"the audit failed: {cause}")
        return problem, pattern

    def _create_aggregator(self, records: Records) -> Aggregator:
        return Aggregator(self.design, records, records.get_unit_counts(self.design.tables[0].universe))

    def _iterate_histograms(self, counts: Aggregator) -> Iterator[Histogram]:
        return (level for table in self.design.tables for level in counts.iterate_table_levels(table))

    def _collect_contributions(self, records: Records) -> Contributions | None:
        name = self.settings.magnitude
        return collect_contributions(records, name, self.design.tables[0].universe) if name else None
