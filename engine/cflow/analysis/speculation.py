"""Speculation in the cost model: the tokens that a step is expected to give, over its time."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any

from cflow.analysis.beliefs import Beliefs
from cflow.analysis.cost import Prediction, hit_rates, predict_plan
from cflow.analysis.dry_run import decode_plan
from cflow.errors import require
from cflow.fields import Meta, NonNegativeFloat, Share, check_fields
from cflow.host.machine import Machine
from cflow.plan.planner import make_plan
from cflow.runtime.draft.policy import MAX_GUESSES
from cflow.weights.model import Model


@dataclass(frozen=True)
class Guessing:
    """What `predict` is told about speculation, by the names of its arguments."""

    draft_tokens: Annotated[int, Meta(ge=0, le=MAX_GUESSES)]  # the guesses that each step checks
    acceptance: Share | None  # the chance that a guess is right, if those before it were
    draft_seconds: NonNegativeFloat  # to make one guess

    def __post_init__(self) -> None:
        check_fields(self)
        require(
            self.acceptance is not None or not self.draft_tokens,
            "draft_tokens needs acceptance, the chance that a guess is right.",
        )

    @property
    def tokens_per_step(self) -> float:
        """The mean, 1 + a + a² + ...: the step's own token, and each right guess it reaches."""
        return sum((self.acceptance or 0) ** n for n in range(self.draft_tokens + 1))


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
    plan = make_plan(graph, plain.layout, plain.options, guessing.draft_tokens + 1)
    rates = hit_rates(plain, graph, beliefs)
    step = predict_plan(machine, plan, position, rates, one_sequence=True)
    tokens = guessing.tokens_per_step
    drafting = guessing.draft_tokens * guessing.draft_seconds
    low, high = (tokens / (plan.tokens / rate + drafting) for rate in step.tokens_per_second_range)
    assumption = (
        f"With speculation: each step has {plan.tokens} rows and gives {tokens:.2f} tokens, since "
        f"a guess is taken to be right {guessing.acceptance:.0%} of the time."
    )
    return dataclasses.replace(
        step,
        tokens_per_second=low,
        seconds=1 / low,
        high_tokens_per_second=high,
        disk_bytes=step.disk_bytes * plan.tokens / tokens,
        assumptions=(*step.assumptions, assumption),
    )
