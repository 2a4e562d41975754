"""The view “Next token”: the probabilities after the prompt, beside the original model's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cflow import Model
from cflow.measure.divergence import next_token_divergence
from cflow.text.prompts import prompt_ids
from cflow_lab.drawing.answer import Answer
from cflow_lab.drawing.charts import Axis, Chart, Trace, horizontal_bars, plain
from cflow_lab.drawing.colours import BLUE, GREY
from cflow_lab.drawing.markup import shortened
from cflow_lab.session.configuration import TEXT_SETTINGS
from cflow_lab.session.jobs import Job
from cflow_lab.session.live.writing import PROMPT_TOKENS, require_prompt
from cflow_lab.session.original import Original
from cflow_lab.session.questions import LOGIT_SETTINGS, scoring_options
from cflow_lab.session.results import question
from cflow_lab.session.subject import Subject
from cflow_lab.views.quality.against_original import ComparingView
from cflow_lab.views.quality.kl import KL_MEANING, kl_text
from cflow_lab.views.quality.scoring import reference_model

_CANDIDATES = 8
_ROW_HEIGHT, _AXIS_HEIGHT = 34, 70  # in pixels
_LABEL_LETTERS = 21  # hovering shows the whole token


class LikelyToken(NamedTuple):
    """A token that may come next, and its probability in each model."""

    token_id: int
    text: str
    original: float
    current: float


@dataclass(frozen=True)
class NextToken:
    candidates: tuple[LikelyToken, ...]  # the likeliest of both models
    kl: float  # over the whole vocabulary, in nats


@question("Reading the prompt with both models", depends_on=(*LOGIT_SETTINGS, *TEXT_SETTINGS))
def next_token(subject: Subject, job: Job, original: Original, as_stored: bool) -> NextToken:
    assert subject.writer
    model, prompt = subject.writer.model, subject.settings.prompt
    require_prompt(subject)
    ids = prompt_ids(model, prompt, model.spec.context_within(PROMPT_TOKENS), chat=subject.is_chat)
    reference = reference_model(subject, original, as_stored)
    p, q, kl = next_token_divergence(
        model, reference, ids, progress=job, **scoring_options(subject)
    )
    # Each model's own favourite is shown, however unsure of it that model is.
    ranked = dict.fromkeys([p.argmax(), q.argmax(), *np.argsort(-np.maximum(p, q))[:_CANDIDATES]])
    shown = sorted(map(int, list(ranked)[:_CANDIDATES]), key=lambda token: -p[token])
    candidates = [
        LikelyToken(token, _token_text(model, ids[-1], token), float(p[token]), float(q[token]))
        for token in shown
    ]
    return NextToken(tuple(candidates), kl)


def _token_text(model: Model, previous: int, token: int) -> str:
    """A token's text, decoded after another token since some tokenizers drop a first space."""
    assert model.tokenizer
    before, both, alone = (
        model.tokenizer.decode(ids, skip_special_tokens=False)
        for ids in ([previous], [previous, token], [token])
    )
    return str(both[len(before) :] if both.startswith(before) else alone)


class NextTokenView(ComparingView):
    _reading = (next_token,)

    def _build(self) -> list[Any]:
        remarks = self._panel(self._remarks).add_class("cf-remark")
        return [self._panel(self._answer), remarks, self._rounding_switch()]

    def _answer(self) -> Answer:
        result = self._session.ask(next_token, self._original, self._as_stored())
        chat = "The prompt is in the chat template. " if self._subject.is_chat else ""
        return next_token_answer(result, self._subject.settings.prompt, chat + self._basis())


def next_token_answer(result: NextToken, prompt: str, basis: str) -> Answer:
    """The view's answer. `basis` says which two models were compared."""
    theirs = max(result.candidates, key=lambda one: one.original)
    ours = max(result.candidates, key=lambda one: one.current)
    title = (
        f"These settings expect {_quoted(ours.text)} next ({_percent(ours.current)}), but the "
        f"original expects {_quoted(theirs.text)} ({_percent(theirs.original)})"
    )
    if ours is theirs:
        title = (
            f"Both expect {_quoted(ours.text)} next: these settings with {_percent(ours.current)}, "
            f"and the original with {_percent(ours.original)}"
        )
    ending = prompt if len(prompt) <= 50 else f"…{prompt[-50:]}"
    rows = [
        {"token": one.text, "token_id": one.token_id}
        | {"original_probability": one.original, "probability": one.current}
        for one in result.candidates
    ]
    return Answer(
        title,
        f"Measured after {_quoted(ending)}, where the KL is {kl_text(result.kl)} nats. {basis}",
        [_paired_bars(result.candidates)],
        "Both models read the prompt, and the softmax of their logits gives these probabilities. "
        "The likeliest tokens of each model are shown. A space at the start of a token belongs to "
        f"it. {KL_MEANING} One position says little about a model, so measure a whole text too.",
        rows,
    )


def _paired_bars(candidates: Sequence[LikelyToken]) -> Chart:
    """Two bars for each token. Rows go by number, since two tokens can have the same text."""

    def bars(name: str, shares: Sequence[float], tint: str) -> Trace:
        hovers = [
            f"{_quoted(one.text)}, token {one.token_id}\n{name}: {share:.3%}"
            for one, share in zip(candidates, shares, strict=True)
        ]
        return horizontal_bars(
            name,
            tint,
            hovers,
            x=[100 * share for share in shares],
            y=list(range(len(shares))),
            text=[plain(_percent(share)) for share in shares],
            textposition="outside",
            constraintext="none",
            cliponaxis=False,
        )

    traces = [
        bars("the original model", [one.original for one in candidates], GREY),
        bars("these settings", [one.current for one in candidates], BLUE),
    ]
    labels = [_quoted(shortened(one.text, _LABEL_LETTERS)) for one in candidates]
    rows = Axis("next token", ticks=list(enumerate(labels))).layout()
    layout = {
        "xaxis": Axis("probability, %", zero=True).layout() | {"showgrid": True},
        "yaxis": rows | {"autorange": "reversed", "showgrid": False},
    }
    return Chart(traces, layout, height=len(candidates) * _ROW_HEIGHT + _AXIS_HEIGHT)


def _quoted(text: str) -> str:
    """The text in quotes, with its spaces kept and its unseen characters spelt out."""
    seen = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    return "“" + seen.replace(" ", "\N{NO-BREAK SPACE}") + "”"


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else "<0.1%"
