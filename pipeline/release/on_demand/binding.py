"""Binds a store to its release. That of another release would give a cell a second value, which could be averaged."""

import hashlib
from pathlib import Path

from pipeline.errors import InputError
from pipeline.methods.cellkey.perturbation import Perturbation
from pipeline.methods.cellkey.store import DAMAGE_MESSAGE, STATE, STORE, RecordStore
from pipeline.storage.directory import ReleaseDirectory, write_atomically
from pipeline.storage.manifest import MANIFEST
lazy from pipeline.release.reader import ReleaseReader

_BINDING = "release.sha256"


def write_binding(directory: ReleaseDirectory, public_directory: Path) -> None:
    """Record that the store of `directory` belongs to its run, and to the release in `public_directory`."""
    path = directory.confidential_directory / STORE / _BINDING
    write_atomically(path, [_compute_digest(directory, public_directory)])


def validate_binding(directory: ReleaseDirectory, store: RecordStore) -> None:
    """Raise `InputError` unless `store`, which was read from `directory`, belongs to the release there.

    A store of format version 1 has no binding. It gets one if it reproduces every published table.
    """
    path = directory.confidential_directory / STORE / _BINDING
    if not path.exists() and _reproduces_tables(store, ReleaseReader.from_directory(directory.public_directory)):
        write_binding(directory, directory.public_directory)
    if not path.exists() or path.read_bytes() != _compute_digest(directory, directory.public_directory):
        raise InputError(f"{path.parent}: {DAMAGE_MESSAGE}")


def _compute_digest(directory: ReleaseDirectory, public_directory: Path) -> bytes:
    """The run's state tells apart releases whose public files are equal, such as two swaps under national tables."""
    paths = public_directory / MANIFEST, directory.state_path, directory.confidential_directory / STORE / STATE
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths if path.exists())).hexdigest().encode()


def _reproduces_tables(store: RecordStore, reader: ReleaseReader) -> bool:
    perturbation = Perturbation(reader.design, store.keyed_records, store.ptable, store.settings)
    return not any(
        len(published.subtract_counts(counts).counts)
        for table in reader.design.tables
        for published, counts in zip(
            reader.read_measures(table)[0].values(), perturbation.iterate_counts(table), strict=True
        )
    )
