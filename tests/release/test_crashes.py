"""Runs that are killed, or that fill the disk."""

import errno

import pytest

from benchmarks.kills import KILL_MODES, run_kill_trials
from pipeline.storage import contents, directory
from tests.samples import read_all_tables


def test_a_killed_run_resumes_to_the_same_tables(tmp_path):
    assert run_kill_trials(tmp_path, len(KILL_MODES)) > 0


@pytest.mark.parametrize(
    ("module", "function_name"), [(directory, "write_atomically"), (contents, "create_table_tasks")]
)
def test_a_full_disk_leaves_no_public_directory_and_the_run_resumes(town, cli, monkeypatch, module, function_name):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(module, function_name, raise_disk_full)
        exit_status, output = cli("run", town.config, "--out", town.output_directory, "--seed", 1)
    assert (exit_status, "No space left" in output, (town.output_directory / "public").exists()) == (1, True, False)
    assert read_all_tables(town.run()) == read_all_tables(town.run("uninterrupted"))
