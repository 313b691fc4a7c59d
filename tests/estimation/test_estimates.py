"""Estimates against the true counts on ill-conditioned problems."""

import numpy as np
import polars as pl
import pytest
from scipy.special import logsumexp
from scipy.stats import nbinom

import pipeline
from pipeline.estimation.prior.negative_binomial import compute_posterior, compute_prior_variance


def create_config(attribute_sizes, **step_settings):
    return {
        "geography": {"levels": ["area"]},
        "attributes": {name: {"values": list(range(size))} for name, size in attribute_sizes.items()},
        "tables": {"total": "total", "a": "a"},
        "protect": [{"method": "topdown", **step_settings}],
    }


def run_on_uniform_records(output_directory, area_count, person_count, attribute_sizes, **step_settings):
    generator = np.random.default_rng(0)
    sizes = {"area": area_count} | attribute_sizes
    records = pl.DataFrame({name: generator.integers(size, size=person_count) for name, size in sizes.items()})
    config, areas = create_config(attribute_sizes, **step_settings), pl.DataFrame({"area": range(area_count)})
    return pipeline.run(config, output_directory, data=records, geography=areas, seed=1)


@pytest.mark.parametrize(("person_count", "rho", "max_error"), [(20, 100, 1), (2000, 1, 6)])
@pytest.mark.slow
def test_the_total_of_a_wide_schema_is_accurate(tmp_path, person_count, rho, max_error):
    release = run_on_uniform_records(tmp_path, 2, person_count, {"a": 100, "b": 50, "c": 20}, rho=rho)
    assert release.table("total")["count"][0] == pytest.approx(person_count, abs=max_error)


def test_the_total_is_accurate_where_margins_are_measured_far_better_than_cells(tmp_path):
    levels = {
        "nation": {"weight": 1, "queries": {"total": 1, "a": 1}},
        "area": {"weight": "0.0001", "queries": {"a * b": 1}},
    }
    release = run_on_uniform_records(tmp_path, 4, 400_000, {"a": 40, "b": 50}, rho=2, estimator="pooled", levels=levels)
    assert release.table("total")["count"][0] == pytest.approx(400_000, abs=4)
    assert release.notes == []


@pytest.mark.parametrize("sigma", [60, 300, 2000])
@pytest.mark.parametrize("standardised_measurement", [-2, 0, 1, 4])
@pytest.mark.parametrize(("rate", "log_variance"), [(5, 3), (500, 0.3), (500, 1), (3000, 3)])
def test_the_posterior_under_large_noise_equals_the_full_sum(sigma, standardised_measurement, rate, log_variance):
    variance, counts = compute_prior_variance(rate, 2.0, log_variance), np.arange(30_000)
    measurement = sigma * standardised_measurement
    log_weights = nbinom.logpmf(counts, rate**2 / (variance - rate), rate / variance)
    log_weights += counts * (measurement - counts / 2) / sigma**2
    probabilities = np.exp(log_weights - logsumexp(log_weights))
    mean = probabilities @ counts
    standard_deviation = (probabilities @ (counts - mean) ** 2) ** 0.5
    actual = compute_posterior(sigma**-2.0, measurement / sigma**2, float(rate), variance, True)
    assert actual[0] == pytest.approx(mean, abs=0.1 * standard_deviation)
    assert actual[1] ** 0.5 == pytest.approx(standard_deviation, rel=0.1)
    assert actual[2] == pytest.approx(logsumexp(log_weights), abs=0.1)


@pytest.mark.parametrize(("rho", "max_ratio"), [("0.00000005", 0.8), ("0.0000005", 1.25), ("0.000002", 1.25)])
def test_the_default_estimator_is_comparable_to_pooled_at_tiny_rho(tmp_path, rho, max_ratio):
    areas = pl.DataFrame({"area": range(12)})
    counts = areas.join(pl.DataFrame({"a": range(6)}), how="cross").with_columns(count=600)
    errors = {"bayes": 0, "pooled": 0}
    for estimator in errors:
        config = create_config({"a": 6}, rho=rho, estimator=estimator) | {"data": {"count": "count"}}
        config["invariants"] = {"exact": [{"level": "nation", "query": "total"}]}
        for seed in range(12):
            release = pipeline.run(config, tmp_path / f"{estimator}{seed}", data=counts, geography=areas, seed=seed)
            totals = release.table("total").filter(level="area")["count"].cast(int)
            errors[estimator] += (totals - 3600).abs().sum() + 3600 * (len(areas) - len(totals))
    assert errors["bayes"] < max_ratio * errors["pooled"]
