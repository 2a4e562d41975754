"""Time to the first token, time to stop, and speed on a crowded machine.

With --cold-against FOLDER it times only the first token with a cold cache, in turns with another
checkout, on two cores and on one.
"""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import cflow
from cflow.host.limits import one_cpu_per_core
from cflow.measure.ratios import take_turns
from cflow.measure.workload import EngineRunner, Workload

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def first_token_seconds(model: str, cache: str, **variables: str) -> float:
    """From starting Python, so with imports, loading and quantising."""
    program = (
        f"import cflow; model = cflow.load({model!r}, quant='q4_0', head_quant='q4_0'); "
        "next(cflow.Engine(model).generate('Once upon a time')); print(flush=True)"
    )
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-c", program],
        stdout=subprocess.PIPE,
        env=os.environ | {"NUMBA_CACHE_DIR": cache} | variables,
    ) as process:
        assert process.stdout and process.stdout.readline()
        return time.perf_counter() - started


def cold_seconds(model: str, checkout: Path) -> float:
    with tempfile.TemporaryDirectory() as cache:
        return first_token_seconds(model, cache, PYTHONPATH=str(checkout / "engine"))


def compare_cold(other: Path, model: str, core_counts: list[int], rounds: int) -> None:
    checkouts = Path(__file__).resolve().parents[1], other.resolve()
    cpus = one_cpu_per_core()
    for cores in core_counts:
        if sys.platform != "linux" or cores > len(cpus):
            print(f"Cannot confine a process to {cores} of this computer's cores.")
            continue
        os.sched_setaffinity(0, cpus[:cores])  # children inherit it
        turns = [[cold_seconds(model, one) for one in checkouts] for _ in range(rounds)]
        ours, theirs = map(statistics.median, zip(*turns, strict=True))
        ratio = statistics.median(mine / others for mine, others in turns)
        print(
            f"First token of {model}, cold, on {cores} of the cores: "
            f"{ours:.1f} s against {theirs:.1f} s, {ratio:.2f}×",
            flush=True,
        )


def interrupt_seconds(engine: cflow.Engine) -> float:
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.5)
    due = time.perf_counter() + 0.5
    try:
        while True:
            next(engine.generate(range(2000)))
    except KeyboardInterrupt:
        return time.perf_counter() - due


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cold-against", type=Path, metavar="FOLDER", help="another checkout")
    parser.add_argument("--model", default="arch2_4_combined", help="for --cold-against")
    parser.add_argument("--cores", type=int, nargs="+", default=[2, 1], help="for --cold-against")
    parser.add_argument("--rounds", type=int, default=1, help="for --cold-against")
    given = parser.parse_args()
    if other := given.cold_against:
        if not (other / "engine" / "cflow").is_dir():
            parser.error(f"{other} is not a checkout of this project")
        compare_cold(other, given.model, given.cores, given.rounds)
        return

    for name in ("arch2_4_combined", SMOLLM2):
        with tempfile.TemporaryDirectory() as cache:
            cold, *warm = (first_token_seconds(name, cache) for _ in range(4))
        print(
            f"First token of {name}: {cold:.1f} s cold, {statistics.median(warm):.1f} s warm",
            flush=True,
        )

    with cflow.Engine(cflow.random_model(cflow.preset("standard", size="large"))) as engine:
        print(
            "Ctrl-C in a long prompt at large size: "
            f"{max(interrupt_seconds(engine) for _ in range(5)):.3f} s at worst"
        )

    model = cflow.load(SMOLLM2, quant="q4_0", head_quant="q4_0")
    cores = cflow.machine().cores
    with cflow.Engine(model) as usual, cflow.Engine(model, threads=4 * cores) as crowded:
        alone = EngineRunner(usual, Workload())

        def beside_a_busy_process() -> float:
            with subprocess.Popen(
                [sys.executable, "-c", "print(flush=True)\nwhile True: pass"],
                stdout=subprocess.PIPE,
            ) as busy:
                try:
                    assert busy.stdout and busy.stdout.readline()
                    return alone()
                finally:
                    busy.kill()

        runners: list[Callable[[], float]] = [
            alone,
            EngineRunner(crowded, Workload()),
            beside_a_busy_process,
        ]
        runs = take_turns(runners, 9)
    base, many, shared = map(statistics.median, runs)
    print(f"{4 * cores} threads on {cores} cores: {many / base:.2f}× the usual {base:.0f} tok/s")
    print(
        f"Beside a busy process: {shared / base:.2f}×; the fair share is {cores / (cores + 1):.2f}"
    )


if __name__ == "__main__":
    main()
