"""The check of nulls, when the tables are read in many chunks."""

import numpy as np
import polars as pl
import pytest

import pipeline
from pipeline.verification import suppression
from tests.methods.suppress.test_pattern import run_suppression
from tests.samples import rewrite_parquet


@pytest.mark.parametrize(
    ("count", "message"), [(None, "a null at town 6 can be derived"), (51, "not the sum of its cells at town 6")]
)
def test_a_defect_in_a_later_chunk_is_located(tmp_path, monkeypatch, count, message):
    monkeypatch.setattr(suppression, "_CHUNK_CELLS", 4)
    counts = np.full((8, 3), 50)
    counts[0, 0] = 1
    public = run_suppression(tmp_path, counts).public
    change = pl.when(level="town", geocode="6", axis_1="1").then(count).otherwise("count")
    rewrite_parquet(public, "tables/t.parquet", lambda frame: frame.with_columns(count=change))
    with pytest.raises(pipeline.VerificationError, match=message):
        pipeline.verify(public)
