"""Ordinary tables that are much noisier than the groups follow them, instead of passing their error on."""

import numpy as np
import polars as pl
import pytest

import pipeline
from pipeline.estimation.adaptive.populations import PopulationCells, fit_populations
from pipeline.estimation.adaptive.problem import DetailChain
from tests.methods.adaptive.cases import create_config, generate_areas, generate_persons, run_release

AREAS = generate_areas(30).with_columns(place=pl.format("p{}", pl.int_range(60) // 3))
PERSONS = generate_persons(AREAS, 1000)
LEVELS = ["tract", "block", "place"]


def create_noisy_config(unit, estimator):
    """Return a config with rho = 1 at each adaptive level, and 0.02 for all ordinary tables."""
    details = {"details": ["sex" if unit == "persons" else "size"], "thresholds": [15]}
    config = create_config(
        "4.02", {"estimator": estimator}, unit=unit, levels=["nation", *LEVELS], share=None, rho="1", **details
    )
    config["tables"] = {"shown": {"query": details["details"][0], "unit": unit}}
    (step,) = config["protect"]
    del step["levels"]
    step["publish_measurements"] = True
    if unit == "households":
        config["tables"]["population"], step["households"] = "total", {"share": "1/400"}
    return config


@pytest.fixture(scope="module", params=["persons", "households"])
def directory(request, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("noisy")
    for estimator in ("pooled", "unpooled"):
        run_release(create_noisy_config(request.param, estimator), output_directory / estimator, PERSONS, AREAS)
    return output_directory


def test_pooling_lowers_the_error_of_both_kinds_of_table(directory):
    is_scored = (pl.col("metric") == "mae_nulls_as_zero") | ((pl.col("table") == "shown") & (pl.col("metric") == "mae"))
    pooled, unpooled = (
        pipeline.report(directory / estimator, data=PERSONS, geography=AREAS)
        .rows.filter(is_scored, pl.col("level").is_in(LEVELS))
        .group_by("table", "level", maintain_order=True)
        .agg(pl.col("value").mean())
        for estimator in ("pooled", "unpooled")
    )
    ratios = pooled.with_columns(pl.col("value") / unpooled["value"])
    assert len(ratios) == 2 * len(LEVELS)
    assert ratios["value"].max() < 0.9, ratios


@pytest.mark.parametrize("directory", ["persons"], indirect=True)
def test_estimate_reproduces_both_kinds_of_table(tmp_path, directory):
    release = pipeline.Release.open(directory / "pooled")
    estimated = pipeline.estimate(release.public, tmp_path / "estimated")
    assert [estimated.table(name).equals(release.table(name)) for name in ("shown", "groups")] == [True, True]


def test_the_minima_of_small_areas_do_not_raise_their_parent():
    rng, shape = np.random.default_rng(0), (400, 1)
    minima, counts = 50 + rng.normal(0, 1, shape), 50 + rng.normal(0, 10, shape)
    root = PopulationCells(np.array([[20_005.0]]), 100.0, np.array([[20_000.0]]), np.ones((1, 1)), 1.0)
    children = PopulationCells(counts, 100.0, minima, np.ones(shape), 400.0)
    memberships, chain = [(0, 1, np.zeros(len(counts), np.int64))], DetailChain([np.zeros(1, np.int64)])
    ((total, fitted),) = fit_populations({0: [root, children]}, memberships, chain)
    assert [total.item(), fitted.sum()] == pytest.approx([20_005, 20_005], abs=1)
    assert np.abs(fitted - 50).mean() < 1.5
