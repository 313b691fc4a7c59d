"""The factors that the classes of a group share."""

import numpy as np
import pytest

from pipeline.inference.posterior.factors import GroupFactors


def test_each_group_learns_its_concentration_and_only_clustered_ones_are_fixed():
    rng, groups, means = np.random.default_rng(0), np.array([0, 0, 1]), np.full((3, 3000), 0.5, np.float32)
    for expected, is_fixed in (([0.3, 1.0], True), ([5.0, 5.0], False)):
        shapes = np.array(expected)[:, None] * [[1.0], [0.5]]
        counts = rng.poisson(means * rng.gamma(shapes, 1 / shapes, (2, 3000))[groups]).astype(np.float32)
        factors = GroupFactors(rng, groups)
        for _ in range(30):
            exposures = factors.draw_exposures(counts, means, learns=True)
        # At the true means, the Poisson likelihood with these exposures has a score of 0.
        assert (exposures * means).sum(axis=1) == pytest.approx(counts.sum(axis=1), rel=0.1)
        assert np.log(factors.concentrations.values.ravel()) == pytest.approx(
            np.log(expected), abs=0.2 if is_fixed else 0.7
        )
        factors.concentrations.fix_clustered_values()
        factors.concentrations.scale_dispersions(100)
        assert (factors.concentrations.values.max() < 0.1) == is_fixed
