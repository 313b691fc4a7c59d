"""Decides whether the ordinary tables are too noisy to bound the groups, and gives them better counts if so."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np

from geography import Histogram, Level
from geography.arrays import Floats, Ints
from pipeline.estimation.adaptive.margins import convert_to_variances
from pipeline.estimation.adaptive.populations import PopulationCells, fit_populations
from pipeline.estimation.adaptive.problem import MIN_VARIANCE, DetailCounts
from pipeline.methods.adaptive.table import AdaptiveDesign
from pipeline.methods.adaptive.unions import TableCounts, TableUnion
from pipeline.model import PERSONS, Query
from pipeline.model.counts import Counts

_MAX_CELLS, _MAX_COUNTS = 512, 5_000_000  # of a detail of the population that is fitted: in one area, and in all

type VarianceFunction = Callable[[str, Query, Level], float]  # of a protected cell of a universe, at a level


class PopulationTarget(NamedTuple):
    """The `counts` that `query` of `universe` should have at a `level` of the spine, in each area's first leaf."""

    universe: str
    query: Query
    level: Level
    counts: Histogram


@dataclass(frozen=True, eq=False)
class ProtectedCounts:
    """The `counts` of the ordinary tables by universe, and the function that gives their variances."""

    counts: Mapping[str, Counts]
    compute_variance: VarianceFunction
    _cache: dict[tuple[str, Query, Level], Floats] = field(default_factory=dict, init=False)

    def get_counts(self, universe: str, query: Query, levels: Sequence[Level]) -> list[Floats]:
        """Return the counts of `query` of `universe` in each of `levels`, [area, cell]. They must not be changed."""
        if missing := [level for level in levels if (universe, query, level) not in self._cache]:
            leaves = self.counts[universe].get_leaf_counts(query)
            for level in missing:
                self._cache[universe, query, level] = leaves.aggregate_leaves(level).to_dense().astype(float)
        return [self._cache[universe, query, level] for level in levels]

    def collect_bounds(self, adaptive: AdaptiveDesign, union: TableUnion) -> list[list[Floats]]:
        """Return the counts, [area, cell], that bound each level and detail of `union`, or infinity."""
        universe, queries = adaptive.get_bounding_queries(union.unit, union.queries)
        result = [[np.full((len(level), query.size), np.inf) for query in union.queries] for level in union.levels]
        for detail, query in enumerate(queries):
            indices = [i for i, level in enumerate(union.levels) if adaptive.is_bound(universe, query, level)]
            by_level = self.get_counts(universe, query, [union.levels[index] for index in indices])
            for index, counts in zip(indices, by_level, strict=True):
                result[index][detail] = counts
        return result


def list_population_targets(
    adaptive: AdaptiveDesign, spine_count: int, groups: Mapping[TableUnion, TableCounts], protected: ProtectedCounts
) -> list[PopulationTarget]:
    """Return the counts that agree with the `groups` of each union, in each universe where `protected` is too far."""
    targets: dict[str, list[PopulationTarget]] = {}
    for union, counts in groups.items():
        # Households are at most the persons too, which the groups of persons determine better.
        bounds = [(PERSONS, [adaptive.design.schema.parse_query("total")])]
        for universe, queries in dict([*bounds, adaptive.get_bounding_queries(union.unit, union.queries)]).items():
            if not targets.get(universe):
                fit = _PopulationFit(adaptive, union, spine_count, protected, universe)
                targets[universe] = fit.fit_targets(queries, counts)
    return list(chain(*targets.values()))


class _PopulationFit:
    """The counts of `universe` in the levels of `union`, the first `spine_count` of which are on the spine.

    All are sums of the *base* level: the finest of those, or the leaves if any level is off the spine.
    """

    def __init__(
        self, adaptive: AdaptiveDesign, union: TableUnion, spine_count: int, protected: ProtectedCounts, universe: str
    ) -> None:
        self._adaptive, self._union, self._protected, self._universe = adaptive, union, protected, universe
        self._levels, self._spine_count, self._base = list(union.levels), spine_count, spine_count - 1
        if len(union.levels) > spine_count and (finest := adaptive.design.hierarchy.finest) not in union.levels:
            self._levels, self._base = [*union.levels, finest], len(union.levels)

    def fit_targets(self, queries: Sequence[Query], groups: TableCounts) -> list[PopulationTarget]:
        """Return a target for those of `queries` that bound `groups`, or none if no bound adds much error."""
        levels, base = self._levels, self._levels[self._base]
        max_size, details = max(min(_MAX_CELLS, _MAX_COUNTS // len(base)), 1), {}
        for detail, query in enumerate(queries):
            if query.size <= max_size and self._adaptive.is_bound(self._universe, query, levels[0]):
                by_level = self._protected.get_counts(self._universe, query, self._union.levels)
                details[detail] = [
                    self._collect_cells(query, level, counts, cells[detail])
                    for level, counts, cells in zip(self._union.levels, by_level, groups, strict=True)
                ]
        if not any(cells.is_noisy for cells in chain(*details.values())):
            return []
        for detail, level_cells in details.items() if base not in self._union.levels else ():
            (counts,) = self._protected.get_counts(self._universe, queries[detail], [base])
            level_cells.append(self._collect_cells(queries[detail], base, counts, None))
        first_leaves, memberships = [level.leaves[level.starts[:-1]] for level in levels], []
        for index, level in enumerate(levels):
            if level is not base:
                finer = index + 1 if index + 1 < self._spine_count else self._base
                memberships.append((index, finer, level.map_leaves_to_areas()[first_leaves[finer]]))
        fitted = fit_populations(details, memberships, self._union.detail_graph)
        return [
            PopulationTarget(self._universe, queries[detail], base, _round_counts(counts[self._base], base))
            for detail, counts in zip(details, fitted, strict=True)
        ]

    def _collect_cells(
        self, query: Query, level: Level, counts: Floats, groups: DetailCounts | None
    ) -> PopulationCells:
        """Return the `counts` of `query` at `level`, with the minima that any `groups` imply."""
        variance = max(self._protected.compute_variance(self._universe, query, level), MIN_VARIANCE)
        if not groups or not self._adaptive.is_bound(self._universe, query, level):
            return PopulationCells(counts, variance, np.zeros(counts.shape), np.zeros(counts.shape), 0.0)
        variances, relations = convert_to_variances(groups.margins), self._union.relations
        minima, minimum_variances = (
            relations.compute_max_sums(groups._replace(counts=values), len(level))
            for values in (groups.counts, variances)
        )
        return PopulationCells(counts, variance, minima, minimum_variances, np.sqrt(variances).sum())


def _round_counts(counts: Floats, level: Level) -> Histogram:
    """Return `PopulationTarget.counts`. Rounding errors are carried from area to area, so that they do not add up."""
    rounded: Ints = np.diff(np.rint(counts.cumsum(axis=0)).astype(np.int64), axis=0, prepend=0)
    areas, cells = np.nonzero(rounded)
    keys = level.leaves[level.starts[areas]].astype(np.int64) * counts.shape[1] + cells
    return Histogram.from_keys(keys, rounded[areas, cells], level.leaf_count, counts.shape[1])
