"""Speculation in the cost model: the tokens that a step is expected to give, over its time."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from cflow.analysis.cost import Prediction, hit_rates, predict_plan
from cflow.analysis.dry_run import decode_plan
from cflow.analysis.expert_hits import Beliefs
from cflow.errors import check_int, check_number, require
from cflow.host.machine import Machine
from cflow.runtime.draft.policy import MAX_GUESSES
from cflow.runtime.planner import make_plan
from cflow.weights.model import Model


@dataclass(frozen=True)
class Guessing:
    """Every step checks `count` guesses. Each takes `seconds` to make, and is right with the
    chance `acceptance` if those before it were."""

    count: int
    acceptance: float
    seconds: float

    @classmethod
    def checked(cls, count: int, acceptance: float | None, seconds: float) -> "Guessing | None":
        """From the user's arguments. None means plain decoding."""
        count = check_int("draft_tokens", count, 0, MAX_GUESSES)
        seconds = check_number("draft_seconds", seconds, 0)
        if acceptance is None:
            require(not count, "draft_tokens needs acceptance, the chance that a guess is right.")
            return None
        acceptance = check_number("acceptance", acceptance, 0, 1)
        return cls(count, acceptance, seconds) if count else None

    @property
    def tokens_per_step(self) -> float:
        """1 + a + a² + ...: the step's own token, and each guess that is reached and right."""
        return sum(self.acceptance**n for n in range(self.count + 1))


def predict_speculation(
    machine: Machine,
    model: Model,
    position: int,
    options: dict[str, Any],
    beliefs: Beliefs,
    guessing: Guessing,
) -> Prediction:
    graph, plain = model.spec.graph, decode_plan(model, machine, position, options)
    require(plain.tokens == 1, "Speculation is for one sequence. Leave sequences out.")
    require(
        graph.rewind_positions,
        f"{model.spec.name} has a state that cannot take back a wrong guess, so it always decodes "
        "plainly. Leave draft_tokens out.",
    )
    plan = make_plan(graph, plain.layout, plain.options, guessing.count + 1)
    rates = hit_rates(plain, graph, beliefs)
    step = predict_plan(machine, plan, position, rates, one_sequence=True)
    tokens = guessing.tokens_per_step
    seconds = (step.seconds + guessing.count * guessing.seconds) / tokens
    assumption = (
        f"With speculation: each step has {plan.tokens} rows and gives {tokens:.2f} tokens, since "
        f"a guess is taken to be right {guessing.acceptance:.0%} of the time."
    )
    return dataclasses.replace(
        step,
        tokens_per_second=1 / seconds,
        seconds=seconds,
        disk_bytes=step.disk_bytes * plan.tokens / tokens,
        assumptions=(*step.assumptions, assumption),
    )
