"""Array types and helpers shared by all three packages."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.runtime.nrt import rtsys
from numpy.typing import NDArray

Ints = NDArray[Any]
Floats = NDArray[Any]
Bools = NDArray[Any]


class _KernelSerializer(CompileResultCacheImpl):
    """Omits the callees' environments that hold no constant. Loading them would import most of numba's compiler."""

    def reduce(self, cres: Any) -> Any:
        *fields, environments = super().reduce(cres)  # type: ignore[no-untyped-call]
        return *fields, tuple(environment for environment in environments if environment.consts)


class _OptionalCache(FunctionCache):
    """A numba cache whose write errors, such as an exceeded quota in the home directory, do not fail the call."""

    _impl_class = _KernelSerializer

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # numba would first import its whole compiler. Machine code needs only the runtime, unless it hashes strings.
        rtsys.initialize(target_context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)  # type: ignore[no-untyped-call]

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            super().save_overload(sig, data)  # type: ignore[no-untyped-call]
        except OSError:
            # numba writes the index first, so it may now refer to the machine code of an older source file.
            with suppress(OSError):
                Path(self._cache_file._index_path).unlink()


def compile_kernel[Function: Callable[..., Any]](function: Function, **extra_options: bool) -> Function:
    """Compile `function` on its first call, and cache the machine code on disk if a cache directory is writable."""
    options = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}
    dispatcher = cast(Any, numba.njit)(**options, **extra_options)(function)
    with suppress(RuntimeError):  # raised if no cache directory is writable
        dispatcher._cache = cast(Any, _OptionalCache)(function)
    return cast(Function, dispatcher)


def compile_scalar_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `compile_kernel`, for a `function` that allocates no array.

    It counts no references, which would otherwise dominate short calls that take tuples of arrays.
    """
    return compile_kernel(function, _nrt=False, no_cfunc_wrapper=True)


def compile_inner_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `compile_scalar_kernel`, for a `function` that only compiled code calls. It compiles faster."""
    return compile_kernel(function, _nrt=False, no_cfunc_wrapper=True, no_cpython_wrapper=True)


def compute_offsets(lengths: Ints) -> Ints:
    """Return the start offset of each consecutive segment with these `lengths`, followed by the total length."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=starts[1:])
    return starts


def split_batches(starts: Ints, size: int) -> Iterator[tuple[int, int]]:
    """Yield half-open ranges of the segments with offsets `starts`, of about `size` items and at least one segment."""
    first, segment_count = 0, len(starts) - 1
    while first < segment_count:
        last = max(first + 1, int(np.searchsorted(starts, starts[first] + size, side="right")) - 1)
        yield first, last
        first = last


def iterate_slices(length: int, size: int) -> Iterator[slice]:
    """Yield consecutive slices of `size` items that cover `range(length)`."""
    return (slice(start, start + size) for start in range(0, length, size))


def narrow_integers(values: Ints) -> Ints:
    """Return a copy of `values` in the smallest signed integer type that holds them all."""
    return values.astype(np.min_scalar_type(min(int(values.min(initial=0)), -1 - int(values.max(initial=0)))))


def group_equal_keys(keys: Ints) -> tuple[Ints, Ints]:
    """Return the stable sort order of non-negative `keys`, and the position in it of each distinct key's first item."""
    index_bits = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + index_bits > 63:
        order = np.argsort(keys, kind="stable")
        sorted_keys = keys[order]
    else:  # `sort` is vectorised, and several times as fast as a stable `argsort`
        sorted_keys = keys.astype(np.int64)
        sorted_keys <<= index_bits
        sorted_keys |= np.arange(len(keys))
        sorted_keys.sort()
        order = sorted_keys & ((1 << index_bits) - 1)
        sorted_keys >>= index_bits
    is_first = np.ones(len(keys), bool)
    np.not_equal(sorted_keys[1:], sorted_keys[:-1], out=is_first[1:])
    return order, np.flatnonzero(is_first)


def renumber_labels(labels: Ints) -> Ints:
    """Return the dense rank of each label: the same partition, with classes numbered from 0 in ascending order."""
    return np.unique(labels, return_inverse=True)[1]


def compact_labels(labels: Ints) -> tuple[Ints, int]:
    """Return non-negative `labels`, renumbered only if they are sparse, and the length of an array that they index."""
    if labels.max(initial=0) > 2 * len(labels) + 2**16:
        labels = renumber_labels(labels)
    return labels, int(labels.max(initial=-1)) + 1


def combine_labels(labellings: Sequence[Ints]) -> Ints:
    """Return one label per combination of labels, in lexicographic order. Input labels are -1 or greater."""
    combined, size = np.zeros(len(labellings[0]), np.int64), 1
    for labels in labellings:
        min_label = int(labels.min(initial=0))
        span = int(labels.max(initial=0)) + 1 - min_label
        if size * span >= 2**62:
            combined, size = renumber_labels(combined), len(combined)
        _append_digit(combined, labels, min_label, span)
        size *= span
    return combined


@compile_kernel
def _append_digit(values: Ints, digits: Ints, min_label: int, base: int) -> None:
    for index, digit in enumerate(digits):
        values[index] = values[index] * base + digit - min_label


def mix_bits(values: Ints) -> Ints:
    """Return a fixed, non-linear bijection of 64-bit `values`. Stored keys and checksums depend on it."""
    mixed = values.astype(np.uint64, order="C")
    _mix_words(mixed.reshape(-1))
    return mixed


@compile_scalar_kernel
def _mix_words(words: Ints) -> None:
    for index in range(len(words)):
        word = words[index]
        for factor in (np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)):
            word = (word + np.uint64(1)) * factor
            word ^= word >> np.uint64(32)
        words[index] = word


def refine_partition(coarse: Ints, other: Ints) -> Ints:
    """Return the common refinement of two labellings. The subclasses of a `coarse` class get consecutive labels."""
    return renumber_labels(combine_labels([coarse, other]))


def apportion_totals(quotas: Floats, group: Ints, totals: Ints) -> Ints:
    """Round `quotas` by the largest remainder method, so that those with `group == g` sum to `totals[g]`."""
    rounded = np.floor(quotas + 1e-9).astype(np.int64)
    shortfall = totals - np.bincount(group, rounded, len(totals))
    order = np.lexsort((rounded - quotas, group))
    ranks = np.arange(len(order)) - compute_offsets(np.bincount(group))[group[order]]
    rounded[order] += ranks < shortfall[group[order]]
    return rounded
