"""A toy 3-bit format, whole in one file: weight = scale * (code - 4).

A quant block is an fp16 scale and 12 bytes. Byte j of the first 8 holds the low two bits of
columns j, j + 8, j + 16 and j + 24. Bit k of byte 8 + j is the high bit of column 4k + j.
"""

import numpy as np

from cflow.quants.base import Quant, extremes, in_blocks, inverses, panel_scales, panel_words
from cflow.simd import lazy as v


def encode(values):
    blocks = in_blocks(values)
    scales = extremes(blocks) / np.float32(-4)
    codes = np.clip(np.rint(blocks * inverses(scales)[..., None]) + 4, 0, 7).astype(np.uint8)
    low = sum((codes[..., 8 * k : 8 * k + 8] & 3) << 2 * k for k in range(4))
    high = sum(codes[..., 4 * k : 4 * k + 4] >> 2 << k for k in range(8))
    return scales, np.concatenate([low, high], axis=2)


def decode(packed):
    low = np.concatenate([packed[..., :8] >> 2 * k & 3 for k in range(4)], axis=2)
    high = np.concatenate([packed[..., 8:] >> k & 1 for k in range(8)], axis=2)
    return low | high << 2


@v.helper
def unpack(a, b):
    p, q, high = panel_words(a, b, 16), panel_words(a, b, 48), panel_words(a, b, 80)
    left = _codes(p, high, 0), _codes(q, high, 1), _codes(p, high, 2), _codes(q, high, 3)
    right = _codes(p, high, 4), _codes(q, high, 5), _codes(p, high, 6), _codes(q, high, 7)
    return panel_scales(a, b), left + right


@v.helper
def _codes(low, high, k):
    """Columns 4k to 4k + 3."""
    return (low >> (k // 2 * 2) & 0x03030303) | (high >> k & 0x01010101) << 2


QUANT = Quant(
    name="q3", bits=3, code_bytes=12, zero_point=4, encode=encode, decode=decode, unpack=unpack
)
