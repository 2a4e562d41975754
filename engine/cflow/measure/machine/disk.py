"""How fast the disk delivers experts, through the engine's own reader."""

import math
import statistics
from dataclasses import dataclass

from cflow.errors import CflowError
from cflow.host.units import MIB
from cflow.measure.timeline import DISK_STALL, WAIT, timeline
from cflow.model.isolated import only_blocks
from cflow.model.net import Net
from cflow.runtime.engine import Engine
from cflow.weights.random import random_model

_SHORTEST_SECONDS = 1e-6  # stands for a time that is too short to measure
_TRIES = 3
_CLEARLY_LONGER = 1.25


@dataclass(frozen=True)
class DiskSpeed:
    """A disk's measured speed. A request takes the latency, and each of its reads `read_seconds` to
    start. The bytes of one read arrive while the next is started: see `analysis/disk.py`."""

    gb_per_second: float
    read_seconds: float
    latency_seconds: float
    mode: str

    def __repr__(self) -> str:
        fixed = f"{_time_text(self.latency_seconds)}, and {_time_text(self.read_seconds)} a read"
        return f"{self.gb_per_second:.2f} GB/s after {fixed} (measured; {self.mode})"


def _time_text(seconds: float) -> str:
    return (
        f"{1e6 * seconds:.0f} µs" if seconds > _SHORTEST_SECONDS else "too short a time to measure"
    )


def disk_speed(ram_gb_per_second: float) -> DiskSpeed:
    """The disk's speed, from three kinds of request: two tiny records, eight tiny ones, and eight
    of about 1 MB, which keep every reader thread busy.

    The speed comes from the difference of two times, and on a busy computer that can be mostly
    noise. Noise only adds time, so further tries keep the shortest time of each kind.
    """
    two = eight = slow = math.inf
    for _ in range(_TRIES):
        small, seconds, _ = _fetch(32, 32, top_k=2)
        two = min(two, seconds)
        eight = min(eight, _fetch(32, 32, top_k=8)[1])
        large, seconds, mode = _fetch(1024, 512, top_k=8)
        slow = min(slow, seconds)
        if slow > _CLEARLY_LONGER * two:
            rate = (large - small) / (slow - two) / 1e9
            if rate <= ram_gb_per_second:  # what a disk delivers has to go into RAM
                each = min(max((eight - two) / 6, _SHORTEST_SECONDS), two / 2)
                return DiskSpeed(rate, each, max(two - 2 * each, _SHORTEST_SECONDS), mode)
    raise CflowError("Its timings were too noisy to give a speed. Measure again when it is idle.")


def _fetch(width: int, hidden: int, *, top_k: int) -> tuple[int, float, str]:
    """One layer's request: its bytes, the seconds that it stalls a worker, and how it was read."""
    shape = {"width": width, "expert_width": hidden, "top_k": top_k}
    spec = only_blocks(Net.experts, layers=4, vocab_size=256, experts=8, **shape)
    model = random_model(spec)
    with Engine(model, threads=1, storage="disk_blocking", context=32) as engine:
        size_bytes = top_k * model.layout().banks["experts.0"].record_bytes
        tokens = 9 if size_bytes < MIB else 2  # a slow disk would take long over more
        stalled = statistics.median(_stalled_seconds(engine, tokens) for _ in range(3))
        return size_bytes, stalled / spec.layers, engine.storage_mode


def _stalled_seconds(engine: Engine, tokens: int) -> float:
    spans = timeline(engine, position=0, tokens=tokens).spans
    return sum(span.seconds for span in spans if span.operator in ("request", DISK_STALL, WAIT))
