"""The speeds that the cost model is built from: peaks, kernels and overheads, each timed alone."""

import functools
import statistics
import timeit
from collections.abc import Callable
from contextlib import ExitStack

from cflow.analysis.rates import TIMED_COLUMNS, kernel_name
from cflow.host.memory import PAGE_BYTES, allocate
from cflow.host.units import KIB
from cflow.kernels import probes
from cflow.kernels.groups import GROUP
from cflow.measure.machine.bandwidth import together
from cflow.measure.timeline import timeline
from cflow.measure.timer import decoding, time_tokens
from cflow.model.isolated import one_matrix, only_blocks
from cflow.model.net import Net
from cflow.model.spec import ModelSpec
from cflow.quants.formats import BLOCK, QUANTS
from cflow.runtime.engine import Engine
from cflow.runtime.executor import Executor
from cflow.runtime.step_size import PROMPT_TOKENS
from cflow.simd.jit import callback
from cflow.weights.model import Model
from cflow.weights.random import RandomSource, random_model
from cflow.weights.sources import Quantised
from cflow.weights.tiles import ROW_MAJOR, WIDE_TILE

_PEAKS = {
    "f32": (probes.multiply_floats, probes.FLOAT_MULTIPLIES),
    "int8": (probes.multiply_int8, probes.INT8_MULTIPLIES),
}
_PEAK_TURNS = 10**6
_L2_MATRIX_BYTES, _NARROW_COLUMNS, _FEW_ROWS = 280 * KIB, 128, 16
# A format's kernels take seconds to compile. So the others are timed only once a model needs them.
_ALWAYS_TIMED = ("f32", "q8_0", "q4_0", "ternary")


def median_of(measure: Callable[[], float], times: int = 5) -> float:
    return statistics.median(measure() for _ in range(times))


def peak_gops(kind: str, cores: int) -> float:
    """One core's peak in Gop/s, while `cores` of them multiply. A multiply-add counts as two
    operations."""
    probe, multiplies = _PEAKS[kind]
    loop, zeros = callback(probe).ctypes, allocate(PAGE_BYTES)
    seconds = median_of(lambda: together(cores, lambda _: loop(zeros.ctypes.data, _PEAK_TURNS)))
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
    """The GB/s of a format that `kernel_rates` leaves out, in an engine with those `activations`.
    A float matrix multiplies floats, even beside quantised ones that take int8."""
    return _digest_rate(quant, QUANTS[quant].activations(activations), row_major)


def row_overheads() -> dict[str, float]:
    """What it costs to end a row and begin the next. A narrow matrix does so more often than a wide
    one with as many weights. A figure that noise makes zero or negative is left out."""
    found = {}
    row_bytes = QUANTS["q4_0"].row_bytes(TIMED_COLUMNS // BLOCK)
    for name, row_major in (("tile_row_seconds", False), ("row_seconds", True)):
        wide, narrow = (
            row_bytes / (1e9 * _digest_rate("q4_0", "int8", row_major, columns))
            for columns in (TIMED_COLUMNS, _NARROW_COLUMNS)
        )
        found[name] = (narrow - wide) / (TIMED_COLUMNS / _NARROW_COLUMNS - 1)
    return {name: seconds for name, seconds in found.items() if seconds > 0}


def matrix_model(rows: int, columns: int, quant: str) -> Model:
    """One matrix in just that format. `random_model` would keep a ternary model's head in Q8_0."""
    spec = one_matrix(rows, columns).replace(tied_head=False)
    head = spec.graph.nodes[-1].tensors()["table"]
    return Model(spec, Quantised(RandomSource(0), quant, {head.name: quant}))


def _digest_rate(
    quant: str, activations: str, row_major: bool = False, columns: int = TIMED_COLUMNS
) -> float:
    """A kernel's GB/s on a matrix that stays in L2, so that only its arithmetic counts. A step also
    takes a fixed time, so the step of a matrix of only a few rows is subtracted."""
    row_bytes = QUANTS[quant].row_bytes(columns // BLOCK)
    fitting = _L2_MATRIX_BYTES // row_bytes
    band_pair = 2 * WIDE_TILE[0]  # with fewer rows, the loop for two read streams is not used
    rows = fitting // band_pair * band_pair or fitting // _FEW_ROWS * _FEW_ROWS
    tile = ROW_MAJOR if row_major else "stored"
    with ExitStack() as stack:
        executors = []
        for height in (rows, _FEW_ROWS):
            model = matrix_model(height, columns, quant)
            engine = Engine(model, threads=1, tile=tile, activations=activations, context=1)
            executors.append(stack.enter_context(stack.enter_context(engine).take_over()))
        turns = [[_step_seconds(executor, 20) for executor in executors] for _ in range(9)]
    # However noisy the timings are, the matrix takes more than a tenth of its step.
    seconds = statistics.median(max(tall - short, tall / 10) for tall, short in turns)
    return (rows - _FEW_ROWS) * row_bytes / seconds / 1e9


def _step_seconds(executor: Executor, times: int) -> float:
    return median_of(lambda: time_tokens(decoding(executor, [(0, 0)])).seconds, times)


def overheads(cores: int) -> dict[str, float]:
    """Fixed costs in seconds, from chains of tasks that stream next to nothing, and from attention
    over a long context.

    Most are differences of two times. One that noise makes zero or negative is left out.
    """
    short, few_tasks = _chain_seconds(layers=1, threads=1)
    alone, many_tasks = _chain_seconds(layers=64, threads=1)
    found = {"attend_seconds": _attend_seconds()}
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
        return _step_seconds(executor, 300), len(executor.decoder.plan.tasks)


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
        "grouped_query_share": (_attend_seconds(group=4) / _attend_seconds() - 1) / 3,
    }
    return {name: min(max(share, 0.05), 1.0) for name, share in shares.items()}


def _attend_seconds(width: int = 128, position: int = 500, group: int = 1) -> float:
    """For each cached key or value, with `group` query heads to each KV head."""
    spec = ModelSpec(width=width, layers=1, heads=2, dense_width=0, vocab_size=64)
    spec = spec.replace(heads=2 * group, kv_heads=2, head_dim=width // 2)
    with Engine(random_model(spec), threads=1, context=512) as engine:
        spans = timeline(engine, position=position).spans
    return sum(span.seconds for span in spans if span.operator == "attend") / (2 * width * position)
