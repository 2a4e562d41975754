"""The plain inner loop of a matrix product: one tile of weights times one token's activations.

It takes two panels at a time, so a vector of 16 lanes is 16 rows of the matrix. Each lane adds
its quant blocks in column order whatever the tile's shape, which is why tiles never change a logit.

The loop is compiled once for each format, around that format's `Arithmetic`.
"""

import functools

from cflow.kernels.arithmetic import Arithmetic
from cflow.kernels.product import TileJob
from cflow.quants.base import panel_words
from cflow.simd.jit import Kernel, named
from cflow.simd.system import longs, prefetch, read
from cflow.simd.vector import Vec, halves, helper, reinterpret, store


@functools.cache
def tile_kernel(arithmetic: Arithmetic) -> Kernel:
    add_block, block_bytes = arithmetic.add_block, arithmetic.quant.panel_block_bytes

    def tile(address: int) -> int:
        job = read(TileJob, address)
        x, panel_bytes = input_of(0, job), job.blocks * block_bytes
        for panel in range(0, job.rows // 8, 2):
            a, out = job.weights + panel * panel_bytes, job.out + 32 * panel
            apart_bytes, second_out = neighbour(job, panel, panel_bytes)
            b, total = a + apart_bytes, load_totals(out, second_out)
            for block in range(job.blocks):
                prefetch_pair(job, panel, block_bytes * block, block_bytes)
                total = add_block(total, a, b, block, x, job)
            store_totals(out, total, second_out)
        return 0

    return named(tile, arithmetic.name)


@helper
def input_of(token: int, job: TileJob) -> int:
    return job.x + longs(job.picks)[token] * job.x_stride


@helper
def neighbour(job: TileJob, panel: int, panel_bytes: int) -> tuple[int, int]:
    """How far on the pair's second panel is, in bytes of weights and in bytes of `out`. An odd
    last panel is paired with itself."""
    return (panel_bytes, 32) if panel + 1 < job.rows // 8 else (0, 0)


@helper
def load_totals(out: int, second: int) -> Vec:
    """The running sums of both panels' rows, which earlier tiles have left in `out`."""
    return reinterpret(panel_words(out, out + second, 0))


@helper
def store_totals(out: int, totals: Vec, second: int) -> None:
    first_panel, second_panel = halves(totals)
    store(out, first_panel)
    store(out + second, second_panel)


# Software prefetching, which changes only the speed.


@helper
def weights_ahead(job: TileJob, tile_bytes: int, done_bytes: int) -> int:
    """The weights `prefetch_bytes` further on: in this tile, or else in the next."""
    ahead = done_bytes + job.prefetch_bytes
    return job.weights + ahead if ahead < tile_bytes else job.upcoming + ahead - tile_bytes


@helper
def prefetch_ahead(job: TileJob, tile_bytes: int, done_bytes: int, span_bytes: int) -> None:
    if job.prefetch_bytes:
        prefetch(weights_ahead(job, tile_bytes, done_bytes), span_bytes)


@helper
def prefetch_pair(job: TileJob, panel: int, done_bytes: int, block_bytes: int) -> None:
    """Prefetch for one quant block of a pair of panels. Two short panels lie so close together that
    one prefetch covers both. Two long ones are read at two distant addresses, and need one each."""
    panel_bytes, lead = job.blocks * block_bytes, job.prefetch_bytes // 2
    tile_bytes, start = job.rows // 8 * panel_bytes, panel * panel_bytes
    if panel_bytes <= lead:
        prefetch_ahead(job, tile_bytes, start + 2 * done_bytes, 2 * block_bytes)
    else:
        into_next_pair = panel_bytes if done_bytes + lead >= panel_bytes else 0
        first = start + done_bytes - lead + into_next_pair
        prefetch_ahead(job, tile_bytes, first, block_bytes)
        prefetch_ahead(job, tile_bytes, first + panel_bytes, block_bytes)
