import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from pipeline.config.loader import read_toml

LEVELS = ["g1", "g2", "g3"]
AREAS = pl.DataFrame({"g3": range(12)}).with_columns(g2=pl.col("g3") // 2, g1=pl.col("g3") // 6)


def draw_persons(seed, household_count):
    random = np.random.default_rng(seed)
    households = AREAS[random.integers(12, size=household_count)].with_columns(
        hid=pl.Series(random.permutation(household_count), dtype=pl.UInt64) + (2**64 - 10**6),
        tenure=random.integers(3, size=household_count),
        x=random.integers(10**6, size=household_count),
    )
    persons = households[
        random.permutation(np.repeat(np.arange(household_count), random.integers(1, 4, household_count)))
    ]
    return persons.with_columns(
        age=random.integers(2, size=len(persons)), nat=np.minimum(random.geometric(0.5, len(persons)), 7)
    )


def run_swap(directory, persons, seed=0, data=None, invariants=None, **step):
    config = {
        "data": {"household": "hid"} if data is None else data,
        "geography": {"levels": LEVELS},
        "attributes": {"age": {"values": [0, 1]}, "nat": {"values": list(range(1, 8))}},
        "tables": {"t": "age * nat"},
        "invariants": invariants or {},
        "protect": [{"method": "swap", **({} if "risk_columns" in step else {"risk": ["age", "nat"]}), **step}],
    }
    release = pipeline.run(config, directory, data=persons, geography=AREAS, seed=seed)
    return release, pl.read_parquet(Path(directory, "confidential/records.parquet"))


def count_rows(persons, *columns):
    return sorted(persons.group_by(columns).len().rows())


def make_single_households(*rows):
    """Return one-person households from `rows` of (area, tenure, risk at the finest level)."""
    persons = pl.DataFrame(rows, ["g3", "tenure", "risk"], orient="row").with_row_index("hid")
    return persons.with_columns(age=0, nat=1)


@pytest.mark.parametrize("seed", range(10))
def test_shared_case_moves_every_at_risk_household_and_prefers_near_donors(shared, tmp_path, seed):
    levels, directory = ["g1", "g2", "g3", "g4"], shared / "golden/recordswap"
    pipeline.run(shared / "cases/swap.toml", tmp_path, seed=seed)
    before = pl.read_csv(directory / "microdata.csv", infer_schema=False)
    after = pl.read_parquet(tmp_path / "confidential/records.parquet")
    assert after.drop(levels).equals(before.drop(levels))
    assert count_rows(after, *levels) == count_rows(before, *levels)
    assert count_rows(after.unique("hid"), *levels) == count_rows(before.unique("hid"), *levels)
    risk_levels = dict(
        pl.read_csv(directory / "household_risk.csv", infer_schema=False).select("hid", "must_leave_k3").rows()
    )
    old, new = ({row[0]: row[1:] for row in persons.select("hid", *levels).rows()} for persons in (before, after))
    assert all(
        old[hid][int(level) - 1] != new[hid][int(level) - 1] for hid, level in risk_levels.items() if level != "0"
    )
    pairs = pl.read_parquet(tmp_path / "confidential/swaps.parquet").rows()
    crosses_top_level = [
        old[household][0] != old[partner_id][0]
        for household, partner_id in pairs
        if "1" not in (risk_levels[household], risk_levels[partner_id])
    ]
    assert np.mean(crosses_top_level) < 0.1


@pytest.mark.parametrize("k", [2, 3, 5])
def test_at_risk_households_match_sdcmicro(shared, tmp_path, monkeypatch, k):
    """No donor matches on `hid`, so every at-risk household is reported as unswapped."""
    monkeypatch.chdir(shared / "cases")
    config = read_toml(shared / "cases/swap.toml")
    config["protect"][0] |= {"k_anonymity": k, "similar": [["hid"]]}
    pipeline.run(config, tmp_path, seed=0)
    expected = pl.read_csv(shared / "golden/recordswap/household_risk.csv").select("hid", f"must_leave_k{k}").rows()
    actual = pl.read_csv(tmp_path / "confidential/unswapped.csv").select("household", "level").rows()
    assert set(actual) == {(hid, f"g{level}") for hid, level in expected if level}


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.sampled_from([3, 30, 400]), st.booleans(), st.sampled_from(["0.02", "0.3", "1"]))
def test_swaps_are_symmetric_change_areas_and_are_reported_correctly(seed, household_count, cap, rate):
    before = draw_persons(seed, household_count)
    with tempfile.TemporaryDirectory() as directory:
        release, after = run_swap(
            directory, before, seed, cap=cap, rate=rate, similar=[["tenure", "age"], ["tenure"]], carry_along=["x"]
        )
        partners = dict(pl.read_parquet(f"{directory}/confidential/swaps.parquet").rows())
        unswapped = pl.read_csv(f"{directory}/confidential/unswapped.csv", schema_overrides={"household": pl.UInt64})
        assert f"swapped {len(partners):,} of {household_count:,} households" in release.notes[0]
        assert dict(release.table("t").filter(level="g3").group_by("geocode").agg(pl.col("count").sum()).rows()) == {
            str(area): size for area, size in count_rows(before, "g3")
        }
    old, new = (
        {row[0]: row[1:] for row in persons.select("hid", *LEVELS, "x", "tenure").rows()} for persons in (before, after)
    )
    assert after.drop(*LEVELS, "x").equals(before.drop(*LEVELS, "x"))
    assert after.select("hid", *LEVELS, "x").n_unique() == household_count
    assert all(new[hid] == old[partners.get(hid, hid)] for hid in old)
    assert all(
        partners[partner_id] == household and old[household][2] != old[partner_id][2]
        for household, partner_id in partners.items()
    )
    assert not cap or len(partners) <= float(rate) * household_count
    at_risk = {}
    for depth in (depth for depth in (2, 1, 0) if before[LEVELS[depth]].n_unique() > 1):
        at_risk |= dict.fromkeys(before.filter(pl.len().over(LEVELS[depth], "age", "nat") < 3)["hid"], depth)
    assert set(unswapped["household"]) == {hid for hid, depth in at_risk.items() if old[hid][depth] == new[hid][depth]}


def test_swap_rate_is_met_overall_and_approximately_in_each_area(tmp_path):
    before = draw_persons(1, 6000)
    _, after = run_swap(tmp_path, before, rate="0.1", k_anonymity=0)
    moved = before.with_columns(moved=before["g3"] != after["g3"]).unique("hid")
    assert moved["moved"].sum() == 600
    assert moved.group_by("g3").agg(pl.col("moved").mean())["moved"].is_between(0.07, 0.13).all()
    rarest = moved.filter(pl.col("hid").is_in(before.filter(nat=6)["hid"].implode()))
    assert rarest["moved"].mean() > 0.25


RISK_COLUMN_SETTINGS = {"risk_columns": {"g3": "risk"}, "risk_threshold": "0.5", "rate": 0}


@pytest.mark.parametrize(
    ("donors", "expected_area"),
    [
        ([(7, 0, 0), (3, 0, 0), (1, 0, 0), (0, 0, 0)], 1),
        ([(7, 0, 0), (3, 0, 0), (1, 1, 0), (0, 0, 0)], 3),
        ([(7, 0, 0), (3, 1, 0), (1, 1, 0), (0, 0, 0)], 7),
        ([(7, 1, 0), (3, 1, 0), (0, 0, 0)], 3),
    ],
)
def test_each_profile_is_tried_nearest_first_before_the_next(tmp_path, donors, expected_area):
    release, after = run_swap(
        tmp_path, make_single_households(*donors, (0, 0, 1)), similar=[["tenure"], []], **RISK_COLUMN_SETTINGS
    )
    assert after["g3"][-1] == expected_area
    assert release.notes[-1].startswith("0 of 1 risky households")


def test_a_donor_in_the_same_area_is_not_used(tmp_path):
    release, after = run_swap(
        tmp_path, make_single_households((0, 0, 0), (7, 1, 0), (0, 0, 1)), similar=[["tenure"]], **RISK_COLUMN_SETTINGS
    )
    assert after["g3"].to_list() == [0, 7, 0]
    assert release.notes[-1].startswith("1 of 1 risky households")


def test_cap_prioritises_the_highest_risk_even_with_a_distant_donor(tmp_path):
    persons = make_single_households((0, 0, 0.6), (1, 0, 0), (2, 1, 0.9), (11, 1, 0))
    release, after = run_swap(
        tmp_path, persons, similar=[["tenure"]], **RISK_COLUMN_SETTINGS | {"rate": "0.5", "cap": True}
    )
    assert after["g3"].to_list() == [0, 1, 11, 2]
    assert "1 of 2 risky households did not leave every area where they are at risk: 0." in release.notes[-1]


@pytest.mark.parametrize(
    ("options", "preserved_columns"),
    [
        ({"adults": {"age": 1}}, ["g3", "age"]),
        ({"invariants": {"exact": [{"level": "g2", "query": "nat"}]}}, ["g2", "nat"]),
        ({"invariants": {"exact": [{"level": "g3", "query": "total"}]}, "same_size": False}, ["g3"]),
    ],
)
def test_partners_match_on_preserved_counts(tmp_path, options, preserved_columns):
    before = draw_persons(2, 500)
    _, after = run_swap(tmp_path, before, rate="0.3", **options)
    assert count_rows(after, *preserved_columns) == count_rows(before, *preserved_columns)
    assert count_rows(after, "g3", "nat") != count_rows(before, "g3", "nat")


def test_without_household_ids_each_person_is_a_household_and_a_note_reports_it(tmp_path):
    persons = draw_persons(3, 300).select("g3", "age", "nat")
    aggregated = persons.group_by(pl.all()).len("n")
    from_rows, after = run_swap(tmp_path / "aggregated", aggregated, data={"count": "n"})
    from_persons, _ = run_swap(tmp_path / "persons", persons, data={})
    assert from_rows.table("t").equals(from_persons.table("t"))
    assert "each person was swapped as a household of one" in from_rows.notes[0]
    assert (after.columns, after["n"].to_list()) == (aggregated.columns, [1] * len(persons))


@pytest.mark.parametrize(
    ("columns", "step", "message"),
    [
        ({"hid": pl.col("hid") % 7}, {}, "same household. A household lives in one area"),
        ({"hid": pl.lit("1.8E+19")}, {}, "spreadsheet rounded"),
        ({"x": pl.int_range(pl.len())}, {"carry_along": ["x"]}, "column x: differs from row"),
        ({}, {"carry_along": ["hid"]}, "belongs to the record"),
        ({"tenure": None}, {"similar": [["tenure"]]}, "column tenure: the cell is empty"),
        ({}, {"similar": [["tenur"]]}, "no column 'tenur', only 'tenure'"),
        ({}, {"rate": 5}, "at most 1"),
        ({}, {"rate": 0, "k_anonymity": 1}, "would swap no household"),
    ],
)
def test_invalid_input_is_rejected(tmp_path, columns, step, message):
    with pytest.raises(pipeline.InputError, match=message):
        run_swap(tmp_path / "out", draw_persons(4, 50).with_columns(**columns), **step)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("dtype", [pl.Categorical, pl.Enum(["0", "1", "2"]), pl.Decimal(4, 1), pl.Float32])
def test_carried_column_preserves_its_dtype(tmp_path, dtype):
    before = draw_persons(5, 60).with_columns(x=(pl.col("g3") % 3).cast(pl.String).cast(dtype))
    _, after = run_swap(tmp_path, before, carry_along=["x"])
    assert after.schema == before.schema
    assert after["x"].equals((after["g3"] % 3).cast(pl.String).cast(dtype))
    assert not after["x"].equals(before["x"])


def test_true_tables_are_not_published_if_no_household_can_be_swapped(tmp_path):
    with pytest.raises(pipeline.InputError, match=r"2 of 2 risky households did not leave"):
        run_swap(tmp_path, make_single_households((0, 0, 0), (1, 1, 0)), seed=None, similar=[["tenure"]])
    assert not (tmp_path / "public").exists()


def test_household_that_cannot_leave_its_top_level_area_leaves_its_lower_level_areas(tmp_path):
    persons = make_single_households(*[(area, 0, 0) for area in range(6) for _ in range(9)]).with_columns(
        nat=1 + (pl.col("hid") == 0)
    )
    _, after = run_swap(tmp_path, persons, rate="0")
    assert after.filter(nat=2)["g3"].item() >= 2


@pytest.mark.parametrize("seed", range(3))
def test_rare_household_is_not_swapped_with_one_of_the_same_class(tmp_path, seed):
    persons = make_single_households(*[(area, 0, 0) for area in (0, 1) for _ in range(9)])
    run_swap(tmp_path, persons.with_columns(nat=1 + pl.col("hid").is_in([0, 9])), seed, rate="0", k_anonymity=2)
    assert pl.read_parquet(tmp_path / "confidential/swaps.parquet").filter(household=0)["partner"].item() != 9
