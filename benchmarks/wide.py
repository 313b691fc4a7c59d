"""A million persons under wide schemas, by estimator, and as linked hypercubes: time, memory and error.

python -m benchmarks.wide
"""

import json
import math
import tempfile
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import polars as pl

import pipeline
from benchmarks.common import TALLYVEIL, compute_mean_errors, generate_inputs, measure_command, print_table

PERSON_COUNT = 10**6
SIZES = {"age": 100, "sex": 2, "origin": 2, "race": 63}
TABLES = {"total": "total", "ages": "sex * age", "races": "origin * race"}
CUBE_SIZES = {
    "age": 100,
    "sex": 2,
    "origin": 2,
    "race": 63,
    "marital": 5,
    "education": 9,
    "activity": 4,
    "industry": 10,
}
CUBES = ["sex * age * marital", "sex * age * education * activity", "sex * activity * industry * education"]
CUBES += ["sex * origin * race * activity", "sex * age * origin * race"]
CONFIG = """
data.path = "wide_persons.parquet"
geography = {{ path = "areas.parquet", code = "geoid", levels = {levels} }}
invariants.exact = [{{ level = "state", query = "total" }}]
protect = [{{ method = "topdown", rho = 5, estimator = "{estimator}" }}]
"""


def measure_release(
    directory: Path, sizes: dict[str, int], tables: dict[str, str], estimator: str, levels: str
) -> dict[str, object]:
    """Release the census in `directory` with further attributes, each of which depends on age and on the county."""
    persons, generator = pl.read_parquet(directory / "persons.parquet"), np.random.default_rng(0)
    child_ages, adult_ages = generator.integers(18, size=PERSON_COUNT), generator.triangular(18, 30, 100, PERSON_COUNT)
    ages = np.where(persons["voting_age"] == "1", child_ages, adult_ages).astype(int)
    counties = persons["geoid"].str.slice(0, 5).rank("dense").to_numpy() - 1
    columns = {"age": ages, "sex": generator.integers(2, size=PERSON_COUNT)}
    columns |= {
        name: persons[source].cast(int).to_numpy() - 1 for name, source in [("origin", "cenhisp"), ("race", "cenrace")]
    }
    for name in [name for name in sizes if name not in columns]:
        rates = generator.uniform(0.3, 0.6, counties.max() + 1)[counties]
        columns[name] = (generator.geometric(rates) + ages // 20) % sizes[name]
    width = int(levels.split()[-2])
    pl.DataFrame(columns).with_columns(persons["geoid"].str.slice(0, width)).write_parquet(
        directory / "wide_persons.parquet"
    )
    areas = pl.read_parquet(directory / "blocks.parquet").select(pl.col("geoid").str.slice(0, width)).unique()
    areas.write_parquet(directory / "areas.parquet")
    lines = [f"attributes.{name}.values = {list(range(size))}" for name, size in sizes.items()]
    lines += [f"tables.{name} = {json.dumps(query)}" for name, query in tables.items()]
    config, cell_count = directory / "wide.toml", math.prod(sizes.values())
    config.write_text(CONFIG.format(levels=levels, estimator=estimator) + "\n".join(lines))
    output_directory = directory / f"{cell_count}-{estimator}"
    result = measure_command(TALLYVEIL, "run", config, "--seed", 0, "--out", output_directory)
    errors = compute_mean_errors(pipeline.Release.open(output_directory))
    row = {"cells": f"{cell_count:,}", "estimator": estimator, "CPU, s": result.cpu_seconds, "GiB": result.peak_gib}
    print(row, result.output, errors, flush=True)
    return row | {"MAE": geometric_mean(error for error in errors.values() if error)}


def main(directory: Path) -> None:
    generate_inputs(directory, "--persons", PERSON_COUNT, "--seed", 11)
    to_tracts, to_blocks = "{ state = 2, county = 5, tract = 11 }", "{ state = 2, county = 5, tract = 11, block = 15 }"
    cubes = {f"cube{index}": query for index, query in enumerate(CUBES)}
    rows = [measure_release(directory, CUBE_SIZES, cubes, "entropic", to_tracts)]
    for relation_count, estimator in [(1, "entropic"), (1, "bayes"), (4, "entropic"), (4, "bayes"), (49, "entropic")]:
        rows.append(measure_release(directory, SIZES | {"relation": relation_count}, TABLES, estimator, to_blocks))
    print_table("`run`", pl.DataFrame(rows))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
