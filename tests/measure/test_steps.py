"""Steps at a fixed position, and what is built on them. Nothing here is a timed test."""

import hashlib

import numpy as np
import pytest

import cflow
from cflow.measure.compare import compare_at
from cflow.measure.steps import StepTimer
from cflow.measure.timeline import Span, Timeline
from cflow.measure.workload import Workload


def decoded_by(engine, monkeypatch):
    """A list that collects the (token, position) of each of the engine's steps."""
    steps, decode = [], engine.executor.decode
    monkeypatch.setattr(engine.executor, "decode", lambda *row: (steps.append(row), decode(*row)))
    return steps


@pytest.mark.parametrize("name", ["arch2_4_combined", "ssm_ternary_moe"])
def test_steps_stay_at_their_position_and_vary_their_experts(name, monkeypatch):
    with cflow.Engine(cflow.load(name), context=301) as engine:
        expected = engine.logits([7])
        steps, timer, chosen = decoded_by(engine, monkeypatch), StepTimer(engine, 300), set()
        for _ in range(10):
            timer.step()
            chosen.add(str(engine.executor.chosen_experts()))
        assert len(chosen) > 5
        assert {position for _, position in steps} == {300}
        again = StepTimer(engine, 300)
        for _ in range(10):
            again.step()
        assert steps[:10] == steps[10:]
        np.testing.assert_array_equal(engine.logits([7]), expected)


def test_the_whole_kv_cache_is_written_once(shipped):
    with cflow.Engine(shipped, context=600) as engine:
        engine.executor.kv_cache[:] = 0xFF  # NaN
        StepTimer(engine, 599)
        assert not engine.executor.kv_cache.any()


def test_speed_is_tokens_over_the_time_of_at_least_one_step(shipped, monkeypatch):
    with cflow.Engine(shipped, context=8) as engine:
        timer, steps, clock = StepTimer(engine, 0), iter([0.5, 0.25, 0.75, 5.0]), [0.0]

        def decode(*_):
            clock[0] += next(steps)

        monkeypatch.setattr(engine.executor, "decode", decode)
        monkeypatch.setattr("time.perf_counter", lambda: clock[0])
        assert timer.speed(0) == 2
        assert timer.speed(2.5) == 3 / 6


def test_a_step_is_refused_where_it_would_corrupt_memory(shipped):
    with cflow.Engine(shipped, context=8) as engine:
        for position in (-1, 8):
            with pytest.raises(cflow.CflowError, match="within the context"):
                StepTimer(engine, position)
        timer, tokens = StepTimer(engine, 7), engine.generate([1])
        timer.step()
        with pytest.raises(cflow.CflowError, match="taken over"):
            next(tokens)
    with pytest.raises(cflow.CflowError, match="closed"):
        timer.step()


def test_a_trace_times_every_block_and_every_read(shipped):
    with cflow.Engine(shipped, threads=2, storage="disk", context=100) as engine:
        timeline = StepTimer(engine, 99).trace()
        assert engine.executor.reader.log is None
    blocks = {node.name for node in shipped.spec.graph.nodes if node.kind != "sum"}
    assert blocks <= timeline.node_seconds.keys()
    assert timeline.read_seconds.keys() == {f"experts.{layer}" for layer in range(6)}


def test_overlapping_spans_count_once_and_waits_not_at_all():
    spans = [
        ("worker 0", "a", "dense", 6, 7),
        ("worker 0", "a", "dense", 0, 3),
        ("worker 1", "a", "dense", 1, 2),
        ("worker 1", "a", "dense", 2.5, 4),
        ("worker 1", "a", "wait", 4, 6),
        ("worker 0", "b", "experts", 3, 3.5),
        ("worker 0", "b", "disk stall", 3.5, 6),
        ("reader 0", "b", "read", 3, 5),
        ("reader 1", "b", "read", 4, 6),
    ]
    timeline = Timeline(tuple(Span(*span[:3], "", *span[3:]) for span in spans), 7, 2)
    assert timeline.node_seconds == {"a": 5, "b": 0.5}
    assert timeline.read_seconds == {"b": 3}


def test_each_side_keeps_its_position_when_the_memory_is_swapped(monkeypatch):
    places = {}

    def speed(timer, _):
        place = places.setdefault(timer.engine.executor.packed.data.ctypes.data, len(places))
        return 0.9**place / timer.position

    monkeypatch.setattr(StepTimer, "speed", speed)
    with (
        cflow.Engine(cflow.load("standard"), context=11) as a,
        cflow.Engine(cflow.load("standard"), context=41) as b,
    ):
        result = compare_at(a, b, (10, 40), seconds=0.1)
    assert len(places) == 2
    assert result.ratio.value == pytest.approx(1 / 4)
    assert result.differences == "a has position=10, context=11; b has position=40, context=41."


def test_one_engine_can_be_compared_with_itself_at_another_position(shipped, monkeypatch):
    with cflow.Engine(shipped, context=64) as engine:
        steps, seen = decoded_by(engine, monkeypatch), []
        compare_at(engine, engine, (3, 63), seconds=0.01, progress=lambda n, _: seen.append(n))
    assert {position for _, position in steps} == {3, 63}
    assert seen == list(range(12))


def test_a_share_is_of_a_kind_that_exists():
    timeline = Timeline((Span("worker 0", "a", "dense", "", 0, 1),), 2, 1)
    assert [timeline.share(kind) for kind in ("dense", "scan", "disk stall")] == [0.5, 0, 0]
    with pytest.raises(cflow.CflowError, match=r"'attention'.* not 'foo'"):
        timeline.share("foo")


def test_a_benchmark_of_scans_hashes_the_logits_of_one_pass():
    model = cflow.load("ssm_ternary_moe")
    with cflow.Engine(model) as engine:
        logits = engine.logits(Workload(4).ids(2048))[-1]
    expected = hashlib.sha256(logits.tobytes()).hexdigest()[:16]
    assert cflow.bench(model, tokens=4, rounds=2).logits_sha256 == expected
