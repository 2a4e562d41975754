"""What a wiring writes with: `Net` adds blocks to a graph, and a `Value` is a block's output."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any

from cflow.blocks.embedding.node import Embedding
from cflow.blocks.head.node import Head
from cflow.blocks.kinds import SUBLAYERS
from cflow.blocks.norm.node import Norm
from cflow.blocks.projection.node import Projection
from cflow.blocks.sum.node import Sum
from cflow.errors import CflowError, check_choice, require
from cflow.model.graph import Graph
from cflow.model.hyperparameters import (
    LISTED_KNOBS,
    Hyperparameters,
    PerLayer,
    per_layer,
    settings_of,
)
from cflow.model.nodes import Block, Node


@dataclass(frozen=True)
class Value:
    """The output of a node. Values can be added, and scaled by a number."""

    name: str
    _net: Net = field(repr=False, compare=False)

    def __add__(self, other: Value) -> Value:
        return self._net.sum(self, other)

    def __radd__(self, other: Any) -> Value:
        return self if other == 0 else self + other  # the built-in sum starts from 0

    def __sub__(self, other: Value) -> Value:
        return self + -1 * other

    def __mul__(self, scale: float) -> Value:
        return self._net.sum(self, scale=scale)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> Value:
        require(
            isinstance(divisor, Real) and divisor != 0,
            f"{self.name!r} can be divided only by a number other than 0, not by {divisor!r}.",
        )
        return self * (1 / divisor)


class _EachLayer(tuple[int, ...]):
    """A knob with a number for each layer, as a wiring sees it. A plain tuple is always true, so
    `if net.spec.dense_delay:` would silently delay every layer."""

    def __bool__(self) -> bool:
        raise TypeError("An _EachLayer is neither true nor false.")

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int):
            raise TypeError("An _EachLayer is not one number.")
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__


class Net:
    """Builds a graph. Blocks take their sizes from `spec`, unless a keyword says otherwise.

    Every block accepts `name`, `width` (of its output) and `weights`: blocks that are given the
    same `weights` name share them.
    """

    def __init__(self, spec: Hyperparameters) -> None:
        self._listed = [knob for knob in LISTED_KNOBS if isinstance(getattr(spec, knob), tuple)]
        self.spec = Hyperparameters(**settings_of(spec)) if self._listed else spec
        for knob in self._listed:
            object.__setattr__(self.spec, knob, _EachLayer(getattr(spec, knob)))
        self._has_layers = False  # until the wiring calls `layers`, every node is in layer 0
        self._nodes: list[Node] = []
        self._widths: dict[str, int] = {}
        self._layer = 0
        self._delays: tuple[int, int] | None = None

    def layers(self) -> Iterator[int]:
        """Count through the spec's layers, and put the nodes made meanwhile in that layer."""
        self._has_layers = True
        for self._layer in range(self.spec.layers):  # noqa: B020 - the loop sets the attribute
            yield self._layer

    def knob(self, name: str) -> Any:
        """This layer's "dense_delay", "expert_delay", "top_k", "on_time_experts" or "cache_bias".
        The spec may have one number for all layers, or a number for each."""
        check_choice("The knob", name, LISTED_KNOBS)
        require(self._has_layers or name not in self._listed, self._read_as_one_number([name]))
        return per_layer(self.spec, name)[self._layer]

    def embedding(
        self, *, table: str = "embedding", width: int | None = None, scale: float | None = None
    ) -> Value:
        """The token's embedding, x[0]. With another `table`, a further embedding of that name."""
        spec, is_first = self.spec, table == "embedding"
        common = self._common(Embedding, (), None if is_first else table, width or spec.width)
        common["scale"] = spec.embedding_scale if scale is None else scale
        common["positions"] = spec.learned_positions if is_first else 0
        return self._add(Embedding(**common, vocab_size=spec.vocab_size, table=table))

    def norm(self, x: Value, **options: Any) -> Value:
        """norm(x) alone, with a gain of its own. Options: norm ("rms" or "layer"), runs."""
        return self._block(Norm, (x,), {"width": self._width_of(x)} | options)

    def projection(self, x: Value, **options: Any) -> Value:
        """One matrix, over norm(x). Options: scale, and norm="none" to leave the norm out."""
        return self._block(Projection, (x,), options)

    def attention(self, x: Value, **options: Any) -> Value:
        """Causal attention over norm(x). Options: heads, kv_heads, head_dim, window, ..."""
        return self.block("attention", x, **options)

    def scan(self, x: Value, **options: Any) -> Value:
        """Mamba-1's selective scan over norm(x). Options: inner, state, rank, taps."""
        return self.block("scan", x, **options)

    def dense(self, x: Value, **options: Any) -> Value:
        """A feed-forward network over norm(x). Options: hidden, activation, bias."""
        return self.block("dense", x, **options)

    def experts(self, x: Value, **options: Any) -> Value:
        """Routed experts over norm(x). Options: experts, top_k, hidden, activation, renormalise."""
        return self.block("experts", x, **options)

    def mixer(self, x: Value, default: str = "attention") -> Value:
        """The block that the spec's `layer_kinds` names for this layer, or else the `default`."""
        return self.block(
            self.spec.layer_kinds[self._layer] if self.spec.layer_kinds else default, x
        )

    def block(self, kind: str, x: Value, *others: Value, **options: Any) -> Value:
        """A block of a layer, by the name of its kind. Its options are its node's fields."""
        check_choice("The kind of block", kind, SUBLAYERS)
        unnormalised = {} if self.spec.pre_norms else {"norm": "none"}
        return self._block(SUBLAYERS[kind], (x, *others), unnormalised | options)

    def sum(
        self,
        *values: Value,
        scale: float = 1.0,
        factors: tuple[float, ...] | None = None,
        scalar: str | None = None,
        name: str | None = None,
    ) -> Value:
        """scale * (the values added up, each times its factor). `scalar` names a weight, a single
        learned number, that multiplies this too."""
        width = self._width_of(values[0]) if values else self.spec.width
        common = self._common(Sum, values, name, width)
        return self._add(Sum(**common, scale=scale, factors=factors, scalar=scalar))

    def head(self, x: Value) -> Value:
        """The logits. A wiring ends by returning this."""
        table = "embedding" if self.spec.tied_head else "head.table"
        options = {"name": "head", "width": self.spec.vocab_size, "table": table}
        return self._block(Head, (x,), options)

    def value(self, name: str) -> Value:
        """The output of the node called `name`, which may be written before or after this call."""
        return Value(name, self)

    def declare_delays(self, dense: PerLayer, expert: PerLayer) -> None:
        """Say that the paper's law, with these delays in every layer, describes this wiring. It
        does not describe delays that differ between layers."""
        if not isinstance(dense, tuple) and not isinstance(expert, tuple):
            self._delays = (dense, expert)

    def build(self, wiring: Callable[[Net], Value]) -> Graph:
        """Run a wiring, and check the graph that it writes. `ModelSpec` calls this."""
        try:
            result = wiring(self)
        except TypeError as error:
            if _EachLayer.__name__ not in str(error):
                raise
            raise CflowError(self._read_as_one_number(self._listed)) from error
        require(
            self._has_layers or not self.spec.skip_layers,
            f"The wiring of {self.spec.name!r} does not say which layer a block is in, so none can "
            "be left out. Make it loop over net.layers().",
        )
        require(
            isinstance(result, Value) and result.name == "head",
            "A wiring must end with `return net.head(x)`.",
        )
        return Graph.of(self._nodes, self._delays)

    def _read_as_one_number(self, knobs: list[str]) -> str:
        calls = " and ".join(f'net.knob("{knob}")' for knob in knobs)
        return (
            f"The wiring of {self.spec.name!r} takes {' or '.join(knobs)} for one number, but each "
            f"layer has its own. Make it read {calls} inside a loop over net.layers()."
        )

    def _block(
        self, kind: type[Block], inputs: tuple[Value, ...], options: dict[str, Any]
    ) -> Value:
        width = options.pop("width", self.spec.width)
        common = self._common(kind, inputs, options.pop("name", None), width)
        common["input_width"] = self._width_of(inputs[0])
        allowed = [f.name for f in fields(kind) if f.name not in common]
        if unknown := sorted(options.keys() - set(allowed)):
            raise CflowError(
                f"{common['name']!r} has no option {unknown[0]!r}. "
                f"Its options are name, width, {', '.join(allowed)}."
            )
        inherited: dict[str, Any] = {
            key: self.knob(key) if key in LISTED_KNOBS else getattr(self.spec, key)
            for key in allowed
            if hasattr(self.spec, key)
        }
        defaults = {"weights": common["name"]} | kind.defaults(self.spec, self._layer, options)
        return self._add(kind(**common, **inherited | defaults | options))

    def _common(
        self, kind: type[Node], inputs: tuple[Value, ...], name: str | None, width: int
    ) -> dict[str, Any]:
        if name is None:
            name = stem = "embedding" if kind is Embedding else f"{kind.kind}.{self._layer}"
            copies = 1
            while name in self._widths:
                copies += 1
                name = f"{stem}#{copies}"
        for value in inputs:
            require(
                isinstance(value, Value),
                f"{name!r} was given {value!r} as an input. Give it the output of another block.",
            )
        names = tuple(value.name for value in inputs)
        return {"name": name, "inputs": names, "width": width, "layer": self._layer}

    def _width_of(self, value: Value) -> int:
        """A node that is not written yet is taken to have the spec's width; the graph checks it."""
        return self._widths.get(getattr(value, "name", ""), self.spec.width)

    def _add(self, node: Node) -> Value:
        self._nodes.append(node)
        self._widths[node.name] = node.width
        return Value(node.name, self)
