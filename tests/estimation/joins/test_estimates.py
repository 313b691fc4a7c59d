"""Pooling against generalised least squares, and rounding against its margins."""

from itertools import product

import numpy as np
import polars as pl
import pytest
from scipy import sparse

from geography import build_hierarchy
from pipeline.estimation.joins.members import MemberBounds, repair_subsets, round_members
from pipeline.estimation.joins.pooling import NoisyCounts, estimate_area_sets, pool_descendants
from pipeline.estimation.joins.rounding import round_allocations

AREAS = pl.DataFrame({"state": list("aaaabb"), "county": list("cccdee"), "tract": list("uvwxyz")})


@pytest.mark.parametrize("depths", [(0, 1, 2, 3), (1, 3), (3,), (0, 2)])
def test_every_set_of_areas_has_the_generalised_least_squares_estimate(depths):
    hierarchy, _ = build_hierarchy(AREAS, AREAS.columns, [])
    rng, finest = np.random.default_rng(0), hierarchy.spine[depths[-1]]
    levels = {depth: hierarchy.spine[depth] for depth in depths}
    measurements = {
        depth: NoisyCounts(rng.normal(50, 9, (2, len(level))), rng.uniform(1, 9, len(level)))
        for depth, level in levels.items()
    }
    matrix = np.vstack(
        [np.eye(len(level))[level.map_leaves_to_areas()[finest.starts[:-1]]].T for level in levels.values()]
    )
    values, variances = (np.hstack(arrays) for arrays in zip(*measurements.values(), strict=True))
    covariance = np.linalg.inv(matrix.T / variances @ matrix)
    sets = np.array(list(product([0.0, 1.0], repeat=len(finest))))
    actual = estimate_area_sets(hierarchy, pool_descendants(hierarchy, measurements), sparse.csr_array(sets))
    assert actual.values == pytest.approx(values / variances @ matrix @ covariance @ sets.T)
    assert actual.variances == pytest.approx(np.diag(sets @ covariance @ sets.T))


def test_rounding_keeps_the_persons_and_meets_bounds_that_the_fit_violates():
    rng = np.random.default_rng(1)
    feasible = rng.poisson(1.5, (4, 3, 300))
    sizes, persons = feasible.sum(axis=1), feasible.sum(axis=0)
    lower, upper = np.maximum(sizes - rng.integers(0, 2, sizes.shape), 0), sizes + rng.integers(0, 2, sizes.shape)
    fit = rng.random(feasible.shape)
    counts = round_allocations(fit * persons / fit.sum(axis=0), persons, lower, upper, np.ones((4, 3), bool))
    assert counts.min() == 0
    assert (counts.sum(axis=0) == persons).all()
    assert ((lower <= counts.sum(axis=1)) & (counts.sum(axis=1) <= upper)).all()


def test_rounding_errors_do_not_accumulate_over_areas():
    fit = np.tile(np.array([0.6, 0.3, 0.1])[:, None, None], 1000)
    lower, upper = np.zeros((3, 1000), np.int64), np.ones((3, 1000), np.int64)
    counts = round_allocations(fit, upper[:1], lower, upper, np.ones((3, 1), bool))
    assert counts.sum(axis=(1, 2)) == pytest.approx([600, 300, 100], abs=1)


def test_feasible_bounds_on_subsets_of_members_are_met():
    """The bounds are the sums of a random table, which has householders, spouses, children and others."""
    rng = np.random.default_rng(2)
    feasible, fit = rng.poisson(1.5, (5, 4, 200)), rng.random((5, 4, 200))
    persons, masks = feasible.sum(axis=0), np.array([[1, 1, 1, 1], [1, 0, 0, 0], [0, 1, 0, 0], [0, 1, 1, 0]], bool)
    sums = [feasible[:, mask].sum(axis=1) for mask in masks]
    sizes, householders, *subsets = map(MemberBounds, masks, sums, sums, strict=True)
    fit *= persons / fit.sum(axis=0)
    counts = round_members(fit, persons, sizes, householders, np.ones((5, 4), bool))
    repair_subsets(counts, fit, [sizes, householders], subsets)
    assert (counts == feasible).all()
