"""Run the recipe for lm-evaluation-harness in docs/api.md as it is printed, and compare its scores
with those of the harness's own transformers back end. It fails if they disagree.

The harness brings about 40 packages, so no extra has it: `pip install lm_eval accelerate`.
"""

import argparse
import os
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).parents[1]
TOLERANCE = 0.01  # nats. Both sides compute in float32, but add in different orders


def run_recipe() -> dict[str, Any]:
    """The names that the recipe defines."""
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    (program,) = (p for p in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "lm_eval" in p)
    names: dict[str, Any] = {}
    exec(program, names)
    return names


def evaluate(lm: Any, examples: int) -> tuple[float, np.ndarray]:
    """The accuracy, and [continuation, 2]: each one's log-likelihood, and whether it is greedy."""
    import lm_eval

    found = lm_eval.simple_evaluate(lm, tasks=["benchmarks/quiz.yaml"], num_fewshot=examples)
    scores = [score for sample in found["samples"]["quiz"] for score in sample["filtered_resps"]]
    return found["results"]["quiz"]["acc,none"], np.array(scores, float)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    from lm_eval.models.huggingface import HFLM

    os.chdir(ROOT)
    names = run_recipe()
    model = names["model"]
    peer = HFLM(model.source, dtype="float32", device="cpu", batch_size=8)
    for examples in (0, 2):
        accuracy, ours = evaluate(names["CflowLM"](model), examples)
        peer_accuracy, theirs = evaluate(peer, examples)
        gap, flags = np.abs(ours - theirs)[:, 0].max(), int((ours != theirs)[:, 1].sum())
        print(
            f"{examples}-shot: accuracy {accuracy:.3f}, and {peer_accuracy:.3f} with transformers. "
            f"{len(ours)} sums differ by at most {gap:.2g} nats. {ours[:, 1].sum():.0f} are "
            f"greedy, and {flags} of those flags differ."
        )
        if accuracy != peer_accuracy or gap > TOLERANCE or flags:
            sys.exit("The two back ends disagree.")


if __name__ == "__main__":
    main()
