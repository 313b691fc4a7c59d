"""The coverage of the pooled margins of error by level, over a grid of data, budgets, units and geographies.

python -m benchmarks.adaptive coverage [DIRECTORY [FIRST_SEED]]
"""

import shutil
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

import pipeline
from benchmarks.common import print_table
from pipeline.metrics.adaptive import SELECTED
from pipeline.metrics.rows import ALL
from tests.samples import rewrite_parquet

TABLE = "groups"
LEVELS = ("nation", "county", "tract", "block")
BLOCK_COUNT, BLOCKS_PER_TRACT, BLOCKS_PER_COUNTY = 800, 5, 50
ORDINARY_RHOS, GROUP_RHOS = (0.02, 0.5, 20), (0.05, 1)


class Population(NamedTuple):
    """The `sets` of a group list, and the distribution of the persons' codes.

    Attributes:
        concentrations: The Dirichlet parameter of each code's share in a block.
        second_code_share: The share of persons who have two codes.
        size_deviation: That of the logarithm of a block's size.
    """

    sets: Sequence[Sequence[int]]
    concentrations: Sequence[float]
    second_code_share: float
    size_deviation: float


POPULATIONS = {
    "dense": Population([[0], [0, 1], [2], [3, 4]], [3, 1, 0.3, 0.05, 0.02], 0.2, 0.3),
    "partition": Population([[0], [1], [2], [3], [0, 1], [2, 3]], [8, 4, 2, 1], 0, 0.7),
    "sparse": Population([[code] for code in range(1, 11)], [20, *(0.4 / np.arange(1, 11))], 0.1, 1.2),
}


class Case(NamedTuple):
    """One point of the grid. `ordinary_rho` is for all ordinary tables, and `group_rho` for each adaptive level."""

    population: str
    ordinary_rho: float
    group_rho: float
    unit: str
    has_places: bool


def iterate_cases() -> Iterator[Case]:
    """Yield the grid."""
    axes = POPULATIONS, ORDINARY_RHOS, GROUP_RHOS, ("persons", "households"), (False, True)
    return map(Case._make, product(*axes))


def generate_inputs(population: Population, seed: int) -> dict[str, pl.DataFrame]:
    """Return the `data` and the `geography`. A place is a run of blocks, and a third of the blocks are in none."""
    rng, indices = np.random.default_rng(seed), pl.int_range(BLOCK_COUNT, eager=True)
    runs = pl.Series(np.cumsum(rng.random(BLOCK_COUNT) < 1 / 7))
    areas = pl.select(
        county=indices // BLOCKS_PER_COUNTY, tract=indices // BLOCKS_PER_TRACT, block=indices, place=runs
    ).cast(pl.String)
    areas = areas.with_columns(areas["place"].set(runs % 3 == 0, "none"))
    weights = rng.lognormal(0, population.size_deviation, BLOCK_COUNT)
    blocks = rng.choice(BLOCK_COUNT, 12 * BLOCK_COUNT, p=weights / weights.sum())
    households = np.repeat(np.arange(len(blocks)), rng.integers(1, 5, len(blocks)))
    shares = rng.dirichlet(population.concentrations, BLOCK_COUNT).cumsum(axis=1)[blocks, :-1]
    first, second = ((rng.random((len(blocks), 1)) > shares).sum(axis=1)[households] for _ in range(2))
    persons = pl.select(
        block=areas["block"].gather(blocks[households]),
        household=households,
        role=pl.Series(np.where(np.diff(households, prepend=-1), "head", "member")),
        sex=pl.Series(rng.choice(["f", "m"], len(households))),
        age=rng.choice(4, len(households), p=[0.2, 0.4, 0.3, 0.1]),
        tenure=rng.choice(3, len(blocks), p=[0.5, 0.3, 0.2])[households],
        code1=first,
        code2=pl.Series(second).set(pl.Series(rng.random(len(households)) >= population.second_code_share), None),
    )
    return {"data": persons, "geography": areas}


def create_config(case: Case) -> dict[str, Any]:
    """Return the config of `case`. An ordinary table shows the first detail, which is therefore bounded too."""
    population, levels = POPULATIONS[case.population], [*LEVELS, *(["place"] if case.has_places else [])]
    details, thresholds = (["sex", "sex * age"], [15, 100]) if case.unit == "persons" else (["tenure"], [10])
    table = {"groups": "list", "unit": case.unit, "levels": levels, "rho": str(case.group_rho)}
    columns = ["code1", "code2"] if population.second_code_share else ["code1"]
    adaptive = {
        "codes": {"race": {"columns": columns, "values": f"0..{len(population.concentrations) - 1}"}},
        "groups": {"list": {"sets": {str(codes): codes for codes in population.sets}}},
        "tables": {TABLE: table | {"details": details, "thresholds": thresholds}},
    }
    rho = f"{case.ordinary_rho + len(levels) * case.group_rho:.6f}"
    config: dict[str, Any] = {
        "data": {},
        "geography": {"levels": list(LEVELS[1:]), "off_spine": ["place"], "no_area": {"place": "none"}},
        "attributes": {"sex": {"values": ["f", "m"]}, "age": {"values": "0..3"}},
        "tables": {"population": "total", "shown": {"query": details[0], "unit": case.unit}},
        "protect": [{"method": "topdown", "rho": rho, "adaptive": adaptive}],
    }
    if case.unit == "households":
        config["data"] = {"household": "household", "householder": {"role": "head"}}
        config["attributes"] = {
            "role": {"values": ["head", "member"]},
            "tenure": {"values": "0..2", "unit": "households"},
        }
        config["protect"][0]["households"] = {"share": f"{case.ordinary_rho / 2 / float(rho):.6f}"}
    return config


def score_case(case: Case, output_directory: Path, seed: int) -> pl.DataFrame:
    """Return the report's metrics of one release of `case`, with a row for each level and detail.

    A sparse case also has the coverage of margins that are one smaller, and at least 0. One with the least rho for the
    ordinary tables also has the errors of the unpooled method, and those of the ordinary table under both methods.
    """
    inputs, config = generate_inputs(POPULATIONS[case.population], seed), create_config(case)

    def run_release() -> None:
        shutil.rmtree(output_directory, ignore_errors=True)
        pipeline.run(config, output_directory, seed=seed, workers=1, **inputs)

    def score_release() -> pl.DataFrame:
        rows = pipeline.report(output_directory, **inputs).rows
        ordinary = rows.filter(table="shown", metric="mae").group_by("level").agg(ordinary_mae=pl.col("value").mean())
        rows = rows.filter(table=TABLE).remove(pl.col("category").is_in([ALL, SELECTED]) | (pl.col("level") == ALL))
        frame = rows.pivot("metric", index=["category", "level"], values="value").filter(pl.col("cells") > 0)
        return frame.join(ordinary, "level", "left", maintain_order="left")

    run_release()
    frame = score_release().with_columns(**{name: pl.lit(str(value)) for name, value in case._asdict().items()})
    if case.population == "sparse":
        margins = (pl.col("margin_of_error") - 1).clip(0)
        rewrite_parquet(output_directory / "public", f"tables/{TABLE}.parquet", lambda rows: rows.with_columns(margins))
        frame = frame.with_columns(narrower_coverage=score_release()["margin_coverage"])
    if case.ordinary_rho == min(ORDINARY_RHOS):
        config["protect"][0]["adaptive"]["estimator"] = "unpooled"
        run_release()
        unpooled = score_release().select("category", "level", "mae_nulls_as_zero", "ordinary_mae")
        frame = frame.join(unpooled, ["category", "level"], "left", suffix="_unpooled", maintain_order="left")
    return frame


def measure_coverage(directory: Path, first_seed: int) -> None:
    """Print the percentage of counts within their margins by level, and the errors beside noisy ordinary tables."""
    frames = (score_case(case, directory / "release", seed) for seed, case in enumerate(iterate_cases(), first_seed))
    scores, is_sparse = pl.concat(frames, how="diagonal"), pl.col("population") == "sparse"

    def compute_mean(column: str) -> pl.Expr:
        return (pl.col(column) * pl.col("cells")).sum() / pl.col("cells").sum()

    coverage, others = compute_mean("margin_coverage"), scores.remove(is_sparse)
    noisy, budget = scores.filter(ordinary_rho=str(min(ORDINARY_RHOS))), ["population", "ordinary_rho", "group_rho"]
    for heading, frame, keys, value in (
        ("All counts", scores, budget, coverage),
        ("Without the sparse population", others, ["unit", "has_places"], coverage),
        ("Without the sparse population", others, ["category"], coverage),
        ("With margins that are one smaller", scores.filter(is_sparse), budget, compute_mean("narrower_coverage")),
        ("MAE, % of unpooled", noisy, budget, 100 * compute_mean("mae") / compute_mean("mae_nulls_as_zero_unpooled")),
        (
            "MAE of the ordinary table, % of unpooled",
            noisy,
            budget,
            100 * pl.col("ordinary_mae").sum() / pl.col("ordinary_mae_unpooled").sum(),
        ),
    ):
        means = frame.group_by(*keys, "level", maintain_order=True).agg(value)
        print_table(heading, means.pivot("level", index=keys), 1)
    means = (
        scores.filter(is_sparse)
        .group_by("category", "level", maintain_order=True)
        .agg(pl.col("margin_coverage_nonzero").fill_nan(None).mean())
    )
    print_table("Counts above 0 in the sparse population, mean of the cases", means.pivot("level", index="category"), 1)
