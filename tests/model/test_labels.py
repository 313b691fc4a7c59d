import re

import polars as pl
import pytest

import pipeline
from pipeline.release.inputs import ReleaseInputs
from pipeline.release.reader import ReleaseReader
from pipeline.storage.manifest import read_manifest, write_manifest
from tests.samples import Town

AREAS = """\
geoid,place,dorms,secret,county_name,place_name
01101,07,0,x,Kent,"Port <b>, Bay"
01102,07,1,x,,"Port <b>, Bay"
01103,00,0,x, Kent ,Remainder
01201,08,0,x,,Hill
02101,07,0,x,Kent,"Port <b>, Bay"
02102,08,2,x,Kent,Hill
"""
GEOGRAPHY_KEYS = """\
root_name = "Utopia"
names = { place = "place_name", county = "county_name" }
titles = { place = "Town" }
"""


def add_labels(town):
    (town.directory / "areas.csv").write_text(AREAS)
    town.replace_text("config.toml", "off_spine", GEOGRAPHY_KEYS + "off_spine")
    labels = 'title = "Age"\nlabels = { 01 = "Child", yes = "Adult" }\n'
    town.replace_text("config.toml", "[attributes.age]\n", f"[attributes.age]\n{labels}")
    town.replace_text("config.toml", "margins = true", 'margins = true, title = "Adults by sex"')
    return town


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    town = add_labels(Town(tmp_path_factory.mktemp("labels")))
    config = town.load_config() | {"protect": [{"method": "noise", "rho": 1}], "invariants": {}}
    return pipeline.run(config, town.output_directory, seed=1, workers=1)


def test_release_returns_declared_text_or_else_the_code(release):
    design = ReleaseReader.from_directory(release.public).design
    labels, adults = design.labels, design.tables[2]
    assert [labels.get_table_title(name) for name in ("adults", "full")] == ["Adults by sex", "full"]
    assert [labels.get_attribute_title(name) for name in ("age", "adult", "sex")] == ["Age", "Age", "sex"]
    assert labels.get_category_labels("age", ["01", "02"]) == ["Child", "02"]
    assert [labels.get_level_title(name) for name in ("nation", "place", "block")] == ["Utopia", "Town", "block"]
    assert labels.describe_query(adults.query) == "sex by Age"
    assert labels.describe_cell(adults.query, 3) == "sex: m, Age: Adult"
    assert labels.describe_cell(adults, 5) == "sex: m, Age: Total"
    areas = [("place", "07"), ("nation", "nation"), ("county", "012"), ("county", "011"), ("state", "01")]
    frame = labels.add_area_names(pl.DataFrame(areas, ["level", "geocode"], orient="row"))
    assert frame["name"].to_list() == ["Port <b>, Bay", "Utopia", "012", "Kent", "01"]
    assert [labels.describe_area(*area) for area in areas[1:4]] == ["Utopia", "012", "Kent (011)"]


def test_only_the_named_columns_are_published(release):
    assert pl.read_parquet(release.public / "geography.parquet").columns == ["state", "county", "block", "place"]
    assert pl.read_parquet(release.public / "area_names.parquet").rows() == [
        ("county", "011", "Kent"),
        ("county", "012", None),
        ("county", "021", "Kent"),
        ("place", "07", "Port <b>, Bay"),
        ("place", "08", "Hill"),
    ]
    assert release.manifest["unprotected"] == ["geography.parquet", "area names: place, county"]


def test_verify_rejects_a_further_column_of_names(release, tmp_path):
    public = release.public.copy(tmp_path / "public")
    pl.read_parquet(path := public / "area_names.parquet").with_columns(persons=1).write_parquet(path)
    write_manifest(public, read_manifest(public), is_publishable=False)
    with pytest.raises(pipeline.VerificationError, match=r"area_names\.parquet does not list each area once"):
        pipeline.verify(public)


def test_grouping_has_its_own_title_and_labels(town):
    config = town.load_config()
    config["attributes"]["age"] |= {
        "labels": {"01": "Child", "02": "Young", "03": "Old"},
        "groupings": {"adult": {"01": "01", "02": "02..03"}, "band": {"01": "01..02", "03": "03"}},
        "grouping_titles": {"band": "Band"},
        "grouping_labels": {"band": {"01": "Under 65"}},
    }
    labels = ReleaseInputs.from_config(config, None).design.labels
    assert labels.describe_filter({"adult": ["01", "02"], "band": ["01", "03"], "age": ["02..03"]}) == (
        "adult: Child or 02, Band: Under 65 or Old, age: Young to Old"
    )
    config["attributes"]["age"]["grouping_labels"] = {"band": {"02": "Young"}}
    with pytest.raises(pipeline.InputError, match=r"grouping_labels\.band: there is no group '02'"):
        pipeline.plan(config)


def test_plan_prints_labels(town):
    text = str(pipeline.plan(add_labels(town).config))
    assert "Unprotected: No record with home: dorm, Age: Child\n" in text
    assert re.search(r"\n  Town \(place\) +Adults by sex \(adults\) +\d", text)


def test_spending_names_the_dataset(town):
    config = town.load_config() | {"protect": [{"method": "noise", "rho": 1}], "invariants": {}}
    pipeline.run(config, town.directory / "first", workers=1)
    assert pipeline.spending()["name"].to_list() == [str(town.directory / "persons.csv")]
    config["data"] |= {"dataset": "Census 2030", "total_rho": 2}
    pipeline.run(config, town.directory / "second", workers=1)
    assert pipeline.spending()["name"].to_list() == ["Census 2030"] * 2


def test_second_geography_has_names(town):
    (town.directory / "grid.csv").write_text("grid,label\nb,South\na,North\n")
    config = town.load_config() | {"protect": [{"method": "noise", "rho": 1}], "invariants": {}}
    config["geography"] |= {"second": {"grid": {"path": town.directory / "grid.csv"}}, "names": {"grid": "label"}}
    assert ReleaseInputs.from_config(config, None).design.labels.get_area_name("grid", "b") == "South"


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("areas.csv", " Kent ", "Essex", "line 4, column county_name: county '011' has the name 'Essex', but 'Kent'"),
        ("config.toml", '"county_name"', '"county_nam"', "there is no column 'county_nam', only 'county_name'"),
        ("config.toml", 'county = "county_', 'conty = "county_', "names: there is no level 'conty'.*'county'"),
        ("config.toml", 'county = "county_', 'nation = "county_', "Write root_name"),
        ("config.toml", '"Utopia"', '" "', "geography.root_name: must be one line"),
        ("config.toml", '"Adults by sex"', '"full"', "full and adults both have the title 'full'"),
    ],
)
def test_invalid_text_is_refused(town, file, old, new, message):
    add_labels(town).replace_text(file, old, new)
    with pytest.raises(pipeline.InputError, match=message):
        pipeline.plan(town.config)
