"""A trial: would a small trained head guess well enough to speed up open questions?

When a step has given token t+1, the head guesses token t+2 from the step's final hidden state and
the embedding of t+1. It is one hidden layer, whose output goes through the rows of the model's own
head for the commonest tokens. It learns from the model's answers, and is scored on its greedy
answers about other topics. The gain is an estimate, from that score and the measured cost of two
rows. It counts the head by its bytes alone, as if it were in Q4_0 and ran inside the step.
"""

import argparse
import time
from collections import Counter
from statistics import median
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

import cflow
from cflow.text.prompts import prompt_ids
from cflow.weights.model import head_of

TOPICS = """volcanoes, chess, the Roman Empire, sleep, electric cars, bees, jazz, inflation, rivers,
cooking, the Moon, friendship, antibiotics, democracy, gardening, earthquakes, poetry, computers,
running, whales, taxes, photography, deserts, languages, bridges, memory, farming, the internet,
painting, climate, trains, vitamins, libraries, football, forests, magnets, travel, coffee,
the theatre, recycling, maps, stress, glaciers, banks, birds, medicine, cities, mathematics"""
FORMS = (
    "Tell me about {}.",
    "Why should I care about {}?",
    "What is a common mistake about {}?",
    "How can I learn more about {}?",
    "Explain {} to a child.",
    "What is the history of {}?",
)
HELD_OUT_TOPICS, BATCH, ANSWER_TOKENS = 4, 8, 96
VOCABULARY, HIDDEN, EPOCHS = 2048, 1024, 6


class Examples(NamedTuple):
    state: Tensor  # [example, width]: the normalised hidden state that gave `token`
    token: Tensor
    following: Tensor  # the model's likeliest token after `token`


def examples(engine: cflow.Engine, topics: list[str], temperature: float) -> Examples:
    """The states are read out of the engine's buffers, in a second pass over each answer."""
    questions = [form.format(topic) for topic in topics for form in FORMS]
    states, tokens, following = [], [], []
    for start in range(0, len(questions), BATCH):
        texts = [prompt_ids(engine.model, q, 256, chat=True) for q in questions[start:][:BATCH]]
        lengths = [len(ids) for ids in texts]
        for token in engine.generate_batch(
            texts, max_tokens=ANSWER_TOKENS, temperature=temperature, seed=start
        ):
            texts[token.sequence].append(token.id)
        for ids, length in zip(texts, lengths, strict=True):
            hidden, best = read(engine, ids)
            states += hidden[length - 1 : -1]
            tokens += ids[length:]
            following += best[length:]
    state = torch.from_numpy(np.stack(states))
    state = functional.rms_norm(state, state.shape[1:])
    return Examples(state, torch.tensor(tokens), torch.tensor(following))


def read(engine: cflow.Engine, ids: list[int]) -> tuple[list[np.ndarray], list[int]]:
    spec, hidden, best = engine.model.spec, [], []
    with engine.take_over() as executor:
        for program, positions in executor.watch(ids):
            port, count = program.plan.ports[0], len(positions)
            final = program.matrix(*port.values[spec.graph.nodes[-1].inputs[0]], spec.width)
            hidden += list(final[:count].copy())
            best += program.logits[0][:count].argmax(axis=1).tolist()
    return hidden, best


class Head(nn.Module):
    def __init__(self, table: Tensor, train: Examples) -> None:
        super().__init__()
        self.common = torch.tensor(
            [token for token, _ in Counter(train.following.tolist()).most_common(VOCABULARY)]
        )
        centred = table - table.mean(0)
        self.table = centred / centred.std()
        self.mean, self.spread = train.state.mean(0), train.state.std(0)
        width = table.shape[1]
        self.direct = nn.Linear(2 * width, width)
        self.layer = nn.Sequential(
            nn.Linear(2 * width, HIDDEN), nn.GELU(), nn.Dropout(0.2), nn.Linear(HIDDEN, width)
        )

    def forward(self, state: Tensor, token: Tensor) -> Tensor:
        x = torch.cat([(state - self.mean) / self.spread, self.table[token]], dim=1)
        x = functional.dropout(x, 0.2, self.training)
        return (self.direct(x) + self.layer(x)) @ self.table[self.common].T / x.shape[1] ** 0.5


def fit(head: Head, train: Examples) -> None:
    place = torch.full([len(head.table)], -100)  # which cross_entropy ignores
    place[head.common] = torch.arange(len(head.common))
    batches = [b for _ in range(EPOCHS) for b in torch.randperm(len(train.token)).split(256)]
    optimiser = torch.optim.AdamW(head.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=len(batches))
    for batch in batches:
        logits = head(train.state[batch], train.token[batch])
        optimiser.zero_grad()
        functional.cross_entropy(logits, place[train.following[batch]]).backward()
        optimiser.step()
        schedule.step()
    head.eval()


def cost_of_two_rows(model: cflow.Model) -> float:
    with cflow.Engine(model, threads=2) as engine, engine.take_over() as executor:

        def seconds(rows: int) -> float:
            started = time.perf_counter()
            list(executor.forward([(100, 80 + row, 0) for row in range(rows)]))
            return time.perf_counter() - started

        return median(seconds(2) / seconds(1) for _ in range(100))


def tokens_per_step(right: list[bool]) -> float:
    """Replay the answers. A right guess skips a position, and so the guess that it would make."""
    position = steps = 0
    while position < len(right):
        position, steps = position + 1 + right[position], steps + 1
    return position / steps


def report(model: cflow.Model, threads: int) -> None:
    topics = [" ".join(topic.split()) for topic in TOPICS.split(",")]
    with cflow.Engine(model, threads=threads, sequences=BATCH, context=256) as engine:
        train = examples(engine, topics[HELD_OUT_TOPICS:], temperature=0.7)
        test = examples(engine, topics[:HELD_OUT_TOPICS], temperature=0)
    torch.manual_seed(0)
    table = model.weights.source.floats(head_of(model))
    head = Head(torch.tensor(table), train)
    fit(head, train)
    with torch.no_grad():
        right = head.common[head(test.state, test.token).argmax(1)] == test.following
    weights = sum(p.numel() for p in head.parameters()) + len(head.common) * model.spec.width
    tokens, rows = tokens_per_step(right.tolist()), cost_of_two_rows(model)
    share = weights / model.spec.parameters
    print(f"Trained on {len(train.token):,} tokens, and scored on {len(test.token):,}.")
    print(f"Right: {right.float().mean():.1%}, which is {tokens:.2f} tokens a step (measured).")
    print(f"Two rows cost {rows:.2f} steps (measured), and the head {share:.3f} (analytic).")
    print(f"Estimated gain: {tokens / (rows + share):.2f}×")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=2, help="for making the examples")
    given = parser.parse_args()
    report(cflow.load(given.model, quant="q4_0", head_quant="q4_0"), given.threads)
