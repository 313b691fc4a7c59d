"""Synthetic nations with the 2020 schema, constraints and budget: time and memory by size.

python -m benchmarks.nation [INPUT_CACHE_DIRECTORY]
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import polars as pl

from benchmarks.common import SHARED, TALLYVEIL, generate_inputs, measure_command, print_table, time_reference

REFERENCE_BLOCK_COUNT = 17_850
RUNS = [(3, []), (30, []), (331, []), (331, ["--memory", "5GiB"])]  # millions of persons, and options of `run`


def main(input_directory: Path, output_directory: Path) -> None:
    measure_command(TALLYVEIL, "demo", "--out", output_directory / "demo")  # fills the compilation cache
    release, rows = output_directory / "release", []
    for millions, options in RUNS:
        config = generate_inputs(input_directory / str(millions), "--persons", millions * 10**6)
        block_count = len(pl.read_parquet(config.with_name("blocks.parquet")))
        result = measure_command(TALLYVEIL, "run", config, "--seed", 0, "--out", release, *options)
        row = {
            "millions": millions,
            "blocks": f"{block_count:,}",
            "options": " ".join(options),
            "wall time, s": result.wall_seconds,
            "CPU, s": result.cpu_seconds,
            "CPU per person, µs": result.cpu_seconds / millions,
            "GiB": result.peak_gib,
        }
        print(row, json.loads((release / "confidential/timings.json").read_text()), flush=True)
        if millions == 331 and not options:
            if SHARED.exists():
                seconds = time_reference()
                ratio = seconds / REFERENCE_BLOCK_COUNT / (result.cpu_seconds / block_count)
                print(f"CPU time per block: 1/{ratio:.1f} of the reference's, which took {seconds:.1f} s", flush=True)
            for command in ("verify", "report"):
                result = measure_command(TALLYVEIL, command, release)
                print(f"{command}: {result.wall_seconds:.0f} s, {result.peak_gib:.1f} GiB", flush=True)
        rows.append(row)
        shutil.rmtree(release)
    print_table("`run`, with its verification", pl.DataFrame(rows))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else temporary_directory), Path(temporary_directory))
