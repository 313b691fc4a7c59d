"""Small count rounding on Rhode Island, and a synthetic European census from a CSV file to SDMX and to requests.

python -m benchmarks.european [rounding] [census] [fit] [--persons N] [--inputs DIR] [--workers N]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import polars as pl

import pipeline
from benchmarks.common import SHARED, TALLYVEIL, generate_inputs, measure_command, read_config, require_shared_data
from pipeline.metrics.ground_truth import GroundTruth
from pipeline.release.inputs import ReleaseInputs
from pipeline.storage.tables import iterate_table_frames

SEEDS = range(3)
FIT_PERSONS = 1_000_000
REQUESTS = [
    ["sex * age_l * education", "--level", "nuts3", "--margins"],
    ["age * activity", "--level", "nuts2", "--subtotals", "age_m", "--where", "birthplace=NEU"],
    ["sex * age_l * birthplace * education", "--level", "nuts2"],
    ["marital * education", "--level", "lau", "--margins"],
    ["sex * residence", "--level", "grid"],
]


def compute_deviations(config: dict[str, Any], seed: int) -> tuple[pl.Series, float]:
    """Return the absolute deviation of each distinct cell that is not 0 both ways, and the CPU seconds of the run."""
    inputs = ReleaseInputs.from_config(config, None)
    truth, frames = GroundTruth(inputs.design, inputs.read_dataset(None).persons), []
    with tempfile.TemporaryDirectory() as output_directory:
        start_time = time.process_time()
        release = pipeline.run(config, output_directory, seed=seed, workers=1)
        cpu_seconds = time.process_time() - start_time
        for table in inputs.design.tables:
            true = pl.concat(iterate_table_frames(table, truth.compute_table_counts(table).values()))
            keys = [name for name in true.columns if name != "count"]
            frames.append(true.cast({pl.Enum: pl.String}).join(release.table(table.name), keys, "full", coalesce=True))
    cells = pl.concat(frames, how="diagonal").with_columns(pl.col(pl.String).fill_null("Total")).fill_null(0).unique()
    return (cells["count"] - cells["count_right"]).abs(), cpu_seconds


def print_deviations(label: str, config: dict[str, Any], seed: int) -> None:
    deviations, cpu_seconds = compute_deviations(config, seed)
    figures = f"{len(deviations):,} | {deviations.max()} | {deviations.mean():.3f} | {cpu_seconds:.1f}"
    print(f"| {label} | {seed} | {figures} |", flush=True)


def print_deviation_header() -> None:
    print("\n| settings | seed | cells | largest deviation | mean deviation | CPU s |\n|---|---|---|---|---|---|")


def measure_rounding() -> None:
    require_shared_data()
    print_deviation_header()
    for adjust_large in (True, False):
        step = {"method": "small_count_round", "adjust_large": adjust_large}
        config = read_config(SHARED / "cases/suppress_counts.toml") | {"protect": [step]}
        for seed in SEEDS:
            print_deviations(f"adjust_large = {adjust_large}", config, seed)


def measure_fit(directory: Path) -> None:
    """Compare the cell key method with and without the joint fit. There is no swap, so deviations are their own."""
    path = generate_inputs(directory / "fit", "--schema", "eu_census", "--persons", FIT_PERSONS)
    print_deviation_header()
    for additive in (False, True):
        config = read_config(path, {"second": {"grid": {"path": path.parent / "grid.csv", "column": "square"}}})
        config["protect"] = [config["protect"][-1] | {"additive": additive, "on_demand": None}]
        config["invariants"]["exact"] = [{"level": "lau", "query": "total"}] if additive else []
        print_deviations(f"additive = {additive}", config, 0)


def measure_census(config: Path, directory: Path, workers: int) -> None:
    release, ledger = directory / "release", ["--ledger", directory / "ledger.json"]
    commands: dict[str, list[object]] = {
        "run": ["run", config, "--out", release, "--workers", workers, *ledger],
        "export": ["export", release, "--format", "sdmx", "--out", directory / "sdmx"],
    }
    for index, request in enumerate(REQUESTS):
        commands[f"table {' '.join(request)}"] = ["table", release, *request, "--out", directory / str(index), *ledger]
    print("\n| command | CPU s | wall s | GiB | areas answered |\n|---|---|---|---|---|")
    for label, arguments in commands.items():
        result = measure_command(TALLYVEIL, *arguments)
        answered = ""
        if arguments[0] == "table":
            entry = json.loads((release / "confidential/requests.jsonl").read_text().splitlines()[-1])
            answered = f"{entry['published_areas']:,} of {entry['published_areas'] + entry['withheld_areas']:,}"
        figures = f"{result.cpu_seconds:.2f} | {result.wall_seconds:.2f} | {result.peak_gib:.1f} | {answered}"
        print(f"| {label} | {figures} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=["rounding", "census", "fit"])
    parser.add_argument("--persons", type=int, default=10_000_000)
    parser.add_argument("--inputs", type=Path, help="a directory that keeps the synthetic census between runs")
    parser.add_argument("--workers", type=int, default=1)
    options = parser.parse_args()
    parts = options.parts or ["census", "fit", "rounding"]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if "census" in parts:
            inputs = options.inputs or scratch / "inputs"
            config_path = generate_inputs(inputs, "--schema", "eu_census", "--persons", options.persons)
            measure_census(config_path, scratch, options.workers)
        if "fit" in parts:
            measure_fit(scratch)
        if "rounding" in parts:
            measure_rounding()
