"""Subsample and aggregate: a private mean of any statistic of disjoint subsets.

Each record joins one subset, independently and uniformly. A changed record therefore changes one subset's statistic,
whatever that statistic is. Each of its p values is clamped to the integers from -`_BOUND` to `_BOUND`, so their sums
over the subsets have L1 sensitivity 2 `_BOUND` p, and squared L2 sensitivity (2 `_BOUND`)**2 p.
"""

from collections.abc import Callable

import numpy as np

from geography.arrays import Floats, Ints, compute_offsets
from pipeline.privacy.accountant import Accountant
from pipeline.privacy.guarantee import Guarantee
from pipeline.privacy.keys import Key, Stream
from pipeline.privacy.mechanisms import Sensitivity

_BOUND = 50


class SubsampleMechanism:
    """Spends `guarantee` on the mean of `value_count` values over `subset_count` subsets. Both counts are public."""

    def __init__(self, guarantee: Guarantee, value_count: int, subset_count: int) -> None:
        self._value_count, self._subset_count = value_count, subset_count
        sensitivity = Sensitivity(l1=2 * _BOUND * value_count, l2_squared=(2 * _BOUND) ** 2 * value_count)
        self.mechanism = Accountant(guarantee, leaf_count=1).create_mechanism(sensitivity, guarantee.rho)

    @property
    def noise_variance(self) -> float:
        """The variance of the noise on each mean."""
        return float(self.mechanism.variance) / (_BOUND * self._subset_count) ** 2

    def measure_means(self, compute_statistic: Callable[[Ints], Floats], record_count: int, key: Key) -> Floats:
        """Return the noisy means of a statistic, whose values are clamped to [-1, 1]. NaN counts as 0.

        `compute_statistic` takes the indices of one subset's records, and must read no other record.
        """
        sums = self.sum_statistics(compute_statistic, record_count, key.derive_subkey("subsets"))
        noisy_sums: Ints = self.mechanism.add_noise(sums[None], Stream(key.derive_subkey("noise")))[0]
        return noisy_sums / (_BOUND * self._subset_count)

    def sum_statistics(self, compute_statistic: Callable[[Ints], Floats], record_count: int, key: Key) -> Ints:
        """Return the confidential integer sums that `measure_means` adds noise to."""
        subsets = Stream(key).read_words(record_count) * np.int64(self._subset_count) >> 32
        offsets = compute_offsets(np.bincount(subsets, minlength=self._subset_count))
        sums = np.zeros(self._value_count, np.int64)
        for indices in np.split(np.argsort(subsets, kind="stable"), offsets[1:-1]):
            sums += np.rint(np.nan_to_num(compute_statistic(indices)).clip(-1, 1) * _BOUND).astype(np.int64)
        return sums
