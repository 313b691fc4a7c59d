"""Reconciles the pooled tables of each unit with each other and with the protected counts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from geography import Level
from geography.arrays import Floats
from pipeline.estimation.adaptive.area_tree import AreaTree
from pipeline.estimation.adaptive.margins import round_margins
from pipeline.estimation.adaptive.off_spine import fit_off_spine_levels
from pipeline.estimation.adaptive.problem import DetailCounts, LevelCounts
from pipeline.estimation.adaptive.reconciliation import project_groups, reconcile_groups
from pipeline.methods.adaptive.populations import ProtectedCounts
from pipeline.methods.adaptive.table import AdaptiveDesign
from pipeline.methods.adaptive.unions import TableCounts, TableUnion, TableUnions


def project_union(
    adaptive: AdaptiveDesign, union: TableUnion, counts: Sequence[TableCounts], protected: ProtectedCounts
) -> list[LevelCounts]:
    """Return the `counts` of each table in the layout of `union`, as real numbers after `project_groups`."""
    merged = union.merge_counts(counts, keeps_partial_sums=True)
    for level in merged:
        level[:] = [
            DetailCounts(rows, values.astype(float), margins.astype(float, copy=False))
            for rows, values, margins in level
        ]
    populations = protected.collect_bounds(adaptive, union)
    universe, queries = adaptive.get_bounding_queries(union.unit, union.queries)
    variances, slack_shares = np.zeros((len(union.levels), len(union.queries))), _compute_slack_shares(union, counts)
    for detail, query in enumerate(queries):
        variances[:, detail] = [protected.compute_variance(universe, query, level) for level in union.levels]
    project_groups(merged, union.links, union.detail_graph, union.relations, populations, variances, slack_shares)
    return merged


@dataclass(eq=False)
class TableReconciler:
    """Takes each of `unions` in order, since persons bound households. It appends to the run's `notes`."""

    adaptive: AdaptiveDesign
    unions: TableUnions
    protected: ProtectedCounts
    notes: list[str]
    _max_totals: Sequence[Floats] | None = None  # by level, [group of households, area]
    _max_node_totals: Sequence[Floats] | None = None  # by depth of the tree

    def reconcile_union(self, union: TableUnion, merged: Sequence[LevelCounts]) -> list[list[LevelCounts]]:
        """Return the reconciled counts of each table of `union`. It changes `merged`, a result of `project_union`."""
        chain, relations, node_totals = union.detail_graph, union.relations, list[DetailCounts]()
        populations = self.protected.collect_bounds(self.adaptive, union)
        if self.unions.area_tree:
            tree, node_levels = self.unions.area_tree
            populations = self._collect_node_populations(union, tree, node_levels, populations)
            node_totals, deficit = fit_off_spine_levels(
                merged, tree, chain, relations, populations, self._max_node_totals
            )
        else:
            deficit = reconcile_groups(merged, union.links, chain, relations, populations, self._max_totals)
        if deficit:
            self.notes.append(
                f"{union.name}: some counts could not be divided among areas within the groups' relations, so totals "
                f"of {union.levels[0].name} were lowered by {deficit:,} in all. The margins of error include that"
            )
        result = [union.extract_counts(merged, index) for index in range(len(union.tables))]
        for level in (level for levels in result for level in levels):
            level[:] = [
                DetailCounts(rows, values.astype(np.int64), round_margins(margins)) for rows, values, margins in level
            ]
        if union is not self.unions.unions[-1]:
            self._max_totals = self.unions.compute_household_bounds(union.derive_totals(result), union.levels)
            if self.unions.area_tree:
                self._max_node_totals = self._bound_households(self._max_totals, node_totals, *self.unions.area_tree)
        return result

    def _collect_node_populations(
        self, union: TableUnion, tree: AreaTree, node_levels: Sequence[Level], populations: Sequence[Sequence[Floats]]
    ) -> list[list[Floats]]:
        """Return bounds by depth and detail of `tree` that imply the `populations` of the published levels."""
        universe, queries = self.adaptive.get_bounding_queries(union.unit, union.queries)
        by_detail = []
        for detail in range(len(union.queries)):
            bounds = tree.reorder_bounds([level[detail].T for level in populations])
            counts = bounds
            if shown := [index for index in tree.off_spine if np.isfinite(populations[index][detail]).all()]:
                counts = [array.T.copy() for array in self.protected.get_counts(universe, queries[detail], node_levels)]
            tree.bound_parts(bounds := bounds if detail else counts, counts, shown)
            by_detail.append([array.T for array in bounds])
        return list(map(list, zip(*by_detail, strict=True)))

    def _bound_households(
        self,
        max_totals: Sequence[Floats],
        person_totals: Sequence[DetailCounts],
        tree: AreaTree,
        node_levels: Sequence[Level],
    ) -> list[Floats]:
        """Return bounds by depth of `tree` that imply the `max_totals` of the published levels."""
        bounds = tree.reorder_bounds(max_totals)
        tree.bound_parts(bounds, self.unions.compute_household_bounds(person_totals, node_levels), list(tree.off_spine))
        return bounds


def _compute_slack_shares(union: TableUnion, counts: Sequence[TableCounts]) -> Floats:
    """Return for each group the share of its set's units that have another code too, or 0 if that is unknown.

    Only such units make a relation between groups an inequality.
    """
    shares = []
    for table, levels in zip(union.tables, counts, strict=True):
        totals, pairs = levels[0][0].counts[:, 0], table.groups.get_pairs()
        outer, inner = (groups[pairs.inner >= 0] for groups in pairs)
        shares.append(np.zeros(len(totals)))
        shares[-1][outer] = shares[-1][inner] = (totals[outer] - totals[inner]) / np.maximum(totals[outer], 1)
    return np.concatenate(shares)
