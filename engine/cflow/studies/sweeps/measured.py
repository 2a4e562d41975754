"""What a sweep measures by running an engine: a point's speed, and its quality on a text.

One point runs at a time on a host, since two would disturb each other's timings.
"""

import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cflow.analysis.model_bytes import streamed_bytes
from cflow.errors import check_int, require
from cflow.measure.divergence import side_by_side
from cflow.measure.timer import decode_speed, placed_tokens
from cflow.measure.windows import engine_for, window_length, windows_to_score
from cflow.measure.workload import EngineRunner, Workload
from cflow.runtime.engine import Engine, engine_with
from cflow.runtime.options import OPTIONS
from cflow.studies.sweeps.grid import Point, key_of, only
from cflow.text.corpus import Text
from cflow.weights.model import Model
from cflow.weights.tiles import ROW_MAJOR

QUALITY_COLUMNS = (
    "kl",
    "kl_low",
    "kl_high",
    "same_argmax",
    "perplexity",
    "reference_perplexity",
    "scored_tokens",
)
_PLACEMENT = ("threads", "storage", "ram_bytes", "stream")  # for a model that is larger than RAM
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


def quality_key(point: Point) -> str:
    """A key that points with the same logits share, so that only one of them has to be scored."""
    settings = {key: v for key, v in point.items() if key not in OPTIONS and key != "tokens"}
    return key_of(settings | only(point, ["context"]) | _options_that_round(point))


def score(model: Model, reference: Model, text: Text, point: Point) -> Point:
    """The point's QUALITY_COLUMNS. The reference is never rounded by an option, so that the row
    shows what the option costs."""
    context = window_length(point.get("context"), model, reference)
    windows = windows_to_score(reference, text, context, point.get("max_tokens"))
    placement = only(point, _PLACEMENT)
    with _host_lock():
        result = side_by_side(
            model, placement | _options_that_round(point), reference, placement, windows
        )
    figures = (
        *(result.kl, result.low, result.high, result.same_argmax),
        *(result.perplexity, result.reference_perplexity, result.tokens),
    )
    return dict(zip(QUALITY_COLUMNS, figures, strict=True))


def _options_that_round(point: Point) -> Point:
    """The only engine options that change a logit."""
    row_major = ["tile"] if point.get("tile") == ROW_MAJOR else []
    return only(point, ["activations", "kv_cache", *row_major])


@contextmanager
def _host_lock() -> Iterator[None]:
    """A lock that every point on this host takes, whatever process or sweep it belongs to."""
    from filelock import FileLock

    with FileLock(Path(tempfile.gettempdir()) / "cflow-lab-timing.lock", mode=0o666):
        yield


@contextmanager
def _alone() -> Iterator[Point]:
    """A result to fill in under the host's lock. Laying the weights out would disturb another
    point's timing, so the engine is made inside this too."""
    with _host_lock():
        result: Point = {"basis": "measured", "started": time.time()}
        yield result
        result["ended"] = time.time()
