"""The inner loop for a group of 2 to 8 tokens, which share the unpacking of each quant block.

With several tokens, arithmetic is the limit instead of memory, so it pays to unpack only once. The
loop is that of `panels.py`, with a tuple wherever that has one token's value, and gives the same
sums. It is compiled for each format, and for each number of tokens that a plan asks for.
"""

import functools
from collections.abc import Callable

from cflow.kernels.arithmetic import Arithmetic
from cflow.kernels.panels import input_of, load_totals, neighbour, prefetch_pair, store_totals
from cflow.kernels.product import TileJob
from cflow.simd.jit import Kernel, named, target_features
from cflow.simd.system import read, scratch
from cflow.simd.tuples import each
from cflow.simd.vector import F32x16, Vec, helper, load, store

GROUP = 8  # the most tokens that share one unpacking of the weights


@functools.cache
def group_kernel(arithmetic: Arithmetic, count: int) -> Kernel:
    read_block, inputs, dot, add_to = group_parts(arithmetic)
    block_bytes, tokens = arithmetic.quant.panel_block_bytes, tuple(range(count))

    def group(address: int) -> int:
        job = read(TileJob, address)
        xs = each(input_of, (tokens,), (job,))
        panel_bytes, stack = job.blocks * block_bytes, scratch()
        for panel in range(0, job.rows // 8, 2):
            a, outs = job.weights + panel * panel_bytes, each(output_of, (tokens,), (job, panel))
            apart_bytes, second_out = neighbour(job, panel, panel_bytes)
            b, totals = a + apart_bytes, each(begin_totals, (tokens, outs), (stack, second_out))
            for block in range(job.blocks):
                prefetch_pair(job, panel, block_bytes * block, block_bytes)
                scales, codes = read_block(a, b, block)
                blocks, at = job.matrix_blocks, job.first_block + block
                dots = dot(codes, each(inputs, (xs,), (blocks, at)))
                totals = each(add_to, (totals, dots, xs), (scales, blocks, at))
            each(end_totals, (outs, totals), (second_out,))
        return 0

    return named(group, arithmetic.name, str(count))


@functools.cache
def group_parts(arithmetic: Arithmetic) -> tuple[Callable[..., Vec], ...]:
    """The parts of `Arithmetic.add_block`, for the activations of several tokens."""
    assert arithmetic.by_tokens
    read_block, inputs, dot, add, zero_point, _ = arithmetic.by_tokens

    @helper
    def add_to(kept: Vec, dots: Vec, x: int, scales: Vec, blocks: int, at: int) -> Vec:
        return _keep(add(_fetch(kept), dots, x, scales, zero_point, blocks, at), kept)

    return read_block, inputs, dot, add_to


@helper
def output_of(token: int, job: TileJob, panel: int) -> int:
    return job.out + token * job.out_stride + 32 * panel


@helper
def begin_totals(token: int, out: int, stack: int, second: int) -> Vec:
    return _keep(load_totals(out, second), stack + 64 * token)


@helper
def end_totals(out: int, kept: Vec, second: int) -> None:
    store_totals(out, _fetch(kept), second)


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
