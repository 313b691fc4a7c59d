"""Real census files. They are not part of the project, so these tests skip where they are absent."""

import json
from fractions import Fraction

import polars as pl
import pytest

import pipeline
from pipeline.config.loader import read_toml
from tests.samples import increment_count, read_all_tables, rewrite_parquet


@pytest.mark.parametrize(("case", "population"), [("ri2010", 1_052_567), ("perry", 10_588)])
def test_case_runs_and_verify_detects_one_changed_count(shared, tmp_path, case, population):
    release = pipeline.run(shared / f"cases/{case}.toml", tmp_path)
    assert pipeline.verify(tmp_path).publishable
    assert release.table("total").filter(level="state")["count"].item() == population
    rewrite_parquet(release.public, "tables/total.parquet", increment_count(300))
    with pytest.raises(pipeline.VerificationError):
        pipeline.verify(tmp_path)


def test_reestimating_perry_reproduces_its_tables(shared, tmp_path):
    release = pipeline.run(shared / "cases/perry.toml", tmp_path / "first")
    assert read_all_tables(pipeline.estimate(release.public, tmp_path / "again")) == read_all_tables(release)


def test_perry_preserves_the_2010_invariants_with_its_bounds(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(shared / "cases")
    config = read_toml(shared / "cases/perry.toml")
    config["invariants"]["exact"] = [{"level": "block", "query": query} for query in ("total", "voting_age")]
    actual = pipeline.run(config, tmp_path, seed=1).table("p3").filter(level="block")
    persons = pl.read_csv(shared / "data/perry_ppmf.csv", infer_schema=False)
    block = pl.concat_str("TABBLKST", "TABBLKCOU", "TABTRACT", "TABBLK")
    expected = persons.group_by(block, "VOTING_AGE").len().rows()
    assert sorted(actual.group_by("geocode", "voting_age").agg(pl.col("count").sum()).rows()) == sorted(expected)


@pytest.mark.slow
def test_das2020_matches_the_reference_errors_and_the_default_is_more_accurate(shared, tmp_path):
    scores = json.loads((shared / "baseline/ri2010_scores.json").read_text())["mae"]
    study = {"replicates": 5, "sample": 0, "inference_sample": 0, "split_up_to": 0}
    scenario = {"name": "a", "config": shared / "cases/ri2010.toml", "sweep": {"estimator": ["das2020", "bayes"]}}
    rows = pipeline.compare(study | {"scenario": [scenario]}, tmp_path, seed=0).rows
    rows = rows.filter(pl.col("level").is_in(["tract", "block_group", "block"]), metric="mae", size_class="all")
    means = rows.group_by("scenario", key=pl.concat_str("level", "table", separator="/"), maintain_order=True).agg(
        pl.mean("value")
    )
    das2020, default = (means["value"] / means["key"].replace_strict(scores)).to_numpy().reshape(2, 21)
    assert das2020 == pytest.approx(1, rel=0.1)
    assert (default < das2020).all()
    assert default.prod() ** (1 / 21) <= 0.87


def test_the_production_preset_has_every_certified_variance(shared, tmp_path):
    certified = json.loads((shared / "facts/pl94_budget.json").read_text())["persons_us"]["sigma_sq"]
    manifest = pipeline.run(pipeline.init(tmp_path, "census2020"), tmp_path / "out", seed=0).manifest
    for level, expected_variances in zip(manifest["steps"][0]["levels"].values(), certified.values(), strict=True):
        assert [1 / Fraction(rho) for rho in level["queries"].values()] == list(
            map(Fraction, expected_variances.values())
        )
