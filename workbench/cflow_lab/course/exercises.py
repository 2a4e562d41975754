"""The lessons' exercises: the answer to each, its rule, and the slips that are likely."""

import math
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import cflow
from cflow.errors import check_choice
from cflow.host.units import GIB, MIB
from cflow.model.hyperparameters import per_layer
from cflow_lab.course.coding.critical_path import try_critical_path
from cflow_lab.course.coding.eviction import try_policy
from cflow_lab.course.coding.forward_pass import try_forward_pass
from cflow_lab.course.coding.lru_cache import try_lru_cache
from cflow_lab.course.coding.products import PLAIN_TARGET, TILED_TARGET, try_product
from cflow_lab.course.coding.quantiser import try_quantiser
from cflow_lab.course.coding.router import try_router
from cflow_lab.course.coding.trial import coding_exercise, is_stub
from cflow_lab.course.coding.wiring import try_wiring
from cflow_lab.course.marking import Exercise

_LONGEST_SHORT_PATH = 0.4  # as a share of the layers' bytes
_Q8_BYTES = 34 / 32  # for each weight


def _speed_limit() -> Exercise:
    traffic = cflow.traffic(cflow.preset("standard", size="8b"))
    default_size = cflow.traffic(cflow.preset("standard"))
    return Exercise(
        40e9 / traffic.streamed_bytes,
        "Divide bytes a second by bytes a token.",
        rule="at most",
        unit="tokens a second",
        slips={
            40 * GIB / traffic.streamed_bytes: "A GB is 10**9 bytes, not 2**30.",
            40e3 * MIB / traffic.streamed_bytes: "A MiB is 2**20 bytes, but a GB is 10**9.",
            40e9 / traffic.layer_bytes: "A token reads more than the layers. Use streamed_bytes.",
            40e9 / default_size.streamed_bytes: 'Give the preset size="8b".',
        },
    )


@cache  # it takes four simulations
def _tiles_with_int8() -> Exercise:
    def gain(activations: str) -> float:
        options: dict[str, Any] = {"activations": activations, "machine": "xeon-e5-2650"}
        rows = cflow.matvec_misses(8192, 32768, tile="row_major", **options)
        return rows.l1 / cflow.matvec_misses(8192, 32768, tile=(128, 256), **options).l1

    return Exercise(
        gain("int8"),
        "Divide row-major's L1 misses by the tiles', with machine=\"xeon-e5-2650\" in both.",
        unit="times",
        slips={gain("f32"): 'That is the factor with f32 activations. Pass activations="int8".'},
    )


def _more_experts() -> Exercise:
    few, many = (cflow.traffic(cflow.preset("standard", experts=n)) for n in (8, 128))
    more_bytes = many.streamed_bytes - few.streamed_bytes
    return Exercise(
        more_bytes / MIB,
        "Subtract the streamed_bytes of the two models. A MiB is 2**20 bytes.",
        unit="MiB a token",
        slips={
            0: "The chosen experts are the same size as before. What picks them?",
            more_bytes / 1e6: "Those are MB. A MiB is 2**20 bytes.",
            many.streamed_bytes / MIB: "That is all that a token streams. How much of it is new?",
        },
    )


def _smallest_delay() -> Exercise:
    spec = cflow.preset("standard", expert_delay=2)
    laws = [cflow.traffic(spec.replace(dense_delay=d)).law_bytes or 0 for d in range(spec.layers)]
    smallest = laws.index(min(laws))
    return Exercise(
        smallest,
        "Work out the formula for δd = 0, 1, 2 and so on, and see where it stops falling.",
        rule="exact",
        unit="layers",
        slips={
            smallest - 1: "A larger delay still lowers the formula's value.",
            smallest + 1: "A smaller delay gives the same value. The formula divides by δd + 1.",
        },
    )


def _has_short_path(spec: Any) -> bool | str:
    if not isinstance(spec, cflow.ModelSpec):
        return 'Give a spec, as in cflow.preset("standard", size="tiny", wiring=your_function).'
    if spec.wiring_name:
        return "That wiring is a built-in one. Pass a function of your own, as wiring=."
    if any(any(per_layer(spec, knob)) for knob in ("dense_delay", "expert_delay")):
        return "Leave dense_delay and expert_delay at 0, and write the delay into your wiring."
    lanes = Counter(node.lane for node in spec.graph.nodes)
    if min(lanes["mixers"], lanes["dense"]) < spec.layers:
        return "Every layer needs an attention and a dense FFN whose outputs reach the output head."
    traffic = cflow.traffic(spec)
    share = traffic.path_bytes / traffic.layer_bytes
    return share <= _LONGEST_SHORT_PATH or (
        f"Your critical path carries {share:.1%} of the bytes, and the limit is "
        f"{_LONGEST_SHORT_PATH:.0%}. Let the heaviest block read an older value."
    )


def _kl(p: float, q: float) -> float:
    """The KL divergence between two distributions over two tokens, each given by its first
    probability."""
    return p * math.log(p / q) + (1 - p) * math.log((1 - p) / (1 - q))


_REACHES_BELOW_1 = "The interval reaches below 1, so the change may even be a loss."
_REACHES_A_GAIN = "The interval reaches 1.20, so it does not rule out a large gain."

# In the order of the lessons. If an answer takes work, a function makes the exercise on demand.
EXERCISES: dict[str, Exercise | Callable[[], Exercise]] = {
    "forward pass": coding_exercise(try_forward_pass),
    "bytes a token": Exercise(
        135 * 2,
        "Multiply the number of weights by the bytes of one.",
        rule="exact",
        unit="MB a token",
        slips={
            135: "Each weight takes two bytes.",
            135 / 2: "Each weight takes two bytes, so multiply by 2.",
            135 * 2e6 / MIB: "Those are MiB. An MB is 10**6 bytes.",
            135 * 16: "Those are megabits. A byte has 8 bits.",
        },
    ),
    "lru cache": coding_exercise(try_lru_cache),
    "speed limit": _speed_limit,
    "operations per byte": Exercise(
        2 / _Q8_BYTES,
        "Count the operations on 32 weights, and divide by their bytes.",
        unit="operations a byte",
        slips={
            1 / _Q8_BYTES: "Each weight takes two operations: a multiply and an add.",
            2: "32 weights take 34 bytes, not 32.",
            2 * _Q8_BYTES: "There are 32 weights in 34 bytes, not 34 in 32.",
        },
    ),
    "quantiser": coding_exercise(try_quantiser),
    "plain product": coding_exercise(partial(try_product, target=PLAIN_TARGET)),
    "tiled product": coding_exercise(partial(try_product, target=TILED_TARGET)),
    "bits per weight": Exercise(
        (32 * 4 + 16) / 32,
        "Add up the bits of a group, and divide by its 32 weights.",
        rule="exact",
        unit="bits a weight",
        slips={
            4: "Count the group's scale too.",
            (32 * 4 + 32) / 32: "The scale has 16 bits.",
            (32 * 4 + 8) / 32: "The scale has 16 bits.",
            18 / 32: "Those are bytes. A byte has 8 bits.",
            32 * 4 + 16: "That is a whole group. Divide by its 32 weights.",
        },
    ),
    "tiles with int8": _tiles_with_int8,
    "router": coding_exercise(try_router),
    "eviction policy": coding_exercise(try_policy),
    "chosen experts": Exercise(
        128 / 8,
        "Only the chosen experts are read. Compare their number with that of all.",
        rule="exact",
        unit="times as many",
        slips={128 - 8: "That is a difference. A factor is a ratio."},
    ),
    "more experts": _more_experts,
    "bytes that miss": Exercise(
        24 * 8 * 0.9 * (1 - 0.75),
        "Find the MB that a token chooses in all layers. Only the misses are read.",
        unit="MB a token",
        slips={
            24 * 8 * 0.9: "That is without a cache. Only the misses are read.",
            24 * 8 * 0.9 * 0.75: "Those are the hits. The disk sees the misses.",
            8 * 0.9 * 0.25: "That is one layer of the 24.",
            24 * 0.9 * 0.25: "Each layer chooses 8 experts.",
        },
    ),
    "critical path": coding_exercise(try_critical_path),
    "wiring": coding_exercise(try_wiring),
    "the law": Exercise(
        max(1, 6 / 3, 3 / 1),
        "Divide each block's MiB by its delay plus one, and take the largest.",
        rule="exact",
        unit="MiB",
        slips={
            6 / 3: "That is the dense FFN's share. Is it still the largest of the three?",
            1 + 6 / 3 + 3: "The formula takes the largest of the three shares, not their sum.",
            1 + 6 + 3: "That is the plain sum, without any delay.",
        },
    ),
    "smallest delay": _smallest_delay,
    "overlap": Exercise(
        (30 + 10) / 30,
        "If both run at once, only the longer of the two times is left.",
        rule="at most",
        unit="times as fast",
        slips={
            (30 + 10) / 10: "The computing cannot be hidden, since it is the longer of the two.",
            30 / 10: "Without a delay a token takes both times, and with one the longer of them.",
            30: "That is the new time. Divide the old time by it.",
            100 / 3: "Give a factor, such as 2 for twice as fast, and not a percentage.",
            1 / 4: "That is the share of the time that is saved. Divide the old time by the new.",
        },
    ),
    "fast enough disk": Exercise(
        6 * 2 * 1.8e6 / 9e-3 / 1e9,
        "The disk may take as long as the computing. Divide a token's bytes by that time.",
        rule="at least",
        unit="GB/s",
        slips={
            6 * 1.8 / 9: "Each layer chooses two experts.",
            2 * 1.8 / 9: "That is one layer of the 6.",
            6 * 2 * 1.8: "Those are a token's MB. They must be read in 9 ms.",
        },
    ),
    "hit rate to hide": Exercise(
        100 * (1 - 12 * 2 / 170),
        "Whatever the disk cannot read in 12 ms must be a hit.",
        rule="at least",
        unit="%",
        slips={
            100 * 12 * 2 / 170: "That is the share that may miss.",
            12 * 2 / 170: "That is the fraction that may miss. Give the hits, in per cent.",
            100: "The disk can read something in 12 ms, so not everything has to hit.",
        },
    ),
    "perplexity": Exercise(
        math.exp(2.5),
        "Perplexity undoes the loss's natural logarithm.",
        slips={
            2**2.5: "The loss is in nats, so the base is e and not 2.",
            10**2.5: "The loss is in nats, so the base is e and not 10.",
            math.log(2.5): "The loss is a logarithm already. Undo it.",
        },
    ),
    "bits per byte": Exercise(
        2.5 / math.log(2) / 3.7,
        "Turn the nats into bits, and share them among a token's bytes. A bit is ln 2 nats.",
        unit="bits a byte",
        slips={
            2.5 / 3.7: "Those are nats a byte. A bit is ln 2 nats.",
            2.5 * math.log(2) / 3.7: "A bit is ln 2 nats, so divide by ln 2.",
            2.5 / math.log(2): "Those are bits a token. A token holds 3.7 bytes.",
        },
    ),
    "verdict": Exercise(
        "inconclusive",
        "Look at both ends of the interval, and answer with one of the verdicts.",
        slips={
            **dict.fromkeys(("agrees", "agrees with the paper", "holds"), _REACHES_BELOW_1),
            **dict.fromkeys(
                ("disagrees", "disagrees with the paper", "does not hold", "no difference"),
                _REACHES_A_GAIN,
            ),
            "cannot be tested here": "It was tested. What does the interval allow?",
        },
    ),
    "tokens a step": Exercise(
        1 + 0.6 + 0.6**2 + 0.6**3,
        "Add up the chance of each token that a step may yield.",
        unit="tokens a step",
        slips={
            0.6 + 0.6**2 + 0.6**3: "A step also yields one token of the model's own.",
            1 + 3 * 0.6: "A guess counts only if all before it were right.",
            3 * 0.6: "A guess counts only if all before it were right, and a step adds a token.",
            1 + 0.6 + 0.6**2: "There are three guesses.",
            1 / (1 - 0.6): "That is the limit for endless guesses. There are only three.",
        },
    ),
    "speed with guesses": Exercise(
        2.2 / (1.3 * 20e-3 + 3 * 1e-3),
        "Divide the tokens of a step by its seconds.",
        unit="tokens a second",
        slips={
            2.2 / (1.3 * 20e-3): "Making the guesses takes time too.",
            2.2 / (1.3 * 20e-3 + 1e-3): "Each of the three guesses takes 1 ms.",
            2.2 / (20e-3 + 3e-3): "A step that checks guesses takes 1.3 times as long.",
            2.2 / 20e-3: "The step takes 1.3 times as long, and the guesses take time too.",
            1 / 20e-3: "That is plain decoding.",
        },
    ),
    "headroom": Exercise(
        40e9 / (200 * 76e6),
        "How many GB/s does the engine use now? Compare that with the roof.",
        rule="at most",
        unit="times as fast",
        slips={
            40e9 / 76e6: "Those are the rival's tokens a second. How many times 200 is that?",
            200 * 76e6 / 1e9: "Those are the GB/s that it uses now. Compare them with the roof.",
        },
    ),
    "short path": Exercise(_has_short_path),
    "two-token KL": Exercise(
        _kl(0.9, 0.6),
        "Add up p × ln(p / q) over both tokens, where p is the original's probability.",
        unit="nats",
        slips={
            _kl(0.6, 0.9): "You swapped the models. p is the original's probability.",
            _kl(0.9, 0.6) / math.log(2): "Those are bits. Use the natural logarithm.",
            _kl(0.9, 0.6) / math.log(10): "Use the natural logarithm, not the one to base 10.",
            0.9 * math.log(0.9 / 0.6): "The second token has a term too, and it is negative.",
        },
    ),
    "unfolded repair": Exercise(
        100 * 576 * 576 / (3 * 576 * 1536),
        "M has 576 × 576 weights. Compare that with the FFN's.",
        unit="%",
        slips={
            100 * 576 / 1536: "The FFN has three matrices.",
            100 * 576 / (2 * 1536): "The FFN has three matrices.",
            100 * 576 / (3 * 1536 + 576): "Growth is measured against the old size, without M.",
            100 + 100 * 576 / (3 * 1536): "That is the new size. By how much has it grown?",
        },
    ),
    "router overtakes": Exercise(
        8 * 3 * 256 * 128 * (2 / 8) / (256 * 4),
        "Divide the bytes of the chosen experts by the bytes of one of the router's rows.",
        rule="exact",
        unit="experts",
        slips={
            8 * 3 * 128 * 2 / 4: "The experts' weights have 2 bits, which is a quarter of a byte.",
            8 * 3 * 128 * (2 / 8): "Each of the router's weights takes 4 bytes.",
            8 * 3 * 128: "Compare bytes, not numbers of weights.",
            8 * 128 * (2 / 8) / 4: "An expert has three matrices.",
            3 * 128 * (2 / 8) / 4: "That is for one expert, and 8 are chosen.",
        },
    ),
    "cache per stage": Exercise(
        32 / 4 * 4 * 2,
        "Count a stage's layers, and the sequences that pass through them.",
        rule="exact",
        unit="MB a stage",
        slips={
            32 / 4 * 2: "A stage has fewer layers, but it serves every sequence.",
            32 * 4 * 2: "That is all four stages together.",
        },
    ),
    "channels that fit": Exercise(
        32 * MIB / 12 / (2 * 768 * _Q8_BYTES),
        "First find the bytes of one channel, and the bytes that one layer may have.",
        rule="floor",
        unit="channels a layer",
        slips={
            32e6 / 12 / (2 * 768 * _Q8_BYTES): "A MiB is 2**20 bytes, not 10**6.",
            32 * MIB / 12 / (2 * 768): "32 weights take 34 bytes, not 32.",
            32 * MIB / 12 / (768 * _Q8_BYTES): "A channel has weights going in and coming out.",
            32 * MIB / (2 * 768 * _Q8_BYTES): "The 12 layers share the 32 MiB.",
        },
    ),
    "the whole story": Exercise(
        2 / (1.25 * 600e6 / 30e9),
        "Find the seconds of a plain step, then those of a step with guesses, and its tokens.",
        rule="exact",
        unit="tokens a second",
        slips={
            30e9 / 600e6: "That is the limit without guessing ahead.",
            2 * 30e9 / 600e6: "The step takes 1.25 times as long.",
            30e9 / 600e6 / 1.25: "Those are steps a second. Each yields 2 tokens.",
            2 * 1.25 * 30e9 / 600e6: "A longer step means fewer steps a second, so divide by 1.25.",
        },
    ),
}


def check(exercise: str, answer: Any) -> None:
    """Check the answer to a lesson's exercise. A wrong one raises, with a hint."""
    check_choice("The exercise", exercise, EXERCISES)
    found = EXERCISES[exercise]
    answer = ... if is_stub(answer) else answer
    (found if isinstance(found, Exercise) else found()).named(exercise).check(answer)
