"""Shared benchmark helpers: measuring a command, scoring a release and printing a table."""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl
import psutil

import pipeline
from pipeline.config.loader import read_toml

SHARED = Path(__file__).parents[2] / "shared"
TALLYVEIL = Path(sys.executable).parent / "tallyveil"


@dataclass(frozen=True)
class CommandResult:
    cpu_seconds: float  # of the command and all its workers
    wall_seconds: float
    peak_gib: float  # the total resident memory of its processes, sampled every 0.1 s
    output: str


def require_shared_data() -> None:
    """Exit with status 0 if `SHARED` does not exist."""
    if not SHARED.exists():
        print(f"Skipped: the census data and the baseline are not at {SHARED}")
        raise SystemExit


def measure_command(*command: object) -> CommandResult:
    """Run `command` and return its resource usage. If it fails, exit with its output."""
    start_time, peak_bytes, finished = time.monotonic(), 0, threading.Event()

    def sample_memory(root: psutil.Process) -> None:
        nonlocal peak_bytes
        while not finished.wait(0.1):
            with suppress(psutil.NoSuchProcess):
                processes = [root, *root.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(process.memory_info().rss for process in processes))

    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        assert process.stdout
        threading.Thread(target=sample_memory, args=[psutil.Process(process.pid)], daemon=True).start()
        output = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
        finished.set()
    if status:
        raise SystemExit(output)
    return CommandResult(usage.ru_utime + usage.ru_stime, time.monotonic() - start_time, peak_bytes / 2**30, output)


def generate_inputs(directory: Path, *arguments: object) -> Path:
    """Run `synth` with `arguments`, unless `directory` already has a config, and return the config's path."""
    if not (directory / "config.toml").exists():
        measure_command(TALLYVEIL, "synth", "--out", directory, *arguments)
    return directory / "config.toml"


def time_reference() -> float:
    """Return the CPU seconds that the reference reports on Rhode Island, which exclude its imports and reading."""
    paths = (SHARED / name for name in ("baseline/reference.py", "data/ri2010_counts.csv", "data/ri2010_blocks.csv"))
    return float(json.loads(measure_command(sys.executable, "-B", *paths).output)["cpu_seconds_per_run"])


def compute_mean_errors(release: pipeline.Release) -> dict[str, float]:
    """Return the mean absolute error by "level/table"."""
    rows = pipeline.report(release.public.parent).rows.filter(metric="mae", category="all", size_class="all")
    return {f"{level}/{table}": value for level, table, value in rows.select("level", "table", "value").rows()}


def read_config(path: Path, geography: Mapping[str, object] | None = None, **step: object) -> dict[str, Any]:
    """Read the config at `path`, with its input paths resolved.

    `geography` overrides keys of that section. `step` overrides keys of the last step, where None removes a key.
    """
    config = read_toml(path)
    for section in ("data", "geography"):
        config[section]["path"] = path.parent / config[section]["path"]
    config["geography"] |= geography or {}
    config["protect"][-1] = {key: value for key, value in (config["protect"][-1] | step).items() if value is not None}
    return config


def print_table(heading: str, frame: pl.DataFrame, decimals: int = 2) -> None:
    """Print `frame` as a Markdown table."""
    rows = [
        [f"{value:z.{decimals}f}" if isinstance(value, float) else str(value or "") for value in row]
        for row in frame.rows()
    ]
    print(
        f"\n{heading}\n",
        *(f"| {' | '.join(row)} |" for row in [frame.columns, ["---"] * frame.width, *rows]),
        sep="\n",
        flush=True,
    )
