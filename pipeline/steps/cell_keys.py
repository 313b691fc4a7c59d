"""Cell keys: each record has a random key, and a cell's key is the sum of its records' keys, modulo a constant.

The same records then have the same key in any table, so repeated queries cannot be averaged. Sums are exact.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from geography import Histogram
from geography.arrays import Ints, combine_labels, compile_scalar_kernel, mix_bits
from pipeline.model import HOUSEHOLDS, PERSONS, Design, Table
from pipeline.model.counts import Aggregator, create_aggregators
from pipeline.model.records import HOUSEHOLD, Records
from pipeline.privacy.keys import Key, Stream

PRIME = 2**31 - 1  # above any count, so that a count times a uniform key is uniform
LIMB = 10**9  # keys of 18 digits are summed in two halves, which 2 billion records cannot overflow


@dataclass(frozen=True, eq=False)
class RecordKeys:
    """The key of each record: `values` in `range(modulus)`, where `modulus` is at most `PRIME` or is `LIMB**2`."""

    values: Ints
    modulus: int

    @classmethod
    def from_run_key(cls, records: Records, key: Key) -> RecordKeys:
        """Draw keys for one run. Persons with equal areas and categories share a key, so row order does not matter."""
        values = Stream(key).read_further_bits(combine_labels(records.label_arrays), 0) % np.uint64(PRIME)
        return cls(values.astype(np.int64) * records.counts % PRIME, PRIME)

    def derive_household_keys(self, records: Records) -> RecordKeys:
        """Return each household's key on its first record. A one-person household keeps that person's key.

        The members' keys are hashed. A plain sum would give an area's household count the noise of its person count,
        which would cancel in their difference.
        """
        households, sums = records.arrays[HOUSEHOLD], np.zeros(len(records.household_heads), np.uint64)
        np.add.at(sums, households, mix_bits(self.values))
        resolution = LIMB if self.modulus > PRIME else self.modulus
        mixed = (mix_bits(sums) % np.uint64(resolution)).astype(np.int64) * (self.modulus // resolution)
        is_single_person = np.bincount(households, records.counts) == 1
        values = np.where(is_single_person[households], self.values, mixed[households])
        return RecordKeys(values * records.get_unit_counts(HOUSEHOLDS), self.modulus)

    def split_limbs(self) -> list[Ints]:
        """Return the values as one or two limbs, most significant first, whose sums cannot overflow int64."""
        if self.modulus <= PRIME:
            return [self.values]
        high = np.empty(len(self.values), np.int32)
        return [high, self.values % LIMB] if _divide_by_limb(self.values, high) else [high]


class KeyedCells:
    """The true counts and the cell keys of any table of `design`."""

    def __init__(self, design: Design, records: Records, keys: RecordKeys) -> None:
        self._counts, self._modulus = create_aggregators(design, records), keys.modulus
        self._limbs: dict[str, list[Aggregator]] = {}
        for universe in design.counted_universes:
            unit_keys = keys if universe == PERSONS else keys.derive_household_keys(records)
            self._limbs[universe] = [Aggregator(design, records, limb) for limb in unit_keys.split_limbs()]

    def iterate_table_levels(self, table: Table) -> Iterator[tuple[Histogram, Ints]]:
        """Yield, for each level of `table`, the true counts and the key of each nonzero cell."""
        sums = (limb.iterate_table_levels(table) for limb in self._limbs[table.universe])
        for counts, *limbs in zip(self._counts[table.universe].iterate_table_levels(table), *sums, strict=True):
            high, *low = (limb.expand_counts(counts) for limb in limbs)
            yield counts, (high if self._modulus <= PRIME else high % LIMB * LIMB + sum(low)) % self._modulus


@compile_scalar_kernel
def _divide_by_limb(values: Ints, quotients: Ints) -> bool:
    """Set `quotients` to the non-negative `values` over `LIMB`, and return whether any has a remainder."""
    remainder_bits = np.uint64(0)
    for index in range(len(values)):
        value = np.uint64(values[index])
        quotients[index] = quotient = value // np.uint64(LIMB)
        remainder_bits |= value - quotient * np.uint64(LIMB)
    return bool(remainder_bits)
