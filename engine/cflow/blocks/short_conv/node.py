"""A gated short convolution, which takes the place of attention in most of LFM2's layers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cflow.host.memory import round_up
from cflow.model.maths import Floats, Weights, causal_convolution, linear
from cflow.model.nodes import Mixer, Size, Tensor

if TYPE_CHECKING:
    from cflow.model.hyperparameters import Hyperparameters

_SPARE_POSITIONS = 16  # kept beyond what the next token needs, so that guesses can be taken back


class Ring(NamedTuple):
    """What a causal convolution remembers: its inputs at the latest positions, as floats."""

    channels: int
    taps: int
    spare_positions: int  # at least 1, for the newest. The ring can go back by so many

    @property
    def kept_positions(self) -> int:
        return self.taps - 1 + self.spare_positions

    @property
    def position_bytes(self) -> int:
        return 4 * round_up(self.channels, 32)

    @property
    def size_bytes(self) -> int:
        return self.kept_positions * self.position_bytes

    def read_bytes(self, position: int) -> int:
        return min(position + 1, self.taps) * self.position_bytes


@dataclass(frozen=True, kw_only=True)
class ShortConv(Mixer):
    """A mixer that sees only the last few tokens, so it costs the same at any depth.

    B, C, u = expand x
    output  = out (C * causal convolution of (B * u))
    """

    taps: Size  # the positions that it sees, the token's own included
    bias: bool

    kind, title, purpose = "short_conv", "convolution", "looks at the last few tokens"
    abbreviation = "conv"
    first_matrix = "expand"

    @classmethod
    def defaults(cls, spec: Hyperparameters, layer: int, given: dict[str, Any]) -> dict[str, Any]:
        return {"taps": spec.conv_taps, "bias": spec.conv_bias}

    def apply(self, w: Weights, x: Floats) -> Floats:
        b, c, u = np.hsplit(linear(w, "expand", x), 3)
        mixed = causal_convolution(b * u, w["convolution"]) + w.get("convolution_bias", 0)
        return linear(w, "out", c * mixed)

    def tensors(self) -> dict[str, Tensor]:
        channels = self.input_width
        return (
            super().tensors()
            | self._linear("expand", 3 * channels, channels, bias=self.bias)
            | self._convolution("convolution", channels, self.taps)
            | (self._vector("convolution_bias", channels, "bias") if self.bias else {})
            | self._linear("out", self.width, channels, bias=self.bias)
        )

    @property
    def ring(self) -> Ring:
        """The whole state is the ring, which holds B * u."""
        return Ring(self.input_width, self.taps, _SPARE_POSITIONS)

    def state_bytes(self, context: int = 0, value_bytes: int = 0) -> int:
        return self.ring.size_bytes

    def state_read_bytes(self, position: int, value_bytes: int) -> int:
        return self.ring.read_bytes(position)

    @property
    def rewind_positions(self) -> float:
        return _SPARE_POSITIONS
