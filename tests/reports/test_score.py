"""`score`, on each layout of a release that tallyveil did not make, and on one that it did."""

import shutil

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import pipeline
from pipeline.reports import area_results
from tests.reports.county import AGES, BLOCKS, PUBLISHED_COUNTS, TRUE_COUNTS, convert_to_rows, create_config
from tests.samples import get_metrics_by_name

ROWS = convert_to_rows(PUBLISHED_COUNTS)
REPORT_KEYS = {"fund": {"amount": 1000, "where": {"age": "0-17"}}, "rates": {"Women": {"numerator": {"sex": "f"}}}}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return create_config(tmp_path_factory.mktemp("county"), **REPORT_KEYS)


@pytest.fixture(scope="module")
def scored(config, tmp_path_factory):
    return pipeline.score(config, ROWS, tmp_path_factory.mktemp("scored"))


def write_table(directory, *lines, header="level,geocode,sex,age,count"):
    (directory / "tables").mkdir()
    (directory / "tables/sex_age.csv").write_text("\n".join([header, *lines]))
    return directory / "tables"


def test_metrics_match_an_independent_calculation(scored):
    by_town = [counts.reshape(2, 3, 2, 4).sum(axis=1) for counts in (TRUE_COUNTS, PUBLISHED_COUNTS)]
    for level, (true, published) in {"block": (TRUE_COUNTS, PUBLISHED_COUNTS), "town": by_town}.items():
        errors, metrics = published - true, get_metrics_by_name(scored.rows, level, "sex_age")
        expected = [errors.mean(), abs(errors).mean(), np.sqrt((errors**2).mean()), abs(errors).max()]
        assert [metrics[name] for name in ("me", "mae", "rmse", "ae_max")] == pytest.approx(expected)
        totals = get_metrics_by_name(scored.rows, level, "total")
        assert totals["mape"] == pytest.approx(100 * (abs(errors.sum((1, 2))) / true.sum((1, 2))).mean())
        shares = [counts[:, :, 0].sum(1) / counts[:, :, 0].sum() for counts in (true, published)]
        fund = get_metrics_by_name(scored.rows, level)["fund_misallocated"]
        assert fund == pytest.approx(1000 * abs(shares[0] - shares[1]).sum() / 2)
        rates = [100 * counts[:, 0].sum(1) / counts.sum((1, 2)) for counts in (true, published)]
        rate_error = get_metrics_by_name(scored.rows, level, category="Women")["indicator_mae"]
        assert rate_error == pytest.approx(abs(rates[1] - rates[0]).mean())
        areas = scored.areas.filter(level=level, table="sex_age")
        assert areas["error"].to_list() == errors.sum((1, 2)).tolist()
        assert areas["absolute_error"].to_list() == abs(errors).sum((1, 2)).tolist()
        assert areas["largest_error"].to_list() == [max(area.flat, key=abs) for area in errors]
    errors = (PUBLISHED_COUNTS - TRUE_COUNTS)[0].reshape(-1)
    _, sex, age, _ = ROWS.row(int(abs(errors).argmax()))
    first = scored.areas.filter(geocode=BLOCKS[0], table="sex_age")
    assert first["largest_error_category"].item() == f"sex = {sex}, age = {age}"
    assert scored.areas.filter(level="town")["name"][0] == "Éastham"
    assert pl.read_parquet(scored.page.with_name("accuracy.parquet")).equals(scored.rows)
    assert scored.indicators.filter(level="town", indicator="Women")["published"].to_list() == pytest.approx(rates[1])
    assert [path.name for path in scored.page.parents[1].iterdir()] == ["confidential"]


def test_a_release_and_copies_of_its_tables_score_as_in_its_report(config, tmp_path):
    release = pipeline.run(config | {"protect": [{"method": "topdown", "rho": "0.1"}]}, tmp_path / "release", seed=1)
    expected = pipeline.report(tmp_path / "release")
    pipeline.export(release.public, tmp_path / "wide", "csv")
    for path in (
        release.public / "tables",
        shutil.copytree(release.public / "tables", tmp_path / "long"),
        tmp_path / "wide",
    ):
        actual = pipeline.score(config, path, tmp_path / "scored")
        assert_frame_equal(actual.rows, expected.rows, check_exact=True)
        assert_frame_equal(actual.areas, expected.areas, check_exact=True)
    relabelled = config | {"attributes": config["attributes"] | {"sex": {"values": ["f", "m"], "title": "Gender"}}}
    assert "Gender: f" in pipeline.score(relabelled, release.public, tmp_path / "scored").page.read_text()
    with pytest.raises(pipeline.InputError, match="already holds a release"):
        pipeline.score(config, ROWS, tmp_path / "release")
    with pytest.raises(pipeline.InputError, match="protect: is missing"):
        pipeline.run(config, tmp_path / "unprotected", seed=1)


def test_results_by_area_are_the_same_if_they_are_held_compressed(config, scored, tmp_path, monkeypatch):
    monkeypatch.setattr(area_results, "_MAX_PLAIN_ROWS", 2)
    actual = pipeline.score(config, ROWS, tmp_path)
    assert_frame_equal(actual.areas, scored.areas)
    assert_frame_equal(actual.indicators, scored.indicators)


def test_a_ppmf_of_a_larger_region_scores_as_its_counted_rows(config, scored, tmp_path):
    persons = ROWS[np.repeat(np.arange(len(ROWS)), ROWS["n"])]
    persons = pl.concat([persons, persons[:2].with_columns(geoid=pl.lit("250010001001000"))])
    spans = {"TABBLKST": (0, 2), "TABBLKCOU": (2, 3), "TABTRACT": (5, 6), "TABBLK": (11, 4)}
    columns = {name: pl.col("geoid").str.slice(*span) for name, span in spans.items()}
    persons.select(**columns, SEX="sex", AGE="age").write_csv(path := tmp_path / "ppmf.csv")
    with pytest.raises(pipeline.InputError, match=f"line {len(persons)}.*--skip-unlisted"):
        pipeline.score(config, path, tmp_path / "out")
    actual = pipeline.score(config, path, tmp_path / "out", skip_unlisted=True)
    assert_frame_equal(actual.rows, scored.rows)
    assert actual.summary[0].endswith("areas: 2 rows.")
    persons.select(**columns, SEX="sex", AGE=pl.lit("old")).write_csv(path)
    with pytest.raises(pipeline.InputError, match="'old' is not a category of age"):
        pipeline.score(config, path, tmp_path / "out", skip_unlisted=True)


def test_categories_may_be_under_the_name_of_their_attribute(config, scored, tmp_path):
    age = {"values": AGES, "column": "years", "bins": [0, 18, 40, 65]}
    data = convert_to_rows(TRUE_COUNTS).with_columns(years=pl.col("age").str.extract(r"(\d+)")).drop("age")
    actual = pipeline.score(config | {"attributes": config["attributes"] | {"age": age}}, ROWS, tmp_path, data=data)
    assert_frame_equal(actual.rows, scored.rows)


def test_tables_that_need_an_absent_column_are_not_scored(config, scored, tmp_path):
    actual = pipeline.score(config, ROWS.drop("age"), tmp_path)
    assert actual.rows.filter(table="total").equals(scored.rows.filter(table="total"))
    assert "sex_age" not in actual.rows["table"]
    assert actual.summary[0] == "The release has no age."
    assert (
        "no column n, so each row is taken as one person" in pipeline.score(config, ROWS.drop("n"), tmp_path).summary[0]
    )


def test_tables_may_have_labels_negative_counts_nulls_and_fewer_levels(config, tmp_path):
    lines = [f"{BLOCKS[0]},Female,0-17,-2", f"{BLOCKS[0]},m,40-64,x", f"{BLOCKS[1]},F,18-39,7.0"]
    actual = pipeline.score(config, write_table(tmp_path, *lines, header="GEOID,sex,age,count"), tmp_path / "out")
    published = np.zeros(TRUE_COUNTS.shape)
    published[0, 0, 0], published[0, 1, 2], published[1, 0, 1] = -2, np.nan, 7
    metrics = get_metrics_by_name(actual.rows, "block", "sex_age")
    assert (metrics["suppressed"], metrics["me"]) == (1, pytest.approx(np.nanmean(published - TRUE_COUNTS)))
    assert actual.areas["published_total"].to_list() == [None, 7, 0, 0, 0, 0]
    assert actual.areas["suppressed_true"].to_list() == [TRUE_COUNTS[0, 1, 2], 0, 0, 0, 0, 0]
    assert any(f"the most suppressed block is {BLOCKS[0]}" in sentence for sentence in actual.summary)
    assert "has no row by nation, town" in actual.summary[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("town,1,f,0-17,4", "line 3: repeats the area and cell of line 2"),
        ("town,03,f,0-17,4", "line 3, column geocode: '03' is not an area"),
        ("city,01,f,0-17,4", "line 3, column level: 'city' is not a level"),
        ("town,02,w,0-17,4", "line 3, column sex: 'w' is not a category"),
        ("town,02,f,0-17,4.5", "line 3, column count: '4.5' is not a whole number"),
        ("town,02,f,0-17,-", "line 3, column count: '-' is not a whole number"),
    ],
)
def test_errors_in_a_table_name_the_line(config, tmp_path, line, message):
    with pytest.raises(pipeline.InputError, match=message):
        pipeline.score(config, write_table(tmp_path, "town,01,f,0-17,3", line), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_command_scores_a_redistricting_file(shared, tmp_path, cli):
    config = pipeline.import_legacy(download := shared / "data/ri2018_2020Style.pl", tmp_path)
    housing = """
    [housing]
    path = "housing_counts.csv"
    count = "count"
    units = "housing_units"
    [[invariants.bound]]
    units = "housing_units"
    per_unit = [0, 99999]
    """
    config.write_text(config.read_text().partition("[[protect]]")[0] + housing)
    counts = pl.read_csv(tmp_path / "counts.csv", infer_schema=False)
    counts[1:].write_csv(tmp_path / "counts.csv")
    assert cli("score", config, "--published", download, "--out", tmp_path / "out")[0] == 0
    areas = pl.read_parquet(tmp_path / "out/confidential/areas.parquet").filter(pl.col("error") != 0, level="block")
    assert areas.filter(table="total").select("geocode", "error").rows() == [
        (counts["geoid"][0], int(counts["count"][0]))
    ]
    assert "h1" not in areas["table"]
    assert "h1" in pl.read_parquet(tmp_path / "out/confidential/accuracy.parquet")["table"]
