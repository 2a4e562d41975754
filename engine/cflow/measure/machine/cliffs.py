"""Read speed against the size of the working set, and the cliffs where a cache runs out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cflow.host.memory import Bytes
from cflow.host.units import KIB
from cflow.measure.machine.bandwidth import read_speed

Sweep = Sequence[tuple[int, float]]  # (working set in bytes, GB/s on one core)
_SMALLEST_BYTES, _ROUNDS = 8 * KIB, 4
_STILL_FALLING = 0.9  # over two steps, since the last cache fades out slowly and unevenly
_CLIFF_FALL = 1.25


@dataclass(frozen=True)
class Cliff:
    """A fall in the read speed, where the working set outgrows a cache."""

    size_bytes: int  # where the speed is halfway down
    before_gb_per_second: float
    after_gb_per_second: float


def bandwidth_sweep(memory: Bytes) -> tuple[tuple[int, float], ...]:
    """The read speed for working sets in steps of √2. Each size keeps its best round, since noise
    only ever slows a read down."""
    steps = int(2 * math.log2(len(memory) / _SMALLEST_BYTES)) + 1
    sizes = [int(_SMALLEST_BYTES * 2 ** (step / 2)) // KIB * KIB for step in range(steps)]
    best = dict.fromkeys(sizes, 0.0)
    for _ in range(_ROUNDS):
        for size in sizes:
            best[size] = max(best[size], read_speed(memory[:size], 1, quick=True))
    return tuple(best.items())


def find_cliffs(sweep: Sweep) -> tuple[Cliff, ...]:
    """Each stretch over which the speed keeps falling, if it falls by a quarter or more in all."""
    # A smaller working set is never really slower than a larger one, so each speed is raised to the
    # best of those after it. That removes the dips that noise makes. The last point cannot be
    # corrected in this way, so it is used only to correct the others.
    speeds = [max(speed for _, speed in sweep[index:]) for index in range(len(sweep) - 1)]
    cliffs = []
    top = 0
    for index in range(1, len(speeds) + 1):
        ahead = speeds[min(index + 1, len(speeds) - 1)]
        if index < len(speeds) and ahead < _STILL_FALLING * speeds[index - 1]:
            continue
        before, after = speeds[top], speeds[index - 1]
        if before > _CLIFF_FALL * after:
            middle = next(i for i in range(top, index) if speeds[i] <= math.sqrt(before * after))
            size = math.sqrt(sweep[middle - 1][0] * sweep[middle][0])
            cliffs.append(Cliff(round(size), before, after))
        top = index
    return tuple(cliffs)


def speed_near(sweep: Sweep, size_bytes: float) -> float:
    _, speed = min(sweep, key=lambda point: abs(math.log(point[0] / size_bytes)))
    return speed
