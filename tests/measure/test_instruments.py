"""The timeline, the counters, the cost model and the statistics. Nothing here is a timed test."""

import errno
import json
import math
import struct
import sys
import threading
import time
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

import cflow
from cflow.measure.compare import compare_runs
from cflow.measure.counters import EVENTS, count_events
from cflow.measure.crossover import both_ways
from cflow.measure.estimate import student_quantile
from cflow.measure.machine.cliffs import find_cliffs
from cflow.measure.ratios import paired_ratio
from cflow.studies.geometries import GEOMETRIES

SERVER = cflow.machine("r6i.8xlarge")


def test_the_timeline_has_every_shard_after_what_it_waits_for(shipped, tmp_path):
    with cflow.Engine(shipped, threads=2, storage="disk", disk_gb_per_second=0.01) as engine:
        timeline, tasks = (
            cflow.timeline(engine, position=2, tokens=1),
            engine.executor.decoder.plan.tasks,
        )
    work = [span for span in timeline.spans if span.kind not in ("wait", "disk stall")]
    assert Counter(span.thread.split()[0] for span in work) == {
        "worker": sum(task.shards for task in tasks),
        "reader": 12,
    }
    assert {span.node for span in timeline.spans} <= {
        node.name for node in shipped.spec.graph.nodes
    }
    for thread in ("worker 0", "worker 1"):
        own = sorted(
            (s for s in timeline.spans if s.thread == thread), key=lambda s: s.start_seconds
        )
        assert all(a.end_seconds <= b.start_seconds + 1e-9 for a, b in pairwise(own))
    for node in (f"experts.{layer}" for layer in range(6)):
        arrived = max(s.end_seconds for s in work if (s.node, s.kind) == (node, "read"))
        assert arrived - 1e-5 <= min(
            s.start_seconds for s in work if (s.node, s.operator) == (node, "gate_up")
        )
    assert timeline.share("disk stall") > 0
    timeline.save_perfetto(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event["dur"] for event in events if event["ph"] == "X") == pytest.approx(
        1e6 * sum(s.seconds for s in timeline.spans)
    )


@pytest.mark.skipif(sys.platform != "linux", reason="counters are read only on Linux")
def test_a_counter_is_a_count_or_a_reason(shipped, monkeypatch, tmp_path):
    readings = {  # (count, time enabled, time running) on each thread
        EVENTS["instructions"]: (800, 10, 10),
        EVENTS["cycles"]: (800, 10, 5),  # it shared its register, so the count is doubled
        EVENTS["L1 read misses"]: (0, 10, 0),
    }

    def open_counter(event, thread, stack):
        if event not in readings:
            raise OSError(errno.EACCES, "refused")
        path = tmp_path / f"{event} {thread}"
        path.write_bytes(struct.pack("QQQ", *readings[event]))
        return stack.enter_context(path.open("rb")).fileno()

    monkeypatch.setattr("cflow.measure.counters._open", open_counter)
    with cflow.Engine(shipped, threads=2) as engine:
        result = cflow.counters(engine, tokens=16)
    assert result.counts == {"instructions": 2 * 800 / 16, "cycles": 2 * 1600 / 16}
    assert "did not count" in result.unavailable["L1 read misses"]
    assert "not permitted" in result.unavailable["last-level read misses"]


def test_counting_works_where_the_kernel_has_perf_events():
    def spin():
        until = time.thread_time() + 0.05
        while time.thread_time() < until:
            pass

    result = count_events(
        {"task clock": (1, 1), "nonsense": (1, 9999)}, [threading.get_native_id()], spin, 10
    )
    assert "nonsense" in result.unavailable
    if not result.counts:
        pytest.skip(result.unavailable["task clock"])
    assert result.counts["task clock"] > 4e6  # nanoseconds of this thread's own time, over 10


def test_cliffs_are_found_through_noise():
    rng = np.random.default_rng(0)
    sizes = [int(8192 * 2 ** (step / 2)) for step in range(30)]
    sweep = [
        (size, (200 if size < 1 << 20 else 90 if size < 20 << 20 else 25) * rng.uniform(0.94, 1))
        for size in sizes
    ]
    sweep[4] = (sizes[4], 60)  # a neighbour woke up
    assert [round(math.log2(cliff.size_bytes)) for cliff in find_cliffs(sweep)] == [20, 24]
    assert find_cliffs([(size, 30) for size in sizes]) == ()
    fading = [56, 56, 56, 56, 52, 45, 43, 35, 35, 31, 31, 30, 30]  # as a shared L3 does
    (cliff,) = find_cliffs([(1000 * 2**step, speed) for step, speed in enumerate(fading)])
    assert (cliff.before_gb_per_second, cliff.after_gb_per_second) == (56, 31)
    assert 1000 * 2**6 < cliff.size_bytes < 1000 * 2**7
    for unlucky in sizes:  # one slow reading is noise, wherever it falls
        assert find_cliffs([(size, 10 if size == unlucky else 30) for size in sizes]) == ()


def test_the_cost_model_obeys_the_memory_wall():
    spec = cflow.preset("standard", size="8b")
    size = cflow.traffic(spec).streamed_bytes
    for threads, rate in ((1, 12e9), (16, 120e9)):
        assert cflow.predict(
            spec, machine=SERVER, threads=threads
        ).tokens_per_second == pytest.approx(rate / size, rel=0.06)
    with pytest.raises(cflow.CflowError, match="16 cores"):
        cflow.predict(spec, machine=SERVER, threads=32)
    assert "extrapolation" in repr(
        cflow.predict(spec, machine=SERVER.replace(cores=32), threads=32)
    )


def test_the_cost_model_hides_the_disk_behind_the_delay():
    spec = cflow.preset("arch2_4_combined", size="deep")

    def seconds(machine, **options):
        return cflow.predict(spec, machine=machine, threads=1, **options).seconds

    compute, read_bytes = seconds(SERVER), 24 * 2 * 3 * 1024 * 256 * 18 / 32
    balanced = SERVER.replace(
        disk_gb_per_second=read_bytes / compute / 1e9,
        disk_latency_seconds=1e-6,
        disk_read_seconds=1e-7,
    )
    assert seconds(balanced, storage="disk_blocking") == pytest.approx(2 * compute, rel=0.02)
    assert seconds(balanced, storage="disk") == pytest.approx(compute, rel=0.08)


@pytest.mark.slow
def test_this_machine_is_measured_and_predictions_use_it():
    report = cflow.measure_machine()
    assert len(report.machine.speeds.kernel_gb_per_second) == 14
    spec = cflow.preset("standard")
    assert cflow.predict(spec) == cflow.predict(spec, machine=report.machine)
    assert not cflow.predict(spec).extrapolated
    assert cflow.predict(spec, machine=cflow.machine().replace(cores=32), threads=32).extrapolated


def test_students_quantiles_and_the_intervals_coverage():
    assert [student_quantile(n) for n in (1, 2, 3, 11, 100)] == pytest.approx(
        [12.706, 4.303, 3.182, 2.201, 1.984], rel=2e-3
    )
    far = [student_quantile(n, 0.999) for n in (4, 5, 40)]
    assert far == pytest.approx([8.610, 6.869, 3.551], rel=2e-4)  # from a printed table
    rng = np.random.default_rng(0)
    ratios = [
        paired_ratio(1.3 * rng.lognormal(0, 0.1, 7), rng.lognormal(0, 0.1, 7)) for _ in range(2000)
    ]
    assert np.mean([ratio.low < 1.3 < ratio.high for ratio in ratios]) == pytest.approx(
        0.95, abs=0.015
    )


@pytest.mark.parametrize(
    ("gain", "verdict"), [(1.0, "no difference"), (1.1, "b is faster"), (0.9, "a is faster")]
)
def test_compare_sees_through_a_drifting_machine(gain, verdict):
    rng, clock = np.random.default_rng(0), iter(range(10**9))

    def side(factor):
        return lambda: factor * (2 + math.sin(next(clock) / 40)) * rng.lognormal(0, 0.04)

    verdicts = [compare_runs(side(1), side(gain), 1e-9).verdict for _ in range(100)]
    assert verdicts.count(verdict) >= 90
    result = compare_runs(side(1), side(gain), 1e-9)
    assert result.ratio.value == pytest.approx(
        result.b_tokens_per_second / result.a_tokens_per_second
    )


def test_a_pipeline_gains_once_each_stage_fits_its_cache():
    spec, server = GEOMETRIES["llama-2-7b"], cflow.machine("1gb-cache-server")  # 3.7 GB
    two, eight = (cflow.predict(spec, machine=server, sockets=n) for n in (2, 8))
    assert eight.seconds < 0.6 * two.seconds
    assert eight.tokens_per_second == pytest.approx(8 / eight.seconds)
    in_ram = cflow.predict(
        spec, machine=server.replace(l3_bytes=1 << 20, l2_bytes=1 << 16), sockets=2
    )
    assert in_ram.seconds == pytest.approx(cflow.traffic(spec).streamed_bytes / 370e9, rel=0.05)


@pytest.mark.parametrize(("top_k", "verdict"), [(2, "no difference"), (3, "a is faster")])
def test_a_comparison_is_not_fooled_by_slower_memory(monkeypatch, top_k, verdict):
    places = {}

    def runner(engine):
        place = places.setdefault(engine.executor.packed.data.ctypes.data, len(places))
        speed = 0.9**place / engine.model.spec.top_k
        return lambda: speed

    monkeypatch.setattr("cflow.measure.compare.short_runner", runner)
    other = cflow.load("arch2_4_combined").replace(top_k=top_k)
    result = cflow.compare(cflow.load("arch2_4_combined"), other, seconds=0.1)
    assert len(places) == 2
    assert result.verdict == verdict
    assert result.ratio.value == pytest.approx(2 / top_k)


@pytest.mark.parametrize("options", [{"tile": "row_major"}, {"tile": (8, 32), "sequences": 2}])
def test_swapped_copies_compute_what_their_originals_do(shipped, options):
    with (
        cflow.Engine(shipped.replace(quant="q8_0"), activations="f32") as a,
        cflow.Engine(shipped.replace(dense_delay=2), **options) as b,
    ):
        pairs = 0
        for copies in both_ways(a, b):
            pairs += 1
            for copy, original in zip(copies, (a, b), strict=True):
                assert copy.options == original.options
                np.testing.assert_array_equal(copy.logits([3, 4]), original.logits([3, 4]))
    assert pairs == 2


def test_a_comparison_says_what_differs(shipped):
    other = {"model": shipped.replace(top_k=3), "prefetch_bytes": 64}
    result = cflow.compare({"model": shipped, "prefetch_bytes": 0}, other, seconds=0.01)
    assert "a has top_k=2, prefetch_bytes=0; b has top_k=3, prefetch_bytes=64." in repr(result)
