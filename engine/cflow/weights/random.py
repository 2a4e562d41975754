"""Random weights, for timing a geometry. Any row can be made alone, so none has to be kept."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np

from cflow.errors import check_int
from cflow.model.nodes import Tensor
from cflow.model.spec import ModelSpec, check_spec
from cflow.quants.formats import Floats
from cflow.simd.jit import jitted
from cflow.weights.mixes import rounded
from cflow.weights.model import Model
from cflow.weights.sources import Source


def random_model(spec: ModelSpec, *, seed: int = 0, quant: str = "q4_0") -> Model:
    """A model of the right shape that knows nothing. Every `quant` rounds the same weights."""
    check_spec(spec)
    source = RandomSource(check_int("seed", seed, 0))
    return Model(spec, rounded(source, spec, spec.graph, quant, {}))


@dataclass
class RandomSource(Source):
    """A source whose every value is a hash of the seed and of its own place."""

    seed: int

    def read(self, tensor: Tensor, expert: int | None, rows: slice) -> Floats:
        columns = math.prod(tensor.shape[1:])
        values = np.empty((rows.stop - rows.start, *tensor.shape[1:]), np.float32)
        key = hashlib.blake2b(f"{self.seed} {tensor.name} {expert}".encode(), digest_size=7)
        deviation = 0.1 if len(tensor.shape) == 1 else columns**-0.5
        # What blocks write is kept small beside the token's embedding. Otherwise the stream
        # forgets the token, every token picks the same experts, and those stay in cache.
        if tensor.name.endswith((".out", ".down")):
            deviation *= columns**-0.25 / 2
        elif tensor.name == "embedding":
            deviation = columns**-0.25
        centre = {"gain": 1, "rates": 4, "steps": -3}.get(tensor.kind, 0)
        if tensor.name == "head.norm":  # without random signs, a tied head repeats its token
            centre, deviation = 0, 1.0
        first = int.from_bytes(key.digest(), "little") + rows.start * columns
        _fill_uniform(values.reshape(-1), first, np.float32(deviation * math.sqrt(3)))
        return values + np.float32(centre) if centre else values


@jitted
def _fill_uniform(values: Floats, first: int, bound: np.float32) -> None:
    """Uniform in ±bound. Each value is a hash of its own index (SplitMix64's mixing steps)."""
    for i in range(len(values)):
        bits = np.uint64(first + i) * np.uint64(0x9E3779B97F4A7C15)
        bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        values[i] = np.float32(np.int32(bits >> np.uint64(32))) * np.float32(2.0**-31) * bound
