"""Mamba-1's selective scan, which sums up the context in a state of fixed size."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from cflow.blocks.short_conv.node import Ring
from cflow.errors import require
from cflow.model.maths import Floats, Weights, causal_convolution, linear, silu
from cflow.model.nodes import Mixer, Size, Tensor

if TYPE_CHECKING:
    from cflow.model.hyperparameters import Hyperparameters


@dataclass(frozen=True, kw_only=True)
class Scan(Mixer):
    """A recurrence in which each token chooses how much of the state to keep.

    u, z    = expand x;   u = silu(causal convolution of u)
    r, B, C = select u;   Δ = softplus(step r + step_bias)
    state   = exp(-Δ * |rate|) * state + Δ * u * B            [state, inner]
    output  = out ((Σ C * state + skip * u) * silu(z))
    """

    inner: Size
    state: Size
    rank: Size
    taps: Size

    kind, title, purpose = "scan", "scan", "sums up earlier tokens"
    abbreviation = "scan"
    first_matrix = "expand"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.inner % 32 == 0, f"inner of {self.name!r} must be a multiple of 32.")

    @classmethod
    def defaults(cls, spec: Hyperparameters, layer: int, given: dict[str, Any]) -> dict[str, Any]:
        rank = -(-spec.width // 16)
        return {"inner": 32 * rank, "state": spec.scan_state, "rank": rank, "taps": 4}

    def apply(self, w: Weights, x: Floats) -> Floats:
        u, z = np.hsplit(linear(w, "expand", x), 2)
        u = silu(causal_convolution(u, w["convolution"]) + w["convolution_bias"])
        r, b, c = np.hsplit(linear(w, "select", u), [self.rank, self.rank + self.state])
        delta = np.logaddexp(0, r @ w["step"].reshape(self.rank, -1) + w["step_bias"])  # softplus
        rate = np.abs(w["rate"]).reshape(self.state, -1)
        state, y = np.zeros_like(rate), np.empty_like(u)
        for t in range(len(x)):
            state = np.exp(-delta[t] * rate) * state + np.outer(b[t], delta[t] * u[t])
            y[t] = c[t] @ state
        return linear(w, "out", (y + w["skip"] * u) * silu(z))

    def tensors(self) -> dict[str, Tensor]:
        """The small tables are flat, as [tap, inner], [rank, inner] and [state, inner]."""
        inner = self.inner
        return (
            super().tensors()
            | self._linear("expand", 2 * inner, self.input_width)
            | self._convolution("convolution", inner, self.taps)
            | self._vector("convolution_bias", inner, "bias")
            | self._linear("select", self.rank + 2 * self.state, inner)
            | self._vector("step", self.rank * inner, "taps")
            | self._vector("step_bias", inner, "steps")
            | self._vector("rate", self.state * inner, "rates")
            | self._vector("skip", inner, "gain")
            | self._linear("out", self.width, inner)
        )

    @property
    def ring(self) -> Ring:
        return Ring(self.inner, self.taps, spare_positions=1)

    def state_bytes(self, context: int = 0, value_bytes: int = 0) -> int:
        """The convolution's ring and then the state, as floats."""
        return self.ring.size_bytes + 4 * self.inner * self.state

    def state_read_bytes(self, position: int, value_bytes: int) -> int:
        return self.state_bytes()

    @property
    def rewind_positions(self) -> float:
        """Each token overwrites the state, so there is no earlier one to go back to."""
        return 0
