"""Loops that do nothing but read, or nothing but multiply: this machine's two roofs."""

from cflow.simd.dot import dot_products
from cflow.simd.jit import target_features
from cflow.simd.system import prefetch
from cflow.simd.vector import (
    F32x16,
    F32x32,
    I32x16,
    Vec,
    fma,
    helper,
    lane_sum,
    load,
    reinterpret,
    splat,
)


def read_memory(
    address: int, size_bytes: int, streams: int, prefetch_bytes: int, passes: int
) -> int:
    """Read every byte, as several interleaved streams.
    `size_bytes` is a multiple of 256 * streams."""
    span = size_bytes // streams
    a = b = splat(I32x16, 0)
    for _ in range(passes):
        for offset in range(0, span, 256):
            for stream in range(streams):
                at = address + stream * span + offset
                if prefetch_bytes:
                    prefetch(at + prefetch_bytes, 256)
                a = a + (load(I32x16, at) + load(I32x16, at + 64))
                b = b + (load(I32x16, at + 128) + load(I32x16, at + 192))
    return lane_sum(a + b)


_, _dot_by_tokens = dot_products(4)
_TWO_REGISTERS = F32x32 if "avx512f" in target_features() else F32x16
# In one turn of each loop below
FLOAT_MULTIPLIES = 5 * _TWO_REGISTERS.lanes
INT8_MULTIPLIES = 4 * 8 * 64


def multiply_floats(address: int, turns: int) -> int:
    """Ten independent chains of one register each, so that no multiplier waits for a result."""
    x = load(_TWO_REGISTERS, address)
    a, b, c, d, e = x, x + 1.0, x + 2.0, x + 3.0, x + 4.0
    for _ in range(turns):
        a, b, c, d, e = fma(a, x, x), fma(b, x, x), fma(c, x, x), fma(d, x, x), fma(e, x, x)
    return lane_sum(reinterpret(a + b + c + d + e))


def multiply_int8(address: int, turns: int) -> int:
    """One block of weights meets four rows. No two vectors may be alike, or LLVM merges them."""
    low = (_vector(address, 0), _vector(address, 1), _vector(address, 2), _vector(address, 3))
    high = (_vector(address, 4), _vector(address, 5), _vector(address, 6), _vector(address, 7))
    total = splat(I32x16, 0)
    for turn in range(turns):
        x = address + (turn & 7) * 128
        dots = _dot_by_tokens(low + high, (x, x + 32, x + 64, x + 96))
        total = total + ((dots[0] + dots[1]) + (dots[2] + dots[3]))
    return lane_sum(total)


@helper
def _vector(address: int, index: int) -> Vec:
    return load(I32x16, address + 64 * index)
