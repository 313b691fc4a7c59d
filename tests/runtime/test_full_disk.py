"""Every command that writes, with RLIMIT_FSIZE in place of a full disk."""

import errno
import gc
import json
import re
import resource
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import pipeline
from pipeline.api.exporting import FORMATS
from tests.samples import read_all_tables

RESUME_STATE = {"CONFIDENTIAL.txt", "log.jsonl", "run.json", "key", "snapshot", "checkpoints"}


@contextmanager
def limit_file_size(max_bytes):
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)


@pytest.fixture
def assert_write_error(cli):
    """Return a function that runs a command under a file size limit, and expects one message and exit status 1."""

    def run_command(max_bytes, *arguments):
        with limit_file_size(max_bytes):
            exit_status, output = cli(*arguments)
            gc.unfreeze()
            gc.collect(1)  # the finalizer of a file that is still open would fail the test
        messages = [line for line in output.splitlines() if line.startswith("error: ")]
        assert (exit_status, len(messages)) == (1, 1), output
        assert output.endswith(f"{messages[0]}\n")
        assert "File too large" in messages[0]

    return run_command


@pytest.fixture(scope="module")
def census_release(tmp_path_factory):
    directory = tmp_path_factory.mktemp("census")
    config = pipeline.synth(300, directory)
    config.write_text(re.sub("(publish_measurements|microdata) = false", r"\1 = true", config.read_text()))
    return pipeline.run(config, directory / "release", seed=0).public


def get_largest_file_size(directory):
    return max(path.stat().st_size for path in directory.rglob("*") if path.is_file())


@pytest.mark.parametrize("format_name", FORMATS)
def test_export_leaves_no_file(census_release, tmp_path, assert_write_error, format_name):
    pipeline.export(census_release, tmp_path / "complete", format_name)
    file_bytes = get_largest_file_size(tmp_path / "complete")
    for max_bytes in (10, file_bytes // 8, file_bytes // 2, file_bytes - 100):
        assert_write_error(max_bytes, "export", census_release, "--format", format_name, "--out", tmp_path / "out")
        assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("max_bytes", [10, 150, 500, 1500, 3000, 4000])
def test_run_keeps_only_its_resume_state(town, assert_write_error, max_bytes):
    expected = read_all_tables(town.run("complete"))
    assert_write_error(max_bytes, "run", town.config, "--out", town.output_directory, "--seed", 1)
    assert [path.name for path in town.output_directory.iterdir()] == ["confidential"]
    file_names = {path.name for path in (town.output_directory / "confidential").iterdir()}
    assert file_names <= (RESUME_STATE if "run.json" in file_names else {"CONFIDENTIAL.txt"})
    assert read_all_tables(town.run()) == expected
    events = [
        json.loads(line)["event"]
        for line in (town.output_directory / "confidential/log.jsonl").read_text().splitlines()
    ]
    assert events[-1] == "finished"


def test_truncated_snapshot_is_not_committed(town, assert_write_error, monkeypatch):
    """The limit admits the 128-byte header of an array, and truncates its last buffered write."""
    monkeypatch.setattr("pipeline.storage.directory.write_atomically", lambda *_: pytest.fail("run.json was written"))
    assert_write_error(130, "run", town.config, "--out", town.output_directory, "--seed", 1)


@pytest.mark.parametrize("command", ["init", "synth", "estimate", "bootstrap", "report"])
def test_other_commands_leave_no_file(town, assert_write_error, command):
    town.run()
    output_directory = town.directory / "new"
    arguments = {
        "init": [output_directory, "--preset", "regions"],
        "synth": ["--persons", 300, "--out", output_directory],
        "estimate": [town.output_directory, "--out", output_directory],
        "bootstrap": [town.output_directory, "--replicates", 2, "--out", output_directory],
        "report": [town.output_directory],
    }
    previous_paths = set(town.directory.rglob("*"))
    assert_write_error(1000, command, *arguments[command])
    new_files = [path for path in set(town.directory.rglob("*")) - previous_paths if path.is_file()]
    assert [path for path in new_files if not RESUME_STATE.intersection(path.parts)] == []


def test_full_disk_at_mkdir_is_not_an_input_error(town, cli, monkeypatch):
    town.run("complete")

    def fail_mkdir(path, *_, **__):
        raise OSError(errno.ENOSPC, "No space left on device", str(path))

    monkeypatch.setattr(Path, "mkdir", fail_mkdir)
    assert cli("run", town.config, "--out", town.output_directory, "--seed", 1)[0] == 1
    assert cli("export", town.directory / "complete", "--out", town.output_directory)[0] == 1


def test_failed_write_to_standard_output(tmp_path):
    program = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1)); import pipeline.cli as c; c.main()"
    with (tmp_path / "output").open("w") as file:
        result = subprocess.run([sys.executable, "-B", "-c", program, "--version"], stdout=file, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr.count(b"\n"), b"File too large" in result.stderr) == (1, 1, True)
