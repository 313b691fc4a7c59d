"""The moves against a posterior that is enumerated, and the updates of the prior against known distributions."""

from itertools import combinations_with_replacement, product

import numpy as np
import polars as pl
import pytest
from scipy import stats

import pipeline
from pipeline.inference.posterior import prior
from pipeline.inference.posterior import sampler as sampler_module
from pipeline.inference.posterior.clusters import count_clusters
from pipeline.inference.posterior.effects import EffectTree
from pipeline.inference.posterior.moves import CountPrior, apply_moves
from pipeline.inference.posterior.sampler import CountSampler
from tests.inference.posterior.samples import build_model, warm_up_prior

AREAS = pl.DataFrame({"county": list("aab"), "block": list("123"), "units": [1, 2, 1]}).with_columns(
    facilities=pl.Series([0, 1, 0]), dwellings=pl.Series([1, 0, 1])
)
GRID = AREAS.join(pl.DataFrame(product("01", "01"), ["x", "y"], orient="row"), how="cross").with_columns(
    nation=pl.lit("nation")
)
SHAPES = np.outer([1.5, 0.4, 1.0], [1.0, 0.2, 0.6, 0.9])
PROBABILITIES = np.array([0.5, 0.5, 0.3, 0.3])
BOUND = {"where": {"x": "1"}, "units": "units", "per_unit": [0, 1]}
INVARIANTS = {
    "bound": {"exact": [{"level": "nation", "query": "total"}], "bound": [BOUND]},
    # The size of block 2 changes only if a person moves to another block and another cell at once.
    "disjoint bounds": {
        "exact": [{"level": "nation", "query": "total"}],
        "bound": [
            {"where": {"x": "0"}, "units": "dwellings", "per_unit": [0, 99]},
            {"where": {"x": "1"}, "units": "facilities", "per_unit": [0, 99]},
        ],
    },
    "block totals": {"exact": [{"level": "block", "query": "total"}]},
    "crossing": {"exact": [{"level": "county", "query": "x"}, {"level": "block", "query": "y"}]},
    "none": {"zero": [{"where": {"y": "1"}}, {"where": {"x": "1"}}]},
}
COUNTS = {"none": [2, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0], "disjoint bounds": [2, 1, 0, 0, 0, 0, 1, 1, 1, 0, 0, 0]}
DEFAULT_COUNTS = [2, 0, 0, 1, 0, 1, 1, 0, 1, 0, 0, 1]


def get_indicators(level, query):
    """Return the sums [area, cell, entry of GRID] that `query` takes at `level`."""
    keys = GRID.select(pl.concat_str(level, *([] if query == "total" else query.split(" * ")))).to_series().to_numpy()
    return (np.unique(keys)[:, None] == keys).reshape(GRID[level].n_unique(), -1, len(GRID))


def enumerate_posterior(public_directory, invariants, true_counts):
    """Return every feasible table [table, entry of GRID], and its probability."""
    if "exact" in invariants:
        persons = np.array(list(combinations_with_replacement(range(len(GRID)), true_counts.sum())))
        tables = (persons[:, :, None] == np.arange(len(GRID))).sum(axis=1)
    else:
        tables = np.kron(np.array(list(product(range(16), repeat=3))), [1, 0, 0, 0])
    for exact in invariants.get("exact", ()):
        sums = get_indicators(exact["level"], exact["query"]).reshape(-1, len(GRID))
        tables = tables[((tables - true_counts) @ sums.T == 0).all(axis=1)]
    for bound in invariants.get("bound", ()):
        sums = tables @ get_indicators("block", "x")[:, int(bound["where"]["x"])].T
        tables = tables[(sums <= bound["per_unit"][1] * AREAS[bound["units"]].to_numpy()).all(axis=1)]
    log_masses = stats.nbinom.logpmf(tables, SHAPES.ravel(), 1 - np.tile(PROBABILITIES, 3)).sum(axis=1)
    for path in (public_directory / "measurements").glob("*.parquet"):
        for row in pl.read_parquet(path).iter_rows(named=True):
            area = GRID[path.stem].unique().sort().index_of(row["geocode"])
            errors = tables @ get_indicators(path.stem, row["query"])[area].T - row["values"]
            log_masses -= (errors**2).sum(axis=1) / (2 * row["variance"])
    masses = np.exp(log_masses - log_masses.max())
    return tables, masses / masses.sum()


def apply_repeated_moves(state, count_prior, moves, work):
    """Apply each move many times in one call, which lowers the autocorrelation of the draws at little cost."""
    repeated = moves._replace(leaves=np.tile(moves.leaves, 20), partners=np.tile(moves.partners, 20))
    apply_moves(state, count_prior, repeated, work)


@pytest.mark.parametrize("case", INVARIANTS)
def test_moves_match_the_enumerated_posterior(case, tmp_path, monkeypatch):
    monkeypatch.setattr(sampler_module, "_RARE_SHARE", 0.5)
    monkeypatch.setattr(sampler_module, "apply_moves", apply_repeated_moves)
    levels = {name: {"weight": 1, "queries": {"x * y": 2, "x": 1}} for name in ("nation", "county", "block")}
    config = {
        "data": {"count": "n"},
        "geography": {"levels": ["county", "block"]},
        "attributes": {"x": {"values": ["0", "1"]}, "y": {"values": ["0", "1"]}},
        "tables": {"both": "x * y"},
        "invariants": INVARIANTS[case],
        "protect": [{"method": "topdown", "rho": "1.5", "publish_measurements": True, "levels": levels}],
    }
    is_possible = np.array([True, *[case != "none"] * 3])
    persons = GRID.with_columns(n=pl.Series(COUNTS.get(case, DEFAULT_COUNTS)))
    release = pipeline.run(config, tmp_path / "out", data=persons.filter(pl.col("n") > 0), geography=AREAS, seed=2)
    tables, masses = enumerate_posterior(release.public, INVARIANTS[case], persons["n"].to_numpy())

    sampler = CountSampler(build_model(release), np.random.default_rng(0))
    support = np.flatnonzero(is_possible).astype(np.uint64)
    indices = np.zeros(3, np.uint64), np.arange(4, dtype=np.uint64)
    fixed = CountPrior(*indices, np.ones((1, 4)), SHAPES, PROBABILITIES, np.array([0, len(support)]), support)
    draws = np.zeros((2000, 3, 4), int)
    for draw in draws:
        entries = sampler.update_counts(fixed, 1)
        draw[entries.areas, entries.cells] = entries.counts
    draws = draws.reshape(len(draws), -1)

    assert set(map(tuple, draws)) <= set(map(tuple, tables))
    assert masses.max() < 0.7
    for value in range(4):
        assert (draws == value).mean(axis=0) == pytest.approx(masses @ (tables == value), abs=0.05)
    assert np.cov(draws.T) == pytest.approx(np.cov(tables.T, aweights=masses, ddof=0), abs=0.08)


def test_each_stratum_learns_its_own_dispersion(tmp_path):
    rng = np.random.default_rng(0)
    counts = np.column_stack([rng.poisson(1, (1000, 6)), rng.negative_binomial(0.25, 0.2, (1000, 6))])
    _, count_priors = warm_up_prior(counts, 1, tmp_path / "out", rng)
    probabilities = np.mean([item.probabilities[item.class_of_cell] for item in count_priors[20:]], axis=0)
    assert probabilities == pytest.approx(np.repeat([0, 0.8], 6), abs=0.1)


def test_rates_are_gamma_distributed():
    shapes, area_count = np.array([0.3, 1.0, 7.5]), 4000
    parents = shapes[None] / 2, np.zeros(area_count, np.int64), np.zeros(3, np.int64), np.array([2.0])
    rates, sums, exposures = np.zeros((area_count, 3)), np.zeros((1, area_count)), np.ones((1, area_count))
    prior._draw_rates(parents, np.zeros(rates.shape), exposures, (rates, sums), np.ones(1, np.uint64))
    assert sums[0] == pytest.approx(rates.sum(axis=1))
    for shape, values in zip(shapes, rates.T, strict=True):
        quantiles = stats.gamma.ppf([0.1, 0.5, 0.9], shape, scale=1 / 3)
        assert (values[:, None] < quantiles).mean(axis=0) == pytest.approx([0.1, 0.5, 0.9], abs=0.025)


@pytest.mark.parametrize(("count", "shape"), [(1, 0.1), (2, 0.5), (9, 0.01), (200, 30.0), (5000, 800.0)])
def test_clusters_have_the_moments_of_the_table_distribution(count, shape):
    probabilities, clusters = shape / (shape + np.arange(count)), np.zeros(4000)
    for generator, tolerance in ((np.ones(0, np.uint64), 1e-3), (np.ones(1, np.uint64), 0.02)):
        count_clusters(np.full(4000, count), np.full(4000, shape), generator, clusters)
        assert clusters.mean() == pytest.approx(probabilities.sum(), rel=tolerance)
    assert clusters.var() == pytest.approx(probabilities @ (1 - probabilities), rel=0.3)


def test_effects_recover_the_covariance_of_poisson_counts():
    rng, covariance = np.random.default_rng(0), np.array([[0.8, -0.3], [-0.3, 0.2]])
    counts = rng.poisson(3 * np.exp(rng.multivariate_normal([0, 0], covariance, 3000).T)).astype(np.float32)
    tree = EffectTree(rng, [np.zeros(3000, np.int64)], np.zeros((1, 3000)), counts.sum(axis=0), 0.3 * np.eye(2))
    for _ in range(150):
        tree.update_effects(counts, np.ones_like(counts), learns=True, adapts=True)
    assert np.cov(tree.leaf_values) == pytest.approx(covariance, abs=0.07)


def test_scale_matrix_is_learned_from_few_areas():
    rng, class_count, area_count = np.random.default_rng(0), 10, 25
    counts = rng.poisson(2000 * rng.lognormal(0, 1, area_count), (class_count, area_count)).astype(np.float32)
    parents, covariates = np.zeros(area_count, np.int64), np.zeros((1, area_count))
    tree = EffectTree(rng, [parents], covariates, counts.sum(axis=0), 0.3 * np.eye(class_count))
    for _ in range(60):
        tree.update_effects(counts, np.ones_like(counts), learns=True, adapts=True)
    deviations = np.sqrt(tree.leaf_scale.diagonal())
    assert (tree.leaf_scale / np.outer(deviations, deviations)).min() > 0.9  # 1 in the data, and 0.5 in the prior
