"""Durable writes, and one exception type, `OSError`, for every write that fails."""

import errno
import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import polars as pl

from pipeline.errors import InputError

_STORAGE_FULL_ERRNOS = frozenset({errno.ENOSPC, errno.EDQUOT, errno.EFBIG})
_UNSUPPORTED_ERRNOS = frozenset({errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOTTY})
_POLARS_ERRNO_PATTERN = re.compile(r"\(os error (\d+)\)")


@contextmanager
def translate_write_errors(output_path: Path) -> Iterator[None]:
    """Raise an I/O error from the body as an `OSError` with an errno and a file name, by default `output_path`.

    polars reports the errno only in the message, and its Parquet writer raises `ComputeError`.
    """
    try:
        yield
    except (OSError, pl.exceptions.ComputeError) as error:
        if isinstance(error, OSError) and error.errno is not None:
            error.filename = error.filename or str(output_path)
        elif match := _POLARS_ERRNO_PATTERN.search(str(error)):
            error_number = int(match[1])
            raise OSError(error_number, os.strerror(error_number), str(output_path)) from error
        raise


@contextmanager
def reject_unusable_path(cause: str, remedy: str) -> Iterator[None]:
    """Raise an `OSError` from the body as an `InputError` with `cause` and `remedy`, unless the storage is full."""
    try:
        yield
    except OSError as error:
        if error.errno in _STORAGE_FULL_ERRNOS:
            raise
        raise InputError(f"{cause}: {error.strerror}. {remedy}") from None


def sync_path(path: Path) -> None:
    """Flush a file, or the entries of a directory, to the storage medium."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_descriptor(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(directory: Path) -> None:
    """Flush `directory` and its contents, recursively. NFS may report a full disk only at this point."""
    for path in (*directory.rglob("*"), directory):
        sync_path(path)


def sync_descriptor(descriptor: int) -> None:
    """Flush an open file to the storage medium. On macOS, fsync(2) alone leaves the data in the drive's cache."""
    if hasattr(fcntl, "F_FULLFSYNC"):
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in _UNSUPPORTED_ERRNOS:
                raise
    os.fsync(descriptor)
