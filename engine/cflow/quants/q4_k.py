"""llama.cpp's Q4_K, value for value: weight = scale * code - minimum (see `super_blocks.py`).

The codes are stored as Q4_0's are. GGUF instead puts two quant blocks in 32 bytes, one in the low
nibbles and one in the high, and has 6 bits for each small integer where we have 8.
"""

import numpy as np

from cflow.host.memory import Bytes
from cflow.quants import q4_0, super_blocks
from cflow.quants.base import Floats, Halves, Pairs, Quant
from cflow.quants.super_blocks import panel_pairs, transposed
from cflow.simd import lazy as v


def encode(values: Floats) -> tuple[Pairs, Bytes, Halves]:
    pairs, codes, factors = super_blocks.round_with_minimums(values, QUANT)
    return pairs, q4_0.packed(codes), factors


def from_gguf(data: Bytes) -> tuple[Pairs, Bytes, Halves]:
    header, nibbles = np.split(data.reshape(len(data), -1, 144), [16], axis=2)
    pairs, factors = super_blocks.header_from_gguf(header)
    return pairs, transposed(nibbles, 4, 16).reshape(*pairs.shape, 16), factors


def to_gguf(pairs: Pairs, codes: Bytes, factors: Halves) -> Bytes:
    nibbles = transposed(codes, 4, 16).reshape(len(codes), -1, 128)
    return np.concatenate([super_blocks.header_to_gguf(pairs, factors), nibbles], axis=2)


@v.helper
def unpack(a: int, b: int) -> v.Vec:
    return panel_pairs(a, b), q4_0.panel_codes(a, b)


QUANT = Quant(
    name="q4_k",
    bits=4,
    code_bytes=16,
    factors=2,
    encode=encode,
    decode=q4_0.decode,
    unpack=unpack,
    narrow_stand_in="q5_0",
    row_major_stand_in="q8_0",
    gguf_type="Q4_K",
    from_gguf=from_gguf,
    to_gguf=to_gguf,
)
