"""The SDMX-CSV export, as pysdmx reads it, and the populated flags."""

import polars as pl
import pytest
from pysdmx.io import read_sdmx

import pipeline
from tests.hypercubes import AREAS, CELL_KEY, SWAP, create_config, generate_persons
from tests.samples import rewrite_parquet

TABLES = {
    "jobs": {"query": "age * job", "subtotals": ["band"], "levels": ["town"]},
    "grid total": {"query": "total", "levels": ["nation", "grid"]},
}
SECTIONS = {"invariants": {"zero": [{"where": {"band": "0-1", "job": "yes"}}]}, "output": {"populated": ["grid"]}}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sdmx")
    persons = generate_persons().with_columns(square=pl.when(household=0).then(pl.lit("s3")).otherwise(pl.lit("s1")))
    config = create_config(directory, TABLES, [SWAP, CELL_KEY | {"threshold": 5}], True, persons, **SECTIONS)
    return pipeline.run(config, directory / "out", seed=0)


def test_pysdmx_reads_every_cell_with_its_status(release, tmp_path, cli):
    options = ["--format", "sdmx", "--agency", "ESTAT", "--period", "2021", "--table", "jobs"]
    assert cli("export", release.public, "--out", tmp_path, *options)[0] == 0
    (dataset,) = read_sdmx(tmp_path / "jobs.sdmx.csv").data
    assert dataset.short_urn == "Dataflow=ESTAT:JOBS(1.0)"
    observations, expected = dataset.data.to_dict("records"), release.table("jobs").rows()
    assert len(observations) == len(expected) == 5 * 11 * 3
    for observation, (_, town, age, job, count) in zip(observations, expected, strict=True):
        key = [str(observation[name]) for name in ("GEO", "AGE", "JOB", "TIME_PERIOD")]
        assert key == [town, age.replace("Total", "_T"), job.replace("Total", "_T"), "2021"]
        flags = observation["OBS_STATUS"], observation["CONF_STATUS"]
        if job == "yes" and age in ("0", "1", "0-1"):
            assert flags == ("M", "F")
        elif count is None:
            assert flags == ("Q", "C")
        else:
            assert (*flags, int(observation["OBS_VALUE"])) == ("A", "F", count)
    written = pl.read_csv(tmp_path / "jobs.sdmx.csv", infer_schema=False)
    assert set(written["OBS_STATUS"]) == set("AMQ")
    assert written["OBS_VALUE"].is_null().equals(written["OBS_STATUS"] != "A")


def test_a_square_is_flagged_by_its_true_population(release, tmp_path):
    pipeline.export(release.public, tmp_path, "sdmx")
    rows = pl.read_csv(tmp_path / "grid total.sdmx.csv").select("GEO", "OBS_STATUS", "POPULATED").rows()
    assert rows == [("nation", "A", None), ("s1", "A", 1), ("s2", "Q", 0), ("s3", "Q", 1), ("s4", "Q", 0)]
    assert "populated flag: grid" in release.manifest["unprotected"]


def test_verify_rejects_flags_with_another_column(release, tmp_path):
    release.public.copy(tmp_path / "copy")
    rewrite_parquet(tmp_path / "copy", "populated/grid.parquet", lambda frame: frame.with_columns(count=1))
    with pytest.raises(pipeline.VerificationError, match="with only its flag"):
        pipeline.verify(tmp_path / "copy")


@pytest.mark.parametrize("step", [{"method": "noise", "rho": 1}, {"method": "suppress"}])
def test_true_flags_are_rejected_where_they_would_weaken_the_method(tmp_path, step):
    with pytest.raises(pipeline.InputError, match=r"output\.populated: true flags"):
        pipeline.plan(create_config(tmp_path, {"t": "sex"}, [step], output={"populated": ["town"]}))


@pytest.mark.parametrize(
    ("file_format", "options", "message"),
    [
        ("sdmx", {"agency": "a:b"}, "not an SDMX agency"),
        ("sdmx", {"period": "21/3/2021"}, "not a year, month or day"),
        ("csv", {"period": "2021"}, "takes no agency or period"),
    ],
)
def test_invalid_options_are_rejected(release, tmp_path, file_format, options, message):
    with pytest.raises(pipeline.InputError, match=message):
        pipeline.export(release.public, tmp_path / "out", file_format, **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("protect", "message"),
    [
        ([{"method": "sample", "rate": "0.5"}, CELL_KEY], "would undo sample"),
        ([CELL_KEY | {"max_noise": 1, "variance": "0.5"}], "a flag would disclose it"),
    ],
)
def test_true_flags_are_rejected_where_they_would_undo_a_step(tmp_path, protect, message):
    with pytest.raises(pipeline.InputError, match=message):
        pipeline.plan(create_config(tmp_path, {"t": "sex"}, protect, output={"populated": ["town"]}))


def test_codes_that_look_like_formulas_stay_text(tmp_path):
    codes = {"own": "=1+1", "rent": '@a,"b"'}
    persons = generate_persons().with_columns(pl.col("tenure").replace(codes), pl.col("town").replace("A1", "=A1"))
    config = create_config(tmp_path, {"t": {"query": "tenure", "levels": ["town"]}}, [CELL_KEY], persons=persons)
    config["attributes"]["tenure"]["values"] = [*codes.values(), "-1"]
    areas = AREAS.with_columns(pl.col("town").replace("A1", "=A1"))
    pipeline.export(pipeline.run(config, tmp_path / "out", geography=areas, seed=0).public, tmp_path / "sdmx", "sdmx")
    rows = pl.read_csv(tmp_path / "sdmx/t.sdmx.csv", infer_schema=False).select("GEO", "TENURE").rows()
    assert rows[:3] == [("'=A1", "'=1+1"), ("'=A1", '\'@a,"b"'), ("'=A1", "-1")]


def test_rows_with_a_count_of_zero_do_not_flag_an_area(tmp_path):
    persons = generate_persons().with_columns(n=(pl.col("town") != "B2").cast(int))
    config = create_config(tmp_path, {"t": "sex"}, [CELL_KEY], persons=persons, output={"populated": ["town"]})
    config["data"] = {"path": config["data"]["path"], "count": "n"}
    flags = pl.read_parquet(pipeline.run(config, tmp_path / "out", seed=0).public / "populated/town.parquet")
    assert flags.filter(~pl.col("populated"))["geocode"].to_list() == ["A3", "B2"]


def test_an_average_has_its_sums_and_means(tmp_path):
    average = {"query": "tenure", "unit": "households", "mean_of": "persons", "levels": ["town"]}
    tables = {"persons": {"query": "tenure", "levels": ["town"]}, "average": average}
    config = create_config(tmp_path, tables, [CELL_KEY | {"threshold": 5}])
    config["attributes"]["tenure"]["unit"] = "households"
    release = pipeline.run(config, tmp_path / "out", seed=0)
    pipeline.export(release.public, tmp_path / "sdmx", "sdmx")
    written = pl.read_csv(tmp_path / "sdmx/average.sdmx.csv").select("OBS_VALUE", "OBS_SUM", "OBS_MEAN")
    published = release.table("average").select("count", "sum", "mean").rows()
    assert any(count is None and total for count, total, _ in published)
    assert written.rows() == [(None,) * 3 if row[0] is None else row for row in published]
