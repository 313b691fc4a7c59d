"""Persons and households under TopDown: fitted jointly against apart, and the time that households add.

python -m benchmarks.households
python -m benchmarks.households INPUT_CACHE_DIRECTORY MILLIONS [--time-only | --wall-time] [CASE...]

`--time-only` runs one worker, and `--wall-time` two.
"""

import json
import shutil
import sys
import tempfile
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import polars as pl

import pipeline
from benchmarks.common import SHARED, generate_inputs, measure_command, print_table, read_config, require_shared_data
from geography.lazy_histogram import LazyHistogram
from pipeline.methods.topdown.allocation import allocate_budget
from pipeline.methods.topdown.backends import DenseBackend, SparseBackend
from pipeline.model import HOUSEHOLDS, PERSONS, Design
from pipeline.model.counts import Counts, create_aggregators
from pipeline.release.inputs import ReleaseInputs
from pipeline.release.reader import ReleaseReader
from pipeline.runtime.progress import Progress
from pipeline.runtime.workers import Resources, start_workers
from pipeline.verification.additivity import Marginals
from pipeline.verification.households import compare_universes

SEED_COUNT = 30
SIZES = {"derive": "household_size", "bins": [1, 2, 3, 4, 5, 6, 7]}
TENURES = {"unit": "households", "values": "1..3"}
_RUN_SCRIPT = (
    "import json, sys, pipeline; pipeline.run(json.loads(sys.argv[1]), sys.argv[2], seed=0, workers=int(sys.argv[3]))"
)


def create_config(directory: Path, case: str) -> dict[str, Any]:
    """Return the config of `case` for the output of `synth --schema dhc` in `directory`."""
    if case == "dhc":
        config = read_config(directory / "with_households.toml")
        config["invariants"]["exact"][0]["release"] = directory / "redistricting"
        return config
    attributes = {
        "residence": {"column": "gqtype_pl", "bins": [0, 1], "values": ["household", "group_quarters"]},
        "sex": {"values": ["1", "2"]},
        "age": {"bins": [0, 18, 35, 50, 65], "values": ["0", "18", "35", "50", "65"]},
        "size": SIZES,
        "tenure": TENURES,
    }
    tables = {"persons": "total", "residence": "residence", "sex_age": "sex * age"}
    household_tables = {"households": "total", "size": "size", "tenure_size": "tenure * size"}
    data = {"household": "household", "household_population": {"residence": "household"}}
    bounded = {"residence": "household"}
    if case == "householders":
        del attributes["residence"], tables["residence"]
        roles = {"column": "relgq", "bins": [0, 2, 6, 18], "values": ["householder", "partner", "other", "none"]}
        attributes |= {
            "role": roles,
            "hh_age": {"derive": "householder", "source": "age"},
            "has_child": {"derive": "any_member", "where": {"age": "0"}},
        }
        tables |= {"role_age": "role * age"}
        household_tables |= {"tenure_age": "tenure * hh_age", "has_child": "has_child"}
        bounded = {"role": roles["values"][:3]}
        data |= {"household_population": bounded, "householder": {"role": "householder"}}
    config = read_config(directory / "config.toml")
    return {
        "data": data | {"path": config["data"]["path"]},
        "geography": {key: config["geography"][key] for key in ("path", "code", "levels")},
        "attributes": attributes,
        "tables": tables | {name: {"query": query, "unit": HOUSEHOLDS} for name, query in household_tables.items()},
        "invariants": {
            "exact": [{"level": "state", "query": "total"}],
            "bound": [{"where": bounded, "units": "housing_units", "per_unit": [0, 99999]}],
        },
        "protect": [{"method": "topdown", "rho": "4"}],
    }


def drop_households(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return `config` with persons alone, who keep their rho."""
    attributes = {name: item for name, item in config["attributes"].items() if not {"unit", "derive"} & set(item)}
    tables = {name: item for name, item in config["tables"].items() if isinstance(item, str) or "unit" not in item}
    zeros = [zero for zero in config["invariants"].get("zero", []) if set(zero["where"]) <= set(attributes)]
    step = dict(config["protect"][0])
    step["rho"] = str(Fraction(step["rho"]) * (1 - Fraction(step.pop("households", {"share": "1/2"})["share"])))
    data = {key: value for key, value in config["data"].items() if not key.startswith("household")}
    invariants = config["invariants"] | {"zero": zeros}
    return {
        **config,
        "data": data,
        "attributes": attributes,
        "tables": tables,
        "invariants": invariants,
        "protect": [step],
    }


def fit_apart(reader: ReleaseReader, scratch: Path) -> dict[str, Counts]:
    """Estimate each universe from its own published measurements. Households keep the public size hint of persons."""
    step, design = reader.measurement_step, reader.design
    households = allocate_budget(step.spines, step.settings).households
    measured = households.spine.measured
    hint = next((bound.units for bound in design.sections.invariants.bound), None)
    geography = measured.sections.geography.model_copy(update={"size_hint": hint})
    measured = Design(
        measured.sections.model_copy(update={"geography": geography}), measured.hierarchy, design.unit_counts
    )
    problems = {
        PERSONS: (step.design, step.budget, step.settings, reader.read_invariant_values(), design.schema.detailed),
        HOUSEHOLDS: (measured, households.budget, households.settings, [], design.households.detailed),
    }
    counts = {}
    for universe, (own_design, budget, settings, exact_values, detailed) in problems.items():
        backend = (SparseBackend if settings.is_sparse else DenseBackend)(own_design, budget, settings)
        estimation = backend.create_estimation(
            step.open_measurements(reader.public_directory, universe), exact_values, False
        )
        with start_workers(Resources(1), False, scratch) as workers:
            counts[universe] = Counts([(detailed, estimation.estimate_counts(workers, Progress(), scratch / universe))])
    return counts


def score_fits(config: Mapping[str, Any], directory: Path, seeds: range) -> pl.DataFrame:
    """Print the broken areas of both fits, and return their MAE by table and level."""
    config = {**config, "protect": [config["protect"][0] | {"publish_measurements": True}]}
    inputs = ReleaseInputs.from_config(config, None)
    aggregators = create_aggregators(inputs.design, inputs.read_dataset(None).persons)
    truth = {
        table.name: list(aggregators[table.universe].iterate_table_levels(table)) for table in inputs.design.tables
    }
    del aggregators
    seconds = []
    rows, broken = [], {"joint": 0, "apart": 0}
    for seed in seeds:
        seconds.append(time_run(config, out := directory / str(seed), seed))
        reader = ReleaseReader.from_directory(out)
        design, apart = reader.design, fit_apart(reader, out / "apart")
        tables = {"joint": [], "apart": []}
        for table in design.tables:
            fits = {
                "joint": reader.read_measures(table)[0],
                "apart": dict(zip(table.levels, apart[table.universe].iterate_table_levels(table), strict=True)),
            }
            for level, true in zip(table.levels, truth[table.name], strict=True):
                errors = [np.abs(fit[level].subtract_counts(true).counts).sum() for fit in fits.values()]
                cell_count = len(level) * table.size
                rows.append((table.universe, table.name, level.name, cell_count, *(e / cell_count for e in errors)))
            for name, fit in fits.items():
                by_level = {level: LazyHistogram.from_histogram(fit[level]) for level in table.levels}
                tables[name].append(Marginals(table.name, table.query, design.hierarchy, by_level, table.universe))
        for name, marginals in tables.items():
            for level in design.hierarchy.spine:
                comparisons = compare_universes(design, marginals, None, [level])
                broken[name] += int(np.any([comparison.is_violated for comparison in comparisons], axis=0).sum())
        shutil.rmtree(out)
    area_count = len(seeds) * sum(map(len, design.hierarchy.spine))
    print(f"\nOf {area_count:,} areas, {broken['joint']:,} break a condition jointly, and {broken['apart']:,} apart.")
    print(f"CPU seconds of persons and households, with published measurements: {min(seconds):.1f}")
    frame = pl.DataFrame(rows, ["unit", "table", "level", "cells", "joint", "apart"], orient="row")
    return frame.group_by("unit", "table", "level", "cells", maintain_order=True).mean()


def print_scores(name: str, scores: pl.DataFrame) -> None:
    scores = scores.filter(pl.col("joint") + pl.col("apart") > 0).with_columns(ratio=pl.col("joint") / pl.col("apart"))
    print_table(f"{name}: MAE of the joint fit over that apart", scores.pivot("level", index="table", values="ratio"))
    for unit, rows in [
        ("all tables", scores),
        *((key, rows) for (key,), rows in scores.group_by("unit", maintain_order=True)),
    ]:
        joint, apart = (rows[fit].dot(rows["cells"]) / rows["cells"].sum() for fit in ("joint", "apart"))
        ratio = geometric_mean(rows.filter(pl.col("joint") * pl.col("apart") > 0)["ratio"])
        print(
            f"{unit}: MAE of all cells {joint:.3f} jointly and {apart:.3f} apart ({joint / apart:.3f}); "
            f"geometric mean of the ratios by table and level {ratio:.3f}"
        )


def time_run(config: Mapping[str, Any], output_directory: Path, seed: int = 0) -> float:
    """Run `config` in this process, and return the CPU seconds."""
    start_time = time.process_time()
    pipeline.run(config, output_directory, seed=seed, workers=1)
    return time.process_time() - start_time


def print_times(config: Mapping[str, Any], directory: Path, worker_count: int) -> None:
    """Print the time and memory of `config` without and with its households, each in a new process.

    With one worker, the persons run twice beside the other, so that a change in the machine's speed affects both.
    """

    def measure_run(own_config: Mapping[str, Any], name: str) -> tuple[str, float, float, float]:
        arguments = json.dumps(own_config, default=str), directory / name, worker_count
        result = measure_command(sys.executable, "-c", _RUN_SCRIPT, *arguments)
        return name, result.cpu_seconds, result.wall_seconds, result.peak_gib

    with ThreadPoolExecutor(2 if worker_count == 1 else 1) as executor:
        joint = executor.submit(measure_run, config, "persons and households")
        rows = [
            executor.submit(measure_run, drop_households(config), f"persons {index}")
            for index in range(3 - worker_count)
        ]
        frame = pl.DataFrame(
            [row.result() for row in (*rows, joint)], ["tables of", "CPU s", "wall s", "peak GiB"], orient="row"
        )
    print_table(f"{directory.name}, workers = {worker_count}", frame, 1)


def main(arguments: list[str]) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        if not arguments:
            require_shared_data()
            config = read_config(SHARED / "cases/households.toml")
            print_scores("households.toml", score_fits(config, Path(temporary), range(SEED_COUNT)))
            return
        cache, millions, *cases = arguments
        options, cases = {case for case in cases if case[0] == "-"}, [case for case in cases if case[0] != "-"]
        directory = Path(cache, f"dhc-{millions}")
        generate_inputs(directory, "--persons", round(float(millions) * 1e6), "--schema", "dhc")
        for case in cases or ("sizes", "householders", "dhc"):
            if case == "dhc" and not (directory / "redistricting/public").exists():
                pipeline.run(directory / "redistricting.toml", directory / "redistricting", seed=0)
            config = create_config(directory, case)
            if options:
                print_times(config, Path(temporary, case), worker_count=2 if "--wall-time" in options else 1)
            else:
                print_scores(case, score_fits(config, Path(temporary), range(1)))


if __name__ == "__main__":
    main(sys.argv[1:])
