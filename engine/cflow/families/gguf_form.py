"""`GgufForm`: how a family's GGUF files differ from Llama's, as llama.cpp writes and reads them."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any

from cflow.errors import check_int, require
from cflow.model.hyperparameters import MAX_LAYERS
from cflow.model.spec import ModelSpec

Setting = Callable[..., Any]  # (a key, and perhaps a default) -> its value in a file's header
Fields = dict[str, Any]

# Our tensors that files often store as one
QKV = ("attention.query", "attention.key", "attention.value")
EXPERTS_GATE_UP = ("experts.gate", "experts.up")
# Of our tensors that have the same stored name, each one's rows follow those of the one before.
FUSED_QKV = dict.fromkeys(QKV, "attn_qkv")
FUSED_EXPERTS = dict.fromkeys(EXPERTS_GATE_UP, "ffn_gate_up_exps")
# Each holds a divisor for every RoPE frequency. LongRoPE's second is for past the original context.
LONGROPE_TENSORS = ("rope_factors_short.weight", "rope_factors_long.weight")
ROPE_TENSORS = ("rope_freqs.weight", *LONGROPE_TENSORS)


@dataclass(frozen=True, kw_only=True)
class GgufForm:
    """How to read and write one architecture's GGUF. Whatever is left out is Llama's."""

    architecture: str  # the file's general.architecture
    # From the keys after "architecture." to the fields of the spec that the common ones leave open.
    settings: Callable[[Setting], Fields] = lambda setting: {}
    # Keys that `settings` implements, of those that are refused if they are set or differ by layer.
    own_keys: tuple[str, ...] = ()
    # From the names of the stored tensors and the fields so far, to fields that no key records.
    shown_by_tensors: Callable[[Container[str], Fields], Fields] = lambda stored, fields: {}
    # Values for keys that a file leaves out, where they are not those of other architectures.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # The way back, for export: the keys that `settings` reads, from a spec.
    keys: Callable[[ModelSpec], Fields] = lambda spec: {}
    # Our tensor's name, without its layer -> its stored name, if that is not Llama's.
    names: Mapping[str, str] = field(default_factory=dict)
    # The same for stored names that are complete, so that no ".weight" or ".bias" is added.
    whole_names: Mapping[str, str] = field(default_factory=dict)
    # The same as `names`, for what other versions of the converter write. These are only read.
    other_names: Mapping[str, str] = field(default_factory=dict)
    # A stored name whose parts take turns, a head at a time -> the spec's field that counts those.
    turns: Mapping[str, str] = field(default_factory=dict)
    # Whether llama.cpp's RoPE turns neighbours here. Ours pairs the two halves of a head, so the
    # converter has then interleaved the halves of each head's queries and keys.
    interleaved: bool = False
    rope_tensors: tuple[str, ...] = ()  # those that llama.cpp reads
    # Whether a file without a head uses the embedding in its place, or else is incomplete.
    may_tie: bool = True
    # Whether llama.cpp reads the biases of attention's output and of the dense FFN.
    all_biases: bool = False
    # Whether it runs the FFN as experts: "never", "always" or "either".
    experts: str = "never"
    # In a hybrid, the kind of mixer in those layers for which the file lists 0 KV heads.
    other_mixer: str | None = None


def layers_in(setting: Setting) -> range:
    """The model's layers. A file may have more after them, which guess the token after the next."""
    blocks = check_int("block_count", setting("block_count"), 1, MAX_LAYERS)
    extra = check_int("nextn_predict_layers", setting("nextn_predict_layers", 0), 0, blocks - 1)
    return range(blocks - extra)


def window_fields(setting: Setting, period: int) -> Fields:
    """The window, and the layers without it. The file lists the layers that slide, or else says
    that the last of every `period` does not."""
    layers, window = layers_in(setting), setting("attention.sliding_window", 0) or None
    slides = setting("attention.sliding_window_pattern", period)
    if not isinstance(slides, list):
        slides = [slides == 0 or (layer + 1) % slides > 0 for layer in layers]
    require(len(slides) >= len(layers), "attention.sliding_window_pattern must list every layer.")
    return {"window": window, "global_layers": tuple(n for n in layers if window and not slides[n])}


def window_keys(spec: ModelSpec) -> Fields:
    """The keys that `window_fields` reads."""
    slides = [bool(spec.window) and n not in spec.global_layers for n in range(spec.layers)]
    return {
        "attention.sliding_window": spec.window or 0,
        "attention.sliding_window_pattern": slides,
    }
