"""Repairs sibling areas by an integer program on several details at once.

A detail can have no solution within the coarser counts of the areas. Those counts are then variables too, and only the
parent's stay fixed. That almost always has a solution, since the relations are a cone: any fraction of the parent's
counts satisfies them.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
lazy from scipy import sparse

from geography.arrays import Bools, Ints, compute_offsets
from pipeline.estimation.adaptive.least_moves import MoveProgram
from pipeline.estimation.adaptive.margins import convert_to_variances
from pipeline.estimation.adaptive.problem import DetailChain, LevelCounts, SparseMatrix, sum_rows
from pipeline.estimation.adaptive.relations import AreaLayout, GroupRelations
from pipeline.estimation.adaptive.sibling_fit import build_sum_matrix, merge_inequalities
from pipeline.estimation.unit_moves import Inequalities

_MIN_WINDOW, _WINDOW_GROWTH = 6, 4  # the siblings in the first program, and the factor for each further one
_DEFICIT_COST = 1e3  # of one unit that the siblings lack, in standard deviations of a move
_TOLERANCE = 1e-3
_MAX_SLACK = 2.5  # of the inequalities that are added to the program

type LayoutFactory = Callable[[int, Ints, Ints], AreaLayout]  # from the detail, the positions and the areas


class SiblingRepair(NamedTuple):
    """The `details` of one level that may change, with `area_count` areas, and the ascending `siblings` among them.

    Attributes:
        parent_counts: For each of `details`, the parent's counts, [group, cell]; empty at the root.
        is_covered: Whether the siblings cover their parent.
    """

    details: LevelCounts
    area_count: int
    siblings: Ints
    parent_counts: Sequence[Ints]
    is_covered: bool
    chain: DetailChain
    relations: GroupRelations
    create_layout: LayoutFactory

    def repair_areas(self, invalid_areas: Ints) -> list[Ints]:
        """Change `details` in place until `invalid_areas` add up across detail and satisfy `relations`.

        Return by detail how much the parent must be lowered, [group, cell]. That is 0 unless nothing else is feasible.
        """
        deficits = [np.zeros_like(counts) for counts in self.parent_counts]
        while len(invalid_areas):
            order, size = np.roll(self.siblings, -np.searchsorted(self.siblings, invalid_areas[0])), _MIN_WINDOW
            while not _Window(self, np.sort(order[:size]), deficits).repair_counts(may_lower=size >= len(order)):
                size *= _WINDOW_GROWTH
            invalid_areas = np.setdiff1d(invalid_areas, order[:size])
        return deficits


class _Block(NamedTuple):
    """The variables of one detail: the `positions` of their rows in the level, and the `groups` of those.

    Attributes:
        limits: What the other siblings leave of the parent's counts, [group, cell].
        is_complete: For each group, whether the siblings must reach `limits`.
    """

    positions: Ints
    groups: Ints
    layout: AreaLayout
    limits: Ints
    is_complete: Bools


class _Window:
    """All counts in some `areas` of `repair`, whose parent has the `deficits`."""

    def __init__(self, repair: SiblingRepair, areas: Ints, deficits: Sequence[Ints]) -> None:
        self._repair, self._deficits = repair, deficits
        self._blocks = [self._create_block(detail, areas) for detail in range(len(repair.details))]
        parts = [cells.select_rows(block.positions) for cells, block in zip(repair.details, self._blocks, strict=True)]
        self._starts = compute_offsets(np.array([part.counts.size for part in parts]))
        self._counts = np.concatenate([part.counts.reshape(-1) for part in parts]).astype(np.int64)
        self._costs = np.concatenate([convert_to_variances(part.margins).reshape(-1) for part in parts]) ** -0.5

    def repair_counts(self, *, may_lower: bool) -> bool:
        """Make the counts valid by the least move, and return True. Return False if that needs `may_lower`.

        Inequalities are added until none is violated. The real solution is usually an integer one, and much faster.
        """
        counts, is_integer = self._counts.astype(float), False
        row_sums, active = self._build_row_sums(), self._build_parent_sums()
        while may_lower or (self._compute_deficits(counts, 0) < _TOLERANCE).all():
            for detail, block in enumerate(self._blocks):
                matrix, bounds = self._repair.relations.find_inequalities(
                    self._get_cells(counts, detail), block.layout, _MAX_SLACK
                )
                active = merge_inequalities(active, Inequalities(self._embed_columns(matrix, detail), bounds))
            if np.append(np.abs(row_sums @ counts), active.matrix @ counts - active.bounds).max(initial=0) < _TOLERANCE:
                if not (counts % 1).any():
                    self._store_counts(counts.astype(np.int64))
                    return True
                is_integer = True
            program = self._create_program(row_sums, active)
            counts = program.solve_integers(counts) if is_integer else program.solve_relaxation()
        return False

    def _store_counts(self, counts: Ints) -> None:
        """Write `counts` to the level, and add what they lack to the deficits."""
        for detail, (cells, block) in enumerate(zip(self._repair.details, self._blocks, strict=True)):
            cells.counts[block.positions] = self._get_cells(counts, detail)
        for detail, deficits in enumerate(self._deficits):
            deficits += self._compute_deficits(counts, detail)

    def _create_block(self, detail: int, areas: Ints) -> _Block:
        repair, group_count = self._repair, self._repair.relations.group_count
        cells = repair.details[detail]
        all_positions = cells.find_positions(group_count, repair.area_count, repair.siblings)
        is_variable = np.isin(repair.siblings, areas)
        positions, others = all_positions[:, is_variable], all_positions[:, ~is_variable]
        layout = repair.create_layout(detail, np.full(positions.shape, -1), areas)
        layout.positions[positions >= 0] = np.arange(np.count_nonzero(positions >= 0))
        limits = -sum_rows(cells.counts[others[others >= 0]], np.nonzero(others >= 0)[0], group_count).astype(np.int64)
        if repair.parent_counts:
            limits += repair.parent_counts[detail] - self._deficits[detail]
        is_complete = (all_positions >= 0).all(axis=1) & (repair.is_covered and bool(repair.parent_counts))
        return _Block(positions[positions >= 0], np.nonzero(positions >= 0)[0], layout, limits, is_complete)

    def _get_cells(self, counts: Ints, detail: int) -> Ints:
        return counts[self._starts[detail] : self._starts[detail + 1]].reshape(-1, self._repair.chain.get_size(detail))

    def _compute_deficits(self, counts: Ints, detail: int) -> Ints:
        block = self._blocks[detail]
        sums = sum_rows(self._get_cells(counts, detail), block.groups, len(block.limits))
        deficits: Ints = (block.limits - sums) * block.is_complete[:, None]
        return deficits

    def _embed_columns(self, matrix: SparseMatrix, detail: int) -> SparseMatrix:
        """Return `matrix`, whose columns are the counts of `detail`, with a column for each variable."""
        entries = matrix.data, matrix.indices + self._starts[detail], matrix.indptr
        return sparse.csr_array(entries, shape=(matrix.shape[0], len(self._counts)))

    def _build_row_sums(self) -> SparseMatrix:
        """Return the matrix whose product with counts is 0 if they add up across detail."""
        repair, matrices = self._repair, [sparse.csr_array((0, len(self._counts)), dtype=np.int64)]
        rows = [cells.rows[block.positions] for cells, block in zip(repair.details, self._blocks, strict=True)]
        for detail in range(1, len(rows)):
            for coarse in repair.chain.list_parents(detail):
                row_count, width = len(rows[detail]), repair.chain.get_size(coarse)
                sums = build_sum_matrix(
                    np.arange(row_count), repair.chain.map_cells(detail, coarse), (row_count, width)
                )
                indices, shape = np.searchsorted(rows[coarse], rows[detail]), (len(rows[coarse]), width)
                selection = build_sum_matrix(indices, np.arange(width), shape).T.tocsr()
                matrices.append(self._embed_columns(sums, detail) - self._embed_columns(selection, coarse))
        return sparse.vstack(matrices, "csr")

    def _build_parent_sums(self) -> Inequalities:
        matrices, bounds = [sparse.csr_array((0, len(self._counts)), dtype=np.int64)], [np.zeros(0)]
        for detail, block in enumerate(self._blocks if self._repair.parent_counts else ()):
            matrix = build_sum_matrix(block.groups, np.arange(block.limits.shape[1]), block.limits.shape)
            is_used = np.diff(matrix.indptr) > 0
            matrices.append(self._embed_columns(matrix[is_used], detail))
            bounds.append(block.limits.reshape(-1)[is_used])
        return Inequalities(sparse.vstack(matrices, "csr"), np.concatenate(bounds))

    def _create_program(self, row_sums: SparseMatrix, active: Inequalities) -> MoveProgram:
        totals, rewards, zeros = self._blocks[0], np.zeros(len(self._counts)), np.zeros(row_sums.shape[0])
        rewards[: self._starts[1]] = _DEFICIT_COST * totals.is_complete[totals.groups]
        return MoveProgram(
            counts=self._counts,
            costs=self._costs,
            rewards=rewards,
            matrix=sparse.vstack([row_sums, active.matrix], "csr"),
            lower=np.append(zeros, np.full(len(active.bounds), -np.inf)),
            upper=np.append(zeros, active.bounds),
        )
