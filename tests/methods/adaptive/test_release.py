"""Releases with tables of adaptive detail, through every command."""

from functools import partial

import duckdb
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import pipeline
from pipeline.methods.adaptive import component, table
from tests.methods.adaptive.cases import (
    AREAS,
    DETAILS,
    PERSONS,
    SETS,
    create_config,
    generate_areas,
    generate_persons,
    run_release,
    score_release,
)
from tests.samples import increment_count, rewrite_parquet

FILE = "tables/groups.parquet"
OVERLAPPING_SETS = {name: list(name) for name in ("a", "b", "c", "ab", "ac", "bc", "abc", "abcde")}
UNPOOLED = {"estimator": "unpooled"}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return run_release(create_config() | {"output": {"csv": True}}, tmp_path_factory.mktemp("adaptive"))


@pytest.mark.parametrize("adaptive", [{}, UNPOOLED | {"suppress": False}])
@pytest.mark.parametrize("unit", ["persons", "households"])
def test_a_large_budget_gives_the_true_counts(tmp_path, adaptive, unit):
    attribute, persons = "sex", PERSONS.join(AREAS, "block")
    if unit == "households":
        attribute, sizes = "size", pl.len().over("hid").cast(str).replace("3", "3+")
        persons = persons.with_columns(size=sizes).filter(role="head")
    config = create_config("1e6", adaptive, unit=unit, details=[attribute], thresholds=[20])
    rows = run_release(config, tmp_path).table("groups").filter(pl.col("count") > 0, group="AB")
    codes = [pl.col(name).is_in(["a", "b"]) for name in ("code1", "code2")]
    for level in ("tract", "place"):
        for match, members in {"alone": codes[0] & codes[1].fill_null(True), "any": codes[0] | codes[1]}.items():
            selected = persons.filter(members, pl.col(level) != "none")
            expected = {*selected.group_by(level, pl.lit("Total")).len().rows()}
            expected |= {*selected.filter(pl.len().over(level) >= 20).group_by(level, attribute).len().rows()}
            assert expected <= {*rows.filter(level=level, match=match).select("geocode", attribute, "count").rows()}
    assert score_release(tmp_path)["mae"] == 0


def test_pooling_beats_the_bureau_method_and_margins_cover(tmp_path):
    areas = generate_areas(300)
    persons, scores = generate_persons(areas, 10_000), {}
    for estimator in ("pooled", "unpooled"):
        config = create_config("1", {"estimator": estimator}, share="1/10", thresholds=[100, 500, 2000])
        run_release(config, tmp_path / estimator, persons, areas)
        scores[estimator] = score_release(tmp_path / estimator, persons, areas)
    assert scores["pooled"]["mae"] < 0.75 * scores["unpooled"]["mae_nulls_as_zero"]
    assert 88 <= scores["pooled"]["margin_coverage"] <= 93


def test_the_bureau_method_suppresses_only_small_totals_below_the_top_two_levels(tmp_path):
    rows = run_release(create_config("1", UNPOOLED), tmp_path).table("groups")
    assert set(rows.filter(pl.col("count").is_null()).select("level", "detail").rows()) <= {
        ("tract", "total"),
        ("place", "total"),
    }
    lone_totals = rows.filter(pl.len().over("geocode", "group", "match") == 1, level="tract")
    assert lone_totals["count"].has_nulls()
    assert lone_totals["count"].min() > 3.719 * (4 / 0.18) ** 0.5
    sums = pipeline.query(tmp_path, "groups", level="tract", where={"detail": "total"}, together=True)
    is_withheld = rows.filter(level="tract", detail="total").group_by("group", "match").agg(pl.col("count").has_nulls())
    assert {*sums.select("group", "match", pl.col("estimate").is_null()).rows()} == {*is_withheld.rows()}


@settings(max_examples=6)
@given(
    st.sampled_from([SETS, OVERLAPPING_SETS]),
    st.sampled_from(["0.001", "0.3", "30"]),
    st.sampled_from([0, 1, 30, 1000]),
    st.lists(st.sampled_from([0, 5, 100]), max_size=3).map(sorted),
    st.sets(st.sampled_from(["county", "tract", "block", "place"]), max_size=3),
)
def test_any_pooled_release_verifies(tmp_path_factory, sets, rho, household_count, thresholds, levels):
    table_settings = {"details": DETAILS[: len(thresholds)], "thresholds": thresholds, "levels": ["nation", *levels]}
    config = create_config(rho, {"groups": {"list": {"sets": sets}}}, **table_settings)
    config["tables"]["adults"] = "sex * adult"
    result = run_release(config, tmp_path_factory.mktemp("out"), PERSONS.filter(pl.col("hid") < household_count))
    totals = result.table("groups").filter(detail="total", level=max(levels - {"place"}, default="nation"))
    national = result.table("groups").filter(detail="total", level="nation")
    assert (
        totals.group_by("group", "match", maintain_order=True).agg(pl.sum("count"))["count"].equals(national["count"])
    )


def set_count(value, **filters):
    is_selected = pl.all_horizontal(pl.col(name) == label for name, label in filters.items())
    return lambda frame: frame.with_columns(count=pl.when(is_selected).then(value).otherwise("count"))


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (increment_count(0), "does not add up across detail"),
        (set_count(pl.col("count") + 1, group="rare", geocode="t0"), "do not add up to their parent"),
        (set_count(-1, group="rare", geocode="q"), "has a negative count"),
        (set_count(500, group="rare", geocode="q"), "do not add up to their parent"),
        (set_count(25, group="C", match="alone", geocode="q"), 'exceeds the group\'s "any" count'),
        (set_count(None, group="rare", geocode="q"), "lacks a count or a margin"),
        (lambda frame: frame.filter(pl.col("geocode") != "t3"), "missing, repeated or undeclared rows"),
        (lambda frame: frame.with_columns(true_count=1), "missing, repeated or undeclared rows"),
        (lambda frame: frame.vstack(frame.tail(1).with_columns(group=pl.lit("x"))), "has rows after"),
    ],
)
def test_verify_detects_damage(tmp_path, release, transform, message):
    public_directory = release.public.copy(tmp_path / "public")
    (public_directory / "tables/groups.csv").unlink()
    manifest = public_directory / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"csv": true', '"csv": false'))
    (public_directory / "tables/population.csv").unlink()
    rewrite_parquet(public_directory, FILE, transform)
    with pytest.raises(pipeline.VerificationError, match=message):
        pipeline.verify(public_directory)


def test_an_interrupted_run_resumes_after_its_last_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "_BATCH_ROWS", 1)
    expected, protect_batch, first_groups = run_release(create_config(), tmp_path / "a"), component._protect_batch, []

    def interrupt_once(measurer, *arguments):
        first_groups.append(measurer.first_group)
        if len(first_groups) == 3:
            raise KeyboardInterrupt
        return protect_batch(measurer, *arguments)

    monkeypatch.setattr(component, "_protect_batch", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        run_release(create_config(), tmp_path / "b")
    with pytest.raises(pipeline.InputError, match="another input"):
        run_release(create_config(), tmp_path / "b", PERSONS.with_columns(code2=pl.lit("a")))
    assert run_release(create_config(), tmp_path / "b").manifest["checksums"] == expected.manifest["checksums"]
    assert first_groups == [0, 2, 4, 4, 6]


def test_query_selects_published_counts(release):
    where = {"group": "A", "match": "alone", "detail": "sex"}
    rows = pipeline.query(release.public, "groups", where=where, areas="c1")
    expected = release.table("groups").filter(geocode="c1", **where)
    assert rows["estimate"].to_list() == expected["count"].to_list()
    assert (rows["high"] - rows["estimate"]).to_list() == pytest.approx(expected["margin_of_error"] + 0.5, rel=1e-3)
    with pytest.raises(pipeline.InputError, match=r"there is no group 'ABC'\. Did you mean 'AB'"):
        pipeline.query(release.public, "groups", where={"group": "ABC"})
    with pytest.raises(pipeline.InputError, match="not published at the level block"):
        pipeline.query(release.public, "groups", level="block")


def test_query_sums_areas(release):
    where, keys = {"group": ["A", "C"], "match": "any"}, ["group", "detail", "sex", "age"]
    query = partial(pipeline.query, release.public, "groups", where=where)
    terms = query(areas=["t0", "t1"]).filter(pl.len().over(keys) == 2).group_by(keys)
    expected = terms.agg(pl.sum("estimate"), pl.col("standard_error").pow(2).sum().sqrt())
    actual = query(areas=["t0", "t1"], together=True)
    assert set(actual["geocode"]) == {"sum"}
    assert_frame_equal(actual.select(expected.columns), expected, check_row_order=False)
    for areas in (["t0", "t3", "t6", "t9"], ["c0", "t3"]):  # the union is the county
        assert (
            query(areas=areas, together=True)
            .drop("level", "geocode")
            .equals(query(areas="c0").drop("level", "geocode"))
        )
    with pytest.raises(pipeline.InputError, match="the areas overlap"):
        query(areas=["q", "t0"], together=True)


def test_every_table_format_has_the_rows(tmp_path, release):
    expected = release.table("groups")
    for name in ("csv", "xlsx", "duckdb"):
        pipeline.export(release.public, tmp_path, name)
    for path in (tmp_path / "groups.csv", release.public / "tables/groups.csv"):
        assert pl.read_csv(path, schema=expected.schema).equals(expected)
    assert pl.read_excel(tmp_path / "tables.xlsx", sheet_name="groups").rows() == expected.rows()
    with duckdb.connect(tmp_path / "tables.duckdb") as database:
        assert database.execute("FROM groups").fetchall() == expected.rows()


def test_report_has_a_section_and_refuses_other_codes(release):
    assert (
        "Tables of adaptive detail"
        in pipeline.report(release.public.parent, data=PERSONS, geography=AREAS).page.read_text()
    )
    with pytest.raises(pipeline.InputError, match="its group codes are not those"):
        score_release(release.public.parent, PERSONS.with_columns(code2=pl.lit("a")))


def test_estimate_is_refused(tmp_path, release):
    with pytest.raises(pipeline.InputError, match="has adaptive tables"):
        pipeline.estimate(release.public, tmp_path)


def test_a_study_scores_both_estimators(tmp_path):
    scenarios = [{"name": name, "config": create_config("1", {"estimator": name})} for name in ("pooled", "unpooled")]
    result = pipeline.compare({"replicates": 1, "scenario": scenarios}, tmp_path, data=PERSONS, geography=AREAS, seed=1)
    errors = result.rows.filter(table="groups", level="all", category="all", metric="mae_nulls_as_zero")["value"]
    assert errors[0] < errors[1]
    assert "Tables of adaptive detail" in result.page.read_text()
