"""Files of format version 1 remain readable: configs, releases, ledgers, studies, replicates and secrets."""

import json
import shutil
from fractions import Fraction
from pathlib import Path

import polars as pl
import pytest

import pipeline
from pipeline.privacy.guarantee import Guarantee, convert_epsilon_to_rho
from tests.compatibility.write_fixtures import CONFIGS, DIRECTORY_PLACEHOLDER, TEXT_SUFFIXES
from tests.samples import read_all_tables

FIXTURES = Path(__file__).with_name("version_1")


@pytest.fixture
def stored(tmp_path):
    directory = shutil.copytree(FIXTURES, tmp_path / "stored")
    for path in directory.rglob("*"):
        if path.suffix in TEXT_SUFFIXES and "public" not in path.relative_to(directory).parts:
            path.write_text(path.read_text().replace(DIRECTORY_PLACEHOLDER, str(directory)))
    return directory


@pytest.mark.parametrize("name", CONFIGS)
def test_release_verifies_exports_and_reports(stored, name):
    directory = stored / "releases" / name
    assert pipeline.verify(directory).publishable
    release = pipeline.Release.open(directory)
    assert release.manifest == json.loads((release.public / "manifest.json").read_text())
    for table_name in release.table_names:
        assert release.table(table_name).equals(pl.read_parquet(release.public / "tables" / f"{table_name}.parquet"))
    exported_names = {path.stem for path in pipeline.export(directory, stored / "export", "csv")}
    assert exported_names >= set(release.table_names)
    assert len(pipeline.report(directory).rows.filter(metric="mae"))


@pytest.mark.parametrize("name", CONFIGS)
def test_config_has_the_stored_method_and_guarantee(stored, name):
    manifest = pipeline.Release.open(stored / "releases" / name).manifest
    config = stored / f"{name}.toml"
    if name == "housing":  # its budget is an epsilon, which version 1 converted as this setting does
        config.write_text(config.read_text() + 'accounting = "zcdp"\n')
    plan = pipeline.plan(config)
    assert plan.method == manifest["method"]
    assert (plan.guarantee and str(plan.guarantee.rho)) == (manifest["guarantee"] and manifest["guarantee"]["rho"])


@pytest.mark.parametrize("name", ["topdown", "housing"])
def test_stored_measurements_can_be_reestimated(stored, name):
    original = pipeline.Release.open(stored / "releases" / name)
    estimated = pipeline.estimate(original.public, stored / "estimated")
    assert estimated.manifest["guarantee"] == original.manifest["guarantee"]
    expected, actual = (release.table("population")["count"] for release in (original, estimated))
    assert (expected - actual).abs().max() <= 2  # the estimator may change, and the measurements may not
    unbiased = pipeline.query(original.public, level="district").join(original.table("population"), "geocode")
    assert len(unbiased) == 6
    assert ((unbiased["estimate"] - unbiased["count"]).abs() <= 3 * unbiased["standard_error"]).all()


@pytest.mark.parametrize("name", ["topdown", "housing", "noise", "cellkey", "random_round"])
def test_run_on_a_finished_release_only_verifies_it(stored, name):
    release = pipeline.run(stored / f"{name}.toml", stored / "releases" / name)
    assert release.manifest["product"] == "tallyveil 0.1.0"


def test_check_accepts_a_finished_release_with_a_budget_in_epsilon(stored):
    preflight = pipeline.check(stored / "housing.toml", stored / "releases/housing")
    assert not preflight.faults
    assert "rho = 0.1852754 (zCDP), so epsilon = 4 " in str(preflight)


def test_a_linked_release_keeps_the_zcdp_conversion(stored):
    config, delta = stored / "linked.toml", Fraction(1, 10**10)
    config.write_text(config.read_text().replace('rho = "1/2"', 'epsilon = "4"'))
    assert pipeline.plan(config).guarantee == Guarantee(1 + convert_epsilon_to_rho(Fraction(4), delta), delta)


def test_a_finished_release_is_refused_for_another_epsilon(stored):
    config = stored / "housing.toml"
    config.write_text(config.read_text().replace('epsilon = "4"', 'epsilon = "5"'))
    with pytest.raises(pipeline.InputError, match="holds a finished run with another plan"):
        pipeline.run(config, stored / "releases/housing")


def test_verification_does_not_depend_on_wording(stored, monkeypatch):
    statement = Guarantee.__str__
    monkeypatch.setattr(Guarantee, "__str__", lambda self: statement(self).replace("between", "for any two"))
    assert pipeline.verify(stored / "releases/topdown").publishable
    path = stored / "releases/topdown/public/manifest.json"
    path.write_text(path.read_text().replace("rho = 1 (", "rho = 0.1 ("))
    with pytest.raises(pipeline.VerificationError, match="its guarantee does not follow"):
        pipeline.verify(path.parent)


def test_secret_gives_the_same_cell_keys(stored):
    release = pipeline.run(stored / "cellkey.toml", stored / "rerun")
    assert read_all_tables(release) == read_all_tables(pipeline.Release.open(stored / "releases/cellkey"))


def test_ledger_keeps_its_releases_and_charges_them(stored):
    ledger, config = stored / "ledger.json", stored / "noise.toml"
    initial_spending = pipeline.spending(ledger)
    assert [Path(directory).name for directory in initial_spending["out"]] == ["topdown", "linked", "housing", "noise"]
    assert initial_spending["rho"].gather([0, 1, 3]).to_list() == ["1", "0.5", "2"]
    config.write_text(config.read_text().replace('total_rho = "20"', 'total_rho = "6"'))
    pipeline.run(config, stored / "second", ledger=ledger)
    assert pipeline.spending(ledger)[:4].equals(initial_spending)
    with pytest.raises(pipeline.InputError, match="total_rho"):
        pipeline.run(config, stored / "third", ledger=ledger)


def test_replicates_open(stored):
    replicates = pipeline.Replicates.open(stored / "replicates")
    assert replicates.count == 3
    assert replicates.table("sex_age", 0).equals(pipeline.Release.open(stored / "releases/topdown").table("sex_age"))
    estimate, lower, upper = replicates.interval(
        "population", lambda table: table.filter(geocode="D1")["count"].item(), uncalibrated=True
    )
    assert lower <= estimate <= upper


def test_study_resumes_with_its_seed(stored):
    runs = stored / "study/confidential/runs"
    stored_rows = pl.concat(pl.read_parquet(path) for path in runs.glob("*-[12].parquet"))
    rows = pipeline.compare(stored / "study.toml", stored / "study").rows.filter(scenario="Rounding", metric="mae")
    assert len(rows)
    assert rows.join(stored_rows, stored_rows.columns, "anti", nulls_equal=True).is_empty()
