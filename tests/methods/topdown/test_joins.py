"""Tables of persons by household attributes, and averages, in a release."""

import json
from collections import Counter
from fractions import Fraction
from functools import partial
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest

import pipeline
from pipeline.errors import InputError, VerificationError
from pipeline.storage.manifest import compute_checksums

AREAS = pl.DataFrame({"region": list("nnnsss"), "town": list("abcdef"), "coast": list("xyxyyy")})
MAX_MEMBERS = 4
ZEROS = [{"where": {"size": "1", "has_child": "yes"}}, {"where": {"home": "dorm", "age": "child"}}]
TABLES = {
    "ages": "age",
    "by_tenure": {"query": "tenure", "margins": True, "max_members": MAX_MEMBERS},
    "by_age": {"query": "tenure * age", "levels": ["nation", "region"], "max_members": 9},
    "by_type": {"query": "has_child * age * size"},
    "average": {"query": "tenure", "unit": "households", "margins": True, "mean_of": "by_tenure"},
    "types": {"query": "size * has_child", "unit": "households"},
}


def create_config(tables=TABLES, **step):
    return {
        "data": {"household": "hid", "household_population": {"home": "house"}},
        "geography": {"levels": ["region", "town"], "off_spine": ["coast"]},
        "attributes": {
            "home": {"values": ["house", "dorm"]},
            "age": {"values": ["adult", "child"]},
            "tenure": {"unit": "households", "values": ["own", "rent"]},
            "size": {"derive": "household_size", "bins": [1, 2, 4]},
            "has_child": {"derive": "any_member", "where": {"age": "child"}},
        },
        "tables": tables,
        "invariants": {"zero": [] if step.get("method") == "noise" else ZEROS},
        "protect": [{"method": "topdown", "rho": 2, **step}],
    }


@pytest.fixture(scope="module")
def persons():
    """Households of 1 to 7 persons in five of the six towns, and residents of a dormitory."""
    rng = np.random.default_rng(0)
    towns, tenures = rng.choice(list("abcde"), 300), rng.choice(["own", "rent"], 300)
    rows = [
        (town, hid, "house", "child" if member and rng.random() < 0.5 else "adult", tenure)
        for hid, (town, tenure) in enumerate(zip(towns.tolist(), tenures.tolist(), strict=True))
        for member in range(rng.integers(1, 8 if tenure == "own" else 4))
    ]
    return pl.DataFrame(
        rows + [("a", None, "dorm", "adult", None)] * 30, ["town", "hid", "home", "age", "tenure"], orient="row"
    )


@pytest.fixture(scope="module")
def release(persons, tmp_path_factory):
    config = create_config(publish_measurements=True)
    return pipeline.run(config, tmp_path_factory.mktemp("joins"), data=persons, geography=AREAS, seed=0)


def count_truncated(persons, *keys):
    households = persons.drop_nulls().group_by("hid", *keys).agg(count=pl.len().clip(upper_bound=MAX_MEMBERS))
    return households.group_by(keys).agg(pl.col("count").sum()).sort(keys)


def test_joins_agree_with_persons_and_households(release):
    checked = pipeline.verify(release.public).checked
    assert "tables add up across levels and margins, and agree with each other" in checked
    assert "the persons of by_tenure fit the households of average" in checked
    assert "each average divides the published counts of persons and of households" in checked
    keys, members = ["level", "geocode", "size", "has_child"], release.table("by_type")
    assert members.filter(has_child="no", age="child").is_empty()
    sums = members.group_by(keys).agg(members=pl.col("count").sum())
    rows = release.table("types").join(sums, keys, "full").with_columns(mean=pl.col("members") / pl.col("count"))
    for size, bounds in {"1": (1, 1), "2 to 3": (2, 3), "4+": (4, np.inf)}.items():
        assert rows.filter(size=size)["mean"].is_between(*bounds).all(ignore_nulls=False)
    assert rows["size"].null_count() == 0


@pytest.mark.parametrize("rho", ["0.05", "2"])
def test_joined_members_fit_the_households_that_they_define(persons, tmp_path, rho):
    households = {"query": "tenure * has_child * head_sex", "unit": "households"}
    config = create_config({"members": "tenure * has_child * role * age * sex", "households": households}, rho=rho)
    config["data"]["householder"] = {"role": "head"}
    config["attributes"] |= {"role": {"values": ["head", "other"]}, "sex": {"values": ["f", "m"]}}
    config["attributes"]["head_sex"] = {"derive": "householder", "source": "sex"}
    del config["attributes"]["size"]
    config["invariants"]["zero"] = [ZEROS[1], {"where": {"role": "head", "age": "child"}}]
    is_head = pl.col("hid").is_first_distinct() & pl.col("hid").is_not_null()
    persons = persons.with_columns(
        role=pl.when(is_head).then(pl.lit("head")).otherwise(pl.lit("other")),
        sex=pl.Series(np.random.default_rng(0).choice(["f", "m"], len(persons))),
    )
    release = pipeline.run(config, tmp_path, data=persons, geography=AREAS, seed=0)
    members, households = release.table("members"), release.table("households").rename({"head_sex": "sex"})

    def sum_counts(rows, *keys):
        sums = rows.group_by("geocode", "tenure", "has_child", *keys).agg(pl.sum("count"))
        return Counter({row[:-1]: row[-1] for row in sums.rows()})

    assert sum_counts(members.filter(role="head"), "sex") == sum_counts(households, "sex")
    assert sum_counts(members.filter(age="child")) >= sum_counts(households.filter(has_child="yes")) > Counter()
    assert members.filter(age="child", has_child="no").is_empty()


def test_an_average_is_close_to_the_true_one(release, persons):
    expected = persons.drop_nulls().group_by("tenure").agg(pl.len() / pl.col("hid").n_unique()).sort("tenure")["len"]
    actual = release.table("average").filter(level="nation")["mean"][:2]
    assert actual.to_list() == pytest.approx(expected.to_list(), rel=0.15)


def test_a_large_budget_recovers_untruncated_counts(persons, tmp_path):
    config = create_config({"by_age": "tenure * age"}, rho=10**6)
    actual = pipeline.run(config, tmp_path, data=persons, geography=AREAS, seed=0).table("by_age").filter(level="town")
    expected = persons.drop_nulls().group_by("town", "tenure", "age").len()
    assert sorted(actual.drop("level").rows()) == sorted(expected.rows())


def test_noise_truncates_in_any_row_order_and_report_states_the_bias(persons, tmp_path):
    tables = {"t": {"query": "tenure * age", "levels": "town", "max_members": MAX_MEMBERS}}
    config = create_config(tables, method="noise", rho=10**6)
    merged = persons.group_by(pl.all()).agg(n=pl.len()).sample(fraction=1, shuffle=True, seed=0)
    first = pipeline.run(config, tmp_path / "first", data=persons, geography=AREAS, seed=0).table("t")
    config["data"]["count"] = "n"
    assert first.equals(pipeline.run(config, tmp_path / "second", data=merged, geography=AREAS, seed=0).table("t"))
    expected = count_truncated(persons, "town", "tenure")
    assert sorted(first.group_by("geocode", "tenure").agg(pl.col("count").sum()).rows()) == expected.rows()
    rows = pipeline.report(tmp_path / "second", data=merged, geography=AREAS).rows
    bias = rows.filter(metric="truncation_bias_percent")["value"].item()
    assert bias == pytest.approx(100 * expected["count"].sum() / len(persons.drop_nulls()) - 100)
    assert bias < -5
    assert "Truncation bias" in (tmp_path / "second/confidential/report.html").read_text()


def test_plan_and_manifest_state_the_costs(persons, tmp_path):
    config = create_config(household_sensitivity="uniform")  # so that the cost does not depend on the planned split
    plan = pipeline.plan(config, geography=AREAS)
    release = pipeline.run(config, tmp_path, data=persons, geography=AREAS, seed=0)
    row = plan.frame("joins").filter(table="by_age", level="region").row(0, named=True)
    assert row["sigma"] ** 2 == pytest.approx(8 * 9**2 / (2 * (2 / 10 / 3 / 2)))
    for size in (1, 6, 20):
        joins = sum(Fraction(min(size, limit), 2 * limit) ** 2 for limit in (MAX_MEMBERS, 9, 10)) / 3
        expected = 2 * (Fraction(4, 10) * size**2 + Fraction(1, 2) / 4 + joins / 10)
        assert Fraction(release.manifest["guarantee"]["household_rho"][str(size)]) == expected
        assert float(plan.frame("household_cost").filter(members=size)["rho"].item()) == pytest.approx(expected, 1e-5)


def test_query_pools_the_levels_and_covers_the_truncated_counts(release, persons):
    rows = pipeline.query(release.public, "tenure", level="town", confidence=0.999)
    expected = rows.join(
        count_truncated(persons, "town", "tenure"), left_on=["geocode", "tenure"], right_on=["town", "tenure"]
    )
    assert expected["count"].is_between(expected["low"], expected["high"]).all()
    sigma = pipeline.plan(create_config(), geography=AREAS).frame("joins").filter(table="by_tenure")["sigma"][0]
    assert (rows["standard_error"] < 0.9 * sigma).all()
    coast = pipeline.query(release.public, "tenure", level="coast", areas="x")
    assert coast.drop("level", "geocode").equals(
        pipeline.query(release.public, "tenure", areas=["a", "c"], together=True).drop("level", "geocode")
    )
    with pytest.raises(InputError, match=r"tenure \* age in areas this small"):
        pipeline.query(release.public, "tenure * age", level="town")


def test_an_interrupted_run_resumes_with_the_same_noise(release, persons, tmp_path):
    run = partial(
        pipeline.run, create_config(publish_measurements=True), tmp_path, data=persons, geography=AREAS, seed=0
    )
    with patch("pipeline.methods.topdown.joins.estimate_join", side_effect=MemoryError), pytest.raises(MemoryError):
        run()
    assert run().manifest["checksums"] == release.manifest["checksums"]


def test_estimate_and_export_take_the_tables(release, tmp_path):
    again = pipeline.estimate(release.public, tmp_path / "again")
    assert all(again.table(name).equals(release.table(name)) for name in TABLES)
    (path, *_) = (path for path in pipeline.export(release.public, tmp_path / "csv", "csv") if "average" in path.name)
    assert pl.read_csv(path)["sum | tenure: own"][0] == release.table("by_tenure")["count"][0]
    expected = release.table("average").filter(tenure="own").select("geocode", "mean")
    assert expected["mean"].has_nulls()
    assert dict(pl.read_csv(path).select("geocode", "mean | tenure: own").rows()) == dict(expected.rows())


def test_bootstrap_refuses_households(release, tmp_path):
    with pytest.raises(InputError, match="cannot be simulated from persons"):
        pipeline.bootstrap(release.public, tmp_path / "replicates", workers=1)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("tables/average.parquet", {"sum": pl.col("sum") * 2, "mean": pl.col("mean") * 2}, "sums are not the counts"),
        ("measurements/joins/by_age/region.parquet", {"variance": pl.lit("1")}, "variance that the budget states"),
    ],
)
def test_verify_rejects_an_edited_file(release, tmp_path, name, change, message):
    public = release.public.copy(tmp_path / "public")
    pl.read_parquet(release.public / name).with_columns(**change).write_parquet(public / name)
    (public / "manifest.json").write_text(json.dumps(release.manifest | {"checksums": compute_checksums(public)}))
    with pytest.raises(VerificationError, match=message):
        pipeline.verify(public)


def test_verify_rejects_an_understated_cost_of_a_household(release, tmp_path):
    public = release.public.copy(tmp_path / "public")
    guarantee = release.manifest["guarantee"] | {"household_rho": {"2": "1"}}
    (public / "manifest.json").write_text(json.dumps(release.manifest | {"guarantee": guarantee}))
    with pytest.raises(VerificationError, match="its guarantee does not follow"):
        pipeline.verify(public)


@pytest.mark.parametrize(
    ("tables", "step", "message"),
    [
        ({"t": {"query": "age", "max_members": 3}}, {}, "max_members applies only"),
        ({"t": "age"}, {"joins_share": "0.2"}, "joins_share: no table"),
        ({"t": "tenure"}, {"joins_share": "0.5"}, "leaves persons no rho"),
        ({"t": "tenure"}, {"method": "noise", "magnitude": "income", "clamp": [0, 9]}, "truncated join"),
        ({"t": {"query": "tenure", "mean_of": "t"}}, {}, 'only a table with unit = "households"'),
        ({"t": "size", "m": {"query": "tenure", "unit": "households", "mean_of": "t"}}, {}, "must have the query"),
        ({"t": "total", "m": {"query": "total", "unit": "households", "mean_of": "t"}}, {}, "household_population"),
        ({"m": {"query": "total", "unit": "households", "mean_of": "t"}}, {}, "no table of persons 't'"),
    ],
)
def test_invalid_settings_are_rejected_by_plan(tables, step, message):
    with pytest.raises(InputError, match=message):
        pipeline.plan(create_config(tables, **step), geography=AREAS)
