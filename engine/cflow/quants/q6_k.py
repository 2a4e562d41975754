"""llama.cpp's Q6_K, value for value: weight = scale * (code - 32), with a scale for every 16
columns (see `super_blocks.py`).

The low four bits of the codes are stored as Q4_0's are. Then come the top two bits: 4 bytes for
columns 0 to 15, in which field k of byte j belongs to column 4k + j, and 4 for the other columns.

GGUF has all the low bits of a super-block, then all the top bits, then the small integers, and last
the factor. It takes four quant blocks at a time: the first shares its low bytes with the third, the
second with the fourth, and all four share the bytes of top bits.
"""

import numpy as np

from cflow.host.memory import Bytes
from cflow.quants import q4_0, super_blocks
from cflow.quants.base import (
    SUPER_BLOCK,
    Floats,
    Halves,
    Pairs,
    Quant,
    in_blocks,
    inverses,
    panel_words,
)
from cflow.quants.super_blocks import panel_pairs, transposed
from cflow.simd import lazy as v

TOP_BITS = 0x30303030


def encode(values: Floats) -> tuple[Pairs, Bytes, Halves]:
    """Round floats to scales, codes and factors. The extreme weight of every 16, with its sign,
    becomes -32."""
    halves = in_blocks(values).reshape(len(values), -1, 2, 16)
    least, greatest = halves.min(axis=3), halves.max(axis=3)
    wanted = np.where(-least > greatest, least, greatest) / np.float32(-32)
    integers, factors = super_blocks.as_small_integers(wanted, 127, each=2 * SUPER_BLOCK)
    pairs, factors = super_blocks.pairs_of(integers[..., 0], integers[..., 1]), factors[..., None]
    scales, _ = super_blocks.terms(QUANT, pairs, factors)
    codes = (np.rint(halves * inverses(scales)[..., None]) + 32).clip(0, 63).astype(np.uint8)
    top = np.bitwise_or.reduce([codes[..., 4 * k : 4 * k + 4] >> 4 << 2 * k for k in range(4)])
    low = q4_0.packed(codes.reshape(*pairs.shape, 32))
    return pairs, np.concatenate([low, top.reshape(*pairs.shape, 8)], axis=2), factors


def decode(codes: Bytes) -> Bytes:
    top = [codes[..., at : at + 4] >> 2 * k & 3 for at in (16, 20) for k in range(4)]
    return np.asarray(q4_0.decode(codes[..., :16]) | np.concatenate(top, axis=2) << 4, np.uint8)


def from_gguf(data: Bytes) -> tuple[Pairs, Bytes, Halves]:
    low, top, small, factors = np.split(data.reshape(len(data), -1, 210), [128, 192, 208], axis=2)
    low = transposed(low, 4, 16).reshape(-1, 2, 2, 16).swapaxes(1, 2)
    top = transposed(top, 2, 4).reshape(-1, 2, 4, 4).swapaxes(1, 2)
    codes = np.concatenate([low.reshape(len(data), -1, 16), top.reshape(len(data), -1, 8)], axis=2)
    pairs = small.copy().view(np.int16).reshape(len(data), -1)
    return pairs, codes, factors.copy().view(np.float16)


def to_gguf(pairs: Pairs, codes: Bytes, factors: Halves) -> Bytes:
    low = transposed(codes[..., :16].reshape(-1, 2, 2, 16).swapaxes(1, 2), 4, 16)
    top = transposed(codes[..., 16:].reshape(-1, 4, 2, 4).swapaxes(1, 2), 2, 4)
    parts = low, top, pairs.view(np.uint8), factors.view(np.uint8)
    return np.concatenate([part.reshape(*factors.shape[:2], -1) for part in parts], axis=2)


@v.helper
def unpack(a: int, b: int) -> v.Vec:
    low = q4_0.panel_codes(a, b)
    left, right = panel_words(a, b, 144), panel_words(a, b, 176)
    return panel_pairs(a, b), _with_top_bits(low[:4], left) + _with_top_bits(low[4:], right)


@v.helper
def _with_top_bits(low: v.Vec, top: v.Vec) -> v.Vec:
    return (
        low[0] | top << 4 & TOP_BITS,
        low[1] | top << 2 & TOP_BITS,
        low[2] | top & TOP_BITS,
        low[3] | top >> 2 & TOP_BITS,
    )


QUANT = Quant(
    name="q6_k",
    bits=6,
    code_bytes=24,
    zero_point=32,
    factors=1,
    has_half_scales=True,
    encode=encode,
    decode=decode,
    unpack=unpack,
    narrow_stand_in="q8_0",
    row_major_stand_in="q8_0",
    gguf_type="Q6_K",
    from_gguf=from_gguf,
    to_gguf=to_gguf,
)
