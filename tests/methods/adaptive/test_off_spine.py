"""Counts of off-spine areas add up with those of the other published areas."""

import numpy as np
import polars as pl
import pytest

import pipeline
from pipeline.methods.adaptive.unions import TableUnions
from tests.methods.adaptive import cases
from tests.methods.adaptive.cases import create_config, generate_areas, generate_persons, run_release, score_release

# A district is 4 tracts, and a ward is 2 blocks in different tracts of one district. 2 zones are 3 tracts.
AREAS = cases.AREAS.with_columns(
    district=pl.format("d{}", pl.int_range(24) // 8),
    ward=pl.format("w{}", pl.int_range(24) // 4 * 2 + pl.int_range(24) % 2),
    zone=pl.format("z{}", pl.int_range(24) // 3),
)


def create_off_spine_config(first_levels, second_levels=None):
    """Return a config with the table "groups", and with `second_levels` also "other" and one of households."""
    config = create_config("6", levels=["nation", *first_levels], details=["sex"], thresholds=[30], share="1/20")
    config["geography"]["off_spine"] += ["district", "ward", "zone"]
    config["tables"]["sexes"] = {"query": "sex", "levels": ["place"]}
    if second_levels:
        config["data"] = {"household": "hid", "householder": {"role": "head"}}
        tables = config["protect"][0]["adaptive"]["tables"]
        tables["other"] = tables["groups"] | {"levels": ["nation", *second_levels]}
        tables["homes"] = {"groups": "list", "unit": "households", "levels": ["nation", "place"], "rho": "1/500"}
    return config


def compute_max_residual(rows):
    """Return how far the counts of any group and cell are from sums of real-valued counts of blocks."""
    residuals = []
    for _, cell in rows.group_by("group", "match", "sex"):
        blocks = [
            (AREAS[level] == code).to_numpy() if level != "nation" else np.ones(len(AREAS))
            for level, code in cell.select("level", "geocode").rows()
        ]
        matrix, counts = np.array(blocks, float), cell["count"].to_numpy()
        residuals.append(np.abs(matrix @ np.linalg.lstsq(matrix, counts)[0] - counts).max())
    return max(residuals)


@pytest.mark.parametrize(
    ("first_levels", "second_levels"),
    [
        (["county", "tract", "block", "place", "district"], None),
        (["county", "district", "ward"], None),
        (["tract", "zone"], None),
        (["place", "district"], ["block"]),
    ],
)
def test_all_published_counts_are_sums_of_the_same_blocks(tmp_path, first_levels, second_levels):
    release = run_release(create_off_spine_config(first_levels, second_levels), tmp_path, areas=AREAS)
    rows = pl.concat(release.table(name) for name in ("groups", "other")[: 1 + bool(second_levels)])
    assert set(rows.filter(detail="sex")["level"]) == {"nation", *first_levels, *(second_levels or ())}
    assert compute_max_residual(rows) < 1e-6
    assert any("off-spine areas add up" in check for check in pipeline.verify(release.public).checked)


@pytest.mark.parametrize(
    ("first_levels", "second_levels", "message"),
    [
        (["block", "place"], None, "groups: in place ., detail total, .* the sum of its areas by block"),
        (["tract", "zone"], None, "different sums by two levels in the region that has tract t.* and zone z"),
        (["district"], ["tract"], "groups and other: in district d."),
    ],
)
def test_verify_rejects_off_spine_counts_that_differ_from_their_sums_since_version_4(
    tmp_path, monkeypatch, first_levels, second_levels, message
):
    monkeypatch.setattr(TableUnions, "area_tree", None)
    config = create_off_spine_config(first_levels, second_levels)
    with pytest.raises(pipeline.VerificationError, match=message):
        run_release(config, tmp_path / "rejected", areas=AREAS)
    config["protect"][0]["adaptive"]["version"] = 3
    release = run_release(config, tmp_path / "accepted", areas=AREAS)
    assert release.manifest["steps"][0]["adaptive"]["version"] == 3


def test_off_spine_counts_keep_their_accuracy_and_the_table_its_coverage(tmp_path, monkeypatch):
    """A place is 9 blocks with little budget, so the sum of their own estimates has a much larger error."""
    areas = generate_areas(200).with_columns(place=pl.format("p{}", pl.int_range(400) // 9))
    persons, errors = generate_persons(areas, 5000), []
    levels = {"nation": {"rho": "1/2"}, "tract": {"rho": "1/10"}, "block": {"rho": "1/10"}, "place": {"rho": "1/2"}}
    config = create_config("10", levels=levels, share=None, details=["sex"], thresholds=[100])
    for version in (4, 3):
        config["protect"][0]["adaptive"]["version"] = version
        run_release(config, tmp_path / str(version), persons, areas)
        errors.append(score_release(tmp_path / str(version), persons, areas, level="place")["mae"])
        monkeypatch.setattr(TableUnions, "area_tree", None)
    assert errors[0] < 1.1 * errors[1]
    assert 88 <= score_release(tmp_path / "4", persons, areas)["margin_coverage"] <= 93
