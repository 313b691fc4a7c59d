"""A release whose `split_sample` has no `dither` in the manifest was made without one, and is estimated as such.

`undithered_split_sample/` is the public/ directory that `run_release` wrote before that key existed.
"""

from pathlib import Path

import polars as pl
import pytest

import pipeline
from pipeline.methods.microdata.split_sample import SplitSample, _ShiftedBands

FIXTURE = Path(__file__).with_name("undithered_split_sample")
PERSONS = pl.DataFrame({"town": "t", "pay": [100 * (index % 5) for index in range(3000)]})  # heaped on band edges


def run_release(output_directory, seed=1, **settings):
    config = {
        "geography": {"levels": ["town"]},
        "attributes": {"sex": {"values": [1, 2]}},
        "amounts": {"pay": {}},
        "tables": {"total": "total"},
        "output": {"public_use": ["pay"]},
        "protect": [{"method": "split_sample", "amounts": {"pay": {"width": 400, "splits": 4, **settings}}}],
    }
    areas = pl.DataFrame({"town": ["t"]})
    return pipeline.run(config, output_directory, data=PERSONS.with_columns(sex=1), geography=areas, seed=seed)


def test_stored_release_verifies_and_its_interval_allows_for_heaping():
    pipeline.verify(FIXTURE)
    mean = pipeline.fit_regression(FIXTURE, "pay ~ 1", confidence=0.99).rows.row(0, named=True)
    assert mean["estimate"] == pytest.approx(249.5, abs=10)
    assert 180 < mean["low"] < 200
    share = pipeline.estimate_distribution(FIXTURE, "pay", [200]).rows["estimate"].item()
    assert share == pytest.approx(0.4, abs=0.05)


def test_dither_false_repeats_the_stored_release(tmp_path):
    expected = pl.read_parquet(FIXTURE / "public_use.parquet")
    assert run_release(tmp_path, dither=False).public_use()["pay"].equals(expected["pay"])
    assert (expected["pay"].min(), expected["pay"].max()) == (0 - 100, 400 + 200)  # each band contains its amount


def test_run_accepts_a_finished_release_without_the_key(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(SplitSample, "get_public_settings", lambda _: {"amounts": {"pay": {"width": 400.0, "splits": 4}}})
        manifest = run_release(tmp_path).manifest
    assert run_release(tmp_path).manifest == manifest


def test_certificate_mentions_only_a_dither_that_was_applied(tmp_path):
    assert "can leave its band" in run_release(tmp_path).certificate.read_text()
    assert "can leave its band" not in (FIXTURE / "certificate.html").read_text()


def test_ledger_refuses_a_dithered_release_after_one_without_the_key(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_ShiftedBands, "add_dither", lambda _, units, draws: units)
        run_release(tmp_path / "first", seed=None)
    with pytest.raises(pipeline.InputError, match="protected records that differ in"):
        run_release(tmp_path / "second", seed=None)
    assert not (tmp_path / "second/public").exists()
