"""Suppression in shards of a few base cells, against the independent auditor."""

from dataclasses import replace
from random import Random

import pytest

import pipeline
from pipeline.methods.suppress import shards
from tests.disclosure.auditor import audit_release, read_publication
from tests.disclosure.cells import AtomSpace
from tests.disclosure.scenarios import draw_scenario


@pytest.mark.parametrize("seed", range(3))
def test_sharded_release_discloses_nothing_and_does_not_depend_on_row_order(tmp_path, monkeypatch, seed):
    shard_indices, create_shard = set(), shards.Shards.create_shard

    def record_shard(self, index):
        shard_indices.add(index)
        return create_shard(self, index)

    monkeypatch.setattr(shards.Shards, "create_shard", record_shard)
    monkeypatch.setattr(shards, "SHARD_SIZE", 3)
    monkeypatch.setattr(shards, "_CHUNK_ROWS", 16)
    monkeypatch.setattr(shards, "_PARTNER_SHARE", 3 * (seed % 2))
    scenario = draw_scenario("suppress", Random(seed))
    scenario.steps[-1].pop("magnitude", None)
    release, reversed_release = (
        pipeline.run(
            replace(scenario, persons=persons).write_inputs(tmp_path / name), tmp_path / f"{name}-output", seed=0
        )
        for name, persons in {"forward": scenario.persons, "reversed": scenario.persons[::-1]}.items()
    )
    space = AtomSpace(scenario)
    assert len(shard_indices) > 1
    assert list(audit_release(scenario, space, read_publication(scenario, space, release.public))) == []
    assert all(release.table(name).equals(reversed_release.table(name)) for name in scenario.tables)
