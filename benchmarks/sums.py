"""Private sums of income on the ACS sample, by TopDown and by independent noise.

python -m benchmarks.sums
"""

import tempfile
from itertools import product
from pathlib import Path

import polars as pl

import pipeline
from benchmarks.common import SHARED, print_table, require_shared_data
from pipeline.config.loader import read_toml

SEED_COUNT = 5
STEP_SETTINGS = {"rho": 1, "magnitude": "income", "clamp": [0, 250_000]}


def main(directory: Path) -> None:
    preset = read_toml(Path(__file__).parents[1] / "configs/public_use.toml")
    config = {key: preset[key] for key in ("geography", "attributes", "amounts", "tables")}
    for attribute in config["attributes"].values():
        attribute.pop("other", None)
    persons = pl.read_csv(SHARED / "data/nist_acs_national2019.csv", infer_schema=False)
    areas, results = persons.select("PUMA").unique(), []
    for method, seed in product(("topdown", "noise"), range(SEED_COUNT)):
        output_directory = directory / f"{method}{seed}"
        pipeline.run(
            config | {"protect": [{"method": method, **STEP_SETTINGS}]},
            output_directory,
            seed=seed,
            data=persons,
            geography=areas,
        )
        rows = pipeline.report(output_directory, data=persons, geography=areas).rows
        results.append(rows.filter(level="puma", metric="mean_mae").with_columns(method=pl.lit(method)))
    errors = pl.concat(results).pivot("method", index="table", values="value", aggregate_function="mean")
    print_table("Mean absolute error of a mean income by PUMA", errors, 0)


if __name__ == "__main__":
    require_shared_data()
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
