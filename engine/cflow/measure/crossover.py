"""A crossover: the two sides of a comparison swap their memory halfway through.

Two sets of weights lie in different memory, and one piece of memory can be faster than another. No
number of turns averages that away.
"""

from collections.abc import Generator

from cflow.host.memory import Bytes, allocate
from cflow.runtime.engine import Engine, engine_with, options_of
from cflow.weights.model import Model
from cflow.weights.packing import Packed

_BYTES_PER_SECOND = 100e6  # with more weights than this, copying would be much of a comparison


def can_swap(a: Engine, b: Engine, seconds: float) -> bool:
    """Whether the two sides have memory to swap, and can afford to. Weights on the disk stay there,
    since a copy of them would not be the same thing to time."""
    first, second = a.executor.packed, b.executor.packed
    room_bytes = min(a.executor.room_bytes(), b.executor.room_bytes())
    affordable = min(seconds * _BYTES_PER_SECOND, room_bytes / 8)
    own_memory = first is not second and first.is_whole and second.is_whole
    return own_memory and _largest_bytes(a, b) <= affordable


def both_ways(a: Engine, b: Engine) -> Generator[tuple[Engine, Engine], None, None]:
    """Copies of a and b in two pieces of memory, and then in the same two the other way round."""
    x, y = (allocate(_largest_bytes(a, b), huge_pages=True) for _ in range(2))
    for for_a, for_b in ((x, y), (y, x)):
        with _copy_into(for_a, a) as first, _copy_into(for_b, b) as second:
            yield first, second


def _largest_bytes(a: Engine, b: Engine) -> int:
    return max(len(engine.executor.packed.data) for engine in (a, b))


def _copy_into(memory: Bytes, engine: Engine) -> Engine:
    packed = engine.executor.packed
    data = memory[: len(packed.data)]
    data[:] = packed.data
    return engine_with(Model(engine.model.spec, Packed(packed.layout, data)), options_of(engine))
