"""The sizes of a model that the engine cannot run, from the names and shapes in its headers.

There is no graph, and so no plan. Tensors are recognised by the names that most families use, and
the speed is that of a roofline: a token's bytes over the bandwidth, or its arithmetic.
"""

import math
import re
from dataclasses import dataclass
from typing import Any

from cflow.analysis import cost
from cflow.analysis.disk import distinct_experts
from cflow.analysis.expert_hits import Beliefs, ExpertHits
from cflow.analysis.mixes import Mix, mix_named
from cflow.analysis.placement import (
    OnDisk,
    Placement,
    about_prompt,
    placement_of,
    program_bytes,
    usable_bytes,
)
from cflow.errors import check_int, require
from cflow.formats.gguf.header import StoredTensor
from cflow.formats.headers import Headers
from cflow.host.machine import Machine
from cflow.host.memory import round_up
from cflow.model.hyperparameters import MAX_LAYERS
from cflow.quants.formats import BLOCK, QUANTS
from cflow.runtime.step_size import DISK_PROMPT_TOKENS, PROMPT_TOKENS
from cflow.weights.model import default_head_quant
from cflow.weights.sources import quant_for_columns

# What each size is called: in GGUF, after the architecture's name, and then in configs.
_KEYS = {
    "layers": ("block_count", "num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "width": ("embedding_length", "hidden_size", "n_embd", "d_model"),
    "heads": ("attention.head_count", "num_attention_heads", "n_head", "n_heads", "num_heads"),
    "kv_heads": (
        "attention.head_count_kv",
        "num_key_value_heads",
        "multi_query_group_num",
        "num_kv_heads",
    ),
    "key_dim": ("attention.key_length", "head_dim"),
    "value_dim": ("attention.value_length", "v_head_dim"),
    "latent_dim": ("attention.kv_lora_rank", "kv_lora_rank"),
    "rope_dim": ("rope.dimension_count", "qk_rope_head_dim"),
    "experts": ("expert_count", "num_local_experts", "num_experts", "n_routed_experts"),
    "top_k": ("expert_used_count", "num_experts_per_tok"),
    "context": ("context_length", "max_position_embeddings", "n_positions", "max_seq_len"),
}
_ROLES = {
    "embedding": r"token_embd|embed_tokens|\bwte\b|embed_in|word_embeddings\.|\.embeddings?\.w",
    "head": r"^output\.weight|lm_head|embed_out",
    "router": r"ffn_gate_inp|router|(mlp|moe)\.gate\.",
    "key": r"attn_k\.|k_proj",
    "value": r"attn_v\.|v_proj",
    "out": r"attn_output|o_proj",
    "down": r"ffn_down|down_proj|\bw2\b",
}
_EXPERT = re.compile(r"_exps\.|\.experts\.|moe\.(in|out)put_linear")
_FLOAT_TYPES = ("F32", "F16", "BF16")
_KV_VALUE_BYTES = 2


@dataclass(frozen=True, kw_only=True)
class Outline:
    quant: str
    weight_bytes: int
    expert_bytes: int  # those of weight_bytes that are routed experts
    chosen_share: float  # of the experts, for one token
    layers: int
    read_bytes: float  # of the weights, by one token
    multiplies: float  # by the weights, for one token
    head_multiplies: int  # those of them that a prompt needs only for its last token
    cached_values: int  # for one position, in all layers
    query_group: float  # query heads for each KV head
    vocab_size: int
    trained_context: int | None
    assumptions: tuple[str, ...]

    def place_in_ram(
        self, machine: Machine, context: int, prompt_tokens: int, threads: int
    ) -> Placement:
        speeds = machine.speeds
        assert speeds
        bandwidth = threads * cost.memory_rate(machine, self.weight_bytes, threads, threads)
        cores = threads * (speeds.crowded_core_share if threads > 1 else 1)
        rate = 1e9 * cost.kernel_gb_per_second(speeds, "q4_0", "int8", False)
        multiply_seconds = QUANTS["q4_0"].bytes_per_weight / rate / cores
        query_cost = 1 + (self.query_group - 1) * speeds.grouped_query_share
        attend_seconds = self.cached_values * query_cost * speeds.scan_seconds / cores

        def step_seconds(position: float) -> float:
            weights = self.multiplies * multiply_seconds, self.read_bytes / bandwidth
            cache = attend_seconds, _KV_VALUE_BYTES * self.cached_values / bandwidth
            return cost.overlapped(*weights) + position * cost.overlapped(*cache)

        layers = (self.multiplies - self.head_multiplies) * multiply_seconds
        prompt_seconds = cost.overlapped(
            cost.batch_cost(speeds, prompt_tokens) * layers,
            math.ceil(prompt_tokens / PROMPT_TOKENS) * self.read_bytes / bandwidth,
        )
        prompt_seconds += prompt_tokens**2 / 2 * attend_seconds
        return placement_of(
            machine,
            weight_bytes=self.weight_bytes,
            kv_bytes=_KV_VALUE_BYTES * self.cached_values * context,
            buffer_bytes=4 * PROMPT_TOKENS * self.vocab_size,
            program_bytes=program_bytes(self.vocab_size),
            tokens_per_second=1 / step_seconds(context),
            first_tokens_per_second=1 / step_seconds(1),
            first_token_seconds=prompt_seconds,
        )

    def place_on_disk(
        self,
        machine: Machine,
        context: int,
        prompt_tokens: int,
        threads: int,
        asked: dict[str, int],
        beliefs: Beliefs,
    ) -> OnDisk:
        """The time in RAM, plus the time to read the experts that the cache lacks."""
        require(
            not asked.get("lookahead") and not isinstance(beliefs.hit_rate, ExpertHits),
            "Lookahead and a measured routing can be predicted only for a model that the engine "
            "runs. Leave lookahead out, and give hit_rate as a number.",
        )
        assert machine.speeds
        in_ram = self.place_in_ram(machine, context, prompt_tokens, threads)
        layer_bytes = self.expert_bytes // self.layers  # a prompt may need all of a layer's experts
        spare = usable_bytes(machine) - (in_ram.total_bytes - self.expert_bytes + layer_bytes)
        cache_bytes = min(asked.get("expert_cache_bytes", max(spare, 0)), self.expert_bytes)
        rates = beliefs.rates(cache_bytes, self.expert_bytes, lookahead=False)
        all_seconds = self.expert_bytes / (1e9 * machine.speeds.disk_gb_per_second)
        waiting = all_seconds * self.chosen_share * (1 - rates.hit_rate)
        steps, rest = divmod(prompt_tokens, DISK_PROMPT_TOKENS)
        whole, last = (
            distinct_experts(1, self.chosen_share, n) for n in (DISK_PROMPT_TOKENS, rest)
        )
        first = whole if steps else last
        reads = first + (steps * whole + last - first) * (1 - cache_bytes / self.expert_bytes)
        placement = placement_of(
            machine,
            weight_bytes=self.weight_bytes - self.expert_bytes,
            kv_bytes=in_ram.kv_bytes,
            buffer_bytes=in_ram.buffer_bytes + layer_bytes + cache_bytes,
            program_bytes=in_ram.program_bytes,
            disk_bytes=self.expert_bytes,
            tokens_per_second=1 / (1 / in_ram.tokens_per_second + waiting),
            first_tokens_per_second=1 / (1 / in_ram.first_tokens_per_second + waiting),
            first_token_seconds=in_ram.first_token_seconds + reads * all_seconds,
        )
        return OnDisk(
            **vars(placement),
            expert_cache_bytes=cache_bytes,
            hit_rate=rates.hit_rate,
            engine_options={},
            assumptions=(*rates.assumptions, about_prompt(DISK_PROMPT_TOKENS)),
        )


def outline_of(headers: Headers, quant: str | None, head_quant: str | None) -> Outline:
    settings = _Settings(headers)
    # Older checkpoints store attention's causal mask, as a "bias" of four axes. It is no weight.
    tensors = [t for t in headers.tensors.values() if len(t.shape) < 4 or t.name[-4:] != "bias"]
    roles = {tensor.name: _role(tensor) for tensor in tensors}
    embeddings = [tensor for tensor in tensors if roles[tensor.name] == "embedding"]
    heads = [tensor for tensor in tensors if roles[tensor.name] == "head"] or embeddings[:1]
    roles |= {tensor.name: "head" for tensor in heads}  # a tied embedding is read whole
    experts, top_k = settings.size("experts"), settings.size("top_k")
    routed = {t.name for t in tensors if 0 < top_k <= experts and _EXPERT.search(t.name)}
    chosen_share = top_k / experts if routed else 0
    mix_name = mix_named(quant) if quant else None
    mix = Mix(mix_name, settings.size("layers"), experts) if mix_name else None

    def head_format(head: StoredTensor) -> str | None:
        """As `load` would round it. None leaves a head that is rounded already as it is."""
        if quant in QUANTS and (spared := default_head_quant(quant)):
            return None if headers.format == "gguf" and head.type not in _FLOAT_TYPES else spared
        return quant

    def size_bytes(tensor: StoredTensor) -> int:
        role = roles[tensor.name]
        own = head_quant or head_format(tensor) if role == "head" else quant
        if own is None or role in ("vector", "router"):
            return tensor.size_bytes
        require(
            headers.format == "gguf" or tensor.type in _FLOAT_TYPES or tensor.type[:2] == "F8",
            f"{tensor.name!r} is packed as {tensor.type} by another tool, so its size in {own} is "
            "unknown. Leave quant out, or give the original model.",
        )
        if mix and own not in QUANTS:
            layer = re.search(r"\.(\d+)\.", tensor.name)
            own = mix.quant_of(role, int(layer[1]) if layer else 0, tensor.shape[-1])
        blocks = round_up(tensor.shape[-1], BLOCK) // BLOCK
        stored = QUANTS[quant_for_columns(tensor.shape[-1], own)]
        return math.prod(tensor.shape[:-1]) * stored.row_bytes(blocks)

    def read_share(tensor: StoredTensor) -> float:
        return chosen_share if tensor.name in routed else roles[tensor.name] != "embedding"

    cached_values, query_group, about_cache = _kv_cache(settings)
    head_text = head_quant or (heads and (head_format(heads[0]) or heads[0].type)) or quant
    assumptions = [
        f"The matrices are counted in {mix_name or quant}, and the output head in {head_text}."
        if quant
        else "The weights are counted as the files store them.",
        about_cache,
        f"A token reads {top_k} of each {experts} experts, and all the other weights."
        if routed
        else "A token reads all the weights, except for the rest of the embedding table.",
        "The speeds are rough: they count only bytes and multiplications.",
    ]
    commonest = max(
        tensors, key=lambda t: 0 if roles[t.name] in ("head", "embedding") else t.size_bytes
    )
    return Outline(
        quant=mix_name or quant or f"mostly {commonest.type}",
        weight_bytes=sum(map(size_bytes, tensors)),
        expert_bytes=sum(size_bytes(tensor) for tensor in tensors if tensor.name in routed),
        chosen_share=chosen_share,
        layers=max(settings.size("layers"), 1),
        read_bytes=sum(read_share(tensor) * size_bytes(tensor) for tensor in tensors),
        multiplies=sum(read_share(tensor) * math.prod(tensor.shape) for tensor in tensors),
        head_multiplies=sum(math.prod(tensor.shape) for tensor in heads),
        cached_values=cached_values,
        query_group=query_group,
        vocab_size=heads[0].shape[0] if heads else 0,
        trained_context=_trained_context(settings),
        assumptions=tuple(assumptions),
    )


def _role(tensor: StoredTensor) -> str:
    if len(tensor.shape) < 2 or tensor.shape[-1] < BLOCK or tensor.name.endswith("bias"):
        return "vector"
    return next((role for role, name in _ROLES.items() if re.search(name, tensor.name)), "other")


class _Settings:
    """A GGUF file's settings or a config's, by our own names."""

    def __init__(self, headers: Headers) -> None:
        given = headers.settings
        prefix = f"{given.get('general.architecture')}."
        self.given = {key.removeprefix(prefix): value for key, value in given.items()}
        self.given |= given.get("text_config") or {}  # of a model that also takes pictures

    def _value(self, name: str) -> Any:
        return next((self.given[key] for key in _KEYS[name] if self.given.get(key) is not None), 0)

    def size(self, name: str) -> int:
        """0 if it is not given, and the largest if each layer has its own."""
        return max(self.per_layer(name, 1))

    def per_layer(self, name: str, layers: int) -> list[int]:
        value = self._value(name)
        values = value if isinstance(value, list) and value else [value] * layers
        return [check_int(f"The number for {name}", number, 0) for number in values]


def _trained_context(settings: _Settings) -> int | None:
    """YaRN stretches it, though authors often leave the stated length as it was."""
    given, stated = settings.given, settings.size("context")
    rope = given.get("rope_parameters") or given.get("rope_scaling") or {}
    if "yarn" in (rope.get("rope_type"), rope.get("type"), given.get("rope.scaling.type")):
        original = rope.get("original_max_position_embeddings")
        original = original or given.get("rope.scaling.original_context_length") or stated
        factor = rope.get("factor") or given.get("rope.scaling.factor") or 1
        stated = max(stated, round(original * factor))
    return stated or None


def _kv_cache(settings: _Settings) -> tuple[int, float, str]:
    """The values that one position adds, the query heads for each KV head, and what was assumed."""
    layers, heads = settings.size("layers"), settings.size("heads")
    key_dim = settings.size("key_dim") or settings.size("width") // max(heads, 1)
    if not (layers and heads and key_dim):
        return (
            0,
            1,
            "No KV cache is counted, because its settings describe no attention that we know.",
        )
    check_int("The number of layers", layers, 1, MAX_LAYERS)
    if latent := settings.size("latent_dim"):
        each = latent + settings.size("rope_dim")
        about = f"each of {layers} layers keeps one latent vector of {each} values"
        return layers * each, heads, f"In the KV cache, {about} for every position, in 16 bits."
    kv_heads = settings.per_layer("kv_heads" if settings.size("kv_heads") else "heads", layers)
    if settings.given.get("multi_query") and not settings.given.get("new_decoder_architecture"):
        kv_heads = [1] * layers
    if isinstance(kinds := settings.given.get("layer_types"), list):
        attends = ("attention" in str(kind) and "linear" not in str(kind) for kind in kinds)
        kv_heads = [count * has for count, has in zip(kv_heads, attends, strict=False)]
    each = key_dim + (settings.size("value_dim") or key_dim)
    sentence = (
        f"In the KV cache, {sum(map(bool, kv_heads))} layers keep {max(kv_heads)} KV heads of "
        f"{key_dim} dimensions for every position, in 16 bits. Sliding windows would need less."
    )
    return sum(kv_heads) * each, heads / max(*kv_heads, 1), sentence
