"""Choosing the next token from its logits."""

import math

import numpy as np

from cflow.errors import CflowError
from cflow.quants.formats import Floats
from cflow.runtime.generation_options import GenerationOptions

_BIN = 128  # tokens; see `_draw`


class Sampler:
    """The choice of a token from its logits. The temperature comes first, and then sample_top_k,
    top_p and min_p, as in transformers."""

    def __init__(self, options: GenerationOptions, repeat: int = 0) -> None:
        """A sampler for one reply. `repeat` counts the earlier copies of its prompt in a batch.
        Each copy gets random numbers of its own, and the first gets those that the prompt gets
        alone."""
        self.temperature, self.top_k = float(options.temperature), options.sample_top_k
        self.top_p, self.min_p = float(options.top_p), float(options.min_p)
        seeds = np.random.SeedSequence(options.seed, spawn_key=(repeat,) if repeat else ())
        self.generator = np.random.default_rng(seeds)

    def __call__(self, logits: Floats) -> int:
        best = int(logits.argmax())  # a NaN, if there is one
        if not math.isfinite(logits.item(best)):
            raise CflowError("The logits are NaN or infinite: the weights are damaged.")
        if self.temperature < 1e-6:
            return best
        weights = logits - logits[best]
        weights *= np.float32(1 / self.temperature)
        np.exp(np.maximum(weights, np.float32(-80), out=weights), out=weights)
        # The best token has a weight of 1, so a weight is a share of the best one's probability.
        if self.top_k and self.top_k < len(weights):
            weights[logits < np.partition(logits, -self.top_k)[-self.top_k]] = 0
        if self.top_p < 1:
            return self._nucleus(weights)
        if self.min_p:
            weights[weights < self.min_p] = 0
        return self._draw(weights)

    def _draw(self, weights: Floats) -> int:
        """Draw a token in proportion to its weight. A running sum is slow, so first pick a bin of
        tokens, and then a token within it."""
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
        nucleus = weights[tokens[:count]]
        return int(tokens[self._pick(nucleus[nucleus >= self.min_p])])

    def _pick(self, weights: Floats) -> int:
        running = np.cumsum(weights, dtype=np.float64)
        return int(np.searchsorted(running, self.generator.random() * running[-1], side="right"))
