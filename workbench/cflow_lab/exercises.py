"""The lessons' exercises check themselves here."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import cflow
from cflow.errors import check_choice, require
from cflow.experiments.scorecard import verdict_on_ratio
from cflow.host.units import MIB
from cflow.measure.ratios import Ratio
from cflow.model.quant import BLOCK, QUANTS


@dataclass(frozen=True)
class Exercise:
    is_right: Callable[[Any], bool]
    hint: str


def _number(expected: Callable[[], float], hint: str) -> Exercise:
    """Within 2%, so that rounding is forgiven."""
    return Exercise(
        lambda answer: isinstance(answer, Real) and math.isclose(answer, expected(), rel_tol=0.02),
        hint,
    )


def _streamed(**changes: Any) -> int:
    return cflow.traffic(cflow.preset("standard", **changes)).streamed_bytes


def _int8_gain() -> float:
    rows, tiles = (
        cflow.matvec_misses(8192, 32768, tile=tile, machine="xeon-e5-2650").l1
        for tile in ("row_major", (128, 256))
    )
    return rows / tiles


def _smallest_delay() -> int:
    return min(
        range(7),
        key=lambda d: (
            cflow.traffic(cflow.preset("standard", dense_delay=d, expert_delay=2)).law_bytes or 0
        ),
    )


def _has_short_path(spec: Any) -> bool:
    if not isinstance(spec, cflow.ModelSpec):
        return False
    kinds = Counter(node.kind for node in spec._graph.nodes)
    traffic = cflow.traffic(spec)
    return (
        min(kinds["attention"], kinds["dense"]) >= spec.layers
        and traffic.path_bytes <= 0.4 * traffic.layer_bytes
    )


_Q4_BYTES = QUANTS["q4_0"].block_bytes
EXERCISES = {
    "speed limit": _number(
        lambda: 40e9 / _streamed(size="8b"), "Divide bytes a second by bytes a token."
    ),
    "operations per byte": _number(
        lambda: 2 * BLOCK / _Q4_BYTES, "Each weight takes two operations."
    ),
    "bits per weight": _number(lambda: 8 * _Q4_BYTES / BLOCK, "Count the scale too."),
    "tiles with int8": _number(_int8_gain, "Divide row-major's L1 misses by the tiles'."),
    "smallest delay": _number(_smallest_delay, "Print law_bytes for each dense_delay."),
    "more experts": _number(
        lambda: (_streamed(experts=128) - _streamed()) / MIB,
        "Use streamed_bytes; a MiB is 2**20 bytes.",
    ),
    "overlap": _number(lambda: 40 / 30, "With full overlap, only the longer of the two is left."),
    "bits per byte": _number(lambda: 2.5 / math.log(2) / 3.7, "A bit is ln 2 nats."),
    "headroom": _number(lambda: 40e9 / (200 * 76e6), "How many GB/s does it use now?"),
    "short path": Exercise(
        _has_short_path, "Let the heaviest block read an older value, and look at the DAG."
    ),
    "verdict": Exercise(
        lambda answer: str(answer).strip().lower() == verdict_on_ratio(Ratio(1.08, 0.97, 1.2)),
        "Look at both ends of the interval.",
    ),
    "router overtakes": _number(lambda: 8 * 3 * 128 * (2 / 8) / 4, "Work out both sizes in bytes."),
    "cache per stage": _number(lambda: 32 * 2, "A stage has fewer layers, but how many sequences?"),
    "gate closes": _number(lambda: -math.log(11), "Solve for a value of 0."),
}


def check(exercise: str, answer: Any) -> None:
    """Check the answer to a lesson's exercise. A wrong one raises, with a hint."""
    check_choice("The exercise", exercise, EXERCISES)
    if answer is ...:
        print("Not answered yet. Put your answer in place of the three dots.")
        return
    require(
        EXERCISES[exercise].is_right(answer),
        f"{answer!r:.60} is not it. {EXERCISES[exercise].hint}",
    )
    print("Right.")
