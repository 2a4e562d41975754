"""Speculation against our own plain decoding, on four kinds of prompt. Answers are greedy.

The ways of decoding take turns of a few tokens, so that a slow spell falls on all alike. The time
runs from the first token, so it leaves out the prompt, except that a draft model has to read it.
"""

import argparse
import sys
import time
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean, median

import cflow
from cflow.runtime.draft.speculation import Draft

PROMPTS = tomllib.loads(Path(__file__).with_name("speculation_prompts.toml").read_text("utf-8"))
COPYING, OPEN = ("summaries", "edits", "retellings"), "open questions"
COPYING_FLOOR, OPEN_FLOOR = 1.35, 0.97  # for lookup
TURN_TOKENS = 12


@dataclass
class Answer:
    tokens: list[cflow.Token] = field(default_factory=list)
    seconds: float = 0.0

    def take_turn(self, reply: Iterator[cflow.Token]) -> bool:
        started = time.perf_counter()
        new = list(islice(reply, TURN_TOKENS))
        self.seconds += time.perf_counter() - started
        self.tokens += new
        return bool(new)


def race(
    engine: cflow.Engine, prompt: str, drafts: dict[str, Draft], max_tokens: int
) -> dict[str, Answer]:
    replies = {
        name: engine.sequence().chat(prompt, max_tokens=max_tokens, draft=draft)
        for name, draft in drafts.items()
    }
    for reply in replies.values():
        next(reply, None)
    answers, order = {name: Answer() for name in drafts}, list(drafts)
    while sum(answers[name].take_turn(replies[name]) for name in order):
        order.reverse()
    if any(answer.tokens != answers["plain"].tokens for answer in answers.values()):
        sys.exit(f"Speculation changed the answer to {prompt!r}.")
    return answers


def warm_up(engine: cflow.Engine, drafts: dict[str, Draft]) -> None:
    """Kernels and plans are made when a size of step is first used."""
    for rows in range(1, 9):
        engine.logits([1] * rows)
    race(engine, "Count from one to twenty.", drafts, 24)


def report(model: cflow.Model, drafts: dict[str, Draft], threads: int, max_tokens: int) -> bool:
    gains: dict[str, dict[str, float]] = {name: {} for name in drafts if name != "plain"}
    print(f"{model.spec.name}, {model.quant}, {threads} threads (measured)")
    with cflow.Engine(model, threads=threads, sequences=len(drafts), context=512) as engine:
        warm_up(engine, drafts)
        for kind, prompts in PROMPTS.items():
            races = [race(engine, prompt, drafts, max_tokens) for prompt in prompts]
            count = sum(len(answers["plain"].tokens) for answers in races)
            seconds = {name: sum(answers[name].seconds for answers in races) for name in drafts}
            line = f"{kind:<15}{count:>4} tokens, plain {count / seconds['plain']:5.1f} tok/s"
            for name, gain in gains.items():
                gain[kind] = seconds["plain"] / seconds[name]
                drafted = sum(token.drafted for answers in races for token in answers[name].tokens)
                line += f" | {name} {gain[kind]:.2f}×, {drafted / count:3.0%} guessed"
            print(line, flush=True)
    copying, open_ = fmean(gains["lookup"][kind] for kind in COPYING), gains["lookup"][OPEN]
    print(f"Lookup, the mean of {', '.join(COPYING)}: {copying:.2f}× (floor {COPYING_FLOOR}×)")
    print(f"Lookup, {OPEN}: {open_:.2f}× (floor {OPEN_FLOOR}×)")
    return copying >= COPYING_FLOOR and open_ >= OPEN_FLOOR


def check_cost_model(model: cflow.Model, threads: int, position: int = 128) -> None:
    """With no guess right, a step gives one token, so the predicted time is that of the step."""
    predict = partial(cflow.predict, model, threads=threads, position=position, acceptance=0.0)
    plain = predict().seconds
    with cflow.Engine(model, threads=threads) as engine, engine.take_over() as executor:

        def seconds(rows: int) -> float:
            started = time.perf_counter()
            list(executor.forward([(100, position + row, 0) for row in range(rows)]))
            return time.perf_counter() - started

        for guesses in (1, 3, 7):
            measured = median(seconds(guesses + 1) / seconds(1) for _ in range(25))
            predicted = predict(draft_tokens=guesses).seconds / plain
            print(f"{guesses} guessed: {measured:.2f} plain steps, and {predicted:.2f} predicted")


def in_q4_0(source: str) -> cflow.Model:
    return cflow.load(source, quant="q4_0", head_quant="q4_0")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or 'none'")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--cost-model", action="store_true", help="check `predict` instead")
    given = parser.parse_args()
    if given.cost_model:
        check_cost_model(in_q4_0(given.model), given.threads)
        sys.exit()
    ways: dict[str, Draft] = {"plain": None, "lookup": "lookup"}
    if given.draft != "none":
        ways["draft model"] = in_q4_0(given.draft)
    if not report(in_q4_0(given.model), ways, given.threads, given.max_tokens):
        sys.exit("A floor was missed.")
