"""The joint fit makes perturbed tables add up. `run` verifies their additivity and invariants from the files."""

import numpy as np
import polars as pl
import pytest

import pipeline
from pipeline.metrics.ground_truth import GroundTruth
from pipeline.release.inputs import ReleaseInputs
from tests.hypercubes import AREAS, CELL_KEY, SWAP, create_config, generate_persons, read_cells

ADDITIVE = CELL_KEY | {"additive": True}
TABLES = {
    "cube": {"query": "sex * age * job", "subtotals": True, "levels": ["nation", "region"], "zeros": True},
    "towns": {"query": "sex * half", "margins": True, "levels": ["region", "town"], "zeros": True},
    "workers": {"query": "sex", "where": {"job": "yes"}, "levels": ["grid"], "zeros": True},
    "homes": {"query": "tenure", "unit": "households", "margins": True, "zeros": True},
}
INVARIANTS = {
    "exact": [{"level": "town", "query": "total"}, {"level": "nation", "query": "sex"}],
    "zero": [{"where": {"band": "0-1", "job": "yes"}}],
}


@pytest.mark.parametrize("invariants", [{}, INVARIANTS], ids=["no invariants", "invariants"])
def test_fitted_tables_add_up_and_are_closer_to_the_true_ones(tmp_path, invariants):
    def run_steps(name, steps):
        config = create_config(tmp_path, TABLES, steps, has_grid=True, invariants=invariants if name == "fit" else {})
        release = pipeline.run(config, tmp_path / name, seed=0)
        return release, pl.concat(release.table(table)["count"] for table in TABLES).to_numpy()

    release, fitted = run_steps("fit", [ADDITIVE])
    _, perturbed = run_steps("perturbed", [CELL_KEY])
    inputs = ReleaseInputs.from_config(create_config(tmp_path, TABLES, [CELL_KEY], has_grid=True), None)
    truth = GroundTruth(inputs.design, inputs.read_dataset(None).persons)
    levels = (counts for table in inputs.design.tables for counts in truth.compute_table_counts(table).values())
    true = np.concatenate([counts.to_dense().reshape(-1) for counts in levels])
    assert any(check.startswith("tables add up") for check in pipeline.verify(release.public).checked)
    assert 0 < np.abs(fitted - true).mean() < np.abs(perturbed - true).mean()
    towns = read_cells(release.table("towns"))
    assert towns["A3", "Total", "Total"] == read_cells(release.table("workers"))["s4", "f"] == 0
    if invariants:
        assert [towns[town, "Total", "Total"] for town in AREAS["town"]] == [300, 200, 0, 150, 12]


def test_the_fit_depends_on_the_records_only_through_the_perturbed_counts(tmp_path):
    tables = {name: {"query": name, "margins": True} for name in ("sex", "job")}
    persons = generate_persons().with_columns(key=pl.col("key").round(2))
    # Exchanging the jobs of persons with one key and town changes sex * job, and no count or key of either table.
    exchanged = persons.with_columns(pl.col("job").reverse().over("town", "key"))
    assert not exchanged.equals(persons)
    config = create_config(tmp_path, tables, [ADDITIVE])
    first, second = (
        pipeline.run(config, tmp_path / str(index), data=data, seed=index)
        for index, data in enumerate([persons, exchanged])
    )
    assert all(first.table(name).equals(second.table(name)) for name in tables)


def test_exact_totals_hold_after_a_swap_and_where_every_count_is_perturbed_to_zero(tmp_path):
    persons = generate_persons((40, 30, 2, 20, 2)).with_columns(key=pl.col("key") * (pl.col("town") != "B2"))
    config = create_config(tmp_path, {"t": {"query": "sex", "margins": True}}, [ADDITIVE], persons=persons)
    config["invariants"] = {"exact": [{"level": "town", "query": "total"}]}
    for name, protect in {"plain": [ADDITIVE], "swapped": [SWAP, ADDITIVE]}.items():
        release = pipeline.run(config | {"protect": protect}, tmp_path / name, seed=0)
        assert release.table("t").filter(level="town", sex="Total")["count"].to_list() == [40, 30, 2, 20, 2]


def test_an_off_spine_level_is_summed_from_the_fitted_leaves(tmp_path):
    config = create_config(tmp_path, {"t": {"query": "sex", "levels": ["nation", "zone"]}}, [ADDITIVE])
    config["geography"]["off_spine"] = ["zone"]
    rows = pipeline.run(
        config, tmp_path / "out", geography=AREAS.with_columns(zone=pl.Series(list("xyxyx"))), seed=0
    ).table("t")
    assert rows.filter(level="zone")["count"].sum() == rows.filter(level="nation")["count"].sum() > 600


@pytest.mark.parametrize(
    ("settings", "exact", "message"),
    [
        ({"threshold": 5}, [], "without nulls"),
        ({}, [{"level": "town", "query": "sex"}, {"level": "nation", "query": "job"}], "are not nested"),
        ({}, [{"level": "town", "query": "total", "where": {"job": "no"}}], "without a filter"),
    ],
)
def test_unsupported_settings_are_rejected(tmp_path, settings, exact, message):
    with pytest.raises(pipeline.InputError, match=message):
        pipeline.plan(create_config(tmp_path, {"t": "sex"}, [ADDITIVE | settings], invariants={"exact": exact}))


@pytest.mark.parametrize("is_exact_first", [False, True])
def test_the_ledger_refuses_exact_totals_beside_perturbed_ones(tmp_path, is_exact_first):
    perturbed = create_config(tmp_path, {"t": "sex"}, [CELL_KEY])
    exact = perturbed | {"protect": [ADDITIVE], "invariants": {"exact": [{"level": "town", "query": "total"}]}}
    first, second = (exact, perturbed) if is_exact_first else (perturbed, exact)
    pipeline.run(first, tmp_path / "first", ledger=(ledger := tmp_path / "ledger.json"))
    # An entry without exact invariants has the conditions that every stored ledger has.
    assert ("exact invariants" in ledger.read_text()) == is_exact_first
    with pytest.raises(pipeline.InputError, match="with other exact invariants"):
        pipeline.run(second, tmp_path / "second", ledger=ledger)


@pytest.mark.parametrize("forbid_up_to", [0, 1])
def test_the_fit_warns_that_it_can_publish_a_forbidden_count(tmp_path, forbid_up_to):
    step = ADDITIVE | {"variance": "2", "forbid_up_to": forbid_up_to}
    warnings = ReleaseInputs.from_config(create_config(tmp_path, {"t": "sex"}, [step]), None).warnings
    assert any("additive can publish one" in warning for warning in warnings) == bool(forbid_up_to)


def test_a_fit_that_could_publish_a_forbidden_count_is_not_publishable(tmp_path):
    config = create_config(tmp_path, {"t": "sex"}, [ADDITIVE | {"variance": "2", "forbid_up_to": 1}])
    with pytest.raises(pipeline.InputError, match="Drop additive or forbid_up_to"):
        pipeline.run(config, tmp_path / "out")
    assert not (tmp_path / "out").exists()
