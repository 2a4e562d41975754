"""How fast the disk delivers experts, through the engine's own reader."""

import statistics
from dataclasses import dataclass

from cflow.measure.timeline import DISK_STALL, WAIT, timeline
from cflow.model.isolated import only_blocks
from cflow.model.net import Net
from cflow.runtime.engine import Engine
from cflow.weights.random import random_model


@dataclass(frozen=True)
class DiskSpeed:
    """n reads of s bytes in all take latency + n * read_seconds + s / speed."""

    gb_per_second: float
    read_seconds: float
    latency_seconds: float
    mode: str

    def __repr__(self) -> str:
        fixed = f"{1e6 * self.latency_seconds:.0f} µs, and {1e6 * self.read_seconds:.0f} µs a read"
        return f"{self.gb_per_second:.2f} GB/s after {fixed} (measured; {self.mode})"


def disk_speed() -> DiskSpeed:
    """From three kinds of request: two tiny records, eight tiny ones, and two of about 1 MB."""
    (small, two, _), (_, eight, _) = _fetch(32, 32, top_k=2), _fetch(32, 32, top_k=8)
    large, slow, mode = _fetch(1024, 512, top_k=2)
    each = min(max((eight - two) / 6, 1e-6), two / 2)
    rate = (large - small) / max(slow - two, 1e-6) / 1e9
    return DiskSpeed(rate, each, max(two - 2 * each, 1e-6), mode)


def _fetch(width: int, hidden: int, *, top_k: int) -> tuple[int, float, str]:
    """One layer's request: its bytes, the seconds that it stalls a worker, and how it was read."""
    shape = {"width": width, "expert_width": hidden, "top_k": top_k}
    spec = only_blocks(Net.experts, layers=4, vocab_size=256, experts=8, **shape)
    with Engine(random_model(spec), threads=1, storage="disk_blocking", context=32) as engine:
        stalled = statistics.median(_stalled_seconds(engine) for _ in range(3))
        record_bytes = engine._executor.packed.layout.banks["experts.0"].record_bytes
        return top_k * record_bytes, stalled / spec.layers, engine.storage_mode


def _stalled_seconds(engine: Engine) -> float:
    spans = timeline(engine, position=0, tokens=9).spans
    return sum(span.seconds for span in spans if span.operator in ("request", DISK_STALL, WAIT))
