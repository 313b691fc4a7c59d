"""The size of a finished release and its input. This module loads no library, so it can precede that of polars."""

import json
from pathlib import Path

_MAX_SMALL_BYTES = 64 * 2**20


def is_small_release(directory: Path) -> bool:
    """Whether the records and the public files of the release in `directory` are known to be few bytes."""
    try:
        source = json.loads((directory / "confidential" / "run.json").read_bytes())["source"]
        records = Path(source["folder"], source["sections"]["data"]["path"])
        files = [records, *(directory / "public").rglob("*")]
        return records.is_file() and sum(file.stat().st_size for file in files) <= _MAX_SMALL_BYTES
    except OSError, ValueError, KeyError, TypeError:  # the command that reads these files reports the error
        return False
