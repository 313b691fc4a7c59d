"""The two families of estimators behind TopDown, with their limits and their needs for memory."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import override

from geography import Histogram
from invariants import InvariantError
from invariants.implied import check_limit_count
from pipeline.errors import InputError, reraise_as_input_error
from pipeline.estimation.problem import (
    build_structure,
    check_public_invariants,
    find_linked_invariant,
    find_possible_cells,
    make_problem,
)
from pipeline.estimation.sibling_group import MAX_PRIOR_CELLS
from pipeline.estimation.traversal import MAX_BATCH_VALUES, Traversal
from pipeline.estimation.tree import Estimation, Problem
from pipeline.methods.topdown.budget import Budget
from pipeline.methods.topdown.forecast import count_draws
from pipeline.methods.topdown.planner.assumptions import get_assumed_population
from pipeline.methods.topdown.settings import TopDownSettings
from pipeline.model import Design
from pipeline.model.measurements import OnDemandMeasurements
from pipeline.steps.protocols import StepResources
lazy from pipeline.estimation.sparse.batch import MAX_VARIABLES
lazy from pipeline.estimation.sparse.effort import Effort
lazy from pipeline.estimation.sparse.problem import (
    find_determining_invariant,
    find_invariant_query,
    make_sparse_problem,
)
lazy from pipeline.estimation.sparse.support import MAX_ROOT_CELLS
lazy from pipeline.estimation.sparse.tree import SparseEstimation, SparseProblem

MAX_DRAWS = 200_000_000_000
MAX_DENSE_CELLS, MAX_SPARSE_CELLS = 2_000_000, 50_000_000
MAX_SIBLING_GROUP_CELLS = 100_000_000  # siblings times cells, which one worker holds in memory
MAX_UPPER_CELLS = 800_000_000  # areas above the finest level times cells, which pooling holds in memory
_MAX_DEFAULT_DENSE_CELLS = 100_000
# Measured peaks. A nonzero cell of the parent also takes the prior's state and an arc of the rounding network.
_BYTES_PER_CELL, _BYTES_PER_NONZERO_CELL, _BYTES_PER_SIBLING = 48, 180, 1200
_BYTES_PER_ROOT_CELL, _BYTES_PER_SCHEMA_CELL, _BYTES_PER_VARIABLE, _BYTES_PER_PERSON = 400, 16, 80, 30
# Above these, worker processes save more time than they take to start.
_MIN_PARALLEL_DRAWS, _MIN_PARALLEL_LEAVES = 100_000_000, 30_000


def choose_estimator(settings: TopDownSettings, design: Design) -> TopDownSettings:
    """Return `settings`, with the `entropic` estimator if they name none and the schema is wide."""
    is_wide = design.schema.detailed.size > _MAX_DEFAULT_DENSE_CELLS or any(
        size > limit for _, size, limit in _list_dense_sizes(design)
    )
    if is_wide and "estimator" not in settings.model_fields_set:
        return settings.model_copy(update={"estimator": "entropic"})
    return settings


class Backend[PublicProblem](ABC):
    """Estimation of the persons of `design` from the measurements of `budget`.

    Attributes:
        is_large: Whether it is worth starting worker processes.
    """

    is_large: bool

    def __init__(self, design: Design, budget: Budget, settings: TopDownSettings) -> None:
        self._design, self._budget, self._settings = design, budget, settings
        self._draw_count = sum(count_draws(budget))
        _validate_size("the noise draws", self._draw_count, MAX_DRAWS)
        self._cached: tuple[list[Histogram], PublicProblem] | None = None

    @staticmethod
    @abstractmethod
    def validate_design(design: Design) -> None:
        """Raise `InputError` if `design` is too large, whatever is measured."""

    @abstractmethod
    def check_invariants(self) -> list[str]:
        """Raise `InputError` where `get_problem` would for any records; return a warning where it would for some."""

    @abstractmethod
    def estimate_resources(self) -> StepResources:
        """Return the memory and disk space that measuring and estimating need."""

    @abstractmethod
    def create_estimation(
        self, source: OnDemandMeasurements, exact_values: list[Histogram], keeps_requests: bool
    ) -> Traversal:
        """Return the estimation from `source`, for these values of the exact invariants."""

    def get_problem(self, exact_values: list[Histogram]) -> PublicProblem:
        """Return the public problem, or raise `InputError` if the invariants cannot be kept at `exact_values`."""
        if not self._cached or any(
            len(cached.subtract_counts(values).counts)
            for cached, values in zip(self._cached[0], exact_values, strict=True)
        ):
            self._cached = exact_values, self._make_problem(exact_values)
        return self._cached[1]

    @abstractmethod
    def _make_problem(self, exact_values: Sequence[Histogram]) -> PublicProblem: ...

    def _get_measurement_bytes(self, draw_count: float) -> float:
        return 1.5 * draw_count if self._settings.publish_measurements else 0.0


class DenseBackend(Backend[Problem]):
    """The estimators that draw and hold every cell of every sibling: `bayes`, `pooled` and `das2020`."""

    def __init__(self, design: Design, budget: Budget, settings: TopDownSettings) -> None:
        super().__init__(design, budget, settings)
        self.is_large = self._draw_count > _MIN_PARALLEL_DRAWS
        self._structure = build_structure(design, budget.queries, budget.layouts)

    @staticmethod
    @override
    def validate_design(design: Design) -> None:
        for description, size, limit in _list_dense_sizes(design):
            _validate_size(description, size, limit, 'Set estimator = "entropic", or use')
        _validate_exact_sizes(design)

    @override
    def check_invariants(self) -> list[str]:
        return check_public_invariants(self._design, self._design.schema.detailed)

    @override
    def estimate_resources(self) -> StepResources:
        hierarchy, cell_count = self._design.hierarchy, self._design.schema.detailed.size
        nonzero_count = min(cell_count, MAX_PRIOR_CELLS)
        factor_bytes = 8 * self._structure.factor_size * (nonzero_count / cell_count) ** 2
        sibling_bytes = _BYTES_PER_SIBLING + _BYTES_PER_CELL * cell_count + _BYTES_PER_NONZERO_CELL * nonzero_count
        batch_bytes = _BYTES_PER_CELL * MAX_BATCH_VALUES if self.is_large else 0
        worker_bytes = max(hierarchy.max_sibling_count * (sibling_bytes + factor_bytes), batch_bytes)
        main_bytes = 24 * len(hierarchy.finest) * (1 + len(self._design.bounds)) + 400 * cell_count
        pooled_bytes = 4 * cell_count * sum(map(len, hierarchy.spine[:-1]))
        return StepResources(main_bytes, worker_bytes, pooled_bytes + self._get_measurement_bytes(self._draw_count))

    @override
    def create_estimation(
        self, source: OnDemandMeasurements, exact_values: list[Histogram], keeps_requests: bool
    ) -> Traversal:
        return Estimation(self.get_problem(exact_values), source, self._settings.dense_estimator)

    @override
    def _make_problem(self, exact_values: Sequence[Histogram]) -> Problem:
        budget = self._budget
        total_rhos = {q: float(sum(rhos.get(q.identity, 0) for rhos in budget.query_rhos)) for q in budget.queries}
        return make_problem(self._design, self._structure, budget.layouts, total_rhos, exact_values)


class SparseBackend(Backend["SparseProblem"]):
    """The `entropic` estimator, which holds only the cells in which a parent has persons."""

    def __init__(self, design: Design, budget: Budget, settings: TopDownSettings, effort: Effort | None = None) -> None:
        super().__init__(design, budget, settings)
        self._effort = effort or Effort()
        self.is_large = len(design.hierarchy.finest) > _MIN_PARALLEL_LEAVES
        self._column_offsets = budget.get_column_offsets(budget.queries)
        for query in budget.queries:  # the root reads every cell, from the highest level that measures it
            depth = next(depth for depth, rhos in enumerate(budget.query_rhos) if query.identity in rhos)
            level = design.hierarchy.spine[depth]
            description = f"the draws of {query.name!r}, which no level above {level.name} measures,"
            _validate_size(description, query.size * len(level), MAX_DRAWS // 10, "Measure it at the root too, or use")

    @staticmethod
    @override
    def validate_design(design: Design) -> None:
        _validate_size("the cells of the cross of all attributes", design.schema.detailed.size, MAX_SPARSE_CELLS)
        if not find_determining_invariant(design):
            _validate_size(
                "the cells that the invariants tell apart", find_invariant_query(design).size, MAX_DENSE_CELLS
            )
            _validate_exact_sizes(design)

    @override
    def check_invariants(self) -> list[str]:
        if not find_determining_invariant(self._design):
            return check_public_invariants(self._design, find_invariant_query(self._design))
        find_linked_invariant(self._design)
        find_possible_cells(self._design, self._design.schema.detailed)
        return []

    @override
    def estimate_resources(self) -> StepResources:
        hierarchy, cell_count = self._design.hierarchy, self._design.schema.detailed.size
        person_count = get_assumed_population(self._design, self._settings.plan)
        variable_count = min(min(cell_count, person_count) * hierarchy.max_sibling_count, MAX_VARIABLES)
        root_cell_count = min(cell_count, max(MAX_ROOT_CELLS, 2 * person_count))
        worker_bytes = max(_BYTES_PER_ROOT_CELL * root_cell_count, _BYTES_PER_VARIABLE * variable_count)
        worker_bytes += _BYTES_PER_SCHEMA_CELL * cell_count
        pooled_bytes = 8 * self._column_offsets[-1] * sum(map(len, hierarchy.spine[:-1]))
        disk_bytes = pooled_bytes + _BYTES_PER_PERSON * person_count
        disk_bytes += self._get_measurement_bytes(self._draw_count + 10 * person_count)
        return StepResources(
            _BYTES_PER_PERSON * person_count + _BYTES_PER_SCHEMA_CELL * cell_count, worker_bytes, disk_bytes
        )

    @override
    def create_estimation(
        self, source: OnDemandMeasurements, exact_values: list[Histogram], keeps_requests: bool
    ) -> Traversal:
        problem = self.get_problem(exact_values)
        return SparseEstimation(problem, source, keeps_requests=keeps_requests)

    @override
    def _make_problem(self, exact_values: Sequence[Histogram]) -> SparseProblem:
        budget = self._budget
        return make_sparse_problem(
            self._design, budget.queries, self._column_offsets, budget.layouts, exact_values, self._effort
        )


def _list_dense_sizes(design: Design) -> list[tuple[str, int, int]]:
    """Return the description, size and limit of each quantity that limits the dense estimators."""
    hierarchy, cells = design.hierarchy, design.schema.detailed.size
    siblings, parents = hierarchy.max_sibling_count, sum(map(len, hierarchy.spine[:-1]))
    prefix = f"{cells:,} cells in each of"
    return [
        ("the cells of the cross of all attributes", cells, MAX_DENSE_CELLS),
        (f"{prefix} {siblings:,} areas with one parent", cells * siblings, MAX_SIBLING_GROUP_CELLS),
        (f"{prefix} {parents:,} areas above the finest level", cells * parents, MAX_UPPER_CELLS),
    ]


def _validate_exact_sizes(design: Design) -> None:
    with reraise_as_input_error(InvariantError):
        for exact in design.exact_invariants:
            check_limit_count(len(exact.level), exact.query.size, exact.level.name)


def _validate_size(description: str, size: int, limit: int, remedy: str = "Use") -> None:
    if size > limit:
        raise InputError(
            f"the schema is too large to run: {description} come to {size:,}, and the limit is {limit:,}. "
            f"{remedy} fewer attributes or coarser categories, or change the levels"
        )
