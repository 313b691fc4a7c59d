"""The secret file of permanent multiplicative noise. With a contributor's id, it alone determines their factor.

It serves one amount and one pair of bounds, which it stores. Two pairs would give two equations for each amount, and a
known amount would give the factor of another. It has a checksum, since a damaged secret would give every contributor a
second factor, which could be averaged.
"""

import hashlib
import json
import os
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from pipeline.config.base import PositiveFraction, Section
from pipeline.errors import InputError
from pipeline.privacy.keys import Key
from pipeline.runtime.paths import StrPath
from pipeline.runtime.writes import reject_unusable_path

FORMAT_VERSION = 1
_MIN_DISTORTION = Fraction(1, 100)
_MIN_BOUND_RATIO = Fraction(3, 2)  # with nearly equal bounds, an amount would be one of two known values


class FactorSettings(Section):
    """The `amount` that the factors multiply, and the least and the greatest distance of a factor from 1."""

    amount: str
    min_distortion: PositiveFraction
    max_distortion: PositiveFraction

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if self.min_distortion < _MIN_DISTORTION or self.max_distortion >= 1:
            raise ValueError("min_distortion must be at least 0.01, and max_distortion below 1. Write 0.1 for 10%")
        if self.max_distortion < _MIN_BOUND_RATIO * self.min_distortion:
            raise ValueError("max_distortion is below 1.5 times min_distortion, so a factor could be guessed. Raise it")
        return self


def create_noise_secret(
    path: StrPath, *, amount: str, min_distortion: float | str, max_distortion: float | str
) -> Path:
    """Write a new secret for `permanent_noise` to `path`, with mode 0600. An existing file is never overwritten."""
    bounds = {"min_distortion": min_distortion, "max_distortion": max_distortion}
    settings = FactorSettings.from_mapping({"amount": amount, **bounds})
    content = {"format_version": FORMAT_VERSION, "secret": Key.from_entropy().secret.hex()}
    content |= settings.model_dump(mode="json")
    if (path := Path(path).expanduser()).exists():
        raise InputError(f"{path}: already exists, and a new secret would change every factor. Choose another path")
    with reject_unusable_path(f"{path}: cannot be written", "Choose another path"):
        descriptor = os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600)
        with os.fdopen(descriptor, "w") as file:
            file.write(json.dumps(content | {"sha256": _compute_checksum(content)}, indent=1) + "\n")
            file.flush()
            os.fsync(descriptor)
    return path


def read_noise_secret(path: Path, settings: FactorSettings) -> Key:
    """Return the key of the factors. Raise `InputError` if the file is damaged, or was made for other `settings`."""
    try:
        content = json.loads(path.read_bytes())
        if (version := content["format_version"]) == FORMAT_VERSION:
            if content.pop("sha256") != _compute_checksum(content):
                raise ValueError(path.name)
            key = Key(bytes.fromhex(content["secret"]))
            stored = content["amount"], Fraction(content["min_distortion"]), Fraction(content["max_distortion"])
    except OSError as error:
        raise InputError(f"secret: {path} cannot be read: {error.strerror}. `tallyveil secret` creates one") from None
    except ValueError, KeyError, TypeError:
        cause = f"{path} is damaged, or was not written by `tallyveil secret`"
        raise InputError(f"secret: {cause}. Restore it from a backup") from None
    if version != FORMAT_VERSION:
        raise InputError(f"secret: {path} has format version {version!r}, which needs a later tallyveil. Upgrade it")
    if stored != (settings.amount, settings.min_distortion, settings.max_distortion):
        cause = f"{path} was created for another amount or other bounds, and a second use would disclose its factors"
        remedy = "Restore amount, min_distortion and max_distortion to its values. Another amount needs its own secret"
        raise InputError(f"secret: {cause}. {remedy}")
    return key.derive_subkey("permanent factors", FORMAT_VERSION)


def _compute_checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
