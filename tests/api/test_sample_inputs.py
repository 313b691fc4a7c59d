"""Presets, the demo and synthetic inputs."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import polars as pl
import pytest

import pipeline
from pipeline.config.loader import read_toml
from tests.samples import FAST_PRESETS


@pytest.mark.parametrize(
    "preset", [pytest.param(name, marks=[pytest.mark.slow] * (name == "dhc_households")) for name in pipeline.presets()]
)
def test_each_preset_runs_on_its_samples(tmp_path, cli, preset):
    status, output = cli("init", tmp_path, "--preset", preset)
    assert status == 0
    for command in re.findall(r"tallyveil (run .*)", output):
        assert cli(*command.split())[0] == 0
    assert "Verified. publishable: true" in cli("verify", tmp_path / "release")[1]
    if preset not in FAST_PRESETS:  # test_report.py covers the others
        errors = pipeline.report(tmp_path / "release").rows.filter(metric="mae")
        assert set(errors["table"]) == set(read_toml(tmp_path / "config.toml")["tables"])


def test_production_preset_has_the_certified_budget(tmp_path, cli):
    config = pipeline.init(tmp_path, "census2020")
    output = cli("plan", config)[1]
    assert "rho = 2.556226 " in output
    assert "epsilon = 16.4716 at delta = 1e-10" in output
    totals = pipeline.plan(config).frame("noise").filter(query="total")
    assert totals["variance"].to_list() == pytest.approx([1.209192, 4.701627, 6.110105, 3.069323, 7963.257459])


def test_init_does_not_overwrite_files(tmp_path, cli):
    (tmp_path / "persons.csv").write_text("existing")
    assert cli("init", tmp_path)[0] == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == ["existing"]


def test_demo_can_be_repeated(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "Tables: tallyveil-demo/public/tables" in cli("demo")[1]
    assert "Tables: tallyveil-demo-2/public/tables" in cli("demo")[1]
    assert cli("demo", "--out", "tallyveil-demo")[0] == 0
    assert not pipeline.verify("tallyveil-demo").publishable


def test_progress_is_bars_on_a_terminal_and_lines_elsewhere(town, cli):
    assert "Fitting downward\n" in cli("run", town.config, "--out", town.directory / "no_terminal", "--seed", 0)[1]
    master_fd, terminal_fd = pty.openpty()
    command = [Path(sys.executable).parent / "tallyveil", "run", town.config, "--out", town.output_directory]
    with subprocess.Popen(
        command, stdout=terminal_fd, stderr=terminal_fd, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(terminal_fd)
        output = b""
        with suppress(OSError):
            while chunk := os.read(master_fd, 65536):
                output += chunk
    os.close(master_fd)
    assert process.returncode == 0
    assert b"100%" in output


@pytest.mark.parametrize("person_count", [1, 2, 57, 12_345])
def test_synth_output_of_any_size_runs_unmodified(tmp_path, person_count):
    release = pipeline.run(pipeline.synth(person_count, tmp_path, seed=person_count), tmp_path / "out", seed=0)
    assert release.table("total").row(0) == ("nation", "nation", person_count)


def test_synth_has_realistic_distributions(tmp_path):
    config = read_toml(pipeline.synth(1_000_000, tmp_path, seed=3))
    persons, blocks = (pl.read_parquet(tmp_path / config[section]["path"]) for section in ("data", "geography"))
    tract, block_sizes = pl.col("geoid").str.head(11), persons["geoid"].value_counts()["count"]
    assert len(persons) / len(blocks) == pytest.approx(56, rel=0.07)
    assert len(blocks) / blocks["geoid"].str.head(12).n_unique() == pytest.approx(25, rel=0.07)
    assert block_sizes.median() < 0.65 * block_sizes.mean() < 0.1 * block_sizes.max()
    households = persons.filter(gqtype_pl="0").group_by("household").agg(pl.len(), pl.col("geoid").n_unique())
    assert 2.3 < households["len"].mean() < 2.7
    assert households["geoid"].max() == 1
    assert 0.015 < (persons["gqtype_pl"] != "0").mean() < 0.045
    race_counts = persons["cenrace"].value_counts()["count"]
    assert len(race_counts) > 45
    assert (race_counts < 50).sum() > 10
    hispanic_shares = persons.group_by(tract).agg((pl.col("cenhisp") == "2").mean())["cenhisp"]
    assert hispanic_shares.std() > 0.08  # a uniformly random assignment to tracts would give under 0.01
    assert (blocks.group_by(tract).agg(pl.col("place").n_unique())["place"] > 1).mean() > 0.2


def test_synth_reproduces_county_counts_exactly(tmp_path, cli):
    rows = [("1001", 1, 1, 1, 900), ("1001", 2, 1, 2, 20_000), ("1001", 2, 2, 8, 7), ("56045", 1, 2, 6, 40)]
    frame = pl.DataFrame(rows, ["geoid", "voting_age", "cenhisp", "race11", "count"], orient="row")
    frame.write_csv(tmp_path / "counties.csv")
    assert cli("synth", "--counties", tmp_path / "counties.csv", "--out", tmp_path / "a")[0] == 0
    race = pl.col("cenrace").cast(int)
    persons = pl.read_parquet(tmp_path / "a/persons.parquet").select(
        pl.col("geoid").str.head(5).str.strip_prefix("0"),
        pl.col("voting_age", "cenhisp").cast(int),
        pl.when(race.is_between(22, 41)).then(8).otherwise(race),
    )
    assert sorted(persons.group_by(persons.columns).len().rows()) == rows
    assert not pipeline.check(tmp_path / "a/config.toml", tmp_path / "out").faults
    pipeline.synth(5000, tmp_path / "b", counties=frame.select("geoid", "count"))
    assert len(pl.read_parquet(tmp_path / "b/persons.parquet")) == 5000
    assert cli("synth", "--out", tmp_path / "c")[0] == 2
