"""The 1,227,744-cell DHC schema: error and CPU time on two counties, or time and memory of synthetic nations.

python -m benchmarks.dhc
python -m benchmarks.dhc INPUT_CACHE_DIRECTORY MILLIONS...
"""

import json
import shutil
import sys
import tempfile
from fractions import Fraction
from pathlib import Path
from statistics import geometric_mean, mean

import polars as pl

import pipeline
from benchmarks.common import (
    SHARED,
    TALLYVEIL,
    CommandResult,
    compute_mean_errors,
    generate_inputs,
    measure_command,
    print_table,
    read_config,
    require_shared_data,
)

CASE = SHARED / "cases/franklin_dhc.toml"
SCORED_LEVELS = ("tract", "block_group", "block")
SEED_COUNT = 3
RURAL_COUNTY = "01105"  # Perry County, Alabama


def score_franklin(directory: Path) -> None:
    baseline = json.loads((SHARED / "baseline/franklin2010_dhc_scores.json").read_text())["mae"]
    score_county("Franklin County", {}, baseline, directory / "franklin")


def score_rural_county(directory: Path) -> None:
    """Score synthetic persons with the size and composition of a rural county, under Franklin County's config."""
    counties = pl.read_csv(SHARED / "data/us2010_county_counts.csv", infer_schema=False).filter(geoid=RURAL_COUNTY)
    pipeline.synth(None, directory / "rural", counties=counties, schema="dhc")
    paths = {"data": directory / "persons.parquet", "geography": directory / "blocks.parquet"}
    persons = pl.read_parquet(directory / "rural/persons.parquet")
    persons.group_by("geoid", *read_config(CASE)["attributes"]).len("count").write_parquet(paths["data"])
    persons.select(pl.col("geoid").unique()).write_parquet(paths["geography"])
    runs = [json.loads(run_baseline(paths["data"], seed, directory).output)["mae"] for seed in range(SEED_COUNT)]
    baseline = {key: mean(run[key] for run in runs) for key in runs[0]}
    score_county(f"A rural county of {len(persons):,} persons", paths, baseline, directory / "rural")


def run_baseline(persons: Path, seed: int, directory: Path) -> CommandResult:
    trial = SHARED / "baseline/dhc_trial.py", persons, "nnls", seed
    return measure_command("env", f"NUMBA_CACHE_DIR={directory}", sys.executable, "-B", *trial)


def score_county(heading: str, paths: dict[str, Path], baseline: dict[str, float], directory: Path) -> None:
    step = read_config(CASE)["protect"][0]
    weights = {name: level["weight"] for name, level in step["levels"].items()}
    block_cap = 2 * Fraction(step["rho"]) * weights["block"] / sum(weights.values())
    planned = read_config(CASE, levels=None, plan={"caps": {"block": str(block_cap)}})
    for name, config in {"the production split": read_config(CASE), "a planned split": planned}.items():
        for section, path in paths.items():
            config[section]["path"] = path
        errors = [
            compute_mean_errors(pipeline.run(config, directory / name / str(s), seed=s)) for s in range(SEED_COUNT)
        ]
        ratios = {key: mean(run[key] for run in errors) / value for key, value in baseline.items()}
        rows = pl.DataFrame(
            [(*key.split("/"), ratio) for key, ratio in ratios.items()], ["level", "table", "ratio"], orient="row"
        )
        score = geometric_mean(rows.filter(pl.col("level").is_in(SCORED_LEVELS))["ratio"])
        print_table(
            f"{heading}: MAE ratios with {name}: geometric mean {score:.3f}",
            rows.pivot("table", index="level"),
        )


def time_franklin(directory: Path) -> None:
    result = measure_command(TALLYVEIL, "run", CASE, "--seed", 0, "--out", directory / "timed")
    baseline = run_baseline(SHARED / "data/franklin2010_dhc.parquet", 0, directory)
    print(
        f"\n`run`: {result.cpu_seconds:.1f} s of CPU and {result.peak_gib:.1f} GiB, "
        f"1/{baseline.cpu_seconds / result.cpu_seconds:.1f} of the baseline's {baseline.cpu_seconds:.0f} s"
    )


def time_nations(input_directory: Path, sizes: list[int], directory: Path) -> None:
    rows, counties = [], SHARED / "data/us2010_county_counts.csv"
    for millions in sizes:
        inputs = input_directory / str(millions)
        config = generate_inputs(inputs, "--schema", "dhc", "--counties", counties, "--persons", millions * 10**6)
        if not (inputs / "redistricting/public").exists():
            measure_command(
                TALLYVEIL, "run", inputs / "redistricting.toml", "--seed", 0, "--out", inputs / "redistricting"
            )
        result = measure_command(TALLYVEIL, "run", config, "--seed", 0, "--out", directory / "release")
        rows.append(
            {
                "millions": millions,
                "wall time, s": result.wall_seconds,
                "CPU, s": result.cpu_seconds,
                "GiB": result.peak_gib,
            }
        )
        print(
            rows[-1],
            json.loads((directory / "release/confidential/timings.json").read_text()),
            result.output,
            flush=True,
        )
        shutil.rmtree(directory / "release")
    print_table("`run`, with its verification", pl.DataFrame(rows), 1)


if __name__ == "__main__":
    require_shared_data()
    with tempfile.TemporaryDirectory() as temporary_directory:
        if len(sys.argv) > 1:
            time_nations(Path(sys.argv[1]), list(map(int, sys.argv[2:])), Path(temporary_directory))
        else:
            score_franklin(Path(temporary_directory))
            score_rural_county(Path(temporary_directory))
            time_franklin(Path(temporary_directory))
