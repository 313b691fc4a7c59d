"""The residual variance agrees with dense least squares, and too little of it is refused."""

from dataclasses import replace
from functools import reduce

import numpy as np
import polars as pl
import pytest

import pipeline
from geography import Level
from pipeline.methods.cellkey.redundancy import compute_surviving_shares
from pipeline.model.views import View
from pipeline.release.inputs import ReleaseInputs
from tests.hypercubes import CELL_KEY, create_config

SPINE = ["nation", "region", "town"]
CUBE = {"query": "sex * age", "subtotals": True, "levels": SPINE}


def list_cell_rows(design, table, level):
    """Return the 0/1 rows [cell, leaf and categories] of `table` at `level`."""
    detailed = design.schema.detailed
    inner = np.eye(table.query.size + 1)[table.query.map_cells_from(detailed)][:, :-1].T
    sums = [
        (table.get_layers(axis)[:, None] == np.arange(length)[:, None]).any(0)
        for axis, length in enumerate(table.shape)
    ]
    areas = level.map_leaves_to_areas() == np.arange(len(level))[:, None]
    return np.kron(areas, reduce(np.kron, sums, np.ones((1, 1))) @ inner)


@pytest.mark.parametrize(
    ("tables", "min_ratio"),
    [
        ({"t": {"query": "sex * job", "margins": True, "levels": ["town"]}}, 0.9999),
        ({"t": CUBE}, 0.98),
        ({"t": CUBE | {"levels": ["region"]}, "u": {"query": "band * job", "margins": True, "levels": SPINE}}, 0.9),
        ({name: {"query": name, "levels": SPINE} for name in ("sex * job", "job * tenure", "sex", "total")}, 0.9),
        ({"t": {"query": "age", "where": {"job": "no"}, "margins": True}, "u": "half * job", "v": "half"}, 0.9),
    ],
)
def test_the_share_is_at_most_that_of_least_squares_and_close_to_it(tmp_path, tables, min_ratio):
    config = create_config(tmp_path, {f"t{index}": item for index, item in enumerate(tables.values())}, [CELL_KEY])
    design = ReleaseInputs.from_config(config, None).design
    rows = [list_cell_rows(design, table, level) for table in design.tables for level in table.levels]
    inverse = np.linalg.pinv(np.unique(np.vstack(rows), axis=0), rtol=1e-9)
    for table, share in zip(design.tables, pipeline.plan(add_limit(config, 0)).frame("residual")["share"], strict=True):
        inner = list_cell_rows(design, replace(table, margins=False, subtotals=()), table.levels[-1])
        expected = 1 / (1 / ((inner @ inverse) ** 2).sum(axis=1)).mean()
        assert min_ratio * expected < share < 1.0001 * expected


def add_limit(config, min_variance):
    return config | {"protect": [config["protect"][0] | {"min_residual_variance": min_variance, "max_proof_rate": 1}]}


def test_a_long_geography_is_sampled_and_an_only_child_repeats_nothing():
    leaves = np.arange(40_000)
    root, pairs, blocks, copies = (
        Level(str(size), pl.Series(leaves[::size]), np.arange(0, 40_001, size), leaves, 40_000)
        for size in (40_000, 2, 1, 1)
    )
    view = View("t", "persons", (root, pairs, blocks, copies), {})
    shares = compute_surviving_shares([view._replace(levels=(blocks,))], [view], [], root)
    assert shares == pytest.approx([2 / 3], abs=0.02)


def test_an_exact_total_counts_as_a_margin_without_noise(tmp_path):
    tables = {"t": {"query": "sex", "levels": ["nation"]}, "totals": {"query": "total", "levels": ["nation"]}}
    invariants = {"exact": [{"level": "nation", "query": "total"}]}
    config = create_config(tmp_path, tables, [CELL_KEY | {"additive": True}], invariants=invariants)
    assert pipeline.plan(config).frame("residual")["share"].to_list() == pytest.approx([1 / 2], abs=1e-3)


def test_the_refusal_names_two_remedies_that_work(tmp_path):
    config = create_config(tmp_path, {"cube": CUBE}, [CELL_KEY])
    message = r'variance to 1\.2, with max_noise at least 4\..* = "0\.26"$'
    with pytest.raises(pipeline.InputError, match=message):
        pipeline.run(config, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert pipeline.plan(config | {"protect": [CELL_KEY | {"variance": "1.2", "max_noise": 4}]})
    assert pipeline.plan(config | {"protect": [CELL_KEY | {"min_residual_variance": "0.26"}]})
    assert any("can prove a few small counts" in line for line in pipeline.plan(add_limit(config, "0.26")).warnings)


@pytest.mark.parametrize(("max_noise", "variance", "expected"), [(2, "2", "1.3%"), (1, "2/3", "3.7%")])
def test_noise_that_is_often_at_its_bound_is_refused_despite_its_variance(tmp_path, max_noise, variance, expected):
    """The noise is uniform, a count of 1 is shown 63% or 67% of the time, and the margin adds half its precision."""
    step = CELL_KEY | {"max_noise": max_noise, "variance": variance}
    config = create_config(tmp_path, {"t": {"query": "sex", "margins": True, "levels": ["town"]}}, [step])
    with pytest.raises(pipeline.InputError, match=f"can prove about {expected} of its small counts") as error:
        pipeline.run(config, tmp_path / "out")
    assert "min_residual_variance" not in str(error.value)
    suggested_rate = str(error.value).split('"')[-2]
    assert pipeline.plan(config | {"protect": [step | {"max_proof_rate": suggested_rate}]})
    assert pipeline.plan(config | {"tables": {"t": {"query": "sex", "levels": ["town"]}}})


@pytest.mark.parametrize("where", [{}, {"job": "no"}])
def test_margins_that_a_request_could_add_count_as_published(tmp_path, where):
    def compute_share(table, step):
        config = create_config(tmp_path, {"t": table}, [step])
        return pipeline.plan(add_limit(config, 0)).frame("residual")["share"].item()

    table = {"query": "sex * age", "levels": ["town"], "where": where}
    expected = compute_share(CUBE | {"query": " * ".join(["sex", "age", *where])}, CELL_KEY)
    assert compute_share(table, CELL_KEY) == pytest.approx(1)
    assert compute_share(table, CELL_KEY | {"on_demand": {}}) == pytest.approx(expected, rel=0.02)


def test_requests_to_an_earlier_release_count_for_a_further_one(tmp_path):
    first = create_config(tmp_path, {"t": {"query": "sex", "levels": ["nation"]}}, [CELL_KEY | {"on_demand": {}}])
    pipeline.run(first, tmp_path / "first")
    config = create_config(tmp_path, {"t": {"query": "sex * age", "levels": ["town"]}}, [CELL_KEY])
    with pytest.raises(pipeline.InputError, match=r"together with the earlier releases .* min_residual_variance"):
        pipeline.run(config, tmp_path / "second")


def test_tables_of_earlier_releases_count_too(tmp_path):
    config = create_config(tmp_path, {"t": CUBE | {"levels": ["town"]}}, [CELL_KEY])
    pipeline.run(config, tmp_path / "first")
    config = create_config(tmp_path, {"t": CUBE | {"levels": ["region"]}}, [CELL_KEY])
    config["attributes"].pop("job")
    assert pipeline.plan(config)
    with pytest.raises(pipeline.InputError, match=r"together with the earlier releases .* min_residual_variance"):
        pipeline.run(config, tmp_path / "second")
