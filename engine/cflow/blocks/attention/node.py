"""Attention: y = out(softmax(q Kᵀ / sqrt(head_dim)) V), where K and V are in the KV cache."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray

from cflow.errors import check_int, require
from cflow.fields import Meta, PositiveFloat
from cflow.host.memory import round_up
from cflow.model.maths import Floats, Weights, linear, rms_norm, softmax
from cflow.model.nodes import MAX_WIDTH, Mixer, Scale, Size, Tensor
from cflow.model.versions import added_later

if TYPE_CHECKING:
    from cflow.model.hyperparameters import Hyperparameters

CHUNK = 64  # the KV cache lies in chunks of so many positions
Positions = Annotated[int, Meta(ge=1, le=1 << 40)]


@dataclass(frozen=True, kw_only=True)
class Attention(Mixer):
    """Causal grouped-query attention: each KV head serves a group of neighbouring heads."""

    heads: Size
    kv_heads: Size
    head_dim: Size
    rope_theta: PositiveFloat
    rope_dims: int
    rope_scaling: tuple[PositiveFloat, ...] | None  # what each pair's frequency is divided by
    qk_norm: Literal["head", "all"] | None  # an RMS norm of queries and keys, per head or of all
    qkv_bias: bool
    out_bias: bool
    window: Positions | None  # positions seen, the token's own included
    score_scale: Scale | None = added_later(None)  # of q · k. None: 1 / sqrt(head_dim)
    rope_gain: Scale = added_later(1.0)  # of RoPE's cosines and sines, as in YaRN
    max_context: Positions | None = added_later(None)  # past this, its RoPE would be another

    kind, title, purpose = "attention", "attention", "looks at earlier tokens"
    abbreviation = "attn"
    first_matrix = "qkv"
    state_title = "KV cache"

    def apply(self, w: Weights, x: Floats) -> Floats:
        queries, keys, values = (self._heads(w, role, x) for role in ("query", "key", "value"))
        queries, keys = self._rotated(queries), self._rotated(keys)
        distance = np.arange(len(x))[:, None] - np.arange(len(x))  # [query's position, key's]
        is_seen = (distance >= 0) & (distance < self.reach)
        scale, group = self.score_scale or self.head_dim**-0.5, self.heads // self.kv_heads
        results = []
        for head, query in enumerate(queries):
            scores = np.where(is_seen, scale * query @ keys[head // group].T, -np.inf)
            results.append(softmax(scores) @ values[head // group])
        return linear(w, "out", np.hstack(results))

    def _heads(self, w: Weights, role: str, x: Floats) -> Floats:
        """The queries, the keys or the values, as [head, position, head_dim]."""
        y = linear(w, role, x)
        if f"{role}_norm" in w:
            y = rms_norm(y, w[f"{role}_norm"], self.norm_eps)
        return y.reshape(len(x), -1, self.head_dim).transpose(1, 0, 2)

    def _rotated(self, heads: Floats) -> Floats:
        """RoPE turns the pair of dimensions (i, i + rope_dims / 2) by an angle that grows with the
        position. So q · k depends on the distance between two tokens, and not on where they are."""
        cos, sin = np.hsplit(self.rope_table(heads.shape[1]), 2)
        a, b, rest = np.split(heads, [self.rope_dims // 2, self.rope_dims], axis=-1)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)

    def rope_table(self, positions: int) -> NDArray[np.float32]:
        """The cosines of the pairs' angles and then their sines, in a row for each position."""
        pairs = np.arange(self.rope_dims // 2)
        frequencies = float(self.rope_theta) ** (-2.0 * pairs / max(self.rope_dims, 1))
        angles = np.arange(positions)[:, None] * (frequencies / np.array(self.rope_scaling or 1.0))
        return (self.rope_gain * np.hstack([np.cos(angles), np.sin(angles)])).astype(np.float32)

    def tensors(self) -> dict[str, Tensor]:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        tensors = super().tensors()
        for role, outputs in (("query", queries), ("key", keys), ("value", keys)):
            tensors |= self._linear(role, outputs, self.input_width, bias=self.qkv_bias)
        if self.qk_norm:
            for role, width in (("query_norm", queries), ("key_norm", keys)):
                span = self.head_dim if self.qk_norm == "head" else width
                tensors |= self._vector(role, span, "gain")
        return tensors | self._linear("out", self.width, queries, bias=self.out_bias)

    def fusions(self) -> dict[str, dict[str, int]]:
        """A round is one KV head, so its attention can start before the next head is computed."""
        size = self.head_dim
        return {"qkv": {"query": self.heads // self.kv_heads * size, "key": size, "value": size}}

    def state_bytes(self, context: int, value_bytes: int) -> int:
        return round_up(context, CHUNK) * self._position_bytes(value_bytes)

    def state_read_bytes(self, position: int, value_bytes: int) -> int:
        return min(position + 1, self.window or position + 1) * self._position_bytes(value_bytes)

    def _position_bytes(self, value_bytes: int) -> int:
        """The KV cache holds a key and a value for each KV head."""
        return 2 * self.kv_heads * vector_bytes(round_up(self.head_dim, 32), value_bytes)

    @property
    def rewind_positions(self) -> float:
        """The KV cache keeps every position, so it can go back to any of them."""
        return math.inf

    @property
    def position_limit(self) -> int | None:
        return self.max_context

    @property
    def reach(self) -> float:
        return self.window or math.inf

    def summary(self) -> str:
        window = f"; it sees the last {self.window:,} positions" if self.window else ""
        return super().summary() + window + ("" if self.rope_dims else "; it has no RoPE")

    @classmethod
    def defaults(cls, spec: Hyperparameters, layer: int, given: dict[str, Any]) -> dict[str, Any]:
        head_dim = given.get("head_dim", spec.head_dim or spec.width // spec.heads)
        defaults: dict[str, Any] = {
            "kv_heads": spec.kv_heads or given.get("heads", spec.heads),
            "head_dim": head_dim,
            "rope_dims": head_dim if spec.rope_dims is None else spec.rope_dims,
        }
        unscaled = {"rope_scaling": None, "rope_gain": 1.0}
        if layer in spec.global_layers:
            defaults["window"] = None
        elif spec.local_rope_theta is not None:
            defaults |= unscaled | {"rope_theta": spec.local_rope_theta}
        if layer in spec.nope_layers:
            defaults |= unscaled | {"rope_dims": 0}
        return defaults

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int(f"heads × head_dim of {self.name!r}", self.heads * self.head_dim, 1, MAX_WIDTH)
        check_int(f"rope_dims of {self.name!r}", self.rope_dims, 0, self.head_dim)
        require(
            self.rope_scaling is None or len(self.rope_scaling) == self.rope_dims // 2,
            f"rope_scaling of {self.name!r} must be a tuple of {self.rope_dims // 2} numbers.",
        )
        require(
            self.heads % self.kv_heads == 0,
            f"{self.name!r} has {self.heads} heads, which {self.kv_heads} kv_heads cannot share "
            "evenly. Choose kv_heads that divides heads.",
        )
        require(
            self.rope_dims % 2 == 0,
            f"RoPE turns pairs, but {self.name!r} has {self.rope_dims} dimensions a head to turn. "
            "Choose an even head_dim.",
        )


def vector_bytes(padded_dim: int, value_bytes: int) -> int:
    """The size of one cached key or value. With one byte for each number, it has a scale too."""
    return padded_dim * value_bytes + 4 * (value_bytes == 1)
