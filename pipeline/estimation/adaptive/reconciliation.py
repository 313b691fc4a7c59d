"""Makes the pooled counts of all groups agree with each other and with the population, and keeps them additive.

The population is noisy, so a count that it moves is not always a better one. The counts are therefore fitted twice.
`project_groups` weighs the population by its precision, and gives the best real-valued estimates. `reconcile_groups`
then makes them integers within the population as it is published, and adds each move to the margin of error.

Each detail is fitted from the root down, within the coarser details and the parent areas. Where those sums admit no
solution, a repair changes the coarser details of a few siblings too, and their descendants are fitted again. If even
that has no solution, the ancestors are lowered. The root can then never rise, so this terminates.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product

import numpy as np

from geography.arrays import Bools, Floats, Ints, compute_offsets, split_batches
from pipeline.estimation.adaptive.margins import convert_to_variances, move_counts, narrow_margins
from pipeline.estimation.adaptive.problem import MIN_VARIANCE, AreaLinks, DetailChain, LevelCounts, sum_rows
from pipeline.estimation.adaptive.relations import AreaLayout, GroupRelations
from pipeline.estimation.adaptive.sibling_fit import (
    RowSums,
    SiblingProblem,
    find_invalid_areas,
    fit_siblings,
    project_siblings,
)
from pipeline.estimation.adaptive.sibling_repair import SiblingRepair
from pipeline.estimation.adaptive.soft_sums import DepthTargets, OffSpineTargets

_CHUNK_COUNTS = 200_000
_ZERO_WEIGHT = 0.2  # of the variance of a count of 0, whose posterior has most of its mass there


def project_groups(
    levels: Sequence[LevelCounts],
    links: Sequence[AreaLinks],
    chain: DetailChain,
    relations: GroupRelations,
    populations: Sequence[Sequence[Floats]],
    population_variances: Floats,
    slack_shares: Floats,
) -> None:
    """Change the real-valued counts and margins of `levels` in place, by weighted least squares under `relations`.

    `populations` has [area, cell] for each level and detail, and `population_variances` is by [level, detail].
    `slack_shares` has the typical slack of each group's relations, as a fraction of its count.
    """
    fitter = CountFitter(levels, links, chain, relations, populations, None)
    for detail, index in product(range(len(chain)), range(len(levels))):
        cells, area_count = levels[index][detail], len(links[index].parents)
        previous = cells.counts.copy()
        fitter.project_cells(detail, index, max(population_variances[index, detail], MIN_VARIANCE))
        slacks = slack_shares[cells.rows // area_count, None] * cells.counts
        narrow_margins(cells, cells.counts - previous, area_count, slacks)


def reconcile_groups(
    levels: Sequence[LevelCounts],
    links: Sequence[AreaLinks],
    chain: DetailChain,
    relations: GroupRelations,
    populations: Sequence[Sequence[Floats]],
    max_totals: Sequence[Floats] | None = None,
) -> int:
    """Change `levels` in place to integer counts that satisfy `relations`, and return `CountFitter.deficit`.

    `populations` is as in `project_groups`, and `max_totals` has [group, area] for each level.
    """
    fitted = [[cells._replace(counts=cells.counts.copy()) for cells in level] for level in levels]
    fitter = CountFitter(fitted, links, chain, relations, populations, max_totals)
    fitter.fit_details()
    for index, detail in product(range(len(levels)), range(len(chain))):
        move_counts(levels[index][detail], fitted[index][detail].counts)
    return fitter.deficit


@dataclass(eq=False)
class CountFitter:
    """The arguments of `reconcile_groups`. Counts may be real numbers until they are fitted.

    Attributes:
        off_spine_targets: By detail, if the levels are the depths of an `AreaTree`.
        deficit: The sum of all amounts by which totals of the root had to be lowered.
    """

    levels: Sequence[LevelCounts]
    links: Sequence[AreaLinks]
    chain: DetailChain
    relations: GroupRelations
    populations: Sequence[Sequence[Floats]]
    max_totals: Sequence[Floats] | None
    off_spine_targets: list[OffSpineTargets] = field(default_factory=list)
    deficit: int = field(default=0, init=False)
    _max_root_totals: Floats | float = field(default=np.inf, init=False)
    _is_stale: dict[tuple[int, int], Bools] = field(default_factory=dict, init=False)  # [parent], by detail and level

    def project_cells(self, detail: int, level_index: int, population_variance: float) -> None:
        """Set `detail` at one level to the result of `project_siblings`."""
        cells, link = self.levels[level_index][detail], self.links[level_index]
        for areas in self._split_areas(level_index, detail, np.ones(len(link.is_covered), bool)):
            problem, selected, indices = self._create_problem(level_index, detail, areas)
            cells.counts[selected] = project_siblings(problem, self.relations, population_variance)[indices]

    def fit_details(self) -> None:
        """Fit each detail at each level, and again wherever a repair has changed the sums that it must have."""
        for detail in range(len(self.chain)):
            for index, link in enumerate(self.links):
                self._is_stale[detail, index] = np.ones(len(link.is_covered), bool)
            while step := next((step for step, is_stale in self._is_stale.items() if is_stale.any()), None):
                self._fit_cells(*step)

    def _fit_cells(self, detail: int, level_index: int) -> None:
        """Fit `detail` in the stale siblings of one level."""
        cells, parents, targets = self.levels[level_index][detail], self.links[level_index].parents, None
        if self.off_spine_targets:
            nodes = [level[detail] for level in self.levels]
            targets = DepthTargets(self.off_spine_targets[detail], nodes, level_index)
        chunks = list(self._split_areas(level_index, detail, self._is_stale[detail, level_index]))
        self._is_stale[detail, level_index][:] = False
        for areas in chunks:
            problem, selected, indices = self._create_problem(level_index, detail, areas)
            if targets:
                problem = problem._replace(soft_sums=targets.create_sums(selected, indices, problem.targets))
            counts = fit_siblings(problem, self.relations)
            shifts = counts[indices] - cells.counts[selected]
            if targets:
                targets.record_shifts(selected, shifts)
            cells.counts[selected] = counts[indices]
            self._mark_dependents(level_index, detail, cells.rows[selected[shifts.any(axis=1)]] % len(parents))
            invalid_areas = areas[find_invalid_areas(counts, problem, self.relations)]
            for parent in np.unique(parents[invalid_areas]).tolist():
                self._repair_siblings(level_index, detail, parent, invalid_areas[parents[invalid_areas] == parent])

    def _mark_dependents(self, level_index: int, detail: int, areas: Ints) -> None:
        """Mark as stale the children of `areas` in `detail`, and their own later details."""
        for (other_detail, other_level), is_stale in self._is_stale.items():
            if other_level == level_index and other_detail > detail:
                is_stale[self.links[level_index].parents[areas]] = True
            elif other_detail == detail and self.links[other_level].parent_level == level_index:
                is_stale[areas] = True

    def _repair_siblings(self, level_index: int, last_detail: int, parent: int, invalid_areas: Ints) -> None:
        """Change the details up to `last_detail` in the children of `parent`, so that `invalid_areas` become valid."""
        link, details = self.links[level_index], self.levels[level_index][: last_detail + 1]
        siblings, parent_counts = np.arange(*np.searchsorted(link.parents, [parent, parent + 1])), []
        for cells in self.levels[link.parent_level][: len(details)] if link.parent_level is not None else ():
            positions = cells.find_positions(self.relations.group_count, len(link.is_covered), np.array([parent]))[:, 0]
            parent_counts.append(np.zeros((len(positions), cells.counts.shape[1]), np.int64))
            parent_counts[-1][positions >= 0] = cells.counts[positions[positions >= 0]]
        deficits = SiblingRepair(
            details=details,
            area_count=len(link.parents),
            siblings=siblings,
            parent_counts=parent_counts,
            is_covered=bool(link.is_covered[parent]),
            chain=self.chain,
            relations=self.relations,
            create_layout=partial(self._create_layout, level_index),
        ).repair_areas(invalid_areas)
        for detail in range(len(details)):
            self._mark_dependents(level_index, detail, siblings)
        for detail in range(len(details)):
            self._is_stale[detail, level_index][parent] = False
        if deficits and deficits[0].any():
            self._lower_ancestors(link.parent_level, parent, deficits)

    def _lower_ancestors(self, level_index: int | None, area: int, deficits: Sequence[Ints]) -> None:
        """Subtract `deficits`, [group, cell] by detail, from `area` and from its ancestors."""
        while level_index is not None:
            link = self.links[level_index]
            for detail, (cells, amounts) in enumerate(zip(self.levels[level_index], deficits, strict=False)):
                groups = np.flatnonzero(amounts.any(axis=1))
                cells.counts[np.searchsorted(cells.rows, groups * len(link.parents) + area)] -= amounts[groups]
                self._is_stale[detail, level_index][link.parents[area]] = True
                self._mark_dependents(level_index, detail, np.array([area]))
            level_index, area = link.parent_level, link.parents[area]
        self._max_root_totals = self.levels[0][0].counts.astype(float)
        self.deficit += int(deficits[0].sum())

    def _create_layout(self, level_index: int, detail: int, positions: Ints, areas: Ints) -> AreaLayout:
        max_totals = self.max_totals[level_index][:, areas] if self.max_totals and not detail else None
        if self.deficit and not level_index and not detail:
            max_totals = np.minimum(np.inf if max_totals is None else max_totals, self._max_root_totals)
        return AreaLayout(positions, self.populations[level_index][detail][areas], max_totals)

    def _split_areas(self, level_index: int, detail: int, is_selected: Bools) -> Iterator[Ints]:
        """Yield chunks of the areas that have `detail` and whose parent `is_selected`. Siblings are in one chunk."""
        cells, parents = self.levels[level_index][detail], self.links[level_index].parents
        row_counts = np.bincount(cells.rows % len(parents), minlength=len(parents))
        areas = np.flatnonzero(row_counts * is_selected[parents])
        starts = compute_offsets(np.unique(parents[areas], return_counts=True)[1])
        sizes = compute_offsets(np.maximum(row_counts[areas] * cells.counts.shape[1], self.relations.group_count))
        for first, last in split_batches(sizes[starts], _CHUNK_COUNTS) if len(areas) else ():
            yield areas[starts[first] : starts[last]]

    def _create_problem(self, level_index: int, detail: int, areas: Ints) -> tuple[SiblingProblem, Ints, Ints]:
        """Return the problem of `areas`, the positions of their rows in the level, and their rows in the problem.

        One further row in a parent has the children without this detail, and any part that no child covers.
        """
        level, link = self.levels[level_index], self.links[level_index]
        positions = level[detail].find_positions(self.relations.group_count, len(link.parents), areas)
        selected = positions[positions >= 0]
        rows, targets, margins = (array[selected] for array in level[detail])
        variances = convert_to_variances(margins) * np.where(targets >= 0.5, 1, _ZERO_WEIGHT)
        coarse_counts = {coarse: level[coarse].get_counts(rows) for coarse in self.chain.list_parents(detail) if detail}
        indices = parents = np.arange(len(rows))
        parent_counts = None
        if link.parent_level is not None:
            parent_rows, parents, child_counts = np.unique(link.get_parent_rows(rows), False, True, True)
            parent_counts = self.levels[link.parent_level][detail].get_counts(parent_rows)
            parent_areas = parent_rows % len(link.is_covered)
            is_partial = ~link.is_covered[parent_areas] | (child_counts < np.bincount(link.parents)[parent_areas])
            remainders = np.maximum(parent_counts - sum_rows(targets, parents, len(parent_rows)), 0)[is_partial]
            ends = np.cumsum(child_counts)[is_partial]
            for coarse, counts in coarse_counts.items():
                gaps = self.chain.sum_cells(parent_counts, detail, coarse) - sum_rows(counts, parents, len(parent_rows))
                coarse_counts[coarse] = np.insert(counts, ends, np.maximum(gaps[is_partial], 0), axis=0)
            indices = indices + np.searchsorted(ends, indices, side="right")
            targets = np.insert(targets, ends, remainders, axis=0)
            variances = np.insert(variances, ends, remainders + 1, axis=0)
            parents = np.insert(parents, ends, np.flatnonzero(is_partial))
        layout = self._create_layout(level_index, detail, np.full(positions.shape, -1), areas)
        layout.positions[positions >= 0] = indices
        row_sums = [RowSums(self.chain.map_cells(detail, coarse), counts) for coarse, counts in coarse_counts.items()]
        return SiblingProblem(targets, variances, layout, row_sums, parents, parent_counts), selected, indices
