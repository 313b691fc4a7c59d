"""The exceptions that a user can act on, and helpers for their messages."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class InputError(ValueError):
    """An invalid config or input. The message gives the location, the cause and the remedy. Exit status 2."""


class VerificationError(Exception):
    """A release violates a property that it declares. Exit status 1."""


@contextmanager
def prefix_errors(location: str) -> Iterator[None]:
    """Prefix `location` to each line of an `InputError` that the body raises."""
    try:
        yield
    except InputError as error:
        raise InputError("\n".join(f"{location}: {line}" for line in str(error).splitlines())) from None


@contextmanager
def reraise_as_input_error(error_type: type[Exception]) -> Iterator[None]:
    """Convert an `error_type` that the body raises to an `InputError` with the same message."""
    try:
        yield
    except error_type as error:
        raise InputError(str(error)) from None


def suggest_name(name: str, valid_names: Iterable[str], max_listed: int = 12) -> str:
    """Return the remedy for an unknown `name`: the closest of `valid_names`, or else the first `max_listed` of them."""
    names = {valid_name.casefold(): valid_name for valid_name in valid_names}
    if nearest := get_close_matches(name.casefold(), names, n=1):
        return f"Did you mean {names[nearest[0]]!r}?"
    listed = list(names.values())
    return f"Known: {', '.join(listed[:max_listed]) or 'none'}{', ...' if len(listed) > max_listed else ''}."
