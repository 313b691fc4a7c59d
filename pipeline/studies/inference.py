"""Decides whether a replicate is attacked, and makes the counterfactual release that the attack is scored against."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from pipeline.errors import InputError
from pipeline.metrics.advantage.attack import INFERENCE, MIN_TARGETS, Attack, select_targets
from pipeline.metrics.advantage.knowledge import ObservedRelease
from pipeline.metrics.advantage.targets import remove_persons
from pipeline.metrics.rows import concat_rows
from pipeline.metrics.scoring import Scores
from pipeline.model.dataset import Dataset
from pipeline.model.records import WEIGHT
from pipeline.studies.scenarios import Scenario

type Simulator = Callable[[Dataset], AbstractContextManager[tuple[ObservedRelease, Path]]]


def score_inference(
    scenario: Scenario,
    dataset: Dataset,
    release: ObservedRelease,
    simulate: Simulator,
    replicate: int,
    sample_size: int,
) -> Scores:
    """Return the rows of `inference_advantage` for `release`, or the reason that there are none.

    A `replicate`, counted from 1, is attacked only if the earlier ones had fewer than `sample_size` targets in all.
    """
    design, records, risk, no_rows = scenario.inputs.design, dataset.persons, scenario.risk, concat_rows([])
    if not sample_size:
        return Scores(no_rows, {INFERENCE: "inference_sample is 0"})
    if WEIGHT in records.arrays:
        return Scores(no_rows, {INFERENCE: "the records are weighted, so the tables do not count single persons"})
    targets = select_targets(design, records, risk.level, risk.known, sample_size, replicate)
    if len(targets) < MIN_TARGETS:
        cause = f"it requires {MIN_TARGETS} targets who are unique in their {risk.level.name}"
        return Scores(no_rows, {INFERENCE: f"{cause}, and the sample has {len(targets)}"})
    if (replicate - 1) * targets.population >= sample_size:
        return Scores(no_rows, {})
    attack = Attack(targets, records, release)
    try:
        with simulate(remove_persons(design, dataset, targets.rows[targets.is_left_out])) as (counterfactual, _):
            rows = attack.score_advantage(counterfactual)
    except InputError as error:
        return Scores(no_rows, {INFERENCE: f"the steps reject the records without the targets: {error}"})
    if rows is None:
        return Scores(no_rows, {INFERENCE: "the targets' records are inferred just as well without them"})
    return Scores(rows, {})
