"""The joint fit: additive, non-negative integer tables near the perturbed ones, with the exact invariants.

It is post-processing. It sees perturbed counts, the invariants and the public design, and never a record. Like TopDown
it descends from the root one sibling group at a time, with TopDown's iterative scaling and rounding. The cells at a
level are those that the tables published there or below tell apart, so fine levels have few.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from geography import Histogram, Level
from geography.arrays import Floats, Ints, apportion_totals, compute_offsets
from pipeline.errors import InputError
from pipeline.estimation.sparse.diffusion import RoundedSums, round_counts
from pipeline.estimation.sparse.scaling import (
    Margins,
    find_overlaps,
    reconcile_targets,
    sum_parent,
    sweep_margins,
)
from pipeline.model import PERSONS, Design, Query, Table
from pipeline.steps.household_definitions import PossibleCells, find_possible_cells
from pipeline.steps.protocols import ProtectedTables, StepContext

MAX_MEMBERSHIPS = 100_000_000  # cells of a level times its slices, or times the siblings of a group
_VARIANCE = 0.1  # of every perturbed count. It only weighs them against the starting counts, so it is small
_ZERO_VARIANCE = 0.01  # a published 0 is usually a true one
_MAX_SWEEPS, _TOLERANCE = 60, 0.05
_RECONCILIATION_ROUNDS = 3
_EMPTY_SIZE = 1e-9

type _PerturbedLevels = Callable[[Table], Iterable[Histogram]]


class _Stage(NamedTuple):
    """One level of a tree of areas.

    Attributes:
        level: The areas.
        parent: The stage above, or None for the root.
        child_starts: The first area of each sibling group, followed by their total.
        tables: Those that are published at this level or below, each with this level alone.
        cells: The query whose cells are fitted.
        invariant: The index of the exact invariant that determines all others at this level, if there is one.
        possible_cells: What the household definitions allow. `cells` refines its query at the root.
    """

    level: Level
    parent: _Stage | None
    child_starts: Ints
    tables: list[Table]
    cells: Query
    invariant: int | None
    possible_cells: PossibleCells


class _Slices(NamedTuple):
    """The perturbed sums at one level: `cells[slice, fitted cell]` is a cell of `counts[slice]`, or -1."""

    cells: Ints
    counts: list[Histogram]


class JointFit:
    """The fit of all tables of `design`. The constructor raises `InputError` if they or the invariants are too many."""

    def __init__(self, design: Design) -> None:
        self._design = design
        for exact in design.exact_invariants:
            if exact.level in design.hierarchy.off_spine or any(groups.min() < 0 for groups in exact.query.groups):
                remedy = "Use one without a filter, at a level that is not in off_spine"
                raise InputError(f"cannot keep the invariant: {exact.name}. {remedy}")
        self._stages = {universe: self._plan_stages(universe) for universe in design.counted_universes}

    @property
    def perturbed_tables(self) -> list[Table]:
        """Each table with the levels at which the fit reads its perturbed cells."""
        levels: dict[str, list[Level]] = {table.name: [] for table in self._design.tables}
        for stage in (stage for stages in self._stages.values() for stage in stages):
            for table in stage.tables:
                levels[table.name].append(stage.level)
        return [replace(table, levels=tuple(levels[table.name])) for table in self._design.tables]

    def fit_tables(
        self, get_perturbed: _PerturbedLevels, invariant_values: Sequence[Histogram], context: StepContext
    ) -> ProtectedTables:
        """Return the fitted tables. `get_perturbed` yields the perturbed cells of any table at each of its levels."""
        fitted: dict[tuple[str, Level], tuple[Query, Histogram]] = {}
        max_change = 0
        with context.progress.track_stage("Fitting", sum(map(len, self._stages.values()))) as advance:
            for universe, stages in self._stages.items():
                for stage in stages:
                    parents = None
                    if stage.parent:
                        query, counts = fitted[universe, stage.parent.level]
                        parents = counts.project_cells(stage.cells.map_cells_from(query), stage.cells.size)
                    perturbed = {table: next(iter(get_perturbed(table))) for table in stage.tables}
                    counts = self._fit_stage(stage, _collect_slices(stage, perturbed), parents, invariant_values)
                    for table, values in perturbed.items():
                        changes = _tabulate_counts(table, stage.cells, counts).subtract_counts(values).counts
                        max_change = max(max_change, int(np.abs(changes).max(initial=0)))
                    fitted[universe, stage.level] = stage.cells, counts
                    advance(1)
        context.notes.append(f"the joint fit changed a perturbed count by at most {max_change:,}")

        def iterate_counts(table: Table) -> Iterator[Histogram]:
            for level in table.levels:
                query, counts = fitted[table.universe, source := self._get_fitted_level(level)]
                yield _tabulate_counts(table, query, counts if source is level else counts.aggregate_leaves(level))

        return ProtectedTables(iterate_counts)

    def _get_fitted_level(self, level: Level) -> Level:
        return self._design.hierarchy.finest if level in self._design.hierarchy.off_spine else level

    def _plan_stages(self, universe: str) -> list[_Stage]:
        """Return the stages of the spine, and one below the root for each second geography, parents first."""
        design, hierarchy = self._design, self._design.hierarchy
        stages: dict[Level, _Stage] = {}
        counted = [table for table in design.tables if table.universe == universe]
        possible_cells = find_possible_cells(design, [table.query for table in counted])
        for depth, level in enumerate([*hierarchy.spine, *hierarchy.second_geographies]):
            below = [level] if level.base else hierarchy.spine[depth:] if depth else hierarchy.levels
            tables = [
                replace(table, levels=(level,))
                for table in counted
                if any(self._get_fitted_level(other) in below for other in table.levels)
            ]
            exact = {
                index: item.query
                for index, item in enumerate(design.exact_invariants)
                if universe == PERSONS and item.level in below
            }
            if not tables and not exact:
                continue
            finest = [index for index, query in exact.items() if all(map(query.is_refinement_of, exact.values()))]
            if exact and not finest:
                cause = f"the exact invariants that hold by {level.name} are not nested"
                raise InputError(f"{cause}. Declare their cross at the coarser level too, or drop one")
            zeros = [] if depth else [*(zero.query for zero in design.zeros), possible_cells.query]
            cells = design.schema.find_common_refinement([*(table.query for table in tables), *exact.values(), *zeros])
            parent = stages[hierarchy.spine[0 if level.base else depth - 1]] if depth else None
            starts = hierarchy.child_starts[depth - 1] if depth and not level.base else np.array([0, len(level)])
            stages[level] = _Stage(level, parent, starts, tables, cells, finest[0] if finest else None, possible_cells)
            slice_count = sum(len(_list_layers(table)) for table in tables)
            if (size := cells.size * max(slice_count, int(np.diff(starts).max()))) > MAX_MEMBERSHIPS:
                raise InputError(
                    f"by {level.name} the tables cross in {cells.size:,} cells, and their fit has {size:,} terms; the "
                    f"limit is {MAX_MEMBERSHIPS:,}. Publish fewer attributes or coarser groupings there"
                )
        return list(stages.values())

    def _fit_stage(
        self, stage: _Stage, slices: _Slices, parents: Histogram | None, invariant_values: Sequence[Histogram]
    ) -> Histogram:
        """Return the counts of `stage.cells` by area. `parents` has them by parent area, unless this is the root."""
        atoms, exact_counts = np.zeros(stage.cells.size, np.int64), None
        if stage.invariant is not None:
            exact = self._design.exact_invariants[stage.invariant]
            nested = self._design.hierarchy.nest_level(exact.level, stage.level)
            assert nested is not None
            atoms = exact.query.map_cells_from(stage.cells)
            exact_counts = invariant_values[stage.invariant].aggregate_leaves(nested)
        chunks = []
        for group, (first, last) in enumerate(zip(stage.child_starts, stage.child_starts[1:], strict=False)):
            if parents is None:
                is_possible = stage.possible_cells.mask[stage.possible_cells.query.map_cells_from(stage.cells)]
                for zero in self._design.zeros:
                    is_possible &= ~stage.cells.mask_cells_within(zero.query)
                support, parent_counts = np.flatnonzero(is_possible), None
            else:
                parent = parents.slice_areas(group, group + 1)
                support, parent_counts = parent.cells, parent.counts
            counts = np.zeros((len(support), last - first), np.int64)
            if len(support):
                used_atoms, group_atoms = np.unique(atoms[support], return_inverse=True)
                group_atoms = group_atoms.astype(np.int32)
                totals = None if exact_counts is None else _get_counts(exact_counts, used_atoms, first, last)
                counts = _fit_sibling_group(slices, support, (first, last), parent_counts, group_atoms, totals)
            chunks.append(Histogram.from_dense(counts.T).project_cells(np.append(support, -1), stage.cells.size))
        return Histogram.from_chunks(chunks)


def _tabulate_counts(table: Table, query: Query, counts: Histogram) -> Histogram:
    return table.add_margins(counts.project_cells(table.query.map_cells_from(query), table.query.size))


def _list_layers(table: Table) -> list[tuple[int, ...]]:
    return list(product(*(range(len(table.get_layers(axis))) for axis in range(len(table.shape)))))


def _collect_slices(stage: _Stage, perturbed_tables: Mapping[Table, Histogram]) -> _Slices:
    """Return each distinct slice once. The same cell has the same noise in every table, so it is one observation."""
    slices: dict[tuple[object, ...], tuple[Ints, Histogram]] = {}
    for table, perturbed in perturbed_tables.items():
        inner = table.query.map_cells_from(stage.cells)
        for layers in _list_layers(table):
            cells = np.append(table.locate_cells(np.arange(table.query.size), layers), -1).astype(np.int32)
            identity = []
            for attribute, groups in enumerate(table.query.groups):
                for axis in (index for index, item in enumerate(table.query.axes) if item.attribute == attribute):
                    groups = np.append(table.get_layers(axis)[layers[axis]], -1)[groups]
                identity.append(np.where(groups < 0, -1, (groups[:, None] == groups).argmax(axis=0)).tobytes())
            if cells.max() >= 0 and tuple(identity) not in slices:
                slices[tuple(identity)] = cells[inner], perturbed
    cells_by_slice = np.array([cells for cells, _ in slices.values()], np.int32).reshape(-1, stage.cells.size)
    return _Slices(cells_by_slice, [counts for _, counts in slices.values()])


def _get_counts(counts: Histogram, cells: Ints, first: int, last: int) -> Ints:
    """Return the counts of shape [cell of `cells`, area from `first` to before `last`]."""
    areas = np.tile(np.arange(first, last), len(cells))
    return counts.look_up_counts(areas, np.repeat(cells, last - first)).reshape(len(cells), last - first)


def _fit_sibling_group(
    slices: _Slices, support: Ints, areas: tuple[int, int], parent: Ints | None, atoms: Ints, totals: Ints | None
) -> Ints:
    """Return integer counts of shape [cell of `support`, sibling] that sum to `parent`, and by `atoms` to `totals`."""
    sibling_count = areas[1] - areas[0]
    if parent is not None and sibling_count == 1:
        return parent[:, None]
    labels, targets = [], []
    for cells, counts in zip(slices.cells[:, support], slices.counts, strict=True):
        used_cells = np.flatnonzero(np.bincount(cells + 1)[1:])
        positions = np.full(counts.width + 1, -1, np.int32)
        positions[used_cells] = np.arange(len(used_cells))
        labels.append(positions[cells])
        targets.append(_get_counts(counts, used_cells, *areas))
    noisy_count, noisy_size = len(labels), sum(map(len, targets))
    if totals is not None:
        labels.append(atoms)
        targets.append(totals)
    values, offsets = np.concatenate(targets).astype(float), compute_offsets(np.array(list(map(len, targets))))
    variances = np.where(values > 0, _VARIANCE, _ZERO_VARIANCE)
    variances[noisy_size:] = 0
    parent_values = np.zeros(0) if parent is None else parent.astype(float)
    margins = Margins(np.array(labels), offsets, values, variances, noisy_count, np.ones(len(labels)), parent_values)
    fit = _scale_counts(margins, sibling_count)
    if totals is None:
        sums = fit.sum(axis=0)
        total = round(sums.sum()) if parent is None else parent.sum()
        totals = apportion_totals(sums, np.zeros(sibling_count, np.int64), np.array([total]))[None]
    # Cells outside a slice share one more group, whose sum is as well kept.
    groups = np.where(
        margins.labels < 0, offsets[-1] + np.arange(len(labels))[:, None], margins.labels + offsets[:-1, None]
    )
    rounded_sums = RoundedSums(np.ascontiguousarray(groups.T, np.int32), np.ones(len(labels)))
    return round_counts(fit, rounded_sums, atoms, totals, parent, support)


def _scale_counts(margins: Margins, sibling_count: int) -> Floats:
    """Return real counts of shape [cell, sibling] near the targets of `margins`.

    The number of sweeps is fixed by design: later ones move a count by far less than its noise or its rounding, and
    rounding meets the constraints from any fit. The run notes how far the result is from the perturbed counts.
    """
    counts = np.ones((margins.labels.shape[1], sibling_count))
    if len(margins.parent):
        # Start from the parent's composition. A sibling whose counts are all 0 stays empty, unless all siblings do.
        sizes = margins.targets.sum(axis=0) + _EMPTY_SIZE
        counts *= margins.parent[:, None] * (sizes / sizes.sum())
    overlaps, parent_sums = find_overlaps(margins.labels, margins.offsets), sum_parent(margins)
    for _ in range(_MAX_SWEEPS):
        for _ in range(_RECONCILIATION_ROUNDS):
            reconcile_targets(margins.targets, margins.variances, overlaps, parent_sums)
        if sweep_margins(counts, margins) < _TOLERANCE:
            break
    return counts
