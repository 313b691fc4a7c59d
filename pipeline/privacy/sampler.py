"""Exact sampling by lazy inversion of the distribution function.

A draw's first bit is its sign. The rest are the binary digits of a number V that is uniform on [0, 1), and the draw's
magnitude is the number of tail probabilities P(|x| > 0), P(|x| > 1), ... that exceed V. So P(magnitude > i) =
P(|x| > i), and the output has exactly the target distribution, without truncation.

The digits read so far confine V to an interval, and `Distribution.compute_tail_bounds` confines each tail probability
to another. A draw is resolved only when V's interval intersects none of them, since no further digit can then change
it. Until then more digits are read: 15 resolve nearly every draw by table lookup, 62 nearly all the rest, and each
later round adds 64. No floating-point arithmetic is used.
"""

from bisect import bisect_left
from functools import lru_cache
from itertools import count, pairwise
from operator import neg

import numpy as np

from geography.arrays import Ints, compile_kernel
from pipeline.privacy.distributions import Distribution
from pipeline.privacy.keys import Stream

_TABLE_BITS = 15
_WORD_BITS = 62  # so that an upper bound just above 1 fits in int64
_UNRESOLVED = -(2**31)
_BATCH_DRAWS = 1 << 17  # draws whose bits fit in the processor's cache


class Sampler:
    """An exact sampler for one `distribution`. Construction tabulates its tails, so use the cached `get_sampler`."""

    def __init__(self, distribution: Distribution) -> None:
        self.distribution = distribution
        lower, upper = distribution.compute_tail_bounds(_WORD_BITS)
        self._lower, self._upper = np.array(lower[::-1], np.int64), np.array(upper[::-1], np.int64)
        width = 1 << (_WORD_BITS - _TABLE_BITS)
        magnitudes = self._find_magnitudes(np.arange(1 << _TABLE_BITS) * width, width)
        negated = np.where(magnitudes == _UNRESOLVED, magnitudes, -magnitudes)
        self._table = np.concatenate([magnitudes, negated]).astype(np.int32)

    def fill_rows(self, stream: Stream, first_row: int, rows: Ints, column: int, width: int, output: Ints) -> None:
        """Write draw `(first_row + row) * width + i` to `output[row, column + i]`, for each of the ascending `rows`."""
        batch_rows = max(1, _BATCH_DRAWS // width)
        offset_batches, prefixes = [], []
        edges = np.searchsorted(rows, np.arange(0, len(output) + batch_rows, batch_rows))
        for batch in (rows[first:last] for first, last in pairwise(edges) if first < last):
            start = int(batch[0])
            bits = stream.read_first_bits((first_row + start) * width, (int(batch[-1]) + 1 - start) * width)
            unresolved = _look_up_draws(self._table, bits, batch, column, width, output)
            offset_batches.append(unresolved + start * width)
            prefixes.append(bits[unresolved])
        if offset_batches and len(offsets := np.concatenate(offset_batches)):
            draws = self._resolve_draws(stream, first_row * width + offsets, np.concatenate(prefixes).astype(np.int64))
            output[offsets // width, column + offsets % width] = draws

    def draw_at(self, stream: Stream, draw_indices: Ints) -> Ints:
        """Return the draws with these `draw_indices`, which are those that `fill_rows` writes."""
        draws = np.empty(len(draw_indices), np.int32)
        for start in range(0, len(draws), _BATCH_DRAWS):
            indices, batch = draw_indices[start : start + _BATCH_DRAWS], draws[start : start + _BATCH_DRAWS]
            bits = stream.read_first_bits_at(indices)
            self._table.take(bits, out=batch, mode="clip")  # the table has every 16-bit value; "raise" would buffer
            if len(unresolved := np.flatnonzero(batch == _UNRESOLVED)):
                batch[unresolved] = self._resolve_draws(stream, indices[unresolved], bits[unresolved].astype(np.int64))
        return draws

    def _find_magnitudes(self, starts: Ints, width: int) -> Ints:
        """Return the magnitude for V in [start, start + width) * 2**-_WORD_BITS, or `_UNRESOLVED` if it varies."""
        min_magnitudes = len(self._lower) - np.searchsorted(self._lower, starts + width)
        max_magnitudes = len(self._upper) - np.searchsorted(self._upper, starts, side="right")
        return np.where(min_magnitudes == max_magnitudes, min_magnitudes, _UNRESOLVED)

    def _resolve_draws(self, stream: Stream, draw_indices: Ints, prefixes: Ints) -> Ints:
        """Return the draws that their 16-bit `prefixes` leave unresolved, by reading further bits."""
        extra_bits = _WORD_BITS - _TABLE_BITS
        digits = (prefixes & ((1 << _TABLE_BITS) - 1)) << extra_bits
        digits |= (stream.read_further_bits(draw_indices, 0) >> np.uint64(64 - extra_bits)).astype(np.int64)
        magnitudes = self._find_magnitudes(digits, 1)
        for index in np.flatnonzero(magnitudes == _UNRESOLVED):
            # The int32 conversion raises on overflow, where storing the value would silently truncate it.
            magnitudes[index] = np.int32(self._resolve_magnitude(stream, draw_indices[[index]], int(digits[index])))
        return np.where(prefixes >> _TABLE_BITS, -magnitudes, magnitudes)

    def _resolve_magnitude(self, stream: Stream, draw_index: Ints, digits: int) -> int:
        """Extend the `digits` of one draw by 64 bits per round, until they determine its magnitude."""
        for round_index in count(1):
            digits = digits << 64 | int(stream.read_further_bits(draw_index, round_index)[0])
            lower, upper = self.distribution.compute_tail_bounds(_WORD_BITS + 64 * round_index)
            magnitude = bisect_left(lower, -digits, key=neg)
            if upper[magnitude] <= digits:
                break
        return magnitude


@lru_cache(maxsize=256)
def get_sampler(distribution: Distribution) -> Sampler:
    """Return the cached sampler for `distribution`."""
    return Sampler(distribution)


@compile_kernel
def _look_up_draws(table: Ints, bits: Ints, rows: Ints, column: int, width: int, output: Ints) -> Ints:
    """Fill `rows` of `output` from `table`, and return the indices into `bits` of the unresolved draws."""
    unresolved = np.empty(len(rows) * width, np.int64)
    unresolved_count = 0
    for row in rows:
        offset = (row - rows[0]) * width
        source, target = bits[offset : offset + width], output[row, column : column + width]
        for index in range(width):
            target[index] = draw = table[source[index]]
            if draw == _UNRESOLVED:
                unresolved[unresolved_count] = offset + index
                unresolved_count += 1
    return unresolved[:unresolved_count]
