"""The tables of adaptive detail within a TopDown release: their plan, and their measurement and estimation."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
lazy from scipy import sparse

from geography.arrays import Ints
from pipeline.estimation.adaptive.margins import convert_to_margins, round_margins
from pipeline.estimation.adaptive.pooled import estimate_pooled
from pipeline.estimation.adaptive.predictors import Predictors
from pipeline.estimation.adaptive.problem import (
    AreaLinks,
    DetailChain,
    DetailCounts,
    GroupPairs,
    LevelCounts,
    concatenate_groups,
)
from pipeline.estimation.adaptive.unpooled import estimate_unpooled
from pipeline.methods.adaptive.budget import LevelMechanisms, create_mechanisms
from pipeline.methods.adaptive.files import TableFile
from pipeline.methods.adaptive.measure import BatchMeasurer, BatchSource, LevelPlan, SelectedBatch, raise_details
from pipeline.methods.adaptive.measurement_files import MeasurementFile
from pipeline.methods.adaptive.populations import PopulationTarget, ProtectedCounts, list_population_targets
from pipeline.methods.adaptive.reconciler import TableReconciler, project_union
from pipeline.methods.adaptive.settings import AdaptiveSettings
from pipeline.methods.adaptive.table import AdaptiveDesign, AdaptiveTable
from pipeline.methods.adaptive.true_counts import GroupCounts
from pipeline.methods.adaptive.unions import TableCounts, TableUnions
from pipeline.model import PERSONS, Design, Query
from pipeline.model.counts import Counts
from pipeline.model.records import Records
from pipeline.privacy.accountant import Accountant
from pipeline.privacy.guarantee import round_up
from pipeline.privacy.keys import Key
from pipeline.runtime.checkpoints import Task, TaskResult, run_with_checkpoints
from pipeline.runtime.workers import start_workers
from pipeline.steps.protocols import PlanSection, StepContext, StepResources

_BYTES_PER_ROW, _BYTES_PER_CELL = 400, 30  # of a batch in which a tenth of the rows have the finest detail
_BYTES_PER_TOTAL = 80  # of a whole table, which has about as many cells as totals
_NODE_TOTALS = 3  # the memory of a node of an `AreaTree`, in such totals
_MAX_CATEGORIES = 256
_LARGE_BATCH_COUNT = 8  # with fewer batches, starting worker processes costs more than it saves

type SourceFactory = Callable[[int], Sequence[BatchSource]]  # the batches of the table with this index
type Refit = Callable[[Sequence[PopulationTarget]], Mapping[str, Counts]]  # estimates the ordinary tables again
type _Batches = Iterator[list[LevelCounts]]


class _Estimator(NamedTuple):
    """The public inputs of estimation. `predictors` and `suppressed` are by level."""

    is_pooled: bool
    links: Sequence[AreaLinks]
    chain: DetailChain
    predictors: Sequence[Predictors]
    suppressed: Sequence[bool]


@dataclass(frozen=True, eq=False)
class AdaptiveTables:
    """The tables of `design`, with their `mechanisms` by table and level."""

    design: AdaptiveDesign
    mechanisms: Sequence[Sequence[LevelMechanisms]]

    @classmethod
    def from_settings(cls, design: Design, settings: AdaptiveSettings | None, accountant: Accountant) -> Self | None:
        """Charge `accountant` for the mechanisms, or return None if there are no `settings`."""
        if not settings:
            return None
        adaptive = AdaptiveDesign.from_settings(settings, design)
        return cls(adaptive, create_mechanisms(list(adaptive.tables), accountant))

    @cached_property
    def _unions(self) -> TableUnions:
        return TableUnions.from_design(self.design)

    def list_file_names(self, *, has_measurements: bool) -> tuple[str, ...]:
        """Return the paths of the tables and of any measurements, relative to public/."""
        names = tuple(table.file_name for table in self.design.tables)
        return names + tuple(table.measurement_file_name for table in self.design.tables if has_measurements)

    def to_settings(self) -> dict[str, Any]:
        """Return the `adaptive` config table that reproduces these tables, with the group lists that they use."""
        groups = {table.settings.groups: {"sets": table.groups.to_settings()} for table in self.design.tables}
        return self.design.settings.model_dump(mode="json", exclude={"groups"}) | {"groups": groups}

    def add_resources(self, resources: StepResources) -> StepResources:
        """Return `resources` with the memory to estimate a batch on a worker, and to reconcile all tables.

        Like `describe_noise`, this raises `InputError` before any noise if a table's relations are too complex.
        """
        self._unions.householder_groups  # noqa: B018 (raises the error)
        total_count = sum(union.relations.group_count * sum(map(len, union.levels)) for union in self._unions.unions)
        if self._unions.area_tree:
            node_count = sum(map(len, self._unions.area_tree[1]))
            total_count += _NODE_TOTALS * node_count * max(len(union.groups) for union in self._unions.unions)
        batch_bytes = []
        for table in self.design.tables:
            row_count = int(table.groups.set_starts[table.batches[0][1]]) * sum(map(len, table.levels))
            batch_bytes.append(row_count * (_BYTES_PER_ROW + _BYTES_PER_CELL * table.queries[-1].size))
        memory = max(resources.memory, _BYTES_PER_TOTAL * total_count)
        return replace(resources, memory=memory, memory_per_worker=max(resources.memory_per_worker, *batch_bytes))

    def describe_noise(self) -> PlanSection:
        """Return the plan section with the budget and the noise of each table and level."""
        rows = []
        for table, table_mechanisms in zip(self.design.tables, self.mechanisms, strict=True):
            relation_count = len(table.relations.relations) if self.design.is_pooled else 0
            for level, mechanisms in zip(table.levels, table_mechanisms, strict=True):
                sigma = mechanisms.cells.standard_deviation
                rows.append(
                    {"table": table.name, "unit": table.settings.unit, "level": level.name, "areas": len(level)}
                    | {"groups": len(table.groups), "groups per unit": table.groups.max_memberships}
                    | {"relations": relation_count, "rho": round_up(mechanisms.cost, 6), "sigma": sigma}
                    | {"margin": int(round_margins(convert_to_margins(np.array(sigma**2))))}
                    | {"thresholds": " ".join(map(str, table.settings.get_thresholds(level.name)))}
                )
        caption = "Tables of adaptive detail. Sigma and the 90% margin are those of a measured count, before pooling."
        return PlanSection("adaptive", caption, rows)

    def measure_tables(self, records: Records, key: Key) -> SourceFactory:
        """Return the function that measures a table in `records`."""

        def create_sources(index: int) -> Sequence[BatchSource]:
            table = self.design.tables[index]
            table_key = key.derive_subkey("table", table.name)
            return _select_batches(table, records, self.mechanisms[index], table_key, is_pooled=self.design.is_pooled)

        return create_sources

    def open_measurements(self, public_directory: Path) -> SourceFactory:
        """Return the function that reads a table's published measurements. It can raise `VerificationError`."""
        return lambda index: list(self._get_measurement_file(index, public_directory).read_batches())

    def verify_measurements(self, public_directory: Path) -> None:
        """Raise `VerificationError` unless the published measurements are those that the budget states."""
        for index in range(len(self.design.tables)):
            deque(self._get_measurement_file(index, public_directory).read_batches(), maxlen=0)

    def publish_tables(
        self,
        create_sources: SourceFactory,
        protected: ProtectedCounts,
        refit: Refit,
        context: StepContext,
        *,
        publishes: bool,
    ) -> None:
        """Estimate and write each table, and with `publishes` its measurements.

        The `protected` counts give priors and bounds. If they are too noisy for that, `refit` is called once.
        """
        adaptive, estimates = self.design, dict[AdaptiveTable, _Batches]()
        batch_count = sum(len(table.batches) for table in adaptive.tables)
        with (
            context.progress.track_stage("Fitting adaptive tables", batch_count) as advance,
            start_workers(
                context.resources, batch_count >= _LARGE_BATCH_COUNT, context.confidential_directory
            ) as workers,
        ):
            for index, table in enumerate(adaptive.tables):
                entries = []
                sources = create_sources(index)
                if publishes:
                    self._get_measurement_file(index, context.public_directory).write_batches(sources)
                path = context.checkpoint_directory / f"adaptive-{index}"
                tasks = _create_tasks(adaptive, table, sources, protected.counts[PERSONS])
                for entry in run_with_checkpoints(path, tasks, table.batches, workers):
                    entries.append(entry)
                    advance(1)
                arrays = (entry.read_arrays() for entry in entries)
                estimates[table] = map(partial(_unpack_arrays, detail_count=len(table.queries)), arrays)
                del sources, tasks  # frees the true counts
        results = (
            self._reconcile_tables(estimates, protected, refit, context) if adaptive.is_pooled else estimates.items()
        )
        for table, batches in results:
            TableFile(adaptive, table, context.public_directory).write_batches(batches)

    def _get_measurement_file(self, index: int, public_directory: Path) -> MeasurementFile:
        return MeasurementFile(self.design.tables[index], self.mechanisms[index], public_directory)

    def _reconcile_tables(
        self,
        estimates: Mapping[AdaptiveTable, _Batches],
        protected: ProtectedCounts,
        refit: Refit,
        context: StepContext,
    ) -> Iterator[tuple[AdaptiveTable, _Batches]]:
        """Yield each table's batches, after fitting all groups and the `protected` counts to each other."""
        adaptive, unions, projected = self.design, self._unions, {}
        with context.progress.track_stage("Relating adaptive groups"):
            for union in unions.unions:
                counts = [list(map(concatenate_groups, zip(*estimates[table], strict=True))) for table in union.tables]
                projected[union] = project_union(adaptive, union, counts, protected)
                del counts
            targets = list_population_targets(adaptive, unions.spine_count, projected, protected)
        if targets:
            protected = ProtectedCounts(refit(targets), protected.compute_variance)
        reconciler = TableReconciler(adaptive, unions, protected, context.notes)
        for union in unions.unions:
            with context.progress.track_stage("Reconciling adaptive tables"):
                results = reconciler.reconcile_union(union, projected.pop(union))
            for table, levels in zip(union.tables, results, strict=True):
                yield table, _split_batches(table, levels)


def _collect_predictors(adaptive: AdaptiveDesign, table: AdaptiveTable, persons: Counts) -> list[Predictors]:
    """Return each level's protected `persons` by each attribute that `table` does not divide."""
    schema, divided = adaptive.design.schema, [axis.attribute for axis in table.queries[-1].axes]
    queries = [schema.parse_query(axis.name) for axis in schema.detailed.axes if axis.attribute not in divided]
    queries.sort(key=lambda query: query.size)
    queries = queries[: np.searchsorted(np.cumsum([query.size for query in queries]), _MAX_CATEGORIES, "right")]

    def get_matrices(query: Query) -> list[sparse.csr_array]:
        histograms = map(persons.get_leaf_counts(query).aggregate_leaves, table.levels)
        return [
            sparse.csr_array((item.counts.astype(float), item.cells, item.starts), (len(item), item.width))
            for item in histograms
        ]

    empty = [sparse.csr_array((len(level), 0)) for level in table.levels]
    categories = [sparse.hstack(row, "csr") for row in zip(empty, *map(get_matrices, queries), strict=True)]
    populations = [matrix.sum(axis=1) for matrix in get_matrices(schema.parse_query("total"))]
    return list(map(Predictors, populations, categories, strict=True))


def _split_batches(table: AdaptiveTable, levels: TableCounts) -> _Batches:
    for span in table.batches:
        first, last = table.groups.set_starts[list(span)].tolist()
        pairs = zip(table.levels, levels, strict=True)
        yield [[cells.slice_groups(first, last, len(level)) for cells in details] for level, details in pairs]


def _select_batches(
    table: AdaptiveTable, records: Records, mechanisms: Sequence[LevelMechanisms], key: Key, *, is_pooled: bool
) -> list[SelectedBatch]:
    """Measure the first stage of each batch of `table`, and select its details."""
    counts = GroupCounts.from_records(table, records)
    plans = [
        LevelPlan(level_mechanisms, table.settings.get_thresholds(level.name), key.derive_subkey("level", level.name))
        for level, level_mechanisms in zip(table.levels, mechanisms, strict=True)
    ]
    ranges = table.groups.set_starts[np.array(table.batches)].tolist()
    measurers = [BatchMeasurer(counts.slice_groups(first, last), first, plans) for first, last in ranges]
    del counts
    selected = (measurer.select_details(measurer.measure_sizes()) for measurer in measurers)
    details = list(map(np.concatenate, zip(*selected, strict=True)))
    if is_pooled:
        raise_details(details, table.links, table.relations.subgroups)
    return [
        SelectedBatch(measurer, [level[first:last] for level in details])
        for (first, last), measurer in zip(ranges, measurers, strict=True)
    ]


def _create_tasks(
    adaptive: AdaptiveDesign, table: AdaptiveTable, sources: Sequence[BatchSource], persons: Counts
) -> Iterator[Task]:
    predictors = _collect_predictors(adaptive, table, persons) if adaptive.is_pooled else []
    suppressed = list(map(adaptive.is_suppressed, table.levels))
    estimator = _Estimator(adaptive.is_pooled, table.links, table.detail_chain, predictors, suppressed)
    for span, source in zip(table.batches, sources, strict=True):
        yield partial(_protect_batch, source, table.groups.slice_sets(*span).get_pairs(), estimator)


def _protect_batch(source: BatchSource, pairs: GroupPairs, estimator: _Estimator) -> TaskResult:
    measurements, chain = source.read_measurements(), estimator.chain
    if estimator.is_pooled:
        levels = estimate_pooled(measurements, estimator.links, chain, pairs, estimator.predictors)
    else:
        flagged = zip(measurements, estimator.suppressed, strict=True)
        levels = [estimate_unpooled(level, chain, suppresses=suppresses) for level, suppresses in flagged]
    return len(pairs.outer), [array for level in levels for counts in level for array in counts]


def _unpack_arrays(arrays: Sequence[Ints], detail_count: int) -> list[LevelCounts]:
    counts = [DetailCounts(*fields) for fields in batched(arrays, len(DetailCounts._fields), strict=True)]
    return list(map(list, batched(counts, detail_count, strict=True)))
