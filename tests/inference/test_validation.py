"""The validation run: its sensitivity, its result, and its entry in the ledger."""

from fractions import Fraction
from itertools import product

import numpy as np
import polars as pl
import pytest

import pipeline
from benchmarks import corrections as cases
from pipeline.api.validation import fit_subset
from pipeline.privacy.guarantee import DEFAULT_DELTA, Guarantee
from pipeline.privacy.keys import Key
from pipeline.privacy.subsampling import SubsampleMechanism

STEPS = [{"method": "synthesise", "columns": ["outcome"], "leaf": 1000, "copies": 2}]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """A publishable release whose leaves are too coarse for the slope of 0.5, with its ledger."""
    generator, directory = np.random.default_rng(0), tmp_path_factory.mktemp("validation")
    amount = generator.normal(40, 10, 4000).round()
    columns = {"amount": amount, "outcome": (0.5 * amount + generator.normal(0, 5, 4000)).round(2)}
    records = pl.DataFrame(columns | {"treated": np.arange(4000) % 2, "takes_up": (np.arange(4000) < 50) * 1})
    records = records.with_columns(town=pl.lit("t"))
    config = cases.make_record_config(records, STEPS)
    config["output"]["unprotected_columns"] = ["amount"]
    sources = {"data": records, "geography": cases.ONE_AREA, "ledger": directory / "ledger.json"}
    pipeline.run(config, directory / "out", **sources)
    return directory / "out", sources | {"config": config}


def test_one_changed_record_moves_the_sums_by_at_most_the_sensitivity():
    mechanism = SubsampleMechanism(Guarantee(Fraction(1, 2), DEFAULT_DELTA), value_count=2, subset_count=3)
    sums = {}
    for records in product([-1e9, 0, 1e9, np.inf], repeat=4):

        def compute_statistic(indices, records=records):
            return np.array([sum(records[i] for i in indices), -max((records[i] for i in indices), default=np.nan)])

        sums[records] = mechanism.sum_statistics(compute_statistic, 4, Key.from_seed(0))
    datasets, values = np.array(list(sums)), np.array(list(sums.values()))
    changes = (values[:, None] - values)[(datasets[:, None] != datasets).sum(axis=2) == 1]
    assert (changes**2).sum(axis=1).max() == mechanism.mechanism.sensitivity.l2_squared == mechanism.mechanism.variance


def test_means_get_the_stated_noise():
    mechanism = SubsampleMechanism(Guarantee(Fraction(2000), DEFAULT_DELTA), value_count=2000, subset_count=10)
    means = mechanism.measure_means(lambda _: np.full(2000, 0.5), 100, Key.from_seed(0))
    assert (means.mean(), means.var()) == pytest.approx((0.5, mechanism.noise_variance), rel=0.1)


def test_validation_detects_a_slope_that_synthesis_missed(inputs):
    release, options = inputs
    result = pipeline.validate_model(release, "outcome ~ amount + treated", rho=1, seed=0, confidence=0.999, **options)
    slope = result.rows.row(1, named=True)
    assert slope["synthetic"] < slope["low"] < 0.5 < slope["high"]
    assert (slope["agrees"], result.rows["agrees"][2], result.diagnostics["publishable"]) == (False, True, 0)
    assert pipeline.fit_regression(release, "outcome ~ amount + treated").rows["estimate"][1] == pytest.approx(
        slope["synthetic"], abs=1e-3
    )


def test_subset_fit_is_the_jackknife_at_its_own_gram_matrix_and_0_if_unidentified():
    generator = np.random.default_rng(0)
    columns, outcome = np.column_stack([np.ones(12), generator.lognormal(size=12)]), generator.normal(size=12)
    deleted = [np.linalg.lstsq(np.delete(columns, i, 0), np.delete(outcome, i))[0] for i in range(12)]
    expected = 12 * np.linalg.lstsq(columns, outcome)[0] - 11 * np.mean(deleted, axis=0)
    assert fit_subset(columns, outcome, np.linalg.inv(columns.T @ columns)) == pytest.approx(expected)
    for unidentified in (columns[:0], columns[:1], np.ones((12, 2))):
        assert fit_subset(unidentified, outcome[: len(unidentified)], np.eye(2)).tolist() == [0, 0]


def test_subset_fit_is_exactly_unbiased_for_a_nonlinear_mean_at_the_expected_gram_matrix():
    # The model has no constant, so that every leave-one-out fit of every possible subset is identified.
    generator, size = np.random.default_rng(0), 4
    amounts = generator.lognormal(size=6)
    columns, outcome = amounts[:, None], np.sqrt(amounts)
    inverse_gram = np.linalg.inv(columns.T @ columns * size / len(amounts))
    subsets = np.array(list(product(range(len(amounts)), repeat=size)))
    fits = [fit_subset(columns[indices], outcome[indices], inverse_gram) for indices in subsets]
    assert np.mean(fits, axis=0) == pytest.approx(np.linalg.lstsq(columns, outcome)[0], rel=1e-9)


def test_validation_has_the_whole_file_slope_of_a_nonlinear_mean(tmp_path):
    records = cases.generate_validation_records(np.random.default_rng(0), 10_000, is_linear=False)
    result = cases.validate_records(records, tmp_path, seed=0, rho=1000)
    expected = cases.fit_naive_slope(records["outcome"], records["amount"])
    assert result.rows["low"][1] < expected < result.rows["high"][1]


def test_validation_is_charged_and_refused_beyond_the_granted_budget(inputs, tmp_path):
    release, options = inputs
    with pytest.raises(pipeline.InputError, match=r'write total_rho = "0\.1"'):
        pipeline.validate_model(release, "outcome ~ amount", **options)
    options = options | {"config": options["config"] | {"data": {"total_rho": "0.25"}}}
    with pytest.raises(pipeline.InputError, match="has no release of these records"):
        pipeline.validate_model(release, "outcome ~ amount", **options | {"ledger": tmp_path / "other.json"})
    results = [pipeline.validate_model(release, "outcome ~ amount", **options) for _ in range(2)]
    assert [result.diagnostics["total_rho"] for result in results] == [0.1, 0.2]
    with pytest.raises(pipeline.InputError, match=r'write total_rho = "0\.3"'):
        pipeline.validate_model(release, "outcome ~ amount", **options)
    assert pipeline.spending(options["ledger"]).select("method", "spent").rows() == [
        ("synthesise", "0"),
        ("validation of outcome ~ amount", "0.1"),
        ("validation of outcome ~ amount", "0.2"),
    ]
    assert (
        pipeline.run(out=tmp_path / "repeat", **options)
        .public_use()
        .equals(pipeline.Release.open(release).public_use())
    )


def test_rare_category_is_refused_from_the_synthetic_file_alone(inputs):
    with pytest.raises(pipeline.InputError, match="200 synthetic records for each coefficient, and in each category"):
        pipeline.validate_model(inputs[0], "outcome ~ takes_up", config="missing.toml")
