"""The ledger file: every publishable release, with what identifies its dataset and its randomness."""

import fcntl
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from itertools import product
from os import PathLike
from pathlib import Path

from pydantic import Field

from pipeline.config.base import NonNegativeFraction
from pipeline.errors import InputError
from pipeline.runtime.paths import is_writable
from pipeline.runtime.writes import reject_unusable_path
from pipeline.storage.directory import write_atomically
from pipeline.storage.fingerprints import ColumnDigests, LevelSketch, is_same_population
from pipeline.storage.manifest import StoredModel

FORMAT_VERSION = 4
_READABLE_VERSIONS = (1, 2, 3, 4)  # later versions only add keys that have defaults


class StoredMarginal(StoredModel):
    """Counts of `unit`, or sums of the column `amount`, that a release published.

    Attributes:
        levels: A digest of each level's areas, by its name.
        groups: For each attribute's column, one mapping from category to group index for each partition of it.
    """

    unit: str
    amount: str
    levels: dict[str, str]
    groups: dict[str, list[dict[str, int]]]


class Protection(StoredModel):
    """How a release without a formal guarantee was protected, so that a further one can be checked against it.

    Attributes:
        secret: The run's key, in hexadecimal.
        record_steps: A digest of the record steps' settings; empty if there are none.
        input_digests: Of the records as they were read.
        output_digests: Of the records after the record steps.
        table_method: The method of the table step.
        conditions: A digest of each of the table step's repeat conditions.
        carried_columns: The input columns that moved with the area, besides those of the geography.
        records_file: The fingerprint of `confidential/records.parquet`, if the run wrote one.
        exact_marginals: The marginals that its unperturbed tables publish exactly.
        published_marginals: The marginals of the protected records in those tables, including randomised variables.
        relations: A description of each invariant and household rule, by its digest. None before format version 4.
    """

    secret: str = Field(repr=False, pattern="^[0-9a-f]{64}$")
    record_steps: str
    input_digests: ColumnDigests
    output_digests: ColumnDigests
    table_method: str
    conditions: dict[str, str]
    carried_columns: tuple[str, ...] = ()
    records_file: str = ""
    exact_marginals: tuple[StoredMarginal, ...] = ()
    published_marginals: tuple[StoredMarginal, ...] = ()
    relations: dict[str, str] | None = None


class LedgerEntry(StoredModel):
    """One release. It has a `protection` if it has no formal guarantee, and then its `rho` is 0.

    A validation run has both: the `protection` of the release that it validates, and the `rho` of its own noise.

    Entries are of one dataset if they share one of their `dataset_fingerprints`, or have matching `sketches`. The
    `views` are its perturbed tables, if its method allows further ones.
    """

    run_id: str = Field(validation_alias="run", serialization_alias="run")
    time: str
    output_directory: str = Field(validation_alias="out", serialization_alias="out")
    rho: NonNegativeFraction
    dataset_fingerprints: tuple[str, ...] = Field(validation_alias="marks", serialization_alias="marks")
    method: str | None = None
    sketches: tuple[LevelSketch, ...] = ()
    protection: Protection | None = None
    views: tuple[StoredMarginal, ...] = ()

    def is_same_dataset(self, other: LedgerEntry) -> bool:
        """Whether the two match directly, by a fingerprint or a sketch. `find_same_dataset` is transitive."""
        shares_fingerprint = not set(self.dataset_fingerprints).isdisjoint(other.dataset_fingerprints)
        return shares_fingerprint or any(is_same_population(*pair) for pair in product(self.sketches, other.sketches))


class _LedgerFile(StoredModel):
    format_version: int
    releases: list[LedgerEntry]


class Ledger:
    """The ledger at `path`, by default the one in the user's state directory."""

    def __init__(self, path: str | PathLike[str] | None = None) -> None:
        state = Path(os.environ.get("XDG_STATE_HOME", ""))
        state = state if state.is_absolute() else Path.home() / ".local/state"
        self.path = (Path(path).expanduser() if path else state / "tallyveil/ledger.json").resolve()

    def read_entries(self) -> list[LedgerEntry]:
        """Return the entries, oldest first. Only a missing file is an empty ledger; a damaged one is an error."""
        try:
            stored = json.loads(self.path.read_bytes())
            if stored["format_version"] in _READABLE_VERSIONS:
                return _LedgerFile.model_validate(stored).releases
        except FileNotFoundError:
            return []
        except OSError as error:
            raise InputError(f"{self.path}: the ledger cannot be read: {error.strerror}") from None
        except ValueError, KeyError, TypeError:
            raise InputError(
                f"{self.path}: is not a ledger, or is damaged. Restore it from a backup. A new ledger is created at a "
                "path that does not exist yet"
            ) from None
        raise InputError(f"{self.path}: has format version {stored['format_version']!r}, which needs a later tallyveil")

    def list_datasets(self) -> list[list[LedgerEntry]]:
        """Return the entries, grouped by dataset."""
        entries, datasets = self.read_entries(), []
        while entries:
            datasets.append([entries[0], *find_same_dataset(entries[1:], entries[0])])
            entries = [entry for entry in entries if entry not in datasets[-1]]
        return datasets

    def validate_writable(self) -> None:
        """Raise `InputError` if an entry could not be added."""
        if not is_writable(self.path.parent):
            raise InputError(f"{self.path}: the ledger cannot be written. Use --ledger")

    @contextmanager
    def edit_entries(self) -> Iterator[list[LedgerEntry]]:
        """Lock the ledger and yield its entries. The list is written back unless the block raises."""
        with reject_unusable_path(f"{self.path}: the ledger cannot be written", "Use --ledger"):
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            # The ledger is replaced when it changes, so the lock is on a file beside it.
            descriptor = os.open(f"{self.path}.lock", os.O_CREAT | os.O_RDWR, 0o600)
        with os.fdopen(descriptor, "r+b"):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield (entries := self.read_entries())
            content = _LedgerFile(format_version=FORMAT_VERSION, releases=entries)
            write_atomically(self.path, [content.model_dump_json(exclude_defaults=True, indent=1).encode()])


def find_same_dataset(entries: Sequence[LedgerEntry], entry: LedgerEntry) -> list[LedgerEntry]:
    """Return those of `entries` that are of the dataset of `entry`, directly or through others, in their order."""
    unlinked, frontier = dict(enumerate(entries)), [entry]
    while frontier:
        current = frontier.pop()
        frontier += [unlinked.pop(index) for index, other in list(unlinked.items()) if current.is_same_dataset(other)]
    return [other for index, other in enumerate(entries) if index not in unlinked]


def get_dataset_name(entries: Sequence[LedgerEntry]) -> str | None:
    """Return the first `data.dataset` among the `entries` of one dataset, or else the path of its first input file."""
    fingerprints = [text for entry in entries for text in entry.dataset_fingerprints]
    names = (text.removeprefix(key) for key in ("name:", "path:") for text in fingerprints if text.startswith(key))
    return next(names, None)


def sum_rho(entries: Sequence[LedgerEntry]) -> Fraction:
    """Return the zCDP budget that `entries` spent together."""
    return sum((entry.rho for entry in entries), Fraction(0))
