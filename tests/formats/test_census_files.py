"""The Census Bureau's layouts: import of legacy files, and round trips of tables, microdata and measurements."""

import shutil
import zipfile

import numpy as np
import polars as pl
import pytest

import pipeline
from pipeline.config.loader import read_toml
from pipeline.formats.census import TABLES
from tests.samples import read_all_tables


def read_string_csv(path):
    return pl.read_csv(path, infer_schema=False)


def read_config_with_absolute_paths(path):
    config = read_toml(path)
    for section in {"data", "geography", "housing"} & config.keys():
        config[section]["path"] = path.parent / config[section]["path"]
    return config


def test_importing_the_2010_download_reproduces_the_reference_counts(shared, tmp_path, cli):
    assert cli("import", shared / "data/ri2010.pl.zip", "--out", tmp_path)[0] == 0
    for name in ("counts.csv", "housing_counts.csv"):
        assert sorted(read_string_csv(tmp_path / name).rows()) == sorted(
            read_string_csv(shared / f"data/ri2010_{name}").rows()
        )
    expected_blocks = (
        read_string_csv(shared / "data/ri2010_blocks.csv")
        .drop("lat", "lon")
        .with_columns(pl.all().replace("99999", None))
    )
    assert read_string_csv(tmp_path / "blocks.csv").select(expected_blocks.columns).equals(expected_blocks)
    assert not pipeline.check(tmp_path / "config.toml", tmp_path / "out").faults


def test_exported_tables_have_the_cells_of_the_download(shared, tmp_path):
    source = shared / "data/ri2018_2020Style.pl"
    config = read_config_with_absolute_paths(pipeline.import_legacy(source, tmp_path))
    config["protect"] = [{"method": "topdown", "rho": 10**7, "estimator": "pooled"}]
    release = pipeline.run(config, tmp_path / "out", seed=0)
    assert release.table("total")["count"][0] == 29_225
    pipeline.export(release.public, tmp_path / "pl", "pl")
    geography_rows = [line.split("|") for line in (source / "rigeo2018_2020Style.pl").read_text().splitlines()]
    geocode_by_record = {fields[7]: fields[9] for fields in geography_rows if fields[2] in ("750", "140")}
    for segment, names in (("1", ["P1", "P2"]), ("2", ["P3", "P4"])):
        lines = (line.split("|") for line in (source / f"ri0000{segment}2018_2020Style.pl").read_text().splitlines())
        expected = {
            geocode_by_record[fields[4]]: tuple(fields[5:149]) for fields in lines if fields[4] in geocode_by_record
        }
        first, second = (
            read_string_csv(tmp_path / f"pl/{name}.csv").filter(pl.col("level").is_in(["tract", "block"]))
            for name in names
        )
        assert (first.columns[2], second.columns[-1]) == (f"P00{names[0][1]}0001", f"P00{names[1][1]}0073")
        actual = {code: tuple(cells) for _, code, *cells in first.hstack(second[:, 2:]).rows()}
        assert len(actual) > 300
        assert actual == {code: expected[code] for code in actual}


def create_legacy_files(year):
    """Return the contents, by file name, of a download with two populated blocks and an empty one."""
    person_counts = np.zeros((3, 2, 2, 63), np.int64)
    person_counts[0, 1, 0, 0], person_counts[0, 0, 1, 62], person_counts[0, 1, 1, 7] = 3, 2, 1
    person_counts[1, 1, 0, 1] = 40
    files = {"geo": [], "00001": [], "00002": []}
    for record_number, (block_counts, housing_units) in enumerate(
        zip(person_counts, [(3, 2, 1), (0, 0, 0), (0, 0, 0)], strict=True), 1
    ):
        if year == 2020:
            fields = {
                3: 750,
                8: record_number,
                13: "01",
                15: "003",
                30: "12345",
                33: "000100",
                35: 999 + record_number,
                73: "999",  # no lower chamber
                88: "Año",
                91: block_counts.sum(),
            }
            files["geo"].append("|".join(str(fields.get(field_number, "")) for field_number in range(1, 98)))
        else:
            start = f"PLST  AL750{record_number:>14}  01003{'12345':>18}    000100 {999 + record_number}"
            files["geo"].append(f"{start:<226}{'Año':<92}{block_counts.sum():>9}")
        for name, cells, extra_fields in (
            ("00001", block_counts.sum(axis=0), ()),
            ("00002", block_counts[1], housing_units),
        ):
            row = [
                "PLST",
                "AL",
                "000",
                "01",
                record_number,
                *TABLES["P1"][2] @ cells.sum(axis=0),
                *TABLES["P2"][2] @ cells.ravel(),
                *extra_fields,
            ]
            files[name].append(("|" if year == 2020 else ",").join(map(str, row)))
    return {f"al{name}{year}.pl": "\r\n".join([*lines, ""]).encode("latin-1") for name, lines in files.items()}


@pytest.mark.parametrize("year", [2010, 2020])
@pytest.mark.parametrize("source_pattern", ["download.zip", "files", "files/al00002{}.pl"])
def test_both_layouts_import_from_an_archive_a_directory_or_a_file(tmp_path, year, source_pattern):
    (tmp_path / "files").mkdir()
    with zipfile.ZipFile(tmp_path / "download.zip", "w") as archive:
        for name, content in create_legacy_files(year).items():
            archive.writestr(f"inner/{name.upper()}", content)
            (tmp_path / "files" / name).write_bytes(content)
    pipeline.import_legacy(tmp_path / source_pattern.format(year), tmp_path / "in")
    first, second = "010030001001000", "010030001001001"
    assert read_string_csv(tmp_path / "in/counts.csv").rows() == [
        *((first, "1", "2", "63", "2"), (first, "2", "1", "01", "3"), (first, "2", "2", "08", "1")),
        (second, "2", "1", "02", "40"),
    ]
    assert read_string_csv(tmp_path / "in/blocks.csv").rows() == [(first, "12345", "3"), (second, "12345", "0")]


@pytest.mark.parametrize(
    ("corrupted_name", "corrupt", "expected_message"),
    [
        ("al000012020.pl", lambda content: content[: len(content) // 2], "no whole row for block 010030001001001"),
        ("al000012020.pl", lambda content: content.replace(b"|40|", b"|41|"), "contradict each other"),
        ("al000022020.pl", lambda content: content.replace(b"|40|", b"|x|"), "is damaged"),
        ("algeo2020.pl", lambda content: b"", "lists no census blocks"),
        ("algeo2020.pl", None, "is not a P.L. 94-171 download"),
    ],
)
def test_a_corrupt_download_is_rejected(tmp_path, cli, corrupted_name, corrupt, expected_message):
    for name, content in create_legacy_files(2020).items():
        if name != corrupted_name or corrupt:
            (tmp_path / name).write_bytes(corrupt(content) if name == corrupted_name else content)
    exit_status, output = cli("import", tmp_path, "--out", tmp_path / "in")
    assert (exit_status, expected_message in output, (tmp_path / "in").exists()) == (2, True, False)


def test_synthetic_households_preserve_the_counts_and_are_labelled(tmp_path):
    for name, content in create_legacy_files(2020).items():
        (tmp_path / name).write_bytes(content)
    config = pipeline.import_legacy(tmp_path, tmp_path / "in", households=True)
    persons, counts = read_string_csv(tmp_path / "in/persons.csv"), read_string_csv(tmp_path / "in/counts.csv")
    assert sorted(persons.group_by(counts.columns[:-1]).len().cast(pl.String).rows()) == counts.rows()
    households = persons.group_by("geoid", "household").agg(pl.max("voting_age"))
    assert (sorted(households["geoid"].value_counts()["count"]), set(households["voting_age"])) == ([2, 40], {"2"})
    study = pipeline.compare(config.with_name("study.toml"), tmp_path / "study")
    assert "Swapping" in study.rows["scenario"]
    for page in (study.page, pipeline.report(pipeline.run(config, tmp_path / "out").public.parent).page):
        assert "<dt>Households</dt><dd>synthetic" in page.read_text()


@pytest.fixture(scope="module")
def census_release(tmp_path_factory):
    directory = tmp_path_factory.mktemp("census")
    config = read_config_with_absolute_paths(pipeline.synth(12_000, directory, seed=2).with_name("with_housing.toml"))
    config["output"] = {"microdata": True}
    config["protect"][0]["publish_measurements"] = True
    return config, pipeline.run(config, directory / "out", seed=0)


@pytest.mark.parametrize(("layout", "name_pattern"), [("ppmf", "ppmf_{}.csv"), ("mdf", "MDF_{}.txt")])
def test_microdata_round_trip(census_release, tmp_path, layout, name_pattern):
    config, release = census_release
    assert tmp_path / "NOT_PUBLISHABLE.txt" in pipeline.export(release.public, tmp_path, layout)
    person_path, unit_path = (
        tmp_path / name_pattern.format(universe if layout == "ppmf" else universe.upper())
        for universe in ("person", "unit")
    )
    rows = pl.read_csv(person_path, separator="," if layout == "ppmf" else "|", comment_prefix="#", infer_schema=False)
    columns = [
        "TABBLKST",
        "TABBLKCOU",
        "TABTRACTCE",
        "TABBLKGRPCE",
        "TABBLK",
        "EPNUM",
        "RTYPE",
        "GQTYPE_PL",
        "VOTING_AGE",
        "CENHISP",
        "CENRACE",
    ]
    assert rows.columns == (
        ["SCHEMA_TYPE_CODE", "SCHEMA_BUILD_ID", *columns] if layout == "mdf" else columns[:5] + columns[6:]
    )
    assert ((rows["RTYPE"] == "3") == (rows["GQTYPE_PL"] == "0")).all()
    reimport_config = config | {
        "data": {"path": person_path, "format": "ppmf"},
        "housing": config["housing"] | {"path": unit_path, "format": "ppmf", "count": False},
        "protect": [{"method": "topdown", "rho": 10**8, "estimator": "pooled"}],
    }
    assert read_all_tables(pipeline.run(reimport_config, tmp_path / "reimported", seed=0)) == read_all_tables(release)


def test_p5_and_h1_have_their_subtotals(census_release, tmp_path):
    _, release = census_release
    pipeline.export(release.public, tmp_path, "pl")
    group_quarters, housing_units = (
        dict(release.table(name).filter(level="nation")[:, 2:].rows()) for name in ("p5", "h1")
    )
    institutional, noninstitutional = (
        [group_quarters.get(str(code), 0) for code in codes] for codes in ((1, 2, 3, 4), (5, 6, 7))
    )
    expected = (
        sum(institutional + noninstitutional),
        sum(institutional),
        *institutional,
        sum(noninstitutional),
        *noninstitutional,
    )
    assert (pl.read_csv(tmp_path / "P5.csv", infer_schema_length=None).row(0)[2:], expected[0] > 0) == (expected, True)
    assert pl.read_csv(tmp_path / "H1.csv", infer_schema_length=None).row(0, named=True) == {
        **{"level": "nation", "geocode": "nation", "H0010001": sum(housing_units.values())},
        **{"H0010002": housing_units["occupied"], "H0010003": housing_units["vacant"]},
    }


@pytest.fixture
def nmf_directory(census_release, tmp_path):
    pipeline.export(census_release[1].public, tmp_path / "nmf", "nmf")
    return tmp_path / "nmf"


def get_block_cells(release):
    return release.table("p2").filter(level="block")


def test_exported_measurements_yield_the_same_estimate(census_release, nmf_directory, tmp_path):
    rows = pl.read_parquet(next((nmf_directory / "US_Person_PL_PROD/Block.parquet/DPQuery").glob("State=001/*")))
    row = rows.filter(query_name="votingage * cenrace_dpq").row(0, named=True)
    assert (len(row["geocode"]), row["hhgq"], row["query_shape"], len(row["value"])) == (30, "*", [1, 2, 1, 63], 126)
    from_release = pipeline.estimate(census_release[1].public, tmp_path / "from_release", estimator="pooled")
    from_nmf = pipeline.estimate(nmf_directory, tmp_path / "from_nmf", estimator="pooled")
    assert (from_nmf.publishable, from_nmf.manifest["guarantee"]) == (False, None)
    assert pipeline.verify(from_nmf.public).not_shown == ()
    joined = (
        get_block_cells(from_release)
        .join(get_block_cells(from_nmf), ["geocode", "cenhisp", "cenrace"], "full")
        .fill_null(0)
    )
    assert (joined["count"] - joined["count_right"]).abs().sum() < 0.01 * 12_000
    assert from_nmf.table("total").filter(level="state").equals(from_release.table("total").filter(level="state"))


def test_a_spine_that_splits_states_and_has_no_state_totals(nmf_directory, tmp_path):
    """The second state is made the tribal part of the first, as on the Bureau's spine."""
    expected = (
        pipeline.estimate(nmf_directory, tmp_path / "unsplit").table("total").filter(level="state")["count"].to_list()
    )
    (nmf_directory / "state_totals.csv").unlink()
    for path in nmf_directory.rglob("State=002/*.parquet"):
        code = pl.col("geocode").str.replace(r"^002(100\d\d\d{6})020", "101${1}019").str.replace("^002", "101")
        pl.read_parquet(path).with_columns(code).cast({"value": pl.List(pl.Int32)}).drop(
            "sign", strict=False
        ).write_parquet(path)
    release = pipeline.estimate(nmf_directory / "US_Person_PL_PROD", tmp_path / "split")
    totals = release.table("total")
    assert totals.filter(level="state")["count"].to_list() == pytest.approx([sum(expected[:2]), *expected[2:]], abs=8)
    assert (totals["count"][0], "state_totals.csv" in release.notes[0]) == (12_000, True)


def test_a_partial_download_is_rejected_until_the_levels_above_it_are_removed(nmf_directory, tmp_path):
    for directory in (nmf_directory / "US_Person_PL_PROD/Block.parquet").glob("*/State=001"):
        shutil.rmtree(directory)
    with pytest.raises(pipeline.InputError, match=r"some blocks are missing\. Add them, or remove US\.parquet"):
        pipeline.estimate(nmf_directory, tmp_path / "a")
    shutil.rmtree(nmf_directory / "US_Person_PL_PROD/US.parquet")
    totals = pipeline.estimate(nmf_directory, tmp_path / "a").table("total").filter(level="state").drop("level")
    assert (
        totals.rows()
        == pl.read_csv(nmf_directory / "state_totals.csv", schema_overrides={"state": pl.String}).rows()[1:]
    )


@pytest.mark.parametrize("layout", ["pl", "ppmf", "nmf", "parket"])
def test_an_incompatible_or_unknown_layout_is_rejected(town, cli, layout):
    exit_status, _ = cli("export", town.run().public, "--format", layout, "--out", town.directory / "export")
    assert (exit_status, (town.directory / "export").exists()) == (2, False)


@pytest.mark.parametrize(
    ("subdirectory", "corrupt", "expected_message"),
    [
        ("*", lambda rows: rows.filter(~pl.col("geocode").str.ends_with("001")), "some blocks are missing"),
        ("DPQuery", lambda rows: rows.with_columns(pl.col("value").list.shift(1)), "must have"),
        ("DPQuery", lambda rows: rows.drop("value"), "is not laid out as"),
        ("Constraint", lambda rows: rows.with_columns(pl.col("value").list.shift(1)), "has a null"),
    ],
)
def test_corrupt_measurements_are_rejected(nmf_directory, tmp_path, subdirectory, corrupt, expected_message):
    for path in (nmf_directory / "US_Person_PL_PROD/Block.parquet").glob(f"{subdirectory}/*/*.parquet"):
        corrupt(pl.read_parquet(path)).write_parquet(path)
    with pytest.raises(pipeline.InputError, match=expected_message):
        pipeline.estimate(nmf_directory, tmp_path / "out")


def test_the_census_layouts_list_what_they_omit(tmp_path, census_release):
    blocks = pl.DataFrame({"geoid": ["010030001001000", "010030001001001"]})
    config = {
        "geography": {"code": "geoid", "levels": {"block": 15}},
        "attributes": {"age": {"values": ["0", "1"]}, "cenrace": {"values": [f"{code:02}" for code in range(1, 64)]}},
        "tables": {"detailed": "age * cenrace"},
        "protect": [{"method": "topdown", "rho": "1"}],
    }
    persons = blocks.with_columns(age=pl.lit("1"), cenrace=pl.lit("02"))
    public = pipeline.run(config, tmp_path / "out", data=persons, geography=blocks, seed=0).public
    for layout, expected in {"ppmf": ["The attribute age"], "pl": ["P2", "P3", "P4", "P5"]}.items():
        assert (path := tmp_path / layout / f"OMITTED_{layout}.txt") in pipeline.export(public, path.parent, layout)
        assert [line.partition(" is omitted")[0] for line in path.read_text().splitlines()] == expected
        assert path.name not in str(pipeline.export(census_release[1].public, tmp_path / f"whole_{layout}", layout))
    with pytest.raises(pipeline.InputError, match="fixed content"):
        pipeline.export(public, tmp_path / "selection", "pl", tables="detailed")
