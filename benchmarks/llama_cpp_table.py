"""The table in docs/performance.md: this engine against a native llama.cpp, on the same weights."""

import argparse

import cflow
from cflow.measure.routing import choices, experts_touched
from cflow.measure.workload import Workload
from cflow.studies.geometries import GEOMETRIES

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS: dict[str, tuple[str, str, dict[str, int]]] = {
    "decode": (SMOLLM2, "q4_0", {}),
    "depth": (SMOLLM2, "q4_0", {"depth": 1024}),
    "q8_0": (SMOLLM2, "q8_0", {}),
    "one-thread": (SMOLLM2, "q4_0", {"threads": 1}),
    "dense": ("dense-1.1b", "q4_0", {"tokens": 32}),
    "moe": ("moe-1.4b", "q4_0", {"tokens": 64}),
    "prefill": (SMOLLM2, "q4_0", {"tokens": 512, "prefill": True}),
}


def experts_used(model: cflow.Model) -> str:
    """With random weights, routing has to vary, or the experts would stay in cache."""
    spec = model.spec
    with cflow.Engine(model, context=64) as engine:
        touched = experts_touched(choices(engine, Workload(64).ids(spec.vocab_size)))
    return f"64 tokens chose {touched} of {spec.layers * spec.experts} experts."


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=", ".join(ROWS))
    for row in parser.parse_args().rows:
        name, quant, options = ROWS[row]
        model = (
            cflow.random_model(GEOMETRIES[name])
            if name in GEOMETRIES
            else cflow.load(name, quant=quant, head_quant=quant)
        )
        print(cflow.bench(model, against="llama.cpp", rounds=7, **{"threads": 2} | options))  # type: ignore[arg-type]
        print(experts_used(model) if model.spec.experts else "", end="\n\n", flush=True)
