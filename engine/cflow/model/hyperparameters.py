"""The sizes and choices that a wiring reads. A `ModelSpec` adds the wiring and its graph."""

from dataclasses import dataclass, fields
from typing import Any

from cflow.errors import check_choice, check_int, require, use_plain_numbers
from cflow.model.nodes import MAX_WIDTH

ROUTINGS = ("post_dense", "pre_dense")
MAX_LAYERS = 1024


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

    def __post_init__(self) -> None:
        use_plain_numbers(self)
        require(isinstance(self.name, str), f"name must be a string, not {self.name!r}.")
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


def settings_of(spec: Hyperparameters) -> dict[str, Any]:
    """Every field but the wiring and the graph."""
    return {field.name: getattr(spec, field.name) for field in fields(Hyperparameters)}


def head_dim_of(spec: Hyperparameters) -> int:
    return spec.head_dim or spec.width // spec.heads
