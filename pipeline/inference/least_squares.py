"""Unbiased estimates of the cells of selected areas, from TopDown's measurements."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl
from scipy import sparse

from geography import Level
from geography.arrays import Floats, Ints
from pipeline.errors import InputError
from pipeline.inference.likelihood import LinearModel
from pipeline.inference.linear import TreeEstimator, sum_area_sets
from pipeline.model import Design, Query
from pipeline.model.measurements import PublishedMeasurements, list_on_demand_queries
from pipeline.release.reader import ReleaseReader

_MAX_PRECISION = 1e3  # of any measurement
_DIFFUSE_FACTOR = 1e6  # the diffuse variance, as a multiple of the largest variance of any measurement
type Selection = Sequence[tuple[Level, Ints]]  # area indices by level
type _AreaSets = tuple[int, Ints, Ints]  # `depth`, `starts` and `areas` of `TreeEstimator.estimate_sums`


def name_areas(selection: Selection, *, together: bool) -> pl.DataFrame:
    """Return the `level` and `geocode` of each area, or one row for their union if `together`."""
    if together:
        return pl.DataFrame({"level": "sum", "geocode": "sum"})
    return pl.concat(pl.DataFrame({"level": key.name, "geocode": key.codes.gather(areas)}) for key, areas in selection)


def estimate_from_measurements(
    reader: ReleaseReader,
    measurements: PublishedMeasurements,
    target: Query,
    selection: Selection,
    *,
    together: bool,
) -> tuple[Floats, Floats]:
    """Return the estimates and standard errors, flattened from [area, cell], or of the union if `together`."""
    area_sets = list(_build_area_sets(measurements.design, selection, together))
    model, hierarchy = LinearModel(reader, measurements, target), measurements.design.hierarchy
    if (cell := model.coordinates.find_undetermined_cell(target)) is not None:
        raise InputError(_describe_undetermined(measurements, f"{target.describe_cell(cell)} in any area", "Ask for"))
    exact_counts = sparse.vstack([sum_area_sets(model.get_exact_counts(sets[0]), *sets[1:]) for sets in area_sets])
    known = (exact_counts @ model.coordinates.compute_exact_weights(target).T).toarray().reshape(-1)
    if not (weights := model.coordinates.compute_unknown_weights(target).T).any():
        return np.rint(known), np.zeros(len(known))
    likelihoods, layouts = list(model.iterate_likelihoods()), measurements.layouts
    precisions = (layout.precisions[layout.precisions > 0].min(initial=_MAX_PRECISION) for layout in layouts)
    prior_variance = _DIFFUSE_FACTOR / min(precisions)

    def estimate_sets(tree: TreeEstimator) -> Floats:
        return np.concatenate([tree.estimate_sums(*sets, weights) for sets in area_sets], axis=1).reshape(2, -1)

    estimates, variances = estimate_sets(tree := TreeEstimator(hierarchy, likelihoods, prior_variance))
    if tree.is_diffuse:
        wide_estimates, wide_variances = estimate_sets(TreeEstimator(hierarchy, likelihoods, 4 * prior_variance))
        if len(undetermined := np.flatnonzero(wide_variances > 1.02 * variances + 0.1)):
            area, cell = divmod(int(undetermined[0]), target.size)
            subject = f"{target.describe_cell(cell)} in {' '.join(name_areas(selection, together=together).row(area))}"
            raise InputError(_describe_undetermined(measurements, subject, "Ask for larger areas or"))
        estimates = (4 * wide_estimates - estimates) / 3  # cancels the shrinkage to zero, of order 1 / prior_variance
    estimates, is_exact = estimates + known, variances < 0.01
    return np.where(is_exact, np.rint(estimates), estimates), np.sqrt(variances) * ~is_exact


def _describe_undetermined(measurements: PublishedMeasurements, subject: str, remedy_prefix: str) -> str:
    """Return the error message for `subject`, a cell and an area that have no unbiased estimate."""
    message = (
        f"the measurements do not determine {subject}, so it has no unbiased estimate. {remedy_prefix} coarser cells"
    )
    if not (on_demand := list_on_demand_queries(measurements)):
        return message
    usable = [query for query in measurements.queries if query not in on_demand]
    usable += [exact.query for exact in measurements.design.exact_invariants if not exact.linked_release]
    names = "; ".join(dict.fromkeys(query.name for query in usable)) or "none"
    return (
        f"{message}. Queries that were drawn on demand, such as {on_demand[0].name!r}, are not used, since the "
        f"selection of their cells biases sums. The usable queries are: {names}"
    )


def _build_area_sets(design: Design, selection: Selection, together: bool) -> Iterator[_AreaSets]:
    """Yield one set per area, or their union if `together`, in which overlapping areas are counted once."""
    spine = design.hierarchy.spine

    def get_leaves(level: Level, areas: Ints) -> list[Ints]:
        return [level.leaves[level.starts[area] : level.starts[area + 1]] for area in areas]

    if together:
        union = np.unique(np.concatenate([leaves for level, areas in selection for leaves in get_leaves(level, areas)]))
        yield len(spine) - 1, np.array([0, len(union)]), union
        return
    for level, areas in selection:
        if level in spine:
            yield spine.index(level), np.arange(len(areas) + 1), areas
        else:
            leaves = get_leaves(level, areas)
            yield len(spine) - 1, np.cumsum([0, *map(len, leaves)]), np.concatenate([areas[:0], *leaves])
