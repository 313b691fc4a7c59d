"""Estimates a range of sibling groups, which is one task for a worker."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np

from geography import Histogram
from geography.arrays import Floats, Ints, compile_kernel, compute_offsets, refine_partition
from invariants.solver_limits import SolverLimitError
from pipeline.estimation.solver_status import SolverLimits, SolverStatus
from pipeline.estimation.sparse.atoms import Atoms, BoundedAtoms
from pipeline.estimation.sparse.clusters import NO_CLUSTERS, cluster_queries, create_clusters
from pipeline.estimation.sparse.diffusion import RoundedSums, round_counts
from pipeline.estimation.sparse.dispersion import Sample, compute_freedom, estimate_dispersions, estimate_sizes
from pipeline.estimation.sparse.effort import Effort
from pipeline.estimation.sparse.fit import UNMEASURED, GroupFit, Observed
from pipeline.estimation.sparse.observations import OnDemandCells, Pooled
from pipeline.estimation.sparse.partitions import CellPartitioner, Partitions, QuerySet, find_example_cells, sum_groups
from pipeline.estimation.sparse.stacks import Stack, iterate_stacks
from pipeline.estimation.sparse.support import MAX_ROOT_CELLS, RootMeasurement, sample_root_cells
from pipeline.model import Query
from pipeline.model.cell_maps import refine_queries

MAX_VARIABLES = 8_000_000  # cells times siblings in one fit. A larger group is first divided among unions of siblings
_SAMPLE_GROUPS = 64  # from which the dispersions are learned
# A cell is requested if the parent's count reaches this many standard deviations of the noise, or some sibling's
# expected count this share of its variance. Otherwise its measurement could hardly change the fit.
_MIN_DEVIATIONS, _MIN_VARIANCE_SHARE = 1.5, 0.01
_MEASURED_WEIGHT = 0.5  # in rounding, of a measured query that is not a published table
_INDIRECT_WEIGHT = 0.05  # such queries are many and overlap, so at the same weight they would displace the tables


@dataclass(frozen=True, eq=False)
class SparseQueries:
    """The queries of a release.

    Attributes:
        detailed: The cross of all attributes.
        invariant: The coarsest query that refines those of all exact invariants and bounds.
        measured: Every measured query.
        column_offsets: The first column of each in a row of `Pooled`; one that is drawn on demand has no columns.
        tables: The queries of the published tables.
    """

    detailed: Query
    invariant: Query
    measured: Sequence[Query]
    column_offsets: Ints
    tables: Sequence[Query]


class Siblings(NamedTuple):
    """Areas of a batch, or unions of consecutive ones that begin at `starts`, with their predicted `sizes`."""

    starts: Ints
    pooled: Pooled
    atoms: Atoms
    sizes: Floats

    def slice_areas(self, first: int, last: int) -> Siblings:
        """Return the siblings in `range(first, last)`."""
        pooled, atoms = self.pooled.slice_areas(first, last), self.atoms.slice_areas(first, last)
        return Siblings(self.starts[first : last + 1], pooled, atoms, self.sizes[first:last])

    def merge_areas(self, starts: Ints) -> Siblings:
        """Return the unions of consecutive siblings that begin at `starts`, which ends with their number."""
        pooled, atoms = self.pooled.merge_areas(starts), self.atoms.merge_areas(starts)
        return Siblings(self.starts[starts], pooled, atoms, np.add.reduceat(self.sizes, starts[:-1]))


class _Start(NamedTuple):
    """A sibling group before the fit. `atom_counts` is [atom, sibling], and is exact if `totals` is not None."""

    categories: Ints
    atoms: Ints
    atom_of_cell: Ints
    parent_atoms: Ints | None
    totals: Ints | None
    counts: Floats
    observed: Observed
    columns: Ints  # of each group of `observed`, in `Pooled`


class BatchEstimator:
    """Estimates the sibling groups of the areas from `first_area` of one level.

    Attributes:
        statuses: Pairs of a `SolverStatus` and the first area of a group that had it.
    """

    def __init__(
        self,
        queries: SparseQueries,
        pooled: Pooled,
        on_demand: OnDemandCells,
        first_area: int,
        limits: SolverLimits,
        *,
        effort: Effort,
        is_root: bool,
    ) -> None:
        self.statuses = list[tuple[int, int]]()
        self._queries, self._pooled, self.on_demand = queries, pooled, on_demand
        self._first_area, self._limits, self._effort = first_area, limits, effort
        whole_indices = np.flatnonzero(np.isfinite(pooled.variances).any(axis=0))
        order, self._cluster_starts = cluster_queries([queries.measured[index] for index in whole_indices.tolist()])
        self._whole_indices = whole_indices[order]
        # By column. The root keeps these, since it has no composition to be shrunk to.
        self._dispersions = np.ones(queries.column_offsets[-1])
        detailed, whole = queries.detailed, [queries.measured[index] for index in self._whole_indices.tolist()]
        large = [queries.measured[index] for index in on_demand.query_indices]
        self._effect_sets = [
            QuerySet.from_queries(detailed, _list_effects(query, large[:index], queries.tables, is_root=is_root))
            for index, query in enumerate(large)
        ]
        self._refines = np.array([[query.is_refinement_of(other) for other in whole] for query in large], bool)
        rounded = _list_rounded_queries(queries, whole, effort)
        self._rounding_weights = np.array([weight for _, weight in rounded])
        self._partitioner = CellPartitioner(detailed.shape)
        refinements = [refine_queries(detailed, whole[first:last]) for first, last in pairwise(self._cluster_starts)]
        self._cluster_set = QuerySet.from_queries(detailed, refinements)
        self._invariant_set, self._coarse_set, self._whole_set, self._large_set, self._rounded_set = (
            QuerySet.from_queries(detailed, members)
            for members in (
                [queries.invariant],
                [_find_coarse_query(detailed, whole, queries.invariant)],
                whole,
                large,
                [query for query, _ in rounded],
            )
        )

    def estimate_root(self, cells: Ints, atoms: Atoms) -> Histogram:
        """Return the counts of the root, among the `cells` that the invariants allow."""
        if not len(cells):
            return Histogram(np.zeros(2, np.int64), cells, np.zeros(0, np.int64), self._queries.detailed.size)
        queries, weights = self._queries, np.ones(len(cells), np.float32)
        if len(cells) > MAX_ROOT_CELLS:
            cells, weights = sample_root_cells(
                cells, queries.detailed, queries.invariant, self._list_root_measurements(atoms)
            )
        root = Siblings(np.arange(2), self._pooled, atoms, np.maximum(self._estimate_totals()[0], 1))
        return self._estimate_group(root, cells, None, weights.astype(float))

    def estimate_children(self, parents: Histogram, starts: Ints, atoms: Atoms, hints: Floats) -> Histogram:
        """Return the counts of all areas, whose groups begin at `starts`. `hints` are public predictors of size."""
        sizes, group_sizes, parent_totals = hints, np.diff(starts), parents.compute_totals()
        if isinstance(atoms, BoundedAtoms):
            totals, variances = self._estimate_totals()
            sizes = estimate_sizes(totals, variances, hints, np.arange(len(parents)).repeat(group_sizes), parent_totals)
        areas = Siblings(np.arange(len(hints) + 1), self._pooled, atoms, sizes)

        def slice_group(index: int) -> tuple[Siblings, Histogram]:
            return areas.slice_areas(starts[index], starts[index + 1]), parents.slice_areas(index, index + 1)

        informative = np.flatnonzero((group_sizes > 1) & (parent_totals > 0))
        self._learn_dispersions(list(map(slice_group, informative[:: 1 + len(informative) // _SAMPLE_GROUPS])))
        chunks, stacked_areas, is_pending = [], [], np.ones(len(parents), bool)
        if isinstance(atoms, BoundedAtoms) and not self.on_demand.query_indices:
            for stack in iterate_stacks(parents, starts, atoms.limits):
                if (counts := self._estimate_stack(stack, sizes[stack.areas])) is not None:
                    chunks.append(counts)
                    stacked_areas.append(stack.areas.ravel())
                    is_pending[stack.groups] = False
        chunks += [self._divide_parent(*slice_group(index)) for index in np.flatnonzero(is_pending).tolist()]
        if not stacked_areas:
            return Histogram.from_chunks(chunks)
        order = np.concatenate([*stacked_areas, np.flatnonzero(is_pending.repeat(group_sizes))])
        return Histogram.from_chunks(chunks).take_areas(order.argsort())

    def _estimate_totals(self) -> tuple[Floats, Floats]:
        is_complete = [all(groups.min() >= 0 for groups in query.groups) for query in self._queries.measured]
        return self._pooled.estimate_totals(self._queries.column_offsets, np.array(is_complete))

    def _list_root_measurements(self, atoms: Atoms) -> list[RootMeasurement]:
        """Return the root's measured queries, and the invariant query, which is NaN where it is not known exactly."""
        queries, offsets, (values, variances) = self._queries, self._queries.column_offsets, self._pooled

        def read_cells(position: int, cells: Ints) -> Floats:
            return self.on_demand.read_sums(position, np.arange(2), cells)[:, 0]

        whole = [
            RootMeasurement(queries.measured[index], variances[0, index], values[0, offsets[index] :].take)
            for index in self._whole_indices.tolist()
        ]
        large = [
            RootMeasurement(queries.measured[index], self.on_demand.variances[0, rank], partial(read_cells, rank))
            for rank, index in enumerate(self.on_demand.query_indices)
        ]
        return [*whole, *large, RootMeasurement(queries.invariant, 1e-9, atoms.get_exact_counts(0).take)]

    def _learn_dispersions(self, groups: Sequence[tuple[Siblings, Histogram]]) -> None:
        columns, samples = [np.zeros(0, np.int64)], [np.zeros((4, 0))]
        for siblings, parent in groups:
            start = self._prepare_group(
                _merge_large_group(siblings, parent), parent.cells, parent.counts, parent.counts
            )
            partitions, values, variances = start.observed
            expected = sum_groups(start.counts, partitions.labels, partitions.offsets)
            samples.append(np.array([expected, values, variances, compute_freedom(expected)]).reshape(4, -1))
            columns.append(start.columns.repeat(expected.shape[1]))
        all_columns, sample = np.concatenate(columns), np.concatenate(samples, axis=1)
        for first, last in pairwise(self._queries.column_offsets.tolist()):
            if (is_member := (first <= all_columns) & (all_columns < last)).any():
                members = Sample(*sample.compress(is_member, axis=1)[:, :, None])
                labels = (all_columns[is_member] - first).astype(np.int32)
                self._dispersions[first:last] = estimate_dispersions(members, labels, last - first)

    def _divide_parent(self, siblings: Siblings, parent: Histogram) -> Histogram:
        if len(siblings.sizes) == 1 or not len(parent.cells):
            return Histogram.from_chunks([parent] * len(siblings.sizes))
        unions = _merge_large_group(siblings, parent)
        counts = self._estimate_group(unions, parent.cells, parent.counts, parent.counts)
        if unions is siblings:
            return counts
        starts = np.searchsorted(siblings.starts, unions.starts)
        return Histogram.from_chunks(
            [
                self._divide_parent(siblings.slice_areas(first, last), counts.slice_areas(index, index + 1))
                for index, (first, last) in enumerate(pairwise(starts))
            ]
        )

    def _prepare_group(self, siblings: Siblings, cells: Ints, parent: Ints | None, weights: Floats) -> _Start:
        categories = self._partitioner.decode_cells(cells)
        invariant = self._partitioner.partition_cells(categories, self._invariant_set)
        atoms, atom_of_group = siblings.atoms.find_atoms(invariant.query_cells)
        atom_of_cell = atom_of_group.astype(np.int32)[invariant.labels[0]]
        atom_weights = np.bincount(atom_of_cell, weights)
        parent_atoms = None if parent is None else atom_weights.astype(np.int64)
        atom_counts = totals = siblings.atoms.get_totals(atoms)
        if atom_counts is None:
            assert isinstance(siblings.atoms, BoundedAtoms)
            predicted = (atom_weights / np.add.reduce(atom_weights))[:, None] * siblings.sizes
            atom_counts = siblings.atoms.project_counts(predicted, atoms, parent_atoms)
        counts = (atom_counts / atom_weights[:, None]).take(atom_of_cell, 0)
        counts *= weights[:, None]

        whole, areas = self._partitioner.partition_cells(categories, self._whole_set), np.arange(counts.shape[1])
        observed, columns = self._read_whole_queries(whole, siblings.pooled, areas[None], np.array([0, len(cells)]))
        return _Start(categories, atoms, atom_of_cell, parent_atoms, totals, counts, observed, columns)

    def _read_whole_queries(
        self, whole: Partitions, pooled: Pooled, areas: Ints, starts: Ints
    ) -> tuple[Observed, Ints]:
        """Return the measurements of the groups of `whole`, and the column of each in `pooled`.

        `areas` is [segment, sibling], for the segments of the cells that begin at `starts`.
        """
        offsets = self._queries.column_offsets
        columns, *arrays = _gather_measurements(whole, (starts, areas), self._whole_indices, offsets, *pooled)
        return Observed(whole, *arrays), columns

    def _add_whole_queries(
        self, fit: GroupFit, observed: Observed, columns: Ints, categories: Ints, starts: Ints | None
    ) -> None:
        """Give `fit` the results of `_read_whole_queries`, for the cells with `categories` in segments at `starts`."""
        coarse, clusters = self._partitioner.partition_cells(categories, self._coarse_set, starts), NO_CLUSTERS
        if len(self._cluster_set.sizes):
            examples = find_example_cells(coarse.labels[0], coarse.offsets[1])
            coarse_starts = None if starts is None else examples.searchsorted(starts)
            refinements = self._partitioner.partition_cells(
                categories.take(examples, 1), self._cluster_set, coarse_starts
            )
            clusters = create_clusters(self._cluster_starts, refinements, observed.partitions.labels.take(examples, 1))
        fit.add_whole_queries(observed, coarse.labels, self._dispersions[columns], clusters)

    def _estimate_stack(self, stack: Stack, sizes: Floats) -> Histogram | None:
        """Return the counts of `stack.areas`, or None if some group needs Newton steps or rounding by a flow."""
        parents, group_of_cell = stack.parents, stack.parents.areas.astype(np.int32)
        categories = self._partitioner.decode_cells(parents.cells)
        coarse = self._partitioner.partition_cells(categories, self._coarse_set, parents.starts)
        examples = find_example_cells(labels := coarse.labels[0], coarse.offsets[1])
        coarse_parent = np.bincount(labels, parents.counts)
        fit = self._fit_stack(stack, sizes, categories.take(examples, 1), group_of_cell[examples], coarse_parent)
        if fit is None:
            return None
        coarse_counts, totals = fit
        counts = (coarse_counts / coarse_parent[:, None]).take(labels, 0)
        counts *= parents.counts[:, None]
        sums = self._list_rounded_sums(categories, parents.starts)
        salt = parents.cells + ((self._first_area + stack.areas[:, 0]) << 32).take(group_of_cell)
        integers = round_counts(counts, sums, group_of_cell, totals, parents.counts, salt)
        return Histogram(*_list_nonzero_counts(integers, parents.cells, parents.starts), parents.width)

    def _fit_stack(
        self, stack: Stack, sizes: Floats, categories: Ints, group_of_cell: Ints, parent: Floats
    ) -> tuple[Floats, Ints] | None:
        """Return the fit of the coarse cells with `categories` and its rounded totals, or None if either fails."""
        starts = group_of_cell.searchsorted(np.arange(len(sizes) + 1))
        counts = (stack.project_totals(sizes) / stack.parent_totals[:, None]).take(group_of_cell, 0)
        counts *= parent[:, None]
        whole = self._partitioner.partition_cells(categories, self._whole_set, starts)
        observed, columns = self._read_whole_queries(whole, self._pooled, stack.areas, starts)
        fit = GroupFit(counts, parent, group_of_cell, None)
        self._add_whole_queries(fit, observed, columns, categories, starts)
        if not fit.try_whole_queries(self._limits.iteration_limit, self._effort.tolerance):
            return None
        sums = sum_groups(counts, group_of_cell[None], np.array([0, len(sizes)]))
        if (totals := stack.round_totals(stack.project_totals(sums))) is None:
            return None
        GroupFit(counts, parent, group_of_cell, totals).restore_atoms()
        return counts, totals

    def _list_rounded_sums(self, categories: Ints, starts: Ints) -> RoundedSums:
        rounded = self._partitioner.partition_cells(categories, self._rounded_set, starts)
        return RoundedSums(_number_groups(rounded), self._rounding_weights, self._effort.min_exchange_gain)

    def _estimate_group(self, siblings: Siblings, cells: Ints, parent: Ints | None, weights: Floats) -> Histogram:
        """Return the counts of `siblings` in `cells`, starting from counts in proportion to `weights`."""
        first_area = self._first_area + int(siblings.starts[0])
        start, statuses = self._prepare_group(siblings, cells, parent, weights), set[SolverStatus]()
        counts, totals, stop = start.counts, start.totals, (self._limits.iteration_limit, self._effort.tolerance)
        try:
            fit = GroupFit(counts, parent, start.atom_of_cell, totals)
            self._add_whole_queries(fit, start.observed, start.columns, start.categories, None)
            if observed := self._request_cells(siblings, start, parent, statuses):
                effects = [
                    self._partitioner.partition_cells(start.categories, members) for members in self._effect_sets
                ]
                fit.fit_all_queries(observed, effects, self._refines, *stop)
            elif totals is not None or len(start.atoms) > 1 or not fit.try_whole_queries(*stop):
                fit.fit_whole_queries(*stop)
            if totals is None:
                assert isinstance(siblings.atoms, BoundedAtoms)
                sums = sum_groups(counts, start.atom_of_cell[None], np.array([0, len(start.atoms)]))
                sums = siblings.atoms.project_counts(sums, start.atoms, start.parent_atoms)
                time_limit = self._limits.deterministic_time_limit
                totals, is_optimal = siblings.atoms.round_counts(
                    sums, start.atoms, start.parent_atoms, first_area, time_limit
                )
                statuses |= set() if is_optimal else {SolverStatus.REPAIR_NOT_OPTIMAL}
                GroupFit(counts, parent, start.atom_of_cell, totals).restore_atoms()
        except SolverLimitError as error:
            error.area_index = first_area
            raise
        self.statuses += [(status, first_area) for status in sorted(statuses | fit.statuses)]

        salt, starts = cells + np.int64(first_area << 32), np.array([0, len(cells)])
        rounded = self._list_rounded_sums(start.categories, starts)
        integers = round_counts(counts, rounded, start.atom_of_cell, totals, parent, salt)
        return Histogram(*_list_nonzero_counts(integers, cells, starts), self._queries.detailed.size)

    def _request_cells(
        self, siblings: Siblings, start: _Start, parent: Ints | None, statuses: set[SolverStatus]
    ) -> Observed | None:
        """Read the informative cells of the on-demand queries, or return None if there is none.

        The choice depends on the parent's estimate, the invariants and the whole queries' noisy answers alone.
        """
        if not len(self._large_set.sizes):
            return None
        partitions = self._partitioner.partition_cells(start.categories, self._large_set)
        starts = siblings.starts
        variances = np.add.reduceat(self.on_demand.variances[starts[0] : starts[-1]], starts[:-1] - starts[0])
        noise = variances.min(axis=0).repeat(np.diff(partitions.offsets))
        is_requested = np.isfinite(noise)
        if parent is not None:
            sums = sum_groups(np.column_stack([parent, _compute_row_maxima(start.counts)]), *partitions[:2])
            is_requested = (sums[:, 0] >= _MIN_DEVIATIONS * np.sqrt(noise)) | (
                sums[:, 1] >= _MIN_VARIANCE_SHARE * noise
            )
        if not is_requested.any():
            return None
        labels, query_cells, values = np.empty_like(partitions.labels), [], []
        for index, (first, last) in enumerate(pairwise(partitions.offsets)):
            groups = np.flatnonzero(is_requested[first:last])
            groups = groups[np.argsort(partitions.query_cells[first:last][groups])]
            new_labels = np.full(last - first + 1, -1, np.int32)
            new_labels[groups] = np.arange(len(groups))
            labels[index] = new_labels[partitions.labels[index]]
            query_cells.append(partitions.query_cells[first:last][groups])
            if len(groups):
                values.append(self.on_demand.read_sums(index, starts, query_cells[-1]))
        group_counts = np.array([len(cells) for cells in query_cells])
        noisy_counts, group_variances = np.concatenate(values), variances.T.repeat(group_counts, axis=0)
        is_missing = np.isnan(noisy_counts)
        if (is_missing & np.isfinite(group_variances)).any():
            statuses.add(SolverStatus.CELLS_NOT_DRAWN)
        is_missing |= np.isinf(group_variances)
        noisy_counts[is_missing], group_variances[is_missing] = 0, UNMEASURED
        requested = Partitions(labels, compute_offsets(group_counts), np.concatenate(query_cells))
        return Observed(requested, noisy_counts, np.ascontiguousarray(group_variances))


def _find_coarse_query(detailed: Query, whole: Sequence[Query], invariant: Query) -> Query:
    """Return the cells that the `whole` queries tell apart, split by each grouping of `invariant` that crosses them.

    The coarse cells then show all that the invariants say about those queries.
    """
    coarse = refine_queries(detailed, whole)
    crossing = {
        attribute
        for attribute, groups in enumerate(invariant.groups)
        if refine_partition(groups, coarse.groups[attribute]).max() > groups.max()
    }
    return refine_queries(detailed, [coarse, invariant.keep_attributes(crossing)])


def _list_rounded_queries(queries: SparseQueries, whole: Sequence[Query], effort: Effort) -> list[tuple[Query, float]]:
    """Return the tables and `whole` queries whose sums rounding keeps near the fit, with their weights."""
    tables, rounded = [query for query in queries.tables if query.size < queries.detailed.size], {}
    for query in whole:
        is_optional = query.is_indirect or not effort.rounds_margins
        if not is_optional or not any(table.is_refinement_of(query) for table in tables):
            rounded[query.identity] = query, _INDIRECT_WEIGHT if query.is_indirect else _MEASURED_WEIGHT
    return list((rounded | {query.identity: (query, 1.0) for query in tables}).values())


def _list_effects(query: Query, larger: Sequence[Query], tables: Sequence[Query], *, is_root: bool) -> list[Query]:
    """Return the coarsenings of `query` that get random effects: none if one of the `larger` queries refines it.

    They are its axes and the tables that it determines. The root, which starts from a uniform guess, also has its
    total and each pair of its axes.
    """
    if any(other.is_refinement_of(query) for other in larger):
        return []
    attributes, sizes = [axis.attribute for axis in query.axes], (0, 1, 2) if is_root else (1,)
    effects = [query.keep_attributes(set(kept)) for size in sizes for kept in combinations(attributes, size)]
    effects += [table.drop_filters() for table in tables if query.is_refinement_of(table)]
    unique = {effect.identity: effect for effect in effects if effect.size < query.size}
    return sorted(unique.values(), key=lambda effect: effect.size)


def _merge_large_group(siblings: Siblings, parent: Histogram) -> Siblings:
    """Return `siblings`, or as many unions of consecutive ones as one fit may have."""
    sibling_count, union_count = len(siblings.sizes), max(MAX_VARIABLES // len(parent.cells), 2)
    if sibling_count <= union_count:
        return siblings
    union_count = max(min(union_count, sibling_count // 4), 2)
    return siblings.merge_areas(np.arange(union_count + 1) * sibling_count // union_count)


@compile_kernel
def _gather_measurements(
    partitions: Partitions, segments: tuple[Ints, Ints], queries: Ints, offsets: Ints, values: Floats, variances: Floats
) -> tuple[Ints, Floats, Floats]:
    """Return the column of each group in the arrays of a `Pooled`, and its values and variances, [group, sibling].

    `segments` has the offsets of the segments of the cells, and their areas, [segment, sibling]. `queries` has the
    query of each partition, and `offsets` the first column of each query.
    """
    (starts, areas), group_count = segments, len(partitions.query_cells)
    columns, shape = np.empty(group_count, np.int64), (group_count, areas.shape[1])
    group_values, group_variances = np.empty(shape), np.empty(shape)
    for partition in range(len(queries)):
        query, group = queries[partition], partitions.offsets[partition]
        for segment in range(len(areas)):
            for cell in range(starts[segment], starts[segment + 1]):
                if partitions.offsets[partition] + partitions.labels[partition, cell] == group:  # its first cell
                    columns[group] = column = offsets[query] + partitions.query_cells[group]
                    for sibling in range(areas.shape[1]):
                        group_values[group, sibling] = values[areas[segment, sibling], column]
                        group_variances[group, sibling] = min(variances[areas[segment, sibling], query], UNMEASURED)
                    group += 1
    return columns, group_values, group_variances


@compile_kernel
def _number_groups(partitions: Partitions) -> Ints:
    """Return each cell's group, [cell, partition], numbered across partitions. Cells in none share a further one."""
    labels, offsets = partitions.labels, partitions.offsets
    groups = np.empty((labels.shape[1], len(labels)), np.int32)
    for partition in range(len(labels)):
        for cell in range(len(groups)):
            label = labels[partition, cell]
            groups[cell, partition] = offsets[partition] + label if label >= 0 else offsets[-1] + partition
    return groups


@compile_kernel
def _compute_row_maxima(counts: Floats) -> Floats:
    maxima = np.zeros(len(counts))
    for cell in range(len(counts)):
        for sibling in range(counts.shape[1]):
            maxima[cell] = max(maxima[cell], counts[cell, sibling])
    return maxima


@compile_kernel
def _list_nonzero_counts(counts: Ints, cells: Ints, segment_starts: Ints) -> tuple[Ints, Ints, Ints]:
    """Return the arrays of the `Histogram` of `counts`, [position, sibling], whose positions are the `cells`.

    Each segment of the positions has its own siblings, which follow those of the previous one.
    """
    sibling_count, segment_count = counts.shape[1], len(segment_starts) - 1
    starts = np.zeros(segment_count * sibling_count + 1, np.int64)
    for segment in range(segment_count):
        lengths = starts[segment * sibling_count + 1 :]
        for position in range(segment_starts[segment], segment_starts[segment + 1]):
            for sibling in range(sibling_count):
                lengths[sibling] += counts[position, sibling] != 0
    starts = np.cumsum(starts)
    ends, nonzero_cells, values = starts.copy(), np.empty(starts[-1], np.int32), np.empty(starts[-1], np.int64)
    for segment in range(segment_count):
        for position in range(segment_starts[segment], segment_starts[segment + 1]):
            for sibling in range(sibling_count):
                if counts[position, sibling]:
                    area = segment * sibling_count + sibling
                    nonzero_cells[ends[area]], values[ends[area]] = cells[position], counts[position, sibling]
                    ends[area] += 1
    return starts, nonzero_cells, values
