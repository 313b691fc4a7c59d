"""The two passes over the spine that all estimators share: pool measurements upward, then estimate counts downward."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from geography import Hierarchy, Histogram
from geography.arrays import Ints, compute_offsets
from invariants.solver_limits import SolverLimitError
from pipeline.estimation.solver_status import SolverLimits, describe_sibling_group, describe_statuses
from pipeline.model.measurements import CellRequest
from pipeline.runtime.checkpoints import CheckpointEntry, Task, run_with_checkpoints
from pipeline.runtime.progress import Progress, ProgressCallback
from pipeline.runtime.workers import Workers

MAX_BATCH_VALUES = 4_000_000  # values per task. Batches depend only on the design, never on the workers


class Traversal(ABC):
    """One estimation of the leaf counts of `hierarchy` in `cell_count` cells, in batches of sibling groups.

    Attributes:
        notes: For the operator, filled by `estimate_counts`: each `SolverStatus` by level.
    """

    def __init__(self, hierarchy: Hierarchy, cell_count: int, invariant_names: Sequence[str]) -> None:
        self.notes: list[str] = []
        self._spine, self._cell_count, self._invariant_names = hierarchy.spine, cell_count, invariant_names
        self._solver_limits = SolverLimits.from_environment()
        self._group_starts = [np.arange(2), *hierarchy.child_starts]  # by the children's depth
        self._pooled: dict[int, tuple[list[CheckpointEntry], Ints]] = {}  # on disk, with the first area of each entry
        self._count_entries: list[CheckpointEntry] = []

    def estimate_counts(self, workers: Workers, progress: Progress, checkpoint_directory: Path) -> Histogram:
        """Return the counts of every leaf. Tasks with a result in `checkpoint_directory` are not run again."""
        spine = self._spine
        progress.log_event("solver limits", **self._solver_limits._asdict())

        def run_tasks(name: str, depth: int, tasks: Iterator[Task], advance: ProgressCallback) -> list[CheckpointEntry]:
            entries = []
            for entry in run_with_checkpoints(checkpoint_directory / name, tasks, self._list_batches(depth), workers):
                entries.append(entry)
                advance(entry.area_count)
            return entries

        depths = [depth for depth in reversed(range(len(spine) - 1)) if self._is_pooled(depth)]
        if depths:
            with progress.track_stage("Pooling upward", sum(len(spine[depth]) for depth in depths)) as advance:
                for depth in depths:
                    entries = run_tasks(f"pooled-{depth}", depth + 1, self._create_pooling_tasks(depth), advance)
                    self._pooled[depth] = entries, compute_offsets(np.array([entry.area_count for entry in entries]))
        counts = None
        with progress.track_stage("Fitting downward", sum(map(len, spine))) as advance:
            for depth in range(len(spine)):
                try:
                    entries = run_tasks(f"counts-{depth}", depth, self._create_count_tasks(depth, counts), advance)
                except SolverLimitError as error:
                    raise self._locate_error(error, depth) from None
                del counts  # frees the parents' counts before their children's are read
                counts, statuses = _read_counts(entries, self._cell_count)
                self.notes += describe_statuses(spine, depth, statuses)
                self._count_entries += entries
        assert counts is not None
        return counts

    def iterate_requests(self) -> Iterator[CellRequest]:
        """Yield every request for cells on demand that `estimate_counts` made, also in an interrupted run."""
        return iter(())

    @abstractmethod
    def _is_pooled(self, depth: int) -> bool:
        """Return whether the areas at `depth` use the measurements of their descendants."""

    @abstractmethod
    def _list_batches(self, depth: int) -> list[tuple[int, int]]:
        """Return the batches of the sibling groups at `depth`, as half-open ranges of their parents."""

    @abstractmethod
    def _create_pooling_tasks(self, depth: int) -> Iterator[Task]:
        """Return a task for each batch at `depth + 1`, which pools it into its parents."""

    @abstractmethod
    def _create_count_tasks(self, depth: int, parent_counts: Histogram | None) -> Iterator[Task]:
        """Return a task for each batch at `depth`. Its arrays begin with a `Histogram`'s three, and the statuses."""

    def _find_pooled_entries(self, depth: int, first: int, last: int) -> tuple[list[CheckpointEntry], int, int]:
        """Return the pooled results that cover the areas in `range(first, last)`, and that range within them."""
        entries, offsets = self._pooled[depth]
        low, high = np.searchsorted(offsets, first, "right") - 1, np.searchsorted(offsets, last)
        return entries[low:high], first - offsets[low], last - offsets[low]

    def _locate_error(self, error: SolverLimitError, depth: int) -> SolverLimitError:
        assert error.area_index is not None
        group = describe_sibling_group(self._spine, depth, error.area_index)
        return SolverLimitError(f"{group} (invariants: {'; '.join(self._invariant_names) or 'none'}): {error}")


def _read_counts(entries: Sequence[CheckpointEntry], width: int) -> tuple[Histogram, Ints]:
    """Return the counts and statuses of all `entries`, with only one of them in memory beside the result."""
    capacity = sum(entry.size for entry in entries) // 12  # bytes of a cell and its count; the excess is never touched
    cells, counts, lengths, statuses, end = np.empty(capacity, np.int32), np.empty(capacity, np.int64), [], [], 0
    for entry in entries:
        starts, entry_cells, entry_counts, entry_statuses, *_ = entry.read_arrays()
        span = slice(end, end := end + len(entry_cells))
        cells[span], counts[span] = entry_cells, entry_counts
        lengths.append(np.diff(starts))
        statuses.append(entry_statuses)
    starts = compute_offsets(np.concatenate(lengths))
    return Histogram(starts, cells[:end], counts[:end], width), np.concatenate(statuses)
