"""llama.cpp's Q4_0, bit for bit: weight = scale * (code - 8).

A quant block is an fp16 scale and 16 bytes. Byte j holds column j in its low nibble, and column
j + 16 in its high nibble.
"""

import numpy as np

from cflow.host.memory import Bytes
from cflow.quants.base import (
    Floats,
    Quad,
    Quant,
    extremes,
    in_blocks,
    inverses,
    panel_scales,
    panel_words,
    quad_bytes,
    quad_reader,
)
from cflow.simd import lazy as v
from cflow.simd.jit import jitted

NIBBLES = 0x0F0F0F0F  # the low four bits of each byte of a word


def encode(values: Floats) -> tuple[Floats, Bytes]:
    """Round floats to scales and codes. A quant block's extreme weight, with its sign, becomes
    -8."""
    blocks = in_blocks(values)
    scales = extremes(blocks) / np.float32(-8)
    codes = np.empty((*scales.shape, 16), np.uint8)
    _round(blocks.reshape(-1), inverses(scales).reshape(-1), codes.reshape(-1))
    return scales, codes


@jitted
def _round(values: Floats, factors: Floats, codes: Bytes) -> None:
    for block in range(len(factors)):
        factor = factors[block]
        offset = np.float32(8.5)  # the zero point, and a half so that truncating rounds
        for j in range(16):  # an unsigned index needs no check for being negative
            low = np.int32(values[np.uint64(32 * block + j)] * factor + offset)
            high = np.int32(values[np.uint64(32 * block + 16 + j)] * factor + offset)
            codes[np.uint64(16 * block + j)] = np.minimum(low, 15) | np.minimum(high, 15) << 4


def packed(codes: Bytes) -> Bytes:
    """The low four bits of 32 codes, in 16 bytes."""
    return np.asarray(codes[..., :16] & 15 | codes[..., 16:] << 4, np.uint8)


def decode(codes: Bytes) -> Bytes:
    return np.concatenate([codes & 15, codes >> 4], axis=2)


@v.helper
def panel_codes(a: int, b: int) -> v.Vec:
    """The codes of two panels. A panel's quant block is 16 bytes of scales, then four vectors of 32
    bytes. Each of those is joined with its like from the other panel, so 16 lanes hold 16 rows."""
    p, q = panel_words(a, b, 16), panel_words(a, b, 48)
    r, s = panel_words(a, b, 80), panel_words(a, b, 112)
    low = (p & NIBBLES, q & NIBBLES, r & NIBBLES, s & NIBBLES)
    high = (p >> 4 & NIBBLES, q >> 4 & NIBBLES, r >> 4 & NIBBLES, s >> 4 & NIBBLES)
    return low + high


@v.helper
def unpack(a: int, b: int) -> v.Vec:
    return panel_scales(a, b), panel_codes(a, b)


@v.helper
def row_major_int8(at: Quad) -> v.Vec:
    packed = quad_bytes(at, 2)
    return packed & NIBBLES, packed >> 4 & NIBBLES


@v.helper
def _codes(at: int) -> v.Vec:
    packed = v.load(v.I8x16, at + 2)
    return v.join(packed, packed >> 4) & 15


QUANT = Quant(
    name="q4_0",
    bits=4,
    code_bytes=16,
    zero_point=8,
    encode=encode,
    decode=decode,
    unpack=unpack,
    row_major={"int8": row_major_int8, "f32": quad_reader(_codes)},
    gguf_type="Q4_0",
)
