"""Rounding against CP-SAT, and the implied constraints against brute force."""

from itertools import product

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ortools.sat.python import cp_model

from geography import build_hierarchy
from invariants import UNBOUNDED, InvariantError, Limits, Rule, derive_constraints, implied
from invariants.repair import find_nearest_feasible
from invariants.rounding import PartitionChain, round_sibling_group
from invariants.system import RowSystem

CELLS = np.arange(12)
ATOM_LABELS, PAIR_LABELS = CELLS // 4, CELLS // 2
SYSTEM = RowSystem.from_labellings(np.ones(12, bool), [ATOM_LABELS])
CHAIN = PartitionChain.from_system(SYSTEM, [PAIR_LABELS])
TOTAL_WEIGHT = 3
SUM_MATRIX = np.vstack(
    [np.ones(12, bool), *(labels == np.unique(labels)[:, None] for labels in (ATOM_LABELS, PAIR_LABELS, CELLS))]
)
WEIGHTS = np.array([TOTAL_WEIGHT] + [1] * (len(SUM_MATRIX) - 1))


def create_unbounded_limits(sibling_count):
    shape = (sibling_count, SYSTEM.row_count)
    return Limits(SYSTEM, np.zeros(shape, int), np.full(shape, UNBOUNDED))


def compute_min_distance(fit, parent):
    """Return the minimum weighted L1 distance from `fit` over roundings of each nested sum to its floor or ceiling."""
    model, cost = cp_model.CpModel(), 0
    counts = np.array([[model.new_int_var(0, int(parent.max()), "") for _ in row] for row in fit])
    for column, count in zip(counts.T, parent.tolist(), strict=True):
        model.add(sum(column) == count)
    for row, target_sums in zip(counts, fit @ SUM_MATRIX.T, strict=True):
        for members, value, weight in zip(SUM_MATRIX, target_sums, WEIGHTS, strict=True):
            floor, is_rounded_up = int(value + 1e-9), model.new_bool_var("")
            model.add(sum(row[members]) == floor + is_rounded_up * int(value - floor > 1e-9))
            cost += weight * ((value - floor) + (1 - 2 * (value - floor)) * is_rounded_up)
    model.minimize(cost)
    solver = cp_model.CpSolver()
    solver.parameters.num_workers, solver.parameters.linearization_level = 1, 2
    assert solver.solve(model) == cp_model.OPTIMAL
    return solver.objective_value


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.integers(2, 6))
def test_rounding_attains_the_cp_sat_optimum(seed, sibling_count):
    generator = np.random.default_rng(seed)
    parent = generator.integers(1, 9, 12)
    # Eighths are far coarser than the hash that breaks ties, so the optimum must be met exactly.
    fit = generator.multinomial(8 * parent, generator.dirichlet(np.ones(sibling_count) / 2, 12)).T / 8
    order = generator.permutation(12)
    counts = round_sibling_group(
        fit[:, order].copy(), order, parent[order], create_unbounded_limits(sibling_count), CHAIN, TOTAL_WEIGHT, seed
    )
    errors = np.abs((counts[:, np.argsort(order)] - fit) @ SUM_MATRIX.T)
    assert (counts.sum(axis=0) == parent[order]).all()
    assert errors.max() < 1
    assert (errors @ WEIGHTS).sum() == pytest.approx(compute_min_distance(fit, parent))


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.booleans())
def test_rounding_satisfies_limits_that_the_fit_violates(seed, has_parent):
    generator = np.random.default_rng(seed)
    true_counts = generator.integers(0, 9, (4, 12))
    sums = SYSTEM.sum_rows(true_counts.reshape(4, 3, 4).sum(axis=2))
    limits = Limits(
        SYSTEM, sums - generator.integers(2, size=sums.shape), sums + generator.integers(2, size=sums.shape)
    )
    parent = true_counts.sum(axis=0) if has_parent else None
    counts = round_sibling_group(generator.uniform(0, 9, (4, 12)), CELLS, parent, limits, CHAIN, TOTAL_WEIGHT, 0)
    actual_sums = SYSTEM.sum_rows(counts.reshape(4, 3, 4).sum(axis=2))
    assert counts.min() >= 0
    assert ((limits.lower <= actual_sums) & (actual_sums <= limits.upper)).all()
    assert parent is None or (counts.sum(axis=0) == parent).all()


def test_ties_do_not_favour_low_codes():
    fit, limits = np.full((4, 1), 0.25), create_unbounded_limits(4)
    round_up_counts = sum(
        round_sibling_group(fit, CELLS[:1], np.ones(1, int), limits, CHAIN, 1, 4 * group_index)
        for group_index in range(2000)
    )
    assert np.abs(round_up_counts - 500).max() < 90


def build_constraints(codes, rules, cell_count):
    areas = pl.DataFrame({"tract": [code[0] for code in codes], "block": codes})
    return derive_constraints(build_hierarchy(areas, ["tract", "block"])[0], np.ones(cell_count, bool), rules)


def test_a_parent_within_summed_bounds_but_infeasible_for_its_blocks_is_repaired():
    upper_bounds = np.array([[99, 99, 0, 0], [0, 0, 99, 99]])
    totals = Rule("totals", 2, np.zeros(4, int), np.full((2, 1), 10), np.full((2, 1), 10))
    types = Rule("types", 2, np.arange(4), 0 * upper_bounds, upper_bounds)
    root = build_constraints(["11", "12"], [totals, types], 4)[0]
    repaired = find_nearest_feasible(np.array([[9, 9, 1, 1]]), root, None).counts[0]
    assert repaired[:2].sum() == repaired[2:].sum() == 10
    assert np.abs(repaired - [9, 9, 1, 1]).sum() == 16


@settings(max_examples=40)
@given(st.integers(0, 10**6))
def test_the_feasible_set_of_the_root_equals_the_sums_of_feasible_blocks(seed):
    generator, codes = np.random.default_rng(seed), ["11", "12", "13", "21", "22"]
    true_counts, candidates = (
        generator.multinomial(generator.integers(1, 4, 5), np.ones(4) / 4),
        np.array([*product(range(4), repeat=4)]),
    )
    rules, is_feasible = [], np.ones((5, len(candidates)), bool)
    for labels, slack in [([0, 0, 0, 0], 0), ([0, 1, 2, 3], 3), ([0, 1, 0, 1], 2), ([0, 0, 1, -1], 2)][: 2 + seed % 3]:
        members = np.array(labels)[:, None] == np.arange(max(labels) + 1)
        sums = true_counts @ members
        lower, upper = (np.maximum(sums + sign * generator.integers(slack + 1, size=sums.shape), 0) for sign in (-1, 1))
        rules.append(Rule("rule", 2, np.array(labels), lower, upper))
        is_feasible &= ((lower[:, None] <= candidates @ members) & (candidates @ members <= upper[:, None])).all(axis=2)
    reachable = {(0, 0, 0, 0)}
    for is_block_feasible in is_feasible:
        reachable = {
            tuple(counts + block_counts) for counts in reachable for block_counts in candidates[is_block_feasible]
        }
    root = build_constraints(codes, rules, 4)[0]
    for target in generator.multinomial(true_counts.sum(), np.ones(4) / 4, 5):
        nearest = find_nearest_feasible(target[None, root.system.example_cells], root, None).counts[0]
        nearest = nearest[root.system.atom_of_cell]
        assert tuple(nearest) in reachable
        assert np.abs(nearest - target).sum() == np.abs(np.array([*reachable]) - target).sum(axis=1).min()


def test_crossing_rules_above_the_lookahead_limit_are_rejected_by_name(monkeypatch):
    monkeypatch.setattr(implied, "MAX_LOOKAHEAD", 10)
    margins = np.full((4, 2), 5)
    rules = [
        Rule(name, 2, np.array(labels), margins, margins)
        for name, labels in [("sex", [0, 0, 1, 1]), ("age", [0, 1, 0, 1])]
    ]
    with pytest.raises(InvariantError, match="together: sex; age"):
        build_constraints(["11", "12", "21", "22"], rules, 4)
