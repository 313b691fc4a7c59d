"""CPU time of whole commands on Rhode Island, compared with a reference implementation of the 2020 method.

python -m benchmarks.rhode_island
"""

import statistics
import tempfile
from pathlib import Path

from benchmarks.common import SHARED, TALLYVEIL, measure_command, require_shared_data, time_reference

SEEDS = range(6)


def main(directory: Path) -> None:
    config_text = (SHARED / "cases/ri2010.toml").read_text().replace('"../', f'"{SHARED}/')
    reference_seconds = time_reference()
    print(f"reference: {reference_seconds:.1f} s")
    for estimator in ("bayes", "pooled"):
        config, releases = directory / f"{estimator}.toml", [directory / f"{estimator}{seed}" for seed in SEEDS]
        config.write_text(config_text.replace("[[protect]]", f'[[protect]]\nestimator = "{estimator}"'))
        runs = [measure_command(TALLYVEIL, "run", config, "--seed", seed, "--out", releases[seed]) for seed in SEEDS]
        reports = [measure_command(TALLYVEIL, "report", release) for release in releases]
        # The first of each is excluded, because it may include compilation.
        run_seconds, report_seconds = (
            statistics.median(result.cpu_seconds for result in results[1:]) for results in (runs, reports)
        )
        print(
            f"run, {estimator}: {run_seconds:.2f} s, 1/{reference_seconds / run_seconds:.1f} of the reference; "
            f"report: {report_seconds:.2f} s"
        )
    study = measure_command(TALLYVEIL, "compare", SHARED / "cases/study.toml", "--out", directory / "study")
    print(f"compare, 21 runs: {study.cpu_seconds:.0f} s of CPU, {study.wall_seconds:.0f} s of wall time")


if __name__ == "__main__":
    require_shared_data()
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
