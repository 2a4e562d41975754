"""A cache bias for each of Granite's layers, to save as many reads at a lower KL.

Each group of layers gets a trial bias alone, which shows how many reads it saves for its KL. Reads
fall about in proportion to a bias while the KL grows with its square, so the best bias of a group
is in proportion to that yield. It is then scaled until the KL is just within the limit.

Only the first half of the text's documents is read. `delay_or_cache.py` races on the second half.
"""

import argparse
from pathlib import Path

import numpy as np
from race_files import CHECKPOINTS

import cflow
from cflow.analysis.expert_hits import ExpertHits
from cflow.measure.routing import logits_and_choices
from cflow.measure.windows import windows_to_score
from cflow.runtime.probabilities import kl_divergence, log_softmax
from cflow.text.corpus import documents_of

GROUP_LAYERS, TRIAL_BIAS, WINDOW_TOKENS, TOKENS = 3, 0.3, 512, 1024


class Scorer:
    """The KL of a bias, and the share of the reads that it saves with half the experts cached."""

    def __init__(self, model: cflow.Model) -> None:
        documents = list(documents_of("mixed"))
        passage = ["\n\n".join(documents[: len(documents) // 2])]
        self.model, self.windows = model, windows_to_score(model, passage, WINDOW_TOKENS, TOKENS)
        self.reference, self.misses = self._read(0)

    def __call__(self, bias: float | list[float]) -> tuple[float, float]:
        ours, misses = self._read(bias)
        kl = float(np.mean(list(map(kl_divergence, self.reference, ours))))
        print(f"KL {kl:.3f}, {1 - misses / self.misses:.0%} fewer reads: {bias}", flush=True)
        return kl, 1 - misses / self.misses

    def _read(self, bias: float | list[float]) -> tuple[list[np.ndarray], float]:
        with cflow.Engine(self.model.replace(cache_bias=bias), context=WINDOW_TOKENS) as engine:
            read = [
                (log_softmax(logits), choices)
                for ids in self.windows
                for logits, choices in logits_and_choices(engine, ids[:-1])
            ]
        hits = ExpertHits.of(self.model, [choices for _, choices in read], warm_up=64)
        return [one for one, _ in read], 1 - hits.hit_rate(hits.expert_bytes / 2)


def main(file: Path | None, max_kl: float) -> None:
    granite = CHECKPOINTS["granite"]
    model = cflow.load(file) if file else cflow.load(granite, quant="q4_0", head_quant="q8_0")
    score, groups = Scorer(model), np.arange(model.spec.layers) // GROUP_LAYERS
    for bias in (0.15, 0.2):
        score(bias)
    trials = [score((TRIAL_BIAS * (groups == group)).tolist()) for group in np.unique(groups)]
    yields = np.array([saved / kl for kl, saved in trials])[groups]
    biases = 0.2 * yields / yields.mean()
    for _ in range(3):
        kl, _ = score(np.minimum(biases, 1).round(2).tolist())
        biases *= np.sqrt(max_kl / kl)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--file", type=Path, help="Granite in Q4_0, already converted to .cflow")
    parser.add_argument("--max-kl", type=float, default=0.045, help="with a margin for other texts")
    main(**vars(parser.parse_args()))
