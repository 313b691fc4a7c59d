"""The tasks, at each level of the spine, of the estimators that hold every cell of every sibling."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from typing import Literal, override

import numpy as np

from geography import Hierarchy, Histogram
from geography.arrays import Bools, Ints, split_batches
from invariants import Constraints
from invariants.rounding import PartitionChain
from pipeline.estimation.batch import Batch
from pipeline.estimation.likelihood import Likelihood, PooledLikelihood
from pipeline.estimation.prior.hints import Predictor, compute_hints
from pipeline.estimation.prior.learning import has_biased_totals, learn_prior, sample_groups
from pipeline.estimation.prior.state import Prior
from pipeline.estimation.sibling_group import MAX_PRIOR_CELLS
from pipeline.estimation.structure import PrecisionStructure
from pipeline.estimation.traversal import MAX_BATCH_VALUES, Traversal
from pipeline.model.measurements import CellSelection, Layout, Measurements
from pipeline.runtime.checkpoints import CheckpointEntry, Task, TaskResult

Estimator = Literal["bayes", "pooled", "das2020"]
type _LikelihoodReader = Callable[[], Likelihood]

_MIN_BATCH_COUNT, _MIN_BATCH_AREAS = 16, 200  # so that the upper levels also use every worker


@dataclass(frozen=True, eq=False)
class Problem:
    """The public inputs of estimation. `layouts` and `constraints` have one entry per level of the spine."""

    hierarchy: Hierarchy
    structure: PrecisionStructure
    layouts: Sequence[Layout]
    constraints: Constraints
    nesting: Sequence[Ints]  # labellings of the cells, in the order in which rounding splits a total
    predictors: Sequence[Predictor]
    invariant_names: Sequence[str]  # for error messages


class Estimation(Traversal):
    """One estimation of the leaf counts of `problem` from the noisy measurements of `source`."""

    def __init__(self, problem: Problem, source: Measurements, estimator: Estimator) -> None:
        super().__init__(problem.hierarchy, len(problem.structure.position_of_cell), problem.invariant_names)
        self.problem, self.source, self.estimator = problem, source, estimator

    @override
    def _is_pooled(self, depth: int) -> bool:
        # The 2020 method pools only if an area lacks measurements.
        return self.estimator != "das2020" or bool(self._find_unmeasured_areas(depth).any())

    def _find_unmeasured_areas(self, depth: int) -> Bools:
        """Return whether each area is unmeasured, although it is fitted or is needed for such an ancestor."""
        sizes = np.diff(self._group_starts[depth])
        is_needed = (sizes > 1) | (self._find_unmeasured_areas(depth - 1) if depth else True)
        is_missing: Bools = np.repeat(is_needed, sizes) & ~self.problem.layouts[depth].is_measured.any(axis=1)
        return is_missing

    @override
    def _list_batches(self, depth: int) -> list[tuple[int, int]]:
        structure, layout = self.problem.structure, self.problem.layouts[depth]
        width = max(layout.width, len(structure.position_of_cell) + len(structure.term_keys) * structure.class_count**2)
        starts = self._group_starts[depth]
        area_count = min(MAX_BATCH_VALUES // width, max(starts[-1] // _MIN_BATCH_COUNT, _MIN_BATCH_AREAS))
        return list(split_batches(starts, area_count))

    def _create_likelihood_reader(self, depth: int, starts: Ints, selection: CellSelection | None) -> _LikelihoodReader:
        first, last, read_pooled = int(starts[0]), int(starts[-1]), None
        if depth in self._pooled:
            read_pooled = partial(_read_pooled, *self._find_pooled_entries(depth, first, last))
        layout = self.problem.layouts[depth].slice_areas(first, last)
        span = depth, first, last
        read_measurements = self.source.select_cells(*span, selection) if selection else self.source.slice_areas(*span)
        return partial(Likelihood, self.problem.structure, layout, read_measurements, read_pooled)

    @override
    def _create_pooling_tasks(self, depth: int) -> Iterator[Task]:
        is_parent_active, is_active = self._find_active_classes(depth), self._find_active_classes(depth + 1)
        for first, last in self._list_batches(depth + 1):
            starts = self._group_starts[depth + 1][first : last + 1]
            areas = slice(starts[0], starts[-1])
            reader = self._create_likelihood_reader(depth + 1, starts, self._select_active_cells(is_active[areas]))
            yield partial(_pool_batch, reader, starts - starts[0], is_active[areas], is_parent_active[first:last])

    @override
    def _create_count_tasks(self, depth: int, parent_counts: Histogram | None) -> Iterator[Task]:
        limits = self.problem.constraints[depth]
        chain = PartitionChain.from_system(limits.system, self.problem.nesting)
        is_inner = 0 < depth < len(self.problem.layouts) - 1
        totals_first = self.estimator == "das2020" and is_inner and depth not in self._pooled
        all_starts, level = self._group_starts[depth], self.problem.hierarchy.spine[depth]
        hints = compute_hints(level, self.problem.structure.shape, self.problem.predictors)

        def create_batch(first: int, last: int) -> Batch:
            starts = all_starts[first : last + 1]
            parents = None if parent_counts is None else parent_counts.slice_areas(first, last)
            group_of_area = np.arange(last - first).repeat(np.diff(starts))
            selection = None if parents is None else CellSelection(parents.starts, parents.cells, group_of_area)
            reader, span = self._create_likelihood_reader(depth, starts, selection), (starts[0], starts[-1])
            batch_limits, batch_hints = limits.slice_areas(*span), hints.slice_areas(*span)
            return Batch(reader, starts, parents, batch_limits, chain, batch_hints, self._solver_limits)

        prior, is_prior_rejected, spans = None, False, self._list_batches(depth)
        if self.estimator == "bayes" and parent_counts is not None:
            ranges = sample_groups(all_starts, parent_counts, MAX_PRIOR_CELLS, len(spans))
            groups = (group for span in ranges for group in create_batch(*span).iterate_groups())
            sample = [group for group in groups if len(group.cells) <= MAX_PRIOR_CELLS]
            learned = learn_prior([group.create_posterior() for group in sample], hints)
            is_prior_rejected = has_biased_totals([group.create_posterior() for group in sample[::3]], learned)
            prior = None if is_prior_rejected else learned
        batches = starmap(create_batch, spans)
        return (partial(_estimate_batch, batch, totals_first, prior, is_prior_rejected) for batch in batches)

    def _select_active_cells(self, is_active: Bools) -> CellSelection | None:
        """Return the cells of the classes that `is_active`, [area, class], marks, or None if it marks all."""
        if is_active.all():
            return None
        _, examples, group_of_area = np.unique(is_active @ (1 << np.arange(is_active.shape[1])), True, True)
        cells = Histogram.from_dense(is_active[examples][:, self.problem.structure.class_of_cell])
        return CellSelection(cells.starts, cells.cells, group_of_area)

    def _find_active_classes(self, depth: int) -> Bools:
        """Return, by [area, class], whether the invariants allow a nonzero count."""
        structure, limits = self.problem.structure, self.problem.constraints[depth]
        atom_of_cell = limits.system.atom_of_cell
        is_active = np.zeros((len(limits.upper), structure.class_count), bool)
        for index in range(structure.class_count):
            atoms = np.unique(atom_of_cell[(structure.class_of_cell == index) & (atom_of_cell >= 0)])
            is_active[:, index] = limits.upper[:, atoms].any(axis=1)
        return is_active


def _pool_batch(reader: _LikelihoodReader, starts: Ints, is_active: Bools, is_parent_active: Bools) -> TaskResult:
    pooled = reader().pool_siblings(starts, is_active, is_parent_active)
    return len(pooled.is_active), (pooled.is_active, pooled.vectors, pooled.matrices)


def _read_pooled(entries: Sequence[CheckpointEntry], first: int, last: int) -> PooledLikelihood:
    return PooledLikelihood.from_chunks(entry.read_arrays() for entry in entries).slice_areas(first, last)


def _estimate_batch(batch: Batch, totals_first: bool, prior: Prior | None, is_prior_rejected: bool) -> TaskResult:
    counts, statuses = batch.estimate_counts(totals_first, prior, is_prior_rejected)
    return len(counts), (counts.starts, counts.cells, counts.counts, statuses)
