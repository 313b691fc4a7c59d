"""Small count rounding leaves no small inner cell, and changes the published cells little."""

import polars as pl
import pytest

import pipeline
from benchmarks.european import compute_deviations
from tests.hypercubes import create_config, generate_persons, read_cells
from tests.samples import rewrite_parquet

ROUND = {"method": "small_count_round"}
TABLES = {"t": {"query": "sex * age * job", "margins": True, "levels": ["nation", "town"], "zeros": True}}


@pytest.mark.parametrize("base", [3, 5])
def test_only_small_inner_cells_change_without_adjust_large(tmp_path, base):
    config = create_config(tmp_path, TABLES, [ROUND | {"base": base, "adjust_large": False}])
    rows = pipeline.run(config, tmp_path / "out", seed=0).table("t").filter(level="town")
    true = read_cells(generate_persons().group_by("town", "sex", "age", "job").len())
    pairs = {(true.get(key, 0), count) for key, count in read_cells(rows).items() if "Total" not in key}
    assert {count for true_count, count in pairs if 0 < true_count < base} == {0, base}
    assert all(count == true_count for true_count, count in pairs if not 0 < true_count < base)


def test_verify_detects_a_small_count(tmp_path):
    release = pipeline.run(
        create_config(tmp_path, {"t": {"query": "sex", "levels": ["town"]}}, [ROUND]), tmp_path / "out", seed=0
    )
    rewrite_parquet(release.public, "tables/t.parquet", lambda frame: frame.with_columns(count=pl.lit(2, pl.Int64)))
    with pytest.raises(pipeline.VerificationError, match="a small count is shown"):
        pipeline.verify(release.public)


def test_larger_cells_compensate_so_that_margins_change_less(tmp_path):
    configs = [create_config(tmp_path, TABLES, [ROUND | {"adjust_large": flag}]) for flag in (True, False)]
    (adjusted, _), (unadjusted, _) = (compute_deviations(config, seed=0) for config in configs)
    assert max(adjusted.max(), unadjusted.max()) <= 3
    assert adjusted.mean() < unadjusted.mean()
