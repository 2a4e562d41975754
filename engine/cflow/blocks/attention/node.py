"""Attention: y = out(softmax(q Kᵀ / sqrt(head_dim)) V), where K and V are in the KV cache.

Some families add to this:

- A sink is a learned score for each head, which joins the softmax but has no value. A head that
  finds nothing worth looking at gives its weight to the sink, and so adds little.
- An output gate multiplies each number by sigmoid(gate x), before `out`.
- Queries may grow with the position, by 1 + growth * ln(1 + position // growth_positions). That
  keeps the softmax sharp although ever more keys compete in it.
- A layer may have no keys and values of its own, and read the KV cache of an earlier one.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray

from cflow.errors import check_int, require
from cflow.fields import Meta, PositiveFloat
from cflow.host.memory import round_up
from cflow.model.maths import Floats, Weights, linear, rms_norm, sigmoid, softmax
from cflow.model.nodes import MAX_WIDTH, STEP_POSITIONS, Mixer, Node, Scale, Size, Tensor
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
    value_norm: bool = added_later(False)  # an RMS norm of each head's values, without a gain
    keys_as_values: bool = added_later(False)  # the key matrix gives the values too
    kv_from: str | None = added_later(None)  # the block whose KV cache it reads
    output_gate: bool = added_later(False)
    sinks: bool = added_later(False)
    query_growth: Annotated[float, Meta(ge=0, le=1e6)] = added_later(0.0)
    query_growth_positions: Positions = added_later(1)

    kind, title, purpose = "attention", "attention", "looks at earlier tokens"
    abbreviation = "attn"
    first_matrix = "qkv"
    is_recurrent = False

    def apply(self, w: Weights, x: Floats, borrowed: tuple[Floats, Floats] | None = None) -> Floats:
        queries = self._rotated(self._heads(w, "query", x)) * self.query_scales(len(x))
        keys, values = borrowed or self._keys_and_values(w, x)
        distance = np.arange(len(x))[:, None] - np.arange(len(x))  # [query's position, key's]
        is_seen = (distance >= 0) & (distance < self.reach)
        scale, group = self.score_scale or self.head_dim**-0.5, self.heads // self.kv_heads
        results = []
        for head, query in enumerate(queries):
            scores = np.where(is_seen, scale * query @ keys[head // group].T, -np.inf)
            if self.sinks:
                scores = np.insert(scores, len(x), w["sinks"][head], axis=1)
            results.append(softmax(scores)[:, : len(x)] @ values[head // group])
        mixed = np.hstack(results)
        if self.output_gate:
            mixed *= sigmoid(linear(w, "gate", x))
        return linear(w, "out", mixed)

    def lend(self, w: Weights, x: Floats) -> tuple[Floats, Floats]:
        return self._keys_and_values(w, self.normalise(w, x))

    def _keys_and_values(self, w: Weights, x: Floats) -> tuple[Floats, Floats]:
        """What the KV cache holds, each as [KV head, position, head_dim]."""
        values = linear(w, "key" if self.keys_as_values else "value", x)
        if self.value_norm:
            values = rms_norm(values, np.ones(self.head_dim, np.float32), self.norm_eps)
        return self._rotated(self._heads(w, "key", x)), self._by_head(values)

    def _heads(self, w: Weights, role: str, x: Floats) -> Floats:
        """The queries or the keys, as [head, position, head_dim]."""
        y = linear(w, role, x)
        if f"{role}_norm" in w:
            y = rms_norm(y, w[f"{role}_norm"], self.norm_eps)
        return self._by_head(y)

    def _by_head(self, y: Floats) -> Floats:
        return y.reshape(len(y), -1, self.head_dim).transpose(1, 0, 2)

    def query_scales(self, positions: int) -> Floats:
        """The factor of the queries, in a row for each position."""
        spans = np.arange(positions)[:, None] // self.query_growth_positions
        scales: Floats = (1 + self.query_growth * np.log1p(spans)).astype(np.float32)
        return scales

    def _rotated(self, heads: Floats) -> Floats:
        """RoPE turns the pair of dimensions (i, i + rope_dims / 2) by an angle that grows with the
        position. So q · k depends on the distance between two tokens, and not on where they are."""
        cos, sin = np.hsplit(self.rope_table(heads.shape[1]), 2)
        a, b, rest = np.split(heads, [self.rope_dims // 2, self.rope_dims], axis=-1)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)

    def rope_table(self, positions: int) -> NDArray[np.float32]:
        """The cosines of the pairs' angles and then their sines, in a row for each position."""
        angles = np.arange(positions)[:, None] * self.rope_frequencies()
        return (self.rope_gain * np.hstack([np.cos(angles), np.sin(angles)])).astype(np.float32)

    def rope_frequencies(self) -> NDArray[np.float64]:
        """The angle by which each pair turns from one position to the next."""
        pairs = np.arange(self.rope_dims // 2)
        frequencies = float(self.rope_theta) ** (-2.0 * pairs / max(self.rope_dims, 1))
        return frequencies / np.array(self.rope_scaling or 1.0, np.float64)

    def tensors(self) -> dict[str, Tensor]:
        tensors = super().tensors()
        widths = {role: rows * self.kv_heads for role, rows in self.fusions()["qkv"].items()}
        for role, outputs in widths.items():
            tensors |= self._linear(role, outputs, self.input_width, bias=self.qkv_bias)
        for role in ("query", "key"):
            if self.qk_norm and role in widths:
                span = self.head_dim if self.qk_norm == "head" else widths[role]
                tensors |= self._vector(f"{role}_norm", span, "gain")
        if self.sinks:
            tensors |= self._vector("sinks", self.heads, "bias")
        return tensors | self._linear("out", self.width, widths["query"], bias=self.out_bias)

    def fusions(self) -> dict[str, dict[str, int]]:
        """A round is one KV head, so its attention can start before the next head is computed."""
        group, is_own = self.heads // self.kv_heads, not self.kv_from
        heads = {
            "gate": group * self.output_gate,
            "query": group,
            "key": is_own,
            "value": is_own and not self.keys_as_values,
        }
        return {"qkv": {role: count * self.head_dim for role, count in heads.items() if count}}

    @property
    def lender(self) -> str | None:
        return self.kv_from

    def can_borrow(self, lender: Node) -> bool:
        return (
            isinstance(lender, Attention)
            and not lender.kv_from
            and (lender.kv_heads, lender.head_dim) == (self.kv_heads, self.head_dim)
            and lender.window == self.window
        )

    def cached_chunks(self, context: int) -> int:
        """How many chunks each KV head has in the cache that it reads."""
        return -(-kept_positions(context, self.window) // CHUNK)

    def head_bytes(self, context: int, value_bytes: int) -> int:
        """The size of one KV head's part of that cache."""
        positions = self.cached_chunks(context) * CHUNK
        return positions * self._position_bytes(value_bytes) // self.kv_heads

    def state_bytes(self, context: int, value_bytes: int) -> int:
        return 0 if self.kv_from else self.kv_heads * self.head_bytes(context, value_bytes)

    def state_read_bytes(self, position: int, value_bytes: int) -> int:
        return min(position + 1, self.window or position + 1) * self._position_bytes(value_bytes)

    def _position_bytes(self, value_bytes: int) -> int:
        """The KV cache holds a key and a value for each KV head."""
        return 2 * self.kv_heads * vector_bytes(round_up(self.head_dim, 32), value_bytes)

    @property
    def rewind_positions(self) -> float:
        """A ring's room for a step serves for going back too. Any other cache keeps everything."""
        return STEP_POSITIONS if self.window and not self.kv_from else math.inf

    def can_rewind(self, written: int, position: int) -> bool:
        """Whether the oldest chunk that `position` sees is still there. Until the ring has come
        round for the first time, that is so for every position."""
        oldest = max(position + 1 - self.reach, 0) // CHUNK
        return oldest + self.cached_chunks(written) >= math.ceil(written / CHUNK)

    @property
    def position_limit(self) -> int | None:
        return self.max_context

    @property
    def reach(self) -> float:
        return self.window or math.inf

    def summary(self) -> str:
        window = f"; it sees the last {self.window:,} positions" if self.window else ""
        shared = f"; it reads the KV cache of {self.kv_from}" if self.kv_from else ""
        return super().summary() + window + shared + ("" if self.rope_dims else "; it has no RoPE")

    @classmethod
    def defaults(cls, spec: Hyperparameters, layer: int, given: dict[str, Any]) -> dict[str, Any]:
        is_global = layer in spec.global_layers
        head_dim, kv_heads, rope_dims = spec.head_dim, spec.kv_heads, spec.rope_dims
        if is_global:
            head_dim, kv_heads = spec.global_head_dim or head_dim, spec.global_kv_heads or kv_heads
        elif spec.global_head_dim:  # the spec's rope_dims then counts a global head's dimensions
            rope_dims = None
        head_dim = given.get("head_dim", head_dim or spec.width // spec.heads)
        defaults: dict[str, Any] = {
            "kv_heads": kv_heads or given.get("heads", spec.heads),
            "head_dim": head_dim,
            "rope_dims": head_dim if rope_dims is None else rope_dims,
            "kv_from": _lender_of(spec, layer),
        }
        unscaled = {"rope_scaling": None, "rope_gain": 1.0}
        if is_global:
            defaults |= {"window": None, "keys_as_values": spec.global_keys_as_values}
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


def _lender_of(spec: Hyperparameters, layer: int) -> str | None:
    """A layer among the `shared_kv_layers` reads the last cache of its type, windowed or global."""
    owners = range(spec.layers - spec.shared_kv_layers)
    if layer in owners:
        return None
    alike = [n for n in owners if (n in spec.global_layers) == (layer in spec.global_layers)]
    require(
        alike,
        f"Layer {layer} is among the last {spec.shared_kv_layers}, which share a KV cache, but no "
        "layer of its type comes before those. Lower shared_kv_layers.",
    )
    return f"{Attention.kind}.{alike[-1]}"


def kept_positions(context: int, window: int | None) -> int:
    """How many positions a KV cache has room for.

    With a window its chunks form a ring, in which a new one replaces the oldest. A step writes all
    of its keys before it reads any, so the ring holds them beside its first token's window. Those
    positions need not start where a chunk does, which takes one chunk more.
    """
    if not window:
        return context
    return min(context, round_up(window + STEP_POSITIONS - 2, CHUNK) + CHUNK)


def vector_bytes(padded_dim: int, value_bytes: int) -> int:
    """The size of one cached key or value. With one byte for each number, it has a scale too."""
    return padded_dim * value_bytes + 4 * (value_bytes == 1)
