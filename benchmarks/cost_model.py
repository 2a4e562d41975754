"""The cost model's error, on the configurations of `cost_cases.py`.

The model is calibrated on microbenchmarks alone. A shared computer's speed drifts from second to
second, so the microbenchmarks and all the configurations take turns, in several short rounds. Each
round's machine gives a prediction, and the median prediction is set against the median timing.
The first run downloads up to 4.6 GB.

With --granite it times only that real mixture on real text, from a disk capped at 2 GB/s.
"""

import argparse
import dataclasses
import json
import random
import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from cost_cases import HELD_OUT, TUNING, WEIGHTS, Case
from expert_cache import GRANITE, PROMPT_TOKENS, SETTINGS, engine_for, read, text_ids

import cflow
from cflow.analysis.expert_hits import ExpertHits
from cflow.formats.loading import model_named
from cflow.host.files import scratch_folder
from cflow.host.machine import Machine, machine_from_json
from cflow.measure.machine.microbenchmarks import further_kernel_rate
from cflow.measure.prediction import with_speeds
from cflow.measure.routing import choices
from cflow.measure.workload import EngineRunner, Workload

TURN_SECONDS = 0.06
CALL_BYTES, MOST_CALL_TOKENS = 200_000_000, 16  # a timed call reads about so many weights
GRANITE_TOKENS = 64
Round = dict[str, Any]  # the "machine", and each case's tokens a second under "measured"


def stored(name: str, folder: Path) -> cflow.Model:
    path, weights = folder / f"{name}.cflow", WEIGHTS[name]
    if not path.exists():
        how = {"head_quant": weights.head_quant, **weights.shape}
        model = model_named(weights.source, weights.size, weights.quant, **how)
        cflow.save(model, path, tile=weights.tile)
    return cflow.load(path)


class Trial:
    """One case: what is timed, and what the cost model is told about it."""

    def __init__(self, case: Case, weights: cflow.Model) -> None:
        self.case, self.model = case, weights.replace(**case.wiring)
        layout = self.model.layout()
        tokens = min(max(CALL_BYTES // layout.size_bytes, 1), MOST_CALL_TOKENS)
        self.work = Workload(tokens, case.depth)
        self.options = case.options | {"threads": case.threads, "context": self.work.context}
        if case.cached_share:
            self.options["expert_cache_bytes"] = case.cached_share * layout.bank_bytes

    def hit_rate(self) -> float | None:
        """Simulated from the routing of random tokens, as `cflow.expert_hits` does for a text."""
        if not self.case.cached_share:
            return None
        routings = []
        ids = Workload(128).ids(self.model.spec.vocab_size)
        with cflow.Engine(self.model, context=self.work.tokens) as engine:
            for start in range(0, len(ids), self.work.tokens):
                routings += choices(engine, ids[start : start + self.work.tokens])
        return ExpertHits.of(self.model, routings).hit_rate(self.options["expert_cache_bytes"])

    def predicted(self, machine: Machine, hit_rate: float | None) -> float:
        asked = self.options | {"position": self.work.depth + self.work.tokens // 2}
        return cflow.predict(
            self.model, machine=machine, hit_rate=hit_rate, **asked
        ).tokens_per_second


def trials_of(cases: Sequence[Case], folder: Path) -> list[Trial]:
    files = {name: stored(name, folder) for name in dict.fromkeys(c.weights for c in cases)}
    return [Trial(case, files[case.weights]) for case in cases]


def one_turn(runner: EngineRunner) -> float:
    """The first call only brings the model back into the caches."""
    speeds = list[float]()
    deadline = time.perf_counter() + TURN_SECONDS
    while len(speeds) < 3 or time.perf_counter() < deadline:
        runner.vary()
        speeds.append(runner())
    return statistics.median(speeds[1:])


def machine_now(trials: Sequence[Trial]) -> dict[str, Any]:
    """Every microbenchmark afresh, with the kernels of all the trials' formats."""
    further_kernel_rate.cache_clear()
    machine = dataclasses.asdict(cflow.measure_machine().machine)
    for trial in {(t.case.weights, t.options.get("activations")): t for t in trials}.values():
        speeds = with_speeds(None, trial.model, trial.options).speeds
        assert speeds
        machine["speeds"]["kernel_gb_per_second"] |= speeds.kernel_gb_per_second
    return machine


def timed_rounds(trials: Sequence[Trial], count: int) -> list[Round]:
    rounds: list[Round] = []
    with ExitStack() as stack:
        runners = {}
        for trial in trials:
            engine = stack.enter_context(cflow.Engine(trial.model, **trial.options))
            runners[str(trial.case)] = runner = EngineRunner(engine, trial.work)
            runner.warm_up()
        for number in range(count):
            machine = machine_now(trials)
            order = random.Random(number).sample(list(runners), len(runners))
            measured = {name: one_turn(runners[name]) for name in order}
            rounds.append({"machine": machine, "measured": measured})
    return rounds


def summary(errors: Sequence[float]) -> str:
    sizes = [abs(error) for error in errors]
    return (
        f"median {statistics.median(sizes):.1%}, worst {max(errors, key=abs):+.0%}, "
        f"{sum(size > 0.3 for size in sizes)} of {len(sizes)} beyond 30%"
    )


def report(trials: Sequence[Trial], rounds: Sequence[Round], hit_rates: dict[str, Any]) -> None:
    machines = [machine_from_json(one) for one in rounds]
    errors, noise = {}, []
    for trial in trials:
        name = str(trial.case)
        timings = [one["measured"][name] for one in rounds]
        predicted = statistics.median(trial.predicted(m, hit_rates[name]) for m in machines)
        measured = statistics.median(timings)
        errors[name] = predicted / measured - 1
        noise.append(statistics.median(timings[::2]) / statistics.median(timings[1::2]) - 1)
        print(f"{predicted:9,.1f} predicted {measured:9,.1f} measured {errors[name]:+5.0%}  {name}")
    cases = [trial.case for trial in trials]
    groups = {
        "All": cases,
        "Real models": [case for case in cases if not WEIGHTS[case.weights].size],
        "From RAM": [case for case in cases if "storage" not in case.options],
        "From disk": [case for case in cases if "storage" in case.options],
    }
    for label, group in groups.items():
        print(f"{label}: {summary([errors[str(case)] for case in group])}")
    print(f"Noise, as the even rounds' timings against the odd rounds': {summary(noise)}")


def main(cases: Sequence[Case], folder: Path, rounds: int, timings: Path | None) -> None:
    trials = trials_of(cases, folder)
    if timings and timings.exists():
        results = json.loads(timings.read_text())
    else:
        hit_rates = {str(trial.case): trial.hit_rate() for trial in trials}
        results = {"rounds": timed_rounds(trials, rounds), "hit_rates": hit_rates}
        if timings:
            timings.write_text(json.dumps(results))
    report(trials, **results)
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
    parser.add_argument("--rounds", type=int, default=8, choices=range(2, 101), metavar="N")
    parser.add_argument("--models", type=Path, help="a folder that keeps the converted models")
    parser.add_argument(
        "--timings", type=Path, help="a JSON file that keeps them. If it exists, nothing is timed"
    )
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
            main(HELD_OUT if given.held_out else TUNING, models, given.rounds, given.timings)
