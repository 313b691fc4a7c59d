"""Consistency of housing units with their residents, and releases constrained to match a linked release."""

import shutil
from fractions import Fraction

import numpy as np
import polars as pl
import pytest

import pipeline
from pipeline.config.loader import read_toml
from tests.samples import get_metrics_by_name, read_all_tables, rewrite_parquet, update_checksums


@pytest.fixture
def config_path(tmp_path):
    config = pipeline.synth(30_000, tmp_path, seed=1).with_name("with_housing.toml")
    config.write_text(config.read_text().replace("publish_measurements = false", "publish_measurements = true"))
    return config


def tabulate_blocks(release):
    residents = release.table("p5").filter(level="block", gqtype_pl="0").select("geocode", residents="count")
    occupancy = release.table("h1").filter(level="block").pivot("occupancy", index="geocode", values="count")
    blocks = pl.read_parquet(release.public / "geography.parquet").select("housing_units", geocode="block")
    return blocks.join(occupancy, "geocode", "left").join(residents, "geocode", "left").fill_null(0)


@pytest.mark.parametrize("estimator", ["bayes", "das2020"])
def test_occupancy_is_consistent_with_residents_even_with_a_small_budget(config_path, estimator):
    text = config_path.read_text().replace('rho = "293764/114921"', 'rho = "0.02"')
    config_path.write_text(text.replace('estimator = "bayes"', f'estimator = "{estimator}"'))
    release = pipeline.run(config_path, config_path.parent / "out", seed=0)
    blocks = tabulate_blocks(release)
    assert release.manifest["guarantee"]["rho"] == "1/50"
    assert (blocks["occupied"] + blocks["vacant"] == blocks["housing_units"]).all()
    assert blocks["occupied"].is_between(blocks["residents"].clip(upper_bound=1), blocks["residents"]).all()
    # The occupancy bounds are active in some blocks.
    assert min((blocks["residents"] == 0).sum(), (blocks["residents"] == blocks["occupied"]).sum()) > 0
    metrics = get_metrics_by_name(pipeline.report(config_path.parent / "out").rows, "block")
    for name in ("residents_without_home", "fewer_residents_than_homes", "homes_without_residents"):
        assert metrics[name] == 0
    adult_block_count = release.table("p3").filter(level="block")["geocode"].n_unique()
    assert metrics["children_only"] == len(release.table("total").filter(level="block")) - adult_block_count > 0
    assert metrics["children_only_true"] < metrics["children_only"]


def test_occupancy_is_charged_twice_and_has_the_declared_noise(config_path):
    config_path.write_text(
        config_path.read_text() + '\n[protect.housing]\nrho = "0.25"\nlevels = { tract = 1, block = 4 }\n'
    )
    release = pipeline.run(config_path, config_path.parent / "out", seed=0)
    person_rho = sum(Fraction(level["weight"]) for level in release.manifest["steps"][0]["levels"].values())
    assert person_rho + 2 * Fraction(1, 4) == Fraction(release.manifest["guarantee"]["rho"]) == Fraction(293764, 114921)
    noisy = pl.read_parquet(release.public / "measurements/housing/block.parquet")
    true_counts = pl.read_parquet(config_path.parent / "housing.parquet").pivot(
        "occupancy", index="geoid", values="count"
    )
    true_counts = noisy.join(
        true_counts, left_on="geocode", right_on="geoid", how="left", maintain_order="left"
    ).fill_null(0)
    noise = np.array(noisy["values"].to_list()) - true_counts.select("occupied", "vacant").to_numpy()
    assert (set(noisy["variance"]), np.cov(noise.T)) == ({5}, pytest.approx(5 * np.eye(2), abs=1))
    assert read_all_tables(pipeline.estimate(release.public, config_path.parent / "again")) == read_all_tables(release)
    assert (
        get_metrics_by_name(pipeline.report(config_path.parent / "out").rows, "block", "h1")["mae"]
        < np.abs(noise).mean() * 0.7
    )


def test_verify_detects_occupancy_inconsistent_with_residents(config_path):
    release = pipeline.run(config_path, config_path.parent / "out", seed=0)
    assert "occupied units agree with the residents of each area" in pipeline.verify(release.public).checked
    inverted = pl.col("occupancy").replace({"occupied": "vacant", "vacant": "occupied"})
    order = pl.struct("level", "geocode").rle_id(), "occupancy"
    rewrite_parquet(release.public, "tables/h1.parquet", lambda rows: rows.with_columns(inverted).sort(order))
    with pytest.raises(pipeline.VerificationError, match="residents and no occupied unit"):
        pipeline.verify(release.public)


def test_invalid_housing_input_is_rejected(config_path):
    rows, output_directory = pl.read_parquet(config_path.parent / "housing.parquet"), config_path.parent / "out"
    with pytest.raises(pipeline.InputError, match="but the housing file has"):
        pipeline.run(config_path, output_directory, housing=rows.slice(1))
    pipeline.run(config_path, output_directory, seed=0)
    with pytest.raises(pipeline.InputError, match="another input"):
        pipeline.run(config_path, output_directory, seed=0, housing=rows.with_columns(occupancy=pl.lit("occupied")))
    config_path.write_text(config_path.read_text().replace('residents = { gqtype_pl = ["0"] }', ""))
    with pytest.raises(pipeline.InputError, match="cannot live where there is no home"):
        pipeline.plan(config_path)


def prepare_linked_releases(town, seed):
    """Return a release of `adult * home`, and the config of a linked release that adds `age` and `sex`."""
    first_config = town.load_config()
    first_config["attributes"] = {"adult": {"values": ["yes", "no"]}, "home": {"values": ["dorm", "house"]}}
    first_config["tables"], first_config["invariants"]["zero"] = (
        {"t": "adult * home"},
        [{"where": {"home": "dorm", "adult": "no"}}],
    )
    persons = town.persons.with_columns(
        adult=pl.when(pl.col("age") == "01").then(pl.lit("no")).otherwise(pl.lit("yes"))
    )
    release, second_config = (
        pipeline.run(first_config, town.directory / "first", data=persons, seed=seed),
        town.load_config(),
    )
    second_config["invariants"]["exact"].append(
        {"level": "block", "query": "home * adult", "release": town.directory / "first"}
    )
    second_config["protect"][0]["rho"] = 2
    return release, second_config


def test_second_release_matches_the_linked_release_in_every_area_and_budgets_compose(town):
    first, second_config = prepare_linked_releases(town, None)
    with pytest.raises(pipeline.InputError, match='total_rho = "3"'):
        pipeline.run(second_config, town.output_directory)
    second_config["data"]["total_rho"] = 3
    release = pipeline.run(second_config, town.output_directory)
    adult = pl.when(pl.col("age") == "01").then(pl.lit("no")).otherwise(pl.lit("yes")).alias("adult")
    summed = release.table("full").group_by("level", "geocode", adult, "home").agg(pl.sum("count"))
    assert sorted(summed.rows()) == sorted(first.table("t").rows())
    assert (release.manifest["guarantee"]["rho"], pipeline.spending()["spent"].to_list()) == ("3", ["1", "3"])
    assert str(town.directory) not in str(release.manifest)
    shutil.rmtree(first.public)
    assert "invariant: home * adult as published before by block" in pipeline.verify(town.output_directory).checked
    assert read_all_tables(pipeline.estimate(town.output_directory, town.directory / "again")) == read_all_tables(
        release
    )
    assert pipeline.query(town.output_directory, "home * adult", level="block")["standard_error"].min() > 0.1
    assert pipeline.report(town.output_directory).summary


def test_linked_release_from_another_ledger_is_also_charged(town):
    _, second_config = prepare_linked_releases(town, None)
    second_config["data"]["total_rho"] = 3
    pipeline.run(second_config, town.output_directory, ledger=town.directory / "another.json")
    assert pipeline.spending(town.directory / "another.json").select("dataset", "spent").rows() == [(1, "1"), (1, "3")]


@pytest.mark.parametrize(
    ("modify_config", "message"),
    [
        (
            lambda config: config["invariants"]["exact"].insert(0, {"level": "state", "query": "sex"}),
            "must follow from",
        ),
        (lambda config: config["invariants"]["exact"].insert(0, {"level": "block", "query": "adult"}), "does not keep"),
        (lambda config: config["invariants"]["exact"][1].update(query="age"), "'age' is not an attribute"),
        (lambda config: config.update(protect=[{"method": "swap", "risk": ["age"]}]), "cannot keep the invariant"),
    ],
)
def test_unsatisfiable_linked_invariant_is_rejected(town, modify_config, message):
    _, second_config = prepare_linked_releases(town, 0)
    modify_config(second_config)
    with pytest.raises(pipeline.InputError, match=message):
        pipeline.run(second_config, town.output_directory, seed=0)
    assert not town.output_directory.exists()


def test_seeded_or_modified_linked_release_is_rejected(town):
    first, second_config = prepare_linked_releases(town, 0)
    second_config["data"]["total_rho"] = 3
    with pytest.raises(pipeline.InputError, match="was made with a seed"):
        pipeline.plan(second_config)
    with pytest.raises(pipeline.InputError, match="was made with a seed"):
        pipeline.run(second_config, town.output_directory)
    pipeline.run(second_config, town.output_directory, seed=0)
    update_checksums(first.public)
    with pytest.raises(pipeline.InputError, match="another plan"):
        pipeline.run(second_config, town.output_directory, seed=0)


def test_reestimated_linked_release_is_charged_once(town):
    first, second_config = prepare_linked_releases(town, None)
    pipeline.estimate(
        pipeline.estimate(first.public, town.directory / "once").public, town.directory / "twice", estimator="das2020"
    )
    second_config["invariants"]["exact"][1]["release"], second_config["data"]["total_rho"] = town.directory / "twice", 3
    pipeline.run(second_config, town.output_directory)
    assert pipeline.spending().select("dataset", "spent").rows() == [(1, "1"), (1, "3")]
    assert set(pipeline.plan(second_config).frame("error")["table"]) == {"full", "adults", "students"}


@pytest.mark.slow
def test_measured_query_stays_accurate_among_many_exact_invariants(tmp_path):
    config, random = read_toml(pipeline.synth(200_000, tmp_path)), np.random.default_rng(0)
    persons = pl.read_parquet(tmp_path / "persons.parquet").with_columns(band=random.integers(4, size=200_000))
    config["geography"]["path"], config["attributes"]["band"] = tmp_path / "blocks.parquet", {"values": list(range(4))}
    config["invariants"] = {"exact": [{"level": "block", "query": "voting_age * cenhisp * cenrace"}]}
    config["tables"], config["protect"] = {"t": "band * voting_age"}, [{"method": "topdown", "rho": 2}]
    del config["attributes"]["gqtype_pl"]
    pipeline.run(config, tmp_path / "out", data=persons, seed=0)
    assert get_metrics_by_name(pipeline.report(tmp_path / "out", data=persons).rows, "state", "t")["mae"] < 4
