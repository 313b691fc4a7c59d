"""The contract of every method with a preset: it runs, and the release has the properties in its manifest.

The properties are checked here with polars, independently of `verify`.
"""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import polars as pl
import pytest

import pipeline
from pipeline.config.loader import read_toml
from pipeline.methods.registry import METHODS
from tests.samples import read_all_tables, rewrite_parquet

CONFIDENTIAL_SETTINGS = ["record_key", "max_noise", "ptable", '"rate"', "k_anonymity", '"p"', "dominance", "seed"]


@pytest.fixture(scope="module", params=[name for name in METHODS if name == "topdown" or name in pipeline.presets()])
def method(request):
    return request.param


def create_config(method):
    config = read_toml(pipeline.init(".", {"topdown": "regions"}.get(method, method)))
    assert config["protect"][-1]["method"] == method
    config["tables"]["by_age"] = {"query": "age", "margins": True}
    if method == "suppress":
        config["protect"][0]["threshold"] = 10
    config["tables"]["again"] = {"query": "total", "levels": ["municipality", "district"]}
    config.pop("invariants", None)
    return config


@pytest.fixture
def config(method, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return create_config(method)


@pytest.fixture(scope="module")
def seeded_release(method, tmp_path_factory):
    with chdir(directory := tmp_path_factory.mktemp(method)):
        return pipeline.run(create_config(method), directory / "out", seed=0)


def get_level_rows(release, name, level):
    return release.table(name).filter(level=level)


def test_release_has_its_declared_properties(config):
    release = pipeline.run(config, "out")
    properties, tables = release.manifest["promises"], [release.table(name) for name in release.table_names]
    counts = pl.concat(table["count"] for table in tables)
    assert pipeline.verify("out").publishable
    assert counts.min() >= 0 or not properties["non_negative"]
    assert counts.has_nulls() == (properties["nulls"] != "none")
    assert (counts % properties["multiple_of"] == 0).all()
    assert all(("sum" in table.columns) == properties["sums"] for table in tables)

    parents = pl.read_parquet("out/public/geography.parquet").select("municipality", geocode="district")
    districts = get_level_rows(release, "by_age", "district")
    if "merged_threshold" in properties:  # a merged code begins with that of a member; all units have the margin
        districts = districts.filter(age="Total").with_columns(pl.col("geocode").str.replace(r" \+\d+$", ""))
    summed = districts.join(parents, "geocode").group_by("municipality", "age")
    summed = summed.agg(pl.when(pl.col("count").has_nulls().not_()).then(pl.col("count").sum()))
    joined = get_level_rows(release, "by_age", "municipality").join(
        summed, left_on=["geocode", "age"], right_on=["municipality", "age"]
    )
    assert (joined["count"] == joined["count_right"]).all() == properties["additive"]
    duplicated_cells = (
        get_level_rows(release, "by_age", "district")
        .filter(age="Total")
        .join(release.table("again"), ["level", "geocode"])
    )
    assert duplicated_cells["count"].equals(duplicated_cells["count_right"]) == properties["consistent"]
    assert (release.manifest["guarantee"] is not None) == (config["protect"][-1]["method"] in ("topdown", "noise"))


def test_method_changes_the_tables_and_publishes_no_confidential_setting(config):
    release, data = pipeline.run(config, "out"), pl.read_csv(config["data"]["path"])
    person_count = pl.col("count").sum() if "count" in data else pl.len()
    true_rows = set(data.group_by("district", "age").agg(person_count).rows())
    published = get_level_rows(release, "by_age", "district").filter(pl.col("age") != "Total")
    assert set(published.select("geocode", "age", "count").rows()) != true_rows
    assert [name for name in CONFIDENTIAL_SETTINGS if name in json.dumps(release.manifest)] == []
    assert not {"key", "snapshot", "staging"} & {path.name for path in Path("out/confidential").iterdir()}


def test_seeded_release_is_independent_of_row_order(config, seeded_release):
    shuffled = pl.read_csv(config["data"]["path"], infer_schema=False).sample(fraction=1, shuffle=True, seed=0)
    assert read_all_tables(seeded_release) == read_all_tables(pipeline.run(config, "out", seed=0, data=shuffled))
    assert not seeded_release.publishable


def test_empty_dataset_is_released(config):
    empty_data = pl.read_csv(config["data"]["path"], infer_schema=False).clear()
    release = pipeline.run(config, "out", data=empty_data, seed=0)
    assert release.manifest["guarantee"] or not any(read_all_tables(release).values())


@pytest.mark.parametrize("invariant_type", ["exact", "zero", "bound"])
def test_invariant_is_preserved_or_rejected_as_declared(config, seeded_release, invariant_type):
    declared = seeded_release.manifest["promises"]["invariants"]
    data = pl.read_csv(config["data"]["path"], infer_schema=False).filter(pl.col("age") != "85+")
    areas = pl.read_csv("districts.csv").with_columns(units=1)
    exact_query = "total" if config["protect"][-1]["method"] == "coarsen" else "age"
    config["invariants"] = {
        invariant_type: [
            {
                "exact": {"level": "municipality", "query": exact_query},
                "zero": {"where": {"age": "85+"}},
                "bound": {"units": "units", "per_unit": [1, 10**4]},
            }[invariant_type]
        ]
    }
    if invariant_type in declared:
        result = pipeline.verify(pipeline.run(config, "out", data=data, geography=areas, seed=0).public)
        assert any(check.startswith("invariant: ") for check in result.checked)
    else:
        with pytest.raises(pipeline.InputError, match="cannot keep the invariant"):
            pipeline.run(config, "out", data=data, geography=areas)


def test_verify_detects_a_changed_count_only_in_consistent_tables(seeded_release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    public = seeded_release.public
    properties = json.loads((public / "manifest.json").read_text())["promises"]
    shutil.copytree(public, "copy")
    rewrite_parquet(
        Path("copy"),
        "tables/again.parquet",
        lambda frame: frame.with_columns(pl.col("count") + properties["multiple_of"]),
    )
    if properties["consistent"]:
        with pytest.raises(pipeline.VerificationError):
            pipeline.verify("copy")
    else:
        assert not any("one value" in check or "add up" in check for check in pipeline.verify("copy").checked)


SWAP = {"method": "swap", "risk": ["age"]}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"protect": [SWAP, {"method": "topdown", "rho": 1}]}, "swap looks at the data"),
        ({"protect": [SWAP, {"method": "noise", "rho": 1}]}, "swap looks at the data"),
        ({"protect": [{"method": "random_round", "base": 5}, SWAP]}, "must be the last step"),
        ({"protect": [SWAP], "output": {"microdata": True}}, "no records that may be published"),
        ({"data": {"path": "persons.csv", "weight": "income"}}, "noise cannot protect weighted counts"),
        ({"tables": {"t": {"query": "total", "unit": "households"}}, "protect": [SWAP]}, r"Name data\.household"),
    ],
)
def test_incompatible_steps_are_rejected(tmp_path, monkeypatch, overrides, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(pipeline.InputError, match=message):
        pipeline.plan(read_toml(pipeline.init(".", "noise")) | overrides)


def test_second_geography_is_stored_separately_and_rejected_by_topdown(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = read_toml(pipeline.init(".", "swap"))
    release, persons = pipeline.run(config, "out"), pl.read_csv("persons.csv")
    assert "grid" not in pl.read_parquet("out/public/geography.parquet").columns
    assert pl.read_parquet("out/public/areas/grid.parquet").columns == ["grid"]
    assert dict(get_level_rows(release, "population", "grid").drop("level").rows()) == dict(
        persons["square"].value_counts().rows()
    )
    swapped = pl.read_parquet("out/confidential/records.parquet")
    assert set(swapped.select("district", "square").rows()) == set(persons.select("district", "square").rows())
    with pytest.raises(pipeline.InputError, match="TopDown cannot publish the second geography 'grid'"):
        pipeline.plan(config | {"protect": [{"method": "topdown", "rho": 1}]})
    with pytest.raises(pipeline.InputError, match=r"row 1, column square: 'x' is not an area listed in grid\.csv"):
        pipeline.run(config, "bad", data=persons.with_columns(square=pl.lit("x")))
