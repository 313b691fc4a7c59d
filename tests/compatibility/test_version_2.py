"""Manifests of format version 2, which state the epsilon of the privacy loss distribution, keep verifying.

`version_2/` has the public/ directories that the `run_` functions wrote with the first tallyveil of that format.
"""

import json
import shutil
from fractions import Fraction
from pathlib import Path

import polars as pl
import pytest

import pipeline
from pipeline.privacy import accountant
from pipeline.privacy.guarantee import Guarantee
from pipeline.privacy.loss_distribution import compute_pld_epsilon
from pipeline.storage.manifest import StoredGuarantee

FIXTURES = Path(__file__).with_name("version_2")
METHODS = ("topdown", "noise")


def run_release(method, output_directory):
    config = {
        "geography": {"code": "geoid", "levels": {"county": 1, "block": 2}},
        "attributes": {"sex": {"values": [1, 2]}},
        "tables": {"sex": "sex"},
        "protect": [{"method": method, "epsilon": 8, "magnitude": "income", "clamp": [-10, 90]}],
    }
    areas = pl.DataFrame({"geoid": ["11", "12", "21"]})
    persons = pl.DataFrame({"geoid": ["11", "12", "21"] * 4, "sex": [1, 2] * 6, "income": range(12)})
    return pipeline.run(config, output_directory, data=persons, geography=areas, seed=1)


def run_household_release(output_directory, **settings):
    levels = {name: {"weight": 1} for name in ("nation", "town")}
    step = {"method": "topdown", "rho": 1, "publish_measurements": True, "levels": levels, **settings}
    config = {
        "data": {"household": "hid"},
        "geography": {"levels": ["town"]},
        "attributes": {"size": {"derive": "household_size", "bins": [1, 2, 3]}},
        "tables": {"persons": "total", "size": {"query": "size", "unit": "households"}},
        "protect": [step | {"households": {"levels": levels}}],
    }
    persons = pl.DataFrame({"hid": [index % 40 for index in range(70)], "town": ["a", "b"] * 35})
    return pipeline.run(config, output_directory, data=persons, geography=pl.DataFrame({"town": ["a", "b"]}), seed=1)


def test_a_release_of_households_without_household_sensitivity_has_the_uniform_one(tmp_path):
    stored, repeated = FIXTURES / "households", run_household_release(tmp_path / "new", household_sensitivity="uniform")
    assert pipeline.verify(stored).checked
    estimates = [pipeline.query(public, unit="households") for public in (stored, repeated.public)]
    assert estimates[0].equals(estimates[1])
    assert pipeline.estimate(stored, tmp_path / "again").manifest["guarantee"] == repeated.manifest["guarantee"]


def scale_pld_epsilon(monkeypatch, factor):
    monkeypatch.setattr(accountant, "compute_pld_epsilon", lambda *arguments: compute_pld_epsilon(*arguments) * factor)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("factor", [1, 1 - 3e-8, 1 + 3e-8])
def test_release_verifies_despite_floating_point_error(monkeypatch, method, factor):
    scale_pld_epsilon(monkeypatch, factor)
    assert pipeline.verify(FIXTURES / method).checked


@pytest.mark.parametrize("method", METHODS)
def test_run_on_a_finished_release_only_verifies_it_despite_floating_point_error(tmp_path, monkeypatch, method):
    manifest = run_release(method, tmp_path).manifest
    assert (manifest["format_version"], manifest["guarantee"]["accounting"]) == (3, "pld")
    assert manifest["steps"][0]["rho"] == manifest["guarantee"]["rho"]
    scale_pld_epsilon(monkeypatch, 1 + 3e-8)
    assert run_release(method, tmp_path).manifest == manifest


def understate_epsilon(manifest):
    stored = StoredGuarantee.model_validate(manifest["guarantee"])
    guarantee = Guarantee(stored.rho, stored.delta, pld_epsilon=Fraction(stored.epsilon) * Fraction("0.999999"))
    manifest["guarantee"] = StoredGuarantee.from_guarantee(guarantee).model_dump(mode="json")


def understate_statement(manifest):
    manifest["guarantee"]["statement"] = manifest["guarantee"]["statement"].replace("epsilon = 7", "epsilon = 6")


@pytest.mark.parametrize(
    "edit_manifest",
    [
        understate_epsilon,
        understate_statement,
        lambda manifest: manifest["guarantee"].pop("accounting"),
        lambda manifest: manifest["guarantee"].update(delta="1e-12"),
        lambda manifest: manifest.update(format_version=1),
    ],
)
def test_an_edited_guarantee_fails_verification(tmp_path, edit_manifest):
    path = shutil.copytree(FIXTURES / "topdown", tmp_path / "public") / "manifest.json"
    edit_manifest(manifest := json.loads(path.read_text()))
    path.write_text(json.dumps(manifest))
    with pytest.raises(pipeline.VerificationError, match="its guarantee does not follow"):
        pipeline.verify(path.parent)
