"""The SDMX-CSV export of a release with a table of adaptive detail."""

import polars as pl

import pipeline
from tests.methods.adaptive.cases import SETS, create_config, run_release


def test_sdmx_has_every_published_row_and_flags_withheld_totals(tmp_path):
    groups = {"list": {"sets": SETS | {"Total": ["e"]}}}
    release = run_release(create_config(adaptive={"estimator": "unpooled", "groups": groups}), tmp_path / "release")
    names = {path.name for path in pipeline.export(release.public, tmp_path / "sdmx", "sdmx")}
    assert {"groups.sdmx.csv", "population.sdmx.csv"} <= names
    observations = pl.read_csv(tmp_path / "sdmx/groups.sdmx.csv", infer_schema_length=None)
    expected = release.table("groups").with_columns(pl.col("sex", "age").cast(pl.String).replace("Total", "_T"))
    columns = ["GEO_LEVEL", "GEO", "GROUP", "MATCH", "DETAIL", "SEX", "AGE", "OBS_VALUE", "MARGIN_OF_ERROR"]
    assert observations.columns[3:-2] == columns
    assert observations.select(columns).rows() == expected.rows()
    statuses = observations.select(pl.col("OBS_VALUE").is_null(), "OBS_STATUS", "CONF_STATUS")
    assert set(statuses.rows()) == {(False, "A", "F"), (True, "Q", "C")}
