"""Sums of an amount under the cell key method.

Each record's contribution is multiplied by a permanent factor from its record key (Evans, Zayatz and Slanta), so every
sum that contains it has the same error from it. Each cell then gets noise from its cell key, since additive sums would
show which counts are unperturbed.
"""

from collections.abc import Iterator

import numpy as np

from geography import Histogram
from geography.arrays import Floats, Ints, mix_bits
from pipeline.errors import InputError
from pipeline.model import Design, Table
from pipeline.model.counts import Aggregator
from pipeline.model.records import AMOUNT, HOUSEHOLD, Records
from pipeline.steps.magnitude import compute_contributions

_FIXED_POINT_SCALE = 2**16  # terms are summed as integers, so that a sum does not depend on their order
_MAX_CONTRIBUTION = 2 * 10**9
_RECORD_SALT, _CELL_SALT = 1, 2  # changing either would give stored record keys new noise, which could be averaged


class KeyedSums:
    """Perturbed sums of the amount `name`.

    `noise` is `magnitude_noise`. `record_seeds` has one secret integer for each record, and alone selects its factor.
    """

    def __init__(self, design: Design, records: Records, name: str, noise: float, record_seeds: Ints) -> None:
        self._noise = noise
        true_values = compute_contributions(records, records.arrays[AMOUNT + name])
        if np.abs(true_values).max(initial=0) > _MAX_CONTRIBUTION:
            raise InputError(f"a contribution to {name} is above {_MAX_CONTRIBUTION:,}, the limit. Use larger units")
        draws = _hash_to_uniform(record_seeds, _RECORD_SALT)
        # A counted row gets the variance that independent factors for its persons would give.
        values = true_values * (1 + noise * (draws + np.copysign(1, draws)) / np.sqrt(records.counts))
        self._aggregators = {}
        for universe in design.counted_universes:
            totals, counts = values, records.get_unit_counts(universe)
            if universe == "households":  # reuse the members' factors, or a reader could average two errors
                households = records.arrays[HOUSEHOLD]
                scaled_totals = np.zeros(len(records.household_heads), np.int64)
                np.add.at(scaled_totals, households, np.rint(values * _FIXED_POINT_SCALE).astype(np.int64))
                totals = scaled_totals[households] / _FIXED_POINT_SCALE * counts
            integer_parts, fractions = np.divmod(totals, 1)
            roots = np.sqrt(np.abs(totals) * counts) * _FIXED_POINT_SCALE
            terms = (integer_parts, np.rint(fractions * _FIXED_POINT_SCALE), roots * (totals > 0), roots * (totals < 0))
            self._aggregators[universe] = [Aggregator(design, records, term.astype(np.int64)) for term in terms]

    def iterate_terms(self, table: Table) -> Iterator[tuple[Histogram, ...]]:
        """Yield the `terms` argument of `perturb_sums` for each level of `table`."""
        aggregators = self._aggregators[table.universe]
        return zip(*(aggregator.iterate_table_levels(table) for aggregator in aggregators), strict=True)

    def perturb_sums(
        self, terms: tuple[Histogram, ...], true: Histogram, cell_keys: Ints, perturbed_counts: Ints
    ) -> Ints:
        """Return the sum to publish for each cell of `true`; 0 where `perturbed_counts` is 0.

        Each record that the count's noise adds or removes has the cell's typical contribution, the power mean with
        exponent 1/2. The arithmetic mean would scale a dominant contribution, which could cancel its factor and
        would show the true count.
        """
        integer_parts, *scaled_terms = (histogram.expand_counts(true) for histogram in terms)
        fractions, positive_roots, negative_roots = (term / _FIXED_POINT_SCALE for term in scaled_terms)
        counts = true.counts
        signed_root = (positive_roots - negative_roots) / counts
        typical_value = signed_root * np.abs(signed_root)
        typical_size = np.copysign(((positive_roots + negative_roots) / counts) ** 2, signed_root)
        # At most `noise` times `typical_size`, so that non-negative amounts give a non-negative sum.
        mean_noise = 2 * self._noise * _hash_to_uniform(cell_keys, _CELL_SALT) * typical_size * np.sqrt(counts - 1)
        change = (perturbed_counts - counts) * typical_value + perturbed_counts * mean_noise / counts
        perturbed: Ints = (integer_parts + np.rint(fractions + change).astype(np.int64)) * (perturbed_counts > 0)
        return perturbed


def _hash_to_uniform(keys: Ints, salt: int) -> Floats:
    """Map each key to a number in [-1, 1) that is unrelated to the key's order, which selects the count's noise."""
    return (mix_bits(mix_bits(keys) ^ np.uint64(salt)) >> np.uint64(11)) / 2**52 - 1
