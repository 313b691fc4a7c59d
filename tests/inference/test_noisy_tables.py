"""The samplers against a posterior that is known exactly, their diagnostics, and the test of independence."""

import numpy as np
import pytest
from scipy import stats

import pipeline
from benchmarks import corrections as cases
from pipeline.inference.noisy_tables.convergence import diagnose_chains
from pipeline.inference.noisy_tables.independence import _compute_statistics

PRIOR = {"rate": stats.gamma(2, scale=2)}
STEPS = {"gaussian": {"rho": "1/9"}, "laplace": {"epsilon": "2/3"}}
MULTIPLES = np.array([1, 2])


@pytest.fixture(scope="module", params=STEPS)
def release(request, tmp_path_factory):
    step = {"method": "noise", "distribution": request.param, **STEPS[request.param]}
    return cases.release_counts(np.array([[[0, 3]]]), tmp_path_factory.mktemp("noise"), step)


def compute_means(rate):
    return rate * MULTIPLES


def simulate_counts(generator, rate):
    return generator.poisson(compute_means(rate))


def compute_exact_distribution(release):
    """Return rates and the posterior distribution function at each, by summing over every true count."""
    rates, true_counts = np.linspace(0.005, 30, 3000), np.arange(120)
    densities, is_gaussian = PRIOR["rate"].pdf(rates), release.manifest["steps"][0]["distribution"] == "gaussian"
    for multiple, published in zip(MULTIPLES, release.table("cells")["count"], strict=True):
        noise = published - true_counts
        likelihoods = np.exp(-(noise**2) / 18 if is_gaussian else -np.abs(noise) / 3)
        densities *= stats.poisson.pmf(true_counts, multiple * rates[:, None]) @ likelihoods
    return rates, densities.cumsum() / densities.sum()


def test_samplers_match_the_exact_posterior(release):
    rates, expected = compute_exact_distribution(release)
    exact = pipeline.sample_abc(release.public, "cells", PRIOR, simulate_counts, draws=5000, seed=0)
    chains = pipeline.sample_mcmc(release.public, "cells", PRIOR, compute_means, draws=6400, seed=0)
    for result, size in ((exact, 5000), (chains, chains.diagnostics["min_effective_draws"])):
        actual = np.searchsorted(result.draws["rate"].sort(), rates) / len(result.draws)
        assert np.abs(actual - expected).max() < 1.63 / size**0.5 + 0.003  # Kolmogorov's 1% point, and the grid
        assert np.interp(result.rows.select("low", "high").row(0), rates, expected) == pytest.approx(
            [0.05, 0.95], abs=0.02
        )
    assert np.abs(PRIOR["rate"].cdf(rates) - expected).max() > 0.1  # the prior would fail
    assert chains.diagnostics["min_effective_draws"] > 1000


def test_chains_reach_a_narrow_posterior_from_a_vague_prior(tmp_path):
    counts = np.rint(cases.compute_age_means(9, 1.5)).astype(int)
    cases.release_counts(counts[None, None], tmp_path, {"method": "noise", "rho": "1/100"})
    prior = {"level": stats.norm(0, 5), "slope": stats.uniform(-10, 20)}
    rows = pipeline.sample_mcmc(tmp_path, "cells", prior, cases.compute_age_means, draws=3200, seed=0).rows
    assert rows["estimate"].to_list() == pytest.approx([9, 1.5], abs=0.01)


def test_interval_of_a_count_has_the_quantile_of_its_own_noise(release):
    rows = pipeline.estimate_counts(release.public, "cells", confidence=0.99).rows
    is_gaussian = release.manifest["steps"][0]["distribution"] == "gaussian"
    assert set(rows["high"] - rows["estimate"]) == {8 if is_gaussian else stats.dlaplace(1 / 3).ppf(0.995)}


def test_short_chains_warn(release):
    with pytest.warns(RuntimeWarning, match="have not converged"):
        pipeline.sample_mcmc(release.public, "cells", PRIOR, compute_means, draws=160, seed=0)


def test_diagnostics_measure_autocorrelation_and_detect_a_different_chain():
    chains = np.random.default_rng(0).normal(size=(4, 4000))
    for index in range(1, chains.shape[1]):
        chains[:, index] += 0.6 * chains[:, index - 1]
    assert diagnose_chains(chains) == pytest.approx((1, chains.size * 0.4 / 1.6), rel=0.1)
    assert diagnose_chains(chains)[0] < 1.01
    assert diagnose_chains(chains + np.array([[2], [0], [0], [0]]))[0] > 1.1
    assert diagnose_chains(chains * np.array([[4], [1], [1], [1]]))[0] > 1.1


@pytest.mark.parametrize(
    ("simulate", "message"),
    [
        (lambda generator, rate: generator.poisson(rate), "with the 2 cells"),
        (lambda generator, rate: compute_means(rate), "returned a fraction"),
        (lambda generator, rate: -simulate_counts(generator, rate), "negative or non-finite"),
        (lambda generator, rate: simulate_counts(generator, rate) + 500, "0 of .* were accepted"),
    ],
)
def test_invalid_model_is_refused(release, simulate, message):
    with pytest.raises(pipeline.InputError, match=message):
        pipeline.sample_abc(release.public, "cells", PRIOR, simulate, seed=0)


def test_statistic_is_pearsons_without_noise_and_chi_squared_with_it():
    generator, means = np.random.default_rng(0), 3000 * np.outer([0.5, 0.3, 0.2], [0.4, 0.3, 0.2, 0.1])
    counts = generator.poisson(means, (2000, 3, 4)).astype(float)
    assert _compute_statistics(counts[:1], 0)[0] == pytest.approx(stats.chi2_contingency(counts[0]).statistic)
    noisy = counts + generator.normal(0, 15, counts.shape)
    assert stats.kstest(_compute_statistics(noisy, 225), stats.chi2(6).cdf).pvalue > 0.01
    assert _compute_statistics(noisy, 0).mean() > 12


def test_independence_is_rejected_only_where_the_axes_are_dependent(tmp_path):
    counts = np.array([[[300, 30], [30, 3]], [[200, 100], [100, 200]]])
    cases.release_counts(counts, tmp_path, {"method": "noise", "rho": "1/100"})
    independent, dependent = (pipeline.assess_independence(tmp_path, "cells", areas=f"{i:05}", seed=0) for i in (0, 1))
    assert (independent.diagnostics["p_value"] > 0.05, dependent.diagnostics["p_value"]) == (True, 0.001)
    assert dependent.rows["low"][0] < 50 < dependent.rows["high"][0]
    with pytest.raises(pipeline.InputError, match="Give one code in areas"):
        pipeline.assess_independence(tmp_path, "cells")


def test_projected_table_has_no_density(tmp_path):
    invariants = {"exact": [{"level": "town", "query": "total"}]}
    cases.release_counts(np.array([[[0, 3]]]), tmp_path, {"method": "noise", "rho": 1}, invariants=invariants)
    with pytest.raises(pipeline.InputError, match="projected onto exact invariants"):
        pipeline.sample_mcmc(tmp_path, "cells", PRIOR, compute_means)


def test_topdown_gives_its_measurements_in_the_order_of_the_requested_axes(tmp_path):
    counts = 100 * np.arange(1, 13).reshape(2, 2, 3)
    levels = {"town": {"weight": 1, "queries": {"row * column": 1}}}
    step = {"method": "topdown", "rho": "1/9", "levels": levels, "publish_measurements": True}
    cases.release_counts(counts, tmp_path, step)
    rows = pipeline.estimate_counts(tmp_path, "column * row", level="town", areas=["00001", "00000"]).rows
    assert rows["estimate"].to_numpy() == pytest.approx(counts[::-1].mT.reshape(-1), abs=15)
    assert rows["standard_error"].to_numpy() == pytest.approx(3)
    assert pipeline.assess_independence(tmp_path, "cells", level="town", areas="00000").diagnostics["p_value"] < 0.01
    with pytest.raises(pipeline.InputError, match=r"The queries that were: row \* column"):
        pipeline.estimate_counts(tmp_path, "row", level="town")
