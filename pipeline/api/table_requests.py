"""`request_table`: a table on demand from a finished cell key release."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from geography import ROOT
from pipeline.release.on_demand.answering import WITHHELD, answer_request
from pipeline.runtime.paths import StrPath
from pipeline.storage.atomic_files import create_files_atomically
from pipeline.storage.ledger import Ledger
from pipeline.storage.manifest import MARKER, MARKER_TEXT
from pipeline.tabular.csv_writer import encode_csv

_FILE_NAME = "table.csv"


@dataclass(frozen=True)
class RequestedTable:
    """A table on demand.

    Attributes:
        rows: The columns of a published table, with its zeros, and `withheld`. A withheld area has one row of nulls.
        publishable: Whether it may be published, which a table from a seeded release may not.
        path: The CSV file of `rows`, if one was written.
    """

    rows: pl.DataFrame
    publishable: bool
    path: Path | None

    @property
    def withheld(self) -> list[str]:
        """The codes of the areas whose table a rule withholds. Only the confidential log names the rules."""
        return self.rows["geocode"].filter(self.rows[WITHHELD]).to_list()


def request_table(
    release: StrPath,
    query: str,
    *,
    level: str | None = None,
    areas: Sequence[str] | str = (),
    where: Mapping[str, Sequence[str] | str] | None = None,
    margins: bool = False,
    subtotals: Sequence[str] | bool = False,
    unit: str = "persons",
    out: StrPath | None = None,
    ledger: StrPath | None = None,
) -> RequestedTable:
    """Return a new table from the protected records and keys of `release`, and log the request in its confidential/.

    Args:
        release: The directory of a cell key release whose config has `[protect.on_demand]`.
        query: "total", or attributes and groupings joined by `*`.
        level: The level of the areas. Defaults to the root.
        areas: The codes of the areas. Defaults to all of `level`.
        where: The codes to count, by attribute or grouping.
        margins: Whether to add the total of each axis.
        subtotals: The groupings to add to the axes, or True for all. This implies `margins`.
        unit: "persons" or "households".
        out: A directory in which to write the rows as table.csv.
        ledger: The ledger that the release was run with. Defaults to the one in the user's state directory.

    Raises:
        InputError: If the request is invalid, or a rule or the ledger refuses it.
    """
    request = {"query": query, "level": level or ROOT, "areas": areas, "where": dict(where or {})}
    options = {"margins": margins, "subtotals": subtotals or False, "unit": unit}
    with nullcontext() if out is None else create_files_atomically(Path(out), [_FILE_NAME]) as staging_directory:
        rows, is_publishable = answer_request(Path(release), request | options, Ledger(ledger))
        if staging_directory:
            (staging_directory / _FILE_NAME).write_bytes(b"".join(encode_csv([rows])))
            if not is_publishable and not (staging_directory.parent / MARKER).exists():
                (staging_directory / MARKER).write_text(MARKER_TEXT)
    return RequestedTable(rows, is_publishable, None if out is None else Path(out, _FILE_NAME))
