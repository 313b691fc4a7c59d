"""The default estimator against reference implementations, and its prior against the generating parameters."""

import pickle

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logsumexp
from scipy.stats import nbinom

import pipeline
from pipeline.estimation import tree
from pipeline.estimation.batch import Batch
from pipeline.estimation.prior.gaussian import build_dense_precision
from pipeline.estimation.prior.negative_binomial import compute_posterior, compute_prior_variance
from pipeline.estimation.prior.posterior import Posterior
from pipeline.estimation.prior.state import MEAN, VARIANCE


@settings(max_examples=300)
@given(
    st.sampled_from([0.7, 2, 5, 12]),
    st.integers(-10, 300),
    st.sampled_from([0.01, 0.3, 4, 60]),
    st.sampled_from([0.02, 0.5, 3]),
)
def test_the_posterior_of_one_count_matches_direct_summation(sigma, measurement, rate, log_variance):
    variance, counts = compute_prior_variance(rate, 2.0, log_variance), np.arange(1000)
    log_weights = (
        nbinom.logpmf(counts, rate**2 / (variance - rate), rate / variance)
        + counts * (measurement - counts / 2) / sigma**2
    )
    probabilities = np.exp(log_weights - logsumexp(log_weights))
    mean = probabilities @ counts
    standard_deviation = (probabilities @ (counts - mean) ** 2) ** 0.5
    actual = compute_posterior(sigma**-2.0, measurement / sigma**2, float(rate), variance, True)
    assert actual[0] == pytest.approx(mean, abs=0.1 * standard_deviation + 0.01)
    assert actual[1] ** 0.5 == pytest.approx(standard_deviation, rel=0.1, abs=0.01)
    assert actual[2] == pytest.approx(logsumexp(log_weights), abs=0.1)


@pytest.mark.parametrize(
    "queries", [{"total": 1, "sex * adult": 1, "home * age * sex": 1}, {"total": 1, "home * age * sex": 999}]
)
def test_the_gaussian_step_solves_its_equations(town, monkeypatch, queries):
    used_coupled_solver, solve_gaussian = [], Posterior._solve_gaussian

    def solve_and_check(self, parent_variance):
        for _ in range(5):  # weak couplings lag by one iteration
            solve_gaussian(self, parent_variance)
        if parent_variance or (self._matrix is None and self._rows.penalties.any()):
            return
        (siblings, cells), precision = np.nonzero(self.usable), self._precision
        arguments = precision.cells, precision.class_of_cell, precision.term_keys
        blocks = np.array([build_dense_precision(terms, *arguments) for terms in precision.terms[precision.term_set]])
        matrix = blocks[siblings[:, None], cells[:, None], cells] * (siblings[:, None] == siblings) + np.diag(
            self._model.site_precisions[siblings, cells]
        )
        sums = np.equal.outer(np.arange(len(self.parent)), cells)
        system = np.block([[matrix, sums.T], [sums, np.zeros((len(sums),) * 2)]])
        expected = np.linalg.solve(
            system, np.append((self._model.information + self._model.site_information)[siblings, cells], self.parent)
        )
        assert self.state[MEAN][siblings, cells] == pytest.approx(expected[: len(cells)], abs=0.03)
        variances = np.linalg.inv(matrix).diagonal()
        assert self.state[VARIANCE][siblings, cells] == pytest.approx(
            variances * (1 - variances / (sums @ variances)[cells]), rel=0.02, abs=1e-6
        )
        used_coupled_solver.append(self._matrix is None)

    monkeypatch.setattr(Posterior, "_solve_gaussian", solve_and_check)
    config = town.load_config() | {"invariants": {}}
    config["protect"][0]["levels"] = {"block": {"weight": 1, "queries": queries}}
    pipeline.run(config, town.output_directory, seed=0)
    assert used_coupled_solver[-1] == (len(queries) == 3)


def test_the_prior_is_learned_from_the_noisy_measurements(tmp_path, monkeypatch):
    generator, block_count = np.random.default_rng(0), 3000
    unit_counts = np.ceil(generator.lognormal(3, 1, block_count))
    rates = (
        (unit_counts**0.7)[:, None, None]
        * generator.lognormal(0, 0.1, (block_count, 2, 1))
        * generator.lognormal(0, 0.8, (block_count, 1, 6))
        / 3
    )
    areas = pl.DataFrame({"block": range(block_count), "units": unit_counts.astype(int)}).with_columns(
        tract=pl.col("block") // 30
    )
    cells = pl.DataFrame(dict(zip(("block", "a", "b"), np.indices(rates.shape).reshape(3, -1), strict=True)))
    config = {
        "data": {"count": "n"},
        "geography": {"levels": ["tract", "block"], "size_hint": "units"},
        "attributes": {"a": {"values": [0, 1]}, "b": {"values": list(range(6))}},
        "tables": {"t": "a * b"},
        "protect": [
            {
                "method": "topdown",
                "rho": 1,
                "levels": {level: {"weight": 1, "queries": {"a * b": 1}} for level in ("tract", "block")},
            }
        ],
    }
    priors, learn_prior = [], tree.learn_prior
    monkeypatch.setattr(tree, "learn_prior", lambda *arguments: priors.append(learn_prior(*arguments)) or priors[-1])
    pipeline.run(config, tmp_path, data=cells.with_columns(n=generator.poisson(rates).ravel()), geography=areas, seed=0)
    assert priors[-1].size_slopes[0] == pytest.approx(0.7, abs=0.07)
    assert priors[-1].variances[0] < 0.05
    assert priors[-1].variances[1] == pytest.approx(0.64, rel=0.35)
    assert priors[-1].dispersion < 1.4


@pytest.mark.parametrize("rho", ["0.02", "2.5"])
def test_the_prior_lowers_the_error_of_small_areas_at_any_budget(tmp_path, rho):
    config_path = pipeline.init(tmp_path, "census2020")
    study = {
        "replicates": 1,
        "sample": 0,
        "inference_sample": 0,
        "scenario": [
            {"name": "a", "config": config_path, "set": {"rho": rho}, "sweep": {"estimator": ["pooled", "bayes"]}}
        ],
    }
    rows = pipeline.compare(study, tmp_path / "out", seed=0, workers=1).rows
    pooled, bayes = (
        rows.filter(level="block", metric="mae", category="all", size_class="all")["value"].to_numpy().reshape(2, -1)
    )
    assert (bayes < 0.92 * pooled).all()


def test_the_prior_adds_little_error_for_a_mixture_of_large_counts_and_zeros(tmp_path):
    generator, shape = np.random.default_rng(0), (200, 2, 4)
    counts = generator.poisson(100_000, shape) * generator.integers(2, size=shape)
    records = pl.DataFrame(dict(zip(("block", "a", "b"), np.indices(shape).reshape(3, -1), strict=True))).with_columns(
        n=counts.ravel()
    )
    config = {
        "data": {"count": "n"},
        "geography": {"levels": ["block"]},
        "attributes": {"a": {"values": [0, 1]}, "b": {"values": list(range(4))}},
        "tables": {"t": "a * b"},
        "protect": [{"method": "topdown", "rho": "0.002", "levels": {"block": {"weight": 1, "queries": {"a * b": 1}}}}],
    }
    study = {
        "sample": 0,
        "inference_sample": 0,
        "scenario": [{"name": "a", "config": config, "sweep": {"estimator": ["pooled", "bayes"]}}],
    }
    rows = pipeline.compare(study, tmp_path, data=records, geography=records.select("block").unique(), seed=0).rows
    pooled, bayes = (
        rows.filter(level="block", metric="mae", category="all", size_class="all")["value"].to_numpy().reshape(2, -1)
    )
    assert bayes.mean() < 1.1 * pooled.mean()


@pytest.mark.parametrize(("category_count", "max_age_ratio"), [(20, 1.1), (1, 0.85)])
def test_the_prior_adds_little_error_to_totals_of_sparse_histograms(tmp_path, category_count, max_age_ratio):
    generator, blocks = np.random.default_rng(0), pl.DataFrame({"block": [f"{n:03}" for n in range(300)]})
    block_indices = np.repeat(np.arange(300), generator.geometric(1 / 60, 300))
    persons = blocks[block_indices].with_columns(
        age=generator.integers(40, size=len(block_indices)),
        category=generator.geometric(0.6, len(block_indices)).clip(max=category_count),
    )
    config = {
        "geography": {"code": "block", "levels": {"tract": 1, "block": 3}},
        "attributes": {"age": {"values": list(range(40))}, "category": {"values": list(range(1, category_count + 1))}},
        "tables": {"total": "total", "age": "age", "category": "category"},
        "protect": [{"method": "topdown", "rho": 1}],
    }
    study = {"replicates": 1, "sample": 0, "inference_sample": 0}
    study |= {"scenario": [{"name": "a", "config": config, "sweep": {"estimator": ["pooled", "bayes"]}}]}
    rows = pipeline.compare(study, tmp_path, data=persons, geography=blocks, seed=0).rows
    for table, max_ratio in {"total": 1.1, "age": max_age_ratio}.items():
        pooled, bayes = rows.filter(level="block", table=table, metric="mae", category="all", size_class="all")["value"]
        assert bayes < max_ratio * pooled


def test_a_pickled_batch_contains_only_its_areas(tmp_path, monkeypatch):
    pickled_sizes, estimate_counts = [], Batch.estimate_counts

    def record_size(batch, *arguments):
        pickled_sizes.append(len(pickle.dumps(batch)))
        return estimate_counts(batch, *arguments)

    monkeypatch.setattr(tree, "MAX_BATCH_VALUES", 5000)
    monkeypatch.setattr(Batch, "estimate_counts", record_size)
    areas = pl.DataFrame({"block": range(20_000)}).with_columns(tract=pl.col("block") // 200)
    config = {
        "geography": {"levels": ["tract", "block"]},
        "tables": {"t": "total"},
        "protect": [{"method": "topdown", "rho": 1}],
    }
    pipeline.run(config, tmp_path, data=areas.head(5000), geography=areas, seed=0)
    assert max(pickled_sizes) < 8 * len(areas)
