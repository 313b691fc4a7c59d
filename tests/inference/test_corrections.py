"""Corrections for the classical methods. benchmarks/corrections.py has the long simulations of the same cases."""

from dataclasses import replace
from itertools import product

import numpy as np
import polars as pl
import pytest
from scipy import stats

import pipeline
from benchmarks import corrections as cases
from pipeline.inference.corrections.inequalities import MeanInequalities
from pipeline.inference.corrections.public_use import PublicUseFile
from pipeline.methods.microdata.recode import AmountRecoding
from pipeline.privacy.keys import Key
from pipeline.release.executor import apply_steps
from pipeline.release.inputs import ReleaseInputs
from pipeline.runtime.progress import Progress
from pipeline.runtime.workers import Resources
from pipeline.steps.protocols import StepContext
from pipeline.storage.public_use import create_column


@pytest.fixture(scope="module")
def records():
    return cases.generate_records(np.random.default_rng(0), 20_000)


@pytest.fixture(scope="module")
def release(tmp_path_factory, records):
    return cases.release_records(records, cases.RECORD_STEPS, tmp_path_factory.mktemp("records"), seed=0)


def test_each_naive_estimate_is_biased_and_each_correction_is_near_the_truth(release):
    outcomes = list(cases.correct_records(release))
    assert len(outcomes) == 14
    for case, truth, naive, _, low, high in outcomes:
        margin = 0.75 * (high - low)  # widens a 90% interval to about 4 standard errors
        assert case.startswith("bounds") or not low <= naive <= high, case  # bounds contain the midpoints' estimate
        assert low - margin <= truth <= high + margin, case


def test_intervals_cover_in_disjoint_samples(tmp_path, release, monkeypatch):
    """The real steps protect one large population, whose disjoint parts are the replicates."""
    replicate_count, size = 100, 1500
    population = cases.generate_records(np.random.default_rng(1), replicate_count * size)
    config = cases.make_record_config(population, cases.RECORD_STEPS)
    inputs, context = (
        ReleaseInputs.from_config(config, cases.ONE_AREA),
        StepContext(tmp_path, tmp_path, Resources(1), Progress()),
    )
    (protected,) = apply_steps(inputs.steps, inputs.read_dataset(population), Key.from_seed(0), context).records
    rows = pl.DataFrame(
        {name: create_column(inputs.design, protected, name) for name in config["output"]["public_use"]}
    )
    file, results = PublicUseFile.from_release(release.public, ["outcome"]), []
    for sample in rows.cast({pl.Enum: pl.String}).iter_slices(size):
        monkeypatch.setattr(PublicUseFile, "from_release", lambda *_, part=sample, **__: replace(file, rows=part))
        estimates = [
            pipeline.fit_regression("", "outcome ~ multiplied").rows[1],
            pipeline.fit_regression("", "group_outcome ~ group").rows[2],
            pipeline.fit_discontinuity("", "jump_outcome", "score", cutoff=0, bandwidth=8).rows,
        ]
        results.append(pl.concat(estimates).with_columns(truth=pl.Series([2, 10, 10])))
    errors = pl.col("estimate") - pl.col("truth")
    summary = (
        pl.concat(results)
        .group_by("term")
        .agg(
            bias_in_errors=errors.mean() / errors.std() * replicate_count**0.5,
            coverage=pl.col("truth").is_between("low", "high").mean(),
        )
    )
    assert summary["bias_in_errors"].abs().max() < 3
    assert 0.85 <= summary["coverage"].mean() <= 0.95


def test_regression_of_unperturbed_variables_is_least_squares(release, records):
    rows = pipeline.fit_regression(release.public, "outcome ~ group_outcome").rows
    expected = stats.linregress(records["group_outcome"], records["outcome"])
    assert rows["estimate"].to_list() == pytest.approx([expected.intercept, expected.slope])
    assert rows["standard_error"][1] == pytest.approx(expected.stderr, rel=0.03)


def test_interval_regression_matches_the_censored_normal_fit_of_scipy(release):
    values = release.public_use()["top_coded"].to_numpy()
    data = stats.CensoredData(values[values < 52], right=np.full((values == 52).sum(), 51.995))
    rows = pipeline.fit_interval_regression(release.public, "top_coded ~ 1", assume_normal=True).rows
    assert rows["estimate"].to_list() == pytest.approx(stats.norm.fit(data), rel=1e-4)
    rows = pipeline.fit_interval_regression(release.public, "log(top_coded) ~ 1", assume_normal=True).rows
    data = stats.CensoredData(np.log(values[values < 52]), right=np.full((values == 52).sum(), np.log(51.995)))
    assert rows["estimate"].to_list() == pytest.approx(stats.norm.fit(data), rel=1e-3)


def test_distribution_is_the_empirical_one_at_a_band_edge_and_bounded_inside_a_band(release, records):
    edge, inside = pipeline.estimate_distribution(release.public, "banded", [40, 45]).rows.rows(named=True)
    share = (records["banded"] < 40).mean()
    assert edge["estimate"] == pytest.approx(share)
    assert edge["standard_error"] == pytest.approx((share * (1 - share) / len(records)) ** 0.5, rel=1e-3)
    assert inside["estimate"] is None
    assert (inside["lower_bound"], inside["upper_bound"]) == pytest.approx((share, (records["banded"] < 50).mean()))


def test_distribution_after_split_sampling_is_that_of_the_subsample_with_an_edge_there(release):
    subsample = release.public_use().filter(pl.col("split") % 20 == 0)["split"]
    estimate = pipeline.estimate_distribution(release.public, "split", [30], smooth=True).rows["estimate"].item()
    assert estimate == pytest.approx((subsample < 30).mean(), abs=1e-3)


def test_bounds_on_a_mean_are_the_means_of_the_band_ends(release, records):
    starts = (records["banded"] // 10 * 10).clip(upper_bound=50)
    row = pipeline.bound_regression(release.public, "banded ~ 1", limits=(0, 100)).rows.row(0, named=True)
    expected = starts.mean(), np.where(starts == 50, 100, starts + 9.99).mean()
    assert (row["lower_bound"], row["upper_bound"]) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("settings", [{"round": "census"}, {"round": 10, "top": 95, "bottom": -20}, {"top": 7}])
def test_interval_of_a_recoded_value_is_its_preimage(settings):
    recoding, amounts = AmountRecoding.from_mapping(settings), np.arange(-1200.0, 1201)
    published = recoding.recode_amounts(amounts, None)
    lower, upper = recoding.describe_error(0).find_intervals(published, published)
    is_same = published[:, None] == published
    assert lower.clip(min=-1200).tolist() == amounts[is_same.argmax(axis=1)].tolist()
    assert upper.clip(max=1200).tolist() == amounts[::-1][is_same[:, ::-1].argmax(axis=1)].tolist()


def test_top_coding_before_split_sampling_in_a_weighted_sample(tmp_path, records):
    steps = [
        {"method": "sample", "rate": "0.5"},
        {"method": "recode", "amounts": {"top_coded": {"top": 55}}},
        {"method": "split_sample", "amounts": {"top_coded": {"width": 10}}},
    ]
    records = records.select("town", "treated", "top_coded")
    config = cases.make_record_config(records, steps)
    config["output"]["public_use"].append("weight")
    pipeline.run(config, tmp_path, data=records, geography=cases.ONE_AREA, seed=0)
    with pytest.raises(pipeline.InputError, match=r"top_coded, after recode: .*keep_limits=True"):
        pipeline.fit_regression(tmp_path, "top_coded ~ treated")
    rows = pipeline.fit_regression(tmp_path, "top_coded ~ treated", keep_limits=True, confidence=0.999).rows
    assert (
        rows["low"][1]
        < cases.fit_naive_slope(records["top_coded"].clip(upper_bound=55), records["treated"])
        < rows["high"][1]
    )
    rows = pipeline.fit_interval_regression(tmp_path, "top_coded ~ treated", confidence=0.999).rows
    assert rows["low"][1] < 10 < rows["high"][1]


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        ("fit_regression", ["outcome"], "is incomplete"),
        ("fit_regression", ["outcome ~ grup"], "Did you mean 'group'"),
        ("fit_regression", ["group ~ outcome"], "has 3 categories"),
        ("fit_regression", ["outcome ~ outcome"], "uses outcome twice"),
        ("fit_regression", ["top_coded ~ treated"], "records are top-coded or bottom-coded"),
        ("fit_interval_regression", ["added ~ treated"], "after amount_noise: its error is random"),
        ("fit_interval_regression", ["banded ~ group"], "group was perturbed"),
        ("fit_interval_regression", ["log(jump_outcome) ~ 1"], "of 0 or less"),
        ("estimate_distribution", ["randomly_rounded", [1]], "its error is random"),
        ("bound_regression", ["banded ~ treated"], "has an open band"),
        ("bound_regression", ["outcome ~ treated"], "no amount of the formula was banded"),
        ("bound_regression", ["outcome ~ banded + jump_outcome"], "must be categorical"),
        ("bound_suppressed_cells", ["total"], "needs exact tables from suppress"),
        ("estimate_counts", ["total"], "needs noise or topdown alone"),
    ],
)
def test_request_that_the_release_cannot_support_is_refused(release, function, arguments, message):
    with pytest.raises(pipeline.InputError, match=message):
        getattr(pipeline, function)(release.public, *arguments)


def test_discontinuity_needs_a_running_variable_that_is_sometimes_true(release):
    with pytest.raises(pipeline.InputError, match="changed the amount added in every record"):
        pipeline.fit_discontinuity(release.public, "outcome", "added", cutoff=40, bandwidth=5)
    with pytest.raises(pipeline.InputError, match="fewer than 2 values within the bandwidth"):
        pipeline.fit_discontinuity(release.public, "outcome", "score", cutoff=7, bandwidth=5)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (
            {"method": "permanent_noise", "amount": "outcome", "min_distortion": 0.1, "max_distortion": 0.2},
            "does not publish the parameters of permanent_noise",
        ),
        ({"method": "k_anonymity", "k": 3, "keys": ["treated"]}, "k_anonymity hides values and drops records"),
    ],
)
def test_step_without_a_public_error_model_is_refused(tmp_path, records, step, message):
    config = cases.make_record_config(records := records[:50].select("town", "treated", "outcome"), [step])
    config["attributes"]["treated"]["other"] = "hidden"
    pipeline.run(config, tmp_path, data=records, geography=cases.ONE_AREA, seed=0)
    with pytest.raises(pipeline.InputError, match=message):
        pipeline.fit_regression(tmp_path, "outcome ~ treated")


def test_limit_of_two_binding_inequalities_is_the_one_sided_normal_limit():
    """The greatest slope is (80 - 40) / (40 - 20), whose standard error is 0.1 sqrt(2) / 20."""
    cells, means = np.array([[1.0, 10, 20], [1, 40, 50]]), np.array([40.0, 80])
    bound, limit = -MeanInequalities(cells, means, 0.01 * np.eye(2), 1).project_set(1, -1, 0.9, 0)
    assert (np.array([bound, limit]) - 2) / (0.1 * 2**0.5 / 20) == pytest.approx([0, stats.norm.ppf(0.9)], abs=0.05)


def test_bound_is_linear_in_the_means_where_more_inequalities_bind_than_there_are_coefficients():
    """Opposite errors then give opposite errors of the bound, so that it is unbiased."""
    cells, means = np.array([[1.0, 10, 20], [1, 20, 30], [1, 30, 40], [1, 40, 50]]), np.array([40.0, 60, 60, 80])
    errors = np.array([0.05, 0.1, -0.08, 0.02])
    programs = (MeanInequalities(cells, means + sign * errors, 0.01 * np.eye(4), 1) for sign in (1, -1))
    first, second = (-program.project_set(1, -1, 0.9, program.least_slack + 0.1)[0] - 2 for program in programs)
    assert abs(first) > 1e-3
    assert first == pytest.approx(-second, abs=1e-7)


def test_distribution_has_an_interval_where_no_record_is_below(release, records):
    row = pipeline.estimate_distribution(release.public, "outcome", [-1000]).rows.row(0, named=True)
    assert (row["estimate"], row["low"]) == pytest.approx((0, 0), abs=1e-12)
    assert row["high"] == pytest.approx(stats.binomtest(0, len(records)).proportion_ci(0.9, "wilson").high)


@pytest.fixture
def select_rows(release, monkeypatch):
    """Make the corrections read the result of a function of the file's rows."""
    file = PublicUseFile.from_release(release.public, ["outcome"])
    return lambda select: monkeypatch.setattr(
        PublicUseFile, "from_release", lambda *_, **__: replace(file, rows=select(file.rows))
    )


@pytest.mark.parametrize(
    ("select", "formula", "message"),
    [
        (lambda rows: rows.head(12), "outcome ~ 1", "the file has an effective sample size of 12"),
        (lambda rows: rows.with_columns(weight=1 + 10**6 * (pl.row_index() < 5)), "outcome ~ 1", "size of 5"),
        (lambda rows: rows.with_columns(household=pl.row_index() % 8), "outcome ~ 1", "size of 8"),
        (
            lambda rows: rows.with_columns(treated=(pl.row_index() < 2).cast(int).cast(str)),
            "outcome ~ treated",
            "treated = 1 has an effective sample size of 2",
        ),
    ],
)
def test_too_few_effective_records_are_refused(select_rows, select, formula, message):
    select_rows(select)
    with pytest.raises(pipeline.InputError, match=message):
        pipeline.fit_regression("", formula)


def test_fuzzy_design_with_a_weak_first_stage_is_refused(release):
    with pytest.raises(pipeline.InputError, match="F statistic below 10"):
        pipeline.fit_discontinuity(release.public, "outcome", "score", cutoff=0, bandwidth=8, treatment="treated")


@pytest.mark.parametrize(
    ("steps", "data", "message"),
    [
        (
            [
                {"method": "amount_noise", "amounts": {"outcome": {"add": 10}}},
                {"method": "recode", "amounts": {"outcome": {"top": 90}}},
            ],
            {},
            "If no earlier step changed the amount",
        ),
        ([{"method": "sample", "rate": "0.5", "unit": "households"}], {"household": "id"}, "sampled by household"),
        ([{"method": "sample", "rate": "0.5"}], {"weight": "id"}, "sampled by weight"),
    ],
)
def test_release_that_would_give_a_wrong_interval_is_refused(tmp_path, records, steps, data, message):
    config = cases.make_record_config(records := records[:200].select("town", "treated", "outcome"), steps)
    records = records.with_columns(id=pl.row_index() // 2 + 1)
    pipeline.run(config | {"data": data}, tmp_path, data=records, geography=cases.ONE_AREA, seed=0)
    with pytest.raises(pipeline.InputError, match=message):
        pipeline.fit_regression(tmp_path, "treated ~ outcome", keep_limits=True)


def test_suppressed_cell_bounds_equal_those_from_enumerating_every_table(tmp_path):
    counts = np.array([[[1, 5, 9], [4, 6, 12], [20, 11, 8]]])
    tables = {"cells": {"query": "row * column", "levels": ["town"], "margins": True}}
    release = cases.release_counts(counts, tmp_path, {"method": "suppress"}, tables=tables)
    rows = pipeline.bound_suppressed_cells(tmp_path, "cells").rows
    assert rows.select("row", "column").equals(
        release.table("cells").filter(pl.col("count").is_null())["row", "column"]
    )
    nulls = (rows["row"].cast(int).to_numpy(), rows["column"].cast(int).to_numpy())
    candidates = np.array(list(product(range(22), repeat=len(rows))))
    filled = np.repeat(counts, len(candidates), axis=0)
    filled[:, *nulls] = candidates
    feasible = candidates[np.all([(filled.sum(axis) == counts.sum(axis)).all(axis=1) for axis in (1, 2)], axis=0)]
    assert (rows["low"].to_list(), rows["high"].to_list()) == (feasible.min(0).tolist(), feasible.max(0).tolist())
