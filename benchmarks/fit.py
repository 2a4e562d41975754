"""`cflow.fit` against the measured peak memory and speed of three real models.

Each model reads a prompt that nearly fills its context and then generates, in a fresh process.
The aims are 10% for memory and 20% for speed. Granite is converted to a .cflow first, and neither
that nor running it may take more than 2 GB. The first run downloads 3.7 GB.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from itertools import pairwise
from typing import Any

import numpy as np
from memory_use import peak_megabytes

import cflow
from cflow.host.files import scratch_folder

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct", GRANITE]
FORMATS: dict[str, Any] = {"quant": "q4_0", "head_quant": "q8_0"}
GENERATED_TOKENS = 64
LIMIT_MEGABYTES = 2000


def convert(source: str, path: str) -> dict[str, float]:
    cflow.save(cflow.load(source, **FORMATS), path)
    return {"megabytes": peak_megabytes()}


def run(source: str, context: int) -> dict[str, float]:
    model = cflow.load(source, **({} if source.endswith(".cflow") else FORMATS))
    prompt = (
        np.random.default_rng(0)
        .integers(model.spec.vocab_size, size=context - GENERATED_TOKENS)
        .tolist()
    )
    with cflow.Engine(model, context=context) as engine:
        list(engine.generate(prompt[-8:], max_tokens=2))  # the kernels load
        times = [time.perf_counter()]
        tokens = engine.generate(prompt, max_tokens=GENERATED_TOKENS, stop_at_eos=False)
        times += [time.perf_counter() for _ in tokens]
    first, *others = (after - before for before, after in pairwise(times))
    speed = 1 / statistics.median(others)
    return {"megabytes": peak_megabytes(), "speed": speed, "first_seconds": first}


def in_fresh_process(job: str, *arguments: object) -> dict[str, float]:
    command = [sys.executable, __file__, "--job", json.dumps([job, *arguments])]
    return dict(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))


def compare(name: str, source: str, context: int) -> tuple[float, float, float]:
    """The ratios for memory and speed, and the measured megabytes."""
    measured = in_fresh_process("run", source, context)
    prompt_tokens = context - GENERATED_TOKENS
    fit = cflow.fit(name, context=context, prompt_tokens=prompt_tokens, **FORMATS)
    assert fit.total_bytes and fit.tokens_per_second and fit.first_token_seconds
    pairs = {
        "MB": (fit.total_bytes / 1e6, measured["megabytes"]),
        "tok/s": (fit.tokens_per_second, measured["speed"]),
        "s": (fit.first_token_seconds, measured["first_seconds"]),
    }
    cells = (f"{a:8.4g} /{b:6.4g} {unit} = {a / b:.2f}" for unit, (a, b) in pairs.items())
    print(f"{name.split('/')[1]:<30}{context:>6}", *cells, flush=True)
    memory, speed, _ = (a / b for a, b in pairs.values())
    return memory, speed, measured["megabytes"]


def main(contexts: list[int]) -> None:
    results = {}
    with scratch_folder() as folder:
        path = str(folder / "granite.cflow")
        converting = in_fresh_process("convert", GRANITE, path)["megabytes"]
        print("Predicted / measured: peak resident memory, decoding, and the first token")
        for name in MODELS:
            # The compiler's own memory is spent once, and not in the process that is measured.
            spec = cflow.load_spec(name).replace(layers=1, vocab_size=256)
            with cflow.Engine(cflow.random_model(spec).replace(head_quant="q8_0")) as engine:
                engine.logits(range(8))
            cflow.measure_machine()  # again and again, because a shared computer's speed drifts
            for context in contexts:
                results[name, context] = compare(name, path if name == GRANITE else name, context)
    for index, (what, aim) in enumerate((("Memory", 0.1), ("Speed", 0.2))):
        worst = max((result[index] - 1 for result in results.values()), key=abs)
        verdict = "within" if abs(worst) <= aim else "outside"
        print(f"{what}: at worst {worst:+.0%}, {verdict} {aim:.0%}.")
    running = max(results[GRANITE, context][2] for context in contexts)
    verdict = "within" if max(converting, running) <= LIMIT_MEGABYTES else "over"
    print(
        f"Granite converts in {converting:,.0f} MB and runs in {running:,.0f} MB: {verdict} 2 GB."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contexts", type=int, nargs="+", default=[256, 4096])
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.job:
        job, *arguments = given.job
        print(json.dumps(convert(*arguments) if job == "convert" else run(*arguments)))
    else:
        main(given.contexts)
