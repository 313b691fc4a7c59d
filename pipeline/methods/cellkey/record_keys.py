"""Reads record keys from a column, or derives them from a stable id and a secret."""

import math
from pathlib import Path

import numpy as np
import polars as pl

from geography.arrays import Ints
from pipeline.errors import InputError
from pipeline.methods.cellkey.ptable import PerturbationTable
from pipeline.privacy.keys import Key, hash_texts
from pipeline.steps.cell_keys import LIMB
from pipeline.tabular.parsing import read_decimals, read_integers, read_labels
from pipeline.tabular.source import RowBatch

_MIN_SECRET_LENGTH = 32  # characters
_MAX_ID_BYTES = 256
_MIN_KEYS_FOR_SUMS = 200_000
_SIGNIFICANCE_LEVEL = 1e-9  # of the uniformity test
_UNIFORMITY_TOLERANCE = 0.02  # between distribution functions; allows for keys with only two decimals


def read_record_keys(table: PerturbationTable, batch: RowBatch, column: str) -> Ints:
    """Return the keys in `column` of `batch`, as integers below `table.modulus`."""
    if table.has_fraction_keys:
        return read_decimals(batch, column, 1)[1]  # a key of 1 is a key of 0
    return read_integers(batch, column, table.modulus - 1)


def read_secret(path: Path) -> Key:
    """Return the key from which record keys are derived, given the secret in the file at `path`."""
    try:
        secret = path.read_bytes().strip()
    except OSError as error:
        raise InputError(f"secret: {path} cannot be read: {error.strerror}") from None
    if len(secret) < _MIN_SECRET_LENGTH or len(set(secret)) < 8:
        raise InputError(f"secret: {path} needs {_MIN_SECRET_LENGTH} or more random characters: openssl rand -hex 32")
    return Key(secret).derive_subkey("record keys", 1)  # a change here would change every key that offices rely on


def read_ids(batch: RowBatch, column: str) -> pl.Series:
    """Return the ids in `column`. Numeric ids lose leading zeros and ".0", so that a re-saved file keeps its keys."""
    ids = read_labels(batch, column).cast(pl.String).str.replace(r"^0*([0-9]+)(\.0)?$", "${1}")
    if len(too_long := (ids.str.len_bytes() > _MAX_ID_BYTES).arg_true()):
        raise batch.create_error(too_long, column, f"is longer than {_MAX_ID_BYTES} bytes, the limit for an id")
    return ids


def derive_keys(table: PerturbationTable, secret: Key, batch: RowBatch, column: str) -> Ints:
    """Return record keys below `table.modulus`, as a keyed hash of the ids in `column` under `secret`."""
    hashes = hash_texts(secret, read_ids(batch, column))
    key_count = LIMB if table.has_fraction_keys else table.modulus
    return (hashes % np.uint64(key_count)).astype(np.int64) * (table.modulus // key_count)


def round_keys(keys: Ints, modulus: int) -> tuple[Ints, int]:
    """Round to 9 decimals, which removes floating-point error from stored keys. Returns the keys and their modulus."""
    step = max(modulus // LIMB, 1)
    return (keys + step // 2) // step % (modulus // step), modulus // step


def validate_key_resolution(keys: Ints, modulus: int) -> None:
    """Raise `InputError` if `keys` have too few possible values to protect sums.

    A reader could try each value until a sum gives a round amount, and so learn both the key and the amount.
    """
    rounded, modulus = round_keys(keys, modulus)
    has_duplicates = 4 * len(np.unique(sample := rounded[:_MIN_KEYS_FOR_SUMS])) < len(sample)
    if has_duplicates or modulus // math.gcd(modulus, int(np.gcd.reduce(rounded))) < _MIN_KEYS_FOR_SUMS:
        raise InputError("magnitude needs record keys from 0 to 1 with 6 decimals or more, and so no ONS table")


def validate_key_uniformity(keys: Ints, modulus: int, column: str) -> None:
    """Raise `InputError` unless `keys` are close to uniform below `modulus`. Other keys give predictable noise."""
    width = -(-modulus // 64)
    empirical = np.cumsum(np.bincount(keys // width, minlength=64)) / max(len(keys), 1)
    expected = np.minimum(np.arange(1, 65) * width / modulus, 1)
    # The Dvoretzky-Kiefer-Wolfowitz bound on the deviation of the empirical distribution function.
    max_deviation = _UNIFORMITY_TOLERANCE + math.sqrt(-math.log(_SIGNIFICANCE_LEVEL / 2) / 2 / max(len(keys), 1))
    if len(keys) and np.abs(empirical - expected).max() > max_deviation:
        span = "0 to 1" if modulus == LIMB**2 else f"0 to {modulus - 1}"
        cause = f"the keys are not spread evenly over {span}, as the perturbation table needs"
        raise InputError(f"column {column}: {cause}")
