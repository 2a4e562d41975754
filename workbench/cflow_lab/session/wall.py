"""The size at which every knob shows, fitted to this CPU, and a disk to match it.

- Tiles matter only if the activations overflow L1, so the dense FFN is twice as wide as L1 in f32.
- Weights should come from RAM, so the dense FFNs alone outgrow the last cache, up to a limit that
  keeps a change of tile to about a second.
- Delays pay most when reading and computing take equally long, so the disk is slowed to match.
"""

import functools
import statistics
import time
from typing import Any

from cflow import Model, ModelSpec, machine, preset
from cflow.quants.formats import BLOCK, QUANTS
from cflow.weights.timing_models import QuickRandom

WALL = "wall"
SLOW_DISK: dict[str, Any] = {"storage": "disk", "activations": "f32"}
FIRST_GUESS_GB_PER_SECOND = 0.5  # stands until this CPU has been timed
_LAYERS, _HEAD_DIM = 6, 64
_DENSE_BYTES = (32e6, 48e6)  # the least and the most, for all the dense FFNs
_DENSE_WIDTHS = (8192, 65536)
_EXPERT_SHARE = 16  # an expert is this much narrower than the dense FFN
# Wiring a graph takes milliseconds, and every move of a knob needs the same few.
_preset = functools.cache(preset)


def preset_spec(name: str, size: str) -> ModelSpec:
    """A preset's spec, at a size of `cflow.preset` or at the size WALL."""
    if size == WALL:
        return _preset(name, size="large", **wall_geometry(name))
    return _preset(name, size=size)


def wall_geometry(name: str) -> dict[str, int]:
    """What has to change in that preset's `large` size."""
    caches = machine().caches
    dense_width = int(_within(2 * caches[0].size_bytes // 4, _DENSE_WIDTHS))
    bytes_per_width = _LAYERS * 3 * dense_width * QUANTS["q4_0"].block_bytes / BLOCK
    heads = round(_within(1.2 * caches[-1].size_bytes, _DENSE_BYTES) / bytes_per_width / _HEAD_DIM)
    heads = max(heads, 1)
    geometry = {"width": heads * _HEAD_DIM, "heads": heads, "vocab_size": 2048}
    large = _preset(name, size="large")
    if large.dense_width:
        geometry["dense_width"] = dense_width
    if large.experts:
        geometry["expert_width"] = dense_width // _EXPERT_SHARE
    return geometry


def _within(value: float, limits: tuple[float, float]) -> float:
    return min(max(value, limits[0]), limits[1])


def balanced_disk(model: Model, expert_bytes: int) -> float:
    """The GB/s at which reading a token's experts takes as long as computing it on one thread."""
    from cflow import Engine
    from cflow.measure.steps import StepTimer

    source = model.weights.source
    if isinstance(source, QuickRandom):
        model = Model(model.spec, source.model.weights)
    with Engine(model, threads=1, activations="f32", context=1) as engine:
        timer = StepTimer(engine, 0)
        seconds = []
        for _ in range(5):
            # The thread's own clock leaves out the time that a busy browser takes from it.
            started = time.thread_time()
            for _ in range(3):  # on Windows that clock ticks only every 16 ms
                timer.step()
            seconds.append((time.thread_time() - started) / 3)
    return float(f"{expert_bytes / max(statistics.median(seconds), 1e-3) / 1e9:.2g}")
