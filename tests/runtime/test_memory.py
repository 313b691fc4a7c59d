"""Available memory under cgroup limits."""

from types import SimpleNamespace

import psutil
import pytest

from pipeline.runtime.memory import get_available_memory

HOST_BYTES = 10_000
V1_UNLIMITED = 9223372036854771712


@pytest.fixture(autouse=True)
def fix_host_memory(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST_BYTES))


def write_cgroup(root, version, name, limit, usage):
    """Write a cgroup with 70 bytes of page cache, of which 20 are mapped."""
    if version == 1:
        files = {
            "memory.limit_in_bytes": limit or V1_UNLIMITED,
            "memory.usage_in_bytes": usage,
            "memory.stat": "inactive_file 1\ntotal_active_file 30\ntotal_inactive_file 40\ntotal_mapped_file 20",
        }
    else:
        files = {
            "memory.max": limit or "max",
            "memory.current": usage,
            "memory.stat": "anon 5\nactive_file 30\ninactive_file 40\nfile_mapped 20",
        }
    directory = root / ("memory" if version == 1 else "") / name
    directory.mkdir(parents=True, exist_ok=True)
    for file_name, content in files.items():
        (directory / file_name).write_text(f"{content}\n")


@pytest.mark.parametrize(("version", "membership"), [(1, "5:cpu:/other\n4:memory:/pod/job\n0::/"), (2, "0::/pod/job")])
@pytest.mark.parametrize(
    ("cgroups", "expected"),
    [
        pytest.param({"pod/job": (1000, 300), "pod": (None, 400)}, 750, id="leaf"),
        pytest.param({"pod/job": (1000, 300), "pod": (2000, 1900)}, 150, id="ancestor"),
        pytest.param({"": (1000, 300)}, 750, id="mounted-as-root"),
        pytest.param({"pod/job": (None, 300), "other": (100, 60)}, HOST_BYTES, id="unlimited"),
        pytest.param({"pod/job": (50_000, 300)}, HOST_BYTES, id="above-host"),
        pytest.param({"pod/job": (1000, 1100)}, 0, id="exceeded"),
    ],
)
def test_available_memory_is_the_minimum_over_all_limits(tmp_path, version, membership, cgroups, expected):
    (tmp_path / "membership").write_text(f"{membership}\n")
    for name, (limit, usage) in cgroups.items():
        write_cgroup(tmp_path, version, name, limit, usage)
    assert get_available_memory(tmp_path, tmp_path / "membership") == expected


def test_host_value_applies_without_cgroups(tmp_path):
    assert get_available_memory(tmp_path, tmp_path / "absent") == HOST_BYTES
