"""`traffic`: the paper's three counts of a token's bytes, beside the bytes that it really reads."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass

from cflow.analysis.model_bytes import node_bytes, streamed_bytes
from cflow.errors import check_number, require
from cflow.host.units import MIB
from cflow.model.graph import Graph
from cflow.model.spec import ModelSpec, check_spec
from cflow.quants.formats import QUANTS
from cflow.weights.model import Model
from cflow.weights.random import random_model


@dataclass(frozen=True)
class Traffic:
    """A token's bytes, counted in four ways by arithmetic alone. The first three follow the paper:
    they count bare weights, without routers, norms or head."""

    layer_bytes: int  # the plain sum over the layers
    path_bytes: int  # along the heaviest chain of dependencies
    law_bytes: int | None  # Σ max(attention, dense / (δd + 1), experts / (δe + 1)), if it applies
    streamed_bytes: int  # all the weights that a token reads, as they are stored
    critical_path: tuple[str, ...]  # the nodes of that heaviest chain

    def __repr__(self) -> str:
        figures = {
            "layer": self.layer_bytes,
            "path": self.path_bytes,
            "law": self.law_bytes,
            "streamed": self.streamed_bytes,
        }
        digits = ",.2f" if self.path_bytes >= MIB / 100 else ".2g"  # which never round to zero
        parts = [f"{name} {n / MIB:{digits}}" for name, n in figures.items() if n is not None]
        return f"Traffic per token in MiB (analytic): {', '.join(parts)}"


def traffic(spec: ModelSpec, *, bits: float | None = None, quant: str | None = None) -> Traffic:
    """What one token costs in bytes, at `bits` per weight (by default 4) or in `quant`.

    It needs no weights. A number of bits stands for the plain format whose codes have so many, and
    `streamed_bytes` counts that format's scales too. Any other number, such as 4.5, includes them.
    """
    check_spec(spec)
    require(bits is None or quant is None, "Give bits or quant, but not both.")
    graph = spec.graph
    if quant is None:
        bits = check_number("bits", 4 if bits is None else bits, 0, 64, above=True)
        quant = _plain_format(bits)
    if quant is None:
        assert bits
        streamed = _streamed_at(spec, bits)
    else:
        model = random_model(spec, quant=quant)
        streamed = streamed_bytes(graph, model.layout())
        bits = bits or _mean_code_bits(model, quant)
    path, nodes = graph.heaviest_path(lambda node: node.paper_weights)
    law = _law(graph)
    return Traffic(
        layer_bytes=round(sum(node.paper_weights for node in graph.nodes) * bits / 8),
        path_bytes=round(path * bits / 8),
        law_bytes=None if law is None else round(law * bits / 8),
        streamed_bytes=streamed,
        critical_path=nodes,
    )


def _plain_format(bits: float) -> str | None:
    """The first format that has codes of so many bits, and no super-blocks."""
    plain = (name for name, quant in QUANTS.items() if quant.span == 1 and quant.bits == bits)
    return next(plain, None)


def _streamed_at(spec: ModelSpec, bits: float) -> int:
    """The bytes that a token reads, with matrices at `bits`, and norms, biases and routers in
    float32 as always."""
    layout = random_model(spec, quant="f32").layout()
    total = 0.0
    for node in spec.graph.nodes:
        entries = layout.entries_of(node).values()
        rounded = (entry for entry in entries if entry.fused.parts[0].kind == "matrix")
        saved = node.weight_bytes(rounded) * (1 - bits / 32)
        total += node_bytes(node, layout) - saved
    return round(total)


def _mean_code_bits(model: Model, quant: str) -> float:
    """A format's own bits, or for a mix their mean over the matrices of the layers."""
    if quant in QUANTS:
        return QUANTS[quant].bits
    nodes = [node for node in model.spec.graph.nodes if node.paper_weights]
    bits = 0.0
    for node in nodes:
        matrices = [tensor for tensor in node.tensors().values() if tensor.kind == "matrix"]
        codes = [QUANTS[model.weights.source.quant_of(tensor)].bits for tensor in matrices]
        weights = [math.prod(tensor.shape) for tensor in matrices]
        bits += node.paper_weights * statistics.fmean(codes, weights)
    return bits / max(sum(node.paper_weights for node in nodes), 1)


def _law(graph: Graph) -> float | None:
    """The paper's formula, in weights. None unless the wiring says that it applies."""
    if graph.delays is None:
        return None
    spread = {"dense_delay": graph.delays[0] + 1, "expert_delay": graph.delays[1] + 1}
    heaviest: dict[int, float] = defaultdict(float)
    for node in graph.nodes:
        heaviest[node.layer] = max(
            heaviest[node.layer], node.paper_weights / spread.get(node.delay_knob or "", 1)
        )
    return sum(heaviest.values())
