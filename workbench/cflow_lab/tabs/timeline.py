"""Inside one token: where its time goes, and which experts it chooses."""

import json
from itertools import islice
from typing import Any

import ipywidgets as widgets

import cflow
from cflow.errors import CflowError
from cflow.measure.machine.this_machine import known_machine
from cflow.measure.routing import Choices, choices
from cflow.model.nodes import Experts
from cflow.runtime.text import prompt_ids
from cflow_lab.figures.answer import Answer
from cflow_lab.figures.dag import dag
from cflow_lab.figures.routing import routing_answer
from cflow_lab.figures.timeline import timeline_answer
from cflow_lab.live import questions
from cflow_lab.live.worker import Job
from cflow_lab.state.results import question
from cflow_lab.state.subject import TEXT_SETTINGS, Subject
from cflow_lab.widgets.download import Download
from cflow_lab.widgets.frame import button
from cflow_lab.widgets.tab import Tab
from cflow_lab.widgets.view import View

_EARLIER_RECORDINGS = 2
_TOKENS = 40


class TimelineView(View):
    def _build(self) -> list[Any]:
        again = button("Record again", lambda: self._session.run(questions.recording))
        download = Download("Download for Perfetto", "token.json", self._trace_file)
        return [self._panel(self._answer), widgets.HBox([again, download])]

    def _answer(self) -> Answer:
        session, subject = self._session, self._subject
        now = subject.configuration
        timeline, storage_mode = session.ask(questions.recording)
        # Another model's token may be a thousand times as long, and could not share the axis.
        others = (
            (of, recorded[0])
            for of, recorded in session.results.newest(questions.recording)
            if of.name == now.name and not of.same_as(now)
        )
        earlier = list(islice(others, _EARLIER_RECORDINGS))
        recordings = [(now.changes(earlier[0][0]) if earlier else "", timeline)]
        recordings += [(of.changes(now), other) for of, other in earlier]
        predicted = session.peek(questions.predicted_speed) if known_machine() else None
        picture = dag(subject.graph, subject.traffic.critical_path)
        seconds = 1 / predicted if predicted else None
        return timeline_answer(recordings, subject.graph, picture, seconds, storage_mode)

    def _trace_file(self) -> str:
        self.wait()
        with self._session.lock:
            recorded = self._session.results.get(questions.recording, self._subject.configuration)
        if recorded is None:
            raise CflowError("Record a token first")
        return json.dumps(recorded[0].trace_events())


@question("Following the routers", depends_on=(*questions.LOGIT_SETTINGS, *TEXT_SETTINGS))
def _routing(subject: Subject, job: Job) -> tuple[list[str] | None, list[Choices]]:
    """A trained model's choices mean something, so the small one stands in for random weights."""
    model = subject.writer.model if subject.writer else subject.model
    tokenizer = model.tokenizer if subject.writer else None
    prompt = subject.settings.prompt[-256 * _TOKENS :] if tokenizer else ""  # only its end shows
    ids = prompt_ids(model, prompt or model.card.eos_ids[:1] or [0], 1 << 20)[-_TOKENS:]
    options = questions.writer_options(subject) if subject.writer else subject.engine_options
    with cflow.Engine(model, context=2 * _TOKENS, progress=job, **options) as engine:
        for token in engine.generate(
            ids,
            max_tokens=_TOKENS - len(ids),
            temperature=0.8 if tokenizer else 4.0,  # random weights must wander
            seed=0,
            stop_at_eos=False,
        ):
            ids.append(token.id)
            job(len(ids), _TOKENS)
        chosen = choices(engine, ids)
    return [tokenizer.decode([token]) for token in ids] if tokenizer else None, chosen


class ExpertsView(View):
    def _answer(self) -> Answer:
        subject = self._subject
        if not subject.has("experts"):
            return Answer("This model has no experts, so every token reads the same weights")
        model = subject.writer.model if subject.writer else subject.model
        experts = {n.name: n.experts for n in model.spec.graph.nodes if isinstance(n, Experts)}
        source = subject.writer.label if subject.writer else f"weights that are {model.origin}"
        return routing_answer(*self._session.ask(_routing), experts, source)


TAB = Tab(
    "Inside a token",
    {"timeline": ("Timeline", TimelineView), "experts": ("Experts chosen", ExpertsView)},
)
