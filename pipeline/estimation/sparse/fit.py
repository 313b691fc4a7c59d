"""The real-valued fit of one sibling group, in three stages.

1. Fit the whole queries and the exact atoms, starting from the parent's composition.
2. Update that by the cells of the on-demand queries, if any are large enough to show through their noise.
3. Fit the whole queries again. Only the part of each count that stage 2 left uncertain may move.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from geography.arrays import Bools, Floats, Ints, compile_kernel, compile_scalar_kernel
from invariants.solver_limits import SolverLimitError
from pipeline.estimation.fit import ITERATION_LIMIT_VARIABLE
from pipeline.estimation.solver_status import SolverStatus
from pipeline.estimation.sparse.clusters import NO_CLUSTERS, Clusters, sum_clustered_groups
from pipeline.estimation.sparse.dispersion import (
    Sample,
    compute_freedom,
    discount_variances,
    estimate_dispersions,
    estimate_effects,
)
from pipeline.estimation.sparse.newton import refine_siblings
from pipeline.estimation.sparse.partitions import Partitions, join_partitions, scale_groups, sum_groups
from pipeline.estimation.sparse.scaling import (
    MIN_COUNT,
    TINY,
    Coarsening,
    Margins,
    find_overlaps,
    fit_coarse_margins,
    fit_margins,
    reconcile_targets,
    sum_parent,
    sweep_margins,
)

UNMEASURED = 1e12  # the variance of a count that has no measurement
TOLERANCE = 0.05  # of the root mean square residual of any query, in standard deviations of its noise
_ROUGH_TOLERANCE = 0.5  # accepted with a note, and enough for a fit that is only a starting point
_ITERATIONS_PER_CALL, _USUAL_ITERATIONS = 10, 100  # after the usual number, the rough tolerance is enough
_COARSE_FITS = 4
_RELAXATION = 4
_MIN_SCALE = 0.5  # persons; residuals are not compared with less noise than this
_MIN_MOVABLE_SHARE = 0.01
_RECONCILIATION_ROUNDS = 4
_MAX_UPDATE_SWEEPS, _UPDATE_TOLERANCE, _MIN_PROGRESS = 50, 0.1, 0.85
_ROOT_EFFECT_ROUNDS = 5
_JOINT_ROUNDS = 15
_MIN_PRECISE_RATIO = 1  # of a precise query's mean count to the variance of its noise
_MAX_RESTORING_SWEEPS = 10


class Observed(NamedTuple):
    """Noisy sums: `values` and `variances` are [group of `partitions`, sibling]."""

    partitions: Partitions
    values: Floats
    variances: Floats


class GroupFit:
    """The fit of one sibling group.

    Args:
        counts: The starting counts, [cell, sibling], which satisfy `parent` and `totals`. They are updated in place.
        parent: The parent's count of each cell; None for the root.
        atoms: The atom of each cell.
        totals: The exact counts, [atom, sibling], or None.

    Attributes:
        statuses: How the fits so far have departed from the usual result.
    """

    def __init__(self, counts: Floats, parent: Ints | None, atoms: Ints, totals: Ints | None) -> None:
        self.counts, self.statuses = counts, set[SolverStatus]()
        self._parent = np.zeros(0) if parent is None else parent.astype(float)
        self._atoms = np.empty((0, len(atoms)), atoms.dtype) if totals is None else atoms[None]  # [partition, cell]
        self._totals = np.zeros((0, counts.shape[1])) if totals is None else totals.astype(float)

    def add_whole_queries(
        self, observed: Observed, coarse_labels: Ints, dispersions: Floats, clusters: Clusters = NO_CLUSTERS
    ) -> None:
        """Set the whole queries, whose groups are unions of the cells with equal `coarse_labels`, [1, cell].

        `dispersions` has the prior's dispersion of each group, and `clusters` are those of the coarse cells.
        """
        partitions, noisy_count = observed.partitions, len(observed.partitions.labels)
        self._coarse_labels, self._coarse_offsets = coarse_labels, np.array([0, coarse_labels.max() + 1])
        coarse_count = self._coarse_offsets[1]
        labels = np.empty((noisy_count + len(self._atoms), coarse_count), np.int32)
        labels[:noisy_count, coarse_labels[0]] = partitions.labels
        offsets, totals = partitions.offsets, self._totals
        if len(self._atoms):
            joined, count = join_partitions(coarse_labels[0], self._atoms[0], coarse_count, len(totals))
            labels[-1], offsets = joined[:coarse_count], np.append(offsets, offsets[-1] + count)
            totals = sum_groups(totals, joined[None, coarse_count:], np.array([0, count]))
        coarse_counts = sum_groups(self.counts, coarse_labels, self._coarse_offsets)
        expected = sum_clustered_groups(coarse_counts, labels[:noisy_count], partitions.offsets, clusters)
        parent = np.bincount(coarse_labels[0], self._parent) if len(self._parent) else self._parent
        margins = _create_margins(observed, expected, labels, offsets, totals, parent)
        self._coarsening = Coarsening(coarse_labels, find_overlaps(labels, offsets), clusters)
        parent_sums = sum_parent(margins)
        for _ in range(_RECONCILIATION_ROUNDS):
            reconcile_targets(margins.targets, margins.variances, self._coarsening.overlaps, parent_sums)
        _discount_margins(margins, expected, dispersions)
        self._coarse, self._whole_variances = margins, observed.variances

    def fit_whole_queries(self, iteration_limit: int, tolerance: float = TOLERANCE) -> None:
        """Run stage 1, or raise `SolverLimitError` if it is far from converged after `iteration_limit` sweeps."""
        self._fit_counts(self.counts, self._coarse, self._create_exact_margins(), iteration_limit, tolerance)

    def try_whole_queries(self, iteration_limit: int, tolerance: float) -> bool:
        """Run stage 1 on the coarse cells alone, and return whether it has converged before Newton steps would be due.

        There must be no exact totals, and the siblings' shares must be equal within each coarse cell.
        """
        if iteration_limit < _ITERATIONS_PER_CALL:
            return False
        before = sum_groups(self.counts, self._coarse_labels, self._coarse_offsets)
        after = before.copy()
        fits = (fit_coarse_margins(after, self._coarse, self._coarsening, tolerance, 0.0) for _ in range(_COARSE_FITS))
        is_converged = any(residual < tolerance for _, residual in fits)
        after /= before + TINY
        scale_groups(self.counts, self._coarse_labels[0], after)
        return is_converged

    def fit_all_queries(
        self,
        observed: Observed,
        effects: Sequence[Partitions],
        refines: Bools,
        iteration_limit: int,
        tolerance: float = TOLERANCE,
    ) -> None:
        """Run stages 2 and 3 for the `observed` cells of on-demand queries, finest first.

        `effects` has, for each of those queries, the coarser partitions in which to look for departures from the prior.
        `refines` is [on-demand query, whole query]: whether the first determines the second.
        """
        partitions = observed.partitions
        self.fit_whole_queries(iteration_limit, _ROUGH_TOLERANCE)
        for index, coarser in enumerate(effects):
            if len(coarser.labels) and partitions.offsets[index + 1] > partitions.offsets[index]:
                self._apply_effects(observed, index, coarser)
        self.fit_whole_queries(iteration_limit, _ROUGH_TOLERANCE)
        expected = sum_groups(self.counts, partitions.labels, partitions.offsets)
        margins = self._create_cell_margins(observed, expected)
        self._fit_precise_queries(observed, expected, margins, refines)
        self._sweep_to_convergence(margins)
        self.restore_atoms()
        self._fit_movable_counts(observed, iteration_limit, tolerance)

    def restore_atoms(self) -> None:
        """Scale the counts alternately to the exact atoms and to the parent. Rounding removes what error remains."""
        exact = self._create_exact_margins()
        for _ in range(_MAX_RESTORING_SWEEPS):
            if sweep_margins(self.counts, exact) < _ROUGH_TOLERANCE:
                break

    def _create_exact_margins(self) -> Margins:
        offsets, scales = np.array([0, len(self._totals)][: len(self._atoms) + 1]), np.array([1.0] * len(self._atoms))
        return Margins(self._atoms, offsets, self._totals, np.zeros(self._totals.shape), 0, scales, self._parent)

    def _create_cell_margins(self, observed: Observed, expected: Floats) -> Margins:
        """Return the margins of stage 2, with reconciled targets. `expected` has the current sums of `observed`."""
        partitions, query_count = observed.partitions, len(observed.partitions.labels)
        labels = np.concatenate([partitions.labels, self._atoms])
        offsets = np.append(partitions.offsets, partitions.offsets[-1] + self._create_exact_margins().offsets[1:])
        margins = _create_margins(observed, expected, labels, offsets, self._totals, self._parent)
        freedom = compute_freedom(expected) if len(self._parent) else np.ones_like(expected)
        sample = Sample(expected, margins.targets[: len(expected)], margins.variances[: len(expected)], freedom)
        query_of_group = np.arange(query_count, dtype=np.int32).repeat(np.diff(partitions.offsets))
        dispersions = estimate_dispersions(sample, query_of_group, query_count)[query_of_group]
        reconcile_targets(margins.targets, margins.variances, find_overlaps(labels, offsets), sum_parent(margins))
        _discount_margins(margins, expected, dispersions)
        return margins

    def _fit_precise_queries(self, observed: Observed, expected: Floats, margins: Margins, refines: Bools) -> None:
        """If an on-demand query is precise, fit `margins` jointly with the whole queries.

        Stage 3 treats cells as independent, so it undoes a precise query unless little is left for it to move.
        """
        spans = [slice(first, last) for first, last in pairwise(observed.partitions.offsets)]
        is_precise = np.array([expected[s].sum() > _MIN_PRECISE_RATIO * observed.variances[s].sum() for s in spans])
        for index in np.flatnonzero(is_precise & refines.any(axis=1)).tolist():
            self._pool_whole_targets(observed, index, expected[spans[index]], refines[index])
        exact = self._create_exact_margins()
        for _ in range(_JOINT_ROUNDS if is_precise.any() else 0):
            sweep_margins(self.counts, margins)
            fit_margins(self.counts, self._coarsening, self._coarse, exact, (TOLERANCE, 1))

    def _sweep_to_convergence(self, margins: Margins) -> None:
        previous = np.inf
        for _ in range(_MAX_UPDATE_SWEEPS):
            residual = sweep_margins(self.counts, margins)
            if residual < _UPDATE_TOLERANCE or residual > _MIN_PROGRESS * previous:
                break
            previous = residual

    def _apply_effects(self, observed: Observed, index: int, effects: Partitions) -> None:
        """Scale the counts by a factor for each group of `effects`, as the query at `index` of `observed` shows it."""
        labels, (first, last) = observed.partitions.labels[index], observed.partitions.offsets[index : index + 2]
        expected = sum_groups(self.counts, labels[None], np.array([0, last - first]))
        values, variances = observed.values[first:last], observed.variances[first:last]
        effect_labels = np.empty((len(effects.labels), len(expected) + 1), np.int32)
        effect_labels[:, labels] = effects.labels + 1  # 0 stands for the cells that an effect leaves out
        initial = expected + TINY
        for _ in range(1 if len(self._parent) else _ROOT_EFFECT_ROUNDS):
            for effect_of_group, count in zip(effect_labels, np.diff(effects.offsets) + 1, strict=True):
                effect = estimate_effects(expected, values, variances, effect_of_group[:-1], count)
                scale_groups(expected, effect_of_group[:-1], effect)
        scale_groups(self.counts, labels, expected / initial)

    def _pool_whole_targets(self, observed: Observed, index: int, expected: Floats, is_refined: Bools) -> None:
        """Move the targets of the whole queries that `is_refined` marks towards the sums of the query at `index`.

        They move only as far as those sums are more precise. `expected` has the current sums of that query's groups.
        """
        labels, (first, last) = observed.partitions.labels[index], observed.partitions.offsets[index : index + 2]
        # Each cell takes its share of its group's answer and variance. One that was not requested is Poisson.
        poisson = np.ones(expected.shape[1])
        sums, variances = (
            self._sum_whole_groups(self.counts * np.vstack([values / (expected + TINY), poisson])[labels])
            for values in (observed.values[first:last], observed.variances[first:last])
        )
        is_member = is_refined.repeat(np.diff(self._coarse.offsets[: len(is_refined) + 1]))[:, None]
        weights = np.maximum(1 - variances / self._whole_variances, 0) * is_member
        targets = self._coarse.targets[: len(sums)]
        targets += weights * (sums - targets)
        self._whole_variances = np.where(weights > 0, variances + TINY, self._whole_variances)

    def _sum_whole_groups(self, values: Floats) -> Floats:
        coarse, sums = self._coarse, sum_groups(values, self._coarse_labels, self._coarse_offsets)
        return sum_groups(sums, coarse.labels[: coarse.noisy_count], coarse.offsets[: coarse.noisy_count + 1])

    def _fit_movable_counts(self, observed: Observed, iteration_limit: int, tolerance: float) -> None:
        movable = _compute_movable_counts(self.counts, observed.partitions, observed.variances)
        self.counts -= movable
        coarse, exact = self._coarse, self._create_exact_margins()
        coarse_fixed, coarse_movable = (
            sum_groups(counts, self._coarse_labels, self._coarse_offsets) for counts in (self.counts, movable)
        )
        # The exact sums are those that the counts have now, so that they are consistent with each other.
        targets = coarse.targets - sum_groups(coarse_fixed, coarse.labels, coarse.offsets)
        exact_start = coarse.offsets[coarse.noisy_count]
        targets[exact_start:] = sum_groups(coarse_movable, coarse.labels, coarse.offsets)[exact_start:]
        coarse, exact = coarse._replace(targets=targets), exact._replace(targets=sum_groups(movable, *exact[:2]))
        if len(self._parent):
            coarse, exact = (
                coarse._replace(parent=coarse_movable.sum(axis=1)),
                exact._replace(parent=movable.sum(axis=1)),
            )
        self._fit_counts(movable, coarse, exact, iteration_limit, tolerance)
        self.counts += movable

    def _fit_counts(
        self, counts: Floats, coarse: Margins, fine: Margins, iteration_limit: int, tolerance: float
    ) -> None:
        stop = tolerance, _ITERATIONS_PER_CALL
        for completed in range(_ITERATIONS_PER_CALL, iteration_limit + 1, _ITERATIONS_PER_CALL):
            residual = fit_margins(counts, self._coarsening, coarse, fine, stop)
            if residual < (tolerance if completed < _USUAL_ITERATIONS else _ROUGH_TOLERANCE):
                self.statuses |= set() if residual < tolerance else {SolverStatus.FIT_NOT_CONVERGED}
                return
            before = sum_groups(counts, self._coarse_labels, self._coarse_offsets)
            refine_siblings(after := before.copy(), coarse, tolerance)
            scale_groups(counts, self._coarse_labels[0], after / (before + TINY))
            if completed >= _USUAL_ITERATIONS:
                # Multipliers are a conflict over a variance, and move by a bounded step, so larger variances converge.
                coarse.variances[:] *= _RELAXATION
                self.statuses.add(SolverStatus.MEASUREMENTS_RELAXED)
        raise SolverLimitError(
            f"iterative scaling has not converged in {iteration_limit:,} iterations. Raise {ITERATION_LIMIT_VARIABLE}"
        )


def _create_margins(
    observed: Observed, expected: Floats, labels: Ints, offsets: Ints, totals: Floats, parent: Floats
) -> Margins:
    """Return the margins of `observed` followed by the exact `totals`. A group that is expected empty is exactly so."""
    targets, noisy_count = np.concatenate([observed.values, totals]), len(observed.partitions.labels)
    margins = Margins(labels, offsets, targets, np.zeros(targets.shape), noisy_count, np.empty(len(labels)), parent)
    _initialise_margins(margins, observed.variances, expected)
    return margins


@compile_scalar_kernel
def _initialise_margins(margins: Margins, variances: Floats, expected: Floats) -> None:
    """Set the scales of `margins`, and the `variances` of its noisy groups. Clear those that are `expected` empty."""
    for partition in range(len(margins.labels)):
        noise, is_noisy = UNMEASURED, partition < margins.noisy_count
        for group in range(margins.offsets[partition], margins.offsets[partition + 1] if is_noisy else 0):
            for sibling in range(expected.shape[1]):
                is_possible = expected[group, sibling] > 1e10 * MIN_COUNT
                noise = min(noise, variances[group, sibling])
                margins.targets[group, sibling] *= is_possible
                margins.variances[group, sibling] = variances[group, sibling] * is_possible
        margins.scales[partition] = max(np.sqrt(noise), _MIN_SCALE) if is_noisy else 1.0


def _discount_margins(margins: Margins, expected: Floats, dispersions: Floats) -> None:
    count = len(expected)
    margins.variances[:count] = discount_variances(margins.variances[:count], expected, margins.targets, dispersions)


@compile_kernel
def _compute_movable_counts(counts: Floats, partitions: Partitions, variances: Floats) -> Floats:
    """Return the posterior variance of each count: its Poisson variance, less what noisy sums have told."""
    movable, precisions = counts.copy(), np.empty(counts.shape[1])
    for cell in range(len(counts)):
        precisions[:] = 0
        for partition in range(len(partitions.labels)):
            if partitions.labels[partition, cell] >= 0:
                group = np.uint64(partitions.offsets[partition] + partitions.labels[partition, cell])
                for sibling in range(len(precisions)):
                    precisions[sibling] += 1 / variances[group, sibling]
        if precisions[0]:
            for sibling in range(len(precisions)):
                movable[cell, sibling] *= max(1 / (1 + precisions[sibling] * counts[cell, sibling]), _MIN_MOVABLE_SHARE)
    return movable
