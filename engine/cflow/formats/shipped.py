"""The trained checkpoints that come with the package."""

import functools
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from cflow.host.files import bundled_folder
from cflow.model.hyperparameters import LISTED_KNOBS, per_layer
from cflow.model.presets import PRESETS, preset
from cflow.model.spec import ModelSpec

GRID = range(3)


@functools.cache
def shipped_specs() -> dict[str, ModelSpec]:
    """Every preset at tiny size, and the rest of the grid of δd and δe."""
    specs = {name: preset(name, size="tiny") for name in PRESETS}
    for dense, expert in product(GRID, GRID):
        delays = {"dense_delay": dense, "expert_delay": expert}
        if {knob: delay for knob, delay in delays.items() if delay} not in PRESETS.values():
            name = f"dense{dense}_expert{expert}"
            specs[name] = specs["standard"].replace(name=name, **delays)
    return specs


def shipped_path(name: str) -> Path:
    return bundled_folder("data") / "checkpoints" / f"{name}.safetensors"


def nearest_shipped(spec: ModelSpec) -> tuple[str, dict[str, Any]]:
    """The checkpoint whose wiring is closest to a tiny `spec`, and what has to change in it."""

    def distance(other: ModelSpec) -> float:
        delays = sum(
            abs(fmean(per_layer(spec, knob)) - fmean(per_layer(other, knob)))
            for knob in ("dense_delay", "expert_delay")
        )
        return delays + (0.9 if spec.routing != other.routing else 0)

    nearest = min((s for s in shipped_specs().values() if s.wiring is spec.wiring), key=distance)
    knobs = [*LISTED_KNOBS, "cached_experts", "routing"] if spec.experts else ["dense_delay"]
    knobs.append("skip_layers")
    changes = {k: getattr(spec, k) for k in knobs if getattr(spec, k) != getattr(nearest, k)}
    return nearest.name, changes
