"""The tasks of the `entropic` estimator at each level of the spine."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import override

import numpy as np

from geography import Hierarchy, Histogram
from geography.arrays import Bools, Floats, Ints, split_batches
from pipeline.estimation.sparse.atoms import Atoms
from pipeline.estimation.sparse.batch import BatchEstimator, SparseQueries
from pipeline.estimation.sparse.dispersion import PRIOR_DISPERSION
from pipeline.estimation.sparse.effort import Effort
from pipeline.estimation.sparse.observations import CellSource, OnDemandCells, Pooled, get_variances
from pipeline.estimation.traversal import MAX_BATCH_VALUES, Traversal
from pipeline.model.cell_maps import decode_cells
from pipeline.model.measurements import CellRequest, Layout, OnDemandMeasurements
from pipeline.runtime.checkpoints import CheckpointEntry, Task, TaskResult

_MIN_BATCH_COUNT = 64  # so that the upper levels also use every worker
_MIN_BATCH_AREAS, _MIN_BATCH_LEAVES = 200, 2000  # each batch learns its own prior
_MAX_HIDDEN_SHARE, _SAMPLE_PARENTS = 0.05, 32  # of the variance of a query's noise; in a batch of leaves
_HINT_PSEUDOCOUNT = 0.3  # an area whose hint is 0 may still be populated


@dataclass(frozen=True, eq=False)
class SparseProblem:
    """The public inputs of the `entropic` estimator.

    Attributes:
        layouts: What is measured at each depth.
        atoms: The invariants of each depth.
        root_cells: The detailed cells in which the invariants allow any person.
        size_hints: A public count for each leaf that predicts its population.
    """

    hierarchy: Hierarchy
    queries: SparseQueries
    layouts: Sequence[Layout]
    atoms: Sequence[Atoms]
    root_cells: Ints
    size_hints: Ints
    invariant_names: Sequence[str]
    effort: Effort


class SparseEstimation(Traversal):
    """One estimation of `problem` from `source`. With `keeps_requests`, it records which cells it has read."""

    def __init__(self, problem: SparseProblem, source: OnDemandMeasurements, *, keeps_requests: bool) -> None:
        super().__init__(problem.hierarchy, problem.queries.detailed.size, problem.invariant_names)
        self._problem, self._source, self._keeps_requests = problem, source, keeps_requests

    @override
    def iterate_requests(self) -> Iterator[CellRequest]:
        for entry in self._count_entries:
            *_, headers, cells = entry.read_arrays()
            for (depth, query, first, last, end), start in zip(headers.tolist(), [0, *headers[:, -1]], strict=False):
                yield CellRequest(depth, query, first, last, cells[start:end])

    @override
    def _is_pooled(self, depth: int) -> bool:
        return True

    @override
    def _list_batches(self, depth: int) -> list[tuple[int, int]]:
        starts, width = self._group_starts[depth], max(self._problem.queries.column_offsets[-1], 1)
        minimum = _MIN_BATCH_LEAVES if depth == len(self._spine) - 1 else _MIN_BATCH_AREAS
        return list(split_batches(starts, min(MAX_BATCH_VALUES // width, max(starts[-1] // _MIN_BATCH_COUNT, minimum))))

    @override
    def _create_pooling_tasks(self, depth: int) -> Iterator[Task]:
        for first, last in self._list_batches(depth + 1):
            starts = self._group_starts[depth + 1][first : last + 1]
            yield partial(_pool_batch, self._create_pooled_reader(depth + 1, starts), starts - starts[0])

    @override
    def _create_count_tasks(self, depth: int, parent_counts: Histogram | None) -> Iterator[Task]:
        problem = self._problem
        hints = self._spine[depth].sum_leaves(problem.size_hints) + _HINT_PSEUDOCOUNT
        for first_parent, last_parent in self._list_batches(depth):
            starts = self._group_starts[depth][first_parent : last_parent + 1]
            first, last = int(starts[0]), int(starts[-1])
            atoms = problem.atoms[depth].slice_areas(first, last)
            on_demand, is_ignored = self._open_cells(depth, first, last), None
            if parent_counts is None:
                estimate = partial(BatchEstimator.estimate_root, cells=problem.root_cells, atoms=atoms)
            else:
                parents = parent_counts.slice_areas(first_parent, last_parent)
                is_ignored = self._find_hidden_queries(parents) if depth == len(self._spine) - 1 else None
                if problem.effort.min_information and not self._is_informative(on_demand, parents, np.diff(starts)):
                    on_demand = OnDemandCells([], [], on_demand.variances[:, :0])
                estimate = partial(
                    BatchEstimator.estimate_children,
                    parents=parents,
                    starts=starts - first,
                    atoms=atoms,
                    hints=hints[first:last],
                )
            create_estimator = partial(
                BatchEstimator,
                problem.queries,
                on_demand=on_demand,
                first_area=first,
                limits=self._solver_limits,
                effort=problem.effort,
                is_root=depth == 0,
            )
            read_pooled = self._create_pooled_reader(depth, starts, is_ignored)
            yield partial(_estimate_batch, create_estimator, read_pooled, estimate, self._keeps_requests)

    def _is_informative(self, on_demand: OnDemandCells, parents: Histogram, child_counts: Ints) -> bool:
        """Return whether a query reaches `min_information`, on average over the persons of a sample of `parents`."""
        queries, areas = self._problem.queries, np.arange(0, len(parents), 1 + len(parents) // _SAMPLE_PARENTS)
        sample, min_information = parents.take_areas(areas), self._problem.effort.min_information
        categories = list(decode_cells(sample.cells, np.array(queries.detailed.shape, np.int64)))
        for index, noise in zip(on_demand.query_indices, on_demand.variances.min(axis=0), strict=True):
            query = queries.measured[index]
            cells = query.get_cells(categories, len(sample.cells))
            sums = Histogram.from_entries(sample.starts, cells, sample.counts, query.size)
            means = sums.counts / child_counts[areas][sums.areas]
            variances = means + PRIOR_DISPERSION * means**2
            if sums.counts @ (variances / (variances + noise)) > min_information * sums.counts.sum():
                return True
        return False

    def _find_hidden_queries(self, parents: Histogram) -> Bools:
        """Return a mask of the leaves' whole queries whose noise would hide even the counts of their `parents`."""
        queries, layout = self._problem.queries, self._problem.layouts[-1]
        sample = parents.take_areas(np.arange(0, len(parents), 1 + len(parents) // _SAMPLE_PARENTS))
        categories = list(decode_cells(sample.cells, np.array(queries.detailed.shape, np.int64)))
        is_hidden = np.zeros(len(layout.query_indices), bool)
        for index in np.flatnonzero(np.diff(layout.column_offsets)):
            query = queries.measured[layout.query_indices[index]]
            cells = query.get_cells(categories, len(sample.cells))
            sums = np.bincount((sample.areas * query.size + cells)[cells >= 0], sample.counts[cells >= 0])
            # Both sides are sums over persons: of the prior's variance in their cell, and of the noise's.
            noise = layout.variances[:, index].min() * sums.sum()
            is_hidden[index] = sums @ (sums + PRIOR_DISPERSION * sums**2) < _MAX_HIDDEN_SHARE * noise
        return is_hidden

    def _create_pooled_reader(self, depth: int, starts: Ints, is_ignored: Bools | None = None) -> Callable[[], Pooled]:
        first, last = int(starts[0]), int(starts[-1])
        layout = self._problem.layouts[depth].slice_areas(first, last)
        if is_ignored is None or not is_ignored.any():
            read_rows = self._source.slice_areas(depth, first, last)
        else:
            read_rows = self._source.select_queries(depth, first, last, ~is_ignored)
            layout = layout.ignore_queries(is_ignored)
        below = self._find_pooled_entries(depth, first, last) if depth in self._pooled else None
        return partial(_read_pooled, read_rows, layout, self._problem.queries.column_offsets, below)

    def _open_cells(self, depth: int, first: int, last: int) -> OnDemandCells:
        """Return the on-demand queries that are measured in these areas or below them, the largest first."""
        queries = self._problem.queries
        indices = np.flatnonzero(np.diff(queries.column_offsets) == 0).tolist()
        indices.sort(key=lambda index: -queries.measured[index].size)
        found = {index: self._find_sources(index, depth, first, last) for index in indices}
        indices = [index for index in indices if np.isfinite(found[index][1]).any()]
        variances = np.array([found[index][1] for index in indices]).reshape(len(indices), last - first).T
        return OnDemandCells(indices, [found[index][0] for index in indices], variances)

    def _find_sources(self, query: int, top_depth: int, first: int, last: int) -> tuple[list[CellSource], Floats]:
        """Return where the measurements of `query` are for the areas in `range(first, last)`, and their variances."""
        sources, variances = list[CellSource](), np.zeros(last - first)
        owners, is_needed = np.arange(last - first), np.ones(last - first, bool)
        for depth in range(top_depth, len(self._spine)):
            layout = self._problem.layouts[depth].slice_areas(first, last)
            noise = get_variances(layout)[:, layout.query_indices == query].min(axis=1, initial=np.inf)
            if (is_used := is_needed & np.isfinite(noise)).any():
                sources.append(CellSource(depth, first, self._source.open_cells(depth, first, last), owners, is_used))
                variances += np.bincount(owners[is_used], noise[is_used], len(variances))
            is_needed = is_needed & ~is_used
            if not is_needed.any() or depth == len(self._spine) - 1:
                break
            starts = self._group_starts[depth + 1][first : last + 1]
            owners, is_needed = owners.repeat(np.diff(starts)), is_needed.repeat(np.diff(starts))
            first, last = int(starts[0]), int(starts[-1])
        variances[owners[is_needed]] = np.inf
        return sources, variances


def _read_pooled(
    read_rows: Callable[[], Ints], layout: Layout, offsets: Ints, below: tuple[list[CheckpointEntry], int, int] | None
) -> Pooled:
    pooled = Pooled.from_measurements(read_rows(), layout, offsets)
    if below is None:
        return pooled
    entries, first, last = below
    sums = Pooled(*map(np.concatenate, zip(*(entry.read_arrays() for entry in entries), strict=True)))
    return pooled.average_with(sums.slice_areas(first, last), offsets)


def _pool_batch(read_pooled: Callable[[], Pooled], starts: Ints) -> TaskResult:
    return len(starts) - 1, read_pooled().merge_areas(starts)


def _estimate_batch(
    create_estimator: Callable[[Pooled], BatchEstimator],
    read_pooled: Callable[[], Pooled],
    estimate: Callable[[BatchEstimator], Histogram],
    keeps_requests: bool,
) -> TaskResult:
    counts = estimate(estimator := create_estimator(read_pooled()))
    requests = estimator.on_demand.requests if keeps_requests else []
    ends = np.cumsum([len(request.cells) for request in requests])
    headers = np.array([(*request[:4], end) for request, end in zip(requests, ends, strict=True)], np.int64)
    cells = np.concatenate([np.zeros(0, np.int32), *(request.cells for request in requests)])
    statuses = np.array(estimator.statuses, np.int64).reshape(-1, 2)
    return len(counts), (counts.starts, counts.cells, counts.counts, statuses, headers.reshape(-1, 5), cells)
