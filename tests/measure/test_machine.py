"""`measure_machine` on made-up timings: what it reports, and what it refuses to."""

import dataclasses
import itertools

import pytest

import cflow
from cflow.measure.machine import bandwidth, disk, microbenchmarks, this_machine

SMALL_BYTES, LARGE_BYTES = 4096, 2_004_096
ROWS = {"row_seconds": 4e-9, "tile_row_seconds": 3e-10}
CHAINS = {(1, 1): (10e-6, 4), (64, 1): (110e-6, 104), (64, 2): (162e-6, 104)}  # (seconds, tasks)


def time_the_disk(monkeypatch, *tries):
    """Each try is the microseconds for two small records, for eight, and for two large ones."""
    times = iter([time for one in tries for time in one])

    def fetch(width, hidden, *, top_k):
        return SMALL_BYTES if width == 32 else LARGE_BYTES, next(times) / 1e6, "direct I/O"

    monkeypatch.setattr(disk, "_fetch", fetch)


@pytest.fixture
def chains(monkeypatch):
    """An r6i.8xlarge that reads 200 GB/s from up to 1 MiB, and 20 GB/s from more."""
    chains = dict(CHAINS)
    computer = dataclasses.replace(cflow.machine("r6i.8xlarge"), speeds=None)
    sweep = tuple((1 << n, 200.0 if n <= 20 else 20.0) for n in range(13, 29))
    monkeypatch.setattr(this_machine, "_latest", [])
    monkeypatch.setattr(this_machine, "machine", lambda: computer)
    monkeypatch.setattr(this_machine, "touched_memory", range)
    monkeypatch.setattr(this_machine, "bandwidth_sweep", lambda _: sweep)
    monkeypatch.setattr(bandwidth, "_speeds", lambda _, __, ways: [20.0] * len(ways))
    monkeypatch.setattr(microbenchmarks, "peak_gops", lambda *_: 50.0)
    monkeypatch.setattr(microbenchmarks, "kernel_rates", dict)
    monkeypatch.setattr(microbenchmarks, "sharing", dict)
    monkeypatch.setattr(microbenchmarks, "row_overheads", lambda: ROWS)
    monkeypatch.setattr(microbenchmarks, "_attend_seconds", lambda: 1e-10)
    monkeypatch.setattr(
        microbenchmarks, "_chain_seconds", lambda *, layers, threads: chains[layers, threads]
    )
    time_the_disk(monkeypatch, (100, 160, 1100))
    return chains


def test_one_lucky_trial_does_not_set_the_speed_of_the_ram(chains, monkeypatch):
    turns = itertools.count()

    def speeds(memory, threads, ways):  # each trial is twice as fast in another of the ways
        lucky = next(turns) % len(ways)
        return [40.0 if way == lucky else 20.0 for way in range(len(ways))]

    monkeypatch.setattr(bandwidth, "_speeds", speeds)
    found = cflow.measure_machine().machine.speeds
    assert 20 < found.core_gb_per_second <= found.shared_gb_per_second < 24


def test_clean_timings_are_reported_as_measured(chains):
    report = cflow.measure_machine()
    assert report.unmeasured == {}
    assert [cliff.size_bytes for cliff in report.cliffs] == [round(2**20.5)]
    for line in (
        "RAM (measured): 20.0 GB/s",
        "MiB: 200 to 20 GB/s",
        "A wait between workers: 500 ns (measured)",
        "Disk: 2.00 GB/s after 80 µs, and 10 µs a read (measured; direct I/O)",
    ):
        assert line in repr(report)
    assert "The sweep found no cliff." in repr(dataclasses.replace(report, cliffs=()))


@pytest.mark.parametrize("times", [(4000, 4000, 1100), (4000, 4000, 4200), (100, 160, 130)])
def test_a_disk_speed_that_is_noise_or_above_that_of_ram_is_not_reported(
    chains, monkeypatch, times
):
    time_the_disk(monkeypatch, times, times, times)
    report = cflow.measure_machine()
    assert report.disk is None
    assert "Disk: unavailable. Its timings were too noisy" in repr(report)
    assert "disk_gb_per_second" in report.unmeasured


def test_a_disturbed_timing_of_the_disk_is_taken_again(monkeypatch):
    time_the_disk(monkeypatch, (4000, 160, 1100), (100, 4000, 4000))
    assert disk.disk_speed(20.0).gb_per_second == pytest.approx(2.0)


def test_overheads_that_come_out_negative_are_not_reported(chains):
    chains[1, 1], chains[64, 2] = (500e-6, 4), (100e-6, 104)
    report = cflow.measure_machine()
    assert set(report.unmeasured) == {"small_task_seconds", "step_seconds", "wait_seconds"}
    assert "A wait between workers: unavailable" in repr(report)


def test_a_cache_is_not_passed_off_as_ram_when_memory_is_short(chains, monkeypatch):
    monkeypatch.setattr(this_machine, "touched_memory", lambda _: range(1 << 20))
    assert "RAM (an upper bound" in repr(cflow.measure_machine())
