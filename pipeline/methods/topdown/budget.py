"""Divides one universe's rho among levels and queries, in exact fractions, and creates the mechanisms.

A query's rho at a level is

    rho * (level weight / sum of level weights) * (query weight / sum of that level's query weights),

so every path from the root to a leaf spends exactly `rho`. The accountant returns each `Mechanism`. For persons and
housing units this is a discrete Gaussian with variance 1 / (the query's rho).

An area with exactly one child contains the same units as that child. Such a chain of areas is measured once, at its
top, with each query's rho summed along the chain. An area's profile (`Layout.profile`) is the length of the chain that
starts at it: 1 for a leaf or an area with several children, and 0 for any only child, which is not measured.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import compress

import numpy as np
import polars as pl

from geography import Level
from geography.arrays import Floats, Ints, compute_offsets
from pipeline.errors import InputError, prefix_errors
from pipeline.methods.topdown.settings import LevelSettings
from pipeline.methods.topdown.spine import Spine
from pipeline.model import Design, Query
from pipeline.model.measurements import Layout
from pipeline.model.universe import Stability
from pipeline.privacy.accountant import Accountant
from pipeline.privacy.mechanisms import DiscreteGaussian, Mechanism, Sensitivity
from pipeline.privacy.settings import allocate_budget

_MAX_TABLE_QUERY_CELLS = 512  # in total; larger tables gain little over the detailed query, and slow the fit

type _ByQuery = dict[tuple[str, ...], Fraction]  # by `Query.identity`
type _LevelsByName = Mapping[str, LevelSettings]
type SensitivityFunction = Callable[[Query], Sensitivity]
MAX_WHOLE_CELLS = 512  # the layout of stored measurements depends on it


@dataclass(frozen=True, eq=False)
class LevelBudget:
    """The mechanisms of one level of the spine.

    Attributes:
        queries: The queries that at least one area of the level measures.
        mechanisms: Indexed by [profile][query]; None where areas of that profile do not measure the query.
        layout: Each area's profile, and each query's columns and variances.
        schema_shape: The number of categories of each attribute.
    """

    queries: tuple[Query, ...]
    mechanisms: tuple[tuple[Mechanism | None, ...], ...]
    layout: Layout
    schema_shape: tuple[int, ...]

    def select_queries(self, *, on_demand: bool) -> LevelBudget:
        """Return the part that is drawn on demand, or the part that is drawn in every cell."""
        mask = (np.diff(self.layout.column_offsets) == 0) == on_demand
        mechanisms = tuple(tuple(compress(row, mask)) for row in self.mechanisms)
        queries, layout = tuple(compress(self.queries, mask)), self.layout.select_queries(mask)
        return LevelBudget(queries, mechanisms, layout, self.schema_shape)

    def describe_rows(self, level: Level, first: int, last: int) -> pl.DataFrame:
        """Return the geocode, query and variance of each measurement of the areas in `range(first, last)`."""
        layout = self.layout.slice_areas(first, last)
        areas, queries = np.nonzero(layout.is_measured)
        names = pl.Series([query.name for query in self.queries], dtype=pl.String).gather(queries)
        variances = layout.variances[layout.profile[areas], queries]
        return pl.DataFrame({"geocode": level.codes.gather(first + areas), "query": names, "variance": variances})


class Budget:
    """The mechanisms of one universe, which divide `rho` by the relative weights in `levels`.

    `rho` is the cost of one changed unit. `accountant` is charged for all `stability.unit_count` of them. If
    `stability` is a function that returns each query's sensitivity, `rho` is the cost of one person. With `on_demand`,
    a query of over `MAX_WHOLE_CELLS` cells is drawn only in the cells that estimation requests.

    Attributes:
        get_sensitivity: Returns the sensitivity of a query.
        query_rhos: For each depth, each query's rho by `Query.identity`, before chains are merged.
        queries: The queries that are measured at any level.
        levels: The mechanisms of each depth, after chains are merged.
    """

    def __init__(
        self,
        design: Design,
        stability: Stability | SensitivityFunction,
        rho: Fraction,
        levels: _LevelsByName,
        accountant: Accountant,
        *,
        on_demand: bool = False,
    ) -> None:
        self._on_demand = on_demand
        self._design, self._spine = design, design.hierarchy.spine
        self.get_sensitivity = stability if callable(stability) else lambda _: Sensitivity.from_counts(stability)
        self._unit_count = 1 if callable(stability) else stability.unit_count
        self._query_by_identity: dict[tuple[str, ...], Query] = {}
        for name in levels:
            with prefix_errors(f"levels.{name}"):
                if design.get_level(name) not in self._spine:
                    raise InputError("is off the spine, and only levels on the spine are measured")
        with prefix_errors("levels"):
            level_rhos = allocate_budget({name: level.weight for name, level in levels.items()}, rho)
        self.query_rhos: list[_ByQuery] = []
        for depth, level in enumerate(self._spine):
            with prefix_errors(f"levels.{level.name}.queries"):
                configured = levels[level.name].queries if level.name in levels else None
                weights = self._parse_weights(_get_default_weights(design, depth) if configured is None else configured)
                rhos = allocate_budget(weights, level_rhos[level.name]) if level.name in level_rhos else {}
            self.query_rhos.append(rhos)
        identities = dict.fromkeys(identity for rhos in self.query_rhos for identity in rhos)
        self.queries = [self._query_by_identity[identity] for identity in identities]
        profiles_by_depth = enumerate(_compute_profiles(design))
        self.levels = [self._create_mechanisms(depth, profiles, accountant) for depth, profiles in profiles_by_depth]

    @property
    def layouts(self) -> list[Layout]:
        """The layout of the measurements at each depth."""
        return [level.layout for level in self.levels]

    def get_column_offsets(self, queries: Sequence[Query]) -> Ints:
        """Return `Layout.column_offsets` for a row of `queries`."""
        sizes = np.array([query.size for query in queries], np.int64)
        return compute_offsets(np.where(sizes > MAX_WHOLE_CELLS, 0, sizes) if self._on_demand else sizes)

    def get_variance(self, query: Query, query_rho: Fraction) -> Fraction:
        """Return the variance of `query` for `query_rho` outside a chain. It is for display, and charges nothing."""
        return DiscreteGaussian(self.get_sensitivity(query), query_rho * self._unit_count).variance

    def add_observations(self, query: Query, precisions: Sequence[Floats]) -> Budget:
        """Return a copy, for estimation only, with a further whole `query` that other mechanisms have measured.

        `precisions` has the inverse variance by profile for each depth, with 0 where it is not observed.
        """
        result = copy.copy(self)
        result.queries, result.query_rhos, result.levels = [*self.queries, query], [], []
        for rhos, level, row in zip(self.query_rhos, self.levels, precisions, strict=True):
            if row.any():
                variances = np.divide(1, row, out=np.full(len(row), np.inf), where=row > 0)
                layout = Layout(
                    np.append(level.layout.query_indices, len(self.queries)),
                    np.append(level.layout.column_offsets, level.layout.width + query.size),
                    np.column_stack([level.layout.variances, variances]),
                    level.layout.profile,
                )
                rhos, level = rhos | {query.identity: Fraction(row.max())}, replace(level, layout=layout)
            result.query_rhos.append(rhos)
            result.levels.append(level)
        return result

    def to_settings(self) -> dict[str, dict[str, object]]:
        """Return the `levels` config table that reproduces this budget, with every default made explicit."""
        return {
            level.name: {
                "weight": str(sum(rhos.values())),
                "queries": {self._query_by_identity[identity].name: str(rho) for identity, rho in rhos.items()},
            }
            for level, rhos in zip(self._spine, self.query_rhos, strict=True)
        }

    def _parse_weights(self, weights_by_name: Mapping[str, Fraction]) -> _ByQuery:
        """Return the weights by query identity, and register each query with a nonzero weight."""
        weights: _ByQuery = {}
        for name, weight in weights_by_name.items():
            query = self._design.schema.parse_query(name)
            if query.identity in weights:
                raise InputError(f"{name!r} is listed twice, in different orders. Keep one")
            if weight:
                self._query_by_identity.setdefault(query.identity, query)
            weights[query.identity] = weight
        return weights

    def _sum_chain_rhos(self, depth: int, chain_length: int) -> list[Fraction]:
        """Return the rho of each of `queries`, summed over `chain_length` levels from `depth` downward."""
        chain = self.query_rhos[depth : depth + chain_length]
        return [sum((rhos.get(query.identity, Fraction(0)) for rhos in chain), Fraction(0)) for query in self.queries]

    def _create_mechanisms(self, depth: int, area_profiles: Ints, accountant: Accountant) -> LevelBudget:
        """Charge `accountant` for each query of each profile that occurs at `depth`."""
        level, occurs = self._spine[depth], np.bincount(area_profiles) > 0
        rhos = np.array([self._sum_chain_rhos(depth, length if occurs[length] else 0) for length in range(len(occurs))])
        query_indices = np.flatnonzero((rhos > 0).any(axis=0))
        queries = tuple(self.queries[index] for index in query_indices)
        mechanisms: list[list[Mechanism | None]] = [[None] * len(queries) for _ in rhos]
        for profile in np.flatnonzero((rhos > 0).any(axis=1)):
            # Only the leaves under the areas of this profile are charged. None means all leaves.
            scope = np.repeat(area_profiles == profile, np.diff(level.starts)) if occurs.sum() > 1 else None
            for index, query_rho in enumerate(rhos[profile, query_indices]):
                if query_rho:
                    with prefix_errors(f"the query {queries[index].name!r} at level {level.name}"):
                        sensitivity, cost = self.get_sensitivity(queries[index]), query_rho * self._unit_count
                        mechanisms[profile][index] = accountant.create_mechanism(sensitivity, cost, scope)
        # These floats only weight the estimation. Noise is drawn from the exact variance of the mechanism.
        variances = [[float(mechanism.variance) if mechanism else np.inf for mechanism in row] for row in mechanisms]
        columns = self.get_column_offsets(queries)
        layout = Layout(query_indices, columns, np.array(variances, float), area_profiles)
        return LevelBudget(queries, tuple(map(tuple, mechanisms)), layout, self._design.schema.detailed.shape)


def select_table_queries(design: Design) -> list[Query]:
    """Return the queries of published tables that are small enough to be worth measuring, smallest first."""
    schema = design.schema
    queries = {(query := schema.parse_query(table.query.name)).identity: query for table in design.tables}
    marginals = sorted((q for q in queries.values() if 1 < q.size < schema.detailed.size), key=lambda q: q.size)
    return marginals[: (np.cumsum([query.size for query in marginals]) <= _MAX_TABLE_QUERY_CELLS).sum()]


def add_inserted_levels(spine: Spine, levels: _LevelsByName) -> dict[str, LevelSettings]:
    """Return `levels` plus default settings for each level that `optimise_for` inserted and `levels` omits."""
    result, total_weight = dict(levels), sum(level.weight for level in levels.values())
    group_levels = [name for name in spine.group_levels if name not in levels]
    for name in group_levels:
        weight = Fraction(total_weight, 3 + len(group_levels))
        result[name] = LevelSettings(weight=weight, queries={"total": Fraction(1)})
    if spine.split_level and spine.split_level not in levels:
        # An area that is not split has one child, so its chain recovers this half.
        parent_name = spine.declared.hierarchy.spine[-2].name
        parent = levels.get(parent_name, LevelSettings())
        result[parent_name] = result[spine.split_level] = parent.model_copy(update={"weight": parent.weight / 2})
    return result


def _get_default_weights(design: Design, depth: int) -> dict[str, Fraction]:
    """Return weight 2 for the detailed query, 1 for the total unless it is invariant, and 1 for all small tables."""
    total, spine = design.schema.parse_query("total"), design.hierarchy.spine
    weights = {design.schema.detailed.name: Fraction(2)}
    exact_queries = (exact.query for exact in design.exact_invariants if exact.level in spine[depth:])
    if not any(query.is_refinement_of(total) for query in exact_queries):
        weights.setdefault("total", Fraction(1))
    table_queries = select_table_queries(design)
    return weights | {query.name: Fraction(1, len(table_queries)) for query in table_queries}


def _compute_profiles(design: Design) -> list[Ints]:
    """Return each area's profile at each depth, computed from the leaves upward."""
    profiles = [np.ones(len(design.hierarchy.finest), np.int8)]
    for child_starts in reversed(design.hierarchy.child_starts):
        has_only_child, first_children, child_profiles = np.diff(child_starts) == 1, child_starts[:-1], profiles[0]
        profiles.insert(0, 1 + has_only_child * child_profiles[first_children])
        child_profiles[first_children[has_only_child]] = 0
    return profiles
