"""Float16 weights, IEEE's half precision: a sign, 5 bits of exponent and 10 of fraction."""

import numpy as np

from cflow.errors import CflowError
from cflow.host.memory import Bytes
from cflow.quants.base import Floats, Halves, panel_scales
from cflow.quants.f32 import float_format
from cflow.simd import lazy as v


def narrow(values: Floats) -> Halves:
    """Round to the nearest float16, with ties going to the even one."""
    try:
        with np.errstate(over="raise", under="ignore", invalid="ignore"):
            return values.astype(np.float16)
    except FloatingPointError:
        raise CflowError(
            "A weight is too large for f16, whose largest number is 65,504. Use quant='bf16'."
        ) from None


def decode(codes: Bytes) -> Floats:
    return codes.view(np.float16).astype(np.float32)


@v.helper
def unpack(a: int, b: int) -> v.Vec:
    """The CPU widens 8 neighbouring float16 numbers in one instruction. So a panel keeps each
    column of its 8 rows together, just as the other formats keep their scales."""
    return panel_scales(a, b), panel_scales(a + 16, b + 16)


@v.helper
def load_block(at: int) -> v.Vec:
    return v.from_halves(v.load(v.I16x32, at))


QUANT = float_format(
    "f16", bits=16, lane_bytes=2, narrow=narrow, decode=decode, unpack=unpack, load_block=load_block
)
