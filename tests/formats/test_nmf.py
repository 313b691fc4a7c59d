"""Estimates from Noisy Measurement Files that cover one state, or whose rows are in any order."""

import shutil

import polars as pl
import pytest

import pipeline
from pipeline.config.loader import read_toml
from pipeline.formats import nmf_reader
from tests.samples import read_all_tables

STATE_PARTITION = "State=001"


@pytest.fixture(scope="module")
def exported_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("nmf")
    config = read_toml(pipeline.synth(6000, directory, seed=2))
    for section in ("data", "geography"):
        config[section]["path"] = directory / config[section]["path"]
    config["protect"][0]["publish_measurements"] = True
    pipeline.export(pipeline.run(config, directory / "release", seed=0).public, directory / "export", "nmf")
    return directory / "export"


@pytest.fixture
def single_state(exported_directory, tmp_path):
    """The directory of an NMF with one state and no national level, and the true total of that state."""
    root = shutil.copytree(exported_directory / "US_Person_PL_PROD", tmp_path / "nmf/PR_Person_PL_PROD")
    shutil.rmtree(root / "US.parquet")
    for partition in list(root.glob("*/*/State=*")):
        if partition.name != STATE_PARTITION:
            shutil.rmtree(partition)
    return root, pl.read_csv(exported_directory / "state_totals.csv")["count"][0]


def add_total_constraint(root, total):
    path = next(root.glob("State.parquet/Constraint/*/*.parquet"))
    rows = pl.read_parquet(path, hive_partitioning=False)
    total_row = rows.head(1).with_columns(query_name=pl.lit("total_con"), value=pl.lit([total]))
    pl.concat([rows, total_row], how="vertical_relaxed").write_parquet(path)


@pytest.mark.parametrize("estimator", ["bayes", "pooled", "das2020"])
def test_a_single_state_is_estimated_from_its_measurements(single_state, tmp_path, estimator):
    root, true_total = single_state
    release = pipeline.estimate(root, tmp_path / "release", estimator=estimator)
    assert release.table("total").filter(level="state")["count"].item() == pytest.approx(true_total, rel=0.05)


def test_total_con_of_a_state_is_exact(single_state, tmp_path):
    root, true_total = single_state
    add_total_constraint(root, true_total + 100)
    release = pipeline.estimate(root, tmp_path / "release")
    assert release.table("total").filter(level="state")["count"].item() == true_total + 100


def test_total_con_that_contradicts_the_state_totals_is_rejected(single_state, exported_directory, tmp_path):
    root, true_total = single_state
    add_total_constraint(root, true_total + 1)
    shutil.copy(exported_directory / "state_totals.csv", root)
    with pytest.raises(pipeline.InputError, match=r"total_con of State adds up to .* and state_totals\.csv is"):
        pipeline.estimate(root, tmp_path / "release")


def test_each_exported_level_scans_as_one_dataset(exported_directory):
    for directory in exported_directory.glob("*/*.parquet"):
        rows = pl.scan_parquet(directory).select("query_name", "variance", "plb", "sign").collect()
        is_constraint = rows["query_name"].str.ends_with("_con").to_list()
        assert rows["variance"].is_null().to_list() == rows["sign"].is_not_null().to_list() == is_constraint


def test_the_geocode_filter_reaches_the_parquet_reader(exported_directory):
    path = next(exported_directory.glob("*/Block.parquet/DPQuery/*/*.parquet"))
    query_plan = nmf_reader._scan_file(path, pl.col("geocode").is_between(pl.lit("0"), pl.lit("1"))).explain()
    assert "SELECTION" in query_plan
    assert "FILTER" not in query_plan


def test_shuffled_rows_are_partitioned_so_that_a_batch_decodes_only_its_rows(single_state, tmp_path, monkeypatch):
    root, _ = single_state
    expected = read_all_tables(pipeline.estimate(root, tmp_path / "expected"))
    (path,) = root.glob("Block.parquet/DPQuery/*/*.parquet")
    rows = pl.read_parquet(path, hive_partitioning=False).sample(fraction=1, shuffle=True, seed=0)
    rows.write_parquet(path)
    source = nmf_reader.NoisyMeasurements(root)
    depth, block_count = len(source.layouts) - 1, len(source.design.hierarchy.finest)
    monkeypatch.setattr(nmf_reader, "MAX_BATCH_VALUES", 2 * source.layouts[depth].width)
    assert read_all_tables(pipeline.estimate(root, tmp_path / "actual")) == expected

    source.partition_large_files(tmp_path / "partitions")
    scanned_paths, scan_file = [], nmf_reader._scan_file
    monkeypatch.setattr(
        nmf_reader, "_scan_file", lambda path, *arguments: scanned_paths.append(path) or scan_file(path, *arguments)
    )
    for first in range(0, block_count, 2):
        source.slice_areas(depth, first, min(first + 2, block_count))()
    assert sum(len(pl.read_parquet(path)) for path in scanned_paths) == len(rows)


def test_measurements_that_were_drawn_on_demand_are_not_exported(tmp_path):
    config = read_toml(pipeline.synth(2000, tmp_path, seed=2))
    for section in ("data", "geography"):
        config[section]["path"] = tmp_path / config[section]["path"]
    config["protect"][0] |= {"publish_measurements": True, "estimator": "entropic"}
    release = pipeline.run(config, tmp_path / "release", seed=0)
    with pytest.raises(pipeline.InputError, match="was drawn only on demand"):
        pipeline.export(release.public, tmp_path / "export", "nmf")
    assert not (tmp_path / "export").exists()
