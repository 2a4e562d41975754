"""`ModelSpec`: a geometry and a wiring, which together give a graph."""

import dataclasses
import math
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from cflow.errors import CflowError, check_choice, check_int, require, use_plain_numbers
from cflow.model import wirings
from cflow.model.graph import Graph
from cflow.model.net import Net, Value
from cflow.model.nodes import MAX_WIDTH, Experts

ROUTINGS = ("post_dense", "pre_dense")
MAX_LAYERS = 1024


@dataclass(frozen=True, kw_only=True, repr=False)
class ModelSpec:
    """An architecture without weights. Start from `cflow.preset`, and change it with `replace`."""

    name: str = "custom"
    wiring: wirings.Wiring = field(default=wirings.delayed, compare=False)
    width: int
    layers: int
    vocab_size: int
    heads: int
    dense_width: int  # 0 for no dense FFN
    experts: int = 0
    expert_width: int = 0
    top_k: int = 0
    dense_delay: int = 0
    expert_delay: int = 0
    routing: str = "post_dense"
    renormalise: bool = True
    activation: str = "geglu"
    norm: str = "rms"
    norm_eps: float = 1e-5
    kv_heads: int | None = None  # None: as many as heads
    head_dim: int | None = None  # None: width / heads
    rope_theta: float = 10000.0
    rope_dims: int | None = None  # None: all of head_dim
    rope_scaling: tuple[float, ...] | None = None
    qk_norm: str | None = None
    window: int | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    dense_bias: bool = False
    tied_head: bool = True
    ternary: bool = False  # whether dense FFNs and experts are trained ternary
    scan_state: int = 16
    graph: Graph = field(init=False)

    def __post_init__(self) -> None:
        use_plain_numbers(self)
        self._check()
        object.__setattr__(self, "graph", self._wire())

    def replace(self, **changes: Any) -> "ModelSpec":
        """A copy with some fields changed."""
        known = [f.name for f in fields(self) if f.init]
        if unknown := sorted(changes.keys() - set(known)):
            raise CflowError(f"A spec has no {unknown[0]!r}. It has {', '.join(known)}.")
        return dataclasses.replace(self, **changes)

    @cached_property
    def parameters(self) -> int:
        """How many distinct weights the model has."""
        return sum(math.prod(tensor.full_shape) for tensor in self.graph.tensors.values())

    def __repr__(self) -> str:
        defaults = {f.name: f.default for f in fields(self)}
        shown = [f"{k}={v!r}" for k, v in self._settings().items() if v != defaults[k]]
        wiring = getattr(self.wiring, "__name__", "stored")
        return f"ModelSpec({', '.join(shown)}, wiring={wiring})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets the graph as data. It may have no way to import the wiring."""
        return spec_from_json, (spec_to_json(self),)

    @property
    def _head_dim(self) -> int:
        return self.head_dim or self.width // self.heads

    def _settings(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if f.init and f.compare}

    def _check(self) -> None:
        require(isinstance(self.name, str), f"name must be a string, not {self.name!r}.")
        require(callable(self.wiring), f"wiring must be a function of a Net, not {self.wiring!r}.")
        check_int("layers", self.layers, 1, MAX_LAYERS)
        for key in ("width", "vocab_size", "heads"):
            check_int(key, getattr(self, key), 1, MAX_WIDTH)
        for key in ("dense_width", "experts", "expert_width", "top_k"):
            check_int(key, getattr(self, key), 0, MAX_WIDTH)
        for key in ("kv_heads", "head_dim"):
            if getattr(self, key) is not None:
                check_int(key, getattr(self, key), 1, MAX_WIDTH)
        for key in ("dense_delay", "expert_delay"):
            check_int(key, getattr(self, key), 0, self.layers, "the number of layers")
        check_choice("routing", self.routing, ROUTINGS)
        check_choice("tied_head", self.tied_head, (True, False))
        if self.experts:
            check_int("top_k", self.top_k, 1, self.experts, "the number of experts")
            check_int("expert_width", self.expert_width, 1)
        require(
            self.head_dim or self.width % self.heads == 0,
            f"A width of {self.width} cannot be split among {self.heads} heads. "
            "Choose heads that divides width, or set head_dim.",
        )

    def _wire(self) -> Graph:
        if isinstance(self.wiring, StoredGraph):
            return self.wiring.graph_for(self)
        net = Net(self)
        result = self.wiring(net)
        require(
            isinstance(result, Value) and result.name == "head",
            "A wiring must end with `return net.head(x)`.",
        )
        return net._graph()


@dataclass(frozen=True)
class StoredGraph:
    """Stands in for a user's wiring when only its graph came through a file."""

    graph: Graph
    settings: dict[str, Any]

    def __call__(self, net: Net) -> Value:
        raise CflowError("A stored graph cannot be called. Use the wiring function that made it.")

    def graph_for(self, spec: ModelSpec) -> Graph:
        changed = {key for key, value in spec._settings().items() if value != self.settings[key]}
        if fixed := sorted(changed - {"name", "top_k"}):
            raise CflowError(
                f"{fixed[0]} cannot be changed: {spec.name!r} was stored as a graph, without the "
                "function that wired it. Pass that function again, as wiring=."
            )
        if "top_k" not in changed:
            return self.graph
        nodes = (
            dataclasses.replace(node, top_k=spec.top_k) if isinstance(node, Experts) else node
            for node in self.graph.nodes
        )
        return Graph.of(nodes, self.graph.delays)


def check_spec(spec: object) -> None:
    require(
        isinstance(spec, ModelSpec),
        f"Expected a ModelSpec, not {type(spec).__name__}. Use cflow.preset(...) or model.spec.",
    )


def spec_to_json(spec: ModelSpec) -> dict[str, Any]:
    return {"spec": spec._settings(), "graph": spec.graph.to_json()}


def spec_from_json(data: dict[str, Any]) -> ModelSpec:
    """The stored graph is the truth. A built-in wiring that gives the same graph takes it over, so
    that the delays of such a model can still be changed."""
    graph = Graph.from_json(data["graph"])
    settings = {f.name: f.default for f in fields(ModelSpec) if f.init and f.compare} | data["spec"]
    if settings["rope_scaling"]:
        settings["rope_scaling"] = tuple(settings["rope_scaling"])
    require(settings["vocab_size"] == graph.vocab_size, "The spec and the graph disagree.")
    for wiring in wirings.BUILT_IN:
        with suppress(CflowError):
            spec = ModelSpec(**settings, wiring=wiring)
            if spec.graph == graph:
                return spec
    return ModelSpec(**settings, wiring=StoredGraph(graph, settings))
