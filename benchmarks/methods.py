"""CPU time of swapping and the cell key method on generated households, compared with other implementations.

python -m benchmarks.methods

A step is timed from records in memory to its result in memory, as the R calls are; the whole `run` is timed too.
sdcMicro is timed in the same run if `Rscript` can load it, and the ONS package if it is installed.
"""

import contextlib
import importlib.util
import io
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import pipeline
from pipeline.model.dataset import Dataset
from pipeline.model.universe import PERSONS
from pipeline.privacy.keys import Key
from pipeline.release.inputs import ReleaseInputs
from pipeline.runtime.progress import Progress
from pipeline.runtime.workers import Resources
from pipeline.steps.protocols import StepContext

LEAF_COUNTS = {100_000: 160, 1_000_000: 2_000, 10_000_000: 20_000}  # by person count
LEVELS = ["g1", "g2", "g3", "g4"]
CATEGORY_COUNTS = {"sex": 2, "age": 7, "nat": 20, "marital": 4, "education": 5, "activity": 4, "birth": 3}
SWAP = {"method": "swap", "rate": "0.05", "risk": ["age", "nat"], "similar": [["hsize", "tenure"], ["hsize"]]}
CELL_KEY = {"method": "cellkey", "record_key": "rkey", "max_noise": 3, "variance": "1.5"}
# CPU seconds at a million persons on a 2.8 GHz Xeon: sdcMicro 5.8.1 recordSwap, and cellKey 1.0.3 from setup to table.
RECORDED_R_SECONDS = {"swap": 15.7, "cellkey": 8.3}
R_SWAP = """
suppressMessages(library(sdcMicro)); persons <- data.table::fread(commandArgs(TRUE)[1]); start <- proc.time()
swapped <- recordSwap(persons, hid = "hid", hierarchy = c("g1", "g2", "g3", "g4"), swaprate = 0.05, k_anonymity = 3,
  similar = list(c("hsize", "tenure"), "hsize"), risk_variables = c("age", "nat"), seed = 1L)
cat("\n", sum((proc.time() - start)[1:2]))
"""


def generate_census(person_count: int) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the areas and the persons.

    Households have a mean size of 2.4 and are not sorted by area. The levels above the leaves have 4, 16 and 80 areas.
    """
    generator, leaf_count = np.random.default_rng(person_count), LEAF_COUNTS[person_count]
    area_counts = zip(LEVELS, (4, 16, 80, leaf_count), strict=True)
    areas = pl.DataFrame({level: np.arange(leaf_count) * area_count // leaf_count for level, area_count in area_counts})
    household_sizes = 1 + generator.choice(6, person_count, p=[0.33, 0.3, 0.15, 0.13, 0.06, 0.03])
    household_indices = np.repeat(np.arange(person_count), household_sizes)[:person_count]
    household_count, weights = household_indices[-1] + 1, generator.lognormal(0, 0.6, leaf_count)
    households = areas[generator.choice(leaf_count, household_count, p=weights / weights.sum())].with_columns(
        hid=np.arange(household_count) + 1,
        hsize=np.bincount(household_indices),
        tenure=generator.integers(3, size=household_count),
    )
    columns = {name: generator.integers(count, size=person_count) for name, count in CATEGORY_COUNTS.items()}
    is_majority = generator.random(person_count) < 0.85
    columns["nat"] = np.where(is_majority, 0, np.minimum(generator.geometric(0.2, person_count), 19))
    record_keys = generator.integers(10**8, size=person_count) / 10**8
    return areas, households[household_indices].with_columns(**columns, rkey=record_keys)


def create_config(step: Mapping[str, object], attributes: list[str], table: Mapping[str, object]) -> dict[str, Any]:
    return {
        "data": {"household": "hid"},
        "geography": {"levels": LEVELS},
        "attributes": {name: {"values": list(range(CATEGORY_COUNTS[name]))} for name in attributes},
        "tables": {"table": table},
        "protect": [step],
    }


def measure_cpu_seconds(function: Callable[[], object], repeat_count: int) -> float:
    """Return the median CPU time of `repeat_count` calls."""
    durations = []
    for _ in range(repeat_count):
        start_time = time.process_time()
        function()
        durations.append(time.process_time() - start_time)
    return statistics.median(durations)


def time_step(
    config: dict[str, Any], areas: pl.DataFrame, persons: pl.DataFrame, repeat_count: int
) -> tuple[float, float]:
    """Return the CPU seconds of the step alone, and of a whole run from data frames to a verified release."""
    inputs = ReleaseInputs.from_config(config, areas)
    records, steps = inputs.read_dataset(persons).persons, inputs.steps
    with tempfile.TemporaryDirectory() as directory:
        context = StepContext(Path(directory), Path(directory), Resources(1), Progress())

        def run_step() -> object:
            uncached_records = type(records)(records.arrays, records.columns, records.rows)
            if steps.record_steps:
                return steps.record_steps[0].transform_records(uncached_records, Key.from_entropy(), context)
            tables = steps.table_step.protect_tables(Dataset({PERSONS: uncached_records}), Key.from_entropy(), context)
            return list(tables.counts(inputs.design.tables[0]))

        def run_release() -> None:
            output_directory = tempfile.mkdtemp(dir=directory)
            pipeline.run(config, output_directory, data=persons, geography=areas, ledger=f"{output_directory}.json")

        run_seconds = measure_cpu_seconds(run_release, min(repeat_count, 3))
        return measure_cpu_seconds(run_step, repeat_count), run_seconds


def time_sdcmicro(persons: pl.DataFrame) -> float | None:
    if not shutil.which("Rscript"):
        return None
    with tempfile.TemporaryDirectory() as directory:
        persons.select("hid", *LEVELS, "hsize", "tenure", "age", "nat").write_csv(Path(directory, "persons.csv"))
        Path(directory, "swap.R").write_text(R_SWAP)
        result = subprocess.run(["Rscript", "swap.R", "persons.csv"], cwd=directory, capture_output=True, text=True)
    return float(result.stdout.split()[-1]) if result.returncode == 0 else None


def time_ons(persons: pl.DataFrame) -> float | None:
    """Return the ONS package's CPU seconds, if it is installed. It has no margins, so the table takes 20 calls."""
    if not importlib.util.find_spec("cell_key_perturbation"):
        return None
    import pandas as pd
    from cell_key_perturbation.create_perturbed_table import create_perturbed_table
    from cell_key_perturbation.utils.generate_test_ptable import generate_ptable_10_5_rule

    persons = persons.select(*LEVELS, "sex", "age", nation=0, key=(pl.col("rkey") * 256).cast(pl.Int64))
    frame, ptable = pd.DataFrame({column.name: column.to_numpy() for column in persons}), generate_ptable_10_5_rule()
    calls = [([level], axes) for level in ["nation", *LEVELS] for axes in ([], ["sex"], ["age"], ["sex", "age"])]
    with contextlib.redirect_stdout(io.StringIO()):
        return measure_cpu_seconds(lambda: [create_perturbed_table(frame, ptable, *call, "key") for call in calls], 1)


def main() -> None:
    configs = {
        "swap": create_config(SWAP, ["age", "nat"], {"query": "age"}),
        "cellkey": create_config(CELL_KEY, ["sex", "age"], {"query": "sex * age", "margins": True}),
    }
    timings, baselines = {}, {}
    print("| step | persons | step alone, s | whole run, s |\n|---|---|---|---|")
    for person_count in LEAF_COUNTS:
        areas, persons = generate_census(person_count)
        for name, config in configs.items():
            step_seconds, run_seconds = time_step(config, areas, persons, 7)
            timings[name, person_count] = step_seconds
            print(f"| {name} | {person_count:,} | {step_seconds:.3f} | {run_seconds:.2f} |", flush=True)
        if person_count == 1_000_000:
            baselines["swap"] = "sdcMicro", time_sdcmicro(persons)
            baselines["cellkey"] = "the ONS package", time_ons(persons)
            hypercube = {"query": " * ".join(CATEGORY_COUNTS), "margins": True, "levels": ["nation", "g1", "g2"]}
            cell_count = 21 * np.prod([count + 1 for count in CATEGORY_COUNTS.values()])
            config = create_config(CELL_KEY | {"min_residual_variance": 0}, list(CATEGORY_COUNTS), hypercube)
            step_seconds, run_seconds = time_step(config, areas, persons, 1)
            label = f"cellkey, 8 dimensions, {cell_count:,} cells"
            print(f"| {label} | {person_count:,} | {step_seconds:.2f} | {run_seconds:.2f} |", flush=True)
    for name, (baseline, baseline_seconds) in baselines.items():
        step_seconds = timings[name, 1_000_000]
        comparison = f"{baseline} is not installed"
        if baseline_seconds:
            comparison = f"{baseline_seconds / step_seconds:.0f} times as fast as {baseline} ({baseline_seconds:.1f} s)"
        speedup, growth = RECORDED_R_SECONDS[name] / step_seconds, timings[name, 10_000_000] / step_seconds
        print(f"{name}: {speedup:.0f} times as fast as R's recorded time; {comparison}; grows {growth:.1f}-fold to 10M")


if __name__ == "__main__":
    main()
