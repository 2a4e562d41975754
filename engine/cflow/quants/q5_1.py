"""llama.cpp's Q5_1, value for value: weight = scale * code + offset.

The offset is a quant block's lowest weight. It is an fp16 like the scale, and the two share one
word of 32 bits, with the scale in its lower half. The codes are stored as Q5_0's are. A Q5_K file
holds this format wherever a matrix's rows are not whole super-blocks.
"""

import numpy as np
from numpy.typing import NDArray

from cflow.host.memory import Bytes
from cflow.quants import q5_0
from cflow.quants.base import Floats, Quant, in_blocks, inverses, panel_words
from cflow.simd import lazy as v

Words = NDArray[np.uint32]
_OFFSETS_SIGN = -1 << 31  # the highest bit of a word


def encode(values: Floats) -> tuple[Words, Bytes]:
    """Round floats to words and codes. A quant block's lowest weight becomes 0, and its highest
    31."""
    blocks = in_blocks(values)
    offsets = blocks.min(axis=2, keepdims=True)
    scales = (blocks.max(axis=2, keepdims=True) - offsets) / np.float32(31)
    codes = ((blocks - offsets) * inverses(scales) + np.float32(0.5)).astype(np.uint8)
    words = np.concatenate([scales, offsets], axis=2).astype(np.float16).view(np.uint32)
    return words[..., 0], q5_0.packed(np.minimum(codes, 31))


def from_gguf(data: Bytes) -> tuple[Words, Bytes]:
    words, codes = np.split(data.reshape(len(data), -1, 24), [4], axis=2)
    return words.copy().view(np.uint32)[..., 0], q5_0.codes_from_gguf(codes)


@v.helper
def unpack(a: int, b: int) -> v.Vec:
    """A panel's words take 16 bytes more than Q5_0's scales, so its codes lie that much further."""
    words = panel_words(a, b, 0) ^ _OFFSETS_SIGN
    scales, minus_offsets = v.halves(v.unzip(v.from_halves(v.view(v.I16x32, words))))
    return (scales, minus_offsets), q5_0.panel_codes(a + 16, b + 16)


QUANT = Quant(
    name="q5_1",
    bits=5,
    code_bytes=20,
    scale_bytes=4,
    encode=encode,
    decode=q5_0.decode,
    unpack=unpack,
    row_major_stand_in="q8_0",
    gguf_type="Q5_1",
    from_gguf=from_gguf,
    to_gguf=q5_0.to_gguf,
)
