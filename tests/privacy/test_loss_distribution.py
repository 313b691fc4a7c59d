"""The epsilon from the privacy loss distribution, against exact enumeration of the noise."""

from collections import Counter
from decimal import Decimal, localcontext
from fractions import Fraction
from itertools import combinations, combinations_with_replacement, product
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest
from scipy.optimize import brentq
from scipy.special import logsumexp

import pipeline
from geography import Histogram
from pipeline.methods.topdown.allocation import allocate_budget
from pipeline.methods.topdown.measure import NoisyMeasurements
from pipeline.model.universe import Stability
from pipeline.privacy.accountant import Accountant
from pipeline.privacy.clamping import Clamp
from pipeline.privacy.guarantee import Guarantee, convert_rho_to_epsilon
from pipeline.privacy.keys import Key
from pipeline.privacy.loss_distribution import compute_pld_epsilon
from pipeline.privacy.mechanisms import Sensitivity
from pipeline.release.inputs import ReleaseInputs

DELTA = Fraction(1, 10**10)
PERSON, HOUSEHOLD, HOUSING_UNIT = Stability(1, 1), Stability(2, 2), Stability(2, 1)
PERSON_COUNTS = Sensitivity.from_counts(PERSON)


def compute_exact_epsilon(changes, delta=DELTA):
    """Return the epsilon of cells with these (variance, change), by enumerating the noise with no grid of losses."""
    losses, masses = np.zeros(1), np.ones(1)
    for variance in {variance for variance, _ in changes}:
        shifts = [abs(int(change)) for other, change in changes if other == variance]
        variance, weighted_sum = float(variance), np.ones(1)  # the distribution of sum(shift * noise)
        noise = np.arange(-(radius := int(14 * variance**0.5) + 2), radius + 1)
        for shift in shifts:
            spread = np.zeros(2 * radius * shift + 1)
            spread[::shift] = np.exp(-(noise**2) / (2 * variance) - logsumexp(-(noise**2) / (2 * variance)))
            weighted_sum = np.convolve(weighted_sum, spread)
        sums = np.arange(len(weighted_sum)) - radius * sum(shifts)
        losses = np.add.outer(losses, (np.square(shifts).sum() - 2 * sums) / (2 * variance)).ravel()
        masses = np.outer(masses, weighted_sum).ravel()
        losses, masses = (values[masses > 1e-14 * float(delta)] for values in (losses, masses))

    def compute_excess(epsilon):
        return masses @ -np.expm1(np.minimum(epsilon - losses, 0)) / float(delta) - 1

    return brentq(compute_excess, 0, losses.max(), xtol=1e-12) if compute_excess(0) > 0 else 0


def compute_guarantee(rhos, delta=DELTA, sensitivity=PERSON_COUNTS):
    accountant = Accountant(Guarantee(sum(map(Fraction, rhos)), delta), leaf_count=1)
    for rho in rhos:
        accountant.create_mechanism(sensitivity, Fraction(rho))
    return accountant.compute_tight_guarantee()


@pytest.mark.parametrize("delta", ["0.01", "1e-6", "1e-10", "1e-30"])
@pytest.mark.parametrize("rhos", [["1"], ["1/300"], ["7"], ["900"], ["1/2", "1/3", "2"], ["1/10"] * 20 + ["1/7"]])
def test_epsilon_is_just_above_the_exact_value(rhos, delta):
    exact = compute_exact_epsilon([(1 / Fraction(rho), change) for rho in rhos for change in (1, -1)], Fraction(delta))
    assert exact <= compute_guarantee(rhos, Fraction(delta)).epsilon <= exact * 1.002


@pytest.mark.parametrize("digits", [10, 40, 100])
def test_the_stated_epsilon_attains_delta_in_high_precision_arithmetic(digits):
    """This uses the definition of delta on the two output distributions, and no floats."""
    epsilon = compute_guarantee(["3/4"], Fraction(1, 10**digits)).pld_epsilon
    with localcontext(prec=60):
        weights = {noise: (Decimal(-3 * noise**2) / 8).exp() for noise in range(-41, 42)}

        def compute_delta(epsilon):
            ratio, outputs = (Decimal(epsilon.numerator) / epsilon.denominator).exp(), range(-40, 41)
            excesses = (
                weights[first] * weights[second] - ratio * weights[first + 1] * weights[second - 1]
                for first, second in product(outputs, outputs)
            )
            return sum(excess for excess in excesses if excess > 0) / sum(weights.values()) ** 2

        assert compute_delta(epsilon) <= Decimal(10) ** -digits < compute_delta(epsilon * Fraction("0.999"))


@pytest.mark.parametrize(
    ("sensitivity", "rho", "possible_changes"),
    [
        (Sensitivity.from_counts(HOUSING_UNIT), "1/2", [(1, -1, 1, -1), (1, -1)]),
        (Sensitivity.from_counts(HOUSEHOLD), "1/10", [(2, -2), (2, -1, -1), (1, -1, 1, -1)]),
        (Sensitivity.from_counts(Stability.from_join(3)), "1/10", [(6, -6), (6, -3, -3), (6, -5, -1), (3, -3, 3, -3)]),
        (Sensitivity(l1=6, l2_squared=6, l_infinity=1), "1/2", [(1, -1) * 3, (1, -1) * 2]),  # 3 overlapping groups
        (Sensitivity.from_sums(PERSON, Clamp(0, 9)), "1", [(9, -9), (9, -8), (9,)]),
        (Sensitivity.from_sums(PERSON, Clamp(-5, 5)), "1", [(10,), (9,), (5, 5)]),
        (Sensitivity.from_sums(PERSON, Clamp(-1, 1)), "1/20", [(2,), (1, 1)]),
        (PERSON_COUNTS, "1/20000", [(1, -1)]),
    ],
)
def test_epsilon_covers_every_change_within_the_sensitivity(sensitivity, rho, possible_changes):
    variance = sensitivity.l2_squared / (2 * Fraction(rho))
    exact = max(compute_exact_epsilon([(variance, change) for change in changes]) for changes in possible_changes)
    assert exact <= compute_guarantee([rho], sensitivity=sensitivity).pld_epsilon <= exact * 1.02


@pytest.mark.parametrize(
    ("rho", "delta", "stability"),
    [("8", DELTA, HOUSEHOLD), ("1", DELTA, HOUSEHOLD), ("1e7", DELTA, PERSON), ("1", Fraction(1, 10**400), PERSON)],
)
def test_epsilon_is_converted_from_rho_where_no_smaller_one_is_proven(rho, delta, stability):
    guarantee = compute_guarantee([rho], delta, Sensitivity.from_counts(stability))
    assert (guarantee.pld_epsilon, guarantee.epsilon) == (None, convert_rho_to_epsilon(Fraction(rho), delta))


@pytest.mark.parametrize(
    ("rhos", "expected"), [(["1/2", "1/3", "1/7", "1/50"] * 3, 18.049707), (["1/100", "1/300"] * 10, 3.207812)]
)
def test_epsilon_agrees_with_dp_accounting(rhos, expected):
    """`expected` is from dp-accounting 0.7.0: `from_discrete_gaussian_mechanism`, connect-the-dots, interval 1e-3."""
    assert float(compute_guarantee(rhos).epsilon) == pytest.approx(expected, rel=2e-4)


def test_the_worst_pair_of_paths_can_be_two_different_paths():
    variances = [Fraction(1, 2), Fraction(2, 5)]
    exact = {
        pair: compute_exact_epsilon([(v, 1) for v in pair]) for pair in combinations_with_replacement(variances, 2)
    }
    accountant = Accountant(Guarantee(Fraction(4), DELTA), leaf_count=2)
    for leaf, variance in enumerate(variances):
        accountant.create_mechanism(PERSON_COUNTS, 1 / variance, np.arange(2) == leaf)
    assert max(exact, key=exact.get) == tuple(variances)
    assert exact[*variances] <= accountant.compute_tight_guarantee().epsilon <= exact[*variances] * 1.001


def test_reordered_leaves_keep_their_mechanisms():
    accountant = Accountant(Guarantee(Fraction(1), DELTA), leaf_count=3)
    accountant.create_mechanism(PERSON_COUNTS, Fraction(1), np.arange(3) == 0)
    accountant.reorder_leaves(np.array([1, 2, 0]))
    accountant.create_mechanism(PERSON_COUNTS, Fraction(1), np.arange(3) != 1)
    assert accountant.compute_tight_guarantee() == compute_guarantee(["1"])


AREAS = pl.DataFrame({"geoid": ["111", "112", "121", "211", "311", "312"]})
LEVELS = {name: {"weight": 1, "queries": {"a": 1}} for name in ("nation", "state", "county", "block")}


def create_config(**step):
    return {
        "geography": {"code": "geoid", "levels": {"state": 1, "county": 2, "block": 3}},
        "attributes": {"a": {"values": [1, 2]}},
        "tables": {"t": "a", "population": "total"},
        "protect": [{"method": "topdown", **step}],
    }


@pytest.mark.parametrize("rho", ["3", "5", "8"])
def test_topdown_states_the_epsilon_of_the_worst_neighbours(rho):
    """With a fixed key the noise cancels between neighbours, which leaves the changes of the measured cells."""
    inputs = ReleaseInputs.from_config(create_config(rho=rho, levels=LEVELS), AREAS)
    hierarchy, budget = inputs.design.hierarchy, inputs.steps.table_step.budget

    def measure_record(index):
        counts = Histogram.from_dense((np.arange(2 * len(AREAS)) == index).reshape(-1, 2).astype(np.int64))
        source = NoisyMeasurements(counts, Key.from_seed(0), hierarchy, budget)
        levels = enumerate(hierarchy.spine)
        return np.concatenate([source.slice_areas(depth, 0, len(level))().ravel() for depth, level in levels])

    variances = np.concatenate([layout.variances[layout.profile].repeat(2) for layout in budget.layouts])
    differences = [first - second for first, second in combinations(map(measure_record, range(2 * len(AREAS))), 2)]
    distinct = {
        tuple(sorted(zip(variances[change != 0], abs(change[change != 0]), strict=True))) for change in differences
    }
    assert len(set(variances[np.isfinite(variances)])) == 3, "chains of 1, 2 and 3 areas occur"
    exact = max(map(compute_exact_epsilon, distinct))
    assert exact <= inputs.steps.properties.guarantee.pld_epsilon <= exact * 1.001


@pytest.mark.parametrize("method", ["topdown", "noise"])
@pytest.mark.parametrize(("epsilon", "delta"), [("0.05", "1e-10"), ("4.5", "1e-6"), ("17.14", "1e-10"), ("1", "0.1")])
def test_a_budget_in_epsilon_is_spent_and_not_exceeded(method, epsilon, delta):
    tight, converted = (
        pipeline.plan(create_config(method=method, epsilon=epsilon, delta=delta, **step), geography=AREAS).guarantee
        for step in ({}, {"accounting": "zcdp"})
    )
    assert Fraction(epsilon) * Fraction("0.999") < tight.pld_epsilon <= Fraction(epsilon)
    assert converted.pld_epsilon is None
    assert Fraction(epsilon) * Fraction("0.99999") < converted.epsilon <= Fraction(epsilon)
    assert tight.rho > converted.rho * Fraction("1.04")


def test_caps_that_allow_only_the_converted_rho_still_give_a_plan():
    caps = {"nation": 0, "state": 0, "county": "0.086", "block": "0.1"}
    tight, converted = (
        pipeline.plan(create_config(epsilon=4, plan={"caps": caps}, accounting=accounting), geography=AREAS).guarantee
        for accounting in ("pld", "zcdp")
    )
    assert (tight.rho, tight.epsilon < converted.epsilon <= 4) == (converted.rho, True)


def test_laplace_noise_rejects_accounting():
    config = create_config(method="noise", distribution="laplace", epsilon=1, accounting="pld")
    with pytest.raises(pipeline.InputError, match="no accounting"):
        pipeline.plan(config, geography=AREAS)


def test_housing_units_and_persons_are_paired_by_leaf_on_an_optimised_spine():
    areas = pl.DataFrame({"block": range(8), "tract": list("01112333"), "place": list("abbbaaaa"), "units": 5})
    config = create_config(rho=3, housing={"rho": "1/2", "levels": {"tract": 1, "block": 1}})
    config["protect"][0]["levels"] = dict.fromkeys(("tract", "block"), LEVELS["block"])
    config["geography"] = {"levels": ["tract", "block"], "off_spine": ["place"], "optimise_for": ["place"]}
    config["housing"] = {"path": "housing.csv", "units": "units"}
    config["invariants"] = {"bound": [{"units": "units", "per_unit": [0, 99]}]}
    step = ReleaseInputs.from_config(config, areas).steps.table_step
    allocation = allocate_budget(step.spines, step.settings)

    def list_mechanisms(design, budget, block):
        leaf = design.hierarchy.finest.codes.index_of(str(block))
        return [
            mechanism
            for level, level_budget in zip(design.hierarchy.spine, budget.levels, strict=True)
            for mechanism in level_budget.mechanisms[level_budget.layout.profile[level.map_leaves_to_areas()[leaf]]]
            if mechanism
        ]

    def count_mechanisms(block):
        housing = list_mechanisms(step.spine.declared, allocation.occupancy.budget, block)
        return frozenset(Counter(housing + list_mechanisms(step.spine.measured, allocation.persons, block)).items())

    with patch("pipeline.privacy.accountant.compute_pld_epsilon", wraps=compute_pld_epsilon) as spy:
        allocation.accountant.compute_tight_guarantee()
    groups, paths, _ = spy.call_args.args
    actual = {frozenset(Counter(item for index in path for item in groups[index]).items()) for path in paths}
    assert actual == set(map(count_mechanisms, range(len(areas))))
