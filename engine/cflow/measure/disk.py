"""How fast the disk delivers experts, through the engine's own reader."""

import statistics
from dataclasses import dataclass

from cflow.measure.timeline import timeline
from cflow.model.net import Net, Value
from cflow.model.random_weights import random_model
from cflow.model.spec import ModelSpec
from cflow.runtime.engine import Engine


@dataclass(frozen=True)
class DiskSpeed:
    gb_per_second: float
    latency_seconds: float  # from a worker's request until it has a tiny read in hand
    mode: str

    def __repr__(self) -> str:
        return (
            f"{self.gb_per_second:.2f} GB/s after {1e6 * self.latency_seconds:.0f} µs (measured; "
            f"{self.mode})"
        )


def disk_speed() -> DiskSpeed:
    """The line through two points: the time to fetch two tiny records, and two of about 1 MB."""
    (small, quick, _), (large, slow, mode) = (
        _fetch(width=32, hidden=32),
        _fetch(width=1024, hidden=512),
    )
    return DiskSpeed((large - small) / max(slow - quick, 1e-6) / 1e9, quick, mode)


def _fetch(width: int, hidden: int) -> tuple[int, float, str]:
    def experts_alone(net: Net) -> Value:
        x = net.embedding()
        for _ in net.layers():
            x = x + net.experts(x)
        return net.head(x)

    spec = ModelSpec(
        wiring=experts_alone, width=width, layers=4, vocab_size=256, heads=1, dense_width=0,
        experts=8, expert_width=hidden, top_k=2,
    )  # fmt: skip
    with Engine(random_model(spec), threads=1, storage="disk_blocking", context=32) as engine:
        waits = [
            sum(
                span.seconds
                for span in timeline(engine, position=0, tokens=9).spans
                if span.operator in ("request", "disk stall", "wait")
            )
            for _ in range(3)
        ]
        record_bytes = engine._executor.packed.layout.banks["experts.0"].record_bytes
        return (
            spec.top_k * record_bytes,
            statistics.median(waits) / spec.layers,
            engine.storage_mode,
        )
