"""Intervals from chains whose stationary distribution is known."""

import numpy as np
import pytest
from scipy.signal import lfilter

import pipeline
from geography import Histogram
from pipeline.inference.posterior.intervals import summarise_histograms, summarise_values

AREA_COUNT, MEAN, DEVIATION = 1000, 500, 30


def simulate_chains(autocorrelation_time):
    """Return true counts [area] and 100 draws of a stationary autoregression with the same distribution."""
    rng, correlation = np.random.default_rng(0), (autocorrelation_time - 1) / (autocorrelation_time + 1)
    innovations = rng.standard_normal((100, AREA_COUNT))
    innovations[1:] *= np.sqrt(1 - correlation**2)
    draws = np.rint(MEAN + DEVIATION * lfilter([1], [1, -correlation], innovations, axis=0)).astype(int)
    return rng.normal(MEAN, DEVIATION, AREA_COUNT), [Histogram.from_dense(draw[:, None]) for draw in draws]


def compute_coverage(true_counts, low, high):
    return ((low <= true_counts) & (true_counts <= high)).mean()


@pytest.mark.parametrize("autocorrelation_time", [1, 5, 40])
def test_coverage_does_not_depend_on_the_autocorrelation_time(autocorrelation_time):
    true_counts, draws = simulate_chains(autocorrelation_time)
    assert 0.87 < compute_coverage(true_counts, *summarise_histograms(draws, 0.9)[2:]) < 0.95


def test_every_route_to_an_interval_allows_for_the_autocorrelation():
    true_counts, draws = simulate_chains(20)
    _, errors, low, high = summarise_histograms(draws, 0.9)
    values = np.array([draw.to_dense().ravel() for draw in draws])
    combined = np.array([pipeline.combine(column, 0 * column, "imputed", 0.9) for column in values.T])
    assert compute_coverage(true_counts, *np.quantile(values, [0.05, 0.95], axis=0)) < 0.83
    assert 0.87 < compute_coverage(true_counts, combined[:, 2], combined[:, 3]) < 0.95
    assert errors == pytest.approx(combined[:, 1], rel=0.01)
    assert np.linalg.norm(combined[:, 0] - true_counts) == pytest.approx(np.linalg.norm(errors), rel=0.1)
    assert summarise_values(values[:, 0], 0.9)[1:] == pytest.approx((low[0], high[0]), abs=2)


def test_independent_imputations_nearly_always_get_rubins_rules_exactly():
    samples = np.random.default_rng(0).normal(size=(200, 50))
    variances = [pipeline.combine(values, np.ones(50), "imputed").standard_error ** 2 for values in samples]
    assert np.isclose(variances, 1 + (1 + 1 / 50) * samples.var(axis=1, ddof=1)).mean() > 0.9
