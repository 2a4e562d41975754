"""MXFP4, the 4-bit floats in which gpt-oss is published, bit for bit:

    weight = 2 ** (exponent - 128) * LEVELS[code]

A quant block is one byte of exponent, and 16 bytes of codes that lie as Q4_0's do. A code is a tiny
float: a sign bit, and one of the sizes 0, 0.5, 1, 1.5, 2, 3, 4 and 6. Doubled, those are whole
numbers, so they can be multiplied as integers. The scale is halved to make up for it.
"""

import numpy as np
from numpy.typing import NDArray

from cflow.host.memory import Bytes
from cflow.quants import q4_0
from cflow.quants.base import Floats, Quant, extremes, in_blocks, panel_bytes
from cflow.simd import lazy as v
from cflow.simd.jit import jitted

SIZES = (0, 1, 2, 3, 4, 6, 8, 12)
LEVELS = SIZES + tuple(-size for size in SIZES)


def encode(values: Floats) -> tuple[Bytes, Bytes]:
    """Round floats to exponents and codes, by the standard's rule: the scale is the power of two
    that brings a quant block's largest magnitude to between 8 and 16."""
    blocks = in_blocks(values)
    largest = extremes(blocks).view(np.int32) >> 23 & 0xFF  # the exponent of that float
    exponents = np.maximum(largest - 2, 0).astype(np.uint8)
    codes = np.empty(blocks.shape, np.uint8)
    _round(blocks.reshape(-1), decode_scales(exponents).reshape(-1), codes.reshape(-1))
    return exponents, q4_0.packed(codes)


@jitted
def _round(values: Floats, scales: NDArray[np.float32], codes: Bytes) -> None:
    """A size's code is the number of midpoints between sizes that it exceeds."""
    for block in range(len(scales)):
        for j in range(32):
            at = np.uint64(32 * block + j)
            size = abs(values[at]) / scales[block]
            code = (size > 0.5) + (size > 1.5) + (size > 2.5) + (size > 3.5)
            code += (size > 5) + (size > 7) + (size > 10)
            codes[at] = code + 8 * ((values[at] < 0) & (code > 0))


def decode_scales(exponents: Bytes) -> Floats:
    return np.ldexp(np.float32(1), exponents.astype(np.int32) - 128)


@v.helper
def unpack(a: int, b: int) -> v.Vec:
    """A power of two is made by writing a float's exponent, which starts at bit 23. The two least
    are subnormal, and have a bit of the fraction instead: only there is the second form larger."""
    exponents = panel_bytes(a, b) & 0xFF
    scales = v.reinterpret(v.maximum(exponents - 1 << 23, exponents + 1 << 21))
    return scales, q4_0.panel_codes(a - 8, b - 8)  # its scales take 8 bytes fewer than Q4_0's


QUANT = Quant(
    name="mxfp4",
    bits=4,
    code_bytes=16,
    scale_bytes=1,
    levels=LEVELS,
    encode=encode,
    decode=q4_0.decode,
    decode_scales=decode_scales,
    unpack=unpack,
    row_major_stand_in="q8_0",
    gguf_type="MXFP4",
)
