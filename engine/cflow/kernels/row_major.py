"""The baseline's inner loops: each row of weights meets all of the activations in turn.

They are vectorised as fully as the tiled ones, so that timing the two compares layouts. Here the
lanes are columns, a turn of the loop takes four quant blocks, and each row ends with a sum across
the lanes. A format needs unpacking code of its own for this, and may go without.
"""

import functools
from typing import Any

from cflow.errors import require
from cflow.kernels.panels import input_of, prefetch_ahead
from cflow.kernels.product import TileJob
from cflow.kernels.step import activation_parts
from cflow.quants.base import Quad, Quant
from cflow.quants.formats import QUANTS
from cflow.simd.dot import bias_of, dot_products
from cflow.simd.jit import Kernel, named
from cflow.simd.system import floats, read
from cflow.simd.vector import (
    F32x4,
    F32x16,
    F32x32,
    I16x1,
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


@helper
def _fp16_scales(at: Quad) -> Vec:
    first = join(load(I16x1, at[0]), load(I16x1, at[1]))
    return from_halves(join(first, join(load(I16x1, at[2]), load(I16x1, at[3]))))


@helper
def _no_scales(at: Quad) -> Vec:
    return splat(F32x4, 1.0)


@helper
def _int8_halves(x: int, blocks: int, block: int) -> Vec:
    return deal(load(I32x32, x + activation_parts(blocks)[0] + 32 * block))


@helper
def _add_dots(
    total: Vec, dots: Vec, scales: Vec, zero_point: int, x: int, blocks: int, block: int
) -> Vec:
    """Add the scaled dot products of four quant blocks to the total. Four lanes belong to each, so
    a lane subtracts a quarter of zero_point * Σ x."""
    _, x_scales, sums, _ = activation_parts(blocks)
    minus_8_sums, factors = load(I32x4, x + sums + 4 * block), load(F32x4, x + x_scales + 4 * block)
    if zero_point % 8 == 0:
        dots = dots + stretch(F32x16, (minus_8_sums >> 2) * (zero_point // 8))
    else:  # that quarter is not a whole number, so count in 32nds
        dots = (dots << 5) + stretch(F32x16, minus_8_sums * zero_point)
        factors = factors * (1 / 32)
    return fma(to_floats(dots), stretch(F32x16, scales * factors), total)


def _int8_adder(bits: int) -> Any:
    (dot, _), bias = dot_products(bits), bias_of(bits)

    @helper
    def add(
        total: Vec, codes: Vec, scales: Vec, zero_point: int, x: int, blocks: int, block: int
    ) -> Vec:
        dots = dot(codes, _int8_halves(x, blocks, block))
        return _add_dots(total, dots, scales, zero_point + bias, x, blocks, block)

    return add


@helper
def _times_floats(weights: Vec, x: int) -> Vec:
    low, high = halves(weights * load(F32x32, x))
    return low + high


@helper
def _products(codes: Vec, zero_point: int, x: int) -> Vec:
    """For each of four quant blocks, (code - zero_point) * x, summed down to 16 lanes."""
    return (
        _times_floats(to_floats(codes[0] - zero_point), x),
        _times_floats(to_floats(codes[1] - zero_point), x + 128),
        _times_floats(to_floats(codes[2] - zero_point), x + 256),
        _times_floats(to_floats(codes[3] - zero_point), x + 384),
    )


@helper
def _add_scaled_products(
    total: Vec, codes: Vec, scales: Vec, zero_point: int, x: int, blocks: int, block: int
) -> Vec:
    p, q, r, s = _products(codes, zero_point, x + 128 * block)
    low, high = halves(scales)
    low, high = halves(fma(join(p, q), stretch(F32x32, low), join(r, s) * stretch(F32x32, high)))
    return total + (low + high)


@helper
def _add_products(
    total: Vec, codes: Vec, scales: Vec, zero_point: int, x: int, blocks: int, block: int
) -> Vec:
    p, q, r, s = _products(codes, zero_point, x + 128 * block)
    return total + (p + q + r + s)


@helper
def _add_floats(
    total: Vec, weights: Vec, scales: Vec, zero_point: int, x: int, blocks: int, block: int
) -> Vec:
    x += 128 * block
    first = _times_floats(weights[0], x) + _times_floats(weights[1], x + 128)
    last = _times_floats(weights[2], x + 256) + _times_floats(weights[3], x + 384)
    return total + (first + last)


def _adder(quant: Quant, activations: str) -> Any:
    if quant.is_float:
        return _add_floats
    if activations == "f32":
        return _add_scaled_products if quant.scale_bytes else _add_products
    return _int8_adder(quant.bits)


@functools.cache
def row_major_kernel(name: str, activations: str) -> Kernel:
    quant = QUANTS[name]
    require(
        activations in quant.row_major,
        f"{name} weights have no row-major kernel for {activations} activations. "
        "Use tiles, such as tile=(128, 256).",
    )
    unpack, add = quant.row_major[activations], _adder(quant, activations)
    scales = _fp16_scales if quant.scale_bytes else _no_scales
    block_bytes, zero_point = quant.block_bytes, quant.zero_point

    def row_major(address: int) -> int:
        job = read(TileJob, address)
        x = input_of(0, job)
        row_bytes = job.blocks * block_bytes
        for row in range(job.rows):
            at = job.weights + row * row_bytes
            block = 0
            total = splat(F32x16, 0.0)
            last = at + row_bytes - block_bytes
            while block + 4 <= job.blocks:
                prefetch_ahead(job, job.rows * row_bytes, at - job.weights, 4 * block_bytes)
                quad = (at, at + block_bytes, at + 2 * block_bytes, at + 3 * block_bytes)
                total = add(total, unpack(quad), scales(quad), zero_point, x, job.blocks, block)
                at, block = at + 4 * block_bytes, block + 4
            if block < job.blocks:  # the last one is read again, and meets activations of zero
                prefetch_ahead(job, job.rows * row_bytes, at - job.weights, 4 * block_bytes)
                quad = (at, min(at + block_bytes, last), last, last)
                total = add(total, unpack(quad), scales(quad), zero_point, x, job.blocks, block)
            floats(job.out)[row] += lane_sum(total)
        return 0

    return named(row_major, name, activations)
