"""The kernels' random variates against their distributions."""

import numpy as np
import pytest
from scipy import stats

from pipeline.inference.posterior.variates import draw_gammas


@pytest.mark.parametrize("shape", [0.2, 1.0, 4.5, 1e6])  # the last shows the normal variates, with their tails
def test_gamma_variates_have_the_quantiles_of_their_distribution(shape):
    size, probabilities = 400_000, np.array([1e-4, 1e-3, 0.02, 0.2, 0.5, 0.8, 0.98, 0.999, 0.9999])
    values = np.sort(draw_gammas(np.full(size, shape), np.ones(1, np.uint64)))
    shares = np.searchsorted(values, stats.gamma.ppf(probabilities, shape)) / size
    assert (np.abs(shares - probabilities) < 4 * np.sqrt(probabilities * (1 - probabilities) / size)).all()


def test_a_shape_of_0_gives_0():
    assert draw_gammas(np.zeros((2, 3)), np.ones(1, np.uint64)).tolist() == [[0] * 3] * 2
