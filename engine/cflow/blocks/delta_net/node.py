"""Gated DeltaNet, a linear attention: each head sums up the context in a matrix of fixed size."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from cflow.blocks.short_conv.node import Ring
from cflow.errors import check_int, require
from cflow.host.memory import LINE_BYTES, round_up
from cflow.model.maths import Floats, Weights, causal_convolution, linear, rms_norm, silu
from cflow.model.nodes import MAX_WIDTH, Mixer, Size, Tensor

if TYPE_CHECKING:
    from cflow.model.hyperparameters import Hyperparameters

LENGTH_EPS = 1e-6  # is added to the squared length of a query or a key
FOLD_POSITIONS = 16  # the engine writes a head's matrix once in so many positions; see kernel.py


@dataclass(frozen=True, kw_only=True)
class DeltaNet(Mixer):
    """A mixer whose memory is a matrix S that maps keys to values, one for each value head.

    A token first lets S fade. Then it applies the *delta rule*: it moves what S gives for its key
    towards its value, by a share β of the difference.

    q, k, v = silu(causal convolution of (query x, key x, value x)), with q and k of length 1
    α       = exp(-|rate| * softplus(decay x + step_bias));   β = sigmoid(strength x)
    δ       = β * (v - α * k S)
    S       = α * S + outer(k, δ)                              [key_dim, value_dim]
    output  = out (rms_norm(q S / sqrt(key_dim)) * silu(gate x))
    """

    key_heads: Size  # each has a query and a key, which several value heads may share
    value_heads: Size
    key_dim: Size
    value_dim: Size
    taps: Size
    alternate: bool  # value heads use the key heads 0, 1, 0, 1; and otherwise 0, 0, 1, 1

    kind, title, purpose = "delta_net", "DeltaNet", "sums up earlier tokens in a matrix"
    initial = "Δ"  # D is for the dense FFN
    abbreviation = "delta"
    first_matrix = "expand"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.value_heads % self.key_heads == 0,
            f"{self.name!r} has {self.value_heads} value heads, which {self.key_heads} key heads "
            "cannot share evenly. Choose key heads that divide the value heads.",
        )
        check_int(f"The channels of {self.name!r}", self.ring.channels, 1, MAX_WIDTH)

    @classmethod
    def defaults(cls, spec: Hyperparameters, layer: int, given: dict[str, Any]) -> dict[str, Any]:
        key_heads = given.get("key_heads", spec.delta_key_heads or spec.heads)
        head_dim = spec.head_dim or spec.width // spec.heads
        return {
            "key_heads": key_heads,
            "value_heads": spec.delta_value_heads or key_heads,
            "key_dim": spec.delta_key_dim or head_dim,
            "value_dim": spec.delta_value_dim or head_dim,
            "taps": spec.conv_taps,
            "alternate": spec.delta_heads_alternate,
        }

    def apply(self, w: Weights, x: Floats) -> Floats:
        expanded = np.hstack([linear(w, role, x) for role in ("query", "key", "value")])
        mixed = silu(causal_convolution(expanded, w["convolution"]))
        q, k, v = np.hsplit(mixed, [self.key_width, 2 * self.key_width])
        q, k, v = self._unit(q), self._unit(k), v.reshape(len(x), self.value_heads, -1)
        alpha = np.exp(-np.abs(w["rate"]) * np.logaddexp(0, linear(w, "decay", x) + w["step_bias"]))
        beta = np.exp(-np.logaddexp(0, -linear(w, "strength", x)))  # the sigmoid
        state = np.zeros((self.value_heads, self.key_dim, self.value_dim), np.float32)
        y = np.empty_like(v)
        for t in range(len(x)):
            state *= alpha[t, :, None, None]
            delta = beta[t, :, None] * (v[t] - np.einsum("hk,hkv->hv", k[t], state))
            state += np.einsum("hk,hv->hkv", k[t], delta)
            y[t] = np.einsum("hk,hkv->hv", q[t], state) * self.key_dim**-0.5
        normed = rms_norm(y.reshape(len(x), -1), w["value_norm"], self.norm_eps)
        return linear(w, "out", normed * silu(linear(w, "gate", x)))

    def _unit(self, x: Floats) -> Floats:
        """Queries or keys of length 1, as [position, value head, key_dim]."""
        heads = x.reshape(len(x), self.key_heads, -1)[:, self.key_head_of]
        unit: Floats = heads / np.sqrt(np.sum(heads * heads, axis=-1, keepdims=True) + LENGTH_EPS)
        return unit

    @property
    def key_head_of(self) -> NDArray[np.int64]:
        """The key head of each value head."""
        heads = np.arange(self.value_heads)
        return heads % self.key_heads if self.alternate else heads // (len(heads) // self.key_heads)

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    def tensors(self) -> dict[str, Tensor]:
        """The matrices of α and β are tiny, and their errors last. So, as a router's, they are
        never rounded."""
        tensors = super().tensors()
        for role, outputs in self.fusions()["expand"].items():
            tensors |= self._linear(role, outputs, self.input_width)
        for role, outputs in self.fusions()["control"].items():
            tensors |= self._router(role, outputs)
        return (
            tensors
            | self._convolution("convolution", self.ring.channels, self.taps)
            | self._vector("step_bias", self.value_heads, "steps")
            | self._vector("rate", self.value_heads, "rates")
            | self._vector("value_norm", self.value_dim, "gain")
            | self._linear("out", self.width, self.value_width)
        )

    def fusions(self) -> dict[str, dict[str, int]]:
        keys, values = self.key_width, self.value_width
        return {
            "expand": {"query": keys, "key": keys, "value": values, "gate": values},
            "control": {"strength": self.value_heads, "decay": self.value_heads},
        }

    def readers(self) -> list[Tensor]:
        return [*super().readers(), *self.groups()["control"].parts]

    @property
    def ring(self) -> Ring:
        return Ring(2 * self.key_width + self.value_width, self.taps, FOLD_POSITIONS)

    @property
    def matrix_bytes(self) -> int:
        """The size of one head's S, which is padded for the kernel."""
        return 4 * round_up(self.key_dim, 4) * round_up(self.value_dim, 32)

    @property
    def update_bytes(self) -> int:
        """The size of what one token does to one head's S: its k, its δ and its α."""
        return 4 * (round_up(self.key_dim, 32) + round_up(self.value_dim, 32)) + LINE_BYTES

    @property
    def head_bytes(self) -> int:
        """A head keeps two copies of S, each with the updates that follow it."""
        return 2 * (self.matrix_bytes + FOLD_POSITIONS * self.update_bytes)

    def state_bytes(self, context: int = 0, value_bytes: int = 0) -> int:
        """The convolution's ring, and then the heads."""
        return self.ring.size_bytes + self.value_heads * self.head_bytes

    def state_read_bytes(self, position: int, value_bytes: int) -> int:
        each = self.matrix_bytes + position % FOLD_POSITIONS * self.update_bytes
        return self.ring.read_bytes(position) + self.value_heads * each

    @property
    def rewind_positions(self) -> float:
        """The older copy of S lies at least so many positions back."""
        return FOLD_POSITIONS
