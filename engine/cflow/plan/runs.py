"""How a task tells the cache simulator which memory it touches: as runs of bytes, in order.

A run is `count` pieces of `size` bytes, `stride` apart.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cflow.kernels.step import activation_parts

CAUSES = ("weights", "activations", "KV cache")  # why memory is read
WEIGHTS, ACTIVATIONS, KV_CACHE, WRITE = range(4)
Run = tuple[int, int, int, int, int, int]  # (address, size, count, stride, cause, weave)


@dataclass(frozen=True)
class Moment:
    """What one decoded token's addresses depend on, besides the plan."""

    token: int
    position: int
    records: Mapping[str, Sequence[int]]  # experts node -> the addresses of the chosen records


def run(address: int, size: int, cause: int, count: int = 1, stride: int = 0) -> Run:
    return int(address), size, count, stride, cause, 1


def activation_runs(
    address: int, quant_blocks: int, first: int, count: int, quantise: int, cause: int
) -> list[Run]:
    """Some quant blocks of one token's activations: their floats, or their codes, scales and
    sums."""
    if not quantise:
        return [run(address + 128 * first, 128 * count, cause)]
    places = zip(activation_parts(quant_blocks)[:3], (32, 4, 4), strict=True)
    return [run(address + at + size * first, size * count, cause) for at, size in places]
