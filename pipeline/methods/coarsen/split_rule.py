"""The test of a proposed split, which is the only way in which an undisclosed count affects a release.

Every proposal is chosen from public inputs and from the counts of accepted splits. A rejection would still show that
one of the proposal's counts is small, so each proposal is tested against a secret, random threshold. The probability
of a rejection is then positive for any counts, and changes by at most a factor of `1 / decoy_rate` if they change by 1.

A rejected run of areas or of ordered categories grows and is proposed again, so one small count can cause any number of
rejections. Independent draws would rarely imitate that. Secret *decoys* do: an empty run that contains one is rejected
every time, as if it contained a person.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from geography.arrays import Bools
from pipeline.privacy.keys import Key, Stream


@dataclass(frozen=True)
class SplitRule:
    """Decides which counts a split may disclose. `allows_zero` says whether 0 can be one of them."""

    threshold: int
    decoy_rate: float
    allows_zero: bool
    key: Key

    def derive_rule(self, *labels: str | int) -> Self:
        """Return the same rule with independent draws for each sequence of `labels`."""
        return replace(self, key=self.key.derive_subkey(*labels))

    def draw_thresholds(self, proposal_count: int) -> list[int]:
        """Return a threshold for each proposal, which is `threshold + j` or more with probability `decoy_rate ** j`."""
        if not self.decoy_rate or not proposal_count:
            return [self.threshold] * proposal_count
        uniforms = (Stream(self.key).read_further_bits(np.arange(proposal_count), 0) + 0.5) / 2.0**64
        increments = (np.log(uniforms) / math.log(self.decoy_rate)).astype(np.int64)
        thresholds: list[int] = (self.threshold + increments).tolist()
        return thresholds

    def draw_decoys(self, item_count: int) -> Bools:
        """Return a mask in which each item is a decoy with probability `decoy_rate`, independently of any threshold."""
        return np.array(self.derive_rule("decoys").draw_thresholds(item_count)) > self.threshold

    def is_run_accepted(self, drawn_threshold: int, count: int, decoy_count: int) -> bool:
        """Whether a proposal with `drawn_threshold` may disclose `count` for a run that has `decoy_count` decoys."""
        return count >= drawn_threshold if count else self.allows_zero and not decoy_count

    def is_accepted(self, drawn_threshold: int, *counts: int) -> bool:
        """Whether a proposal with `drawn_threshold` may disclose `counts`. Any increment rejects a count of 0."""
        if min(counts) >= drawn_threshold:
            return True
        if not self.allows_zero or drawn_threshold > self.threshold:
            return False
        return min(filter(None, counts), default=drawn_threshold) >= drawn_threshold
