"""The cache simulator, against the paper's arithmetic and against a plain LRU."""

import dataclasses
from collections import OrderedDict, defaultdict

import numpy as np
import pytest

import cflow
from cflow.analysis.accesses import _band, _bands, shard_traces, walk
from cflow.analysis.dry_run import decode_plan
from cflow.analysis.lru import Hierarchy
from cflow.analysis.routings import earlier_routings
from cflow.host.caches import Cache
from cflow.host.machine import Machine
from cflow.model.isolated import one_matrix
from cflow.plan.plan import Arena, Ref
from cflow.plan.runs import ACTIVATIONS, WEIGHTS, WRITE, Moment, run

XEON = cflow.machine("xeon-e5-2650")
TINY = cflow.preset("standard", size="tiny")
EXPERT_LINES = 3 * 96 * 96 * 18 // 32 // 64  # of one expert of TINY


@pytest.mark.parametrize(
    ("shape", "tile", "expected"),
    [
        ((8192, 32768), "row_major", 19_136_512),
        ((8192, 32768), (128, 256), 2_490_368),
        ((512, 2048), "row_major", 9_344),
        ((512, 2048), (128, 256), 9_728),
    ],
)
def test_the_papers_matrices(shape, tile, expected):
    assert cflow.matvec_misses(
        *shape, tile=tile, activations="f32", machine=XEON
    ).l1 == pytest.approx(expected, rel=0.002)


class PlainCache:
    """One level, which is filled from the level `behind` it."""

    def __init__(self, cache, behind):
        self.cache, self.behind, self.misses = cache, behind, 0
        self.sets = defaultdict(OrderedDict)

    def lines(self, start, size):
        cache = self.cache
        for line in sorted({byte // cache.line_bytes for byte in range(start, start + size)}):
            yield line, self.sets[line % (cache.size_bytes // cache.line_bytes // cache.ways)]

    def access(self, start, size, is_read):
        for line, held in self.lines(start, size):
            hit, held[line] = held.pop(line, False), True
            if len(held) > self.cache.ways:
                held.popitem(last=False)
            self.misses += is_read and not hit
            if self.behind and not hit:
                self.behind.access(line * self.cache.line_bytes, self.cache.line_bytes, is_read)

    def drop(self, start, size):
        for line, held in self.lines(start, size):
            held.pop(line, None)


@pytest.mark.parametrize(
    "line_bytes", [(64, 64, 64), (64, 128, 128), (32, 64, 256), (128, 64, 32), (64, 256, 64)]
)
def test_two_cores_and_a_disk_against_a_plain_lru(line_bytes):
    shapes = [(4, 2, False), (6, 3, False), (16, 5, True)]  # (sets, ways, shared)
    l1, l2, l3 = (
        Cache(line * sets * ways, ways, shared, line)
        for line, (sets, ways, shared) in zip(line_bytes, shapes, strict=True)
    )
    caches, missed = Hierarchy(Machine("toy", 2, (l1, l2, l3), "described"), 2), 0
    last = PlainCache(l3, None)
    cores = [PlainCache(l1, PlainCache(l2, last)) for _ in range(2)]
    dice = np.random.default_rng(0)
    for _ in range(2000):
        start, size, count, thread = dice.integers((256, 1, 1, 0), (9000, 200, 4, 2)).tolist()
        cause = [WEIGHTS, WEIGHTS, WRITE, "disk"][dice.integers(4)]
        if cause == "disk":
            caches.overwrite(start, size)
            for level in (*cores, *(core.behind for core in cores), last):
                level.drop(start, size)
            continue
        missed += caches.replay(np.array([run(start, size, cause, count, 128)]), thread)[:, WEIGHTS]
        for piece in range(start, start + 128 * count, 128):
            cores[thread].access(piece, size, is_read=cause != WRITE)
            if cause == WRITE:
                cores[1 - thread].drop(piece, size)
                cores[1 - thread].behind.drop(piece, size)
    assert missed.tolist() == [
        sum(core.misses for core in cores),
        sum(core.behind.misses for core in cores),
        last.misses,
    ]


def test_longer_lines_behind_l1_halve_the_misses_of_a_stream():
    l1, *outer = XEON.caches
    longer = (l1, *(dataclasses.replace(cache, line_bytes=128) for cache in outer))
    usual, long = (
        cflow.matvec_misses(512, 2048, machine=machine)
        for machine in (XEON, dataclasses.replace(XEON, caches=longer))
    )
    assert long.l1 == usual.l1
    assert (long.l2, long.l3) == pytest.approx((usual.l2 / 2, usual.l3 / 2), rel=0.01)


def test_threads_share_the_last_level_and_take_written_lines_from_each_other():
    caches, read = Hierarchy(XEON, 2), np.array([run(4096, 64, ACTIVATIONS)])
    assert [caches.replay(read, thread)[:, ACTIVATIONS].tolist() for thread in (0, 1, 1)] == [
        [1, 1, 1],
        [1, 1, 0],
        [0, 0, 0],
    ]
    caches.replay(np.array([run(4096, 4, WRITE)]), 0)
    assert caches.replay(read, 1)[:, ACTIVATIONS].tolist() == [1, 1, 0]


@pytest.mark.parametrize(
    "options",
    [
        {"threads": 1, "read_streams": 1},
        {"threads": 1, "read_streams": 2},
        {"threads": 3, "tile": (24, 96), "read_streams": 1},
        {"threads": 3, "tile": (24, 96), "read_streams": 2},
        {"tile": "row_major", "activations": "f32"},
    ],
)
def test_a_cold_token_misses_each_weight_once(options):
    spec = cflow.preset("arch2_4_combined", vocab_size=1000)
    result = cflow.misses(spec, machine=XEON, warm=False, position=127, **options)
    assert result.by_cause["weights"][2] == pytest.approx(
        cflow.traffic(spec).streamed_bytes / 64, rel=0.003
    )
    assert result.by_cause["KV cache"][0] == pytest.approx(6 * 128 * 2 * 512 * 2 / 64, rel=0.3)
    for parts in (result.by_cause, result.by_operator, result.by_node):
        assert tuple(np.sum(list(parts.values()), axis=0)) == result.levels
    assert tuple(np.sum(result.by_thread, axis=0)) == result.levels
    assert result.by_node["dense.3"][2] == pytest.approx(3 * 512 * 2048 * 18 / 32 / 64, rel=0.01)
    assert not result.sampled


@pytest.mark.parametrize(
    ("rows", "streams", "totals_fit"), [(64, 1, True), (64, 2, True), (128, 2, False)]
)
def test_twins_share_a_pass_over_the_activations_and_share_l1(rows, streams, totals_fit):
    options = {"threads": 1, "activations": "f32", "tile": (rows, 256), "read_streams": streams}
    weights = 1024 * 32768 * 18 // 32
    activations = 4 * 32768 * 1024 // (rows * streams)
    totals = 0 if totals_fit else 4 * 1024 * 32768 // 256  # two 18 KiB tiles push them out
    result = cflow.misses(one_matrix(1024, 32768), machine=XEON, **options)
    assert result.by_operator["head"][0] == pytest.approx(
        (weights + activations + totals) / 64, rel=0.002
    )


@pytest.mark.parametrize("tile", ["row_major", (8, 32), (24, 96)])
@pytest.mark.parametrize("streams", [1, 2])
def test_bands_that_are_shifted_equal_bands_that_are_worked_out(tile, streams):
    model = cflow.random_model(one_matrix(1000, 224))
    plan = decode_plan(model, XEON, 0, {"tile": tile, "read_streams": streams, "threads": 1})
    op, dice = plan.tasks[-1].operands, np.random.default_rng(0)
    places = op.weights, op.x.address, op.out.address
    for _ in range(10):
        top, bottom = (8 * int(n) for n in np.sort(dice.choice(126, 2, replace=False)))
        traces = _bands(plan, op, top, bottom, *places)
        for trace, band in zip(traces, walk(op, top, bottom), strict=True):
            np.testing.assert_array_equal(trace, _band(plan, op, *band, *places))


@pytest.mark.parametrize("top_k", [1, 2, 8])
def test_a_model_that_fits_stays_warm_whatever_its_top_k(top_k):
    assert cflow.misses(TINY.replace(top_k=top_k), machine=XEON).by_cause["weights"][2] == 0


def long_run(spec, machine, tokens, settling):
    """The mean misses on weights at each level, over whole tokens with random experts."""
    plan = decode_plan(cflow.random_model(spec), machine, 0, {"threads": 1})
    caches, dice, missed = Hierarchy(machine, 1), np.random.default_rng(1), np.zeros((tokens, 3))
    for token in range(tokens):
        records = {
            name: [
                Ref.to(Arena.WEIGHTS, bank.offsets[expert])
                for expert in dice.permutation(spec.experts)[: spec.top_k]
            ]
            for name, bank in plan.layout.banks.items()
        }
        for task in plan.tasks:
            for shard in range(task.shards):
                for trace in shard_traces(plan, task, shard, Moment(token, 0, records)):
                    missed[token] += caches.replay(trace)[:, WEIGHTS]
    return missed[settling:].mean(axis=0)


# A token reads 0.8 MB, and all the weights take 1.4 MB. These caches hold from none to all of that.
@pytest.mark.parametrize(
    ("l3_kib", "top_k"), [(640, 2), (960, 2), (1120, 2), (1120, 1), (1280, 4), (2560, 1)]
)
def test_the_steady_state_is_that_of_a_long_run(l3_kib, top_k):
    spec, machine = TINY.replace(top_k=top_k), XEON.replace(l3_bytes=l3_kib << 10)
    result = cflow.misses(spec, machine=machine, position=0, threads=1)
    assert result.by_cause["weights"] == pytest.approx(
        long_run(spec, machine, 70, 30), rel=0.05, abs=0.1 * spec.layers * top_k * EXPERT_LINES
    )


def test_routing_is_followed():
    spec = TINY.replace(top_k=1, layers=1, vocab_size=32)
    machine = XEON.replace(l2_bytes=32 << 10, l3_bytes=180 << 10)  # room for half of the experts
    missed = [
        cflow.misses(spec, machine=machine, position=0, routing={"experts.0": [expert]})
        for expert in range(8)
    ]
    counts = [result.by_operator["experts down"][2] for result in missed]
    assert (min(counts), max(counts)) == (0, EXPERT_LINES // 3)


@pytest.mark.parametrize(
    "options",
    [{"storage": "disk"}, {"storage": "disk_blocking", "threads": 2}],
)
@pytest.mark.parametrize(("top_k", "expert_delay"), [(2, 0), (8, 2)])
def test_experts_from_disk_always_miss(options, top_k, expert_delay):
    spec = TINY.replace(top_k=top_k, expert_delay=expert_delay)
    result = cflow.misses(spec, machine=XEON, **options)
    assert result.by_cause["weights"][2] == 6 * top_k * EXPERT_LINES
    assert result.by_node["experts.4"][2] == top_k * EXPERT_LINES


def test_streamed_blocks_always_miss():
    result = cflow.misses(TINY, machine=XEON, storage="disk", stream="all")
    assert result.by_node["dense.4"][2] == 4 * EXPERT_LINES
    assert result.by_node["head"][2] == 0


def test_an_overwritten_line_frees_its_way_in_every_cache():
    caches = Hierarchy(Machine("toy", 2, (Cache(128, 2, False),), "described"), 2)

    def missed(thread, *lines):
        runs = [run(64 * line, 64, WEIGHTS) for line in lines]
        return caches.replay(np.array(runs), thread)[0, WEIGHTS]

    assert missed(0, 1, 2) == missed(1, 1, 2) == 2
    caches.overwrite(128, 64)
    assert (missed(0, 3), missed(0, 1)) == (1, 0)
    assert (missed(1, 1), missed(1, 2)) == (0, 1)


def test_a_token_that_floods_the_caches_needs_one_earlier_token():
    model = cflow.random_model(cflow.preset("standard", size="large"))
    plan = decode_plan(model, XEON, 0, {})
    assert len(earlier_routings(plan, model.spec.graph, XEON, np.random.default_rng(0))) == 1


def test_large_models_are_sampled_labelled_and_can_be_cancelled():
    spec = cflow.preset("standard", size="8b")
    result = cflow.misses(spec, machine=XEON, warm=False)
    assert "sampled" in repr(result)
    assert result.l3 == pytest.approx(cflow.traffic(spec).streamed_bytes / 64, rel=0.03)
    with pytest.raises(ZeroDivisionError):
        cflow.misses(spec, progress=lambda done, total: 1 / (done < total / 10))
