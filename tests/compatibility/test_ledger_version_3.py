"""Entries before ledger format 4 lack their relations, which are read once from the manifests of their releases."""

import json
import shutil
from pathlib import Path

import pytest

import pipeline
from tests.compatibility.write_fixtures import DIRECTORY_PLACEHOLDER
from tests.storage.test_relations import CELL_KEY, SWAP, ZERO, create_config, publish_release


@pytest.fixture
def ledger(tmp_path):
    path = shutil.copytree(Path(__file__).with_name("ledger_version_3"), tmp_path / "stored") / "ledger.json"
    path.write_text(path.read_text().replace(DIRECTORY_PLACEHOLDER, str(path.parent)))
    assert json.loads(path.read_text())["format_version"] == 3
    return path


def test_the_relations_are_recovered_and_then_stay_in_the_ledger(ledger, tmp_path):
    with pytest.raises(pipeline.InputError, match=r"stated invariants\.zero"):
        publish_release(tmp_path / "second", create_config("married"), ledger=ledger)
    assert publish_release(tmp_path / "second", create_config("young", ZERO), ledger=ledger).publishable
    stored = json.loads(ledger.read_text())
    first, second = (entry["protection"] for entry in stored["releases"])
    assert stored["format_version"] == 4
    assert all(first[key] == second[key] for key in ("relations", "published_marginals", "secret"))


def test_without_the_manifest_only_a_release_that_adds_no_exact_table_or_relation_is_accepted(ledger, tmp_path):
    shutil.rmtree(ledger.with_name("release"))
    with pytest.raises(pipeline.InputError, match=r'older than ledger format 4.*Set the entry\'s "out"'):
        publish_release(tmp_path / "second", create_config("married"), ledger=ledger)
    config = create_config("married", steps=[SWAP, CELL_KEY])
    assert publish_release(tmp_path / "second", config, ledger=ledger).publishable
