"""The preflight check, the memory limit, the log, and checkpoints."""

import json
import shutil
from collections import namedtuple

import polars as pl
import pytest

import pipeline
from pipeline.estimation import tree
from pipeline.methods.topdown import measure
from pipeline.release import runner
from pipeline.release.inputs import ReleaseInputs
from pipeline.release.resources import ResourceEstimate
from pipeline.runtime.workers import Resources
from tests.samples import read_all_tables


def test_preflight_writes_nothing_and_draws_no_noise(town, cli, temporary_ledger, monkeypatch):
    monkeypatch.setattr(measure.NoisyMeasurements, "__init__", None)
    before = set(town.directory.rglob("*"))
    exit_status, output = cli("run", town.config, "--out", town.output_directory, "--check")
    assert (exit_status, set(town.directory.rglob("*")), temporary_ledger.exists()) == (0, before, False)
    assert f"ok: data: {town.persons['n'].sum()} people" in output
    assert "ok: ledger: rho = 1 would be charged" in output


def test_preflight_lists_every_error_type_with_its_row_count(town, cli):
    town.append_text("areas.csv", "02101,07,0,x\n")
    rows = ["01101,house,09,f,1", "01101,house,77,x,1", "09999,house,01,f,2", "01101,house,,f,-1", "01102,dorm,01,f,1"]
    town.append_text(
        "persons.csv", "\n".join([*rows, "01101,dorm,02,f,1", "01201,dorm,02,f,1", "01101,house,01,f,1,9\n"])
    )
    errors, first_line = pipeline.check(town.config, town.output_directory).faults, len(town.persons) + 2
    expected = {
        "geography": [("1 row", "duplicate area '02101'")],
        "data": [
            ("1 row", f"line {first_line + 7}: has more cells"),
            ("1 row", f"line {first_line + 2}, column geoid: '09999' is not an area"),
            ("2 rows", f"line {first_line}, column age: '09' is not a category"),
            ("1 row", f"line {first_line + 3}, column age: the cell is empty"),
            ("1 row", f"line {first_line + 1}, column sex: 'x'"),
            ("1 row", f"line {first_line + 3}, column n: -1 is negative"),
            ("1 row", f"line {first_line + 4}: breaks the structural zero"),
        ],
        "invariants": [("2 rows", "block 01101 has more than 0")],
    }
    assert list(errors) == list(expected)
    for section, expected_errors in expected.items():
        assert [
            (line.split(":")[0], text in line) for line, (_, text) in zip(errors[section], expected_errors, strict=True)
        ] == [(count, True) for count, _ in expected_errors]
    assert cli("run", town.config, "--out", town.output_directory, "--check")[0] == 2


def test_preflight_checks_ledger_output_directory_disk_and_memory(town, monkeypatch):
    town.run(seed=None)
    assert not pipeline.check(town.config, town.output_directory).faults
    assert list(pipeline.check(town.config, town.output_directory, seed=1).faults) == ["folder"]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(10))
    assert set(pipeline.check(town.config, town.directory / "new", memory="1MB").faults) == {"ledger", "disk", "memory"}


def test_preflight_lists_skipped_checks(town):
    town.replace_text("config.toml", "rho", "rhoo")
    output = str(pipeline.check(town.config, town.output_directory))
    assert "Did you mean 'rho'" in output
    assert "not checked until the errors are corrected: data" in output


@pytest.mark.parametrize(
    ("text", "expected_bytes"), [("6", 6 << 30), (0.5, 1 << 29), ("800MB", 8 * 10**8), ("1.5 GiB", 3 << 29)]
)
def test_memory_sizes_are_parsed(text, expected_bytes):
    assert Resources.from_options(None, text).memory == expected_bytes


@pytest.mark.parametrize("text", ["", "0", "-1", "six", "1,5GB"])
def test_an_invalid_memory_size_is_rejected(text):
    with pytest.raises(pipeline.InputError, match="such as 6GiB"):
        Resources.from_options(None, text)


def test_a_lower_memory_limit_reduces_the_worker_count_and_then_rejects_the_run(town, cli):
    inputs = ReleaseInputs.from_config(town.config, None)
    estimate = ResourceEstimate(inputs, inputs.read_dataset(None).persons)
    limits = [int(estimate.get_peak_memory(Resources(count))) + 1 for count in (8, 3, 1)]
    assert [estimate.limit_workers(Resources(8, limit)).workers for limit in limits] == [8, 3, 1]
    exit_status, output = cli("run", town.config, "--out", town.output_directory, "--memory", "10MB")
    assert (exit_status, "even with one worker" in output, town.output_directory.exists()) == (2, True, False)


def run_until_interrupted(town, monkeypatch, module, function_name):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(module, function_name, lambda *_, **__: (_ for _ in ()).throw(KeyboardInterrupt))
        town.run()


def test_a_resumed_run_reuses_checkpoints_and_may_change_its_resources(town, monkeypatch):
    expected = read_all_tables(town.run("uninterrupted"))
    run_until_interrupted(town, monkeypatch, runner, "write_release")
    for task in ("_pool_batch", "_estimate_batch"):
        monkeypatch.setattr(tree, task, lambda *_: pytest.fail("a finished task was run again"))
    assert read_all_tables(town.run(workers=1, memory=4)) == expected
    assert not (town.output_directory / "confidential/checkpoints").exists()


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: content[:-3],
        lambda content: content[:-9] + b"\xff" + content[-8:],
        lambda content: bytes(len(content)),
    ],
)
def test_corrupt_checkpoints_are_recomputed(town, monkeypatch, corrupt):
    monkeypatch.setattr(tree, "MAX_BATCH_VALUES", 1)
    expected = read_all_tables(town.run("uninterrupted"))
    run_until_interrupted(town, monkeypatch, runner, "write_release")
    paths = list((town.output_directory / "confidential/checkpoints").iterdir())
    assert len(paths) == 7
    for path in paths:
        path.write_bytes(corrupt(path.read_bytes()))
    assert read_all_tables(town.run()) == expected


def test_the_log_records_each_attempt_and_contains_no_counts(town, monkeypatch):
    run_until_interrupted(town, monkeypatch, runner, "write_release")
    town.run()
    log = pl.read_ndjson(town.output_directory / "confidential/log.jsonl")
    assert [event for event in log["event"] if "stage" not in event] == [
        *("run began", "solver limits", "failed"),
        *("run began", "solver limits", "finished"),
    ]
    assert set(log.columns) == {
        *("time", "event", "stage", "seconds", "peak_mib", "version", "workers", "memory", "scheduler", "error"),
        *("iteration_limit", "deterministic_time_limit"),
    }
    assert set(log["stage"].drop_nulls()) == set(
        json.loads((town.output_directory / "confidential/timings.json").read_text())
    )


def test_preflight_rejects_the_same_output_directories_as_run(town, monkeypatch):
    assert "folder" in pipeline.check(town.config, town.directory / "persons.csv/out").faults
    run_until_interrupted(town, monkeypatch, runner, "write_release")
    assert pipeline.check(town.config, town.output_directory, seed=1).passed["folder"] == "it holds this run, to resume"
    (town.output_directory / "confidential/key").unlink()
    assert "key or snapshot is gone" in pipeline.check(town.config, town.output_directory, seed=1).faults["folder"][0]
    (town.run("finished").public / "tables/total.parquet").unlink()
    assert "is missing" in pipeline.check(town.config, town.directory / "finished", seed=1).faults["folder"][0]
