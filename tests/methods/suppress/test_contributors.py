"""Holdings and waivers, on towns by sector with margins."""

from itertools import product

import numpy as np
import polars as pl
import pytest
from scipy.optimize import linprog

import pipeline

CELLS = list(product("abc", "012"))
HOLDING, WAIVER = {"holding": "firm"}, {"waiver": "waived"}


def build_records(rows_by_cell):
    """Each row is (firm, amount, waiver flag). A cell that is not in `rows_by_cell` has nine equal firms."""
    safe_cells = {cell: [(f"{cell}{index}", 100, "no") for index in range(9)] for cell in CELLS}
    rows = [(*cell, *row) for cell, cell_rows in (safe_cells | rows_by_cell).items() for row in cell_rows]
    return pl.DataFrame(rows, ["town", "sector", "firm", "amount", "waived"], orient="row")


def run_suppression(directory, records, seed=0, **rules):
    config = {
        "geography": {"levels": ["town"]},
        "attributes": {"sector": {"values": list("012")}},
        "tables": {"t": {"query": "sector", "margins": True}},
        "protect": [{"method": "suppress", "magnitude": "amount", "group_disclosure": False, **rules}],
    }
    return pipeline.run(config, directory, data=records, geography=pl.DataFrame({"town": list("abc")}), seed=seed)


def is_null(release, town, sector):
    return release.table("t").filter(geocode=town, sector=sector)["sum"].has_nulls()


@pytest.mark.parametrize(
    ("rows", "rules", "expected"),
    [
        ([("x", 100, "no")] * 4 + [("y", 100, "no")] * 4, {}, False),
        ([("x", 100, "no")] * 4 + [("y", 100, "no")] * 4, HOLDING, True),
        ([("x", 100, "no")] * 9 + [("y", 100, "no"), ("z", 89, "no")], HOLDING, True),
        ([("x", 100, "no")] * 9 + [("y", 100, "no"), ("z", 90, "no")], HOLDING, False),
        ([("x", 900, "yes"), ("y", 100, "no"), ("z", 10, "no")], {}, True),
        ([("x", 900, "yes"), ("y", 100, "no"), ("z", 10, "no")], WAIVER, False),
        ([("x", 900, "yes"), ("y", 100, "no"), ("z", 9, "no")], WAIVER, True),
        ([("x", 900, "no"), ("y", 100, "yes"), ("z", 10, "yes")], WAIVER, True),
        ([("x", 900, "TRUE"), ("x", 100, " 1"), ("x", 10, "Yes")], HOLDING | WAIVER, False),
    ],
)
def test_holdings_and_waivers_decide_whether_a_sum_is_null(tmp_path, rows, rules, expected):
    assert is_null(run_suppression(tmp_path, build_records({("a", "0"): rows}), **rules), "a", "0") == expected


def test_a_holding_is_summed_in_a_margin(tmp_path):
    records = build_records({cell: [(name, 3000 if name == "x" else 1, "no") for name in "xyz"] for cell in CELLS[:3]})
    assert not is_null(run_suppression(tmp_path / "records", records), "a", "Total")
    assert is_null(run_suppression(tmp_path / "holdings", records, **HOLDING), "a", "Total")


def select_cells(town, sector):
    return np.array([town in (cell[0], "Total") and sector in (cell[1], "Total") for cell in CELLS])


@pytest.mark.parametrize("seed", range(6))
def test_no_holding_estimates_another_in_any_cell_or_margin(tmp_path, seed):
    random = np.random.default_rng(seed)
    cells, firms = random.integers(len(CELLS), size=40), random.geometric(0.3, 40)
    amounts = random.lognormal(6, 1, 40).astype(int) + 1
    rows = {cell: [] for cell in CELLS}
    for cell, firm, amount in zip(cells, firms.tolist(), amounts.tolist(), strict=True):
        rows[CELLS[cell]].append((str(firm), amount, "no"))
    table = run_suppression(tmp_path, build_records(rows), **HOLDING).table("t")
    table = table.with_columns(geocode=pl.when(level="town").then("geocode").otherwise(pl.lit("Total")))
    published = {(town, sector): value for town, sector, value in table.select("geocode", "sector", "sum").rows()}
    all_cells = list(product([*"abc", "Total"], [*"012", "Total"]))
    visible = [cell for cell in all_cells if published.get(cell, 0) is not None]
    equations = {
        "A_eq": [select_cells(*cell) for cell in visible],
        "b_eq": [published.get(cell, 0) for cell in visible],
    }
    parts = np.zeros((firms.max() + 1, len(CELLS)))
    np.add.at(parts, (firms, cells), amounts)
    for mask, attacker in product((select_cells(*cell) for cell in all_cells), np.unique(firms)):
        sums = parts @ mask
        subject = sums.argmax()
        expected = sums[attacker] + 1.1 * sums[subject]
        if attacker != subject and sums.sum() < expected:
            is_alone = parts[attacker] == parts.sum(axis=0)
            bounds = [(own, own if is_exact else None) for own, is_exact in zip(parts[attacker], is_alone, strict=True)]
            result = linprog(-1.0 * mask, **equations, bounds=bounds, options={"presolve": False})
            assert result.status == 3 or -result.fun >= expected - 1e-6


@pytest.mark.parametrize(
    ("rows", "rules", "message"),
    [
        ([("x", 9, "maybe")], WAIVER, "row 1, column waived: is not a flag"),
        ([("x", 9, None)], WAIVER, "row 1, column waived: is not a flag"),
        ([(None, 9, "no")], HOLDING, "row 1, column firm"),
        ([("x", 9, "no"), ("x", 9, "yes")], HOLDING | WAIVER, "row 2, column waived: is set, but not in every row"),
        ([], WAIVER | {"dominance": [{"n": 1, "k": 85}]}, "Remove waiver or dominance"),
        ([], HOLDING | {"magnitude": None}, "Name its column with magnitude"),
    ],
)
def test_invalid_contributors_are_rejected(tmp_path, rows, rules, message):
    with pytest.raises(pipeline.InputError, match=message):
        run_suppression(tmp_path, build_records({("a", "0"): rows}), **rules)


@pytest.mark.parametrize("change", [{"waived": pl.lit("yes")}, {"firm": pl.lit("x")}])
def test_the_ledger_refuses_a_second_pattern_from_other_holdings_or_waivers(tmp_path, change):
    records = build_records({("a", "0"): [("x", 9000, "no"), ("y", 9, "no"), ("z", 9, "no")]})
    run_suppression(tmp_path / "first", records, seed=None, **HOLDING, **WAIVER)
    with pytest.raises(pipeline.InputError, match="released before"):
        run_suppression(tmp_path / "second", records.with_columns(**change), seed=None, **HOLDING, **WAIVER)
