"""Solvers that stop early, and invariants that are too large for them."""

import numpy as np
import polars as pl
import pytest
from scipy import sparse

import pipeline
from invariants import implied, repair
from invariants.programs import solve_linear_program
from invariants.solver_limits import TIME_LIMIT_VARIABLE, SolverLimitError
from pipeline.estimation import fit, sibling_group, tree
from pipeline.estimation.prior.posterior import Posterior
from pipeline.release import runner
from pipeline.release.inputs import ReleaseInputs
from pipeline.release.resources import ResourceEstimate
from tests.samples import read_all_tables

BLOCK_COUNT = 12
AREAS = pl.DataFrame({"block": range(BLOCK_COUNT), "units": 1}).with_columns(county=pl.col("block") % 2)
CELLS = AREAS.select("block").join(pl.DataFrame({"tenure": [0, 0, 0, 1, 1, 1], "age": [0, 1, 2] * 2}), how="cross")
COUNTS = CELLS.with_columns(count=np.random.default_rng(0).integers(1, 4, len(CELLS)))
TENURE_BOUND = {"where": {"tenure": [1]}, "units": "units", "per_unit": [3, 9]}
AGE_BOUND = {"where": {"age": [0]}, "units": "units", "per_unit": [2, 6]}
EXACT_AGES = {"exact": [{"level": "block", "query": "age"}], "bound": [TENURE_BOUND]}


def create_config(invariants, estimator="bayes"):
    return {
        "data": {"count": "count"},
        "geography": {"levels": ["county", "block"]},
        "attributes": {"tenure": {"values": [0, 1]}, "age": {"values": [0, 1, 2]}},
        "invariants": invariants,
        "tables": {"cells": "tenure * age"},
        "protect": [{"method": "topdown", "rho": "0.1", "estimator": estimator}],
    }


def run_release(output_directory, invariants, estimator="bayes"):
    return pipeline.run(create_config(invariants, estimator), output_directory, data=COUNTS, geography=AREAS, seed=1)


def test_a_cp_sat_timeout_names_area_and_invariants_and_resumes_with_the_same_noise(tmp_path, monkeypatch):
    monkeypatch.setattr(repair, "_OPTIMALITY_TIME_LIMIT", 0.0)
    expected = read_all_tables(run_release(tmp_path / "expected", EXACT_AGES))
    monkeypatch.setenv(TIME_LIMIT_VARIABLE, "1e-12")
    with pytest.raises(SolverLimitError, match=rf"root area nation \(invariants: .*age.*tenure.*{TIME_LIMIT_VARIABLE}"):
        run_release(tmp_path / "resumed", EXACT_AGES)
    assert not (tmp_path / "resumed/public").exists()
    monkeypatch.setenv(TIME_LIMIT_VARIABLE, "50")
    assert read_all_tables(run_release(tmp_path / "resumed", EXACT_AGES)) == expected
    log = pl.read_ndjson(tmp_path / "resumed/confidential/log.jsonl")
    assert log.filter(event="solver limits")["deterministic_time_limit"].to_list() == [1e-12, 50]


def test_a_fit_that_is_far_from_convergence_stops_the_run(town, cli, monkeypatch):
    monkeypatch.setenv(fit.ITERATION_LIMIT_VARIABLE, "1")
    exit_status, output = cli("run", town.config, "--out", town.output_directory, "--seed", 1)
    assert exit_status == 1
    assert "did not converge within 1 iterations" in output
    monkeypatch.delenv(fit.ITERATION_LIMIT_VARIABLE)
    assert read_all_tables(town.run()) == read_all_tables(town.run("expected"))


def test_a_fit_that_is_near_convergence_leaves_a_note(tmp_path, monkeypatch):
    monkeypatch.setattr(fit, "TOLERANCE", -1.0)
    notes = run_release(tmp_path, {}, "pooled").notes
    assert len(notes) == 3
    assert notes[2].startswith("level block, 2 sibling group(s), first the children of county 0: the fit missed")


@pytest.mark.parametrize(
    ("target", "name", "value", "expected_text"),
    [
        (Posterior, "compute_means", lambda *_: None, "did not converge"),
        (sibling_group, "MAX_PRIOR_CELLS", 0, "too many nonzero cells"),
        (tree, "has_biased_totals", lambda *_: True, "would bias the totals"),
    ],
)
def test_a_fit_without_the_prior_leaves_a_note_that_survives_a_resume(
    tmp_path, monkeypatch, target, name, value, expected_text
):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(target, name, value)
        patch.setattr(runner, "write_release", interrupt)
        run_release(tmp_path, {})
    assert [expected_text in note for note in run_release(tmp_path, {}).notes] == [True, True]


@pytest.mark.parametrize("text", ["0", "-1", "inf", "nan", "ten"])
def test_plan_rejects_an_invalid_time_limit(monkeypatch, text):
    monkeypatch.setenv(TIME_LIMIT_VARIABLE, text)
    with pytest.raises(pipeline.InputError, match=f"{TIME_LIMIT_VARIABLE} must be a positive, finite number"):
        pipeline.plan(create_config({}), geography=AREAS)


@pytest.mark.parametrize("integer_count", [0, 60])
def test_solve_linear_program_distinguishes_a_timeout_from_infeasibility(monkeypatch, integer_count):
    generator = np.random.default_rng(0)
    matrix = sparse.csr_matrix(generator.integers(1, 9, (20, 60)).astype(float))
    cost, lower, upper = generator.random(60), np.zeros(60), np.full(60, 2.0)
    assert solve_linear_program(cost, matrix, np.full(20, -1.0), lower, upper, integer_count) is None
    monkeypatch.setenv(TIME_LIMIT_VARIABLE, "1e-9")
    with pytest.raises(SolverLimitError, match=TIME_LIMIT_VARIABLE):
        solve_linear_program(cost, matrix, matrix @ np.ones(60), lower, upper, integer_count)


@pytest.mark.parametrize(
    ("invariants", "expected_message"),
    [
        ({"bound": [TENURE_BOUND, AGE_BOUND]}, "unknowns"),
        ({"bound": [TENURE_BOUND, AGE_BOUND], "exact": [{"level": "county", "query": "total"}]}, "unknowns"),
        ({"zero": [{"where": {"tenure": [0]}}, {"where": {"tenure": [1]}}]}, "rule out every cell"),
    ],
)
def test_plan_rejects_invariants_that_fail_for_any_records(monkeypatch, invariants, expected_message):
    monkeypatch.setattr(implied, "MAX_LOOKAHEAD", 20)
    with pytest.raises(pipeline.InputError, match=expected_message):
        pipeline.plan(create_config(invariants), geography=AREAS)


def test_plan_warns_of_invariants_that_fail_for_some_records(tmp_path, monkeypatch):
    def has_warning(invariants):
        return any("unknowns" in line for line in pipeline.plan(create_config(invariants), geography=AREAS).warnings)

    assert not has_warning(EXACT_AGES)
    monkeypatch.setattr(implied, "MAX_LOOKAHEAD", 20)
    assert has_warning(EXACT_AGES)
    assert not has_warning({"exact": EXACT_AGES["exact"]})
    with pytest.raises(pipeline.InputError, match="unknowns"):
        run_release(tmp_path, EXACT_AGES)


def test_the_memory_estimate_covers_a_large_sibling_group():
    """A run with 100,000 siblings and 8 cells has a measured peak of 588 MiB."""
    config = create_config({}) | {"geography": {"levels": ["block"]}}
    config["attributes"]["age"] = {"values": [0, 1, 2, 3]}
    areas = pl.DataFrame({"block": range(100_000)})
    assert 588 < ResourceEstimate(ReleaseInputs.from_config(config, areas), None).base_memory / 2**20 < 800
