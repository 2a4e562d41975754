"""The speeds that the cost model is built from: peaks, kernels and overheads, each timed alone."""

import functools
import statistics
import time
import timeit
from collections.abc import Callable

from cflow.analysis.cost import kernel_name
from cflow.host.memory import PAGE_BYTES, allocate
from cflow.host.units import KIB
from cflow.kernels import probes
from cflow.kernels.panels import GROUP
from cflow.measure.machine.bandwidth import together
from cflow.measure.timeline import timeline
from cflow.model.isolated import one_matrix, only_blocks
from cflow.model.net import Net
from cflow.model.spec import ModelSpec
from cflow.quants.formats import BLOCK, QUANTS
from cflow.runtime.engine import Engine
from cflow.runtime.step_size import PROMPT_TOKENS
from cflow.simd.jit import callback
from cflow.weights.random import random_model
from cflow.weights.tiles import ROW_MAJOR

_PEAKS = {
    "f32": (probes.multiply_floats, probes.FLOAT_MULTIPLIES),
    "int8": (probes.multiply_int8, probes.INT8_MULTIPLIES),
}
_PEAK_TURNS = 10**6
# A format's kernels take seconds to compile. So the others are timed only once a model needs them.
_ALWAYS_TIMED = ("f32", "q8_0", "q4_0", "ternary")


def typical(measure: Callable[[], float], times: int = 5) -> float:
    return statistics.median(measure() for _ in range(times))


def peak_gops(kind: str, cores: int) -> float:
    """Of one core, while `cores` of them multiply. A multiply-add counts as two operations."""
    probe, multiplies = _PEAKS[kind]
    loop, zeros = callback(probe).ctypes, allocate(PAGE_BYTES)
    seconds = typical(lambda: together(cores, lambda _: loop(zeros.ctypes.data, _PEAK_TURNS)))
    return 2 * multiplies * _PEAK_TURNS / seconds / 1e9


def kernel_rates() -> dict[str, float]:
    """GB/s of weights that each kernel digests."""
    return {
        kernel_name(name, activations, row_major): _digest_rate(name, activations, row_major)
        for row_major in (False, True)
        for name in _ALWAYS_TIMED
        for activations in ("int8", "f32")
        if QUANTS[name].activations(activations) == activations
        and (not row_major or activations in QUANTS[name].row_major)
    }


@functools.cache
def further_kernel_rate(quant: str, activations: str, row_major: bool) -> float:
    """For a format that `kernel_rates` leaves out."""
    return _digest_rate(quant, activations, row_major)


def _digest_rate(quant: str, activations: str, row_major: bool = False) -> float:
    """A matrix that stays in L2, so that only the kernel's arithmetic counts."""
    row_bytes = QUANTS[quant].row_bytes(1024 // BLOCK)
    rows = 200 * KIB // row_bytes // 16 * 16
    model = random_model(one_matrix(rows, 1024), quant=quant)
    tile = ROW_MAJOR if row_major else "stored"
    with Engine(model, threads=1, tile=tile, activations=activations, context=32) as engine:
        seconds = next(s.seconds for s in timeline(engine, tokens=15).spans if s.operator == "head")
    return rows * row_bytes / seconds / 1e9


def overheads(cores: int) -> dict[str, float]:
    """From chains of tasks that stream next to nothing, and from attention over a long context.

    Most are differences of two times. One that noise makes zero or negative is left out.
    """
    short, few_tasks = _chain_seconds(layers=1, threads=1)
    alone, many_tasks = _chain_seconds(layers=64, threads=1)
    found = {"scan_seconds": _scan_seconds()}
    if alone > short:
        found["small_task_seconds"] = (alone - short) / (many_tasks - few_tasks)
        found["step_seconds"] = short - few_tasks * found["small_task_seconds"]
    if cores > 1:
        team, _ = _chain_seconds(layers=64, threads=2)
        found["wait_seconds"] = (team - alone) / many_tasks
    return {name: seconds for name, seconds in found.items() if seconds > 0}


def _chain_seconds(*, layers: int, threads: int) -> tuple[float, int]:
    """One step through norms and tiny matrices, and how many tasks that is."""
    spec = only_blocks(Net.dense, layers=layers, width=64, dense_width=64, vocab_size=64)
    with (
        Engine(random_model(spec), threads=threads, context=1) as engine,
        engine.take_over() as executor,
    ):

        def once() -> float:
            started = time.perf_counter()
            executor.decode(0, 0)
            return time.perf_counter() - started

        return typical(once, 300), len(executor.decoder.plan.tasks)


def sharing() -> dict[str, float]:
    """What is left of a token's or a query head's arithmetic when four share each load."""
    model = random_model(one_matrix(512, 1024))
    with Engine(model, threads=1, context=PROMPT_TOKENS) as engine, engine.take_over() as executor:

        def seconds(tokens: int) -> float:
            step = [(0, position, 0) for position in range(tokens)]
            return min(timeit.repeat(lambda: list(executor.forward(step)), number=1, repeat=30))

        few, many = seconds(2 * GROUP), seconds(PROMPT_TOKENS)
        grouped = (many - few) / (PROMPT_TOKENS - 2 * GROUP)
    alone = model.layout().size_bytes / (1e9 * _digest_rate("q4_0", "int8"))
    own = (GROUP * grouped / alone - 1) / (GROUP - 1)  # the rest is the unpacking, which is shared
    shares = {
        "grouped_token_share": (1 + 3 * own) / 4,  # for four tokens: see `batch_cost`
        "grouped_query_share": (_scan_seconds(group=4) / _scan_seconds() - 1) / 3,
    }
    return {name: min(max(share, 0.05), 1.0) for name, share in shares.items()}


def _scan_seconds(width: int = 128, position: int = 500, group: int = 1) -> float:
    """For each cached key or value, with `group` query heads to each KV head."""
    spec = ModelSpec(width=width, layers=1, heads=2, dense_width=0, vocab_size=64)
    spec = spec.replace(heads=2 * group, kv_heads=2, head_dim=width // 2)
    with Engine(random_model(spec), threads=1, context=512) as engine:
        spans = timeline(engine, position=position).spans
    return sum(span.seconds for span in spans if span.operator == "scan") / (2 * width * position)
