"""`inference_advantage`: its definition, its estimator and the likelihoods that it uses."""

from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from scipy.stats import norm

import pipeline
from pipeline.metrics.advantage.attack import ADVANTAGE, Attack, compute_advantage_bound, estimate_advantage
from pipeline.metrics.advantage.features import compute_features
from pipeline.metrics.advantage.knowledge import Neighbours
from pipeline.metrics.advantage.likelihood import IMPOSSIBLE
from pipeline.metrics.advantage.ranking import fit_weights
from pipeline.privacy.guarantee import Guarantee
from tests.metrics.advantage.cases import CELL_KEY, AttackCase, create_inputs
from tests.samples import get_metrics_by_name

STEPS = {
    "none": [],
    "noise 1e-6": [{"method": "noise", "rho": "1e-6"}],
    "noise 0.3": [{"method": "noise", "rho": "0.3"}],
    "noise 6": [{"method": "noise", "rho": 6}],
    "laplace": [{"method": "noise", "distribution": "laplace", "epsilon": 9}],
    "topdown 3": [{"method": "topdown", "rho": 3}],
    "measurements 3": [{"method": "topdown", "rho": 3, "publish_measurements": True}],
    "topdown 1000": [{"method": "topdown", "rho": 1000}],
    "cell key": [CELL_KEY],
    "threshold": [CELL_KEY | {"threshold": 4}],
    "swap": [{"method": "swap", "risk": ["origin"]}],
    "rounding": [{"method": "random_round", "base": 5}],
    "coarsen": [{"method": "coarsen"}],
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    config, frames = create_inputs(300)
    scenarios = [{"name": name, "config": config, "protect": steps} for name, steps in STEPS.items()]
    study = {"replicates": 1, "sample": 0, "known": ["sex"], "scenario": scenarios}
    rows = pipeline.compare(study, tmp_path_factory.mktemp("study"), seed=1, workers=1, **frames).rows
    return {name: get_metrics_by_name(rows, "block", scenario=name) for name in STEPS}


def test_no_protection_is_100_and_pure_noise_is_0(results):
    assert results["none"][ADVANTAGE] == results["topdown 1000"][ADVANTAGE] == 100
    assert -10 < results["noise 1e-6"][f"{ADVANTAGE}_low"] < 0 < results["noise 1e-6"][f"{ADVANTAGE}_high"] < 10


@pytest.mark.parametrize(
    ("safer", "riskier"),
    [
        ("noise 0.3", "noise 6"),
        ("noise 1e-6", "laplace"),
        ("noise 1e-6", "topdown 3"),
        ("noise 1e-6", "rounding"),
        ("threshold", "cell key"),
        ("coarsen", "cell key"),
        ("swap", "cell key"),
        ("cell key", "none"),
    ],
)
def test_the_intervals_tell_methods_apart(results, safer, riskier):
    assert results[safer][f"{ADVANTAGE}_high"] < results[riskier][f"{ADVANTAGE}_low"]


def test_published_measurements_strengthen_the_attack(results):
    assert results["measurements 3"]["inferred"] > results["topdown 3"]["inferred"] + 1


def test_formal_methods_stay_under_their_bound(results):
    bounded = {name: metrics for name, metrics in results.items() if f"{ADVANTAGE}_bound" in metrics}
    assert set(bounded) == {name for name in STEPS if name.startswith(("noise", "laplace", "topdown", "measurements"))}
    assert bounded["noise 1e-6"][f"{ADVANTAGE}_bound"] < 1
    for name, metrics in bounded.items():
        estimate = metrics[f"{ADVANTAGE}_low" if name == "noise 1e-6" else ADVANTAGE]  # its true value is about 0
        assert estimate <= metrics[f"{ADVANTAGE}_bound"]


@pytest.mark.parametrize("rho", [0.01, 0.3, 2])
def test_the_bound_is_just_above_the_best_test_of_a_gaussian_mechanism(rho):
    best = 100 * (norm.cdf(norm.ppf(0.2) + np.sqrt(2 * rho)) - 0.2) / 0.8
    assert best < compute_advantage_bound(Guarantee(Fraction(rho), Fraction(1, 10**10)), 0.2) < 1.5 * best


@pytest.mark.parametrize(("step", "block_count"), [({"method": "noise", "rho": 9}, 80), (CELL_KEY, 20)])
def test_one_counterfactual_release_matches_leaving_out_each_person(tmp_path, step, block_count):
    case = AttackCase(tmp_path, [step], block_count)
    targets, attack = case.targets, Attack(case.targets, case.records, case.make_release())
    indices = np.arange(len(targets))
    alone = [attack.infer_records(case.make_release(indices == i), indices == i)[i] for i in indices]
    expected = 100 * (attack.is_correct.mean() - np.mean(alone)) / (1 - np.mean(alone))
    estimates = []
    for is_absent in (indices % 3 == offset for offset in range(3)):
        is_still_correct = attack.infer_records(case.make_release(is_absent), is_absent)
        estimates.append(estimate_advantage(attack.is_correct, is_still_correct, is_absent, targets.areas))
        assert estimates[-1][f"{ADVANTAGE}_low"] < expected < estimates[-1][f"{ADVANTAGE}_high"]
    assert 20 < expected < 95
    assert np.mean([estimate[ADVANTAGE] for estimate in estimates]) == pytest.approx(expected, abs=3)


def test_the_interval_covers_the_truth_despite_interference():
    """The attacker is right for 60% of persons and for 20% when they are left out, so the advantage is 50."""
    generator, is_absent, covered = np.random.default_rng(0), np.arange(900) % 3 == 0, []
    for _ in range(400):
        skill, interference = generator.random(900), generator.random(900) < 0.1
        is_still_correct = np.where(is_absent, skill < 0.2, skill < 0.6) | (interference & (skill > 0.6))
        metrics = estimate_advantage(skill < 0.6, is_still_correct, is_absent, np.arange(900) // 2)
        covered.append(metrics[f"{ADVANTAGE}_low"] < 50 < metrics[f"{ADVANTAGE}_high"])
    assert 0.92 < np.mean(covered) < 0.98


def test_the_keyed_likelihood_equals_an_enumeration_of_the_cells(tmp_path):
    case = AttackCase(tmp_path, [CELL_KEY], block_count=20, sample_size=25)
    targets, release, level = case.targets, case.make_release(), case.targets.level
    ptable = {(i, j): p for i, j, p in case.scenario.inputs.steps.table_step.table.to_frame()["i", "j", "p"].rows()}
    last_row = max(i for i, _ in ptable)
    cells = {table: case.records.get_cells(table.query) for table in case.design.tables}
    published = {table: release.tables.cells(table)[level].to_dense() for table in cells}

    def compute_log_likelihood(target, candidate):
        """Group all cells of the area by their set of records. Each non-empty set is one draw from the table."""
        rows = np.flatnonzero(case.records.get_areas(level) == targets.areas[target])
        values_by_members, total = {}, 0
        for table in cells:
            for cell, value in enumerate(published[table][targets.areas[target]]):
                members = [row for row in rows if row != targets.rows[target] and cells[table][row] == cell]
                has_candidate = candidate is not None and targets.candidates.get_cells(table.query)[candidate] == cell
                if members or has_candidate:
                    values_by_members.setdefault((*members, has_candidate), set()).add(value)
                else:
                    total += IMPOSSIBLE * (value != 0)
        for (*members, has_candidate), values in values_by_members.items():
            count = case.records.counts[members].sum() + has_candidate
            row = min(count, last_row)
            probability = ptable.get((row, min(values) - count + row), 0) * (len(values) == 1)
            total += np.log(probability) if probability else IMPOSSIBLE
        return total

    baselines = [compute_log_likelihood(target, None) for target in range(len(targets))]
    expected = [compute_log_likelihood(owner, index) - baselines[owner] for index, owner in enumerate(targets.owners)]
    features, _ = compute_features(release, Neighbours(targets, case.records, np.zeros(len(targets), bool)))
    assert features[:, 2] == pytest.approx(expected, abs=1e-3)


def test_the_features_do_not_depend_on_the_record_of_a_target_who_is_left_out(tmp_path):
    case = AttackCase(tmp_path, [CELL_KEY], block_count=20)
    targets, release = case.targets, case.make_release()
    is_first = np.arange(len(targets)) == 0
    present, absent = (
        compute_features(release, Neighbours(targets, case.records, mask))[0][targets.owners == 0]
        for mask in (np.zeros_like(is_first), is_first)
    )
    assert np.array_equal(present, absent)


def test_targets_are_unique_and_no_candidate_is_a_neighbour(tmp_path):
    case = AttackCase(tmp_path, [], block_count=20)
    targets, records = case.targets, case.records
    keys = list(zip(records.get_areas(targets.level), *records.categories, strict=True))
    counts = Counter(key for key, count in zip(keys, records.counts, strict=True) for _ in range(count))
    assert {keys[row] for row in targets.rows} == {key for key, count in counts.items() if count == 1}
    candidates = list(zip(targets.areas[targets.owners], *targets.candidates.categories, strict=True))
    assert [counts[key] for key in candidates] == targets.is_correct.tolist()
    assert targets.is_correct.sum() == len(targets)
    assert np.array_equal(targets.candidates.categories[0], records.categories[0][targets.rows][targets.owners])


def test_the_ranking_model_recovers_its_weights():
    generator, weights = np.random.default_rng(0), np.array([2.0, -1.0, 0.0])
    features = generator.normal(size=(3000, 4, 3)).astype(np.float32)
    choices = (features @ weights + generator.gumbel(size=(3000, 4))).argmax(axis=1)
    is_correct = (np.arange(4) == choices[:, None]).ravel()
    fitted = fit_weights(features.reshape(-1, 3), np.full(3000, 4), is_correct, np.zeros(3))
    assert fitted == pytest.approx(weights, abs=0.15)
