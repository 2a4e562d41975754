"""The inner loops of `reference.matvec`: one tile of weights times activations.

They take two panels at a time, so a vector of 16 lanes is 16 rows of the matrix. Each lane adds
its quant blocks in column order whatever the tile's shape, which is why tiles never change a logit.

    tile     one tile times one token's activations
    twin     two distant tiles times one token's
    group    one tile, or twins, times those of 2 to 8 tokens

Each is compiled once for each format, around that format's `Arithmetic`. A group is also compiled
for each number of tokens that a plan asks for.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from cflow.kernels.arithmetic import Arithmetic, block_places, int8_codes
from cflow.quants.base import Quant, panel_words
from cflow.simd.jit import target_features
from cflow.simd.lazy import register_helpers
from cflow.simd.system import longs, prefetch, read, scratch
from cflow.simd.tuples import each
from cflow.simd.vector import F32x16, Vec, halves, helper, load, reinterpret, store

GROUP = 8  # the most tokens that share one unpacking of the weights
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
    twin_rows: int  # the same distance, in rows of `out`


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
def _prefetch_twins(job: TileJob, panel: int, done_bytes: int, step: int) -> None:
    if job.prefetch_bytes:
        panel_bytes = job.blocks * step
        ahead = _ahead(job, job.rows // 8 * panel_bytes, panel * panel_bytes + done_bytes)
        prefetch(ahead, step)
        prefetch(ahead + job.twin_bytes, step)


@helper
def _neighbour(job: TileJob, panel: int, panel_bytes: int) -> tuple[int, int]:
    """How far on the pair's second panel is, in bytes of weights and in bytes of `out`. An odd
    last panel is paired with itself."""
    return (panel_bytes, 32) if panel + 1 < job.rows // 8 else (0, 0)


@helper
def _twin(job: TileJob, panel: int, panel_bytes: int) -> tuple[int, int]:
    return job.twin_bytes, 4 * job.twin_rows


def _pairing(*, twins: bool) -> tuple[int, Callable[..., tuple[int, int]], Callable[..., None]]:
    """How many panels a loop advances by, how it finds a pair's second, and how it prefetches.
    A core gets more from RAM along the two streams of twins than along one."""
    return (1, _twin, _prefetch_twins) if twins else (2, _neighbour, _prefetch_pair)


@helper
def _input_of(token: int, job: TileJob) -> int:
    return job.x + longs(job.picks)[token] * job.x_stride


@helper
def _output_of(token: int, job: TileJob, panel: int) -> int:
    return job.out + token * job.out_stride + 32 * panel


@helper
def _load_totals(out: int, second: int) -> Vec:
    return reinterpret(panel_words(out, out + second, 0))


@helper
def _store_totals(out: int, totals: Vec, second: int) -> None:
    first_panel, second_panel = halves(totals)
    store(out, first_panel)
    store(out + second, second_panel)


def panel_sizes(quant: Quant) -> tuple[int, int, int]:
    """A panel's bytes: of one quant block, of a super-block's factors, and of both on average."""
    return 8 * quant.block_bytes, 8 * 2 * quant.factors, quant.panel_block_bytes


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
    return tile_loop(Arithmetic.of(quant, activations), twins=False)


@functools.cache
def twin_kernel(quant: str, activations: str) -> Kernel:
    return tile_loop(Arithmetic.of(quant, activations), twins=True)


def tile_loop(arithmetic: Arithmetic, *, twins: bool) -> Kernel:
    name, quant, unpack, multiply, add, zero_point, rescale, _ = arithmetic
    block_bytes, factor_bytes, step = panel_sizes(quant)
    stride, find_second, prefetch_both = _pairing(twins=twins)

    def tile(address: int) -> int:
        job = read(TileJob, address)
        x, panel_bytes = _input_of(0, job), job.blocks * step
        for panel in range(0, job.rows // 8, stride):
            a, out = job.weights + panel * panel_bytes, job.out + 32 * panel
            apart_bytes, second_out = find_second(job, panel, panel_bytes)
            b, total = a + apart_bytes, _load_totals(out, second_out)
            for block in range(job.blocks):
                prefetch_both(job, panel, step * block, step)
                here, factors = block_places(block, block_bytes, factor_bytes)
                stored, codes = unpack(a + here, b + here)
                scales, at = rescale(stored, a + factors, b + factors), job.first_block + block
                products = multiply(codes, x, zero_point, job.matrix_blocks, at)
                total = add(total, products, x, scales, zero_point, job.matrix_blocks, at)
            _store_totals(out, total, second_out)
        return 0

    return named(tile, variant_of(quant), name, *["twins"] * twins)


# Where a group keeps each token's totals. AVX-512 has registers to spare. Elsewhere the dot
# products need them all, so the totals stay on the stack, and what is `kept` is an address.
if "avx512f" in target_features():

    @helper
    def _keep(totals: Vec, place: Vec) -> Vec:
        return totals

    @helper
    def _fetch(kept: Vec) -> Vec:
        return kept

else:

    @helper
    def _keep(totals: Vec, place: Vec) -> Vec:
        store(place, totals)
        return place

    @helper
    def _fetch(kept: Vec) -> Vec:
        return load(F32x16, kept)


@helper
def _begin_totals(token: int, out: int, stack: int, second: int) -> Vec:
    return _keep(_load_totals(out, second), stack + 64 * token)


@helper
def _end_totals(out: int, kept: Vec, second: int) -> None:
    _store_totals(out, _fetch(kept), second)


@functools.cache
def group_kernel(name: str, count: int, *, twins: bool = False) -> Kernel:
    """The same sums for the int8 activations of `count` tokens. With several tokens, arithmetic is
    the limit instead of memory, so it pays to unpack each quant block only once."""
    _, quant, unpack, _, add, zero_point, rescale, multiply = Arithmetic.of(name, "int8")
    block_bytes, factor_bytes, step = panel_sizes(quant)
    stride, find_second, prefetch_both = _pairing(twins=twins)
    tokens = tuple(range(count))
    assert multiply is not None

    @helper
    def add_to(kept: Vec, dots: Vec, x: int, scales: Vec, blocks: int, block: int) -> Vec:
        return _keep(add(_fetch(kept), dots, x, scales, zero_point, blocks, block), kept)

    def group(address: int) -> int:
        job = read(TileJob, address)
        xs, blocks = each(_input_of, (tokens,), (job,)), job.matrix_blocks
        panel_bytes, stack = job.blocks * step, scratch()
        for panel in range(0, job.rows // 8, stride):
            a, outs = job.weights + panel * panel_bytes, each(_output_of, (tokens,), (job, panel))
            apart_bytes, second_out = find_second(job, panel, panel_bytes)
            b, totals = a + apart_bytes, each(_begin_totals, (tokens, outs), (stack, second_out))
            for block in range(job.blocks):
                prefetch_both(job, panel, step * block, step)
                here, factors = block_places(block, block_bytes, factor_bytes)
                stored, codes = unpack(a + here, b + here)
                scales, at = rescale(stored, a + factors, b + factors), job.first_block + block
                dots = multiply(codes, each(int8_codes, (xs,), (blocks, at)))
                totals = each(add_to, (totals, dots, xs), (scales, blocks, at))
            each(_end_totals, (outs, totals), (second_out,))
        return 0

    return named(group, variant_of(quant), str(count), *["twins"] * twins)
