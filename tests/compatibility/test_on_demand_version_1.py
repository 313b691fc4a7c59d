"""A store of format version 1 and a ledger of format version 2, from `write_on_demand_fixture`, still serve."""

import json
import shutil
from pathlib import Path

import pytest

import pipeline
from pipeline.storage.ledger import Ledger
from tests.compatibility.write_on_demand_fixture import STEP, TABLES
from tests.hypercubes import create_config

FIXTURE = Path(__file__).parent / "on_demand_version_1"


@pytest.fixture
def stored(tmp_path):
    directory = shutil.copytree(FIXTURE, tmp_path / "stored")
    assert json.loads((directory / "ledger.json").read_text())["format_version"] == 2
    assert json.loads((directory / "release/confidential/on_demand/state.json").read_text())["format_version"] == 1
    return directory


def test_a_request_has_the_same_answer_and_keeps_the_ledger_and_the_history(stored):
    release, ledger = stored / "release", stored / "ledger.json"
    expected_entries = Ledger(ledger).read_entries()
    assert pipeline.verify(release).publishable
    with pytest.raises(pipeline.InputError, match="sex has been published by town"):
        pipeline.request_table(release, "sex", level="grid", ledger=ledger)
    answer = pipeline.request_table(release, "sex", level="town", out=stored / "repeat", ledger=ledger)
    assert answer.path.read_bytes() == (stored / "answer/table.csv").read_bytes()
    assert [entry.model_copy(update={"views": ()}) for entry in Ledger(ledger).read_entries()] == expected_entries


def test_the_ledger_recognises_the_dataset(stored, tmp_path):
    config = create_config(tmp_path, TABLES, [STEP | {"max_noise": 3}], has_grid=True)
    with pytest.raises(pipeline.InputError, match="other perturbation table"):
        pipeline.run(config, tmp_path / "refused", ledger=stored / "ledger.json")
    pipeline.run(config | {"protect": [STEP]}, tmp_path / "further", ledger=stored / "ledger.json")
    assert len(pipeline.spending(stored / "ledger.json")) == 3


def test_a_damaged_array_is_detected(stored):
    path = stored / "release/confidential/on_demand/2.bin"
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(pipeline.InputError, match="is damaged"):
        pipeline.request_table(stored / "release", "sex", ledger=stored / "ledger.json")
