"""The inner loops of `reference.matvec`: one tile of weights times activations.

They take two panels at a time, so a vector of 16 lanes is 16 rows of the matrix. Each lane adds
its quant blocks in column order whatever the tile's shape, which is why tiles never change a logit.

    tile     one tile times one token's activations
    twin     two distant tiles times one token's
    group    one tile times four tokens'

Each is compiled once for each format, around that format's `unpack`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from cflow.kernels.step import activation_parts
from cflow.quants.base import Quant, panel_words
from cflow.quants.formats import QUANTS
from cflow.simd.dot import (
    BYTE_BIAS,
    NIBBLE_BITS,
    dot_bytes,
    dot_bytes_by_tokens,
    dot_nibbles,
    dot_nibbles_by_tokens,
    splat_words,
)
from cflow.simd.lazy import register_helpers
from cflow.simd.system import floats, longs, prefetch, read, scratch, words
from cflow.simd.vector import (
    F32x16,
    Vec,
    fma,
    halves,
    helper,
    load,
    reinterpret,
    splat,
    store,
    to_floats,
)

GROUP = 4  # tokens that share one unpacking of the weights
Kernel = Callable[..., int]


class TileJob(NamedTuple):
    """out[t] += tile @ x[picks[t]], for each token t."""

    weights: int
    rows: int  # of the tile
    blocks: int  # the tile's width, in quant blocks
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
def _int8_codes(x: int, blocks: int, block: int) -> int:
    return x + activation_parts(blocks)[0] + 32 * block


@helper
def _add_dots(
    total: Vec, dots: Vec, scales: Vec, zero_point: int, x: int, blocks: int, block: int
) -> Vec:
    """Σ (code - zero_point) * x = Σ code * x - zero_point * Σ x, where `dots` is the first sum.

    The activations come with -8 * Σ x, so the commonest zero point costs only an addition.
    """
    _, x_scales, sums, _ = activation_parts(blocks)
    minus_8_sums = words(x + sums)[block]
    if zero_point % 8 == 0:
        dots = dots + minus_8_sums * (zero_point // 8)
    else:
        dots = dots + (minus_8_sums >> 3) * zero_point
    return fma(to_floats(dots), scales * floats(x + x_scales)[block], total)


@helper
def _add_nibbles(total: Vec, weights: Vec, zero_point: int, x: int, blocks: int, block: int) -> Vec:
    scales, codes = weights
    dots = dot_nibbles(codes, splat_words(_int8_codes(x, blocks, block)))
    return _add_dots(total, dots, scales, zero_point, x, blocks, block)


@helper
def _add_bytes(total: Vec, weights: Vec, zero_point: int, x: int, blocks: int, block: int) -> Vec:
    scales, codes = weights
    dots = dot_bytes(codes, splat_words(_int8_codes(x, blocks, block)))
    return _add_dots(total, dots, scales, zero_point + BYTE_BIAS, x, blocks, block)


@helper
def _word_times_floats(codes: Vec, x: int, zero_point: int) -> Vec:
    """Σ (byte j - zero_point) * x[j], over the four signed bytes of each lane."""
    total = to_floats((codes << 24 >> 24) - zero_point) * floats(x)[0]
    total = fma(to_floats((codes << 16 >> 24) - zero_point), floats(x)[1], total)
    total = fma(to_floats((codes << 8 >> 24) - zero_point), floats(x)[2], total)
    return fma(to_floats((codes >> 24) - zero_point), floats(x)[3], total)


@helper
def _words_times_floats(first: Vec, second: Vec, x: int, zero_point: int) -> Vec:
    return _word_times_floats(first, x, zero_point) + _word_times_floats(second, x + 16, zero_point)


@helper
def _add_products(
    total: Vec, weights: Vec, zero_point: int, x: int, blocks: int, block: int
) -> Vec:
    """Quantised weights times f32 activations."""
    scales, codes = weights
    x += 128 * block
    first = _words_times_floats(codes[0], codes[1], x, zero_point)
    second = _words_times_floats(codes[2], codes[3], x + 32, zero_point)
    third = _words_times_floats(codes[4], codes[5], x + 64, zero_point)
    fourth = _words_times_floats(codes[6], codes[7], x + 96, zero_point)
    return fma((first + second) + (third + fourth), scales, total)


@helper
def _add_floats(total: Vec, weights: Vec, zero_point: int, x: int, blocks: int, block: int) -> Vec:
    a, b = weights
    values = floats(x + 128 * block)
    even = odd = splat(F32x16, 0.0)  # two chains, so that one multiply need not wait for another
    for j in range(0, 32, 2):
        even = fma(reinterpret(panel_words(a, b, 32 * j)), values[j], even)
        odd = fma(reinterpret(panel_words(a, b, 32 * j + 32)), values[j + 1], odd)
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
    """Two short panels lie so close together that one prefetch covers both. Two long ones are read
    at two distant addresses, and each needs a prefetch of its own."""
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
    return reinterpret(panel_words(out, out + second, 0))


@helper
def _store_totals(out: int, second: int, totals: Vec) -> None:
    first_panel, second_panel = halves(totals)
    store(out, first_panel)
    store(out + second, second_panel)


@helper
def _accumulate(
    at: int, dots: Vec, scales: Vec, zero_point: int, x: int, blocks: int, block: int
) -> None:
    store(at, _add_dots(load(F32x16, at), dots, scales, zero_point, x, blocks, block))


class Arithmetic(NamedTuple):
    """What a loop does with each quant block: total = add(total, unpack(a, b), ...)."""

    name: str
    quant: Quant
    unpack: Callable[..., Vec]
    add: Callable[..., Vec]

    @classmethod
    def of(cls, name: str, activations: str) -> "Arithmetic":
        quant = QUANTS[name]
        if quant.is_float:
            add = _add_floats
        elif activations == "f32":
            add = _add_products
        else:
            add = _add_nibbles if quant.bits <= NIBBLE_BITS else _add_bytes
        return cls(activations, quant, quant.unpack, add)


def variant_of(quant: Quant) -> str:
    """Make a format's vector code callable from kernels, and return a name for those kernels."""
    register_helpers()
    return quant.name


def named(function: Any, *variant: str) -> Kernel:
    """Give each variant of a kernel its own name, and so its own symbol and cache file.

    A variant may close over numbers and helpers, but not over an `operation`: Numba gives that a
    new identity in each process, and would never find the variant in its cache.
    """
    function.__name__ = function.__qualname__ = "_".join((function.__name__, *variant))
    return function


@functools.cache
def tile_kernel(quant: str, activations: str) -> Kernel:
    return tile_loop(Arithmetic.of(quant, activations))


@functools.cache
def twin_kernel(quant: str, activations: str) -> Kernel:
    return twin_loop(Arithmetic.of(quant, activations))


def tile_loop(arithmetic: Arithmetic) -> Kernel:
    name, quant, unpack, add = arithmetic
    zero_point, step = quant.zero_point, 8 * quant.block_bytes  # one quant block of one panel

    def tile(address: int) -> int:
        job = read(TileJob, address)
        x = job.x + longs(job.picks)[0] * job.x_stride
        panels, panel_bytes = job.rows // 8, job.blocks * step
        for panel in range(0, panels, 2):
            paired = 1 if panel + 1 < panels else 0  # an odd last panel is paired with itself
            a, out = job.weights + panel * panel_bytes, job.out + 32 * panel
            b = a + paired * panel_bytes
            total = _load_totals(out, 32 * paired)
            for block in range(job.blocks):
                _prefetch_pair(job, panel, step * block, step)
                weights = unpack(a + step * block, b + step * block)
                at = job.first_block + block
                total = add(total, weights, zero_point, x, job.matrix_blocks, at)
            _store_totals(out, 32 * paired, total)
        return 0

    return named(tile, variant_of(quant), name)


def twin_loop(arithmetic: Arithmetic) -> Kernel:
    """The same sums for two tiles that lie far apart, a panel of each at a time. A core gets more
    from RAM along two streams than along one."""
    name, quant, unpack, add = arithmetic
    zero_point, step = quant.zero_point, 8 * quant.block_bytes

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
                at = job.first_block + block
                total = add(total, weights, zero_point, x, job.matrix_blocks, at)
            _store_totals(out, 4 * job.twin_rows, total)
        return 0

    return named(twin, variant_of(quant), name)


@functools.cache
def group_kernel(name: str) -> Kernel:
    """The same sums for the int8 activations of four tokens. With several tokens, arithmetic is
    the limit instead of memory, so it pays to unpack each quant block only once."""
    quant = QUANTS[name]
    unpack, step, wide = quant.unpack, 8 * quant.block_bytes, quant.bits > NIBBLE_BITS
    zero_point = quant.zero_point + (BYTE_BIAS if wide else 0)

    def group(address: int) -> int:
        job = read(TileJob, address)
        picks, blocks = longs(job.picks), job.matrix_blocks
        x0, x1 = job.x + picks[0] * job.x_stride, job.x + picks[1] * job.x_stride
        x2, x3 = job.x + picks[2] * job.x_stride, job.x + picks[3] * job.x_stride
        totals = scratch()  # a vector for each token: the dot products need all the registers
        panels, panel_bytes = job.rows // 8, job.blocks * step
        for panel in range(0, panels, 2):
            paired = 1 if panel + 1 < panels else 0
            a, out = job.weights + panel * panel_bytes, job.out + 32 * panel
            b = a + paired * panel_bytes
            for token in range(GROUP):
                store(totals + 64 * token, _load_totals(out + token * job.out_stride, 32 * paired))
            for block in range(job.blocks):
                _prefetch_pair(job, panel, step * block, step)
                scales, codes = unpack(a + step * block, b + step * block)
                at = job.first_block + block
                first = _int8_codes(0, blocks, at)
                xs = (x0 + first, x1 + first, x2 + first, x3 + first)
                dots = dot_bytes_by_tokens(codes, xs) if wide else dot_nibbles_by_tokens(codes, xs)
                _accumulate(totals, dots[0], scales, zero_point, x0, blocks, at)
                _accumulate(totals + 64, dots[1], scales, zero_point, x1, blocks, at)
                _accumulate(totals + 128, dots[2], scales, zero_point, x2, blocks, at)
                _accumulate(totals + 192, dots[3], scales, zero_point, x3, blocks, at)
            for token in range(GROUP):
                total = load(F32x16, totals + 64 * token)
                _store_totals(out + token * job.out_stride, 32 * paired, total)
        return 0

    return named(group, variant_of(quant))
