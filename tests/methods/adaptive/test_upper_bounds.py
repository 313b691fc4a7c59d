"""A pooled group is at most the protected total of its area."""

import polars as pl
import pytest

import pipeline
from tests.methods.adaptive.cases import PERSONS, create_config, run_release
from tests.samples import rewrite_parquet

SINGLE_CODE_PERSONS = PERSONS.filter(pl.col("hid") < 280).with_columns(code1=pl.lit("a"), code2=pl.lit(None, pl.String))


def create_noisy_config(unit, bounding_unit):
    config = create_config(
        "1", unit=unit, share="1/20", **({"details": [], "thresholds": []} if unit != "persons" else {})
    )
    config["tables"]["bound"] = {"query": "total", "unit": bounding_unit}
    config["invariants"] = {"exact": [{"query": "total", "level": "tract"}]}
    return config


UNITS = [("persons", "persons"), ("households", "households"), ("households", "persons")]


@pytest.mark.parametrize(("unit", "bounding_unit"), UNITS)
def test_no_group_exceeds_its_area(tmp_path, unit, bounding_unit):
    persons = SINGLE_CODE_PERSONS if unit == bounding_unit else SINGLE_CODE_PERSONS.filter(role="head")
    release = run_release(create_noisy_config(unit, bounding_unit), tmp_path / "out", persons)
    bounds = release.table("bound").select("level", "geocode", bound="count")
    totals = release.table("groups").filter(detail="total").cast({"level": bounds["level"].dtype})
    totals = totals.join(bounds, ["level", "geocode"], "left").fill_null(0)
    assert totals.filter(pl.col("count") > pl.col("bound")).is_empty()
    assert {"county", "tract"} <= set(totals.filter(pl.col("count") == pl.col("bound"))["level"])

    # Multiplying every count preserves additivity, non-negativity and the order of "alone" and "any".
    public_directory = release.public.copy(tmp_path / "public")
    rewrite_parquet(public_directory, "tables/groups.parquet", lambda rows: rows.with_columns(pl.col("count") * 10))
    with pytest.raises(pipeline.VerificationError, match=r"A \(alone\) in nation .* exceeds the published"):
        pipeline.verify(public_directory)
