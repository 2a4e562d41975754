"""Which format each matrix has in a GGUF file named "Q4_K_M" or the like.

Such a name is a mix. llama.cpp gives most matrices one format, and more bits to those that suffer
most from rounding: the head, and the values and down projections of some layers. Whatever takes a
`quant` takes a mix too, and follows the rules here. A trained matrix that is quantised already
keeps its format, unless the mix has a smaller one for it.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from cflow.errors import CflowError, brief
from cflow.model.graph import Graph
from cflow.model.nodes import Node, Tensor
from cflow.model.spec import ModelSpec
from cflow.quants.formats import QUANTS
from cflow.weights.sources import Quantised, Source, quant_for_columns

# A mix -> the format of most of its matrices.
MIXES = {
    "Q2_K": "q2_k",
    "Q3_K_S": "q3_k",
    "Q3_K_M": "q3_k",
    "Q3_K_L": "q3_k",
    "IQ4_XS": "iq4_xs",
    "IQ4_NL": "iq4_nl",
    "MXFP4_MOE": "mxfp4",
    "Q4_0": "q4_0",
    "Q4_K_S": "q4_k",
    "Q4_K_M": "q4_k",
    "Q5_0": "q5_0",
    "Q5_K_S": "q5_k",
    "Q5_K_M": "q5_k",
    "Q6_K": "q6_k",
    "Q8_0": "q8_0",
    "F16": "f16",
    "BF16": "bf16",
    "F32": "f32",
}
PART_QUANTS = ("head_quant", "expert_quant")  # keywords that give a part a format of its own
_SHORT_NAMES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M", "MXFP4": "MXFP4_MOE"}


def quant_named(quant: object) -> str:
    """The usual spelling of a format or a mix. Case matters only where a name could be either:
    "q4_0" is a format, and "Q4_0" a mix."""
    if isinstance(quant, str):
        if quant in QUANTS:
            return quant
        if (name := _SHORT_NAMES.get(quant.upper(), quant.upper())) in MIXES:
            return name
    raise CflowError(
        f"quant must be one of {', '.join(QUANTS)}, or one of the GGUF mixes {', '.join(MIXES)}, "
        f"not {brief(quant)}. For another mix, give the GGUF file or its hub id as the model."
    )


def mix_named(quant: object) -> str | None:
    """The mix's usual spelling, or None for one of the engine's formats."""
    name = quant_named(quant)
    return name if name in MIXES else None


@dataclass(frozen=True)
class GgufMix:
    """A mix, for a model of so many layers and experts."""

    name: str
    layers: int
    experts: int
    queries_per_key: int = 1  # the attention heads that share a KV head
    value_layers: tuple[int, ...] = ()  # the layers that have values, if not all of them do

    def quant_of(self, role: str, layer: int, columns: int, *, routed: bool = False) -> str:
        """A matrix's format. The roles that matter are head, down, and attention's key, value and
        out. `routed` says whether the matrix is an expert's."""
        wanted = self._more_bits(role, layer, routed) or MIXES[self.name]
        quant = quant_for_columns(columns, wanted)
        return "q5_1" if wanted == "q5_k" != quant else quant  # as llama.cpp has for narrow rows

    def _more_bits(self, role: str, layer: int, routed: bool) -> str | None:
        usual = MIXES[self.name]
        if QUANTS[usual].bits >= 8:
            return None
        if usual == "mxfp4":
            return None if routed else "q8_0"
        if role == "head":
            return "q6_k"
        if self.experts == 8 and role in ("key", "value"):  # llama.cpp's rules for Mixtral
            return "q8_0"
        if self.experts == 8 and role == "out":
            is_raised = QUANTS[usual].bits <= 4 and self.name not in ("Q4_0", "Q3_K_L")
            return "q5_k" if is_raised else None
        if role == "out":
            return {"Q2_K": "q3_k", "Q3_K_M": "q4_k", "Q3_K_L": "q5_k"}.get(self.name)
        if role == "value":
            quant = self._for_values(layer) or usual
            is_70b = self.layers == 80 and self.queries_per_key > 1  # as in the largest Llamas
            return "q5_k" if is_70b and quant in ("q3_k", "q4_k") else quant
        return self._for_down(layer) if role == "down" else None

    def _for_values(self, layer: int) -> str | None:
        """Where four heads share them, the values are small, so more bits cost little."""
        are_small, count = self.queries_per_key >= 4, len(self.value_layers) or self.layers
        index = self.value_layers.index(layer) if self.value_layers else layer
        return {
            "Q2_K": "q4_k" if are_small else "q3_k",
            "Q3_K_M": "q5_k" if index < 2 else "q4_k",
            "Q3_K_L": "q5_k",
            **dict.fromkeys(("IQ4_XS", "IQ4_NL"), "q5_k" if are_small else None),
            "Q4_K_S": "q5_k" if index < 4 else None,
            **dict.fromkeys(("Q4_K_M", "Q5_K_M"), _q6_k_in_half(index, count)),
        }.get(self.name)

    def _for_down(self, layer: int) -> str | None:
        is_early = layer < self.layers // 8
        return {
            "Q2_K": "q3_k",
            "Q3_K_M": "q5_k" if layer < self.layers // 16 else "q4_k",
            "Q3_K_L": "q5_k",
            **dict.fromkeys(("IQ4_XS", "IQ4_NL", "Q4_K_S"), "q5_k" if is_early else None),
            **dict.fromkeys(("Q4_K_M", "Q5_K_M"), _q6_k_in_half(layer, self.layers)),
        }.get(self.name)


def _q6_k_in_half(layer: int, layers: int) -> str | None:
    """Q6_K for the first and the last eighth of the layers, and for every third one between."""
    at_an_end = layer < layers // 8 or layer >= 7 * layers // 8
    return "q6_k" if at_an_end or (layer - layers // 8) % 3 == 2 else None


@dataclass
class Mixed(Quantised):
    """Another source, rounded to the mix that `quant` names."""

    formats: dict[str, str] = field(default_factory=dict)  # by the matrix's name
    is_random: bool = False  # such weights have no quality to lose, so all take the mix's formats

    def quant_of(self, tensor: Tensor) -> str:
        if tensor.name in self.exceptions:
            return self.exceptions[tensor.name]
        wanted, stored = self.formats.get(tensor.name, "f32"), self.source.quant_of(tensor)
        return stored if not self.is_random and _gains_nothing(stored, wanted) else wanted

    def stored_together(self, groups: Iterable[list[Tensor]]) -> "Mixed":
        """The mix for a file that keeps each group in one tensor, and so in one format. Queries
        and keys then take that of the values, which is the widest."""
        exceptions = dict(self.exceptions)
        for group in groups:
            quants = (self.quant_of(tensor) for tensor in group)
            widest = max(quants, key=lambda quant: QUANTS[quant].bytes_per_weight)
            exceptions |= {tensor.name: widest for tensor in group}
        return replace(self, exceptions=exceptions)


def _gains_nothing(stored: str, wanted: str) -> bool:
    """Whether a quantised matrix would be rounded a second time, and yet get no smaller."""
    old, new = QUANTS[stored], QUANTS[wanted]
    return not (old.is_float or new.is_float) and new.bytes_per_weight >= old.bytes_per_weight


def rounded(
    source: Source,
    spec: ModelSpec,
    graph: Graph,
    quant: str,
    exceptions: dict[str, str],
    *,
    is_random: bool = False,
) -> Quantised:
    """`source` in a format or a mix. `graph` has all of its tensors, even those of the layers that
    `spec` skips."""
    name = quant_named(quant)
    if name in QUANTS:
        return Quantised(source, name, exceptions)
    nodes = [*graph.nodes, *spec.graph.nodes]  # the head comes last, and decides a tied table
    with_values = tuple(sorted({node.layer for node in nodes if "value" in node.tensors()}))
    # llama.cpp looks for shared KV heads only in the first layer.
    sharing = spec.heads // (spec.kv_heads or spec.heads) if 0 in with_values else 1
    mix = GgufMix(name, spec.layers, spec.experts, sharing, with_values)
    formats = {
        tensor.name: mix.quant_of(
            "head" if node is nodes[-1] else _role_in_mix(node, role, spec),
            node.layer,
            tensor.shape[1],
            routed=bool(tensor.experts),
        )
        for node in nodes
        for role, tensor in node.tensors().items()
        if tensor.kind == "matrix"
    }
    return Mixed(source, name, exceptions, formats, is_random)


def _role_in_mix(node: Node, role: str, spec: ModelSpec) -> str:
    """A mixer without KV heads has no special `out`, and GGUF keeps any queries and keys that it
    has in one tensor with its values. With a tied head, every embedding table counts as one."""
    if role == "table" and spec.tied_head:
        return "head"
    if role == "down" and not node.tensors()[role].feed_forward:
        return ""
    if hasattr(node, "kv_heads"):
        return role
    return {"out": "", "query": "value", "key": "value"}.get(role, role)
