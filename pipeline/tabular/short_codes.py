"""Looks up short codes by their Arrow string views, several times as fast as polars hashes them.

A view has 16 bytes: the length, and then a string of up to 12 bytes itself, padded with zeros. So two such strings are
equal if and only if their views are. See https://arrow.apache.org/docs/format/CStreamInterface.html for the structs.
"""

import ctypes
from collections.abc import Iterator

import numpy as np
import polars as pl

from geography.arrays import Ints, compile_kernel

MAX_CODE_BYTES = 12
_SLOTS_PER_CODE = 16  # so that few codes collide

_Release = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_Getter = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _ArrowSchema(ctypes.Structure):
    _fields_ = (
        ("format", ctypes.c_char_p),
        *((name, ctypes.c_void_p) for name in ("name", "metadata")),
        *((name, ctypes.c_int64) for name in ("flags", "n_children")),
        *((name, ctypes.c_void_p) for name in ("children", "dictionary")),
        ("release", _Release),
        ("private_data", ctypes.c_void_p),
    )


class _ArrowArray(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("length", "null_count", "offset", "n_buffers", "n_children")),
        ("buffers", ctypes.POINTER(ctypes.c_void_p)),
        *((name, ctypes.c_void_p) for name in ("children", "dictionary")),
        ("release", _Release),
        ("private_data", ctypes.c_void_p),
    )


class _ArrowArrayStream(ctypes.Structure):
    _fields_ = (("get_schema", _Getter), ("get_next", _Getter))  # the capsule calls the remaining members


class ShortCodeIndex:
    """A hash table of distinct `codes`, which have at most `MAX_CODE_BYTES` bytes each."""

    def __init__(self, codes: pl.Series) -> None:
        self._views = np.concatenate([views.copy() for views in _iterate_views(codes)])
        self._slots = np.full(1 << (_SLOTS_PER_CODE * len(codes)).bit_length(), -1, np.int32)
        _probe_slots(self._views, self._views, self._slots, np.empty(len(codes), np.int32), True)

    def find_indices(self, values: pl.Series) -> Ints:
        """Return the index in `codes` of each of `values`, a `String` series, or -1."""
        indices, end = np.empty(len(values), np.int32), 0
        for views in _iterate_views(values):
            _probe_slots(views, self._views, self._slots, indices[end : (end := end + len(views))], False)
        if values.has_nulls():
            indices[values.is_null().to_numpy()] = -1
        return indices


def _iterate_views(values: pl.Series) -> Iterator[Ints]:
    """Yield the views of each chunk of `values`, of shape [row, 2]. Each is valid until the next is yielded."""
    capsule = values.__arrow_c_stream__()
    address = _get_capsule_pointer(capsule, b"arrow_array_stream")
    stream, schema = _ArrowArrayStream.from_address(address), _ArrowSchema()
    _check_status(stream.get_schema(address, ctypes.byref(schema)))
    arrow_format = schema.format
    schema.release(ctypes.byref(schema))
    if arrow_format != b"vu":
        raise TypeError(f"polars exported {values.dtype} in the Arrow format {arrow_format!r}, not as string views")
    while True:
        array = _ArrowArray()
        _check_status(stream.get_next(address, ctypes.byref(array)))
        if not array.release:
            return
        try:
            if array.length:
                buffer = (ctypes.c_char * (16 * array.length)).from_address(array.buffers[1] + 16 * array.offset)
                yield np.frombuffer(buffer, np.uint64).reshape(-1, 2)
        finally:
            array.release(ctypes.byref(array))


def _check_status(status: int) -> None:
    if status:
        raise OSError(status, "polars could not export a column as an Arrow stream")


@compile_kernel
def _probe_slots(views: Ints, code_views: Ints, slots: Ints, indices: Ints, inserts: bool) -> None:
    """Set `indices` to the code of each of `views`, or -1, by linear probing. With `inserts`, fill the empty slots."""
    mask = np.uint64(len(slots) - 1)
    for row in range(len(views)):
        low, high = views[row, 0], views[row, 1]
        mixed = low + high * np.uint64(0xD6E8FEB86659FD93)
        slot = ((mixed ^ (mixed >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)) & mask
        index = slots[slot]
        while index >= 0 and (code_views[index, 0] != low or code_views[index, 1] != high):
            slot = (slot + np.uint64(1)) & mask
            index = slots[slot]
        if inserts:
            slots[slot] = row
        indices[row] = index
