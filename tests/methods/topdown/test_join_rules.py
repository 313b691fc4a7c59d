"""A join's members follow the rules of their households, also where the local search finds no solution."""

import json
from unittest.mock import patch

import polars as pl
import pytest

import pipeline
from invariants import repair
from invariants.solver_limits import TIME_LIMIT_VARIABLE, SolverLimitError
from pipeline.certificate.page import render_certificate
from pipeline.estimation.joins import members
from pipeline.storage.manifest import read_manifest
from tests.methods.topdown.test_households import CONFIG, LEVELS, run
from tests.samples import rewrite_parquet, update_checksums

TABLES = {
    "members": {"query": "couple * has_child * role * age", "levels": ["town"]},
    "households": {"query": "couple * has_child * head_age * size", "unit": "households"},
}
STEP = {"method": "topdown", "rho": "0.1", "levels": LEVELS, "households": {"levels": LEVELS}}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    with patch.object(members, "search_moves") as search:
        result = run(CONFIG | {"tables": TABLES, "protect": [STEP]}, tmp_path_factory.mktemp("rules"))
    search.assert_called()
    return result


def test_each_couple_has_one_partner(release):
    def sum_counts(name, **filters):
        rows = release.table(name).filter(level="town", **filters)
        return sorted(rows.group_by("geocode", "couple", "has_child").agg(pl.sum("count")).rows())

    assert sum_counts("members", role="partner") == sum_counts("households", couple="yes") != []
    condition = "in each cell of households of a join, couple agrees with the persons with role = partner"
    assert condition in pipeline.verify(release.public).checked


def test_verify_rejects_children_in_the_wrong_households_unless_the_manifest_makes_no_claim(release, tmp_path):
    def exchange_ages(frame):
        """A child takes the place of an adult without children, which keeps the margins of the join."""
        keys = ["geocode", "couple", "role"]
        children = frame.filter(has_child="yes", age="child", role="other")
        pair = children.join(frame.filter(has_child="no", age="adult"), keys, "semi", maintain_order="left").head(1)
        changes = [("yes", "child", -1), ("yes", "adult", 1), ("no", "adult", -1), ("no", "child", 1)]
        rows = [
            pair.with_columns(has_child=pl.lit(flag), age=pl.lit(age), count=pl.lit(change, frame["count"].dtype))
            for flag, age, change in changes
        ]
        sums = pl.concat([frame, *rows]).group_by(frame.columns[:-1]).sum().filter(pl.col("count") > 0)
        schema = release.manifest["schema"]
        return sums.sort(
            "geocode", *(pl.col(name).cast(pl.Enum(schema[name]["values"])) for name in frame.columns[2:-1])
        )

    rewrite_parquet(public := release.public.copy(tmp_path / "public"), "tables/members.parquet", exchange_ages)
    with pytest.raises(pipeline.VerificationError, match=r"town t.*violate the condition: has_child agrees"):
        pipeline.verify(public)
    manifest = json.loads((path := public / "manifest.json").read_text())
    del manifest["steps"][0]["joins_version"]
    path.write_text(json.dumps(manifest))
    (public / "certificate.html").write_bytes(render_certificate(read_manifest(public)))
    update_checksums(public)
    assert not any("of a join" in check for check in pipeline.verify(public).checked)


def test_a_cp_sat_timeout_names_the_join_and_resumes_with_a_note_on_unproven_repairs(release, tmp_path, monkeypatch):
    def solve_without_proof(*arguments):
        return repair.solve_near_optimum(*arguments)[0], False

    config = CONFIG | {"tables": TABLES, "protect": [STEP]}
    monkeypatch.setattr(members, "search_moves", lambda *_: None)
    with monkeypatch.context() as context:
        context.setattr(members, "read_time_limit", lambda: 1e-12)
        context.setattr(repair, "_OPTIMALITY_TIME_LIMIT", 0.0)
        with pytest.raises(SolverLimitError, match=rf"the joins members in town t.*on members.*{TIME_LIMIT_VARIABLE}"):
            run(config, tmp_path)
    monkeypatch.setattr(members, "solve_near_optimum", solve_without_proof)
    resumed = run(config, tmp_path)
    assert resumed.manifest["checksums"] == release.manifest["checksums"]
    assert "rules on members with a change that is near" in (tmp_path / "confidential/notes.txt").read_text()
