"""Float32 weights, with no quantisation: a quant block is 32 floats, with no scale."""

from collections.abc import Callable

import numpy as np

from cflow.host.memory import Bytes
from cflow.quants.base import BLOCK, Floats, Quant, in_blocks, panel_words, quad_reader
from cflow.simd import lazy as v


def float_format(
    name: str,
    *,
    bits: int,
    lane_bytes: int = 4,
    narrow: Callable[[Floats], np.ndarray],
    decode: Callable[[Bytes], Floats],
    unpack: Callable[[int, int], v.Vec],
    load_block: Callable[[int], v.Vec],
) -> Quant:
    """A format of floats. `narrow` rounds an array of float32 to it, and `load_block` gives the
    32 weights at an address as float32."""

    def encode(values: Floats) -> tuple[Floats, Bytes]:
        blocks = in_blocks(values)
        return np.zeros(blocks.shape[:2], np.float32), narrow(blocks).view(np.uint8)

    return Quant(
        name=name,
        bits=bits,
        code_bytes=BLOCK * bits // 8,
        scale_bytes=0,
        lane_bytes=lane_bytes,
        activation_bits=32,
        encode=encode,
        decode=decode,
        unpack=unpack,
        row_major={"f32": quad_reader(load_block)},
        gguf_type=name.upper(),
    )


def decode(codes: Bytes) -> Floats:
    return codes.view(np.float32)


@v.helper
def unpack(a: int, b: int) -> v.Vec:
    return v.reinterpret(panel_words(a, b, 0)), v.reinterpret(panel_words(a, b, 32))


@v.helper
def load_block(at: int) -> v.Vec:
    return v.load(v.F32x32, at)


QUANT = float_format(
    "f32", bits=32, narrow=np.asarray, decode=decode, unpack=unpack, load_block=load_block
)
