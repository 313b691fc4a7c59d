from fractions import Fraction

import numpy as np
import polars as pl
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

import pipeline
from geography.arrays import mix_bits
from pipeline.config.loader import read_toml
from pipeline.privacy.keys import Key, hash_texts
from tests.samples import read_all_tables, rewrite_parquet

DESIGN = {"method": "cellkey", "max_noise": 3, "variance": "1.5"}
SECRET = "0123456789abcdef" * 4


def run_single_level(directory, persons, level, attributes, step, **sections):
    config = {
        "geography": {"levels": [level]},
        "attributes": {
            name: {"values": persons[name].unique().sort().cast(pl.String).to_list()} for name in attributes
        },
        "tables": {"t": {"query": " * ".join(attributes) or "total", "margins": True}},
        "protect": [step],
    }
    return pipeline.run(
        config | sections, directory, data=persons, geography=persons.select(level).unique(), ledger=f"{directory}.json"
    )


@pytest.fixture
def persons():
    random = np.random.default_rng(1)
    columns = {"id": np.arange(3000), "area": random.integers(40, size=3000), "sex": random.integers(2, size=3000)}
    return pl.DataFrame(columns | {"key": random.integers(10**8, size=3000) / 10**8})


@pytest.mark.parametrize("name", ["D3_V1p5", "D5_V3_js2"])
def test_every_cell_matches_the_r_package(shared, tmp_path, monkeypatch, name):
    monkeypatch.chdir(shared / "cases")
    config = read_toml(shared / "cases/cellkey.toml")
    config["protect"][0]["ptable"] = f"../golden/cellkey/{name}.argus.txt"
    release = pipeline.run("cellkey.toml" if name == "D3_V1p5" else config, tmp_path)
    actual = {
        (
            row["geocode"].replace("nation", "Total"),
            row.get("sex", "Total"),
            row.get("age") or row.get("age3", "Total"),
        ): row["count"]
        for table in release.table_names
        for row in release.table(table).iter_rows(named=True)
    }
    expected = pl.read_csv(shared / f"golden/cellkey/table_{name}.csv", infer_schema=False)
    assert len(expected) == 1287
    assert actual == {(row[0], row[1], row[2]): int(row[-1]) for row in expected.rows() if row[-1] != "0"}


def test_keys_on_the_bounds_are_summed_exactly(shared, tmp_path):
    directory = shared / "golden/cellkey"
    persons = pl.read_csv(directory / "edge_microdata.csv", infer_schema=False)
    step = {"method": "cellkey", "record_key": "rkey", "ptable": directory / "D3_V1p5.argus.txt"}
    actual = run_single_level(tmp_path, persons, "cell", [], step).table("t").select("geocode", "count")
    expected = pl.read_csv(directory / "edge_table_D3_V1p5.csv")
    expected = expected.select(pl.col("cell").replace("Total", "nation"), pl.col("count") + pl.col("exact_noise"))
    assert dict(actual.rows()) == dict(expected.filter(pl.col("count") > 0).rows())


@pytest.mark.parametrize(("name", "threshold"), [("10_5_rule", 10), ("test_pattern", 0), ("test_pattern", 10)])
def test_every_cell_matches_the_ons_package(shared, tmp_path, name, threshold):
    directory = shared / "golden/ons"
    step = {
        "method": "cellkey",
        "record_key": "record_key",
        "ptable": directory / f"ptable_{name}.csv.gz",
        "threshold": threshold,
    }
    actual = (
        run_single_level(tmp_path, pl.read_csv(directory / "microdata.csv"), "area", ["cat"], step)
        .table("t")
        .drop("level")
    )
    expected = pl.read_csv(directory / f"table_{name}_threshold{threshold}.csv")
    expected = expected.select(pl.col("area").replace("Total", "nation"), "cat", "count")
    assert set(actual.rows()) == {row for row in expected.rows() if row[-1] != 0}


def test_keys_of_eighteen_digits_are_summed_exactly(tmp_path, persons):
    keys = np.random.default_rng(2).integers(10**18, size=len(persons)).tolist()
    persons = persons.with_columns(key=pl.Series([f"0.{key:018}" for key in keys]))
    actual = (
        run_single_level(tmp_path, persons, "area", [], DESIGN | {"record_key": "key"}).table("t").filter(level="area")
    )
    last_row = pipeline.design_ptable(max_noise=3, variance="1.5").to_frame().filter(i=3)
    for area, count in actual.select("geocode", "count").rows():
        area_keys = persons.filter(area=int(area))["key"]
        assert (
            count
            == len(area_keys) + last_row.filter(pl.col("p_int_ub") > float(sum(map(Fraction, area_keys)) % 1))["v"][0]
        )


def test_identical_records_get_identical_noise_in_any_release(tmp_path, persons):
    (tmp_path / "secret").write_text(SECRET + "\n")
    step = DESIGN | {"record_id": "id", "secret": tmp_path / "secret"}
    first = (
        run_single_level(tmp_path / "first", persons, "area", ["sex"], step)
        .table("t")
        .filter(level="area", sex="Total")
    )
    subset = persons.filter(pl.col("area") > 0).reverse().with_columns(pl.col("id").cast(pl.String).str.zfill(20))
    second = run_single_level(tmp_path / "second", subset, "area", [], step).table("t").filter(level="area")
    assert second.equals(first.drop("sex")[1:])
    (tmp_path / "secret").write_text(SECRET[::-1])
    assert (
        not run_single_level(tmp_path / "third", subset, "area", [], step)
        .table("t")
        .filter(level="area")
        .equals(second)
    )


def test_keys_from_ids_are_cbc_mac_and_stable():
    key, texts = Key(SECRET.encode()).derive_subkey("record keys", 1), ["7", "a" * 16, "é" * 20]
    expected = []
    for text in map(str.encode, texts):
        message = len(text).to_bytes(16, "little") + text + bytes(-len(text) % 16)
        tag = Cipher(algorithms.AES(key.secret), modes.CBC(bytes(16))).encryptor().update(message)[-16:]
        expected.append(int.from_bytes(tag[:8], "little"))
    assert hash_texts(key, pl.Series(texts)).tolist() == expected
    assert expected[0] == 9706012437211384431  # record keys must be stable across releases


def test_aggregated_rows_with_cell_keys_give_the_same_table_as_their_records(tmp_path, persons):
    step = DESIGN | {"record_key": "key"}
    cell_key = (pl.col("key") * 10**8).round().cast(pl.Int64).sum() % 10**8 / 10**8
    aggregated = persons.group_by("area", "sex").agg(cell_key, n=pl.len())
    release = run_single_level(tmp_path / "aggregated", aggregated, "area", ["sex"], step, data={"count": "n"})
    assert read_all_tables(release) == read_all_tables(
        run_single_level(tmp_path / "records", persons, "area", ["sex"], step)
    )


@pytest.mark.parametrize("weight", [1, 2.5])
def test_weighted_count_is_the_perturbed_count_times_the_mean_weight(tmp_path, persons, weight):
    step, persons = DESIGN | {"record_key": "key"}, persons.with_columns(w=pl.col("sex") * (weight - 1) + 1)
    unweighted = run_single_level(tmp_path / "unweighted", persons, "area", ["sex"], step).table("t")
    weighted = run_single_level(tmp_path / "weighted", persons, "area", ["sex"], step, data={"weight": "w"}).table("t")
    assert weighted.filter(sex="0").equals(unweighted.filter(sex="0"))
    assert weighted.filter(sex="1")["count"].to_list() == [
        int(n * weight + 0.5) for n in unweighted.filter(sex="1")["count"]
    ]
    assert weighted["count"][2] == round(unweighted["count"][2] * persons["w"].mean())


def test_households_are_counted_once_and_must_share_their_cell(tmp_path, persons):
    persons = pl.concat([persons, persons.with_columns(key=pl.col("key").reverse())])
    sections = {"data": {"household": "id"}, "tables": {"t": {"query": "sex", "unit": "households"}}}
    table = run_single_level(
        tmp_path / "out", persons, "area", ["sex"], DESIGN | {"record_key": "key"}, **sections
    ).table("t")
    assert abs(table["count"][1] - persons["sex"].sum() / 2) <= 3
    mixed = persons.with_columns(sex=pl.int_range(6000) // 3000)
    with pytest.raises(pipeline.InputError, match=r"row 3001: differs from row 1.*counts households"):
        run_single_level(tmp_path / "bad", mixed, "area", ["sex"], DESIGN | {"record_key": "key"}, **sections)


def test_threshold_also_suppresses_zeros_and_is_verified(tmp_path, persons):
    persons = persons.filter((pl.col("area") > 0) | (pl.col("sex") == 0))
    release = run_single_level(tmp_path, persons, "area", ["sex"], DESIGN | {"record_key": "key", "threshold": 35})
    table = release.table("t")
    assert (len(table), table["count"].min() >= 35) == (41 * 3, True)
    assert table.filter(geocode="0", sex="1")["count"].item() is None
    rewrite_parquet(release.public, "tables/t.parquet", lambda frame: frame.fill_null(0))
    with pytest.raises(pipeline.VerificationError, match="below the threshold"):
        pipeline.verify(tmp_path)


@pytest.mark.parametrize(
    ("columns", "settings", "message"),
    [
        ({}, {}, "could be averaged away"),
        ({"key": 0.5}, {"record_key": "key"}, "not spread evenly"),
        ({"key": pl.col("key") / 2}, {"record_key": "key"}, "not spread evenly"),
        ({"key": pl.col("id") % 256}, {"record_key": "key"}, "row 3, column key: 2 is above the limit of 1"),
        ({"key": None}, {"record_key": "key"}, "row 1, column key: the cell is empty"),
        (
            {"id": pl.col("id") % 100},
            {"record_id": "id", "secret": "secret"},
            "row 101, column id: this id is in an earlier",
        ),
        ({}, {"record_id": "id", "secret": "short"}, "random characters"),
        ({}, {"record_id": "id"}, "together with secret"),
        ({}, {"record_key": "key", "max_nois": 1}, "Did you mean 'max_noise'"),
    ],
)
def test_unsafe_keys_are_rejected(tmp_path, monkeypatch, persons, columns, settings, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "secret").write_text(SECRET)
    (tmp_path / "short").write_text("password")
    with pytest.raises(pipeline.InputError, match=message):
        run_single_level(tmp_path / "out", persons.with_columns(**columns), "area", [], DESIGN | settings)
    assert not (tmp_path / "out").exists()


def test_noise_on_persons_is_uncorrelated_with_noise_on_households(tmp_path):
    persons = pl.DataFrame({"id": range(4000)}).with_columns(area=pl.col("id") // 20, household=pl.col("id") // 2)
    config = {
        "data": {"household": "household"},
        "geography": {"levels": ["area"]},
        "tables": {
            universe: {"query": "total", "unit": universe, "levels": ["area"]} for universe in ("persons", "households")
        },
        "protect": [{"method": "cellkey", "record_key": "key", "max_noise": 3, "variance": 2}],
    }
    persons = persons.with_columns(key=np.random.default_rng(0).random(4000).round(8))
    release = pipeline.run(config, tmp_path, data=persons, geography=persons.select("area").unique())
    person_counts, household_counts = (release.table(universe)["count"].to_numpy() for universe in config["tables"])
    assert abs(np.corrcoef(person_counts, household_counts)[0, 1]) < 0.25
    assert 1.4 < household_counts.var() < 2.6


def test_household_key_hash_is_stable():
    assert mix_bits(np.array([0, 1])).tolist() == [17214033922773464049, 11566955794943077401]


def test_ptable_with_negligible_noise_is_rejected(town):
    config = town.load_config() | {
        "invariants": {},
        "protect": [{"method": "cellkey", "max_noise": 2, "variance": "0.000001"}],
    }
    with pytest.raises(pipeline.InputError, match="unchanged"):
        pipeline.plan(config)
