"""Paths, and directories that may not exist yet."""

import os
from pathlib import Path

StrPath = str | os.PathLike[str]


def find_existing_directory(path: Path) -> Path:
    """Return `path` if it is a directory, or else its nearest ancestor that is one."""
    return next(filter(Path.is_dir, (path, *path.absolute().parents)))


def is_writable(directory: Path) -> bool:
    """Return whether this process can write to `directory`, or create it if it does not exist."""
    nearest = next(filter(Path.exists, (directory, *directory.absolute().parents)))
    return nearest.is_dir() and os.access(nearest, os.W_OK)
