"""`posterior`, `query --posterior` and `Replicates.interval` on whole releases."""

import io
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import pipeline
from pipeline.inference.posterior import sampler
from pipeline.storage.manifest import MARKER
from tests.inference import test_wide_schema
from tests.samples import Town

BLOCK_COUNT, RACE_COUNT = 800, 63
AREAS = pl.DataFrame({"block": [f"{index:03}" for index in range(BLOCK_COUNT)]}).with_columns(
    tract=pl.col("block").cast(int) // 20, place=(pl.col("block").cast(int) + 7) // 10
)
LEVELS = {
    "tract": {"weight": 3, "queries": {"race * child": 1}},
    "block": {"weight": 1, "queries": {"race * child": 1}},
}
CONFIG = {
    "geography": {"levels": ["tract", "block"], "off_spine": ["place"]},
    "attributes": {"race": {"values": list(range(RACE_COUNT))}, "child": {"values": [0, 1]}},
    "tables": {"total": "total", "children": "child", "both": "race * child"},
    "invariants": {"exact": [{"level": "nation", "query": "total"}]},
    "protect": [{"method": "topdown", "rho": "0.5", "levels": LEVELS, "publish_measurements": True}],
}


def generate_counts():
    """Return counts [block, race, child] of households of one race, most races being rare."""
    rng = np.random.default_rng(0)
    blocks = np.repeat(range(BLOCK_COUNT), rng.poisson(rng.lognormal(2, 0.8, BLOCK_COUNT)))
    races, sizes = np.minimum(rng.geometric(0.6, len(blocks)) - 1, RACE_COUNT - 1), 1 + rng.poisson(1.4, len(blocks))
    counts = np.zeros((BLOCK_COUNT, RACE_COUNT, 2), int)
    np.add.at(counts, (blocks.repeat(sizes), races.repeat(sizes), (rng.random(sizes.sum()) < 0.3) * 1), 1)
    return counts


COUNTS = generate_counts()


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    blocks, races, children = np.nonzero(COUNTS)
    persons = pl.DataFrame(
        {"block": AREAS["block"].gather(blocks), "race": races, "child": children, "n": COUNTS[COUNTS > 0]}
    )
    config = CONFIG | {"data": {"count": "n"}}
    return pipeline.run(config, tmp_path_factory.mktemp("posterior") / "out", data=persons, geography=AREAS, seed=0)


@pytest.fixture(scope="module")
def posterior(release):
    return pipeline.posterior(release.public)


@pytest.fixture
def _short_warm_up(monkeypatch):
    """Shorten the chain for a test of properties that hold in every draw."""
    monkeypatch.setattr(sampler, "_WARM_UP_LIMITS", (16, 16))
    monkeypatch.setattr(sampler, "_MIN_ITERATIONS", 20)


def test_intervals_cover_small_counts_at_a_quarter_of_the_unbiased_width(release, posterior):
    true = COUNTS.sum(axis=(1, 2))
    result, unbiased = (pipeline.query(release.public, level="block", posterior=key) for key in (posterior, False))
    assert result.schema == unbiased.schema
    is_covered, is_small = (
        (result["low"].to_numpy() <= true) & (true <= result["high"].to_numpy()),
        (true > 0) & (true < 10),
    )
    assert (is_covered.mean() > 0.88, is_covered[is_small].mean() > 0.85) == (True, True)
    widths = [(rows["high"] - rows["low"]).filter(is_small).mean() for rows in (result, unbiased)]
    assert widths[0] < widths[1] / 4


def test_intervals_cover_rare_cells_and_off_spine_sums(release, posterior):
    true = COUNTS.sum(axis=2).ravel()
    rows = pipeline.query(release.public, "race", level="block", posterior=posterior).with_columns(true=true)
    is_covered = pl.col("true").is_between("low", "high").mean()
    assert rows.filter(pl.col("true").is_between(1, 9)).select(is_covered).item() > 0.85
    true_sums = (
        AREAS.with_columns(true=COUNTS.sum(axis=(1, 2)))
        .group_by(geocode=pl.col("place").cast(pl.String))
        .agg(pl.sum("true"))
    )
    rows = pipeline.query(release.public, level="place", posterior=posterior).join(true_sums, "geocode")
    assert 0.8 < rows.select(is_covered).item() < 0.99


def test_draws_alone_cover_a_statistic_of_all_blocks(posterior):
    def compute_dissimilarity(blocks, races, counts):
        first, others = (np.bincount(blocks, counts * mask, BLOCK_COUNT) for mask in (races == 0, races > 0))
        return np.abs(first / first.sum() - others / others.sum()).sum() / 2

    tables = (posterior.table("both", draw, "block") for draw in range(0, posterior.count, 4))
    values = [compute_dissimilarity(*table["geocode", "race", "count"].cast(pl.Int64).to_numpy().T) for table in tables]
    result = pipeline.combine(values, [0] * len(values), "imputed", 0.9)
    expected = compute_dissimilarity(*np.nonzero(COUNTS)[:2], COUNTS[COUNTS > 0])
    assert 0.8 * expected < result.low < expected < result.high < 1.2 * expected


def test_standard_errors_match_the_errors(release, posterior):
    rows = pipeline.query(release.public, level="block", posterior=posterior)
    errors = rows["estimate"].to_numpy() - COUNTS.sum(axis=(1, 2))
    assert np.linalg.norm(errors) == pytest.approx(np.linalg.norm(rows["standard_error"]), rel=0.15)


def test_query_and_interval_summarise_the_same_draws(release, posterior):
    areas = ["003", "250"]

    def count_children(table):
        return table.filter(pl.col("geocode").is_in(areas), child="1")["count"].sum()

    row = pipeline.query(
        release.public, where={"child": "1"}, level="block", areas=areas, together=True, posterior=posterior
    )
    mean, low, high = posterior.interval("children", count_children, levels="block")
    assert mean == pytest.approx(row["estimate"].item())
    assert (low, high) == pytest.approx((row["low"].item(), row["high"].item()), abs=2)


@pytest.mark.usefixtures("_short_warm_up")
@pytest.mark.parametrize("is_published", [True, False])
def test_draws_are_additive_and_keep_the_invariants(town, is_published):
    if not is_published:  # the chain then starts from a new estimate
        town.replace_text("config.toml", 'full = "home * age * sex"', 'full = "home * age"')
        town.replace_text("config.toml", 'off_spine = ["place"]', 'off_spine = ["place"]\noptimise_for = ["place"]')
    release = town.run()
    posterior = pipeline.posterior(release.public, draws=20)
    tables = [posterior.table("full", draw) for draw in range(0, 20, 4)]
    assert len({tuple(table["count"]) for table in tables}) == len(tables)
    expected = dict(town.persons.group_by(pl.col("geoid").str.head(2)).agg(pl.sum("n")).rows())
    for table in tables:
        assert (table.schema, table["count"].min() > 0) == (release.table("full").schema, True)
        blocks = table.filter(level="block")
        assert dict(blocks.group_by(pl.col("geocode").str.head(2)).agg(pl.sum("count")).rows()) == expected
        sums = blocks.group_by(pl.col("geocode").str.head(3), "home", "age").agg(pl.sum("count"))
        assert set(sums.rows()) == set(
            table.filter(level="county").group_by(sums.columns[:3]).agg(pl.sum("count")).rows()
        )
        dorms = blocks.filter(home="dorm")
        assert (set(dorms["geocode"]), "01" in dorms["age"]) == ({"01102", "02102"}, False)
        assert dorms.filter(geocode="01102")["count"].sum() <= 50
    assert posterior.table("students", 0).drop("count").equals(release.table("students").drop("count"))


@pytest.mark.usefixtures("_short_warm_up")
def test_the_command_prints_the_posterior_and_replicates_use_it(town, cli):
    public_directory = town.run().public
    exit_status, output = cli("query", public_directory, "--area", "01101", "--posterior")
    row = pl.read_csv(io.StringIO(output)).row(0, named=True)
    replicates = pipeline.bootstrap(public_directory, town.directory / "replicates", replicates=2)
    shutil.rmtree(town.output_directory)
    mean, *_ = replicates.interval("total", lambda table: table.filter(geocode="01101")["count"].sum(), levels="block")
    assert (exit_status, mean) == (0, pytest.approx(row["estimate"]))
    assert row["low"] < mean < row["high"]
    markers = {path.relative_to(replicates.folder).parent for path in replicates.folder.rglob(MARKER)}
    assert markers == {Path(), Path("release")}


def test_replicates_without_measurements_give_an_interval_only_on_request(town):
    town.replace_text("config.toml", "publish_measurements = true", "")
    replicates = pipeline.bootstrap(town.run().public, town.directory / "replicates", replicates=2, seed=0)
    with pytest.raises(pipeline.InputError, match="has no measurements"):
        pipeline.posterior(town.output_directory)
    with pytest.raises(pipeline.InputError, match="needs a release with publish_measurements = true"):
        replicates.interval("total", len)
    total = town.persons["n"].sum()
    assert (
        replicates.interval("total", lambda table: table["count"].item(), levels="nation", uncalibrated=True)
        == (total,) * 3
    )


def test_replicates_of_version_1_refuse_the_default_interval_and_keep_every_table():
    replicates = pipeline.Replicates.open(Path(__file__).parents[2] / "compatibility/version_1/replicates")
    with pytest.raises(pipeline.InputError, match=r"format version 1 .* pipeline.posterior.* uncalibrated=True"):
        replicates.interval("population", len)
    assert all(len(replicates.table(name, index)) for name in ("population", "sex_age") for index in range(4))


@pytest.mark.usefixtures("_short_warm_up")
def test_a_wide_schema_has_a_posterior_only_for_cells_that_were_drawn_everywhere(tmp_path):
    config, persons = test_wide_schema.build_config(9, [("block", "adult * race")]), test_wide_schema.PERSONS
    config["tables"]["adults"] = {"query": "adult", "levels": ["block"]}
    release = pipeline.run(config, tmp_path / "out", data=persons, geography=test_wide_schema.AREAS, seed=0)
    posterior = pipeline.posterior(release.public, draws=20)
    assert posterior.table("adults", 0).equals(release.table("adults"))
    first, second = (posterior.table("sex", draw, "block") for draw in (0, 19))
    assert not first.equals(second)
    assert dict(first.group_by("geocode").agg(pl.sum("count")).rows()) == dict(persons["block"].value_counts().rows())
    with pytest.raises(
        pipeline.InputError, match=r"no query that was drawn in every cell measures the cells of sex \* age"
    ):
        posterior.table("ages", 0)


@pytest.mark.usefixtures("_short_warm_up")
def test_households_have_a_posterior_and_joins_are_refused(tmp_path):
    households = pl.DataFrame({"hid": range(120)}).with_columns(block=pl.col("hid") % 4, tenure=pl.col("hid") // 90)
    config = {
        "data": {"household": "hid"},
        "geography": {"levels": ["block"]},
        "attributes": {"sex": {"values": [0, 1]}, "tenure": {"unit": "households", "values": [0, 1]}},
        "tables": {"sex": "sex", "homes": {"query": "tenure", "unit": "households"}, "members": "tenure"},
        "protect": [{"method": "topdown", "rho": "8", "publish_measurements": True}],
    }
    persons = households.join(pl.DataFrame({"sex": [0, 1]}), how="cross")
    release = pipeline.run(
        config, tmp_path / "out", data=persons, geography=households.select("block").unique(), seed=0
    )
    posterior = pipeline.posterior(release.public, draws=20)
    assert posterior.table("homes", 0, "nation")["count"].to_list() == pytest.approx([90, 30], abs=4)
    assert posterior.table("sex", 0, "nation")["count"].to_list() == pytest.approx([120, 120], abs=4)
    with pytest.raises(pipeline.InputError, match="only a truncated count"):
        posterior.table("members", 0)
    with pytest.raises(pipeline.InputError, match="only a truncated count"):
        pipeline.query(release.public, "tenure", posterior=True)


def test_a_level_whose_measurements_are_too_noisy_is_refused(town):
    levels = "\n[protect.levels.county]\nweight = 9999\n[protect.levels.block]\nweight = 1\n"
    town.replace_text("config.toml", "publish_measurements = true", "publish_measurements = true" + levels)
    with pytest.raises(pipeline.InputError, match="varies below the level county, so a posterior for place"):
        pipeline.query(town.run().public, "sex", level="place", posterior=True)


def test_invalid_arguments_are_refused(release, posterior, tmp_path):
    for message, function in {
        "draws must be from 20": lambda: pipeline.posterior(release.public, draws=3),
        "from 0 to 99": lambda: posterior.table("total", 100),
        "there is no table 'totals'": lambda: posterior.table("totals", 0),
        "has no level 'blocks'": lambda: posterior.table("total", 0, "blocks"),
        "too few for confidence = 0.999": lambda: posterior.interval("total", len, 0.999),
        "must return a finite number": lambda: posterior.interval("total", lambda _: np.nan, levels="nation"),
        "posterior is of": lambda: pipeline.query(Town(tmp_path).run().public, posterior=posterior),
    }.items():
        with pytest.raises(pipeline.InputError, match=message):
            function()


def test_imputed_estimates_are_combined_by_rubins_rules():
    result = pipeline.combine([1.0, 2.0, 3.0], [0.5, 1.0, 1.5], "imputed")
    assert (result.estimate, result.standard_error**2) == pytest.approx((2, 1 + (1 + 1 / 3) * 1))
