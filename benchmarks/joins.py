"""Time and accuracy of tables of persons by household attributes, on synthetic DHC persons.

python -m benchmarks.joins accuracy DIRECTORY [PERSONS]
python -m benchmarks.joins time DIRECTORY [PERSONS ...]
"""

import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import polars as pl

import pipeline
from benchmarks.common import generate_inputs, print_table
from pipeline.methods.topdown.allocation import allocate_budget
from pipeline.model import HOUSEHOLDS, PERSONS
from pipeline.model.counts import create_aggregators
from pipeline.privacy.keys import Key
from pipeline.release.inputs import ReleaseInputs
from pipeline.runtime.progress import Progress
from pipeline.runtime.workers import Resources
from pipeline.steps.protocols import ProtectedTables, StepContext

WIDTHS = {"state": 2, "county": 5, "tract": 11}
LEVELS = ["nation", *WIDTHS]
JOINS = {
    "by_tenure": {"query": "tenure"},
    "by_age": {"query": "tenure * voting_age"},
    "by_householder": {"query": "householder_origin * householder_sex * voting_age"},
    "children": {"query": "has_partner * child_age", "where": {"relgq": "6..8"}, "max_members": 6},
}


def create_config(directory: Path, step: dict[str, Any]) -> dict[str, Any]:
    """Return a config with the joins, and with persons per household by tenure."""
    tables = JOINS | {"average": {"query": "tenure", "unit": "households", "mean_of": "by_tenure"}}
    return {
        "data": {
            "path": directory / "persons.parquet",
            "household": "household",
            "householder": {"relgq": "0..1"},
            "household_population": {"relgq": "0..17"},
        },
        "geography": {
            "path": directory / "blocks.parquet",
            "code": "geoid",
            "length": 15,
            "levels": WIDTHS,
        },
        "attributes": {
            "relgq": {"values": "0..41"},
            "sex": {"values": ["1", "2"]},
            "cenhisp": {"values": ["1", "2"]},
            "age": {
                "bins": [0, 4, 6, 12, 18],
                "values": ["0", "4", "6", "12", "18"],
                "groupings": {"voting_age": ["0..12", "18"], "child_age": ["0", "4", "6", "12"]},
            },
            "tenure": {"unit": "households", "values": ["1", "2", "3"]},
            "householder_sex": {"derive": "householder", "source": "sex"},
            "householder_origin": {"derive": "householder", "source": "cenhisp"},
            "has_partner": {"derive": "any_member", "where": {"relgq": "2..5"}},
        },
        "tables": {name: table | {"levels": LEVELS} for name, table in tables.items()},
        "protect": [step],
    }


def generate_persons(directory: Path, person_count: int) -> Path:
    return generate_inputs(directory / str(person_count), "--schema", "dhc", "--persons", person_count).parent


def measure_accuracy(directory: Path, person_count: int = 2_000_000) -> None:
    """Compare TopDown with independent noise at the same total rho and at the same rho for the joins."""
    inputs, results = generate_persons(directory, person_count), []
    steps = {
        "topdown": {"method": "topdown", "rho": 1},
        "noise": {"method": "noise", "rho": 1},
        "noise, rho 1/8": {"method": "noise", "rho": "1/8"},  # the joins then have the rho that TopDown gives them
    }
    for label, step in steps.items():
        for seed in range(3):
            with tempfile.TemporaryDirectory() as output_directory:
                pipeline.run(create_config(inputs, step), output_directory, seed=seed, workers=1)
                rows = pipeline.report(output_directory).rows.filter(category="all", size_class="all")
            results.append(rows.with_columns(method=pl.lit(label)))
    rows = pl.concat(results).filter(pl.col("level").is_in(LEVELS))
    for metric, decimals in {"mae": 1, "mean_mae": 3, "truncation_bias_percent": 3}.items():
        selected = rows.filter(metric=metric)
        table = selected.pivot("level", index=["table", "method"], values="value", aggregate_function="mean")
        print_table(metric, table.sort("table", "method"), decimals)


def measure_time(directory: Path, *person_counts: int) -> None:
    """Time all that the joins add to a run. True counts stand in for the protected persons and households."""
    rows = []
    for person_count in person_counts or (10_000_000, 33_000_000):
        config = create_config(generate_persons(directory, person_count), {"method": "topdown", "rho": 1})
        inputs, times = ReleaseInputs.from_config(config, None), [time.process_time()]
        step: Any = inputs.steps.table_step
        joins, records = allocate_budget(step.spines, step.settings).joins, inputs.read_dataset(None).persons
        assert joins
        times.append(time.process_time())
        measurements = joins.measure_tables(records, Key.from_seed(0))
        times.append(time.process_time())
        aggregators = create_aggregators(inputs.design, records)
        aggregators[PERSONS].get_leaf_counts(inputs.design.schema.detailed)
        aggregators[HOUSEHOLDS].get_leaf_counts(inputs.design.households.detailed)
        start_time, context = time.process_time(), StepContext(directory, directory, Resources(1), Progress())
        joins.add_tables(ProtectedTables(lambda _: (), None, aggregators), measurements, context, publishes=False)
        rows.append(
            {
                "persons": f"{person_count:,}",
                "read and derive, CPU s": times[1] - times[0],
                "truncate and measure, CPU s": times[2] - times[1],
                "fit, CPU s": time.process_time() - start_time,
                "peak GiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
            }
        )
    print_table(f"{len(JOINS)} joins down to tracts", pl.DataFrame(rows), 1)


if __name__ == "__main__":
    command, path, *counts = sys.argv[1:]
    {"accuracy": measure_accuracy, "time": measure_time}[command](Path(path), *map(int, counts))
