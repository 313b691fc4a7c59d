"""Corrections of heaped, skewed and heteroskedastic amounts. benchmarks/corrections.py has the long simulations."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy import stats

import pipeline
from benchmarks import corrections as cases
from pipeline.inference.corrections.public_use import PublicUseFile, Variable
from pipeline.inference.corrections.regression import solve_moments


@pytest.fixture(scope="module")
def records():
    records = cases.generate_irregular_records(np.random.default_rng(0), 6000)
    return records.with_columns(banded=pl.col("split") // 10 * 10, limited="rounded", hidden="rounded")


@pytest.fixture(scope="module")
def public(tmp_path_factory, records):
    steps = [
        *cases.IRREGULAR_STEPS,
        {"method": "recode", "amounts": {"banded": {"round": cases.BANDS}, "limited": {"top": 43}}},
        {"method": "split_sample", "amounts": {"limited": {"width": 20, "splits": 4}}},
        {"method": "amount_noise", "amounts": {"hidden": {"add": 70}}},
    ]
    return cases.release_records(records, steps, tmp_path_factory.mktemp("records"), seed=0).public


def test_split_sampling_of_heaped_amounts_is_unbiased(public, records):
    mean = pipeline.fit_regression(public, "split ~ 1").rows.row(0, named=True)
    assert mean["estimate"] == pytest.approx(records["split"].mean(), abs=0.25)  # half of the resolution is 2.5
    assert mean["high"] - mean["low"] < 0.6


def test_distribution_of_a_dithered_amount_has_bounds_around_a_heap(public, records):
    row = pipeline.estimate_distribution(public, "split", [40]).rows.row(0, named=True)
    assert row["estimate"] is None
    assert row["lower_bound"] < (records["split"] < 40).mean() < (records["split"] <= 40).mean() < row["upper_bound"]


def test_smooth_distribution_has_no_estimate_near_a_top_code(public):
    far, near = pipeline.estimate_distribution(public, "limited", [32, 40], smooth=True).rows["estimate"]
    assert far == pytest.approx(stats.norm.cdf(32, 40, 10), abs=0.03)
    assert near is None


@pytest.mark.parametrize(
    ("function", "formula", "index", "assumption"),
    [
        ("fit_regression", "heaped_outcome ~ heaped_rounded", 1, "smooth"),
        ("fit_regression", "undithered ~ 1", 0, "smooth"),
        ("fit_interval_regression", "banded ~ 1", 0, "assume_normal"),
    ],
)
def test_interval_allows_for_heaping_unless_it_is_assumed_absent(public, records, function, formula, index, assumption):
    truth = 2 if index else records[formula.split()[0]].mean()
    for is_assumed in (False, True):
        rows = getattr(pipeline, function)(public, formula, confidence=0.99, **{assumption: is_assumed}).rows
        assert (rows["low"][index] <= truth <= rows["high"][index]) != is_assumed


def test_bounds_for_heaped_amounts_contain_the_estimate_and_attain_the_truth(public, records):
    slope = pipeline.fit_regression(public, "heaped_outcome ~ heaped_rounded").rows.row(1, named=True)
    expected = cases.fit_naive_slope(records["heaped_outcome"], records["heaped_rounded"])
    assert slope["lower_bound"] == pytest.approx(expected, abs=1e-3)
    assert slope["low"] < slope["lower_bound"] < slope["estimate"] <= slope["upper_bound"] < slope["high"]
    assert "lower_bound" not in pipeline.fit_regression(public, "outcome ~ rounded", smooth=True).rows


def test_interval_regression_recovers_the_scale_under_dither_and_a_top_code_between_edges(public, records):
    rows = pipeline.fit_interval_regression(public, "limited ~ 1").rows
    assert rows["estimate"].to_list() == pytest.approx([records["limited"].mean(), records["limited"].std()], abs=0.3)


def test_interval_regression_refuses_unequal_variances(public):
    with pytest.raises(pipeline.InputError, match=r"not normal with one variance.*assume_normal=True"):
        pipeline.fit_interval_regression(public, "top_coded ~ treated")


def test_term_whose_variation_the_noise_hides_is_refused(public):
    with pytest.raises(pipeline.InputError, match="the noise in hidden hides its true variation"):
        pipeline.fit_regression(public, "outcome ~ hidden")


def test_intervals_cover_in_small_samples_of_a_skewed_term(public):
    file, covered_count = PublicUseFile.from_release(public, ["skewed"]), 0
    shuffled = file.rows[np.random.default_rng(0).permutation(len(file.rows))]
    for rows in shuffled.with_columns(outcome=pl.col("skewed") * (2 + (pl.col("outcome") - 80) / 40)).iter_slices(40):
        sample = replace(file, steps=[], rows=rows)
        fit = solve_moments(rows["outcome"].to_numpy(), [sample.get_variable("skewed")], sample)
        *_, low, high = sample.build_rows(fit.names, fit.coefficients, fit.influences, 0.9).row(1)
        covered_count += low <= 2 <= high
    assert 0.85 <= covered_count / 150 <= 0.95


def test_multiplicative_noise_on_a_dominant_record_leaves_no_bias(public):
    file, log_variance = PublicUseFile.from_release(public, ["skewed"]), 0.02
    assert file.get_variable("skewed").log_variance == pytest.approx(np.log1p(0.3**2))
    # Only the last amount is not 0, so Gauss-Hermite quadrature gives the expectation over the noise.
    sample, amounts = replace(file, rows=file.rows.head(40)), np.append(np.zeros(39), 10)
    nodes, probabilities = np.polynomial.hermite_e.hermegauss(15)
    slopes = []
    for node in nodes:
        values = amounts[:, None] * np.exp(np.sqrt(log_variance) * node - log_variance / 2)
        variable = Variable(["x"], values, values**2 / np.exp(log_variance), log_variance)
        slopes.append(solve_moments(2 * amounts, [variable], sample).coefficients[1])
    assert np.average(slopes, weights=probabilities) == pytest.approx(2, abs=0.01)  # uncorrected, it is 2.08


@pytest.mark.parametrize("has_households", [False, True])
def test_simulated_bias_of_another_error_matches_the_jackknife(public, has_households):
    rng, file = np.random.default_rng(0), PublicUseFile.from_release(public, ["skewed"])
    rows = pl.DataFrame({"household" if has_households else "index": np.arange(400) // 2})
    sample, (first, second) = replace(file, rows=rows), rng.normal(size=(2, 400, 1))
    noisy = second + rng.normal(0, 0.8, second.shape)
    exact, additive = Variable(["x"], first, first**2), Variable(["z"], noisy, noisy**2 - 0.8**2)
    multiplied = Variable(["x"], first, first**2 / np.exp(1e-6), 1e-6)
    outcome = (first + 2 * second)[:, 0]
    expected, actual = (solve_moments(outcome, [term, additive], sample).coefficients for term in (exact, multiplied))
    assert actual == pytest.approx(expected, abs=1e-3)  # the correction is about 0.02
