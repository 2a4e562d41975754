"""Float32 weights, with no quantisation: a quant block is 32 floats, with no scale."""

import numpy as np

from cflow.host.memory import Bytes
from cflow.quants.base import Floats, Quad, Quant, in_blocks
from cflow.simd import lazy as v


def encode(values: Floats) -> tuple[Floats, Bytes]:
    blocks = in_blocks(values)
    return np.zeros(blocks.shape[:2], np.float32), blocks.view(np.uint8)


def decode(codes: Bytes) -> Floats:
    return codes.view(np.float32)


@v.helper
def unpack(a: int, b: int) -> v.Vec:
    """The two panels' addresses. There is nothing to unpack, so the kernels load floats from
    them."""
    return 1.0, (a, b)


@v.helper
def row_major_f32(at: Quad) -> v.Vec:
    return at


QUANT = Quant(
    name="f32",
    bits=32,
    code_bytes=128,
    scale_bytes=0,
    activation_bits=32,
    encode=encode,
    decode=decode,
    unpack=unpack,
    row_major={"f32": row_major_f32},
    gguf_type="F32",
)
