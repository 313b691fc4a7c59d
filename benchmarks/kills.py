"""Kill runs at random times, resume them, and compare each result with that of an uninterrupted run.

python -m benchmarks.kills [RUN_COUNT]
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

import pipeline
from benchmarks.common import TALLYVEIL

KILL_MODES = ("SIGKILL", "SIGTERM", "Ctrl-C", "dead worker")
RESUME_STATE = {"key", "snapshot", "staging", "checkpoints"}


def kill_and_resume(
    config: Path, output_directory: Path, expected_checksums: dict[str, str], kill_mode: str, delay: float
) -> bool:
    """Kill a run after `delay` seconds, resume it, and return whether it was interrupted.

    Raises:
        AssertionError: A worker outlives the run, the checksums differ, or the resume state is not deleted.
    """
    command: list[str | Path] = [TALLYVEIL, "run", config, "--out", output_directory, "--seed", "0", "--workers", "2"]
    with subprocess.Popen(
        command, start_new_session=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        time.sleep(delay)
        children: list[psutil.Process] = []
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            children = [
                child for child in psutil.Process(process.pid).children() if "popen_loky" in str(child.cmdline())
            ]
            if kill_mode == "Ctrl-C":
                os.killpg(process.pid, signal.SIGINT)
            elif kill_mode == "dead worker" and children:
                children[0].kill()
            else:
                process.send_signal(signal.SIGTERM if kill_mode == "SIGTERM" else signal.SIGKILL)
        exit_status = process.wait(60)
    for child in children:
        for _ in range(100):
            with suppress(psutil.NoSuchProcess):
                if child.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.1)
                    continue
            break
        else:
            raise AssertionError("a worker outlived its run")
    if (output_directory / "public").exists():
        pipeline.verify(output_directory)
    if pipeline.run(config, output_directory, seed=0).manifest["checksums"] != expected_checksums:
        raise AssertionError(f"{kill_mode} after {delay:.2f} s changed the tables")
    if RESUME_STATE & {path.name for path in (output_directory / "confidential").iterdir()}:
        raise AssertionError(f"{kill_mode} after {delay:.2f} s left the key or other resume state on disk")
    return exit_status != 0


def run_kill_trials(directory: Path, run_count: int) -> int:
    """Kill and resume `run_count` runs, and return how many were interrupted before they finished."""
    config, generator = pipeline.init(directory), random.Random(0)
    expected_checksums = pipeline.run(config, directory / "uninterrupted", seed=0).manifest["checksums"]
    start_time = time.monotonic()
    command: list[str | Path] = [
        TALLYVEIL,
        "run",
        config,
        "--out",
        directory / "timed",
        "--seed",
        "0",
        "--workers",
        "2",
    ]
    subprocess.run(command, check=True, capture_output=True)
    duration = time.monotonic() - start_time
    delays = [generator.uniform(0.15, 0.95) * duration for _ in range(run_count)]
    return sum(
        kill_and_resume(config, directory / str(index), expected_checksums, KILL_MODES[index % len(KILL_MODES)], delay)
        for index, delay in enumerate(delays)
    )


if __name__ == "__main__":
    run_count = int(sys.argv[1]) if len(sys.argv) > 1 else 50
    with tempfile.TemporaryDirectory() as temporary_directory:
        interrupted_count = run_kill_trials(Path(temporary_directory), run_count)
    print(f"{interrupted_count} of {run_count} runs were interrupted, and all resumed to the same tables")
