"""llama.cpp's Q3_K, value for value: weight = scale * (code - 4), with a scale for every 16 columns
(see `super_blocks.py`).

A quant block's codes are three words of four bytes. Byte j of word k holds the whole codes of
columns 4k + j and 16 + 4k + j, so six of the eight vectors cost only a shift and a mask. Columns
12 + j and 28 + j are pieced together from the two bits that are left in each:

    bits      7   6        5 to 3     2 to 0
    word 0    12: 2 and 1  column 16  column 0
    word 1    28: 2 and 1  column 20  column 4
    word 2    28: 0, 12: 0 column 24  column 8

GGUF has the top bits of a whole super-block's codes, then their low two bits as in Q2_K, then the
low four and the top two bits of the small integers, to which it adds 32, and last the factor.
"""

import numpy as np
from numpy.typing import NDArray

from cflow.host.memory import Bytes
from cflow.quants import search, super_blocks
from cflow.quants.base import SUPER_BLOCK, Floats, Halves, Pairs, Quant, in_blocks, panel_words
from cflow.quants.super_blocks import join_fields, panel_pairs, split_fields
from cflow.simd import lazy as v

ALL_THREE, TOP_TWO, LOWEST = 0x07070707, 0x06060606, 0x01010101  # bits of each byte of a word
_LEVELS, _TARGETS = tuple(range(-4, 4)), np.linspace(-4.4, -3.6, 5)


def encode(values: Floats) -> tuple[Pairs, Bytes, Halves]:
    halves = in_blocks(values).reshape(len(values), -1, 16)
    wanted = search.best_scales(halves, _LEVELS, _TARGETS)
    integers, factors, scales = super_blocks.as_six_signed_bits(wanted, each=2 * SUPER_BLOCK)
    return integers.view(np.int16), packed(search.nearest_codes(halves, scales, _LEVELS)), factors


def packed(codes: NDArray[np.integer]) -> Bytes:
    """[row, ...] codes of a byte each -> [row, quant block, 12]."""
    vectors = codes.reshape(len(codes), -1, 32).view(np.uint32)  # four columns in each number
    words, left, right = vectors[..., :3] | vectors[..., 4:7] << 3, vectors[..., 3], vectors[..., 7]
    words[..., 0] |= (left & TOP_TWO) << 5
    words[..., 1] |= (right & TOP_TWO) << 5
    words[..., 2] |= (left & LOWEST) << 6 | (right & LOWEST) << 7
    return words.view(np.uint8)


def decode(codes: Bytes) -> Bytes:
    p, q, r = np.split(codes, 3, axis=2)
    left, right = p >> 5 & 6 | r >> 6 & 1, q >> 5 & 6 | r >> 7
    return np.concatenate([codes & 7, left, codes >> 3 & 7, right], axis=2)


def from_gguf(data: Bytes) -> tuple[Pairs, Bytes, Halves]:
    parts = np.split(data.reshape(len(data), -1, 110), [32, 96, 104, 108], axis=2)
    top, low, small_low, small_top, factors = parts
    codes = packed(split_fields(low, 2, 32) | split_fields(top, 1, 32) << 2)
    integers = (split_fields(small_low, 4, 8) | split_fields(small_top, 2, 4) << 4) - np.uint8(32)
    return integers.reshape(len(data), -1).view(np.int16), codes, factors.copy().view(np.float16)


def to_gguf(pairs: Pairs, codes: Bytes, factors: Halves) -> Bytes:
    codes = decode(codes).reshape(len(codes), -1, 256)
    raised = pairs.view(np.uint8).reshape(len(codes), -1, 16) + np.uint8(32)
    parts = [join_fields(codes >> 2, 1, 32), join_fields(codes, 2, 32)]
    parts += [join_fields(raised, 4, 8), join_fields(raised >> 4, 2, 4), factors.view(np.uint8)]
    return np.concatenate(parts, axis=2)


@v.helper
def unpack(a: int, b: int) -> v.Vec:
    p, q, r = panel_words(a, b, 16), panel_words(a, b, 48), panel_words(a, b, 80)
    left = p & ALL_THREE, q & ALL_THREE, r & ALL_THREE, p >> 5 & TOP_TWO | r >> 6 & LOWEST
    right = p >> 3 & ALL_THREE, q >> 3 & ALL_THREE, r >> 3 & ALL_THREE
    return panel_pairs(a, b), left + right + (q >> 5 & TOP_TWO | r >> 7 & LOWEST,)


QUANT = Quant(
    name="q3_k",
    bits=3,
    code_bytes=12,
    zero_point=4,
    factors=1,
    has_half_scales=True,
    encode=encode,
    decode=decode,
    unpack=unpack,
    narrow_stand_in="q4_0",
    row_major_stand_in="q8_0",
    gguf_type="Q3_K",
    from_gguf=from_gguf,
    to_gguf=to_gguf,
)
