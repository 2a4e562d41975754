"""The bytes of a model that the engine cannot run, from the names and shapes in its headers.

Such a model has no graph. Its tensors are recognised by the names that most families use. A size
that the headers do not prove is None, and a sentence says why.
"""

import math
import re

from cflow.analysis.header_settings import HeaderSettings, LayerCache, UnknownCache, layer_caches
from cflow.analysis.model_bytes import ModelBytes
from cflow.blocks.attention.node import kept_positions
from cflow.errors import require
from cflow.formats.gguf.header import StoredTensor
from cflow.formats.headers import Headers
from cflow.host.memory import round_up
from cflow.quants.formats import BLOCK, QUANTS
from cflow.weights.mixes import GgufMix, mix_named
from cflow.weights.model import default_head_quant
from cflow.weights.sources import quant_for_columns

WITHOUT_TENSORS = (
    "A config alone does not say which tensors there are, so the size of the weights is unknown. "
    "For that, give the model's folder, its hub id or a GGUF file."
)
_ROLES = {
    "embedding": r"token_embd|embed_tokens|\bwte\b|embed_in|word_embeddings\.|\.embeddings?\.w",
    "head": r"^output\.weight|lm_head|embed_out",
    "router": r"ffn_gate_inp|router|(mlp|moe)\.gate\.",
    "key": r"attn_k\.|\bk_proj",
    "value": r"attn_v\.|v_proj",
    "out": r"attn_output|o_proj",
    "down": r"ffn_down|down_proj|\bw2\b",
}
_EXPERT = re.compile(r"_exps\.|\.experts\.|moe\.(in|out)put_linear")
# The parts for pictures, sound and drafting, and an encoder. Decoding reads none of them.
_NOT_DECODED = re.compile(r"vision|visual|audio|multi_modal|\b(mtp|nextn)\b|^enc\.")
_FLOAT_TYPES = ("F32", "F16", "BF16")
_KV_VALUE_BYTES = 2


class HeaderModel:
    """A model that is known only from its headers, with its matrices counted in `quant`."""

    def __init__(
        self, headers: Headers, quant: str | None, head_quant: str | None, expert_quant: str | None
    ) -> None:
        self._settings = settings = HeaderSettings(headers)
        self._is_gguf = headers.format == "gguf"
        self._quant, self._head_quant, self._expert_quant = quant, head_quant, expert_quant
        self._experts, self._top_k = settings.size("experts"), settings.size("top_k")
        mix_name = mix_named(quant) if quant else None
        heads = settings.size("heads")
        sharing = heads // (settings.size("kv_heads") or heads or 1)
        self._mix = mix_name and GgufMix(mix_name, settings.layers, self._experts, sharing)
        # Older checkpoints store attention's causal mask as a "bias" of four axes. It is no weight.
        tensors = [t for t in headers.tensors.values() if len(t.shape) < 4 or t.name[-4:] != "bias"]
        self._roles = {tensor: _role(tensor) for tensor in tensors}
        self._decoded = [tensor for tensor in tensors if self._is_decoded(tensor)]
        self._routed = [tensor for tensor in self._decoded if _EXPERT.search(tensor.name)]
        require(
            self._routed or not expert_quant,
            f"No tensor of {headers.name} is known to be an expert's. Leave expert_quant out.",
        )
        self._head = self._find_head()
        if self._head:
            self._roles[self._head] = "head"
        self._bytes = {tensor: self._size_bytes(tensor) for tensor in tensors}
        self._caches: list[LayerCache] | None
        try:
            self._caches = list(layer_caches(settings, self._key_rows()).values())
            about_cache = _about_cache(self._caches, settings)
        except UnknownCache as reason:
            self._caches, about_cache = None, f"The size of the KV cache is unknown: {reason}."
        self.quant = mix_name or quant or self._commonest_type()
        self.layers = max(settings.layers, 1)
        self.vocab_size = self._head.shape[0] if self._head else settings.size("vocabulary")
        self.trained_context = settings.trained_context
        self.assumptions = (*self._about_weights(), about_cache)

    def sizes(self, position: int) -> ModelBytes[int | None]:
        """What it stores, and what the token at `position` reads."""
        stored = stored_experts = read = read_experts = cached = None
        if self._bytes:
            stored = sum(self._bytes.values())
            if self._routed or self._experts <= 1:
                stored_experts = sum(self._bytes[tensor] for tensor in self._routed)
        if stored_experts is not None and (self._knows_routing or not self._routed):
            read_experts = stored_experts * self._top_k // max(self._experts, 1)
            whole = (tensor for tensor in self._decoded if self._roles[tensor] != "embedding")
            always = set(whole).difference(self._routed)
            read = read_experts + sum(self._bytes[tensor] for tensor in always)
        if self._caches is not None:
            cached = _KV_VALUE_BYTES * sum(
                (keys + values) * min(position + 1, window or position + 1)
                for keys, values, window in self._caches
            )
        return ModelBytes(
            stored_bytes=stored,
            stored_expert_bytes=stored_experts,
            weight_bytes=read,
            expert_bytes=read_experts,
            kv_cache_bytes=cached,
        )

    def kv_bytes(self, context: int) -> int | None:
        """The size of its KV cache. As in the engine, a layer that is known to have a window keeps
        only a ring."""
        if self._caches is None:
            return None
        return _KV_VALUE_BYTES * sum(
            kept_positions(context, window if self._settings.lists_windows else 0) * (keys + values)
            for keys, values, window in self._caches
        )

    @property
    def _knows_routing(self) -> bool:
        return bool(self._routed) and 0 < self._top_k <= self._experts

    def _is_decoded(self, tensor: StoredTensor) -> bool:
        """Whether decoding reads the tensor. A layer beyond the last is one for drafting."""
        if self._settings.given.get("is_encoder_decoder") and "encoder." in tensor.name:
            return False
        layers = self._settings.layers or math.inf
        return not _NOT_DECODED.search(tensor.name) and _layer_of(tensor) < layers

    def _find_head(self) -> StoredTensor | None:
        """The output head. A tied one is the embedding, which is then read whole. Beside that, a
        model may have smaller or larger tables, such as one with a vector for each layer."""
        heads = [tensor for tensor in self._decoded if self._roles[tensor] == "head"]
        tables = [tensor for tensor in self._decoded if self._roles[tensor] == "embedding"]
        tables.sort(key=lambda table: table.shape[-1] != self._settings.size("width"))
        return next(iter(heads or tables), None)

    def _key_rows(self) -> dict[int, int]:
        """The rows of each layer's key matrix, unless another tool's packing hides its shape."""
        keys = (tensor for tensor in self._decoded if self._roles[tensor] == "key")
        plain = (key for key in keys if key.name.endswith(".weight") and self._is_unpacked(key))
        return {_layer_of(key): key.shape[0] for key in plain}

    def _is_unpacked(self, tensor: StoredTensor) -> bool:
        return self._is_gguf or tensor.type in _FLOAT_TYPES or tensor.type.startswith("F8")

    def _head_format(self, head: StoredTensor) -> str | None:
        """The format to which `load` would round the head. None leaves it as it is stored."""
        if self._head_quant:
            return self._head_quant
        if self._quant in QUANTS and (spared := default_head_quant(self._quant)):
            return None if self._is_gguf and head.type not in _FLOAT_TYPES else spared
        return self._quant

    def _size_bytes(self, tensor: StoredTensor) -> int:
        role = self._roles[tensor]
        quant = self._head_format(tensor) if role == "head" else self._quant
        routed = bool(_EXPERT.search(tensor.name))
        if routed and self._expert_quant:
            quant = self._expert_quant
        if quant is None or role in ("vector", "router"):
            return tensor.size_bytes
        require(
            self._is_unpacked(tensor),
            f"{tensor.name!r} is packed as {tensor.type} by another tool, so its size in {quant} "
            "is unknown. Leave quant out, or give the original model.",
        )
        *rows, columns = tensor.shape
        is_mixed = quant not in QUANTS
        if self._mix and is_mixed:
            quant = self._mix.quant_of(role, _layer_of(tensor), columns, routed=routed)
        stored = QUANTS[quant_for_columns(columns, quant)]
        size_bytes = math.prod(rows) * stored.row_bytes(round_up(columns, BLOCK) // BLOCK)
        is_quantised = self._is_gguf and tensor.type not in _FLOAT_TYPES
        if is_mixed and is_quantised and not stored.is_float:  # a mix makes no such matrix larger
            return min(size_bytes, tensor.size_bytes)
        return size_bytes

    def _commonest_type(self) -> str:
        def weight(tensor: StoredTensor) -> int:
            return 0 if self._roles[tensor] in ("head", "embedding") else tensor.size_bytes

        return f"mostly {max(self._roles, key=weight).type}" if self._roles else "its own format"

    def _about_weights(self) -> list[str]:
        if not self._bytes:
            return [WITHOUT_TENSORS]
        formats = "The weights are counted as the files store them."
        if self._quant:
            head = self._head and (self._head_format(self._head) or self._head.type)
            formats = (
                f"The matrices are counted in {self.quant}, and the output head in "
                f"{head or self.quant}."
            )
        if self._expert_quant:
            formats += f" But the experts are counted in {self._expert_quant}."
        if self._knows_routing:
            reads = (
                f"A token reads {self._top_k} of each {self._experts} experts, and all the other "
                "weights of the text model."
            )
        elif self._routed:
            reads = "The speed is unknown: we cannot tell how many experts a token chooses."
        elif self._experts > 1:
            reads = "The speed is unknown: we cannot tell which tensors are its experts."
        else:
            reads = "A token reads all the text model's weights, but only one row of the embedding."
        return [formats, reads]


def _role(tensor: StoredTensor) -> str:
    if len(tensor.shape) < 2 or tensor.shape[-1] < BLOCK or tensor.name.endswith("bias"):
        return "vector"
    return next((role for role, name in _ROLES.items() if re.search(name, tensor.name)), "other")


def _layer_of(tensor: StoredTensor) -> int:
    """The first number in its name, or 0."""
    number = re.search(r"\.(\d{1,9})\.", tensor.name)
    return int(number[1]) if number else 0


def _about_cache(caches: list[LayerCache], settings: HeaderSettings) -> str:
    sentences = ["It has no KV cache, because none of its layers attends."]
    if caches:
        values = sum(cache.keys + cache.values for cache in caches)
        sentences = [
            f"In the KV cache, {len(caches)} of its {settings.layers} layers together keep "
            f"{values:,} values for every position, in 16 bits."
        ]
    if any(cache.window for cache in caches):
        sentences.append(
            "A layer with a sliding window keeps little more than that window."
            if settings.lists_windows
            else "Which layers have its sliding window is unknown. So that size is an upper limit, "
            "with no window, and the speed is one too, with a window in every layer."
        )
    if settings.is_recurrent and len(caches) < max(settings.layers, 1):
        sentences.append(
            "The state of its recurrent layers does not grow with the context. Its size is "
            "unknown, and is not counted."
        )
    return " ".join(sentences)
