"""Chooses the split of rho that minimises the predicted error, and finds the smallest rho that meets the targets."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from geography.arrays import Bools, Floats
from pipeline.errors import InputError, prefix_errors, suggest_name
from pipeline.methods.topdown.budget import MAX_WHOLE_CELLS, SensitivityFunction
from pipeline.methods.topdown.planner.candidates import list_candidates
from pipeline.methods.topdown.planner.model import MAX_RHO, ErrorModel
from pipeline.methods.topdown.settings import LevelSettings, PlanSettings, TopDownSettings
from pipeline.model import Design, Query

_DENSE_ITERATION_COUNT, _SPARSE_ITERATION_COUNT = 40, 160
_DENOMINATOR = 10_000  # of the planned shares of rho
_NEGLIGIBLE_SHARE, _MIN_DETAILED_SHARE = 0.002, 0.01  # of rho
_ROOT_DETAILED_SHARE, _ROOT_TABLES_SHARE = 0.02, 0.02  # of rho, for the queries that are drawn on demand
_MIN_LEVEL_SHARE = 0.01  # of a level's rho
_MIN_LEVEL_WEIGHT = 0.04  # in the objective, relative to the finest level
_ERROR_FLOOR = 0.02  # errors below this are treated as equally good
_OPTIMISED_PRIORITY = Fraction(3)  # the default for a level in `optimise_for`


class _Objective(NamedTuple):
    """The default weights of the objective.

    Attributes:
        level_exponent: A level's weight is this power of the logarithm of its area count.
        table_exponent: A table's weight is this power of the logarithm of its cell count, scaled to a mean of 1.
        total_weight: The weight of a total.
        top_total_weight: That at the highest level below the root whose totals are not invariant.
    """

    level_exponent: float
    table_exponent: float
    total_weight: float
    top_total_weight: float


# The large tables of a wide schema gain little per unit of rho, so they are not weighted down against totals.
_DENSE_OBJECTIVE, _SPARSE_OBJECTIVE = _Objective(1.5, 0.5, 1.5, 2.0), _Objective(1.0, 0.0, 1.0, 1.0)


class Planner:
    """Minimises a weighted geometric mean of the predicted errors.

    `get_sensitivity` is needed unless every query has the sensitivity of counts of persons.

    Attributes:
        model: The error model of the candidate queries, of which the first is the detailed query.
        targets: The result of `build_target_matrix`.
    """

    def __init__(
        self, design: Design, settings: TopDownSettings, get_sensitivity: SensitivityFunction | None = None
    ) -> None:
        self._spine, self._pools_descendants = design.hierarchy.spine, settings.pools_descendants
        self._is_sparse = settings.is_sparse
        self.model = model = ErrorModel(design, list_candidates(design, settings), settings)
        self._precision_per_rho = np.array(
            [2 / get_sensitivity(query).l2_squared if get_sensitivity else 1 for query in model.queries]
        )
        self._weights = _compute_weights(design, model, settings)
        self._is_large_table = _mask_large_tables(design, model.queries)
        with prefix_errors("plan.caps"):
            self._caps = {design.get_level(name): cap for name, cap in settings.plan.caps.items()}
            if off_spine := [level.name for level in self._caps if level not in self._spine]:
                raise InputError(f"{off_spine[0]} is off the spine, and only levels on the spine are measured")
        self.targets = build_target_matrix(design, model, settings.plan)

    def plan_levels(self, rho: Fraction) -> dict[str, LevelSettings]:
        """Return the result of `split_rho` as exact level and query weights that respect the caps."""
        caps = [min(self._caps.get(level, rho), rho) for level in self._spine]
        if sum(caps) < rho:
            raise InputError("plan.caps: they add up to less than rho. Raise one, or lower rho")
        shares = self.split_rho(float(rho)) / float(rho)
        level_shares = shares.sum(axis=1)
        rounded_rhos = [rho * round(share * _DENOMINATOR) / _DENOMINATOR for share in level_shares]
        weights = list(map(min, caps, rounded_rhos, strict=True))
        for depth in np.argsort(-level_shares, kind="stable"):  # distribute the rounding remainder
            weights[depth] = min(max(weights[depth] + rho - sum(weights), Fraction(0)), caps[depth])
        if self._is_sparse:  # a level with a low cap needs the full resolution too
            shares /= np.where(level_shares * _DENOMINATOR > 0.5, level_shares, 1)[:, None]
        if not self._pools_descendants:  # then a level that does not measure a cell fixes it at an arbitrary value
            shares[:, 0] = np.maximum(shares[:, 0], 1 / _DENOMINATOR)
        levels, fallback = {}, {self.model.queries[0].name: Fraction(1)}
        for level, weight, row in zip(self._spine, weights, np.rint(shares * _DENOMINATOR).astype(int), strict=True):
            queries = {query.name: Fraction(n) for query, n in zip(self.model.queries, row.tolist(), strict=True) if n}
            levels[level.name] = LevelSettings(weight=weight, queries=queries or fallback)
        return levels

    def split_rho(self, rho: float) -> Floats:
        """Return rho by [depth, query], by multiplicative updates until all nonzero entries have equal gains."""
        caps = np.array([float(self._caps.get(level, np.inf)) for level in self._spine])
        # Of levels with the same areas only the lowest is measured, unless it has a cap.
        is_measured = [len(level) != len(child) or child in self._caps for level, child in pairwise(self._spine)]
        rhos = _scale_within_caps(np.outer([*is_measured, True], np.ones(len(self.model.queries))), caps, rho)
        root_depth = int(np.argmax(np.array([*is_measured, True]) & (caps > 0)))
        penalties = np.isfinite(self.targets) * 1.0
        iteration_count = _SPARSE_ITERATION_COUNT if self._is_sparse else _DENSE_ITERATION_COUNT
        for iteration in range(iteration_count * (3 if penalties.any() else 1)):
            errors = self.model.predict_errors(rhos * self._precision_per_rho)
            penalties = np.minimum(penalties * np.clip(1.01 * errors / self.targets, 0.8, 1.25) ** 3, 1e6)
            gains = (
                self.model.compute_gains((self._weights + penalties) / (errors + _ERROR_FLOOR))
                * self._precision_per_rho
            )
            rhos = _scale_within_caps(rhos * (gains + 1e-300) ** 0.75, caps, rho)
            if iteration >= iteration_count // 2:
                rhos *= (rhos >= _NEGLIGIBLE_SHARE * rho) | (gains * rho > (gains * rhos).sum())
                if self._is_sparse:  # every further query slows the fit
                    rhos *= rhos >= _MIN_LEVEL_SHARE * rhos.max(axis=1, keepdims=True)
            rhos = np.maximum(rhos, self._compute_min_rhos(rhos, rho, root_depth))
        return _scale_within_caps(rhos, caps, rho)

    def _compute_min_rhos(self, rhos: Floats, rho: float, root_depth: int) -> Floats:
        """Return the lower bounds on `rhos` that hold whatever the error model predicts, since it may be wrong."""
        min_rhos = np.zeros_like(rhos)
        if not self._is_sparse:
            min_rhos[-1, 0] = _MIN_DETAILED_SHARE * rho
            return min_rhos
        # The root's nonzero cells are the support of every area, so it has higher bounds. A level that omitted a large
        # query would read that query's cells in all of its descendants.
        level_rhos, is_required = rhos.sum(axis=1), self._is_large_table
        min_rhos[:, 0] = _MIN_LEVEL_SHARE * level_rhos
        min_rhos[root_depth, 0] = _ROOT_DETAILED_SHARE * rho
        table_rhos = _MIN_LEVEL_SHARE * level_rhos
        table_rhos[root_depth] = _ROOT_TABLES_SHARE * rho
        min_rhos[:, 1:] = (is_required * table_rhos[:, None] / max(is_required[root_depth, 1:].sum(), 1))[:, 1:]
        return min_rhos


def _compute_weights(design: Design, model: ErrorModel, settings: TopDownSettings) -> Floats:
    """Return the weight of each [level, table] in the objective.

    Population totals matter as much in large areas as in small ones, so they have the finest level's weight at every
    level of the spine below the root.
    """
    priorities = dict.fromkeys(design.sections.geography.optimise_for, _OPTIMISED_PRIORITY) | settings.plan.priorities
    names = [*(level.name for level in design.hierarchy.levels), *design.sections.tables]
    if unknown := [name for name in priorities if name not in names]:
        remedy = suggest_name(unknown[0], names)
        raise InputError(f"plan.priorities: there is no level or table {unknown[0]!r}. {remedy}")
    objective = _SPARSE_OBJECTIVE if settings.is_sparse else _DENSE_OBJECTIVE
    level_weights = np.log1p([len(level) for level in model.levels]) ** objective.level_exponent
    level_weights = np.maximum(level_weights / level_weights.max(), _MIN_LEVEL_WEIGHT)
    sizes = np.array([table.query.size for table in model.tables])
    table_weights, is_total = np.log1p(sizes) ** objective.table_exponent, sizes == 1
    table_weights /= 1 if is_total.all() else table_weights[~is_total].mean()
    is_below_root = np.array([level in design.hierarchy.spine and len(level) > 1 for level in model.levels])
    total_weights = objective.total_weight * np.where(is_below_root, 1, level_weights)
    has_noisy_total = (model.is_published & ~model.is_exact)[:, is_total].any(axis=1)
    total_weights[np.flatnonzero(is_below_root & has_noisy_total)[:1]] = objective.top_total_weight
    weights: Floats = np.where(is_total, total_weights[:, None], np.outer(level_weights, table_weights))
    weights *= model.is_published
    weights *= [[float(priorities.get(level.name, 1))] for level in model.levels]
    weights *= [float(priorities.get(table.name, 1)) for table in model.tables]
    if not weights.any():
        raise InputError("plan.priorities: nothing that is published has a priority above 0")
    weights /= weights.max()
    return weights


def _mask_large_tables(design: Design, queries: Sequence[Query]) -> Bools:
    """Return whether each [depth, query] is a table of over `MAX_WHOLE_CELLS` that is published there or below."""
    spine, identities = design.hierarchy.spine, [query.identity for query in queries]
    mask = np.zeros((len(spine), len(queries)), bool)
    for table in design.tables:
        if table.query.size > MAX_WHOLE_CELLS and table.query.identity in identities:
            depth = max(spine.index(level) if level in spine else len(spine) for level in table.levels)
            mask[: depth + 1, identities.index(table.query.identity)] = True
    return mask


def build_target_matrix(design: Design, model: ErrorModel, settings: PlanSettings) -> Floats:
    """Return the target mean absolute error by [level, table], with infinity where there is no target."""
    targets, names = np.full(model.is_published.shape, np.inf), [table.name for table in model.tables]
    for position, target in enumerate(settings.targets, 1):
        with prefix_errors(f"plan.targets[{position}]"):
            if target.table not in names:
                raise InputError(f"there is no table {target.table!r}. {suggest_name(target.table, names)}")
            level, table_index = design.get_level(target.level), names.index(target.table)
            if level not in model.tables[table_index].levels or not len(level):
                raise InputError(f"{target.table} is not published by {level.name}")
            index = model.levels.index(level), table_index
            targets[index] = min(targets[index], float(target.mae))
    return targets


def find_min_rho(meets_targets: Callable[[float], bool]) -> float | None:
    """Return the smallest rho that `meets_targets`, rounded up to three digits, or None if `MAX_RHO` does not."""
    lower, upper = 1e-6, MAX_RHO
    if not meets_targets(upper):
        return None
    while upper > 1.003 * lower:
        lower, upper = (lower, middle) if meets_targets(middle := (lower * upper) ** 0.5) else (middle, upper)
    return float(f"{upper * 1.005:.3g}")


def _scale_within_caps(rhos: Floats, caps: Floats, total_rho: float) -> Floats:
    """Scale `rhos`, [depth, query], to add up to `total_rho`, with no depth above its cap."""
    sums = (rhos := rhos / rhos.max() + 1e-200).sum(axis=1)
    is_capped = caps <= 0
    for _ in caps:
        scale = (total_rho - caps[is_capped].sum()) / max(sums[~is_capped].sum(), 1e-300)
        is_capped = is_capped | (sums * scale > caps)
    result: Floats = rhos * (np.where(is_capped, caps, sums * scale) / sums)[:, None]
    return result
