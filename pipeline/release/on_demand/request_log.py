"""confidential/requests.jsonl: one line for each request, answered or refused, written before its answer."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from pipeline.errors import InputError
from pipeline.runtime.writes import sync_descriptor, translate_write_errors

FORMAT_VERSION = 1


class LoggedAnswer(NamedTuple):
    """The unfiltered query and the level of a request that was answered for at least one area."""

    query: str
    level: str


class RequestLog:
    """The log at `path`, open as `file`. The rules depend on its `answers`, so a damaged log is an error."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self._answered_entries = list[dict[str, Any]]()
        answers = set()
        for number, line in enumerate(file, 1):
            try:
                entry = json.loads(line)
                if entry["format_version"] != FORMAT_VERSION or not line.endswith(b"\n"):
                    raise ValueError(number)
                if entry["published_areas"]:
                    answers.add(LoggedAnswer(entry["unfiltered_query"], entry["level"]))
                    self._answered_entries.append(entry)
            except ValueError, KeyError, TypeError:
                cause = "is damaged, or is from a later tallyveil"
                raise InputError(f"{path}, line {number}: {cause}. Restore the file from a backup") from None
        self.answers = sorted(answers)

    def was_answered_without(self, rule: str, request: dict[str, Any]) -> bool:
        """Whether an identical `request` has been answered, with no area withheld by `rule`."""
        fields = json.loads(json.dumps(request, default=str)).items()
        return any(fields <= entry.items() and rule not in entry.get("rules", ()) for entry in self._answered_entries)

    def append_entry(self, request: dict[str, Any], published_areas: int, **outcome: object) -> None:
        """Add `request` and its `outcome`, durably."""
        entry = {"format_version": FORMAT_VERSION, "time": datetime.now(UTC).isoformat(timespec="seconds")}
        line = json.dumps(entry | request | {"published_areas": published_areas} | outcome, default=str) + "\n"
        end = self._file.tell()
        with translate_write_errors(self._path):
            try:
                self._file.write(line.encode())
                self._file.flush()
                sync_descriptor(self._file.fileno())
            except OSError:
                self._file.truncate(end)
                raise


@contextmanager
def lock_request_log(path: Path) -> Iterator[RequestLog]:
    """Open the log, and wait for its lock, so that concurrent requests are decided one after another."""
    try:
        file = path.open("r+b")
    except OSError as error:
        raise InputError(f"{path}: cannot be opened for writing: {error.strerror}. Restore it from a backup") from None
    with file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield RequestLog(path, file)
