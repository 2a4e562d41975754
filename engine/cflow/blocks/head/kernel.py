"""The soft cap of the logits. A shard is a part of the vocabulary."""

from typing import NamedTuple

from cflow.kernels.step import F32, shard_tokens, share
from cflow.simd.maths import exp
from cflow.simd.system import read
from cflow.simd.vector import F32x32, fma, load, store


class SoftCap(NamedTuple):
    """logits = cap * tanh(logits / cap), in place."""

    step: int
    outputs_only: int
    blocks: int  # of 32 logits
    logits: int
    stride: int
    cap: float


def soft_cap(address: int, shard: int, shards: int, upcoming: int) -> int:
    """tanh(x) = (e**2x - 1) / (e**2x + 1)"""
    task = read(SoftCap, address)
    first_token, last_token = shard_tokens(task.step, task.outputs_only, 0, 1)
    first, last = share(0, task.blocks, shard, shards)
    for token in range(first_token, last_token):
        for block in range(first, last):
            at = task.logits + token * task.stride + 32 * F32 * block
            logits = load(F32x32, at)
            power = exp(logits * (2 / task.cap))
            # 0 * logit is NaN unless the logit is finite, so the cap hides no overflow.
            store(at, fma(logits, 0.0, (power - 1.0) / (power + 1.0) * task.cap))
    return 0
