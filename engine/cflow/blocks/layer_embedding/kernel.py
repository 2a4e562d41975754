"""The element-wise part of a per-layer embedding."""

from typing import NamedTuple

from cflow.kernels.step import F32, shard_tokens, store_block
from cflow.simd.maths import activate
from cflow.simd.system import read
from cflow.simd.vector import F32x32, keep_lanes, load


class GatedPart(NamedTuple):
    """out = function(gate) * part"""

    step: int
    outputs_only: int
    width: int
    function: int
    gate: int
    gate_stride: int
    part: int
    part_stride: int
    out: int
    out_stride: int
    quantise: int


def gate_part(address: int, shard: int, shards: int, upcoming: int) -> int:
    task = read(GatedPart, address)
    blocks = (task.width + 31) // 32
    first, last = shard_tokens(task.step, task.outputs_only, shard, shards)
    for token in range(first, last):
        gate, part = task.gate + token * task.gate_stride, task.part + token * task.part_stride
        for block in range(blocks):
            at = 32 * F32 * block
            y = activate(task.function, load(F32x32, gate + at)) * load(F32x32, part + at)
            y = keep_lanes(y, 0, task.width - 32 * block, 0.0)  # the rest is the next layer's part
            store_block(task.out + token * task.out_stride, blocks, block, y, task.quantise)
    return 0
