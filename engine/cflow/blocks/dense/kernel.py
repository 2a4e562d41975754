"""The gate on a shared expert's output. The rest of an FFN is two matrix products."""

import math
from typing import NamedTuple

from cflow.kernels.step import F32, shard_tokens
from cflow.simd.system import floats, read
from cflow.simd.vector import F32x32, load, store


class GateOutput(NamedTuple):
    """y = y * sigmoid(score), with one score for each token."""

    step: int
    outputs_only: int
    width: int
    scores: int
    scores_stride: int
    y: int
    stride: int


def gate_output(address: int, shard: int, shards: int, upcoming: int) -> int:
    task = read(GateOutput, address)
    first, last = shard_tokens(task.step, task.outputs_only, shard, shards)
    for token in range(first, last):
        factor = 1 / (1 + math.exp(-floats(task.scores + token * task.scores_stride)[0]))
        y = task.y + token * task.stride
        for at in range(y, y + F32 * task.width, 32 * F32):
            store(at, load(F32x32, at) * factor)
    return 0
