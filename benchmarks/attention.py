"""What attention costs deep in the context, and what an 8-bit KV cache saves and loses."""

import argparse

import numpy as np

import cflow
from cflow.measure.compare import turns_of
from cflow.measure.ratios import paired_ratio, take_turns
from cflow.measure.steps import StepTimer
from cflow.runtime.probabilities import kl_divergence, log_softmax
from cflow.studies.geometries import GEOMETRIES
from cflow.text.corpus import read_documents
from cflow.text.prompts import document_ids

DEPTHS, ROUNDS, SCORED_TOKENS = (1024, 4096), 15, 1024


def speed_row(name: str) -> str:
    """A step's time at each depth, where one at position 0 with the usual cache takes 1."""
    model = cflow.random_model(GEOMETRIES[name]) if name in GEOMETRIES else cflow.load(name)
    with (
        cflow.Engine(model, threads=2, context=max(DEPTHS)) as wide,
        cflow.Engine(model, threads=2, context=max(DEPTHS), kv_cache="int8") as narrow,
    ):
        timers = [StepTimer(wide, 0)]
        timers += [StepTimer(engine, depth - 1) for depth in DEPTHS for engine in (wide, narrow)]
        turns = [lambda turn=turn: 1 / turn() for turn in map(turns_of, timers)]
        first, *others = take_turns(turns, ROUNDS)
    return f"| {name} | {' | '.join(str(paired_ratio(times, first)) for times in others)} |"


def accuracy(name: str, text: str) -> str:
    """With f32 activations, whose own rounding would otherwise be counted too."""
    model = cflow.load(name)
    ids = list(document_ids(model, "\n\n".join(read_documents(text, 20_000))))[:SCORED_TOKENS]
    scores = []
    for kind in ("float", "int8"):
        with cflow.Engine(model, kv_cache=kind, activations="f32") as engine:
            scores.append(engine.logits(ids))
    wide, narrow = scores
    kl = np.mean(list(map(kl_divergence, map(log_softmax, wide), map(log_softmax, narrow))))
    same = (wide.argmax(axis=1) == narrow.argmax(axis=1)).mean()
    return f"{name}, {len(ids):,} tokens: mean KL {kl:.4f}, the same argmax at {same:.1%}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["smollm2-135m", "dense-1.1b"])
    parser.add_argument("--kl", metavar="MODEL", help="instead, score this pretrained model")
    parser.add_argument("--text", default="mixed", help="on this text")
    given = parser.parse_args()
    if given.kl:
        print(accuracy(given.kl, given.text))
    else:
        print("| Model |", *(f"{n:,}, {kind} |" for n in DEPTHS for kind in ("f16", "int8")))
        for name in given.models:
            print(speed_row(name), flush=True)
