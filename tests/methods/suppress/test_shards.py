"""Releases that are split into shards, against an audit of the whole."""

from itertools import product

import numpy as np
import polars as pl
import pytest

import pipeline
from pipeline.methods.suppress import pattern, search, shards, step
from pipeline.methods.suppress.problem import build_problem
from pipeline.methods.suppress.settings import SuppressSettings
from pipeline.model import NULL
from pipeline.steps.audit.violations import find_violations
from pipeline.steps.cell_system import CellSystem

TOWN_COUNT = 12
AREAS = pl.DataFrame({"town": range(TOWN_COUNT)}).with_columns(region=pl.col("town") // 3, zone=pl.col("town") % 2)
SPINE = ["nation", "region", "town"]
TABLES = {
    "spine": {"t": {"query": "a", "margins": True, "levels": SPINE}},
    "off-spine": {"t": {"query": "a", "margins": True, "levels": [*SPINE, "zone"]}},
    "linked": {"t": {"query": "a", "levels": SPINE}, "u": {"query": "b", "margins": True, "levels": ["region"]}},
}


def draw_counts():
    """Return counts [town, a, b]. Category 3 has two persons in distant towns, and category 2 is rare in one region."""
    counts = np.random.default_rng(0).lognormal(1.2, 1.2, (TOWN_COUNT, 4, 2)).astype(np.int64)
    counts[:, 3] = counts[:3, 2] = counts[4, 1:] = 0
    counts[[0, -1], 3, 0] = counts[1, 2, 0] = 1
    return counts


def run_suppression(directory, counts, tables, **settings):
    data = pl.DataFrame(np.argwhere(counts), ["town", "a", "b"], orient="row").cast(pl.String)
    config = {
        "data": {"count": "count"},
        "geography": {"levels": ["region", "town"], "off_spine": ["zone"]},
        "attributes": {"a": {"values": list(range(4))}, "b": {"values": [0, 1]}},
        "amounts": {"importance": {}},
        "tables": tables,
        "protect": [{"method": "suppress", **settings}],
    }
    data = data.with_columns(count=counts[counts > 0], importance=pl.int_range(pl.len()) % 5)
    return pipeline.run(config, directory, data=data, geography=AREAS.cast(pl.String), seed=0, workers=1)


@pytest.fixture(autouse=True)
def use_small_shards(monkeypatch):
    monkeypatch.setattr(shards, "SHARD_SIZE", 22)
    monkeypatch.setattr(shards, "_CHUNK_ROWS", 16)


@pytest.mark.parametrize(("design", "group_disclosure"), list(product(TABLES, [False, True])))
def test_the_union_of_the_shards_passes_the_audit_of_the_whole(tmp_path, monkeypatch, design, group_disclosure):
    calls, protect_tables = [], step.Suppress.protect_tables

    def record_call(self, dataset, key, context):
        calls.append((self.design, dataset.persons, protect_tables(self, dataset, key, context)))
        return calls[-1][-1]

    monkeypatch.setattr(step.Suppress, "protect_tables", record_call)
    monkeypatch.setattr(shards, "_PARTNER_SHARE", 1 if group_disclosure else 0)
    run_suppression(tmp_path, draw_counts(), TABLES[design], group_disclosure=group_disclosure)
    ((design, records, protected),), settings = calls, SuppressSettings(group_disclosure=group_disclosure)
    assert len(shards.Shards(settings, design, records)) > 1
    problem = build_problem(settings, CellSystem(design, records), None)
    system, (counts,) = problem.system, problem.measures
    published = np.zeros(system.published_count, np.int64)
    for table in design.tables:
        layouts = system.iterate_table_levels(np.arange(system.size) + 1, table)
        for layout, histogram in zip(layouts, protected.counts(table), strict=True):
            published[layout.counts - 1] = histogram.look_up_counts(layout.areas, layout.cells)
    assert ((published == NULL) | (published == counts.values[: len(published)])).all()
    assert list(find_violations(system, counts, published == NULL)) == []


def test_a_witness_uses_a_partner_area_instead_of_the_totals_above_its_shard(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_SIZE", 9)
    monkeypatch.setattr(shards, "_PARTNER_SHARE", 3)
    counts = np.full((TOWN_COUNT, 4, 2), 50)
    counts[:, 3] = counts[:3, 2] = 0
    counts[0, 2, 0] = 1
    counts[3:6] = counts[0, :2] = 0
    counts[0, :2, 0] = counts[3, :3, 0] = 4
    counts[6:] *= 1000
    table = run_suppression(tmp_path, counts, TABLES["spine"], group_disclosure=False).table("t")
    assert table.filter(level="town", geocode="3", a="2")["count"].has_nulls()
    assert not table.filter(level="nation")["count"].has_nulls()


@pytest.mark.parametrize("cost", ["value", "importance"])
def test_the_notes_count_a_null_of_several_shards_once(tmp_path, cost):
    release = run_suppression(tmp_path, draw_counts(), TABLES["off-spine"], group_disclosure=False, cost=cost)
    counts, (cell_count, sensitive_count, secondary_count) = (
        release.table("t")["count"],
        (int(word) for word in release.notes[0].split() if word.isdigit()),
    )
    assert (cell_count, sensitive_count + secondary_count) == (len(counts), counts.null_count())


def test_a_resumed_run_keeps_the_finished_shards(tmp_path, monkeypatch):
    sizes, interrupted_call = [], None

    def solve_subproblem(subproblem):
        sizes.append(len(subproblem.variables))
        if len(sizes) == interrupted_call:
            raise KeyboardInterrupt
        return search.solve_subproblem(subproblem)

    monkeypatch.setattr(pattern, "solve_subproblem", solve_subproblem)
    expected = run_suppression(tmp_path / "whole", draw_counts(), TABLES["spine"]).table("t")
    expected_sizes, interrupted_call = sizes[:2] + sizes[1:], 2
    sizes.clear()
    with pytest.raises(KeyboardInterrupt):
        run_suppression(tmp_path / "resumed", draw_counts(), TABLES["spine"])
    assert run_suppression(tmp_path / "resumed", draw_counts(), TABLES["spine"]).table("t").equals(expected)
    assert sizes == expected_sizes
