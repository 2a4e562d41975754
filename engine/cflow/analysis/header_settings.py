"""What the settings in a header say about a model of any family, above all about its KV cache.

Each family has its own names for the same sizes, and its own way to say which layers attend. Only
the ways that are listed here are read. Where a model shows signs of another, its cache is unknown.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from cflow.errors import brief, check_int
from cflow.formats.headers import Headers
from cflow.model.hyperparameters import MAX_LAYERS

# What each size is called: in GGUF, after the architecture's name, and then in configs.
_KEYS = {
    "layers": ("block_count", "num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "draft_layers": ("nextn_predict_layers",),  # GGUF counts them among the layers
    "shared_layers": ("attention.shared_kv_layers", "num_kv_shared_layers"),
    "width": ("embedding_length", "hidden_size", "n_embd", "d_model"),
    "vocabulary": ("vocab_size",),
    "heads": ("attention.head_count", "num_attention_heads", "n_head", "n_heads", "num_heads"),
    "kv_heads": (
        "attention.head_count_kv",
        "num_key_value_heads",
        "multi_query_group_num",
        "num_kv_heads",
    ),
    "key_dim": ("attention.key_length", "head_dim", "attention_head_dim", "kv_channels"),
    "value_dim": ("attention.value_length", "v_head_dim"),
    # Gemma 4 has two sizes of head. GGUF marks the windowed layers' as special, and a config those
    # of the global layers, which attend to the whole context.
    "windowed_key_dim": ("attention.key_length_swa",),
    "windowed_value_dim": ("attention.value_length_swa",),
    "global_key_dim": ("global_head_dim",),
    "global_kv_heads": ("num_global_key_value_heads",),
    "window": ("attention.sliding_window", "sliding_window"),
    "latent_dim": ("attention.kv_lora_rank", "kv_lora_rank"),
    "rope_dim": ("rope.dimension_count", "qk_rope_head_dim"),
    "attention_interval": ("full_attention_interval",),
    "experts": ("expert_count", "num_local_experts", "num_experts", "n_routed_experts"),
    "top_k": ("expert_used_count", "num_experts_per_tok", "experts_per_token", "top_k_experts"),
    "context": ("context_length", "max_position_embeddings", "n_positions", "max_seq_len"),
}
# Whether a layer attends, by its name in layer_types or its letter in hybrid_override_pattern.
_ATTENDS = {
    **dict.fromkeys(("attention", "full_attention", "*"), True),
    **dict.fromkeys(("sliding_attention", "chunked_attention"), True),
    **dict.fromkeys(("linear_attention", "mamba", "conv", "mlp", "moe", "M", "-", "E"), False),
}
# Keys that only a model with recurrent layers has, and keys that change the cache in other ways.
_RECURRENT = re.compile(
    r"(^|[._])(ssm|mamba|(short)?conv|wkv|kda|lru)([._]|$)|linear_(attn|key)|state_size|d_state"
)
_NOT_READ = re.compile(
    r"is_encoder_decoder|cross_attention_layers|per_layer_config|block_configs|attn_type_list"
    r"|index_head_dim|indexer|^swa_"
)
_MAX_SIZE = 1 << 40  # far beyond any model, and products of such sizes still fit a float


class UnknownCache(Exception):
    """The header does not prove the size of the KV cache. The message says what is lacking."""


class LayerCache(NamedTuple):
    """What one layer adds to the KV cache for each position."""

    keys: int  # so many numbers, in all its KV heads. A latent vector counts as a key
    values: int
    window: int  # the most positions that a token reads, or 0 for all of them


class HeaderSettings:
    """A GGUF file's settings or a config's, by our own names."""

    def __init__(self, headers: Headers) -> None:
        given = headers.settings
        prefix = f"{given.get('general.architecture')}."
        self.given = {key.removeprefix(prefix): value for key, value in given.items()}
        self.given |= given.get("text_config") or {}  # of a model that also takes pictures
        stated = check_int("The number of layers", self.size("layers"), 0, MAX_LAYERS)
        self.layers = max(stated - self.size("draft_layers"), 0)

    def value(self, name: str) -> Any:
        """The setting as it is written, or None."""
        return next((self.given[k] for k in _KEYS[name] if self.given.get(k) is not None), None)

    def size(self, name: str, layer: int | None = None) -> int:
        """A size, or 0 if it is not given. Of a list, it is that layer's, or else the largest."""
        value = self.value(name) or 0
        values = value if isinstance(value, list) else [value]
        sizes = [check_int(f"The number for {name}", number, 0, _MAX_SIZE) for number in values]
        return sizes[layer] if layer is not None and isinstance(value, list) else max(sizes)

    def key_like(self, pattern: re.Pattern[str]) -> str | None:
        """The first key that matches and is not switched off."""
        return next((key for key, on in self.given.items() if on and pattern.search(key)), None)

    @property
    def is_recurrent(self) -> bool:
        return self.key_like(_RECURRENT) is not None

    @property
    def lists_windows(self) -> bool:
        """Whether it says which layers have the window. Many families leave that to their code."""
        keys = "layer_types", "attention.sliding_window_pattern"
        return any(isinstance(self.given.get(key), list) for key in keys)

    @property
    def trained_context(self) -> int | None:
        """The trained length. YaRN stretches it, though authors often leave the stated one."""
        given, stated = self.given, self.size("context")
        rope = given.get("rope_parameters") or given.get("rope_scaling") or {}
        if "yarn" in (rope.get("rope_type"), rope.get("type"), given.get("rope.scaling.type")):
            original = rope.get("original_max_position_embeddings")
            original = original or given.get("rope.scaling.original_context_length") or stated
            factor = rope.get("factor") or given.get("rope.scaling.factor") or 1
            stated = max(stated, round(original * factor))
        return stated or None


def layer_caches(settings: HeaderSettings, key_rows: Mapping[int, int]) -> dict[int, LayerCache]:
    """The cache of each layer that has one of its own. Raises UnknownCache.

    `key_rows` gives the rows of the key matrices in the header, by layer. If there are any, they
    must agree with the settings. That catches a family whose own keys we have overlooked.
    """
    if key := settings.key_like(_NOT_READ):
        raise UnknownCache(f"its setting {brief(key)} is not understood")
    if not settings.size("heads"):
        if settings.is_recurrent or settings.value("heads") is not None:
            return {}
        raise UnknownCache("its settings give no number of heads")
    if not settings.layers:
        raise UnknownCache("its settings give no number of layers")
    for name in _KEYS:
        if isinstance(value := settings.value(name), list):
            _per_layer(settings, name, value)
    attends, windowed = _attending(settings), _windowed(settings)
    own = range(settings.layers - settings.size("shared_layers"))  # the rest read earlier caches
    caches = {n: _layer_cache(settings, n, windowed[n]) for n in own if attends[n]}
    caches = {layer: cache for layer, cache in caches.items() if cache.keys}
    if key_rows and any(key_rows.get(layer) != cache.keys for layer, cache in caches.items()):
        raise UnknownCache("its key matrices are not those that its settings describe")
    return caches


def _per_layer(settings: HeaderSettings, name: str, values: Any) -> list[Any]:
    if not isinstance(values, list | str) or len(values) < settings.layers:
        raise UnknownCache(f"its settings do not give the {name} of every layer")
    return list(values[: settings.layers])


def _attending(settings: HeaderSettings) -> list[bool]:
    """Whether each layer attends. In a hybrid, the others are recurrent or only FFNs."""
    given, layers = settings.given, range(settings.layers)
    if kinds := given.get("layer_types") or given.get("hybrid_override_pattern"):
        kinds = [str(kind) for kind in _per_layer(settings, "kind", kinds)]
        if strange := set(kinds) - _ATTENDS.keys():
            raise UnknownCache(f"it has layers of the kind {brief(min(strange))}")
        return [_ATTENDS[kind] for kind in kinds]
    if isinstance(listed := given.get("full_attn_idxs"), list):
        return [layer in listed for layer in layers]
    interval = settings.size("attention_interval")
    if interval and (settings.is_recurrent or not settings.size("window")):
        return [(layer + 1) % interval == 0 for layer in layers]
    if not settings.is_recurrent or isinstance(settings.value("kv_heads"), list):
        return [True for _ in layers]  # a list gives 0 KV heads to a layer that does not attend
    raise UnknownCache("it has recurrent layers, and we cannot tell which of the layers attend")


def _windowed(settings: HeaderSettings) -> list[bool]:
    """Whether each layer may have a window. Unless they are listed, any layer may."""
    given = settings.given
    if kinds := given.get("layer_types"):
        return [kind == "sliding_attention" for kind in kinds]
    if isinstance(pattern := given.get("attention.sliding_window_pattern"), list):
        return [bool(slides) for slides in _per_layer(settings, "window", pattern)]
    differs = settings.size("windowed_key_dim") not in (0, settings.size("key_dim"))
    if differs or settings.size("global_key_dim") or settings.size("global_kv_heads"):
        raise UnknownCache("it has two sizes of head, and we cannot tell which layers have which")
    return [given.get("use_sliding_window") is not False] * settings.layers


def _layer_cache(settings: HeaderSettings, layer: int, is_windowed: bool) -> LayerCache:
    def size(name: str) -> int:
        special = f"windowed_{name}" if is_windowed else f"global_{name}"
        is_special = special in _KEYS and settings.value(special)
        return settings.size(special if is_special else name, layer)

    window = size("window") if is_windowed else 0
    kv_heads = size("kv_heads") if settings.size("kv_heads") else size("heads")
    if settings.given.get("multi_query") and not settings.given.get("new_decoder_architecture"):
        kv_heads = 1
    if latent := size("latent_dim"):  # all heads make their keys and values from one vector
        return LayerCache(latent + size("rope_dim") if kv_heads else 0, 0, window)
    key_dim = size("key_dim") or size("width") // settings.size("heads")
    if not key_dim:
        raise UnknownCache("its settings give no size of a head")
    return LayerCache(kv_heads * key_dim, kv_heads * (size("value_dim") or key_dim), window)
