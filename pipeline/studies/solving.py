"""Finds by bisection the smallest budget with which every replicate meets the accuracy targets of a study."""

import math
from bisect import bisect_left
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from pathlib import Path

from pipeline.metrics.ground_truth import GroundTruth
from pipeline.metrics.rows import concat_rows
from pipeline.metrics.scoring import Scores, score_release
from pipeline.model.dataset import Dataset
from pipeline.privacy.guarantee import round_up
from pipeline.privacy.keys import Key
from pipeline.runtime.progress import Progress
from pipeline.storage.directory import compute_fingerprint
from pipeline.studies.accuracy_targets import find_worst_value, is_met, validate_measured
from pipeline.studies.run_store import RunStore, read_run
from pipeline.studies.scenarios import Scenario, Study
from pipeline.studies.simulation import RunContext, simulate_release

_STEP = 1.05  # the ratio of adjacent budgets, before they are rounded to two significant digits


def list_budgets(low: Fraction, high: Fraction) -> list[str]:
    """Return the budgets to search, in ascending order: `low`, `high`, and a geometric grid between them."""
    step_count = math.ceil(math.log(high / low, _STEP))
    grid = {Fraction(f"{float(low) * _STEP**index:.2g}") for index in range(step_count)}
    return [round_up(budget, 9) for budget in (low, *sorted(value for value in grid if low < value < high), high)]


def solve_for_budget(study: Study, scenario: Scenario, dataset: Dataset, store: RunStore) -> Scenario:
    """Return `scenario` with the smallest budget in its range that meets the targets, or else with the highest.

    All trials use the keys of the study's replicates, so that error falls almost monotonically with the budget. Where
    it does not, the result still meets the targets, and the next smaller budget does not.
    """
    assert scenario.budget_range
    key_name, targets, fingerprint = scenario.budget_range.key, study.settings.target, compute_fingerprint(dataset)

    def is_sufficient(budget: str) -> bool:
        trial = scenario.with_budget(budget)
        digest = study.compute_cache_key(trial, fingerprint)
        tasks: dict[Path, Callable[[], Scores]] = {
            store.get_path(digest, store.seed, replicate, "trial"): partial(
                _score_trial, trial, dataset, store.derive_key(replicate), store.context
            )
            for replicate in range(1, study.settings.replicates + 1)
        }
        store.run_missing(tasks, f"Trying {key_name} = {budget}:")
        validate_measured(targets, rows := concat_rows(map(read_run, tasks)), study.label)
        return all(is_met(target, find_worst_value(target, rows)) for target in targets)

    budgets = list_budgets(*scenario.budget_range.limits)
    return scenario.with_budget(budgets[bisect_left(budgets, True, hi=len(budgets) - 1, key=is_sufficient)])


def _score_trial(scenario: Scenario, dataset: Dataset, key: Key, context: RunContext) -> Scores:
    with simulate_release(scenario, dataset, key, context) as (release, _):
        truth = GroundTruth(scenario.inputs.design, dataset.persons)
        return score_release(scenario.specification, truth, release.tables, Progress())
