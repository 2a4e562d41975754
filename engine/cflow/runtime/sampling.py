"""Choosing the next token from its logits."""

import math

import numpy as np

from cflow.errors import check_int, check_number, require
from cflow.quants.formats import Floats

_BIN = 128  # tokens; see `_draw`


class Sampler:
    def __init__(self, temperature: float, top_p: float, seed: int | None) -> None:
        self.temperature = check_number("temperature", temperature, 0)
        self.top_p = check_number("top_p", top_p, 0, 1, above=True)
        self.generator = np.random.default_rng(None if seed is None else check_int("seed", seed, 0))

    def __call__(self, logits: Floats) -> int:
        best = int(logits.argmax())  # a NaN, if there is one
        require(
            math.isfinite(logits[best]), "The logits are NaN or infinite: the weights are damaged."
        )
        if self.temperature < 1e-6:
            return best
        weights = logits - logits[best]
        weights *= np.float32(1 / self.temperature)
        np.exp(np.maximum(weights, np.float32(-80), out=weights), out=weights)
        return self._nucleus(weights) if self.top_p < 1 else self._draw(weights)

    def _draw(self, weights: Floats) -> int:
        """A running sum is slow, so first pick a bin of tokens, and then a token within it."""
        start = _BIN * self._pick(np.add.reduceat(weights, np.arange(0, len(weights), _BIN)))
        return start + self._pick(weights[start : start + _BIN])

    def _nucleus(self, weights: Floats) -> int:
        """Draw from the fewest tokens that hold top_p of the probability, without a full sort:
        lower a floor until the tokens above it hold enough, and sort only those."""
        needed = self.top_p * float(weights.sum())
        for floor in (1e-2, 1e-3, 1e-4, 1e-6, 0.0):
            tokens = np.flatnonzero(weights >= floor)
            if weights[tokens].sum(dtype=np.float64) >= needed:
                break
        tokens = tokens[np.argsort(-weights[tokens], kind="stable")]
        count = int(np.searchsorted(np.cumsum(weights[tokens], dtype=np.float64), needed)) + 1
        return int(tokens[self._pick(weights[tokens[:count]])])

    def _pick(self, weights: Floats) -> int:
        running = np.cumsum(weights, dtype=np.float64)
        return int(np.searchsorted(running, self.generator.random() * running[-1], side="right"))
