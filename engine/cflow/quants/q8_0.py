"""llama.cpp's Q8_0, bit for bit: weight = scale * code.

A quant block is an fp16 scale and 32 signed bytes.
"""

import numpy as np
from numpy.typing import NDArray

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


def encode(values: Floats) -> tuple[Floats, Bytes]:
    """Round floats to scales and codes. The largest magnitude in a quant block becomes 127."""
    blocks = in_blocks(values)
    scales = (np.abs(extremes(blocks)) / np.float32(127)).astype(np.float32)
    codes = np.empty(blocks.shape, np.uint8)
    _round(blocks.reshape(-1), inverses(scales).reshape(-1), codes.reshape(-1))
    return scales, codes


@jitted
def _round(values: Floats, factors: Floats, codes: Bytes) -> None:
    for block in range(len(factors)):
        factor = factors[block]
        for j in range(32):
            scaled = values[np.uint64(32 * block + j)] * factor
            codes[np.uint64(32 * block + j)] = np.int32(scaled + np.copysign(0.5, scaled))


def decode(codes: Bytes) -> NDArray[np.int8]:
    return codes.view(np.int8)


@v.helper
def unpack(a: int, b: int) -> v.Vec:
    return panel_scales(a, b), _four_words(a, b, 16) + _four_words(a, b, 144)


@v.helper
def _four_words(a: int, b: int, at: int) -> v.Vec:
    p, q = panel_words(a, b, at), panel_words(a, b, at + 32)
    return p, q, panel_words(a, b, at + 64), panel_words(a, b, at + 96)


@v.helper
def row_major_int8(at: Quad) -> v.Vec:
    return quad_bytes(at, 2), quad_bytes(at, 18)


@v.helper
def _codes(at: int) -> v.Vec:
    return v.load(v.I8x32, at + 2)


QUANT = Quant(
    name="q8_0",
    bits=8,
    code_bytes=32,
    encode=encode,
    decode=decode,
    unpack=unpack,
    row_major={"int8": row_major_int8, "f32": quad_reader(_codes)},
    gguf_type="Q8_0",
    from_integers=lambda integers: integers.view(np.uint8),
)
