"""The inner loops: one tile of weights or two times a row of activations, or one times four rows.

They take two panels at a time, so a vector of 16 lanes is 16 rows of the matrix. Each lane adds
its blocks in column order whatever the tile's shape, which is why tiles never change a logit.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from cflow.kernels.rows import TABLE_BYTES, activation_parts
from cflow.quants.formats import QUANTS
from cflow.simd.dot import (
    BYTE_BIAS,
    dot_by_lookup,
    dot_bytes,
    dot_bytes_by_rows,
    dot_nibbles,
    dot_nibbles_by_rows,
    splat_words,
)
from cflow.simd.system import floats, longs, prefetch, read, scratch, words
from cflow.simd.vector import (
    F32x16,
    I16x8,
    I32x8,
    Vec,
    fma,
    from_halves,
    halves,
    helper,
    join,
    load,
    reinterpret,
    splat,
    store,
    to_floats,
)

GROUP = 4  # rows of activations that share one unpacking of the weights
NIBBLES, TRITS = 0x0F0F0F0F, 0x03030303
Kernel = Callable[..., int]


class TileJob(NamedTuple):
    """out[r] += tile @ x[picks[r]], for each row r of activations."""

    weights: int
    rows: int  # of the tile
    blocks: int  # of the tile
    first_block: int  # where the tile starts in the matrix
    matrix_blocks: int
    x: int
    x_stride: int
    picks: int
    out: int
    out_stride: int
    prefetch_bytes: int
    upcoming: int  # the weights that will be read after this tile
    twin_bytes: int  # from this tile to a twin of the same shape, if one is read beside it
    twin_rows: int  # the same distance, in rows of the matrix


@helper
def _pair(a: int, b: int, offset: int) -> Vec:
    return join(load(I32x8, a + offset), load(I32x8, b + offset))


@helper
def _scales(a: int, b: int) -> Vec:
    return from_halves(join(load(I16x8, a), load(I16x8, b)))


@helper
def unpack_q4_0(a: int, b: int) -> Vec:
    """One block of panels a and b: its scales, and eight vectors of four columns each."""
    p, q, r, s = _pair(a, b, 16), _pair(a, b, 48), _pair(a, b, 80), _pair(a, b, 112)
    low = (p & NIBBLES, q & NIBBLES, r & NIBBLES, s & NIBBLES)
    high = (p >> 4 & NIBBLES, q >> 4 & NIBBLES, r >> 4 & NIBBLES, s >> 4 & NIBBLES)
    return _scales(a, b), low + high


@helper
def unpack_q8_0(a: int, b: int) -> Vec:
    low = (_pair(a, b, 16), _pair(a, b, 48), _pair(a, b, 80), _pair(a, b, 112))
    high = (_pair(a, b, 144), _pair(a, b, 176), _pair(a, b, 208), _pair(a, b, 240))
    return _scales(a, b), low + high


@helper
def unpack_ternary(a: int, b: int) -> Vec:
    """Its scales are applied once, to the finished rows."""
    p, q = _pair(a, b, 0), _pair(a, b, 32)
    low = (p & TRITS, q & TRITS, p >> 2 & TRITS, q >> 2 & TRITS)
    return 1.0, (*low, p >> 4 & TRITS, q >> 4 & TRITS, p >> 6 & TRITS, q >> 6 & TRITS)


@helper
def leave_packed(a: int, b: int) -> Vec:
    return _pair(a, b, 0), _pair(a, b, 32)


@helper
def unpack_f32(a: int, b: int) -> Vec:
    return a, b


@helper
def _int8_codes(x: int, blocks: int, block: int) -> int:
    return x + activation_parts(blocks)[0] + 32 * block


@helper
def _add_dots(
    total: Vec, dots: Vec, scales: Vec, bias: int, x: int, blocks: int, block: int
) -> Vec:
    """A code is its weight plus `bias`, and Σ (code - bias) * x = Σ code * x - bias * Σ x."""
    _, x_scales, sums, _ = activation_parts(blocks)
    minus_8_sums = words(x + sums)[block]
    dots = dots + (minus_8_sums >> 3 if bias == 1 else minus_8_sums * (bias // 8))
    return fma(to_floats(dots), scales * floats(x + x_scales)[block], total)


@helper
def add_q4_0_int8(total: Vec, weights: Vec, x: int, blocks: int, block: int) -> Vec:
    dots = dot_nibbles(weights[1], splat_words(_int8_codes(x, blocks, block)))
    return _add_dots(total, dots, weights[0], 8, x, blocks, block)


@helper
def add_q8_0_int8(total: Vec, weights: Vec, x: int, blocks: int, block: int) -> Vec:
    dots = dot_bytes(weights[1], splat_words(_int8_codes(x, blocks, block)))
    return _add_dots(total, dots, weights[0], BYTE_BIAS, x, blocks, block)


@helper
def add_ternary_int8(total: Vec, weights: Vec, x: int, blocks: int, block: int) -> Vec:
    dots = dot_nibbles(weights[1], splat_words(_int8_codes(x, blocks, block)))
    return _add_dots(total, dots, weights[0], 1, x, blocks, block)


@helper
def add_ternary_lookup(total: Vec, weights: Vec, x: int, blocks: int, block: int) -> Vec:
    _, scales, _, tables = activation_parts(blocks)
    dots = dot_by_lookup(weights, x + tables + TABLE_BYTES * block)
    return fma(to_floats(dots), floats(x + scales)[block], total)


@helper
def _word_times_floats(codes: Vec, x: int, bias: int) -> Vec:
    """Σ (byte j - bias) * x[j], over the four signed bytes of each lane."""
    total = to_floats((codes << 24 >> 24) - bias) * floats(x)[0]
    total = fma(to_floats((codes << 16 >> 24) - bias), floats(x)[1], total)
    total = fma(to_floats((codes << 8 >> 24) - bias), floats(x)[2], total)
    return fma(to_floats((codes >> 24) - bias), floats(x)[3], total)


@helper
def _add_codes_f32(total: Vec, weights: Vec, x: int, bias: int) -> Vec:
    scales, codes = weights
    first = _word_times_floats(codes[0], x, bias) + _word_times_floats(codes[1], x + 16, bias)
    second = _word_times_floats(codes[2], x + 32, bias) + _word_times_floats(codes[3], x + 48, bias)
    third = _word_times_floats(codes[4], x + 64, bias) + _word_times_floats(codes[5], x + 80, bias)
    fourth = _word_times_floats(codes[6], x + 96, bias) + _word_times_floats(
        codes[7], x + 112, bias
    )
    return fma((first + second) + (third + fourth), scales, total)


@helper
def add_q4_0_f32(total: Vec, weights: Vec, x: int, blocks: int, block: int) -> Vec:
    return _add_codes_f32(total, weights, x + 128 * block, 8)


@helper
def add_q8_0_f32(total: Vec, weights: Vec, x: int, blocks: int, block: int) -> Vec:
    return _add_codes_f32(total, weights, x + 128 * block, 0)


@helper
def add_ternary_f32(total: Vec, weights: Vec, x: int, blocks: int, block: int) -> Vec:
    return _add_codes_f32(total, weights, x + 128 * block, 1)


@helper
def add_f32_f32(total: Vec, weights: Vec, x: int, blocks: int, block: int) -> Vec:
    a, b = weights
    values = floats(x + 128 * block)
    even = odd = splat(F32x16, 0.0)  # two chains, so that one multiply need not wait for another
    for j in range(0, 32, 2):
        even = fma(reinterpret(_pair(a, b, 32 * j)), values[j], even)
        odd = fma(reinterpret(_pair(a, b, 32 * j + 32)), values[j + 1], odd)
    return total + (even + odd)


@helper
def _ahead(job: TileJob, tile_bytes: int, done_bytes: int) -> int:
    """The weights `prefetch_bytes` further on: in this tile, or else in the next."""
    ahead = done_bytes + job.prefetch_bytes
    return job.weights + ahead if ahead < tile_bytes else job.upcoming + ahead - tile_bytes


@helper
def prefetch_ahead(job: TileJob, tile_bytes: int, done_bytes: int, span_bytes: int) -> None:
    if job.prefetch_bytes:
        prefetch(_ahead(job, tile_bytes, done_bytes), span_bytes)


@helper
def _prefetch_pair(job: TileJob, panel: int, done_bytes: int, step: int) -> None:
    """Two short panels are in effect one stream. Two long ones need a prefetch each."""
    panel_bytes, lead = job.blocks * step, job.prefetch_bytes // 2
    tile_bytes, start = job.rows // 8 * panel_bytes, panel * panel_bytes
    if panel_bytes <= lead:
        prefetch_ahead(job, tile_bytes, start + 2 * done_bytes, 2 * step)
    else:
        into_next_pair = panel_bytes if done_bytes + lead >= panel_bytes else 0
        first = start + done_bytes - lead + into_next_pair
        prefetch_ahead(job, tile_bytes, first, step)
        prefetch_ahead(job, tile_bytes, first + panel_bytes, step)


@helper
def _load_totals(out: int, second: int) -> Vec:
    return reinterpret(_pair(out, out + second, 0))


@helper
def _store_totals(out: int, second: int, totals: Vec) -> None:
    first_panel, second_panel = halves(totals)
    store(out, first_panel)
    store(out + second, second_panel)


@helper
def _accumulate(
    at: int, dots: Vec, scales: Vec, bias: int, x: int, blocks: int, block: int
) -> None:
    store(at, _add_dots(load(F32x16, at), dots, scales, bias, x, blocks, block))


_PARTS = {
    ("q4_0", "int8"): (unpack_q4_0, add_q4_0_int8),
    ("q8_0", "int8"): (unpack_q8_0, add_q8_0_int8),
    ("q4_0", "f32"): (unpack_q4_0, add_q4_0_f32),
    ("q8_0", "f32"): (unpack_q8_0, add_q8_0_f32),
    ("f32", "f32"): (unpack_f32, add_f32_f32),
    ("ternary", "int8"): (unpack_ternary, add_ternary_int8),
    ("ternary", "lookup"): (leave_packed, add_ternary_lookup),
    ("ternary", "f32"): (unpack_ternary, add_ternary_f32),
}
_CODE_BIASES = {"q4_0": 8, "q8_0": BYTE_BIAS, "ternary": 1}


def named(function: Any, *variant: str) -> Kernel:
    """Give each variant of a kernel its own name, and so its own symbol and cache file.

    A variant may close over numbers and helpers, but not over an `operation`: Numba gives that a
    new identity in each process, and would never find the variant in its cache.
    """
    function.__name__ = function.__qualname__ = "_".join((function.__name__, *variant))
    return function


@functools.cache
def tile_kernel(quant: str, activations: str) -> Kernel:
    unpack, add = _PARTS[quant, activations]
    step = 8 * QUANTS[quant].block_bytes  # one block of one panel

    def tile(address: int) -> int:
        job = read(TileJob, address)
        x = job.x + longs(job.picks)[0] * job.x_stride
        panels, panel_bytes = job.rows // 8, job.blocks * step
        for panel in range(0, panels, 2):
            paired = 1 if panel + 1 < panels else 0  # a last odd panel is its own partner
            a, out = job.weights + panel * panel_bytes, job.out + 32 * panel
            b = a + paired * panel_bytes
            total = _load_totals(out, 32 * paired)
            for block in range(job.blocks):
                _prefetch_pair(job, panel, step * block, step)
                weights = unpack(a + step * block, b + step * block)
                total = add(total, weights, x, job.matrix_blocks, job.first_block + block)
            _store_totals(out, 32 * paired, total)
        return 0

    return named(tile, quant, activations)


@functools.cache
def twin_kernel(quant: str, activations: str) -> Kernel:
    """The same sums for two tiles that lie far apart, a panel of each at a time. A core gets more
    from RAM along two streams than along one."""
    unpack, add = _PARTS[quant, activations]
    step = 8 * QUANTS[quant].block_bytes

    def twin(address: int) -> int:
        job = read(TileJob, address)
        x = job.x + longs(job.picks)[0] * job.x_stride
        panels, panel_bytes = job.rows // 8, job.blocks * step
        for panel in range(panels):
            out = job.out + 32 * panel
            total = _load_totals(out, 4 * job.twin_rows)
            for block in range(job.blocks):
                done = panel * panel_bytes + step * block
                if job.prefetch_bytes:
                    ahead = _ahead(job, panels * panel_bytes, done)
                    prefetch(ahead, step)
                    prefetch(ahead + job.twin_bytes, step)
                weights = unpack(job.weights + done, job.weights + done + job.twin_bytes)
                total = add(total, weights, x, job.matrix_blocks, job.first_block + block)
            _store_totals(out, 4 * job.twin_rows, total)
        return 0

    return named(twin, quant, activations)


@functools.cache
def group_kernel(quant: str) -> Kernel:
    """The same sums for four rows of int8 activations. With several rows to serve, arithmetic is
    the limit instead of memory, so it pays to unpack each block only once."""
    unpack, bias, signed = _PARTS[quant, "int8"][0], _CODE_BIASES[quant], quant == "q8_0"
    step = 8 * QUANTS[quant].block_bytes

    def group(address: int) -> int:
        job = read(TileJob, address)
        picks, blocks = longs(job.picks), job.matrix_blocks
        x0, x1 = job.x + picks[0] * job.x_stride, job.x + picks[1] * job.x_stride
        x2, x3 = job.x + picks[2] * job.x_stride, job.x + picks[3] * job.x_stride
        totals = scratch()  # [row] of vectors. The dot products need all the registers
        panels, panel_bytes = job.rows // 8, job.blocks * step
        for panel in range(0, panels, 2):
            paired = 1 if panel + 1 < panels else 0
            a, out = job.weights + panel * panel_bytes, job.out + 32 * panel
            b = a + paired * panel_bytes
            for row in range(GROUP):
                store(totals + 64 * row, _load_totals(out + row * job.out_stride, 32 * paired))
            for block in range(job.blocks):
                _prefetch_pair(job, panel, step * block, step)
                scales, codes = unpack(a + step * block, b + step * block)
                at = job.first_block + block
                first = _int8_codes(0, blocks, at)
                xs = (x0 + first, x1 + first, x2 + first, x3 + first)
                dots = dot_bytes_by_rows(codes, xs) if signed else dot_nibbles_by_rows(codes, xs)
                _accumulate(totals, dots[0], scales, bias, x0, blocks, at)
                _accumulate(totals + 64, dots[1], scales, bias, x1, blocks, at)
                _accumulate(totals + 128, dots[2], scales, bias, x2, blocks, at)
                _accumulate(totals + 192, dots[3], scales, bias, x3, blocks, at)
            for row in range(GROUP):
                total = load(F32x16, totals + 64 * row)
                _store_totals(out + row * job.out_stride, 32 * paired, total)
        return 0

    return named(group, quant)
