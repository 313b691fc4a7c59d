"""A range of sibling groups, which is one task for a worker."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from geography import Histogram
from geography.arrays import Ints, compile_kernel, group_equal_keys
from invariants import Limits
from invariants.rounding import PartitionChain
from invariants.solver_limits import SolverLimitError
from pipeline.estimation.likelihood import Likelihood
from pipeline.estimation.prior.hints import Hints
from pipeline.estimation.prior.state import Prior
from pipeline.estimation.sibling_group import SiblingGroup
from pipeline.estimation.solver_status import SolverLimits, SolverStatus


@dataclass(frozen=True, eq=False)
class Batch:
    """The inputs of consecutive sibling groups of one level. Measurements are read in the worker."""

    read_likelihood: Callable[[], Likelihood]
    starts: Ints  # the offsets of the sibling groups in the level
    parents: Histogram | None  # None for the root
    limits: Limits
    chain: PartitionChain
    hints: Hints
    solver_limits: SolverLimits

    def iterate_groups(self) -> Iterator[SiblingGroup]:
        """Yield each sibling group that needs estimation: all but those with an empty parent or only one sibling."""
        likelihood, parents, starts = self.read_likelihood(), self.parents, self.starts.tolist()
        block_of_cell = likelihood.structure.block_of_cell
        if parents is None:
            cells = np.flatnonzero(self.limits.system.atom_of_cell >= 0)
            cells, counts, cell_starts = cells[np.argsort(block_of_cell[cells], kind="stable")], None, [0, len(cells)]
        else:
            order, _ = group_equal_keys(parents.areas * len(block_of_cell) + block_of_cell[parents.cells])
            cells, counts = parents.cells[order].astype(np.int64), parents.counts[order]
            cell_starts = parents.starts.tolist()
        for (first, last), (start, stop) in zip(pairwise(starts), pairwise(cell_starts), strict=True):
            if parents is None or (last - first > 1 and stop > start):
                areas = slice(first - starts[0], last - starts[0])
                yield SiblingGroup(
                    likelihood=likelihood,
                    areas=areas,
                    first_area=first,
                    cells=cells[start:stop],
                    parent=None if counts is None else counts[start:stop],
                    limits=self.limits.slice_areas(areas.start, areas.stop),
                    chain=self.chain,
                    hints=self.hints.slice_areas(areas.start, areas.stop),
                    solver_limits=self.solver_limits,
                )

    def estimate_counts(
        self, totals_first: bool, prior: Prior | None, is_prior_rejected: bool
    ) -> tuple[Histogram, Ints]:
        """Return the counts of all siblings, and rows of a `SolverStatus` and a first sibling's index."""
        statuses: list[tuple[int, int]] = []
        entries, width = [self._copy_to_only_children()], len(self.hints.stratum_of_cell)
        for group in self.iterate_groups():
            try:
                solved = group.estimate_counts(totals_first, prior)
            except SolverLimitError as error:
                error.area_index = group.first_area
                raise
            if is_prior_rejected:
                group.statuses.add(SolverStatus.PRIOR_BIASES_TOTALS)
            statuses.extend((status, group.first_area) for status in sorted(group.statuses))
            entries.append(_list_nonzero_counts(solved, group.areas.start, group.cells, width))
        keys, counts = np.concatenate(entries, axis=1)
        histogram = Histogram.from_keys(keys, counts, int(self.starts[-1] - self.starts[0]), width)
        return histogram, np.array(statuses, np.int64).reshape(-1, 2)

    def _copy_to_only_children(self) -> Ints:
        """Return the counts of the areas without siblings, in the form of `_list_nonzero_counts`."""
        if (parents := self.parents) is None:
            return np.zeros((2, 0), np.int64)
        keys = (self.starts[parents.areas] - self.starts[0]) * parents.width + parents.cells
        return np.array([keys, parents.counts], np.int64)[:, (np.diff(self.starts) == 1)[parents.areas]]


@compile_kernel
def _list_nonzero_counts(counts: Ints, first_area: int, cells: Ints, width: int) -> Ints:
    """Return two rows: the key `area * width + cell` of each nonzero count [sibling, position], and that count."""
    size = 0
    for count in counts.flat:
        size += count != 0
    entries, size = np.empty((2, size), np.int64), 0
    for sibling in range(len(counts)):
        for i, cell in enumerate(cells):
            if counts[sibling, i]:
                entries[0, size], entries[1, size] = (first_area + sibling) * width + cell, counts[sibling, i]
                size += 1
    return entries
