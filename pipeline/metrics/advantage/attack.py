"""Runs the attack on a release and on its counterfactual, and estimates the attacker's advantage.

With `correct` the share of targets whose record the attacker names, and `left_out` that share if each target alone
were absent from the data,

    inference_advantage = 100 * (correct - left_out) / (1 - left_out).

One counterfactual release omits a random third of the targets. The absence of the others changes a target's result
too, but equally whether that target is omitted or not. So the mean change among the omitted targets, less that among
the others, is an unbiased estimate of the effect of a person's own record.
"""

import math
from collections.abc import Sequence

import numpy as np
import polars as pl

from geography import Level
from geography.arrays import Bools, Floats, Ints, mix_bits
from pipeline.metrics.advantage.features import compute_features, list_partitions
from pipeline.metrics.advantage.knowledge import Neighbours, ObservedRelease
from pipeline.metrics.advantage.ranking import fit_weights, select_best
from pipeline.metrics.advantage.targets import Targets, list_person_tables, sample_targets
from pipeline.metrics.rows import build_rows
from pipeline.model import Design, Query
from pipeline.model.records import Records
from pipeline.privacy.guarantee import Guarantee

ADVANTAGE = "inference_advantage"
INFERENCE = "Inference advantage"
MIN_TARGETS = 30
_MAX_CANDIDATES, _MAX_CELL_LOOKUPS = 150_000, 2_000_000  # the latter is candidates times partitions
_CRITICAL_VALUE = 1.959964  # of the normal distribution, for a 95% interval


def select_targets(
    design: Design, records: Records, level: Level, known: Sequence[Query], sample_size: int, seed: int
) -> Targets:
    """Sample up to `sample_size` targets, and fewer where many tables or candidates would make the attack slow."""
    partition_count = max(len(list_partitions(list_person_tables(design, level))), 1)
    max_candidates = min(_MAX_CANDIDATES, _MAX_CELL_LOOKUPS // partition_count)
    return sample_targets(
        design, records, level, known, max_targets=sample_size, max_candidates=max_candidates, seed=seed
    )


class Attack:
    """An attacker who is fitted to `release`. Each half of the areas is attacked with the weights of the other half.

    Attributes:
        is_correct: Whether the attacker names each target's record from `release`.
    """

    def __init__(self, targets: Targets, records: Records, release: ObservedRelease) -> None:
        self._targets, self._records = targets, records
        folds = (mix_bits(targets.areas + 1) & 1).astype(np.int64)
        self._folds, sizes = folds[targets.owners], np.diff(targets.starts)
        features, prior = compute_features(release, Neighbours(targets, records, np.zeros(len(targets), bool)))
        weights = [
            fit_weights(features[mask], sizes[folds != fold], targets.is_correct[mask], prior)
            for fold, mask in ((fold, self._folds != fold) for fold in (0, 1))
        ]
        self._weights = np.array(weights, np.float32).T
        self.is_correct = self._check_choices(features)

    def infer_records(self, release: ObservedRelease, is_absent: Bools) -> Bools:
        """Return whether the attacker names each target's record from a `release` without the `is_absent` targets."""
        return self._check_choices(compute_features(release, Neighbours(self._targets, self._records, is_absent))[0])

    def score_advantage(self, counterfactual: ObservedRelease) -> pl.DataFrame | None:
        """Return the metric rows from the release without `Targets.is_left_out`, or None if the ratio is undefined."""
        targets, guarantee = self._targets, counterfactual.tables.properties.guarantee
        is_still_correct = self.infer_records(counterfactual, targets.is_left_out)
        metrics = estimate_advantage(self.is_correct, is_still_correct, targets.is_left_out, targets.areas)
        if metrics is None:
            return None
        if guarantee:
            metrics[f"{ADVANTAGE}_bound"] = compute_advantage_bound(guarantee, metrics["inferred_left_out"] / 100)
        counts = {"inference_targets": len(targets), "unique_persons": targets.population}
        return build_rows(metrics | counts, level=targets.level.name)

    def _check_choices(self, features: Floats) -> Bools:
        scores = (features @ self._weights)[np.arange(len(features)), self._folds]
        return self._targets.is_correct[select_best(scores, self._targets.starts)]


def estimate_advantage(
    is_correct: Bools, is_still_correct: Bools, is_left_out: Bools, areas: Ints
) -> dict[str, float] | None:
    """Return the advantage with its 95% interval, and both success rates, in percent.

    The interval is by the delta method, with the targets of one area as a cluster. The result is None if the attacker
    needs no release, so that there is nothing to gain.
    """
    changes, correct_rate = is_correct.astype(float) - is_still_correct, is_correct.mean()
    group_means = np.where(is_left_out, changes[is_left_out].mean(), changes[~is_left_out].mean())
    contrast = np.where(is_left_out, 1 / is_left_out.sum(), -1 / (~is_left_out).sum())
    effect = changes[is_left_out].mean() - changes[~is_left_out].mean()
    if (miss_rate := 1 - correct_rate + effect) <= 0:
        return None
    influences = (1 - correct_rate) * contrast * (changes - group_means)
    influences += effect * (is_correct - correct_rate) / len(areas)
    # The added term, the weight of one target, keeps the interval from collapsing where all outcomes are equal.
    variance = (np.bincount(areas, influences) ** 2).sum() / miss_rate**4 + (len(areas) * miss_rate) ** -2
    advantage, half_width = 100 * (effect / miss_rate), 100 * _CRITICAL_VALUE * math.sqrt(variance)
    return {
        ADVANTAGE: advantage,
        f"{ADVANTAGE}_low": advantage - half_width,
        f"{ADVANTAGE}_high": min(advantage + half_width, 100),
        "inferred": 100 * correct_rate,
        "inferred_left_out": 100 * max(1 - miss_rate, 0),
    }


def compute_advantage_bound(guarantee: Guarantee, left_out_rate: float) -> float:
    """Return the largest advantage, in percent, of any attacker whose success rate is `left_out_rate` without a target.

    Naming the target's record is a test of the target's presence, with `left_out_rate` as its false positive rate. The
    bound on power is concave in that rate, so it holds for the mean over targets too.
    """
    rate = min(max(left_out_rate, 1e-6), 1 - 1e-6)
    return 100 * (guarantee.compute_max_power(rate) - rate) / (1 - rate)
