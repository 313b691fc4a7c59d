"""`query` against dense generalised least squares, and `bootstrap`."""

import io
import shutil
import tempfile
from itertools import product

import numpy as np
import polars as pl
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import pipeline

AREAS = pl.DataFrame(
    {"state": list("aaaaabb"), "county": list("cccdfee"), "block": list("1234567"), "place": list("pqpqqpz")}
)
VALUES = {"x": ["0", "1", "2"], "y": ["0", "1"]}
GROUP_OF_X = {"0": "low", "1": "low", "2": None}
GRID = (
    AREAS.with_columns(nation=pl.lit("nation"))
    .join(pl.DataFrame(product(*VALUES.values()), list(VALUES), orient="row"), how="cross")
    .with_columns(g=pl.col("x").replace_strict(GROUP_OF_X))
)
PERSON_COUNTS = GRID.with_columns(n=np.random.default_rng(0).integers(400_000, size=len(GRID)))
QUERIES = ["total", "x", "y", "g", "g * y", "x * y"]


def run_release(output_directory, levels, exact_invariants=(), seed=0, **geography):
    config = {
        "data": {"count": "n"},
        "geography": {
            "levels": ["state", "county", "block"],
            "off_spine": ["place"],
            "no_area": {"place": "z"},
            **geography,
        },
        "attributes": {
            "x": {"values": VALUES["x"], "groupings": {"g": {"low": ["0", "1"]}}},
            "y": {"values": VALUES["y"]},
        },
        "tables": {"t": "x * y"},
        "invariants": {"exact": [{"level": level, "query": query} for level, query in exact_invariants]},
        "protect": [{"method": "topdown", "rho": "0.1", "publish_measurements": True, "levels": levels}],
    }
    return pipeline.run(config, output_directory, data=PERSON_COUNTS, geography=AREAS, seed=seed)


def iterate_query_rows(level, code, query):
    axes = [] if query == "total" else query.split(" * ")
    for cell in product(*({**VALUES, "g": ["low"]}[axis] for axis in axes)):
        mask = pl.all_horizontal(
            pl.col(name).eq_missing(value) for name, value in zip([level, *axes], [code, *cell], strict=True)
        )
        yield GRID.select(mask).to_series().to_numpy().astype(float)


query_weights = st.dictionaries(st.sampled_from(QUERIES), st.integers(1, 3), min_size=1, max_size=3)


@settings(max_examples=30)
@example({"county": {"x * y": 1}, "block": {"x * y": 1}}, [("block", "total")], "y", "block")
@example({"nation": {"x": 9}, "block": {"x * y": 1}}, [("block", "g")], "x * y", "block")
@given(
    st.dictionaries(st.sampled_from(["nation", "state", "county", "block"]), query_weights, min_size=1),
    st.lists(st.tuples(st.sampled_from(["state", "block"]), st.sampled_from(["total", "g"])), max_size=1),
    st.sampled_from(QUERIES),
    st.sampled_from(["nation", "county", "block", "place"]),
)
def test_estimates_match_least_squares_and_undetermined_sums_are_rejected(
    queries_by_level, exact_invariants, requested_query, level
):
    with tempfile.TemporaryDirectory() as output_directory:
        public_directory = run_release(
            output_directory,
            {name: {"weight": 1, "queries": queries} for name, queries in queries_by_level.items()},
            exact_invariants,
        ).public
        equations = [
            (row, value, variance)
            for path in (public_directory / "measurements").iterdir()
            for code, query, variance, values in pl.read_parquet(path).rows()
            for row, value in zip(iterate_query_rows(path.stem, code, query), values, strict=True)
        ]
        equations += [
            (row, row @ PERSON_COUNTS["n"].to_numpy(), 1e-8)
            for invariant_level, invariant_query in exact_invariants
            for code in set(AREAS[invariant_level])
            for row in iterate_query_rows(invariant_level, code, invariant_query)
        ]
        design_matrix, values, variances = map(np.array, zip(*equations, strict=True))
        sums = np.array(
            [
                row
                for code in sorted(set(GRID[level]) - {"z"})
                for row in iterate_query_rows(level, code, requested_query)
            ]
        )
        weights = sums @ np.linalg.pinv(design_matrix / variances[:, None] ** 0.5, rcond=1e-12)
        # The default cutoff of pinv is near the rounding error, and would count a zero singular value as rank.
        if not np.allclose(sums @ np.linalg.pinv(design_matrix, rtol=1e-10) @ design_matrix, sums):
            with pytest.raises(pipeline.InputError, match="do not determine"):
                pipeline.query(public_directory, requested_query, level=level)
            return
        estimates = pipeline.query(public_directory, requested_query, level=level)
    assert estimates["estimate"].to_numpy() == pytest.approx(weights @ (values / variances**0.5), abs=0.05)
    assert estimates["standard_error"].to_numpy() == pytest.approx(np.linalg.norm(weights, axis=1), abs=0.05, rel=1e-3)


@pytest.mark.parametrize("optimise_for", [[], ["place"]])
@pytest.mark.slow
def test_intervals_have_their_nominal_coverage(tmp_path, optimise_for):
    covered = []
    for seed in range(25):
        public_directory = run_release(
            tmp_path / str(seed), {}, [("state", "total")], seed, optimise_for=optimise_for
        ).public
        for level in ("block", "place"):
            true_counts = PERSON_COUNTS.group_by(pl.col(level).alias("geocode"), "x", "y").agg(pl.col("n").sum())
            estimates = pipeline.query(public_directory, "x * y", level=level).join(true_counts, ["geocode", "x", "y"])
            covered += estimates.select(pl.col("n").is_between("low", "high")).to_series().to_list()
    assert np.mean(covered) == pytest.approx(0.9, abs=0.035)


def test_the_command_sums_any_areas_from_a_copy_of_the_public_directory(tmp_path, cli):
    public_directory = shutil.copytree(
        run_release(tmp_path / "out", {}, [("state", "total")]).public, tmp_path / "copy"
    )

    def run_query(*arguments):
        exit_status, output = cli("query", public_directory, *arguments)
        assert exit_status == 0
        return pl.read_csv(io.StringIO(output))

    total = PERSON_COUNTS.filter(state="a")["n"].sum()
    assert run_query("--area", "a").row(0) == ("state", "a", total, 0, total, total)
    where = "--where", "x=0", "--where", "x=1"
    separate, combined = (
        run_query("g", "--area", "c", "--area", "6"),
        run_query(*where, "--area", "c", "--area", "6", "--area", "1", "--together"),
    )
    assert combined["estimate"].item() == pytest.approx(separate["estimate"].sum(), abs=0.01)
    for arguments, message in [
        (["--area", "9"], "'9' is not a code"),
        (["z"], "not an attribute"),
        (["--where", "x"], "NAME=CODE"),
        (["--confidence", 90], "between 0 and 1"),
    ]:
        exit_status, output = cli("query", public_directory, *arguments)
        assert (exit_status, message in output) == (2, True)


def test_plan_warns_of_unavailable_inference_and_the_commands_fail_accordingly(town, cli):
    town.replace_text("config.toml", "publish_measurements = true", "")
    town.replace_text("config.toml", 'full = "home * age * sex"', "")
    warnings = " ".join(pipeline.plan(town.config).warnings)
    assert "impossible for good" in warnings
    assert "`bootstrap` needs" in warnings
    town.run()
    assert "has no measurements" in cli("query", town.output_directory)[1]
    assert "neither microdata nor" in cli("bootstrap", town.output_directory, "--out", town.directory / "replicates")[1]


@pytest.mark.parametrize("has_microdata", [False, True])
def test_replicates_preserve_the_invariants_and_vary_around_the_release(town, cli, has_microdata):
    if has_microdata:
        town.replace_text("config.toml", 'full = "home * age * sex"', "")
        town.replace_text("config.toml", "[[protect]]", "[output]\nmicrodata = true\n[[protect]]")
    original, output_directory = town.run(), town.directory / "replicates"
    assert cli("bootstrap", original.public, "--out", output_directory, "--replicates", 12)[0] == 0
    replicates = pipeline.Replicates.open(output_directory)
    assert replicates.table("adults", 0).equals(original.table("adults"))
    assert (output_directory / "NOT_PUBLISHABLE.txt").exists()
    assert len({tuple(replicates.table("adults", index)["count"]) for index in range(13)}) == 13

    def create_count_statistic(**cell):
        return lambda table: table.filter(**cell)["count"].sum()

    total = town.persons["n"].sum()
    assert replicates.interval("total", create_count_statistic(level="nation")) == (total, total, total)
    corrected, low, high = replicates.interval("adults", create_count_statistic(geocode="01101", sex="f", adult="yes"))
    assert low < corrected < high < low + 20
    assert cli("bootstrap", original.public, "--out", output_directory)[0] == 2


def test_exact_counts_of_the_finest_level_follow_an_optimised_spine(tmp_path):
    public_directory = run_release(tmp_path, {}, [("block", "g * y")], optimise_for=["place"]).public
    for level in ("block", "county", "place"):
        true_counts = PERSON_COUNTS.group_by(pl.col(level).alias("geocode"), "g", "y").agg(pl.col("n").sum())
        exact = pipeline.query(public_directory, "g * y", level=level).join(true_counts, ["geocode", "g", "y"])
        assert (exact["estimate"].to_list(), exact["standard_error"].max()) == (exact["n"].to_list(), 0)
        noisy = pipeline.query(public_directory, "x * y", level=level).filter(pl.col("x") != "2")
        sums = noisy.group_by("geocode", "y").agg(pl.sum("estimate")).sort("geocode", "y")
        expected = exact.sort("geocode", "y")["n"].to_list()
        assert sums["estimate"].to_list() == pytest.approx(expected, abs=0.01)
