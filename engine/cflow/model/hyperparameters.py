"""The sizes and choices that a wiring reads. A `ModelSpec` adds the wiring and its graph."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Annotated, Any

from cflow.blocks.kinds import MIXERS
from cflow.errors import check_choice, check_int, check_number, require
from cflow.fields import Meta, PositiveInt, check_fields
from cflow.model.nodes import MAX_WIDTH, Scale, Size, SizeOrZero
from cflow.model.versions import added_later

ROUTINGS = ("post_dense", "pre_dense", "layer_input")
MAX_LAYERS = 1024
Layers = tuple[Annotated[int, Meta(ge=0, le=MAX_LAYERS)], ...]  # some layers' numbers
PerLayer = int | tuple[int, ...]  # one number for all layers, or a number for each
PER_LAYER_KNOBS = ("dense_delay", "expert_delay", "top_k", "on_time_experts")  # whole numbers
LISTED_KNOBS = (*PER_LAYER_KNOBS, "cache_bias")  # all that may have a number for each layer
# These keep a model's weights.
MODEL_KNOBS = (*LISTED_KNOBS, "cached_experts", "skip_layers", "routing", "wiring")
# Only a block that takes one of these checks it. Stored files have odd values in unused ones.
_FOR_BLOCKS = frozenset(
    "renormalise activation norm norm_eps rope_theta rope_dims rope_scaling qk_norm window "  # noqa: SIM905
    "qkv_bias out_bias dense_bias ternary scan_state embedding_scale logit_scale score_scale "
    "learned_positions rope_gain max_context local_rope_theta logit_cap".split()
)


@dataclass(frozen=True, kw_only=True)
class Hyperparameters:
    """A spec's fields. A block takes those that have the names of its own, and checks them."""

    name: str = "custom"
    width: Size
    layers: Annotated[int, Meta(ge=1, le=MAX_LAYERS)]
    vocab_size: Size
    heads: Size
    dense_width: SizeOrZero  # 0 for no dense FFN
    experts: SizeOrZero = 0
    expert_width: SizeOrZero = 0
    top_k: PerLayer = 0
    dense_delay: PerLayer = 0
    expert_delay: PerLayer = 0
    routing: str = "post_dense"
    renormalise: bool = True
    activation: str = "geglu"
    norm: str = "rms"
    norm_eps: float = 1e-5
    kv_heads: Size | None = None  # None: as many as heads
    head_dim: Size | None = None  # None: width / heads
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

    # So many of the strongest chosen experts ignore expert_delay.
    on_time_experts: PerLayer = added_later(0)
    skip_layers: tuple[int, ...] = added_later(())  # the layers that are left out
    # The router's bonus for cached experts, and how many of a layer's experts count as cached.
    cache_bias: float | tuple[float, ...] = added_later(0.0)
    cached_experts: Size | None = added_later(None)  # None: half of them

    # A wiring has to apply these six itself. `Net` applies those that follow them.
    layer_kinds: tuple[str, ...] = added_later(())  # each layer's mixer. Empty: the wiring's choice
    residual_scale: Scale = added_later(1.0)  # of what a block adds to the residual stream
    post_norms: bool = added_later(False)  # a norm after attention and after the dense FFN
    # If it is not 0, so many first layers have only the dense FFN, and the others only experts.
    dense_layers: SizeOrZero = added_later(0)
    layer_scalars: bool = added_later(False)  # a learned number multiplies each layer's result
    layer_embedding_width: SizeOrZero = added_later(0)  # of each layer's own embedding of the token

    pre_norms: bool = added_later(True)  # a norm before each sublayer
    embedding_scale: float = added_later(1.0)
    logit_scale: float = added_later(1.0)
    logit_cap: float | None = added_later(None)  # logits become cap * tanh(logits / cap)
    dense_widths: tuple[Size, ...] = added_later(())  # each layer's. Empty: all have dense_width
    score_scale: float | None = added_later(None)  # of q · k. None: 1 / sqrt(head_dim)
    learned_positions: int = added_later(0)  # how many; they are added to the embedding
    rope_gain: float = added_later(1.0)  # of RoPE's cosines and sines, as in YaRN
    max_context: int | None = added_later(None)  # past this, its RoPE would be another
    nope_layers: Layers = added_later(())  # the layers without RoPE
    global_layers: Layers = added_later(())  # the layers without the window
    # If it is given, the other layers use this theta, with no rope_scaling and no rope_gain.
    local_rope_theta: float | None = added_later(None)
    global_head_dim: Size | None = added_later(None)  # None: as in the other layers
    global_kv_heads: Size | None = added_later(None)
    global_keys_as_values: bool = added_later(False)  # the global layers have no value matrix
    shared_kv_layers: SizeOrZero = added_later(0)  # the last so many read an earlier KV cache
    value_norm: bool = added_later(False)  # these five are explained in blocks/attention/node.py
    output_gate: bool = added_later(False)
    sinks: bool = added_later(False)
    query_growth: float = added_later(0.0)
    query_growth_positions: int = added_later(1)
    conv_taps: int = added_later(3)  # of a short convolution, and of a DeltaNet's
    conv_bias: bool = added_later(False)
    delta_key_heads: Size | None = added_later(None)  # of a DeltaNet. None: as many as heads
    delta_value_heads: Size | None = added_later(None)  # None: as many as key heads
    delta_key_dim: Size | None = added_later(None)  # None, here and next: head_dim
    delta_value_dim: Size | None = added_later(None)
    delta_heads_alternate: bool = added_later(False)  # value heads use key heads 0, 1, 0, 1

    # The variants of a mixture. blocks/experts/node.py gives their equations.
    router_function: str = added_later("softmax")  # or "sigmoid"
    router_norm: bool = added_later(False)  # the router has a norm of its own
    router_bias: bool = added_later(False)
    choice_bias: bool = added_later(False)  # a bias that changes the choice, but not the shares
    routed_scale: Scale = added_later(1.0)  # of every expert's share
    expert_scales: bool = added_later(False)  # a learned scale for each expert's share
    expert_bias: bool = added_later(False)
    shared_expert: bool = added_later(False)  # the dense FFN has a gate, and the experts' norm

    # How many positions the weights were trained on, if that is known. It changes no logit.
    trained_context: PositiveInt | None = added_later(None, compare=False)

    def __post_init__(self) -> None:
        for key in (*LISTED_KNOBS, "skip_layers"):
            object.__setattr__(self, key, _listed(getattr(self, key)))
        check_fields(self, unchecked=_FOR_BLOCKS)
        for key in ("dense_delay", "expert_delay"):
            self._check_per_layer(key, 0, self.layers, "the number of layers")
        self._check_per_layer("on_time_experts", 0, self.experts, "the number of experts")
        self._check_each("cache_bias", lambda name, value: check_number(name, value, 0, 1))
        skipped = {
            check_int("Each of skip_layers", n, 0, self.layers - 1) for n in self.skip_layers
        }
        object.__setattr__(self, "skip_layers", tuple(sorted(skipped)))
        check_choice("routing", self.routing, ROUTINGS)
        require(
            len(self.layer_kinds) in (0, self.layers),
            f"layer_kinds names {len(self.layer_kinds)} kinds, but there are {self.layers} layers. "
            "Give one for each layer.",
        )
        for kind in self.layer_kinds:
            check_choice("Each of layer_kinds", kind, MIXERS)
        require(
            not self.dense_widths
            or (len(self.dense_widths), self.dense_widths[0]) == (self.layers, self.dense_width),
            f"dense_widths must have a number for each of the {self.layers} layers, and start with "
            f"dense_width, {self.dense_width}. Change it too, or set dense_widths=().",
        )
        check_int("dense_layers", self.dense_layers, 0, self.layers, "the number of layers")
        require(
            not self.dense_layers or (self.dense_width and self.experts),
            "dense_layers divides the layers between a dense FFN and experts, so it needs both. "
            "Set dense_width and experts, or dense_layers=0.",
        )
        if self.experts:
            self._check_per_layer("top_k", 1, self.experts, "the number of experts")
            check_int("expert_width", self.expert_width, 1)
            cached = self.cached_experts or 1
            check_int("cached_experts", cached, 1, self.experts, "the number of experts")
        else:
            self._check_per_layer("top_k", 0, MAX_WIDTH)
        require(
            not self.shared_expert or (self.experts and self.dense_width and not self.dense_layers),
            "A shared expert is a dense FFN beside the experts of each layer. Give a dense_width "
            "and experts, and no dense_layers.",
        )
        require(
            self.head_dim or self.width % self.heads == 0,
            f"A width of {self.width} cannot be split among {self.heads} heads. "
            "Choose heads that divides width, or set head_dim.",
        )

    def _check_per_layer(self, key: str, low: int, high: int, why: str = "") -> None:
        self._check_each(key, lambda name, value: check_int(name, value, low, high, why))

    def _check_each(self, key: str, check: Callable[[str, object], float]) -> None:
        """A list whose numbers are all the same becomes that number, and so the same spec."""
        given = getattr(self, key)
        if not isinstance(given, tuple):
            object.__setattr__(self, key, check(key, given))
            return
        require(
            len(given) == self.layers,
            f"{key} has {len(given)} numbers, but there are {self.layers} layers. Give one number "
            "for each layer, or a single number for all.",
        )
        numbers = tuple(check(f"{key}[{n}]", v) for n, v in enumerate(given))
        object.__setattr__(self, key, numbers if len(set(numbers)) > 1 else numbers[0])


def _listed(value: Any) -> Any:
    """Ranges and arrays become lists."""
    if isinstance(value, range):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else value


def per_layer(spec: Hyperparameters, knob: str) -> tuple[Any, ...]:
    """One of LISTED_KNOBS, with a number for each layer."""
    value = getattr(spec, knob)
    return value if isinstance(value, tuple) else (value,) * spec.layers


def settings_of(spec: Hyperparameters) -> dict[str, Any]:
    """Every field but the wiring and the graph."""
    return {each.name: getattr(spec, each.name) for each in fields(Hyperparameters)}


def head_dim_of(spec: Hyperparameters) -> int:
    return spec.head_dim or spec.width // spec.heads


def has_dense(spec: Hyperparameters, layer: int) -> bool:
    return layer < spec.dense_layers if spec.dense_layers else spec.dense_width > 0


def has_experts(spec: Hyperparameters, layer: int) -> bool:
    return spec.experts > 0 and layer >= spec.dense_layers
