"""The ledger of privacy budget spent on each dataset."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest

import pipeline
from pipeline.methods.topdown.step import TopDown
from pipeline.release.inputs import ReleaseInputs


def test_a_second_release_needs_a_total_that_covers_it(town, cli, temporary_ledger):
    assert "has spent rho = 1 in 1 release " in cli("run", town.config, "--out", town.output_directory)[1]
    assert temporary_ledger.stat().st_mode & 0o777 == 0o600
    assert cli("run", town.config, "--out", town.output_directory)[0] == 0
    second_command = "run", town.config, "--out", town.directory / "second"
    exit_status, output = cli(*second_command)
    assert (exit_status, 'total_rho = "2"' in output, (town.directory / "second").exists()) == (2, True, False)
    town.replace_text("config.toml", "[data]", '[data]\ntotal_rho = "1.999"')
    assert cli(*second_command)[0] == 2
    town.replace_text("config.toml", '"1.999"', "2")
    assert "has spent rho = 2 in 2 releases" in cli(*second_command)[1]
    assert [line.split(",")[4] for line in cli("spending")[1].splitlines()] == ["spent", "1", "2"]


@pytest.mark.parametrize("variant", ["copy with another schema", "rewritten", "frame", "same path", "same name"])
def test_a_dataset_is_recognised_by_content_path_or_name(town, variant):
    config, data = town.load_config(), None
    config["data"]["dataset"] = "town" if variant == "same name" else None
    pipeline.run(config, town.output_directory)
    if variant == "copy with another schema":
        config["data"]["path"] = shutil.copy(town.directory / "persons.csv", town.directory / "copy.csv")
        config |= {"attributes": {}, "invariants": {}, "tables": {"t": "total"}}
    elif variant == "rewritten":
        town.persons.reverse().write_parquet(data := town.directory / "rewritten.parquet")
    elif variant == "same path":
        town.append_text("persons.csv", "01101,house,01,f,1\n")
    else:
        data = town.persons.slice(variant == "same name")
    with pytest.raises(pipeline.InputError, match="released before"):
        pipeline.run(config, town.directory / "second", data=data)


def test_other_datasets_are_charged_separately_and_unpublishable_runs_are_not_charged(town, temporary_ledger):
    town.run("seeded")
    pipeline.compare({"replicates": 1, "scenario": [{"name": "a", "config": town.config}]}, town.directory / "study")
    assert not temporary_ledger.exists()
    town.run(seed=None)
    pipeline.estimate(town.output_directory, town.directory / "estimated")
    town.run("others", seed=None, data=town.persons.with_columns(pl.col("n").reverse()))
    town.run("elsewhere", seed=None, ledger=town.directory / "other.json")
    assert pipeline.spending().select("dataset", "spent").rows() == [(1, "1"), (2, "1")]


def test_a_run_is_charged_before_its_noise_and_only_once(town, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TopDown, "protect_tables", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        town.run(seed=None)
    assert len(pipeline.spending()) == 1
    town.run(seed=None)
    assert len(pipeline.spending()) == 1


def test_concurrent_runs_cannot_exceed_the_budget(town):
    config = town.load_config() | {"invariants": {}, "protect": [{"method": "noise", "rho": 1}]}
    config["data"]["total_rho"] = 5

    def is_released(index):
        try:
            return pipeline.run(config, town.directory / str(index)).publishable
        except pipeline.InputError:
            return False

    with ThreadPoolExecutor(8) as executor:
        assert sum(executor.map(is_released, range(16))) == len(pipeline.spending()) == 5


@pytest.mark.parametrize(
    "text", ["{", '{"format_version": 3}', "", '{"format_version": 2, "releases": [{}]}', "a,b\n1,2\n"]
)
def test_an_invalid_ledger_stops_the_run_and_is_not_modified(town, cli, text):
    town.append_text("ledger.json", text)
    assert cli("run", town.config, "--out", town.output_directory, "--ledger", town.directory / "ledger.json")[0] == 2
    assert ((town.directory / "ledger.json").read_text(), town.output_directory.exists()) == (text, False)


def test_the_checksum_of_records_never_changes(town):
    assert (
        ReleaseInputs.from_config(town.config, None).read_dataset(None).persons.compute_checksum(["persons"])
        == "eb5d7accac95b6a2"
    )
