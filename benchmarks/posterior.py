"""How often the 90% intervals of the posterior contain the truth, how wide they are, and what they cost.

python -m benchmarks.posterior [NAME[:RHO]...] [--seeds N] [--first-seed N]
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import pipeline
from benchmarks.common import SHARED, print_table, read_config
from pipeline.model.counts import Aggregator
from pipeline.release.inputs import ReleaseInputs

REDISTRICTING = ("total", "voting_age", "cenhisp * race7")
DISTRICT_BLOCKS = 75
MIN_AREAS = 20  # a level with fewer is not reported
MIN_SLOPE_PERSONS = 20  # an area with fewer is not in a regression


def create_config(case: str, directory: Path) -> dict[str, Any]:
    """Return the config of `case`, which is NAME or NAME:RHO. The name "synthetic" may end in its population's seed."""
    name, _, rho = case.partition(":")
    if name.startswith("synthetic"):
        path = pipeline.synth(300_000, directory / "inputs", seed=int(name.removeprefix("synthetic") or 11))
    else:
        path = SHARED / f"cases/{'ri2010' if name in ('ri', 'franklin', 'providence') else name}.toml"
    config = read_config(path, publish_measurements=True, **({"rho": rho} if rho else {}))
    if name == "franklin":  # Rhode Island's tables and budget, with districts of consecutive blocks
        blocks = pl.read_csv(SHARED / "data/franklin2010_blocks.csv", infer_schema=False).sort("geoid")
        blocks.with_columns(district=pl.int_range(pl.len()) // DISTRICT_BLOCKS).write_csv(directory / "blocks.csv")
        persons = pl.read_parquet(SHARED / "data/franklin2010_dhc.parquet")
        persons = persons.with_columns(voting_age=1 + (pl.col("age").cast(pl.String).cast(int) >= 18))
        counts = persons.group_by("geoid", "voting_age", "cenhisp", "cenrace").agg(pl.sum("count"))
        counts.sort(pl.all()).write_csv(directory / "counts.csv")
        config["data"]["path"] = directory / "counts.csv"
        config["geography"] |= {"path": directory / "blocks.csv", "off_spine": ["district"], "no_area": {}}
    if name == "providence":  # the same, on the census test of 2018, with its voting and legislative districts
        inputs = pipeline.import_legacy(SHARED / "data/ri2018_2020Style.pl", directory / "inputs").parent
        config["data"]["path"] = inputs / "counts.csv"
        config["geography"] |= {"path": inputs / "blocks.csv", "off_spine": ["vtd", "sldl", "sldu"], "no_area": {}}
    return config


def measure_cpu[Result](function: Callable[..., Result], *arguments: Any, **options: Any) -> tuple[Result, float]:
    start = time.process_time()
    return function(*arguments, **options), time.process_time() - start


def compute_slope(x: np.ndarray, y: np.ndarray) -> float:
    (variance, covariance), _ = np.cov(x, y)
    return covariance / variance


def summarise_areas(table: pl.DataFrame) -> pl.DataFrame:
    """Return the persons (`count`), the Hispanic persons (`x`) and the children (`y`) of each area of `table`."""
    count = pl.col("count")
    return table.group_by("geocode").agg(
        count.sum(), x=count.filter(pl.col("cenhisp") == "2").sum(), y=count.filter(pl.col("voting_age") == "1").sum()
    )


def compute_share_slope(table: pl.DataFrame) -> float:
    """Return the slope of the share of children on the Hispanic share, over the areas of `table`."""
    count, x, y = summarise_areas(table).filter(pl.col("count") >= MIN_SLOPE_PERSONS)["count", "x", "y"].to_numpy().T
    return compute_slope(x / count, y / count)


def compute_count_slope(table: pl.DataFrame) -> float:
    """Return the slope of the number of children on the number of Hispanic persons."""
    return compute_slope(*summarise_areas(table)["x", "y"].to_numpy().T)


def compute_dissimilarity(table: pl.DataFrame, column: str = "x") -> float:
    """Return the index of dissimilarity between the persons in `column` of `summarise_areas` and the others."""
    count, x = summarise_areas(table)["count", column].to_numpy().T
    return np.abs(x / x.sum() - (count - x) / (count - x).sum()).sum() / 2


def compute_absence_share(table: pl.DataFrame) -> float:
    """Return the share of the populated areas that have no Hispanic person."""
    return (summarise_areas(table).filter(pl.col("count") > 0)["x"] == 0).mean()


def count_occupied_cells(table: pl.DataFrame) -> float:
    """Return the number of cells that have persons, in thousands."""
    return (table["count"] > 0).sum() / 1000


def score_statistic(
    posterior: pipeline.Posterior, name: str, statistic: Callable[[pl.DataFrame], float], level: str, expected: float
) -> dict[str, float]:
    """Return the mean and width of `Posterior.interval`, and whether it and `combine` cover `expected`, in percent."""
    values = []

    def record_value(table: pl.DataFrame) -> float:
        values.append(statistic(table))
        return values[-1]

    mean, low, high = posterior.interval(name, record_value, levels=level)
    row = {"posterior": 1000 * mean, "width": 1000 * (high - low), "covered": 100.0 * (low <= expected <= high)}
    return row | {"by combine": 100.0 * is_covered_by_imputation(values, expected)}


def is_covered_by_imputation(values: Sequence[float], expected: float) -> bool:
    combined = pipeline.combine(values, [0.0] * len(values), "imputed", 0.9)
    return combined.low <= expected <= combined.high


def iterate_off_spine_rows(
    posterior: pipeline.Posterior, level: str, result: pl.DataFrame
) -> Iterator[dict[str, object]]:
    """Yield two rows for each area of `result`, which has true totals: one for its level, and one for all levels."""
    tables = [dict(posterior.table("total", draw, level)["geocode", "count"].rows()) for draw in range(posterior.count)]
    for geocode, true, covered in result["geocode", "true", "covered"].rows():
        values = [table.get(geocode, 0) for table in tables]
        low, high = np.quantile(values, [0.05, 0.95], method="weibull")
        row = {"query": covered, "combine": 100.0 * is_covered_by_imputation(values, true)}
        for name in (level, "all"):
            yield {"cells": "total", "level": name} | row | {"plain quantiles": 100.0 * (low <= true <= high)}


STATISTICS = {
    "share slope": compute_share_slope,
    "count slope": compute_count_slope,
    "dissimilarity": compute_dissimilarity,
    "dissimilarity of children": partial(compute_dissimilarity, column="y"),
    "no Hispanic person": compute_absence_share,
    "occupied cells": count_occupied_cells,
}


def iterate_rows(case: str, seeds: range, directory: Path) -> Iterator[tuple[str, dict[str, object]]]:
    """Yield the heading and the content of each row of results."""
    config = create_config(case, directory)
    unit, queries, refused = "persons", REDISTRICTING, set[tuple[str, str]]()
    if case == "households":
        unit, queries = "households", ("total", "size", "tenure * size")
    elif case == "franklin_dhc":
        queries = ("sex * age_18_64_116", "sex * age_38_groups", "popSehsdTargetsRelship")
    else:
        config["tables"]["slope"] = "voting_age * cenhisp"
        queries += ("gqtype_pl",) if case.startswith("synthetic") else ()
    inputs = ReleaseInputs.from_config(config, None)
    design, records = inputs.design, inputs.read_dataset(None).persons
    aggregator = Aggregator(design, records.take_rows(records.household_heads) if unit == "households" else records)
    off_spine = design.hierarchy.off_spine
    levels = [level for level in design.hierarchy.levels if len(level) >= MIN_AREAS or level in off_spine]
    for seed in seeds:
        release, run_seconds = measure_cpu(pipeline.run, config, directory / str(seed), seed=100 + seed, workers=1)
        posterior = pipeline.posterior(release.public)
        for cells, level in ((cells, level) for cells in queries for level in levels[::-1]):
            options = {"level": level.name, "unit": unit}
            try:
                result, seconds = measure_cpu(pipeline.query, release.public, cells, posterior=posterior, **options)
            except pipeline.InputError:
                refused.add((cells, level.name))
                continue
            if seconds > run_seconds / 2:
                yield "CPU seconds", {"cells": cells, "level": "", "run": run_seconds, "posterior": seconds}
            histogram = aggregator.get_level_counts(design.schema.parse_query(cells), level)
            true = histogram.take_areas(level.code_order).to_dense().ravel()
            result = result.with_columns(true=true, width=pl.col("high") - pl.col("low"))
            result = result.with_columns(covered=100.0 * pl.col("true").is_between("low", "high"))
            if cells == "gqtype_pl":
                covered = result.filter(pl.col(cells) != "0", pl.col("true") > 0)["covered"]
                row = {"cells": cells, "level": level.name, "intervals": len(covered), "covered": covered.mean()}
                yield "percent of positive counts in group quarters covered", row
                continue
            if cells == "voting_age" and level in off_spine:
                for covered in result["covered"]:
                    row = {"cells": cells, "level": "all", "query": covered}
                    yield "percent of off-spine cells covered", row
            if cells == "total" and level in off_spine:
                for row in iterate_off_spine_rows(posterior, level.name, result):
                    yield "percent of off-spine totals covered", row
            errors, deviations = (result["estimate"] - true).to_numpy(), result["standard_error"].to_numpy()
            is_small, row = (true > 0) & (true < 10), {"cells": cells, "level": level.name}
            row |= {"all": result["covered"].mean(), "1 to 9": None, "width": None, "unbiased width": None}
            row["rmse / rms standard error"] = np.sqrt(errors @ errors / (deviations @ deviations or np.nan))
            if is_small.sum() >= MIN_AREAS:
                row |= {
                    "1 to 9": result["covered"].filter(is_small).mean(),
                    "width": result["width"].filter(is_small).mean(),
                }
                if seed == seeds[0] and level in design.hierarchy.spine[-1:]:
                    unbiased = pipeline.query(release.public, cells, **options).filter(is_small)
                    row["unbiased width"] = (unbiased["high"] - unbiased["low"]).mean()
            yield "percent covered, and mean width at true counts of 1 to 9", row
        for level in design.hierarchy.spine[-3:] if "slope" in config["tables"] else ():
            if level in levels:
                counts = aggregator.get_level_counts(design.schema.parse_query("voting_age * cenhisp"), level)
                ages, origins = np.array(["1", "2"])[list(np.divmod(counts.cells, 2))]
                columns = {"geocode": counts.areas, "voting_age": ages, "cenhisp": origins, "count": counts.counts}
                for name, statistic in STATISTICS.items():
                    expected = statistic(pl.DataFrame(columns))
                    published = statistic(release.table("slope").filter(level=level.name))
                    row = {"cells": name, "level": level.name, "true": 1000 * expected, "published": 1000 * published}
                    yield (
                        "statistics, times 1,000",
                        row | score_statistic(posterior, "slope", statistic, level.name, expected),
                    )
    for cells, level_name in sorted(refused):
        print(f"{case}: refused {cells} by {level_name}")


def benchmark_case(case: str, seeds: range, directory: Path) -> None:
    rows = list(iterate_rows(case, seeds, directory))
    for heading in dict(rows):
        frame = pl.DataFrame([row for key, row in rows if key == heading], infer_schema_length=None)
        means = frame.group_by("cells", "level", maintain_order=True).agg(pl.all().mean(), rows=pl.len())
        print_table(f"{case}, {len(seeds)} releases: {heading}", means)


def benchmark_regression(block_count: int, seeds: range, directory: Path) -> None:
    """Print the coverage of a slope that noise attenuates, over populations like that of the how-to guide."""
    size, rows = 40, []
    areas = pl.DataFrame({"block": range(block_count)}).with_columns(tract=pl.col("block") // 50)
    levels = {name: {"weight": 1, "queries": {"hispanic * child": 1}} for name in ("tract", "block")}
    config = {
        "geography": {"levels": ["tract", "block"]},
        "attributes": {"hispanic": {"values": [0, 1]}, "child": {"values": [0, 1]}},
        "tables": {"both": {"query": "hispanic * child", "levels": ["block"], "zeros": True}},
        "invariants": {"exact": [{"level": "block", "query": "total"}]},
        "protect": [{"method": "topdown", "rho": "0.2", "levels": levels, "publish_measurements": True}],
    }

    def compute_table_slope(table: pl.DataFrame) -> float:
        cells = table["count"].to_numpy().reshape(-1, 2, 2)
        return compute_slope(cells[:, 1].sum(axis=1), cells[:, :, 1].sum(axis=1))

    for seed in seeds:
        rng, block = np.random.default_rng(seed), np.repeat(range(block_count), size)
        mix = rng.beta(2, 6, block_count)[block]
        hispanic, child = (rng.random(len(block)) < probability for probability in (mix, 0.15 + 0.4 * mix))
        persons = pl.DataFrame({"block": block, "hispanic": hispanic * 1, "child": child * 1})
        release = pipeline.run(config, directory / str(seed), data=persons, geography=areas, seed=seed, workers=1)
        true = compute_slope(np.bincount(block, hispanic), np.bincount(block, child))
        row = {"true": 1000 * true, "published": 1000 * compute_table_slope(release.table("both"))}
        row |= score_statistic(pipeline.posterior(release.public), "both", compute_table_slope, "block", true)
        rows.append(row | {"rmse": (row["posterior"] - row["true"]) ** 2})
    means = pl.DataFrame(rows).mean().with_columns(pl.col("rmse").sqrt())
    print_table(f"regression, {block_count} blocks, {len(seeds)} populations: slope, times 1,000", means, 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    shared_cases = [
        "ri",
        "ri:0.4",
        "franklin",
        "franklin:0.4",
        "franklin:6",
        "providence",
        "perry",
        "perry:0.25",
        "households",
    ]
    parser.add_argument(
        "cases", nargs="*", default=["regression", "synthetic", *(shared_cases if SHARED.exists() else [])]
    )
    parser.add_argument("--seeds", type=int, help="Default: 30 for the regression, and 1 for the other cases.")
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    for name in options.cases:
        is_regression = name.startswith("regression")  # regression[:BLOCKS]
        seed_range = range(options.first_seed, options.first_seed + (options.seeds or (30 if is_regression else 1)))
        with tempfile.TemporaryDirectory() as temporary_directory:
            if is_regression:
                benchmark_regression(int(name.partition(":")[2] or 1000), seed_range, Path(temporary_directory))
            else:
                benchmark_case(name, seed_range, Path(temporary_directory))
