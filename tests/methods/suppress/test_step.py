"""Suppression against an attacker who knows the published tables and solves for the nulls with CP-SAT."""

import tempfile
from contextlib import nullcontext
from itertools import product

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ortools.sat.python import cp_model

import pipeline
from pipeline.config.loader import read_toml
from pipeline.methods.suppress import pattern, step
from tests.samples import rewrite_parquet

AREAS = pl.DataFrame({"town": list("abcde"), "region": list("xxyyy"), "zone": list("pqpqq")})
VALUES = {"a": ["0", "1"], "b": ["0", "1", "2"]}
TABLES = [
    {"t": {"query": "b", "margins": True, "levels": ["nation", "region", "town"]}},
    {"t": {"query": "a * b", "margins": True, "levels": ["nation", "region"]}, "u": {"query": "b", "levels": ["town"]}},
    {"t": {"query": "a"}, "u": {"query": "b"}, "v": {"query": "b", "where": {"a": "0"}, "levels": ["region"]}},
]


def draw_persons(seed, size):
    random = np.random.default_rng(seed)
    probabilities = random.dirichlet(np.ones(30))
    cells = pl.DataFrame(product(AREAS["town"], *VALUES.values()), ["town", *VALUES], orient="row")
    amounts = random.lognormal(3, 1.5, size).astype(int) * (random.random(size) < 0.9)
    return cells[random.choice(30, size, p=probabilities)].with_columns(amount=amounts)


def run_suppression(directory, persons, tables, **rules):
    config = {
        "geography": {"levels": ["region", "town"], "off_spine": ["zone"]},
        "attributes": {name: {"values": values} for name, values in VALUES.items()},
        "tables": tables,
        "protect": [{"method": "suppress", **rules}],
    }
    return pipeline.run(config, directory, data=persons, geography=AREAS, seed=0)


class Attacker:
    """One integer variable per town and cell. An absent cell is 0, and a null count is at least 1."""

    def __init__(self, release, tables, persons, column, all_null=False):
        self.model, self.cells = cp_model.CpModel(), []
        grid = AREAS.with_columns(nation=pl.lit("nation")).join(
            pl.DataFrame(product(*VALUES.values()), list(VALUES), orient="row"), how="cross"
        )
        variables = np.array([self.model.new_int_var(0, 10**6, "") for _ in range(len(grid))])
        persons = persons.join(grid.with_row_index(), ["town", *VALUES])
        columns = {name: grid[name].to_numpy().astype(str) for name in grid.columns}
        person_indices, amounts = persons["index"].to_numpy(), persons["amount"].to_numpy()
        if all_null:  # only the empty cells are known, including those of the full cross-classification
            for index in set(range(len(grid))) - set(persons["index"]):
                self.model.add(variables[index] == 0)
        for name, table in tables.items():
            axes, frame = table["query"].split(" * "), release.table(name)
            published = {row[: 2 + len(axes)]: row[frame.columns.index(column)] for row in frame.rows()}
            for level in table.get("levels", ["nation", "region", "town", "zone"]):
                labels = [VALUES[axis] + ["Total"] * table.get("margins", False) for axis in axes]
                for area, *cell in product(grid[level].unique().sort(), *labels):
                    conditions = {level: area, **table.get("where", {})} | {
                        axis: label for axis, label in zip(axes, cell, strict=True) if label != "Total"
                    }
                    mask = np.all([columns[column_name] == code for column_name, code in conditions.items()], axis=0)
                    total, value = sum(variables[mask]), published.get((level, area, *cell), 0)
                    is_suppressed = value is None or (all_null and value > 0)
                    self.model.add(total >= (column == "count") if is_suppressed else total == value)
                    self.cells.append((total, value, sorted(amounts[mask[person_indices]].tolist(), reverse=True)))

    def find_extremum(self, total, sign):
        self.model.maximize(sign * total)
        solver = cp_model.CpSolver()
        solver.parameters.num_workers = 1
        assert solver.solve(self.model) == cp_model.OPTIMAL
        return solver.value(total)


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.sampled_from([12, 60, 200]), st.sampled_from(TABLES), st.sampled_from([3, 5]))
def test_no_count_can_be_narrowed(seed, size, tables, threshold):
    persons = draw_persons(seed, size)
    with tempfile.TemporaryDirectory() as directory:
        release = run_suppression(directory, persons, tables, threshold=threshold, group_disclosure=False)
        attacker, baseline = (Attacker(release, tables, persons, "count", all_null) for all_null in (False, True))
    for (total, value, amounts), (baseline_total, _, _) in zip(attacker.cells, baseline.cells, strict=True):
        assert value == len(amounts) if value is not None else len(amounts) > 0
        if 0 < len(amounts) < threshold:
            assert attacker.find_extremum(total, 1) >= threshold
            assert attacker.find_extremum(total, -1) <= baseline.find_extremum(
                baseline_total, -1
            )  # 1, unless the empty cells rule that out
        if value is None:
            assert attacker.find_extremum(total, -1) < attacker.find_extremum(total, 1)


@settings(max_examples=12)
@given(st.integers(0, 10**6), st.sampled_from([40, 300]), st.sampled_from(TABLES))
def test_no_dominated_sum_can_be_narrowed(seed, size, tables):
    persons = draw_persons(seed, size)
    with tempfile.TemporaryDirectory() as directory:
        release = run_suppression(directory, persons, tables, magnitude="amount", p=15, dominance=[{"n": 3, "k": 90}])
        attacker = Attacker(release, tables, persons, "sum")
    for total, value, amounts in attacker.cells:
        true_sum = sum(amounts)
        protection_level = max(
            0.15 * sum(amounts[:1]) - sum(amounts[2:]),
            sum(amounts[:3]) / 0.9 - true_sum,
            0.1 * true_sum * (len(amounts) < 3),
        )
        assert value in (None, true_sum)
        if value is None or protection_level > 1e-9:
            lower, upper = attacker.find_extremum(total, -1), attacker.find_extremum(total, 1)
            assert lower <= true_sum - protection_level + 1e-9 or lower == 0
            assert upper >= true_sum + protection_level - 1e-9
            assert lower < upper


SMALL_TABLE_COUNTS = {("a", "0"): 1, ("a", "1"): 5, ("a", "2"): 90, ("b", "0"): 6, ("b", "1"): 7, ("b", "2"): 80}


@pytest.fixture
def small_table_persons():
    return pl.DataFrame(
        [(town, "0", b) for (town, b), n in SMALL_TABLE_COUNTS.items() for _ in range(n)],
        ["town", "a", "b"],
        orient="row",
    )


def test_one_small_cell_suppresses_the_minimum_cost_rectangle(tmp_path, small_table_persons):
    nulls = run_suppression(tmp_path, small_table_persons, TABLES[0]).table("t").filter(pl.col("count").is_null())
    assert nulls.select("geocode", "b").rows() == [("a", "0"), ("a", "1"), ("b", "0"), ("b", "1")]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (pl.when(geocode="b", b="1").then(7), "can be derived"),
        (pl.when(geocode="a", b="2").then(96), "no values for the nulls|not additive"),
        (pl.when(geocode="a", b="Total").then(92).when(geocode="b", b="Total").then(97), "can be derived"),
    ],
)
def test_verify_detects_a_null_determined_by_a_sum_or_by_its_lower_bound(
    tmp_path, small_table_persons, change, message
):
    public = run_suppression(tmp_path, small_table_persons, TABLES[0], group_disclosure=False).public
    rewrite_parquet(public, "tables/t.parquet", lambda frame: frame.with_columns(count=change.otherwise("count")))
    with pytest.raises(pipeline.VerificationError, match=message):
        pipeline.verify(public)


@pytest.mark.parametrize(("total_of_nulls", "is_determined"), [(2, False), (0, True)])
def test_verify_takes_a_null_to_be_0_or_more_under_the_group_disclosure_rule(
    tmp_path, small_table_persons, total_of_nulls, is_determined
):
    public = run_suppression(tmp_path, small_table_persons, TABLES[0]).public
    change = (
        pl.when(geocode="a", b="Total").then(90 + total_of_nulls).when(geocode="b", b="Total").then(99 - total_of_nulls)
    )
    rewrite_parquet(public, "tables/t.parquet", lambda frame: frame.with_columns(count=change.otherwise("count")))
    with pytest.raises(pipeline.VerificationError, match="can be derived") if is_determined else nullcontext():
        pipeline.verify(public)


@pytest.mark.parametrize("defect", ["secondaries published", "primaries published"])
def test_a_pattern_that_fails_the_audit_is_not_published(tmp_path, monkeypatch, small_table_persons, defect):
    def choose_invalid_pattern(problem, costs, context):
        valid = pattern.choose_pattern(problem, costs, context)
        is_primary = problem.is_sensitive[: problem.system.published_count]
        return valid._replace(suppressed=valid.suppressed & (is_primary == (defect == "secondaries published")))

    monkeypatch.setattr(step, "choose_pattern", choose_invalid_pattern)
    with pytest.raises(pipeline.VerificationError, match="the audit failed"):
        run_suppression(tmp_path, small_table_persons, TABLES[0])
    assert not (tmp_path / "public").exists()


def test_oversized_problem_is_rejected_before_the_run(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(shared / "cases")
    config = read_toml(shared / "cases/ri2010.toml") | {"invariants": {}, "protect": [{"method": "suppress"}]}
    config["tables"] = {name: {"query": query, "margins": True} for name, query in config["tables"].items()}
    with pytest.raises(pipeline.InputError, match="suppression can finish with"):
        pipeline.run(config, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "subset_table",
    [{"query": "total", "where": {"a": "0"}, "levels": ["nation"]}, {"query": "total", "levels": ["zone"]}],
)
def test_one_person_is_not_the_difference_between_two_cells(tmp_path, subset_table):
    persons = pl.DataFrame({"town": ["a"] * 10 + ["b"], "a": ["0"] * 10 + ["1"], "amount": [100] * 10 + [4321]})
    config = {
        "geography": {"levels": ["town"], "off_spine": ["zone"], "no_area": {"zone": "q"}},
        "attributes": {"a": {"values": VALUES["a"]}},
        "tables": {"total": {"query": "total", "levels": ["nation"]}, "subset": subset_table},
        "protect": [{"method": "suppress", "magnitude": "amount", "p": 10}],
    }
    release = pipeline.run(config, tmp_path, data=persons, geography=AREAS)
    assert sum(release.table(name)["sum"].null_count() for name in ("total", "subset")) == 1


@pytest.mark.parametrize("seed", range(12))
def test_amounts_near_the_limit_are_protected(tmp_path, seed):
    persons = draw_persons(seed, 200)
    persons = persons.with_columns(amount=pl.col("amount") * (9 * 10**11 // persons["amount"].sum()) + seed)
    release = run_suppression(tmp_path, persons, TABLES[seed % 3], magnitude="amount", p=20)
    assert release.table("t")["sum"].max() > 10**10
