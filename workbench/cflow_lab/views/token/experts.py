"""Which experts the routers choose, and how many of them a cache would hold."""

from typing import Any

import cflow
from cflow.analysis.expert_hits import CachePoint, ExpertHits, experts_nodes
from cflow.measure.routing import Choices, choices, expert_hits
from cflow.model.graph import Graph
from cflow.runtime.text import prompt_ids
from cflow.weights.model import Model
from cflow_lab.drawing.answer import Answer
from cflow_lab.session import questions
from cflow_lab.session.configuration import TEXT_SETTINGS
from cflow_lab.session.results import question
from cflow_lab.session.subject import Subject
from cflow_lab.session.worker import Job
from cflow_lab.views.token.expert_cache_figure import expert_cache_answer
from cflow_lab.views.token.routing_figure import routing_answer
from cflow_lab.widgets.panel import Content
from cflow_lab.widgets.view import View

_TOKENS = 40
_REPLAYED_TOKENS = 256
_NO_EXPERTS = Answer("This model has no experts, so every token reads the same weights")


def _routed_model(subject: Subject) -> Model:
    """A trained model's choices mean something, so the small one stands in for random weights."""
    return subject.writer.model if subject.writer else subject.model


def _source(subject: Subject) -> str:
    return subject.writer.label if subject.writer else f"weights that are {subject.model.origin}"


@question("Following the routers", depends_on=(*questions.LOGIT_SETTINGS, *TEXT_SETTINGS))
def _routing(subject: Subject, job: Job) -> tuple[list[str] | None, list[Choices]]:
    model = _routed_model(subject)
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


@question("Following the routers through a text", depends_on=questions.LOGIT_SETTINGS)
def _hits(subject: Subject, job: Job) -> tuple[ExpertHits, list[CachePoint]]:
    """The shipped models know only stories."""
    assert subject.writer
    hits = expert_hits(
        subject.writer.model,
        "stories" if subject.writer.checkpoint else "mixed",
        max_tokens=_REPLAYED_TOKENS,
        context=_REPLAYED_TOKENS // 2,
        progress=job,
        **questions.writer_options(subject),
    )
    return hits, hits.curve()


def _bands(graph: Graph) -> tuple[dict[str, int], dict[str, str]]:
    """How many experts each router has, and the late node of each whose choices are split."""
    nodes = experts_nodes(graph)
    strong = {(node.weights, node.inputs): node.name for node in nodes if not node.stronger}
    late = {
        strong[key]: node.name
        for node in nodes
        if node.stronger and (key := (node.weights, node.inputs)) in strong
    }
    return {node.name: node.experts for node in nodes if node.name not in late.values()}, late


class ExpertCacheView(View):
    def _answer(self) -> Content:
        return self._hit_rates()

    def _hit_rates(self) -> Answer:
        subject = self._subject
        if not subject.has("experts"):
            return _NO_EXPERTS
        if not subject.writer:
            return Answer(
                "This model cannot read real text, so its routing says nothing of a cache"
            )
        hits, curve = self._session.ask(_hits)
        current = None
        if cache_bytes := subject.configuration.expert_cache_bytes:
            # By its share, since a stand-in's experts are smaller than those that are timed.
            experts = sum(hits.banks.values())
            share = experts * cache_bytes // subject.layout.bank_bytes / experts
            known = (point for point in curve if point.share == share)
            current = next(known, None) or hits.curve([share])[0]
        return expert_cache_answer(curve, current, hits.counted_tokens, _source(subject))


class ExpertsView(ExpertCacheView):
    def _build(self) -> list[Any]:
        """A tab has no room for both figures, so there the cache has a button of its own."""
        panels = [self._panel(self._answer)]
        if self._alone:
            panels.append(self._panel(self._below, has_data=False))
        return panels

    def _below(self) -> Content:
        return self._hit_rates() if self._subject.has("experts") else ""

    def _answer(self) -> Answer:
        subject = self._subject
        if not subject.has("experts"):
            return _NO_EXPERTS
        experts, late_nodes = _bands(_routed_model(subject).spec.graph)
        return routing_answer(*self._session.ask(_routing), experts, _source(subject), late_nodes)
