"""Whether the first screen's verdicts are right and prompt, on a quiet computer and on a busy one.

The busy one has three processes that compute in random bursts. A move counts as called a change if
its card is coloured at any moment while it is watched. Run it when nothing else is running.
"""

import argparse
import itertools
import multiprocessing
import random
import re
import statistics
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import cflow
import cflow_lab
from cflow_lab.views.overview.speed import speed_card

BURST_SECONDS = (0.02, 1.0)  # the shortest and the longest burst, and likewise pause
AFTERWARDS_SECONDS = 2.0  # for which a verdict is watched, in case it should change
KNOBS = {
    "δd = 1": {"dense_delay": 1},
    "δe = 2": {"expert_delay": 2},
    "top-k 6": {"top_k": 6},
    "8×32 tiles": {"tile_rows": 8, "tile_columns": 32},
}
# On one thread with every weight in RAM, a delay leaves nothing to overlap.
ORDINARY = {"storage": "ram", "activations": "int8"}
IDLE_MOVES = [{"dense_delay": d, "expert_delay": e} for e in range(5) for d in range(5)][1:]


class Watched(NamedTuple):
    seconds: float  # until the verdict
    outcome: str
    was_coloured: bool
    summary: str


def compute_in_bursts(seed: int) -> None:
    dice, parent = random.Random(seed), multiprocessing.parent_process()
    while parent and parent.is_alive():
        end = time.monotonic() + dice.uniform(*BURST_SECONDS)
        while time.monotonic() < end:
            pass
        time.sleep(dice.uniform(*BURST_SECONDS))


@contextmanager
def busy_computer() -> Iterator[None]:
    start = multiprocessing.get_context("spawn").Process
    others = [start(target=compute_in_bursts, args=(seed,), daemon=True) for seed in range(3)]
    for process in others:
        process.start()
    try:
        yield
    finally:
        for process in others:
            process.terminate()
            process.join()


@contextmanager
def opened(**settings: Any) -> Iterator[cflow_lab.Workbench]:
    with closing(cflow_lab.Workbench(scenario="memory wall", **settings)) as bench:
        bench.wait()
        time.sleep(2)  # as a reader would, and meanwhile the knobs' kernels are loaded
        yield bench


def watch(bench: cflow_lab.Workbench, move: dict[str, int]) -> Watched:
    session, started = bench._session, time.monotonic()  # noqa: SLF001 - to read the card
    seconds, outcome, was_coloured = None, "", False
    bench.set(**move)
    while seconds is None or time.monotonic() < started + seconds + AFTERWARDS_SECONDS:
        time.sleep(0.05)
        with session.lock:
            if session.error or session.speed_key in session.agenda.failures:
                raise SystemExit(f"{move} could not be timed. {session.error}")
            if verdict := session.verdict:
                was_coloured |= bool(re.search("cf-better|cf-worse", speed_card(session, str)))
                if verdict.outcome and seconds is None:
                    seconds, outcome = time.monotonic() - started, verdict.outcome
    return Watched(seconds, outcome, was_coloured, f"{outcome} in {seconds:.1f} s, {bench.change}")


def idle_moves(count: int) -> None:
    with opened(**ORDINARY) as bench:
        moves = [watch(bench, move) for move in IDLE_MOVES[:count]]
    for move, one in zip(IDLE_MOVES, moves, strict=False):
        print("    δd {dense_delay}, δe {expert_delay}:".format(**move), one.summary)
    seconds = [one.seconds for one in moves]
    print(
        f"  {sum(one.was_coloured for one in moves)} of {len(moves)} moves that do nothing were "
        f"called a change. A verdict took {statistics.median(seconds):.1f} s in the median, and "
        f"{max(seconds):.1f} s at most."
    )


def real_move(label: str) -> None:
    with opened() as bench:
        print(f"  {label}: {watch(bench, KNOBS[label]).summary}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--moves", type=int, default=20, help="that do nothing, when busy")
    parser.add_argument("--repeats", type=int, default=5, help="of each other trial")
    arguments = parser.parse_args()
    print(cflow.machine())
    print("On a quiet computer")
    for label in KNOBS:
        real_move(label)
    idle_moves(arguments.repeats)
    print("Beside three processes that compute in random bursts")
    with busy_computer():
        idle_moves(arguments.moves)
        for label in itertools.repeat("δe = 2", arguments.repeats):
            real_move(label)
