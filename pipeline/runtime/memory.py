"""Available memory, under the limits of the host and of Linux control groups (cgroups), and how to free some."""

import ctypes
import mmap
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


class _MemoryController(NamedTuple):
    """The file names and `memory.stat` keys of one cgroup version. All values include descendant cgroups."""

    mount_name: str
    limit_file: str
    usage_file: str
    page_cache_keys: tuple[str, str]
    mapped_key: str


_CGROUP_V1 = _MemoryController(
    mount_name="memory",
    limit_file="memory.limit_in_bytes",
    usage_file="memory.usage_in_bytes",
    page_cache_keys=("total_active_file", "total_inactive_file"),
    mapped_key="total_mapped_file",
)
_CGROUP_V2 = _MemoryController(
    mount_name="",
    limit_file="memory.max",
    usage_file="memory.current",
    page_cache_keys=("active_file", "inactive_file"),
    mapped_key="file_mapped",
)


def get_available_memory(
    cgroup_root: Path = Path("/sys/fs/cgroup"), membership_path: Path = Path("/proc/self/cgroup")
) -> int:
    """Return the bytes that this process can allocate in addition to its resident set.

    The result is the minimum over the host, the cgroup of the process and the ancestors of that cgroup.
    `cgroup_root` is the mount point of the cgroup file systems. `membership_path` lists the cgroups of the process
    in the format of cgroups(7); it exists only on Linux.
    """
    available_bytes = int(psutil.virtual_memory().available)
    for directory, controller in _iterate_cgroups(cgroup_root, membership_path):
        limit = (directory / controller.limit_file).read_text().strip()
        if limit != "max":
            available_bytes = min(available_bytes, int(limit) - _read_working_set(directory, controller))
    return max(available_bytes, 0)


def trim_heap() -> None:
    """Return the heap's free pages to the system. glibc otherwise keeps those that lie between allocated blocks."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def retain_freed_memory() -> None:
    """Make glibc reuse freed blocks. Each task frees what the next allocates again, at the cost of page faults."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**27)


def map_array(path: Path) -> NDArray[Any]:
    """Return a read-only array that is mapped from the .npy file at `path`."""
    return np.asarray(np.load(path, mmap_mode="r"))


def evict_mapped_pages(array: NDArray[Any]) -> None:
    """If `array` is from `map_array`, remove its pages from the resident set. It remains readable."""
    if isinstance(array.base, np.memmap) and isinstance(mapping := array.base.base, mmap.mmap):
        mapping.madvise(mmap.MADV_DONTNEED)


def _iterate_cgroups(cgroup_root: Path, membership_path: Path) -> Iterator[tuple[Path, _MemoryController]]:
    """Yield the cgroups of the process, and their ancestors, that have a memory controller."""
    if not membership_path.exists():
        return
    for line in membership_path.read_text().splitlines():
        _, controller_names, cgroup_name = line.split(":", maxsplit=2)
        if controller_names and "memory" not in controller_names.split(","):
            continue
        controller = _CGROUP_V1 if controller_names else _CGROUP_V2
        relative_path = PurePosixPath(cgroup_name.lstrip("/"))
        # A container may mount its cgroup as the root, so that only the last of these directories exists.
        for ancestor in (relative_path, *relative_path.parents):
            directory = cgroup_root / controller.mount_name / ancestor
            if (directory / controller.limit_file).exists():
                yield directory, controller


def _read_working_set(directory: Path, controller: _MemoryController) -> int:
    """Return the bytes in use, without the unmapped page cache, which the kernel reclaims at the limit."""
    lines = (directory / "memory.stat").read_text().splitlines()
    statistics = {key: int(value) for key, value in map(str.split, lines)}
    page_cache_bytes = sum(statistics[key] for key in controller.page_cache_keys)
    reclaimable_bytes = max(page_cache_bytes - statistics[controller.mapped_key], 0)
    return max(int((directory / controller.usage_file).read_text()) - reclaimable_bytes, 0)
