"""The life cycle of a release directory: one run at a time, noise drawn once, and public/ complete or absent."""

import fcntl
import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import InputError
from pipeline.model.dataset import Dataset
from pipeline.model.records import Records
from pipeline.privacy.keys import KEY_BYTES, Key
from pipeline.runtime.memory import evict_mapped_pages, map_array
from pipeline.runtime.writes import reject_unusable_path, sync_descriptor, sync_path, sync_tree, translate_write_errors
from pipeline.steps.protocols import CHECKPOINTS
from pipeline.storage.contents import GEOGRAPHY
from pipeline.storage.manifest import MANIFEST

STATE_VERSION = 1
VERSION_KEY = "product version"  # in the identity of a run
NOTES = "notes.txt"
_LABEL_TEXT = b"Nothing in this folder may be published.\n"
_MIN_MAPPED_ROWS = 2_000_000


class ReleaseDirectory:
    """The paths and the state of the release at `path`, which must not be inside a published directory."""

    def __init__(self, path: Path) -> None:
        for ancestor in (path.resolve(), *path.resolve().parents):
            if (ancestor / MANIFEST).exists() and (ancestor / GEOGRAPHY).exists():
                raise InputError(f"{path}: is in a published directory, which must not change. Choose another path")
        self.path = path
        self.public_directory = path / "public"
        self.confidential_directory = path / "confidential"
        self.label_path = self.confidential_directory / "CONFIDENTIAL.txt"  # marks a directory that a run may clear
        self.notes_path = self.confidential_directory / NOTES
        self.log_path = self.confidential_directory / "log.jsonl"
        self.study_path = self.confidential_directory / "study.json"
        self._staging = self.confidential_directory / "staging"
        self._snapshot = self.confidential_directory / "snapshot"
        self._key = self.confidential_directory / "key"
        self.state_path = self.confidential_directory / "run.json"

    @property
    def is_finished(self) -> bool:
        """Whether public/ exists."""
        return self.public_directory.exists()

    @property
    def is_started(self) -> bool:
        """Whether a run has committed its key and snapshot here."""
        return self.state_path.exists() and self.label_path.exists()

    def validate_unused(self, by_study: bool = True) -> None:
        """Raise `InputError` if the directory contains a run, unrelated files, or with `by_study` a study."""
        if by_study and self.study_path.exists():
            raise InputError(f"{self.path}: holds a study. Choose another directory")
        if any(self.confidential_directory.glob("*")) and not self.label_path.exists():
            cause = "holds files that are not from a run"
            raise InputError(f"{self.confidential_directory}: {cause}. Choose another directory")
        if self.is_finished or self.is_started:
            raise InputError(f"{self.path}: already holds a release, which is never overwritten. Choose another path")

    def validate_same_run(self, identity: Mapping[str, Any]) -> None:
        """Raise `InputError` unless the stored run has this `identity`. A finished run outlives its version.

        The same noise on other data would reveal the difference between the two datasets.
        """
        compared = [name for name in identity if name != VERSION_KEY or not self.is_finished]
        try:
            state = json.loads(self.state_path.read_bytes())
            changed = [name for name in compared if state["identity"].get(name) != identity[name]]
        except OSError, ValueError, KeyError, TypeError:
            raise InputError(
                f"{self.state_path}: is damaged, so the run cannot resume. Choose another directory"
            ) from None
        if changed:
            raise InputError(
                f"{self.path}: holds {'a finished' if self.is_finished else 'an interrupted'} run with another "
                f"{' and '.join(changed)}. Restore that, or choose another directory and spend the budget again"
            )

    def read_source(self) -> dict[str, Any] | None:
        """Return the location and checksum of the run's input, or None if there is none, as after `estimate`."""
        try:
            return dict(json.loads(self.state_path.read_bytes())["source"]) if self.is_started else None
        except OSError, ValueError, KeyError, TypeError:
            raise InputError(f"{self.state_path}: is damaged. Remove it, and name the config") from None

    def begin_run(self, identity: Mapping[str, Any], source: Mapping[str, Any], records: Records, key: Key) -> None:
        """Persist everything that determines the noise, before any is drawn. Writing the state file commits it."""
        self.erase_secrets()
        self._snapshot.mkdir()
        for name, path in self._get_snapshot_paths(records).items():
            _save_array(path, records.arrays[name])
            path.chmod(0o400)
        self._key.touch(0o600)
        self._key.write_bytes(key.secret)
        sync_tree(self.confidential_directory)
        state = {"format_version": STATE_VERSION, "identity": identity, "source": source}
        state["key_check"] = _compute_key_check(key)
        write_atomically(self.state_path, [json.dumps(state, indent=1).encode()])

    def read_secrets(self, dataset: Dataset, expected: str, *, may_map: bool = False) -> tuple[Dataset, Key]:
        """Return `dataset` with the stored snapshot of its persons, and the stored key.

        With `may_map`, large merged records are mapped from the snapshot, and take memory only while they are
        aggregated. They must be freed before `erase_secrets`, since NFS cannot delete a mapped file.

        Raises:
            InputError: If either is missing or damaged, or the result does not have the `expected` fingerprint.
        """
        persons = dataset.persons
        read_array = map_array if may_map and can_map_records(persons) else np.load
        try:
            key = Key(self._key.read_bytes())
            arrays = {name: read_array(path) for name, path in self._get_snapshot_paths(persons).items()}
            snapshot = dataset.replace_persons(replace(persons, arrays=arrays))
            is_same_key = _compute_key_check(key) == json.loads(self.state_path.read_bytes()).get("key_check")
            if is_same_key and compute_fingerprint(snapshot) == expected:
                return snapshot, key
        except OSError, ValueError, EOFError:
            pass
        cause = "noise was drawn here, but its key or snapshot is gone or damaged, so it cannot be drawn the same again"
        raise InputError(f"{self.path}: {cause}. Choose another directory; a new release spends the budget again")

    def create_staging_directory(self) -> Path:
        """Create and return an empty staging directory, deleting any previous one."""
        shutil.rmtree(self._staging, ignore_errors=True)
        self._staging.mkdir()
        return self._staging

    def publish_staged(self) -> None:
        """Atomically rename the staging directory to public/, then erase the secrets."""
        now = time.time()
        for path in (*self._staging.rglob("*"), self._staging):
            os.utime(path, (now, now))  # the files' own times would show how long each stage took
        sync_tree(self._staging)
        self._staging.rename(self.public_directory)
        sync_path(self.path)
        self.erase_secrets()

    def abandon_run(self) -> None:
        """Delete everything but the label and the log, so that another run can begin here."""
        self.state_path.unlink()
        self.erase_secrets()
        for path in set(self.confidential_directory.iterdir()) - {self.label_path, self.log_path}:
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def discard_partial_output(self) -> None:
        """After a failed write, delete the files that may be truncated. A resumed run writes them again."""
        shutil.rmtree(self._staging, ignore_errors=True)
        if self.is_finished or self.study_path.exists():
            return
        retained = {self.label_path, self.log_path, self.state_path, self._key}
        for path in filter(Path.is_file, set(self.confidential_directory.iterdir()) - retained):
            path.unlink()
        if not self.is_started:
            shutil.rmtree(self._snapshot, ignore_errors=True)
            self._key.unlink(missing_ok=True)  # no noise was drawn from it

    def erase_secrets(self) -> None:
        """Delete the snapshot and the checkpoints, and overwrite and delete the key."""
        for directory in filter(Path.exists, (self._snapshot, self.confidential_directory / CHECKPOINTS)):
            shutil.rmtree(directory)
        if self._key.exists():
            with self._key.open("r+b") as file:
                file.write(bytes(KEY_BYTES))
            sync_path(self._key)
            self._key.unlink()

    def _get_snapshot_paths(self, records: Records) -> dict[str, Path]:
        return {name: self._snapshot / f"{index}.npy" for index, name in enumerate(records.arrays)}


@contextmanager
def lock_release_directory(path: Path) -> Iterator[ReleaseDirectory]:
    """Create the release directory `path` and lock it. A failed write in the body is raised as `OSError`."""
    directory = ReleaseDirectory(path)
    with translate_write_errors(path), _lock_label(directory):
        try:
            with translate_write_errors(path):
                yield directory
        except OSError:
            with suppress(OSError):  # the first error is the one to report
                directory.discard_partial_output()
            raise
        is_unused = list(directory.confidential_directory.iterdir()) == [directory.label_path]
        if is_unused:
            directory.label_path.unlink()
    # NFS keeps a directory entry for a deleted file until it is closed.
    if is_unused:
        with suppress(OSError):  # another run may have started
            directory.confidential_directory.rmdir()


@contextmanager
def _lock_label(directory: ReleaseDirectory) -> Iterator[None]:
    """Hold an exclusive lock on the label file. NFS grants one only on a regular file that is open for writing."""
    with reject_unusable_path(f"{directory.path}: is not a usable directory", "Choose another"):
        directory.confidential_directory.mkdir(0o700, parents=True, exist_ok=True)
        directory.confidential_directory.chmod(0o700)
        descriptor = os.open(directory.label_path, os.O_CREAT | os.O_RDWR, 0o600)
    with os.fdopen(descriptor, "r+b") as file:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The previous holder may have deleted the file between our open and our lock.
            is_locked = os.path.samestat(os.fstat(descriptor), directory.label_path.stat())
        except BlockingIOError, FileNotFoundError:
            is_locked = False
        if not is_locked:
            raise InputError(f"{directory.path}: another run is using this directory. Wait for it, or choose another")
        file.write(_LABEL_TEXT)
        file.flush()
        yield


def write_atomically(path: Path, content: Iterable[bytes]) -> None:
    """Replace `path` atomically and durably by a file of mode 0600. After an error, `path` is unchanged."""
    temporary_path = path.with_name(f"{path.name}.draft")
    try:
        with translate_write_errors(path), temporary_path.open("wb") as file:
            os.fchmod(file.fileno(), 0o600)
            file.writelines(content)
            file.flush()
            sync_descriptor(file.fileno())
        temporary_path.rename(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    sync_path(path.parent)


def can_map_records(records: Records) -> bool:
    """Whether `records` are merged, so that a run only aggregates them, and are numerous enough to be worth mapping."""
    return records.rows is None and len(records) >= _MIN_MAPPED_ROWS


def compute_fingerprint(dataset: Dataset) -> str:
    """Return the SHA-256 of all record arrays of `dataset`, in their row order."""
    digest = hashlib.sha256()
    for array in (array for records in dataset.records.values() for array in records.arrays.values()):
        digest.update(np.ascontiguousarray(array).data)
        evict_mapped_pages(array)
    return digest.hexdigest()


def _compute_key_check(key: Key) -> str:
    """Return a value that detects a damaged or erased `key`, and is independent of the noise."""
    return key.derive_subkey("check").secret.hex()


def _save_array(path: Path, array: NDArray[Any]) -> None:
    """Write an .npy file. `np.save` ignores an error in its last buffered write, and leaves a truncated file."""
    array = np.ascontiguousarray(array)
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
        file.write(array.data)
