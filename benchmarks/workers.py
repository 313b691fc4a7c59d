"""Speedup of two workers over one, and its upper bound on the host: two concurrent runs with one worker each.

python -m benchmarks.workers [INPUT_CACHE_DIRECTORY]
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.common import TALLYVEIL, generate_inputs, measure_command

MILLION_PERSONS = 100


def main(input_directory: Path) -> None:
    config = generate_inputs(input_directory / str(MILLION_PERSONS), "--persons", MILLION_PERSONS * 10**6)

    def time_run(worker_count: int) -> float:
        with tempfile.TemporaryDirectory() as release:
            result = measure_command(TALLYVEIL, "run", config, "--seed", 0, "--out", release, "--workers", worker_count)
        print(f"--workers {worker_count}: {result.wall_seconds:.1f} s", flush=True)
        return result.wall_seconds

    with tempfile.TemporaryDirectory() as release:
        warmup_config = generate_inputs(input_directory / "3", "--persons", 3 * 10**6)
        measure_command(TALLYVEIL, "run", warmup_config, "--seed", 0, "--out", release)  # fills the compilation cache
    timings = [time_run(worker_count) for worker_count in (2, 1, 1, 2)]  # this order cancels a linear drift
    serial_seconds, parallel_seconds = timings[1] + timings[2], timings[0] + timings[3]
    print(f"Two workers are {serial_seconds / parallel_seconds:.2f} times as fast as one")
    with ThreadPoolExecutor(2) as executor:
        print(f"Two concurrent runs are {serial_seconds / max(executor.map(time_run, (1, 1))):.2f} times as fast")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else temporary_directory))
