"""The cost model's error, over sizes, delays, top-k, threads, storage and expert caches.

It is calibrated on microbenchmarks alone. A shared machine's speed drifts from second to second,
so calibration and measurement take three turns each, and their medians are compared.

With --granite it times only that real mixture, from a disk capped at 2 GB/s.
"""

import argparse
import statistics
import time
from itertools import product
from pathlib import Path
from typing import Any

from expert_cache import GRANITE, PROMPT_TOKENS, SETTINGS, engine_for, read, text_ids

import cflow
from cflow.analysis.expert_hits import ExpertHits
from cflow.host.files import scratch_folder
from cflow.measure.routing import choices
from cflow.measure.workload import EngineRunner, Workload, fill_expert_cache

WIRINGS: list[dict[str, Any]] = [
    {"dense_delay": 0, "expert_delay": 0},
    {"dense_delay": 1, "expert_delay": 2},
    {"dense_delay": 1, "expert_delay": 2, "top_k": 4},
]
ENGINES: list[dict[str, Any]] = [
    {"threads": 1},
    {"threads": 2},
    {"threads": 1, "storage": "disk"},
    {"threads": 2, "storage": "disk_blocking"},
    {"threads": 1, "storage": "disk", "cached_share": 0.5},
    {"threads": 2, "storage": "disk", "cached_share": 0.5, "lookahead": 1},
]
GRANITE_TOKENS = 64


def one_turn(base: cflow.Model, machine: Any) -> dict[str, tuple[float, float]]:
    """(predicted, measured) tokens a second, by setting."""
    results = {}
    for wiring, setting in product(WIRINGS, ENGINES):
        options = dict(setting)
        options["expert_cache_bytes"] = options.pop("cached_share", 0) * base.layout().bank_bytes
        model = base.replace(quant=None, head_quant=None, **wiring)
        with cflow.Engine(model, context=16, **options) as engine:
            runner = EngineRunner(engine, Workload(8))
            fill_expert_cache(runner)
            speeds = list[float]()
            deadline = time.perf_counter() + 0.2
            while len(speeds) < 2 or time.perf_counter() < deadline:
                runner.vary()
                speeds.append(runner())
        predicted = cflow.predict(model, machine=machine, position=4, **options)
        results[f"{wiring} {setting}"] = predicted.tokens_per_second, statistics.median(speeds[1:])
    return results


def source_of(name: str) -> str:
    return "disk, with a cache" if "cached" in name else "disk" if "disk" in name else "RAM"


def granite(path: Path) -> None:
    """A prompt of real text, and then its next tokens one at a time."""
    model = cflow.load(path)
    ids = text_ids(model)[: PROMPT_TOKENS + GRANITE_TOKENS]
    with cflow.Engine(model) as engine:
        hits = ExpertHits.of(model, choices(engine, ids), warm_up=PROMPT_TOKENS)
    print(hits)
    machine = cflow.measure_machine().machine
    assert machine.speeds
    capped = machine.replace(disk_gb_per_second=min(2, machine.speeds.disk_gb_per_second))
    for name in SETTINGS:
        with engine_for(model, name, 2.0) as engine:
            options, sequence = engine.options, engine.sequence()
            prompt_speed = read(sequence, ids, PROMPT_TOKENS, PROMPT_TOKENS)
            before, bytes_before = engine.expert_counts, engine.disk_bytes
            speed = statistics.harmonic_mean(read(sequence, ids, 1, 1) for _ in ids[PROMPT_TOKENS:])
            megabytes = (engine.disk_bytes - bytes_before) / GRANITE_TOKENS / 1e6
            after = engine.expert_counts
        cache: dict[str, Any] = {
            "expert_cache_bytes": options.expert_cache_bytes,
            "lookahead": options.lookahead,
        }
        asked: dict[str, Any] = {
            "machine": machine,
            "position": PROMPT_TOKENS + GRANITE_TOKENS // 2,
        }
        asked |= {"storage": "disk", "disk_gb_per_second": 2.0, **cache}
        uniform, real = (cflow.predict(model, hit_rate=rate, **asked) for rate in (None, hits))
        placed = cflow.fit(model, machine=capped, context=PROMPT_TOKENS, **cache).on_disk
        assert placed
        print(
            f"{name}: {speed:.1f} tok/s and {megabytes:.0f} MB a token, measured.\n"
            f"  Predicted with its routing: {real.tokens_per_second:.1f} tok/s "
            f"({real.tokens_per_second / speed - 1:+.0%}) and {real.disk_bytes / 1e6:.0f} MB. "
            f"With uniform routing: {uniform.tokens_per_second:.1f} tok/s.\n"
            f"  The prompt: {PROMPT_TOKENS / prompt_speed:.2f} s measured, "
            f"{placed.first_token_seconds:.2f} s predicted.",
            flush=True,
        )
        if right := after.guessed - before.guessed:
            print(
                f"  {right / (right + after.wasted - before.wasted):.0%} of the guesses were right."
            )


def main() -> None:
    errors: dict[str, float] = {}
    for size in ("tiny", "paper", "large", "deep"):
        base = cflow.random_model(cflow.preset("standard", size=size))
        for storage in ("ram", "disk"):  # lay the weights out before anything is timed
            cflow.Engine(base, storage=storage).close()
        turns = [one_turn(base, machine=cflow.measure_machine().machine) for _ in range(3)]
        for setting in turns[0]:
            predicted, measured = (
                statistics.median(turn[setting][n] for turn in turns) for n in (0, 1)
            )
            name = f"{size} {setting}"
            errors[name] = predicted / measured - 1
            print(
                f"{predicted:9,.1f} predicted {measured:9,.1f} measured {errors[name]:+5.0%}  "
                f"{name}",
                flush=True,
            )
    worst = max(errors, key=lambda name: abs(errors[name]))
    print(
        f"{len(errors)} configurations. Median error "
        f"{statistics.median(map(abs, errors.values())):.1%}."
    )
    for label in ("RAM", "disk", "disk, with a cache"):
        own = [abs(error) for name, error in errors.items() if source_of(name) == label]
        print(f"From {label}: {statistics.median(own):.1%}")
    print(f"Worst: {errors[worst]:+.0%}, {worst}")
    for activations in ("f32", "int8"):
        prediction = cflow.predict(
            cflow.preset("arch2_4_combined", size="31b"),
            machine="r6i.8xlarge",
            activations=activations,
        )
        print(
            f"The paper's server, 31b, {activations} activations: {prediction}. The paper "
            "measured 5.94."
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--granite", nargs="?", const=GRANITE, help="or a .cflow to use instead")
    source = parser.parse_args().granite
    if source is None:
        main()
    elif source != GRANITE:
        granite(Path(source))
    else:
        with scratch_folder() as folder:
            cflow.save(cflow.load(GRANITE, quant="q4_0", head_quant="q8_0"), folder / "model.cflow")
            granite(folder / "model.cflow")
