"""Pooled margins of error cover 90%, whatever the noise of the population that bounds the groups."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

import pipeline
from pipeline.estimation.adaptive.margins import convert_to_margins, move_counts
from pipeline.estimation.adaptive.posterior import ParentTotals, TotalLikelihood, compute_posterior
from pipeline.estimation.adaptive.problem import DetailCounts
from pipeline.methods.adaptive import reconciler
from tests.methods.adaptive.cases import create_config, generate_areas, generate_persons, run_release

AREAS = generate_areas(200).with_columns(place=pl.format("p{}", pl.int_range(400) // 3))
PERSONS = generate_persons(AREAS, 5000, seed=7)


def create_noisy_config(ordinary_rho):
    """Return a config with rho = 1/4 at each of four levels, and `ordinary_rho` for the population."""
    levels = ["nation", "tract", "block", "place"]
    config = create_config(
        str(1 + ordinary_rho), levels=levels, share=None, rho="1/4", details=["sex"], thresholds=[30]
    )
    del config["protect"][0]["levels"]
    return config


@pytest.mark.parametrize("ordinary_rho", [0.02, 10])
def test_margins_cover_at_each_level(tmp_path, ordinary_rho):
    run_release(create_noisy_config(ordinary_rho), tmp_path, PERSONS, AREAS)
    rows = pipeline.report(tmp_path, data=PERSONS, geography=AREAS).rows
    coverages = dict(
        rows.filter(table="groups", category="all", metric="margin_coverage").select("level", "value").rows()
    )
    assert [88 <= coverages[level] <= 93 for level in ("tract", "block", "place")] == [True] * 3, coverages


def test_a_rare_group_does_not_take_the_dispersion_of_large_ones():
    rng, area_count = np.random.default_rng(0), 600
    means = np.repeat([[200.0], [200.0], [200.0], [2.0]], area_count, axis=1)
    counts = np.vstack([rng.binomial(250, 0.8, (3, area_count)), rng.negative_binomial(0.4, 1 / 6, area_count)])
    likelihood = TotalLikelihood(counts + rng.normal(0, 8, counts.shape), np.full(counts.shape, 64.0))
    totals = counts.sum(axis=1, keepdims=True)
    parents = ParentTotals(totals, 1.0 * totals, np.zeros(totals.shape), np.ones(1, bool), np.array([0, area_count]))
    posterior = compute_posterior(likelihood, means, np.full(area_count, 1 / area_count), parents)
    errors = posterior.means[-1] - counts[-1]
    assert posterior.variances[-1].mean() == pytest.approx((errors**2).mean(), rel=0.35)


def test_the_interval_of_a_moved_count_has_90_percent_of_the_estimate():
    shifts = np.array([[0, 1, 3, -8, 500]])
    cells = DetailCounts(np.arange(1), np.full(shifts.shape, 10.0), convert_to_margins(np.full(shifts.shape, 16.0)))
    move_counts(cells, 10 + shifts)
    upper, lower = (stats.norm.cdf(cells.counts + sign * (cells.margins + 0.5), 10, 4) for sign in (1, -1))
    assert upper - lower == pytest.approx(0.9, abs=1e-3)


def test_a_run_notes_counts_that_reconciliation_lowered(tmp_path, monkeypatch):
    reconcile_groups = reconciler.reconcile_groups
    monkeypatch.setattr(reconciler, "reconcile_groups", lambda *arguments: reconcile_groups(*arguments) + 7)
    release = run_release(create_config(levels=["nation", "county"]), tmp_path)
    assert any("totals of nation were lowered by 7" in note for note in release.notes)
