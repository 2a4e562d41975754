"""The expert cache and lookahead: the same logits whatever the disk does, and honest counts."""

import errno
import os
import random
import time
import weakref

import numpy as np
import pytest

import cflow
from cflow.analysis.expert_hits import ExpertHits
from cflow.host import direct_io
from cflow.measure.routing import choices
from cflow.plan.plan import Arena
from cflow.plan.planner import make_plan
from cflow.runtime import executor
from cflow.runtime.disk import pieces
from cflow.runtime.disk.expert_cache import frame_bytes
from cflow.runtime.disk.read_queue import ReadQueue
from cflow.runtime.step_size import buffer_bytes
from equations import decoded_logits, per_layer_case, random_case

IDS = np.random.default_rng(0).integers(2048, size=40).tolist()


def from_disk(model, share, lookahead=0, **options):
    budget = share * model.layout().bank_bytes
    return cflow.Engine(
        model, storage="disk", expert_cache_bytes=budget, lookahead=lookahead, **options
    )


def in_ram(model, ids):
    with cflow.Engine(model) as engine:
        return engine.logits(ids)


def spoil_reads(monkeypatch, seed, failing=0.0):
    """Reads stall at random. Until one is whole, and after one fails, its target holds rubbish."""
    real, rng = direct_io.DirectFile.read_into, random.Random(seed)

    def spoilt(file, target, offset):
        target[:] = 0x7B
        time.sleep(rng.choice([0, 0, 0, 1e-4, 1e-3]))
        if rng.random() < failing:
            raise OSError(errno.EIO, "Input/output error")
        real(file, target, offset)

    monkeypatch.setattr(direct_io.DirectFile, "read_into", spoilt)
    monkeypatch.setattr(pieces, "PIECE_BYTES", 4096)  # so that guesses get overtaken


@pytest.mark.parametrize("seed", range(16))
def test_no_cache_size_or_lookahead_changes_a_logit(monkeypatch, seed):
    case = per_layer_case(seed) if seed % 2 else random_case(seed, layers=5, experts=6, top_k=2)
    model, ids = case.model.replace(quant="q4_0"), case.ids[:14]
    expected = in_ram(model, ids)
    spoil_reads(monkeypatch, seed)
    options = {
        "threads": case.threads,
        "schedule": ["dataflow", "barrier", "decoupled"][seed % 3],
        "stream": "all" if seed % 5 == 0 else "experts",
        "sequences": 3,
    }
    for share, lookahead in [(0, 1), (0.05, 0), (0.2, 2), (0.5, 1), (0.5, 0), (1, 3)]:
        with from_disk(model, share, lookahead, **options) as engine:
            np.testing.assert_array_equal(decoded_logits(engine, ids[:8]), expected[:8])
            np.testing.assert_array_equal(engine.logits(ids), expected)
            for logits in engine.batch_logits([ids[:2], ids[:3], ids[:1]]):
                np.testing.assert_array_equal(logits, expected[: len(logits)])


@pytest.mark.parametrize(("share", "lookahead"), [(0, 1), (0.3, 0), (0.5, 2), (0.9, 1)])
def test_reads_that_fail_leave_nothing_wrong_in_the_cache(monkeypatch, shipped, share, lookahead):
    expected = in_ram(shipped, IDS)
    spoil_reads(monkeypatch, 1, failing=0.05)
    failures = 0
    with from_disk(shipped, share, lookahead, threads=2) as engine:
        sequence = engine.sequence()
        for position, token in enumerate(IDS):
            while True:
                try:
                    logits = sequence.append([token])
                    break
                except cflow.CflowError as error:
                    assert "Input/output error" in str(error)
                    failures += 1
            np.testing.assert_array_equal(logits, expected[position])
    assert failures


def test_what_was_cached_from_a_changed_file_is_not_kept(tmp_path, monkeypatch, shipped):
    path = tmp_path / "model.cflow"
    cflow.save(shipped, path)
    whole, real = path.read_bytes(), direct_io.DirectFile.read_into

    def overwritten_meanwhile(file, target, offset):
        with path.open("r+b") as writer:
            writer.seek(offset)
            writer.write(bytes(64))
        real(file, target, offset)

    with from_disk(cflow.load(path), 1) as engine:
        with monkeypatch.context() as patch, pytest.raises(cflow.CflowError, match="overwritten"):
            patch.setattr(direct_io.DirectFile, "read_into", overwritten_meanwhile)
            engine.logits([5])
        with path.open("r+b") as writer:
            writer.write(whole)
        os.utime(path)
        np.testing.assert_array_equal(engine.logits([5]), in_ram(shipped, [5]))


@pytest.mark.parametrize("frames", [0, 1, 7, 24, 48])
@pytest.mark.parametrize("top_k", [2, [1, 4, 2, 3, 1, 2]])
def test_the_counts_are_those_of_the_routing_and_the_bytes(frames, top_k):
    model = cflow.load("standard", top_k=top_k)
    record_bytes = frame_bytes(model.layout())
    budget = frames * record_bytes + record_bytes // 2
    with cflow.Engine(model, storage="disk", expert_cache_bytes=budget) as engine:
        routings = choices(engine, IDS)
        counts = engine.expert_counts
        assert engine.disk_bytes == counts.misses * record_bytes
        assert len(engine.executor.reader.queue._frames) <= budget
    assert counts.needed == sum(len(chosen) for routing in routings for chosen in routing.values())
    assert counts.hit_rate == ExpertHits.of(model, routings, warm_up=0).hit_rate(budget)
    if frames == 48:  # every expert fits, so each is read once
        used = {(node, e) for routing in routings for node in routing for e in routing[node]}
        assert counts.misses == len(used)


def test_a_guess_begins_only_when_no_needed_read_waits_or_runs(monkeypatch, shipped):
    spoil_reads(monkeypatch, 0)
    real, company = ReadQueue.begin, []

    def watched(queue):
        begun = real(queue)
        if begun and not begun.transfer.is_needed:
            company.append(len(queue._needed) + len(queue._running) - 1)
        return begun

    monkeypatch.setattr(ReadQueue, "begin", watched)
    with from_disk(shipped.replace(top_k=4), 0.3, 2) as engine:
        decoded_logits(engine, IDS)
    assert set(company) == {0}


def test_lookahead_guesses_what_the_later_router_makes_of_the_earlier_value():
    model = cflow.load("standard")
    trace, weights, tensors = (
        cflow.trace(model, [7]),
        model.weights.source,
        model.spec.graph.tensors,
    )
    with from_disk(model, 0, 1) as engine:
        engine.logits([7])
        program = engine.executor.decoder
        routes = [task for task in program.plan.tasks if task.guess and task.operator == "route"]
        guessed = [program.view(task.operands.chosen, 2, np.int64).tolist() for task in routes]
    assert len(guessed) == 5
    for layer, guess in enumerate(guessed, 1):
        gain, router = (weights.floats(tensors[f"experts.{layer}.{r}"]) for r in ("norm", "router"))
        scores = router @ (gain * trace.hidden(f"h[{layer - 1}]+f[{layer - 1}]")[0])
        assert guess == np.argsort(-scores)[:2].tolist()


def test_the_timeline_tells_hits_guesses_and_wasted_reads_apart():
    model = cflow.load("standard")
    with from_disk(model, 0.4, 1, disk_gb_per_second=0.05, threads=1) as engine:
        timelines = [cflow.timeline(engine, position=at, tokens=1) for at in range(1, 12)]
        counts = engine.expert_counts
    assert min(counts.hits, counts.guessed, counts.misses, counts.wasted) > 0
    seen = set()
    for timeline in timelines:
        reads = [span.operator for span in timeline.spans if span.kind == "read"]
        assert len(reads) - reads.count("wasted") == 6 * 2
        seen |= set(reads)
    assert seen == {"hit", "guess", "read", "wasted"}


def test_a_prompt_reads_each_expert_once(shipped):
    ids = IDS * 6
    used = cflow.trace(shipped, ids).routing.groupby(["layer", "expert"]).ngroups
    with cflow.Engine(shipped, storage="disk") as engine:
        engine.sequence().append(ids)
        assert engine.disk_bytes == used * frame_bytes(shipped.layout())


def test_a_cache_that_holds_a_step_leaves_the_plans_buffers_untouched(shipped):
    with from_disk(shipped, 0.75, 1) as engine:
        list(engine.generate(IDS, max_tokens=20, stop_at_eos=False))
        for program in (engine.executor.decoder, engine.executor._prompt_program):
            assert not program.arenas[Arena.DISK_BUFFERS].any()


@pytest.mark.parametrize("room_bytes", [0, 1_000_000])
def test_with_little_memory_a_prompt_takes_smaller_steps(monkeypatch, shipped, room_bytes):
    expected = in_ram(shipped, IDS)
    monkeypatch.setattr(executor, "room_bytes", lambda: room_bytes)
    with cflow.Engine(shipped, storage="disk") as engine:
        np.testing.assert_array_equal(engine.logits(IDS), expected)
        plan = engine.executor._prompt_program.plan
    assert plan.tokens < 256
    assert (
        plan.tokens == 1 or plan.sizes[Arena.STATE] + plan.sizes[Arena.DISK_BUFFERS] <= room_bytes
    )


def test_with_little_memory_fewer_tokens_are_watched_at_a_time(monkeypatch, shipped):
    with cflow.Engine(shipped, storage="disk") as engine, engine.take_over() as lent:
        plan = make_plan(lent.graph, lent.packed.layout, lent.options, 2, keep_all=True)
        monkeypatch.setattr(executor, "room_bytes", lambda: 0)
        with pytest.raises(cflow.CflowError, match=r"needs .* of memory, and only 0 bytes is left"):
            list(lent.watch(IDS[:5]))
        monkeypatch.setattr(lent, "room_bytes", lambda: buffer_bytes(plan, frames=0))
        assert [len(positions) for _, positions in lent.watch(IDS[:5])] == [2, 2, 1]


def test_a_small_step_does_without_a_program_of_its_own(monkeypatch, shipped):
    expected = in_ram(shipped, IDS[:3])
    monkeypatch.setattr(executor, "room_bytes", lambda: 0)
    with cflow.Engine(shipped, storage="ram") as engine:
        np.testing.assert_array_equal(engine.logits(IDS[:3]), expected)
        assert engine.executor._too_large == {3}


def test_options_that_cannot_apply_are_refused(shipped):
    with pytest.raises(cflow.CflowError, match="apply only to the disk"):
        cflow.Engine(shipped, storage="ram", lookahead=1)
    with pytest.raises(cflow.CflowError, match="expert_cache_bytes must be a number"):
        cflow.Engine(shipped, storage="disk", expert_cache_bytes="plenty")
    with pytest.raises(cflow.CflowError, match="too small for one expert"):
        cflow.Engine(shipped, storage="disk", expert_cache_bytes=0.5)
    with pytest.warns(UserWarning, match="too small for one expert"):
        cflow.Engine(shipped, storage="disk", expert_cache_bytes=340).close()
    with pytest.raises(cflow.CflowError, match="has no experts"):
        cflow.Engine(cflow.load("arch5"), storage="disk", stream="all", lookahead=1)


def test_a_closed_engine_gives_its_cache_back():
    with from_disk(cflow.load("standard"), 0.5, lookahead=1) as engine:
        engine.logits(IDS)
        engine.logits(IDS[:1])
        memory = engine.executor.reader.queue._frames
        while isinstance(memory.base, np.ndarray):
            memory = memory.base
        memory = weakref.ref(memory)
    assert memory() is None
    assert engine.expert_counts.misses
