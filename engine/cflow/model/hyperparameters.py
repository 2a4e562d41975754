"""The sizes and choices that a wiring reads. A `ModelSpec` adds the wiring and its graph."""

from dataclasses import dataclass, field, fields
from typing import Any

from cflow.errors import check_choice, check_int, check_number, require, use_plain_numbers
from cflow.model.nodes import MAX_WIDTH
from cflow.model.versions import since_version_2

ROUTINGS = ("post_dense", "pre_dense", "layer_input")
MAX_LAYERS = 1024
PerLayer = int | tuple[int, ...]  # one number for all layers, or a number for each
PER_LAYER_KNOBS = ("dense_delay", "expert_delay", "top_k", "on_time_experts")
MODEL_KNOBS = (*PER_LAYER_KNOBS, "skip_layers", "routing", "wiring")  # they keep a model's weights


@dataclass(frozen=True, kw_only=True)
class Hyperparameters:
    name: str = "custom"
    width: int
    layers: int
    vocab_size: int
    heads: int
    dense_width: int  # 0 for no dense FFN
    experts: int = 0
    expert_width: int = 0
    top_k: PerLayer = 0
    dense_delay: PerLayer = 0
    expert_delay: PerLayer = 0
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

    # So many of the strongest chosen experts ignore expert_delay.
    on_time_experts: int | tuple[int, ...] = since_version_2(0)
    skip_layers: tuple[int, ...] = since_version_2(())  # the layers that are left out

    # A wiring has to apply these two itself. `Net` applies those that follow them.
    residual_scale: float = since_version_2(1.0)  # of what a block adds to the residual stream
    post_norms: bool = since_version_2(False)  # a norm after attention and after the dense FFN

    embedding_scale: float = since_version_2(1.0)
    logit_scale: float = since_version_2(1.0)
    score_scale: float | None = since_version_2(None)  # of q · k. None: 1 / sqrt(head_dim)
    learned_positions: int = since_version_2(0)  # how many; they are added to the embedding
    rope_gain: float = since_version_2(1.0)  # of RoPE's cosines and sines, as in YaRN
    max_context: int | None = since_version_2(None)  # past this, its RoPE would be another
    nope_layers: tuple[int, ...] = since_version_2(())  # the layers without RoPE
    global_layers: tuple[int, ...] = since_version_2(())  # the layers without the window
    # If it is given, the other layers use this theta, with no rope_scaling and no rope_gain.
    local_rope_theta: float | None = since_version_2(None)

    # How many positions the weights were trained on, if that is known. It changes no logit.
    trained_context: int | None = field(default=None, compare=False, metadata={"version": 3})

    def __post_init__(self) -> None:
        use_plain_numbers(self)
        require(isinstance(self.name, str), f"name must be a string, not {self.name!r}.")
        check_int("layers", self.layers, 1, MAX_LAYERS)
        for key in ("width", "vocab_size", "heads"):
            check_int(key, getattr(self, key), 1, MAX_WIDTH)
        for key in ("dense_width", "experts", "expert_width"):
            check_int(key, getattr(self, key), 0, MAX_WIDTH)
        if self.trained_context is not None:
            check_int("trained_context", self.trained_context, 1)
        for key in ("kv_heads", "head_dim"):
            if getattr(self, key) is not None:
                check_int(key, getattr(self, key), 1, MAX_WIDTH)
        for key in ("dense_delay", "expert_delay"):
            self._check_per_layer(key, 0, self.layers, "the number of layers")
        self._check_per_layer("on_time_experts", 0, self.experts, "the number of experts")
        skipped = _listed(self.skip_layers)
        require(isinstance(skipped, list), "skip_layers must be a list of layers' numbers.")
        numbers = {check_int("Each of skip_layers", n, 0, self.layers - 1) for n in skipped}
        object.__setattr__(self, "skip_layers", tuple(sorted(numbers)))
        check_choice("routing", self.routing, ROUTINGS)
        for key in ("tied_head", "post_norms"):
            check_choice(key, getattr(self, key), (True, False))
        check_number("residual_scale", self.residual_scale, 0, 1e30, above=True)
        for key in ("nope_layers", "global_layers"):
            layers = getattr(self, key)
            require(isinstance(layers, tuple | list), f"{key} must be a tuple of layers' numbers.")
            layers = tuple(check_int(f"Each of {key}", layer, 0, MAX_LAYERS) for layer in layers)
            object.__setattr__(self, key, layers)
        if self.experts:
            self._check_per_layer("top_k", 1, self.experts, "the number of experts")
            check_int("expert_width", self.expert_width, 1)
        else:
            self._check_per_layer("top_k", 0, MAX_WIDTH)
        require(
            self.head_dim or self.width % self.heads == 0,
            f"A width of {self.width} cannot be split among {self.heads} heads. "
            "Choose heads that divides width, or set head_dim.",
        )

    def _check_per_layer(self, key: str, low: int, high: int, why: str = "") -> None:
        """A list whose numbers are all the same becomes that number, and so the same spec."""
        given = _listed(getattr(self, key))
        if not isinstance(given, list):
            object.__setattr__(self, key, check_int(key, given, low, high, why))
            return
        require(
            len(given) == self.layers,
            f"{key} has {len(given)} numbers, but there are {self.layers} layers. Give one number "
            "for each layer, or a single number for all.",
        )
        numbers = tuple(check_int(f"{key}[{n}]", v, low, high, why) for n, v in enumerate(given))
        object.__setattr__(self, key, numbers if len(set(numbers)) > 1 else numbers[0])


def _listed(value: Any) -> Any:
    """Tuples, ranges and arrays become lists."""
    if isinstance(value, tuple | range):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else value


def per_layer(spec: Hyperparameters, knob: str) -> tuple[int, ...]:
    """One of PER_LAYER_KNOBS, with a number for each layer."""
    value = getattr(spec, knob)
    return value if isinstance(value, tuple) else (value,) * spec.layers


def settings_of(spec: Hyperparameters) -> dict[str, Any]:
    """Every field but the wiring and the graph."""
    return {each.name: getattr(spec, each.name) for each in fields(Hyperparameters)}


def head_dim_of(spec: Hyperparameters) -> int:
    return spec.head_dim or spec.width // spec.heads
