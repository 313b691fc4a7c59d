"""Counts the fields of each record in delimited text. polars reads an absent field and an empty one both as null."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from geography.arrays import Bools, Ints

_QUOTE = ord('"')


class FieldScan(NamedTuple):
    """The result of `scan_fields`."""

    ragged_indices: Ints  # ascending indices of the records with an unexpected field count, blank lines included
    ragged_field_counts: Ints  # one for each of `ragged_indices`
    has_multiline_field: bool


def scan_fields(chunks: Iterable[bytes], *, separator: str, terminator: str, expected_count: int) -> FieldScan:
    """Find the records that do not have `expected_count` fields. Each of `chunks` must end with a line terminator."""
    indices, field_counts = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    record_count, pending_separator_count, starts_quoted, has_multiline_field = 0, 0, False, False
    for chunk in chunks:
        content = np.frombuffer(chunk, np.uint8)
        is_separator, is_terminator = content == ord(separator), content == ord(terminator)
        if starts_quoted or _QUOTE in chunk:
            is_quoted = _mark_quoted_bytes(content == _QUOTE, is_separator | is_terminator, starts_quoted)
            starts_quoted = bool(is_quoted[-1])
            has_multiline_field |= bool((is_terminator & is_quoted).any())
            is_separator &= ~is_quoted
            is_terminator &= ~is_quoted
        record_ends = np.flatnonzero(is_terminator)
        counts = np.diff(_count_before(is_separator, np.append(record_ends, len(content) - 1)), prepend=0)
        counts[0] += pending_separator_count
        pending_separator_count = int(counts[-1])
        ragged = np.flatnonzero(counts[:-1] != expected_count - 1)
        indices.append(record_count + ragged)
        field_counts.append(counts[ragged] + 1)
        record_count += len(record_ends)
    return FieldScan(np.concatenate(indices), np.concatenate(field_counts), has_multiline_field)


def _mark_quoted_bytes(is_quote: Bools, is_delimiter: Bools, starts_quoted: bool) -> Bools:
    """As in polars, a pair of quotes encloses a field only if it opens at the start of that field."""
    is_quoted = _accumulate_parity(is_quote, starts_quoted)
    is_literal = (is_quote & is_quoted)[1:] & ~(is_delimiter | is_quote)[:-1]
    if not is_literal.any():
        return is_quoted
    positions = np.flatnonzero(is_quote)
    openers = np.searchsorted(positions, np.flatnonzero(is_literal) + 1)
    is_quote[positions.take([openers, openers + 1], mode="clip")] = False
    return _accumulate_parity(is_quote, starts_quoted)


def _accumulate_parity(flags: Bools, initial: bool) -> Bools:
    """The running exclusive or of `flags`, computed 64 at a time."""
    words = _pack_words(flags)
    words[0] ^= initial
    for shift in (1, 2, 4, 8, 16, 32):
        words ^= words << shift
    words[1:] ^= -np.bitwise_xor.accumulate(words >> 63)[:-1]
    return np.unpackbits(words.view(np.uint8), count=len(flags), bitorder="little").view(bool)


def _count_before(flags: Bools, positions: Ints) -> Ints:
    """The number of true `flags` before each of `positions`, computed 64 at a time."""
    words, word_indices = _pack_words(flags), positions >> 6
    remaining_counts = np.bitwise_count(words[word_indices] >> (positions & 63).astype(np.uint64))
    counts: Ints = np.cumsum(np.bitwise_count(words), dtype=np.int64)[word_indices] - remaining_counts
    return counts


def _pack_words(flags: Bools) -> Ints:
    packed = np.packbits(flags, bitorder="little")
    return np.append(packed, np.zeros(-len(packed) % 8, np.uint8)).view("<u8")
