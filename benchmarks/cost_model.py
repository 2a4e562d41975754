"""The cost model's error, on the configurations of `cost_cases.py`.

The model is calibrated on microbenchmarks alone. A shared computer's speed drifts from second to
second, so the memory and the model's kernels are measured again before and after each short turn
of an engine. Each turn is set against the predictions on both sides of it, and a case's error is
the median over its turns. The error "as calibrated" keeps the first measurement, as `predict` does.

The cost model is told two facts about the routing, both counted on other tokens than the timed
ones: the hit rate, by `ExpertHits`, and the share of lookahead's guesses that is right.
The first run downloads 3 GB, and the held-out set writes 8 GB.

With --granite it times only that real mixture on real text, from a disk capped at 2 GB/s.
"""

import argparse
import dataclasses
import statistics
import time
from collections.abc import Sequence
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from cost_cases import HELD_OUT, TUNING, WEIGHTS, Case
from expert_cache import GRANITE, PROMPT_TOKENS, SETTINGS, engine_for, read, text_ids
from race_files import FAMILIES, SHAPES, DrawnBlocks, gguf_file

import cflow
from cflow.analysis.expert_hits import ExpertHits
from cflow.analysis.rates import kernel_name
from cflow.formats.loading import model_named
from cflow.host.files import scratch_folder
from cflow.host.machine import Machine
from cflow.host.memory import Bytes
from cflow.measure.machine.bandwidth import ram_speeds, touched_memory
from cflow.measure.machine.microbenchmarks import further_kernel_rate
from cflow.measure.routing import Choices, choices
from cflow.measure.workload import EngineRunner, Workload

TURN_SECONDS, CALL_TOKENS = 0.15, 4
ROUTED_TOKENS = 96  # of which the first half only fills the simulated cache
PROBED_BYTES = 256 << 20
GRANITE_TOKENS = 64
TARGET = 0.25


class Errors(NamedTuple):
    """A case's predicted speed over its measured speed, less 1."""

    paired: float
    as_calibrated: float


def stored(name: str, folder: Path) -> cflow.Model:
    path, weights = folder / f"{name}.cflow", WEIGHTS[name]
    if weights.quant is None:
        return cflow.load(weights.source)
    if weights.source in FAMILIES | SHAPES and not weights.shape:
        return cflow.load(gguf_file(folder, weights.source, weights.quant))
    if not path.exists():
        if weights.source in SHAPES:
            spec = SHAPES[weights.source].replace(**weights.shape)
            model = cflow.random_model(spec, quant=weights.quant)
            model = model.with_weights(DrawnBlocks(model.weights.source))
        else:
            how = {"head_quant": weights.head_quant, **weights.shape}
            model = model_named(weights.source, weights.size, weights.quant, **how)
        cflow.save(model, path, tile=weights.tile)
    return cflow.load(path)


def routing_of(model: cflow.Model, work: Workload) -> ExpertHits:
    """The routing of random tokens at the positions that are timed."""
    routings: list[Choices] = []
    with cflow.Engine(model, context=work.context, storage="ram") as engine:
        runner = EngineRunner(engine, work)
        with engine.take_over() as executor:
            while len(routings) < ROUTED_TOKENS:
                runner.vary()
                for position in range(work.depth, work.context):
                    executor.decode(runner.ids[position], position)
                    routings.append(executor.chosen_experts())
    return ExpertHits.of(model, routings)


def one_turn(runner: EngineRunner) -> float:
    """The mean speed, since some tokens miss the expert cache more than others. A first call is
    left out if it is short, because it brings a small model back into the CPU's caches."""
    speeds = list[float]()
    deadline = time.perf_counter() + TURN_SECONDS
    while not speeds or time.perf_counter() < deadline:
        runner.vary()
        speeds.append(runner())
    return statistics.harmonic_mean(speeds[1:] if len(speeds) > 2 else speeds)


def errors_of(
    case: Case, weights: cflow.Model, machine: Machine, memory: Bytes, rounds: int
) -> Errors:
    model, work = weights.replace(**case.wiring), Workload(CALL_TOKENS, case.depth)
    options = {"storage": "ram"} | case.options | {"threads": case.threads, "context": work.context}
    known: dict[str, Any] = {"position": work.depth + work.tokens // 2}
    if case.cached_share:
        options["expert_cache_bytes"] = cache_bytes = case.cached_share * model.layout().bank_bytes
        known["hit_rate"] = routing_of(model, work).hit_rate(cache_bytes)

    def machine_now() -> Machine:
        assert machine.speeds
        further_kernel_rate.cache_clear()
        how = engine.options.activations, isinstance(engine.options.tile, str)
        kernels = machine.speeds.kernel_gb_per_second | {
            kernel_name(quant, *how): further_kernel_rate(quant, *how)
            for quant in model.layout().quants
        }
        now: dict[str, Any] = {
            "kernel_gb_per_second": kernels,
            **ram_speeds(memory, machine.cores, trials=3),
        }
        return dataclasses.replace(machine, speeds=dataclasses.replace(machine.speeds, **now))

    with cflow.Engine(model, **options) as engine:
        runner = EngineRunner(engine, work)
        runner.warm_up()
        before = engine.expert_counts
        one_turn(runner)
        if (counts := engine.expert_counts - before).guessed + counts.wasted:
            known["guess_rate"] = counts.guessed / (counts.guessed + counts.wasted)
        machines, measured = [machine_now()], []
        for _ in range(rounds):
            measured.append(one_turn(runner))
            machines.append(machine_now())
    *predicted, once = (
        cflow.predict(model, machine=one, **options, **known).tokens_per_second
        for one in (*machines, None)
    )
    around = map(statistics.harmonic_mean, pairwise(predicted))
    ratios = [guess / speed for guess, speed in zip(around, measured, strict=True)]
    speed = statistics.median(measured)
    errors = Errors(statistics.median(ratios) - 1, once / speed - 1)
    print(
        f"{errors.paired:+5.0%} (turns {min(ratios) - 1:+4.0%} to {max(ratios) - 1:+4.0%}; as "
        f"calibrated {errors.as_calibrated:+4.0%}) of {speed:8,.1f} tok/s  {case}",
        flush=True,
    )
    return errors


def summary(errors: Sequence[float]) -> str:
    sizes = [abs(error) for error in errors]
    return (
        f"median {statistics.median(sizes):.1%}, worst {max(errors, key=abs):+.0%}, "
        f"{sum(size > TARGET for size in sizes)} of {len(sizes)} beyond {TARGET:.0%}"
    )


def main(cases: Sequence[Case], folder: Path, rounds: int) -> None:
    memory, found = touched_memory(PROBED_BYTES), dict[str, Errors]()
    for name, group in groupby(cases, lambda case: case.weights):
        weights, machine = stored(name, folder), cflow.measure_machine().machine
        found |= {str(case): errors_of(case, weights, machine, memory, rounds) for case in group}
    groups = {
        "All": cases,
        "From RAM": [case for case in cases if "storage" not in case.options],
        "From disk": [case for case in cases if "storage" in case.options],
    }
    for label, members in groups.items():
        if members:
            print(f"{label}: {summary([found[str(case)].paired for case in members])}")
    print(f"All, as calibrated: {summary([errors.as_calibrated for errors in found.values()])}")
    server = cflow.preset("arch2_4_combined", size="31b")
    prediction = cflow.predict(server, machine="r6i.8xlarge", activations="f32")
    print(f"The paper's server, 31b, f32 activations: {prediction}. The paper measured 5.94.")


def granite(model: cflow.Model) -> None:
    """A prompt of real text, and then its next tokens one at a time."""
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--held-out", action="store_true", help="instead of the tuning set")
    parser.add_argument("--rounds", type=int, default=7, choices=range(1, 101), metavar="N")
    parser.add_argument("--only", default="", help="the cases with this text in their names")
    parser.add_argument("--models", type=Path, help="a folder that keeps the models' files")
    parser.add_argument("--granite", nargs="?", const=GRANITE, help="or a .cflow to use instead")
    given = parser.parse_args()
    with scratch_folder() as scratch:
        models = given.models or scratch
        models.mkdir(parents=True, exist_ok=True)
        if given.granite == GRANITE:
            granite(stored("Granite q4_0", models))
        elif given.granite:
            granite(cflow.load(given.granite))
        else:
            chosen = HELD_OUT if given.held_out else TUNING
            main([case for case in chosen if given.only in str(case)], models, given.rounds)
