"""Reading the limits and the caches of systems that are not at hand."""

import struct
import sys

import pytest

from cflow.host import caches, limits


@pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")
@pytest.mark.parametrize(
    "files",
    [
        {
            "cpu.max": "100000 100000",
            "memory.max": "2000000",
            "memory.stat": "anon 500000\nfile 900000",
        },
        {
            "cpu/cpu.cfs_quota_us": "50000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "2000000",
            "memory/memory.stat": "cache 900000\ntotal_rss 500000",
        },
    ],
)
def test_a_control_group_limits_cores_and_memory(tmp_path, monkeypatch, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(limits, "CGROUP_ROOT", tmp_path)
    assert (limits.usable_cores(), limits.available_bytes()) == (1, 1_500_000)


def test_apple_caches_are_those_of_the_performance_cores(monkeypatch):
    settings = {
        "hw.cachelinesize": "128",
        "hw.l1dcachesize": "65536",
        "hw.l2cachesize": "4194304",
        "hw.perflevel0.l1dcachesize": "131072",
        "hw.perflevel0.l2cachesize": "16777216",
    }
    monkeypatch.setattr(caches, "sysctl", lambda name: settings.get(name, ""))
    assert caches.apple_caches() == (
        caches.Cache(128 << 10, 8, False, 128),
        caches.Cache(16 << 20, 16, True, 128),
    )


def test_windows_records_give_the_first_cores_data_caches():
    def cache(mask, level, ways, size, kind):
        return struct.pack("<QI4x", mask, 2) + struct.pack("<BBHII4x", level, ways, 64, size, kind)

    core = struct.pack("<QI20x", 3, 0)
    records = (
        core
        + cache(3, 1, 12, 48 << 10, 2)
        + cache(3, 1, 8, 32 << 10, 1)
        + cache(12, 1, 8, 1 << 10, 2)
        + cache(255, 3, 16, 32 << 20, 0)
    )
    assert caches.parse_windows_caches(records) == (
        caches.Cache(48 << 10, 12, False),
        caches.Cache(32 << 20, 16, True),
    )
