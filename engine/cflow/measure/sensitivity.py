"""Which layers suffer from a change: the divergence from changing each of them alone."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from cflow.errors import brief, check_choice, check_int, check_number, require
from cflow.measure.divergence import divergences
from cflow.model.equivalence import same_function
from cflow.model.hyperparameters import per_layer
from cflow.text.corpus import Text
from cflow.weights.model import Model, check_model
from cflow.weights.sources import Progress

if TYPE_CHECKING:
    import pandas


def sensitivity(
    model: Model,
    text: Text,
    *,
    dense_delay: int | None = None,
    expert_delay: int | None = None,
    on_time_experts: int | None = None,
    top_k: int | None = None,
    cache_bias: float | None = None,
    skip_layers: bool = False,
    layers: Sequence[int] | None = None,
    context: int | None = None,
    max_tokens: int | None = None,
    progress: Progress | None = None,
    **engine_options: Any,
) -> pandas.DataFrame:
    """A row for each layer: the `divergence` from `model` when only that layer gets these settings.

    `skip_layers=True` leaves the layer out instead. `layers` names those to try; by default, all.
    """
    import pandas

    check_model(model)
    check_choice(
        "skip_layers, which here leaves each layer out in turn,", skip_layers, (True, False)
    )
    given = {
        "dense_delay": dense_delay,
        "expert_delay": expert_delay,
        "on_time_experts": on_time_experts,
        "top_k": top_k,
    }
    knobs: dict[str, float] = {k: check_int(k, v, 0) for k, v in given.items() if v is not None}
    if cache_bias is not None:
        knobs["cache_bias"] = check_number("cache_bias", cache_bias, 0, 1)
    require(
        bool(knobs) != skip_layers,
        "Say what to change in each layer: either some of dense_delay, expert_delay, "
        "on_time_experts, top_k and cache_bias, or skip_layers=True.",
    )
    numbers = _layers_to_try(model, layers)
    if skip_layers:
        changed = [model.replace(skip_layers=[*model.spec.skip_layers, n]) for n in numbers]
    else:
        changed = [with_knobs_in(model, [n], knobs) for n in numbers]
    require(
        not all(same_function(other.spec.graph, model.spec.graph) for other in changed),
        f"That changes none of those layers of {model.spec.name}. Give a value that they do not "
        "have yet. on_time_experts matters only with an expert_delay, and if it is below top_k.",
    )
    results = divergences(
        changed,
        model,
        text,
        context=context,
        max_tokens=max_tokens,
        progress=progress,
        **engine_options,
    )
    table = pandas.DataFrame(map(dataclasses.asdict, results)).drop(columns="origin")
    table.insert(0, "layer", numbers)
    return table.assign(basis="measured")


def _layers_to_try(model: Model, layers: Any) -> list[int]:
    spec = model.spec
    if layers is None:
        return [layer for layer in range(spec.layers) if layer not in spec.skip_layers]
    is_list = isinstance(layers, list | tuple | range) or getattr(layers, "ndim", 0) == 1
    require(
        is_list and len(layers[:1]),
        f"layers must be a list of layers' numbers, such as [2, 3], not {brief(layers)}.",
    )
    return sorted({check_int("Each of layers", layer, 0, spec.layers - 1) for layer in layers})


def with_knobs_in(model: Model, layers: Sequence[int], knobs: Mapping[str, float]) -> Model:
    """The model with these settings in those layers only. It shares this one's tiled weights."""
    changes: dict[str, Any] = {
        knob: [new if l in layers else old for l, old in enumerate(per_layer(model.spec, knob))]
        for knob, new in knobs.items()
    }
    return model.replace(**changes)
