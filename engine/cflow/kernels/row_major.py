"""The baseline's inner loops: each row of weights meets all of the activations in turn.

They are vectorised as fully as the tiled ones, so that timing the two compares layouts. Here the
lanes are columns, and each row ends with a sum across them.
"""

import functools

from cflow.kernels.panels import NIBBLES, TRITS, Kernel, TileJob, named, prefetch_ahead
from cflow.kernels.rows import activation_parts
from cflow.quants.formats import QUANTS
from cflow.simd.dot import BYTE_BIAS, dot_bytes, dot_nibbles
from cflow.simd.system import floats, longs, read
from cflow.simd.vector import (
    F32x4,
    F32x16,
    F32x32,
    I8x8,
    I8x16,
    I8x32,
    I16x1,
    I32x2,
    I32x4,
    I32x32,
    Vec,
    deal,
    fma,
    from_halves,
    halves,
    helper,
    join,
    lane_sum,
    load,
    splat,
    stretch,
    to_floats,
)

Quad = tuple[int, int, int, int]  # the addresses of four blocks


@helper
def _gather(at: Quad, offset: int) -> Vec:
    """16 bytes from each of four blocks."""
    first = join(load(I32x4, at[0] + offset), load(I32x4, at[1] + offset))
    return join(first, join(load(I32x4, at[2] + offset), load(I32x4, at[3] + offset)))


@helper
def _scales(at: Quad) -> Vec:
    first = join(load(I16x1, at[0]), load(I16x1, at[1]))
    return from_halves(join(first, join(load(I16x1, at[2]), load(I16x1, at[3]))))


@helper
def _int8_halves(x: int, blocks: int, block: int) -> Vec:
    return deal(load(I32x32, x + activation_parts(blocks)[0] + 32 * block))


@helper
def _add_dots(total: Vec, dots: Vec, bias: int, at: Quad, x: int, blocks: int, block: int) -> Vec:
    """Four lanes belong to each block, so each takes a quarter of its correction."""
    _, scales, sums, _ = activation_parts(blocks)
    dots = dots + stretch(F32x16, (load(I32x4, x + sums + 4 * block) >> 2) * (bias // 8))
    both = _scales(at) * load(F32x4, x + scales + 4 * block)
    return fma(to_floats(dots), stretch(F32x16, both), total)


@helper
def add_q4_0_int8(total: Vec, at: Quad, x: int, blocks: int, block: int) -> Vec:
    codes = _gather(at, 2)
    dots = dot_nibbles((codes & NIBBLES, codes >> 4 & NIBBLES), _int8_halves(x, blocks, block))
    return _add_dots(total, dots, 8, at, x, blocks, block)


@helper
def add_q8_0_int8(total: Vec, at: Quad, x: int, blocks: int, block: int) -> Vec:
    dots = dot_bytes((_gather(at, 2), _gather(at, 18)), _int8_halves(x, blocks, block))
    return _add_dots(total, dots, BYTE_BIAS, at, x, blocks, block)


@helper
def _times_floats(weights: Vec, x: int) -> Vec:
    low, high = halves(weights * load(F32x32, x))
    return low + high


@helper
def _add_products(total: Vec, at: Quad, first_two: Vec, last_two: Vec) -> Vec:
    low, high = halves(_scales(at))
    low, high = halves(fma(first_two, stretch(F32x32, low), last_two * stretch(F32x32, high)))
    return total + (low + high)


@helper
def _q4_0_times_floats(at: int, x: int) -> Vec:
    codes = load(I8x16, at + 2)
    return _times_floats(to_floats((join(codes, codes >> 4) & 15) - 8), x)


@helper
def add_q4_0_f32(total: Vec, at: Quad, x: int, blocks: int, block: int) -> Vec:
    x += 128 * block
    first_two = join(_q4_0_times_floats(at[0], x), _q4_0_times_floats(at[1], x + 128))
    last_two = join(_q4_0_times_floats(at[2], x + 256), _q4_0_times_floats(at[3], x + 384))
    return _add_products(total, at, first_two, last_two)


@helper
def _q8_0_times_floats(at: int, x: int) -> Vec:
    return _times_floats(to_floats(load(I8x32, at + 2)), x)


@helper
def add_q8_0_f32(total: Vec, at: Quad, x: int, blocks: int, block: int) -> Vec:
    x += 128 * block
    first_two = join(_q8_0_times_floats(at[0], x), _q8_0_times_floats(at[1], x + 128))
    last_two = join(_q8_0_times_floats(at[2], x + 256), _q8_0_times_floats(at[3], x + 384))
    return _add_products(total, at, first_two, last_two)


@helper
def add_f32_f32(total: Vec, at: Quad, x: int, blocks: int, block: int) -> Vec:
    x += 128 * block
    first = _times_floats(load(F32x32, at[0]), x) + _times_floats(load(F32x32, at[1]), x + 128)
    last = _times_floats(load(F32x32, at[2]), x + 256) + _times_floats(load(F32x32, at[3]), x + 384)
    return total + (first + last)


@helper
def _trits(at: int) -> Vec:
    codes = load(I32x2, at)
    return join(codes, codes >> 2)


@helper
def add_ternary_int8(total: Vec, at: Quad, x: int, blocks: int, block: int) -> Vec:
    _, scales, sums, _ = activation_parts(blocks)
    codes = join(join(_trits(at[0]), _trits(at[1])), join(_trits(at[2]), _trits(at[3])))
    dots = dot_nibbles((codes & TRITS, codes >> 4 & TRITS), _int8_halves(x, blocks, block))
    dots = (dots << 5) + stretch(F32x16, load(I32x4, x + sums + 4 * block))  # 32 times too large
    return fma(
        to_floats(dots), stretch(F32x16, load(F32x4, x + scales + 4 * block) * (1 / 32)), total
    )


@helper
def _ternary_times_floats(at: int, x: int) -> Vec:
    codes = load(I8x8, at)
    return _times_floats(
        to_floats((join(join(codes, codes >> 2), join(codes >> 4, codes >> 6)) & 3) - 1), x
    )


@helper
def add_ternary_f32(total: Vec, at: Quad, x: int, blocks: int, block: int) -> Vec:
    x += 128 * block
    first = _ternary_times_floats(at[0], x) + _ternary_times_floats(at[1], x + 128)
    return total + (
        first + _ternary_times_floats(at[2], x + 256) + _ternary_times_floats(at[3], x + 384)
    )


_ADD = {
    ("ternary", "int8"): add_ternary_int8,
    ("ternary", "f32"): add_ternary_f32,
    ("q4_0", "int8"): add_q4_0_int8,
    ("q8_0", "int8"): add_q8_0_int8,
    ("q4_0", "f32"): add_q4_0_f32,
    ("q8_0", "f32"): add_q8_0_f32,
    ("f32", "f32"): add_f32_f32,
}


@functools.cache
def row_major_kernel(quant: str, activations: str) -> Kernel:
    add, step = _ADD[quant, activations], QUANTS[quant].block_bytes

    def row_major(address: int) -> int:
        job = read(TileJob, address)
        x = job.x + longs(job.picks)[0] * job.x_stride
        row_bytes = job.blocks * step
        for row in range(job.rows):
            at = job.weights + row * row_bytes
            block = 0
            total = splat(F32x16, 0.0)
            last = at + row_bytes - step
            while block + 4 <= job.blocks:
                prefetch_ahead(job, job.rows * row_bytes, at - job.weights, 4 * step)
                total = add(
                    total, (at, at + step, at + 2 * step, at + 3 * step), x, job.blocks, block
                )
                at, block = at + 4 * step, block + 4
            if block < job.blocks:  # the last block is read again, and meets activations of zero
                prefetch_ahead(job, job.rows * row_bytes, at - job.weights, 4 * step)
                total = add(total, (at, min(at + step, last), last, last), x, job.blocks, block)
            floats(job.out)[row] += lane_sum(total)
        return 0

    return named(row_major, quant, activations)
