"""NFS, macOS, a read-only installation, and files that other programs open."""

import errno
import fcntl
import os
import subprocess
import sys
from pathlib import Path

import pytest

import pipeline
from pipeline.storage.directory import lock_release_directory, write_atomically
from tests.samples import read_all_tables

F_FULLFSYNC = 51


def test_lock_follows_the_nfs_rule(town, monkeypatch):
    expected, local_flock = read_all_tables(town.run("local")), fcntl.flock

    def flock_on_nfs(descriptor, operation):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "an exclusive lock requires write access")
        local_flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", flock_on_nfs)
    with (
        lock_release_directory(town.output_directory),
        pytest.raises(pipeline.InputError, match="another run is using"),
    ):
        town.run()
    assert list(town.output_directory.iterdir()) == []
    assert read_all_tables(town.run()) == expected


def test_lock_on_a_replaced_file_is_rejected(tmp_path, monkeypatch):
    def replace_lock_file(descriptor, operation):
        (path := tmp_path / "confidential/CONFIDENTIAL.txt").unlink()
        path.touch()

    monkeypatch.setattr(fcntl, "flock", replace_lock_file)
    with pytest.raises(pipeline.InputError, match="another run is using"), lock_release_directory(tmp_path):
        pass


def simulate_macos(monkeypatch, error_number=None):
    """Return the list of (call, inode) that is flushed. F_FULLFSYNC fails with `error_number`, if it is set."""
    calls = []

    def call_fcntl(descriptor, command):
        assert command == F_FULLFSYNC
        if error_number:
            raise OSError(error_number, os.strerror(error_number))
        calls.append(("F_FULLFSYNC", os.fstat(descriptor).st_ino))

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", F_FULLFSYNC, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", call_fcntl)
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append(("fsync", os.fstat(descriptor).st_ino)))
    return calls


@pytest.mark.parametrize(("error_number", "expected_call"), [(None, "F_FULLFSYNC"), (errno.ENOTSUP, "fsync")])
def test_release_is_flushed_with_fullfsync_where_supported(town, monkeypatch, error_number, expected_call):
    calls = simulate_macos(monkeypatch, error_number)
    release = town.run()
    paths = [*release.public.rglob("*"), town.output_directory, town.output_directory / "confidential/run.json"]
    assert {(expected_call, path.stat().st_ino) for path in paths} <= set(calls)
    assert {call for call, _ in calls} == {expected_call}


def test_failed_fullfsync_keeps_the_previous_file(tmp_path, monkeypatch):
    write_atomically(tmp_path / "ledger.json", [b"old"])
    simulate_macos(monkeypatch, errno.EIO)
    with pytest.raises(OSError, match=r"ledger\.json"):
        write_atomically(tmp_path / "ledger.json", [b"new"])
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"ledger.json": b"old"}


def call_compiled_function(directory, increment, max_file_bytes=None, **environment):
    """In a new process, return `40 + increment` from a compiled function, and the number of cache hits."""
    source = f"@compile_kernel\ndef add(value):\n    return value + {increment}\n"
    (directory / "kernel.py").write_text(f"from geography.arrays import compile_kernel\n{source}")
    program = "from kernel import add; print(add(40), len(add.stats.cache_hits))"
    if max_file_bytes:
        program = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({max_file_bytes},) * 2); {program}"
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "NUMBA_CACHE_DIR": ""} | environment
    output = subprocess.check_output([sys.executable, "-B", "-c", program], cwd=directory, env=environment)
    return tuple(map(int, output.split()))


def test_function_compiles_without_a_writable_cache_directory(tmp_path):
    (regular_file := tmp_path / "__pycache__").touch()
    assert call_compiled_function(tmp_path, 2, HOME=str(regular_file), XDG_CACHE_HOME=str(regular_file)) == (42, 0)


@pytest.mark.slow
def test_failed_cache_write_leaves_no_stale_machine_code(tmp_path):
    assert call_compiled_function(tmp_path, 1) == (41, 0)
    assert call_compiled_function(tmp_path, 1) == (41, 1)
    assert call_compiled_function(tmp_path, 2, max_file_bytes=3000) == (42, 0)  # only the index fits
    assert call_compiled_function(tmp_path, 2) == (42, 0)


def test_exported_database_has_the_storage_version_of_duckdb_1_0(town):
    pipeline.export(town.run().public, town.directory / "export", "duckdb")
    header = (town.directory / "export/tables.duckdb").read_bytes()[8:20]
    assert header == b"DUCK" + (64).to_bytes(8, "little")
