"""The lessons' exercises check themselves here."""

import math
from collections import Counter
from collections.abc import Callable
from numbers import Real
from typing import Any

import cflow
from cflow.errors import CflowError, check_choice
from cflow.host.units import MIB
from cflow.measure.ratios import Ratio
from cflow.model.hyperparameters import per_layer
from cflow.model.wirings import BUILT_IN
from cflow.quants.formats import BLOCK, QUANTS
from cflow.studies.scorecard import verdict_on_ratio

Exercise = Callable[[Any], str | None]  # from an answer to a hint, or to None if it is right


class _WrongAnswer(CflowError):
    def _render_traceback_(self) -> list[str]:
        """What Jupyter shows. A traceback would look like a crash."""
        return [str(self)]


def _number(expected: Callable[[], float], hint: str, *, within: float = 0.0) -> Exercise:
    """Within 2%, or `within` of the answer if that is wider, so that rounding is forgiven."""

    def mark(answer: Any) -> str | None:
        if not isinstance(answer, Real):
            return "Give a number."
        return None if math.isclose(answer, expected(), rel_tol=0.02, abs_tol=within) else hint

    return mark


def _streamed(**changes: Any) -> int:
    return cflow.traffic(cflow.preset("standard", **changes)).streamed_bytes


def _int8_gain() -> float:
    rows, tiles = (
        cflow.matvec_misses(8192, 32768, tile=tile, machine="xeon-e5-2650").l1
        for tile in ("row_major", (128, 256))
    )
    return rows / tiles


def _smallest_delay() -> int:
    spec = cflow.preset("standard", expert_delay=2)
    laws = [
        cflow.traffic(spec.replace(dense_delay=d)).law_bytes or 0 for d in range(spec.layers + 1)
    ]
    return laws.index(min(laws))


def _short_path(spec: Any) -> str | None:
    if not isinstance(spec, cflow.ModelSpec):
        return 'Give a spec, as in cflow.preset("standard", size="tiny", wiring=your_function).'
    if spec.wiring in BUILT_IN.values():
        return "That wiring is a built-in one. Pass a function of your own, as wiring=."
    if any(any(per_layer(spec, knob)) for knob in ("dense_delay", "expert_delay")):
        return "Leave dense_delay and expert_delay at 0, and write the delay into your wiring."
    kinds = Counter(node.kind for node in spec.graph.nodes)
    if min(kinds["attention"], kinds["dense"]) < spec.layers:
        return "Every layer needs an attention and a dense FFN whose outputs reach the output head."
    traffic = cflow.traffic(spec)
    share = traffic.path_bytes / traffic.layer_bytes
    hint = f"Your path carries {share:.0%}. Let the heaviest block read an older value."
    return hint if share > 0.4 else None


def _verdict(answer: Any) -> str | None:
    is_right = str(answer).strip().lower() == verdict_on_ratio(Ratio(1.08, 0.97, 1.2))
    return None if is_right else "Look at both ends of the interval."


_Q4_BYTES, _Q8_BYTES = (QUANTS[quant].block_bytes / BLOCK for quant in ("q4_0", "q8_0"))  # a weight
EXERCISES: dict[str, Exercise] = {
    "bytes a token": _number(lambda: 135 * 2, "Multiply the weights by the bytes of one."),
    "the whole story": _number(
        lambda: 2 / (1.25 * 600e6 / 30e9), "Divide the tokens of a step by its seconds."
    ),
    "speed limit": _number(
        lambda: 40e9 / _streamed(size="8b"), "Divide bytes a second by bytes a token."
    ),
    "operations per byte": _number(lambda: 2 / _Q8_BYTES, "Each weight takes two operations."),
    "bits per weight": _number(lambda: 8 * _Q4_BYTES, "Count the scale too."),
    "tiles with int8": _number(_int8_gain, "Divide row-major's L1 misses by the tiles'."),
    "the law": _number(lambda: max(1, 6 / 3, 3 / 1), "Divide each by its delay plus one."),
    "smallest delay": _number(_smallest_delay, "Print law_bytes for each dense_delay."),
    "chosen experts": _number(lambda: 128 / 8, "Only the chosen ones are read."),
    "more experts": _number(
        lambda: (_streamed(experts=128) - _streamed()) / MIB,
        "Use streamed_bytes; a MiB is 2**20 bytes.",
    ),
    "bytes that miss": _number(
        lambda: 24 * 8 * 0.9 * (1 - 0.75), "Only the misses are read. Give megabytes.", within=0.5
    ),
    "overlap": _number(lambda: 40 / 30, "With full overlap, only the longer of the two is left."),
    "fast enough disk": _number(lambda: 6 * 2 * 1.8e6 / 9e-3 / 1e9, "IO may take as long as C."),
    "hit rate to hide": _number(
        lambda: 100 * (1 - 12e-3 * 2e9 / 170e6),
        "Whatever the disk cannot read in 12 ms must hit. Give a percentage, such as 50.",
        within=0.5,
    ),
    "perplexity": _number(lambda: math.exp(2.5), "It undoes the loss's natural logarithm."),
    "bits per byte": _number(lambda: 2.5 / math.log(2) / 3.7, "A bit is ln 2 nats."),
    "headroom": _number(lambda: 40e9 / (200 * 76e6), "How many GB/s does it use now?"),
    "short path": _short_path,
    "verdict": _verdict,
    "router overtakes": _number(lambda: 8 * 3 * 128 * (2 / 8) / 4, "Work out both sizes in bytes."),
    "cache per stage": _number(lambda: 32 * 2, "A stage has fewer layers, but how many sequences?"),
    "channels that fit": _number(
        lambda: 32 * MIB / 12 / (2 * 768 * _Q8_BYTES), "First find the bytes of one channel."
    ),
    "two-token KL": _number(
        lambda: 0.9 * math.log(0.9 / 0.6) + 0.1 * math.log(0.1 / 0.4),
        "Weight each term by the original's probability p, and use the natural logarithm.",
        within=0.005,
    ),
    "unfolded repair": _number(
        lambda: 100 * 576 * 576 / (3 * 576 * 1536),
        "M has 576 × 576 weights, and the FFN has three matrices. Give a percentage, such as 50.",
        within=0.5,
    ),
    "tokens a step": _number(
        lambda: sum(0.6**right for right in range(4)),
        "A guess counts only if all before it were right, and the step adds a token of its own.",
    ),
    "speed with guesses": _number(
        lambda: 2.2 / (1.3 * 20e-3 + 3 * 1e-3),
        "Divide the tokens of a step by its seconds, and count the guessing too.",
    ),
}


def check(exercise: str, answer: Any) -> None:
    """Check the answer to a lesson's exercise. A wrong one raises, with a hint."""
    check_choice("The exercise", exercise, EXERCISES)
    if answer is ...:
        print("Not answered yet. Put your answer in place of the three dots.")
    elif hint := EXERCISES[exercise](answer):
        raise _WrongAnswer(f"That is not it. {hint}")
    else:
        print("Right.")
