import gc
import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings
from threadpoolctl import threadpool_limits

from pipeline import cli as command_line
from pipeline.runtime.memory import retain_freed_memory
from tests.samples import SHARED, Town

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # the tests run in several processes, whose idle threads would spin
threadpool_limits(1)
os.fsync = lambda descriptor: None  # each release would wait for the disk; test_file_systems.py checks the calls
retain_freed_memory()
gc.set_threshold(50_000)  # the imported libraries make each full collection slow
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def temporary_ledger(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(state_directory := tmp_path_factory.mktemp("state")))
    return state_directory / "tallyveil/ledger.json"


@pytest.fixture
def town(tmp_path):
    return Town(tmp_path)


@pytest.fixture
def shared():
    if not SHARED.exists():
        pytest.skip("the census data directory shared/ is not next to this checkout")
    return SHARED


@pytest.fixture
def cli(monkeypatch, capsys):
    """Return a function that runs the CLI in this process and returns its exit status and combined output."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["tallyveil", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            command_line.main()
        gc.unfreeze()  # the command freezes all objects before it exits, which hides them from hypothesis
        return exit_info.value.code, "".join(capsys.readouterr())

    handler = signal.getsignal(signal.SIGTERM)
    yield run_command
    signal.signal(signal.SIGTERM, handler)  # the command installs its own
