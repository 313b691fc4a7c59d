"""Noise on demand and the `entropic` estimator, on random releases with limits so low that every path is taken."""

import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from pipeline.estimation.sparse import batch, support, tree
from pipeline.methods.topdown import budget, measure, step
from pipeline.methods.topdown.measure import NoisyMeasurements
from pipeline.model.measurements import CellRequest, CellSelection, Measurements
from pipeline.release import runner
from tests.methods.topdown.test_random_releases import Scenario, run_and_check_release
from tests.samples import read_all_tables, rewrite_parquet

seeds = st.integers(0, 2**32)


@contextmanager
def lower_limits(max_whole_cells=4, max_variables=12, max_root_cells=10**6):
    """Yield a monkeypatch and a temporary directory."""
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as directory:
        patch.setattr(budget, "MAX_WHOLE_CELLS", max_whole_cells)
        patch.setattr(batch, "MAX_VARIABLES", max_variables)
        patch.setattr(batch, "MAX_ROOT_CELLS", max_root_cells)
        patch.setattr(support, "MAX_ROOT_CELLS", max_root_cells)
        yield patch, Path(directory)


def create_scenario(seed, rho, has_explicit_budget=True, **settings):
    scenario = Scenario(seed, rho)
    if has_explicit_budget:
        scenario.draw_budget()
    scenario.config["protect"][0] |= {"estimator": "entropic", **settings}
    return scenario


def record_measurements(patch, create_source=NoisyMeasurements):
    """Return a list that receives the arguments of each `NoisyMeasurements`, which `create_source` then replaces."""
    calls = []
    patch.setattr(step, "NoisyMeasurements", lambda *arguments: calls.append(arguments) or create_source(*arguments))
    return calls


class EveryCell(Measurements):
    """Draws every cell of every query up front, by the code for whole queries, and then has no true count or key."""

    def __init__(self, counts, key, hierarchy, on_demand_budget):
        self.layouts, self.values, self.requests = on_demand_budget.layouts, [], []
        whole_budget = object.__new__(budget.Budget)
        whole_budget.levels = []
        for level in on_demand_budget.levels:
            offsets = np.cumsum([0, *(query.size for query in level.queries)])
            whole_budget.levels.append(replace(level, layout=replace(level.layout, column_offsets=offsets)))
        source = NoisyMeasurements(counts, key, hierarchy, whole_budget)
        for depth, level in enumerate(whole_budget.levels):
            rows = source.slice_areas(depth, 0, len(hierarchy.spine[depth]))()
            self.values.append(np.split(rows, level.layout.column_offsets[1:-1], axis=1))

    def slice_areas(self, depth, first, last):
        sizes = np.diff(self.layouts[depth].column_offsets)
        blocks = [values[first:last, :size] for values, size in zip(self.values[depth], sizes, strict=False)]
        return lambda: np.concatenate([np.zeros((last - first, 0), np.int32), *blocks], axis=1)

    def open_cells(self, depth, first, last):
        return self.read_cells

    def read_cells(self, request):
        self.requests.append((*request[:4], request.cells.tolist()))
        layout, areas = self.layouts[request.depth], slice(request.first, request.last)
        index = layout.query_indices.tolist().index(request.query)
        values = self.values[request.depth][index][areas, request.cells]
        return np.where(layout.is_measured[areas, index, None], values, np.nan)


@settings(max_examples=20)
@given(seeds, st.sampled_from(["1e-4", "0.1", "1", "20", "1e9"]), st.booleans(), st.sampled_from([6, 10**6]))
def test_run_ends_in_a_verified_release_that_keeps_every_invariant(seed, rho, has_explicit_budget, limit):
    with lower_limits(max_variables=2 * limit, max_root_cells=limit) as (_, directory):
        run_and_check_release(create_scenario(seed, rho, has_explicit_budget), directory / "out")


@settings(max_examples=20)
@given(seeds)
def test_very_large_rho_returns_the_input(seed):
    scenario = create_scenario(seed, "1e9", has_explicit_budget=False)
    with lower_limits() as (_, directory):
        if release := run_and_check_release(scenario, directory / "out"):
            detailed = scenario.levels[-1], " * ".join(scenario.attribute_names) or "total"
            published = scenario.count_persons(scenario.read_published_persons(release), *detailed)
            assert published == scenario.count_persons(scenario.persons, *detailed)


@settings(max_examples=15)
@given(seeds, st.sampled_from(["entropic", "entropic", "bayes", "das2020"]))
def test_drawing_on_demand_gives_the_tables_of_drawing_every_cell(seed, estimator):
    scenario = create_scenario(seed, "1", estimator=estimator)
    with lower_limits() as (patch, directory):
        patch.setattr(measure, "_MIN_SELECTED_CELLS", 1)
        patch.setattr(measure, "_MAX_SELECTED_SHARE", 1)
        if release := run_and_check_release(scenario, directory / "on_demand"):
            assert record_measurements(patch, EveryCell) == []
            assert read_all_tables(scenario.run_release(directory / "every_cell")) == read_all_tables(release)


@settings(max_examples=20)
@given(seeds, st.sampled_from([6, 10**6]))
def test_published_measurements_alone_give_the_published_tables(seed, max_root_cells):
    scenario = create_scenario(seed, "1", publish_measurements=True)
    with lower_limits(max_root_cells=max_root_cells) as (_, directory):
        if release := run_and_check_release(scenario, directory / "out"):
            again = pipeline.estimate(release.public, directory / "again")
            assert read_all_tables(again) == read_all_tables(release)
            assert again.manifest["checksums"] == release.manifest["checksums"]


@pytest.fixture
def sparse_town(town):
    town.replace_text("config.toml", 'rho = "1"', 'rho = "1"\nestimator = "entropic"')
    with lower_limits():
        yield town


def read_cell_files(release):
    return {path.name: pl.read_parquet(path) for path in sorted((release.public / "measurements/cells").iterdir())}


def test_requests_depend_on_the_records_only_through_noisy_answers(sparse_town, monkeypatch):
    """Other records with the same invariants and the same noisy answers lead to the same requests."""
    sparse_town.replace_text("config.toml", "publish_measurements = true", "")
    sources = []
    calls = record_measurements(monkeypatch, lambda *_: sources.append(EveryCell(*calls[0])) or sources[-1])
    first = sparse_town.run("first")
    is_housed = pl.col("home") == "house"
    others = sparse_town.persons.with_columns(
        age=pl.when(is_housed).then(pl.lit("02")).otherwise("age"), sex=pl.lit("f")
    )
    second = sparse_town.run("second", data=others)
    assert len(calls[0][0].cells) > len(calls[1][0].cells)
    assert sources[0].requests == sources[1].requests != []
    assert read_all_tables(first) == read_all_tables(second)


def test_a_cell_that_is_not_selected_has_neither_noise_nor_its_true_count(town, monkeypatch):
    calls = record_measurements(monkeypatch)
    town.run()
    monkeypatch.setattr(measure, "_MIN_SELECTED_CELLS", 1)
    counts, _, hierarchy, whole_budget = calls[0]
    source, depth, groups = NoisyMeasurements(*calls[0]), len(hierarchy.spine) - 1, np.array([0, 0, 0, 1, 1, 1])
    level = whole_budget.levels[depth]
    detailed = [query.size for query in level.queries].index(counts.width)
    columns = slice(*level.layout.column_offsets[detailed : detailed + 2])
    selection = CellSelection(np.array([0, 2, 3]), np.array([0, 5, 3], np.int32), groups)
    is_selected = np.array([np.isin(np.arange(counts.width), cells) for cells in ([0, 5], [3])])[groups]
    assert counts.to_dense()[~is_selected].any()
    expected = np.where(is_selected, source.slice_areas(depth, 0, 6)()[:, columns], 0)
    assert (source.select_cells(depth, 0, 6, selection)()[:, columns] == expected).all()


def test_a_resumed_run_publishes_the_cells_that_were_requested_before_it_stopped(sparse_town, monkeypatch):
    expected = sparse_town.run("uninterrupted").manifest["checksums"]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runner, "write_release", lambda *_, **__: (_ for _ in ()).throw(KeyboardInterrupt))
        sparse_town.run()
    monkeypatch.setattr(tree, "_estimate_batch", lambda *_: pytest.fail("a finished task was run again"))
    assert sparse_town.run(memory="4GiB").manifest["checksums"] == expected


def test_published_cells_are_exactly_those_that_were_requested(sparse_town, monkeypatch):
    calls = record_measurements(monkeypatch)
    release = sparse_town.run()
    source = EveryCell(*calls[0])
    sparse_town.replace_text("config.toml", "publish_measurements = true", "")
    record_measurements(monkeypatch, lambda *_: source)
    sparse_town.run("again")
    spine, queries = calls[0][2].spine, calls[0][3].queries
    expected = {
        (f"{spine[depth].name}.parquet", spine[depth].codes[area], queries[query].name, cell, value)
        for depth, query, first, last, cells in source.requests.copy()
        for area, values in enumerate(source.read_cells(CellRequest(depth, query, first, last, np.array(cells))), first)
        for cell, value in zip(cells, values, strict=True)
        if not np.isnan(value)
    }
    actual = [
        (name, geocode, query, cell, value)
        for name, frame in read_cell_files(release).items()
        for geocode, query, _, cells, values in frame.rows()
        for cell, value in zip(cells, values, strict=True)
    ]
    assert sorted(actual) == sorted(expected) != []


def test_readers_of_the_same_areas_share_their_true_counts(sparse_town, monkeypatch):
    calls = record_measurements(monkeypatch)
    sparse_town.run()
    source = NoisyMeasurements(*calls[0])
    first, _, again, other = (source.open_cells(*span) for span in [(1, 0, 2), (2, 0, 2), (1, 0, 2), (1, 0, 1)])
    assert (again == first, other == first) == (True, False)


@pytest.mark.parametrize(
    ("first", "last", "cells"), [(0, 1, [-1]), (0, 1, [12]), (0, 1, [3, 3]), (0, 1, [12, 1]), (0, 3, [0]), (-1, 1, [0])]
)
def test_a_request_that_could_reuse_another_draw_is_refused(sparse_town, monkeypatch, first, last, cells):
    calls = record_measurements(monkeypatch)
    sparse_town.run()
    query = [query.size for query in calls[0][3].queries].index(12)
    read_cells = NoisyMeasurements(*calls[0]).open_cells(1, 0, 2)
    assert read_cells(CellRequest(1, query, 0, 2, np.array([0, 11]))).shape == (2, 2)
    with pytest.raises((IndexError, ValueError), match="cells"):
        read_cells(CellRequest(1, query, first, last, np.array(cells)))


@pytest.mark.parametrize(
    "change",
    [
        pl.col("variance") / 2,
        pl.col("values").list.slice(1),
        pl.col("cells").list.reverse(),
        pl.col("cells").list.eval(pl.element() + 12),
    ],
)
def test_verify_rejects_a_changed_cell_file(sparse_town, change):
    public = sparse_town.run().public
    rewrite_parquet(public, "measurements/cells/state.parquet", lambda frame: frame.with_columns(change))
    with pytest.raises(pipeline.VerificationError, match=r"cells/state\.parquet does not have"):
        pipeline.verify(public)


def test_estimate_reports_cells_that_the_measurements_lack(sparse_town):
    public = sparse_town.run().public
    drop_first = pl.col("cells", "values").list.slice(1)
    rewrite_parquet(public, "measurements/cells/state.parquet", lambda frame: frame.with_columns(drop_first))
    again = pipeline.estimate(public, sparse_town.directory / "again")
    assert "lack some requested cells" in (again.public.parent / "confidential/notes.txt").read_text()


def test_estimate_refuses_an_estimator_that_needs_every_cell(sparse_town):
    with pytest.raises(pipeline.InputError, match="estimator"):
        pipeline.estimate(sparse_town.run().public, sparse_town.directory / "again", estimator="pooled")
