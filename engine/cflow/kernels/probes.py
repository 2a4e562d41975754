"""Loops that do nothing but read, or nothing but multiply: this machine's two roofs."""

from cflow.kernels.dot import dot_nibbles, splat_words
from cflow.kernels.system import prefetch
from cflow.kernels.vector import F32x32, I32x16, fma, lane_sum, load, reinterpret, splat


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


FLOAT_MULTIPLIES, INT8_MULTIPLIES = 5 * 32, 4 * 8 * 64  # in one turn of each loop below


def multiply_floats(address: int, turns: int) -> int:
    """Independent chains, so that the multipliers never wait for a result."""
    x = load(F32x32, address)
    a, b, c, d, e = x, x + 1.0, x + 2.0, x + 3.0, x + 4.0
    for _ in range(turns):
        a, b, c, d, e = fma(a, x, x), fma(b, x, x), fma(c, x, x), fma(d, x, x), fma(e, x, x)
    return lane_sum(reinterpret(a + b + c + d + e))


def multiply_int8(address: int, turns: int) -> int:
    weights, total = splat_words(address), splat(I32x16, 0)
    for turn in range(turns):
        x = address + (turn & 7) * 128
        total = (
            total + dot_nibbles(weights, splat_words(x)) + dot_nibbles(weights, splat_words(x + 32))
        )
        total = (
            total
            + dot_nibbles(weights, splat_words(x + 64))
            + dot_nibbles(weights, splat_words(x + 96))
        )
    return lane_sum(total)
