"""What a step of 2 to 8 tokens costs, in single steps. Every token's logits are computed."""

import argparse
import functools
import time

import numpy as np

import cflow
from cflow.measure.ratios import paired_ratio, take_turns
from cflow.runtime.executor import Executor
from cflow.studies.geometries import GEOMETRIES

POSITION, SIZES = 64, (1, 2, 3, 4, 6, 8)
RANDOM = np.random.default_rng(0)


def step_seconds(executor: Executor, size: int) -> float:
    """New tokens each time, so that a mixture's experts vary."""
    ids = RANDOM.integers(1000, size=size).tolist()
    tokens = [(token, POSITION + index, 0) for index, token in enumerate(ids)]
    started = time.perf_counter()
    list(executor.forward(tokens))
    return time.perf_counter() - started


def row(name: str) -> str:
    model = cflow.random_model(GEOMETRIES[name]) if name in GEOMETRIES else cflow.load(name)
    with cflow.Engine(model, threads=2) as engine, engine.take_over() as executor:
        steps = [functools.partial(step_seconds, executor, size) for size in SIZES]
        take_turns(steps, 2)  # makes the plans, and compiles their loops
        single, *others = take_turns(steps, 21)
    return f"| {name} | {' | '.join(str(paired_ratio(times, single)) for times in others)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["smollm2-135m", "dense-1.1b", "moe-1.4b"])
    print(f"| Model | {' | '.join(map(str, SIZES[1:]))} |")
    for name in parser.parse_args().models:
        print(row(name), flush=True)
