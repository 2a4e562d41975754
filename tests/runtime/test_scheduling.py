"""Runtime knobs never change the answer, and the delays really let work overlap."""

import ctypes
import random
import threading
import time

import numpy as np
import pytest

import cflow
from cflow.analysis.accesses import walk
from cflow.kernels.product import InnerLoops, Matvec, Tiling, tile_offset
from cflow.plan.plan import Arena
from cflow.runtime.interpreter import TaskEntry
from equations import decoded_logits, random_case

KERNEL = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)


def tasks_of(engine):
    return engine.executor.decoder.plan.tasks


def intercept(engine, before):
    """Call before(task) ahead of every shard of the decode plan. Keep the result alive."""
    program, wrappers = engine.executor.decoder, []
    column = program.table[:, TaskEntry._fields.index("kernel")]
    for index, task in enumerate(program.plan.tasks):

        def wrapper(*arguments, task=task, real=KERNEL(int(column[index]))):  # noqa: B008
            before(task)
            return real(*arguments)

        wrappers.append(KERNEL(wrapper))
        column[index] = ctypes.cast(wrappers[-1], ctypes.c_void_p).value
    return wrappers


@pytest.mark.parametrize(
    ("quant", "activations"), [("f32", "f32"), ("q4_0", "int8"), ("q4_0", "f32"), ("q8_0", "int8")]
)
@pytest.mark.parametrize("seed", [1, 2, 5])
def test_logits_are_bit_identical_across_knobs(quant, activations, seed):
    case = random_case(seed, head_dim=32, kv_heads=2 + seed % 2, heads=6)
    model = case.model.replace(quant=quant)
    with cflow.Engine(model, threads=1, activations=activations, context=160) as engine:
        expected = engine.logits(case.ids)
    for threads, schedule, tile in [
        (2, "dataflow", (8, 32)),
        (3, "barrier", (24, 96)),
        (3, "dataflow", (4096, 4096)),
        (4, "decoupled", (64, 64)),
    ]:
        with cflow.Engine(
            model,
            threads=threads,
            schedule=schedule,
            tile=tile,
            activations=activations,
            context=160,
            prefetch_bytes=64 * threads,
        ) as engine:
            np.testing.assert_array_equal(engine.logits(case.ids), expected)
            np.testing.assert_array_equal(decoded_logits(engine, case.ids), expected)


@pytest.mark.filterwarnings("ignore:.*not trained ternary")
def has_twins(engine):
    products = [task.operands for task in tasks_of(engine) if isinstance(task.operands, Matvec)]
    return any(product.loops.twins for product in products)


@pytest.mark.parametrize("quant", ["q4_0", "q8_0", "ternary"])
@pytest.mark.parametrize("seed", range(6))
def test_two_read_streams_give_the_logits_of_one(quant, seed):
    case, dice = random_case(seed), random.Random(seed)
    model = case.model.replace(quant=quant)
    with cflow.Engine(model, threads=1, read_streams=1, context=160) as engine:
        assert not has_twins(engine)
        expected = decoded_logits(engine, case.ids)
    for rows in (8, 16, 24, 40):
        options = {"threads": dice.randint(1, 3), "tile": (rows, 32 * dice.randint(1, 3))}
        with cflow.Engine(model, read_streams=2, context=160, **options) as engine:
            assert has_twins(engine)
            np.testing.assert_array_equal(decoded_logits(engine, case.ids), expected)


def test_the_walk_visits_each_row_once_and_twins_lie_alike():
    dice, twins = random.Random(0), 0
    for _ in range(2000):
        panels = dice.randint(1, 60)
        top, bottom = (8 * n for n in sorted(dice.sample(range(panels + 1), 2)))
        tiling = Tiling(8 * panels, 7, 8 * dice.randint(1, 9), dice.randint(1, 7), 8 * 18)
        given = {"tiling": tiling, "loops": InnerLoops(0, twins=1, prefetch_bytes=0)}
        visited = []
        for rows, apart in walk(Matvec(**dict.fromkeys(Matvec._fields, 0) | given), top, bottom):
            row, end = rows.start, rows.stop
            assert row // tiling.tile_rows == (end - 1) // tiling.tile_rows
            visited += rows
            if apart:
                twins += 1
                visited += range(row + apart, end + apart)
                for block in range(0, 7, tiling.tile_blocks):
                    gap = tile_offset(tiling, row + apart, block) - tile_offset(tiling, row, block)
                    assert gap == apart * 7 * 18
        assert sorted(visited) == list(range(top, bottom))
    assert twins > 1000


@pytest.mark.parametrize("schedule", ["dataflow", "barrier", "decoupled"])
@pytest.mark.parametrize("seed", range(4))
def test_random_stalls_change_nothing(schedule, seed):
    case = random_case(
        3 * seed,
        layers=5,
        dense_delay=seed,
        expert_delay=(seed + 1) % 4,
        head_dim=32,
        heads=3,
        kv_heads=3,
    )
    model, dice = case.model.replace(quant="q4_0"), random.Random(seed)
    with cflow.Engine(model, threads=1) as engine:
        expected = engine.logits(case.ids)
    with cflow.Engine(model, threads=3, schedule=schedule, tile=(16, 32)) as engine:
        _keep = intercept(engine, lambda _: dice.random() < 0.1 and time.sleep(dice.random() / 500))
        np.testing.assert_array_equal(decoded_logits(engine, case.ids), expected)


@pytest.mark.parametrize(
    ("delay", "schedule", "overlaps"),
    [(1, "dataflow", True), (0, "dataflow", False), (1, "barrier", False)],
)
def test_dense_runs_while_attention_is_held_back(delay, schedule, overlaps):
    model = cflow.random_model(cflow.preset("standard", size="tiny", dense_delay=delay))
    dense_ran, first_shard, seen = threading.Event(), threading.Lock(), []

    def before(task):
        if (task.node, task.operator) == ("attention.2", "merge") and first_shard.acquire(False):
            seen.append(dense_ran.wait(30 if overlaps else 0.5))
        elif (task.node, task.operator) == ("dense.2", "down"):
            dense_ran.set()

    with cflow.Engine(model, threads=2, schedule=schedule) as engine:
        _keep = intercept(engine, before)
        engine.logits([1])
    assert seen == [overlaps]
    assert dense_ran.is_set()


def test_only_the_chosen_experts_are_read():
    model = cflow.random_model(cflow.preset("arch2_4_combined", size="tiny"))
    with cflow.Engine(model, threads=2) as engine:
        executor = engine.executor
        expected, chosen = engine.logits([7]), executor.chosen_experts()

        def poison(node, expert):
            bank = executor.packed.layout.banks[node]
            executor.packed.data[bank.offsets[expert] :][: bank.record_bytes] = 0xFF  # NaN in fp16

        for node, experts in chosen.items():
            for expert in set(range(8)) - set(experts):
                poison(node, expert)
        np.testing.assert_array_equal(engine.logits([7]), expected)
        poison("experts.3", chosen["experts.3"][1])
        with pytest.raises(cflow.CflowError, match="NaN"):
            engine.logits([7])
        with pytest.raises(cflow.CflowError, match="NaN"):
            next(engine.generate([7]))


@pytest.mark.parametrize("delay", range(4))
def test_rings_are_sized_by_the_delay_and_not_by_the_depth(delay):
    from cflow.analysis.dry_run import decode_plan

    def plan(layers):
        spec = cflow.preset(
            "standard", size="tiny", layers=layers, dense_delay=delay, expert_delay=delay
        )
        return decode_plan(
            cflow.random_model(spec), cflow.machine(), 0, {"storage": "disk", "threads": 2}
        )

    shallow, deep = plan(24), plan(36)
    record = deep.layout.banks["experts.0"].record_bytes
    assert deep.sizes[Arena.DISK_BUFFERS] == (delay + 1) * 2 * record
    assert (
        deep.sizes[Arena.STATE] - shallow.sizes[Arena.STATE] == 12 * 128
    )  # each router's two tables


@pytest.mark.parametrize("schedule", ["dataflow", "barrier", "decoupled"])
def test_each_sequence_of_a_batch_gets_what_it_would_alone(shipped, schedule):
    rng = np.random.default_rng(0)
    prompts = [rng.integers(2048, size=length).tolist() for length in (70, 3, 20, 1, 9, 9, 30)]
    with cflow.Engine(
        shipped, threads=3, schedule=schedule, sequences=7, context=80, pin=True
    ) as engine:
        for prompt, logits in zip(prompts, engine.batch_logits(prompts), strict=True):
            np.testing.assert_array_equal(logits, engine.logits(prompt))
        options = {"max_tokens": 16, "temperature": 0.9, "seed": 1}
        together = list(engine.generate_batch(prompts, **options))
        for number, prompt in enumerate(prompts):
            assert [t.id for t in together if t.sequence == number] == [
                t.id for t in engine.generate(prompt, **options)
            ]


def test_a_late_worker_does_not_hold_a_step_up(shipped):
    with cflow.Engine(shipped, threads=3) as engine:
        expected = engine.logits([1])
        workers = engine.executor.workers
        workers.halt()
        workers.recover()
        helpers = set()
        _keep = intercept(engine, lambda _: helpers.add(threading.current_thread().name))
        with workers._serving[1], workers._serving[2]:  # no helper can join while these are held
            np.testing.assert_array_equal(engine.logits([1]), expected)
        assert helpers == {"MainThread"}
