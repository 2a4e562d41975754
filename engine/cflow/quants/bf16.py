"""Bfloat16 weights, in which most models are published. Each is the upper half of a float32: the
same sign and exponent, and 7 of the 23 bits of its fraction."""

import numpy as np
from numpy.typing import NDArray

from cflow.host.memory import Bytes
from cflow.quants.base import Floats, panel_words
from cflow.quants.f32 import float_format
from cflow.simd import lazy as v

_UPPER_HALF = -1 << 16  # of a 32-bit word
_QUIET = 0x40  # the first bit of the fraction


def narrow(values: Floats) -> NDArray[np.uint16]:
    """Round to the nearest bfloat16, with ties going to the even one."""
    bits = values.view(np.uint32)
    upper = bits >> 16
    rounded = (bits + (upper & 1) + 0x7FFF) >> 16
    # Rounding could turn a NaN into an infinity or a zero.
    return np.where(np.isnan(values), upper | _QUIET, rounded).astype(np.uint16)


def decode(codes: Bytes) -> Floats:
    return np.left_shift(codes.view(np.uint16), 16, dtype=np.uint32).view(np.float32)


@v.helper
def unpack(a: int, b: int) -> v.Vec:
    """A lane holds two columns of its row. A shift widens the first, and a mask the second."""
    pairs = panel_words(a, b, 0)
    return v.reinterpret(pairs << 16), v.reinterpret(pairs & _UPPER_HALF)


@v.helper
def load_block(at: int) -> v.Vec:
    return v.reinterpret(v.to_words(v.load(v.I16x32, at)) << 16)


QUANT = float_format(
    "bf16", bits=16, narrow=narrow, decode=decode, unpack=unpack, load_block=load_block
)
