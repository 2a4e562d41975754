"""llama.cpp's IQ4_XS, value for value: weight = factor * small integer * LEVELS[code].

It is IQ4_NL with cheaper scales: a quant block has a signed 6-bit integer, and a super-block has an
fp16 factor (see `super_blocks.py`). We keep that integer in a byte. GGUF adds 32 to it, and has the
factor, then the top two bits of all eight, then their low four bits, and then the codes.
"""

import numpy as np

from cflow.host.memory import Bytes
from cflow.quants import q4_0, search, super_blocks
from cflow.quants.base import SUPER_BLOCK, Floats, Halves, Quant, in_blocks, panel_bytes
from cflow.quants.iq4_nl import LEVELS, TARGETS
from cflow.quants.super_blocks import join_fields, split_fields
from cflow.simd import lazy as v


def encode(values: Floats) -> tuple[Bytes, Bytes, Halves]:
    blocks = in_blocks(values)
    wanted = search.best_scales(blocks, LEVELS, TARGETS)
    integers, factors, scales = super_blocks.as_six_signed_bits(wanted, each=SUPER_BLOCK)
    codes = search.nearest_codes(blocks, scales, LEVELS)
    return integers.view(np.uint8), q4_0.packed(codes), factors


def from_gguf(data: Bytes) -> tuple[Bytes, Bytes, Halves]:
    factors, top, low, codes = np.split(data.reshape(len(data), -1, 136), [2, 4, 8], axis=2)
    integers = (split_fields(low, 4, 1) | split_fields(top, 2, 1) << 4) - np.uint8(32)
    codes = codes.copy().reshape(len(data), -1, 16)
    return integers.reshape(len(data), -1), codes, factors.copy().view(np.float16)


def to_gguf(integers: Bytes, codes: Bytes, factors: Halves) -> Bytes:
    raised = integers.reshape(len(codes), -1, SUPER_BLOCK) + np.uint8(32)
    header = factors.view(np.uint8), join_fields(raised >> 4, 2, 1), join_fields(raised, 4, 1)
    return np.concatenate([*header, codes.reshape(len(codes), -1, 128)], axis=2)


@v.helper
def unpack(a: int, b: int) -> v.Vec:
    """The scales take 8 bytes fewer than Q4_0's."""
    return v.to_floats(panel_bytes(a, b)), q4_0.panel_codes(a - 8, b - 8)


QUANT = Quant(
    name="iq4_xs",
    bits=4,
    code_bytes=16,
    scale_bytes=1,
    factors=1,
    levels=LEVELS,
    encode=encode,
    decode=q4_0.decode,
    unpack=unpack,
    narrow_stand_in="iq4_nl",
    row_major_stand_in="q8_0",
    gguf_type="IQ4_XS",
    from_gguf=from_gguf,
    to_gguf=to_gguf,
)
