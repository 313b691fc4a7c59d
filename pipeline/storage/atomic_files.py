"""Adds files to a directory: all or none, and never overwriting an existing file."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from pipeline.errors import InputError
from pipeline.runtime.writes import reject_unusable_path, sync_tree, translate_write_errors
from pipeline.storage.directory import ReleaseDirectory


@contextmanager
def create_files_atomically(directory: Path, names: Sequence[str]) -> Iterator[Path]:
    """Yield a staging directory, whose files are moved into `directory` if the block succeeds.

    `names` are the expected file names, so that a collision raises `InputError` before the work is done.
    """
    _validate_absent(ReleaseDirectory(directory).path, names)
    is_new = not directory.exists()
    with reject_unusable_path(f"{directory}: cannot be used as a directory", "Choose another"):
        directory.mkdir(parents=True, exist_ok=True)
    try:
        with translate_write_errors(directory), tempfile.TemporaryDirectory(dir=directory, prefix=".draft") as staging:
            yield Path(staging)
            sync_tree(Path(staging))
            _validate_absent(directory, written := sorted(path.name for path in Path(staging).iterdir()))
            for name in written:
                Path(staging, name).rename(directory / name)
    finally:
        if is_new and not any(directory.iterdir()):
            directory.rmdir()


def _validate_absent(directory: Path, names: Sequence[str]) -> None:
    if path := next(filter(Path.exists, (directory / name for name in names)), None):
        raise InputError(f"{path}: already exists, and is not overwritten. Choose another directory")
