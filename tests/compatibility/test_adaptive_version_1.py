"""A release whose adaptive tables have no `version` states no relations between groups, and keeps verifying."""

import json
from pathlib import Path

import pytest

import pipeline

FIXTURE = Path(__file__).with_name("version_2") / "adaptive"


def test_groups_that_contradict_each_other_verify_only_without_the_claim(tmp_path):
    assert not any("disjoint groups" in check for check in pipeline.verify(FIXTURE).checked)
    assert len(pipeline.query(FIXTURE, "groups")) == 3
    path = FIXTURE.copy(tmp_path / "public") / "manifest.json"
    manifest = json.loads(path.read_text())
    manifest["steps"][0]["adaptive"]["version"] = 2
    path.write_text(json.dumps(manifest))
    with pytest.raises(pipeline.VerificationError, match=r"tables/groups\.parquet: in nation .* ab \(any\)"):
        pipeline.verify(path.parent)
