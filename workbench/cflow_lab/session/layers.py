"""Sets of layers, and knobs that differ from layer to layer, in words and back."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from typing import Any, TypeVar

from cflow.errors import check_int, require
from cflow.model.hyperparameters import MAX_LAYERS, PerLayer

_Number = TypeVar("_Number", int, float)
_RUN = re.compile(r"([0-9]{1,6})(?:[-–]([0-9]{1,6}))?")


def runs_of(layers: Iterable[int]) -> list[list[int]]:
    """Neighbouring layers, grouped: [[2], [5, 6, 7]]."""
    grouped = groupby(enumerate(sorted(layers)), key=lambda pair: pair[1] - pair[0])
    return [[layer for _, layer in run] for _, run in grouped]


def layers_text(layers: Iterable[int]) -> str:
    """Such as "2, 5–7"."""
    return ", ".join(f"{run[0]}–{run[-1]}" if run[1:] else str(run[0]) for run in runs_of(layers))


def named_layers(layers: Iterable[int]) -> str:
    """Such as "layer 2" or "layers 2, 5–7"."""
    text = layers_text(layers)
    return f"layer {text}" if text.isdigit() else f"layers {text}"


def parse_layers(name: str, text: str) -> tuple[int, ...]:
    layers: set[int] = set()
    for part in re.sub(r"\s*([-–])\s*", r"\1", text).replace(",", " ").split():
        run = _RUN.fullmatch(part)
        first, last = (int(run[1]), int(run[2] or run[1])) if run else (1, 0)
        require(first <= last, f"{name} must be layers' numbers, such as 2, 5-7, not {text!r}.")
        layers.update(range(first, check_int(name, last, 0, MAX_LAYERS) + 1))
    return tuple(sorted(layers))


def per_layer_text(value: PerLayer) -> str:
    """Such as "1", or "1 in layers 2–4 and 2 in layer 5". Layers with 0 go unmentioned."""
    if isinstance(value, int):
        return str(value)
    parts = [
        f"{number} in {named_layers(layer for layer, own in enumerate(value) if own == number)}"
        for number in sorted(set(value) - {0})
    ]
    return " and ".join(parts) or "0"


def per_layer_change(old: Any, new: Any, *, arrows: bool) -> str:
    """Such as "0 → 1 in layer 3", naming only the layers that differ. It is empty unless one side
    has a number for each layer, and the other can be laid beside it."""
    depths = {len(value) for value in (old, new) if isinstance(value, tuple)}
    if len(depths) != 1:
        return ""
    depth = depths.pop()
    sides = (value if isinstance(value, tuple) else [value] * depth for value in (old, new))
    layers = defaultdict(list)
    for layer, (before, after) in enumerate(zip(*sides, strict=True)):
        if before != after:
            layers[f"{before} → {after}" if arrows else str(after)].append(layer)
    return " and ".join(f"{change} in {named_layers(some)}" for change, some in layers.items())


def largest(value: _Number | tuple[_Number, ...]) -> _Number:
    """A knob's one number, or the largest of its layers' numbers."""
    return max(value, default=0) if isinstance(value, tuple) else value


def as_tuple(value: Any) -> Any:
    """The value with any sequence as a tuple. A list, a range or an array becomes a tuple, so that
    settings can be compared and hashed."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return tuple(one.tolist() if hasattr(one, "tolist") else one for one in value)
    return value
