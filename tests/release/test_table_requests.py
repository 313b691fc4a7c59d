"""Tables on demand: equal cells agree, the rules see perturbed and unfiltered tables, and every request is logged."""

import json

import polars as pl
import pytest

import pipeline
from tests.hypercubes import AREAS, CELL_KEY, SWAP, create_config, generate_persons, read_cells

NO_RULES = {"min_population": 0, "min_mean_count": 0, "min_margin": 0, "max_small_share": 1, "sensitive": []}
TOTALS = {"totals": {"query": "total", "levels": ["town", "grid"]}}


def make_release(directory, rules, tables=TOTALS, name="out", seed=0, step=CELL_KEY, **options):
    protect = [SWAP, step | {"on_demand": NO_RULES | rules}]
    pipeline.run(create_config(directory, tables, protect, has_grid=True, **options), directory / name, seed=seed)
    return directory / name


def read_log(release):
    return [json.loads(line) for line in (release / "confidential/requests.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("settings", [{}, {"threshold": 4, "magnitude": "income"}])
def test_a_request_equals_the_table_of_a_further_release(tmp_path, settings):
    tables = {
        "cube": {"query": "sex * age", "subtotals": True, "levels": ["town"], "where": {"job": ["no"]}},
        "homes": {"query": "tenure", "margins": True, "levels": ["grid"], "unit": "households"},
    }
    step = CELL_KEY | {"max_noise": 5, "variance": 2} | settings
    release = make_release(tmp_path, {}, seed=None, step=step)
    listed = {name: table | {"zeros": True} for name, table in tables.items()}
    further = pipeline.Release.open(make_release(tmp_path, {}, listed, "further", None, step))
    (tmp_path / "persons.csv").unlink()
    for name, table in tables.items():
        options = {key: value for key, value in table.items() if key != "levels"}
        result = pipeline.request_table(release, level=table["levels"][0], **options)
        assert result.publishable
        assert result.rows.drop("withheld").equals(further.table(name))
    assert pipeline.spending()["method"].to_list() == ["swap + cellkey"] * 2 + ["swap + cellkey (on demand)"]


@pytest.mark.parametrize(
    ("rules", "query", "expected"),
    [
        ({"min_population": 50}, "sex", ["A3", "B2"]),
        ({"min_mean_count": 12}, "sex * age", ["A3", "B1", "B2"]),
        ({"small_count": 6, "max_small_share": "0.5"}, "age", ["B2"]),
    ],
)
def test_a_rule_withholds_the_table_of_an_area_whole(tmp_path, rules, query, expected):
    release = make_release(tmp_path, rules)
    result = pipeline.request_table(release, query, level="town", margins=True)
    assert result.withheld == expected
    withheld_rows = result.rows.filter(pl.col("geocode").is_in(expected)).drop("level", "geocode", "withheld")
    assert withheld_rows.rows() == [(None,) * withheld_rows.width] * len(expected)
    assert read_log(release)[0]["rules"] == {list(rules)[-1]: len(expected)}


def test_a_small_count_is_not_broken_down_by_a_further_attribute(tmp_path):
    # Age 2 has one person in A1, and none in A2. Age 3 has two persons in B1.
    limits = [("A1", "2", 1), ("A2", "2", 0), ("B1", "3", 2)]
    persons, rank = generate_persons((300, 200, 200, 150, 0)), pl.int_range(pl.len()).over("town", "age")
    for town, age, count in limits:
        persons = persons.filter((pl.col("town") != town) | (pl.col("age") != age) | (rank < count))
    config = create_config(tmp_path, {"t": "sex"}, [CELL_KEY | {"on_demand": {}}], persons=persons)
    pipeline.run(config, release := tmp_path / "out", seed=0)
    for query in ["age", "half * sex"]:  # B2 is empty, and B1 is its complement
        assert pipeline.request_table(release, query, level="town").withheld == ["B1", "B2"]
    for query, where in [("age * sex", {}), ("tenure", {"age": "4"})]:
        assert pipeline.request_table(release, query, level="town", where=where).withheld == AREAS["town"].to_list()
    counts = [(entry["rules"]["min_margin"], entry["rules"]["complement"]) for entry in read_log(release)]
    assert counts == [(1, 1), (1, 1), (4, 1), (4, 1)]


def test_min_margin_exempts_structural_zeros(tmp_path):
    zeros = {"zero": [{"where": {"band": "0-1", "job": "yes"}}]}
    for name, invariants, expected in [("undeclared", {}, ["nation"]), ("declared", zeros, [])]:
        release = make_release(tmp_path, {"min_margin": 5}, name=name, invariants=invariants)
        assert pipeline.request_table(release, "band * job * sex").withheld == expected
        assert pipeline.request_table(release, "total").withheld == []


def test_withholding_follows_the_perturbed_count_and_not_the_true_one(tmp_path):
    totals = read_cells(pipeline.Release.open(make_release(tmp_path, {})).table("totals"))
    true_totals = generate_persons()["town"].value_counts().rows()
    town, true = next((town, true) for town, true in sorted(true_totals) if totals[town,] != true)
    release = make_release(tmp_path, {"min_population": max(true, totals[town,])}, name="limited")
    assert pipeline.request_table(release, "total", level="town", areas=town).withheld == [town] * (
        totals[town,] < true
    )


def test_attribute_disclosure_cannot_be_evaded_by_a_filter_and_exempts_structural_zeros(tmp_path):
    rules = {"sensitive": ["job"], "max_disclosed_share": 0}
    release = make_release(tmp_path, rules)
    assert not pipeline.request_table(release, "sex * job").withheld
    for query, where in [("age * job", {}), ("age", {"job": "yes"}), ("half * job", {"age": "3"})]:
        assert pipeline.request_table(release, query, where=where).withheld == ["nation"]
    zeros = {"zero": [{"where": {"band": "0-1", "job": "yes"}}]}
    assert not pipeline.request_table(
        make_release(tmp_path, rules, name="zeros", invariants=zeros), "age * job"
    ).withheld


def test_a_forbidden_pair_of_levels_shares_no_new_breakdown(tmp_path):
    release = make_release(tmp_path, {"forbidden_pairs": [["grid", "town"]]})
    pipeline.request_table(release, "sex * half", level="town")
    pipeline.request_table(release, "job", level="grid")
    pipeline.request_table(release, "job * sex", level="region")
    for query, level, where in [("sex", "grid", {}), ("band", "grid", {}), ("total", "town", {"job": "no"})]:
        with pytest.raises(pipeline.InputError, match="would describe the overlaps"):
            pipeline.request_table(release, query, level=level, where=where)


def test_a_filter_makes_no_sum_but_those_of_declared_groups(tmp_path):
    release = make_release(tmp_path, {})
    bands = read_cells(pipeline.request_table(release, "band").rows)
    filtered = pipeline.request_table(release, "total", where={"age": "2..3"})
    assert filtered.rows["count"].item() == bands["nation", "2-3"]
    assert len(pipeline.request_table(release, "age", where={"age": "1..3"}).rows) == 3
    for query, margins in [("total", False), ("half", False), ("age", True)]:
        with pytest.raises(pipeline.InputError, match="no declared group"):
            pipeline.request_table(release, query, where={"age": "1..3"}, margins=margins)


def test_refused_requests_are_logged(tmp_path):
    release = make_release(tmp_path, {"max_attributes": 2, "max_cells": 13, "forbidden_pairs": [["tenure", "region"]]})
    requests = [
        ("sex * job", {"where": {"tenure": "own"}}, "max_attributes is 2"),
        ("sex", {"where": {"age": "1"}}, "max_cells is 13"),
        ("tenure", {"level": "town"}, "cannot be in one table"),
        ("sex", {"unit": "households"}, "only what all members share"),
        ("sex", {"level": "town", "areas": ["Z"]}, "there is no town 'Z'"),
        ("agee", {}, "Did you mean 'age'"),
    ]
    for query, options, message in requests:
        with pytest.raises(pipeline.InputError, match=message):
            pipeline.request_table(release, query, **options, out=tmp_path / "table")
        assert message in read_log(release)[-1]["refused"]
    assert len(read_log(release)) == len(requests)
    assert not (tmp_path / "table").exists()


def test_the_command_marks_a_seeded_table_and_leaves_the_release_unchanged(tmp_path, cli):
    release = make_release(tmp_path, {"min_population": 50})
    status, output = cli("table", release, "sex", "--level", "town", "--where", "job=no", "--out", tmp_path / "table")
    assert status == 0
    assert "Areas withheld: 2\npublishable: false" in output
    assert sorted(path.name for path in (tmp_path / "table").iterdir()) == ["NOT_PUBLISHABLE.txt", "table.csv"]
    assert "min_population" not in json.dumps(pipeline.Release.open(release).manifest)
    assert pipeline.verify(release).checked


def test_damage_to_any_stored_file_stops_requests(tmp_path):
    release = make_release(tmp_path, {})
    pipeline.request_table(release, "sex")
    for path in [release / "confidential/requests.jsonl", *(release / "confidential/on_demand").iterdir()]:
        content = path.read_bytes()
        path.write_bytes(bytes([content[0] ^ 1]) + content[1:])
        with pytest.raises(pipeline.InputError, match="is damaged"):
            pipeline.request_table(release, "sex")
        path.write_bytes(content)
    state = release / "confidential/on_demand/state.json"
    state.write_text(state.read_text().replace('"threshold": 0', '"threshold": 1'))
    with pytest.raises(pipeline.InputError, match="is damaged"):
        pipeline.request_table(release, "sex")


def test_the_ledger_must_have_the_release_and_no_later_one_that_a_table_would_weaken(tmp_path):
    release = make_release(tmp_path, {}, seed=None)
    with pytest.raises(pipeline.InputError, match="has no entry for"):
        pipeline.request_table(release, "sex", ledger=tmp_path / "other.json")
    config = create_config(tmp_path, {"t": "sex"}, [{"method": "noise", "rho": 1}])
    config["data"]["total_rho"] = 1
    pipeline.run(config, tmp_path / "formal")
    with pytest.raises(pipeline.InputError, match=r"has since been released .* under a formal guarantee"):
        pipeline.request_table(release, "sex")


def test_a_release_stores_no_records_for_requests_unless_it_is_asked_to(tmp_path):
    pipeline.run(create_config(tmp_path, {"t": "sex"}, [CELL_KEY]), tmp_path / "out", seed=0)
    with pytest.raises(pipeline.InputError, match=r"Add \[protect\.on_demand\]"):
        pipeline.request_table(tmp_path / "out", "sex")


@pytest.mark.parametrize(
    ("record_steps", "settings", "message"),
    [
        ([], {"on_demand": {"sensitive": ["jobs"]}}, "Did you mean 'job'"),
        ([], {"on_demand": {"forbidden_pairs": [["town", "nation"]]}}, "one level below the root"),
        ([], {"on_demand": {}, "additive": True}, "would disagree"),
        ([{"method": "sample", "rate": "0.5"}], {"on_demand": {}}, "Use only swap before cellkey"),
    ],
)
def test_invalid_settings_are_rejected(tmp_path, record_steps, settings, message):
    with pytest.raises(pipeline.InputError, match=message):
        pipeline.plan(create_config(tmp_path, {"t": "sex"}, [*record_steps, CELL_KEY | settings]))
