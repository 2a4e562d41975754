"""The trained checkpoints that come with the package."""

from itertools import product
from pathlib import Path

from cflow.host.files import bundled_folder
from cflow.model.presets import PRESETS, preset
from cflow.model.spec import ModelSpec

GRID = range(3)


def shipped_specs() -> dict[str, ModelSpec]:
    """Every preset at tiny size, and the rest of the grid of δd and δe."""
    specs = {name: preset(name, size="tiny") for name in PRESETS}
    for dense, expert in product(GRID, GRID):
        spec = specs["standard"].replace(dense_delay=dense, expert_delay=expert)
        if all(spec._graph != other._graph for other in specs.values()):
            name = f"dense{dense}_expert{expert}"
            specs[name] = spec.replace(name=name)
    return specs


def shipped_path(name: str) -> Path:
    return bundled_folder("data") / "checkpoints" / f"{name}.safetensors"
