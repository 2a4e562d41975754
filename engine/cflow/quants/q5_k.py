"""llama.cpp's Q5_K, value for value: weight = scale * code - minimum (see `super_blocks.py`).

The codes are stored as Q5_0's are. In GGUF the low four bits lie as in Q4_K, after 32 bytes in
which bit j of byte c is the fifth bit of column c of quant block j.
"""

import numpy as np

from cflow.host.memory import Bytes
from cflow.quants import q5_0, super_blocks
from cflow.quants.base import Floats, Halves, Pairs, Quant
from cflow.quants.super_blocks import panel_pairs, transposed
from cflow.simd import lazy as v


def encode(values: Floats) -> tuple[Pairs, Bytes, Halves]:
    pairs, codes, factors = super_blocks.round_with_minimums(values, QUANT)
    return pairs, q5_0.packed(codes), factors


def from_gguf(data: Bytes) -> tuple[Pairs, Bytes, Halves]:
    header, fifth, nibbles = np.split(data.reshape(len(data), -1, 176), [16, 48], axis=2)
    pairs, factors = super_blocks.header_from_gguf(header)
    parts = transposed(nibbles, 4, 16), transposed(fifth, 1, 4)
    return pairs, np.concatenate([p.reshape(*pairs.shape, -1) for p in parts], axis=2), factors


def to_gguf(pairs: Pairs, codes: Bytes, factors: Halves) -> Bytes:
    header = super_blocks.header_to_gguf(pairs, factors)
    parts = header, transposed(codes[..., 16:], 1, 4), transposed(codes[..., :16], 4, 16)
    return np.concatenate([part.reshape(*header.shape[:2], -1) for part in parts], axis=2)


@v.helper
def unpack(a: int, b: int) -> v.Vec:
    return panel_pairs(a, b), q5_0.panel_codes(a, b)


QUANT = Quant(
    name="q5_k",
    bits=5,
    code_bytes=20,
    factors=2,
    encode=encode,
    decode=q5_0.decode,
    unpack=unpack,
    narrow_stand_in="q8_0",
    row_major_stand_in="q8_0",
    gguf_type="Q5_K",
    from_gguf=from_gguf,
    to_gguf=to_gguf,
)
