"""From a user's grid to a list of points, each of which is plain JSON."""

import dataclasses
import json
import math
from collections.abc import Collection, Mapping
from itertools import islice, product
from numbers import Integral
from pathlib import Path
from typing import Any

from cflow.errors import CflowError, brief, check_choice, require
from cflow.host.files import PathLike
from cflow.host.machine import Machine
from cflow.measure.machine.this_machine import MachineReport
from cflow.model.hyperparameters import PER_LAYER_KNOBS
from cflow.model.spec import ModelSpec
from cflow.model.wirings import BUILT_IN, Wiring
from cflow.weights.model import Model

MAX_POINTS = 100_000
Point = dict[str, Any]
InMemory = Model | ModelSpec
Base = InMemory | PathLike  # what the points change: one of those, or a model's name or path


def spec_of(base: InMemory) -> ModelSpec:
    return base.spec if isinstance(base, Model) else base


def key_of(point: Point) -> str:
    return json.dumps(point, sort_keys=True)


def only(point: Point, keys: Collection[str]) -> Point:
    return {key: value for key, value in point.items() if key in keys}


def points_of(
    grid: Mapping[str, Any], measure: str, keys: Collection[str]
) -> tuple[list[Point], dict[str, Wiring]]:
    """Every combination, and the user's own wiring functions by the names that points give them."""
    require(
        isinstance(grid, Mapping) and grid, 'The grid must be a dict such as {"top_k": [1, 2, 4]}.'
    )
    axes = {}
    for name, values in grid.items():
        check_choice(f"A setting in a {measure} sweep", name, keys)
        axes[name] = _axis(name, values)
        require(
            math.prod(map(len, axes.values())) <= MAX_POINTS,
            f"The grid has over {MAX_POINTS:,} points. Give fewer values, or split the sweep.",
        )
    functions: dict[str, Wiring] = {}
    if "wiring" in axes:
        axes["wiring"] = [_name_of(wiring, functions) for wiring in axes["wiring"]]
    points = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    try:
        as_stored = json.loads(json.dumps(points, default=_plain))
    except (TypeError, ValueError, RecursionError) as error:
        raise CflowError(f"The grid cannot be stored in a sweep: {error}.") from None
    return list({key_of(point): point for point in as_stored}.values()), functions


def _axis(name: str, values: Any) -> list[Any]:
    """The values of one setting. A list is always an axis, so a setting that is itself a list goes
    inside another."""
    several = isinstance(values, list | range) or getattr(values, "ndim", 0) > 0
    several |= isinstance(values, tuple) and name != "tile"
    axis = list(islice(values, MAX_POINTS + 1)) if several else [values]
    require(axis, f"The grid has no values for {name!r}.")
    numbers = [value for value in axis if isinstance(value, Integral)]
    require(
        name != "skip_layers" or not numbers,
        "Each value of skip_layers is a list of layers, so its axis is a list of lists, such as "
        "[[], [2], [2, 3]]. On the command line, write skip_layers=[],[2],[2,3].",
    )
    require(
        name not in PER_LAYER_KNOBS or len(set(numbers)) == len(numbers),
        f"The grid repeats a value of {name}. Each value is a point, and applies to all layers, so "
        "give each once. For one point with a number for each layer, put that list inside another, "
        f"as in [[0, 0, 1]]. On the command line, write {name}=[0,0,1].",
    )
    return axis


def _name_of(wiring: Any, functions: dict[str, Wiring]) -> str:
    """The name that a point holds for a wiring. A function cannot be stored, so `functions` gains
    it under that name."""
    if not callable(wiring):
        check_choice("A wiring, unless it is a function,", wiring, BUILT_IN)
        return str(wiring)
    name: str = getattr(wiring, "__name__", "wiring")
    if BUILT_IN.get(name) is not wiring:
        require(
            name not in BUILT_IN and functions.setdefault(name, wiring) is wiring,
            f"Two wirings are called {name!r}, so their rows could not be told apart. Give each "
            "function a name of its own, which no built-in wiring has, or set its __name__.",
        )
    return name


def _plain(value: Any) -> Any:
    if isinstance(value, MachineReport):
        return value.machine
    if isinstance(value, Machine):
        return dataclasses.asdict(value)
    if isinstance(value, range) and not value[MAX_POINTS:]:
        return list(value)
    require(
        hasattr(value, "tolist") or isinstance(value, Path),
        f"{brief(value)} cannot be stored in a sweep.",
    )
    return str(value) if isinstance(value, Path) else value.tolist()
