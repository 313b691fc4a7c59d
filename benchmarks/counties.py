"""A nation with the 2010 census's counties: time, memory, and errors compared with the Census Bureau's.

python -m benchmarks.counties [INPUT_CACHE_DIRECTORY]
"""

import sys
import tempfile
from pathlib import Path

import polars as pl

import pipeline
from benchmarks.common import SHARED, TALLYVEIL, generate_inputs, measure_command, print_table, require_shared_data

GEOCODE_LENGTHS = {"county": 5, "tract": 11}
RACES = ["white", "black", "aian", "asian", "nhpi", "other", "two_or_more"]
# Mean absolute errors by county and by tract, from the Bureau's Detailed Summary Metrics of 2023-04-03.
BUREAU_ERRORS = {
    "total": (1.86, 1.94),
    "adults": (10.08, 7.51),
    "hispanic": (23.42, 6.25),
    **dict(
        zip(
            RACES,
            [(19.5, 5.49), (13.56, 3.82), (6.44, 2.03), (8.29, 2.89), (4.6, 1.41), (13.35, 4), (18.61, 5.35)],
            strict=True,
        )
    ),
}


def build_group_totals(count: pl.Expr) -> dict[str, pl.Expr]:
    """Return the aggregations of `count`, in total and by Hispanic origin and race."""
    race = pl.col("cenrace").cast(int).clip(upper_bound=7)
    by_race = {name: count.filter(race == code).sum() for code, name in enumerate(RACES, 1)}
    return {"total": count.sum(), "hispanic": count.filter(pl.col("cenhisp") == "2").sum(), **by_race}


def compute_group_errors(release: pipeline.Release, tract_counts: pl.DataFrame, level: str) -> dict[str, float]:
    """Return the mean absolute error at `level` of each group in `BUREAU_ERRORS`."""
    count, areas = pl.col("count"), pl.read_parquet(release.public / "geography.parquet").select(geocode=level).unique()
    totals, adults = build_group_totals(count), count.filter(pl.col("voting_age") == "2").sum()
    geocode = pl.col("tract").str.head(GEOCODE_LENGTHS[level])
    true_counts = tract_counts.group_by(geocode=geocode).agg(**totals, adults=adults)
    p2, p3 = (release.scan(name).filter(level=level).group_by("geocode") for name in ("p2", "p3"))
    published_counts = p2.agg(**totals).join(p3.agg(adults=count.sum()), "geocode", "left").collect()
    true_counts, published_counts = (
        areas.join(counts, "geocode", "left").sort("geocode").select(*BUREAU_ERRORS).fill_null(0).cast(pl.Int64)
        for counts in (true_counts, published_counts)
    )
    return (published_counts - true_counts).select(pl.all().abs().mean()).row(0, named=True)


def main(input_directory: Path, output_directory: Path) -> None:
    config = generate_inputs(input_directory, "--counties", SHARED / "data/us2010_county_counts.csv")
    persons = pl.scan_parquet(input_directory / "persons.parquet").with_columns(tract=pl.col("geoid").str.head(11))
    tract_counts = (
        persons.group_by("tract", "voting_age", "cenhisp", "cenrace").len("count").collect(engine="streaming")
    )
    blocks = pl.read_parquet(input_directory / "blocks.parquet")["geoid"]
    max_tract_count = max(blocks.str.head(11).unique().str.head(5).value_counts()["count"])
    print(
        f"{tract_counts['count'].sum():,} persons, {len(blocks):,} blocks, up to {max_tract_count:,} tracts per county",
        flush=True,
    )
    columns = {
        f"{level}, Bureau": [errors[index] for errors in BUREAU_ERRORS.values()]
        for index, level in enumerate(GEOCODE_LENGTHS)
    }
    for estimator in ("bayes", "das2020"):
        path = config.with_name(f"{estimator}.toml")
        path.write_text(config.read_text().replace('estimator = "bayes"', f'estimator = "{estimator}"'))
        result = measure_command(TALLYVEIL, "run", path, "--seed", 0, "--out", output_directory / estimator)
        print(
            f"{estimator}: {result.wall_seconds:.0f} s, {result.cpu_seconds:.0f} s of CPU, {result.peak_gib:.1f} GiB",
            flush=True,
        )
        release = pipeline.Release.open(output_directory / estimator)
        for level in GEOCODE_LENGTHS:
            columns[f"{level}, {estimator}"] = list(compute_group_errors(release, tract_counts, level).values())
    frame = pl.DataFrame({"group": list(BUREAU_ERRORS), **dict(sorted(columns.items()))}, strict=False)
    print_table("Mean absolute error", frame)


if __name__ == "__main__":
    require_shared_data()
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else temporary_directory), Path(temporary_directory))
