"""Weights of -1, 0 and 1 times one scale for the whole row: weight = scale * (code - 1).

A quant block is 8 bytes. Byte j holds columns j, j + 8, j + 16 and j + 24, in two bits each.
"""

import numpy as np

from cflow.host.memory import Bytes
from cflow.quants.base import Floats, Quad, Quant, in_blocks, panel_words, quad_reader
from cflow.simd import lazy as v

TRITS = 0x03030303  # the low two bits of each byte of a word


def encode(values: Floats) -> tuple[Floats, Bytes]:
    """Round floats to scales and codes. A row's scale is its mean magnitude. A row that is ternary
    already keeps the scale it has."""
    sizes = np.abs(values)
    largest = sizes.max(axis=1, keepdims=True)
    already = ((sizes == largest) | (sizes == 0)).all(axis=1, keepdims=True)
    scales = np.where(already, largest, sizes.mean(axis=1, keepdims=True))
    blocks = in_blocks(values)
    half = scales[..., None] / 2
    trits = (blocks > half).view(np.uint8) + (blocks >= -half).view(np.uint8)  # 0, 1 or 2
    p, q, r, s = np.split(trits.view(np.uint64), 4, axis=2)  # eight columns each
    return scales.repeat(blocks.shape[1], axis=1), (p | q << 2 | r << 4 | s << 6).view(np.uint8)


def decode(codes: Bytes) -> Bytes:
    return np.concatenate([codes >> shift & 3 for shift in (0, 2, 4, 6)], axis=2)


@v.helper
def unpack(a: int, b: int) -> v.Vec:
    """Two panels' codes. The scale is 1 here, because a row's own scale multiplies its finished
    sum."""
    p, q = panel_words(a, b, 0), panel_words(a, b, 32)
    low = (p & TRITS, q & TRITS, p >> 2 & TRITS, q >> 2 & TRITS)
    return 1.0, (*low, p >> 4 & TRITS, q >> 4 & TRITS, p >> 6 & TRITS, q >> 6 & TRITS)


@v.helper
def row_major_int8(at: Quad) -> v.Vec:
    first = v.join(_and_shifted(at[0]), _and_shifted(at[1]))
    packed = v.join(first, v.join(_and_shifted(at[2]), _and_shifted(at[3])))
    return packed & TRITS, packed >> 4 & TRITS


@v.helper
def _and_shifted(at: int) -> v.Vec:
    packed = v.load(v.I32x2, at)
    return v.join(packed, packed >> 2)


@v.helper
def _codes(at: int) -> v.Vec:
    packed = v.load(v.I8x8, at)
    return v.join(v.join(packed, packed >> 2), v.join(packed >> 4, packed >> 6)) & 3


QUANT = Quant(
    name="ternary",
    bits=2,
    code_bytes=8,
    scale_bytes=0,
    row_scale_bytes=4,
    zero_point=1,
    activation_bits=7,  # so that the sum of two fits a byte of the lookup kernel's tables
    encode=encode,
    decode=decode,
    unpack=unpack,
    row_major={"int8": row_major_int8, "f32": quad_reader(_codes)},
    gguf_stand_in="TQ2_0",
    companion="q8_0",
)
