"""Reading the limits and the caches of systems that are not at hand."""

import struct
import sys

import psutil
import pytest

from cflow import CflowError
from cflow.host import caches, limits
from cflow.host.units import MIB, size_text

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="these files are Linux's")


@pytest.fixture
def kernel_says(tmp_path, monkeypatch):
    """Stands in for /proc and /sys, with the given files and no others."""
    read_setting = limits.read_setting

    def read(path):
        return read_setting(path if tmp_path in path.parents else tmp_path / path.relative_to("/"))

    def write(folder, files):
        for name, text in files.items():
            path = tmp_path / folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")

    for name in ("CPU_LIMIT", "MEM_LIMIT"):
        monkeypatch.delenv(name, raising=False)
    for name in ("CPU_ROOT", "_INTEL_PERFORMANCE_CPUS"):
        monkeypatch.setattr(limits, name, tmp_path / getattr(limits, name).relative_to("/"))
    monkeypatch.setattr(limits, "read_setting", read)
    return write


def stat(**counters):
    return "\n".join(f"{name} {value}" for name, value in counters.items())


# Each group holds 500 bytes of its own, 700 of shared memory, and 300 that can be dropped.
VERSION_2 = {
    "memory.current": 1500,
    "memory.stat": stat(
        anon=500, file=950, shmem=700, active_file=100, inactive_file=150, slab_reclaimable=50
    ),
}
VERSION_1 = {
    "total_rss": 500,
    "total_cache": 1000,
    "total_active_file": 100,
    "total_inactive_file": 200,
}


@on_linux
@pytest.mark.parametrize(
    ("membership", "folder", "files"),
    [
        ("0::/", "", VERSION_2 | {"memory.max": 2000}),
        ("0::/", "", VERSION_2 | {"memory.max": "max", "memory.high": 2000}),
        ("0::/pod/me", "pod", VERSION_2 | {"memory.max": 2000, "me/memory.max": 5000}),
        (
            "4:memory:/pod/me",
            "memory/pod",
            {"memory.limit_in_bytes": 2000, "memory.stat": stat(rss=0, **VERSION_1)},
        ),
        (
            "4:memory:/hidden/me",
            "memory",
            {
                "memory.limit_in_bytes": 1 << 62,
                "memory.stat": stat(hierarchical_memory_limit=2000, **VERSION_1),
            },
        ),
    ],
)
def test_only_what_can_be_dropped_is_free_in_a_group(kernel_says, membership, folder, files):
    kernel_says("proc/self", {"cgroup": membership})
    kernel_says(f"sys/fs/cgroup/{folder}", files)
    assert (limits.total_bytes(), limits.available_bytes()) == (2000, 800)


@on_linux
@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "100000 100000"},
        {"cpu/cpu.cfs_quota_us": 50000, "cpu/cpu.cfs_period_us": 100000},
    ],
)
def test_a_control_group_limits_the_cores(kernel_says, files):
    kernel_says("sys/fs/cgroup", files)
    assert limits.usable_cores() == 1


def test_small_sizes_are_not_rounded_to_nothing(monkeypatch):
    monkeypatch.setattr(limits, "room_bytes", lambda: 1 << 20)
    with pytest.raises(CflowError, match="It needs 3 MiB of memory, and only 1 MiB is"):
        limits.require_memory(3 << 20, "It", "")


@on_linux
@pytest.mark.parametrize(
    ("capacities", "allowed", "cores", "order"),
    [
        ([400, 400, 1024, 1024], [0, 1, 2, 3], 2, [2, 3, 0, 1]),
        ([300, 850, 850, 1024], [0, 1, 2, 3], 3, [1, 2, 3, 0]),
        ([400, 400, 1024, 1024], [0, 1, 3], 1, [3, 0, 1]),
        ([400, 400, 1024, 1024], [0, 1], 2, [0, 1]),
        ([1024, 1024, 1024, 1024], [0, 1, 2, 3], 4, [0, 1, 2, 3]),
    ],
)
def test_arms_little_cores_come_last(kernel_says, monkeypatch, capacities, allowed, cores, order):
    for cpu, capacity in enumerate(capacities):
        cache = {"level": 1, "type": "Data", "size": f"{16 * (cpu + 1)}K", "shared_cpu_list": cpu}
        kernel_says(f"sys/devices/system/cpu/cpu{cpu}", {"cpu_capacity": capacity})
        kernel_says(f"sys/devices/system/cpu/cpu{cpu}/cache/index0", cache)
    monkeypatch.setattr(limits, "allowed_cpus", lambda: allowed)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 4)
    assert (limits.usable_cores(), limits.one_cpu_per_core()) == (cores, order)
    assert caches.system_caches() == (caches.Cache((16 << 10) * (order[0] + 1), 8, False),)


@on_linux
@pytest.mark.parametrize(
    ("allowed", "cores", "order"),
    [([0, 1, 2, 3, 4, 5], 2, [0, 2, 4, 5, 1, 3]), ([2, 3, 4], 1, [2, 4, 3])],
)
def test_intels_efficiency_cores_are_not_counted(kernel_says, monkeypatch, allowed, cores, order):
    kernel_says("sys/devices/cpu_core", {"cpus": "0-3"})
    for cpu, siblings in enumerate(["0-1", "0-1", "2-3", "2-3", "4", "5"]):
        kernel_says(f"sys/devices/system/cpu/cpu{cpu}/topology", {"thread_siblings_list": siblings})
    monkeypatch.setattr(limits, "allowed_cpus", lambda: allowed)
    assert (limits.usable_cores(), limits.one_cpu_per_core()) == (cores, order)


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


def test_a_size_just_below_a_thousand_units_has_no_exponent():
    texts = [size_text(count * MIB) for count in (999.4, 999.7, 1000, 1023)]
    assert texts == ["999 MiB", "999.7 MiB", "1000 MiB", "1023 MiB"]


@pytest.mark.parametrize("text", ["inf", "nan", "2G"])
def test_a_declared_limit_must_be_a_plain_number(monkeypatch, text):
    monkeypatch.setenv("MEM_LIMIT", text)
    with pytest.raises(CflowError, match="MEM_LIMIT must be a plain number"):
        limits.total_bytes()
