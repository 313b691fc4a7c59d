"""`score` on files that have two readings, or that lack areas, categories or totals."""

import stat

import numpy as np
import polars as pl
import pytest

import pipeline
from tests.reports.county import BLOCKS, PUBLISHED_COUNTS, TRUE_COUNTS, convert_to_rows, create_config
from tests.samples import get_metrics_by_name

ROWS = convert_to_rows(PUBLISHED_COUNTS)
RECORDS = ROWS[np.repeat(np.arange(len(ROWS)), ROWS["n"])].drop("n")
TABLE = ROWS.rename({"n": "count"})
ERRORS = PUBLISHED_COUNTS - TRUE_COUNTS


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    config = create_config(tmp_path_factory.mktemp("county"))
    return config | {"tables": {"sex_age": {"query": "sex * age", "margins": True, "levels": ["block"]}}}


def set_layout(config, **layout):
    return config | {"report": {"published": layout}}


def write_table(directory, rows):
    (directory / "tables").mkdir()
    rows.write_csv(directory / "tables/sex_age.csv")
    return directory / "tables"


def get_block_metrics(report):
    return get_metrics_by_name(report.rows, "block", "sex_age")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (ROWS.drop("n"), "no column 'n', and its rows may be either persons or cells"),
        (ROWS.rename({"n": "persons"}), "its numeric column 'persons' is not in the true records"),
        (pl.concat(ROWS.with_columns(tenure=pl.lit(code)) for code in ("own", "Total")), "counted twice"),
        (ROWS.filter(pl.col("geoid") != BLOCKS[2]), f"block '{BLOCKS[2]}' has no published count"),
        (ROWS.filter(pl.col("age") != "65+"), r"age = '65\+' at the level block has no published count"),
    ],
)
def test_ambiguous_rows_are_rejected(config, tmp_path, rows, message):
    with pytest.raises(pipeline.InputError, match=message):
        pipeline.score(config, rows, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_records_need_no_setting_and_another_count_column_needs_its_name(config, tmp_path):
    for layout, rows in [
        ({}, RECORDS),
        ({"count": False}, RECORDS.with_row_index("id")),
        ({"count": "persons"}, ROWS.rename({"n": "persons"})),
    ]:
        report = pipeline.score(set_layout(config, **layout), rows, tmp_path)
        assert get_block_metrics(report)["mae"] == pytest.approx(abs(ERRORS).mean())


def test_a_numeric_column_is_ambiguous_unless_the_true_records_have_it(config, tmp_path):
    config, records = config | {"data": {}}, RECORDS.with_row_index("id")
    assert get_block_metrics(pipeline.score(config, records, tmp_path, data=records))["mae"] == 0
    with pytest.raises(pipeline.InputError, match="numeric column 'n'"):
        pipeline.score(config, ROWS, tmp_path, data=records)


def test_records_without_the_weights_of_the_true_records_are_rejected(config, tmp_path):
    with pytest.raises(pipeline.InputError, match="no column 'w', and the true records are weighted"):
        pipeline.score(config | {"data": {"weight": "w"}}, RECORDS, tmp_path, data=RECORDS.with_columns(w=2))


def test_absent_rows_of_a_table_that_lists_zeros_need_a_setting(config, tmp_path):
    assert (TABLE["count"][1:] == 0).any()
    directory = write_table(tmp_path, TABLE[1:])
    with pytest.raises(pipeline.InputError, match=f"lacks rows of block '{BLOCKS[0]}'"):
        pipeline.score(config, directory, tmp_path / "out")
    as_zero, as_null = (
        pipeline.score(set_layout(config, absent_rows=value), directory, tmp_path / "out")
        for value in ("zero", "suppressed")
    )
    errors = ERRORS.reshape(-1)[1:]
    assert get_block_metrics(as_zero)["me"] == pytest.approx((errors.sum() - TRUE_COUNTS[0, 0, 0]) / ERRORS.size)
    assert get_block_metrics(as_null)["me"] == pytest.approx(errors.mean())
    # Each report keeps its own results, though the second overwrote the files of the first.
    assert [report.areas["suppressed"].sum() for report in (as_zero, as_null)] == [0, 1]


def test_a_table_with_only_grand_totals_is_scored_by_its_inner_cells(config, tmp_path):
    totals = TABLE.group_by("geoid").agg(sex=pl.lit("Total"), age=pl.lit("Total"), count=pl.sum("count"))
    report = pipeline.score(config, write_table(tmp_path, pl.concat([TABLE, totals])), tmp_path / "out")
    assert report.rows.filter(metric="ae_max")["value"].max() == abs(ERRORS).max()
    assert "lacks some or all of its totals" in report.summary[0]
    assert stat.S_IMODE(report.page.parent.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in report.page.parent.iterdir()} == {0o600}


def test_a_wide_table_with_an_unknown_category_is_rejected(config, tmp_path):
    rows = pl.DataFrame({"geocode": BLOCKS, "sex: Female": 1, "sex: Male": 2, "sex: Total": 6, "sex: Other": 3})
    with pytest.raises(pipeline.InputError, match="the column 'sex: Other' is not a cell"):
        pipeline.score(config | {"tables": {"sex_age": "sex"}}, write_table(tmp_path, rows), tmp_path / "out")


def test_the_output_directory_may_not_be_inside_the_published_one(config, tmp_path):
    directory = write_table(tmp_path, TABLE)
    for output_directory in (directory, directory / "scored"):
        with pytest.raises(pipeline.InputError, match="is inside the published directory"):
            pipeline.score(config, directory, output_directory)
    assert [path.name for path in directory.iterdir()] == ["sex_age.csv"]


def test_the_summary_counts_the_districts_that_suppression_leaves_undetermined(config, tmp_path):
    rows = TABLE.with_columns(count=TABLE["count"].scatter(0, None))
    keys = {"districts": "town", "groups": "sex", "threshold": {"count": 1, "levels": ["block"]}}
    summary = " ".join(pipeline.score(config | {"report": keys}, write_table(tmp_path, rows), tmp_path / "out").summary)
    assert "Suppression leaves districts undetermined: 1." in summary
    assert "Suppression leaves areas undetermined: 1." in summary


def test_blank_and_repeated_headings_are_checked_like_other_unused_columns(config, tmp_path):
    def write_rows(rows, headings, fields):
        header, *lines = rows.write_csv().splitlines()
        path = tmp_path / "published.csv"
        path.write_text("\n".join([header + headings, *(line + fields for line in lines)]))
        return path

    report = pipeline.score(config, write_rows(ROWS, ",note,note,", ",a,b,"), tmp_path / "out")
    assert get_block_metrics(report)["mae"] == pytest.approx(abs(ERRORS).mean())
    with pytest.raises(pipeline.InputError, match=r"numeric column ' \(column 4\)' is not in the true records"):
        pipeline.score(config, write_rows(RECORDS, ",", ",7"), tmp_path / "out")
