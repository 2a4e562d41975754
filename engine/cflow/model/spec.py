"""`ModelSpec`: hyperparameters and a wiring, which together give a graph."""

import dataclasses
import math
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from cflow.blocks.experts.node import Experts
from cflow.errors import CflowError, check_choice, require
from cflow.model import wirings
from cflow.model.graph import Graph
from cflow.model.hyperparameters import Hyperparameters, per_layer, settings_of
from cflow.model.knobs import check_changed_knobs, check_wiring_obeys
from cflow.model.net import Net, Value
from cflow.model.skipping import without_layers
from cflow.model.unnamed import wiring_of_unnamed
from cflow.model.versions import stored_fields

_OF_ROUTERS = {"top_k", "cache_bias", "cached_experts"}  # knobs that need no wiring to be changed


@dataclass(frozen=True, kw_only=True, repr=False)
class ModelSpec(Hyperparameters):
    """An architecture without weights. Start from `cflow.preset`, and change it with `replace`."""

    wiring: wirings.Wiring = field(default=wirings.delayed, compare=False)
    graph: Graph = field(init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(name := self.wiring, str):
            check_choice("A wiring that is given by name", name, wirings.BUILT_IN)
            object.__setattr__(self, "wiring", wirings.BUILT_IN[name])
        require(callable(self.wiring), f"wiring must be a function of a Net, not {self.wiring!r}.")
        if isinstance(self.wiring, StoredGraph):
            graph = self.wiring.graph_for(self)
        else:
            graph = self._wired()
        object.__setattr__(self, "graph", graph)

    def _wired(self) -> Graph:
        graph = Net(self).build(self.wiring)
        check_wiring_obeys(self, self.wiring, graph)
        return without_layers(graph, self.skip_layers) if self.skip_layers else graph

    def replace(self, **changes: Any) -> "ModelSpec":
        """A copy with some fields changed. A knob that would have no effect is refused."""
        if not changes:  # wiring and checking the graph again would take milliseconds
            return self
        known = [f.name for f in fields(self) if f.init]
        if unknown := sorted(changes.keys() - set(known)):
            raise CflowError(f"A spec has no {unknown[0]!r}. It has {', '.join(known)}.")
        spec = dataclasses.replace(self, **changes)
        check_changed_knobs(self, spec, spec.graph)
        return spec

    @property
    def wiring_name(self) -> str | None:
        """The name of its wiring if that is a built-in one, and otherwise None."""
        return next((name for name, one in wirings.BUILT_IN.items() if one is self.wiring), None)

    @staticmethod
    def wiring_names() -> tuple[str, ...]:
        """The names by which `wiring` can be given."""
        return tuple(wirings.BUILT_IN)

    @cached_property
    def parameters(self) -> int:
        """How many distinct weights the model has."""
        return sum(math.prod(tensor.full_shape) for tensor in self.graph.tensors.values())

    def context_within(self, positions: int) -> int:
        """The longest context, up to `positions`, that it can run and that it was trained for.

        Every default context comes from here, because most models fall apart past that length.
        """
        return self.graph.context_within(min(positions, self.trained_context or positions))

    def identity(self) -> dict[str, Any]:
        """What identifies a spec. Unfinished runs are found by this, so a spec that could be
        written before must not gain a key."""
        identity = stored_fields(self, Hyperparameters)
        identity.pop("trained_context", None)
        return {"spec": identity, "graph": self.graph.to_json()}

    def to_json(self) -> dict[str, Any]:
        """What a file says of a spec: its fields, its graph, and its wiring's name if built in."""
        name = self.wiring_name
        described = {"spec": stored_fields(self, Hyperparameters), "graph": self.graph.to_json()}
        return described | ({"wiring": name} if name else {})

    @staticmethod
    def from_json(data: dict[str, Any]) -> "ModelSpec":
        """The spec that `to_json` described. The stored graph is the truth. The file's wiring is
        used only if it still gives that graph, and then the model's delays can be changed."""
        graph = Graph.from_json(data["graph"])
        settings = settings_of(Hyperparameters(**data["spec"]))
        require(settings["vocab_size"] == graph.vocab_size, "The spec and the graph disagree.")
        stored = ModelSpec(**settings, wiring=StoredGraph(graph, settings))
        name = data.get("wiring") or wiring_of_unnamed(stored, graph)
        if name in wirings.BUILT_IN:
            with suppress(CflowError):
                spec = ModelSpec(**settings, wiring=wirings.BUILT_IN[name])
                if spec.graph == graph:
                    return spec
        return stored

    def __repr__(self) -> str:
        defaults = {f.name: f.default for f in fields(self)}
        shown = [f"{k}={v!r}" for k, v in settings_of(self).items() if v != defaults[k]]
        wiring = getattr(self.wiring, "__name__", "stored")
        return f"ModelSpec({', '.join(shown)}, wiring={wiring})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets the graph as data. It may have no way to import the wiring."""
        return ModelSpec.from_json, (self.to_json(),)


@dataclass(frozen=True)
class StoredGraph:
    """Stands in for a user's wiring when only its graph came through a file."""

    graph: Graph
    settings: dict[str, Any]

    def __call__(self, net: Net) -> Value:
        raise CflowError("A stored graph cannot be called. Use the wiring function that made it.")

    def graph_for(self, spec: Hyperparameters) -> Graph:
        changed = {key for key, value in settings_of(spec).items() if value != self.settings[key]}
        if fixed := sorted(changed - {"name", "trained_context", *_OF_ROUTERS}):
            raise CflowError(
                f"{fixed[0]} cannot be changed: {spec.name!r} was stored as a graph, without the "
                "function that wired it. Pass that function again, as wiring=."
            )
        if changed.isdisjoint(_OF_ROUTERS):
            return self.graph
        require(
            "top_k" not in changed or all(n.chosen == n.top_k for n in self.graph.routed_nodes),
            f"top_k cannot be changed: {spec.name!r} was stored as a graph that divides its "
            "experts between nodes. Pass the function that wired it again, as wiring=.",
        )

        def rerouted(node: Experts) -> Experts:
            knobs: dict[str, Any] = {"cached_experts": spec.cached_experts or node.cached_experts}
            knobs |= {key: per_layer(spec, key)[node.layer] for key in changed & _OF_ROUTERS}
            return dataclasses.replace(node, **knobs)

        nodes = (rerouted(n) if isinstance(n, Experts) else n for n in self.graph.nodes)
        return Graph.of(nodes, self.graph.delays)


def check_spec(spec: object) -> None:
    require(
        isinstance(spec, ModelSpec),
        f"Expected a ModelSpec, not {type(spec).__name__}. Use cflow.preset(...) or model.spec.",
    )
