"""confidential/on_demand/: the protected records, keys, perturbation table and rules that answer later requests.

Everything is checksummed. A damaged key or record would give a cell a second value, which could be averaged.
"""

import hashlib
import json
import shutil
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from cryptography.hazmat.primitives.poly1305 import Poly1305

from geography.arrays import Ints, narrow_integers
from pipeline.errors import InputError
from pipeline.methods.cellkey.perturbation import KeyedRecords
from pipeline.methods.cellkey.ptable import PerturbationTable
from pipeline.methods.cellkey.settings import CellKeySettings
from pipeline.model import Design
from pipeline.model.records import AMOUNT, AREA, ATTRIBUTE, COUNT, HOUSEHOLD, WEIGHT, Records
from pipeline.runtime.writes import sync_tree, translate_write_errors
from pipeline.steps.cell_keys import RecordKeys

FORMAT_VERSION = 2
_READABLE_VERSIONS = (1, 2)  # version 1 has CRC-32 checksums, and no limits on the residual noise
STORE = "on_demand"
REQUEST_LOG = "requests.jsonl"
STATE = "state.json"
DAMAGE_MESSAGE = "is damaged, or belongs to another release. Restore it from a backup of this one"
_CHECKSUM_KEY = hashlib.sha256(b"tallyveil store").digest()  # public: the checksum detects damage, not forgery
_KEYS, _SEEDS = "record keys", "record seeds"
_PTABLE_ARRAYS = ("starts", "bounds", "noise")
_STORED_SETTINGS = {"threshold", "magnitude", "magnitude_noise", "min_residual_variance", "max_proof_rate", "on_demand"}


class RecordStore(NamedTuple):
    """All that determines the value of any cell, and in `settings.on_demand` the rules for requests."""

    keyed_records: KeyedRecords
    ptable: PerturbationTable
    settings: CellKeySettings


def write_store(confidential_directory: Path, design: Design, store: RecordStore) -> None:
    """Write `store` and an empty log of requests, replacing those of an interrupted run."""
    (records, keys, seeds), ptable, settings = store
    narrowed = {name: array for name, array in records.arrays.items() if name.startswith((AREA, ATTRIBUTE))}
    arrays = {name: narrow_integers(array) for name, array in (narrowed | {COUNT: records.counts}).items()}
    arrays |= {name: array for name, array in records.arrays.items() if name.startswith((AMOUNT, HOUSEHOLD, WEIGHT))}
    arrays |= {_KEYS: keys.values} | ({} if seeds is None else {_SEEDS: seeds})
    arrays |= {name: getattr(ptable, name) for name in _PTABLE_ARRAYS}
    shutil.rmtree(directory := confidential_directory / STORE, ignore_errors=True)
    with translate_write_errors(directory):
        directory.mkdir()
        entries = []
        for index, (name, array) in enumerate(arrays.items()):
            (directory / f"{index}.bin").write_bytes((contiguous := np.ascontiguousarray(array)).data)
            entries.append({"name": name, "dtype": array.dtype.str, "poly1305": _compute_checksum(contiguous)})
        state = {
            "format_version": FORMAT_VERSION,
            "design": _digest_design(design),
            "key_modulus": keys.modulus,
            "ptable": {"modulus": ptable.modulus, "repeat_from": int(ptable.repeat_from)},
            "settings": settings.model_dump(mode="json", include=_STORED_SETTINGS),
            "arrays": entries,
        }
        (directory / STATE).write_text(json.dumps(state | {"sha256": _digest_json(state)}, indent=1))
        (confidential_directory / REQUEST_LOG).write_bytes(b"")
        sync_tree(confidential_directory)


def read_store(confidential_directory: Path, design: Design) -> RecordStore:
    """Map the store of the release with `design`. Raise `InputError` if it is damaged, or is of another release."""
    directory = confidential_directory / STORE
    try:
        state = json.loads((directory / STATE).read_bytes())
        if (version := state["format_version"]) not in _READABLE_VERSIONS:
            raise InputError(f"{directory}: has format version {version!r}, which needs a later tallyveil. Upgrade it")
        if state.pop("sha256") != _digest_json(state) or state["design"] != _digest_design(design):
            raise ValueError(STATE)
        arrays = {
            item["name"]: _map_array(directory / f"{index}.bin", item) for index, item in enumerate(state["arrays"])
        }
    except InputError:
        raise
    except OSError, ValueError, KeyError, TypeError:
        raise InputError(f"{directory}: {DAMAGE_MESSAGE}") from None
    starts, bounds, noise = (arrays.pop(name) for name in _PTABLE_ARRAYS)
    ptable = PerturbationTable(starts, bounds, noise, state["ptable"]["modulus"], state["ptable"]["repeat_from"])
    keys, seeds = RecordKeys(arrays.pop(_KEYS), state["key_modulus"]), arrays.pop(_SEEDS, None)
    settings = CellKeySettings.from_mapping(state["settings"])
    return RecordStore(KeyedRecords(Records(arrays), keys, seeds), ptable, settings)


def _map_array(path: Path, entry: dict[str, Any]) -> Ints:
    """Raise `ValueError` unless the file has the checksum of `entry`."""
    dtype = np.dtype(entry["dtype"])
    array = np.asarray(np.memmap(path, dtype, "c")) if path.stat().st_size else np.zeros(0, dtype)
    checksum = zlib.crc32(array.data) if "crc32" in entry else _compute_checksum(array)
    if checksum != entry.get("crc32", entry.get("poly1305")):
        raise ValueError(path.name)
    return array


def _compute_checksum(array: Ints) -> str:
    """Every request reads all arrays, and Poly1305 is several times as fast as zlib's CRC-32."""
    return Poly1305.generate_tag(_CHECKSUM_KEY, array.view(np.uint8).data).hex()


def _digest_design(design: Design) -> str:
    """Return a digest of what the stored indices refer to: the categories and the leaves, in order."""
    levels = (design.hierarchy.finest, *design.hierarchy.second_geographies)
    categories = [(attribute.name, attribute.values) for attribute in design.schema.attributes]
    return _digest_json([categories, [level.codes.str.join("\n").item() for level in levels]])


def _digest_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
