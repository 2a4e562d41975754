"""How a sweep times a point: on random tokens, or on the text on which its quality is measured."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cflow.analysis.model_bytes import streamed_bytes
from cflow.errors import check_int, require
from cflow.measure.timer import decode_speed, placed_tokens
from cflow.measure.windows import engine_for, windows_to_score
from cflow.measure.workload import EngineRunner, Workload
from cflow.runtime.engine import Engine, engine_with
from cflow.studies.sweep_grid import Point
from cflow.text.corpus import Text
from cflow.weights.model import Model

_RUNS = 5  # after one that warms the caches


def time_random_tokens(model: Model, work: Workload, options: dict[str, Any]) -> Point:
    with _alone() as result, engine_with(model, options | {"context": work.context}) as engine:
        runner = EngineRunner(engine, work)
        runner()
        result |= _speeds(engine, [runner() for _ in range(_RUNS)])
    return result


def time_text(
    model: Model, text: Text, tokens: int, context: int, options: dict[str, Any]
) -> Point:
    """Decode the text from its start, `tokens` in each run, or fewer if the text is short.

    Neighbouring words choose similar experts, which random tokens do not. No token is decoded
    twice, because an expert cache would remember what it had needed.
    """
    wanted = check_int("tokens", tokens, 1, 1 << 20) * (1 + _RUNS)
    windows = windows_to_score(model, text, context, wanted)
    steps = placed_tokens(windows)
    size = len(steps) // (1 + _RUNS)
    require(size, f"The text is too short to time. Give more than {1 + _RUNS} tokens.")
    warming, *runs = (steps[run * size : (run + 1) * size] for run in range(1 + _RUNS))
    with _alone() as result, engine_for(model, windows, options) as engine:
        decode_speed(engine, warming)
        counts, disk_bytes = engine.expert_counts, engine.disk_bytes
        result |= _speeds(engine, [decode_speed(engine, run) for run in runs])
        if engine.options.storage != "ram":
            result["hit_rate"] = (engine.expert_counts - counts).hit_rate
            result["disk_bytes_per_token"] = (engine.disk_bytes - disk_bytes) / (_RUNS * size)
    return result | {"ms_per_token": 1000 / result["tokens_per_second"]}


def _speeds(engine: Engine, speeds: list[float]) -> Point:
    executor = engine.executor
    return {
        "tokens_per_second": statistics.median(speeds),
        "slowest": min(speeds),
        "fastest": max(speeds),
        "streamed_bytes": streamed_bytes(executor.graph, executor.packed.layout),
        "storage_mode": engine.storage_mode,
    }


@contextmanager
def host_lock() -> Iterator[None]:
    """One point at a time on a host, whatever process or sweep it belongs to."""
    from filelock import FileLock

    with FileLock(Path(tempfile.gettempdir()) / "cflow-lab-timing.lock", mode=0o666):
        yield


@contextmanager
def _alone() -> Iterator[Point]:
    """Gives a result to fill in. Laying the weights out would disturb another point's timing, so
    the engine is made inside this too."""
    with host_lock():
        result: Point = {"basis": "measured", "started": time.time()}
        yield result
        result["ended"] = time.time()
