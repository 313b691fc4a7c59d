"""The tasks that turn separate estimates of persons and households into counts that agree in every leaf."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from geography import Hierarchy, Histogram
from geography.arrays import Ints, compute_offsets
from invariants import UNBOUNDED
from pipeline.estimation.households.objective import MeasuredDesign, create_assigner
from pipeline.estimation.households.state import Rules
from pipeline.estimation.households.windows import Assigner, Batch, Estimates
from pipeline.model import Query
from pipeline.runtime.checkpoints import TaskResult, run_with_checkpoints
from pipeline.runtime.progress import Progress
from pipeline.runtime.workers import Workers

MAX_BATCH_PERSONS = 2_000_000
MAX_TAIL_PERSONS = 20_000  # the last of each batch. Tails are solved in sequence, and absorb what the batches leave
_MAX_WINDOW_LEAVES = 64


@dataclass(frozen=True, eq=False)
class Reconciliation:
    """The public inputs of the assignment.

    Attributes:
        key_query: The result of `create_key_query`.
        max_household_counts: The housing units of each leaf, if they limit its households.
    """

    rules: Rules
    persons: MeasuredDesign
    households: MeasuredDesign
    key_query: Query
    max_household_counts: Ints | None

    def reconcile_counts(
        self, estimates: Estimates, workers: Workers, progress: Progress, checkpoint_directory: Path
    ) -> Estimates:
        """Return counts near `estimates` that agree. No leaf of `estimates` may have more households than members."""
        persons, max_counts = estimates.persons, self.max_household_counts
        max_counts = np.full(len(persons), UNBOUNDED) if max_counts is None else max_counts
        depths, window_starts, new_ancestors = _list_windows(self.persons.design.hierarchy)
        assigner = create_assigner(self.rules, self.persons, self.households, estimates, depths, self.key_query)
        key_of_cell = self.key_query.map_cells_from(self.households.design.schema.detailed)

        def create_batch(first: int, last: int) -> Batch:
            starts = window_starts[first : last + 1]
            own = Estimates(*(counts.slice_areas(starts[0], starts[-1]) for counts in estimates))
            keys, limits = key_of_cell[own.households.cells], max_counts[starts[0] : starts[-1]]
            return Batch(own, keys, limits, starts - starts[0], new_ancestors[first : last + 1], int(starts[0]))

        person_starts = compute_offsets(persons.compute_totals())[window_starts]
        batches = _split_windows(person_starts)
        spans = [
            (
                first,
                min(max(int(np.searchsorted(person_starts, person_starts[last] - MAX_TAIL_PERSONS)), first + 1), last),
            )
            for first, last in batches
        ]
        tasks = (partial(_assign_batch, assigner, create_batch(*span)) for span in spans)
        results, carried = [], np.zeros_like(assigner.ancestor_weights)
        with progress.track_stage("Assigning persons to households", len(persons)) as advance:
            entries = run_with_checkpoints(checkpoint_directory / "windows", tasks, spans, workers)
            for entry, (first, tail), (_, last) in zip(entries, spans, batches, strict=True):
                *arrays, remainder, offsets = entry.read_arrays()
                removed = Histogram(arrays[0], arrays[1], arrays[2], persons.width)
                results.append(Estimates(removed, Histogram(arrays[3], arrays[4], arrays[5], len(key_of_cell))))
                carried[new_ancestors[first:tail].min() :] = 0
                carried += remainder
                if tail < last:
                    results.append(assigner.assign_batch(create_batch(tail, last), carried, offsets.copy()))
                advance(int(window_starts[last] - window_starts[first]))
        removed, households = map(Histogram.from_chunks, zip(*results, strict=True))
        return Estimates(persons.subtract_counts(removed) if len(removed.cells) else persons, households)


def _list_windows(hierarchy: Hierarchy) -> tuple[list[int], Ints, Ints]:
    """Return the depths of a leaf's ancestors, `Batch.window_starts` and `Batch.new_ancestors`, for all leaves.

    Levels with the same areas count once.
    """
    spine, leaf_count = hierarchy.spine, len(hierarchy.finest)
    depths = list({len(level): depth for depth, level in enumerate(spine) if len(level) < leaf_count}.values())
    new_ancestors = np.full(leaf_count + 1, len(depths), np.int64)
    for index, depth in reversed(list(enumerate(depths))):
        new_ancestors[spine[depth].starts] = index
    parent_starts = spine[depths[-1]].starts if depths else np.array([0, leaf_count])
    sizes = np.diff(parent_starts)
    counts = -(-sizes // _MAX_WINDOW_LEAVES)
    ranks = np.arange(counts.sum()) - compute_offsets(counts)[:-1].repeat(counts)
    starts = parent_starts[:-1].repeat(counts) + ranks * sizes.repeat(counts) // counts.repeat(counts)
    starts = np.append(starts, leaf_count)
    return depths, starts, new_ancestors[starts]


def _split_windows(person_starts: Ints) -> list[tuple[int, int]]:
    """Return the batches, as ranges of windows. Several are about equal and even in number, so workers end together."""
    total = int(person_starts[-1])
    count = 1 if total <= MAX_BATCH_PERSONS else 2 * -(-total // (2 * MAX_BATCH_PERSONS))
    cuts = np.searchsorted(person_starts, np.arange(1, count) * total // count)
    return list(pairwise(np.unique([0, *cuts, len(person_starts) - 1]).tolist()))


def _assign_batch(assigner: Assigner, batch: Batch) -> TaskResult:
    """Return the arrays of the result of `Assigner.assign_batch`, and the differences and offsets that it leaves."""
    carried, offsets = np.zeros_like(assigner.ancestor_weights), np.zeros(len(assigner.slots))
    result = assigner.assign_batch(batch, carried, offsets)
    arrays = [array for counts in result for array in (counts.starts, counts.cells, counts.counts)]
    return len(result.persons), (*arrays, carried, offsets)
