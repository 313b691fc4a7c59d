"""Expands ranges of codes, such as "0..17". Both ends are included."""

import re
from collections.abc import Iterable, Mapping, Sequence

from pipeline.errors import InputError, suggest_name

MAX_RANGE_CODES = 100_000

_SEPARATOR = ".."
_INTEGER = re.compile(r"-?[0-9]{1,18}")


def expand_value_ranges(values: object) -> object:
    """Expand the `values` of an attribute: a range as a bare string, or a list with `{ range = "..." }` entries.

    A string in a list declares one code, even if it contains "..": `["0..17", "18..64"]` has two categories.
    """
    if isinstance(values, str) and _SEPARATOR in values:
        return _generate_integer_codes(values)
    if not isinstance(values, list):
        return values
    codes: list[object] = []
    for entry in values:
        if not isinstance(entry, Mapping):
            codes.append(entry)
        elif list(entry) == ["range"]:
            codes += _generate_integer_codes(str(entry["range"]))
        else:
            raise InputError('a table in this list must have only the key range, as in { range = "0..99" }')
    return codes


def expand_code_ranges(entries: Iterable[str], declared_codes: Sequence[str]) -> list[str]:
    """Return `entries` with each range replaced by the `declared_codes` from its first end to its last.

    An entry that is itself in `declared_codes` is not a range. Other unknown entries are left to the caller.
    """
    codes: list[str] = []
    for entry in entries:
        if entry.count(_SEPARATOR) == 1 and entry not in declared_codes:
            codes += _select_declared_codes(entry, declared_codes)
        else:
            codes.append(entry)
    return codes


def _split_range(text: str) -> tuple[str, str]:
    first, _, last = text.partition(_SEPARATOR)
    return first.strip(), last.strip()


def _generate_integer_codes(text: str) -> list[str]:
    """Return the integers of the range `text`, zero-padded to the width of its first end if that is padded."""
    first, last = _split_range(text)
    if not (_INTEGER.fullmatch(first) and _INTEGER.fullmatch(last)):
        raise InputError(f'{text!r} is not a range of integers, such as "0..115" or "01..63". List other codes')
    if int(first) > int(last):
        raise InputError(f'the range {text!r} is reversed. Write "{last}..{first}"')
    if (code_count := int(last) - int(first) + 1) > MAX_RANGE_CODES:
        raise InputError(f"the range {text!r} has {code_count:,} codes; the limit is {MAX_RANGE_CODES:,}. Use bins")
    width = 0 if first == str(int(first)) else len(first)
    codes = [str(number).zfill(width) for number in range(int(first), int(last) + 1)]
    if (codes[0], codes[-1]) != (first, last):
        raise InputError(f"the ends of the range {text!r} have different zero padding. Pad both to the same width")
    return codes


def _select_declared_codes(text: str, declared_codes: Sequence[str]) -> Sequence[str]:
    first, last = _split_range(text)
    if not first or not last:
        raise InputError(f"the range {text!r} lacks an end. Write its first and its last code")
    for end in (first, last):
        if end not in declared_codes:
            padding_variants = [code for code in declared_codes if code.lstrip("0") == end.lstrip("0")]
            remedy = suggest_name(next(iter(padding_variants), end), declared_codes)
            raise InputError(f"the end {end!r} of the range {text!r} is not a declared code. {remedy}")
    start, stop = declared_codes.index(first), declared_codes.index(last)
    if start > stop:
        raise InputError(f'the range {text!r} is reversed: {last!r} is declared first. Write "{last}..{first}"')
    selected = declared_codes[start : stop + 1]
    if _INTEGER.fullmatch(first) and _INTEGER.fullmatch(last):
        # With codes sorted as text, "1..2" would otherwise include "10".
        lower, upper = sorted((int(first), int(last)))
        by_number = {code for code in declared_codes if _INTEGER.fullmatch(code) and lower <= int(code) <= upper}
        if ambiguous := by_number.symmetric_difference(selected):
            raise InputError(
                f"the range {text!r} is ambiguous: declared order and numeric order disagree on {min(ambiguous)!r}. "
                "Declare the codes in numeric order, or list them here"
            )
    return selected
