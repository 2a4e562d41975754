"""The fast Walsh-Hadamard transform, x ← H x / √size, where every entry of H is 1 or -1.

H / √size is orthogonal, so it changes no dot product, and it is its own inverse. Each result is a
sum of all the inputs, so one large input is spread evenly over them.
"""

import math

from cflow.simd.vector import (
    F32x32,
    Vec,
    halves,
    helper,
    join,
    load,
    store,
    unzip,
)

_BLOCK_BYTES = 32 * 4


@helper
def _within_block(x: Vec, size: int) -> Vec:
    """The transform within 32 lanes. Each round pairs the lanes whose numbers differ in one bit.
    Five restore the lanes' order."""
    for bit in range(5):
        a, b = halves(unzip(x))
        x = join(a + b, a - b) if 1 << bit < size else join(a, b)
    return x


@helper
def hadamard(vector: int, dim: int) -> None:
    """Transform `dim` floats in place, in groups of the largest power of two that divides `dim`.
    They must be padded with zeros to a multiple of 32."""
    size, end = dim & -dim, vector + 4 * dim
    scale = 1 / math.sqrt(size)
    for at in range(vector, end, _BLOCK_BYTES):
        store(at, _within_block(load(F32x32, at) * scale, size))
    apart = _BLOCK_BYTES
    while apart < 4 * size:
        for at in range(vector, end, _BLOCK_BYTES):
            if not (at - vector) & apart:
                a, b = load(F32x32, at), load(F32x32, at + apart)
                store(at, a + b)
                store(at + apart, a - b)
        apart *= 2
