"""What top-k and δe cost the real Granite mixture in quality, with no training.

It downloads 2.7 GB and needs about 2 GB of memory. No figure depends on how busy the computer is.
"""

import argparse
from typing import Any

import cflow
from cflow.measure.divergence import divergences

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CHANGES: dict[str, dict[str, Any]] = {
    "top-6": {"top_k": 6},
    "top-4": {"top_k": 4},
    "δe = 1 in all layers": {"expert_delay": 1},
    "δe = 1 in layers 12 to 23": {"expert_delay": [0] * 12 + [1] * 12},
    "δe = 1, the strongest 6 on time": {"expert_delay": 1, "on_time_experts": 6},
    "δe = 1, the strongest 4 on time": {"expert_delay": 1, "on_time_experts": 4},
    "δe = 1, the strongest 2 on time": {"expert_delay": 1, "on_time_experts": 2},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text", default="mixed", help="a corpus (default: the bundled mixed text)"
    )
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--threads", type=int)
    given = parser.parse_args()
    original = cflow.load(MODEL, quant="q8_0")
    models = [original.replace(**changes) for changes in CHANGES.values()]
    results = divergences(
        models, original, given.text, max_tokens=given.tokens, threads=given.threads
    )
    print(f"Measured through the engine in Q8_0, on {results[0].tokens} tokens of {given.text}.\n")
    print("| Change | Perplexity | KL | 95% interval | Same argmax |\n|---|--:|--:|--:|--:|")
    print(f"| None | {results[0].reference_perplexity:.1f} | 0 | | |")
    for name, result in zip(CHANGES, results, strict=True):
        print(
            f"| {name} | {result.perplexity:.1f} | {result.kl:.2f} | "
            f"{result.low:.2f} to {result.high:.2f} | {result.same_argmax:.0%} |"
        )
