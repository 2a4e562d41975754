"""Checks that a spec's knobs act on its graph.

A knob that is set and then ignored would label one model as another. A sweep of an ignored delay,
for example, would report that the delay costs nothing.
"""

from collections.abc import Callable, Iterator
from typing import Any

from cflow.blocks.experts.node import Experts
from cflow.blocks.kinds import KINDS
from cflow.errors import require
from cflow.model.graph import Graph
from cflow.model.hyperparameters import (
    LISTED_KNOBS,
    ROUTINGS,
    Hyperparameters,
    per_layer,
    settings_of,
)
from cflow.model.net import Net, Value

# The value at which each knob does nothing
_OFF: dict[str, Any] = dict.fromkeys(LISTED_KNOBS, 0)
_OFF |= {"routing": ROUTINGS[0], "cached_experts": None}


def check_changed_knobs(old: Hyperparameters, new: Hyperparameters, graph: Graph) -> None:
    """Refuse to turn a knob of a block that the model does not have. A knob that was set already
    may stay when its block is taken away."""
    for kind in KINDS.values():
        for knob in kind.knobs:
            require(
                knob in graph.knobs or getattr(new, knob) in (_OFF[knob], getattr(old, knob)),
                f"{new.name} has no {kind.kind} block, so {knob} does not apply. Leave it out.",
            )


def check_wiring_obeys(spec: Hyperparameters, wiring: Callable[[Net], Value], graph: Graph) -> None:
    """Refuse a knob that is set, if the wiring gives the same `graph` whatever its value is."""

    def changes_graph(knob: str, value: Any) -> bool:
        settings = settings_of(spec) | {knob: value}
        if knob == "expert_delay":  # which does nothing while all the chosen experts are on time
            settings["on_time_experts"] = 0
        try:
            return Net(Hyperparameters(**settings)).build(wiring).nodes != graph.nodes
        except Exception:  # a wiring may fail in any way on this value, but then it has read it
            return True

    require(
        not spec.layer_kinds or all(n.kind == spec.layer_kinds[n.layer] for n in graph.mixers),
        f"The wiring of {spec.name!r} ignores layer_kinds. Set layer_kinds=(), or use a wiring "
        "that calls net.mixer(x).",
    )
    for knob, values in _values_to_try(spec, graph):
        given, actual = getattr(spec, knob), values[0]
        reading = f'net.knob("{knob}")' if knob in LISTED_KNOBS else f"net.spec.{knob}"
        require(
            given == actual or any(changes_graph(knob, value) for value in values),
            f"The wiring of {spec.name!r} ignores {knob}={given!r}. Set {knob}={actual!r}, or use "
            f"a wiring that reads {reading}.",
        )


def _values_to_try(spec: Hyperparameters, graph: Graph) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Each knob that applies, and values for it. The first describes a wiring that ignores it."""
    yield "residual_scale", (1.0,)
    yield "post_norms", (False,)
    yield "dense_layers", (0,)
    yield "layer_scalars", (False,)
    yield "layer_embedding_width", (0,)
    if spec.dense_width or "dense_delay" in graph.knobs:
        yield "dense_delay", (0, spec.layers)
    experts = graph.routed_nodes
    if spec.experts or experts:
        yield "expert_delay", (0, spec.layers)
        yield "routing", ROUTINGS
        if spec.expert_delay:  # else every expert is on time already
            yield "on_time_experts", (0, spec.experts)
    biases = per_layer(spec, "cache_bias")
    if any(node.cache_bias != biases[node.layer] for node in experts):
        yield "cache_bias", (0, 1)
    if any(node.cache_bias and node.cached_experts != spec.cached_experts for node in experts):
        yield "cached_experts", (None, 1, spec.experts)
    top_k = per_layer(spec, "top_k")
    if spec.top_k and experts and not _chooses(experts, top_k):
        yield "top_k", (experts[0].chosen, 1, spec.experts)


def _chooses(experts: tuple[Experts, ...], top_k: tuple[int, ...]) -> bool:
    """Whether top_k describes these nodes. One number need describe only some of them, because a
    wiring may give the others a number of their own."""
    agree = (node.chosen == top_k[node.layer] for node in experts)
    return any(agree) if len(set(top_k)) == 1 else all(agree)
