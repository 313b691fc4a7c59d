"""`run`, `estimate` and `plan`: the contents of a release, reproducibility, resuming and overwrite protection."""

import json
import shutil
import stat

import polars as pl
import pytest

import pipeline
from pipeline.estimation import tree
from pipeline.storage import directory
from pipeline.tabular import parquet
from tests.samples import read_all_tables

FINISHED_CONFIDENTIAL_FILES = {"CONFIDENTIAL.txt", "log.jsonl", "notes.txt", "run.json", "timings.json"}


def read_files(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.fixture
def interrupted_files(town, monkeypatch):
    """The staged files, by relative path, of an unseeded run that was interrupted just before publishing."""

    def raise_interrupt(self):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(directory.ReleaseDirectory, "publish_staged", raise_interrupt)
        town.run(seed=None)
    assert not (town.output_directory / "public").exists()
    return read_files(town.output_directory / "confidential/staging")


def test_the_output_directory_contains_the_documented_files_and_no_secret(town):
    release = town.run(seed=None)
    assert set(read_files(release.public)) == {
        "certificate.html",
        "manifest.json",
        "geography.parquet",
        "invariants/exact_1.parquet",
        *(f"tables/{name}.parquet" for name in ["total", "full", "adults", "students"]),
        *(f"measurements/{level}.parquet" for level in ["nation", "state", "county", "block"]),
    }
    assert set(read_files(town.output_directory / "confidential")) == FINISHED_CONFIDENTIAL_FILES
    assert stat.S_IMODE((town.output_directory / "confidential").stat().st_mode) == 0o700
    assert pl.read_parquet(release.public / "geography.parquet").columns == [
        "state",
        "county",
        "block",
        "place",
        "dorms",
    ]
    assert release.publishable


def test_only_noisy_files_differ_between_neighbouring_inputs(town):
    neighbour = town.persons.with_columns(pl.col("n") + (pl.int_range(pl.len()) == 0) - (pl.int_range(pl.len()) == 7))
    first = town.run("first", seed=None)
    second = town.run("second", seed=None, data=neighbour.reverse(), ledger=town.directory / "other.json")
    different = {
        name for name, content in read_files(first.public).items() if read_files(second.public)[name] != content
    }
    assert {name.split("/")[0] for name in different} == {"tables", "measurements", "manifest.json"}
    assert first.manifest | {"checksums": None} == second.manifest | {"checksums": None}


def test_two_unseeded_runs_differ(town):
    town.replace_text("config.toml", "[data]", "[data]\ntotal_rho = 2")
    assert read_all_tables(town.run("first", seed=None)) != read_all_tables(town.run("second", seed=None))


def test_a_seeded_run_and_its_reestimate_are_not_publishable(town, cli):
    for command in (
        ["run", town.config, "--seed", 987654321, "--out", town.output_directory],
        ["estimate", town.output_directory, "--out", town.directory / "reestimated"],
    ):
        exit_status, output = cli(*command)
        public_files = read_files(command[-1] / "public")
        assert (exit_status, "publishable: false" in output) == (0, True)
        assert json.loads(public_files["manifest.json"])["publishable"] is False
        assert "NOT_PUBLISHABLE.txt" in public_files
        assert not any(b"987654321" in content for content in public_files.values())


def test_one_seed_yields_the_same_files_for_any_workers_batches_and_row_order(tmp_path, monkeypatch):
    config = pipeline.init(tmp_path, "census2020")
    expected = read_files(pipeline.run(config, tmp_path / "baseline", seed=5, workers=1).public)
    data, areas = (
        pl.read_csv(tmp_path / name, infer_schema=False).sample(fraction=1, shuffle=True, seed=0)
        for name in ("persons.csv", "blocks.csv")
    )
    monkeypatch.setattr(tree, "MAX_BATCH_VALUES", 200_000)
    assert (
        read_files(pipeline.run(config, tmp_path / "other", seed=5, workers=3, data=data, geography=areas).public)
        == expected
    )


def test_person_records_counted_rows_and_parquet_yield_the_same_tables(town):
    expected = read_all_tables(town.run())
    town.persons.select(pl.exclude("n").repeat_by("n").explode()).write_parquet(town.directory / "persons.parquet")
    town.replace_text("config.toml", 'path = "persons.csv"\ncount = "n"', 'path = "persons.parquet"')
    assert read_all_tables(town.run("persons")) == expected


def test_tables_have_their_levels_margins_subpopulation_and_zeros(town):
    town.replace_text("config.toml", 'rho = "1"', 'rho = "1e9"')
    release, persons = town.run(), town.persons
    adults = release.table("adults").filter(level="place", geocode="07")
    place_persons = persons.filter(pl.col("geoid").is_in(["01101", "01102", "02101"]))
    assert adults.select("sex", "adult").rows() == [(s, a) for s in ("f", "m", "Total") for a in ("no", "yes", "Total")]
    assert adults["count"][-1] == place_persons["n"].sum()
    assert adults["count"][1] == place_persons.filter(pl.col("age") != "01", sex="f")["n"].sum()
    students = release.table("students")
    assert students.select("level", "geocode").unique(maintain_order=True).rows() == [
        ("state", "01"), ("state", "02"), ("place", "07"), ("place", "08"),
    ]  # fmt: skip
    by_age = persons.filter(home="dorm", geoid="01102").group_by("age").agg(pl.col("n").sum()).sort("age")
    assert students["count"][:3].to_list() == [0, *by_age["n"]]
    assert release.table("total").row(0) == ("nation", "nation", persons["n"].sum())
    assert "01103" not in release.table("total")["geocode"]


def test_levels_may_stop_above_the_listed_areas(town):
    town.replace_text(
        "config.toml", ', block = 5 }\noff_spine = ["place"]\nno_area = { place = "00" }', " }\nlength = 5"
    )
    town.replace_text("config.toml", '"state", "place"', '"state"')
    public_directory = town.run().public
    assert pl.read_parquet(public_directory / "geography.parquet").rows() == [
        ("01", "011", 1),
        ("01", "012", 0),
        ("02", "021", 2),
    ]


def test_csv_copies_escape_formulas(town):
    town.replace_text("config.toml", 'no = ["01"]', '"=1+1" = ["01"]')
    town.replace_text("config.toml", "yes = [", '"-5" = [')
    town.append_text("config.toml", "[output]\ncsv = true\nmicrodata = true\n")
    release = town.run()
    written = pl.read_csv(release.public / "tables/adults.csv", schema=release.table("adults").schema)
    assert written.equals(release.table("adults").with_columns(pl.col("adult").replace("=1+1", "'=1+1")))
    assert len(pl.read_csv(release.public / "microdata.csv")) == len(release.microdata()) == town.persons["n"].sum()


def test_large_files_are_partitioned_with_the_same_content(town, monkeypatch):
    town.append_text("config.toml", "[output]\ncsv = true\nmicrodata = true\n")
    unpartitioned = town.run("unpartitioned")
    monkeypatch.setattr(parquet, "PARTITION_BYTES", 1)
    partitioned = town.run("partitioned")
    assert pl.read_parquet(partitioned.public / "tables/full.parquet").equals(unpartitioned.table("full"))
    assert (partitioned.public / "tables/full.parquet").is_dir()
    assert read_files(partitioned.public)["tables/full.csv"] == read_files(unpartitioned.public)["tables/full.csv"]


def test_estimate_accepts_a_copy_of_the_public_directory_and_another_estimator(town):
    town.append_text("config.toml", "levels = { state.weight = 1, county.weight = 1, block.weight = 1 }\n")
    first = town.run()
    town.replace_text("config.toml", "publish_measurements", 'estimator = "das2020"\npublish_measurements')
    direct = town.run("direct")
    shutil.copytree(first.public, town.directory / "copy")
    (town.directory / "persons.csv").unlink()
    reestimated = pipeline.estimate(town.directory / "copy", town.directory / "reestimated", estimator="das2020")
    assert read_files(reestimated.public) == read_files(direct.public)
    assert read_all_tables(reestimated) != read_all_tables(first)


def test_estimate_rejects_a_release_without_measurements(town):
    town.replace_text("config.toml", "publish_measurements = true", "")
    with pytest.raises(pipeline.InputError, match="has no measurements"):
        pipeline.estimate(town.run().public, town.directory / "reestimated")


def test_plan_does_not_open_the_confidential_file(town):
    (town.directory / "persons.csv").unlink()
    plan = pipeline.plan(town.config)
    assert plan.frame("size")["areas"].to_list() == [1, 2, 3, 6]
    assert plan.frame("error").filter(level="state", table="total")["expected_mae"].item() == 0


def test_plan_predicts_the_error_of_one_measurement_and_warns_of_unmeasured_tables():
    config = {
        "geography": {"levels": ["block"]},
        "attributes": {"sex": {"values": ["f", "m"]}},
        "tables": {"total": "total", "sex": "sex"},
        "protect": [{"method": "topdown", "rho": 1, "levels": {"block": {"weight": 1, "queries": {"total": 1}}}}],
    }
    plan = pipeline.plan(config, geography=pl.DataFrame({"block": range(1000)}))
    assert plan.frame("error").filter(level="block", table="total")["expected_mae"].item() == pytest.approx(
        0.798, abs=0.001
    )
    assert "no query measures the table sex by block" in plan.warnings[0]


def test_an_interrupted_run_resumes_with_the_same_noise(town, interrupted_files):
    assert read_files(town.run(seed=None).public) == interrupted_files


@pytest.mark.parametrize(
    ("name", "old", "new", "expected_message"),
    [
        ("persons.csv", "01101,house,01,f", "01101,house,01,m", "another input"),
        ("areas.csv", "01103,00", "01103,08", "another geography"),
        ("config.toml", 'rho = "1"', 'rho = "2"', "another plan"),
        ("out/confidential/run.json", pipeline.__version__, "0.0", "another product version"),
        ("out/confidential/run.json", '"seed": null', '"seed": 1', "another seed"),
    ],
)
def test_a_resumed_run_is_rejected_if_anything_changed(town, interrupted_files, name, old, new, expected_message):
    town.replace_text(name, old, new)
    with pytest.raises(pipeline.InputError, match=expected_message):
        town.run(seed=None)
    assert not (town.output_directory / "public").exists()


def test_noise_is_not_drawn_again_where_a_release_was_removed(town):
    shutil.rmtree(town.run(seed=None).public)
    with pytest.raises(pipeline.InputError, match="noise was drawn here"):
        town.run(seed=None)


def test_a_finished_release_is_never_overwritten(town):
    before = read_files(town.run(seed=None).public)
    assert read_files(town.run(seed=None).public) == before
    with pytest.raises(pipeline.InputError, match="finished run with another seed"):
        town.run(seed=1)
    with pytest.raises(pipeline.InputError, match="never overwritten"):
        pipeline.estimate(town.output_directory, town.output_directory)
    shutil.rmtree(town.output_directory / "confidential")
    with pytest.raises(pipeline.InputError, match="never overwritten"):
        town.run(seed=None)
    assert read_files(town.output_directory / "public") == before


def test_two_runs_cannot_share_an_output_directory(town):
    with (
        directory.lock_release_directory(town.output_directory),
        pytest.raises(pipeline.InputError, match="another run is using"),
    ):
        town.run()


def test_a_result_that_violates_an_invariant_is_not_published(town, monkeypatch):
    """The violation is detected even if the tables are too coarse to show it."""
    town.replace_text("config.toml", 'full = "home * age * sex"', "")
    town.replace_text("config.toml", "students =", "# students =")
    estimate_counts = tree.Estimation.estimate_counts

    def estimate_with_violation(*arguments):
        counts = estimate_counts(*arguments).to_dense()
        counts[1, counts[1].argmax()] -= 1
        counts[1, 6] += 1
        return tree.Histogram.from_dense(counts)

    monkeypatch.setattr(tree.Estimation, "estimate_counts", estimate_with_violation)
    with pytest.raises(pipeline.VerificationError, match="nobody with home = dorm"):
        town.run()
    assert not (town.output_directory / "public").exists()


def test_an_erased_or_corrupt_key_is_never_used(town, interrupted_files):
    (town.output_directory / "confidential/key").write_bytes(bytes(32))
    with pytest.raises(pipeline.InputError, match="key or snapshot is gone or damaged"):
        town.run(seed=None)


def test_leftover_secrets_of_a_finished_release_are_erased_even_if_the_run_fails(town, interrupted_files):
    (town.output_directory / "confidential/staging").rename(town.output_directory / "public")
    (town.directory / "persons.csv").unlink()
    with pytest.raises(pipeline.InputError, match="no such file"):
        town.run(seed=None)
    assert set(read_files(town.output_directory / "confidential")) == FINISHED_CONFIDENTIAL_FILES


@pytest.mark.parametrize("nested_path", ["out/public", "out/public/tables/more"])
def test_nothing_is_written_into_a_public_directory(town, nested_path):
    before = read_files(town.run().public)
    for attempt in (
        lambda: town.run(nested_path),
        lambda: pipeline.estimate(town.output_directory, town.directory / nested_path),
    ):
        with pytest.raises(pipeline.InputError, match="is in a published directory"):
            attempt()
    assert read_files(town.output_directory / "public") == before


def test_modification_times_do_not_reveal_the_run_duration(town):
    assert len({path.stat().st_mtime_ns for path in town.run().public.rglob("*")}) == 1
