"""The sensitivity against brute force, the accounting, and the noise that is drawn."""

from fractions import Fraction
from itertools import combinations, product

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal

import pipeline
from pipeline.methods.adaptive import overlap
from pipeline.methods.adaptive.budget import compute_sensitivity
from pipeline.methods.adaptive.measure import BatchMeasurer, LevelPlan
from pipeline.methods.adaptive.true_counts import GroupCounts
from pipeline.privacy.keys import Key
from pipeline.release.inputs import ReleaseInputs
from tests.methods.adaptive.cases import AREAS, CODES, PERSONS, create_config, generate_areas

CODE_SETS = st.lists(st.frozensets(st.integers(0, 6), min_size=1), max_size=7).map(tuple)


def build_component(config, areas=AREAS):
    """Return the inputs of `config`, and its adaptive tables with their mechanisms."""
    inputs = ReleaseInputs.from_config(config, areas)
    return inputs, inputs.steps.table_step._adaptive


@settings(max_examples=60)
@given(CODE_SETS, CODE_SETS, st.integers(1, 4))
def test_max_memberships_equal_brute_force(alone_sets, any_sets, column_count):
    persons = (set(codes) for size in range(1, column_count + 1) for codes in combinations(range(7), size))
    expected = max(
        sum(codes <= group for group in alone_sets) + sum(bool(codes & group) for group in any_sets)
        for codes in persons
    )
    assert overlap.compute_max_memberships(alone_sets, any_sets, column_count) == expected


def test_max_memberships_exceed_the_greedy_solution():
    any_sets = tuple(map(frozenset, [{0, 1}, {0, 1}, {0, 2}, {0, 2}, {1}, {2}]))  # greedy would take code 0 first
    assert overlap.compute_max_memberships((), any_sets + tuple(map(frozenset, [{0, 1}, {0, 2}])), 2) == 8


def test_nested_sets_of_the_census_size_have_an_exact_maximum():
    detailed = [frozenset([code]) for code in range(1500)]
    sets = (*detailed, *(frozenset(range(start, start + 300)) for start in range(0, 1500, 300)))
    assert overlap.compute_max_memberships(tuple(detailed), tuple(detailed), 8) == 8
    assert overlap.compute_max_memberships(sets, sets, 8) == 8 + 5


def test_too_many_intersections_are_refused(monkeypatch):
    monkeypatch.setattr(overlap, "_MAX_INTERSECTION_STEPS", 1000)
    sets = tuple(frozenset(range(30)) - {code} for code in range(30))
    with pytest.raises(pipeline.InputError, match="Split the list"):
        overlap.compute_max_memberships(sets, (), 2)


def compute_histograms(inputs, table, datasets):
    """Return the tract counts of each detail, [dataset, cell], through the reader and the aggregation of a run."""
    frames = [pl.DataFrame(rows, ["block", "hid", "role", "sex", "code1", "code2"], orient="row") for rows in datasets]
    frame = pl.concat(rows.with_columns(pl.col("hid") + 10 * index, age=0) for index, rows in enumerate(frames))
    records, histograms = inputs.reader.read_records(frame, False), []
    for indices in np.arange(len(frame)).reshape(len(datasets), -1):
        counts, rows = GroupCounts.from_records(table, records.take_rows(indices)), np.arange(2 * len(table.groups))
        histograms.append([counts.compute_cells(1, detail, rows).reshape(-1) for detail in range(len(table.queries))])
    return [np.array(detail_histograms) for detail_histograms in zip(*histograms, strict=True)]


def find_worst_change(histograms):
    changes = np.abs(histograms[:, None] - histograms[None])
    return changes.sum(axis=2).max(), (changes**2).sum(axis=2).max(), changes.max()


def get_norms(sensitivity):
    return sensitivity.l1, sensitivity.l2_squared, sensitivity.l_infinity


def test_person_sensitivity_equals_brute_force():
    config = create_config(levels=["nation", "tract"], details=["sex"], thresholds=[5])
    inputs, component = build_component(config, generate_areas(2))
    (table,), codes = component.design.tables, ["", *CODES]
    records = product(["b0", "b2"], [0], ["head"], "fm", codes, codes)
    totals, cells = compute_histograms(inputs, table, [[record] for record in records])
    assert find_worst_change(totals) == get_norms(compute_sensitivity(table, is_total=True)) == (8, 8, 1)
    assert find_worst_change(cells) == get_norms(compute_sensitivity(table, is_total=False))


def test_household_sensitivity_equals_brute_force():
    config = create_config(unit="households", levels=["nation", "tract"], details=["pair"], thresholds=[5])
    inputs, component = build_component(config, generate_areas(2))
    (table,), worst_changes = component.design.tables, []
    for sizes in [(1, 1), (1, 2), (2, 2)]:
        others = [
            ("b0", hid, "member" if rank else "head", "f", "a", "") for hid in (0, 1) for rank in range(sizes[hid])
        ]
        # The changed record is a member of either household, or the only member of a third.
        roles = [("b0", 0, "member"), ("b0", 1, "member"), ("b0", 2, "head"), ("b2", 2, "head")]
        changed = [(*role, "f", *codes) for role in roles for codes in product(["a", "c"], ["", "b", "d"])]
        histograms = compute_histograms(inputs, table, [[*others, record] for record in changed])
        worst_changes.append(list(map(find_worst_change, histograms)))
    totals, cells = map(tuple, np.max(worst_changes, axis=0))
    assert totals == get_norms(compute_sensitivity(table, is_total=True))
    assert cells == get_norms(compute_sensitivity(table, is_total=False)) == (16, 32, 2)


@pytest.mark.parametrize("budget", [{"share": "1/5"}, {"share": None, "rho": "4"}])
def test_all_tables_spend_exactly_the_rho_of_the_step(budget):
    inputs, component = build_component(create_config(**budget))
    assert [(level.sizes.cost, level.cells.cost) for level in component.mechanisms[0]] == [
        (Fraction(2, 5), Fraction(18, 5))
    ] * 4
    assert sum(sum(rhos.values()) for rhos in inputs.steps.table_step.budget.query_rhos) == 20 - 16


def test_the_cost_of_a_household_includes_both_stages():
    config = create_config(unit="households", details=["size"], thresholds=[5])
    costs = dict(pipeline.plan(config, geography=AREAS).guarantee.household_costs)
    # Ordinary tables have rho = 4. A household changes a total by 1, like a person, and a cell by 1 instead of 2.
    assert costs[3] == 4 * 3**2 + Fraction(16, 10) + Fraction(144, 10) / 4


@pytest.mark.parametrize("margin", [1, 3, 11, 50])
def test_a_target_margin_covers_nine_tenths_of_the_noise(margin):
    _, component = build_component(create_config("100", share=None, margin=margin))
    noise = np.arange(-1000, 1001)
    masses = np.exp(-(noise**2) / (2 * float(component.mechanisms[0][0].cells.variance)))
    assert 0.9 <= masses[np.abs(noise) <= margin].sum() / masses.sum() < 0.92


def test_the_stated_epsilon_bounds_the_loss_of_every_group_and_stage():
    config = create_config("2", share="1/2", levels=["nation"])
    config["protect"][0] |= {"levels": {"block": {"weight": 1, "queries": {"total": 1}}}, "delta": "1e-6"}
    epsilon = float(pipeline.plan(config, geography=AREAS).guarantee.epsilon)
    # One person changes 8 cells in each stage, and 2 of TopDown's. Their losses are multiples of 1 / 80.
    masses, offset = np.ones(1), 0
    for variance, cell_count in [(Fraction(40), 8), (Fraction(40, 9), 8), (Fraction(1), 2)]:
        noise, step = np.arange(-50, 51), int(80 / variance)
        cell_masses = np.zeros(100 * step + 1)
        cell_masses[::step] = np.exp(-(noise**2) / (2 * float(variance)))
        for _ in range(cell_count):
            masses, offset = signal.fftconvolve(masses, cell_masses / cell_masses.sum()), offset + step / 2 - 50 * step
    losses = (offset + np.arange(len(masses))) / 80
    assert 0.9e-6 < masses @ -np.expm1(np.minimum(epsilon - losses, 0)) <= 1e-6


def test_noise_is_independent_and_does_not_depend_on_the_batch():
    inputs, component = build_component(create_config("1", levels=["nation", "block"], share="1/100"))
    (table,), (mechanisms,) = component.design.tables, component.mechanisms
    counts = GroupCounts.from_records(table, inputs.reader.read_records(PERSONS.clear(), False))
    plans = [LevelPlan(level, [0, 30, 60], Key.from_seed(index)) for index, level in enumerate(mechanisms)]

    def measure_blocks(first_group):
        measurer = BatchMeasurer(counts.slice_groups(first_group, 7), first_group, plans)
        return measurer.measure_cells(sizes := measurer.measure_sizes(), measurer.select_details(sizes))[1]

    whole, batch = measure_blocks(0), measure_blocks(2)
    assert np.array_equal(whole.sizes[2:], batch.sizes)
    assert all(np.array_equal(cells[-len(part) :], part) for cells, part in zip(whole.cells, batch.cells, strict=True))
    assert np.array_equal(whole.details, np.digitize(whole.sizes, [0, 30, 60]))
    assert whole.sizes.var() == pytest.approx(4000, rel=0.25)
    assert np.concatenate([cells.reshape(-1) for cells in whole.cells]).var() == pytest.approx(4000 / 9, rel=0.15)
    assert abs(np.corrcoef(whole.sizes[whole.details == 0], whole.cells[0][:, 0])[0, 1]) < 0.3
