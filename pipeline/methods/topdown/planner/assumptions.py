"""The planner's public assumptions: the population size, its distribution over cells, and typical areas."""

import numpy as np

from geography import Hierarchy, Level
from geography.arrays import Floats, Ints
from pipeline.errors import InputError, suggest_name
from pipeline.methods.topdown.settings import PlanSettings
from pipeline.model import Design, Query

_PERSONS_PER_LEAF, _MIN_POPULATION = 50, 1_000_000
_SAMPLE_SIZE = 12  # areas per level
_ZIPF_EXPONENT = 1.8
_SIZE_VARIANCE, _HINTED_SIZE_VARIANCE = 1.0, 0.05


def get_assumed_population(design: Design, settings: PlanSettings) -> float:
    """Return `settings.people`, or a default that is proportional to the number of leaves."""
    return float(settings.people or max(_PERSONS_PER_LEAF * len(design.hierarchy.finest), _MIN_POPULATION))


def get_size_variance(design: Design) -> float:
    """Return the prior variance of an area's population, relative to the square of its mean."""
    return _HINTED_SIZE_VARIANCE if design.sections.geography.size_hint or design.bounds else _SIZE_VARIANCE


def list_exact_queries(design: Design, level: Level) -> list[Query]:
    """Return the queries whose counts the invariants fix in every area of the spine's `level`."""
    return [exact.query for exact in design.exact_invariants if len(exact.level) >= len(level)]


def compute_pooling_matrix(hierarchy: Hierarchy, *, pools_descendants: bool) -> Floats:
    """Return the precision that a unit of rho at one depth gives to another, [estimated depth, measured depth].

    Levels with the same areas are measured as one, even without `pools_descendants`.
    """
    pooling = np.triu([[len(upper) / len(lower) for lower in hierarchy.spine] for upper in hierarchy.spine])
    return pooling if pools_descendants else np.floor(pooling)


def compute_category_shares(design: Design, settings: PlanSettings, zipf_exponent: float) -> list[Floats]:
    """Return the assumed share of the population in each category of each attribute.

    For an attribute that `settings.shares` omits, the groups of its first grouping follow Zipf's law, and so do the
    categories within each group.
    """
    sections, shares = design.sections.attributes, []
    if unknown := [name for name in settings.shares if name not in sections]:
        raise InputError(f"plan.shares: there is no attribute {unknown[0]!r}. {suggest_name(unknown[0], sections)}")
    for index, (name, section) in enumerate(sections.items()):
        configured, size = settings.shares.get(name), len(section.values)
        if configured is None:
            groups = np.zeros(size, np.int64)
            if grouping := next(iter(section.groupings), None):
                groups = design.schema.parse_query(grouping).groups[index] % (len(section.groupings[grouping]) + 1)
            ranks = np.zeros(size)
            for group in np.unique(groups):
                ranks[groups == group] = np.arange(1, (groups == group).sum() + 1)
            weights = ranks**-zipf_exponent
            weights = weights / np.bincount(groups, weights)[groups] / (groups + 1) ** zipf_exponent
        else:
            weights = np.ones(size) if configured == "even" else np.array(configured, float)
            if len(weights) != size or not weights.any():
                raise InputError(f'plan.shares.{name}: needs a share for each of the {size} categories, or "even"')
        shares.append(weights / weights.sum())
    return shares


def compute_cell_shares(design: Design, settings: PlanSettings) -> Floats:
    """Return the assumed share of the population in each detailed cell, with independent attributes."""
    shares = np.ones(1)
    for category_shares in compute_category_shares(design, settings, _ZIPF_EXPONENT):
        shares = np.outer(shares, category_shares).reshape(-1)
    for zero in design.zeros:
        shares[zero.query.map_cells_from(design.schema.detailed) >= 0] = 0
    for bound in design.bounds:  # persons who need a facility are as rare as the areas that have one
        shares[bound.query.map_cells_from(design.schema.detailed) >= 0] *= (bound.unit_counts > 0).mean()
    shares /= shares.sum() or 1
    return np.maximum(shares, 1e-15)


def sample_areas(hierarchy: Hierarchy, level: Level) -> tuple[Floats, Floats]:
    """Return the share of all leaves, [area], and the variance loadings, [area, depth], of areas at size quantiles.

    An area's error is a sum of independent terms, one for each depth of the spine: the error in dividing the parents'
    counts among their children. A loading is the coefficient of one depth's variance in the area's variance.
    """
    sizes = np.diff(level.starts)
    count = min(_SAMPLE_SIZE, len(level))
    areas = np.argsort(sizes, kind="stable")[((np.arange(count) + 0.5) * len(level) / count).astype(int)]
    leaves = [level.leaves[level.starts[area] : level.starts[area + 1]] for area in areas]
    return sizes[areas] / level.leaf_count, np.array([_compute_loadings(hierarchy, members) for members in leaves])


def _compute_loadings(hierarchy: Hierarchy, members: Ints) -> Floats:
    """Return the variance loading at each depth for the area whose leaves are `members`."""
    loadings, overlaps = np.zeros(len(hierarchy.spine)), np.ones(len(members))
    for depth, starts in reversed(list(enumerate(hierarchy.child_starts, 1))):
        members, parents = np.unique(np.searchsorted(starts, members, "right") - 1, return_inverse=True)
        child_counts = starts[members + 1] - starts[members]
        sum_of_squares, overlaps = overlaps @ overlaps, np.bincount(parents, overlaps) / child_counts
        loadings[depth] = max(sum_of_squares - child_counts @ overlaps**2, 0)
    loadings[0] = overlaps @ overlaps
    return loadings
