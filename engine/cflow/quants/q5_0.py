"""llama.cpp's Q5_0, value for value: weight = scale * (code - 16).

A quant block is an fp16 scale, 16 bytes with the low four bits of each code as in Q4_0, and 4 bytes
with the fifth bits. Bit k of byte 16 + j belongs to column 4k + j, so that one shift puts four of
them in place. GGUF has those 4 bytes first, with their bits in the order of the columns.
"""

import numpy as np
from numpy.typing import NDArray

from cflow.host.memory import Bytes
from cflow.quants import q4_0
from cflow.quants.base import (
    Floats,
    Halves,
    Quant,
    extremes,
    in_blocks,
    inverses,
    panel_scales,
    panel_words,
)
from cflow.simd import lazy as v

FIFTH_BITS = 0x10101010
_BIT_OF_COLUMN = np.arange(32).reshape(4, 8).T.reshape(-1)


def encode(values: Floats) -> tuple[Floats, Bytes]:
    """Round floats to scales and codes. A quant block's extreme weight, with its sign, becomes
    -16."""
    blocks = in_blocks(values)
    scales = extremes(blocks) / np.float32(-16)
    codes = (blocks * inverses(scales)[..., None] + np.float32(16.5)).astype(np.uint8)
    return scales, packed(np.minimum(codes, 31))


def packed(codes: Bytes) -> Bytes:
    fifth = np.packbits(codes[..., np.argsort(_BIT_OF_COLUMN)] >> 4, axis=2, bitorder="little")
    return np.concatenate([q4_0.packed(codes), fifth], axis=2)


def decode(codes: Bytes) -> Bytes:
    fifth = np.concatenate([codes[..., 16:] >> k & 1 for k in range(8)], axis=2)
    return np.asarray(q4_0.decode(codes[..., :16]) | fifth << 4, np.uint8)


def from_gguf(data: Bytes) -> tuple[Halves, Bytes]:
    scales, codes = np.split(data.reshape(len(data), -1, 22), [2], axis=2)
    return scales.copy().view(np.float16)[..., 0], codes_from_gguf(codes)


def codes_from_gguf(codes: Bytes) -> Bytes:
    return np.concatenate([codes[..., 4:], _moved(codes[..., :4], _BIT_OF_COLUMN)], axis=2)


def to_gguf(scales: Halves, codes: Bytes) -> Bytes:
    fifth = _moved(codes[..., 16:], np.argsort(_BIT_OF_COLUMN))
    return np.concatenate([scales[..., None].view(np.uint8), fifth, codes[..., :16]], axis=2)


def _moved(words: Bytes, places: NDArray[np.int64]) -> Bytes:
    """Bit i of every four bytes goes to bit places[i], by a table for each of those bytes."""
    bits = np.arange(256)[:, None] >> np.arange(8) & 1
    tables = (bits << places.reshape(4, 1, 8)).sum(axis=2).astype(np.uint32)
    moved = np.bitwise_or.reduce([tables[i].take(words[..., i]) for i in range(4)])
    return np.asarray(moved)[..., None].view(np.uint8)


@v.helper
def panel_codes(a: int, b: int) -> v.Vec:
    low, fifth = q4_0.panel_codes(a, b), panel_words(a, b, 144)
    return (
        low[0] | fifth << 4 & FIFTH_BITS,
        low[1] | fifth << 3 & FIFTH_BITS,
        low[2] | fifth << 2 & FIFTH_BITS,
        low[3] | fifth << 1 & FIFTH_BITS,
        low[4] | fifth & FIFTH_BITS,
        low[5] | fifth >> 1 & FIFTH_BITS,
        low[6] | fifth >> 2 & FIFTH_BITS,
        low[7] | fifth >> 3 & FIFTH_BITS,
    )


@v.helper
def unpack(a: int, b: int) -> v.Vec:
    return panel_scales(a, b), panel_codes(a, b)


QUANT = Quant(
    name="q5_0",
    bits=5,
    code_bytes=20,
    zero_point=16,
    encode=encode,
    decode=decode,
    unpack=unpack,
    row_major_stand_in="q8_0",
    gguf_type="Q5_0",
    from_gguf=from_gguf,
    to_gguf=to_gguf,
)
