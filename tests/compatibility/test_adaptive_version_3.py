"""A release of `adaptive.version` 3 states that its tables agree only in nested details, and keeps verifying.

Its tables have one group, with the details `["sex", "sex * age"]`, `["age"]` and `["sex"]`. They disagree on age.
"""

import json
from pathlib import Path

import polars as pl
import pytest

import pipeline
from tests.samples import rewrite_parquet

FIXTURE = Path(__file__).with_name("version_3") / "adaptive"


def test_details_that_do_not_nest_may_disagree_only_in_version_3(tmp_path):
    assert any("across adaptive tables" in check for check in pipeline.verify(FIXTURE).checked)
    path = FIXTURE.copy(tmp_path / "public") / "manifest.json"
    manifest = json.loads(path.read_text())
    manifest["steps"][0]["adaptive"]["version"] = 4
    path.write_text(json.dumps(manifest))
    with pytest.raises(pipeline.VerificationError, match="in nation nation, detail age"):
        pipeline.verify(path.parent)


def test_nested_details_must_agree_in_version_3(tmp_path):
    public_directory = FIXTURE.copy(tmp_path / "public")
    changes = pl.Series([0, 1, -1])
    rewrite_parquet(
        public_directory, "tables/sexes.parquet", lambda frame: frame.with_columns(pl.col("count") + changes)
    )
    with pytest.raises(pipeline.VerificationError, match="in nation nation, detail sex"):
        pipeline.verify(public_directory)
