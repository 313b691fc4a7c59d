"""Conversions between rho and epsilon, and the privacy loss of TopDown's measurements."""

import math
from fractions import Fraction
from itertools import combinations, product

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar

import pipeline
from geography import Histogram
from pipeline.methods.topdown.measure import NoisyMeasurements
from pipeline.privacy.guarantee import Guarantee, convert_epsilon_to_rho, convert_rho_to_epsilon
from pipeline.privacy.keys import Key
from pipeline.release.inputs import ReleaseInputs
from pipeline.storage.manifest import StoredGuarantee

DELTA = Fraction(1, 10**10)
AREAS = pl.DataFrame({"geoid": ["111", "112", "121", "211", "311", "312"]})


def create_inputs(levels):
    config = {
        "geography": {"code": "geoid", "levels": {"state": 1, "county": 2, "block": 3}},
        "attributes": {
            "a": {"values": [1, 2]},
            "b": {"values": [1, 2, 3], "groupings": {"g": {"x": [1, 2], "y": [3]}}},
        },
        "tables": {"t": "g"},
        "protect": [{"method": "topdown", "rho": "7/3", "levels": levels}],
    }
    return ReleaseInputs.from_config(config, AREAS)


UNEVEN_LEVELS = {
    "nation": {"weight": 1, "queries": {"g": 1}},
    "state": {"weight": 2, "queries": {"total": 1, "a * b": 3, "a": 0}},
    "block": {"weight": "1/3", "queries": {"b * a": 2, "a * g": "0.5"}},
}


@pytest.mark.parametrize(
    ("rho", "certified_epsilon"),
    [
        (Fraction(293764, 114921), Fraction(17849145, 1041158)),
        (Fraction(11417641, 152349649), Fraction(1455307, 588081)),
    ],
)
def test_epsilon_matches_the_census_bureau_certificates(rho, certified_epsilon):
    assert float(convert_rho_to_epsilon(rho, DELTA)) == pytest.approx(float(certified_epsilon), rel=1e-6)


@settings(max_examples=30)
@given(st.fractions(Fraction(1, 1000), 50, max_denominator=1000), st.integers(3, 15))
def test_epsilon_attains_the_declared_delta_and_rho_round_trips(rho, digits):
    delta = Fraction(1, 10**digits)
    epsilon = convert_rho_to_epsilon(rho, delta)

    def compute_log_delta(order):
        return (order - 1) * (order * rho - epsilon) + order * math.log(1 - 1 / order) - math.log(order - 1)

    assert minimize_scalar(compute_log_delta, bounds=(1.001, 1000)).fun == pytest.approx(math.log(delta), abs=1e-6)
    assert rho * (1 - Fraction(1, 10**7)) < convert_epsilon_to_rho(epsilon, delta) <= rho


def test_printed_privacy_parameters_are_rounded_up():
    assert "delta = 3.33334e-07" in str(Guarantee(Fraction(1), Fraction(1, 3_000_000)))
    assert "rho = 0.3333334 " in str(Guarantee(Fraction(1, 3), DELTA))
    assert StoredGuarantee.from_guarantee(Guarantee(Fraction(1, 3), DELTA)).epsilon >= convert_rho_to_epsilon(
        Fraction(1, 3), DELTA
    )


def test_a_budget_in_epsilon_is_not_exceeded(town):
    town.replace_text("config.toml", 'rho = "1"', 'epsilon = 4.5\ndelta = "1e-6"\naccounting = "zcdp"')
    guarantee = pipeline.plan(town.config).guarantee
    assert guarantee.delta == Fraction(1, 10**6)
    assert Fraction("4.4999") < convert_rho_to_epsilon(guarantee.rho, guarantee.delta) <= Fraction("4.5")


@pytest.mark.parametrize("levels", [{}, UNEVEN_LEVELS])
def test_every_root_to_leaf_path_spends_exactly_rho(levels):
    inputs = create_inputs(levels)
    spent = np.full(len(AREAS), Fraction(0))
    for level, budget in zip(inputs.design.hierarchy.spine, inputs.steps.table_step.budget.levels, strict=True):
        spent += [
            sum(mechanism.cost for mechanism in budget.mechanisms[profile] if mechanism)
            for profile in budget.layout.profile[level.map_leaves_to_areas()]
        ]
    assert set(spent) == {Fraction(7, 3)}


def test_a_chain_of_only_children_is_measured_once_with_its_rhos_added():
    _, state, county, block = create_inputs(UNEVEN_LEVELS).steps.table_step.budget.levels
    mechanisms = state.mechanisms[state.layout.profile[1]]
    merged = {query.name: mechanism.cost for query, mechanism in zip(state.queries, mechanisms, strict=True)}
    assert merged == {"total": Fraction(7, 20), "a * b": Fraction(21, 20) + Fraction(14, 75), "a * g": Fraction(7, 150)}
    assert county.layout.is_measured.any(axis=1).tolist() == [False, True, False, False]
    assert block.layout.is_measured.any(axis=1).tolist() == [True, True, False, False, True, True]


@pytest.mark.parametrize("levels", [{}, UNEVEN_LEVELS])
def test_the_privacy_loss_between_neighbours_is_at_most_rho(levels):
    """With a fixed key the noise cancels between neighbours. A difference c costs c**2 / (2 * variance)."""
    inputs = create_inputs(levels)
    spine, budget = inputs.design.hierarchy.spine, inputs.steps.table_step.budget

    def measure_neighbour(block, cell):
        counts = np.ones((len(AREAS), 6), np.int64)
        counts[block, cell] += 1
        arguments = Key.from_seed(0), inputs.design.hierarchy, budget
        source = NoisyMeasurements(Histogram.from_dense(counts), *arguments)
        return np.concatenate([source.slice_areas(depth, 0, len(level))().ravel() for depth, level in enumerate(spine)])

    layouts = [level.layout for level in budget.levels]
    variances = np.concatenate(
        [
            np.repeat(layout.variances[layout.profile], np.diff(layout.column_offsets), axis=1).ravel()
            for layout in layouts
        ]
    )
    neighbours = [measure_neighbour(*record) for record in product(range(len(AREAS)), range(6))]
    losses = [((first - second) ** 2 / (2 * variances)).sum() for first, second in combinations(neighbours, 2)]
    assert not np.array(neighbours)[:, np.isinf(variances)].any(), "a measurement with infinite variance is nonzero"
    assert 0.8 * 7 / 3 < max(losses) <= 7 / 3 + 1e-12
    if levels:  # the root's total never changes, so the bound is tight only if that total is not measured
        assert max(losses) == pytest.approx(7 / 3)


def test_published_measurements_have_the_declared_variance_in_empty_areas(tmp_path):
    config = {
        "geography": {"levels": ["area"]},
        "attributes": {"a": {"values": list(range(50))}, "b": {"values": list(range(50))}},
        "tables": {"t": "total"},
        "protect": [{"method": "topdown", "rho": "0.1", "publish_measurements": True}],
    }
    config["protect"][0]["levels"] = {"area": {"weight": 1, "queries": {"a": 1, "b": 3}}}
    areas, empty_records = pl.DataFrame({"area": range(400)}), pl.DataFrame(schema=["area", "a", "b"])
    release = pipeline.run(config, tmp_path, data=empty_records, geography=areas, seed=1)
    measurements = pl.read_parquet(release.public / "measurements/area.parquet")
    noise = {name: rows["values"].explode().to_numpy() for (name,), rows in measurements.group_by("query")}
    assert dict(measurements.select("query", "variance").unique().rows()) == {"a": 40, "b": pytest.approx(40 / 3)}
    assert noise["a"].var() == pytest.approx(40, rel=0.05)  # five standard errors
    assert noise["b"].var() == pytest.approx(40 / 3, rel=0.05)
    assert abs(np.corrcoef(noise["a"], noise["b"])[0, 1]) < 0.035
