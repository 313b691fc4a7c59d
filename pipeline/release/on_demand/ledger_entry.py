"""Enters the tables on demand of a release in the ledger, as one further release with the same records and keys."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from pipeline.errors import InputError
from pipeline.model import Design
from pipeline.model.views import View
from pipeline.release.further_release import ON_DEMAND_SUFFIX, find_conflict, list_other_view_entries
from pipeline.storage.ledger import Ledger, LedgerEntry, find_same_dataset
from pipeline.storage.manifest import digest_noise
from pipeline.storage.views import restore_views, store_view


class DatasetViews(NamedTuple):
    """The views of a dataset.

    Attributes:
        earlier: Those of all its releases and requests.
        other_releases: Those of its other releases, without requests.
        added: A list for those to enter.
    """

    earlier: list[View]
    other_releases: list[View]
    added: list[View]


@contextmanager
def register_request(ledger: Ledger, public_directory: Path, design: Design) -> Iterator[DatasetViews]:
    """Lock `ledger` while a request is decided, and then enter the added views, unless the block raises.

    Raises:
        InputError: If `ledger` lacks the release, or has a later one that a further table would weaken.
    """
    with ledger.edit_entries() as entries:
        release, history = _find_release(ledger, entries, public_directory)
        other_views = restore_views(design, list_other_view_entries(release, history))
        yield (views := DatasetViews(restore_views(design, history), other_views, []))
        run_id = release.run_id + ON_DEMAND_SUFFIX
        if all(entry.run_id != run_id for entry in entries):
            time = datetime.now(UTC).isoformat(timespec="seconds")
            update = {"run_id": run_id, "method": f"{release.method}{ON_DEMAND_SUFFIX}", "time": time}
            entries.append(release.model_copy(update=update | {"sketches": (), "views": ()}))
        index = [entry.run_id for entry in entries].index(run_id)
        stored_views = list(entries[index].views)
        for stored in (store_view(design, view) for view in views.added):
            if stored not in stored_views:
                stored_views.append(stored)
        entries[index] = entries[index].model_copy(update={"views": tuple(stored_views)})


def _find_release(
    ledger: Ledger, entries: list[LedgerEntry], public_directory: Path
) -> tuple[LedgerEntry, list[LedgerEntry]]:
    """Return the entry of the release, and all entries of its dataset."""
    fingerprint = f"release:{digest_noise(public_directory)}"
    runs = [entry for entry in entries if fingerprint in entry.dataset_fingerprints]
    runs = [entry for entry in runs if not entry.run_id.endswith(ON_DEMAND_SUFFIX)]
    if not runs:
        cause = f"has no entry for {public_directory.parent}"
        raise InputError(f"{ledger.path}: {cause}. Name the ledger that it was run with, by --ledger")
    release, history = runs[-1], find_same_dataset(entries, runs[-1])
    # The run itself was checked against the earlier entries.
    for other in history[history.index(release) + 1 :]:
        if conflict := find_conflict(release, other, history):
            raise InputError(
                f"{ledger.path}: this dataset has since been released to {other.output_directory}, {conflict}. "
                "To accept what a reader learns from both, run the config again into a new directory, with "
                "accept_further_release = true under [data], and request tables from that"
            )
    return release, history
