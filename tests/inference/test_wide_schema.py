"""`query`, `report`, `export`, `bootstrap` and `compare` with the entropic estimator and queries drawn on demand."""

from itertools import pairwise

import numpy as np
import polars as pl
import pytest
from scipy import linalg

import pipeline
from pipeline.methods.topdown.cell_files import CellFile

AREAS = pl.DataFrame({"tract": list("aaabbc"), "block": list("123456"), "place": list("pqpqqp")})
AGE_GROUPINGS = {"thirds": (0, 10, 20, 30), "halves": (0, 10, 15, 30), "adult": (0, 18, 30)}
WHOLE_QUERIES = ["sex * thirds", "halves", "race"]
CATEGORY_COUNTS = {"sex": 2, "age": 30, "race": 9}
TOLERANCE = 0.05


def get_codes(count):
    return [f"{index:03}" for index in range(count)]


def build_config(race_count, exact_invariants, **protect):
    """Return a config whose detailed query has 60 * `race_count` cells, and is drawn on demand."""
    ages = get_codes(30)
    groupings = {
        name: {ages[first]: ages[first:last] for first, last in pairwise(edges)}
        for name, edges in AGE_GROUPINGS.items()
    }
    queries = dict.fromkeys([*WHOLE_QUERIES, "sex * age * race"], 1)
    levels = {
        "nation": {"weight": 1, "queries": queries},
        "tract": {"weight": 2, "queries": queries | {"halves": 5}},
        "block": {"weight": 1, "queries": queries},
    }
    step = {"method": "topdown", "rho": "1", "estimator": "entropic", "publish_measurements": True, "levels": levels}
    return {
        "geography": {"levels": ["tract", "block"], "off_spine": ["place"]},
        "attributes": {
            "sex": {"values": get_codes(2)},
            "age": {"values": ages, "groupings": groupings},
            "race": {"values": get_codes(race_count)},
        },
        "tables": {"sex": "sex", "ages": "sex * age", "detailed": {"query": "sex * age * race", "levels": ["block"]}},
        "invariants": {"exact": [{"level": level, "query": query} for level, query in exact_invariants]},
        "protect": [step | protect],
    }


def add_groupings(frame):
    ages = pl.col("age").cast(int)
    labels = {
        name: pl.max_horizontal((ages >= edge) * edge for edge in edges[:-1]).cast(pl.String).str.zfill(3)
        for name, edges in AGE_GROUPINGS.items()
    }
    return frame.with_columns(nation=pl.lit("nation"), **labels)


def generate_persons():
    """Return about one person per detailed cell, so that many cells are never drawn in a block."""
    random = np.random.default_rng(0)
    columns = {name: random.choice(get_codes(size), 600) for name, size in CATEGORY_COUNTS.items()}
    return pl.DataFrame({"block": random.choice(AREAS["block"], 600), **columns}).join(AREAS, "block")


def build_grid(persons):
    """Return a row for each block and detailed cell, with its groups and its true count."""
    grid = AREAS
    for name, size in CATEGORY_COUNTS.items():
        grid = grid.join(pl.DataFrame({name: get_codes(size)}), how="cross")
    return add_groupings(grid.join(persons.group_by(grid.columns).len("count"), grid.columns, "left").fill_null(0))


PERSONS = generate_persons()
GRID = build_grid(PERSONS)


def build_indicators(level, query):
    """Return the matrix [area and cell, row of `GRID`], in the order of the rows of `query`."""
    keys = [level, *([] if query == "total" else query.split(" * "))]
    indices = GRID.select(pl.struct(keys).rank("dense") - 1).to_series().to_numpy()
    return (np.arange(indices.max() + 1)[:, None] == indices).astype(float)


def run_release(directory, config, seed=0):
    return pipeline.run(config, directory, data=PERSONS, geography=AREAS, seed=seed)


@pytest.mark.parametrize(
    "exact_invariants",
    [[], [("block", "adult * race")], [("tract", "sex * adult")], [("block", "adult"), ("tract", "sex")]],
)
def test_estimates_match_dense_least_squares_on_the_whole_queries(tmp_path, monkeypatch, exact_invariants):
    public = run_release(tmp_path, build_config(9, exact_invariants)).public
    monkeypatch.delattr(CellFile, "open_cells")
    rows, values = [], []
    for path in (public / "measurements").glob("*.parquet"):
        codes = sorted(set(GRID[path.stem]))
        for code, query, variance, answers in pl.read_parquet(path).rows():
            by_area = np.split(build_indicators(path.stem, query), len(codes))
            rows.append(by_area[codes.index(code)] / variance**0.5)
            values.append(np.array(answers) / variance**0.5)
    for level, query in exact_invariants:
        rows.append(1e4 * build_indicators(level, query))
        values.append(rows[-1] @ GRID["count"].to_numpy())
    design_matrix, values = np.vstack(rows), np.concatenate(values)
    inverse, outcomes = linalg.pinv(design_matrix, rtol=1e-10), set()
    for query in ["thirds * sex", "halves", "race * adult", "sex * adult", "sex * halves"]:
        for level in ["tract", "block", "place"]:
            weights = (sums := build_indicators(level, query)) @ inverse
            outcomes.add(is_determined := np.allclose(weights @ design_matrix, sums, atol=1e-5))
            if not is_determined:
                with pytest.raises(pipeline.InputError, match=r"do not determine.*drawn on demand.*sex \* thirds"):
                    pipeline.query(public, query, level=level)
                continue
            result = pipeline.query(public, query, level=level)
            assert result["estimate"].to_numpy() == pytest.approx(weights @ values, abs=TOLERANCE)
            assert result["standard_error"].to_numpy() == pytest.approx(np.linalg.norm(weights, axis=1), abs=TOLERANCE)
    assert outcomes == {False, True}


@pytest.mark.slow
def test_estimates_are_unbiased_and_intervals_have_their_nominal_coverage(tmp_path):
    config, scores = build_config(9, [("block", "adult * race")]), []
    true_counts = build_indicators("block", "sex * thirds") @ GRID["count"].to_numpy()
    for seed in range(run_count := 20):
        result = pipeline.query(run_release(tmp_path / str(seed), config, seed).public, "sex * thirds", level="block")
        scores.append((result["estimate"].to_numpy() - true_counts) / result["standard_error"].to_numpy())
    assert np.abs(np.mean(scores, axis=0)).max() < 3.5 / run_count**0.5
    assert np.std(scores) == pytest.approx(1, abs=0.08)
    assert np.mean(np.abs(scores) < 1.645) == pytest.approx(0.9, abs=0.04)


def test_only_invariants_are_available_if_every_query_is_drawn_on_demand(tmp_path):
    levels = {name: {"weight": 1, "queries": {"sex * age * race": 1}} for name in ("nation", "block")}
    public = run_release(tmp_path, build_config(9, [("block", "adult")], levels=levels)).public
    result = pipeline.query(public, level="tract")
    assert result["estimate"].to_list() == (build_indicators("tract", "total") @ GRID["count"].to_numpy()).tolist()
    assert result["standard_error"].max() == 0
    with pytest.raises(pipeline.InputError, match=r"usable queries are: adult$"):
        pipeline.query(public, "sex")


@pytest.fixture(scope="module")
def wide_release(tmp_path_factory):
    """A release of 30,000 cells, whose precision matrix would take 7 GB."""
    return run_release(tmp_path_factory.mktemp("wide"), build_config(500, [("block", "adult * race")]))


def test_a_request_for_the_detailed_cells_names_an_undetermined_one(wide_release):
    with pytest.raises(pipeline.InputError, match="do not determine sex = 000, age = 000, race = 000 in any area"):
        pipeline.query(wide_release.public, "sex * age * race")


@pytest.mark.parametrize("layout", ["csv", "xlsx"])
def test_a_table_with_too_many_columns_is_refused_until_others_are_selected(wide_release, tmp_path, cli, layout):
    command = "export", wide_release.public, "--format", layout, "--out", tmp_path / "export"
    for arguments, message in [([], "30,002 columns"), (["--table", "age"], "no table 'age'")]:
        exit_status, output = cli(*command, *arguments)
        assert (exit_status, message in output, (tmp_path / "export").exists()) == (2, True, False)
    assert cli(*command, "--table", "sex", "--table", "ages")[0] == 0
    expected = {"csv": {"sex.csv", "ages.csv"}, "xlsx": {"tables.xlsx"}}[layout]
    assert {path.name for path in (tmp_path / "export").iterdir()} == {"NOT_PUBLISHABLE.txt", *expected}


def test_a_report_scores_the_detailed_table_and_summarises_a_smaller_one(wide_release):
    report = pipeline.report(wide_release.public.parent, data=PERSONS, geography=AREAS)
    keys = ["block", "sex", "age", "race"]
    published = wide_release.table("detailed").rename({"geocode": "block"}).select(*keys, "count")
    errors = pl.concat([published, PERSONS.select(*keys, count=pl.lit(-1, pl.Int64))]).group_by(keys).sum()
    row = report.rows.filter(table="detailed", category="all", size_class="all", metric="mae")
    assert row["value"].item() == pytest.approx(errors["count"].abs().sum() / (30_000 * len(AREAS)))
    assert ("“ages”" in " ".join(report.summary), "“detailed”" in " ".join(report.summary)) == (True, False)


def test_replicates_differ_and_preserve_the_invariant(wide_release, tmp_path):
    replicates = pipeline.bootstrap(wide_release.public, tmp_path / "replicates", replicates=2, seed=0)
    tables = [replicates.table("detailed", index) for index in range(3)]
    assert (tables[0].equals(wide_release.table("detailed")), tables[1].equals(tables[2])) == (True, False)
    sums = [add_groupings(table).group_by("geocode", "adult", "race").agg(pl.sum("count")) for table in tables]
    assert set(sums[0].rows()) == set(sums[1].rows()) == set(sums[2].rows())
